"""The exercises of lesson 2. Each has a budget that the obvious kernel misses."""

from typing import Any

import numpy as np
import scipy.ndimage
import torch

from gpulab.lockstep import Counts, run_kernel
from gpulab.workbook.lessons.exercises.budgets import Limit, Limits, coalesced_loads, requests_for
from gpulab.workbook.lessons.exercises.exercise import Draw, Inputs, Slips
from gpulab.workbook.lessons.exercises.kernel_exercise import BareKernelExercise, KernelExercise, output_of, unwritten


class Drift(BareKernelExercise):
    sizes = (1, 3, 65, 201, 1024)
    threads = 64

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"x": draw.normal(size).float(), "v": draw.whole(1, 9, size).float(), "dt": draw.choice(0.25, 0.5)}

    def call(self, answer: Any, x: torch.Tensor, v: torch.Tensor, dt: float) -> torch.Tensor:
        return output_of(answer, self.threads, x, v, dt, self.threads, unwritten(x))

    def expected(self, x: np.ndarray, v: np.ndarray, dt: float) -> np.ndarray:
        return x + dt * v

    def judge(self, got: Any, x: np.ndarray, v: np.ndarray, dt: float) -> None:
        if len(x) > self.threads and got[self.threads :].isnan().all():
            raise AssertionError(
                f"nothing past the first {self.threads} values is written. Each thread needs a loop, in steps of "
                "`threads`. `wp.block_dim()` is the size of a block, which is not the same here"
            )
        super().judge(got, x=x, v=v, dt=dt)

    def slips(self, x: np.ndarray, v: np.ndarray, dt: float) -> Slips:
        yield "The velocity is not multiplied by dt.", x + v

    def budget(self, work: Counts, x: torch.Tensor, **others: Any) -> Limits:
        yield coalesced_loads(
            work,
            "If each thread takes a stretch of its own, the lanes are a whole stretch apart. "
            "Start each thread at its own number, and go on in steps of `threads`.",
        )
        yield requests_for(len(x), work, 2, "Share the values among all the threads, and read each value once.")


class RelaxRed(KernelExercise):
    sizes = (1, 2, 3, 17, 32)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"u": 4 * draw.whole(0, 9, 2 * size + 2, 2 * size).float()}

    def relaxed(self, u: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        cross = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) / 4
        return np.where(chosen, scipy.ndimage.convolve(u, cross, mode="wrap"), u)

    def expected(self, u: np.ndarray) -> np.ndarray:
        rows, columns = np.indices(u.shape)
        return self.relaxed(u, (rows + columns) % 2 == 0)

    def slips(self, u: np.ndarray) -> Slips:
        rows, columns = np.indices(u.shape)
        yield "It updates the black cells. The cell [0, 0] is red.", self.relaxed(u, (rows + columns) % 2 == 1)
        yield "It updates every cell. The black ones must keep their values.", self.relaxed(u, np.full(u.shape, True))
        yield "It updates the even columns. In an odd row the red cells are odd.", self.relaxed(u, columns % 2 == 0)

    def budget(self, work: Counts, u: torch.Tensor) -> Limits:
        advice = "Launch a thread for each red cell only, and work out its column from its row."
        yield Limit("active lanes, in percent", 100 * work.active_lanes, f"Lanes sit idle. {advice}", at_least=95)
        requests = work.load_requests / (u.numel() / 2 / 32)
        yield Limit("load requests for every 32 red cells", requests, f"Four loads are enough. {advice}", at_most=4)


class Dipole(BareKernelExercise):
    sizes = (1, 3, 65, 300, 2048)
    blocks, block_dim = 4, 64

    def inputs(self, draw: Draw, size: int) -> Inputs:
        # Sums of small whole numbers are exact in any order.
        return {"charges": draw.choice(-1, 1) * draw.whole(1, 4, size).float(), "x": draw.whole(1, 9, size).float()}

    def call(self, answer: Any, charges: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        threads = self.blocks, self.block_dim
        return output_of(answer, threads, charges, x, self.blocks, x.new_zeros(1), block_dim=self.block_dim)[0]

    def expected(self, charges: np.ndarray, x: np.ndarray) -> float:
        return charges @ x

    def slips(self, charges: np.ndarray, x: np.ndarray) -> Slips:
        threads, terms = self.blocks * self.block_dim, charges * x
        yield "Every thread adds its block's sum. Let only thread 0 do that.", self.block_dim * terms.sum()
        yield "Every block adds up all the particles. Start each at its own place.", self.blocks * terms.sum()
        yield f"Only the first {threads} particles are counted. Each thread needs a loop.", terms[:threads].sum()

    def budget(self, work: Counts, x: torch.Tensor, **others: Any) -> Limits:
        yield Limit(
            "atomics",
            work.atomics,
            "Add up each thread's terms in a variable, and the block's with wp.tile_sum. Then let one thread of the "
            "block make the atomic. `total[0] += ...` is an atomic too.",
            at_most=self.blocks,
        )
        yield coalesced_loads(work, "Let neighboring threads read neighboring particles, as in `drift`.")
        yield requests_for(len(x), work, 2, "Share the particles among all the threads, and read each value once.")


class RescaleRows(BareKernelExercise):
    sizes = (2, 3, 33, 70, 256)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        rows = 2 if size < 32 else 5
        values = draw.whole(2, 9 * size, rows, size)
        values[:, draw.choice(*range(size))] = 1  # so that no row is constant
        values[1::2] *= -1  # rows on either side of zero catch a minimum or a maximum that starts from it
        return {"spectra": values.float()}

    def call(self, answer: Any, spectra: torch.Tensor) -> torch.Tensor:
        return output_of(answer, (len(spectra), 32), spectra, unwritten(spectra), block_dim=32)

    def expected(self, spectra: np.ndarray) -> np.ndarray:
        return (spectra - spectra.min(1, keepdims=True)) / np.ptp(spectra, axis=1, keepdims=True)

    def slips(self, spectra: np.ndarray) -> Slips:
        low, high = spectra.min(1, keepdims=True), spectra.max(1, keepdims=True)
        low_from_zero, high_from_zero = np.minimum(low, 0), np.maximum(high, 0)
        for start, end in ((low_from_zero, high_from_zero), (low_from_zero, high), (low, high_from_zero)):
            yield (
                "A minimum or a maximum starts from 0, which the row lacks. Use float(wp.inf) or float(-wp.inf).",
                (spectra - start) / (end - start),
            )
        yield "It divides by the maximum, and should divide by the maximum less the minimum.", (spectra - low) / high

    def budget(self, work: Counts, spectra: torch.Tensor) -> Limits:
        yield requests_for(
            spectra.numel(),
            work,
            3,
            "No lane should walk the whole row. Let each take every 32nd column, and combine the lanes' "
            "results with wp.tile_min and wp.tile_max.",
        )
        yield coalesced_loads(work, "Start each lane at its own number, and go on in steps of 32.")


class Oscillate(BareKernelExercise):
    sizes = (1, 2, 33, 256)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        x, v = draw.whole(1, 5, 2, size).float()
        return {"x": x, "v": v, "dt": draw.choice(0.25, 0.5), "steps": min(size, draw.choice(9, 20))}

    def call(self, answer: Any, x: torch.Tensor, v: torch.Tensor, dt: float, steps: int) -> Any:
        run_kernel(answer, len(x), x, v, dt, steps)
        return x, v

    def after(self, step: list[list[float]], steps: int, x: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, ...]:
        """A step is linear in x and v, so many steps are a power of its matrix."""
        return tuple(np.linalg.matrix_power(np.array(step), steps) @ np.stack([x, v]))

    def expected(self, x: np.ndarray, v: np.ndarray, dt: float, steps: int) -> tuple[np.ndarray, ...]:
        return self.after([[1 - dt**2, dt], [-dt, 1]], steps, x, v)

    def slips(self, x: np.ndarray, v: np.ndarray, dt: float, steps: int) -> Slips:
        new_x, new_v = self.expected(x, v, dt, steps)
        yield "The new position is not written back to x.", (x, new_v)
        yield "The new velocity is not written back to v.", (new_x, v)
        yield "Nothing is written back. Changing a variable does not change the array that it came from.", (x, v)
        yield (
            "The position moves first. Change the velocity first.",
            self.after([[1, dt], [-dt, 1 - dt**2]], steps, x, v),
        )
        yield "The position moves with the old velocity. Use the new one.", self.after([[1, dt], [-dt, 1]], steps, x, v)

    def budget(self, work: Counts, x: torch.Tensor, **others: Any) -> Limits:
        advice = "Read x[i] and v[i] into variables before the loop, and write them back after it."
        yield Limit("atomics", work.atomics, f"`x[i] += ...` is an atomic on global memory. {advice}", at_most=0)
        bytes_moved = 32 * (work.load_sectors + work.store_sectors)
        yield Limit("bytes moved for each oscillator", bytes_moved / len(x), advice, at_most=16)
