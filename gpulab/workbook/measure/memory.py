"""Hold a call to a budget of memory, and turn running out of memory into an exception."""

import contextlib
import errno
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np
import psutil
import torch

from gpulab.layers.search.memory import container_limits
from gpulab.workbook.measure.machine import Device
from gpulab.workbook.measure.peak import peak_memory

# Bytes that the cap allows beyond a budget: for compilers and libraries' buffers, and for threads' stacks.
HEADROOM = 2**29 + 2**25 * (os.cpu_count() or 1)
# What libraries say when they have no type of error for it. Anything can be allocated, so a loose word will not do.
REFUSALS = (
    r"DefaultCPUAllocator: (can't allocate|not enough) memory",  # torch
    r"\bCUDA\b.{0,20}\bout of memory|CUBLAS_STATUS_ALLOC_FAILED",  # the driver, through torch, Warp, Triton or DGL
    r"Failed to allocate [\d,]+ bytes",  # Warp
    r"could not allocate memory|failed to allocate memory$",  # vesin
    r"std::bad_alloc|Cannot allocate memory",  # C++ and C
    r"^can't start new thread$",  # no room for its stack
)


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


def fits_in(budget: float, function: Callable[[], object], device: Device) -> bool:
    """A first call that goes over may only have compiled or imported something, so it gets a second try."""

    def capped() -> object:  # each try gets a fresh cap, and any thread that watches it starts outside
        with memory_cap(device, budget):
            return function()

    np.ones((512, 512)) @ np.ones((512, 512))  # OpenBLAS ends the process if it cannot get its buffers
    with uncapped_setup():
        return peak_memory(capped, device) <= budget or peak_memory(capped, device) <= budget


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    return any(re.search(refusal, str(error)) for refusal in REFUSALS)
