"""Ideal flow around a cylinder: a problem on a mesh whose answer is known."""

import math
from typing import NamedTuple

import torch

from gpulab.workbook.data.meshes import Mesh


class Flow(NamedTuple):
    """A model's inputs and its target. The columns named here are those of `cylinder_flow`."""

    nodes: torch.Tensor  # (N, 6) direction from the center, 1 / distance, the wind, "on the wall"
    edges: torch.Tensor  # (E, 3) source minus destination, and its length
    edge_index: torch.Tensor
    target: torch.Tensor  # (N, 3) velocity and pressure coefficient

    def to(self, device: torch.device | str) -> "Flow":
        return Flow(*(tensor.to(device) for tensor in self))


def around_unit_cylinder(mesh: Mesh) -> Mesh:
    """Move and scale any mesh so that the unit circle fills the hole where it is finest, which is where
    a mesh has its body. A three-dimensional mesh is seen from above."""
    points, (source, destination) = mesh.points[:, :2], mesh.edge_index
    lengths = (mesh.points[source] - mesh.points[destination]).norm(dim=1)
    finest = lengths.topk(max(1, len(lengths) // 20), largest=False)
    corners = points[source[finest.indices]]
    center = (corners.amin(0) + corners.amax(0)) / 2
    radius = torch.maximum((points - center).norm(dim=1).min(), finest.values.max())
    return Mesh(((points - center) / radius).float(), mesh.edge_index)


def cylinder_flow(mesh: Mesh, angle: float = 0.0) -> Flow:
    """Potential flow of unit speed, at `angle` radians, past the unit circle."""
    z = torch.view_as_complex(mesh.points.contiguous())
    distance = z.abs().clamp(min=1)
    direction, wind = torch.polar(torch.ones_like(distance), z.angle()), complex(math.cos(angle), math.sin(angle))
    velocity = wind - wind.conjugate() * (direction / distance) ** 2
    columns = [
        direction.real,
        direction.imag,
        1 / distance,
        0 * distance + wind.real,
        0 * distance + wind.imag,
        distance < 1.001,
    ]
    source, destination = mesh.edge_index
    offsets = (mesh.points[source] - mesh.points[destination]) / distance[destination, None]
    edges = torch.cat([offsets, offsets.norm(dim=1, keepdim=True)], 1)
    target = torch.stack([velocity.real, velocity.imag, 1 - velocity.abs() ** 2], 1)
    return Flow(torch.stack(columns, 1), edges / edges[:, 2].mean(), mesh.edge_index, target)
