"""Ball query: the points within a radius of each query."""

import math
import numbers
from typing import Any, NamedTuple

import torch

from gpulab.layers.ball_ops import INDEX_BYTES, ball_pairs_op, ball_query_op, check_slots, indexed_query_op
from gpulab.layers.balls import overflow_scale
from gpulab.layers.clouds import Cloud, parse_cloud
from gpulab.layers.point_index import PointIndex
from gpulab.layers.search.checks import check_count, check_length, holds_real_values, search_dtype

__all__ = ["BallQuery", "BallQueryResult", "Neighborhoods", "ball_pairs", "ball_query"]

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


def parse_points(points: Any, batch: Any, lengths: Any) -> tuple[Cloud, torch.Tensor | None]:
    """The cloud, and the handle of its `PointIndex` if it has one."""
    if not isinstance(points, PointIndex):
        return parse_cloud("points", points, batch, lengths, prefix="points_"), None
    if batch is not None:
        raise ValueError("a PointIndex has its own batch: give points_batch to PointIndex(points, batch) instead")
    if lengths is not None and points._lengths is not None:
        raise ValueError("this PointIndex has its own lengths: leave out points_lengths")
    lengths = points._lengths if lengths is None else lengths
    return parse_cloud("points", points._points, points._batch, lengths, prefix="points_"), points._handle


def parse_queries(queries: Any, batch: Any, lengths: Any, cloud: Cloud, indexed: bool) -> Cloud:
    probes, points = parse_cloud("queries", queries, batch, lengths, prefix="queries_"), cloud.coordinates
    if queries.device != points.device:
        raise ValueError(f"queries must be on {points.device} like the points, got {queries.device}")
    if queries.dtype != points.dtype:
        raise TypeError(f"queries must have the dtype of points, {points.dtype}, got {queries.dtype}")
    if queries.shape[:-2] != points.shape[:-2] or queries.shape[-1] != points.shape[-1]:
        expected = ", ".join(map(str, (*points.shape[:-2], "Q", points.shape[-1])))
        raise ValueError(f"queries must have shape ({expected}) to match points, got {tuple(queries.shape)}")
    if (cloud.batch is None) != (probes.batch is None):
        if indexed:
            raise ValueError("queries_batch must be given if the PointIndex was made with a batch, and only then")
        given = "points_batch" if probes.batch is None else "queries_batch"
        raise ValueError(f"points_batch and queries_batch go together, got only {given}")
    return probes


def check_select(select: str) -> str:
    if select not in ("nearest", "first", "any"):
        raise ValueError(f"select must be 'nearest', 'first' or 'any', got {select!r}")
    return select


def check_radius(radius: Any, dtype: torch.dtype, may_be_infinite: bool) -> float:
    if not (isinstance(radius, (float, numbers.Real)) and radius == math.inf):
        return check_length("radius", radius, dtype)
    if not may_be_infinite:
        raise ValueError(
            "radius=inf puts every point in every ball: give a finite radius, "
            "or ask ball_query for the nearest points with select='nearest'"
        )
    return math.inf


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
    In a dense batch, rows past the `(B,)` lengths are ignored, whatever they hold.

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


def offsets_to(points: torch.Tensor, queries: torch.Tensor, indices: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Point minus query in each used slot, and 0 in the others."""
    # Unused slots are masked below. They read rows in turn: were all on one, a GPU would queue their gradients.
    padded = torch.nn.functional.pad(points, (0, 0, 0, 1))  # so that there is a row even with no points
    rows = indices.flatten(-2)
    rows = rows.where(rows >= 0, torch.arange(rows.shape[-1], device=rows.device) % padded.shape[-2])[..., None]
    gathered = padded.gather(-2, rows.expand(*rows.shape[:-1], points.shape[-1]))
    offsets = gathered.view(*indices.shape, points.shape[-1]) - queries[..., None, :]
    return torch.where(mask[..., None], offsets, 0)


def norms_of(offsets: torch.Tensor) -> torch.Tensor:
    squares = offsets.square().sum(-1)
    # The root has no derivative at 0: keep zeros away from it, in every order.
    return torch.where(squares > 0, torch.where(squares > 0, squares, 1).sqrt(), 0)


def unbounded_norms_of(offsets: torch.Tensor) -> torch.Tensor:
    """Also right where a square would overflow, which a finite radius rules out."""
    overflows = offsets.detach().square().sum(-1).isinf()
    scales = torch.where(overflows, offsets.new_full((), overflow_scale(offsets.dtype)), 1)
    return norms_of(offsets * scales[..., None]) / scales


class BallQuery(torch.nn.Module):
    """`ball_query`, with offsets and distances that are differentiable in points and queries."""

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
