"""The result: how many rows it gets, how a pair is written to it, and how its unused rows are marked."""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.devices import path_for
from gpulab.layers.search.launch import launch
from gpulab.layers.search.packs import load, store
from gpulab.layers.search.pages import allocate
from gpulab.layers.search.structs import Struct
from gpulab.layers.search.tally import budget_of, read_total
from gpulab.layers.torch_internals import assert_on_device

BAD_VALUES = (
    "neighbor_list needs finite positions within its limits, a cell that is neither singular nor tiny beside the "
    "cutoff, and a batch that is not negative and has its cells. To see the fault, call it without max_pairs"
)
MORE_ROOM = "Raise max_pairs, or pass on_overflow='nan' and compare num_pairs with it"

# vectors, distances, edge_index, shifts and num_pairs
Outputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


@wp.func
def rows_used(tally: wp.array[wp.int64], out: Any) -> int:
    """How many pairs there are, or -1 if they do not fit."""
    total = load(tally, tally.shape[0] - 2)
    return wp.where(budget_of(tally) >= 0 and total <= out.i.shape[0], int(total), -1)


@wp.func
def write_pair(out: Any, row: int, i: int, j: int, shift: wp.vec3i, vector: Any) -> None:
    store(out.i, row, wp.int64(i))
    store(out.j, row, wp.int64(j))
    store(out.shifts, row, shift)
    store(out.vectors, row, vector)
    store(out.distances, row, wp.length(vector))


@per_precision
def output_kernels(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)

    @wp.struct
    class Pairs:
        i: wp.array[wp.int64]
        j: wp.array[wp.int64]
        shifts: wp.array[wp.vec3i]
        vectors: wp.array[vec3]
        distances: wp.array[real]
        padded: bool

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def pad_pairs(first: int, tally: wp.array[wp.int64], cutoff: real, pad_index: int, out: Pairs) -> None:
        """A thread for each row: mark it as unused, or as NaN if the pairs did not fit."""
        row, used = first + wp.tid(), rows_used(tally, out)
        if used < 0:
            write_pair(out, row, pad_index, pad_index, wp.vec3i(), vec3(real(wp.nan)))
        elif row >= used:
            x = wp.where(pad_index < 0, real(0.0), cutoff)
            write_pair(out, row, pad_index, pad_index, wp.vec3i(), vec3(x, real(0.0), real(0.0)))
            out.distances[row] = cutoff

    return SimpleNamespace(Pairs=Pairs, pad=pad_pairs)


def pair_bytes(positions: torch.Tensor) -> int:
    return 28 + 4 * positions.itemsize


def may_wait(call: Call) -> bool:
    """Whether the host may read the count of the pairs."""
    return call.max_pairs is None or not path_for(call.positions.device).reading_waits


def empty_outputs(size: int | torch.SymInt, positions: torch.Tensor) -> list[torch.Tensor]:
    real: Any = positions.dtype
    layouts = ((size, 3), real), ((size,), real), ((2, size), torch.int64), ((size, 3), torch.int32)
    return [allocate(shape, dtype, positions.device) for shape, dtype in layouts]


def count_rows(call: Call, tally: torch.Tensor) -> int | None:
    """How many rows the result gets, or None if the search gave up."""
    if call.max_pairs is not None and not may_wait(call):  # the device checks, as it does for an index out of range
        assert_on_device(tally[-1] >= 0, BAD_VALUES)
        if call.on_overflow == "raise":
            message = f"the pairs do not fit in max_pairs={call.max_pairs:,}. {MORE_ROOM}"
            assert_on_device(tally[-2] <= call.max_pairs, message)
        return call.max_pairs
    count = read_total(tally, pair_bytes(call.positions))
    if count is None or call.max_pairs is None:
        return count
    if count > call.max_pairs and call.on_overflow == "raise":
        raise ValueError(f"the {count:,} pairs do not fit in max_pairs={call.max_pairs:,}. {MORE_ROOM}")
    return call.max_pairs


def new_pairs(call: Call, tally: torch.Tensor, rows: int) -> tuple[Outputs, Struct]:
    """The outputs, with their unused rows marked, and their struct."""
    kernels = output_kernels(call.positions.dtype)
    vectors, distances, edge_index, shifts = empty_outputs(rows, call.positions)
    i, j = edge_index.unbind()
    out = Struct(kernels.Pairs(), i=i, j=j, shifts=shifts, vectors=vectors, distances=distances)
    if call.max_pairs is not None:
        out.padded, pad_index = True, -1 if call.pad_index is None else call.pad_index
        launch(kernels.pad, rows, i.device, tally=tally, cutoff=call.cutoff, pad_index=pad_index, out=out)
    return (vectors, distances, edge_index, shifts, tally[-2].clone()), out
