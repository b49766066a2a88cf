"""Run one Warp kernel on torch tensors: on the current CUDA stream, or on torch's CPU threads."""

import contextlib
import functools
import math
import os
import queue
import re
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch
import warp as wp

from gpulab.layers.device import in_lockstep, on_cuda_path

# Each copy of this code (the package, a pasted file) registers its torch ops under its own name.
OP_NAMESPACE = "gpulab" if __name__.startswith("gpulab.") else "gpulab_" + re.sub(r"\W", "_", __name__, flags=re.ASCII)

WIDTH = 16  # Points in a leaf and boxes in a box: two AVX registers, half a CUDA warp.
Points16 = wp.types.matrix((3, WIDTH), wp.float32)  # rows x, y, z
Boxes16 = wp.types.matrix((6, WIDTH), wp.float32)  # the low corner's rows, then the high corner's
IN_FLOAT64 = {
    float: wp.float64,
    wp.float32: wp.float64,
    wp.vec3: wp.vec3d,
    Points16: wp.types.matrix((3, WIDTH), wp.float64),
    Boxes16: wp.types.matrix((6, WIDTH), wp.float64),
}
KERNEL_OPTIONS = {
    "enable_backward": False,
    # Without fused multiply-adds, every kernel rounds a distance alike on every device.
    "fuse_fp": False,
    # Unroll loops over 3 axes, but leave those over 16 lanes for LLVM to vectorize.
    "max_unroll": 4,
    "cpu_compiler_flags": "-march=native -fno-slp-vectorize -mllvm=-unroll-full-max-count=4"
    " -mllvm=-inline-threshold=9000 -mllvm=-inline-cold-callsite-threshold=3000",
}
compile_lock = threading.Lock()
this_thread = threading.local()
if hasattr(os, "register_at_fork"):  # a child must not inherit half a compilation
    os.register_at_fork(
        before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=compile_lock.release
    )


@wp.func
def packed(array: wp.array[Any]):
    """A contiguous array again, with a stride that the compiler knows. Inner loops index these."""
    return wp.array(ptr=array.ptr, shape=(array.shape[0],), dtype=array.dtype)


@wp.func
def positive(index: Any):
    """Spares Warp's test for a negative index."""
    return int(index) & 0x7FFFFFFF


@functools.cache
def kernel_for(function: Callable[..., None], dtype: torch.dtype) -> wp.Kernel:
    """Make a kernel of a function annotated for float32, in the precision asked for."""

    def retype(kind: Any) -> Any:
        if hasattr(kind, "ndim"):
            return wp.array(dtype=retype(kind.dtype), ndim=kind.ndim)
        return IN_FLOAT64.get(kind, kind) if dtype == torch.float64 else kind

    twin = FunctionType(function.__code__, function.__globals__)
    twin.__annotations__ = {k: retype(v) for k, v in function.__annotations__.items() if v}
    return wp.kernel(twin, module="unique", module_options=KERNEL_OPTIONS)


def new_command(function: Callable[..., None], like: torch.Tensor) -> tuple[wp.Launch, list[Any]]:
    """Compile if need be, quietly. Returns a launch, and its argument slots, which belong to nobody else."""
    with compile_lock:
        settings = wp.config.log_level, wp.config.enable_tiles_in_stack_memory
        # On x86, tiles on the stack hang on one static pointer, which threads would reset for each other.
        wp.config.log_level, wp.config.enable_tiles_in_stack_memory = wp.LOG_WARNING, None
        try:
            command = wp.Launch(kernel_for(function, like.dtype), wp.get_device(str(like.device)))
        finally:
            wp.config.log_level, wp.config.enable_tiles_in_stack_memory = settings
    for number, arg in enumerate(command.kernel.adj.args):
        if hasattr(arg.type, "ndim"):  # Warp's default descriptor is shared between launches
            descriptor = wp.from_torch(torch.empty([0] * arg.type.ndim, device="cpu"), return_ctype=True)
            command.set_param_at_index_from_ctype(number, descriptor)
    return command, [(p, getattr(p, "shape", None), getattr(p, "strides", None)) for p in command.params[2:]]


def bind(function: Callable[..., None], like: torch.Tensor, args: tuple[Any, ...]) -> wp.Launch:
    """This thread's launch of a kernel, pointed at new arguments: several times cheaper than
    `wp.launch` with `wp.from_torch`, which is what a small search would spend its time on."""
    commands: dict[Any, Any] = vars(this_thread)
    key = function, like.dtype, like.device, on_cuda_path(like)
    if key not in commands:
        commands[key] = new_command(function, like)
    command, slots = commands[key]
    for (param, shape, strides), arg in zip(slots, args, strict=True):
        if shape is None:
            param.value = arg
        elif arg is None:
            param.data = shape[0] = 0
        else:
            param.data, sizes, steps = arg.data_ptr(), arg.shape, arg.stride()
            for axis in range(param.ndim):
                shape[axis], strides[axis] = sizes[axis], steps[axis] * arg.itemsize
    return command


@functools.cache
def warp_stream(stream: torch.cuda.Stream) -> wp.Stream:
    # Kept for good: dropping a wrapper would unregister the stream under other threads' feet.
    return wp.stream_from_torch(stream)


@functools.cache
def helper_jobs(process_id: int, number: int) -> queue.SimpleQueue[Callable[[], None]]:
    """The queue of a helper thread, which wakes in half the time of an executor's. A fork starts anew."""
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=serve, name="gpulab", daemon=True).start()
    return jobs


def profiler_range(kernel_name: str) -> contextlib.AbstractContextManager[Any]:
    """Names a launch in a profile. The profiler gives a GPU kernel only to a range with an op's scope, which the
    public `record_function` does not have."""
    return torch._C._profiler._RecordFunctionFast(f"warp::{kernel_name}")


def launch(function: Callable[..., None], count: int, like: torch.Tensor, *args: Any, grain: int = 8192) -> None:
    """Run `count` threads of `function(first, *args)`, with the device and precision of `like`.

    A thread's number is `first + wp.tid()`. The CPU runs slices of at least `grain` threads side by
    side, and its atomics are not atomic, so no two threads may write the same result.
    """
    if count == 0:
        return
    workers = 1 if on_cuda_path(like) else max(1, min(torch.get_num_threads(), count // grain))
    # Several slices a worker even out dense and empty regions, and let an interrupt through.
    step = count if on_cuda_path(like) else -(-count // (workers * max(1, min(16, count // (4 * grain * workers)))))
    slices, errors = iter(range(0, count, step)), []

    def work() -> None:
        command = bind(function, like, args)  # starts Warp, which a stream needs
        stream = warp_stream(torch.cuda.current_stream(like.device)) if like.is_cuda else None
        for first in slices:
            command.params[1].value = first
            command.bounds.size = command.bounds.shape[0] = min(step, count - first)
            command.launch(stream)

    def assist(busy: threading.Lock) -> None:
        with busy:
            try:
                work()
            except BaseException as error:  # the caller raises it, and the helper lives on
                errors.append(error)

    locks = [threading.Lock() for _ in range(workers - 1)]
    with profiler_range(function.__name__):
        try:
            for number, busy in enumerate(locks):
                with contextlib.suppress(RuntimeError):  # no new threads, as at exit: the caller does it all
                    helper_jobs(os.getpid(), number).put(functools.partial(assist, busy))
            # Warp would leave the kernel's GPU as the current one.
            with torch.cuda.device(like.device) if like.is_cuda else contextlib.nullcontext():
                work()
        finally:
            list(slices)  # a helper that starts after this finds nothing to do
            for busy in locks:
                with busy:
                    pass
    if errors:
        raise errors[0]


def quick(values: torch.Tensor) -> Any:
    """A CPU tensor as a NumPy view, whose ops start sooner and leave no threads spinning on the cores."""
    return values if on_cuda_path(values) else values.numpy(force=True)


@functools.cache
def reuse_freed_pages() -> None:
    """glibc keeps twice the largest block that it has seen freed, up to 64 MB, and gives the rest back. A
    result of several arrays would pay for fresh pages at every call, which doubles a search's time."""
    np.empty(2**25 - 2**16, np.uint8)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, but large CPU results come from NumPy, whose huge pages fill faster."""
    size = math.prod(shape) * dtype.itemsize
    for_the_cpu = size >= 2**20 and device.type == "cpu" and not in_lockstep()
    if for_the_cpu:
        reuse_freed_pages()
    if not for_the_cpu or size < 2**22:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(shape, str(dtype).removeprefix("torch.")))
