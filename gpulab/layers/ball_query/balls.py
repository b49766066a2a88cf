"""What the ball query's kernels read and write, whichever structure they search."""

from collections.abc import Callable
from typing import Any

import torch
import warp as wp

from gpulab.layers.search.compiling import per_precision
from gpulab.layers.search.devices import path_for
from gpulab.layers.search.structs import Struct


def overflow_scale(dtype: torch.dtype) -> float:
    """Scaled by this power of two, no finite points are so far apart that their squared distance overflows."""
    return 2.0**-514 if dtype == torch.float64 else 2.0**-66


@per_precision
def balls_struct(dtype: torch.dtype) -> type:
    real: Any = wp.dtype_from_torch(dtype)

    @wp.struct
    class Balls:
        centers: wp.array[wp.types.vector(3, real)]
        radius: real
        batch: wp.array[wp.int64]  # read only if the points are batched
        order: wp.array[wp.int64]  # each thread's ball, in the low 32 bits

    return Balls


@wp.struct
class Found:
    indices: wp.array2d[wp.int64]
    counts: wp.array[wp.int64]
    truncated: wp.array[bool]


def new_balls(
    queries: torch.Tensor, batch: torch.Tensor | None, radius: float, points: int, sort: Callable[[], torch.Tensor]
) -> Struct:
    """Neighboring threads should read the same points: a CUDA warp then reads each once, and a CPU finds them in
    its cache. There, calling `sort` pays only for more points than the cache can hold."""
    path = path_for(queries.device)
    order = sort() if len(queries) > 32 and points > path.cached_points else path.count_up(len(queries), queries.device)
    return Struct(balls_struct(queries.dtype)(), centers=queries, radius=radius, batch=batch, order=order)
