"""Read the files of a training run, and refuse those that one model could not learn from."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gpulab.workbook.data.files import FileName
from gpulab.workbook.data.meshes import Mesh, read_mesh_and_fields

Fields = dict[str, torch.Tensor]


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
    mesh, fields = read_mesh_and_fields(file, names, torch.float64)
    for name, values in fields.items():
        if bad := int((~values.isfinite()).any(1).sum()):
            raise ValueError(f"{name} in {file} is NaN or infinite at {bad:,} of {len(values):,} nodes")
    return Simulation(file, mesh, fields)


def check_fits(simulation: Simulation, dimensions: int, components: dict[str, int], other: FileName) -> None:
    """One model has one number of coordinates, and one number of components for each field."""
    if (found := simulation.mesh.points.shape[1]) != dimensions:
        raise ValueError(f"{simulation.file} is {found}-D, and {other} is {dimensions}-D")
    for name, values in simulation.fields.items():
        if values.shape[1] != components[name]:
            raise ValueError(
                f"the number of components of {name} is {values.shape[1]} in {simulation.file}, "
                f"and {components[name]} in {other}"
            )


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
    training = [first]
    for file in files[1:]:
        training.append(read_simulation(file, names))
        check_fits(training[-1], first.mesh.points.shape[1], components, first.file)
    if not hold_out_last or len(training) == 1:
        return training, None

    held_out = training.pop()
    fingerprint = held_out.fingerprint()
    for simulation in training:
        if simulation.fingerprint() == fingerprint:
            raise ValueError(f"{held_out.file} cannot be held out: it has the same data as {simulation.file}")
    return training, held_out
