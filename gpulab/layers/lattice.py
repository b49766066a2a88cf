"""Periodic cells: check them, and choose short lattice vectors for the search."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import warp as wp

from gpulab.layers.search.checks import FLOATS, INTEGERS, check_tensor, holds_real_values, search_dtype
from gpulab.layers.search.compiling import KERNEL_OPTIONS
from gpulab.layers.search.launch import launch, set_fields

MAX_IMAGES = 2**24  # of the cell, around one atom
WORD_BITS = 63  # of an int64, without its sign

Periodicity = int | Sequence[int] | Sequence[Sequence[int]] | np.ndarray | torch.Tensor | None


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


def fill_lattices(out: Lattices, cells: torch.Tensor, pbc: torch.Tensor, cutoff: float, given_as: torch.dtype) -> None:
    (steps, duals), (most, least) = cells.new_empty(2, len(cells), 3, 3), cells.new_empty(2, len(cells))
    set_fields(out, steps=steps, duals=duals, most_images=most, least_images=least)
    eps = 2 * torch.finfo(given_as).eps
    launch(reduce_cells, len(cells), cells.device, cells=cells, pbc=pbc.double(), cutoff=cutoff, eps=eps, out=out)


def check_lattices(lattices: Lattices, cells: torch.Tensor, cutoff: float) -> None:
    """Say why a cell cannot be searched, if one cannot."""
    images = lattices.most_images.tensor
    system = int(images.argmax())  # a NaN counts as the largest
    if images[system].isnan():
        fault = "is singular along its periodic axes" if cells[system].isfinite().all() else "must be finite"
        raise ValueError(f"cell {fault}, got {cells[system].tolist()} for system {system}")
    if images[system] > MAX_IMAGES:
        raise ValueError(
            f"cutoff={cutoff:g} reaches {images[system]:.3g} images of the cell of system {system}, "
            f"over the limit of {MAX_IMAGES:,}. Are both in the same unit?"
        )


def is_three_flags(pbc: Any) -> bool:
    if not isinstance(pbc, (list, tuple)) or len(pbc) != 3:
        return False
    return all(isinstance(flag, (int, np.integer, np.bool_)) and flag in (0, 1) for flag in pbc)


def flags_on(device: torch.device, flags: Sequence[Any]) -> torch.Tensor:
    """A copy from the host would make a GPU wait, and no CUDA graph could capture it. So the flags travel as the
    arguments of kernels, and many of them in the bits of whole numbers."""
    if all(flags):
        return torch.ones(len(flags), dtype=torch.bool, device=device)
    if len(flags) <= 3:
        return torch.stack([torch.full((), bool(flag), device=device) for flag in flags])
    groups = [flags[start : start + WORD_BITS] for start in range(0, len(flags), WORD_BITS)]
    numbers = [sum(int(flag) << bit for bit, flag in enumerate(group)) for group in groups]
    words = torch.stack([torch.full((1,), number, device=device) for number in numbers])
    bits = (words >> torch.arange(WORD_BITS, device=device)) & 1
    return bits.flatten()[: len(flags)].bool()


def pbc_tensor(pbc: Any, device: torch.device) -> torch.Tensor:
    if is_three_flags(pbc):
        return flags_on(device, pbc)
    if device.type == "cuda" and isinstance(pbc, (list, tuple)) and pbc and all(map(is_three_flags, pbc)):
        return flags_on(device, [flag for row in pbc for flag in row]).view(-1, 3)
    if isinstance(pbc, (list, tuple)) and all(isinstance(flag, int) for flag in pbc) and not set(pbc) <= {0, 1}:
        raise ValueError(f"pbc must hold only 0 and 1, got {sorted(set(pbc))}")
    try:
        pbc = pbc if isinstance(pbc, torch.Tensor) else torch.tensor(pbc, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"pbc must be a bool, three bools or (B, 3) bools (or 0 and 1), got {pbc!r}") from error
    if pbc.is_floating_point():
        raise TypeError(f"pbc must be bools, or the integers 0 and 1, got {pbc.dtype}")
    check_tensor("pbc", pbc, (torch.bool, *INTEGERS))
    if pbc.ndim > 2 or pbc.shape[-1:] not in ((), (3,)):
        raise ValueError(f"pbc must have shape (), (3,) or (B, 3), got {tuple(pbc.shape)}")
    readable = pbc.is_cpu and holds_real_values(pbc)  # without a host wait, and without breaking a trace
    if pbc.dtype != torch.bool:  # cell lengths passed by mistake would all count as true
        are_flags = (pbc == pbc.bool()).all()
        if readable and not are_flags:
            raise ValueError(f"pbc must hold only 0 and 1, got {pbc.unique().tolist()}")
        if not torch._C._are_functorch_transforms_active():  # `vmap` cannot assert
            torch._assert_async(are_flags, "pbc must hold only 0 and 1")
    if readable and device.type == "cuda":
        return flags_on(device, pbc.flatten().tolist()).view(pbc.shape)
    return pbc.to(device, torch.bool)


def parse_cell(positions: torch.Tensor, cell: Any, pbc: Any, batched: bool) -> tuple[torch.Tensor | None, ...]:
    """Returns the cell and its `(B, 3)` flags, or two Nones if nothing is periodic."""
    if isinstance(pbc, (np.ndarray, np.generic)):  # the compiler cannot read an array's values
        pbc = torch.as_tensor(pbc) if torch.compiler.is_dynamo_compiling() else pbc.tolist()
    if pbc is None or isinstance(pbc, int):
        pbc = [cell is not None if pbc is None else pbc] * 3
    all_open = is_three_flags(pbc) and not any(pbc)
    if cell is None:
        if not all_open and pbc_tensor(pbc, torch.device("cpu")).any():
            raise ValueError("pbc asks for a periodic axis, got cell=None")
        return None, None
    pbc = pbc_tensor(pbc, positions.device)
    check_tensor("cell", cell, FLOATS, positions.device)
    if search_dtype(cell.dtype) != search_dtype(positions.dtype):
        raise TypeError(f"cell must have the dtype of positions, {positions.dtype}, got {cell.dtype}")
    if cell.ndim not in (2, 3) or cell.shape[-2:] != (3, 3) or (cell.shape[0] == 0 and len(positions)):
        raise ValueError(f"cell must have shape (3, 3) or (B, 3, 3), got {tuple(cell.shape)}")
    if pbc.ndim == 2 and cell.ndim == 2:
        cell = cell.expand(pbc.shape[0], 3, 3)
    systems = cell.shape[0] if cell.ndim == 3 else 1  # `len` would freeze a symbolic size
    if pbc.ndim == 2 and (pbc.shape[0] != systems or (systems == 0 and len(positions))):
        raise ValueError(f"pbc must have a row for each of the {systems} cells, got {tuple(pbc.shape)}")
    if not batched and systems > 1:
        raise ValueError(f"batch must say which of the {systems} cells each atom is in, got None")
    return (None, None) if all_open else (cell.to(search_dtype(cell.dtype)), pbc.expand(systems, 3))
