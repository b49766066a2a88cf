"""Neighbor list: every pair of atoms closer than a cutoff, across periodic images and batches.

A call goes through this folder in one direction: `parse`, then `op`, which runs `build`, `count` and `write`, and last
`derivatives`. A `skin` keeps the pairs of one such search, and filters them at later calls.
Pickles name `NeighborList` and the result by this file, so they stay in it.
"""

from typing import NamedTuple

import torch

from gpulab.layers.neighbor_list.derivatives import detached, with_derivatives
from gpulab.layers.neighbor_list.op import neighbor_list_op
from gpulab.layers.neighbor_list.pairs import may_wait
from gpulab.layers.neighbor_list.parse import Call, Periodicity, parse_call, parse_options
from gpulab.layers.neighbor_list.skin import SearchWithSkin, Skin
from gpulab.layers.neighbor_list.write import Outputs
from gpulab.layers.search.checks import check_length
from gpulab.layers.torch_internals import holds_real_values, is_transformed

__all__ = ["NeighborList", "NeighborListResult", "neighbor_list"]


class NeighborListResult(NamedTuple):
    edge_index: torch.Tensor  # (2, E) atoms i (ascending) and j
    shifts: torch.Tensor  # (E, 3) cell images crossed
    vectors: torch.Tensor  # (E, 3) positions[j] - positions[i] + shifts.to(cell) @ cell
    distances: torch.Tensor  # (E,)
    num_pairs: torch.Tensor  # the true count, also with `max_pairs`


def search_afresh(call: Call) -> Outputs:
    if is_transformed(call.positions, call.cell):  # the op does this too, but not for meta tensors
        return with_derivatives(call, neighbor_list_op(*detached(call)))
    return neighbor_list_op(*call)


def as_result(outputs: Outputs, dtype: torch.dtype) -> NeighborListResult:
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
    loop: bool = False,
    pad_index: int | None = None,
    on_overflow: str = "raise",
) -> NeighborListResult:
    """Every pair of atoms at a distance `< cutoff`, with twice differentiable vectors and distances.

    `positions` is `(N, 3)`, wrapped or not. `cell` is `(3, 3)` or `(B, 3, 3)`, lattice vectors in rows;
    `pbc` is a flag, three flags or `(B, 3)`; `batch` may come in any order. `half` keeps `i <= j`, and
    `loop` adds each atom's pair with itself. A cell may have any handedness, and is not checked if it has no atoms.

    With `max_pairs` the shapes are fixed. Unused slots have distance `cutoff`, and index -1 with a zero
    vector, or `pad_index` with the vector `(cutoff, 0, 0)`. Pairs that do not fit are an error.
    With `on_overflow="nan"`, every distance is NaN instead, and `num_pairs` says how many slots are needed.
    A CUDA call then never waits, unless `pbc` is a tensor on the device that comes without a `cell`.
    """
    call = parse_call(positions, cell, pbc, batch, cutoff, half, max_pairs, loop, pad_index, on_overflow)
    return as_result(search_afresh(call), positions.dtype)


class NeighborList(torch.nn.Module):
    """`neighbor_list` as a module. With a skin, it searches to `cutoff + skin` and only filters those
    candidates until an atom has moved about half the skin. Wrapping and a slowly changing cell do no harm.
    The pairs are sorted, so their order does not depend on the last search, as a checkpoint needs.

    Testing the moves reads the device, so a compiled or traced call has no skin, nor has CUDA with `max_pairs`.
    """

    _candidates: Skin | None = None
    loop, pad_index, on_overflow = False, None, "raise"  # for a pickled module that lacks them

    def __init__(
        self,
        cutoff: float,
        *,
        half: bool = False,
        skin: float = 0.0,
        max_pairs: int | None = None,
        loop: bool = False,
        pad_index: int | None = None,
        on_overflow: str = "raise",
    ) -> None:
        super().__init__()
        options = parse_options(torch.float64, cutoff, half, max_pairs, loop, pad_index, on_overflow)
        self.cutoff, self.half_list, self.max_pairs, self.loop, self.pad_index, self.on_overflow = options
        self.skin = check_length("skin", skin)
        self.searches = 0  # how often the skin's candidates were rebuilt

    def forward(
        self,
        positions: torch.Tensor,
        cell: torch.Tensor | None = None,
        pbc: Periodicity = None,
        batch: torch.Tensor | None = None,
    ) -> NeighborListResult:
        options = self.cutoff, self.half_list, self.max_pairs, self.loop, self.pad_index, self.on_overflow
        call = parse_call(positions, cell, pbc, batch, *options)
        if not self.skin:
            return as_result(search_afresh(call), positions.dtype)
        if is_transformed(call.positions, call.cell) or not holds_real_values(*call) or not may_wait(call):
            return as_result(search_afresh(call._replace(ordered=True)), positions.dtype)
        return as_result(SearchWithSkin.apply(*call, self), positions.dtype)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_candidates": None}

    def extra_repr(self) -> str:
        return (
            f"cutoff={self.cutoff}, half={self.half_list}, skin={self.skin}, max_pairs={self.max_pairs}, "
            f"loop={self.loop}, pad_index={self.pad_index}, on_overflow={self.on_overflow!r}"
        )
