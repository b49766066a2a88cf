"""Short lattice vectors for each periodic cell, and why a cell cannot be searched."""

import torch
import warp as wp

from gpulab.layers.search.compiling import KERNEL_OPTIONS
from gpulab.layers.search.launch import launch
from gpulab.layers.search.structs import Struct

MAX_IMAGES = 2**24  # of the cell, around one atom


@wp.struct
class Lattices:
    """A nearly orthogonal basis for each cell, so that a skewed one costs no more images than a cube."""

    steps: wp.array[wp.mat33d]  # whole numbers: basis = steps * cell. An open axis has a row of zeros.
    duals: wp.array[wp.mat33d]  # dual * position gives the fractional coordinates
    most_images: wp.array[wp.float64]  # that an atom must visit; NaN for a singular cell
    least_images: wp.array[wp.float64]  # of any atom that are within the cutoff of any other


@wp.func
def magnitudes(matrix: wp.mat33d) -> wp.mat33d:
    return wp.matrix_from_rows(wp.abs(matrix[0]), wp.abs(matrix[1]), wp.abs(matrix[2]))


@wp.func
def shortening_steps(cell: wp.mat33d, periodic: wp.vec3d) -> wp.mat33d:
    """Subtract the lattice vectors from each other for as long as that makes one shorter."""
    steps = wp.diag(periodic)
    for _sweep in range(200):
        before = wp.mat33d(steps)
        for axis in range(3):
            b, c = steps[(axis + 1) % 3], steps[(axis + 2) % 3]
            for choice in range(4):
                step = wp.where(choice < 2, wp.where(choice == 0, b, c), wp.where(choice == 2, b + c, b - c))
                overlap = wp.dot(steps[axis] * cell, step * cell) / wp.length_sq(step * cell)
                if wp.abs(overlap) > 0.501 and wp.isfinite(overlap):
                    steps[axis] = steps[axis] - wp.round(overlap) * step
        if steps == before:
            break
    return steps


@wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
def reduce_cells(
    first: int, cells: wp.array[wp.mat33d], pbc: wp.array[wp.vec3d], cutoff: wp.float64, eps: wp.float64, out: Lattices
) -> None:
    """A thread for each cell. `eps` is the precision in which the user gave it."""
    system = first + wp.tid()
    cell, is_open = cells[system], wp.vec3d(1.0) - pbc[system]
    steps = shortening_steps(cell, pbc[system])
    basis = steps * cell
    lengths = wp.vec3d(wp.length(basis[0]), wp.length(basis[1]), wp.length(basis[2]))
    shrink = wp.diag(wp.cw_div(wp.vec3d(1.0), lengths + is_open))  # unit rows, whose determinant cannot overflow
    unit = shrink * basis
    dual = shrink * wp.inverse(unit * wp.transpose(unit) + wp.diag(is_open)) * unit
    most, least, covered_radius = wp.float64(1.0), wp.float64(0.0), wp.float64(cutoff)
    for axis in range(3):
        most *= (cutoff + cutoff) * wp.length(dual[axis]) + wp.float64(1.0)
        covered_radius -= lengths[axis] / wp.float64(2.0)
        # A vector that is no longer than the rounding of its terms is zero: the cell is flat.
        if is_open[axis] == 0.0 and not lengths[axis] > eps * wp.length(wp.abs(steps[axis]) * magnitudes(cell)):
            most = wp.float64(wp.nan)
    if is_open == wp.vec3d() and covered_radius > 0.0:
        least = wp.float64(4.188) * covered_radius * covered_radius * covered_radius / wp.abs(wp.determinant(basis))
    out.steps[system] = steps
    out.duals[system] = dual
    out.most_images[system] = most
    out.least_images[system] = least


def fill_lattices(out: Struct, cells: torch.Tensor, pbc: torch.Tensor, cutoff: float, given_as: torch.dtype) -> None:
    (steps, duals), (most, least) = cells.new_empty(2, len(cells), 3, 3), cells.new_empty(2, len(cells))
    out.set(steps=steps, duals=duals, most_images=most, least_images=least)
    eps = 2 * torch.finfo(given_as).eps
    launch(reduce_cells, len(cells), cells.device, cells=cells, pbc=pbc.double(), cutoff=cutoff, eps=eps, out=out)


def check_lattices(lattices: Struct, cells: torch.Tensor, cutoff: float) -> None:
    """Say why a cell cannot be searched, if one cannot."""
    images = lattices.most_images
    system = int(images.argmax())  # a NaN counts as the largest
    if images[system].isnan():
        fault = "is singular along its periodic axes" if cells[system].isfinite().all() else "must be finite"
        raise ValueError(f"cell {fault}, got {cells[system].tolist()} for system {system}")
    if images[system] > MAX_IMAGES:
        raise ValueError(
            f"cutoff={cutoff:g} reaches {images[system]:.3g} images of the cell of system {system}, "
            f"over the limit of {MAX_IMAGES:,}. Are both in the same unit?"
        )
