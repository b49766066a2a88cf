"""Ball query: the points within a radius of each query, one thread per query."""

from typing import Any, NamedTuple

import torch
import warp as wp

from gpulab.layers.checks import (
    FLOATS,
    GAVE_UP,
    MAX_ROWS,
    check_batch,
    check_count,
    check_length,
    check_tensor,
    check_values,
    memory_limit,
    new_counts,
    pair_limit,
    record_count,
    search_dtype,
    total_pairs,
)
from gpulab.layers.launch import OP_NAMESPACE, Boxes16, Points16, allocate, launch, packed, positive
from gpulab.layers.tree import (
    SMALL,
    build_tree,
    children_in,
    curve_order,
    lowest_bit,
    next_leaf,
    point_distance,
    point_distances,
    row_at,
    row_in,
    span_of,
    start_walk,
    within,
)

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


# While a thread searches, its row of the result holds keys: the bits of the squared distance as a
# float32, then the point's index. Comparing two keys as integers is "nearest, ties by index".


@wp.func
def make_key(square: Any, index: wp.int64):
    return (wp.int64(wp.cast(wp.float32(square), wp.int32)) << wp.int64(32)) | index


@wp.func
def tighten(bound: Any, key: wp.int64):
    """A bound beyond which nothing can beat `key`: the next float32 up, which covers float64 too."""
    above = type(bound)(wp.cast(int(key >> wp.int64(32)) + 1, wp.float32))
    return wp.where(above < bound, above, bound)


@wp.func
def farther(a: wp.int64, b: wp.int64, points: wp.array[wp.vec3], query: wp.vec3):
    return a > b


@wp.func  # type: ignore[no-redef]
def farther(a: wp.int64, b: wp.int64, points: wp.array[wp.vec3d], query: wp.vec3d):  # noqa: F811
    """The float64 overload: what ties in float32 is measured again."""
    if (a ^ b) >> wp.int64(32) == wp.int64(0):
        square_a = wp.length_sq(points[int(a)] - query)
        square_b = wp.length_sq(points[int(b)] - query)
        if square_a != square_b:
            return square_a > square_b
    return a > b


@wp.func
def sift_down(heap: wp.array[wp.int64], size: int, hole: int, key: wp.int64, points: wp.array[Any], query: Any):
    """Put `key` at or below `hole` in a heap that has its farthest key on top."""
    # It always runs to the bottom, swapping or not: no branch to mispredict, no diverging threads.
    while hole < size >> 1:
        left = positive(2 * hole + 1)
        left_key = heap[left]
        right_key = heap[positive(wp.min(left + 1, size - 1))]
        go_right = farther(right_key, left_key, points, query)
        child_key = wp.where(go_right, right_key, left_key)
        sinks = farther(child_key, key, points, query)
        heap[positive(hole)] = wp.where(sinks, child_key, key)
        key = wp.where(sinks, key, child_key)
        hole = left + int(go_right)
    heap[hole] = key


@wp.func
def heapify(heap: wp.array[wp.int64], size: int, points: wp.array[Any], query: Any):
    for hole in range(size // 2 - 1, -1, -1):
        sift_down(heap, size, hole, heap[hole], points, query)


def find_in_balls(
    first: int,
    leaves: wp.array[Points16],
    boxes: wp.array[Boxes16],
    order: wp.array[wp.int64],
    systems: wp.array[wp.int64],
    queries: wp.array[wp.vec3],
    queries_batch: wp.array[wp.int64],
    queries_order: wp.array[wp.int64],
    radius: float,
    points: wp.array[wp.vec3],
    nearest: bool,
    indices: wp.array2d[wp.int64],
    counts: wp.array[wp.int64],
    truncated: wp.array[wp.bool],
) -> None:
    row = row_in(queries_order, first + wp.tid())
    query, bound = queries[row], radius * radius
    cap = indices.shape[1]
    keys = packed(indices[row])
    count, overflowed = int(0), bool(False)

    span = span_of(systems, queries_batch, row, order.shape[0])
    walk = start_walk(boxes, order.shape[0], span, query, bound)
    while nearest or not overflowed:
        # Order matters only for finding a good first leaf, and once the ball has begun to shrink.
        walk = next_leaf(boxes, walk, query, bound, nearest and (overflowed or count == 0))
        if walk.leaf < 0:
            break
        squares = point_distances(leaves, walk.leaf, query)
        hits = within(squares, bound) & children_in(span, 1, walk.leaf)
        while hits != 0:
            lane = lowest_bit(hits)
            hits &= hits - 1
            key = make_key(point_distance(leaves, walk.leaf, lane, query), row_at(order, walk.leaf, lane))
            if count < cap:
                keys[positive(count)] = key
                count += 1
                continue
            if nearest:
                if not overflowed:
                    heapify(keys, cap, points, query)
                key = wp.where(farther(keys[0], key, points, query), key, keys[0])
                sift_down(keys, cap, 0, key, points, query)
                bound = tighten(bound, keys[0])
            overflowed = True

    if nearest:
        if not overflowed:
            heapify(keys, count, points, query)
        for done in range(count - 1):
            last = positive(count - 1 - done)
            key = keys[last]
            keys[last] = keys[0]
            sift_down(keys, last, 0, key, points, query)
    slot = int(0)
    while slot < cap:
        keys[slot] = wp.where(slot < count, keys[slot] & wp.int64(0x7FFFFFFF), wp.int64(-1))
        slot += 1
    counts[row] = wp.int64(count)
    truncated[row] = overflowed


def find_pairs(
    first: int,
    leaves: wp.array[Points16],
    boxes: wp.array[Boxes16],
    order: wp.array[wp.int64],
    systems: wp.array[wp.int64],
    queries: wp.array[wp.vec3],
    queries_batch: wp.array[wp.int64],
    queries_order: wp.array[wp.int64],
    radius: float,
    starts: wp.array[wp.int64],
    pair_queries: wp.array[wp.int64],
    pair_points: wp.array[wp.int64],
) -> None:
    """Runs twice: with no pair arrays it counts into `starts`, then it writes from each row's start."""
    row = row_in(queries_order, first + wp.tid())
    counting = pair_points.shape[0] == 0
    if counting and starts[0] < wp.int64(0):
        starts[row + 1] = wp.int64(GAVE_UP)
        return
    query, bound = queries[row], radius * radius
    to_queries, to_points = packed(pair_queries), packed(pair_points)
    end = int(0)
    if not counting:
        end = int(starts[row])

    span = span_of(systems, queries_batch, row, order.shape[0])
    walk = start_walk(boxes, order.shape[0], span, query, bound)
    while True:
        walk = next_leaf(boxes, walk, query, bound, False)
        if walk.leaf < 0:
            break
        hits = within(point_distances(leaves, walk.leaf, query), bound) & children_in(span, 1, walk.leaf)
        if counting:
            end += wp.bit_count(hits)
            continue
        while hits != 0:
            to_queries[positive(end)] = wp.int64(row)
            to_points[positive(end)] = row_at(order, walk.leaf, lowest_bit(hits))
            hits &= hits - 1
            end += 1
    if counting:
        record_count(starts, row, wp.int64(end))


def in_3d(name: str, coordinates: torch.Tensor) -> torch.Tensor:
    if len(coordinates) > MAX_ROWS:
        raise ValueError(f"{name} has {len(coordinates):,} rows, over the limit of {MAX_ROWS:,}")
    flat = coordinates.shape[1] == 2
    return torch.nn.functional.pad(coordinates, (0, 1)).contiguous() if flat else coordinates.contiguous()


def visiting_order(points: torch.Tensor, queries: torch.Tensor) -> torch.Tensor | None:
    """Neighboring threads should walk the same boxes: a CUDA warp then reads each of them once, and a
    CPU finds them in its cache. There the sort pays only for a tree that the cache cannot hold."""
    return curve_order(queries) if len(queries) > SMALL and (queries.is_cuda or len(points) > CACHED) else None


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
    if not points.is_cuda:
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
