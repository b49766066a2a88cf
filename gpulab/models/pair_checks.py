"""Whether a user's search gives SchNet the pairs that it needs. With any others, its energies would look plausible."""

import functools
from typing import Any

import torch

from gpulab.models.tracing import is_traced, require

NEEDED = "SchNet's neighbors must give every pair within its cutoff, in both directions and without self loops"
TESTED_PAIRS = 2**16  # by brute force in each call, which covers all of a small system
SURELY_APART, SURELY_WITHIN = 0.01, 0.98  # as shares of the cutoff, however the search rounds


def is_neighbor_list(neighbors: Any) -> bool:
    return hasattr(neighbors, "half_list")  # `isinstance` would need Warp, which a user's own search does not


def settings_of(neighbors: Any) -> dict[str, Any]:
    """Those of a `NeighborList`, or of a `partial` of `neighbor_list`. Of any other search, none are known."""
    if is_neighbor_list(neighbors):
        return {"cutoff": neighbors.cutoff, "half": neighbors.half_list, "loop": neighbors.loop}
    if isinstance(neighbors, functools.partial) and getattr(neighbors.func, "__name__", "") == "neighbor_list":
        return neighbors.keywords
    return {}


def check_settings(neighbors: Any, cutoff: float) -> None:
    settings = settings_of(neighbors)
    if settings.get("half") or settings.get("loop") or settings.get("cutoff", cutoff) < cutoff:
        raise ValueError(f"{NEEDED}, got {neighbors}. Set neighbors to NeighborList({cutoff})")


def product(rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """`rows @ matrices`, which neither autocast nor TF32 can round."""
    return (rows[..., None] * matrices[:, None]).sum(-2)


def nearest_images(offsets: torch.Tensor, cells: torch.Tensor, periodic: torch.Tensor) -> torch.Tensor:
    """`(A, N, 3)` offsets become `(A, 27, N, 3)`: the nearest image of each, and the 26 around that one."""
    cells = cells.where(periodic[:, :, None], 0)
    overlaps = product(cells, cells.mT) + torch.diag_embed(~periodic)
    to_fractions = product(cells.mT, torch.linalg.inv_ex(overlaps).inverse)
    wrapped = offsets - product(product(offsets, to_fractions).round(), cells)
    steps = torch.cartesian_prod(*[torch.arange(-1, 2, device=offsets.device)] * 3)
    exists = ((steps == 0) | periodic[:, None]).all(-1, keepdim=True)  # an open axis has no images
    return wrapped[:, None] + product(steps, cells).where(exists, torch.inf)[:, :, None]


def count_by_brute_force(
    atoms: torch.Tensor, positions: torch.Tensor, reach: float, batch: Any, cell: Any, pbc: Any
) -> torch.Tensor:
    """The neighbors of each of these atoms. In a cell that is much smaller than the reach, it has more."""
    offsets = positions - positions[atoms, None]
    if cell is None:
        distances = offsets[:, None].norm(dim=-1)
    else:
        systems = torch.zeros_like(atoms) if batch is None else batch[atoms].long()
        cells = cell[systems] if cell.ndim == 3 else cell.expand(atoms.shape[0], 3, 3)
        flags = cell.new_ones(()) if pbc is None else torch.as_tensor(pbc, device=cell.device)
        periodic = flags[systems] if flags.ndim == 2 else flags.expand(atoms.shape[0], 3)
        distances = nearest_images(offsets, cells.detach().to(offsets), periodic.bool()).norm(dim=-1)
    near = (distances > 0) & (distances < reach)
    return (near if batch is None else near & (batch[atoms, None, None] == batch)).sum((1, 2))


def sample_size(atom_count: int, periodic: bool) -> int:
    if is_traced():  # it must not depend on the number of atoms
        return 3
    return min(atom_count, max(3, TESTED_PAIRS // (atom_count * (27 if periodic else 1))))


def check_pairs(
    pairs: tuple[torch.Tensor, ...], overflowed: torch.Tensor, cutoff: float, positions: torch.Tensor, *system: Any
) -> None:
    """For a search whose settings are not known. `pairs` is `(i, j, distances)`, and `system` `(batch, cell, pbc)`.

    A shorter cutoff shows at most atoms, a cap at the one with the most pairs, and a half list at a pair's far end.
    """
    (i, j, distances), atom_count = pairs, positions.shape[0]
    require((i != j) | (distances > SURELY_APART * cutoff) | overflowed, NEEDED + ", but it has self loops")
    listed = i.new_zeros(atom_count).scatter_add(0, i.long(), (distances < cutoff).to(i.dtype))
    count = sample_size(atom_count, periodic=system[1] is not None)
    spread = torch.arange(count, device=i.device) * atom_count // count
    atoms = torch.cat([spread, listed.argmax()[None], j[:1]])
    least = count_by_brute_force(atoms, positions, SURELY_WITHIN * cutoff, *system)
    missing = ", but some are missing. Check its cutoff and its cap, and that the model gets the same cell and pbc"
    require((listed[atoms] >= least) | overflowed, NEEDED + missing)
