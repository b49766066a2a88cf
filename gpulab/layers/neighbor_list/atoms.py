"""A call as all the kernels see it: its atoms, their systems and their cells."""

from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.formula import formula_for, is_zero
from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.search.compiling import per_precision
from gpulab.layers.search.packs import load, load_wide
from gpulab.layers.search.structs import Struct
from gpulab.layers.search.tally import give_up

Flags: Any = wp.types.vector(3, wp.bool)


@per_precision
def atoms_struct(dtype: torch.dtype) -> type:
    real: Any = wp.dtype_from_torch(dtype)
    Cell: Any = formula_for(dtype).Cell

    @wp.struct
    class Atoms:
        """An array that the call leaves out is empty."""

        given: wp.array[wp.types.vector(3, real)]
        given_cells: wp.array[wp.types.matrix((3, 3), real)]
        pbc: wp.array[Flags]
        batch: wp.array[wp.int64]
        cell_per_system: bool
        cutoff: real
        half: bool
        loop: bool
        tally: wp.array[wp.int64]
        # A search of many atoms copies the first two into the forms that are quickest to read.
        positions: wp.array[wp.types.vector(4, real)]
        cells: wp.array[Cell]

    return Atoms


@wp.func
def xyz(padded: Any):
    return wp.vector(padded[0], padded[1], padded[2])


@wp.func
def position_of(atoms: Any, i: int):
    return xyz(load_wide(atoms.positions, i))


@wp.func
def is_periodic(atoms: Any) -> bool:
    return atoms.given_cells.shape[0] > 0


@wp.func
def system_of(atoms: Any, i: int) -> wp.int64:
    return load(atoms.batch, i) if atoms.batch.shape[0] > 0 else wp.int64(0)


@wp.func
def cell_of(atoms: Any, i: int) -> int:
    return wp.clamp(int(load(atoms.batch, i)), 0, atoms.given_cells.shape[0] - 1) if atoms.cell_per_system else 0


@wp.func
def periodic_axes(atoms: Any, number: int) -> Flags:
    return atoms.pbc[number] if atoms.pbc.shape[0] > 0 else Flags(True)


@wp.func
def periodic_rows(cell: Any, periodic: Flags):
    """The row of an open axis becomes zero, even if it was not finite."""
    zero = type(cell[0])()
    a, b, c = cell[0] if periodic[0] else zero, cell[1] if periodic[1] else zero, cell[2] if periodic[2] else zero
    return wp.matrix_from_rows(a, b, c)


@wp.func
def check_atom(atoms: Any, i: int, position: Any) -> None:
    system = system_of(atoms, i)
    lacks_cell = atoms.cell_per_system and system >= atoms.given_cells.shape[0]
    if system < 0 or lacks_cell or not wp.isfinite(position):
        give_up(atoms.tally)


@wp.func
def copy_atom(atoms: Any, i: int, position: Any) -> None:
    check_atom(atoms, i, position)
    atoms.positions[i] = wp.vector(position[0], position[1], position[2], position[2])


@per_precision
def pair_vector_for(dtype: torch.dtype) -> wp.Function:
    vec3: Any = wp.types.vector(3, wp.dtype_from_torch(dtype))
    Atoms: Any = atoms_struct(dtype)
    shifted_vector = formula_for(dtype).shifted_vector

    @wp.func
    def pair_vector(atoms: Atoms, i: int, j: int, shift: wp.vec3i) -> vec3:
        start, end = position_of(atoms, i), position_of(atoms, j)
        if is_zero(shift):
            return end - start
        return shifted_vector(start, end, shift, load_wide(atoms.cells, cell_of(atoms, i)))

    return pair_vector


@wp.func
def is_wanted(atoms: Any, i: int, j: int, shift: wp.vec3i) -> bool:
    """A half list keeps the positive direction. An atom's own images go by their shift."""
    if j != i:
        return j > i or not atoms.half
    if is_zero(shift):
        return atoms.loop
    return wp.where(shift[0] != 0, shift[0], wp.where(shift[1] != 0, shift[1], shift[2])) > 0 or not atoms.half


def fill_atoms(atoms: Struct, call: Call, tally: torch.Tensor) -> None:
    positions, cell, pbc, batch, cutoff, half, _, loop, *_ = call
    atoms.set(given=positions, cutoff=cutoff, half=half, loop=loop, tally=tally)
    if batch is not None:
        atoms.set(batch=batch, cell_per_system=cell is not None and cell.ndim == 3)
    if cell is not None:
        atoms.given_cells = cell.reshape(-1, 3, 3)
    if pbc is not None:
        atoms.pbc = pbc


def add_copies(atoms: Struct, call: Call) -> None:
    atoms.positions = call.positions.new_empty(len(call.positions), 4)
    if call.cell is not None:
        atoms.reserve("cells", formula_for(call.positions.dtype).Cell, len(atoms.given_cells), call.cell.device)
