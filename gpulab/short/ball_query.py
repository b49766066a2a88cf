"""The points are sorted by the cell of a grid that they lie in. A thread for each query then tests the points in
the 27 cells around it, and keeps the nearest.

Limits, all checked: float32 points `(N, 3)` and queries `(Q, 3)`, within 30,000 radii of the origin; a radius
from 1e-15 to 1e15; `max_points` up to 1,024. There are no batches and no `select`. A CPU uses one core, and
CUDA waits once.
"""

import functools
from typing import NamedTuple

import torch
import warp as wp

__all__ = ["BallQueryResult", "ball_query"]

MAX_RADII = 30_000  # from the origin, so that no two cells share a key
MAX_POINTS = 1024  # inserting into a sorted row is slow for more


class BallQueryResult(NamedTuple):
    indices: torch.Tensor  # (Q, max_points) rows of `points`, nearest first, then -1
    counts: torch.Tensor  # (Q,) slots used
    truncated: torch.Tensor  # (Q,) the ball held more than `max_points`


@wp.func
def cell_of(point: wp.vec3, radius: float) -> wp.vec3i:
    place = point / (1.01 * radius)  # cells are a little wider than the radius, to cover rounding
    return wp.vec3i(int(wp.floor(place[0])), int(wp.floor(place[1])), int(wp.floor(place[2])))


@wp.func
def key_of(x: int, y: int, z: int) -> wp.int64:
    """A cell's x, y and z as the digits of one number. A step along z adds 1 to it."""
    base = wp.int64(65536)
    return (wp.int64(x) * base + wp.int64(y)) * base + wp.int64(z)


@wp.kernel(enable_backward=False)
def key_points(points: wp.array[wp.vec3], radius: float, keys: wp.array[wp.int64]) -> None:
    p = wp.tid()
    cell = cell_of(points[p], radius)
    keys[p] = key_of(cell[0], cell[1], cell[2])


@wp.func
def is_nearer(square: float, index: wp.int64, other_square: float, other_index: wp.int64) -> bool:
    return square < other_square or (square == other_square and index < other_index)


@wp.func
def insert(squares: wp.array[float], indices: wp.array[wp.int64], count: int, square: float, index: wp.int64) -> None:
    """Add a point to a sorted row that has been offered `count` so far. The farthest falls off a full row."""
    last = indices.shape[0] - 1
    if count > last and not is_nearer(square, index, squares[last], indices[last]):
        return
    slot = wp.min(count, last)
    while slot > 0 and is_nearer(square, index, squares[slot - 1], indices[slot - 1]):
        squares[slot] = squares[slot - 1]
        indices[slot] = indices[slot - 1]
        slot -= 1
    squares[slot] = square
    indices[slot] = index


@wp.kernel(enable_backward=False)
def keep_nearest(
    keys: wp.array[wp.int64],
    order: wp.array[wp.int64],
    points: wp.array[wp.vec3],
    query_order: wp.array[wp.int64],
    queries: wp.array[wp.vec3],
    radius: float,
    indices: wp.array2d[wp.int64],
    squares: wp.array2d[float],
    counts: wp.array[int],
) -> None:
    """A thread for each query. They are sorted too, so that the 32 threads of a warp read the same points."""
    q = int(query_order[wp.tid()])
    center = queries[q]
    cell = cell_of(center, radius)
    count = wp.int32(0)
    # The 27 cells are 9 columns of 3. A column's keys are consecutive, so its points are too.
    for x in range(cell[0] - 1, cell[0] + 2):
        for y in range(cell[1] - 1, cell[1] + 2):
            p = wp.lower_bound(keys, key_of(x, y, cell[2] - 1))
            while keys[p] <= key_of(x, y, cell[2] + 1):
                square = wp.length_sq(points[p] - center)
                if square <= radius * radius:
                    insert(squares[q], indices[q], count, square, order[p])
                    count += 1
                p += 1
    counts[q] = count


# Wrappers are kept, because dropping one unregisters its stream from Warp.
warp_stream = functools.cache(wp.stream_from_torch)


def launch(kernel: wp.Kernel, threads: int, device: torch.device, *inputs: object) -> None:
    """On CUDA, use torch's stream, so that the kernel runs after the torch calls that make its inputs."""
    stream = warp_stream(torch.cuda.current_stream(device)) if device.type == "cuda" else None
    wp.launch(kernel, threads, inputs, device=str(device), stream=stream, block_dim=64)


def sort_by_cell(points: torch.Tensor, radius: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys in ascending order, and the row that each came from. One extra, huge key ends every scan."""
    keys = torch.full((len(points) + 1,), 2**62, device=points.device)
    launch(key_points, len(points), points.device, points, radius, keys)
    keys, order = keys.sort(stable=True)
    return keys, order[:-1]


def check_query(points: torch.Tensor, queries: torch.Tensor, radius: float, max_points: int) -> None:
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record a Warp kernel: use the full layer, which is a custom op")
    for name, given in (("points", points), ("queries", queries)):
        if not isinstance(given, torch.Tensor) or given.dtype != torch.float32 or given.shape[1:] != (3,):
            got = (given.dtype, given.shape) if isinstance(given, torch.Tensor) else type(given)
            raise TypeError(f"{name} must be a float32 tensor of shape (N, 3), got {got}")
    if queries.device != points.device:
        raise ValueError(f"queries must be on {points.device} like the points, got {queries.device}")
    if not (isinstance(radius, int | float) and 1e-15 <= radius <= 1e15):
        raise ValueError(f"radius must be a Python number from 1e-15 to 1e15, got {radius!r}")
    if not (type(max_points) is int and 1 <= max_points <= MAX_POINTS):
        raise ValueError(f"max_points must be an int from 1 to {MAX_POINTS:,}, got {max_points!r}")
    if not (torch.cat([points, queries]).abs() <= MAX_RADII * radius).all():
        raise ValueError(f"points and queries must be finite, and within {MAX_RADII:,} radii of the origin")


def ball_query(points: torch.Tensor, queries: torch.Tensor, radius: float, max_points: int) -> BallQueryResult:
    """The nearest `max_points` of the points at a distance `<= radius` from each query. Ties go by index."""
    check_query(points, queries, radius, max_points)
    wp.init()
    points, queries = points.detach().contiguous(), queries.detach().contiguous()
    keys, order = sort_by_cell(points, radius)
    _, query_order = sort_by_cell(queries, radius)
    indices = torch.full((len(queries), max_points), -1, device=queries.device)
    squares = queries.new_empty(indices.shape)
    counts = queries.new_empty(len(queries), dtype=torch.int32)
    inputs = keys, order, points[order], query_order, queries, radius
    launch(keep_nearest, len(queries), queries.device, *inputs, indices, squares, counts)
    return BallQueryResult(indices, counts.clamp(max=max_points).long(), counts > max_points)
