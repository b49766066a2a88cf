"""Ball query: the points within a radius of each query."""

from typing import Any, NamedTuple

import torch

from gpulab.layers.ball_ops import ball_pairs_op, ball_query_op
from gpulab.layers.point_index import Cloud, PointIndex, parse_cloud
from gpulab.layers.search.checks import check_count, check_length, search_dtype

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


def parse_clouds(points: Any, points_batch: Any, queries: Any, queries_batch: Any) -> tuple[Cloud, Cloud]:
    indexed = isinstance(points, PointIndex)
    if indexed and points_batch is not None:
        raise ValueError("a PointIndex has its own batch: give points_batch to PointIndex(points, batch) instead")
    cloud = points._cloud if indexed else parse_cloud("points", points, "points_batch", points_batch)
    probes, points = parse_cloud("queries", queries, "queries_batch", queries_batch), cloud.given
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
    return cloud, probes


def check_select(select: str) -> str:
    if select not in ("nearest", "any"):
        raise ValueError(f"select must be 'nearest' or 'any', got {select!r}")
    return select


def ball_query(
    points: torch.Tensor | PointIndex,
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
    cloud, probes = parse_clouds(points, points_batch, queries, queries_batch)
    radius = check_length("radius", radius, cloud.rows.dtype)
    options = radius, check_count("max_points", max_points, 1, MAX_POINTS), check_select(select)
    indices, counts, truncated = ball_query_op(cloud.rows, cloud.batch, probes.rows, probes.batch, *options)
    if queries.ndim == 3:
        shape = queries.shape[:2]
        cloud_starts = torch.arange(shape[0], device=queries.device)[:, None, None] * cloud.given.shape[1]
        indices = indices.unflatten(0, shape).sub_(cloud_starts).clamp_(min=-1)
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
    cloud, probes = parse_clouds(points, points_batch, queries, queries_batch)
    if queries.ndim == 3:
        raise ValueError(
            f"points must have shape (N, D), got {tuple(cloud.given.shape)}: a list of pairs has no batch axis, "
            "so flatten the clouds and pass points_batch and queries_batch"
        )
    radius = check_length("radius", radius, cloud.rows.dtype)
    return ball_pairs_op(cloud.rows, cloud.batch, probes.rows, probes.batch, radius)


class BallQuery(torch.nn.Module):
    """`ball_query`, with offsets and distances that are differentiable in points and queries."""

    def __init__(self, radius: float, max_points: int, select: str = "nearest") -> None:
        super().__init__()
        self.radius = check_length("radius", radius)
        self.max_points = check_count("max_points", max_points, 1, MAX_POINTS)
        self.select = check_select(select)

    def forward(
        self,
        points: torch.Tensor | PointIndex,
        queries: torch.Tensor,
        points_batch: torch.Tensor | None = None,
        queries_batch: torch.Tensor | None = None,
    ) -> Neighborhoods:
        batches = {"points_batch": points_batch, "queries_batch": queries_batch}
        indices = ball_query(points, queries, self.radius, self.max_points, select=self.select, **batches).indices
        mask = indices >= 0
        points = points._cloud.given if isinstance(points, PointIndex) else points
        # Unused slots are masked below. They read rows in turn: were all on one, a GPU would queue their gradients.
        padded = torch.nn.functional.pad(points, (0, 0, 0, 1))  # so that there is a row even with no points
        rows = indices.flatten(-2)
        rows = rows.where(rows >= 0, torch.arange(rows.shape[-1], device=rows.device) % padded.shape[-2])[..., None]
        gathered = padded.gather(-2, rows.expand(*rows.shape[:-1], points.shape[-1]))
        offsets = gathered.view(*indices.shape, points.shape[-1]) - queries[..., None, :]
        offsets = torch.where(mask[..., None], offsets, 0)
        squares = offsets.to(search_dtype(points.dtype)).square().sum(-1)
        # The root has no derivative at 0: keep zeros away from it, in every order.
        distances = torch.where(squares > 0, torch.where(squares > 0, squares, 1).sqrt(), 0)
        return Neighborhoods(indices, mask, offsets, distances.to(points.dtype))

    def extra_repr(self) -> str:
        return f"radius={self.radius}, max_points={self.max_points}, select={self.select!r}"
