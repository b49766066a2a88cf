"""A tree of bounding boxes over points that are sorted along a Hilbert curve. It serves a ball that shrinks.

A pack of 16 points is a leaf, and its box is at level 1. Sixteen boxes make one box of the next level. So box `b` of
level `l` holds the slots `s` with `s >> 4 * l == b`, and the tree needs no pointers. The boxes are exact: the order
decides the speed, never the answer.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import warp as wp

from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.devices import path_for
from gpulab.layers.search.launch import launch
from gpulab.layers.search.masks import LANES
from gpulab.layers.search.packs import load, load_wide, store, store_in_pack
from gpulab.layers.search.structs import Struct

CURVE_BITS = 18  # of each axis in a sort key. The other 9 bits number the shell.
UNSORTED_POINTS = 256  # a cloud of up to 16 leaves is quicker to scan than to sort


@wp.func
def hilbert_key(x: int, y: int, z: int) -> wp.int64:
    """Place of a cell on a curve that only ever steps to an adjacent cell (Skilling's method)."""
    key = wp.int64(0)
    for step in range(CURVE_BITS):
        bit = wp.static(CURVE_BITS - 1 - step)  # unrolls the loop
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


@wp.func
def first_row(size: int, level: int) -> int:
    """Where a level starts in `boxes`. The higher levels, a fifteenth of its size, lie before it."""
    return ((size >> (4 * level)) >> 7) + 8 - level


@per_precision
def tree_kernels(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)

    @wp.struct
    class Tree:
        points: wp.array[vec3]
        order: wp.array[wp.int64]  # the point in each slot
        batched: bool
        systems: wp.array[wp.int64]  # if batched, the system in each slot, ascending
        leaves: wp.array[wp.types.matrix((3, LANES), real)]  # NaN where a slot is unused
        boxes: wp.array[wp.types.matrix((6, LANES), real)]  # rows of 16: the low corners, then the high ones

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def curve_keys(
        first: int, points: wp.array[vec3], center: wp.array[vec3], skip: int, keys: wp.array[wp.int64]
    ) -> None:
        """A thread for each point: its shell, then its place on the curve, after the `skip` coarsest bits. Each shell
        around the center is four times the size of the last, so a far point costs the others no resolution."""
        row = first + wp.tid()
        offset = wp.vec3d(load(points, row)) - wp.vec3d(load(center, 0))
        exponent = int(wp.cast(wp.max(wp.abs(offset)), wp.int64) >> wp.int64(52)) - 1022
        shell = wp.clamp((exponent + 1) >> 1, -256, 255)
        scale = wp.cast(wp.int64(1023 + 40 - 2 * shell) << wp.int64(52), wp.float64)  # 2**40 / 4**shell
        cell = wp.vec3i()
        for axis in range(3):
            fixed_point = wp.int64(offset[axis] * scale) + (wp.int64(1) << wp.int64(40))
            cell[axis] = int(fixed_point >> wp.int64(41 - skip - CURVE_BITS))
        store(keys, row, wp.int64(shell + 256) << wp.int64(3 * CURVE_BITS) | hilbert_key(cell[0], cell[1], cell[2]))

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def fill_leaves(first: int, tree: Tree, max_copies: int) -> None:
        """A thread for each slot. Ties go by index, so a point behind `max_copies` copies of itself is left out."""
        slot, point = first + wp.tid(), vec3(real(wp.nan))
        if slot < tree.order.shape[0] and wp.isfinite(tree.points[tree.order[slot]]):
            point = tree.points[tree.order[slot]]
            other = slot - max_copies
            if other >= 0 and (not tree.batched or tree.systems[other] == tree.systems[slot]):
                while other < slot and tree.points[tree.order[other]] == point:
                    other += 1
                point = wp.where(other == slot, vec3(real(wp.nan)), point)
        store_in_pack(tree.leaves, slot, point)

    @wp.func
    def row_minima(matrix: Any, first: int) -> vec3:
        """Of three rows. A NaN never compares as smaller, so it is passed over."""
        least = vec3(real(wp.inf))
        for lane in range(LANES):
            for axis in range(3):
                value = matrix[first + axis, lane]
                least[axis] = wp.where(value < least[axis], value, least[axis])
        return least

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def fit_boxes(first: int, tree: Tree, level: int) -> None:
        """A thread for each box of a level: enclose its 16 children."""
        box, size = first + wp.tid(), tree.order.shape[0]
        low, high = vec3(real(wp.inf)), vec3(real(-wp.inf))
        if level == 1 and box < tree.leaves.shape[0]:
            leaf = load_wide(tree.leaves, box)
            low, high = row_minima(leaf, 0), -row_minima(-leaf, 0)
        elif box <= (size - 1) >> (4 * level):
            children = load_wide(tree.boxes, first_row(size, level - 1) + box)
            low, high = row_minima(children, 0), -row_minima(-children, 3)
        for axis in range(3):
            tree.boxes[first_row(size, level) + box // LANES][axis, box % LANES] = low[axis]
            tree.boxes[first_row(size, level) + box // LANES][axis + 3, box % LANES] = high[axis]

    return SimpleNamespace(Tree=Tree, curve_keys=curve_keys, fill_leaves=fill_leaves, fit_boxes=fit_boxes)


def sort_again(order: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    return order[keys[order].sort(stable=True).indices]


def curve_order(points: torch.Tensor) -> torch.Tensor:
    """A permutation that puts nearby points next to each other."""
    sample = points[:: len(points) // 64 + 1]
    center = sample.topk(len(sample) // 2 + 1, 0, largest=False, sorted=False).values.amax(0, keepdim=True)  # a median

    def keys_after(skip: int) -> torch.Tensor:
        keys, kernel = points.new_empty(len(points), dtype=torch.int64), tree_kernels(points.dtype).curve_keys
        launch(kernel, len(points), points.device, points=points, center=center, skip=skip, keys=keys)
        return keys

    in_order, order = (keys := keys_after(0)).sort(stable=True)
    # Sort crowded cells more finely. On CUDA, looking for one would make the host wait.
    if not path_for(points.device).reading_waits and (np.diff(in_order.numpy()[:: 4 * LANES]) == 0).any():
        return sort_again(keys_after(CURVE_BITS).sort(stable=True).indices, keys)
    return order


def tree_order(points: torch.Tensor, batch: torch.Tensor | None) -> torch.Tensor:
    """The order of the slots: by system, and then along the curve."""
    path, is_small = path_for(points.device), len(points) <= UNSORTED_POINTS
    if batch is None:
        return path.count_up(len(points), points.device) if is_small else curve_order(points)
    if is_small or not path.reading_waits:
        systems, order = batch.sort(stable=True)
        if is_small or (systems[UNSORTED_POINTS:] != systems[:-UNSORTED_POINTS]).all():
            return order
    return sort_again(curve_order(points), batch)


def build_tree(points: torch.Tensor, batch: torch.Tensor | None, order: torch.Tensor, max_copies: int) -> Struct:
    kernels, size = tree_kernels(points.dtype), len(points)
    level, count = 0, -(-size // LANES)
    tree = Struct(kernels.Tree(), points=points, order=order, leaves=points.new_empty(count, 3, LANES))
    box_rows = first_row(size, 1) + -(-count // LANES)  # level 1 comes last
    tree.boxes = points.new_empty(box_rows, 6, LANES)
    if batch is not None:
        tree.set(batched=True, systems=batch[order])
    launch(kernels.fill_leaves, count * LANES, points.device, tree=tree, max_copies=max_copies)
    while level == 0 or count > 1:
        level, count = level + 1, -(-count // LANES)
        launch(kernels.fit_boxes, count * LANES, points.device, tree=tree, level=level)
    return tree
