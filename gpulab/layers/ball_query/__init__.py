"""Ball query: the points within a radius of each query.

A call goes through this folder in one direction: `parse`, then `op`, which has `build` make a `grid` or a `tree` and
runs `find_in_grid` or `find_in_tree` on it, and last `derivatives`. A `keeper` serves a `PointIndex`.
Pickles name `BallQuery` and the results by this file, so they stay in it.
"""

import math
from typing import NamedTuple

import torch

from gpulab.layers.ball_query.derivatives import norms_of, offsets_to, unbounded_norms_of
from gpulab.layers.ball_query.op import INDEX_BYTES, ball_pairs_op, ball_query_op, check_slots, indexed_query_op
from gpulab.layers.ball_query.parse import MAX_POINTS, Cloud, check_radius, check_select, parse_cloud, parse_queries
from gpulab.layers.point_index import PointIndex
from gpulab.layers.search.checks import check_count, search_dtype
from gpulab.layers.torch_internals import holds_real_values

__all__ = ["BallQuery", "BallQueryResult", "Neighborhoods", "PointIndex", "ball_pairs", "ball_query"]


class BallQueryResult(NamedTuple):
    indices: torch.Tensor  # (Q, max_points) rows of `points`, then -1
    counts: torch.Tensor  # (Q,) slots used
    truncated: torch.Tensor  # (Q,) the ball held more than `max_points`


class Neighborhoods(NamedTuple):
    indices: torch.Tensor  # (Q, max_points) rows of `points`, then -1
    mask: torch.Tensor  # (Q, max_points) the slot is used
    offsets: torch.Tensor  # (Q, max_points, D) point minus query, 0 if unused
    distances: torch.Tensor  # (Q, max_points), 0 if unused


def parse_points(
    points: torch.Tensor | PointIndex, batch: torch.Tensor | None, lengths: torch.Tensor | None
) -> tuple[Cloud, torch.Tensor | None]:
    """The cloud, and the handle of its `PointIndex` if it has one."""
    if not isinstance(points, PointIndex):
        return parse_cloud("points", points, batch, lengths, prefix="points_"), None
    if batch is not None:
        raise ValueError("a PointIndex has its own batch: give points_batch to PointIndex(points, batch) instead")
    if lengths is not None and points._lengths is not None:
        raise ValueError("this PointIndex has its own lengths: leave out points_lengths")
    lengths = points._lengths if lengths is None else lengths
    return parse_cloud("points", points._points, points._batch, lengths, prefix="points_"), points._handle


def ball_query(
    points: torch.Tensor | PointIndex,
    queries: torch.Tensor,
    radius: float,
    max_points: int,
    *,
    points_batch: torch.Tensor | None = None,
    queries_batch: torch.Tensor | None = None,
    select: str = "nearest",
    points_lengths: torch.Tensor | None = None,
    queries_lengths: torch.Tensor | None = None,
) -> BallQueryResult:
    """Up to `max_points` of the points at a distance `<= radius` from each query.

    `points` is `(N, D)` and `queries` `(Q, D)`, D 2 or 3. A batch is ragged (`points_batch` and
    `queries_batch`, in any order) or dense (`(B, N, D)` and `(B, Q, D)`, indexed within each cloud).
    In a dense batch, rows past the `(B,)` integer lengths are ignored, whatever they hold.

    `select="nearest"` keeps the nearest, sorted, ties by index, and also takes `radius=math.inf`.
    `"first"` keeps the lowest indices, ascending, as PointNet++ does. `"any"` stops as soon as it has enough.
    """
    cloud, handle = parse_points(points, points_batch, points_lengths)
    probes = parse_queries(queries, queries_batch, queries_lengths, cloud, indexed=handle is not None)
    radius = check_radius(radius, search_dtype(queries.dtype), may_be_infinite=check_select(select) == "nearest")
    options = radius, check_count("max_points", max_points, 1, MAX_POINTS), select
    op = ball_query_op if handle is None else indexed_query_op
    indices, counts, truncated = op(*cloud, *probes, *options, handle)
    if queries.ndim == 3:
        shape = queries.shape[:2]
        cloud_starts = torch.arange(shape[0], device=queries.device)[:, None, None] * cloud.coordinates.shape[1]
        # Not in place: a selective checkpoint may keep the op's result.
        indices = (indices.unflatten(0, shape) - cloud_starts).clamp_min_(-1)
        counts, truncated = counts.view(shape), truncated.view(shape)
    return BallQueryResult(indices, counts, truncated)


def ball_pairs(
    points: torch.Tensor | PointIndex,
    queries: torch.Tensor,
    radius: float,
    *,
    points_batch: torch.Tensor | None = None,
    queries_batch: torch.Tensor | None = None,
) -> torch.Tensor:
    """Every pair at a distance `<= radius`, as `(2, E)`: the query (ascending), then the point.

    Batches are ragged. E depends on the data, so a CUDA call waits for the count.
    """
    cloud, handle = parse_points(points, points_batch, None)
    probes = parse_queries(queries, queries_batch, None, cloud, indexed=handle is not None)
    if queries.ndim == 3:
        raise ValueError(
            f"points must have shape (N, D), got {tuple(cloud.coordinates.shape)}: a list of pairs has no batch axis, "
            "so flatten the clouds and pass points_batch and queries_batch"
        )
    radius = check_radius(radius, search_dtype(queries.dtype), may_be_infinite=False)
    return ball_pairs_op(cloud.coordinates, cloud.batch, probes.coordinates, probes.batch, radius, handle)


class BallQuery(torch.nn.Module):
    """`ball_query`, with offsets and distances that are differentiable in points and queries.
    For half-precision input, they and their gradients are computed in float32, and rounded once."""

    def __init__(self, radius: float, max_points: int, select: str = "nearest") -> None:
        super().__init__()
        self.select = check_select(select)
        self.radius = check_radius(radius, torch.float64, may_be_infinite=select == "nearest")
        self.max_points = check_count("max_points", max_points, 1, MAX_POINTS)

    def forward(
        self,
        points: torch.Tensor | PointIndex,
        queries: torch.Tensor,
        points_batch: torch.Tensor | None = None,
        queries_batch: torch.Tensor | None = None,
        *,
        points_lengths: torch.Tensor | None = None,
        queries_lengths: torch.Tensor | None = None,
    ) -> Neighborhoods:
        if isinstance(queries, torch.Tensor) and holds_real_values(queries):
            slot_bytes = INDEX_BYTES + 1 + 4 * search_dtype(queries.dtype).itemsize  # index, mask, offset and distance
            check_slots(queries, self.max_points, slot_bytes)
        indices = ball_query(
            points,
            queries,
            self.radius,
            self.max_points,
            select=self.select,
            points_batch=points_batch,
            queries_batch=queries_batch,
            points_lengths=points_lengths,
            queries_lengths=queries_lengths,
        ).indices
        mask = indices >= 0
        points = points._points if isinstance(points, PointIndex) else points
        # A point's gradient is a sum over its slots, which would stall in half precision.
        dtype = search_dtype(points.dtype)
        offsets = offsets_to(points.to(dtype), queries.to(dtype), indices, mask)
        distances = unbounded_norms_of(offsets) if self.radius == math.inf else norms_of(offsets)
        return Neighborhoods(indices, mask, offsets.to(points.dtype), distances.to(points.dtype))

    def extra_repr(self) -> str:
        return f"radius={self.radius}, max_points={self.max_points}, select={self.select!r}"
