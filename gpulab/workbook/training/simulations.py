"""Read the files of a training run, and refuse those that one model could not learn from."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from gpulab.workbook.data.files import FileName
from gpulab.workbook.data.meshes import Mesh, read_mesh_and_fields

Fields = dict[str, torch.Tensor]
ROUNDING = 1e-14  # of a field's largest value: what averaging a constant in float64 may change
SAME_INPUT = 1e-5  # of a column's standard deviation: enough for the same case saved in float32
SAME_TARGET = 1e-3  # of a field's standard deviation, as an RMS difference


class Simulation(NamedTuple):
    file: FileName
    mesh: Mesh  # float64, like the fields
    fields: Fields  # each (N, C), in the file's units

    def fingerprint(self) -> str:
        """It depends on the numbers that were read, and not on the file's name or format."""
        return sha256(*self.mesh, *self.fields.values())


def sha256(*tensors: torch.Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()


def read_simulation(file: FileName, names: Sequence[str]) -> Simulation:
    """Labels on cells are averaged too. The commonest label at each point could hide a layer that is one cell thick."""
    mesh, fields = read_mesh_and_fields(file, names, torch.float64, torch.float64, always_average=True)
    for name, values in fields.items():
        if bad := int((~values.isfinite()).any(1).sum()):
            raise ValueError(f"{name} in {file} is NaN or infinite at {bad:,} of {len(values):,} nodes")
    return Simulation(file, mesh, fields)


def check_fits(simulation: Simulation, dimensions: int, components: dict[str, int], other: FileName) -> None:
    """One model has one number of coordinates, and one number of components for each field."""
    if (found := simulation.mesh.points.shape[1]) != dimensions:
        raise ValueError(
            f"{simulation.file} is {found}-D, and {other} is {dimensions}-D. "
            "A mesh is 2-D only if all its points have exactly the same z"
        )
    for name, values in simulation.fields.items():
        if values.shape[1] != components[name]:
            raise ValueError(
                f"the number of components of {name} is {values.shape[1]} in {simulation.file}, "
                f"and {components[name]} in {other}"
            )


def node_table(simulation: Simulation, inputs: Sequence[str]) -> torch.Tensor:
    """What a model can know of each node: where it is, where its neighbors are on average, and its inputs."""
    points, (source, destination) = simulation.mesh
    sums = torch.zeros_like(points).index_add_(0, destination, points[source] - points[destination])
    neighbors = points + sums / destination.bincount(minlength=len(points))[:, None]
    return torch.cat([points, neighbors, *(simulation.fields[name] for name in inputs)], 1)


def summary_of(table: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    """Each column's mean, its spread, and its trend along each axis. None depends on the order of the nodes."""
    centered = points - points.mean(0)
    trends = (centered / centered.abs().max()).T @ (table - table.mean(0)) / len(table)
    return torch.vstack([table.mean(0), table.std(0), trends])


def twins_among(simulations: list[Simulation], inputs: Sequence[str]) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Each pair with the same geometry and inputs, and for each node of the later one, its row in the earlier."""
    from scipy.spatial import KDTree

    summaries = torch.stack([summary_of(node_table(each, inputs), each.mesh.points) for each in simulations])
    for later in range(1, len(simulations)):
        table = node_table(simulations[later], inputs)
        tolerance = SAME_INPUT * table.std(0) + ROUNDING * table.abs().amax(0)
        tolerance = tolerance.clamp(min=torch.finfo(torch.float32).tiny)  # for a column of zeros
        similar = ((summaries[:later] - summaries[later]).abs() <= 10 * tolerance).flatten(1).all(1)
        for earlier in similar.nonzero()[:, 0].tolist():  # matching the nodes of every pair would take too long
            other = node_table(simulations[earlier], inputs)
            tree = KDTree((other / tolerance).numpy())
            distances, rows = tree.query((table / tolerance).numpy(), p=math.inf, distance_upper_bound=2)
            if len(other) == len(table) and distances.max() <= 1:
                yield earlier, later, torch.from_numpy(rows)
                break


def differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    tolerance = SAME_TARGET * first.std(0).norm() + ROUNDING * first.abs().max()
    return bool((first - second).square().sum(1).mean().sqrt() > tolerance)


def check_told_apart(
    simulations: list[Simulation], held_out: Simulation | None, targets: Sequence[str], inputs: Sequence[str]
) -> None:
    """A model gives the same output for the same input, so it would learn the mean of two such cases."""
    for earlier, later, rows in twins_among(simulations, inputs):
        first, second = simulations[earlier], simulations[later]
        if differing := [name for name in targets if differ(first.fields[name][rows], second.fields[name])]:
            same = " and the same ".join(["mesh", *inputs])
            raise ValueError(
                f"{first.file} and {second.file} have the same {same}, but differ in {', '.join(differing)}, "
                "so nothing tells them apart. Store what differs between them, such as the time or the inlet speed, "
                "as a field and name it among the inputs, or leave one of them out."
            )
        if second is held_out:
            raise ValueError(f"{second.file} cannot be held out: it has the same data as {first.file}")


def read_simulations(
    files: Sequence[FileName], targets: Sequence[str], inputs: Sequence[str], hold_out_last: bool = True
) -> tuple[list[Simulation], Simulation | None]:
    """The simulations to train on, and the one that is held out. A single file is never held out."""
    names = [*targets, *inputs]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{name} is named twice among the targets and inputs")

    first = read_simulation(files[0], names)
    components = {name: values.shape[1] for name, values in first.fields.items()}
    simulations = [first]
    for file in files[1:]:
        simulations.append(read_simulation(file, names))
        check_fits(simulations[-1], first.mesh.points.shape[1], components, first.file)
    held_out = simulations[-1] if hold_out_last and len(simulations) > 1 else None
    check_told_apart(simulations, held_out, targets, inputs)
    return (simulations[:-1] if held_out else simulations), held_out
