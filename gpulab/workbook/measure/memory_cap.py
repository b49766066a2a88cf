"""Turn running out of memory into an exception, where Linux would end the process."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator

import psutil
import torch

from gpulab.layers.search.memory import container_limits
from gpulab.workbook.measure.machine import Device

# Bytes that the cap allows beyond a budget: for compilers and libraries' buffers, and for threads' stacks.
HEADROOM = 2**29 + 2**25 * (os.cpu_count() or 1)


def available_memory() -> int:
    in_use = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - in_use for limit in container_limits())])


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
