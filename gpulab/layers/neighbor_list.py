"""Neighbor list: every pair of atoms closer than a cutoff, across periodic images and batches."""

from typing import Any, NamedTuple

import torch

from gpulab.layers.lattice import Periodicity, parse_cell
from gpulab.layers.neighbor_derivatives import detached, needs_plain_torch, with_derivatives
from gpulab.layers.neighbor_op import neighbor_list_op, parse_size
from gpulab.layers.neighbor_pairs import Call
from gpulab.layers.neighbor_skin import SearchWithSkin, Skin
from gpulab.layers.search.checks import (
    FLOATS,
    MAX_ROWS,
    check_batch,
    check_length,
    check_tensor,
    holds_real_values,
    search_dtype,
)
from gpulab.layers.search.devices import on_cuda_path

__all__ = ["NeighborList", "NeighborListResult", "neighbor_list"]


Options = tuple[float, bool, int | None, bool, int | None, str]  # those of `parse_options`


class NeighborListResult(NamedTuple):
    edge_index: torch.Tensor  # (2, E) atoms i (ascending) and j
    shifts: torch.Tensor  # (E, 3) cell images crossed
    vectors: torch.Tensor  # (E, 3) positions[j] - positions[i] + shifts.to(cell) @ cell
    distances: torch.Tensor  # (E,)
    num_pairs: torch.Tensor  # the true count, also with `max_pairs`


def parse_options(
    dtype: torch.dtype, cutoff: Any, half: Any, max_pairs: Any, loop: Any, pad_index: Any, on_overflow: Any
) -> Options:
    for name, flag in (("half", half), ("loop", loop)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be a bool, got {type(flag).__name__}")
    if on_overflow not in ("raise", "nan"):
        raise ValueError(f"on_overflow must be 'raise' or 'nan', got {on_overflow!r}")
    cutoff = check_length("cutoff", cutoff, dtype, allow_zero=False)
    return cutoff, half, parse_size("max_pairs", max_pairs, 1), loop, parse_size("pad_index", pad_index, 0), on_overflow


def parse_call(positions: Any, cell: Any, pbc: Any, batch: Any, *options: Any) -> Call:
    check_tensor("positions", positions, FLOATS)
    if positions.ndim != 2 or positions.shape[1] != 3:
        raise ValueError(f"positions must have shape (N, 3), N up to {MAX_ROWS:,}, got {tuple(positions.shape)}")
    if batch is not None:
        check_batch("batch", batch, positions)
        batch = batch.long()
    cell, pbc = parse_cell(positions, cell, pbc, batched=batch is not None)
    dtype = search_dtype(positions.dtype)
    return Call(positions.to(dtype), cell, pbc, batch, *parse_options(dtype, *options))


def search_afresh(call: Call) -> tuple[torch.Tensor, ...]:
    if needs_plain_torch(call):  # the op does this too, but not for meta tensors
        return with_derivatives(call, neighbor_list_op(*detached(call)))
    return neighbor_list_op(*call)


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
    loop: bool = False,
    pad_index: int | None = None,
    on_overflow: str = "raise",
) -> NeighborListResult:
    """Every pair of atoms at a distance `< cutoff`, with twice differentiable vectors and distances.

    `positions` is `(N, 3)`, wrapped or not. `cell` is `(3, 3)` or `(B, 3, 3)`, lattice vectors in rows;
    `pbc` is a flag, three flags or `(B, 3)`; `batch` may come in any order. `half` keeps `i <= j`, and
    `loop` adds each atom's pair with itself.

    With `max_pairs` the shapes are fixed. Unused slots have distance `cutoff`, and index -1 with a zero
    vector, or `pad_index` with the vector `(cutoff, 0, 0)`. Pairs that do not fit are an error.
    With `on_overflow="nan"`, every distance is NaN instead, and `num_pairs` says how many slots are needed.
    """
    call = parse_call(positions, cell, pbc, batch, cutoff, half, max_pairs, loop, pad_index, on_overflow)
    return as_result(search_afresh(call), positions.dtype)


class NeighborList(torch.nn.Module):
    """`neighbor_list` as a module. With a skin, it searches to `cutoff + skin` and only filters those
    candidates until an atom has moved about half the skin. Wrapping and a slowly changing cell do no harm.

    That test reads the device, so the skin is not used in a compiled or traced call, nor on CUDA with `max_pairs`.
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
        if not self.skin or (self.max_pairs is not None and on_cuda_path(positions.device)):
            return as_result(search_afresh(call), positions.dtype)
        if needs_plain_torch(call) or not holds_real_values(*call):
            return as_result(search_afresh(call._replace(ordered=True)), positions.dtype)
        return as_result(SearchWithSkin.apply(*call, self), positions.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_candidates": None}

    def extra_repr(self) -> str:
        return (
            f"cutoff={self.cutoff}, half={self.half_list}, skin={self.skin}, max_pairs={self.max_pairs}, "
            f"loop={self.loop}, pad_index={self.pad_index}, on_overflow={self.on_overflow!r}"
        )
