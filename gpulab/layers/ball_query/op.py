"""The ball query as torch ops: which structure is searched, and the one host wait of a list of pairs."""

import functools
import math
from typing import Any

import torch
import warp as wp

from gpulab.layers.ball_query.balls import Found, new_balls
from gpulab.layers.ball_query.build import Rows, Structures, as_rows, check_rows
from gpulab.layers.ball_query.find_in_grid import grid_searches
from gpulab.layers.ball_query.find_in_tree import nearest_kernel
from gpulab.layers.ball_query.grid import keys_of
from gpulab.layers.ball_query.keeper import structures_of
from gpulab.layers.ball_query.parse import Cloud
from gpulab.layers.ball_query.tree import curve_order
from gpulab.layers.search.checks import MAX_ROWS
from gpulab.layers.search.devices import path_for
from gpulab.layers.search.launch import OP_NAMESPACE, launch
from gpulab.layers.search.memory import fits, too_large
from gpulab.layers.search.pages import allocate
from gpulab.layers.search.structs import Struct
from gpulab.layers.search.tally import mean_count, new_tally, pair_budget, read_total, too_many_pairs

SCANNED_PER_SLOT = 64  # for "first", scanning so many points costs about as much as sorting one into its slot
INDEX_BYTES = 8


def check_sizes(points: torch.Tensor, queries: torch.Tensor) -> None:
    """Checked inside the ops, where a comparison cannot put a bound on a symbolic size."""
    for name, given in (("points", points), ("queries", queries)):
        if (rows := given.shape[:-1].numel()) > MAX_ROWS:
            raise ValueError(f"{name} has {rows:,} rows, over the limit of {MAX_ROWS:,}")


def check_slots(queries: torch.Tensor, max_points: int, bytes_each: int) -> None:
    count = queries.shape[:-1].numel()
    if not fits(size := count * max_points * bytes_each, queries.device):
        raise too_large(f"max_points={max_points:,} for {count:,} queries", size, queries.device)


def balls_on(grid: Struct, probes: Rows, radius: float) -> Struct:
    (centers, batch, _), path = probes, path_for(probes.coordinates.device)
    return new_balls(centers, batch, radius, len(grid.keys), lambda: path.sort_keys(keys_of(grid, centers, batch)))


def kernel_and_grid(structures: Structures, radius: float, max_points: int, select: str) -> tuple[wp.Kernel, Struct]:
    kernels = grid_searches(structures.rows.coordinates.dtype)
    if select == "any":
        return kernels.any, structures.grid_for(radius)
    if structures.rows.cloud_size <= SCANNED_PER_SLOT * max_points:
        # One cell holds a whole cloud in the order of its indices, so the first points found are the lowest.
        return kernels.any, structures.grid_for(math.inf)
    return kernels.first, structures.grid_for(radius)


def search_balls(
    points: torch.Tensor,
    points_batch: torch.Tensor | None,
    points_lengths: torch.Tensor | None,
    queries: torch.Tensor,
    queries_batch: torch.Tensor | None,
    queries_lengths: torch.Tensor | None,
    radius: float,
    max_points: int,
    select: str,
    handle: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The results have a row for each query. Their indices count through all the clouds of a dense batch."""
    check_sizes(points, queries)
    check_slots(queries, max_points, INDEX_BYTES)
    structures = structures_of(Cloud(points, points_batch, points_lengths), handle)
    probes = as_rows("queries", Cloud(queries, queries_batch, queries_lengths))
    centers, point_count, device = probes.coordinates, len(structures.rows.coordinates), points.device
    may_wait = not path_for(device).reading_waits
    structures.check_once(may_wait)
    check_rows("queries", probes, may_wait)

    indices, counts, truncated = empty_results(len(centers), max_points, device)
    if point_count == 0 or len(centers) == 0:
        return indices.fill_(-1), counts.zero_(), truncated.zero_()
    out = Struct(Found(), counts=counts, truncated=truncated)
    # It has two axes, where `Struct` would make rows of vectors. `wp.from_torch` would let the launch keep the tensor.
    out.indices = wp.array(ptr=indices.data_ptr(), dtype=wp.int64, shape=indices.shape, device=str(device))
    run = functools.partial(launch, threads=len(centers), device=device, searching=True, out=out)
    if select == "nearest":
        tree = structures.tree_for(max_points)
        finite_radius = min(radius, math.sqrt(torch.finfo(centers.dtype).max) / 2)  # its square is finite too
        balls = new_balls(centers, probes.batch, finite_radius, point_count, lambda: curve_order(centers))
        run(nearest_kernel(centers.dtype), tree=tree, balls=balls)
        if radius == math.inf:
            run(nearest_kernel(centers.dtype, unbounded=True), tree=tree, balls=balls)
    else:
        kernel, grid = kernel_and_grid(structures, radius, max_points, select)
        run(kernel, grid=grid, balls=balls_on(grid, probes, radius))
    return indices, counts, truncated


def empty_results(count: int, max_points: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    layouts = ((count, max_points), torch.int64), ((count,), torch.int64), ((count,), torch.bool)
    return tuple(allocate(shape, dtype, device) for shape, dtype in layouts)


def ball_query_shapes(*arguments: Any) -> tuple[torch.Tensor, ...]:
    queries, max_points = arguments[3], arguments[7]
    return empty_results(math.prod(queries.shape[:-1]), max_points, queries.device)


ball_query_op = torch.library.custom_op(f"{OP_NAMESPACE}::ball_query", search_balls, mutates_args=())
ball_query_op.register_fake(ball_query_shapes)
# A `PointIndex` keeps what its search builds. The tag makes the compiler run that search between its CUDA graphs,
# whose memory nothing may keep.
indexed_query_op = torch.library.custom_op(
    f"{OP_NAMESPACE}::indexed_ball_query", search_balls, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
indexed_query_op.register_fake(ball_query_shapes)


@torch.library.custom_op(f"{OP_NAMESPACE}::ball_pairs", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def ball_pairs_op(
    points: torch.Tensor,
    points_batch: torch.Tensor | None,
    queries: torch.Tensor,
    queries_batch: torch.Tensor | None,
    radius: float,
    handle: torch.Tensor | None = None,
) -> torch.Tensor:
    check_sizes(points, queries)
    structures = structures_of(Cloud(points, points_batch, None), handle)
    probes, device = as_rows("queries", Cloud(queries, queries_batch, None)), points.device

    def check_clouds() -> None:
        structures.check_once(may_wait=True)
        check_rows("queries", probes, may_wait=True)

    if len(points) == 0 or len(queries) == 0:
        check_clouds()
        return points.new_empty(2, 0, dtype=torch.int64)
    tally = new_tally(len(queries), pair_budget(2 * INDEX_BYTES, device), device)
    if path_for(device).reading_waits:  # bad values spend the budget, so that one wait reports everything
        for values in (points, points_batch, queries, queries_batch):
            if values is not None:
                tally[-1:].masked_fill_(~(values.isfinite() if values.is_floating_point() else values >= 0).all(), -1)
    else:
        check_clouds()
    kernels, grid = grid_searches(probes.coordinates.dtype), structures.grid_for(radius)
    balls = balls_on(grid, probes, radius)
    run = functools.partial(launch, threads=len(queries), device=device, searching=True, grid=grid, balls=balls)
    run(kernels.count, tally=tally)
    tally[:-1].cumsum_(0)
    if (total := read_total(tally, 2 * INDEX_BYTES)) is None:
        check_clouds()
        raise too_many_pairs("radius", radius, mean_count(tally) * len(queries), 2 * INDEX_BYTES, device)
    pairs = allocate((2, total), torch.int64, device)
    run(kernels.list, tally=tally, queries=pairs[0], points=pairs[1])
    return pairs


@ball_pairs_op.register_fake
def ball_pairs_shape(points: torch.Tensor, *rest: object) -> torch.Tensor:
    return points.new_empty(2, torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
