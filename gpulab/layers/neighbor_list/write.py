"""Write the pairs that were counted: their atoms, shifts, vectors and distances."""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.build import build_kernels
from gpulab.layers.neighbor_list.count import count_kernels
from gpulab.layers.neighbor_list.pairs import (
    SHIFTED,
    Candidates,
    Records,
    atoms_struct,
    is_zero,
    may_wait,
    pair_bytes,
    pair_vector,
    read_candidate,
    read_record,
    write_record,
    xyz,
)
from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.devices import path_for
from gpulab.layers.search.launch import launch
from gpulab.layers.search.packs import LANES, load, load_wide, store, take_lane
from gpulab.layers.search.pages import allocate
from gpulab.layers.search.structs import Struct
from gpulab.layers.search.tally import budget_of, pairs_of, read_total
from gpulab.layers.torch_internals import assert_on_device

BAD_VALUES = (
    "neighbor_list needs finite positions within its limits, a cell that is neither singular nor tiny beside the "
    "cutoff, and a batch that is not negative and has its cells. To see the fault, call it without max_pairs"
)
MORE_ROOM = "Raise max_pairs, or pass on_overflow='nan' and compare num_pairs with it"

# vectors, distances, edge_index, shifts and num_pairs
Outputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


@wp.func
def rows_used(atoms: Any, out: Any) -> int:
    """How many pairs there are, or -1 if they do not fit."""
    total = load(atoms.tally, atoms.tally.shape[0] - 2)
    return wp.where(budget_of(atoms.tally) >= 0 and total <= out.i.shape[0], int(total), -1)


@wp.func
def write_pair(out: Any, row: int, i: int, j: int, shift: wp.vec3i, vector: Any):
    store(out.i, row, wp.int64(i))
    store(out.j, row, wp.int64(j))
    store(out.shifts, row, shift)
    store(out.vectors, row, vector)
    store(out.distances, row, wp.length(vector))


@per_precision
def write_kernels(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    Atoms: Any = atoms_struct(dtype)
    Search: Any = build_kernels(dtype).Search
    Walk = count_kernels(dtype).Walk
    save_hits = count_kernels(dtype).save_hits

    @wp.struct
    class Pairs:
        i: wp.array[wp.int64]
        j: wp.array[wp.int64]
        shifts: wp.array[wp.vec3i]
        vectors: wp.array[vec3]
        distances: wp.array[real]

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def list_neighbors(first: int, search: Search, out: Pairs, as_records: bool) -> None:
        """A thread for each atom: turn its saved hits into pairs. One flat loop over them keeps a warp in step."""
        i, walk = first + wp.tid(), Walk()
        walk.atom = i
        if rows_used(search.atoms, out) < 0:
            return
        pair, end = pairs_of(search.atoms.tally, i)
        first_row = i * search.saved_rows
        overwritten = pair < end and int(search.saved.numbers[first_row] & ~SHIFTED) == 0  # the first mask is empty
        while pair < end:
            if overwritten:  # search again, a round at a time
                save_hits(search, walk)
            row, pack, hits, image_shift = int(first_row), wp.int32(0), wp.int32(0), wp.vec3i()
            while pair < end and (hits != 0 or row < first_row + search.saved_rows):
                if hits == 0:
                    pack, hits, image_shift = read_record(search.saved, row)
                    row += 1
                label = load_wide(search.labels, LANES * pack + take_lane(hits))
                j, shift = label[3], image_shift - xyz(label)
                if j == i and is_zero(shift) and not search.atoms.loop:
                    continue
                if as_records:  # for `write_pairs` to complete in place
                    write_record(Records(out.j, out.shifts), pair, i, j, shift)
                else:
                    write_pair(out, pair, i, j, shift, pair_vector(search.atoms, i, j, shift))
                pair += 1

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def write_pairs(first: int, atoms: Atoms, candidates: Candidates, out: Pairs) -> None:
        """A thread for each pair, so that neighboring threads write neighboring rows of each output."""
        row = first + wp.tid()
        if not atoms.fixed_shape or row < rows_used(atoms, out):
            candidate = int(load(candidates.picks, row)) if candidates.picked else row
            i, j, shift = read_candidate(atoms, candidates, candidate)
            write_pair(out, row, i, j, shift, pair_vector(atoms, i, j, shift))

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def pad_pairs(first: int, atoms: Atoms, pad_index: int, out: Pairs) -> None:
        """A thread for each row: mark it as unused, or as NaN if the pairs did not fit."""
        row, used = first + wp.tid(), rows_used(atoms, out)
        if used < 0:
            write_pair(out, row, pad_index, pad_index, wp.vec3i(), vec3(real(wp.nan)))
        elif row >= used:
            x = wp.where(pad_index < 0, real(0.0), atoms.cutoff)
            write_pair(out, row, pad_index, pad_index, wp.vec3i(), vec3(x, real(0.0), real(0.0)))
            out.distances[row] = atoms.cutoff

    return SimpleNamespace(Pairs=Pairs, list=list_neighbors, write=write_pairs, pad=pad_pairs)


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


def new_pairs(call: Call, atoms: Struct, rows: int) -> tuple[Outputs, Struct]:
    """The outputs, with their unused rows marked, and their struct."""
    kernels = write_kernels(call.positions.dtype)
    vectors, distances, edge_index, shifts = empty_outputs(rows, call.positions)
    i, j = edge_index
    out = Struct(kernels.Pairs(), i=i, j=j, shifts=shifts, vectors=vectors, distances=distances)
    pad_index = -1 if call.pad_index is None else call.pad_index
    launch(kernels.pad, call.max_pairs or 0, i.device, atoms=atoms, pad_index=pad_index, out=out)
    return (vectors, distances, edge_index, shifts, atoms.tally[-2].clone()), out


def write_counted(call: Call, search: Struct) -> Outputs | None:
    """The pairs that `count_pairs` found, or None if it gave up."""
    if (rows := count_rows(call, search.atoms.tally)) is None:
        return None
    kernels, device = write_kernels(call.positions.dtype), call.positions.device
    (outputs, out), as_records = new_pairs(call, search.atoms, rows), path_for(device).thread_per_pair
    launch(kernels.list, len(call.positions), device, searching=True, search=search, out=out, as_records=as_records)
    if as_records:
        candidates = Struct(Candidates())
        candidates.records.set(numbers=out.j, shifts=out.shifts)
        launch(kernels.write, rows, device, atoms=search.atoms, candidates=candidates, out=out)
    return outputs


def write_kept(call: Call, atoms: Struct, candidates: Struct, keep: torch.Tensor) -> Outputs | None:
    """The candidates that passed their test, or None if the search gave up."""
    path, kernel = path_for(keep.device), write_kernels(call.positions.dtype).write
    atoms.tally[:1].fill_(path.count_true(keep))
    if (rows := count_rows(call, atoms.tally)) is None:
        return None
    outputs, out = new_pairs(call, atoms, rows)
    candidates.set(picked=True, picks=path.true_rows(keep, rows))
    launch(kernel, rows, keep.device, brief=True, atoms=atoms, candidates=candidates, out=out)
    return outputs
