"""The obvious torch code that the lessons start from, at its best on each device."""

import torch


def all_distances(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`torch.cdist`, without the cancellation of its default mode."""
    if a.is_cuda:  # there the exact mode starts a block of 256 threads for each pair, which anything would beat
        return distances_by_product(a, b)
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")


def distances_by_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """A matrix product in float64 has digits to spare for float32 points."""
    return torch.cdist(a.double(), b.double(), compute_mode="use_mm_for_euclid_dist").to(a.dtype)
