"""The first line of every lesson, and running a reader's own Warp kernel on torch tensors."""

import contextlib
import os
from typing import Any

import torch

from gpulab.workbook.display import muted_stderr, note
from gpulab.workbook.machine import hardware, pick_device
from gpulab.workbook.plots import use_style


def start() -> torch.device:
    """Pick the device, seed torch, set the plot style and quieten Warp. Without a GPU, Triton will interpret."""
    device = pick_device()
    torch.manual_seed(0)
    use_style()
    if device.type == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")
    with contextlib.suppress(ModuleNotFoundError):
        import warp as wp

        wp.config.log_level = wp.LOG_WARNING
        wp.config.enable_backward = False  # halves the time to compile a cell's kernel
        with muted_stderr() if device.type == "cpu" else contextlib.nullcontext():  # "no CUDA driver"
            wp.init()
    note(f"Running on {hardware(device)}.")
    return device


def run_kernel(kernel: Any, threads: int, *args: Any) -> None:
    """`wp.launch` on torch's current stream, with tensors viewed as the arrays that the kernel declares."""
    import warp as wp

    wp.init()
    if len(args) != len(kernel.adj.args):
        raise TypeError(f"{kernel.key} takes {len(kernel.adj.args)} arguments, got {len(args)}")
    devices = {arg.device for arg in args if isinstance(arg, torch.Tensor)}
    if len(devices) != 1:
        raise ValueError(f"the tensors must share one device, got {sorted(map(str, devices))}")
    device = devices.pop()
    inputs = [
        wp.from_torch(arg, declared.type.dtype, requires_grad=False) if isinstance(arg, torch.Tensor) else arg
        for arg, declared in zip(args, kernel.adj.args, strict=True)
    ]
    wp.launch(
        kernel,
        threads,
        inputs,
        device=str(device),
        stream=wp.stream_from_torch(device) if device.type == "cuda" else None,
    )
