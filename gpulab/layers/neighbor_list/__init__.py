"""Neighbor list: every pair of atoms closer than a cutoff, across periodic images and batches.

A call goes through this folder in one direction: `parse`, then `eager` or `op`, and last `derivatives`. In between,
`few_atoms` searches a small system, and `build`, `count` and `write` any other. A `skin` keeps the pairs of one such
search, and filters them at later calls.
Pickles name `NeighborList` and the result by this file, so they stay in it.
"""

import functools
from typing import NamedTuple

import torch

from gpulab.layers.neighbor_list.derivatives import detached, with_derivatives
from gpulab.layers.neighbor_list.eager import Finder, search_eagerly
from gpulab.layers.neighbor_list.op import find_pairs, neighbor_list_op
from gpulab.layers.neighbor_list.parse import Call, Periodicity, parse_call, parse_options
from gpulab.layers.neighbor_list.skin import Skin, find_with_skin
from gpulab.layers.search.checks import check_length
from gpulab.layers.torch_internals import holds_real_values, is_transformed

__all__ = ["NeighborList", "NeighborListResult", "neighbor_list"]


class NeighborListResult(NamedTuple):
    edge_index: torch.Tensor  # (2, E) atoms i (ascending) and j
    shifts: torch.Tensor  # (E, 3) cell images crossed
    vectors: torch.Tensor  # (E, 3) positions[j] - positions[i] + shifts.to(cell) @ cell
    distances: torch.Tensor  # (E,)
    num_pairs: torch.Tensor  # the true count, also with `max_pairs`


def run_call(call: Call, find: Finder, dtype: torch.dtype) -> NeighborListResult:
    """`find` serves an ordinary call. One that is traced or transformed needs the op, which gives the same result."""
    if is_transformed(call.positions, call.cell):  # the op does this too, but not for meta tensors
        outputs = with_derivatives(call, neighbor_list_op(*detached(call)))
    elif holds_real_values(call.positions, call.cell, call.pbc, call.batch):
        outputs = search_eagerly(call, find)
    else:
        outputs = neighbor_list_op(*call)
    vectors, distances, edge_index, shifts, num_pairs = outputs
    if vectors.dtype != dtype:
        vectors, distances = vectors.to(dtype), distances.to(dtype)
    return NeighborListResult(edge_index, shifts, vectors, distances, num_pairs)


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
    return run_call(call, find_pairs, positions.dtype)


class NeighborList(torch.nn.Module):
    """`neighbor_list` as a module. With a skin, it searches to `cutoff + skin` and only filters those
    candidates until an atom has moved about half the skin. Wrapping and a slowly changing cell do no harm.
    The order of the pairs does not depend on the last search, as a checkpoint needs.

    It searches afresh where that is quicker: for a few atoms, and for many pairs. Testing the moves reads the device,
    so a compiled or traced call has no skin either, nor has CUDA with `max_pairs`.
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
        self.searches = 0  # how many calls with a skin had to search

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
            return run_call(call, find_pairs, positions.dtype)
        return run_call(call._replace(ordered=True), functools.partial(find_with_skin, self), positions.dtype)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_candidates": None}

    def extra_repr(self) -> str:
        return (
            f"cutoff={self.cutoff}, half={self.half_list}, skin={self.skin}, max_pairs={self.max_pairs}, "
            f"loop={self.loop}, pad_index={self.pad_index}, on_overflow={self.on_overflow!r}"
        )
