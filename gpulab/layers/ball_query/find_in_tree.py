"""The kernel that searches a tree, for `select="nearest"`: once a ball is full, it shrinks to its farthest point.

While a thread searches, its row of the result holds keys: the leading bits of the squared distance, then the point's
index. Positive floats sort like their bits, so comparing two keys as integers is "nearest, ties by index".
"""

from typing import Any

import torch
import warp as wp

from gpulab.layers.ball_query.balls import Found, balls_struct, overflow_scale
from gpulab.layers.ball_query.tree import first_row, tree_kernels
from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.masks import LANES, lanes_between, lanes_within, take_lane
from gpulab.layers.search.packs import load, load_wide, squared_distances, store

INT_MAX = 2**31 - 1  # also the mask that takes the index out of a key
UNTESTED = 2**LANES  # this bit of `Walk.todo` says that the children have yet to be tested against the ball
Masks: Any = wp.types.vector(5, int)  # for levels 4 to 8


@wp.struct
class Walk:
    """One thread's way through the upper levels of the tree."""

    span: wp.vec2i  # the first and last slot of its system
    level: int
    box: int
    todo: int  # a bit for each child of `box` still to visit
    above: Masks  # the same for each of the boxes above it


@wp.func
def slots_before(systems: wp.array[wp.int64], system: wp.int64, or_within: bool) -> int:
    """A binary search for the first slot of a system, or `or_within` for the first one after it."""
    low, count = wp.int32(0), systems.shape[0]
    while count > 0:
        middle = load(systems, low + (count >> 1))
        low += wp.where(middle < system or (or_within and middle == system), count - (count >> 1), 0)
        count >>= 1
    return low


@wp.func
def box_of(slot: int, level: int) -> int:
    return (slot >> 4) >> (4 * level - 4)  # in two steps, since a shift by 32 is undefined


@wp.func
def children_in(span: wp.vec2i, level: int, box: int) -> int:
    """A bit for each child of a box that overlaps the span."""
    return lanes_between((span[0] >> (4 * level - 4)) - LANES * box, (span[1] >> (4 * level - 4)) - LANES * box + 1)


@wp.func
def start_walk(tree: Any, balls: Any, row: int) -> Walk:
    """From the smallest box that holds the ball's whole system. At level 2, there is nothing to walk."""
    span, level = wp.vec2i(0, tree.order.shape[0] - 1), wp.int32(2)
    if tree.batched:
        system = balls.batch[row]
        span = wp.vec2i(slots_before(tree.systems, system, False), slots_before(tree.systems, system, True) - 1)
    if span[0] > span[1]:
        return Walk(span, 3, 0, 0, Masks())
    while box_of(span[0], level) != box_of(span[1], level):
        level += 1
    box = box_of(span[0], level)
    return Walk(span, level, box, wp.where(level == 2, 0, children_in(span, level, box)), Masks())


@wp.func
def gap(x: Any, low: Any, high: Any):
    inside = wp.where(x < low, low, x)  # `wp.clamp` minds NaNs, which costs a CPU time
    return wp.where(high < inside, high, inside) - x


@per_precision
def nearest_kernel(dtype: torch.dtype, unbounded: bool = False) -> wp.Kernel:
    """The `unbounded` kernel is a second pass for an infinite radius. It searches again where the first pass ran out
    of points, and can also order those whose squared distance overflows, which makes every comparison slower."""
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)
    Squares: Any = wp.types.vector(LANES, real)
    Tree: Any = tree_kernels(dtype).Tree
    Balls: Any = balls_struct(dtype)
    Bits, dropped_bits = (wp.int64, 32) if dtype == torch.float64 else (wp.int32, 0)  # of a square, in a key
    shrink = overflow_scale(dtype)

    @wp.func
    def leading_bits(square: real) -> int:
        return int(wp.cast(square, Bits) >> Bits(dropped_bits))

    @wp.func
    def overflowed(key: wp.int64) -> bool:
        return int(key >> wp.int64(32)) == leading_bits(real(wp.inf))

    @wp.func
    def just_beyond(key: wp.int64) -> real:
        """A squared distance beyond which nothing can beat the key."""
        if wp.static(unbounded):
            if overflowed(key):
                return real(wp.inf)
        return wp.cast(Bits((key | wp.int64(0xFFFFFFFF)) >> wp.int64(32 - dropped_bits)), real)

    @wp.func
    def shrunk_square(point: vec3, center: vec3) -> real:
        return wp.length_sq(point * real(shrink) - center * real(shrink))

    @wp.func
    def farther(a: wp.int64, b: wp.int64, tree: Tree, center: vec3) -> bool:
        if wp.static(unbounded):
            if overflowed(wp.min(a, b)):
                excess = shrunk_square(tree.points[int(a)], center) - shrunk_square(tree.points[int(b)], center)
                return excess > 0.0 or (excess == 0.0 and a > b)
        if dropped_bits == 0 or (a ^ b) >> wp.int64(32) != 0:
            return a > b
        # What ties in the leading bits is measured again.
        difference = wp.length_sq(tree.points[int(a)] - center) - wp.length_sq(tree.points[int(b)] - center)
        return difference > 0.0 or (difference == 0.0 and a > b)

    @wp.func
    def sift_down(heap: wp.array[wp.int64], size: int, hole: int, key: wp.int64, tree: Tree, center: vec3):
        """Put `key` at or below `hole` in a heap that has its farthest key on top."""
        # It always runs to the bottom, swapping or not: no branch to mispredict, no diverging threads.
        while hole < size >> 1:
            left = 2 * hole + 1
            left_key, right_key = load(heap, left), load(heap, wp.min(left + 1, size - 1))
            go_right = farther(right_key, left_key, tree, center)
            child_key = wp.where(go_right, right_key, left_key)
            sinks = farther(child_key, key, tree, center)
            store(heap, hole, wp.where(sinks, child_key, key))
            key = wp.where(sinks, key, child_key)
            hole = left + int(go_right)
        store(heap, hole, key)

    @wp.func
    def heapify(heap: wp.array[wp.int64], size: int, tree: Tree, center: vec3):
        for hole in range(size // 2 - 1, -1, -1):
            sift_down(heap, size, hole, load(heap, hole), tree, center)

    @wp.func
    def child_distances(tree: Tree, level: int, box: int, center: vec3) -> Squares:
        """Squared distances to the 16 boxes in a box. They round as the points' do, so never exceed them."""
        row, squares = load_wide(tree.boxes, first_row(tree.order.shape[0], level - 1) + box), Squares()
        for lane in range(LANES):
            x = gap(center[0], row[0, lane], row[3, lane])
            y = gap(center[1], row[1, lane], row[4, lane])
            z = gap(center[2], row[2, lane], row[5, lane])
            squares[lane] = x * x + y * y + z * z
        return squares

    @wp.func
    def take_nearest(squares: Squares, mask: wp.ref[int]) -> int:
        """Remove the nearest lane, or one that is near enough, from the mask, and return its number."""
        best = wp.int32(INT_MAX)
        for lane in range(LANES):
            rank = leading_bits(squares[lane]) & ~15 | lane
            best = wp.min(best, wp.where(mask & (1 << lane) != 0, rank, INT_MAX))
        mask ^= 1 << (best & 15)
        return best & 15

    @wp.func
    def next_twig(tree: Tree, walk: wp.ref[Walk], center: vec3, bound: real, nearest_first: bool) -> int:
        """The next box of level 2, which holds 16 leaves, that reaches the ball. Or -1 if none is left."""
        while walk.todo != 0 or wp.max(walk.above) != 0:
            if walk.todo == 0:
                walk.todo = walk.above[0]
                walk.above = Masks(walk.above[1], walk.above[2], walk.above[3], walk.above[4], 0)
                walk.level += 1
                walk.box >>= 4
                continue
            child = wp.int32(0)
            if nearest_first or walk.todo >= UNTESTED:
                squares = child_distances(tree, walk.level, walk.box, center)
                walk.todo &= lanes_within(squares, bound)
                if walk.todo == 0:
                    continue
                child = take_nearest(squares, walk.todo) if nearest_first else take_lane(walk.todo)
            else:
                child = take_lane(walk.todo)
            child += LANES * walk.box
            if walk.level == 3:
                return child
            walk.above = Masks(walk.todo, walk.above[0], walk.above[1], walk.above[2], walk.above[3])
            walk.level -= 1
            walk.box = child
            walk.todo = children_in(walk.span, walk.level, child) | UNTESTED
        return -1

    @wp.func
    def key_of(tree: Tree, leaf: int, lane: int, center: vec3) -> wp.int64:
        """The distance is computed again: picking it by a run-time lane would push all 16 out of CUDA's registers."""
        values = wp.array(ptr=tree.leaves.ptr, shape=(tree.leaves.shape[0], 3, LANES), dtype=real)
        pack, column = leaf & INT_MAX, lane & 15  # as in `load`, this shows that neither is negative
        point = vec3(values[pack, 0, column], values[pack, 1, column], values[pack, 2, column])
        index = load(tree.order, LANES * leaf + lane)
        return wp.int64(leading_bits(wp.length_sq(point - center))) << wp.int64(32) | index

    @wp.func
    def sort_nearest_first(keys: wp.array[wp.int64], count: int, is_heap: bool, tree: Tree, center: vec3):
        """A heapsort, unless the keys came in order, as those of equal points do."""
        in_order = wp.int32(1)
        while in_order < count and farther(load(keys, in_order), load(keys, in_order - 1), tree, center):
            in_order += 1
        if in_order >= count:
            return
        if not is_heap:
            heapify(keys, count, tree, center)
        for done in range(count - 1):
            last = count - 1 - done
            key = load(keys, last)
            store(keys, last, load(keys, 0))
            sift_down(keys, last, 0, key, tree, center)

    @wp.func
    def keys_to_indices(keys: wp.array[wp.int64], count: int):
        slot = wp.int32(0)
        while slot < keys.shape[0]:
            store(keys, slot, wp.where(slot < count, load(keys, slot) & wp.int64(INT_MAX), wp.int64(-1)))
            slot += 1

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def find_nearest(first: int, tree: Tree, balls: Balls, out: Found) -> None:
        """A thread for each ball: visit the leaves that reach it, and keep the nearest points. The order of the
        visits matters only for the first leaf and once the ball is full, so only then is the nearest one picked."""
        row = int(balls.order[first + wp.tid()])
        center, bound, keys = load(balls.centers, row), balls.radius * balls.radius, out.indices[row]
        if wp.static(unbounded):
            if out.truncated[row] or not wp.isfinite(center):
                return
            bound = real(wp.inf)
        count, farthest, is_heap, truncated = wp.int32(0), wp.int64(-1), wp.bool(False), wp.bool(False)
        walk = start_walk(tree, balls, row)
        twig = walk.box if walk.level == 2 else next_twig(tree, walk, center, bound, True)
        while twig >= 0:
            leaf_squares = child_distances(tree, 2, twig, center)
            leaves = children_in(walk.span, 2, twig) & lanes_within(leaf_squares, bound)
            while leaves != 0:
                child = take_nearest(leaf_squares, leaves) if truncated or count == 0 else take_lane(leaves)
                leaf = LANES * twig + child
                squares = squared_distances(load_wide(tree.leaves, leaf), center)
                hits = children_in(walk.span, 1, leaf) & lanes_within(squares, bound)
                while hits != 0:
                    key = key_of(tree, leaf, take_lane(hits), center)
                    if count < keys.shape[0]:
                        store(keys, count, key)
                        farthest = wp.where(farther(key, farthest, tree, center), key, farthest)
                        count += 1
                        continue
                    if farther(farthest, key, tree, center):
                        if not is_heap:
                            heapify(keys, count, tree, center)
                        sift_down(keys, count, 0, key, tree, center)
                        farthest, is_heap = load(keys, 0), True
                    bound, truncated = wp.min(bound, just_beyond(farthest)), True
                if truncated:
                    leaves &= lanes_within(leaf_squares, bound)
            twig = next_twig(tree, walk, center, bound, truncated or count == 0)
        sort_nearest_first(keys, count, is_heap, tree, center)
        keys_to_indices(keys, count)
        out.counts[row] = wp.int64(count)
        out.truncated[row] = truncated

    return find_nearest
