"""How the kernels hand numbers on to each other: two at a time, in one store and one load."""

import warp as wp

from gpulab.layers.neighbor_list.formula import is_zero
from gpulab.layers.search.packs import load, store

SHIFTED = -(2**31)  # a bit in `j`, which says that a shift is stored beside it. Most pairs have none.


@wp.struct
class Records:
    """Pairs on their way to the result."""

    atoms: wp.array[wp.int64]
    shifts: wp.array[wp.vec3i]


@wp.func
def write_row(rows: wp.array[wp.int64], row: int, high: int, low: int) -> None:
    store(rows, row, wp.int64(high) << wp.int64(32) | wp.int64(wp.uint32(low)))


@wp.func
def read_row(rows: wp.array[wp.int64], row: int) -> tuple[int, int]:
    both = load(rows, row)
    return int(both >> wp.int64(32)), int(both)


@wp.func
def write_record(records: Records, row: int, i: int, j: int, shift: wp.vec3i) -> None:
    if not is_zero(shift):
        store(records.shifts, row, shift)
        j |= SHIFTED
    write_row(records.atoms, row, i, j)


@wp.func
def read_record(records: Records, row: int) -> tuple[int, int, wp.vec3i]:
    i, j = read_row(records.atoms, row)
    return i, j & ~SHIFTED, load(records.shifts, row) if j < 0 else wp.vec3i()
