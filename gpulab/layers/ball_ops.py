"""The ball query as torch ops: which structure is searched, and the one host wait of a list of pairs."""

import math
from typing import Any

import torch
import warp as wp

from gpulab.layers.ball_cells import cell_kernels, sorted_keys
from gpulab.layers.ball_nearest import nearest_kernel
from gpulab.layers.balls import Found, new_balls
from gpulab.layers.point_index import built_once, grid_for, tree_for
from gpulab.layers.search.checks import MAX_ROWS, check_values
from gpulab.layers.search.cpu import allocate
from gpulab.layers.search.launch import OP_NAMESPACE, launch, on_cuda_path, set_fields
from gpulab.layers.search.tally import mean_count, memory_limit, new_tally, pair_limit, read_total, too_many_pairs
from gpulab.layers.search.tree import curve_order

SCANNED_PER_SLOT = 64  # for "first", scanning so many points costs about as much as sorting one into its slot


def check_clouds(points: torch.Tensor, points_batch: Any, queries: torch.Tensor, queries_batch: Any) -> None:
    built_once(points, "checked", lambda: check_values("points", points, "points_batch", points_batch))
    check_values("queries", queries, "queries_batch", queries_batch)


def check_sizes(points: torch.Tensor, queries: torch.Tensor) -> None:
    """Checked inside the ops, where a comparison cannot put a bound on a symbolic size."""
    for name, rows in (("points", points), ("queries", queries)):
        if len(rows) > MAX_ROWS:
            raise ValueError(f"{name} has {len(rows):,} rows, over the limit of {MAX_ROWS:,}")


def balls_on(grid: Any, queries: torch.Tensor, batch: Any, radius: float) -> Any:
    return new_balls(queries, batch, radius, grid.keys.shape[0], lambda: sorted_keys(grid, queries, batch))


def kernel_and_grid(
    points: torch.Tensor, batch: Any, radius: float, max_points: int, select: str, cloud_size: int
) -> tuple[wp.Kernel, Any]:
    kernels = cell_kernels(points.dtype)
    if select == "any":
        return kernels.any, grid_for(points, batch, radius)
    if cloud_size <= SCANNED_PER_SLOT * max_points:
        # One cell holds a whole cloud in the order of its indices, so the first points found are the lowest.
        return kernels.any, grid_for(points, batch, math.inf)
    return kernels.first, grid_for(points, batch, radius)


def search_balls(
    points: torch.Tensor,
    points_batch: torch.Tensor | None,
    queries: torch.Tensor,
    queries_batch: torch.Tensor | None,
    radius: float,
    max_points: int,
    select: str,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    check_sizes(points, queries)
    device, size = points.device, 8 * len(queries) * max_points
    if size > memory_limit(device):
        raise ValueError(
            f"max_points={max_points:,} for {len(queries):,} queries needs {size / 1e9:,.1f} GB, "
            f"over the limit of {memory_limit(device) / 1e9:,.1f} GB (half of the device's memory)"
        )
    # A dense batch's vectors come as (B, N), which tells how large a cloud is without a look at them.
    cloud_size = len(points) if points_batch is None else points_batch.shape[-1]
    if points_batch is not None and queries_batch is not None:
        points_batch, queries_batch = points_batch.flatten(), queries_batch.flatten()
    if not on_cuda_path(device):
        check_clouds(points, points_batch, queries, queries_batch)
    indices, counts, truncated = empty_results(points, points_batch, queries, queries_batch, radius, max_points, select)
    if len(points) == 0 or len(queries) == 0:
        return indices.fill_(-1), counts.zero_(), truncated.zero_()
    if select == "nearest":
        kernel, structure = nearest_kernel(points.dtype), {"tree": tree_for(points, points_batch, max_points)}
        finite_radius = min(radius, math.sqrt(torch.finfo(points.dtype).max) / 2)  # its square is finite too
        balls = new_balls(queries, queries_batch, finite_radius, len(points), lambda: curve_order(queries))
    else:
        kernel, grid = kernel_and_grid(points, points_batch, radius, max_points, select, cloud_size)
        structure, balls = {"grid": grid}, balls_on(grid, queries, queries_batch, radius)
    out = set_fields(Found(), indices=wp.from_torch(indices), counts=counts, truncated=truncated)
    launch(kernel, len(queries), device, searching=True, **structure, balls=balls, out=out)
    if select == "nearest" and radius == math.inf:
        second_pass = nearest_kernel(points.dtype, unbounded=True)
        launch(second_pass, len(queries), device, searching=True, **structure, balls=balls, out=out)
    return indices, counts, truncated


def empty_results(points: Any, _: Any, queries: torch.Tensor, *options: Any) -> tuple[torch.Tensor, ...]:
    count, max_points = queries.shape[0], options[2]
    layouts = ((count, max_points), torch.int64), ((count,), torch.int64), ((count,), torch.bool)
    return tuple(allocate(shape, dtype, queries.device) for shape, dtype in layouts)


ball_query_op = torch.library.custom_op(f"{OP_NAMESPACE}::ball_query", search_balls, mutates_args=())
ball_query_op.register_fake(empty_results)
# A `PointIndex` keeps what its search builds. The tag makes the compiler run that search between its CUDA graphs,
# whose memory nothing may keep.
indexed_query_op = torch.library.custom_op(
    f"{OP_NAMESPACE}::indexed_ball_query", search_balls, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
indexed_query_op.register_fake(empty_results)


@torch.library.custom_op(f"{OP_NAMESPACE}::ball_pairs", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def ball_pairs_op(
    points: torch.Tensor,
    points_batch: torch.Tensor | None,
    queries: torch.Tensor,
    queries_batch: torch.Tensor | None,
    radius: float,
) -> torch.Tensor:
    check_sizes(points, queries)
    device, kernels, limit = points.device, cell_kernels(points.dtype), pair_limit(16, points.device)
    if len(points) == 0 or len(queries) == 0:
        check_clouds(points, points_batch, queries, queries_batch)
        return points.new_empty(2, 0, dtype=torch.int64)
    tally = new_tally(len(queries), limit, device)
    if on_cuda_path(device):
        for values in (points, points_batch, queries, queries_batch):
            if values is not None:
                tally[-1:].masked_fill_(~(values.isfinite() if values.is_floating_point() else values >= 0).all(), -1)
    else:
        check_clouds(points, points_batch, queries, queries_batch)
    grid = grid_for(points, points_batch, radius)
    search = {"searching": True, "grid": grid, "balls": balls_on(grid, queries, queries_batch, radius), "tally": tally}
    launch(kernels.count, len(queries), device, **search)
    tally[:-1].cumsum_(0)
    if (total := read_total(tally, limit)) is None:
        check_clouds(points, points_batch, queries, queries_batch)
        raise too_many_pairs(f"radius={radius:g}", mean_count(tally) * len(queries), 16, device)
    pairs = allocate((2, total), torch.int64, device)
    launch(kernels.list, len(queries), device, **search, queries=pairs[0], points=pairs[1])
    return pairs


@ball_pairs_op.register_fake
def ball_pairs_shape(points: torch.Tensor, *rest: Any) -> torch.Tensor:
    return points.new_empty(2, torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
