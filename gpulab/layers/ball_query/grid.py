"""Points in a cell list, which serves a ball that keeps its size."""

from types import SimpleNamespace
from typing import Any

import torch
import warp as wp

from gpulab.layers.search.cells import CellList, size_cells, sort_into_cells, sort_key
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.launch import launch
from gpulab.layers.search.masks import LANES
from gpulab.layers.search.packs import load, store_in_pack
from gpulab.layers.search.structs import Struct

Integers: Any = wp.array[wp.int64]


@wp.func
def system_in(grid: Any, batch: Integers, row: int) -> wp.int64:
    return load(batch, row) if grid.cells.batched else wp.int64(0)


@per_precision
def grid_kernels(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)

    @wp.struct
    class Grid:
        cells_per_length: wp.float64
        cells: CellList
        packs: wp.array[wp.types.matrix((3, LANES), real)]
        keys: wp.array[wp.int64]  # sorted

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def key_points(first: int, grid: Grid, points: wp.array[vec3], batch: Integers, keys: Integers) -> None:
        """A thread for each point or query: find its bucket."""
        row = first + wp.tid()
        keys[row] = sort_key(grid.cells, wp.vec3d(points[row]), grid.cells_per_length, system_in(grid, batch, row), row)

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def pack_points(first: int, grid: Grid, points: wp.array[vec3], batch: Integers) -> None:
        """A thread for each slot: fetch its point."""
        slot = first + wp.tid()
        row = int(grid.keys[slot])
        store_in_pack(grid.packs, slot, points[row])
        if grid.cells.batched:
            grid.cells.systems[slot // LANES][slot % LANES] = batch[row]

    return SimpleNamespace(Grid=Grid, key=key_points, pack=pack_points)


def keys_of(grid: Struct, points: torch.Tensor, batch: torch.Tensor | None) -> torch.Tensor:
    keys, kernel = points.new_empty(len(points), dtype=torch.int64), grid_kernels(points.dtype).key
    launch(kernel, len(points), points.device, grid=grid, points=points, batch=batch, keys=keys)
    return keys


def build_grid(points: torch.Tensor, batch: torch.Tensor | None, cell_width: float) -> Struct:
    kernels, packs = grid_kernels(points.dtype), points.new_empty(len(points) // LANES + 1, 3, LANES)
    grid = Struct(kernels.Grid(), cells_per_length=1 / cell_width, packs=packs)
    size_cells(grid.cells, points, batched=batch is not None)
    grid.keys = sort_into_cells(grid.cells, keys_of(grid, points, batch))
    launch(kernels.pack, len(points), points.device, grid=grid, points=points, batch=batch)
    return grid
