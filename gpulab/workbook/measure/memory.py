"""Measure peak memory, and turn running out of it into an exception."""

import contextlib
import ctypes
import gc
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch

from gpulab.workbook.measure.machine import Device

# Bytes that the cap allows beyond a budget: for compilers and libraries' buffers, and for threads' stacks.
HEADROOM = 2**29 + 2**25 * (os.cpu_count() or 1)
REFUSALS = (
    "can't allocate memory",
    "Cannot allocate memory",
    "Failed to allocate",
    "can't start new thread",
    "bad_alloc",
    "out of memory",
    "half of the device's memory",
)


def release_memory() -> None:
    gc.collect()
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)  # else pages freed earlier are reused and look free


def growth_during(function: Callable[[], object], size_now: Callable[[], int]) -> int:
    """How far a size rises above its start during one call, sampled every millisecond."""
    sizes, done = [size_now()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            sizes.append(size_now())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = function()
        sizes.append(size_now())
        del result
    finally:
        done.set()
        watcher.join()
    return max(sizes) - sizes[0]


def used_outside_torch(device: Device) -> int:
    """Bytes of a GPU that torch's allocator does not hold, such as DGL's and Warp's own buffers."""
    reserved = torch.cuda.memory_reserved(device)
    free, total = torch.cuda.mem_get_info(device)
    return total - free - max(reserved, torch.cuda.memory_reserved(device))  # torch may have been busy in between


def peak_memory(function: Callable[[], object], device: Device = "cpu") -> int:
    """Bytes that one call needs on top of what is in use. On the CPU, that is the growth of the process's resident
    size. On CUDA, it is torch's own count, plus the growth of all else that is on the GPU."""
    if torch.device(device).type != "cuda":
        release_memory()
        process = psutil.Process()
        return growth_during(function, lambda: process.memory_info().rss)
    gpu = torch.device(device)
    gpu = torch.device("cuda", torch.cuda.current_device()) if gpu.index is None else gpu  # each thread has its own
    torch.cuda.synchronize(gpu)  # at which Warp gives back the memory that it has freed
    torch.cuda.reset_peak_memory_stats(gpu)
    before = torch.cuda.memory_allocated(gpu)
    outside = growth_during(function, lambda: used_outside_torch(gpu))
    return torch.cuda.max_memory_allocated(gpu) - before + outside


def available_memory() -> int:
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if there is one
        available = min(
            available, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss
        )
    return int(available)


@contextlib.contextmanager
def data_limit(limit: int | None) -> Iterator[None]:
    """Linux refuses to grow the process's writable memory past `limit` bytes. `None` allows all that it may have."""
    if sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if limit is None:
        limit = hard
    elif soft != resource.RLIM_INFINITY:
        limit = min(limit, soft)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def memory_cap(device: Device, budget: float | None) -> contextlib.AbstractContextManager[None]:
    """Linux grants allocations that it cannot back, then kills the process. Under this cap they raise.

    The cap stops a function that is far over its budget. `fits_in` finds one that is a little over.
    """
    if sys.platform != "linux" or torch.device(device).type != "cpu":
        return contextlib.nullcontext()
    # Start torch's threads, since OpenMP ends the process if it cannot. `expand` takes nothing from the budget.
    torch.ones(1).expand(2**18).sum()
    room = min(0.9 * available_memory(), (budget or math.inf) + HEADROOM)
    return data_limit(psutil.Process().memory_info().data + int(room))


@contextlib.contextmanager
def uncapped_setup() -> Iterator[None]:
    """Lift the cap while a first call compiles or imports, since neither recovers from running out of memory.

    Warp's compiler ends the process, and a package that is imported by half stays broken.
    """
    steps = [(sys.modules["importlib._bootstrap"], "_find_and_load")]  # every way to import leads here
    if warp := sys.modules.get("warp"):
        steps += [(warp, "launch"), (warp, "load_module")]
    with contextlib.ExitStack() as stack:
        for module, name in steps:
            stack.enter_context(mock.patch.object(module, name, data_limit(None)(getattr(module, name))))
        yield


def fits_in(budget: float, function: Callable[[], object]) -> bool:
    """A first call that goes over may only have compiled or imported something, so it gets a second try."""

    def capped() -> object:  # each try gets a fresh cap, and the thread that watches it starts outside
        with memory_cap("cpu", budget):
            return function()

    np.ones((512, 512)) @ np.ones((512, 512))  # OpenBLAS ends the process if it cannot get its buffers
    with uncapped_setup():
        return peak_memory(capped) <= budget or peak_memory(capped) <= budget


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(sign in str(error) for sign in REFUSALS)
