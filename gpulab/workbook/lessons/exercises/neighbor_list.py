"""The exercises of lesson 4."""

from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist

from gpulab.lockstep import Counts
from gpulab.workbook.lessons.exercises.ball_query import on_quarters
from gpulab.workbook.lessons.exercises.budgets import Limit, Limits, coalesced_stores
from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, Slips, require
from gpulab.workbook.lessons.exercises.kernel_exercise import BareKernelExercise, KernelExercise, output_of, unwritten
from gpulab.workbook.measure.check_inputs import as_array


class ImagesNeeded(Exercise):
    sizes = (1, 2, 3, 4, 5)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"box": draw.uniform(-4, 4, 3, 3), "cutoff": draw.number(0.3, 2 * size)}

    def expected(self, box: np.ndarray, cutoff: float) -> np.ndarray:
        heights = 1 / np.linalg.norm(np.linalg.inv(box), axis=0)
        return np.ceil(cutoff / heights).astype(int)

    def slips(self, box: np.ndarray, cutoff: float) -> Slips:
        lengths = np.linalg.norm(box, axis=1)
        yield "It uses the vectors' lengths, and not the distances between faces.", np.ceil(cutoff / lengths)
        yield "It rounds down.", self.expected(box, cutoff) - 1
        yield "A left-handed box has a negative determinant.", 1 - self.expected(box, cutoff)


class MustRebuild(Exercise):
    sizes = (1, 2, 3, 4, 5, 6, 40)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        reference, skin = draw.uniform(-9, 9, size, 3), draw.number(0.1, 3)
        moves = torch.full((size, 1), 0.29, device=draw.device)
        moves[draw.whole(0, size, 1)] = draw.choice(0.3, 0.49, 0.49, 0.51, 0.51, 0.9)
        positions = reference + skin * moves * torch.nn.functional.normalize(draw.uniform(-1, 1, size, 3))
        return {"positions": positions, "reference": reference, "skin": skin}

    def expected(self, positions: np.ndarray, reference: np.ndarray, skin: float) -> int:
        return int(np.linalg.norm(positions - reference, axis=1).max() > skin / 2)

    def slips(self, positions: np.ndarray, reference: np.ndarray, skin: float) -> Slips:
        along_an_axis = np.abs(positions - reference).max()
        yield "Two atoms can move toward each other.", self.expected(positions, reference, 2 * skin)
        yield "It looks at each axis alone, and not at the distance.", int(along_an_axis > skin / 2)


class SpringForces(Exercise):
    sizes = (0, 1, 2, 3, 5, 60)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        atoms = min(size + 2, 12)
        return {
            "edge_index": draw.whole(0, atoms - 1, 2, size),
            "vectors": draw.uniform(-3, 3, size, 3),
            "atoms": atoms,
        }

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


class AppendHalfList(BareKernelExercise):
    sizes = (1, 2, 3, 5, 12, 64)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {
            "positions": on_quarters(draw, 2 if size < 64 else 4, size, 3),
            "cutoff": draw.choice(0.5, 0.75, 1.25),
            "capacity": draw.choice(2, 3, 5) if size == 12 else size * size,  # at one size, the pairs do not fit
        }

    def call(self, answer: Any, positions: torch.Tensor, cutoff: float, capacity: int) -> tuple[int, torch.Tensor]:
        total = positions.new_zeros(1, dtype=torch.int32)
        pairs = output_of(answer, len(positions), positions, cutoff, total, unwritten(total.new_empty(capacity, 2)))
        rows = sorted(pairs[: int(total)].tolist())
        return int(total), total.new_tensor(rows).view(-1, 2)

    def expected(self, positions: np.ndarray, cutoff: float, capacity: int) -> tuple[int, np.ndarray]:
        return total_and_pairs(np.triu(cdist(positions, positions) < cutoff, 1))

    def judge(self, got: Any, positions: np.ndarray, cutoff: float, capacity: int) -> None:
        """Of a list that does not fit, any part will do."""
        total, pairs = self.expected(positions, cutoff, capacity)
        require(got[0] == total, f"total[0] is {got[0]}, and there are {total} pairs")
        written = list(map(tuple, as_array(got[1]).tolist()))
        strangers = set(written) - set(map(tuple, pairs.tolist()))
        require(not strangers, f"it lists {min(strangers, default=None)}, which is no pair of the half list")
        require(len(set(written)) == len(written), "it lists a pair twice")

    def slips(self, positions: np.ndarray, cutoff: float, capacity: int) -> Slips:
        distances = cdist(positions, positions)
        close = distances < cutoff
        yield "It pairs an atom with itself.", total_and_pairs(np.triu(close))
        yield "It lists each pair in both directions.", total_and_pairs(np.triu(close, 1) | np.tril(close, -1))
        yield "It keeps j < i, and not i < j.", total_and_pairs(np.tril(close, -1))
        yield "A pair exactly at the cutoff does not count.", total_and_pairs(np.triu(distances <= cutoff, 1))

    def budget(self, work: Counts, positions: torch.Tensor, cutoff: float, capacity: int) -> Limits:
        advice = "Count the atom's pairs first, and reserve all their slots with one atomic."
        yield Limit("atomics per atom", work.atomics / len(positions), advice, at_most=1)
        advice = "Each thread should test only its own atom's pairs, and learn its first slot from the atomic."
        yield Limit("instructions per atom", work.instructions / len(positions), advice, at_most=4 * len(positions))


def total_and_pairs(chosen: np.ndarray) -> tuple[int, np.ndarray]:
    return int(chosen.sum()), np.argwhere(chosen)


class PairOwners(KernelExercise):
    dtypes = (torch.int32,)
    sizes = (1, 2, 3, 5, 100)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        counts = draw.whole(0, 4 if size < 100 else 40, size)
        return {"ends": counts.cumsum(0).int(), "total": int(counts.sum())}

    def threads_wanted(self, ends: torch.Tensor, total: int) -> int:
        return total

    def expected(self, ends: np.ndarray, total: int) -> np.ndarray:
        return np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))

    def slips(self, ends: np.ndarray, total: int) -> Slips:
        too_early = np.searchsorted(ends, np.arange(total))
        yield "Slot `ends[i]` is no longer atom i's: look for the first end that is above the slot.", too_early
        yield "It returns the atom before the owner.", self.expected(ends, total) - 1

    def budget(self, work: Counts, ends: torch.Tensor, total: int) -> Limits:
        advice = "With a thread for each atom, the lanes of a warp write far apart. Give each slot a thread."
        yield from coalesced_stores(work, total, 4, advice)
        advice = "A thread that walks along `ends` makes the work quadratic. Use a binary search."
        yield Limit("instructions for every 32 slots", 32 * work.instructions / total, advice, at_most=250)


class SoftSphereForces(BareKernelExercise):
    sizes = (2, 3, 5, 30)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        spacing = draw.choice(0.1, 0.5, 3.0)  # so that distances far below 1 occur, and far above it
        pairs = torch.combinations(torch.arange(size, dtype=torch.int32, device=draw.device))
        shuffled = pairs[draw.random.permutation(len(pairs)).tolist()]
        return {
            "positions": spacing * (draw.distinct_points(4, size) - draw.uniform(1.5, 2, size, 3)),
            "pairs": shuffled[: len(pairs) - len(pairs) // 4],  # with all of them, an answer could ignore the list
            "cutoff": round(spacing * (draw.number(7, 9) if size == 2 else draw.number(2.5, 4)), 2),
        }

    def threads_wanted(self, pairs: torch.Tensor, **others: Any) -> int:
        return len(pairs)

    def call(self, answer: Any, positions: torch.Tensor, pairs: torch.Tensor, cutoff: float) -> torch.Tensor:
        return output_of(answer, len(pairs), positions, pairs, cutoff, torch.zeros_like(positions))

    def expected(self, positions: np.ndarray, pairs: np.ndarray, cutoff: float) -> np.ndarray:
        x = torch.tensor(positions, requires_grad=True)
        distances = (x[pairs[:, 1]] - x[pairs[:, 0]]).norm(dim=1)
        energy = 5 * (1 - distances / cutoff).clamp(min=0).square().sum()
        return -torch.autograd.grad(energy, x)[0].numpy()

    def slips(self, positions: np.ndarray, pairs: np.ndarray, cutoff: float) -> Slips:
        right = self.expected(positions, pairs, cutoff)
        yield "That is the gradient. The force is its negative.", -right
        yield "By the chain rule, the slope of U has a factor 1 / cutoff.", cutoff * right
        yield "The square brings down a factor of 2, and a half list needs no factor of a half.", right / 2

        vectors = positions[pairs[:, 1]] - positions[pairs[:, 0]]
        distances = np.linalg.norm(vectors, axis=1, keepdims=True)
        everywhere = 10 / cutoff * (1 - distances / cutoff) * vectors / distances
        pushes = everywhere * (distances < cutoff)

        def summed(on_i: np.ndarray, on_j: np.ndarray) -> np.ndarray:
            forces = np.zeros_like(positions)
            np.add.at(forces, pairs.T, np.stack([on_i, on_j]))
            return forces

        yield "The gradient of d is the vector divided by d.", summed(-pushes * distances, pushes * distances)
        yield "A pair beyond the cutoff has no force.", summed(-everywhere, everywhere)
        yield "Each pair pushes on i as well as on j.", summed(0 * pushes, pushes)
        yield "Each pair pushes on j as well as on i.", summed(-pushes, 0 * pushes)
        yield "The two atoms of a pair are pushed in opposite directions.", summed(pushes, pushes)
