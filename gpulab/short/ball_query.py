"""The points are sorted by the cell of a grid that they lie in. A thread for each query then tests the points in
the 27 cells around it, and keeps the nearest.

Limits, all checked: float32 points `(N, 3)` and queries `(Q, 3)`, within 30,000 radii of the origin; a radius
from 1e-15 to 1e15; `max_points` up to 1,024. There are no batches, a CPU uses one core, and CUDA waits once.
"""

import functools
from typing import NamedTuple

import torch
import warp as wp

__all__ = ["BallQueryResult", "ball_query"]

MAX_RADII = 30_000  # from the origin, so that a cell's number fits in 16 bits
MIDDLE = 2**15  # the number of the cell at the origin, so that none is negative
MARGIN = 1.01  # cells are a little wider than the radius, to cover rounding
MAX_POINTS = 1024  # inserting into a sorted row is slow for more


class BallQueryResult(NamedTuple):
    indices: torch.Tensor  # (Q, max_points) rows of `points`, nearest first, then -1
    counts: torch.Tensor  # (Q,) slots used
    truncated: torch.Tensor  # (Q,) the ball held more than `max_points`


@wp.struct
class SortedPoints:
    keys: wp.array[wp.int64]  # ascending; an extra, huge one ends every scan
    points: wp.array[wp.vec3]
    rows: wp.array[wp.int64]  # where each was before the sort


@wp.struct
class Nearest:
    indices: wp.array2d[wp.int64]
    squares: wp.array2d[float]  # the squared distance of each
    found: wp.array[wp.int64]  # points in the ball, kept or not


@wp.func
def cell_key(point: wp.vec3, radius: float, step: wp.vec3i) -> wp.int64:
    """The x, y and z of the cell `step` away from a point's own, in one number. A step along z adds 1 to it."""
    key = wp.int64(0)
    for axis in range(3):
        number = int(wp.floor(point[axis] / (MARGIN * radius)))
        key = key << wp.int64(16) | wp.int64(number + step[axis] + MIDDLE)
    return key


@wp.kernel(enable_backward=False)
def key_points(points: wp.array[wp.vec3], radius: float, keys: wp.array[wp.int64]) -> None:
    """A thread for each point: find its cell."""
    row = wp.tid()
    keys[row] = cell_key(points[row], radius, wp.vec3i())


@wp.func
def insert(out: Nearest, query: int, kept: int, square: float, index: wp.int64) -> None:
    """Add a point to a sorted row that holds `kept`, by moving the farther ones up. The last falls off a full row."""
    squares, indices, slot = out.squares[query], out.indices[query], wp.int32(kept)
    while slot > 0 and (squares[slot - 1] > square or (squares[slot - 1] == square and indices[slot - 1] > index)):
        if slot < indices.shape[0]:
            squares[slot] = squares[slot - 1]
            indices[slot] = indices[slot - 1]
        slot -= 1
    if slot < indices.shape[0]:
        squares[slot] = square
        indices[slot] = index


@wp.kernel(enable_backward=False)
def keep_nearest(cloud: SortedPoints, queries: SortedPoints, radius: float, out: Nearest) -> None:
    """A thread for each query. They are sorted too, so that the 32 threads of a warp read the same points."""
    center, query, found = queries.points[wp.tid()], int(queries.rows[wp.tid()]), wp.int32(0)
    # The 27 cells are 9 columns of 3. A column's keys are consecutive, so its points are too.
    for column in range(9):
        first_key = cell_key(center, radius, wp.vec3i(column // 3 - 1, column % 3 - 1, -1))
        slot = wp.lower_bound(cloud.keys, first_key)
        while cloud.keys[slot] < first_key + wp.int64(3):
            square = wp.length_sq(cloud.points[slot] - center)
            if square <= radius * radius:
                insert(out, query, wp.min(found, out.indices.shape[1]), square, cloud.rows[slot])
                found += 1
            slot += 1
    out.found[query] = wp.int64(found)


# Wrappers are kept, because dropping one unregisters its stream from Warp.
warp_stream = functools.cache(wp.stream_from_torch)


def launch(kernel: wp.Kernel, threads: int, device: torch.device, *inputs: object) -> None:
    """On CUDA, use torch's stream, so that the kernel runs after the torch calls that make its inputs."""
    stream = warp_stream(torch.cuda.current_stream(device)) if device.type == "cuda" else None
    wp.launch(kernel, threads, inputs, device=str(device), stream=stream, block_dim=32)


def sort_points(points: torch.Tensor, radius: float) -> SortedPoints:
    keys = points.new_full((len(points) + 1,), 2**62, dtype=torch.int64)
    launch(key_points, len(points), points.device, wp.from_torch(points, wp.vec3), radius, keys)
    keys, rows = keys.sort(stable=True)
    cloud = SortedPoints()
    cloud.keys = wp.from_torch(keys)
    cloud.points = wp.from_torch(points[rows[:-1]], wp.vec3)
    cloud.rows = wp.from_torch(rows)
    return cloud


def check_query(points: torch.Tensor, queries: torch.Tensor, radius: float, max_points: int) -> None:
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
    indices = queries.new_full((len(queries), max_points), -1, dtype=torch.int64)
    found = queries.new_empty(len(queries), dtype=torch.int64)
    out = Nearest()
    out.indices = wp.from_torch(indices)
    out.squares = wp.from_torch(queries.new_empty(indices.shape))
    out.found = wp.from_torch(found)
    cloud, probes = (sort_points(given.detach().contiguous(), radius) for given in (points, queries))
    launch(keep_nearest, len(queries), queries.device, cloud, probes, radius, out)
    return BallQueryResult(indices, found.clamp(max=max_points), found > max_points)
