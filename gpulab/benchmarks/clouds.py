"""The generated clouds that both searches are timed on."""

import math

import torch

AWKWARD = ("a far point", "a thin sheet", "a line", "a sparse lattice")
PER_BALL = 30


def random_points(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.rand(*shape, 3, generator=torch.Generator().manual_seed(seed))


def awkward_cloud(kind: str, size: int) -> torch.Tensor:
    """Hard for a cell list or a tree. A ball of radius 1 holds about 30 of its points."""
    points = random_points(size)
    if kind == "a far point":
        points *= (size / PER_BALL * 4 / 3 * math.pi) ** (1 / 3)
        points[0] = 1e9
    elif kind == "a thin sheet":
        side = (size / PER_BALL * math.pi) ** (1 / 2)
        points *= torch.tensor([side, side, 1e-6])
    elif kind == "a line":
        points *= torch.tensor([size / PER_BALL * 2, 0, 0])
    elif kind == "a sparse lattice":  # a table that wraps at a power of two would put all its clusters in one bucket
        sites = torch.cartesian_prod(*[torch.arange(math.ceil((size / PER_BALL) ** (1 / 3)))] * 3)
        points = points / 2 + 1024 * sites[torch.arange(size) % (size // PER_BALL)]
    return points
