"""How large a result may be. A larger one is refused, since the system might end the process without a word."""

import functools
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from gpulab.layers.search.devices import is_gpu

OWN_GROUPS, ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
ALWAYS_FITS = 2**22  # bytes. For a smaller result, asking Linux would add noticeably to the search's time.


class ResultTooLargeError(ValueError, MemoryError):
    """The arguments are at fault, and yet a benchmark should count it as running out of memory."""


def container_limits() -> Iterator[int]:
    """Containers and batch jobs are Linux's control groups. The limit of each group above ours binds us too."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controller else "memory.max"  # version 1, and version 2
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            file = ALL_GROUPS / controller / folder / name
            if os.access(file, os.R_OK) and (limit := file.read_text().strip()) != "max":
                yield int(limit)


def room_under_ulimits() -> Iterator[int]:
    """`ulimit -v` and `ulimit -d` count what is mapped, and torch's libraries alone map gigabytes."""
    if sys.platform != "linux":
        return
    import resource

    for kind, column in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            mapped_pages = int(Path("/proc/self/statm").read_text().split()[column])
            yield max(0, limit - mapped_pages * mmap.PAGESIZE)


@functools.cache
def device_memory(device: torch.device) -> int:
    if is_gpu(device):
        return torch.cuda.get_device_properties(device).total_memory
    machine = mmap.PAGESIZE * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**34
    return min([machine, *container_limits()])


def memory_limit(device: torch.device) -> tuple[int, str]:
    """The bytes that one result may take now, and why."""
    owner = "GPU's" if is_gpu(device) else "machine's or container's"
    limits = [(device_memory(device) // 2, f"half of the {owner} memory")]
    if not is_gpu(device):
        limits += [(room * 9 // 10, "nine tenths of what ulimit leaves") for room in room_under_ulimits()]
    return min(limits)


def fits(size: int, device: torch.device) -> bool:
    return size <= ALWAYS_FITS or size <= memory_limit(device)[0]


def too_large(cause: str, size: float, device: torch.device) -> ResultTooLargeError:
    limit, reason = memory_limit(device)
    return ResultTooLargeError(f"{cause} needs {size / 1e9:,.2f} GB, over the limit of {limit / 1e9:,.2f} GB: {reason}")
