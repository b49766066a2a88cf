"""Which sites lie close together, also across the faces of a cell."""

import numpy as np
from ase.cell import Cell
from scipy.spatial import KDTree

NEAREST = 8  # enough to hold an atom's shortest bond, even in a skewed cell


class Nearby:
    def __init__(self, positions: np.ndarray, cell: Cell | None) -> None:
        self.positions = positions
        self.cell = cell if cell is not None and cell.volume > 0 else None
        if self.cell is None:
            self.tree = KDTree(positions)
        else:  # the tree wraps only a box with right angles, so it sees the cell straightened
            lengths = self.cell.lengths()
            straightened = self.cell.scaled_positions(positions) * lengths
            self.tree = KDTree(straightened % lengths % lengths, boxsize=lengths)  # -1e-20 % 1 is 1

    def distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        offsets = self.positions[first] - self.positions[second]
        if self.cell is not None:
            offsets -= self.cell.scaled_positions(offsets).round() @ self.cell.array
        return np.linalg.norm(offsets, axis=1)

    def nearest(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """A site's nearest others, and their distances."""
        _, others = self.tree.query(self.tree.data[index], NEAREST + 1)
        others = others[(others != index) & (others < self.tree.n)]
        return others, self.distances(np.full(len(others), index), others)

    def pairs(self, reach: float) -> np.ndarray:
        """The `(2, P)` pairs within reach, each with its earlier site first."""
        shrinkage = 1 if self.cell is None else np.linalg.norm(self.cell.array / self.cell.lengths()[:, None], -2)
        pairs = self.tree.query_pairs(reach / shrinkage, output_type="ndarray").T
        return pairs[:, self.distances(*pairs) < reach]
