"""What one rank of `train_parts` works on: its part of the built-in flow, or of each of the reader's simulations."""

import argparse
from typing import Any, NamedTuple

import torch

from gpulab.workbook.data.flow import Flow, around_unit_cylinder, cylinder_flow
from gpulab.workbook.data.geometry import cylinder_mesh
from gpulab.workbook.data.meshes import Mesh
from gpulab.workbook.data.partition import assign_owners, with_halo
from gpulab.workbook.training.checkpoints import State, check_settings, order_of_meshes
from gpulab.workbook.training.flags import files_to_read
from gpulab.workbook.training.normalization import Statistics
from gpulab.workbook.training.ranges import Ranges, describe_extrapolation
from gpulab.workbook.training.simulations import Simulation, read_simulation, read_simulations, sha256


class Share(NamedTuple):
    """One rank's part of one mesh."""

    flow: Flow  # halo included
    owned: torch.Tensor  # for each node of `flow`: it is not halo
    is_mine: torch.Tensor  # for each node of the whole mesh: this rank owns it. It stays on the CPU.

    def to(self, device: torch.device) -> "Share":
        return Share(self.flow.to(device), self.owned.to(device), self.is_mine)


class Evaluation(NamedTuple):
    """The mesh whose error is reported at the end."""

    label: str
    simulation: Simulation
    share: Share
    statistics: Statistics


class Problem(NamedTuple):
    notices: list[str]  # to tell the user at the start
    shares: list[Share]  # on the CPU, in the order in which the steps take them
    record: dict[str, Any]  # what the checkpoint keeps of it: the settings, the meshes, any statistics and ranges
    evaluation: Evaluation | None  # none for the built-in flow


def cut(flow: Flow, mesh: Mesh, options: argparse.Namespace, rank: int, ranks: int) -> Share:
    is_mine = assign_owners(mesh.points, options.shares or [1.0] * ranks) == rank
    part = with_halo(mesh.edge_index, is_mine, options.layers)
    piece = Flow(flow.nodes[part.nodes], flow.edges[part.edges], part.edge_index, flow.target[part.nodes])
    return Share(piece, part.owned, is_mine)


def record_of(simulation: Simulation) -> dict[str, str]:
    return {"file": str(simulation.file), "fingerprint": simulation.fingerprint()}


def built_in_problem(options: argparse.Namespace, state: State | None, rank: int, ranks: int) -> Problem:
    if options.mesh:
        simulation = read_simulation(options.mesh[0], [])
        mesh = around_unit_cylinder(simulation.mesh)
        where = f"the points of {simulation.file}, whose own fields are not used"
        meshes = [record_of(simulation)]
    else:
        mesh = cylinder_mesh(options.nodes)
        where = f"a generated mesh of {len(mesh.points):,} nodes"
        # Its edges alone identify it, and the last bits of its points depend on the machine's sines.
        meshes = [{"file": where, "fingerprint": sha256(mesh.edge_index)}]
    notices = [f"No --targets: fitting the built-in flow round a cylinder, on {where}."]

    settings = {"nodes": len(mesh.points), "hidden": options.hidden, "layers": options.layers}
    if state:
        check_settings(options.checkpoint, state, settings)
        if "meshes" in state:
            order_of_meshes(options.checkpoint, state, meshes)
        else:
            notices.append(f"{options.checkpoint} has format version 1: of its mesh, only the node count is checked.")
    share = cut(cylinder_flow(mesh), mesh, options, rank, ranks)
    return Problem(notices, [share], {"settings": settings, "meshes": meshes}, None)


def own_problem(options: argparse.Namespace, state: State | None, rank: int, ranks: int) -> Problem:
    targets, inputs = options.targets, options.inputs
    settings = {"targets": targets, "inputs": inputs, "hidden": options.hidden, "layers": options.layers}
    if state:
        check_settings(options.checkpoint, state, settings)
    training, held_out = read_simulations(files_to_read(options), targets, inputs, not options.train_on_all)
    tested = held_out or training[-1]
    meshes = [record_of(simulation) for simulation in training]
    if state:
        order = order_of_meshes(options.checkpoint, state, meshes)
        training = [training[place] for place in order]
        meshes = [meshes[place] for place in order]
        statistics = Statistics.from_dict(state["statistics"])
    else:
        statistics = Statistics.of(training, targets, inputs)
    ranges = Ranges.of(training, inputs)
    record = {"settings": settings, "meshes": meshes, "statistics": statistics.to_dict(), "ranges": ranges._asdict()}

    notices = describe(training, held_out, statistics)
    if extrapolation := describe_extrapolation(tested, record):  # the error that is reported is still the true one
        notices.append(f"{extrapolation} Expect a large error there.")
    if max(options.steps, len(state["losses"]) if state else 0) < len(training):
        notices.append(f"Each step takes one mesh, so it needs --steps {len(training)} or more to reach them all.")

    shares = [cut(statistics.sample(simulation), simulation.mesh, options, rank, ranks) for simulation in training]
    tested_share = cut(statistics.sample(tested), tested.mesh, options, rank, ranks)
    evaluation = Evaluation("held-out mesh" if held_out else "training mesh", tested, tested_share, statistics)
    return Problem(notices, shares, record, evaluation)


def describe(training: list[Simulation], held_out: Simulation | None, statistics: Statistics) -> list[str]:
    given = ", ".join([f"the {len(statistics.position.mean)}-D geometry", *statistics.inputs])
    where = training[0].file if len(training) == 1 else f"{len(training)} meshes"
    notices = [f"Learning {', '.join(statistics.targets)} from {given}, on {where}."]
    if held_out:
        notices.append(f"Held out: {held_out.file}. It enters neither the training nor the statistics.")
    else:
        notices.append("No mesh is held out, so the error at the end says nothing about a new mesh.")
    spreads = ", ".join(f"{name} {scale.std.norm():.4g}" for name, scale in statistics.targets.items())
    notices.append(f"The loss has no units: targets are divided by their standard deviations ({spreads}).")
    for name, scale in (statistics.targets | statistics.inputs).items():
        if not scale.std.any():
            notices.append(f"{name} is the same everywhere in the training meshes, so nothing is learned about it.")
        elif constant := [f"{name}[{component}]" for component, std in enumerate(scale.std) if std == 0]:
            notices.append(f"Taken as constant in the training meshes, so not learned: {', '.join(constant)}.")
    return notices
