"""Build the search by copying the atoms, and unless they are few, sorting them into cells.

"Cell" has two meanings here. Atoms are first wrapped into their periodic cell, and then sorted into the far smaller
cells of a cell list. They are not copied: a thread moves its own atom to each periodic image that it must search.
"""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.lattice import MAX_IMAGES, Lattices, fill_lattices, magnitudes
from gpulab.layers.neighbor_list.pairs import Records, atoms_struct, cell_of, may_wait, pair_bytes, system_of, xyz
from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.search.cells import CELL_MARGIN, CellList, size_cells, sort_into_cells, sort_key
from gpulab.layers.search.checks import MAX_ROWS
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.launch import launch
from gpulab.layers.search.memory import fits, too_large
from gpulab.layers.search.packs import LANES, load_wide, store_in_pack
from gpulab.layers.search.pages import allocate
from gpulab.layers.search.structs import Struct
from gpulab.layers.search.tally import give_up, new_tally, pair_budget

MAX_SHIFT = 2**29  # periodic cells between an atom and the origin, so that shifts fit in 32 bits
FACE_OFFSET = 2**-10  # an atom just outside the origin's corner is not wrapped: in a huge cell, that would round it
ONE_CELL_ATOMS = 192  # a system of up to so many is quicker to scan whole, and is not sorted in space
MAX_SAVED_ROWS = 2**23  # of hits, for all atoms together, so that sparse atoms need little scratch memory
SURELY_TOO_MANY = 4.0 * MAX_ROWS  # ordered pairs, even for a half list


@wp.func
def copy_atom(atoms: Any, i: int, position: Any):
    atoms.positions[i] = wp.vector(position[0], position[1], position[2], position[2])
    if not (wp.isfinite(position) and system_of(atoms, i) >= 0):
        give_up(atoms.tally)


@wp.func
def system_size(search: Any, atom: int) -> int:
    """Or 0 for a system whose number is beyond the table."""
    if not search.atoms.batched:
        return search.atoms.positions.shape[0]
    system = system_of(search.atoms, atom)
    return int(search.system_sizes[system]) if system >= 0 and system < search.system_sizes.shape[0] - 1 else 0


@wp.func
def cells_per_length(search: Any, atom: int) -> wp.float64:
    """Zero puts a whole system into one cell."""
    size = system_size(search, atom)
    return wp.float64(size == 0 or size > ONE_CELL_ATOMS) / search.cell_width


@wp.func
def moved_back(search: Any, atom: int, shift: wp.vec3d) -> wp.vec3d:
    position = wp.vec3d(xyz(load_wide(search.atoms.positions, atom)))
    return position if shift == wp.vec3d() else position - shift * search.atoms.cells[cell_of(search.atoms, atom)]


@wp.func
def wraps_of(search: Any, atom: int) -> wp.vec3d:
    """The whole periodic cells between an atom and the origin."""
    if not search.atoms.periodic:
        return wp.vec3d()
    lattice = cell_of(search.atoms, atom)
    fraction = search.lattices.duals[lattice] * moved_back(search, atom, wp.vec3d()) + wp.vec3d(FACE_OFFSET)
    whole = wp.vec3d(wp.floor(fraction[0]), wp.floor(fraction[1]), wp.floor(fraction[2]))
    return whole * search.lattices.steps[lattice]


@per_precision
def build_kernels(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    Atoms: Any = atoms_struct(dtype)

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

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def copy_atoms(first: int, atoms: Atoms, given: wp.array[vec3]) -> None:
        """A thread for each atom: pad its position."""
        i = first + wp.tid()
        copy_atom(atoms, i, given[i])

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

    return SimpleNamespace(Search=Search, copy=copy_atoms, key=key_atoms, pack=pack_atoms)


def fill_atoms(atoms: Struct, call: Call, tally_rows: int) -> None:
    positions, cell, pbc, batch, cutoff, half, max_pairs, loop, *_ = call
    device, bytes_each = positions.device, pair_bytes(positions)
    if max_pairs is not None and not fits(max_pairs * bytes_each, device):
        raise too_large(f"max_pairs={max_pairs:,}", max_pairs * bytes_each, device)
    atoms.set(cutoff=cutoff, half=half, loop=loop, fixed_shape=max_pairs is not None)
    tally = new_tally(tally_rows, pair_budget(bytes_each, device) if may_wait(call) else 2**62, device)
    atoms.set(positions=positions.new_empty(len(positions), 4), tally=tally)
    if batch is not None:
        atoms.set(batched=True, batch=batch, cell_per_system=cell is not None and cell.ndim == 3)
    if cell is not None and pbc is not None:
        atoms.set(periodic=True, cells=cell.double().where(pbc[:, :, None], 0))


def build_atoms(call: Call) -> Struct:
    """All that a small molecule needs."""
    given, atoms = call.positions, Struct(atoms_struct(call.positions.dtype)())
    fill_atoms(atoms, call, tally_rows=1)
    launch(build_kernels(given.dtype).copy, len(given), given.device, atoms=atoms, given=given)
    return atoms


def build_search(call: Call) -> Struct:
    """The atoms, sorted into cells, with room for the hits that counting will save."""
    positions, count, device = call.positions, len(call.positions), call.positions.device
    kernels, keys = build_kernels(positions.dtype), torch.empty(count, dtype=torch.int64, device=device)
    saved_rows = max(1, min(32, MAX_SAVED_ROWS // count))
    search = Struct(kernels.Search(), cell_width=CELL_MARGIN * call.cutoff, saved_rows=saved_rows)
    fill_atoms(search.atoms, call, tally_rows=count)
    size_cells(search.cells, positions, batched=call.batch is not None)
    if call.batch is not None:
        ones = keys.new_ones(1).expand(count)
        search.system_sizes = keys.new_zeros(count + 1).index_add_(0, call.batch.clamp(0, count), ones)
    if call.pbc is not None:
        fill_lattices(search.lattices, search.atoms.cells, call.pbc, call.cutoff, positions.dtype)
        search.saved.shifts = torch.empty(count * saved_rows, 3, dtype=torch.int32, device=device)
    launch(kernels.key, count, device, search=search, given=positions, keys=keys)

    keys = sort_into_cells(search.cells, keys)
    search.labels = torch.empty(count, 4, dtype=torch.int32, device=device)
    search.packs = positions.new_empty(count // LANES + 1, 3, LANES)
    launch(kernels.pack, count, device, search=search, keys=keys)
    search.saved.numbers = allocate((count * saved_rows,), torch.int64, device)
    return search
