"""The exercises of lesson 5."""

import itertools
from typing import Any

import numpy as np
import scipy.sparse
import scipy.special
import torch

from gpulab.lockstep import Counts, run_kernel
from gpulab.workbook.lessons.exercises.budgets import Limit, Limits, requests_for
from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, Slips, require
from gpulab.workbook.lessons.exercises.kernel_exercise import BareKernelExercise, output_of, unwritten
from gpulab.workbook.measure.check_inputs import as_array
from gpulab.workbook.measure.checks import check_close

Moments = tuple[int, float, float]
RMS_WIDTH = 40  # more than a warp, and a whole number of sectors
LESSON_WIDTH = 128  # the lesson's WIDTH, which a copy of its kernel brings along
TRITON_THREADS = 128  # in a program, by default
# The middle and the spread of each row of a softmax, in turn. The first two are mild, so that a slip shows as itself.
ROW_RANGES = [(0, 1), (2, 3), (1000, 1), (0, 300), (-1000, 1), (-50_000, 30), (50_000, 300)]


class BackwardBytes(Exercise):
    sizes = (100_000, 1_200_000)
    tolerance = 0.02

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"rows": size, "width": draw.choice(128, 384, 1000), "itemsize": draw.choice(2, 4, 8)}

    def expected(self, rows: int, width: int, itemsize: int) -> float:
        return 3.0 * rows * width * itemsize

    def slips(self, rows: int, width: int, itemsize: int) -> Slips:
        yield "One tensor is missing: it reads two and writes one.", 2.0 * rows * width * itemsize
        yield "The forward pass is counted too.", 5.0 * rows * width * itemsize
        yield "That counts values, and not bytes.", 3.0 * rows * width


class MergeMoments(Exercise):
    def inputs(self, draw: Draw, size: int) -> Inputs:
        middle = draw.choice(-1e8, 1e8) * draw.number(1, 3)
        first = as_array(draw.normal(size * draw.choice(1, 3, 4))) + middle
        second = as_array(draw.normal(size * draw.choice(1, 2, 5))) + middle + draw.number(-3, 3)
        pieces = {"a": first, "b": second}
        return {name: (len(x), float(x.mean()), float(x.var() * len(x))) for name, x in pieces.items()}

    def expected(self, a: Moments, b: Moments) -> Moments:
        """Any values with a piece's moments can stand in for it: its mean, with one value moved each way."""
        origin = a[1]  # near which float64 has digits to spare
        pieces = [np.full(count, mean - origin) for count, mean, _ in (a, b)]
        for piece, (_, _, m2) in zip(pieces, (a, b), strict=True):
            piece[0] += (m2 / 2) ** 0.5
            piece[-1] -= (m2 / 2) ** 0.5
        both = np.concatenate(pieces)
        return len(both), origin + float(both.mean()), float(both.var() * len(both))

    def compare(self, got: Any, expected: Moments) -> None:
        require(isinstance(got, tuple | list) and len(got) == 3, "it should return (count, mean, m2)")
        for mine, theirs, tolerance in zip(got, expected, (0, 1e-13, 1e-6), strict=True):
            check_close(np.float64(mine), np.float64(theirs), tolerance)

    def slips(self, a: Moments, b: Moments) -> Slips:
        count, mean, m2 = self.expected(a, b)
        yield "The piece with more values must weigh more in the mean.", (count, (a[1] + b[1]) / 2, m2)
        yield "The gap between the two means adds to m2 too.", (count, mean, a[2] + b[2])


class PartialWeightGradients(Exercise):
    def inputs(self, draw: Draw, size: int) -> Inputs:
        width, programs = (2, draw.choice(3, 4)) if size < 10 else (draw.choice(5, 6), draw.choice(4, 7, 16))
        dy, normalized = draw.uniform(-3, 3, 2, size, width)
        return {"dy": dy, "normalized": normalized, "programs": programs}

    def expected(self, dy: np.ndarray, normalized: np.ndarray, programs: int) -> np.ndarray:
        rows = np.arange(len(dy))
        owners = scipy.sparse.coo_array((np.ones(len(dy)), (rows % programs, rows)), (programs, len(dy)))
        return owners @ (dy * normalized)

    def slips(self, dy: np.ndarray, normalized: np.ndarray, programs: int) -> Slips:
        kept = (np.arange(len(dy)) < len(dy) - len(dy) % programs)[:, None]
        yield (
            "The last rows are dropped when they do not divide evenly.",
            self.expected(dy * kept, normalized, programs),
        )


class RmsNormRows(BareKernelExercise):
    sizes = (1, 2, 33)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        spread = draw.choice(0.3, 1, 40)
        return {"x": draw.uniform(-spread, 3 * spread, size, RMS_WIDTH), "eps": draw.number(0.05, 2)}

    def threads_wanted(self, x: torch.Tensor, eps: float) -> int:
        return 32 * len(x)

    def call(self, answer: Any, x: torch.Tensor, eps: float) -> torch.Tensor:
        return output_of(answer, (len(x), 32), x, eps, unwritten(x), block_dim=32)

    def expected(self, x: np.ndarray, eps: float) -> np.ndarray:
        return torch.nn.functional.rms_norm(torch.tensor(x), [RMS_WIDTH], eps=eps).numpy()

    def slips(self, x: np.ndarray, eps: float) -> Slips:
        mean_square = np.mean(x**2, axis=1, keepdims=True)
        yield "The mean is subtracted, and RMSNorm keeps it.", self.expected(x - x.mean(1, keepdims=True), eps)
        yield "The sum of the squares is not divided by the width.", x / np.sqrt(RMS_WIDTH * mean_square + eps)
        yield (
            f"The sum of the squares is divided by the lesson's WIDTH, {LESSON_WIDTH}. "
            f"These rows have {RMS_WIDTH} values.",
            x / np.sqrt(RMS_WIDTH * mean_square / LESSON_WIDTH + eps),
        )
        yield "eps is left out.", x / np.sqrt(mean_square)
        yield "eps belongs inside the square root.", x / (np.sqrt(mean_square) + eps)
        yield "The square root is missing.", x / (mean_square + eps)

    def budget(self, work: Counts, x: torch.Tensor, eps: float) -> Limits:
        least = RMS_WIDTH * x.itemsize // 32
        advice = "Read each row once, with wp.tile_load, and use that tile for both the sum and the result."
        yield Limit("sectors loaded per row", work.load_sectors / len(x), advice, at_most=least)
        advice = "Let the lanes write each row together, with wp.tile_store."
        yield Limit("sectors stored per row", work.store_sectors / len(x), advice, at_most=least)


class DirectionsBackward(BareKernelExercise):
    tolerance = 1e-4  # dx is a difference, and dgain a sum with both signs

    def inputs(self, draw: Draw, size: int) -> Inputs:
        signs = 2 * draw.whole(0, 2, size, 3) - 1
        x = draw.uniform(0.5, 4, size, 3) * signs * draw.choice(0.01, 0.1, 1, 100)
        gain = draw.uniform(1.5, 4, 1) * draw.choice(-1, 0.1, 1)
        return {"dy": draw.uniform(-2, 2, size, 3), "x": x, "gain": gain}

    def call(self, answer: Any, dy: torch.Tensor, x: torch.Tensor, gain: torch.Tensor) -> tuple[torch.Tensor, ...]:
        dx, dgain = unwritten(x), torch.zeros_like(gain)
        run_kernel(answer, len(x), dy, x, gain, dx, dgain)
        return dx, dgain

    def expected(self, dy: np.ndarray, x: np.ndarray, gain: np.ndarray) -> tuple[np.ndarray, ...]:
        vectors, factor = torch.tensor(x, requires_grad=True), torch.tensor(gain, requires_grad=True)
        with torch.enable_grad():
            y = factor * torch.nn.functional.normalize(vectors, dim=1)
        return tuple(map(as_array, torch.autograd.grad(y, [vectors, factor], torch.tensor(dy))))

    def slips(self, dy: np.ndarray, x: np.ndarray, gain: np.ndarray) -> Slips:
        dx, dgain = self.expected(dy, x, gain)
        length = np.linalg.norm(x, axis=1, keepdims=True)
        direct = gain * dy / length
        yield "The length is taken for a constant, but it changes with x too.", (direct, dgain)
        yield "The part along x must be subtracted, and not added.", (2 * direct - dx, dgain)
        yield "dx is not divided by the length.", (dx * length, dgain)
        yield "dx lacks the gain, which is the slope of the last step.", (dx / gain, dgain)
        yield "dgain has a factor of the gain too many: it is a sum of dy . u.", (dx, dgain * gain)
        yield "dgain uses x, but the gain multiplies the direction.", (dx, np.array([np.sum(dy * x)]))
        yield "Nothing is added to dgain.", (dx, 0 * dgain)


class SoftmaxRows(BareKernelExercise):
    sizes = (2, 5, 37)
    cause_of_nan = "or comes from an exponential that is too large or too small. Subtract the row's largest value"

    def inputs(self, draw: Draw, size: int) -> Inputs:
        """Triton builds again for each length of a tile, and for a width that is a multiple of 16."""
        width = draw.choice(131, 200, 255) if size == self.sizes[-1] else draw.choice(6, 7)
        ranges = itertools.islice(itertools.cycle(ROW_RANGES), size)
        return {"x": torch.stack([draw.uniform(middle - spread, middle + spread, width) for middle, spread in ranges])}

    def call(self, answer: Any, x: torch.Tensor) -> torch.Tensor:
        require(hasattr(answer, "fn"), "it must be a kernel, with @triton.jit above it.")
        rows, width = x.shape
        y = unwritten(x)
        answer[(rows,)](x, y, width, COLUMNS=tile_length(width))
        return y

    def threads_wanted(self, x: torch.Tensor) -> int:
        return TRITON_THREADS * len(x)

    def budget(self, work: Counts, x: torch.Tensor) -> Limits:
        yield requests_for(x.numel(), work, 2, "Load the whole row as one tile, and keep it in a variable.")

    def expected(self, x: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(x, axis=1)

    def slips(self, x: np.ndarray) -> Slips:
        width = x.shape[1]
        padded = np.pad(x, [(0, 0), (0, tile_length(width) - width)])
        yield "The columns past the row's end load as 0, and exp(0) adds to the sum.", self.expected(padded)[:, :width]
        yield "The exponentials are not divided by their sum.", np.exp(x - x.max(1, keepdims=True))


def tile_length(width: int) -> int:
    """The first power of two that holds a row."""
    return 2 ** (width - 1).bit_length()
