"""Short lattice vectors for each periodic cell, and why a cell cannot be searched."""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.neighbor_list.atoms import atoms_struct, periodic_axes, periodic_rows
from gpulab.layers.neighbor_list.formula import formula_for, magnitudes
from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.search.cells import CELL_MARGIN
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.launch import launch
from gpulab.layers.search.structs import Struct

MAX_IMAGES = 2**24  # of the cell, around one atom
MAX_SHIFT = 2**29  # periodic cells between an atom and the origin, or its images, so that shifts fit in 32 bits
mat33i: Any = wp.types.matrix((3, 3), wp.int32)


@wp.func
def shortening_steps(cell: wp.mat33d, periodic: wp.vec3d) -> wp.mat33d:
    """Subtract the lattice vectors from each other for as long as that makes one shorter."""
    steps, basis = wp.diag(periodic), wp.mat33d(cell)
    for _sweep in range(200):
        changed = wp.bool(False)
        for axis in range(3):
            b, c = (axis + 1) % 3, (axis + 2) % 3
            for choice in range(4):
                alone = wp.where(choice == 0, b, c)  # the choices are b, c, b + c and b - c
                sign = wp.where(choice == 3, wp.float64(-1.0), wp.float64(1.0))
                other = basis[alone] if choice < 2 else basis[b] + sign * basis[c]
                overlap, square = wp.dot(basis[axis], other), wp.length_sq(other)
                if wp.abs(overlap) > wp.float64(0.501) * square and wp.isfinite(overlap / square):
                    step = steps[alone] if choice < 2 else steps[b] + sign * steps[c]
                    steps[axis] = steps[axis] - wp.round(overlap / square) * step
                    basis[axis] = steps[axis] * cell
                    changed = True
        if not changed:
            break
    return steps


@per_precision
def lattice_kernels(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    mat33: Any = wp.types.matrix((3, 3), real)
    Atoms: Any = atoms_struct(dtype)
    split_cell, eps = formula_for(dtype).split_cell, 2 * torch.finfo(dtype).eps

    @wp.struct
    class Lattice:
        """A nearly orthogonal basis for a cell, so that a skewed one costs no more images than a cube."""

        cell: wp.mat33d  # with zeros for the rows of open axes
        steps: wp.mat33d  # whole numbers: basis = steps * cell
        duals: wp.mat33d  # position * duals gives the fractional coordinates
        least_images: wp.float64  # of any atom that are within the cutoff of any other
        # Copies that spare a search float64.
        whole_steps: mat33i
        rounded_duals: mat33
        reach: vec3  # a little more than the cutoff, in fractional coordinates

    @wp.struct
    class Lattices:
        each: wp.array[Lattice]
        most_images: wp.array[wp.float64]  # that an atom must visit; NaN for a singular cell

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def reduce_cells(first: int, atoms: Atoms, out: Lattices) -> None:
        """A thread for each cell."""
        number, lattice, cutoff = first + wp.tid(), Lattice(), wp.float64(atoms.cutoff)
        periodic = periodic_axes(atoms, number)
        rows = periodic_rows(atoms.given_cells[number], periodic)
        cell, is_open = wp.mat33d(rows), wp.vec3d(1.0) - wp.vec3d(periodic)
        steps = shortening_steps(cell, wp.vec3d(periodic))
        basis = steps * cell
        lengths = wp.vec3d(wp.length(basis[0]), wp.length(basis[1]), wp.length(basis[2]))
        shrink = wp.diag(wp.cw_div(wp.vec3d(1.0), lengths + is_open))  # unit rows, whose determinant cannot overflow
        unit = shrink * basis
        dual = shrink * wp.inverse(unit * wp.transpose(unit) + wp.diag(is_open)) * unit
        reach = cutoff * wp.vec3d(wp.length(dual[0]), wp.length(dual[1]), wp.length(dual[2]))
        most, covered_radius = wp.float64(1.0), wp.float64(cutoff)
        for axis in range(3):
            most *= reach[axis] + reach[axis] + wp.float64(1.0)
            covered_radius -= lengths[axis] / wp.float64(2.0)
            # A vector that is no longer than the rounding of its terms is zero: the cell is flat.
            rounding = wp.float64(eps) * wp.length(wp.abs(steps[axis]) * magnitudes(cell))
            if periodic[axis] and not lengths[axis] > rounding:
                most = wp.float64(wp.nan)
        if most <= MAX_IMAGES and wp.max((reach + wp.vec3d(2.0)) * magnitudes(steps)) > MAX_SHIFT:  # nearly flat
            most = wp.float64(wp.nan)
        if is_open == wp.vec3d() and covered_radius > 0.0:
            ball = wp.float64(4.188) * covered_radius * covered_radius * covered_radius
            lattice.least_images = ball / wp.abs(wp.determinant(basis))
        lattice.cell = cell
        lattice.steps = steps
        lattice.duals = wp.transpose(dual)
        lattice.whole_steps = mat33i(steps)
        lattice.rounded_duals = mat33(wp.transpose(dual))
        lattice.reach = real(CELL_MARGIN) * vec3(reach)
        atoms.cells[number] = split_cell(rows, atoms.cutoff)
        out.each[number] = lattice
        out.most_images[number] = most

    return SimpleNamespace(Lattice=Lattice, Lattices=Lattices, reduce=reduce_cells)


def fill_lattices(out: Struct, atoms: Struct) -> None:
    """Also fills `atoms.cells`."""
    cells = atoms.given_cells
    kernels = lattice_kernels(cells.dtype)
    out.reserve("each", kernels.Lattice, len(cells), cells.device)
    out.most_images = cells.new_empty(len(cells), dtype=torch.float64)
    launch(kernels.reduce, len(cells), cells.device, atoms=atoms, out=out)


def check_lattices(call: Call, lattices: Struct) -> None:
    """Say why a cell cannot be searched, if one cannot."""
    assert call.cell is not None
    images, cells = lattices.most_images, call.cell.reshape(-1, 3, 3)
    cells = cells if call.pbc is None else cells.where(call.pbc[:, :, None], 0)
    system = int(images.argmax())  # a NaN counts as the largest
    if images[system].isnan():
        fault = "is singular along its periodic axes" if cells[system].isfinite().all() else "must be finite"
        remedy = "" if cells[system].any() else ". If nothing is periodic, leave out cell, or pass pbc"
        raise ValueError(f"cell {fault}, got {cells[system].tolist()} for system {system}{remedy}")
    if images[system] > MAX_IMAGES:
        raise ValueError(
            f"cutoff={call.cutoff:g} reaches {images[system]:.3g} images of the cell of system {system}, "
            f"over the limit of {MAX_IMAGES:,}. Are both in the same unit?"
        )
