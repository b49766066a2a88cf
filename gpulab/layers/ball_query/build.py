"""A cloud as the kernels read it, and its grids and trees, each built when a search first needs it."""

import functools
import math
from typing import NamedTuple

import torch

from gpulab.layers.ball_query.grid import build_grid
from gpulab.layers.ball_query.parse import Cloud
from gpulab.layers.ball_query.tree import build_tree, tree_order
from gpulab.layers.search.cells import CELL_MARGIN
from gpulab.layers.search.checks import check_values, search_dtype
from gpulab.layers.search.devices import path_for
from gpulab.layers.search.structs import Struct
from gpulab.layers.torch_internals import assert_on_device

SPARE_SYSTEMS = {"points": 0, "queries": 1}  # after the last one. There are two, so that padding never finds padding.
KEPT_STRUCTURES = 8  # the most recently used ones


class Rows(NamedTuple):
    coordinates: torch.Tensor  # (N, 3) or (B * N, 3), in the search's precision
    batch: torch.Tensor | None  # each row's system
    cloud_size: int  # no system has more rows


def check_lengths(name: str, lengths: torch.Tensor, size: int) -> None:
    rule = f"{name} must be from 0 to the padded size, {size}"
    if path_for(lengths.device).reading_waits:
        assert_on_device(((lengths >= 0) & (lengths.long() <= size)).all(), rule)
        return
    for number, length in enumerate(lengths.tolist()):
        if not 0 <= length <= size:
            raise ValueError(f"{rule}, got {length} for cloud {number}")


def as_rows(name: str, cloud: Cloud) -> Rows:
    """Rows past a length become zeros in a system of their own."""
    given, batch, lengths = cloud
    rows = given.flatten(0, -2).to(search_dtype(given.dtype))
    if given.shape[-1] == 2:
        rows = torch.nn.functional.pad(rows, (0, 1))
    if given.ndim == 2:
        return Rows(rows, None if batch is None else batch.long(), len(rows))
    clouds, size = given.shape[:2]
    batch = torch.arange(clouds, device=given.device)[:, None].expand(clouds, size)
    if lengths is not None:
        check_lengths(f"{name}_lengths", lengths, size)
        padding = torch.arange(size, device=given.device) >= lengths[:, None]
        batch = torch.where(padding, clouds + SPARE_SYSTEMS[name], batch)
        rows = torch.where(padding.flatten()[:, None], 0, rows)
    return Rows(rows, batch.flatten(), size)


def check_rows(name: str, rows: Rows, may_wait: bool) -> None:
    """In a call that must not wait, the device checks, as it does for an index out of range."""
    coordinates, batch, _ = rows
    if may_wait:
        check_values(name, coordinates, f"{name}_batch", batch)
    elif len(coordinates):
        largest = torch.linalg.vector_norm(coordinates, torch.inf)  # one pass, where `isfinite().all()` takes several
        assert_on_device(largest < torch.inf, f"{name} must be finite")
        if batch is not None:
            assert_on_device(batch.min() >= 0, f"{name}_batch must not be negative")


class Structures:
    def __init__(self, cloud: Cloud) -> None:
        self.rows, self.checked = as_rows("points", cloud), False
        points, batch, _ = self.rows
        order = functools.cache(lambda: tree_order(points, batch))

        @functools.lru_cache(KEPT_STRUCTURES)
        def build(kind: str, size: float) -> Struct:
            return build_grid(points, batch, size) if kind == "grid" else build_tree(points, batch, order(), int(size))

        self._build = build

    def check_once(self, may_wait: bool) -> None:
        if not self.checked:
            check_rows("points", self.rows, may_wait)
            self.checked = True

    def grid_for(self, radius: float) -> Struct:
        """Widths are rounded up to 16 steps in each doubling, so a radius that keeps changing needs few grids.
        An infinite radius puts each system in one cell."""
        if radius == math.inf:
            return self._build("grid", radius)
        least = 1e-150 if self.rows.coordinates.dtype == torch.float64 else 1e-18
        fraction, exponent = math.frexp(max(radius, least))
        return self._build("grid", CELL_MARGIN * math.ldexp(math.ceil(32 * fraction) / 32, exponent))

    def tree_for(self, max_points: int) -> Struct:
        """A tree leaves out those copies of a repeated point that could never be kept."""
        return self._build("tree", max_points + 1)
