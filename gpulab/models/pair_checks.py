"""Whether a user's search gives SchNet the pairs that it needs. With any others, its energies would look plausible."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from gpulab.models.tracing import is_traced, require

NEEDED = "SchNet's neighbors must give every pair within its cutoff, in both directions and without self loops"
MISSING = "some are missing or too long. Check its cutoff, its cap, its directions, its distances, and the cell and pbc"
TOO_MANY = "it has too many. Check that it lists none twice, and uses the batch, cell and pbc that the model gets"
TESTED_PAIRS = 2**16  # by brute force in each call, which covers all of a small system
ROUNDING = 0.01  # of the cutoff: how far off a distance may be, even in bfloat16
Pbc = torch.Tensor | Sequence[bool] | bool | None


class Pairs(Protocol):
    edge_index: torch.Tensor
    distances: torch.Tensor


def is_neighbor_list(neighbors: object) -> bool:
    return hasattr(neighbors, "half_list")  # `isinstance` would need Warp, which a user's own search does not


def settings_of(neighbors: Any) -> dict[str, Any]:
    """Those of a `NeighborList`, or of a `partial` of `neighbor_list`. Of any other search, none are known."""
    if is_neighbor_list(neighbors):
        return {"cutoff": neighbors.cutoff, "half": neighbors.half_list, "loop": neighbors.loop}
    if isinstance(neighbors, functools.partial) and getattr(neighbors.func, "__name__", "") == "neighbor_list":
        return neighbors.keywords
    return {}


def check_settings(neighbors: object, cutoff: float) -> None:
    settings = settings_of(neighbors)
    if settings.get("half") or settings.get("loop") or settings.get("cutoff", cutoff) < cutoff:
        raise ValueError(f"{NEEDED}, got {neighbors}. Set neighbors to NeighborList({cutoff})")


def check_result(pairs: Pairs, positions: torch.Tensor) -> None:
    if not all(isinstance(getattr(pairs, name, None), torch.Tensor) for name in ("edge_index", "distances")):
        raise TypeError("neighbors must return an object with the tensors edge_index and distances, as attributes")
    if pairs.edge_index.ndim != 2 or pairs.distances.ndim != 1:
        shapes = f"{tuple(pairs.edge_index.shape)} and {tuple(pairs.distances.shape)}"
        raise ValueError(f"neighbors must return edge_index as (2, E) and distances as (E,), got {shapes}")
    needs_forces = positions[:0].clone().requires_grad  # a copy also knows of `no_grad`, and what `torch.func` follows
    if needs_forces and not pairs.distances.requires_grad and pairs.distances.numel():
        raise ValueError("neighbors returned distances that autograd cannot follow, so every force would be zero")


def product(rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """`rows @ matrices`, which neither autocast nor TF32 can round."""
    return (rows[..., None] * matrices[:, None]).sum(-2)


def nearest_images(
    offsets: torch.Tensor, cells: torch.Tensor, periodic: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """`(A, N, 3)` offsets become `(A, 27, N, 3)`: the nearest image of each, and the 26 around that one.
    The second result is the distance up to which there is no other image."""
    cells = cells.where(periodic[:, :, None], 0)
    overlaps = product(cells, cells.mT) + torch.diag_embed(~periodic)
    to_fractions = product(cells.mT, torch.linalg.inv_ex(overlaps).inverse)
    wrapped = offsets - product(product(offsets, to_fractions).round(), cells)
    steps = torch.cartesian_prod(*[torch.arange(-1, 2, device=offsets.device)] * 3)
    exists = ((steps == 0) | periodic[:, None]).all(-1, keepdim=True)  # an open axis has no images
    lowest_height = 1 / to_fractions.norm(dim=1).max()
    return wrapped[:, None] + product(steps, cells).where(exists, torch.inf)[:, :, None], 1.5 * lowest_height


def distances_by_brute_force(
    atoms: torch.Tensor, positions: torch.Tensor, batch: torch.Tensor | None, cell: torch.Tensor | None, pbc: Pbc
) -> tuple[torch.Tensor, torch.Tensor]:
    """A row for each of these atoms, with its distance to itself too, and the distance up to which no row lacks one."""
    offsets = positions - positions[atoms, None]
    if cell is None:
        images, complete = offsets[:, None], offsets.new_full((), torch.inf)
    else:
        systems = torch.zeros_like(atoms) if batch is None else batch[atoms].long()
        cells = cell[systems] if cell.ndim == 3 else cell.expand(atoms.shape[0], 3, 3)
        flags = cell.new_ones(()) if pbc is None else torch.as_tensor(pbc, device=cell.device)
        periodic = flags[systems] if flags.ndim == 2 else flags.expand(atoms.shape[0], 3)
        images, complete = nearest_images(offsets, cells.detach().to(offsets), periodic.bool())
    distances = images.norm(dim=-1)
    if batch is not None:
        distances = distances.where(batch[atoms, None, None] == batch, torch.inf)
    return distances.flatten(1), complete


def arch(distances: torch.Tensor, reach: torch.Tensor) -> torch.Tensor:
    """It is zero at 0 and from `reach` on, and no steeper than 1. So a sum of it forgives rounding at either end."""
    return (distances * (1 - distances / reach)).clamp(min=0)


def sample_size(atom_count: int, periodic: bool) -> int:
    if is_traced():  # it must not depend on the number of atoms
        return 3
    return min(atom_count, max(3, TESTED_PAIRS // (atom_count * (27 if periodic else 1))))


def check_pairs(
    pairs: tuple[torch.Tensor, ...], overflowed: torch.Tensor, cutoff: float, positions: torch.Tensor, *system: Any
) -> None:
    """For a search whose settings are not known. `pairs` is `(i, j, distances)`, and `system` `(batch, cell, pbc)`.

    A cap or a half list leaves some atom with fewer pairs out than in. The other slips show at most atoms.
    """
    (i, j, distances), atom_count, slack = pairs, positions.shape[0], ROUNDING * cutoff

    def expect(holds: torch.Tensor, fault: str) -> None:
        require(holds | overflowed, f"{NEEDED}, but {fault}")

    def sum_by_atom(values: torch.Tensor, end: torch.Tensor = i) -> torch.Tensor:
        return positions.new_zeros(atom_count).scatter_add(0, end.long(), values.detach().to(positions.dtype))

    expect((i != j) | (distances > slack), "it has self loops")
    listed = sum_by_atom(distances < cutoff)
    expect(listed >= sum_by_atom(distances < cutoff - slack, end=j), MISSING)

    count = sample_size(atom_count, periodic=system[1] is not None)
    spread = torch.arange(count, device=i.device) * atom_count // count
    atoms = torch.cat([spread, listed.argmax()[None]])
    exact, complete = distances_by_brute_force(atoms, positions, *system)
    least = ((exact > 0) & (exact < cutoff - slack)).sum(1)
    expect(listed[atoms] >= least, MISSING)

    reach = (complete - slack).clamp(min=slack, max=cutoff)
    most = (exact < reach + slack).sum(1) - 1
    expect(sum_by_atom(distances < reach)[atoms] <= most, TOO_MANY)
    error = sum_by_atom(arch(distances, reach))[atoms] - arch(exact, reach).sum(1)
    expect(error.abs() <= slack * most, "its distances are not those of the positions. Check their unit")
