"""Run a Warp kernel on torch tensors: on the current CUDA stream, or on the CPU's threads."""

import functools
import inspect
import re
import threading
from collections.abc import Sequence
from typing import Any

import torch
import warp as wp

from gpulab.layers.search.compiling import compiling
from gpulab.layers.search.cpu_threads import run_in_slices
from gpulab.layers.search.devices import CPU_PATH, is_gpu, path_for
from gpulab.layers.search.structs import Struct, array_of
from gpulab.layers.torch_internals import profiler_range

# Each copy of this code (the package, a pasted file) registers its torch ops under its own name.
OP_NAMESPACE = "gpulab" if __name__.startswith("gpulab.") else "gpulab_" + re.sub(r"\W", "_", __name__, flags=re.ASCII)
recorded = threading.local()  # a recorded launch holds its arguments, so each Python thread has its own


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


def launch_on(
    device: torch.device, kernel: wp.Kernel, threads: int | Sequence[int], inputs: Sequence[object], **options: object
) -> wp.Launch | None:
    """`wp.launch` on one of torch's devices, and on torch's current stream there."""
    if not is_gpu(device):
        return wp.launch(kernel, threads, inputs, device=str(device), **options)
    with torch.cuda.device(device):  # Warp would leave the kernel's GPU as the current one
        stream = warp_stream(torch.cuda.current_stream())
        return wp.launch(kernel, threads, inputs, device=str(device), stream=stream, **options)


def launch_again(device: torch.device, kernel: wp.Kernel, threads: int, inputs: list[object], block_dim: int) -> None:
    """`launch_on`, but recorded once and then only given new arguments. That saves a tenth of a small search's time."""
    commands: dict[Any, wp.Launch] = vars(recorded)
    key = kernel, device, block_dim
    if key not in commands:
        commands[key] = launch_on(device, kernel, threads, inputs, block_dim=block_dim, record_cmd=True)
    command = commands[key]
    command.set_dim(threads)
    command.set_params(inputs)
    if not is_gpu(device):
        return command.launch()
    with torch.cuda.device(device):
        command.launch(warp_stream(torch.cuda.current_stream()))


def launch(
    kernel: wp.Kernel,
    threads: int,
    device: torch.device,
    *,
    searching: bool = False,
    brief: bool = False,
    **arguments: object,
) -> None:
    """A thread's number is `first + wp.tid()`: the CPU runs slices side by side. Its atomics are not atomic, so no
    two threads may write the same result. `searching` threads run for long, and are spread in smaller portions.
    `brief` ones take a few nanoseconds, so it takes many of them to pay for waking another core."""
    if threads == 0:
        return
    # A T4's processor holds 16 blocks, so blocks of one warp would leave half of it empty.
    block_dim, least_slice = (64, 400) if searching else (128, 2**17 if brief else 2**13)
    on_cpu_path = path_for(device) is CPU_PATH
    block_dim = 1 if on_cpu_path else block_dim
    inputs: list[object] = [0]
    for name in load_kernel(kernel, str(device), block_dim):
        value = arguments[name]
        if isinstance(value, Struct):
            value = value.instance
        elif isinstance(value, torch.Tensor):
            arguments[name] = tensor = value.contiguous()  # a copy must outlive the launch
            value = array_of(tensor)
        inputs.append(value)
    with profiler_range(f"warp::{kernel.__name__}"):
        if on_cpu_path and threads >= 2 * least_slice:
            record = functools.partial(launch_on, device, kernel, threads, inputs, block_dim=1, record_cmd=True)
            run_in_slices(record, threads, least_slice)
        else:
            launch_again(device, kernel, threads, inputs, block_dim)
