"""The skin's kernels: how far each atom has moved since the search, and which candidates are pairs now.

An atom's position at the search is its anchor. When the cell changes, the anchors are stretched with it, and a wrapped
atom is measured from the nearest image of its anchor. So a pair's vector changes by its two atoms' moves, and by the
stretch. No pair from beyond `cutoff + skin` has come within the cutoff while those three add up to less than the skin.
"""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.atoms import (
    Flags,
    atoms_struct,
    cell_of,
    copy_atom,
    is_periodic,
    pair_vector_for,
    periodic_axes,
    periodic_rows,
    xyz,
)
from gpulab.layers.neighbor_list.formula import formula_for, is_zero, magnitudes
from gpulab.layers.neighbor_list.lattice import lattice_kernels
from gpulab.layers.neighbor_list.outputs import output_kernels, rows_used, write_pair
from gpulab.layers.neighbor_list.records import SHIFTED, Records, read_record, read_row
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.packs import load, load_wide, store
from gpulab.layers.search.tally import give_up

MAX_JUMP = 2**16  # periodic cells between an atom and its anchor. Beyond that, a new search checks the atom's limits.


@wp.func
def most_stretch(strain: wp.mat33d) -> wp.float64:
    """`v * strain` is never longer than so many times `v`: the mean of the largest row sum and column sum."""
    sizes, ones = magnitudes(strain), wp.vec3d(1.0)
    return (wp.max(sizes * ones) + wp.max(ones * sizes)) / wp.float64(2.0)


@per_precision
def anchor_kernels(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    vec4: Any = wp.types.vector(4, real)
    mat33: Any = wp.types.matrix((3, 3), real)
    Atoms: Any = atoms_struct(dtype)
    Lattices: Any = lattice_kernels(dtype).Lattices
    Pairs: Any = output_kernels(dtype).Pairs
    split_cell, pair_vector = formula_for(dtype).split_cell, pair_vector_for(dtype)

    @wp.struct
    class Anchors:
        atoms: Atoms  # what was given is as at the search, and the copies are as now
        skin: wp.float64
        lattices: Lattices
        candidates: Records
        vectors: wp.array[vec3]  # of the candidates, from anchor to anchor
        moves: wp.array[vec4]  # each atom's, and then its share of the doubt in a distance that is estimated from them
        jumps: wp.array[wp.vec4i]  # the periodic cells by which each atom has been wrapped since

    @wp.func
    def read_candidate(anchors: Anchors, row: int) -> tuple[int, int, wp.vec3i]:
        i, j, shift = read_record(anchors.candidates, row)
        if is_periodic(anchors.atoms):
            shift += xyz(load_wide(anchors.jumps, i) - load_wide(anchors.jumps, j))
        return i, j, shift

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def follow_atoms(
        first: int,
        anchors: Anchors,
        positions: wp.array[vec3],
        cells: wp.array[mat33],
        pbc: wp.array[Flags],
        batch: wp.array[wp.int64],
    ) -> None:
        """A thread for each atom: find its move, and the periodic cells that it jumped. Give up if it has strayed."""
        i, atoms = first + wp.tid(), anchors.atoms
        copy_atom(atoms, i, positions[i])
        for system in range(i, cells.shape[0], positions.shape[0]):  # the threads also share out the cells
            atoms.cells[system] = split_cell(periodic_rows(cells[system], periodic_axes(atoms, system)), atoms.cutoff)
            if pbc.shape[0] > 0 and not is_zero(wp.vec3i(pbc[system]) - wp.vec3i(atoms.pbc[system])):
                give_up(atoms.tally)
        if batch.shape[0] > 0 and batch[i] != atoms.batch[i]:
            give_up(atoms.tally)

        position, anchor = wp.vec3d(positions[i]), wp.vec3d(atoms.given[i])
        move, jump, stretch = position - anchor, wp.vec3d(), wp.float64(0.0)
        reach = wp.float64(atoms.cutoff) + anchors.skin
        if is_periodic(atoms):
            number = cell_of(atoms, i)
            lattice, cell = anchors.lattices.each[number], periodic_rows(cells[number], periodic_axes(atoms, number))
            strain = lattice.duals * lattice.steps * (wp.mat33d(cell) - lattice.cell)
            move -= anchor * strain
            fraction = move * lattice.duals
            jump = wp.vec3d(wp.round(fraction[0]), wp.round(fraction[1]), wp.round(fraction[2])) * lattice.steps
            move -= jump * wp.mat33d(cell)
            stretch = reach * most_stretch(strain)
        if not (wp.length(move + move) + stretch <= anchors.skin and wp.length(jump) < MAX_JUMP):
            give_up(atoms.tally)
        rounding = wp.float64(1e-5) * reach + wp.float64(1e-14) * (wp.length(position) + wp.length(anchor))
        doubt = stretch / wp.float64(2.0) + rounding
        anchors.moves[i] = vec4(real(move[0]), real(move[1]), real(move[2]), real(doubt))
        anchors.jumps[i] = wp.vec4i(int(jump[0]), int(jump[1]), int(jump[2]), 0)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def test_candidates(first: int, anchors: Anchors, keep: wp.array[bool]) -> None:
        """A thread for each candidate: estimate its distance from the moves, which needs no shift and no cell.
        Those in doubt are put to the exact formula."""
        row, atoms = first + wp.tid(), anchors.atoms
        i, j = read_row(anchors.candidates.atoms, row)
        start, end = load_wide(anchors.moves, i), load_wide(anchors.moves, j & ~SHIFTED)
        distance = wp.length(load(anchors.vectors, row) + xyz(end) - xyz(start))
        if wp.abs(distance - atoms.cutoff) <= start[3] + end[3]:
            i, j, shift = read_candidate(anchors, row)
            distance = wp.length(pair_vector(atoms, i, j, shift))
        store(keep, row, distance < atoms.cutoff)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def write_kept(first: int, anchors: Anchors, kept: wp.array[wp.int64], out: Pairs) -> None:
        """A thread for each pair, which is the candidate that `kept` names."""
        row = first + wp.tid()
        if not out.padded or row < rows_used(anchors.atoms.tally, out):
            i, j, shift = read_candidate(anchors, int(load(kept, row)))
            write_pair(out, row, i, j, shift, pair_vector(anchors.atoms, i, j, shift))

    return SimpleNamespace(Anchors=Anchors, follow=follow_atoms, test=test_candidates, write=write_kept)
