"""Ball query: the points within a radius of each query."""

from typing import Any, NamedTuple

import torch

from gpulab.layers.ball_kernels import find_in_balls, find_pairs
from gpulab.layers.checks import (
    FLOATS,
    MAX_ROWS,
    check_batch,
    check_count,
    check_length,
    check_tensor,
    check_values,
    memory_limit,
    new_counts,
    pair_limit,
    search_dtype,
    total_pairs,
)
from gpulab.layers.device import on_cuda_path
from gpulab.layers.launch import OP_NAMESPACE, allocate, launch
from gpulab.layers.tree import SMALL, build_tree, curve_order

__all__ = ["BallQuery", "BallQueryResult", "Neighborhoods", "ball_pairs", "ball_query"]

CACHED = 2**18  # points whose tree fits in a CPU's cache
MAX_POINTS = 2**27  # a row's stride in bytes must fit in 32 bits


class BallQueryResult(NamedTuple):
    indices: torch.Tensor  # (Q, max_points) rows of `points`, then -1
    counts: torch.Tensor  # (Q,) slots used
    truncated: torch.Tensor  # (Q,) the ball held more than `max_points`


class Neighborhoods(NamedTuple):
    indices: torch.Tensor  # (Q, max_points) rows of `points`, then -1
    mask: torch.Tensor  # (Q, max_points) the slot is used
    offsets: torch.Tensor  # (Q, max_points, D) point minus query, 0 if unused
    distances: torch.Tensor  # (Q, max_points), 0 if unused


def in_3d(name: str, coordinates: torch.Tensor) -> torch.Tensor:
    if len(coordinates) > MAX_ROWS:
        raise ValueError(f"{name} has {len(coordinates):,} rows, over the limit of {MAX_ROWS:,}")
    flat = coordinates.shape[1] == 2
    return torch.nn.functional.pad(coordinates, (0, 1)).contiguous() if flat else coordinates.contiguous()


def visiting_order(points: torch.Tensor, queries: torch.Tensor) -> torch.Tensor | None:
    """Neighboring threads should walk the same boxes: a CUDA warp then reads each of them once, and a
    CPU finds them in its cache. There the sort pays only for a tree that the cache cannot hold."""
    return curve_order(queries) if len(queries) > SMALL and (on_cuda_path(queries) or len(points) > CACHED) else None


@torch.library.custom_op(f"{OP_NAMESPACE}::ball_query", mutates_args=())
def ball_query_op(
    points: torch.Tensor,
    queries: torch.Tensor,
    radius: float,
    max_points: int,
    points_batch: torch.Tensor | None,
    queries_batch: torch.Tensor | None,
    nearest: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    size, limit = 8 * len(queries) * max_points, memory_limit(points.device)
    if size > limit:
        raise ValueError(
            f"max_points={max_points:,} for {len(queries):,} queries needs {size / 1e9:,.1f} GB, "
            f"over the limit of {limit / 1e9:,.1f} GB (half of the device's memory)"
        )
    if not on_cuda_path(points):
        check_values("points", points, "points_batch", points_batch)
        check_values("queries", queries, "queries_batch", queries_batch)
    indices = allocate((len(queries), max_points), torch.int64, points.device)
    counts = allocate((len(queries),), torch.int64, points.device)
    truncated = allocate((len(queries),), torch.bool, points.device)
    if len(points) == 0 or len(queries) == 0:
        return indices.fill_(-1), counts.zero_(), truncated.zero_()
    points, queries = in_3d("points", points), in_3d("queries", queries)
    tree = build_tree(points, points_batch, max_copies=max_points + 1)
    search = (*tree, queries, queries_batch, visiting_order(points, queries), radius)
    launch(find_in_balls, len(queries), points, *search, points, nearest, indices, counts, truncated, grain=256)
    return indices, counts, truncated


@ball_query_op.register_fake
def ball_query_shapes(
    points: torch.Tensor, queries: torch.Tensor, radius: float, max_points: int, *rest: Any
) -> tuple[torch.Tensor, ...]:
    counts = queries.new_empty(queries.shape[0], dtype=torch.int64)
    return counts.new_empty(queries.shape[0], max_points), counts, torch.empty_like(counts, dtype=torch.bool)


@torch.library.custom_op(f"{OP_NAMESPACE}::ball_pairs", mutates_args=())
def ball_pairs_op(
    points: torch.Tensor,
    queries: torch.Tensor,
    radius: float,
    points_batch: torch.Tensor | None,
    queries_batch: torch.Tensor | None,
) -> torch.Tensor:
    check_values("points", points, "points_batch", points_batch)
    check_values("queries", queries, "queries_batch", queries_batch)
    if len(points) == 0 or len(queries) == 0:
        return points.new_empty(2, 0, dtype=torch.int64)
    points, queries = in_3d("points", points), in_3d("queries", queries)
    search = (*build_tree(points, points_batch), queries, queries_batch, visiting_order(points, queries), radius)
    starts = new_counts(len(queries), pair_limit(16, points.device), points.device)
    launch(find_pairs, len(queries), points, *search, starts, None, None, grain=256)
    pairs = allocate((2, total_pairs(starts, 16, f"radius={radius:g}")), torch.int64, points.device)
    if pairs.shape[1]:
        launch(find_pairs, len(queries), points, *search, starts, pairs[0], pairs[1], grain=256)
    return pairs


@ball_pairs_op.register_fake
def ball_pairs_shapes(points: torch.Tensor, *rest: Any) -> torch.Tensor:
    return points.new_empty(2, torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def flatten_clouds(
    points: torch.Tensor, queries: torch.Tensor, points_batch: torch.Tensor | None, queries_batch: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Check the inputs, and return them as one ragged batch in the search's precision."""
    check_tensor("points", points, FLOATS)
    check_tensor("queries", queries, FLOATS, points.device)
    if queries.dtype != points.dtype:
        raise TypeError(f"queries must have the dtype of points, {points.dtype}, got {queries.dtype}")
    if points.ndim not in (2, 3) or points.shape[-1] not in (2, 3):
        raise ValueError(f"points must have shape (N, D) or (B, N, D) with D 2 or 3, got {tuple(points.shape)}")
    if queries.ndim != points.ndim or queries.shape[:-2] != points.shape[:-2] or queries.shape[-1] != points.shape[-1]:
        raise ValueError(
            f"queries must match points, {tuple(points.shape)}, in all but its rows, got {tuple(queries.shape)}"
        )
    if points.ndim == 3:
        if points_batch is not None or queries_batch is not None:
            raise ValueError(f"points_batch and queries_batch need (N, D) points, got {tuple(points.shape)}")
        clouds = torch.arange(points.shape[0], device=points.device)[:, None]
        points_batch = clouds.expand(points.shape[:2]).flatten()
        queries_batch = clouds.expand(queries.shape[:2]).flatten()
    elif (points_batch is None) != (queries_batch is None):
        given = "points_batch" if queries_batch is None else "queries_batch"
        raise ValueError(f"points_batch and queries_batch go together, got only {given}")
    elif points_batch is not None:
        points_batch = check_batch("points_batch", points_batch, points)
        queries_batch = check_batch("queries_batch", queries_batch, queries)
    dtype = search_dtype(points.dtype)
    points, queries = points.detach().flatten(0, -2).to(dtype), queries.detach().flatten(0, -2).to(dtype)
    return points, queries, points_batch, queries_batch


def check_select(select: str) -> str:
    if select not in ("nearest", "any"):
        raise ValueError(f"select must be 'nearest' or 'any', got {select!r}")
    return select


def ball_query(
    points: torch.Tensor,
    queries: torch.Tensor,
    radius: float,
    max_points: int,
    *,
    points_batch: torch.Tensor | None = None,
    queries_batch: torch.Tensor | None = None,
    select: str = "nearest",
) -> BallQueryResult:
    """Up to `max_points` of the points at a distance `<= radius` from each query.

    `points` is `(N, D)` and `queries` `(Q, D)`, D 2 or 3. A batch is ragged (`points_batch` and
    `queries_batch`, in any order) or dense (`(B, N, D)` and `(B, Q, D)`, indexed within each cloud).
    `select="nearest"` keeps the nearest, sorted, ties by index; `"any"` stops at the first found.
    """
    flat_points, flat_queries, *batches = flatten_clouds(points, queries, points_batch, queries_batch)
    radius = check_length("radius", radius, flat_points.dtype)
    max_points = check_count("max_points", max_points, 1, MAX_POINTS)
    nearest = check_select(select) == "nearest"
    indices, counts, truncated = ball_query_op(flat_points, flat_queries, radius, max_points, *batches, nearest)
    if points.ndim == 3:
        shape = queries.shape[:2]
        cloud_starts = torch.arange(shape[0], device=points.device)[:, None, None] * points.shape[1]
        indices = indices.view(*shape, max_points).sub_(cloud_starts).clamp_(min=-1)
        counts, truncated = counts.view(shape), truncated.view(shape)
    return BallQueryResult(indices, counts, truncated)


def ball_pairs(
    points: torch.Tensor,
    queries: torch.Tensor,
    radius: float,
    *,
    points_batch: torch.Tensor | None = None,
    queries_batch: torch.Tensor | None = None,
) -> torch.Tensor:
    """Every pair at a distance `<= radius`, as `(2, E)`: the query (ascending), then the point.

    Batches are ragged. E depends on the data, so a CUDA call waits for the count.
    """
    flat_points, flat_queries, *batches = flatten_clouds(points, queries, points_batch, queries_batch)
    if points.ndim == 3:
        raise ValueError(
            f"points must have shape (N, D), got {tuple(points.shape)}: a list of pairs has no batch axis, "
            "so flatten the clouds and pass points_batch and queries_batch"
        )
    return ball_pairs_op(flat_points, flat_queries, check_length("radius", radius, flat_points.dtype), *batches)


class BallQuery(torch.nn.Module):
    """`ball_query`, with offsets and distances that are differentiable in points and queries."""

    def __init__(self, radius: float, max_points: int, select: str = "nearest") -> None:
        super().__init__()
        self.radius = check_length("radius", radius)
        self.max_points = check_count("max_points", max_points, 1, MAX_POINTS)
        self.select = check_select(select)

    def forward(
        self,
        points: torch.Tensor,
        queries: torch.Tensor,
        points_batch: torch.Tensor | None = None,
        queries_batch: torch.Tensor | None = None,
    ) -> Neighborhoods:
        batches = {"points_batch": points_batch, "queries_batch": queries_batch}
        indices = ball_query(points, queries, self.radius, self.max_points, select=self.select, **batches).indices
        mask = indices >= 0
        # Unused slots read a row of zeros, so this works with no points too.
        padded = torch.nn.functional.pad(points, (0, 0, 1, 0))
        rows = (indices + 1).flatten(-2)[..., None]
        gathered = padded.gather(-2, rows.expand(*rows.shape[:-1], points.shape[-1]))
        offsets = gathered.view(*indices.shape, points.shape[-1]) - queries[..., None, :]
        offsets = torch.where(mask[..., None], offsets, 0)
        squares = offsets.to(search_dtype(points.dtype)).square().sum(-1)
        # The root has no derivative at 0: keep zeros away from it, in every order.
        distances = torch.where(squares > 0, torch.where(squares > 0, squares, 1).sqrt(), 0)
        return Neighborhoods(indices, mask, offsets, distances.to(points.dtype))

    def extra_repr(self) -> str:
        return f"radius={self.radius}, max_points={self.max_points}, select={self.select!r}"
