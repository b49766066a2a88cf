"""The solutions of lesson 6's two kernel exercises, so that the lesson can rank them before the reader has any."""

import warp as wp


@wp.kernel
def with_atomics(e: wp.array2d[float], destination: wp.array[wp.int64], total: wp.array2d[float]) -> None:
    edge, column = wp.tid()
    wp.atomic_add(total, destination[edge], column, e[edge, column])


@wp.kernel
def in_sorted_order(e: wp.array2d[float], starts: wp.array[int], total: wp.array2d[float]) -> None:
    node, column = wp.tid()
    running = float(0)
    for edge in range(starts[node], starts[node + 1]):
        running += e[edge, column]
    total[node, column] = running
