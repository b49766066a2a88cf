"""The exercises of lesson 1."""

from typing import Any

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.distance import cdist

from gpulab.lockstep import Counts
from gpulab.workbook.lessons.exercises.budgets import Limit, Limits, requests_for
from gpulab.workbook.lessons.exercises.exercise import Draw, Inputs, Slips, require
from gpulab.workbook.lessons.exercises.kernel_exercise import BareKernelExercise, KernelExercise, output_of, unwritten
from gpulab.workbook.measure.check_inputs import as_array


class LennardJones(BareKernelExercise):
    tolerance = 1e-4  # the two terms nearly cancel where the distance is near sigma

    def inputs(self, draw: Draw, size: int) -> Inputs:
        sigma = draw.number(0.2, 3.5)
        return {"distances": draw.uniform(0.8 * sigma, 4 * sigma, size), "sigma": sigma}

    def expected(self, distances: np.ndarray, sigma: float) -> np.ndarray:
        return 4 * ((sigma / distances) ** 12 - (sigma / distances) ** 6)

    def slips(self, distances: np.ndarray, sigma: float) -> Slips:
        right, ratio = self.expected(distances, sigma), sigma / distances
        yield "The ratio is upside down: it is sigma over the distance.", self.expected(sigma * ratio, sigma)
        yield "The factor of 4 is missing.", right / 4
        yield "The 4 multiplies only the first term.", 4 * ratio**12 - ratio**6
        yield "The two terms are swapped.", -right


class SmoothSignal(BareKernelExercise):
    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"signal": draw.uniform(-9, 9, size)}

    def expected(self, signal: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter1d(signal, 3, mode="nearest")

    def slips(self, signal: np.ndarray) -> Slips:
        zeros_outside = ndimage.uniform_filter1d(signal, 3, mode="constant")
        yield "A missing neighbor counts as zero. Use the end's own value in its place.", zeros_outside
        share_inside = ndimage.uniform_filter1d(np.ones_like(signal), 3, mode="constant")
        yield "An end is the mean of two values. Count its own value twice.", zeros_outside / share_inside


class PlateStep(BareKernelExercise):
    sizes = (1, 2, 3, 4, 9, 37)
    cross = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])

    def inputs(self, draw: Draw, size: int) -> Inputs:
        rows, columns = draw.choice((size, size + 1), (size + 1, size))  # a square would hide swapped axes
        return {"before": draw.uniform(-9, 9, rows, columns)}

    def threads_wanted(self, before: torch.Tensor) -> int:
        return before.numel()

    def expected(self, before: np.ndarray) -> np.ndarray:
        return self.filtered_inside(before, self.cross / 4)

    def filtered_inside(self, before: np.ndarray, weights: np.ndarray) -> np.ndarray:
        after = before.copy()
        after[1:-1, 1:-1] = ndimage.correlate(before, weights)[1:-1, 1:-1]
        return after

    def judge(self, got: Any, before: np.ndarray) -> None:
        on_edge = np.ones(before.shape, bool)
        on_edge[1:-1, 1:-1] = False
        for i, j in np.argwhere(on_edge & (as_array(got) != before))[:1]:
            raise AssertionError(f"({i}, {j}) is on the edge, so its thread should copy before[{i}, {j}].")
        super().judge(got, before=before)

    def slips(self, before: np.ndarray) -> Slips:
        diagonals = self.filtered_inside(before, np.array([[1, 0, 1], [0, 0, 0], [1, 0, 1]]) / 4)
        yield "The sum of the neighbors is not divided by 4.", self.filtered_inside(before, self.cross)
        yield "These are the diagonal neighbors. Change one index at a time.", diagonals


class StarAccelerations(BareKernelExercise):
    sizes = (1, 2, 3, 5, 33, 160)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        positions = draw.distinct_points(6, size) - 3 + draw.uniform(-0.3, 0.3, size, 3)
        return {"positions": draw.choice(0.01, 1, 100) * positions, "masses": draw.uniform(0.1, 9, size)}

    def call(self, answer: Any, positions: torch.Tensor, masses: torch.Tensor) -> torch.Tensor:
        return output_of(answer, len(positions), positions, masses, unwritten(positions))

    def expected(self, positions: np.ndarray, masses: np.ndarray, power: int = 3) -> np.ndarray:
        distances = cdist(positions, positions)
        np.fill_diagonal(distances, np.inf)
        offsets = positions[None] - positions[:, None]
        return np.einsum("ij,ijk->ik", masses / distances**power, offsets)

    def slips(self, positions: np.ndarray, masses: np.ndarray) -> Slips:
        yield (
            "The stars repel. The vector from i to j is positions[j] - positions[i].",
            -self.expected(positions, masses),
        )
        yield "The distance is squared, and should be cubed.", self.expected(positions, masses, power=2)
        yield "The squared distance is cubed. Use wp.length.", self.expected(positions, masses, power=6)
        unit_masses = self.expected(positions, np.ones_like(masses))
        yield "The masses are left out.", unit_masses
        yield "It uses the star's own mass. The pull of star j grows with masses[j].", masses[:, None] * unit_masses

    def judge(self, got: Any, positions: np.ndarray, masses: np.ndarray) -> None:
        causes = "Either a star pulls on itself, which is 0 / 0, or the thread never stores its sum with `=`."
        require(not np.isnan(as_array(got)).any(), f"an acceleration is NaN. {causes}")
        super().judge(got, positions=positions, masses=masses)


class ChainForces(BareKernelExercise):
    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"tensions": draw.uniform(-9, 9, size)}

    def call(self, answer: Any, tensions: torch.Tensor) -> torch.Tensor:
        beads = len(tensions) + 1
        return output_of(answer, beads, tensions, tensions.new_zeros(beads))

    def expected(self, tensions: np.ndarray) -> np.ndarray:
        return np.diff(tensions, prepend=0, append=0)

    def slips(self, tensions: np.ndarray) -> Slips:
        yield "The signs are swapped: the spring on a bead's right pulls it to the right.", -self.expected(tensions)

    def budget(self, work: Counts, tensions: torch.Tensor) -> Limits:
        advice = "`+=` and `-=` on an array are atomics. Sum in a variable, and store it once."
        yield Limit("atomics", work.atomics, advice, at_most=0)


class DepositCharge(BareKernelExercise):
    def inputs(self, draw: Draw, size: int) -> Inputs:
        nodes = int(draw.whole(3, 8)) + size // 8
        return {"positions": draw.uniform(0, nodes - 1.01, size), "charges": draw.uniform(-9, 9, size), "nodes": nodes}

    def call(self, answer: Any, positions: torch.Tensor, charges: torch.Tensor, nodes: int) -> torch.Tensor:
        return output_of(answer, len(positions), positions, charges, positions.new_zeros(nodes))

    def expected(self, positions: np.ndarray, charges: np.ndarray, nodes: int) -> np.ndarray:
        distances = np.abs(np.arange(nodes)[:, None] - positions)
        return np.maximum(1 - distances, 0) @ charges

    def slips(self, positions: np.ndarray, charges: np.ndarray, nodes: int) -> Slips:
        left = np.floor(positions)
        mirrored = left + 1 - (positions - left)
        yield "The shares are swapped: the nearer node gets the larger one.", self.expected(mirrored, charges, nodes)
        yield "The whole charge goes to the node on the left.", self.expected(left, charges, nodes)
        yield "The shares are not multiplied by the charge.", self.expected(positions, np.ones_like(charges), nodes)

    def budget(self, work: Counts, positions: torch.Tensor, **others: Any) -> Limits:
        advice = "Only two nodes get a share. Work out which from the position, with no loop over the grid."
        yield Limit("atomics for each particle", work.atomics / len(positions), advice, at_most=2)


class ListEscaping(KernelExercise):
    sizes = (1, 2, 3, 5, 33, 1100)
    dtypes = (torch.int32,)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        limit = int(draw.whole(2, 20)) / 4  # float32 holds it and its square exactly
        velocities = draw.uniform(-limit, limit, size, 3)
        if size > 3:
            velocities[2] = velocities.new_tensor([0, -limit, 0])  # exactly at the limit
        return {"velocities": velocities, "limit": limit}

    def expected(self, velocities: np.ndarray, limit: float) -> tuple[np.ndarray, np.ndarray]:
        escaping = np.flatnonzero(np.linalg.norm(velocities, axis=1) > limit)
        return np.pad(escaping, (0, len(velocities) - len(escaping)), constant_values=-1), np.array([len(escaping)])

    def compare(self, got: Any, expected: Any) -> None:
        """The list may be in any order."""
        require(isinstance(got, tuple) and len(got) == 2, "it should return two tensors, `indices` and `count`")
        indices, count = (as_array(part).copy() for part in got)
        require(count.shape == (1,), f"`count` has the shape {count.shape}, expected (1,)")
        require(count == expected[1], f"`count` is {count[0]}, expected {expected[1][0]}")
        require(indices.shape == expected[0].shape, f"`indices` has the shape {indices.shape}")
        listed, rest = np.split(indices, expected[1])
        right = np.array_equal(np.sort(listed), expected[0][: len(listed)])
        require(right, "`indices` should begin with the escaping molecules. Write at the place that the atomic returns")
        require((rest == -1).all(), "the unused places of `indices` should hold -1. Make it with torch.full")

    def slips(self, velocities: np.ndarray, limit: float) -> Slips:
        yield "A molecule exactly at the limit stays: use >.", self.expected(velocities, limit - 1e-6)
        yield "A squared speed is compared with the limit itself.", self.expected(velocities, limit**0.5)

    def budget(self, work: Counts, velocities: torch.Tensor, limit: float) -> Limits:
        advice = "No thread should look at the other molecules. Take the place from an atomic."
        yield requests_for(len(velocities), work, 12, advice)


class PhotonSources(KernelExercise):
    sizes = (1, 2, 3, 5, 33, 1100)
    dtypes = (torch.int32,)
    torch_ops = ("cumsum", "sub", "cat")

    def inputs(self, draw: Draw, size: int) -> Inputs:
        counts = draw.whole(0, 40 if size == 33 else 4, size).int()
        counts[draw.whole(0, size)] += 1  # an empty list would make a poor example of a failure
        return {"counts": counts, "total": int(counts.sum())}

    def expected(self, counts: np.ndarray, total: int) -> np.ndarray:
        return np.repeat(np.arange(len(counts)), counts)

    def slips(self, counts: np.ndarray, total: int) -> Slips:
        starts = np.repeat(np.cumsum(counts) - counts, counts)
        yield "It writes the loop's counter, and should write the atom's number.", np.arange(total) - starts
        yield "It writes the atom's count, and should write the atom's number.", np.repeat(counts, counts)

    def budget(self, work: Counts, counts: torch.Tensor, total: int) -> Limits:
        advice = "A GPU hands out an atomic's places in no set order. Take them from the scan."
        yield Limit("atomics", work.atomics, advice, at_most=0)
        advice = "No thread should walk through the counts before its own. Scan them once, with `cumsum`."
        yield requests_for(total, work, 40, advice)  # enough for a binary search by each photon


class ScanStep(BareKernelExercise):
    sizes = (2, 3, 5, 33, 300)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"values": draw.whole(-9, 10, size).int(), "distance": 2 ** int(draw.whole(0, (size - 1).bit_length()))}

    def expected(self, values: np.ndarray, distance: int) -> np.ndarray:
        return values + np.pad(values[:-distance], (distance, 0))

    def slips(self, values: np.ndarray, distance: int) -> Slips:
        late = self.expected(values, distance)
        late[distance] = values[distance]
        yield "Thread number `distance` has a partner too, at place 0: use >=.", late
        yield "The partner is on the left, at i - distance.", self.expected(values[::-1], distance)[::-1]
