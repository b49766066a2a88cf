"""Atoms are wrapped into their cell, and sorted into bins as wide as the cutoff. A thread for each atom searches
the bins twice: to count its pairs, and to write them. torch computes the vectors, so autograd supplies gradients.

Limits, all checked: float32; a cutoff from 1e-15 to 1e15; 32,768 systems; 30 million pairs; atoms and cells within
10,000 cutoffs of the origin; periodic axes at least a tenth of the cutoff thick. A CPU uses one core, and CUDA waits.
"""

import functools
from typing import Any, NamedTuple

import torch
import warp as wp

__all__ = ["NeighborListResult", "neighbor_list"]

MAX_CUTOFFS = 10_000  # from the origin, so that a bin's number fits in 16 bits
MIDDLE = 2**15  # the number of the bin at the origin, so that none is negative
MAX_SYSTEMS = 2**15  # what three such numbers leave of a 64-bit key
MAX_PAIRS = 30_000_000
MARGIN = 1.01  # bins are a little wider than the cutoff, to cover rounding


class NeighborListResult(NamedTuple):
    edge_index: torch.Tensor  # (2, E) atoms i (ascending) and j
    shifts: torch.Tensor  # (E, 3) cell images crossed
    vectors: torch.Tensor  # (E, 3) positions[j] - positions[i] + shifts.to(cell) @ cell
    distances: torch.Tensor  # (E,)
    num_pairs: torch.Tensor


@wp.struct
class Atoms:
    cutoff: wp.float64
    cells: wp.array[wp.mat33d]
    batch: wp.array[wp.int64]
    wrapped: wp.array[wp.vec3d]  # the positions, moved into the cell
    first_image: wp.array[wp.vec3i]  # the range that each atom's sphere reaches
    last_image: wp.array[wp.vec3i]
    keys: wp.array[wp.int64]  # ascending; an extra, huge one ends every scan
    order: wp.array[wp.int64]  # the atom of each key


@wp.struct
class Pairs:
    starts: wp.array[wp.int64]  # each atom's first pair
    j: wp.array[wp.int64]
    images: wp.array[wp.vec3i]


@wp.func
def bin_key(system: wp.int64, position: wp.vec3d, cutoff: wp.float64, step: wp.vec3i) -> wp.int64:
    """The system, x, y and z of the bin `step` away from a position's own, in one number. A step along z adds 1."""
    key = wp.int64(system)
    for axis in range(3):
        number = int(wp.floor(position[axis] / (wp.float64(MARGIN) * cutoff)))
        key = key << wp.int64(16) | wp.int64(number + step[axis] + MIDDLE)
    return key


@wp.kernel(enable_backward=False)
def key_atoms(atoms: Atoms, keys: wp.array[wp.int64]) -> None:
    i = wp.tid()
    keys[i] = bin_key(atoms.batch[i], atoms.wrapped[i], atoms.cutoff, wp.vec3i())


@wp.func
def nth_image(number: int, sides: wp.vec3i) -> wp.vec3i:
    return wp.vec3i(number // (sides[1] * sides[2]), number // sides[2] % sides[1], number % sides[2])


@wp.func
def visit_neighbors(atoms: Atoms, i: int, out: Pairs, writing: bool) -> int:
    """Count an atom's pairs, and store them in `out` if `writing`."""
    found = wp.int32(0)
    first, last = atoms.first_image[i], atoms.last_image[i]
    sides = last - first + wp.vec3i(1)
    for number in range(sides[0] * sides[1] * sides[2]):
        image = first + nth_image(number, sides)
        offset = wp.vec3d(image) * atoms.cells[atoms.batch[i]]
        for column in range(9):  # 9 columns of 3 bins. A column's keys are consecutive, so its atoms are too.
            step = wp.vec3i(column // 3 - 1, column % 3 - 1, -1)
            first_key = bin_key(atoms.batch[i], atoms.wrapped[i] - offset, atoms.cutoff, step)
            slot = wp.lower_bound(atoms.keys, first_key)
            while atoms.keys[slot] < first_key + wp.int64(3):
                j = int(atoms.order[slot])
                vector = atoms.wrapped[j] - atoms.wrapped[i] + offset
                if wp.length(vector) < atoms.cutoff and not (j == i and image == wp.vec3i()):
                    if writing:
                        out.j[int(out.starts[i]) + found] = wp.int64(j)
                        out.images[int(out.starts[i]) + found] = image
                    found += 1
                slot += 1
    return found


@wp.kernel(enable_backward=False)
def count_pairs(atoms: Atoms, counts: wp.array[wp.int64]) -> None:
    """A thread for each atom, in sorted order, so that the 32 threads of a warp read the same bins."""
    i = int(atoms.order[wp.tid()])
    counts[i] = wp.int64(visit_neighbors(atoms, i, Pairs(), False))


@wp.kernel(enable_backward=False)
def write_pairs(atoms: Atoms, out: Pairs) -> None:
    """The same search again, now that each atom knows where its pairs go."""
    visit_neighbors(atoms, int(atoms.order[wp.tid()]), out, True)


warp_stream = functools.cache(wp.stream_from_torch)  # kept, because dropping one unregisters its stream from Warp


def launch(kernel: wp.Kernel, threads: int, device: torch.device, *inputs: object) -> None:
    """On CUDA, use torch's stream, so that the kernel runs after the torch calls that make its inputs."""
    stream = warp_stream(torch.cuda.current_stream(device)) if device.type == "cuda" else None
    wp.launch(kernel, threads, inputs, device=str(device), stream=stream, block_dim=64)


def sort_atoms(positions: torch.Tensor, cutoff: float, cells: Any, pbc: Any, batch: Any) -> tuple[Atoms, torch.Tensor]:
    """Wrap the atoms into their cell, and sort them by bin. Also returns the whole cells that each was moved by."""
    inverses = torch.linalg.pinv(cells)  # unlike `inv`, it allows the zero vector of an open axis
    reach = cutoff * inverses.norm(dim=1)  # as a fraction of the cell's thickness
    flat = torch.linalg.matrix_rank(cells) < pbc.sum(1)  # `pinv` hides a thickness of zero
    if flat.any() or (reach[pbc] > 10).any():
        raise ValueError(f"cell must be at least a tenth of cutoff={cutoff} thick along each periodic axis")
    fractions = (positions[:, None] @ inverses[batch])[:, 0]
    wraps = fractions.floor() * pbc[batch]
    wrapped = positions - (wraps[:, None] @ cells[batch])[:, 0]
    if not (torch.cat([positions, wrapped]).abs() <= MAX_CUTOFFS * cutoff).all():
        raise ValueError(f"positions must be finite, and within {MAX_CUTOFFS:,} cutoffs of the origin, wrapped or not")
    first_image, last_image = ((fractions - wraps + sign * MARGIN * reach[batch]).floor() for sign in (-1, 1))
    atoms = Atoms()
    atoms.cutoff, atoms.cells, atoms.batch = cutoff, wp.from_torch(cells, wp.mat33d), wp.from_torch(batch)
    atoms.wrapped = wp.from_torch(wrapped.contiguous(), wp.vec3d)
    atoms.first_image = wp.from_torch((first_image * pbc[batch]).int(), wp.vec3i)
    atoms.last_image = wp.from_torch((last_image * pbc[batch]).int(), wp.vec3i)
    keys = batch.new_full((len(batch) + 1,), 2**63 - 1)
    launch(key_atoms, len(batch), batch.device, atoms, keys)
    atoms.keys, atoms.order = map(wp.from_torch, keys.sort(stable=True))
    return atoms, wraps.int()


def check_tensor(name: str, value: Any, dtype: torch.dtype, last_sizes: tuple[int, ...], *ndims: int) -> None:
    got = (value.dtype, value.shape) if isinstance(value, torch.Tensor) else None
    if not got or value.dtype != dtype or value.ndim not in ndims or value.shape[-len(last_sizes) :] != last_sizes:
        raise TypeError(f"{name} must be a {dtype} tensor whose shape ends in {last_sizes}, got {got or type(value)}")


def parse_systems(positions: Any, cutoff: float, cell: Any, pbc: Any, batch: Any) -> tuple[torch.Tensor, ...]:
    """Returns each system's cell, with zero vectors on its open axes, its three flags, and each atom's system."""
    check_tensor("positions", positions, torch.float32, (3,), 2)
    if not (isinstance(cutoff, int | float) and 1e-15 <= cutoff <= 1e15):
        raise ValueError(f"cutoff must be a Python number from 1e-15 to 1e15, got {cutoff!r}")
    pbc = torch.as_tensor(cell is not None if pbc is None else pbc, device=positions.device).bool()
    if cell is None and pbc.any():
        raise ValueError("pbc asks for a periodic axis, got cell=None")
    cell = positions.new_zeros(3, 3) if cell is None else cell
    check_tensor("cell", cell, torch.float32, (3, 3), 2, 3)
    if batch is None and cell.numel() == 9:
        batch = positions.new_zeros(len(positions), dtype=torch.int64)
    check_tensor("batch", batch, torch.int64, (len(positions),), 1)
    systems = len(cell) if cell.ndim == 3 else int(batch.max()) + 1 if len(batch) else 1
    if ((batch < 0) | (batch >= min(systems, MAX_SYSTEMS))).any():
        raise ValueError(f"batch must name systems from 0 to {MAX_SYSTEMS - 1:,}, and cell must hold each one's cell")
    if pbc.shape not in ((), (3,), (systems, 3)):
        raise ValueError(f"pbc must be a bool, three bools or ({systems}, 3) bools, got shape {tuple(pbc.shape)}")
    cell = torch.where(pbc[..., None], cell, 0)
    if not (cell.abs().sum(-2) <= MAX_CUTOFFS * cutoff).all():
        raise ValueError(f"cell must be finite, and within {MAX_CUTOFFS:,} cutoffs of the origin")
    return cell.double().expand(systems, 3, 3), pbc.expand(systems, 3), batch.contiguous()


def neighbor_list(
    positions: torch.Tensor, cutoff: float, *, cell: Any = None, pbc: Any = None, batch: Any = None
) -> NeighborListResult:
    """Every pair of atoms at a distance `< cutoff`, in both directions. `cell` is `(3, 3)` or `(B, 3, 3)`, with the
    lattice vectors in rows. `pbc` is a bool, three bools or `(B, 3)`, and `batch` names each atom's system."""
    cells, pbc, batch = parse_systems(positions, cutoff, cell, pbc, batch)
    positions = positions.double()  # since a short vector across a cell is the difference of long ones
    wp.init()
    atoms, wraps = sort_atoms(positions.detach(), cutoff, cells.detach().contiguous(), pbc, batch)
    counts = torch.empty_like(batch)
    launch(count_pairs, len(batch), batch.device, atoms, counts)
    if (total := int(counts.sum())) > MAX_PAIRS:
        raise ValueError(f"cutoff={cutoff} gives {total:,} pairs, over the limit of {MAX_PAIRS:,}. Check its unit.")

    j, images = batch.new_empty(total), wraps.new_empty(total, 3)
    out = Pairs()
    out.starts = wp.from_torch(counts.cumsum(0) - counts)
    out.j, out.images = wp.from_torch(j), wp.from_torch(images, wp.vec3i)
    launch(write_pairs, len(batch), batch.device, atoms, out)

    i = torch.repeat_interleave(counts, output_size=total)
    shifts = images + wraps[i] - wraps[j]  # between the atoms as given, not as wrapped
    vectors = (positions[j] - positions[i] + (shifts[:, None].double() @ cells[batch[i]])[:, 0]).float()
    return NeighborListResult(torch.stack([i, j]), shifts, vectors, vectors.norm(dim=1), counts.sum())
