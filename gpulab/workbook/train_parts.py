"""Train MeshGraphNet, with a part of each mesh for each rank. `--help` and docs/training.md explain the flags."""

import argparse
import contextlib
import datetime
import math
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gpulab.models import MeshGraphNet
from gpulab.workbook.data.paraview import check_replaceable
from gpulab.workbook.measure.machine import pick_device
from gpulab.workbook.training.checkpoints import CheckpointFile, State
from gpulab.workbook.training.flags import LEARNING_RATE, check_flags, make_parser
from gpulab.workbook.training.prediction import describe_error, write_prediction
from gpulab.workbook.training.problem import Evaluation, Problem, built_in_problem, own_problem


def from_every_rank(value: object) -> list[object]:
    values: list[object] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Bad input on any rank ends all of them with its cause. Otherwise the others would wait for that rank."""
    my_cause = None
    try:
        yield
    except (ValueError, OSError, ImportError) as error:
        my_cause = str(error)
    for cause in from_every_rank(my_cause):
        if cause is not None:
            raise ValueError(cause)


def check_writable(path: Path) -> None:
    """Find out now, and not after the training."""
    folder = path.resolve().parent if path.is_symlink() else path.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"Cannot write in {folder}: {error.strerror}") from error


def check_same_data(problem: Problem) -> None:
    """Each machine reads its own copy of the files, and one may be stale."""
    mine = [mesh["fingerprint"] for mesh in problem.record["meshes"]]
    if problem.evaluation:
        mine.append(problem.evaluation.simulation.fingerprint())
    everyones = from_every_rank(mine)
    for rank, theirs in enumerate(everyones):
        if theirs != everyones[0]:
            raise ValueError(f"rank {rank} read other data than rank 0. Every machine needs the same files.")


def prepare(options: argparse.Namespace, checkpoint: CheckpointFile) -> tuple[Problem, State | None]:
    """This rank's parts of the meshes, and the checkpoint if there is one."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    found: list[State | None] = [None]
    with failing_together():
        check_flags(options, ranks)
        if rank == 0:  # only it touches the checkpoint, so the machines need no shared disk
            state = found[0] = checkpoint.read()
            if not state or len(state["losses"]) < options.steps:
                check_writable(options.checkpoint)
            if options.prediction:
                check_replaceable(options.prediction)
                check_writable(options.prediction)
    dist.broadcast_object_list(found)
    state = found[0]
    with failing_together():
        problem = (own_problem if options.targets else built_in_problem)(options, state, rank, ranks)
    check_same_data(problem)
    if rank == 0:
        print(*problem.notices, sep="\n", file=sys.stderr)
        if state and (done := len(state["losses"])) < options.steps:
            print(f"Resuming after step {done}, of --steps {options.steps}.", file=sys.stderr)
        elif state:
            print(f"Nothing to train: --steps is a total, and the checkpoint has {done} already.", file=sys.stderr)
    return problem, state


def train(options: argparse.Namespace, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    checkpoint = CheckpointFile(options.checkpoint)
    problem, state = prepare(options, checkpoint)

    torch.manual_seed(0)
    example = problem.shares[0].flow
    widths = example.nodes.shape[1], example.edges.shape[1], example.target.shape[1]
    model = MeshGraphNet(*widths, hidden=options.hidden, layers=options.layers, low_memory=options.low_memory)
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=LEARNING_RATE)
    losses: list[float] = []
    if state:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        losses = state["losses"]
    if options.learning_rate:
        optimizer.param_groups[0]["lr"] = options.learning_rate
    # Several meshes wait on the host, and visit the device one at a time. A single one may stay there.
    shares = problem.shares if len(problem.shares) > 1 else [problem.shares[0].to(device)]
    parallel = DistributedDataParallel(model)

    for step in range(len(losses) + 1, options.steps + 1):
        flow, owned, is_mine = shares[(step - 1) % len(shares)].to(device)
        optimizer.zero_grad()
        errors = (parallel(flow.nodes, flow.edges, flow.edge_index) - flow.target).square()
        # Halo nodes belong to another rank's loss, and dividing by the whole mesh keeps unequal parts fair.
        loss = (errors * owned[:, None]).sum() / (len(is_mine) * errors.shape[1])
        (loss * ranks).backward()  # DistributedDataParallel averages gradients, and we want their sum
        optimizer.step()
        dist.all_reduce(loss := loss.detach())
        losses.append(loss.item())
        if not math.isfinite(losses[-1]):
            raise ValueError(f"the loss is {losses[-1]} at step {step}. Try a lower --learning-rate.")
        if rank == 0 and (step % options.save_every == 0 or step == options.steps):
            gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
            progress = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "gradients": gradients}
            checkpoint.save({**problem.record, "losses": losses, **progress})
            print(f"step {step}: loss {losses[-1]:.6f}", flush=True)

    dist.barrier()  # the last checkpoint is written
    if problem.evaluation:
        output = predict_in_parts(model, problem.evaluation, device)
        if rank == 0:
            report(problem.evaluation, output, options.prediction)


@torch.no_grad()
def predict_in_parts(model: MeshGraphNet, evaluation: Evaluation, device: torch.device) -> torch.Tensor:
    """Each rank fills in the rows of its own nodes, so the sum over the ranks is the whole mesh's output."""
    flow, owned, is_mine = evaluation.share.to(device)
    output = torch.zeros(len(is_mine), flow.target.shape[1], device=device)
    output[is_mine.to(device)] = model(flow.nodes, flow.edges, flow.edge_index)[owned]
    dist.all_reduce(output)
    return output.cpu()


def report(evaluation: Evaluation, output: torch.Tensor, prediction_file: Path | None) -> None:
    predicted = evaluation.statistics.restore(output)
    print(f"Error on the {evaluation.label} {evaluation.simulation.file}:")
    for name, values in predicted.items():
        print(" ", describe_error(name, values, evaluation.simulation.fields[name]), flush=True)
    if prediction_file:
        write_prediction(prediction_file, evaluation.simulation, predicted)
        print(f"Wrote {prediction_file}", flush=True)


def join_ranks(options: argparse.Namespace) -> torch.device:
    """Choose this rank's device, and meet the other ranks. Without torchrun there are none."""
    device = torch.device(options.device or pick_device().type)
    if device.type == "cuda":
        gpus = torch.cuda.device_count() if device.index is None else 1
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > gpus:
            raise ValueError(f"each rank needs a GPU, and {device} has {gpus}. Use fewer ranks or --device cpu")
        device = torch.device("cuda", device.index or int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    timeout = datetime.timedelta(seconds=options.timeout)
    if "LOCAL_RANK" in os.environ:
        dist.init_process_group(backend, timeout=timeout, device_id=gpu)
    else:
        dist.init_process_group(backend, timeout=timeout, device_id=gpu, store=dist.HashStore(), rank=0, world_size=1)
    return device


def main(arguments: list[str] | None = None) -> None:
    options = make_parser().parse_args(arguments)
    try:
        train(options, join_ranks(options))
    except (ValueError, OSError) as refusal:  # a cause that the user can mend, such as bad input or a full disk
        # The frames hold DistributedDataParallel, whose destructor can deadlock if it outlives the process group.
        traceback.clear_frames(refusal.__traceback__)
        sys.exit(f"train_parts: error: {refusal}")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
