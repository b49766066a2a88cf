"""`gpulab bench`: choose the device and the result file, and run the benchmarks."""

import contextlib
import datetime
from pathlib import Path

import torch

from gpulab.benchmarks.runner import run_benchmarks
from gpulab.bundle import workbook_around
from gpulab.commands.cli import BENCHMARKS
from gpulab.workbook.measure.machine import pick_device
from gpulab.workbook.measure.results import reserved


def device_named(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError(f"--device {name}, but torch finds no CUDA device. Run `gpulab doctor`.")
    number = int(name.partition(":")[2] or torch.cuda.current_device())
    if number >= (gpus := torch.cuda.device_count()):
        raise ValueError(f"--device {name}, but the last GPU that torch finds is cuda:{gpus - 1}.")
    return torch.device("cuda", number)


def place_of_result(output: Path) -> Path:
    """Anywhere inside a workbook, `data/results/NAME` means the folder that its lessons read. JupyterLab's launcher
    opens a terminal in `notebooks/`, where that path would otherwise lead to a new folder."""
    if output.parent == Path("data/results") and (workbook := workbook_around()):
        return workbook / output
    return output


def run(name: str, device: str | None, output: Path | None, full: bool, only: str, repeats: int | None) -> int:
    device = device or pick_device().type
    chosen = device_named(device)
    default = f"gpulab-{name}-{device.replace(':', '')}-{datetime.datetime.now():%Y%m%d-%H%M%S}.json"
    output = place_of_result(output or Path(default))
    names = BENCHMARKS if name == "all" else [name]
    # Triton and some peers launch on the current GPU, wherever their tensors are.
    with reserved(output), torch.cuda.device(chosen) if chosen.type == "cuda" else contextlib.nullcontext():
        results = run_benchmarks(names, chosen, output, full=full, only=only, repeats=repeats)
    if not results.benchmarks and not results.counted:
        raise ValueError(f"no workload's name contains {only!r}")
    statuses = [m.status for measurements in results.benchmarks.values() for m in measurements]
    return int("failed" in statuses + [work.status for work in results.counted])
