"""A list of pairs is counted before it is written, in a tally: a count for each row, and then a budget.

The budget is how many pairs may still be found. Once it is below zero, threads give up and count -1, so a list that
could never fit is refused quickly. Bad input spends the budget too, so that one host wait reports everything.
"""

import functools
import os

import torch
import warp as wp

from gpulab.layers.search.checks import MAX_ROWS
from gpulab.layers.search.packs import load

LONG_ROW = 256  # only longer rows are charged to the budget, which keeps ordinary searches off its atomic


@wp.func
def budget_of(tally: wp.array[wp.int64]) -> wp.int64:
    return load(tally, tally.shape[0] - 1)


@wp.func
def charge(tally: wp.array[wp.int64], pairs: wp.int64):
    if pairs > LONG_ROW:
        wp.atomic_sub(tally, tally.shape[0] - 1, pairs)  # a CPU thread's update may be lost, which only delays the end


@wp.func
def give_up(tally: wp.array[wp.int64]):
    wp.atomic_min(tally, tally.shape[0] - 1, wp.int64(-1))


@wp.func
def pairs_of(tally: wp.array[wp.int64], row: int) -> tuple[int, int]:
    """Once the counts have become their running sum: where a row's pairs start and end."""
    return int(tally[row - 1]) if row > 0 else 0, int(tally[row])


@functools.cache
def memory_limit(device: torch.device) -> int:
    """Bytes that one result may take: half of the device's memory."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 2
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2 if hasattr(os, "sysconf") else 2**33


def pair_limit(bytes_each: int, device: torch.device) -> int:
    return min(MAX_ROWS, memory_limit(device) // bytes_each)


def new_tally(rows: int, budget: int, device: torch.device) -> torch.Tensor:
    tally = torch.empty(rows + 1, dtype=torch.int64, device=device)
    tally[-1:].fill_(budget)
    return tally


def read_total(tally: torch.Tensor, limit: int) -> int | None:
    """The one host wait. Returns None if the search gave up, or its total is over the limit."""
    total, budget = tally[-2:].tolist()
    return total if budget >= 0 and total <= limit else None


def mean_count(tally: torch.Tensor) -> float:
    """Of the rows that were counted, from the running sum. NaN if none was."""
    counts = tally[:-1].diff(prepend=tally.new_zeros(1))
    return float(counts[counts >= 0].double().mean())


def too_many_pairs(cause: str, about: float, bytes_each: int, device: torch.device) -> ValueError:
    return ValueError(
        f"{cause} gives about {about:.3g} pairs ({about * bytes_each / 1e9:,.1f} GB), over the limit of "
        f"{pair_limit(bytes_each, device):,} pairs (half of the device's memory, and under 2**31). Check its unit."
    )
