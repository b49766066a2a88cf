"""The points are sorted along a curve, and put in a binary tree of boxes. A thread for each query opens the nearer
boxes first, and keeps the nearest points in a heap. Once that is full, its ball shrinks to the farthest of them.

Limits, all checked: finite float32 or float64 coordinates; up to 2**30 points or queries; `max_points` up to 65,536;
a radius of 0, or from 1e-18 to 1e18 (1e-150 to 1e150 in float64). No `select`, `vmap` or `torch.jit.trace`.
A CPU uses one core. On CUDA the host never waits, so a bad value fails an assertion on the device. A cluster that is
narrower than about 1e-5 of its distance from the middle of all points is searched slowly, though exactly.
"""

import functools
import numbers
import re
from typing import Any, NamedTuple

import torch
import warp as wp

__all__ = ["BallQueryResult", "ball_query"]

ROW_LIMIT = 2**30  # the kernels count in 32 bits
MAX_POINTS = 2**16  # even one query gets the scratch memory of a whole warp
CURVE_BITS = 19  # of each axis in a sort key
LEAF_SIZE = 8  # points in each of the smallest boxes
MOST_PARTS = 16  # a thread joins up to so many boxes, so one launch fits four levels
LANES = 32  # threads in a warp
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
OP_NAMESPACE = "gpulab_short_" + re.sub(r"\W", "_", __name__, flags=re.ASCII)  # one for each copy of this file
warp_stream = functools.cache(wp.stream_from_torch)  # kept, because dropping one unregisters its stream from Warp


class BallQueryResult(NamedTuple):
    indices: torch.Tensor  # (Q, max_points) rows of `points`, nearest first, then -1
    counts: torch.Tensor  # (Q,) slots used
    truncated: torch.Tensor  # (Q,) the ball held more than `max_points`


@wp.func
def hilbert_key(cell: wp.vec3i) -> wp.int64:
    """A cell's place on a curve that only ever steps to an adjacent cell (Skilling's method)."""
    key, digit = wp.int64(0), wp.int32(0)
    for step in range(CURVE_BITS):
        bit = wp.static(CURVE_BITS - 1 - step)
        below = (1 << bit) - 1
        for axis in range(3):
            upper = (cell[axis] >> bit) & 1
            digit ^= upper
            key = (key << wp.int64(1)) | wp.int64(digit)
            # Mirror x, or swap it with this axis, so that the curve in this half joins up with the other's.
            swap = wp.where(upper, 0, (cell[0] ^ cell[axis]) & below)
            cell[0] ^= wp.where(upper, below, swap)
            cell[axis] ^= swap
    return key


@wp.func
def leaves_in(box: int) -> int:
    """Boxes are numbered from left to right: 1, 3, 5 and 7 are leaves, 2 holds 1 and 3, and 4 holds 2 and 6."""
    return box & -box  # its lowest bit


@wp.func
def rows_in(box: int, cloud: wp.vec2i) -> wp.vec2i:
    """The start and stop of the sorted points that belong to both the box and the cloud."""
    start = (box - leaves_in(box)) * (LEAF_SIZE // 2)
    stop = (box + leaves_in(box)) * (LEAF_SIZE // 2)
    return wp.vec2i(wp.max(start, cloud[0]), wp.min(stop, cloud[1]))


@wp.func
def comes_before(a: Any, b: Any) -> bool:
    """Compares two ranks, which are one or two integers long."""
    return wp.where(a[0] == b[0], a[-1] < b[-1], a[0] < b[0])


@wp.func
def add_to_heap(heap: wp.array[Any], slot: int, rank: Any) -> None:
    """In a heap, slot `s` is farther than the slots `2 * s + 1` and `2 * s + 2`. So slot 0 is the farthest."""
    while slot > 0 and comes_before(heap[(slot - 1) >> 1], rank):
        heap[slot] = heap[(slot - 1) >> 1]
        slot = (slot - 1) >> 1
    heap[slot] = rank


@wp.func
def replace_farthest(heap: wp.array[Any], size: int, rank: Any) -> None:
    slot = wp.int32(0)
    while 2 * slot + 1 < size:
        left, right = 2 * slot + 1, wp.min(2 * slot + 2, size - 1)
        farther = left + int(comes_before(heap[left], heap[right]))
        if comes_before(heap[farther], rank):
            break
        heap[slot] = heap[farther]
        slot = farther
    heap[slot] = rank


@functools.cache
def tree_kernels(dtype: torch.dtype) -> dict[str, wp.Kernel]:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    Corners: Any = wp.array2d[vec3]  # of each box: the low one and the high one
    Rank: Any = wp.types.vector(dtype.itemsize // 4, wp.int64)
    # Without fused multiply-adds, the distance to a box rounds like those to its points, and so never exceeds them.
    kernel = wp.kernel(module="unique", module_options={"enable_backward": False, "fuse_fp": False})

    @kernel
    def key_points(points: wp.array[vec3], middle: wp.array[vec3], keys: wp.array[wp.int64]) -> None:
        """Nested cubes around the middle have a curve each, so a far point costs the near ones no detail."""
        p = wp.tid()
        offset = points[p] - middle[0]
        cube = wp.floor(wp.log2(wp.max(wp.abs(offset)) + real(wp.static(torch.finfo(dtype).tiny))) / real(3)) + real(1)
        place = wp.vec3(offset / wp.pow(real(8), cube))  # from -1 to 1 in the smallest cube that holds the point
        cell = wp.vec3i((place + wp.vec3(1.0)) * float(1 << (CURVE_BITS - 1)))
        keys[p] = (wp.int64(cube) << wp.int64(3 * CURVE_BITS)) | hilbert_key(cell)

    @kernel
    def fit_boxes(parts: Corners, indices: wp.array[int], size: int, corners: Corners, lowest: wp.array[int]) -> None:
        """A thread for each box. If it consists of a few parts of `size` points each, it is fitted around them."""
        box = wp.tid() + 1
        rows = rows_in(box, wp.vec2i(0, ROW_LIMIT))
        if 1 < (rows[1] - rows[0]) // size <= MOST_PARTS:
            low, high, index = vec3(real(wp.inf)), vec3(real(-wp.inf)), wp.int32(ROW_LIMIT)
            for part in range(rows[0] // size, wp.min(rows[1] // size, parts.shape[0])):
                low = wp.min(low, parts[part, 0])
                high = wp.max(high, parts[part, 1])
                index = wp.min(index, indices[part])
            corners[box, 0] = low
            corners[box, 1] = high
            lowest[box] = index

    @wp.func
    def rank_of(square: real, index: int) -> Rank:
        """Sorts by squared distance, and then by index. A float that is not negative sorts like its bits."""
        if wp.static(real is wp.float32):
            return Rank((wp.int64(wp.cast(square, wp.int32)) << wp.int64(32)) | wp.int64(wp.uint32(index)))
        if wp.static(real is wp.float64):
            return Rank(wp.cast(square, wp.int64), wp.int64(index))

    @wp.func
    def best_rank(corners: Corners, lowest: wp.array[int], box: int, center: vec3, cloud: wp.vec2i) -> Rank:
        """No point in the box comes before this. The index lets a search skip the later copies of a point."""
        gap = wp.max(vec3(), corners[box, 0] - center) + wp.max(vec3(), center - corners[box, 1])
        rows = rows_in(box, cloud)
        return rank_of(wp.where(rows[0] < rows[1], wp.length_sq(gap), real(wp.inf)), lowest[box])

    @kernel
    def search_tree(
        points: wp.array[vec3],
        order: wp.array[int],
        corners: Corners,
        lowest: wp.array[int],
        queries: wp.array[vec3],
        query_order: wp.array[int],
        clouds: wp.array[wp.vec2i],
        radius: real,
        heaps: wp.array3d[Rank],
        indices: wp.array2d[wp.int64],
        counts: wp.array[int],
    ) -> None:
        """A thread for each query. They are sorted too, so that the threads of a warp open the same boxes."""
        q = query_order[wp.tid()]
        center, cloud = queries[q], clouds[q]
        heap = heaps[wp.tid() // LANES, :, wp.tid() % LANES]  # interleaved, so that a warp's heaps share sectors
        room, count = heap.shape[0], wp.int32(0)
        bound = rank_of(radius * radius, ROW_LIMIT)
        stack, depth = wp.vector(corners.shape[0] // 2, length=32), wp.int32(1)  # boxes to visit: first the largest
        while depth > 0:
            depth -= 1
            box = stack[depth]
            # Walk down to a leaf. If the ball has shrunk, it may no longer reach this box.
            reached = count < room or comes_before(best_rank(corners, lowest, box, center, cloud), bound)
            while reached and leaves_in(box) > 1:
                step = leaves_in(box) >> 1
                left = best_rank(corners, lowest, box - step, center, cloud)
                right = best_rank(corners, lowest, box + step, center, cloud)
                to_nearer = wp.where(comes_before(left, right), -step, step)
                if comes_before(left, bound) and comes_before(right, bound):
                    stack[depth] = box - to_nearer
                    depth += 1
                reached = comes_before(left, bound) or comes_before(right, bound)
                box += to_nearer
            rows = rows_in(box, cloud) if reached else wp.vec2i()
            for p in range(rows[0], rows[1]):
                rank = rank_of(wp.length_sq(points[p] - center), order[p])
                if comes_before(rank, bound):
                    if count < room:
                        add_to_heap(heap, count, rank)
                        count += 1
                    else:
                        replace_farthest(heap, room, rank)
                    if count == room:
                        bound = heap[0]
        # Fill the row from its end, by taking the farthest off the heap again and again.
        counts[q] = count
        for last in range(count - 1, -1, -1):
            if last < indices.shape[1]:
                indices[q, last] = heap[0][-1] & wp.int64(ROW_LIMIT - 1)
            replace_farthest(heap, last, heap[last])

    return {"key_points": key_points, "fit_boxes": fit_boxes, "search_tree": search_tree}


def launch_named(name: str, threads: int, coordinates: torch.Tensor, *inputs: object) -> None:
    """On CUDA, use torch's stream, so that the kernel runs after the torch calls that make its inputs."""
    kernel, device = tree_kernels(coordinates.dtype)[name], coordinates.device
    stream = warp_stream(torch.cuda.current_stream(device)) if device.type == "cuda" else None
    with torch.cuda.device(device if stream else -1):  # or Warp would leave this GPU as the current one
        wp.launch(kernel, threads, [coordinates, *inputs], device=str(device), stream=stream, block_dim=64)


def insist(condition: torch.Tensor, message: str) -> None:
    if condition.is_cpu and not condition:
        raise ValueError(message)
    torch._assert_async(condition, message)  # on CUDA, reading it would make the host wait


def flatten_clouds(name: str, given: torch.Tensor, batch: Any, lengths: Any, spare_cloud: int) -> tuple[Any, Any]:
    """`(N, 3)` coordinates, and each row's cloud if there are several. Rows past a length go to the spare cloud."""
    if given.ndim == 3:
        batch = torch.arange(len(given), device=given.device)[:, None].expand(given.shape[:2])
    elif batch is not None:
        insist((batch >= 0).all(), f"{name}_batch must not be negative")
    if lengths is not None:
        insist(((lengths >= 0) & (lengths.long() <= given.shape[1])).all(), f"{name}_lengths must fit the padded size")
        is_padding = torch.arange(given.shape[1], device=given.device) >= lengths[:, None]
        given, batch = given.masked_fill(is_padding[..., None], 0), batch.masked_fill(is_padding, spare_cloud)
    insist(given.isfinite().all(), f"{name} must be finite")
    rows = torch.nn.functional.pad(given, (0, 3 - given.shape[-1])).flatten(0, -2).contiguous()  # a plane gets z = 0
    return rows, None if batch is None else batch.flatten().long()


def curve_order(rows: torch.Tensor, batch: torch.Tensor | None, middle: torch.Tensor) -> torch.Tensor:
    """The rows' indices, sorted by cloud and then along the curve."""
    keys = rows.new_empty(len(rows), dtype=torch.int64)
    launch_named("key_points", len(rows), rows, middle, keys)
    order = keys.argsort(stable=True).int()
    return order if batch is None else order[batch[order].argsort(stable=True)]


def build_tree(points: torch.Tensor, order: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The sorted points and their indices, and for each box its corners and the lowest index in it."""
    leaves = 2 ** ((len(points) - 1) // LEAF_SIZE).bit_length()  # the last ones may be empty
    corners, lowest = points.new_empty(2 * leaves, 2, 3), order.new_empty(2 * leaves)
    parts, part_size = (points[:, None].expand(-1, 2, 3), order), 1  # at first, each point is a box
    while part_size < leaves * LEAF_SIZE:
        launch_named("fit_boxes", 2 * leaves - 1, *parts, part_size, corners, lowest)
        part_size *= MOST_PARTS
        first = part_size // LEAF_SIZE
        parts = corners[first :: 2 * first], lowest[first :: 2 * first]
    return points, order, corners, lowest


@torch.library.custom_op(f"{OP_NAMESPACE}::ball_query", mutates_args=(), device_types=("cpu", "cuda"))
def ball_query_op(
    points: torch.Tensor, queries: torch.Tensor, radius: float, max_points: int, batches: list[torch.Tensor | None]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each query's indices, and how many points its ball holds, up to `max_points + 1`."""
    indices, counts = empty_balls(points, queries, radius, max_points, batches)
    cloud_size = points.shape[-2]
    points, points_batch = flatten_clouds("points", points, batches[0], batches[1], spare_cloud=-1)
    queries, queries_batch = flatten_clouds("queries", queries, batches[2], batches[3], spare_cloud=-2)
    if len(points) == 0 or len(queries) == 0:
        return indices, counts
    wp.init()
    sample = points[:: len(points) // 64 + 1]
    middle = sample.sort(0).values[None, len(sample) // 2]  # a median, which far points do not move
    order, query_order = curve_order(points, points_batch, middle), curve_order(queries, queries_batch, middle)
    tree = build_tree(points[order], order % cloud_size)  # a dense batch counts within each cloud
    clouds = torch.arange(2, device=points.device) * len(points)  # the start and stop of each query's cloud
    if points_batch is not None:
        clouds = torch.searchsorted(points_batch[order], torch.stack([queries_batch - 1, queries_batch], 1), right=True)
    clouds = clouds.int().expand(len(queries), 2)
    room = min(max_points, cloud_size) + 1  # the extra one tells whether the ball held more
    heaps = indices.new_empty(len(queries) // LANES + 1, room, LANES, points.itemsize // 4)
    results = indices.view(-1, max_points), counts.view(-1)
    launch_named("search_tree", len(queries), *tree, queries, query_order, clouds, radius, heaps, *results)
    return indices, counts


@ball_query_op.register_fake
def empty_balls(points: Any, queries: Any, radius: float, max_points: int, batches: Any) -> tuple[Any, Any]:
    shape = queries.shape[:-1]
    return queries.new_full((*shape, max_points), -1, dtype=torch.int64), queries.new_zeros(shape, dtype=torch.int32)


def check_cloud(name: str, given: Any, batch: Any, lengths: Any) -> None:
    if not isinstance(given, torch.Tensor) or given.dtype not in (torch.float32, torch.float64):
        got = given.dtype if isinstance(given, torch.Tensor) else type(given)
        raise TypeError(f"{name} must be a float32 or float64 tensor, got {got}")
    if given.ndim not in (2, 3) or given.shape[-1] not in (2, 3) or given.numel() > ROW_LIMIT * given.shape[-1]:
        raise ValueError(f"{name} must be (N, D) or (B, N, D), D 2 or 3, in up to 2**30 rows, got {tuple(given.shape)}")
    for kind, value, ndim in (("batch", batch, 2), ("lengths", lengths, 3)):
        fits = isinstance(value, torch.Tensor) and value.dtype in INTEGERS and value.device == given.device
        if value is not None and not (fits and value.shape == given.shape[:1] and given.ndim == ndim):
            raise ValueError(f"{name}_{kind} needs {ndim}-D {name}, and must be len({name}) integers on their device")


def ball_query(
    points: torch.Tensor,
    queries: torch.Tensor,
    radius: float,
    max_points: int,
    *,
    points_batch: torch.Tensor | None = None,
    queries_batch: torch.Tensor | None = None,
    points_lengths: torch.Tensor | None = None,
    queries_lengths: torch.Tensor | None = None,
) -> BallQueryResult:
    """The nearest `max_points` of the `(N, D)` points at a distance `<= radius` from each query. Ties go by index.
    In a ragged batch, `points_batch` and `queries_batch` give each row's cloud. A dense batch is `(B, N, D)`: its
    indices count within each cloud, and the rows past the `(B,)` lengths are ignored."""
    check_cloud("points", points, points_batch, points_lengths)
    check_cloud("queries", queries, queries_batch, queries_lengths)
    forms = [(given.dtype, given.device, *given.shape[:-2], given.shape[-1]) for given in (points, queries)]
    if forms[0] != forms[1]:
        raise ValueError(f"points and queries must agree in dtype, device, B and D, got {forms[0]} and {forms[1]}")
    if (points_batch is None) != (queries_batch is None):
        raise ValueError("points_batch and queries_batch go together")
    largest = 1e18 if points.dtype == torch.float32 else 1e150  # a square must neither overflow nor vanish
    if not (isinstance(radius, (float, numbers.Real)) and (radius == 0 or 1 / largest <= radius <= largest)):
        raise ValueError(f"radius must be a Python number, 0 or from {1 / largest:g} to {largest:g}, got {radius!r}")
    if not (isinstance(max_points, (numbers.Integral, torch.SymInt)) and 1 <= max_points <= MAX_POINTS):
        raise ValueError(f"max_points must be an int from 1 to {MAX_POINTS:,}, got {max_points!r}")
    batches = [points_batch, points_lengths, queries_batch, queries_lengths]
    op = getattr(torch.ops, OP_NAMESPACE).ball_query  # by name, since running this file again replaces the op
    indices, counts = op(points.detach(), queries.detach(), float(radius), int(max_points), batches)
    return BallQueryResult(indices, counts.clamp(max=max_points).long(), counts > max_points)
