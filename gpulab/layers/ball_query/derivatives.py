"""Offsets and distances, in plain torch, which can be differentiated in any way. The indices have no derivative."""

import torch

from gpulab.layers.ball_query.balls import overflow_scale


def offsets_to(points: torch.Tensor, queries: torch.Tensor, indices: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Point minus query in each used slot, and 0 in the others."""
    # Unused slots are masked below. They read rows in turn: were all on one, a GPU would queue their gradients.
    padded = torch.nn.functional.pad(points, (0, 0, 0, 1))  # so that there is a row even with no points
    rows = indices.flatten(-2)
    rows = rows.where(rows >= 0, torch.arange(rows.shape[-1], device=rows.device) % padded.shape[-2])[..., None]
    gathered = padded.gather(-2, rows.expand(*rows.shape[:-1], points.shape[-1]))
    offsets = gathered.view(*indices.shape, points.shape[-1]) - queries[..., None, :]
    return torch.where(mask[..., None], offsets, 0)


def norms_of(offsets: torch.Tensor) -> torch.Tensor:
    squares = offsets.square().sum(-1)
    # The root has no derivative at 0: keep zeros away from it, in every order.
    return torch.where(squares > 0, torch.where(squares > 0, squares, 1).sqrt(), 0)


def unbounded_norms_of(offsets: torch.Tensor) -> torch.Tensor:
    """Also right where a square would overflow, which a finite radius rules out."""
    overflows = offsets.detach().square().sum(-1).isinf()
    scales = torch.where(overflows, offsets.new_full((), overflow_scale(offsets.dtype)), 1)
    return norms_of(offsets * scales[..., None]) / scales
