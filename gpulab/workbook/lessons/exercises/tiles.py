"""The exercises of lesson 10, in CUDA C.

Budgets are counted at the largest size, whose rows fill whole warps. So the size before it has the awkward shapes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial.distance import cdist

from gpulab.layers.torch_internals import TorchDispatchMode
from gpulab.lockstep import Counts
from gpulab.workbook.lessons.exercises.budgets import Limit, Limits, coalesced_loads, coalesced_stores, requests_for
from gpulab.workbook.lessons.exercises.check import try_once
from gpulab.workbook.lessons.exercises.exercise import Draw, Inputs, Slips
from gpulab.workbook.lessons.exercises.kernel_exercise import KernelExercise
from gpulab.workbook.lessons.exercises.rules import BrokenRule, tensors_in

ALONG_ROWS = "The lanes of a warp differ in threadIdx.x, so let that choose the column."
LONG = 1100  # more than a block has threads


class RearrangingWatcher(TorchDispatchMode):
    """Other lessons let torch copy. Here `b.T.contiguous()` would do the very job that the tile is for."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        is_copy = op.overloadpacket.__name__ in ("clone", "copy_", "_to_copy")
        if is_copy and not all(tensor.is_contiguous() for tensor in tensors_in(args)):
            raise BrokenRule("torch rearranges a tensor, which is a kernel of its own. Pass the inputs as they are")
        return op(*args, **(kwargs or {}))


class CudaExercise(KernelExercise):
    tolerance = 1e-4  # for sums in any order, and for the fast `__expf`
    dtypes = (torch.float32,)
    cause_of_nan = "as when the grid is too small, a guard too strict, or a sum has no first value"

    def call(self, answer: Any, *args: Any, **inputs: Any) -> Any:
        with RearrangingWatcher():
            return answer(*inputs.values())

    def long_inputs(self, draw: Draw, length: int) -> Iterator[Inputs]:
        """One for each axis, which is long while the others are short."""
        yield self.inputs(draw, length)

    def examine(self, answer: Any, *args: Any, **inputs: Any) -> None:
        """A grid of fixed size is as large for the smallest input as for any. So try inputs that are longer still."""
        draw = Draw(0, torch.device("cpu"))
        smallest = try_once(self, answer, self.inputs(draw, self.sizes[0]), in_lockstep=True, warns=False)
        assert smallest is not None
        for long in self.long_inputs(draw, smallest.total.threads + LONG):
            try:
                try_once(self, answer, long, in_lockstep=True, warns=False)
            except AssertionError as error:
                advice = "Shorter inputs were right. Do the grid and every loop follow the input's shape?"
                raise AssertionError(f"{error}\n{advice}") from None


class TileExercise(CudaExercise):
    cause_of_nan = (
        "in the output or in a tile. Check that the tile is `__shared__`, that all of it that is read was filled, "
        "the order of its indices, and that each sum has a first value"
    )


def two_sides(draw: Draw, size: int) -> tuple[int, int]:
    """Tall or wide, and never square. If `size` is a multiple of 32, both are."""
    other = size + 32 if size > 32 else size + 1
    return draw.choice((size, other), (other, size))


def no_bank_conflicts(work: Counts) -> Limit:
    advice = (
        "If a warp goes down a column of a tile, whose values share banks, give the tile's rows an odd length. "
        "If they have one, make the block 32 wide: in a narrower one a warp spans several rows, whose banks overlap."
    )
    return Limit("bank conflicts", work.bank_conflicts, advice, at_most=0)


class DecayedAmounts(CudaExercise):
    sizes = (1, 3, 257, 1300, 4096)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"amounts": draw.uniform(-9, 9, size), "rates": draw.uniform(-0.5, 2, size), "time": draw.number(0.2, 3)}

    def expected(self, amounts: np.ndarray, rates: np.ndarray, time: float) -> np.ndarray:
        return amounts * np.exp(-rates * time)

    def slips(self, amounts: np.ndarray, rates: np.ndarray, time: float) -> Slips:
        yield "The exponent lacks its minus sign.", amounts * np.exp(rates * time)
        yield "The rate is not multiplied by the time.", amounts * np.exp(-rates)
        yield "A value is kept in an `int`, which drops its fraction.", np.trunc(self.expected(amounts, rates, time))

    def budget(self, work: Counts, **inputs: Any) -> Limits:
        yield coalesced_loads(work, "Give neighboring values to neighboring threads.")


class TableOfGaps(CudaExercise):
    sizes = (1, 2, 9, 37, 64)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        rows, columns = two_sides(draw, size)
        return {"u": draw.uniform(-5, 5, rows), "v": draw.uniform(-5, 5, columns)}

    def long_inputs(self, draw: Draw, length: int) -> Iterator[Inputs]:
        for rows, columns in (2, length), (length, 2):
            yield {"u": draw.uniform(-5, 5, rows), "v": draw.uniform(-5, 5, columns)}

    def expected(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        return cdist(u[:, None], v[:, None])

    def slips(self, u: np.ndarray, v: np.ndarray) -> Slips:
        table = self.expected(u, v)
        yield "The gap keeps its sign. Take fabsf of it.", u[:, None] - v
        yield "The gap is kept in an `int`, which drops its fraction.", np.trunc(table)
        yield "It is stored column after column. A place is row * columns + column.", table.T.reshape(table.shape)

    def threads_wanted(self, u: torch.Tensor, v: torch.Tensor) -> int:
        return len(u) * len(v)

    def budget(self, work: Counts, u: torch.Tensor, v: torch.Tensor) -> Limits:
        yield from coalesced_stores(work, len(u) * len(v), 4, ALONG_ROWS)


class SecondDifferences(CudaExercise):
    sizes = (1, 2, 9, 37, 64)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        rows, columns = two_sides(draw, size)
        if size == self.sizes[-1]:
            rows *= 8  # so tall that a thread for each whole column is too few
        return {"u": draw.uniform(-9, 9, rows + 2, columns)}

    def long_inputs(self, draw: Draw, length: int) -> Iterator[Inputs]:
        for rows, columns in (2, length), (length, 2):
            yield {"u": draw.uniform(-9, 9, rows + 2, columns)}

    def expected(self, u: np.ndarray) -> np.ndarray:
        return np.diff(u, 2, axis=0)

    def slips(self, u: np.ndarray) -> Slips:
        yield "The middle row must count twice.", u[:-2] - u[1:-1] + u[2:]
        yield "The two remembered values never move on. Update both after each row.", u[0] - 2 * u[1] + u[2:]
        above = np.concatenate([u[:1], u[2:-1]])
        yield "The middle value is overwritten before it is handed on to the upper one.", above - 2 * u[1:-1] + u[2:]

    def threads_wanted(self, u: torch.Tensor) -> int:
        return u[2:].numel() // 8  # a quarter of these will do, which is the exercise's 32 results for each thread

    def budget(self, work: Counts, u: torch.Tensor) -> Limits:
        yield coalesced_loads(work, ALONG_ROWS)
        advice = "Three results need each value. Let a thread make several rows, and keep values in variables."
        yield Limit("load requests for every 32 results", 32 * work.load_requests / u[2:].numel(), advice, at_most=1.5)


class MovingMean(TileExercise):
    sizes = (1, 2, 5, 257, 700, 2048)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        width = draw.choice(1, 2, 3, 4) if size < 32 else draw.choice(11, 18, 25, 32, 32)
        return {"signal": draw.uniform(-4, 9, size + width - 1), "width": width}

    def expected(self, signal: np.ndarray, width: int) -> np.ndarray:
        return sliding_window_view(signal, width).mean(axis=1)

    def slips(self, signal: np.ndarray, width: int) -> Slips:
        windows = sliding_window_view(signal, width)
        yield "The sum is not divided by the width.", windows.sum(axis=1)
        yield "The window lacks its last value.", windows[:, :-1].sum(axis=1) / width
        yield "In C, 1 / width divides two integers, and gives 0. Divide the sum itself.", np.zeros(len(windows))

    def budget(self, work: Counts, signal: torch.Tensor, width: int) -> Limits:
        advice = "Many windows hold each value. Let the block copy its stretch to shared memory once, and add up there."
        yield requests_for(len(signal) - width + 1, work, 2, advice)
        yield coalesced_loads(work, "Let neighboring threads copy neighboring values, starting at the block's first.")


class AddTransposed(TileExercise):
    sizes = (1, 2, 5, 37, 64)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        rows, columns = two_sides(draw, size)
        return {"a": draw.uniform(-9, 9, rows, columns), "b": draw.uniform(-9, 9, columns, rows)}

    def long_inputs(self, draw: Draw, length: int) -> Iterator[Inputs]:
        for rows, columns in (2, length), (length, 2):
            yield {"a": draw.uniform(-9, 9, rows, columns), "b": draw.uniform(-9, 9, columns, rows)}

    def expected(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a + b.T

    def slips(self, a: np.ndarray, b: np.ndarray) -> Slips:
        yield "a is not added.", b.T
        yield "b is read as if it had the shape of a. Its rows are `rows` long.", a + b.reshape(a.shape)

    def threads_wanted(self, a: torch.Tensor, b: torch.Tensor) -> int:
        return a.numel() // 4  # a thread may well move several values

    def budget(self, work: Counts, a: torch.Tensor, b: torch.Tensor) -> Limits:
        advice = "Go along the rows of all three matrices, and turn each square of b in shared memory."
        yield coalesced_loads(work, advice)
        yield from coalesced_stores(work, a.numel(), 4, advice)
        yield no_bank_conflicts(work)


class CityBlockDistances(TileExercise):
    sizes = (1, 2, 5, 37, 64)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        rows, columns = two_sides(draw, size)
        depth = 2 * size if size == self.sizes[-1] else size + draw.choice(2, 4, 7)
        return {"a": draw.uniform(-3, 3, rows, depth), "b": draw.uniform(-3, 3, columns, depth)}

    def long_inputs(self, draw: Draw, length: int) -> Iterator[Inputs]:
        for rows, columns, depth in (2, 3, LONG), (2, length, 3), (length, 2, 3):
            yield {"a": draw.uniform(-3, 3, rows, depth), "b": draw.uniform(-3, 3, columns, depth)}

    def expected(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return cdist(a, b, "cityblock")

    def slips(self, a: np.ndarray, b: np.ndarray) -> Slips:
        signed = a.sum(axis=1)[:, None] - b.sum(axis=1)
        yield "The differences keep their signs. Take fabsf of each, before you add it.", signed
        yield "It multiplies, as rung 3 does. A term here is the size of a difference.", a @ b.T
        yield "Only the first tile is used. Loop over the whole depth.", self.expected(a[:, :32], b[:, :32])

    def threads_wanted(self, a: torch.Tensor, b: torch.Tensor) -> int:
        return len(a) * len(b) // 4  # a thread may well make several values

    def budget(self, work: Counts, a: torch.Tensor, b: torch.Tensor) -> Limits:
        advice = "Copy a tile of each matrix to shared memory, and take the terms from there."
        requests = 256 * work.load_requests / (a.numel() * len(b))
        yield Limit("load requests for every 256 terms", requests, advice, at_most=1)
        yield coalesced_loads(work, "While the block copies, let threadIdx.x run along the depth, in both matrices.")
        yield no_bank_conflicts(work)
