"""The exercises of lesson 2. Each has a budget that the obvious kernel misses."""

from typing import Any

import numpy as np
import scipy.ndimage
import torch

from gpulab.lockstep import Counts, run_kernel
from gpulab.workbook.lessons.exercises.budgets import Limit, Limits, coalesced_loads, requests_for
from gpulab.workbook.lessons.exercises.exercise import Draw, Inputs, Slips, require
from gpulab.workbook.lessons.exercises.kernel_exercise import BareKernelExercise, KernelExercise, output_of, unwritten


class Drift(BareKernelExercise):
    sizes = (1, 3, 97, 201, 2048)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        x, v = draw.uniform(-9, 9, 2, size)
        return {"x": x, "v": v, "dt": draw.number(0.1, 2), "threads": 32 * (draw.choice(1, 2, 3) + size // 256)}

    def call(self, answer: Any, x: torch.Tensor, v: torch.Tensor, dt: float, threads: int) -> torch.Tensor:
        return output_of(answer, threads, x, v, dt, threads, unwritten(x))

    def threads_wanted(self, threads: int, **others: Any) -> int:
        return threads

    def expected(self, x: np.ndarray, v: np.ndarray, dt: float, threads: int) -> np.ndarray:
        return x + dt * v

    def judge(self, got: Any, x: np.ndarray, v: np.ndarray, dt: float, threads: int) -> None:
        if len(x) > threads and got[threads:].isnan().all():
            raise AssertionError(
                f"nothing past the first {threads} values is written. Each thread needs a loop, in steps of "
                "`threads`. `wp.block_dim()` is the size of a block, which is not the same here"
            )
        super().judge(got, x=x, v=v, dt=dt, threads=threads)

    def slips(self, x: np.ndarray, v: np.ndarray, **others: Any) -> Slips:
        yield "The velocity is not multiplied by dt.", x + v

    def budget(self, work: Counts, x: torch.Tensor, **others: Any) -> Limits:
        yield coalesced_loads(
            work,
            "If each thread takes a stretch of its own, the lanes are a whole stretch apart. "
            "Start each thread at its own number, and go on in steps of `threads`.",
        )
        yield requests_for(len(x), work, 2, "Share the values among all the threads, and read each value once.")


class RelaxRed(KernelExercise):
    sizes = (1, 2, 3, 17, 256)  # red cells in a row. Long rows keep an `if` at their ends within the budget.
    changes = ("u",)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        rows = 2 * size + 2 if size < 32 else draw.choice(10, 12)
        return {"u": draw.uniform(-9, 9, rows, 2 * size)}

    def call(self, answer: Any, u: torch.Tensor) -> Any:
        result = answer(u)
        require(result is None or result is u, "it should change `u` in place, and return it")
        return result

    def threads_wanted(self, u: torch.Tensor) -> int:
        return u.numel() // 2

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
        advice = "Every thread should have a red cell, and the lanes of a warp should take the same path."
        yield Limit("active lanes, in percent", 100 * work.active_lanes, f"Lanes sit idle. {advice}", at_least=85)
        requests = work.load_requests / (u.numel() / 2 / 32)
        yield Limit("load requests for every 32 red cells", requests, f"Four loads are enough. {advice}", at_most=5)
        advice = "The lanes of a warp differ in the last index of wp.tid(), so let that run along a row."
        yield coalesced_loads(work, advice)._replace(at_most=10)  # only every other cell is wanted


class Dipole(BareKernelExercise):
    sizes = (1, 3, 65, 400, 8192)
    block_dim = 64

    def inputs(self, draw: Draw, size: int) -> Inputs:
        # Sums of small multiples of a sixteenth are exact in any order.
        charges, x = draw.whole(-8, 9, size) / 4, draw.whole(-20, 21, size) / 4
        return {"charges": charges, "x": x, "blocks": draw.choice(2, 3, 5) + size // 1024}

    def call(self, answer: Any, charges: torch.Tensor, x: torch.Tensor, blocks: int) -> torch.Tensor:
        return output_of(answer, (blocks, self.block_dim), charges, x, blocks, x.new_zeros(1), block_dim=self.block_dim)

    def threads_wanted(self, blocks: int, **others: Any) -> int:
        return blocks * self.block_dim

    def expected(self, charges: np.ndarray, x: np.ndarray, blocks: int) -> np.ndarray:
        return np.array([charges @ x])

    def slips(self, charges: np.ndarray, x: np.ndarray, blocks: int) -> Slips:
        threads, total = blocks * self.block_dim, self.expected(charges, x, blocks)
        yield "Every thread adds its block's sum. Let only thread 0 do that.", self.block_dim * total
        yield "Every block adds up all the particles. Start each at its own place.", blocks * total
        first_turn = self.expected(charges[:threads], x[:threads], blocks)
        yield f"Only the first {threads} particles are counted. Each thread needs a loop.", first_turn

    def budget(self, work: Counts, charges: torch.Tensor, x: torch.Tensor, blocks: int) -> Limits:
        yield Limit(
            "atomics",
            work.atomics,
            "Add up each thread's terms in a variable, and the block's with wp.tile_sum. Then let one thread of the "
            "block make the atomic. `total[0] += ...` is an atomic too.",
            at_most=blocks,
        )
        yield coalesced_loads(work, "Let neighboring threads read neighboring particles, as in `drift`.")
        yield requests_for(len(x), work, 2, "Share the particles among all the threads, and read each value once.")


class RescaleRows(BareKernelExercise):
    sizes = (2, 3, 33, 70, 256)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        rows, unit = (2, 1) if size < 32 else (draw.choice(9, 12), draw.choice(1e-6, 1, 1e15))
        values = draw.uniform(2, 9, rows, size)
        values[:, draw.choice(*range(size))] = 1.5  # so that no row is constant
        values[1::2] *= -1  # rows on either side of zero catch a minimum or a maximum that starts from it
        return {"spectra": unit * values}

    def threads_wanted(self, spectra: torch.Tensor) -> int:
        return 32 * len(spectra)

    def call(self, answer: Any, spectra: torch.Tensor) -> torch.Tensor:
        return output_of(answer, (len(spectra), 32), spectra, unwritten(spectra), block_dim=32)

    def expected(self, spectra: np.ndarray) -> np.ndarray:
        return (spectra - spectra.min(1, keepdims=True)) / np.ptp(spectra, axis=1, keepdims=True)

    def judge(self, got: Any, spectra: np.ndarray) -> None:
        try:
            super().judge(got, spectra=spectra)
        except AssertionError as error:
            advice = ". These values are huge, so start a minimum or a maximum from an infinity"
            raise AssertionError(f"{error}{advice if spectra.max() > 1e9 else ''}") from None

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
    sizes = (1, 2, 3, 33, 512)
    changes = ("x", "v")

    def inputs(self, draw: Draw, size: int) -> Inputs:
        x, v = draw.uniform(-5, 5, 2, size)
        steps = 0 if size == 3 else min(size, int(draw.whole(5, 30)))
        return {"x": x, "v": v, "dt": draw.number(0.1, 0.6), "steps": steps}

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


class TallyHits(BareKernelExercise):
    sizes = (1, 2, 5, 33, 2048)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        bins, bin_width = int(draw.whole(3, 9)), draw.number(0.2, 3)
        in_peak = draw.uniform(0, 1, size) < 0.7
        bin_of = torch.where(in_peak, draw.whole(0, bins), draw.whole(0, bins + 2, size))
        energies = (bin_of + draw.uniform(0.05, 0.95, size)) * bin_width  # rounding could move one on an edge
        copies = draw.choice(2, 3) if size < 1024 else draw.choice(4, 8)
        return {"energies": energies, "bin_width": bin_width, "copies": copies, "bins": bins}

    def call(self, answer: Any, energies: torch.Tensor, bin_width: float, copies: int, bins: int) -> torch.Tensor:
        counts = torch.zeros(copies, bins, dtype=torch.int32)
        return output_of(answer, len(energies), energies, bin_width, counts).sum(0)

    def expected(self, energies: np.ndarray, bin_width: float, copies: int, bins: int) -> np.ndarray:
        return np.histogram(energies, bins, (0, bins * bin_width))[0]

    def slips(self, energies: np.ndarray, bin_width: float, copies: int, bins: int) -> Slips:
        every_row = copies * self.expected(energies, bin_width, copies, bins)
        yield "Each hit is added to every row. The rows are summed, so add it to one.", every_row
        clamped = self.expected(np.minimum(energies, (bins - 0.5) * bin_width), bin_width, copies, bins)
        yield "A hit past the last bin is counted in it, and should be dropped.", clamped

    def budget(self, work: Counts, energies: torch.Tensor, bin_width: float, copies: int, bins: int) -> Limits:
        even_share = self.expected(energies.numpy(), bin_width, copies, bins).max() / copies
        advice = "Most hits fall in one bin, and queue there. Choose the row by the thread's number."
        yield Limit("atomics on the busiest address", work.busiest_address, advice, at_most=int(1.5 * even_share))


class PulseHeights(BareKernelExercise):
    sizes = (1, 2, 33, 512)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        arrival, width = draw.number(1e9, 2e9), draw.number(0.2, 3)
        times = arrival + draw.uniform(-2 * width, 2 * width, size).double()
        return {"times": times, "arrival": arrival, "width": width}

    def call(self, answer: Any, times: torch.Tensor, arrival: float, width: float) -> torch.Tensor:
        return output_of(answer, len(times), times, arrival, width, unwritten(times.float()))

    def expected(self, times: np.ndarray, arrival: float, width: float) -> np.ndarray:
        return np.exp(-(((times - arrival) / width) ** 2))

    def slips(self, times: np.ndarray, arrival: float, width: float) -> Slips:
        rounded = self.expected(times.astype(np.float32), float(np.float32(arrival)), width)
        yield "The times are cast before they are subtracted, and float32 cannot tell them apart.", rounded
        yield "The width is not squared.", self.expected(times, arrival, width**0.5)

    def budget(self, work: Counts, times: torch.Tensor, **others: Any) -> Limits:
        advice = "Only the subtraction needs float64. Cast the difference with `float`, and go on in float32."
        for_each_warp = 32 * work.float64_instructions / len(times)
        yield Limit("float64 instructions for each warp", for_each_warp, advice, at_most=2)
