"""The exercise of lesson 8."""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import dijkstra

from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, Slips


def overwritten(edge_index: np.ndarray, owned: np.ndarray, depth: int) -> np.ndarray:
    """The depths if every hop marks all that it reaches, new or not."""
    source, destination = edge_index
    depths = np.where(owned, 0, -1)
    for hop in range(1, depth + 1):
        depths[source[depths[destination] >= 0]] = hop
    return depths


class HaloDepths(Exercise):
    dtypes = (torch.int64, torch.int32)
    sizes = (2, 3, 5, 8, 30, 60)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        owned = draw.whole(0, 12, size) == 0
        owned[0] = True
        return {"edge_index": draw.whole(0, size, 2, 3 * size // 2), "owned": owned, "depth": draw.choice(1, 2, 4)}

    def expected(self, edge_index: np.ndarray, owned: np.ndarray, depth: int) -> np.ndarray:
        ends = tuple(edge_index[::-1].astype(np.int32))
        backwards = scipy.sparse.csr_array((np.ones(edge_index.shape[1]), ends), (len(owned), len(owned)))
        hops = dijkstra(backwards, indices=np.flatnonzero(owned), unweighted=True, min_only=True)
        return np.where(hops <= depth, hops, -1).astype(int)

    def slips(self, edge_index: np.ndarray, owned: np.ndarray, depth: int) -> Slips:
        yield "It follows the edges the wrong way.", self.expected(edge_index[::-1], owned, depth)
        yield "It stops one hop early.", self.expected(edge_index, owned, depth - 1)
        yield "It goes one hop too far.", self.expected(edge_index, owned, depth + 1)
        yield "A node that already has a depth must keep it.", overwritten(edge_index, owned, depth)
