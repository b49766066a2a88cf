"""The ball query's kernels, one thread per query."""

from typing import Any

import warp as wp

from gpulab.layers.checks import GAVE_UP, record_count
from gpulab.layers.launch import WIDTH, Boxes16, Points16, packed, positive
from gpulab.layers.tree import (
    children_in,
    lowest_bit,
    next_leaf,
    point_distances,
    row_at,
    row_in,
    span_of,
    start_walk,
    within,
)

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


@wp.func
def point_distance(leaves: wp.array[Any], leaf: int, lane: int, query: Any):
    """One of `point_distances`, read again: a run-time index would push them out of CUDA's registers."""
    flat = wp.array(ptr=leaves.ptr, shape=(leaves.shape[0], 3, WIDTH), dtype=query.dtype)
    number, slot = positive(leaf), positive(lane)
    point = type(query)(flat[number, 0, slot], flat[number, 1, slot], flat[number, 2, slot])
    return wp.length_sq(point - query)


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
