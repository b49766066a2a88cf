"""Share a CPU launch among as many cores as torch uses. Warp itself would run it on one."""

import concurrent.futures
import contextlib
import functools
import math
import os
from collections.abc import Callable

import torch
import warp as wp


@functools.cache
def helper_thread(process_id: int, number: int) -> concurrent.futures.Executor:
    """Threads do not survive a fork, so each process has its own."""
    return concurrent.futures.ThreadPoolExecutor(1, "gpulab")


def run_in_slices(record: Callable[[], wp.Launch], threads: int, least_slice: int) -> None:
    """Each core gets a launch from `record`, and runs it on one slice of the threads after another."""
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
