"""Run a Warp kernel on torch tensors: on the current CUDA stream, or on the CPU's threads."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
import warp as wp

from gpulab.layers.search.compiling import compiling
from gpulab.layers.search.cpu import run_in_slices
from gpulab.layers.search.devices import on_cuda_path

# Each copy of this code (the package, a pasted file) registers its torch ops under its own name.
OP_NAMESPACE = "gpulab" if __name__.startswith("gpulab.") else "gpulab_" + re.sub(r"\W", "_", __name__, flags=re.ASCII)


@functools.cache
@compiling()
def row_type(dtype: torch.dtype, shape: tuple[int, ...]) -> Any:
    scalar = wp.dtype_from_torch(dtype)
    if len(shape) == 2:
        return wp.types.matrix(shape, scalar)
    return wp.types.vector(shape[0], scalar) if shape else scalar


def for_warp(value: Any) -> Any:
    """A tensor becomes an array of its rows: numbers, vectors or matrices. Warp checks that type where it is used."""
    if not isinstance(value, torch.Tensor):
        return value
    tensor, shape = value.contiguous(), value.shape
    array = wp.array(
        ptr=tensor.data_ptr(), dtype=row_type(value.dtype, shape[1:]), shape=shape[0], device=str(value.device)
    )
    array.tensor = tensor  # keeps the memory alive, and leads back to torch
    return array


def set_fields(struct: Any, **fields: Any) -> Any:
    for name, value in fields.items():
        setattr(struct, name, for_warp(value))
    return struct


@functools.cache
@compiling()
def load_kernel(kernel: wp.Kernel, device: str, block_dim: int) -> list[str]:
    """Compile the kernel if need be. Returns the names of its parameters after `first`."""
    wp.load_module(kernel.module, device, block_dim=block_dim)
    return list(inspect.signature(kernel).parameters)[1:]


@functools.cache
def warp_stream(stream: torch.cuda.Stream) -> wp.Stream:
    # Kept for good: dropping a wrapper would unregister the stream under other threads' feet.
    return wp.stream_from_torch(stream)


def launch_on_cuda(run: Callable[..., Any], device: torch.device) -> None:
    """Give `run`, which is `wp.launch` with its other arguments, torch's current stream on that GPU."""
    with torch.cuda.device(device):  # Warp would leave the kernel's GPU as the current one
        run(stream=warp_stream(torch.cuda.current_stream()))


def profiler_range(kernel: wp.Kernel) -> contextlib.AbstractContextManager[Any]:
    """Names a launch in a profile. The public `record_function` would not be given the GPU kernel's time."""
    return torch._C._profiler._RecordFunctionFast(f"warp::{kernel.__name__}")


def launch(
    kernel: wp.Kernel,
    threads: int,
    device: torch.device,
    *,
    searching: bool = False,
    brief: bool = False,
    **arguments: Any,
) -> None:
    """A thread's number is `first + wp.tid()`: the CPU runs slices side by side. Its atomics are not atomic, so no
    two threads may write the same result. `searching` threads run for long, and are spread in smaller portions.
    `brief` ones take a few nanoseconds, so it takes many of them to pay for waking another core."""
    if threads == 0:
        return
    # A T4's processor holds 16 blocks, so blocks of one warp would leave half of it empty.
    block_dim, least_slice = (64, 400) if searching else (128, 2**17 if brief else 2**13)
    options = {"device": str(device), "block_dim": block_dim if on_cuda_path(device) else 1}
    inputs = [0, *(for_warp(arguments[name]) for name in load_kernel(kernel, **options))]
    run = functools.partial(wp.launch, kernel, threads, inputs, **options)
    with profiler_range(kernel):
        if device.type == "cuda":
            launch_on_cuda(run, device)
        elif on_cuda_path(device) or threads < 2 * least_slice:
            run()
        else:
            run_in_slices(lambda: run(record_cmd=True), threads, least_slice)
