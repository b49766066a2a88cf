"""What a CPU needs beyond the kernels: threads to share a launch, and memory that is quick to fill."""

import concurrent.futures
import contextlib
import ctypes
import functools
import math
import mmap
import os
from collections.abc import Callable

import torch
import warp as wp


@functools.cache
def helper_thread(process_id: int, number: int) -> concurrent.futures.Executor:
    """Threads do not survive a fork, so each process has its own."""
    return concurrent.futures.ThreadPoolExecutor(1, "gpulab")


def run_in_slices(record: Callable[[], wp.Launch], threads: int, least_slice: int) -> None:
    """Share out a launch's threads among as many cores as torch uses. Each core gets a launch from `record`."""
    workers = min(torch.get_num_threads(), threads // least_slice)
    # Several slices a worker even out dense and empty regions, and let an interrupt through.
    step = max(least_slice, math.ceil(threads / (16 * workers)))
    firsts, launches, helpers = iter(range(0, threads, step)), [record() for _ in range(workers)], []

    def work(launch: wp.Launch) -> None:
        for first in firsts:
            launch.set_param_at_index(0, first)
            launch.set_dim(min(step, threads - first))
            launch.launch()

    try:
        with contextlib.suppress(RuntimeError):  # no new threads, as at exit: the caller does it all
            for number in range(1, workers):
                helpers.append(helper_thread(os.getpid(), number).submit(work, launches[number]))
        work(launches[0])
    finally:
        list(firsts)  # after an error or an interrupt, the helpers find nothing more to do
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@functools.cache
def reuse_freed_pages() -> None:
    """glibc keeps twice the largest block that it has seen freed, up to 64 MB, and gives the rest back. A
    result of several arrays would pay for fresh pages at every call, which doubles a search's time."""
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, but a large CPU tensor asks Linux for huge pages, which fill faster."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.nbytes >= 2**20 and hasattr(mmap, "MADV_HUGEPAGE"):
        reuse_freed_pages()
        first_page = ctypes.c_void_p(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.pythonapi.madvise(first_page, ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor
