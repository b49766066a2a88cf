"""The skin's kernels: how far each atom has moved since the search, and which candidates are pairs now.

An atom's position at the search is its anchor. When the cell changes, the anchors are stretched with it, and a wrapped
atom is measured from the nearest image of its anchor. So a pair's vector changes by its two atoms' moves, and by the
stretch. No pair from beyond `cutoff + skin` has come within the cutoff while those three add up to less than the skin.
"""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.build import copy_atom
from gpulab.layers.neighbor_list.lattice import Lattices, magnitudes
from gpulab.layers.neighbor_list.pairs import (
    SHIFTED,
    Candidates,
    atoms_struct,
    cell_of,
    pair_vector,
    read_candidate,
    xyz,
)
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
    Atoms: Any = atoms_struct(dtype)

    @wp.struct
    class Anchors:
        skin: wp.float64
        positions: wp.array[vec3]
        cells: wp.array[wp.mat33d]
        lattices: Lattices
        vectors: wp.array[vec3]  # of the candidates, from anchor to anchor
        moves: wp.array[vec4]  # each atom's, and then its share of the doubt in a distance that is estimated from them

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def follow_atoms(first: int, atoms: Atoms, given: wp.array[vec3], anchors: Anchors, candidates: Candidates) -> None:
        """A thread for each atom: find its move, and the periodic cells that it jumped. Give up if it has strayed."""
        i = first + wp.tid()
        copy_atom(atoms, i, given[i])
        position, anchor = wp.vec3d(given[i]), wp.vec3d(anchors.positions[i])
        move, jump, stretch = position - anchor, wp.vec3d(), wp.float64(0.0)
        reach = wp.float64(atoms.cutoff) + anchors.skin
        if atoms.periodic:
            lattice = cell_of(atoms, i)
            duals, steps, cell = anchors.lattices.duals[lattice], anchors.lattices.steps[lattice], atoms.cells[lattice]
            strain = wp.transpose(duals) * steps * (cell - anchors.cells[lattice])
            move -= anchor * strain
            fraction = duals * move
            jump = wp.vec3d(wp.round(fraction[0]), wp.round(fraction[1]), wp.round(fraction[2])) * steps
            move -= jump * cell
            stretch = reach * most_stretch(strain)
        if not (wp.length(move + move) + stretch <= anchors.skin and wp.length(jump) < MAX_JUMP):
            give_up(atoms.tally)
        rounding = wp.float64(1e-5) * reach + wp.float64(1e-14) * (wp.length(position) + wp.length(anchor))
        doubt = stretch / wp.float64(2.0) + rounding
        anchors.moves[i] = vec4(real(move[0]), real(move[1]), real(move[2]), real(doubt))
        candidates.jumps[i] = wp.vec4i(int(jump[0]), int(jump[1]), int(jump[2]), 0)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def test_candidates(
        first: int, atoms: Atoms, anchors: Anchors, candidates: Candidates, keep: wp.array[bool]
    ) -> None:
        """A thread for each candidate: estimate its distance from the moves, which needs no shift and no cell.
        Those in doubt are put to the exact formula."""
        row = first + wp.tid()
        numbers = load(candidates.records.numbers, row)
        start = load_wide(anchors.moves, int(numbers >> wp.int64(32)))
        end = load_wide(anchors.moves, int(numbers & ~SHIFTED))
        distance = wp.length(load(anchors.vectors, row) + xyz(end) - xyz(start))
        if wp.abs(distance - atoms.cutoff) <= start[3] + end[3]:
            i, j, shift = read_candidate(atoms, candidates, row)
            distance = wp.length(pair_vector(atoms, i, j, shift))
        store(keep, row, distance < atoms.cutoff)

    return SimpleNamespace(Anchors=Anchors, follow=follow_atoms, test=test_candidates)
