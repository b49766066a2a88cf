"""The exercises of lesson 7."""

from typing import Any

import numpy as np
import torch

from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, Slips, require
from gpulab.workbook.measure.check_inputs import as_array


class DepthError(Exercise):
    sizes = (1, 2, 3, 5, 70)
    forbids_loops_and_waits = True
    cause_of_nan = "zero times infinity, or a division by a count of zero"

    def inputs(self, draw: Draw, size: int) -> Inputs:
        """Some small images have no echo at all. Depths of either sign and any size count."""
        shape, reach = (size, size + 1), draw.choice(0.5, 30, 20_000)
        missing = draw.uniform(0, 1, *shape) < (draw.choice(0, 0.4, 0.7, 2) if size < self.sizes[-1] else 0.4)
        measured = draw.uniform(-reach, reach, *shape).masked_fill(missing, torch.inf)
        return {"predicted": draw.uniform(-reach, reach, *shape), "measured": measured}

    def expected(self, predicted: np.ndarray, measured: np.ndarray) -> np.float64:
        errors = (predicted - measured)[np.isfinite(measured)]
        return np.mean(errors**2) if len(errors) else np.float64(0)

    def slips(self, predicted: np.ndarray, measured: np.ndarray) -> Slips:
        known = np.isfinite(measured)
        over_all_pixels = self.expected(predicted, measured) * known.mean()
        yield "The sum is divided by the number of all pixels, and not of the known ones.", over_all_pixels
        with_zeros = np.sum((predicted - np.where(known, measured, 0)) ** 2)
        yield "A missing depth is taken for a depth of zero.", with_zeros / max(known.sum(), 1)

    def examine(self, answer: Any, predicted: torch.Tensor, measured: torch.Tensor) -> str:
        loss = answer(predicted.requires_grad_(), measured)
        require(getattr(loss, "requires_grad", False), "depth_error gives the right values, but has no gradient.")
        (gradient,) = torch.autograd.grad(loss, predicted)
        require(
            gradient.isfinite().all(),
            "depth_error gives the right values, but its gradient holds NaN. The backward pass of a square multiplies "
            "by what was squared, and zero times infinity is NaN. Remove the infinities before you square.",
        )
        errors = as_array(predicted) - as_array(measured)
        known = np.isfinite(errors)
        try:
            self.compare(gradient, np.where(known, 2 * errors, 0) / known.sum())
        except AssertionError as error:
            raise AssertionError(f"depth_error gives the right values, but in its gradient {error}") from None
        return "so is its gradient"


class FromZeroPadded(Exercise):
    sizes = (1, 2, 3, 5, 70)
    forbids_loops_and_waits = True
    dtypes = (torch.int64,)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        """Every side grows, so that a loop over any of them shows, and they differ, so that a swap does."""
        clouds, queries, slots = size, 3 * size - 2, size + 1
        counts = draw.whole(0, slots + 1, clouds, queries)
        used = torch.arange(slots, device=draw.device) < counts[..., None]
        indices = draw.whole(0, 3 if size < self.sizes[-1] else 10**9, clouds, queries, slots)  # at first, many are 0
        return {"indices": indices * used, "counts": counts}

    def expected(self, indices: np.ndarray, counts: np.ndarray) -> np.ndarray:
        padded = indices.copy()
        for cloud, query in np.ndindex(counts.shape):
            padded[cloud, query, counts[cloud, query] :] = -1
        return padded

    def slips(self, indices: np.ndarray, counts: np.ndarray) -> Slips:
        yield "Point 0 is taken for padding.", np.where(indices == 0, -1, indices)
        yield "One slot too many is kept: slots count from 0.", self.expected(indices, counts + 1)
