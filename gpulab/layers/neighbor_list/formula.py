"""The one formula for a pair's vector, `end - start + shift * cell`. It is exactly antisymmetric, so both directions of
a pair agree.

Across a face, long vectors cancel, and plain float32 would keep their rounding errors. But most GPUs are 32 or 64 times
as slow in float64. So each long vector is carried as two float32 parts: the coarse parts cancel without any rounding,
and the fine parts are too short for theirs to matter.
"""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.search.compiling import per_precision
from gpulab.layers.search.packs import multiply_add

NEAR_SHIFT = 64  # three such multiples of a coarse part's 16 bits add up exactly in float32's 24
LONGEST_CELL = 256.0  # cutoffs. As many multiples of the fine parts are then still shorter than the cutoff.


@wp.func
def is_zero(shift: wp.vec3i) -> bool:
    return (shift[0] | shift[1] | shift[2]) == 0


@wp.func
def add_rows(point: Any, factors: Any, rows: Any):
    """`point + factors * rows`, in nine instructions."""
    total = type(point)(point)
    for row in range(3):
        for axis in range(3):
            total[axis] = multiply_add(factors[row], rows[row, axis], total[axis])
    return total


@wp.func
def magnitudes(matrix: Any):
    return wp.matrix_from_rows(wp.abs(matrix[0]), wp.abs(matrix[1]), wp.abs(matrix[2]))


@per_precision
def formula_for(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    mat33: Any = wp.types.matrix((3, 3), real)
    in_two_parts = dtype == torch.float32

    @wp.struct
    class Cell:
        coarse: mat33
        fine: mat33  # the rest of the cell, exactly
        near_shift: int  # up to so many cells along each axis, the two parts are accurate
        padding: real  # to a multiple of 16 bytes, for wide loads

    @wp.func
    def split_cell(rows: mat33, cutoff: real) -> Cell:
        cell, sizes = Cell(), magnitudes(rows)
        longest = wp.max(wp.max(wp.max(sizes[0], sizes[1]), sizes[2]))
        cell.coarse = rows
        if longest <= real(LONGEST_CELL) * cutoff:
            cell.near_shift = NEAR_SHIFT
            if wp.static(in_two_parts):
                large = mat33(real(256.0) * longest)  # adding it rounds away the last 8 bits
                cell.coarse = (rows + large) - large
                cell.fine = rows - cell.coarse
        return cell

    @wp.func
    def near_vector(start: vec3, end: vec3, shift: vec3, cell: Cell) -> vec3:
        difference = end - start
        if wp.static(in_two_parts):
            rounded_end = difference + start
            lost = (end - rounded_end) - (start + (difference - rounded_end))  # by that subtraction: Knuth's two-sum
            return (difference + add_rows(vec3(), shift, cell.coarse)) + add_rows(lost, shift, cell.fine)
        else:
            return add_rows(difference, shift, cell.coarse)

    @wp.func
    def shifted_vector(start: vec3, end: vec3, shift: wp.vec3i, cell: Cell) -> vec3:
        if wp.max(wp.abs(shift)) <= cell.near_shift:
            return near_vector(start, end, vec3(shift), cell)
        return vec3(add_rows(wp.vec3d(end) - wp.vec3d(start), wp.vec3d(shift), wp.mat33d(cell.coarse + cell.fine)))

    return SimpleNamespace(Cell=Cell, split_cell=split_cell, near_vector=near_vector, shifted_vector=shifted_vector)
