"""Measure the most memory that a call holds at any moment."""

import threading
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from gpulab.workbook.measure.heap import release_memory
from gpulab.workbook.measure.machine import Device, is_gpu

STATUS, CLEAR_REFS = Path("/proc/self/status"), Path("/proc/self/clear_refs")
SLACK = 2**22  # bytes by which a fresh mark may lie above the size, since Linux counts pages in batches
PEAKS_SO_FAR: dict[object, int] = {}  # of the measurements under way, since one may run inside another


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


def resident(kind: str) -> int:
    """The present size is "VmRSS", of which "RssFile" is pages of files, such as libraries. "VmHWM" is the
    largest size since the mark was reset. Linux keeps that mark, so it misses no moment."""
    return 1024 * int(STATUS.read_bytes().partition(f"{kind}:".encode())[2].split()[0])


def reset_high_water_mark() -> bool:
    """Returns False on a system that has none, or that refuses or ignores the request, as a sandbox may."""
    try:
        for measurement, peak in list(PEAKS_SO_FAR.items()):
            PEAKS_SO_FAR[measurement] = max(peak, resident("VmHWM"))
        CLEAR_REFS.write_text("5")
        return resident("VmHWM") - resident("VmRSS") < SLACK and resident("RssFile") > 0
    except (OSError, IndexError):
        return False


def marked_growth(function: Callable[[], object]) -> int:
    """Linux may take back pages of files at any time, which would hide as much growth. So they are added."""
    measurement, files = object(), resident("RssFile")
    before = PEAKS_SO_FAR[measurement] = resident("VmHWM")
    try:
        function()
        taken_back = max(files - resident("RssFile"), 0)
        return max(PEAKS_SO_FAR[measurement], resident("VmHWM")) - before + taken_back
    finally:
        del PEAKS_SO_FAR[measurement]


def sampled_growth(function: Callable[[], object]) -> int:
    """No sample is taken while Python or NumPy holds the interpreter's lock, so their memory is also traced."""
    process, was_tracing = psutil.Process(), tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        sampled = growth_during(function, lambda: process.memory_info().rss - tracemalloc.get_tracemalloc_memory())
        return max(sampled, tracemalloc.get_traced_memory()[1] - before)
    finally:
        if not was_tracing:
            tracemalloc.stop()


def used_outside_torch(device: Device) -> int:
    """Bytes of a GPU that torch's allocator does not hold, such as DGL's and Warp's own buffers."""
    reserved = torch.cuda.memory_reserved(device)
    free, total = torch.cuda.mem_get_info(device)
    return total - free - max(reserved, torch.cuda.memory_reserved(device))  # torch may have been busy in between


def peak_memory(function: Callable[[], object], device: Device = "cpu") -> int:
    """Bytes that one call needs on top of what is in use. On the CPU, that is the growth of the process's resident
    size. On CUDA, it is torch's own count, plus the growth of all else that is on the GPU."""
    if not is_gpu(device):
        release_memory()
        return marked_growth(function) if reset_high_water_mark() else sampled_growth(function)
    gpu = torch.device(device)
    gpu = torch.device("cuda", torch.cuda.current_device()) if gpu.index is None else gpu  # each thread has its own
    torch.cuda.synchronize(gpu)  # at which Warp gives back the memory that it has freed
    torch.cuda.reset_peak_memory_stats(gpu)
    before = torch.cuda.memory_allocated(gpu)
    outside = growth_during(function, lambda: used_outside_torch(gpu))
    return torch.cuda.max_memory_allocated(gpu) - before + outside
