"""Predict fields from a checkpoint, say how wrong they are, and write them for ParaView."""

from pathlib import Path

import torch

from gpulab.models import MeshGraphNet
from gpulab.workbook.data.files import FileName
from gpulab.workbook.data.paraview import check_replaceable, write_vtu
from gpulab.workbook.measure.machine import Device
from gpulab.workbook.training.checkpoints import read_checkpoint
from gpulab.workbook.training.normalization import Scale, Statistics
from gpulab.workbook.training.ranges import describe_extrapolation
from gpulab.workbook.training.simulations import Fields, Simulation, check_fits, read_simulation


def describe_error(name: str, predicted: torch.Tensor, truth: torch.Tensor) -> str:
    """The error is relative to the field's spread: next to a mean of 101325 Pa, any error would look small."""
    error = (predicted - truth).square().sum(1).mean().sqrt()
    spread = Scale.of([truth]).std.norm()
    relative = f"{error / spread:.1%} of its standard deviation" if spread > 0 else "and the true field is constant"
    return f"{name}: RMS error {error:.4g} in the file's units, {relative}"


def check_output(output: Path, inputs: list[Path]) -> None:
    for file in inputs:
        if same_file(output, file):
            raise ValueError(f"writing {output} would overwrite {file}, which is an input or the checkpoint")


def same_file(first: Path, second: Path) -> bool:
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


def write_prediction(output: FileName, simulation: Simulation, predicted: Fields) -> None:
    arrays = {}
    for name, values in predicted.items():
        arrays[f"{name}_predicted"] = values
        if name in simulation.fields:
            arrays[f"{name}_true"] = simulation.fields[name]
            arrays[f"{name}_error"] = values - simulation.fields[name]
    write_vtu(simulation.file, arrays, output)


def predict(
    checkpoint: FileName,
    file: FileName,
    *,
    output: FileName | None = None,
    device: Device = "cpu",
    extrapolate: bool = False,
) -> Fields:
    """Each target on the mesh in `file`: `(N, C)` float64 on the CPU, row for row with `read_mesh(file).points`.

    The file needs the checkpoint's inputs, but not its targets. `output` names a VTU file to write them to.
    A case far outside the training cases is refused, unless `extrapolate` is set.
    """
    checkpoint = Path(checkpoint).expanduser()
    if output is not None:
        output = Path(output).expanduser()
        check_output(output, [checkpoint, Path(file).expanduser()])
        check_replaceable(output)
    state = read_checkpoint(checkpoint)
    if "statistics" not in state:
        raise ValueError(f"{checkpoint} fits the built-in flow: train with --targets to predict a file's fields")
    statistics = Statistics.from_dict(state["statistics"])
    simulation = read_simulation(file, list(statistics.inputs))
    components = {name: len(scale.mean) for name, scale in statistics.inputs.items()}
    check_fits(simulation, len(statistics.position.mean), components, checkpoint)
    if not extrapolate and (extrapolation := describe_extrapolation(simulation, state)):
        raise ValueError(
            f"{extrapolation} Bring it into the units and frame of the training meshes, train on cases like it, "
            "or pass extrapolate=True to accept a large error."
        )

    nodes, edges = statistics.features(simulation)
    outputs = sum(len(scale.mean) for scale in statistics.targets.values())
    hidden, layers = state["settings"]["hidden"], state["settings"]["layers"]
    with torch.random.fork_rng(devices=[]):  # the weights that this draws are thrown away
        model = MeshGraphNet(nodes.shape[1], edges.shape[1], outputs, hidden=hidden, layers=layers)
    model.load_state_dict(state["model"])
    with torch.no_grad():
        normalized = model.to(device)(nodes.to(device), edges.to(device), simulation.mesh.edge_index.to(device))
    predicted = statistics.restore(normalized)
    if output is not None:
        write_prediction(output, simulation, predicted)
    return predicted
