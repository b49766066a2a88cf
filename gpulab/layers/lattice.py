"""Periodic cells: check them, choose short lattice vectors, and wrap atoms into them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import warp as wp

from gpulab.layers.checks import FLOATS, all_finite, check_tensor, pair_limit, refuse_pairs, search_dtype
from gpulab.layers.launch import launch, quick

MAX_IMAGES = 2**24  # of the cell, around one atom
MAX_SHIFT = 2**29  # cells between an atom and the origin, so that shifts fit in 32 bits
CELL, BASIS, STEPS, DUAL = range(4)  # the four matrices that describe a lattice

Periodicity = bool | Sequence[bool] | Sequence[Sequence[bool]] | np.ndarray | torch.Tensor | None


class Periodic(NamedTuple):
    lattices: torch.Tensor | None  # (B, 4, 3, 3) float64
    images: torch.Tensor | None  # (B, 2) to visit per atom (NaN if singular); surely in range per pair
    wraps: torch.Tensor | None  # (N, 3) cells that each atom was moved by
    wrapped: torch.Tensor  # (N, 3)


@wp.func
def magnitudes(matrix: wp.mat33d):
    return wp.matrix_from_rows(wp.abs(matrix[0]), wp.abs(matrix[1]), wp.abs(matrix[2]))


def reduce_cells(
    first: int,
    cells: wp.array3d[float],
    pbc: wp.array2d[wp.bool],
    axes: int,
    cutoff: wp.float64,
    tolerance: wp.float64,
    lattices: wp.array2d[wp.mat33d],
    images: wp.array[wp.vec2d],
) -> None:
    """Find a nearly orthogonal basis of the same lattice: `BASIS = STEPS @ CELL`, STEPS whole numbers.
    A skewed cell then costs no more images than a cube. Open axes get rows of zeros."""
    system = first + wp.tid()
    zero, one = wp.float64(0.0), wp.float64(1.0)
    cell, steps, open_axes = wp.mat33d(), wp.mat33d(), wp.identity(3, wp.float64)
    for axis in range(3):
        if (axes >> axis) & 1 == 1 and (pbc.shape[0] == 0 or pbc[system, axis]):
            cell[axis] = wp.vec3d(
                wp.float64(cells[system, axis, 0]),
                wp.float64(cells[system, axis, 1]),
                wp.float64(cells[system, axis, 2]),
            )
            steps[axis, axis] = one
            open_axes[axis, axis] = zero
    for _sweep in range(200):
        before = wp.mat33d(steps)
        for axis in range(3):
            b, c = steps[(axis + 1) % 3], steps[(axis + 2) % 3]
            for choice in range(4):
                step = wp.where(choice < 2, wp.where(choice == 0, b, c), wp.where(choice == 2, b + c, b - c))
                overlap = wp.dot(steps[axis] * cell, step * cell) / wp.length_sq(step * cell)
                if wp.abs(overlap) > wp.float64(0.501) and wp.isfinite(overlap):
                    steps[axis] = steps[axis] - wp.round(overlap) * step
        if steps == before:
            break
    basis = steps * cell
    lengths = wp.vec3d(wp.length(basis[0]), wp.length(basis[1]), wp.length(basis[2])) + wp.get_diag(open_axes)
    shrink = wp.diag(wp.cw_div(wp.vec3d(one), lengths))  # unit rows, whose determinant cannot overflow
    unit = shrink * basis
    dual = shrink * wp.inverse(unit * wp.transpose(unit) + open_axes) * unit  # gives fractional coordinates
    to_visit, sure_radius = wp.float64(1.0), wp.float64(cutoff)
    for axis in range(3):
        to_visit *= wp.float64(2.0) * cutoff * wp.length(dual[axis]) + one
        sure_radius -= wp.length(basis[axis]) / wp.float64(2.0)
        # A vector that is no longer than the rounding of its terms is zero: the cell is flat.
        rounding = tolerance * wp.length(wp.abs(steps[axis]) * magnitudes(cell))
        if open_axes[axis, axis] == zero and not wp.length(basis[axis]) > rounding:
            to_visit = wp.float64(wp.nan)
    sure = zero
    if wp.trace(open_axes) == zero and sure_radius > zero:
        sure = wp.float64(4.188) * sure_radius * sure_radius * sure_radius / wp.abs(wp.determinant(basis))
    lattices[system, CELL] = cell
    lattices[system, BASIS] = basis
    lattices[system, STEPS] = steps
    lattices[system, DUAL] = dual
    images[system] = wp.vec2d(to_visit, sure)


@wp.func
def lattice_of(batch: wp.array[wp.int64], atom: int, count: int):
    """Which of `count` lattices an atom lives in. Without a batch there is only one."""
    if batch.shape[0] == 0:
        return 0
    return int(wp.clamp(batch[atom], wp.int64(0), wp.int64(count - 1)))


def wrap_atoms(
    first: int,
    positions: wp.array[wp.vec3],
    batch: wp.array[wp.int64],
    lattices: wp.array2d[wp.mat33d],
    wraps: wp.array[wp.vec3i],
    wrapped: wp.array[wp.vec3],
) -> None:
    atom = first + wp.tid()
    system = lattice_of(batch, atom, lattices.shape[0])
    position = wp.vec3d(positions[atom])
    fraction = lattices[system, DUAL] * position
    whole = wp.vec3d(wp.floor(fraction[0]), wp.floor(fraction[1]), wp.floor(fraction[2]))
    shift = whole * lattices[system, STEPS]
    position -= whole * lattices[system, BASIS]
    # Far along a tilted open axis, rounding alone would spread an atom over many cells.
    spread = wp.length(magnitudes(lattices[system, DUAL]) * wp.abs(position))
    if not (wp.length(shift) < wp.float64(MAX_SHIFT) and spread < wp.float64(MAX_SHIFT // 64)):
        position = wp.vec3d(wp.float64(wp.nan))
        shift = wp.vec3d()
    wraps[atom] = wp.vec3i(shift)
    wrapped[atom] = type(positions[0])(position)


def wrap(
    positions: torch.Tensor,
    cutoff: float,
    cell: torch.Tensor | None,
    pbc: torch.Tensor | None,
    axes: int,
    batch: torch.Tensor | None,
) -> Periodic:
    if cell is None:
        return Periodic(None, None, None, positions)
    cell = cell if cell.ndim == 3 else cell[None]
    lattices = cell.new_empty(len(cell), 4, 3, 3, dtype=torch.float64)
    images = lattices.new_empty(len(cell), 2)
    launch(reduce_cells, len(cell), cell, cell, pbc, axes, cutoff, 2 * torch.finfo(cell.dtype).eps, lattices, images)
    wraps, wrapped = torch.empty_like(positions, dtype=torch.int32), torch.empty_like(positions)
    launch(wrap_atoms, len(positions), positions, positions, batch, lattices, wraps, wrapped, grain=2**15)
    return Periodic(lattices, images, wraps, wrapped)


def check_lattices(
    periodic: Periodic, cell: torch.Tensor, batch: torch.Tensor | None, cutoff: float, pair_bytes: int
) -> None:
    """The checks that read the data, and so make a CUDA device wait."""
    assert periodic.images is not None
    if cell.ndim == 3 and batch is not None and (highest := int(quick(batch).max())) >= len(cell):
        raise ValueError(f"batch names system {highest}, but cell and pbc describe only {len(cell)}")
    cells = cell.numpy(force=True).reshape(-1, 3, 3)
    to_visit, sure = periodic.images.numpy(force=True).T
    if not np.isfinite(cells).all():
        system = np.isfinite(cells).all((1, 2)).argmin()
        raise ValueError(f"cell must be finite, got {cells[system].tolist()} for system {system}")
    system = to_visit.argmax()  # a NaN counts as the largest
    if np.isnan(to_visit[system]):
        raise ValueError(f"cell is singular along its periodic axes: got {cells[system].tolist()} for system {system}")
    if to_visit[system] > MAX_IMAGES:
        raise ValueError(
            f"cutoff={cutoff:g} reaches {to_visit[system]:.3g} images of the cell of system {system}, "
            f"over the limit of {MAX_IMAGES:,}. Are both in the same unit?"
        )
    if len(periodic.wrapped) ** 2 * sure.max() > pair_limit(pair_bytes, cell.device):
        sizes = np.array([len(periodic.wrapped)])
        if batch is not None:
            present, sizes = np.unique(batch.numpy(force=True), return_counts=True)
            sure = sure[present] if cell.ndim == 3 else sure
        pairs = (sizes * (sizes * sure - 1).clip(0)).sum()
        refuse_pairs(pairs / 2, pairs, pair_bytes, f"cutoff={cutoff:g}", cell.device)  # a half list has half
    if not all_finite(periodic.wrapped):
        raise ValueError(
            f"positions must lie within {MAX_SHIFT:,} cells of the origin (fewer along a tilted open axis)"
        )


def parse_cell(
    positions: torch.Tensor, cell: Any, pbc: Any, batch: torch.Tensor | None
) -> tuple[torch.Tensor | None, torch.Tensor | None, int]:
    """Returns the cell (None if nothing is periodic), `(B, 3)` flags or None, and a bit per axis.

    Three Python bools travel as the bits, since copying them to a GPU would make it wait.
    """
    if isinstance(pbc, (np.ndarray, np.bool_)):
        pbc = pbc.tolist()
    if pbc is None or isinstance(pbc, bool):
        pbc = [cell is not None if pbc is None else pbc] * 3
    axes = 7
    if isinstance(pbc, (list, tuple)) and len(pbc) == 3 and all(isinstance(flag, (bool, np.bool_)) for flag in pbc):
        pbc, axes = None, int(pbc[0]) + 2 * int(pbc[1]) + 4 * int(pbc[2])
    elif not isinstance(pbc, torch.Tensor):
        try:
            pbc = torch.tensor(pbc, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"pbc must be a bool, three bools or (B, 3) bools, got {pbc!r}") from error
    if pbc is not None:
        check_tensor("pbc", pbc, (torch.bool,))
        if pbc.ndim > 2 or pbc.shape[-1:] not in ((), (3,)):
            raise ValueError(f"pbc must have shape (), (3,) or (B, 3), got {tuple(pbc.shape)}")
    if cell is None:
        if axes if pbc is None else pbc.any():
            raise ValueError("pbc asks for a periodic axis, got cell=None")
        return None, None, 0
    check_tensor("cell", cell, FLOATS, positions.device)
    if search_dtype(cell.dtype) != search_dtype(positions.dtype):
        raise TypeError(f"cell must have the dtype of positions, {positions.dtype}, got {cell.dtype}")
    if cell.ndim not in (2, 3) or cell.shape[-2:] != (3, 3) or (cell.shape[0] == 0 and len(positions)):
        raise ValueError(f"cell must have shape (3, 3) or (B, 3, 3), got {tuple(cell.shape)}")
    if pbc is not None:
        if pbc.ndim == 2 and cell.ndim == 2:
            cell = cell.expand(len(pbc), 3, 3)
        systems = len(cell) if cell.ndim == 3 else 1
        if pbc.ndim == 2 and (len(pbc) != systems or (systems == 0 and len(positions))):
            raise ValueError(f"pbc must have a row for each of the {systems} cells, got {tuple(pbc.shape)}")
        pbc = pbc.to(cell.device).expand(systems, 3)
    if batch is None and cell.ndim == 3 and len(cell) > 1:
        raise ValueError(f"batch must say which of the {len(cell)} cells each atom is in, got None")
    return cell.to(search_dtype(cell.dtype)) if axes else None, pbc, axes
