"""The exercises of lesson 3."""

from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree

from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, KernelExercise, Slips, require
from gpulab.workbook.measure.checks import as_array


class CountInBalls(KernelExercise):
    name = "count_in_balls"

    def inputs(self, draw: Draw, size: int) -> Inputs:
        reach = 2 if size < 10 else 6  # whole numbers put points exactly on the sphere
        return {
            "points": draw.whole(-reach, reach, size, 3).float(),
            "queries": draw.whole(-reach, reach, size // 2 + 1, 3).float(),
            "radius": draw.choice(2.0, 3.0),
        }

    def expected(self, points: np.ndarray, queries: np.ndarray, radius: float) -> np.ndarray:
        return KDTree(points).query_ball_point(queries, radius, return_length=True)

    def slips(self, points: np.ndarray, queries: np.ndarray, radius: float) -> Slips:
        yield "A point exactly on the sphere counts: use <=.", self.expected(points, queries, radius - 1e-6)
        yield "A squared distance is compared with the radius itself.", self.expected(points, queries, radius**0.5)


class CellKeys(Exercise):
    name = "cell_keys"
    sizes = (2, 3, 5, 33, 300)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        reach, side = 2 if size < 10 else 12, draw.choice(1.0, 2.0)
        points = (draw.whole(-reach, reach, size, 3) + 0.5).double() / 4
        if size == self.sizes[-1]:
            # Too small a stride for an axis makes one of these share a key with the next cell along another.
            strides = [2**power for power in range(4, 20)] + [10**power for power in range(1, 7)]
            far = [[0, 0, n] for n in strides] + [[0, n, 0] for n in strides] + [[1, 0, 0], [0, 1, 0]]
            points[: len(far)] = (points.new_tensor(far) + 0.5) * side
        return {"points": points, "size": side}

    def judge(self, got: Any, points: np.ndarray, size: float) -> None:
        cells, keys = np.floor(points / size), as_array(got)
        right_form = keys.shape == (len(points),) and keys.dtype.kind in "iu"
        require(right_form, f"expected {len(points)} integers, got {keys.dtype} {keys.shape}")
        for a, b in np.argwhere((cells[:, None] == cells).all(-1) != (keys[:, None] == keys))[:1]:
            if (np.trunc(points[a] / size) == np.trunc(points[b] / size)).all():
                slip = " Likely slip: rounding toward zero, where it should go down."
            else:
                slip = " Likely slip: an axis has too little room in the key." if keys[a] == keys[b] else ""
            raise AssertionError(f"the cells {cells[a]} and {cells[b]} get the keys {keys[a]} and {keys[b]}.{slip}")


class NeighborhoodMean(Exercise):
    name = "neighborhood_mean"

    def inputs(self, draw: Draw, size: int) -> Inputs:
        cap = min(size + 1, 6)
        padding = torch.arange(cap, device=draw.device) >= draw.whole(0, cap + 1, size, 1)
        return {
            "features": draw.normal(size + 1, 2),
            "indices": draw.whole(0, size, size, cap).masked_fill(padding, -1),
        }

    def expected(self, features: np.ndarray, indices: np.ndarray) -> np.ndarray:
        rows = [features[row[row >= 0]] for row in indices]
        return np.array([row.mean(0) if len(row) else np.zeros(features.shape[1]) for row in rows])

    def slips(self, features: np.ndarray, indices: np.ndarray) -> Slips:
        yield "The padding counts as a point: `features[-1]` is the last one.", features[indices].mean(1)
        masked = features[indices] * (indices >= 0)[..., None]
        yield "The sum is divided by K, and not by the number of points in the ball.", masked.mean(1)
