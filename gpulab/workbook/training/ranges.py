"""What a model saw in training, and where a new case lies far outside it. docs/training.md has the errors measured."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from gpulab.workbook.data.meshes import Mesh
from gpulab.workbook.training.normalization import FAINT, NOISE, Scale, Statistics, edge_lengths, typical_edge_length
from gpulab.workbook.training.simulations import Simulation

MARGIN = 1 / 3  # how far a value may lie outside the training range, as a share of that range
FINENESS = 2.5  # how many times finer or coarser a mesh may be
FLATNESS = 10  # how many times less an input may vary over a mesh
DEVIATIONS = 1.5  # for a checkpoint without ranges: the RMS of a normalized column. It is 1 on the training mesh.

Range = torch.Tensor  # (2, C): each component's lowest value, and its highest


def range_of(values: torch.Tensor) -> Range:
    return torch.stack([values.amin(0), values.amax(0)])


def median_of(points: torch.Tensor) -> torch.Tensor:
    """`(1, D)`. Torch's is the lower of two middle values, which on a coarse grid is half a cell off."""
    return torch.from_numpy(np.median(points.numpy(), axis=0, keepdims=True))


def body_size(points: torch.Tensor) -> float:
    """A far field makes a mesh wide. The nodes crowd round the body, so their middle half shows how large that is."""
    in_order = points.sort(0).values
    return (in_order[3 * len(points) // 4] - in_order[len(points) // 4]).max().item()


def mean_edge_length(mesh: Mesh) -> float:
    """The geometric mean, which also follows a mesh that is refined along one axis only."""
    return edge_lengths(mesh).log().mean().exp().item()


def variation(values: torch.Tensor) -> float:
    return (values.amax(0) - values.amin(0)).max().item()


def in_words(values: torch.Tensor, digits: int = 9) -> str:
    low, high = (f"{value:.{digits}g}" for value in values.aminmax())
    return low if low == high else f"{low} to {high}"


def columns_of(simulation: Simulation, statistics: Statistics) -> Iterator[tuple[list[str], torch.Tensor, Scale]]:
    """The position, and then each input: the names of its components, its values and its scale."""
    points = simulation.mesh.points
    yield list("xyz")[: points.shape[1]], points, statistics.position
    for name, scale in statistics.inputs.items():
        components = [f"{name}[{component}]" for component in range(len(scale.mean))]
        yield components if len(components) > 1 else [name], simulation.fields[name], scale


def rounding_of(scale: Scale) -> torch.Tensor:
    """How far a component that was constant may move, since noise or a file in float32 would move it as far."""
    return NOISE * (scale.mean.abs() + 10 * scale.std.max()) + 10 * FAINT * scale.mean.abs().max()


def is_outside(values: torch.Tensor, seen: Range, margin: torch.Tensor | float) -> torch.Tensor:
    return (values.amin(0) < seen[0] - margin) | (values.amax(0) > seen[1] + margin)


class Ranges(NamedTuple):
    """Taken over all the training meshes."""

    position: Range
    inputs: dict[str, Range]
    median: Range  # of a mesh's nodes, which shows where its body is
    body_size: float  # the largest
    edge_length: torch.Tensor  # (2,) the mean edge length of the finest mesh, and of the coarsest
    variation: dict[str, float]  # the least that each input varies over one mesh

    @classmethod
    def of(cls, training: list[Simulation], inputs: list[str]) -> "Ranges":
        meshes = [simulation.mesh for simulation in training]
        fields = {name: [simulation.fields[name] for simulation in training] for name in inputs}
        return cls(
            range_of(torch.cat([mesh.points for mesh in meshes])),
            {name: range_of(torch.cat(tensors)) for name, tensors in fields.items()},
            range_of(torch.cat([median_of(mesh.points) for mesh in meshes])),
            max(body_size(mesh.points) for mesh in meshes),
            range_of(torch.tensor([mean_edge_length(mesh) for mesh in meshes], dtype=torch.float64)),
            {name: min(map(variation, tensors)) for name, tensors in fields.items()},
        )

    def departures(self, simulation: Simulation, statistics: Statistics) -> Iterator[str]:
        ranges = [self.position, *(self.inputs[name] for name in statistics.inputs)]
        for (names, values, scale), seen in zip(columns_of(simulation, statistics), ranges, strict=True):
            width = seen[1] - seen[0]
            margin = torch.where(scale.std > 0, MARGIN * width, width + rounding_of(scale))
            for column in is_outside(values, seen, margin).nonzero()[:, 0]:
                yield f"{names[column]} is {in_words(values[:, column])}, and was {in_words(seen[:, column])}"

        median = median_of(simulation.mesh.points)
        for axis in is_outside(median, self.median, MARGIN * self.body_size).nonzero()[:, 0]:
            here, seen_there = in_words(median[:, axis]), in_words(self.median[:, axis])
            yield f"the nodes' median {'xyz'[axis]} is {here}, and was {seen_there}"

        length = mean_edge_length(simulation.mesh)
        if not self.edge_length[0] / FINENESS <= length <= self.edge_length[1] * FINENESS:
            yield f"the mean edge length is {length:.3g}, and was {in_words(self.edge_length, digits=3)}"

        for name, least in self.variation.items():  # a field in kPa may lie well inside the range of one in Pa
            values = simulation.fields[name]
            if statistics.inputs[name].std.any() and FLATNESS * variation(values) < least - NOISE * values.abs().max():
                here, seen_there = in_words(values), in_words(self.inputs[name])
                yield f"{name} is only {here}, and was {seen_there}, varying by {least:.3g} or more on each mesh"


def departures_from_statistics(simulation: Simulation, statistics: Statistics, meshes: int) -> Iterator[str]:
    """A checkpoint of version 2 has no ranges. One of several meshes may lie far from the mean of them all."""
    deviations = DEVIATIONS if meshes == 1 else 2 * DEVIATIONS * math.sqrt(meshes)
    fineness = FINENESS if meshes == 1 else 2 * FINENESS
    for names, values, scale in columns_of(simulation, statistics):
        distance = (values - scale.mean).square().mean(0).sqrt()
        allowed = torch.where(scale.std > 0, deviations * scale.std, rounding_of(scale))
        for column in (distance > allowed).nonzero()[:, 0]:
            seen = f"{scale.mean[column]:.9g} with a standard deviation of {scale.std[column]:.3g}"
            yield f"{names[column]} is {in_words(values[:, column])}, and was {seen}"
    length = typical_edge_length([simulation.mesh])
    if not 1 / fineness <= length / statistics.edge_length <= fineness:
        yield f"the median edge length is {length:.3g}, and was {statistics.edge_length:.3g}"


def describe_extrapolation(simulation: Simulation, record: dict[str, Any]) -> str | None:
    """How `simulation` lies far outside the training that a checkpoint records, or None if it does not."""
    statistics = Statistics.from_dict(record["statistics"])
    if "ranges" in record:
        departures = list(Ranges(**record["ranges"]).departures(simulation, statistics))
    else:
        departures = list(departures_from_statistics(simulation, statistics, len(record["meshes"])))
    if not departures:
        return None
    return f"{simulation.file} is far outside what the model saw in training: {'; '.join(departures)}."
