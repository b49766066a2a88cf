"""Points that are searched again and again keep the structures that were built for them."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from gpulab.layers.ball_cells import build_grid
from gpulab.layers.search.cells import CELL_MARGIN
from gpulab.layers.search.checks import FLOATS, INTEGERS, check_batch, check_tensor, search_dtype
from gpulab.layers.search.launch import OP_NAMESPACE, on_cuda_path
from gpulab.layers.search.tree import build_tree, tree_order

__all__ = ["PointIndex"]

POINTS_PADDING, QUERIES_PADDING = 0, 1  # two spare systems, so that padding never finds padding


class Cloud(NamedTuple):
    given: torch.Tensor  # (N, D) or (B, N, D)
    rows: torch.Tensor  # the same as (N, 3) or (B * N, 3), in the search's precision
    batch: torch.Tensor | None  # each row's system, as (N,) or (B, N)


def parse_cloud(name: str, given: Any, batch_name: str, batch: Any) -> Cloud:
    check_tensor(name, given, FLOATS)
    if given.ndim not in (2, 3) or given.shape[-1] not in (2, 3):
        raise ValueError(f"{name} must have shape (N, D) or (B, N, D) with D 2 or 3, got {tuple(given.shape)}")
    rows = given.detach().flatten(0, -2).to(search_dtype(given.dtype))
    if given.ndim == 3:
        if batch is not None:
            raise ValueError(f"batch vectors need (N, D) {name}, but {batch_name} came with {tuple(given.shape)}")
        batch = torch.arange(given.shape[0], device=given.device)[:, None].expand(given.shape[:2]).contiguous()
    elif batch is not None:
        batch = check_batch(batch_name, batch, given)
    return Cloud(given, torch.nn.functional.pad(rows, (0, 1)) if given.shape[-1] == 2 else rows, batch)


@torch.library.custom_op(f"{OP_NAMESPACE}::padding_mask", mutates_args=())
def padding_mask_op(lengths: torch.Tensor, size: int, name: str) -> torch.Tensor:
    """`(B, size)`: the rows past each length. It is an op so that a compiled call checks the lengths too."""
    if not on_cuda_path(lengths.device):
        for number, length in enumerate(lengths.tolist()):
            if not 0 <= length <= size:
                raise ValueError(f"{name} must be from 0 to the padded size, {size}, got {length} for cloud {number}")
    return torch.arange(size, device=lengths.device) >= lengths[:, None]


@padding_mask_op.register_fake
def padding_mask_shape(lengths: torch.Tensor, size: int, name: str) -> torch.Tensor:
    return lengths.new_empty(lengths.shape[0], size, dtype=torch.bool)


def set_padding_aside(cloud: Cloud, name: str, lengths: Any, spare_system: int) -> Cloud:
    """Rows past a length become zeros in a system of their own, which is `spare_system` places after the last."""
    if lengths is None:
        return cloud
    shape = cloud.given.shape
    if cloud.batch is None or len(shape) != 3:
        raise ValueError(f"{name} needs a dense batch of shape (B, N, D), got {tuple(shape)}")
    check_tensor(name, lengths, INTEGERS, cloud.given.device)
    if lengths.shape != shape[:1]:
        raise ValueError(f"{name} must have shape ({shape[0]},), one for each cloud, got {tuple(lengths.shape)}")
    padding = padding_mask_op(lengths, shape[1], name)
    batch = torch.where(padding, shape[0] + spare_system, cloud.batch)
    return Cloud(cloud.given, torch.where(padding.flatten()[:, None], 0, cloud.rows), batch)


class PointIndex:
    """Stands in for `points` and `points_batch` in `ball_query`, `ball_pairs` and `BallQuery`, and builds nothing
    twice. It keeps a copy, so a later change to `points` does not reach it: make a new one after they move.
    `lengths` stands in for `points_lengths`."""

    def __init__(
        self, points: torch.Tensor, batch: torch.Tensor | None = None, lengths: torch.Tensor | None = None
    ) -> None:
        parse_cloud("points", points, "batch", batch)
        self._batch = None if batch is None else batch.clone()
        cloud = parse_cloud("points", points.clone(), "batch", self._batch)
        self._cloud = set_padding_aside(cloud, "lengths", lengths, POINTS_PADDING)
        self._lengths = None if lengths is None else lengths.clone()
        # A torch op takes only tensors, so the structures ride on one. That works in a compiled call too.
        if not torch.compiler.is_compiling():
            vars(self._cloud.rows)["kept_structures"] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PointIndex, (self._cloud.given.detach(), self._batch, self._lengths)


def built_once(points: torch.Tensor, key: Hashable, build: Callable[[], Any]) -> Any:
    """`build()`, or what it gave before if the points are a `PointIndex`'s."""
    kept = getattr(points, "kept_structures", {})
    if key in kept:
        return kept[key]
    if points.is_cuda and torch.cuda.is_current_stream_capturing():
        return build()  # not kept: a graph's kernels only run when it is replayed
    return kept.setdefault(key, build())


def grid_for(points: torch.Tensor, batch: torch.Tensor | None, radius: float) -> Any:
    """Widths are rounded up to 16 steps in each doubling, so a radius that keeps changing needs few grids.
    An infinite radius puts each system in one cell."""
    if radius == math.inf:
        return built_once(points, ("grid", radius), lambda: build_grid(points, batch, radius))
    fraction, exponent = math.frexp(max(radius, 1e-150 if points.dtype == torch.float64 else 1e-18))
    width = CELL_MARGIN * math.ldexp(math.ceil(32 * fraction) / 32, exponent)
    return built_once(points, ("grid", width), lambda: build_grid(points, batch, width))


def tree_for(points: torch.Tensor, batch: torch.Tensor | None, max_points: int) -> Any:
    order = built_once(points, "order", lambda: tree_order(points, batch))
    return built_once(points, ("tree", max_points), lambda: build_tree(points.detach(), batch, order, max_points + 1))
