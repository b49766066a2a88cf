"""Build the search by sorting the atoms into cells.

"Cell" has two meanings here. Atoms are first wrapped into their periodic cell, and then sorted into the far smaller
cells of a cell list. No periodic images are stored: a thread moves its own atom to each one that it must search.
"""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.atoms import (
    add_copies,
    atoms_struct,
    cell_of,
    copy_atom,
    fill_atoms,
    is_periodic,
    position_of,
    system_of,
)
from gpulab.layers.neighbor_list.formula import add_rows, is_zero, magnitudes
from gpulab.layers.neighbor_list.lattice import MAX_IMAGES, MAX_SHIFT, fill_lattices, lattice_kernels
from gpulab.layers.neighbor_list.outputs import may_wait, pair_bytes
from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.search.cells import CELL_MARGIN, CellList, size_cells, sort_into_cells, sort_key
from gpulab.layers.search.checks import MAX_ROWS
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.devices import path_for
from gpulab.layers.search.launch import launch
from gpulab.layers.search.masks import LANES
from gpulab.layers.search.packs import store_in_pack
from gpulab.layers.search.structs import Struct
from gpulab.layers.search.tally import give_up, new_tally, pair_budget

FACE_OFFSET = 2**-10  # an atom just outside the origin's corner is not wrapped: in a huge cell, that would round it
ONE_CELL_ATOMS = 192  # a system of up to so many is quicker to scan whole, and is not sorted in space
SURELY_TOO_MANY = 4.0 * MAX_ROWS  # ordered pairs, even for a half list


@wp.func
def system_size(search: Any, atom: int) -> int:
    """Or 0 for a system whose number is beyond the table."""
    if not search.cells.batched:
        return search.atoms.positions.shape[0]
    system = system_of(search.atoms, atom)
    return int(search.system_sizes[system]) if system >= 0 and system < search.system_sizes.shape[0] - 1 else 0


@wp.func
def is_one_cell(search: Any, atom: int) -> bool:
    size = system_size(search, atom)
    return size > 0 and size <= ONE_CELL_ATOMS


@wp.func
def moved_back(search: Any, atom: int, shift: wp.vec3i) -> wp.vec3d:
    position = wp.vec3d(position_of(search.atoms, atom))
    if is_zero(shift):
        return position
    return add_rows(position, wp.vec3d(-shift), search.lattices.each[cell_of(search.atoms, atom)].cell)


@wp.func
def wraps_of(search: Any, atom: int) -> wp.vec3i:
    """The whole periodic cells between an atom and the origin, up to `MAX_SHIFT`."""
    if not is_periodic(search.atoms):
        return wp.vec3i()
    lattice = search.lattices.each[cell_of(search.atoms, atom)]
    fraction = add_rows(wp.vec3d(FACE_OFFSET), wp.vec3d(position_of(search.atoms, atom)), lattice.duals)
    whole = wp.vec3d(wp.floor(fraction[0]), wp.floor(fraction[1]), wp.floor(fraction[2]))
    wraps = add_rows(wp.vec3d(), whole, lattice.steps)
    is_near = wp.length_sq(wraps) < wp.float64(MAX_SHIFT) * wp.float64(MAX_SHIFT)
    return wp.vec3i(wraps) if is_near else wp.vec3i(MAX_SHIFT)


@wp.func
def spread_of(lattice: Any, home: Any):
    """The size of the terms in a fractional coordinate, which sets its rounding error."""
    return add_rows(type(home)(), wp.abs(home), magnitudes(lattice.rounded_duals))


@per_precision
def build_kernels(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    Atoms: Any = atoms_struct(dtype)
    Lattices: Any = lattice_kernels(dtype).Lattices

    @wp.struct
    class Search:
        atoms: Atoms
        lattices: Lattices
        cells_per_length: wp.float64
        system_sizes: wp.array[wp.int64]  # if batched. The last entry is for all higher numbers together.
        labels: wp.array[wp.vec4i]  # by slot: the periodic cells that an atom was moved by, then its index
        cells: CellList
        packs: wp.array[wp.types.matrix((3, LANES), real)]
        saved_rows: int
        saved: wp.array[wp.int64]  # so many rows for each atom, in which its walk saves the hits

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def key_atoms(first: int, search: Search, keys: wp.array[wp.int64]) -> None:
        """A thread for each atom: move it into its periodic cell, and find its bucket. Give up if it is hopeless."""
        atom, atoms = first + wp.tid(), search.atoms
        copy_atom(atoms, atom, atoms.given[atom])
        wraps, least_pairs = wraps_of(search, atom), wp.int64(-1)
        home = moved_back(search, atom, wraps)
        if is_periodic(atoms):
            number, size = cell_of(atoms, atom), wp.float64(system_size(search, atom))
            lattice = search.lattices.each[number]
            if size * size * lattice.least_images > wp.float64(SURELY_TOO_MANY):
                least_pairs = wp.int64(size * lattice.least_images)  # for the error's estimate
            # Far along a tilted open axis, rounding alone would spread an atom over many periodic cells.
            near = wraps[0] != MAX_SHIFT and wp.length(spread_of(lattice, vec3(home))) < MAX_SHIFT // 64
            if least_pairs > 0 or not (near and search.lattices.most_images[number] <= MAX_IMAGES):
                give_up(atoms.tally)
        atoms.tally[atom] = least_pairs
        scale = wp.where(is_one_cell(search, atom), wp.float64(0.0), search.cells_per_length)
        keys[atom] = sort_key(search.cells, home, scale, system_of(atoms, atom), atom)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def pack_atoms(first: int, search: Search, keys: wp.array[wp.int64]) -> None:
        """A thread for each slot: fetch its atom, wrapped."""
        slot = first + wp.tid()
        atom = int(keys[slot])
        wraps = wraps_of(search, atom)
        store_in_pack(search.packs, slot, vec3(moved_back(search, atom, wraps)))
        search.labels[slot] = wp.vec4i(wraps[0], wraps[1], wraps[2], atom)
        if search.cells.batched:
            search.cells.systems[slot // LANES][slot % LANES] = system_of(search.atoms, atom)

    return SimpleNamespace(Search=Search, key=key_atoms, pack=pack_atoms)


def build_search(call: Call) -> Struct:
    positions, count, device = call.positions, len(call.positions), call.positions.device
    kernels, keys = build_kernels(positions.dtype), torch.empty(count, dtype=torch.int64, device=device)
    search = Struct(kernels.Search(), cells_per_length=1 / (CELL_MARGIN * call.cutoff))
    budget = pair_budget(pair_bytes(positions), device) if may_wait(call) else 2**62
    fill_atoms(search.atoms, call, new_tally(count, budget, device))
    add_copies(search.atoms, call)
    size_cells(search.cells, positions, batched=call.batch is not None)
    if call.batch is not None:
        search.system_sizes = path_for(device).count_each(call.batch, highest=count)
    if call.cell is not None:
        fill_lattices(search.lattices, search.atoms)
    launch(kernels.key, count, device, search=search, keys=keys)

    keys = sort_into_cells(search.cells, keys)
    search.labels = torch.empty(count, 4, dtype=torch.int32, device=device)
    search.packs = positions.new_empty(count // LANES + 1, 3, LANES)
    launch(kernels.pack, count, device, search=search, keys=keys)
    return search
