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
    sizes = (2, 3, 5, 8, 30, 60, 70)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        owned = draw.whole(0, 12, size) == 0
        owned[draw.whole(0, size, 1)] = True
        edge_index = draw.whole(0, size, 2, 3 * size // 2)
        depth = draw.choice(0, 1, 2, 4)
        if size == self.sizes[-1]:  # a chain, since a random graph has no node that is as deep as a model's halo
            chain = torch.arange(size, device=draw.device)
            edge_index, owned, depth = torch.stack([chain[1:], chain[:-1]]), chain == 0, draw.choice(9, 15, 20)
        return {"edge_index": edge_index, "owned": owned, "depth": depth}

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
