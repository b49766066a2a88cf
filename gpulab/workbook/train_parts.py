"""Train MeshGraphNet on one mesh, a part for each rank, and resume from the last checkpoint.

torchrun --standalone --nproc-per-node 2 -m gpulab.workbook.train_parts --checkpoint run.pt
"""

import argparse
import datetime
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gpulab.models import MeshGraphNet
from gpulab.workbook.data.flow import around_unit_cylinder, cylinder_flow
from gpulab.workbook.data.geometry import cylinder_mesh, read_mesh
from gpulab.workbook.data.partition import assign_owners, with_halo
from gpulab.workbook.measure.machine import pick_device

FORMAT, VERSION = "gpulab-checkpoint", 1


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Write beside it, then rename: a job that dies halfway leaves the last checkpoint whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".draft")
    with draft.open("wb") as file:
        torch.save({"format": FORMAT, "version": VERSION, **state}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def load_checkpoint(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(f"{path} is damaged ({type(error).__name__}). Move it away to start afresh.") from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(f"{path} is not a checkpoint of this script")
    if state["version"] > VERSION:
        raise ValueError(f"{path} has format version {state['version']}, and this gpulab reads up to {VERSION}")
    if state["settings"] != settings:
        raise ValueError(f"{path} was trained with {state['settings']}, not {settings}")
    return state


def train(options: argparse.Namespace, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    shares = options.shares or [1.0] * ranks
    if len(shares) != ranks:
        raise ValueError(f"--shares needs a number for each of the {ranks} ranks, got {len(shares)}")
    mesh = (
        around_unit_cylinder(read_mesh(options.mesh, torch.float64)) if options.mesh else cylinder_mesh(options.nodes)
    )
    flow = cylinder_flow(mesh)
    part = with_halo(mesh.edge_index, assign_owners(mesh.points, shares) == rank, options.layers)
    inputs = [tensor.to(device) for tensor in (flow.nodes[part.nodes], flow.edges[part.edges], part.edge_index)]
    target, owned = flow.target[part.nodes].to(device), part.owned.to(device)

    torch.manual_seed(0)
    model = MeshGraphNet(6, 3, 3, hidden=options.hidden, layers=options.layers, low_memory=options.low_memory).to(
        device
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    settings = {"nodes": len(mesh.points), "hidden": options.hidden, "layers": options.layers}
    losses: list[float] = []
    # Only rank 0 touches the file, so the machines need no shared disk.
    found = [load_checkpoint(options.checkpoint, settings) if rank == 0 and options.checkpoint.exists() else None]
    dist.broadcast_object_list(found)
    if state := found[0]:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        losses = state["losses"]
    parallel = DistributedDataParallel(model)

    for step in range(len(losses) + 1, options.steps + 1):
        optimizer.zero_grad()
        # Halo nodes belong to another rank's loss, and dividing by the whole mesh keeps unequal parts fair.
        loss = ((parallel(*inputs) - target).square() * owned[:, None]).sum() / flow.target.numel()
        (loss * ranks).backward()  # DistributedDataParallel averages gradients, and we want their sum
        optimizer.step()
        dist.all_reduce(loss := loss.detach())
        losses.append(loss.item())
        if rank == 0 and (step % options.save_every == 0 or step == options.steps):
            gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
            progress = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "gradients": gradients}
            save_checkpoint(options.checkpoint, {"settings": settings, "losses": losses, **progress})
            print(f"step {step}: loss {losses[-1]:.6f}", flush=True)


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--checkpoint", type=Path, required=True, help="written as it goes; resumed from if it exists")
    parser.add_argument("--mesh", help="a mesh file, instead of a generated one of --nodes nodes")
    for flag, default in {"nodes": 4000, "hidden": 32, "layers": 4, "steps": 100, "save-every": 10}.items():
        parser.add_argument(f"--{flag}", type=positive_integer, default=default, help=f"default: {default}")
    parser.add_argument("--shares", type=float, nargs="+", help="each rank's share of the nodes; default: equal")
    parser.add_argument("--low-memory", action="store_true")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: CUDA when present")
    parser.add_argument("--timeout", type=positive_integer, default=120, help="seconds to wait for a silent rank")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun: see --help")
    device = torch.device(options.device or pick_device().type)
    if device.type == "cuda":
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            parser.error(
                f"each rank needs a GPU, and there are {torch.cuda.device_count()}. Use fewer ranks or --device cpu"
            )
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", timeout=datetime.timedelta(seconds=options.timeout)
    )
    train(options, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
