"""The exercises of lesson 7."""

import numpy as np
import torch

from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, Slips


class FromZeroPadded(Exercise):
    sizes = (1, 2, 3, 5, 70)
    forbids_loops_and_waits = True

    def inputs(self, draw: Draw, size: int) -> Inputs:
        """Every side grows, so that a loop over any of them shows."""
        counts = draw.whole(0, size + 2, size, size)
        used = torch.arange(size + 1, device=draw.device) < counts[..., None]
        return {"indices": draw.whole(0, 3, size, size, size + 1) * used, "counts": counts}

    def expected(self, indices: np.ndarray, counts: np.ndarray) -> np.ndarray:
        padded = indices.copy()
        for cloud, query in np.ndindex(counts.shape):
            padded[cloud, query, counts[cloud, query] :] = -1
        return padded

    def slips(self, indices: np.ndarray, counts: np.ndarray) -> Slips:
        yield "Point 0 is taken for padding.", np.where(indices == 0, -1, indices)
        yield "One slot too many is kept: slots count from 0.", self.expected(indices, counts + 1)
