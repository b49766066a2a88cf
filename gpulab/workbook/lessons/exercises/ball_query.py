"""The exercises of lesson 3."""

from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from gpulab.lockstep import Counts
from gpulab.workbook.lessons.exercises.budgets import Limit, Limits, coalesced_stores
from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, Slips, require
from gpulab.workbook.lessons.exercises.kernel_exercise import BareKernelExercise, KernelExercise, output_of, unwritten
from gpulab.workbook.measure.check_inputs import as_array


def on_quarters(draw: Draw, reach: int, *shape: int) -> torch.Tensor:
    """Up to `reach` quarters either side of zero. float32 holds them exactly, so some distances equal a radius."""
    return draw.whole(-reach, reach + 1, *shape) / 4


def on_or_just_under(draw: Draw, *radii: float) -> float:
    """A radius that puts some points on the sphere, or just outside it."""
    return draw.choice(*radii) - draw.choice(0, 0.0001)


def padded_indices(draw: Draw, points: int, rows: int, cap: int) -> torch.Tensor:
    """Indices below `points`, and then -1 for any part of each row, from none of it to all."""
    padding = torch.arange(cap, device=draw.device) >= draw.whole(0, cap + 1, rows, 1)
    return draw.whole(0, points, rows, cap).masked_fill(padding, -1)


def count_with_scipy(points: np.ndarray, queries: np.ndarray, radius: float) -> np.ndarray:
    return KDTree(points).query_ball_point(queries, radius, return_length=True)


def counting_slips(points: np.ndarray, queries: np.ndarray, radius: float) -> Slips:
    yield "A point exactly on the sphere counts: use <=.", count_with_scipy(points, queries, radius - 1e-6)
    yield "A point just outside the sphere is counted.", count_with_scipy(points, queries, radius + 0.001)
    yield "A squared distance is compared with the radius itself.", count_with_scipy(points, queries, radius**0.5)
    yield "The radius is rounded to a whole number.", count_with_scipy(points, queries, int(radius))
    yield "A distance is compared with the square of the radius.", count_with_scipy(points, queries, radius**2)


class CountInBalls(KernelExercise):
    sizes = (1, 2, 3, 5, 33, 1100)
    expected = staticmethod(count_with_scipy)
    slips = staticmethod(counting_slips)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        reach = 2 if size < 10 else 4
        points = size + 2 if size < 100 else 6  # so few that a lone thread finishes, and is told what is wrong
        return {
            "points": on_quarters(draw, reach, points, 3),
            "queries": on_quarters(draw, reach, size, 3),
            "radius": on_or_just_under(draw, 0.5, 0.75, 1.25, 1.5),
        }

    def threads_wanted(self, queries: torch.Tensor, **others: Any) -> int:
        return len(queries)


class CountInPipe(BareKernelExercise):
    sizes = (1, 2, 3, 5, 33, 2000)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        half_length = 2 + size // 8

        def in_the_pipe(count: int) -> torch.Tensor:
            return torch.cat([on_quarters(draw, half_length, count, 1), on_quarters(draw, 1, count, 2)], 1)

        points = in_the_pipe(size)
        points = points[points[:, 0].argsort(stable=True)]
        return {
            "xs": torch.cat([points[:, 0], points.new_tensor([torch.inf])]),
            "points": points,
            "queries": in_the_pipe(min(size + 2, 64)),
            "radius": on_or_just_under(draw, 0.5, 0.75, 1.25),
        }

    def threads_wanted(self, queries: torch.Tensor, **others: Any) -> int:
        return len(queries)

    def call(self, answer: Any, xs: torch.Tensor, points: torch.Tensor, queries: torch.Tensor, radius: float) -> Any:
        counts = unwritten(queries.new_empty(len(queries), dtype=torch.int32))
        return output_of(answer, len(queries), xs, points, queries, radius, counts)

    def expected(self, xs: np.ndarray, points: np.ndarray, queries: np.ndarray, radius: float) -> np.ndarray:
        return count_with_scipy(points, queries, radius)

    def slips(self, xs: np.ndarray, points: np.ndarray, queries: np.ndarray, radius: float) -> Slips:
        yield from counting_slips(points, queries, radius)
        offsets = points - queries[:, None]
        inside, along = np.square(offsets).sum(2) <= radius**2, offsets[..., 0]
        yield "The run starts at the query's own x, and not a radius before it.", (inside & (along >= 0)).sum(1)
        yield "The run ends too soon: it must include x = center[0] + radius.", (inside & (along < radius)).sum(1)
        yield "Every point of the run is counted, without a test of its distance.", (abs(along) <= radius).sum(1)

    def budget(self, work: Counts, queries: torch.Tensor, **others: Any) -> Limits:
        advice = "Jump to the start of the run with wp.lower_bound, and stop at its end."
        yield Limit("instructions a query", work.instructions / len(queries), advice, at_most=100)


class NeighborDistances(KernelExercise):
    dtypes = (torch.float32,)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        reach = draw.choice(0.2, 2.0, 50.0)
        return {
            "points": draw.uniform(-reach, reach, size + 3, 3),
            "queries": draw.uniform(-reach, reach, size, 3),
            "indices": padded_indices(draw, size + 3, size, cap=min(size + 1, 16)),
        }

    def threads_wanted(self, indices: torch.Tensor, **others: Any) -> int:
        return indices.numel()

    def expected(self, points: np.ndarray, queries: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return np.where(indices >= 0, np.take_along_axis(cdist(queries, points), indices, 1), 0)

    def slips(self, points: np.ndarray, queries: np.ndarray, indices: np.ndarray) -> Slips:
        right = self.expected(points, queries, indices)
        yield "These are the squares of the distances.", right**2
        yield "Point 0 is taken for padding: use >= 0.", right * (indices > 0)

    def budget(self, work: Counts, indices: torch.Tensor, **others: Any) -> Limits:
        advice = "Neighboring lanes should write neighboring slots: launch with the table's shape."
        yield from coalesced_stores(work, indices.numel(), 5, advice)


class CellKeys(Exercise):
    sizes = (2, 3, 5, 33, 300)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        reach, side = 2 if size < 10 else 12, draw.choice(0.25, 0.75, 2.5)
        points = (draw.whole(-reach, reach, size, 3) + 0.5) / 4  # never on the face of a cell
        if size == self.sizes[-1]:
            # Too small a stride for an axis makes one of these share a key with the next cell along another.
            strides = [2**power for power in range(4, 20)] + [10**power for power in range(1, 7)]
            far = [[0, 0, n] for n in strides] + [[0, n, 0] for n in strides] + [[1, 0, 0], [0, 1, 0]]
            far += [[0, 1, 10**6 - 2**20], [1, 10**6 - 2**20, 0]]  # the range reaches both ways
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
    forbids_loops_and_waits = True

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {
            "features": draw.uniform(-9, 9, size + 3, draw.choice(1, 2, 7)),
            "indices": padded_indices(draw, size + 3, size, cap=min(size + 1, 9)),
        }

    def expected(self, features: np.ndarray, indices: np.ndarray) -> np.ndarray:
        rows = [features[row[row >= 0]] for row in indices]
        return np.array([row.mean(0) if len(row) else np.zeros(features.shape[1]) for row in rows])

    def slips(self, features: np.ndarray, indices: np.ndarray) -> Slips:
        yield "The padding counts as a point: `features[-1]` is the last one.", features[indices].mean(1)
        masked = features[indices] * (indices >= 0)[..., None]
        yield "The sum is divided by K, and not by the number of points in the ball.", masked.mean(1)
