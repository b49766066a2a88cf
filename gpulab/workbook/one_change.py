"""Judge one change to a model: is the result the same, is it faster, and where did the time go?"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure

from gpulab.lockstep.tables import ShownAsTable, Table
from gpulab.workbook.drawing.plots import plot_breakdowns, show
from gpulab.workbook.measure.machine import Device, synchronize
from gpulab.workbook.measure.op_groups import DEFAULT_GROUPS
from gpulab.workbook.measure.profiling import Breakdown, breakdowns_in_turn
from gpulab.workbook.measure.report import format_seconds, note
from gpulab.workbook.measure.rewinding import rewinding
from gpulab.workbook.measure.same_results import Agreement, check_same_results
from gpulab.workbook.measure.timing import Timings, compare

FEWEST_REPEATS = 5  # with fewer, two middle halves would often lie apart by chance
PROFILES = 3


@dataclass(repr=False)
class Change(ShownAsTable):
    """`timings` and `breakdowns` hold the names "before" and "after"."""

    timings: Timings
    breakdowns: dict[str, Breakdown]
    agreement: Agreement
    figure: Figure

    @property
    def speed_up(self) -> float:
        return self.timings["before"].median / self.timings["after"].median

    @property
    def verdict(self) -> str:
        before, after = self.timings["before"], self.timings["after"]
        if after.beats(before):
            return "faster"
        return "slower" if before.beats(after) else "no clear difference"

    def summary(self) -> str:
        speed = {
            "faster": f"Faster: {self.speed_up:.2f}x as fast.",
            "slower": f"Slower: it takes {1 / self.speed_up:.2f}x as long.",
            "no clear difference": "No clear difference: the middle halves of the times overlap.",
        }[self.verdict]
        difference, tolerance = self.agreement
        if difference == 0:
            return f"{speed} The results are equal."
        return f"{speed} The results differ by {difference:.2g} of their size, within the tolerance of {tolerance:g}."

    def table(self) -> Table:
        rows = []
        for name, breakdown in self.breakdowns.items():
            times = self.timings[name]
            rows.append([name, format_seconds(times.median), times.middle_half(), breakdown.reads_back])
        caption = f"Measured on {self.timings.hardware}, without the profiler."
        return Table(["", "median", "middle half", "host waits, counted"], rows, caption)

    def __repr__(self) -> str:
        return "<before and after>"


def switches() -> tuple[object, ...]:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return cuda.matmul.fp32_precision, cudnn.benchmark, torch.get_num_threads(), torch.is_grad_enabled()


def warm_up(before: Callable[[], object], after: Callable[[], object]) -> None:
    """The first call may compile, and it is the later ones that must be right."""
    try:
        before()
        at_first = switches()
        after()
        before()
    except (TypeError, StopIteration) as error:
        error.add_note("Each function is called many times, with no arguments, as `lambda: step(batch)` can be.")
        raise
    if switches() != at_first:
        raise ValueError(
            "after has set one of torch's global switches, such as TF32, so before now runs with it too. "
            "Set it in both functions, each to its own value"
        )


def before_and_after(
    before: Callable[[], object],
    after: Callable[[], object],
    device: Device = "cpu",
    *,
    groups: Mapping[str, str] | None = None,
    tolerance: float | None = None,
    repeats: int = 15,
) -> Change:
    """Check that two functions return the same, time and profile them in turn, and draw the profiles.

    They take no arguments, and return tensors, arrays or numbers, or tuples, lists or dicts of them. Each part may
    differ by `tolerance` times its largest value, which by default follows the coarsest dtype among the results.
    Integers must be equal, and an optimizer must move the weights about as far in both.
    A difference is an AssertionError, and a check that could not fail a ValueError.

    Both start from the same random generators, schedulers, buffers such as a BatchNorm's statistics, and weights if a
    `torch.optim` optimizer updates them. All of those are put back at the end. Weights that you set by hand are not.

    `groups` is as for `breakdown`. The verdict comes from `repeats` calls of each, without the profiler.
    """
    functions = {"before": before, "after": after}
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, such as `lambda: model(x)`, got a {type(function).__name__}")
    if tolerance is not None and not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be from 0 to under 1, at which even zeros would pass, got {tolerance}")
    if repeats < FEWEST_REPEATS:
        raise ValueError(f"repeats must be at least {FEWEST_REPEATS}, got {repeats}")
    if isinstance(device, float):
        raise TypeError(f"the third argument is the device. Did you mean tolerance={device}?")

    synchronize(device)  # which starts CUDA, so that its generator can be saved
    with rewinding() as start:
        warm_up(before, after)
        agreement = check_same_results(before, after, start, tolerance)
        timings = compare(functions, device, repeats=repeats, warmup=0)
        if hungry := [name for name in functions if timings[name].status != "ok"]:
            raise MemoryError(f"{hungry[0]} ran out of memory while it was being timed")
        groups = DEFAULT_GROUPS if groups is None else groups
        breakdowns = breakdowns_in_turn(functions, device, groups=groups, warmup=0, repeats=PROFILES)

    figure = plot_breakdowns(breakdowns).get_figure()
    assert isinstance(figure, Figure)
    figure.set_layout_engine("constrained")  # a script may not have called `start`, and the legend needs its room
    change = Change(timings, breakdowns, agreement, figure)
    note(change.summary())
    show(f"Measured on {timings.hardware}, under the profiler, which adds time to every op.")
    if not plt.isinteractive():
        plt.close(figure)
    return change
