"""The exercises of lesson 4."""

import numpy as np
import torch

from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, Slips


class ImagesNeeded(Exercise):
    name = "images_needed"
    sizes = (1, 2, 3, 4, 5)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"cell": 2 * draw.normal(3, 3), "cutoff": float(size)}

    def expected(self, cell: np.ndarray, cutoff: float) -> np.ndarray:
        heights = 1 / np.linalg.norm(np.linalg.inv(cell), axis=0)
        return np.ceil(cutoff / heights).astype(int)

    def slips(self, cell: np.ndarray, cutoff: float) -> Slips:
        lengths = np.linalg.norm(cell, axis=1)
        yield "It uses the vectors' lengths, and not the distances between faces.", np.ceil(cutoff / lengths)
        yield "It rounds down.", self.expected(cell, cutoff) - 1
        yield "A left-handed cell has a negative determinant.", 1 - self.expected(cell, cutoff)


class MustRebuild(Exercise):
    name = "must_rebuild"
    sizes = (1, 2, 3, 4, 5, 6, 40)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        reference, skin = draw.whole(-9, 9, size, 3).double(), draw.choice(1.0, 2.0)
        moves = torch.full((size, 1), 0.29, device=draw.device)
        moves[draw.whole(0, size, 1)] = draw.choice(0.3, 0.49, 0.49, 0.51, 0.51, 0.9)
        positions = reference + skin * moves * torch.nn.functional.normalize(draw.normal(size, 3))
        return {"positions": positions, "reference": reference, "skin": skin}

    def expected(self, positions: np.ndarray, reference: np.ndarray, skin: float) -> int:
        return int(np.linalg.norm(positions - reference, axis=1).max() > skin / 2)

    def slips(self, positions: np.ndarray, reference: np.ndarray, skin: float) -> Slips:
        along_an_axis = np.abs(positions - reference).max()
        yield "Two atoms can move toward each other.", self.expected(positions, reference, 2 * skin)
        yield "It looks at each axis alone, and not at the distance.", int(along_an_axis > skin / 2)


class SpringForces(Exercise):
    name = "spring_forces"
    sizes = (0, 1, 2, 3, 5, 60)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        atoms = min(size + 2, 12)
        return {"edge_index": draw.whole(0, atoms - 1, 2, size), "vectors": draw.normal(size, 3), "atoms": atoms}

    def expected(self, edge_index: np.ndarray, vectors: np.ndarray, atoms: int) -> np.ndarray:
        moves = torch.zeros(atoms, 3, dtype=torch.float64, requires_grad=True)
        stretched = torch.tensor(vectors) + moves[edge_index[1]] - moves[edge_index[0]]
        return -torch.autograd.grad(stretched.square().sum() / 2, moves)[0].numpy()

    def slips(self, edge_index: np.ndarray, vectors: np.ndarray, atoms: int) -> Slips:
        yield "That is the gradient. The force is its negative.", -self.expected(edge_index, vectors, atoms)
        one_end = np.zeros((atoms, 3))
        np.add.at(one_end, edge_index[0], vectors)
        yield "Each spring pulls on both of its ends.", one_end
        once = np.zeros((atoms, 3))
        once[edge_index[0]] += vectors
        once[edge_index[1]] -= vectors
        yield "`forces[i] += ...` adds only once for an atom that appears twice.", once
