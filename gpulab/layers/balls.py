"""What the ball query's kernels read and write, whichever structure they search."""

from collections.abc import Callable
from typing import Any

import torch
import warp as wp

from gpulab.layers.search.compiling import per_precision
from gpulab.layers.search.devices import on_cuda_path
from gpulab.layers.search.launch import set_fields
from gpulab.layers.search.tree import count_up

CACHED_POINTS = 2**18  # so many points fit in a CPU's cache, with their cells or their tree


def overflow_scale(dtype: torch.dtype) -> float:
    """Scaled by this power of two, no finite points are so far apart that their squared distance overflows."""
    return 2.0**-514 if dtype == torch.float64 else 2.0**-66


@per_precision
def balls_struct(dtype: torch.dtype) -> Any:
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
    queries: torch.Tensor, batch: torch.Tensor | None, radius: float, points: int, sort: Callable[[], Any]
) -> Any:
    """Neighboring threads should read the same points: a CUDA warp then reads each once, and a CPU finds them in
    its cache. There, calling `sort` pays only for more points than the cache can hold."""
    pays = len(queries) > 32 and (on_cuda_path(queries.device) or points > CACHED_POINTS)
    order = sort() if pays else count_up(len(queries), queries.device)
    return set_fields(balls_struct(queries.dtype)(), centers=queries, radius=radius, batch=batch, order=order)
