"""The neighbor list's kernels with a thread for each atom: sort the atoms into cells, count their pairs, list them.

"Cell" has two meanings here. Atoms are first wrapped into their periodic cell, and then sorted into the far smaller
cells of a cell list. They are not copied: a thread moves its own atom to each periodic image that it must search.
"""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.lattice import MAX_IMAGES, Lattices, fill_lattices, magnitudes
from gpulab.layers.neighbor_pairs import (
    SHIFTED,
    Call,
    Candidates,
    Records,
    cell_of,
    copy_atom,
    fill_atoms,
    is_listed,
    is_zero,
    new_pairs,
    pair_kernels,
    pair_vector,
    read_record,
    rows_used,
    system_of,
    write_pair,
    write_record,
    xyz,
)
from gpulab.layers.search.cells import (
    CELL_MARGIN,
    CellList,
    Scan,
    fill_table,
    next_pack,
    size_cells,
    sort_key,
    sort_keys,
    start_scan,
)
from gpulab.layers.search.checks import MAX_ROWS
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.cpu import allocate
from gpulab.layers.search.devices import on_cuda_path
from gpulab.layers.search.launch import launch, set_fields
from gpulab.layers.search.packs import LANES, lanes_within, load_wide, squared_distances, store_in_pack, take_lane
from gpulab.layers.search.tally import LONG_ROW, budget_of, charge, give_up, pairs_of

MAX_SHIFT = 2**29  # periodic cells between an atom and the origin, so that shifts fit in 32 bits
FACE_OFFSET = 2**-10  # an atom just outside the origin's corner is not wrapped: in a huge cell, that would round it
ONE_CELL_ATOMS = 192  # a system of up to so many is quicker to scan whole, and is not sorted in space
MAX_SAVED_ROWS = 2**23  # of hits, for all atoms together, so that sparse atoms need little scratch memory
SURELY_TOO_MANY = 4.0 * MAX_ROWS  # ordered pairs, even for a half list


@per_precision
def atom_kernels(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    Atoms: Any = pair_kernels(dtype).Atoms
    Pairs: Any = pair_kernels(dtype).Pairs
    rounding = 1e-6 if dtype == torch.float32 else 1e-10  # many times the real one

    @wp.struct
    class Search:
        atoms: Atoms
        lattices: Lattices
        cell_width: wp.float64
        system_sizes: wp.array[wp.int64]  # if batched. The last entry is for all higher numbers together.
        labels: wp.array[wp.vec4i]  # by slot: the periodic cells that an atom was moved by, then its index
        cells: CellList
        packs: wp.array[wp.types.matrix((3, LANES), real)]
        saved_rows: int
        saved: Records  # so many rows for each atom: a pack with neighbors in it, and their lanes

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
    def system_size(search: Search, atom: int) -> int:
        """Or 0 for a system whose number is beyond the table."""
        if not search.atoms.batched:
            return search.atoms.positions.shape[0]
        system = system_of(search.atoms, atom)
        return int(search.system_sizes[system]) if system >= 0 and system < search.system_sizes.shape[0] - 1 else 0

    @wp.func
    def cells_per_length(search: Search, atom: int) -> wp.float64:
        """Zero puts a whole system into one cell."""
        size = system_size(search, atom)
        return wp.float64(size == 0 or size > ONE_CELL_ATOMS) / search.cell_width

    @wp.func
    def moved_back(search: Search, atom: int, shift: wp.vec3d) -> wp.vec3d:
        position = wp.vec3d(xyz(load_wide(search.atoms.positions, atom)))
        return position if shift == wp.vec3d() else position - shift * search.atoms.cells[cell_of(search.atoms, atom)]

    @wp.func
    def wraps_of(search: Search, atom: int) -> wp.vec3d:
        """The whole periodic cells between an atom and the origin."""
        if not search.atoms.periodic:
            return wp.vec3d()
        lattice = cell_of(search.atoms, atom)
        fraction = search.lattices.duals[lattice] * moved_back(search, atom, wp.vec3d()) + wp.vec3d(FACE_OFFSET)
        whole = wp.vec3d(wp.floor(fraction[0]), wp.floor(fraction[1]), wp.floor(fraction[2]))
        return whole * search.lattices.steps[lattice]

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def key_atoms(first: int, search: Search, given: wp.array[vec3], keys: wp.array[wp.int64]) -> None:
        """A thread for each atom: move it into its periodic cell, and find its bucket. Give up if it is hopeless."""
        atom, atoms = first + wp.tid(), search.atoms
        copy_atom(atoms, atom, given[atom])
        wraps, system, least_pairs = wraps_of(search, atom), system_of(atoms, atom), wp.int64(-1)
        home = moved_back(search, atom, wraps)
        if atoms.periodic:
            lattice, size = cell_of(atoms, atom), wp.float64(system_size(search, atom))
            if size * size * search.lattices.least_images[lattice] > wp.float64(SURELY_TOO_MANY):
                least_pairs = wp.int64(size * search.lattices.least_images[lattice])  # for the error's estimate
            # Far along a tilted open axis, rounding alone would spread an atom over many periodic cells.
            spread = wp.length(magnitudes(search.lattices.duals[lattice]) * wp.abs(home))
            near = wp.length(wraps) < MAX_SHIFT and spread < MAX_SHIFT // 64
            stray = atoms.cell_per_system and system != lattice
            if least_pairs > 0 or stray or not (near and search.lattices.most_images[lattice] <= MAX_IMAGES):
                give_up(atoms.tally)
        atoms.tally[atom] = least_pairs
        keys[atom] = sort_key(search.cells, home, cells_per_length(search, atom), system, atom)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def pack_atoms(first: int, search: Search, keys: wp.array[wp.int64]) -> None:
        """A thread for each slot: fetch its atom, wrapped."""
        slot = first + wp.tid()
        atom = int(keys[slot])
        wraps = wraps_of(search, atom)
        store_in_pack(search.packs, slot, vec3(moved_back(search, atom, wraps)))
        search.labels[slot] = wp.vec4i(int(wraps[0]), int(wraps[1]), int(wraps[2]), atom)
        if search.cells.batched:
            search.cells.systems[slot // LANES][slot % LANES] = system_of(search.atoms, atom)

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

    return SimpleNamespace(Search=Search, key=key_atoms, pack=pack_atoms, count=count_neighbors, list=list_neighbors)


def count_pairs(call: Call) -> Any:
    """Sort the atoms into cells, and count each one's pairs. Returns the `Search`."""
    positions, count, device = call.positions, len(call.positions), call.positions.device
    kernels, keys = atom_kernels(positions.dtype), torch.empty(count, dtype=torch.int64, device=device)
    saved_rows = max(1, min(32, MAX_SAVED_ROWS // count))
    search = set_fields(kernels.Search(), cell_width=CELL_MARGIN * call.cutoff, saved_rows=saved_rows)
    fill_atoms(search.atoms, call, tally_rows=count)
    size_cells(search.cells, positions, search.atoms.batched)
    if call.batch is not None:
        sizes = keys.new_zeros(count + 1).index_add_(0, call.batch.clamp(0, count), keys.new_ones(1).expand(count))
        set_fields(search, system_sizes=sizes)
    if call.pbc is not None:
        fill_lattices(search.lattices, search.atoms.cells.tensor, call.pbc, call.cutoff, positions.dtype)
        set_fields(search.saved, shifts=torch.empty(count * saved_rows, 3, dtype=torch.int32, device=device))
    launch(kernels.key, count, device, search=search, given=positions, keys=keys)

    keys = sort_keys(keys)
    fill_table(search.cells, keys)
    labels = torch.empty(count, 4, dtype=torch.int32, device=device)
    set_fields(search, packs=positions.new_empty(count // LANES + 1, 3, LANES), labels=labels)
    launch(kernels.pack, count, device, search=search, keys=keys)

    set_fields(search.saved, numbers=allocate((count * saved_rows,), torch.int64, device))
    launch(kernels.count, count, device, searching=True, search=search)
    search.atoms.tally.tensor[:-1].cumsum_(0)
    return search


def list_pairs(call: Call, search: Any) -> Any:
    """The outputs, or None if the search gave up."""
    dtype, count, device = call.positions.dtype, len(call.positions), call.positions.device
    outputs, out = new_pairs(call, search.atoms)
    if outputs:
        # A GPU wants a thread for each pair to write the outputs. On a CPU that second pass would only cost time.
        as_records = on_cuda_path(device)
        launch(atom_kernels(dtype).list, count, device, searching=True, search=search, out=out, as_records=as_records)
        if as_records:
            candidates = Candidates()
            set_fields(candidates.records, numbers=out.j, shifts=out.shifts)
            launch(pair_kernels(dtype).write, out.j.size, device, atoms=search.atoms, candidates=candidates, out=out)
    return outputs
