"""Measure peak memory, and turn running out of it into an exception."""

import contextlib
import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch

from gpulab.workbook.measure.machine import Device


def release_memory() -> None:
    gc.collect()
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)  # else pages freed earlier are reused and look free


def peak_memory(function: Callable[[], object], device: Device = "cpu") -> int:
    """Bytes that one call needs on top of what is in use: torch's own count on CUDA, and the
    process's resident size, sampled every millisecond, on the CPU."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    release_memory()
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.001):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = function()
        sizes.append(process.memory_info().rss)
        del result
    finally:
        done.set()
        watcher.join()
    return max(sizes) - sizes[0]


def available_memory() -> int:
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if there is one
        available = min(
            available, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss
        )
    return int(available)


@contextlib.contextmanager
def memory_cap(device: Device, budget: float | None) -> Iterator[None]:
    """Linux grants allocations that it cannot back, then kills the process. Under this cap they raise."""
    if sys.platform != "linux" or torch.device(device).type != "cpu":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + int(min(0.9 * available_memory(), budget or float("inf")))
    resource.setrlimit(resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def is_out_of_memory(error: Exception) -> bool:
    signs = ("can't allocate memory", "bad_alloc", "out of memory", "half of the device's memory")
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(sign in str(error) for sign in signs)
