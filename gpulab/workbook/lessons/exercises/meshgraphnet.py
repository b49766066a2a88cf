"""The exercises of lesson 6."""

from typing import Any

import numpy as np
import scipy.sparse
import torch

from gpulab.lockstep import Counts
from gpulab.workbook.lessons.exercises.budgets import Limit, Limits
from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, Slips, require
from gpulab.workbook.lessons.exercises.kernel_exercise import BareKernelExercise, output_of
from gpulab.workbook.measure.traffic import bytes_moved

LEFTOVER = 1000.0  # what an output that is not cleared holds
CROWDED = 90  # edges that all arrive at two nodes
KERNEL_SIZES = (1, 2, 3, 7, CROWDED, 101)
MOST_PASSES = 50  # over the inputs' bytes. An answer that sorts takes fewer, and a table of all pairs far more.


def random_edges(draw: Draw, size: int) -> Inputs:
    """Narrow rows are easy to read in a failure. The largest input has rows that fill whole warps."""
    nodes = 2 if size == CROWDED else size // 3 + draw.choice(2, 4)
    width = draw.choice(2, 3, 5) if size < 100 else draw.choice(64, 96)
    return {"e": draw.uniform(-9, 9, size, width), "destination": draw.whole(0, nodes, size), "nodes": nodes}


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
    inputs = staticmethod(random_edges)
    expected = staticmethod(summed)

    def slips(self, e: np.ndarray, destination: np.ndarray, nodes: int) -> Slips:
        slip = "Of two edges with one destination, only the last counts. `out[destination] += e` does that too."
        yield slip, last_edges(e, destination, nodes)

    def examine(self, answer: Any, e: torch.Tensor, destination: torch.Tensor, nodes: int) -> None:
        """On many narrow rows, a table of nodes by edges dwarfs all else."""
        draw, edges, nodes = Draw(0, e.device), 3000, 1000
        e, destination = draw.uniform(-9, 9, edges, 2), draw.whole(0, nodes, edges)
        passes = bytes_moved(lambda: answer(e, destination, nodes)) / (e.nbytes + destination.nbytes)
        require(
            passes <= MOST_PASSES,
            f"{self.name} gives the right values, but moves {passes:,.0f} times the bytes of its inputs, "
            f"for {nodes:,} nodes and {edges:,} edges.\n"
            "Likely slip: it builds a table of nodes by edges, which no real mesh has room for.",
        )


class ScatterEdges(BareKernelExercise):
    sizes = KERNEL_SIZES
    inputs = staticmethod(random_edges)
    expected = staticmethod(summed)

    def threads_wanted(self, e: torch.Tensor, destination: torch.Tensor, nodes: int) -> int:
        return e.numel()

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
    sizes = KERNEL_SIZES

    def inputs(self, draw: Draw, size: int) -> Inputs:
        e, destination, nodes = random_edges(draw, size).values()
        starts = torch.searchsorted(destination.sort().values, torch.arange(nodes + 1, device=draw.device))
        return {"e": e, "starts": starts.int()}

    def threads_wanted(self, e: torch.Tensor, starts: torch.Tensor) -> int:
        return (len(starts) - 1) * e.shape[1]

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
        warps = self.threads_wanted(e, starts) / 32
        yield coalesced(work, e)
        yield Limit("stores per value", work.store_requests / warps, advice, at_most=1)


def flops_of_addmm(target: torch.Size, left: torch.Size, right: torch.Size, **others: Any) -> int:
    """torch's counter does not know the form that works in place."""
    return 2 * left.numel() * right[1]


class FirstNodeLayer(Exercise):
    def inputs(self, draw: Draw, size: int) -> Inputs:
        meshes = min(size, draw.choice(2, 3, 7))
        of_x, of_wind, outputs = draw.choice((2, 3, 4), (3, 1, 2), (1, 4, 3))
        return {
            "x": draw.uniform(-3, 3, size, of_x),
            "wind": draw.uniform(-3, 3, meshes, of_wind),
            "batch": draw.whole(0, meshes, size),
            "weight": draw.uniform(-3, 3, outputs, of_x + of_wind),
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
