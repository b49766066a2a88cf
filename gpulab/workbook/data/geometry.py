"""Generated point clouds and meshes."""

import math

import numpy as np
import torch

from gpulab.workbook.data.cells import Block, edges_of
from gpulab.workbook.data.meshes import Mesh


def ahmed_body(count: int = 40_000, seed: int = 0) -> torch.Tensor:
    """Points spread evenly over the Ahmed reference body, in meters: 1.044 long, 0.389 wide and 0.288
    high, its nose rounded to 0.1, with a rear slant of 0.222 at 25 degrees (Ahmed, Ramm and Faltin, 1984)."""
    length, half_width, height, nose = 1.044, 0.389 / 2, 0.288, 0.1
    slant_start, slope = length - 0.222 * math.cos(math.radians(25)), math.tan(math.radians(25))
    x = np.r_[nose * (1 - np.cos(np.linspace(0, math.pi / 2, 24))), slant_start, length]
    inset = nose - np.sqrt(nose**2 - (nose - x.clip(max=nose)) ** 2)
    side, top = half_width - inset, height - inset - slope * (x - slant_start).clip(min=0)
    rings = np.stack([np.c_[x, y, z] for y, z in ((-side, inset), (side, inset), (side, top), (-side, top))], 1)
    turned = np.roll(rings, -1, 1)
    walls = np.stack([rings[:-1], turned[:-1], turned[1:], rings[1:]], 2).reshape(-1, 4, 3)
    quads = np.concatenate([walls, rings[[0, -1]]])
    triangles = np.concatenate([quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]])
    areas = np.linalg.norm(np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]), axis=1)
    random = np.random.default_rng(seed)
    chosen = triangles[np.sort(random.choice(len(areas), count, p=areas / areas.sum()))]
    points = np.einsum("pc,pcx->px", random.dirichlet(np.ones(3), count), chosen)
    return torch.from_numpy(points + [0, 0, 0.05]).float()  # it stands 50 mm above the road


def grid_around(points: torch.Tensor, shape: tuple[int, ...], margin: float) -> torch.Tensor:
    """The nodes of a regular grid over the points' bounding box, widened by `margin`."""
    ranges = zip(points.amin(0).tolist(), points.amax(0).tolist(), shape, strict=True)
    return torch.cartesian_prod(
        *[torch.linspace(low - margin, high + margin, count) for low, high, count in ranges]
    ).to(points)


def cylinder_mesh(nodes: int, seed: int = 0) -> Mesh:
    """About `nodes` nodes, six edges each, in rings around a cylinder of radius 1, out to radius 5."""
    rings = max(2, round(math.sqrt(nodes / 3.5)))
    spokes = max(3, round(nodes / rings))
    ring, spoke = np.divmod(np.arange(rings * spokes), spokes)
    jitter = np.random.default_rng(seed).uniform(-0.2, 0.2, (2, len(ring))) * (ring > 0) * (ring < rings - 1)
    radius, angle = 5 ** ((ring + jitter[0]) / (rings - 1)), 2 * np.pi * (spoke + ring / 2 + jitter[1]) / spokes
    here = np.arange((rings - 1) * spokes)
    beside = ring[here] * spokes + (spoke[here] + 1) % spokes
    triangles = np.r_[np.c_[here, beside, here + spokes], np.c_[beside, beside + spokes, here + spokes]]
    points = torch.from_numpy(np.c_[radius * np.cos(angle), radius * np.sin(angle)]).float()
    return Mesh(points, edges_of([Block("triangle", triangles, np.arange(len(triangles)))], len(points)))
