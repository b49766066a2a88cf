"""Stands in for torch_scatter, which has no wheel. PhysicsNeMo's MeshGraphNet calls only this function."""

from torch_geometric.utils import scatter

__all__ = ["scatter"]
