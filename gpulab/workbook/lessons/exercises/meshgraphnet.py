"""The exercises of lesson 6."""

from typing import Any

import numpy as np
import scipy.sparse
import torch

from gpulab.lockstep import Counts
from gpulab.workbook.lessons.exercises.budgets import Limit, Limits
from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, Slips, require
from gpulab.workbook.lessons.exercises.kernel_exercise import BareKernelExercise, output_of

LEFTOVER = 1000.0  # what an output that is not cleared holds


def width_for(edges: int) -> int:
    """Narrow rows are easy to read in a failure. The largest input has rows that fill whole warps."""
    return 2 if edges < 100 else 64


def summed(e: np.ndarray, destination: np.ndarray, nodes: int) -> np.ndarray:
    return scipy.sparse.coo_array((np.ones(len(e)), (destination, np.arange(len(e)))), (nodes, len(e))) @ e


def last_edges(e: np.ndarray, destination: np.ndarray, nodes: int) -> np.ndarray:
    last = np.zeros((nodes, e.shape[1]))
    last[destination] = e
    return last


def coalesced(work: Counts, e: torch.Tensor) -> Limit:
    """A sector holds 8 values. The budget leaves as much again for the indices."""
    advice = "A warp should read neighboring values together. Let each thread take the column that `wp.tid()` gives it."
    return Limit("load sectors per value of e", work.load_sectors / e.numel(), advice, at_most=0.25)


class SumByDestination(Exercise):
    sizes = (0, 1, 2, 3, 5, 200)
    forbids_loops_and_waits = True
    expected = staticmethod(summed)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        nodes = size // 3 + 2
        return {"e": draw.normal(size, width_for(size)), "destination": draw.whole(0, nodes - 1, size), "nodes": nodes}

    def slips(self, e: np.ndarray, destination: np.ndarray, nodes: int) -> Slips:
        slip = "Of two edges with one destination, only the last counts. `out[destination] += e` does that too."
        yield slip, last_edges(e, destination, nodes)


class ScatterEdges(BareKernelExercise):
    sizes = (1, 2, 3, 7, 101)
    expected = staticmethod(summed)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        nodes = size // 3 + 2
        e = draw.whole(1, 10, size, width_for(size)).float()
        return {"e": e, "destination": draw.whole(0, nodes, size), "nodes": nodes}

    def call(self, answer: Any, e: torch.Tensor, destination: torch.Tensor, nodes: int) -> torch.Tensor:
        return output_of(answer, e.shape, e, destination, e.new_zeros(nodes, e.shape[1]))

    def slips(self, e: np.ndarray, destination: np.ndarray, nodes: int) -> Slips:
        if len(e) <= nodes:
            own_rows = summed(e, np.arange(len(e)), nodes)
            yield "Each edge adds to the row with its own number, and not to its destination's.", own_rows
        repeated = e.shape[1] * summed(e, destination, nodes)
        yield "Each thread adds a whole row, so a value is added once for each column.", repeated

    def budget(self, work: Counts, e: torch.Tensor, destination: torch.Tensor, nodes: int) -> Limits:
        yield Limit("atomics per value", work.atomics / e.numel(), "Each thread needs to add only once.", at_most=1)
        yield coalesced(work, e)


class SumSortedEdges(BareKernelExercise):
    sizes = (1, 2, 3, 7, 101)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        nodes = size // 3 + 2
        destination = draw.whole(0, nodes, size).sort().values
        starts = torch.searchsorted(destination, torch.arange(nodes + 1, device=draw.device))
        return {"e": draw.whole(1, 10, size, width_for(size)).float(), "starts": starts.int()}

    def call(self, answer: Any, e: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        total = e.new_full((len(starts) - 1, e.shape[1]), LEFTOVER)
        return output_of(answer, total.shape, e, starts, total)

    def expected(self, e: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return scipy.sparse.csr_array((np.ones(len(e)), np.arange(len(e)), starts), (len(starts) - 1, len(e))) @ e

    def slips(self, e: np.ndarray, starts: np.ndarray) -> Slips:
        degrees, total = np.diff(starts), self.expected(e, starts)
        last = last_edges(e, np.repeat(np.arange(len(degrees)), degrees), len(degrees))
        yield "It adds to `total`, which is not cleared. Sum in a variable, and store that.", total + LEFTOVER
        yield "A node with no edges gets no value. Store after the loop.", np.where(degrees[:, None], total, LEFTOVER)
        yield "Only the last edge of each node counts. Add each edge to the running sum.", last
        yield "It leaves out the last edge of each node. `range` already stops before its end.", total - last

    def budget(self, work: Counts, e: torch.Tensor, starts: torch.Tensor) -> Limits:
        advice = "Keep the running sum in a variable, and store it after the loop."
        yield Limit("atomics", work.atomics, f"Warp compiles `+=` on an array to an atomic. {advice}", at_most=0)
        warps = (len(starts) - 1) * e.shape[1] / 32
        yield coalesced(work, e)
        yield Limit("stores per value", work.store_requests / warps, advice, at_most=1)


def flops_of_addmm(target: torch.Size, left: torch.Size, right: torch.Size, **others: Any) -> int:
    """torch's counter does not know the form that works in place."""
    return 2 * left.numel() * right[1]


class FirstNodeLayer(Exercise):
    def inputs(self, draw: Draw, size: int) -> Inputs:
        meshes = min(size, 3)
        return {
            "x": draw.normal(size, 2),
            "wind": draw.normal(meshes, 3),
            "batch": draw.whole(0, meshes, size),
            "weight": draw.normal(4, 5),
        }

    def call(self, answer: Any, x: torch.Tensor, wind: torch.Tensor, batch: torch.Tensor, weight: torch.Tensor) -> Any:
        # Not at the top: it imports Triton, which must wait until `wb.start` has chosen the interpreter.
        from torch.utils.flop_counter import FlopCounterMode

        with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: flops_of_addmm}) as counter:
            result = answer(x, wind, batch, weight)
        flops, least = counter.get_total_flops(), 2 * len(weight) * (x.numel() + wind.numel())
        require(flops <= least, f"it takes {flops:,} flops, not {least:,}. Likely slip: it gathers, then multiplies.")
        require(flops == least, "a term is missing, or is not multiplied with `@`, which is what the checker counts.")
        return result

    def expected(self, x: np.ndarray, wind: np.ndarray, batch: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return np.concatenate([x, wind[batch]], 1) @ weight.T

    def slips(self, x: np.ndarray, wind: np.ndarray, batch: np.ndarray, weight: np.ndarray) -> Slips:
        yield "The weight's first columns belong to `x`.", np.concatenate([wind[batch], x], 1) @ weight.T


class RelativeStepTime(Exercise):
    sizes = (1, 2, 3)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        seconds = {name: draw.choice(0.5, 1.0, 3.0, 8.0) for name in ("norm", "gather", "products")}
        return {"seconds": seconds, "speed_ups": {name: draw.choice(0.5, 2.0, 5.0) for name in list(seconds)[:size]}}

    def expected(self, seconds: dict[str, float], speed_ups: dict[str, float]) -> float:
        after = np.divide(list(seconds.values()), [speed_ups.get(name, 1) for name in seconds])
        return after.sum() / sum(seconds.values())

    def slips(self, seconds: dict[str, float], speed_ups: dict[str, float]) -> Slips:
        yield "That is the speed-up. The relative time is its inverse.", 1 / self.expected(seconds, speed_ups)
        everything = dict.fromkeys(seconds, max(speed_ups.values()))
        yield "A factor applies only to its own group.", self.expected(seconds, everything)
