"""The kernels that search a grid: for `select="any"`, `select="first"` and `ball_pairs`."""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.ball_query.balls import Found, balls_struct
from gpulab.layers.ball_query.grid import Integers, grid_kernels, system_in
from gpulab.layers.search.cells import Scan, next_pack, skip_rows_above, start_scan
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.masks import LANES, lanes_within, take_lane
from gpulab.layers.search.packs import load, load_wide, squared_distances, store
from gpulab.layers.search.tally import budget_of, charge, pairs_of


@wp.func
def sink_index(heap: Integers, size: int, hole: int, index: wp.int64) -> None:
    """Put `index` at or below `hole` in a heap that has its highest index on top."""
    while hole < size >> 1:  # always to the bottom, so that threads do not diverge
        left = 2 * hole + 1
        left_index, right_index = load(heap, left), load(heap, wp.min(left + 1, size - 1))
        child_index = wp.max(left_index, right_index)
        store(heap, hole, wp.max(child_index, index))
        index = wp.min(child_index, index)
        hole = left + int(right_index > left_index)
    store(heap, hole, index)


@wp.func
def heapify_indices(indices: Integers, count: int) -> None:
    for hole in range(count // 2 - 1, -1, -1):
        sink_index(indices, count, hole, load(indices, hole))


@wp.func
def sort_heap(heap: Integers, size: int) -> None:
    while size > 1:
        size -= 1
        index = load(heap, size)
        store(heap, size, load(heap, 0))
        sink_index(heap, size, 0, index)


@wp.func
def pad_row(indices: Integers, count: int) -> None:
    while count < indices.shape[0]:
        store(indices, count, wp.int64(-1))
        count += 1


@per_precision
def grid_searches(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    Grid: Any = grid_kernels(dtype).Grid
    Balls: Any = balls_struct(dtype)

    @wp.func
    def scan_ball(grid: Grid, balls: Balls, row: int) -> Scan:
        return start_scan(wp.vec3d(balls.centers[row]) * grid.cells_per_length, system_in(grid, balls.batch, row), True)

    @wp.func
    def hits_in(grid: Grid, scan: Scan, center: vec3, radius: real) -> int:
        return scan.lanes & lanes_within(squared_distances(load_wide(grid.packs, scan.pack), center), radius * radius)

    @wp.func
    def take_point(grid: Grid, scan: Scan, hits: wp.ref[int]) -> wp.int64:
        return wp.int64(int(load(grid.keys, LANES * scan.pack + take_lane(hits))))

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def find_any(first: int, grid: Grid, balls: Balls, out: Found) -> None:
        """A thread for each ball: keep the first points found, and stop at one too many."""
        row = int(balls.order[first + wp.tid()])
        center, scan, indices = load(balls.centers, row), scan_ball(grid, balls, row), out.indices[row]
        count, hits = wp.int32(0), wp.int32(0)
        while hits == 0 and next_pack(grid.cells, scan):
            hits = hits_in(grid, scan, center, balls.radius)
            while hits != 0 and count < indices.shape[0]:
                store(indices, count, take_point(grid, scan, hits))
                count += 1
        out.counts[row] = wp.int64(count)
        out.truncated[row] = hits != 0
        pad_row(indices, count)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def find_first(first: int, grid: Grid, balls: Balls, out: Found) -> None:
        """A thread for each ball: keep the lowest indices. Once its row overflows, it is a heap."""
        row = int(balls.order[first + wp.tid()])
        center, scan, indices = load(balls.centers, row), scan_ball(grid, balls, row), out.indices[row]
        count, truncated = wp.int32(0), wp.bool(False)
        while next_pack(grid.cells, scan):
            hits = hits_in(grid, scan, center, balls.radius)
            while hits != 0 and count < indices.shape[0]:
                store(indices, count, take_point(grid, scan, hits))
                count += 1
            if hits != 0 and not truncated:
                heapify_indices(indices, count)
                truncated = True
            while hits != 0:
                index = take_point(grid, scan, hits)
                if index < load(indices, 0):
                    sink_index(indices, count, 0, index)
            if truncated:
                skip_rows_above(grid.cells, scan, grid.keys, int(load(indices, 0)))
        if not truncated:
            heapify_indices(indices, count)
        sort_heap(indices, count)
        out.counts[row] = wp.int64(count)
        out.truncated[row] = truncated
        pad_row(indices, count)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def count_all(first: int, grid: Grid, balls: Balls, tally: Integers) -> None:
        """A thread for each ball: count its points."""
        row = int(balls.order[first + wp.tid()])
        center, scan, count = load(balls.centers, row), scan_ball(grid, balls, row), wp.int64(-1)
        if budget_of(tally) >= 0:
            count = wp.int64(0)
            while next_pack(grid.cells, scan):
                count += wp.int64(wp.bit_count(hits_in(grid, scan, center, balls.radius)))
        tally[row] = count
        charge(tally, count)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def list_all(first: int, grid: Grid, balls: Balls, tally: Integers, queries: Integers, points: Integers) -> None:
        """A thread for each ball: write its pairs."""
        row = int(balls.order[first + wp.tid()])
        center, scan = load(balls.centers, row), scan_ball(grid, balls, row)
        pair, end = pairs_of(tally, row)
        while pair < end and next_pack(grid.cells, scan):
            hits = hits_in(grid, scan, center, balls.radius)
            while hits != 0:
                store(queries, pair, wp.int64(row))
                store(points, pair, take_point(grid, scan, hits))
                pair += 1

    return SimpleNamespace(any=find_any, first=find_first, count=count_all, list=list_all)
