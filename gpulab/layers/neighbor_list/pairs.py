"""What all the kernels share: the atoms, the one formula that decides a pair, and how a pair is stored on its way."""

from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.search.compiling import per_precision
from gpulab.layers.search.devices import path_for
from gpulab.layers.search.packs import load, load_wide, store

SHIFTED = wp.int64(2**31)  # a record is two numbers, `a << 32 | b`, plus this bit if a shift is stored beside it


@per_precision
def atoms_struct(dtype: torch.dtype) -> type:
    real: Any = wp.dtype_from_torch(dtype)

    @wp.struct
    class Atoms:
        positions: wp.array[wp.types.vector(4, real)]  # padded, so that one wide load reads a position
        cutoff: real
        half: bool
        loop: bool
        batched: bool
        batch: wp.array[wp.int64]
        periodic: bool
        cell_per_system: bool
        cells: wp.array[wp.mat33d]  # with zeros for the rows of open axes
        fixed_shape: bool
        tally: wp.array[wp.int64]

    return Atoms


@wp.struct
class Records:
    """Each record is two numbers and a shift: the atoms `i` and `j` of a pair, or a pack and the mask of its hits.
    Most have no shift, and then cost only one store and one load."""

    numbers: wp.array[wp.int64]
    shifts: wp.array[wp.vec3i]


@wp.struct
class Candidates:
    every_pair: bool  # of a small molecule. Otherwise the candidates are the records.
    records: Records
    wrapped: bool  # since the records were written, by so many periodic cells for each atom
    jumps: wp.array[wp.vec4i]
    picked: bool  # pair p of the result is candidate `picks[p]`. Otherwise it is candidate p.
    picks: wp.array[wp.int64]


@wp.func
def write_record(records: Records, row: int, a: int, b: int, shift: wp.vec3i):
    numbers = wp.int64(a) << wp.int64(32) | wp.int64(b)
    if not is_zero(shift):
        store(records.shifts, row, shift)
        numbers |= SHIFTED
    store(records.numbers, row, numbers)


@wp.func
def read_record(records: Records, row: int) -> tuple[int, int, wp.vec3i]:
    numbers = load(records.numbers, row)
    shift = load(records.shifts, row) if numbers & SHIFTED != 0 else wp.vec3i()
    return int(numbers >> wp.int64(32)), int(numbers & ~SHIFTED), shift


@wp.func
def read_candidate(atoms: Any, candidates: Candidates, row: int) -> tuple[int, int, wp.vec3i]:
    if candidates.every_pair:
        return row // atoms.positions.shape[0], row % atoms.positions.shape[0], wp.vec3i()
    i, j, shift = read_record(candidates.records, row)
    if candidates.wrapped:
        shift += xyz(load_wide(candidates.jumps, i) - load_wide(candidates.jumps, j))
    return i, j, shift


@wp.func
def is_zero(shift: wp.vec3i) -> bool:
    return (shift[0] | shift[1] | shift[2]) == 0


@wp.func
def xyz(padded: Any):
    return wp.vector(padded[0], padded[1], padded[2])


@wp.func
def system_of(atoms: Any, i: int) -> wp.int64:
    return load(atoms.batch, i) if atoms.batched else wp.int64(0)


@wp.func
def cell_of(atoms: Any, i: int) -> int:
    return wp.clamp(int(atoms.batch[i]), 0, atoms.cells.shape[0] - 1) if atoms.cell_per_system else 0


@wp.func
def pair_vector(atoms: Any, i: int, j: int, shift: wp.vec3i):
    """The one formula that decides a pair. It is exactly antisymmetric, so both directions agree."""
    start, end = xyz(load_wide(atoms.positions, i)), xyz(load_wide(atoms.positions, j))
    if is_zero(shift):
        return end - start
    # Two long vectors cancel here, which float32 cannot afford.
    return type(start)(wp.vec3d(end) - wp.vec3d(start) + wp.vec3d(shift) * load(atoms.cells, cell_of(atoms, i)))


@wp.func
def is_listed(atoms: Any, i: int, j: int, shift: wp.vec3i) -> bool:
    direction = j - i  # a half list keeps the positive direction. An atom's own images go by their shift.
    for axis in range(3):
        direction = wp.where(direction == 0, shift[axis], direction)
    return (direction >= 0 or not atoms.half) and wp.length(pair_vector(atoms, i, j, shift)) < atoms.cutoff


def pair_bytes(positions: torch.Tensor) -> int:
    return 28 + 4 * positions.itemsize


def may_wait(call: Call) -> bool:
    """Whether the host may read the count of the pairs."""
    return call.max_pairs is None or not path_for(call.positions.device).reading_waits
