"""The cell lists and trees of one cloud of points, each built when a search first needs it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from gpulab.layers.ball_cells import build_grid
from gpulab.layers.clouds import Cloud, as_rows, check_rows
from gpulab.layers.search.cells import CELL_MARGIN
from gpulab.layers.search.tree import build_tree, tree_order

KEPT_STRUCTURES = 8  # the most recently used ones


class Structures:
    def __init__(self, cloud: Cloud) -> None:
        self.rows, self.checked = as_rows("points", cloud), False
        points, batch, _ = self.rows
        order = functools.cache(lambda: tree_order(points, batch))

        @functools.lru_cache(KEPT_STRUCTURES)
        def build(kind: str, size: Any) -> Any:
            return build_grid(points, batch, size) if kind == "grid" else build_tree(points, batch, order(), size)

        self._build: Callable[[str, float], Any] = build

    def check_once(self, may_wait: bool) -> None:
        if not self.checked:
            check_rows("points", self.rows, may_wait)
            self.checked = True

    def grid_for(self, radius: float) -> Any:
        """Widths are rounded up to 16 steps in each doubling, so a radius that keeps changing needs few grids.
        An infinite radius puts each system in one cell."""
        if radius == math.inf:
            return self._build("grid", radius)
        least = 1e-150 if self.rows.coordinates.dtype == torch.float64 else 1e-18
        fraction, exponent = math.frexp(max(radius, least))
        return self._build("grid", CELL_MARGIN * math.ldexp(math.ceil(32 * fraction) / 32, exponent))

    def tree_for(self, max_points: int) -> Any:
        """A tree leaves out those copies of a repeated point that could never be kept."""
        return self._build("tree", max_points + 1)
