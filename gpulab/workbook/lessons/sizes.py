"""How large the lessons' timed problems are. On a CPU's sizes, a GPU would spend nearly all its time on launches."""

import math
import os
from typing import NamedTuple

import torch

from gpulab.workbook.measure.machine import Device

USABLE = 0.8  # of the free memory. The rest is for what earlier cells hold, and for the allocator's gaps.


class Sizes(NamedTuple):
    """The defaults are for a CPU, on which each lesson should take about a minute."""

    # Lessons 0 and 2
    matrix_side: int = 2048
    array_values: int = 2**24
    grid_side: int = 2048
    # Lesson 3
    profiled_queries: int = 500
    ladder_points: int = 12_000
    most_points: int = 120_000
    most_dense_points: int = 6400
    # Lesson 4
    protein_copies: int = 1
    box_side: int = 30
    # Lesson 5
    norm_rows: int = 100_000
    # Lesson 6
    block_nodes: int = 8000
    profiled_nodes: int = 2500
    fig_10_nodes: tuple[int, ...] = (3000,)  # each size is compiled anew
    fig_10_blocks: int = 3
    # Lesson 7
    scan_points: int = 3000
    # Lesson 8
    cut_nodes: int = 50_000
    # Lesson 9
    probes_per_side: int = 100


def sizes_within(free_bytes: float) -> Sizes:
    """Each should keep an H100 busy, or is the published size, unless a smaller one is all that fits."""

    def fitting(wanted: int, bytes_each: float, power: int = 1, least: int = 1) -> int:
        """For a problem that takes `bytes_each * size**power` bytes. It is rounded down to two digits."""
        size = int((USABLE * free_bytes / bytes_each) ** (1 / power))
        step = 10 ** max(len(str(size)) - 2, 0)
        return max(min(wanted, size // step * step), least)

    fig_10_nodes = fitting(200_000, 250_000, least=100)
    return Sizes(
        matrix_side=fitting(8192, 16, power=2),
        array_values=fitting(2**28, 32),
        grid_side=fitting(8192, 32, power=2),
        profiled_queries=fitting(12_000, 200_000),
        ladder_points=fitting(500_000, 4000, least=12_000),
        most_points=fitting(2_000_000, 2000, least=12_000),
        most_dense_points=fitting(26_000, 12, power=2),
        protein_copies=fitting(64, 30e6),
        box_side=fitting(80, 0.3, power=6, least=30),  # the dense search holds every pair of the box's atoms
        norm_rows=fitting(1_200_000, 8000),
        block_nodes=fitting(200_000, 100_000),
        profiled_nodes=fitting(200_000, 120_000),
        fig_10_nodes=(fig_10_nodes // 4, fig_10_nodes // 2, fig_10_nodes),
        fig_10_blocks=fitting(15, 25e6),
        scan_points=fitting(30_000, 40, power=2),
        cut_nodes=fitting(1_000_000, 25_000, least=5000),
        probes_per_side=fitting(500, 50_000, power=2, least=50),
    )


def sizes_for(device: Device) -> Sizes:
    """`GPULAB_SIZES` overrides the choice: "cpu", or a number of free gigabytes to choose a GPU's sizes for."""
    choice = os.environ.get("GPULAB_SIZES", "").strip().lower()
    if choice == "cpu" or (not choice and torch.device(device).type != "cuda"):
        return Sizes()
    if not choice:
        # What torch holds counts as free, or running a lesson again would shrink its sizes.
        return sizes_within(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    try:
        gigabytes = float(choice)
    except ValueError:
        gigabytes = math.nan
    if not 0.05 <= gigabytes <= 10_000:
        raise ValueError(f'GPULAB_SIZES must be "cpu" or a number of gigabytes from 0.05 to 10000, got {choice!r}')
    return sizes_within(1e9 * gigabytes)
