"""Count each atom's pairs, and save where they were. The result's size is needed before it can be written."""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.build import FACE_OFFSET, build_kernels, cells_per_length, moved_back, wraps_of
from gpulab.layers.neighbor_list.pairs import (
    Candidates,
    atoms_struct,
    cell_of,
    is_listed,
    read_candidate,
    system_of,
    write_record,
    xyz,
)
from gpulab.layers.search.cells import Scan, next_pack, start_scan
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.launch import launch
from gpulab.layers.search.packs import LANES, lanes_within, load_wide, squared_distances, store, take_lane
from gpulab.layers.search.structs import Struct
from gpulab.layers.search.tally import LONG_ROW, budget_of, charge


@per_precision
def count_kernels(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    Atoms: Any = atoms_struct(dtype)
    Search: Any = build_kernels(dtype).Search
    rounding = 1e-6 if dtype == torch.float32 else 1e-10  # many times the real one

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def test_pairs(first: int, atoms: Atoms, candidates: Candidates, keep: wp.array[bool]) -> None:
        """A thread for each pair of a small molecule: does it belong in the list?"""
        row = first + wp.tid()
        i, j, shift = read_candidate(atoms, candidates, row)
        may_pair = (i != j or atoms.loop) and system_of(atoms, i) == system_of(atoms, j)
        store(keep, row, may_pair and is_listed(atoms, i, j, shift))

    @wp.struct
    class Walk:
        """One atom's way through the periodic images that its sphere reaches: for most atoms, only one."""

        atom: int
        images: int
        images_done: int
        query: vec3  # the atom, moved to the current image
        shift: wp.vec3i  # of its pairs there, before the other atom's wraps
        inner: real  # between these squared distances, the rounding of the wrapped atoms might matter
        outer: real
        scan: Scan
        finished: bool

    @wp.func
    def next_image(search: Search, walk: wp.ref[Walk]) -> bool:
        """Move the atom to the next image that its sphere reaches, or return False if none is left."""
        if walk.images_done > 0 and walk.images_done == walk.images:
            return False
        shift, image, cutoff = wraps_of(search, walk.atom), wp.vec3d(), search.atoms.cutoff
        walk.images = 1
        if search.atoms.periodic:
            home, lattice = moved_back(search, walk.atom, shift), cell_of(search.atoms, walk.atom)
            for axis in range(3):
                dual = search.lattices.duals[lattice][axis]
                fraction, reach = wp.dot(dual, home) + wp.float64(FACE_OFFSET), search.cell_width * wp.length(dual)
                extent = int(wp.floor(fraction + reach) - wp.floor(fraction - reach)) + 1
                image[axis] = wp.floor(fraction - reach) + wp.float64(walk.images_done // walk.images % extent)
                walk.images *= extent
            shift += image * search.lattices.steps[lattice]
        place, scale = moved_back(search, walk.atom, shift), cells_per_length(search, walk.atom)
        doubt = real(rounding) * (cutoff + real(search.atoms.periodic) * real(wp.max(wp.abs(place))))
        walk.images_done += 1
        walk.query = vec3(place)
        walk.shift = wp.vec3i(shift)
        walk.inner = (cutoff - doubt) * wp.abs(cutoff - doubt)
        walk.outer = (cutoff + doubt) * (cutoff + doubt)
        walk.scan = start_scan(place * scale, system_of(search.atoms, walk.atom), scale > 0.0)
        return True

    @wp.func
    def find_hits(search: Search, walk: Walk) -> int:
        """The lanes of the current pack that are neighbors. Those in doubt are put to the exact formula."""
        squares = squared_distances(load_wide(search.packs, walk.scan.pack), walk.query)
        hits = walk.scan.lanes & lanes_within(squares, walk.outer)
        doubtful = hits & wp.where(search.atoms.half, -1, ~lanes_within(squares, walk.inner))
        while doubtful != 0:
            lane = take_lane(doubtful)
            label = load_wide(search.labels, LANES * walk.scan.pack + lane)
            if not is_listed(search.atoms, walk.atom, label[3], walk.shift - xyz(label)):
                hits ^= 1 << lane
        return hits

    @wp.func
    def save_hits(search: Search, walk: wp.ref[Walk]) -> int:
        """Walk on until no pack is left, or the atom's rows of `saved` are full. Returns the hits found."""
        row, found = walk.atom * search.saved_rows, wp.int32(0)
        while not walk.finished:
            while next_pack(search.cells, walk.scan):
                hits = find_hits(search, walk)
                write_record(search.saved, row, walk.scan.pack, hits, walk.shift)
                found += wp.bit_count(hits)
                row += int(hits != 0)  # an empty row is overwritten, which is cheaper than a branch
                if row == (walk.atom + 1) * search.saved_rows:
                    return found
            walk.finished = not next_image(search, walk)
        return found

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def count_neighbors(first: int, search: Search) -> None:
        """A thread for each slot: count its atom's pairs. The 32 threads of a warp then read the same few packs."""
        slot, walk, hits, rounds = first + wp.tid(), Walk(), wp.int64(0), wp.int32(0)
        walk.atom = search.labels[slot][3]
        if budget_of(search.atoms.tally) < 0:
            return
        while not walk.finished and (hits <= LONG_ROW or hits - wp.int64(1) <= budget_of(search.atoms.tally)):
            hits += wp.int64(save_hits(search, walk))
            rounds += 1
        if rounds > 1:  # the first rows were overwritten. No saved mask is empty, so an empty one can say so.
            search.saved.numbers[walk.atom * search.saved_rows] = wp.int64(0)
        pairs = wp.max(hits - wp.int64(not search.atoms.loop), wp.int64(0))  # one hit is the atom itself
        search.atoms.tally[walk.atom] = pairs
        charge(search.atoms.tally, pairs)

    return SimpleNamespace(test=test_pairs, Walk=Walk, save_hits=save_hits, count=count_neighbors)


def judge_every_pair(atoms: Struct) -> tuple[Struct, torch.Tensor]:
    """The candidates, and which of them to keep."""
    positions, candidates = atoms.positions, Struct(Candidates(), every_pair=True)
    keep, kernel = positions.new_empty(len(positions) ** 2, dtype=torch.bool), count_kernels(positions.dtype).test
    launch(kernel, len(keep), keep.device, atoms=atoms, candidates=candidates, keep=keep)
    return candidates, keep


def count_pairs(search: Struct) -> None:
    """Afterwards, the tally says where each atom's pairs end."""
    positions = search.atoms.positions
    launch(count_kernels(positions.dtype).count, len(positions), positions.device, searching=True, search=search)
    search.atoms.tally[:-1].cumsum_(0)
