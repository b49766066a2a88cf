"""The exercises of lesson 5."""

from typing import Any

import numpy as np
import scipy.sparse

from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, Slips, require
from gpulab.workbook.measure.checks import as_array, check_close

Moments = tuple[int, float, float]


class BackwardBytes(Exercise):
    name = "backward_bytes"
    sizes = (100_000, 1_200_000)
    tolerance = 0.02

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"rows": size, "width": draw.choice(128, 1000), "itemsize": draw.choice(2, 4)}

    def expected(self, rows: int, width: int, itemsize: int) -> float:
        return 3.0 * rows * width * itemsize

    def slips(self, rows: int, width: int, itemsize: int) -> Slips:
        yield "One tensor is missing: it reads two and writes one.", 2.0 * rows * width * itemsize
        yield "The forward pass is counted too.", 5.0 * rows * width * itemsize
        yield "That counts values, and not bytes.", 3.0 * rows * width


class MergeMoments(Exercise):
    name = "merge_moments"

    def inputs(self, draw: Draw, size: int) -> Inputs:
        pieces = {"a": as_array(draw.normal(size)) + 1e8, "b": as_array(draw.normal(2 * size)) + 1e8 + 3}
        return {name: (len(x), float(x.mean()), float(x.var() * len(x))) for name, x in pieces.items()}

    def expected(self, a: Moments, b: Moments) -> Moments:
        """Any values with a piece's moments can stand in for it: its mean, with one value moved each way."""
        pieces = [np.full(count, mean) for count, mean, _ in (a, b)]
        for piece, (_, _, m2) in zip(pieces, (a, b), strict=True):
            piece[0] += (m2 / 2) ** 0.5
            piece[-1] -= (m2 / 2) ** 0.5
        both = np.concatenate(pieces)
        return len(both), float(both.mean()), float(both.var() * len(both))

    def compare(self, got: Any, expected: Moments) -> None:
        require(isinstance(got, tuple | list) and len(got) == 3, "it should return (count, mean, m2)")
        for mine, theirs, tolerance in zip(got, expected, (0, 1e-13, 1e-6), strict=True):
            check_close(np.float64(mine), np.float64(theirs), tolerance)

    def slips(self, a: Moments, b: Moments) -> Slips:
        count, mean, _ = self.expected(a, b)
        yield "The gap between the two means adds to m2 too.", (count, mean, a[2] + b[2])


class PartialWeightGradients(Exercise):
    name = "partial_weight_gradients"

    def inputs(self, draw: Draw, size: int) -> Inputs:
        programs = 2 if size < 10 else draw.choice(4, 7)
        return {"dy": draw.normal(size, 2), "normalized": draw.normal(size, 2), "programs": programs}

    def expected(self, dy: np.ndarray, normalized: np.ndarray, programs: int) -> np.ndarray:
        rows = np.arange(len(dy))
        owners = scipy.sparse.coo_array((np.ones(len(dy)), (rows % programs, rows)), (programs, len(dy)))
        return owners @ (dy * normalized)

    def slips(self, dy: np.ndarray, normalized: np.ndarray, programs: int) -> Slips:
        kept = (np.arange(len(dy)) < len(dy) - len(dy) % programs)[:, None]
        yield (
            "The last rows are dropped when they do not divide evenly.",
            self.expected(dy * kept, normalized, programs),
        )
