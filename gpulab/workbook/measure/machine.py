"""What this machine is, for captions and result files."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from gpulab import __version__

LIBRARIES = (
    "torch warp-lang triton transformer_engine numpy scipy dgl torch-geometric "
    "vesin pykdtree nvidia-physicsnemo nvalchemi-toolkit-ops torchmd-net"
)
Device = torch.device | str


def gpu_required() -> bool:
    return os.environ.get("GPULAB_REQUIRE_GPU", "0") not in ("", "0")


def pick_device() -> torch.device:
    """CUDA when present. With `GPULAB_REQUIRE_GPU=1`, its absence is an error."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if gpu_required():
        raise RuntimeError("GPULAB_REQUIRE_GPU is set, but torch finds no CUDA device. Run `gpulab doctor`.")
    return torch.device("cpu")


def is_gpu(device: Device) -> bool:
    """Any other accelerator would be taken for the CPU, and be timed without waiting for it."""
    kind = torch.device(device).type
    if kind not in ("cpu", "cuda"):
        raise ValueError(f'only "cpu" and "cuda" devices can be measured, got "{device}"')
    return kind == "cuda"


def hardware(device: Device) -> str:
    if is_gpu(device):
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    return f"{name} CPU, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"


def describe(device: Device) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "gpulab": __version__}
    for library in LIBRARIES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[library] = importlib.metadata.version(library)
    return {
        "hardware": hardware(device),
        "device": torch.device(device).type,
        "host": hardware("cpu"),
        "versions": versions,
    }


def synchronize(device: Device) -> None:
    """Wait until the device has finished all that was launched."""
    if is_gpu(device):
        torch.cuda.synchronize(device)
    elif torch.cuda.is_initialized():  # the caller may have left `device` at its default, and still use the GPU
        torch.cuda.synchronize()
