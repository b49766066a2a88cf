"""The search structure: points sorted along a Hilbert curve, under a tree of bounding boxes.

Sixteen consecutive slots of the sorted order make a leaf, whose box is at level 1. Sixteen boxes
make one box of the next level. So box `b` of level `l` holds the slots `s` with `s >> 4 * l == b`,
and the tree needs no pointers. The boxes are exact: the order decides the speed, never the answer.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import warp as wp

from gpulab.layers.device import on_cuda_path
from gpulab.layers.launch import WIDTH, allocate, launch, packed, positive, quick

SMALL = 256  # a system of up to 16 leaves is quicker to scan than to sort


class Tree(NamedTuple):
    leaves: torch.Tensor  # (leaves, 3, 16) sorted points, NaN where a slot is unused
    boxes: torch.Tensor  # (rows, 6, 16), all levels: see `first_row`
    order: torch.Tensor  # (N,) the row of `points` in each slot
    systems: torch.Tensor | None  # (N,) the batch entry in each slot, ascending


@wp.func
def hilbert_key(x: int, y: int, z: int, bits: int):
    """Place of a cell on a curve that only ever steps to an adjacent cell (Skilling's method)."""
    key = wp.int64(0)
    for step in range(bits):
        bit = bits - 1 - step
        below = (1 << bit) - 1
        a, b, c = (x >> bit) & 1, (y >> bit) & 1, (z >> bit) & 1
        key = (key << wp.int64(3)) | wp.int64(4 * a + 2 * b + c)
        # Mirror or swap axes, so that the curve within this octant joins up with the next one's.
        x ^= below & -a
        swap = (x ^ y) & below & (b - 1)
        x, y = x ^ swap ^ (below & -b), y ^ swap
        swap = (x ^ z) & below & (c - 1)
        x, z = x ^ swap ^ (below & -c), z ^ swap
    for doubling in range(6):  # undo the Gray code
        key ^= key >> wp.int64(1 << doubling)
    return key


def curve_keys(
    first: int,
    points: wp.array[wp.vec3],
    order: wp.array[wp.int64],
    center: wp.array[wp.vec3],
    skip: int,
    bits: int,
    slot_bits: int,
    keys: wp.array[wp.int64],
) -> None:
    """Key = shell, cell, slot. Each shell around the center is four times the size of the last and
    has a grid of its own, so a far point costs the others no resolution."""
    slot = first + wp.tid()
    offset = wp.vec3d(points[row_in(order, slot)]) - wp.vec3d(center[0])
    exponent = int(wp.cast(wp.max(wp.abs(offset)), wp.int64) >> wp.int64(52)) - 1022
    shell = wp.clamp((exponent + 1) >> 1, -64, 63)
    scale = wp.cast(wp.int64(1023 + 40 - 2 * shell) << wp.int64(52), wp.float64)  # 2**40 / 4**shell
    cell = wp.vec3i()
    for axis in range(3):
        fixed_point = wp.int64(offset[axis] * scale) + (wp.int64(1) << wp.int64(40))
        cell[axis] = int(fixed_point >> wp.int64(41 - skip - bits))
    key = (wp.int64(shell + 64) << wp.int64(3 * bits)) | hilbert_key(cell[0], cell[1], cell[2], bits)
    keys[slot] = (key << wp.int64(slot_bits)) | wp.int64(slot)


@wp.func
def row_in(order: wp.array[wp.int64], slot: int):
    """`order[slot]`, where no order at all (None) means the order given."""
    if order.shape[0] == 0:
        return slot
    return int(order[slot])


def ascending(values: Any) -> Any:
    return np.sort(values, 0) if isinstance(values, np.ndarray) else values.sort(0).values  # NumPy's is vectorized


def curve_order(points: torch.Tensor) -> torch.Tensor:
    """A permutation that puts nearby points next to each other."""
    count = points.shape[0]
    slot_bits = count.bit_length()
    bits = min(2 * slot_bits // 3, (56 - slot_bits) // 3)
    sample = ascending(quick(points)[:: count // 64 + 1])
    center = torch.as_tensor(sample[len(sample) // 2, None], device=points.device)  # strays cannot move a median

    def sort_by_level(order: torch.Tensor | None, level: int) -> tuple[torch.Tensor, Any]:
        """A stable sort by the next `bits` of each axis, and the sorted keys."""
        keys: Any = allocate((count,), torch.int64, points.device)
        launch(curve_keys, count, points, points, order, center, level * bits, bits, slot_bits, keys)
        keys = ascending(quick(keys))
        slots = torch.as_tensor(keys & (2**slot_bits - 1), device=points.device)
        return slots if order is None else order[slots], keys

    if on_cuda_path(points):  # looking whether finer cells are needed would make the host wait
        return sort_by_level(sort_by_level(None, 1)[0], 0)[0]
    order, keys = sort_by_level(None, 0)
    cells = keys[:: 4 * WIDTH] >> slot_bits
    if (cells[1:] == cells[:-1]).any():  # a crowded cell: start again from finer ones
        for level in (2, 1, 0):
            order = sort_by_level(None if level == 2 else order, level)[0]
    return order


@wp.func
def first_row(size: int, level: int):
    """Where a level starts in `boxes`. The higher levels, a fifteenth of its size, lie before it."""
    return ((size >> (4 * level)) >> 7) + 8 - level


def fill_leaves(
    first: int,
    points: wp.array[wp.vec3],
    order: wp.array[wp.int64],
    systems: wp.array[wp.int64],
    max_copies: int,
    leaves: wp.array3d[float],
) -> None:
    slot = first + wp.tid()
    point = type(points[0])(leaves.dtype(wp.nan))
    if slot < order.shape[0]:
        point = points[int(order[slot])]
        # Ties go by index, so a point behind `max_copies` copies of itself can never be chosen.
        other = slot - max_copies
        if other >= 0 and (systems.shape[0] == 0 or systems[other] == systems[slot]):
            while other < slot and points[int(order[other])] == point:
                other += 1
            if other == slot:
                point *= leaves.dtype(wp.nan)
    for axis in range(3):
        leaves[slot >> 4, axis, slot & 15] = point[axis]


def fit_boxes(first: int, leaves: wp.array3d[float], size: int, level: int, boxes: wp.array3d[float]) -> None:
    box = first + wp.tid()
    for axis in range(3):
        low, high = boxes.dtype(wp.inf), boxes.dtype(-wp.inf)
        if box <= (size - 1) >> (4 * level):
            for child in range(WIDTH):
                if level == 1:
                    child_low = leaves[box, axis, child]
                    child_high = child_low
                else:
                    row = first_row(size, level - 1) + box
                    child_low = boxes[row, axis, child]
                    child_high = boxes[row, axis + 3, child]
                low = wp.where(child_low < low, child_low, low)  # never picks a NaN
                high = wp.where(child_high > high, child_high, high)
        boxes[first_row(size, level) + (box >> 4), axis, box & 15] = low
        boxes[first_row(size, level) + (box >> 4), axis + 3, box & 15] = high


def sort_points(points: torch.Tensor, batch: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The order of the slots, by system and then along the curve, and each slot's system."""
    size = points.shape[0]
    if batch is None:
        return torch.arange(size, device=points.device) if size <= SMALL else curve_order(points), None
    systems, order = stable_sort(batch)
    if size > SMALL and (on_cuda_path(points) or (systems.numpy()[SMALL:] == systems.numpy()[:-SMALL]).any()):
        order = curve_order(points)
        order = order[stable_sort(batch[order])[1]]
    return order, systems


def stable_sort(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if on_cuda_path(values):
        return values.sort(stable=True)
    order = values.numpy().argsort(kind="stable")  # linear when sorted already, as most batches are
    return torch.from_numpy(values.numpy()[order]), torch.from_numpy(order)


def build_tree(points: torch.Tensor, batch: torch.Tensor | None, max_copies: int = 2**31 - 1) -> Tree:
    """Index contiguous `(N, 3)` points, N > 0. Each system of a batch takes one run of slots."""
    size = points.shape[0]
    order, systems = sort_points(points, batch)
    leaves = points.new_empty(-(-size // WIDTH), 3, WIDTH)
    boxes = points.new_empty((size >> 11) + (size >> 8) + 8, 6, WIDTH)
    launch(fill_leaves, len(leaves) * WIDTH, points, points, order, systems, max_copies, leaves, grain=2**15)
    level, count = 0, len(leaves)
    while level == 0 or count > 1:
        level, count = level + 1, -(-count // WIDTH)
        launch(fit_boxes, count * WIDTH, points, leaves, size, level, boxes)
    return Tree(leaves, boxes, order, systems)


@wp.func
def slots_before(systems: wp.array[wp.int64], system: wp.int64, or_within: bool):
    low, count = int(0), systems.shape[0]
    while count > 0:
        middle = systems[low + (count >> 1)]
        passed = middle < system or (or_within and middle == system)
        low += wp.where(passed, count - (count >> 1), 0)
        count >>= 1
    return low


@wp.func
def span_of(systems: wp.array[wp.int64], batch: wp.array[wp.int64], row: int, size: int):
    """First and last slot of the system that `row` belongs to."""
    if systems.shape[0] == 0:
        return wp.vec2i(0, size - 1)
    return wp.vec2i(slots_before(systems, batch[row], False), slots_before(systems, batch[row], True) - 1)


@wp.func
def children_in(span: wp.vec2i, level: int, box: int):
    """A bit for each child of a box that overlaps the span."""
    low = wp.clamp((span[0] >> (4 * level - 4)) - WIDTH * box, 0, WIDTH)
    high = wp.clamp((span[1] >> (4 * level - 4)) - WIDTH * box + 1, low, WIDTH)
    return (1 << high) - (1 << low)


@wp.func
def lowest_bit(mask: int):
    return wp.bit_count((mask & -mask) - 1)


@wp.func
def row_at(order: wp.array[wp.int64], leaf: int, lane: int):
    rows = packed(order)
    return rows[positive(WIDTH * leaf + lane)]


@wp.func
def point_distances(leaves: wp.array[Any], number: int, query: Any):
    """Squared distances to a leaf's points."""
    all_leaves = packed(leaves)
    leaf = all_leaves[positive(number)]
    squares = type(leaf[0])()
    for lane in range(WIDTH):
        x, y, z = leaf[0, lane] - query[0], leaf[1, lane] - query[1], leaf[2, lane] - query[2]
        squares[lane] = x * x + y * y + z * z
    return squares


@wp.func
def gap(low: Any, high: Any, x: Any):
    inside = wp.where(x < low, low, x)
    return wp.where(high < inside, high, inside) - x


@wp.func
def box_distances(row: Any, query: Any):
    """Squared distances to a row of boxes. They round as the points' do, so never exceed them."""
    squares = type(row[0])()
    for lane in range(WIDTH):
        x = gap(row[0, lane], row[3, lane], query[0])
        y = gap(row[1, lane], row[4, lane], query[1])
        z = gap(row[2, lane], row[5, lane], query[2])
        squares[lane] = x * x + y * y + z * z
    return squares


@wp.func
def within(squares: Any, bound: Any):
    """A bit for each lane at or under the bound."""
    mask = int(0)
    for lane in range(WIDTH):
        mask |= wp.where(squares[lane] <= bound, 1 << lane, 0)
    return mask


@wp.func
def nearest_lane(squares: Any, mask: int):
    """The nearest of the lanes in `mask`, near enough: positive floats sort like their bits."""
    best = int(0x7FFFFFFF)
    for lane in range(WIDTH):
        rank = (wp.cast(wp.float32(squares[lane]), wp.int32) & 0x7FFFFFF0) | lane
        best = wp.min(best, wp.where((mask & (1 << lane)) != 0, rank, 0x7FFFFFFF))
    return best & 15


@wp.struct
class Walk:
    """One thread's way through the tree. It fits in registers."""

    size: int  # points in the tree
    span: wp.vec2i  # the slots to search
    level: int
    box: int
    todo: int  # a bit for each child of `box` still to visit
    stack: wp.uint64  # the same for the four boxes above it
    overflow: wp.uint64  # and for the four above those
    leaf: int


@wp.func
def start_walk(boxes: wp.array[Any], size: int, span: wp.vec2i, query: Any, bound: Any):
    """Start at the smallest box that holds the whole span: a small system skips the upper levels."""
    walk = Walk()
    walk.size = size
    walk.span = span
    walk.level = 2
    walk.box = span[0] >> 8
    if span[0] <= span[1]:
        last = span[1] >> 8
        while walk.box != last:
            walk.level += 1
            walk.box >>= 4
            last >>= 4
        walk.todo = within(child_distances(boxes, walk, query), bound) & children_in(span, walk.level, walk.box)
    return walk


@wp.func
def child_distances(boxes: wp.array[Any], walk: Walk, query: Any):
    rows = packed(boxes)
    return box_distances(rows[positive(first_row(walk.size, walk.level - 1) + walk.box)], query)


@wp.func
def next_leaf(boxes: wp.array[Any], walk: Walk, query: Any, bound: Any, nearest_first: bool):
    """Move `walk.leaf` to the next leaf whose box is within the bound, or to -1 if none is left."""
    walk.leaf = -1
    while walk.leaf < 0:
        child = lowest_bit(walk.todo)
        if nearest_first and walk.todo != 0:
            squares = child_distances(boxes, walk, query)
            walk.todo &= within(squares, bound)  # the bound may have shrunk since
            child = nearest_lane(squares, walk.todo)
        if walk.todo == 0:
            if (walk.stack | walk.overflow) == wp.uint64(0):
                break
            walk.level += 1
            walk.box >>= 4
            walk.todo = int(walk.stack) & 0xFFFF
            walk.stack = (walk.stack >> wp.uint64(16)) | (walk.overflow << wp.uint64(48))
            walk.overflow >>= wp.uint64(16)
        elif walk.level == 2:
            walk.leaf = WIDTH * walk.box + child
            walk.todo ^= 1 << child
        else:
            walk.overflow = (walk.overflow << wp.uint64(16)) | (walk.stack >> wp.uint64(48))
            walk.stack = (walk.stack << wp.uint64(16)) | wp.uint64(walk.todo ^ (1 << child))
            walk.level -= 1
            walk.box = WIDTH * walk.box + child
            walk.todo = within(child_distances(boxes, walk, query), bound)
            walk.todo &= children_in(walk.span, walk.level, walk.box)
    return walk
