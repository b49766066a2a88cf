"""The two models that the lessons profile."""

from gpulab.models.meshgraphnet import MeshGraphNet
from gpulab.models.schnet import SchNet

__all__ = ["MeshGraphNet", "SchNet"]
