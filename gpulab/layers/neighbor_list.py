"""Neighbor list: every pair of atoms closer than a cutoff, across periodic images and batches."""

from typing import Any, NamedTuple

import torch
from torch.autograd.forward_ad import unpack_dual

from gpulab.layers.lattice import Periodicity, parse_cell
from gpulab.layers.neighbor_op import neighbor_list_op
from gpulab.layers.neighbor_pairs import Call
from gpulab.layers.neighbor_skin import SearchWithSkin, Skin, holds_real_values
from gpulab.layers.search.checks import (
    FLOATS,
    MAX_ROWS,
    check_batch,
    check_count,
    check_length,
    check_tensor,
    search_dtype,
)
from gpulab.layers.search.launch import on_cuda_path

__all__ = ["NeighborList", "NeighborListResult", "neighbor_list"]


class NeighborListResult(NamedTuple):
    edge_index: torch.Tensor  # (2, E) atoms i (ascending) and j
    shifts: torch.Tensor  # (E, 3) cell images crossed
    vectors: torch.Tensor  # (E, 3) positions[j] - positions[i] + shifts @ cell
    distances: torch.Tensor  # (E,)
    num_pairs: torch.Tensor  # the true count, also with `max_pairs`


def parse_options(cutoff: Any, half: Any, max_pairs: Any, dtype: torch.dtype) -> tuple[float, bool, int | None]:
    if not isinstance(half, bool):
        raise TypeError(f"half must be a bool, got {type(half).__name__}")
    cutoff = check_length("cutoff", cutoff, dtype, allow_zero=False)
    return cutoff, half, None if max_pairs is None else check_count("max_pairs", max_pairs, 1)


def parse_call(positions: Any, cell: Any, pbc: Any, batch: Any, cutoff: Any, half: Any, max_pairs: Any) -> Call:
    check_tensor("positions", positions, FLOATS)
    if positions.ndim != 2 or positions.shape[1] != 3 or positions.shape[0] > MAX_ROWS:
        raise ValueError(f"positions must have shape (N, 3), N up to {MAX_ROWS:,}, got {tuple(positions.shape)}")
    for name, value in (("positions", positions), ("cell", cell)):
        if isinstance(value, torch.Tensor) and unpack_dual(value).tangent is not None:  # torch would drop it
            raise ValueError(f"{name} has a forward-mode tangent, but only torch.autograd's reverse mode works")
    batch = None if batch is None else check_batch("batch", batch, positions)
    cell, pbc = parse_cell(positions, cell, pbc, batched=batch is not None)
    dtype = search_dtype(positions.dtype)
    return Call(positions.to(dtype), cell, pbc, batch, *parse_options(cutoff, half, max_pairs, dtype))


def as_result(outputs: tuple[torch.Tensor, ...], dtype: torch.dtype) -> NeighborListResult:
    vectors, distances, edge_index, shifts, num_pairs = outputs
    return NeighborListResult(edge_index, shifts, vectors.to(dtype), distances.to(dtype), num_pairs)


def neighbor_list(
    positions: torch.Tensor,
    cutoff: float,
    *,
    cell: torch.Tensor | None = None,
    pbc: Periodicity = None,
    batch: torch.Tensor | None = None,
    half: bool = False,
    max_pairs: int | None = None,
) -> NeighborListResult:
    """Every pair of atoms at a distance `< cutoff`, with twice differentiable vectors and distances.

    `positions` is `(N, 3)`, wrapped or not. `cell` is `(3, 3)` or `(B, 3, 3)`, lattice vectors in rows;
    `pbc` is a bool, three bools or `(B, 3)`; `batch` may come in any order. `half` keeps `i <= j`.
    With `max_pairs` the shapes are fixed: unused slots have index -1 and distance `cutoff`, and if the
    pairs do not fit, `num_pairs > max_pairs` and every distance is NaN.
    """
    call = parse_call(positions, cell, pbc, batch, cutoff, half, max_pairs)
    return as_result(neighbor_list_op(*call), positions.dtype)


class NeighborList(torch.nn.Module):
    """`neighbor_list` as a module. With a skin, it searches to `cutoff + skin` and only filters those
    candidates until an atom has moved half the skin, or the cell, batch or atom count changes.

    That test reads the device, so the skin is not used in a compiled or traced call, nor on CUDA with `max_pairs`.
    """

    _candidates: Skin | None = None

    def __init__(self, cutoff: float, *, half: bool = False, skin: float = 0.0, max_pairs: int | None = None) -> None:
        super().__init__()
        self.cutoff, self.half_list, self.max_pairs = parse_options(cutoff, half, max_pairs, torch.float64)
        self.skin = check_length("skin", skin)
        self.searches = 0  # how often the skin's candidates were rebuilt

    def forward(
        self,
        positions: torch.Tensor,
        cell: torch.Tensor | None = None,
        pbc: Periodicity = None,
        batch: torch.Tensor | None = None,
    ) -> NeighborListResult:
        call = parse_call(positions, cell, pbc, batch, self.cutoff, self.half_list, self.max_pairs)
        if self.skin and holds_real_values(call) and (self.max_pairs is None or not on_cuda_path(positions.device)):
            return as_result(SearchWithSkin.apply(*call, self), positions.dtype)
        return as_result(neighbor_list_op(*call), positions.dtype)

    def extra_repr(self) -> str:
        return f"cutoff={self.cutoff}, half={self.half_list}, skin={self.skin}, max_pairs={self.max_pairs}"
