"""One atom's way through the periodic images that its sphere reaches, and through the packs around it in each.

It saves what it finds in rows of two numbers. For each image with hits, two rows of heading hold the shift. Each row
after them holds a pack, and the mask of its hits.
"""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.atoms import cell_of, is_periodic, is_wanted, pair_vector_for, system_of, xyz
from gpulab.layers.neighbor_list.build import FACE_OFFSET, build_kernels, is_one_cell, moved_back, spread_of
from gpulab.layers.neighbor_list.formula import add_rows, is_zero
from gpulab.layers.neighbor_list.records import read_row, write_row
from gpulab.layers.search.cells import Scan, next_pack, start_scan
from gpulab.layers.search.compiling import per_precision
from gpulab.layers.search.masks import LANES, any_just_negative, negative_lanes, take_lane
from gpulab.layers.search.packs import load_wide, squares_over

HEADING, HEADING_ROWS = -1, 2  # in place of a mask, it says that a heading starts
IN_DOUBT = 1 << LANES  # a mark on a mask of hits
ROUNDING = 1e-6  # many times float32's. float64 loses as much in wrapping an atom from a billion cutoffs away.


@per_precision
def walk_for(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    Search: Any = build_kernels(dtype).Search
    pair_vector = pair_vector_for(dtype)

    @wp.struct
    class Walk:
        atom: int
        wraps: wp.vec3i
        first_image: wp.vec3i  # for most atoms, all three are zero
        last_image: wp.vec3i
        image: wp.vec3i
        query: vec3  # the atom, moved to the current image
        shift: wp.vec3i  # of its pairs there, before the other atom's wraps
        outer: real  # no pair has a larger squared distance
        doubt: real  # so far under that, the rounding of the wrapped atoms might matter
        scan: Scan
        finished: bool

    @wp.func
    def enter_image(search: Search, walk: wp.ref[Walk]) -> None:
        atoms, shift = search.atoms, wp.vec3i(walk.wraps)
        if not is_zero(walk.image):
            shift += walk.image * search.lattices.each[cell_of(atoms, walk.atom)].whole_steps
        place = moved_back(search, walk.atom, shift)
        walk.query = vec3(place)
        walk.shift = shift
        error = real(ROUNDING) * (atoms.cutoff + real(is_periodic(atoms)) * wp.max(wp.abs(walk.query)))
        walk.outer = (atoms.cutoff + error) * (atoms.cutoff + error)
        walk.doubt = real(4.0) * error * (atoms.cutoff + error)
        if is_one_cell(search, walk.atom):
            walk.scan = start_scan(wp.vec3d(), system_of(atoms, walk.atom), False)
        else:
            walk.scan = start_scan(place * search.cells_per_length, system_of(atoms, walk.atom), True)

    @wp.func
    def start_walk(search: Search, atom: int, wraps: wp.vec3i) -> Walk:
        walk = Walk()
        walk.atom = atom
        walk.wraps = wraps
        if is_periodic(search.atoms):
            lattice, home = search.lattices.each[cell_of(search.atoms, atom)], vec3(moved_back(search, atom, wraps))
            fraction = add_rows(vec3(real(FACE_OFFSET)), home, lattice.rounded_duals)
            reach = lattice.reach + real(ROUNDING) * (vec3(real(1.0)) + spread_of(lattice, home))
            for axis in range(3):
                walk.first_image[axis] = int(wp.floor(fraction[axis] - reach[axis]))
                walk.last_image[axis] = int(wp.floor(fraction[axis] + reach[axis]))
        walk.image = walk.first_image
        enter_image(search, walk)
        return walk

    @wp.func
    def next_image(search: Search, walk: wp.ref[Walk]) -> None:
        """Count up like an odometer. The walk is finished once every axis has turned over."""
        walk.finished = True
        for axis in range(3):
            if walk.finished:
                walk.finished = walk.image[axis] == walk.last_image[axis]
                walk.image[axis] = wp.where(walk.finished, walk.first_image[axis], walk.image[axis] + 1)
        if not walk.finished:
            enter_image(search, walk)

    @wp.func
    def settle_rows(search: Search, walk: Walk, first: int, end: int) -> tuple[int, int]:
        """Put the hits in doubt to the exact formula, and drop what a half list leaves out. Returns where the rows
        that still have hits now end, and how many hits were dropped."""
        atoms, i, kept, dropped = search.atoms, walk.atom, int(first), wp.int32(0)
        for row in range(first, end):
            pack, marked = read_row(search.saved, row)
            hits, in_doubt = marked & ~IN_DOUBT, marked >= IN_DOUBT
            unsettled = wp.where(in_doubt or atoms.half, hits, 0)
            while unsettled != 0:
                lane = take_lane(unsettled)
                label = load_wide(search.labels, LANES * pack + lane)
                j, shift = label[3], walk.shift - xyz(label)
                stays = is_wanted(atoms, i, j, shift) or (j == i and is_zero(shift))  # it always hits itself
                if not stays or (in_doubt and not wp.length(pair_vector(atoms, i, j, shift)) < atoms.cutoff):
                    hits ^= 1 << lane
                    dropped += 1
            write_row(search.saved, kept, pack, hits)
            kept += int(hits != 0)
        return kept, dropped

    @wp.func
    def save_hits(search: Search, walk: wp.ref[Walk], owner: int) -> tuple[int, int]:
        """Walk on until no pack is left, or the owner's rows are full. Returns the hits, and where their rows end."""
        row, end, found = owner * search.saved_rows, (owner + 1) * search.saved_rows, wp.int32(0)
        while row + HEADING_ROWS < end and not walk.finished:
            first, marks = row + HEADING_ROWS, wp.int32(0)
            row = first
            while row < end and next_pack(search.cells, walk.scan):
                excess = squares_over(load_wide(search.packs, walk.scan.pack), walk.query, walk.outer)
                hits = walk.scan.lanes & negative_lanes(excess)
                marked = hits | wp.where(any_just_negative(excess, walk.doubt), IN_DOUBT, 0)
                write_row(search.saved, row, walk.scan.pack, marked)
                marks |= marked
                found += wp.bit_count(hits)
                row += int(hits != 0)  # an empty row is overwritten, which is cheaper than a branch
            is_image_done = row < end
            if marks >= IN_DOUBT or search.atoms.half:  # apart from the loop above, which so keeps its registers
                row, dropped = settle_rows(search, walk, first, row)
                found -= dropped
            if row > first:
                write_row(search.saved, first - HEADING_ROWS, walk.shift[0], HEADING)
                write_row(search.saved, first - 1, walk.shift[1], walk.shift[2])
            else:
                row -= HEADING_ROWS
            if is_image_done:
                next_image(search, walk)
        return found, row

    return SimpleNamespace(Walk=Walk, start_walk=start_walk, save_hits=save_hits)
