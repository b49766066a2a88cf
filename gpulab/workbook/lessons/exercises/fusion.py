"""The exercises of lesson 11: Triton kernels that keep their work on the chip."""

import math
from typing import Any, ClassVar

import numpy as np
import scipy.sparse
import scipy.special
import torch

from gpulab.lockstep import Counts, lockstep
from gpulab.workbook.lessons.exercises.budgets import Limit, Limits
from gpulab.workbook.lessons.exercises.check import keep_to
from gpulab.workbook.lessons.exercises.exercise import Draw, Inputs, Slips, require
from gpulab.workbook.lessons.exercises.kernel_exercise import BareKernelExercise, unwritten
from gpulab.workbook.lessons.exercises.layer_norm import TRITON_THREADS
from gpulab.workbook.measure.check_inputs import as_array
from gpulab.workbook.measure.traffic import bytes_by_op

TILES = {16: 32, 64: 16}  # the rows of a tile, by their width
LARGEST = 150
MOST_PERCENT = 115  # of the fewest bytes: each of a program's warps may read the same indices
WHOLE_TILES = "Take whole tiles: a single row is too small to share, so several warps would each load it."


def width_for(count: int) -> int:
    """Each width costs a build, so there are only two."""
    return 64 if count == LARGEST else 16


def programs_for(output: torch.Tensor) -> int:
    count, width = output.shape
    return math.ceil(count / TILES[width])


class TritonExercise(BareKernelExercise):
    """The kernel takes the inputs, its output, the output's number of rows, `TILE` and `WIDTH`."""

    sizes: ClassVar[tuple[int, ...]] = (3, 37, LARGEST)  # Triton would build again for 1, and for a multiple of 16
    cause_of_nan = "or a NaN from a place that was masked. Check the store's addresses and its mask"
    advice: ClassVar[str] = "Load each row once, keep what you make of it in variables, and store only the result."

    def output(self, *args: Any, **inputs: Any) -> torch.Tensor:
        return unwritten(inputs["x"])

    def least_bytes(self, *args: Any, **inputs: Any) -> int:
        """Every tensor once. Replace this where the kernel gathers."""
        return sum(tensor.nbytes for tensor in [*inputs.values(), self.output(**inputs)])

    def call(self, answer: Any, *args: Any, **inputs: Any) -> torch.Tensor:
        require(hasattr(answer, "fn"), "it must be a kernel, with @triton.jit above it.")
        output = self.output(**inputs)
        count, width = output.shape
        answer[(programs_for(output),)](*inputs.values(), output, count, TILE=TILES[width], WIDTH=width)
        return output

    def threads_wanted(self, *args: Any, **inputs: Any) -> int:
        return TRITON_THREADS * programs_for(self.output(**inputs))

    def budget(self, work: Counts, *args: Any, **inputs: Any) -> Limits:
        yield Limit("atomics", work.atomics, "Each row of the result is one program's, so store it.", at_most=0)

    def examine(self, answer: Any, *args: Any, **inputs: Any) -> str:
        inputs = {name: value.cpu() if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}
        with lockstep():
            moved = bytes_by_op(lambda: self.call(answer, **inputs))[answer.fn.__name__]
        share = 100 * moved / self.least_bytes(**inputs)
        advice = f"{self.advice} {WHOLE_TILES}"
        keep_to([Limit("bytes moved, in percent of the fewest", share, advice, at_most=MOST_PERCENT)], self.name)
        return f"within its budget of bytes, at {share:.0f}% of the fewest"


class UnitDifferences(TritonExercise):
    def inputs(self, draw: Draw, size: int) -> Inputs:
        nodes = size // 2 + draw.choice(3, 4)
        x = draw.normal(nodes, width_for(size)) * draw.choice(0.02, 0.3, 7.7)
        source, destination = draw.whole(0, nodes, size), draw.whole(0, nodes, size)
        return {"x": x.float(), "source": source, "destination": destination, "eps": draw.number(0.02, 1.5)}

    def output(self, x: torch.Tensor, source: torch.Tensor, **rest: Any) -> torch.Tensor:
        return unwritten(x.new_empty(len(source), x.shape[1]))

    def least_bytes(self, x: torch.Tensor, source: torch.Tensor, **rest: Any) -> int:
        return len(source) * (3 * x[0].nbytes + 2 * source.itemsize)

    def expected(self, x: np.ndarray, source: np.ndarray, destination: np.ndarray, eps: float) -> np.ndarray:
        difference = x[destination] - x[source]
        return difference / np.hypot(np.linalg.norm(difference, axis=1, keepdims=True), math.sqrt(eps))

    def slips(self, x: np.ndarray, source: np.ndarray, destination: np.ndarray, eps: float) -> Slips:
        d = x[destination] - x[source]
        squares = np.sum(d**2, axis=1, keepdims=True)
        yield "It is the destination's row minus the source's.", -d / np.sqrt(squares + eps)
        yield "The sum runs down the tile's columns. A row's sum is over axis 1.", d / np.sqrt(np.sum(d**2, 0) + eps)
        yield "The sum takes the whole tile. Give tl.sum the axis 1.", d / np.sqrt(squares.sum() + eps)
        yield "eps belongs inside the square root.", d / (np.sqrt(squares) + eps)


def silu(z: np.ndarray) -> np.ndarray:
    return z * scipy.special.expit(z)


def random_weight(draw: Draw, outputs: int, inputs: int) -> torch.Tensor:
    return (draw.normal(outputs, inputs) / math.sqrt(inputs)).half()


class TwoLayers(TritonExercise):
    tolerance = 4e-3  # float16

    def inputs(self, draw: Draw, size: int) -> Inputs:
        width = width_for(size)
        x = (draw.normal(size, width) * draw.choice(0.7, 3.1)).half()
        return {"x": x, "up": random_weight(draw, 2 * width, width), "down": random_weight(draw, width, 2 * width)}

    def expected(self, x: np.ndarray, up: np.ndarray, down: np.ndarray) -> np.ndarray:
        return x + silu(x @ up.T) @ down.T

    def slips(self, x: np.ndarray, up: np.ndarray, down: np.ndarray) -> Slips:
        yield "x is not added to the result.", silu(x @ up.T) @ down.T
        yield "SiLU is z * sigmoid(z), and the factor z is missing.", x + scipy.special.expit(x @ up.T) @ down.T
        yield "The activation is missing.", x + x @ up.T @ down.T
        yield (
            "down is read with the shape of up. Its rows are twice as long.",
            x + silu(x @ up.T) @ down.reshape(up.shape),
        )


class LayerBackward(TritonExercise):
    tolerance = 4e-3

    def inputs(self, draw: Draw, size: int) -> Inputs:
        width = width_for(size)
        dy, x = draw.normal(size, width), draw.normal(size, width) * draw.choice(0.7, 3.1)
        return {"dy": dy.half(), "x": x.half(), "weight": random_weight(draw, width, width)}

    def expected(self, dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        rows = torch.tensor(x, requires_grad=True)
        with torch.enable_grad():
            y = torch.nn.functional.silu(rows @ torch.tensor(weight).T)
        return as_array(torch.autograd.grad(y, rows, torch.tensor(dy))[0])

    def slips(self, dy: np.ndarray, x: np.ndarray, weight: np.ndarray) -> Slips:
        def slope(z: np.ndarray) -> np.ndarray:
            return scipy.special.expit(z) * (1 + z * scipy.special.expit(-z))

        z = x @ weight.T
        yield "The slope belongs to z = x @ weight.T, which you must compute again.", (dy * slope(x)) @ weight
        yield "The way back multiplies by weight, and not by its transpose.", (dy * slope(z)) @ weight.T
        yield "The forward pass multiplies by the weight's transpose.", (dy * slope(x @ weight)) @ weight
        yield "The slope lacks a term: z is in both factors of SiLU.", (dy * scipy.special.expit(z)) @ weight


class FilteredSum(TritonExercise):
    advice = "Mask the loads of a node that has run out of edges, and keep the sums in a tile until the loop ends."

    def inputs(self, draw: Draw, size: int) -> Inputs:
        degrees = draw.whole(0, 7, size)
        degrees[draw.choice(0, size - 1)] = {3: 2, 37: draw.choice(70, 140), LARGEST: 19}[size]  # a hub
        starts = torch.nn.functional.pad(degrees.cumsum(0), (1, 0))
        edges, width = int(starts[-1]), width_for(size)
        x, filters = draw.normal(size, width).float(), draw.normal(edges, width).float()
        return {"x": x, "filters": filters, "source": draw.whole(0, size, edges), "starts": starts}

    def least_bytes(self, x: torch.Tensor, filters: torch.Tensor, source: torch.Tensor, starts: torch.Tensor) -> int:
        return 2 * filters.nbytes + x.nbytes + source.nbytes + 2 * starts.nbytes

    def expected(self, x: np.ndarray, filters: np.ndarray, source: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return by_segments(x[source] * filters, starts)

    def slips(self, x: np.ndarray, filters: np.ndarray, source: np.ndarray, starts: np.ndarray) -> Slips:
        yield "The filters are left out.", by_segments(x[source], starts)
        yield "It takes the node's own row of x, and not the source's.", x * by_segments(filters, starts)


def by_segments(rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    edges = len(rows)
    return scipy.sparse.csr_array((np.ones(edges), np.arange(edges), starts), (len(starts) - 1, edges)) @ rows
