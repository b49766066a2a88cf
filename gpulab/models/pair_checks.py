"""Whether a user's search gives SchNet the pairs that it needs. With any others, its energies would look plausible."""

import functools
from typing import Any

import torch

from gpulab.models.tracing import require

SAMPLED_ATOMS = 3
SURELY_APART, SURELY_WITHIN = 0.01, 0.98  # as shares of the cutoff, however the search rounds


def is_neighbor_list(neighbors: Any) -> bool:
    return hasattr(neighbors, "half_list")  # `isinstance` would need Warp, which a user's own search does not


def needed(cutoff: float) -> str:
    return f"SchNet's neighbors must give every pair within cutoff={cutoff}, in both directions and without self loops"


def check_settings(neighbors: Any, cutoff: float) -> None:
    """Those of a `NeighborList`, or of a `partial` of `neighbor_list`."""
    if is_neighbor_list(neighbors):
        settings = {"cutoff": neighbors.cutoff, "half": neighbors.half_list, "loop": neighbors.loop}
    else:
        settings = neighbors.keywords if isinstance(neighbors, functools.partial) else {}
    if settings.get("half") or settings.get("loop") or settings.get("cutoff", cutoff) < cutoff:
        raise ValueError(f"{needed(cutoff)}, got {neighbors}. Set neighbors to NeighborList({cutoff})")


def count_by_brute_force(
    atoms: torch.Tensor, positions: torch.Tensor, reach: float, batch: Any, cell: Any, pbc: Any
) -> torch.Tensor:
    """The neighbors of each of these atoms, in the cell and the 26 around it. A small cell may give it more."""
    places = positions[atoms, None]
    if cell is not None:
        systems = torch.zeros_like(atoms) if batch is None else batch[atoms].long()
        steps = torch.cartesian_prod(*[torch.arange(-1, 2, device=atoms.device)] * 3)
        periodic = torch.as_tensor(True if pbc is None else pbc, device=atoms.device).bool()
        periodic = periodic[systems, None] if periodic.ndim == 2 else periodic
        cells = cell[systems, None] if cell.ndim == 3 else cell
        places = places + (steps[..., None] * cells.where(periodic[..., None], 0)).sum(-2)
        places = places.where(((steps == 0) | periodic).all(-1, keepdim=True), torch.inf)  # an open axis has no images
    distances = (places[:, :, None] - positions).norm(dim=-1)
    near = (distances > 0) & (distances < reach)
    return (near if batch is None else near & (batch[atoms, None, None] == batch)).sum((1, 2))


def check_pairs(
    pairs: tuple[torch.Tensor, ...], overflowed: torch.Tensor, cutoff: float, positions: torch.Tensor, *system: Any
) -> None:
    """For a search whose settings cannot be read. `pairs` is `(i, j, distances)`, and `system` `(batch, cell, pbc)`.

    A cap or a shorter cutoff shows in the pairs of a few atoms, and a half list at the far end of its first pair.
    """
    i, j, distances = pairs
    require((i != j) | (distances > SURELY_APART * cutoff) | overflowed, f"{needed(cutoff)}, but it has self loops")
    spread = torch.arange(SAMPLED_ATOMS, device=i.device) * positions.shape[0] // SAMPLED_ATOMS
    atoms = torch.cat([spread, j[:1]])
    listed = ((i == atoms[:, None]) & (distances < cutoff)).sum(1)
    least = count_by_brute_force(atoms, positions, SURELY_WITHIN * cutoff, *system)
    require((listed >= least) | overflowed, f"{needed(cutoff)}, but some are missing")
