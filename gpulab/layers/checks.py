"""Argument checks and size limits that the searches share."""

import functools
import numbers
import os
from typing import Any

import numpy as np
import torch
import warp as wp

from gpulab.layers.device import on_cuda_path
from gpulab.layers.launch import allocate, quick

MAX_ROWS = 2**31 - 256  # kernels count points and pairs in 32 bits
GAVE_UP = MAX_ROWS + 1  # the count of a row that was not counted: too many for any list
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check_tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {dtypes}, got {value.dtype}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if value.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{name} must be on the CPU or on CUDA, got {value.device}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other inputs, got {value.device}")


def check_batch(name: str, batch: Any, coordinates: torch.Tensor) -> torch.Tensor:
    check_tensor(name, batch, INTEGERS, coordinates.device)
    if batch.shape != coordinates.shape[:1]:
        raise ValueError(f"{name} must have shape ({len(coordinates)},), got {tuple(batch.shape)}")
    return batch.long()


def check_length(name: str, value: Any, dtype: torch.dtype = torch.float64, allow_zero: bool = True) -> float:
    """A length whose square neither overflows nor vanishes in the search's precision."""
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    largest = 1e150 if dtype == torch.float64 else 1e18
    if not ((allow_zero and value == 0) or 1 / largest <= float(value) <= largest):
        zero = "0 or " if allow_zero else ""
        raise ValueError(f"{name} must be {zero}from {1 / largest:g} to {largest:g} for {dtype}, got {value}")
    return float(value)


def check_count(name: str, value: Any, least: int, most: int = MAX_ROWS) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most:,}, got {value}")
    return int(value)


def all_finite(values: torch.Tensor) -> bool:
    return bool((values.isfinite() if on_cuda_path(values) else np.isfinite(quick(values))).all())


def check_values(name: str, coordinates: torch.Tensor, batch_name: str, batch: torch.Tensor | None) -> None:
    """The checks that read the data, and so make a CUDA device wait."""
    if not all_finite(coordinates):
        row = int((~coordinates.isfinite()).nonzero()[0, 0])
        raise ValueError(f"{name} must be finite, got {coordinates[row].tolist()} in row {row}")
    if batch is not None and len(batch) and (lowest := int(quick(batch).min())) < 0:
        raise ValueError(f"{batch_name} must not be negative, got {lowest}")


def search_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def in_search_dtype(values: torch.Tensor) -> torch.Tensor:
    return values if values.dtype == search_dtype(values.dtype) else values.float()


@functools.cache
def memory_limit(device: torch.device) -> int:
    """Bytes that one result may take: half of the device's memory."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 2
    if not hasattr(os, "sysconf"):
        return 2**33
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2


def pair_limit(pair_bytes: int, device: torch.device) -> int:
    return min(MAX_ROWS, memory_limit(device) // pair_bytes)


@wp.func
def record_count(counts: wp.array[wp.int64], row: int, count: wp.int64):
    """Store a row's count, and spend it from the budget in `counts[0]`. Threads that find the budget
    spent store GAVE_UP and stop, so refusing a hopeless search is quick. A CPU thread's update may be
    lost, which only delays that."""
    counts[row + 1] = count
    if count > wp.int64(256):  # keeps ordinary searches off the atomic
        wp.atomic_sub(counts, 0, count)


def fill_first(counts: torch.Tensor, value: int) -> None:
    if on_cuda_path(counts):
        counts[:1].fill_(value)  # an assignment calls `.item()` on the value, which a profile takes for a host wait
    else:
        quick(counts)[0] = value


def new_counts(rows: int, budget: int, device: torch.device) -> torch.Tensor:
    """Room for a count per row, behind the budget of pairs."""
    counts = allocate((rows + 1,), torch.int64, device)
    fill_first(counts, budget)
    return counts


def running_sum(counts: torch.Tensor) -> Any:
    """Turn a budget and the counts into each row's start, in place. Returns the total, on the device."""
    fill_first(counts, 0)
    values = quick(counts)
    return (values.cumsum_(0) if on_cuda_path(counts) else values.cumsum(out=values))[-1]


def total_pairs(counts: torch.Tensor, pair_bytes: int, cause: str) -> int:
    """`running_sum`, then read the total. Refuses a result that cannot fit."""
    total = int(running_sum(counts))
    if total > pair_limit(pair_bytes, counts.device):
        rows = counts.diff()
        about = float(rows[rows != GAVE_UP].double().mean()) * len(rows)
        refuse_pairs(total, about, pair_bytes, cause, counts.device)
    return total


def refuse_pairs(least: float, about: float, pair_bytes: int, cause: str, device: torch.device) -> None:
    if least > (limit := pair_limit(pair_bytes, device)):
        raise ValueError(
            f"{cause} gives about {about:.3g} pairs ({about * pair_bytes / 1e9:,.1f} GB), over the limit of "
            f"{limit:,} pairs (half of the device's memory, and under 2**31). Is it in the right unit?"
        )
