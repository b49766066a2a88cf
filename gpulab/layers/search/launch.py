"""Run a Warp kernel on torch tensors: on the current CUDA stream, or on the CPU's threads."""

import contextlib
import errno
import functools
import inspect
import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import warp as wp

from gpulab.layers.search.cpu import run_in_slices

# Each copy of this code (the package, a pasted file) registers its torch ops under its own name.
OP_NAMESPACE = "gpulab" if __name__.startswith("gpulab.") else "gpulab_" + re.sub(r"\W", "_", __name__, flags=re.ASCII)
# `lockstep` sets this name on Warp while it runs CUDA builds on CPU tensors. There, a pasted layer sees it too.
LOCKSTEP_MARK = "cuda_builds_run_on_the_cpu"
KERNEL_OPTIONS = {
    "enable_backward": False,
    "fuse_fp": False,  # without fused multiply-adds, a distance rounds alike in every kernel and on every device
    "max_unroll": 4,  # unroll loops over 3 axes, but leave those over 16 lanes for LLVM to vectorize
    "cpu_compiler_flags": "-march=native -fno-slp-vectorize -mllvm=-unroll-full-max-count=4"
    " -mllvm=-inline-threshold=9000 -mllvm=-inline-cold-callsite-threshold=3000",
}
LOAD_FAILURE = "Failed to load (CPU|CUDA) module"  # Warp raises a plain Exception
compile_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit half a compilation
    os.register_at_fork(
        before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=compile_lock.release
    )


def on_cuda_path(device: torch.device) -> bool:
    """The one place where a search chooses between its CUDA path and its CPU path."""
    return device.type == "cuda" or LOCKSTEP_MARK in vars(wp)


def cache_error(error: Exception) -> RuntimeError | None:
    """The error to raise instead, if this one comes from Warp's cache of compiled kernels. Warp's own do not say so."""
    if wp.config.kernel_cache_dir is None:
        return None
    folder = Path(wp.config.kernel_cache_dir)
    if isinstance(error, OSError):
        path = Path(str(error.filename))
        on_its_path = path.is_relative_to(folder) or folder.is_relative_to(path)
        if not on_its_path and error.errno != errno.ENOSPC:  # a full disk names no file
            return None
        fault, remedy = "cannot be used", "Set WARP_CACHE_PATH to a folder that you can write to"
    elif isinstance(error, (json.JSONDecodeError, UnicodeDecodeError)) or re.match(LOAD_FAILURE, str(error)):
        fault, remedy = "may be damaged", "Delete that folder, or set WARP_CACHE_PATH to a new one"
    else:
        return None
    return RuntimeError(f"Warp's kernel cache in {folder} {fault}. {remedy}, and restart Python. Warp said: {error}")


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """One thread at a time, quietly, and without the static pointer to tiles that CPU threads would fight over."""
    with compile_lock:
        settings = wp.config.log_level, wp.config.enable_tiles_in_stack_memory
        wp.config.log_level, wp.config.enable_tiles_in_stack_memory = wp.LOG_WARNING, None
        try:
            wp.init()
            yield
        except Exception as error:
            if explained := cache_error(error):
                raise explained from error
            raise
        finally:
            wp.config.log_level, wp.config.enable_tiles_in_stack_memory = settings


def per_precision(define: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function that defines kernels for one dtype, so that it runs once for each."""
    return functools.cache(compiling()(define))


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
