"""Turn a simulation into a model's inputs and targets, all of a size near 1, and its outputs back into fields."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gpulab.workbook.data.flow import Flow
from gpulab.workbook.data.meshes import Mesh
from gpulab.workbook.training.simulations import ROUNDING, Fields, Simulation

FAINT = 1e-10  # a component that varies by less, relative to its field's largest value, may be noise
NOISE = 1e-6  # so may one that varies by less than this share of another, as Uz does in a 2-D case in float32
SMOOTH = 0.5  # the mean squared step along an edge, over the variance. It is 2 for noise, or 1 if averaged from cells.
SHORTEST_EDGE = 1e-6  # relative to the typical one: two nodes may lie in one place


def steps_along_edges(values: torch.Tensor, mesh: Mesh) -> torch.Tensor:
    source, destination = mesh.edge_index
    return values[source] - values[destination]


class Scale(NamedTuple):
    """Each component's mean and standard deviation. In float32, 101325 Pa would leave steps of 0.008 Pa."""

    mean: torch.Tensor  # (C,) float64
    std: torch.Tensor  # 0 for a constant component

    @classmethod
    def of(cls, tensors: list[torch.Tensor], meshes: Sequence[Mesh] = ()) -> "Scale":
        """A faint component counts as constant, unless it is smooth on the `meshes`, as a trace species is."""
        values = torch.cat(tensors)
        std, mean = torch.std_mean(values, dim=0, correction=0)
        varies = (std > FAINT * values.abs().max()) & (std > NOISE * std.max())
        if meshes and not varies.all():
            steps = [step.square().mean(0) for step in map(steps_along_edges, tensors, meshes)]
            is_smooth = torch.stack(steps).mean(0) < SMOOTH * std.square()
            varies |= is_smooth & (std > ROUNDING * values.abs().max())
        return cls(mean, std.where(varies, 0))

    def normalize(self, values: torch.Tensor) -> torch.Tensor:
        return ((values - self.mean) / self.std).where(self.std > 0, 0)

    def restore(self, normalized: torch.Tensor) -> torch.Tensor:
        return normalized.double() * self.std + self.mean


def edge_lengths(mesh: Mesh) -> torch.Tensor:
    """Without those between two nodes in one place."""
    lengths = steps_along_edges(mesh.points, mesh).norm(dim=1)
    return lengths[lengths > 0]


def typical_edge_length(meshes: list[Mesh]) -> float:
    return torch.cat([edge_lengths(mesh) for mesh in meshes]).median().item()


class Statistics(NamedTuple):
    """All that is taken from the training meshes to normalize any mesh."""

    targets: dict[str, Scale]
    inputs: dict[str, Scale]
    position: Scale
    edge_length: float

    @classmethod
    def of(cls, training: list[Simulation], targets: Sequence[str], inputs: Sequence[str]) -> "Statistics":
        meshes = [simulation.mesh for simulation in training]

        def scales(names: Sequence[str]) -> dict[str, Scale]:
            return {name: Scale.of([simulation.fields[name] for simulation in training], meshes) for name in names}

        position = Scale.of([mesh.points for mesh in meshes], meshes)
        return cls(scales(targets), scales(inputs), position, typical_edge_length(meshes))

    def to_dict(self) -> dict[str, Any]:
        """Only dicts, tensors and numbers, which `torch.load` reads without running any code."""
        return {
            "targets": {name: scale._asdict() for name, scale in self.targets.items()},
            "inputs": {name: scale._asdict() for name, scale in self.inputs.items()},
            "position": self.position._asdict(),
            "edge_length": self.edge_length,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Statistics":
        return cls(
            {name: Scale(**scale) for name, scale in stored["targets"].items()},
            {name: Scale(**scale) for name, scale in stored["inputs"].items()},
            Scale(**stored["position"]),
            stored["edge_length"],
        )

    def features(self, simulation: Simulation) -> tuple[torch.Tensor, torch.Tensor]:
        """The model's float32 inputs: a row for each node, and one for each edge."""
        points, (_, destination) = simulation.mesh
        vectors = steps_along_edges(points, simulation.mesh) / self.edge_length
        lengths = vectors.norm(dim=1, keepdim=True).clamp(min=SHORTEST_EDGE)
        # Cells at a wall may be a thousand times smaller than those far away, hence the logarithm.
        edges = torch.cat([vectors / lengths, lengths.log()], 1)

        # A node's directions cancel inside the mesh, and add up along the normal on its boundary.
        sums = edges.new_zeros(len(points), edges.shape[1]).index_add_(0, destination, edges)
        surroundings = sums / destination.bincount(minlength=len(points))[:, None]
        inputs = [scale.normalize(simulation.fields[name]) for name, scale in self.inputs.items()]
        nodes = torch.cat([self.position.normalize(points), surroundings, *inputs], 1)
        return nodes.float(), edges.float()

    def sample(self, simulation: Simulation) -> Flow:
        targets = [scale.normalize(simulation.fields[name]) for name, scale in self.targets.items()]
        return Flow(*self.features(simulation), simulation.mesh.edge_index, torch.cat(targets, 1).float())

    def restore(self, output: torch.Tensor) -> Fields:
        """The model's output as a field for each target: on the CPU, in float64 and in the files' units."""
        columns = output.detach().cpu().split([len(scale.mean) for scale in self.targets.values()], 1)
        return {name: scale.restore(part) for (name, scale), part in zip(self.targets.items(), columns, strict=True)}
