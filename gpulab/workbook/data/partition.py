"""Split a mesh into parts, each with the halo that makes its own nodes' outputs exact."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Part(NamedTuple):
    nodes: torch.Tensor  # rows of the whole mesh's nodes, halo included
    edges: torch.Tensor  # columns of the whole mesh's edge_index
    edge_index: torch.Tensor  # in the part's own numbering
    owned: torch.Tensor  # for each of `nodes`: it is not halo


def assign_owners(points: torch.Tensor, shares: Sequence[float]) -> torch.Tensor:
    """Cut across the longest side, again and again, so that part `p` owns `shares[p]` of the nodes."""
    if not shares or not all(0 < share < float("inf") for share in shares):
        raise ValueError(f"shares must be positive numbers, got {list(shares)}")
    if len(points) == 0:
        raise ValueError("shares leave a part with no nodes: use fewer parts, or a larger mesh")
    owners = torch.zeros(len(points), dtype=torch.int64, device=points.device)
    if (half := len(shares) // 2) > 0:
        order = points[:, (points.amax(0) - points.amin(0)).argmax()].argsort(stable=True)
        cut = round(len(points) * sum(shares[:half]) / sum(shares))
        owners[order[:cut]] = assign_owners(points[order[:cut]], shares[:half])
        owners[order[cut:]] = assign_owners(points[order[cut:]], shares[half:]) + half
    return owners


def with_halo(edge_index: torch.Tensor, owned: torch.Tensor, depth: int) -> Part:
    """The owned nodes (a mask), and all that can reach them along at most `depth` edges."""
    source, destination = edge_index
    inside, needed = owned.clone(), torch.zeros_like(source, dtype=torch.bool)
    for _ in range(depth):
        needed = inside[destination]
        inside[source[needed]] = True
    renumbered = inside.cumsum(0) - 1
    return Part(inside.nonzero()[:, 0], needed.nonzero()[:, 0], renumbered[edge_index[:, needed]], owned[inside])
