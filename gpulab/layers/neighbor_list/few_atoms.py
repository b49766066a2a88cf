"""Search a small molecule or crystal in two launches, with no sort. Here Python's time is nearly all of the time.

A thread tests one atom against a few others, in each image that might be in reach. The first launch counts the pairs,
and the second writes them, in order. A cell or an atom that would strain the precision is left to the full search.
"""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.atoms import (
    atoms_struct,
    cell_of,
    check_atom,
    fill_atoms,
    is_periodic,
    is_wanted,
    periodic_axes,
    periodic_rows,
)
from gpulab.layers.neighbor_list.formula import LONGEST_CELL, add_rows, formula_for
from gpulab.layers.neighbor_list.outputs import (
    Outputs,
    count_rows,
    may_wait,
    new_pairs,
    output_kernels,
    rows_used,
    write_pair,
)
from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.launch import launch
from gpulab.layers.search.masks import LANES, lanes_between, take_lane
from gpulab.layers.search.packs import load
from gpulab.layers.search.structs import Struct
from gpulab.layers.search.tally import give_up, pairs_of

FEW_ATOMS = 100
# Within these limits, rounding moves a fractional coordinate by far less than the margin, and every shift is near.
MOST_REACH, FARTHEST, MARGIN = 6.0, 28.0, 0.01  # in cells
LEAST_VOLUME = 0.25  # of a box with the same sides


@per_precision
def few_kernels(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    mat33: Any = wp.types.matrix((3, 3), real)
    Atoms: Any = atoms_struct(dtype)
    Pairs: Any = output_kernels(dtype).Pairs
    Cell: Any = formula_for(dtype).Cell
    split_cell, near_vector = formula_for(dtype).split_cell, formula_for(dtype).near_vector

    @wp.struct
    class Center:
        """A thread's own atom, and what it knows of the cell."""

        i: int
        position: vec3
        group: int  # the first of the atoms that it is tested against
        rows: mat33  # of the cell, with zeros for open axes
        cell: Cell
        square: real  # of the cutoff
        duals: mat33  # position * duals gives the fractional coordinates
        reach: vec3  # a little more than the cutoff, in those coordinates
        is_wide: bool  # so that only the nearest image can be in reach
        is_strained: bool

    @wp.func
    def read_cell(atoms: Atoms, center: wp.ref[Center]) -> None:
        number, per_cutoff = cell_of(atoms, center.i), real(1.0) / atoms.cutoff
        periodic = periodic_axes(atoms, number)
        rows = periodic_rows(atoms.given_cells[number], periodic)
        basis = per_cutoff * rows  # in cutoffs, so that no unit of length can overflow
        overlaps = basis * wp.transpose(basis) + wp.diag(vec3(real(1.0)) - vec3(periodic))
        inverse = wp.inverse(overlaps)
        center.rows = rows
        center.square = atoms.cutoff * atoms.cutoff
        center.cell = split_cell(rows, atoms.cutoff)
        center.duals = per_cutoff * (wp.transpose(basis) * inverse)
        for axis in range(3):
            center.reach[axis] = wp.where(periodic[axis], wp.sqrt(inverse[axis, axis]), real(0.0)) + real(MARGIN)
        box = overlaps[0, 0] * overlaps[1, 1] * overlaps[2, 2]
        is_upright = wp.determinant(overlaps) > real(LEAST_VOLUME * LEAST_VOLUME) * box
        distance = wp.length(per_cutoff * center.position)
        is_near = distance < real(LONGEST_CELL) and distance * wp.max(center.reach) < real(FARTHEST)
        is_thick = wp.max(center.reach) < real(MOST_REACH)
        center.is_wide = wp.max(center.reach) < real(0.5)
        center.is_strained = not (is_upright and is_near and is_thick and center.cell.near_shift > 0)

    @wp.func
    def center_of(atoms: Atoms, thread: int) -> Center:
        center, groups = Center(), (atoms.given.shape[0] + LANES - 1) // LANES
        center.i = thread // groups
        center.position = load(atoms.given, center.i)
        center.group = LANES * (thread - center.i * groups)
        if is_periodic(atoms):
            read_cell(atoms, center)
        return center

    @wp.func
    def add_pair(atoms: Atoms, i: int, j: int, shift: wp.vec3i, vector: vec3, out: Pairs, row: int) -> int:
        """Returns the next free row. An empty `out` only counts."""
        if not wp.length(vector) < atoms.cutoff:
            return row
        if out.i.shape[0] > 0:
            write_pair(out, row, i, j, shift, vector)
        return row + 1

    @wp.func
    def add_image(atoms: Atoms, center: Center, j: int, end: vec3, shift: vec3, out: Pairs, row: int) -> int:
        if out.i.shape[0] == 0:  # plain float32 is enough to count a pair that is well away from the cutoff
            excess = wp.length_sq(add_rows(end - center.position, shift, center.rows)) - center.square
            if wp.abs(excess) > real(MARGIN) * center.square:
                return row + int(excess < real(0.0))
        vector = near_vector(center.position, end, shift, center.cell)
        return add_pair(atoms, center.i, j, wp.vec3i(shift), vector, out, row)

    @wp.func
    def add_pairs(atoms: Atoms, center: Center, others: int, out: Pairs, row: int) -> tuple[int, int]:
        """`others` has a bit for each atom of the group to test. Returns the next free row, and those that paired."""
        paired = wp.int32(0)
        while others != 0:
            lane, first_row = take_lane(others), int(row)
            j = center.group + lane
            end = load(atoms.given, j)
            middle = add_rows(vec3(), center.position - end, center.duals)
            if center.is_wide:
                nearest = vec3(wp.rint(middle[0]), wp.rint(middle[1]), wp.rint(middle[2]))
                row = add_image(atoms, center, j, end, nearest, out, row)
            elif not is_periodic(atoms):
                row = add_pair(atoms, center.i, j, wp.vec3i(), end - center.position, out, row)
            else:
                low, high = middle - center.reach, middle + center.reach
                for a in range(int(wp.ceil(low[0])), int(wp.floor(high[0])) + 1):
                    for b in range(int(wp.ceil(low[1])), int(wp.floor(high[1])) + 1):
                        for c in range(int(wp.ceil(low[2])), int(wp.floor(high[2])) + 1):
                            if is_wanted(atoms, center.i, j, wp.vec3i(a, b, c)):
                                row = add_image(atoms, center, j, end, vec3(real(a), real(b), real(c)), out, row)
            paired |= int(row > first_row) << lane
        return row, paired

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def count_few(first: int, atoms: Atoms, hits: wp.array[int]) -> None:
        """A thread for each atom and group."""
        thread = first + wp.tid()
        center = center_of(atoms, thread)
        check_atom(atoms, center.i, center.position)
        if center.is_strained:
            give_up(atoms.tally)
            return
        others = lanes_between(wp.where(atoms.half, center.i - center.group, 0), atoms.given.shape[0] - center.group)
        if not atoms.loop and (center.is_wide or not is_periodic(atoms)):
            others &= ~lanes_between(center.i - center.group, center.i - center.group + 1)
        for j in range(center.group, wp.min(center.group + LANES, atoms.batch.shape[0])):
            if atoms.batch[j] != atoms.batch[center.i]:
                others &= ~(1 << (j - center.group))
        pairs, paired = add_pairs(atoms, center, others, Pairs(), 0)
        atoms.tally[thread] = wp.int64(pairs)
        hits[thread] = paired

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def write_few(first: int, atoms: Atoms, hits: wp.array[int], out: Pairs) -> None:
        """The same threads again, now that each knows where its pairs go."""
        thread = first + wp.tid()
        row, _end = pairs_of(atoms.tally, thread)
        if not out.padded or rows_used(atoms.tally, out) >= 0:
            add_pairs(atoms, center_of(atoms, thread), hits[thread], out, row)

    return SimpleNamespace(count=count_few, write=write_few)


def has_few_atoms(call: Call) -> bool:
    """A call that may not wait would never learn that its cell was left to the full search."""
    count = call.positions.shape[0]
    return count == 0 or (count <= FEW_ATOMS and (call.cell is None or may_wait(call)))


def search_few(call: Call) -> Outputs | None:
    """Returns None if it gave up."""
    count, dtype, device = call.positions.shape[0], call.positions.dtype, call.positions.device
    kernels, threads = few_kernels(dtype), count * ((count + LANES - 1) // LANES)
    atoms = Struct(atoms_struct(dtype)())
    tally = torch.zeros(max(threads, 1) + 1, dtype=torch.int64, device=device)
    hits = torch.empty(threads, dtype=torch.int32, device=device)
    fill_atoms(atoms, call, tally)
    launch(kernels.count, threads, device, searching=True, atoms=atoms, hits=hits)
    tally[:-1].cumsum_(0)
    if (rows := count_rows(call, tally)) is None:
        return None
    outputs, out = new_pairs(call, tally, rows)
    launch(kernels.write, threads, device, searching=True, atoms=atoms, hits=hits, out=out)
    return outputs
