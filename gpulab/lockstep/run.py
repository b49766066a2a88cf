"""`lockstep`, and the run that it hands to the reader."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpulab.lockstep.counts import Counts, KernelRecord, total_of
from gpulab.lockstep.tables import ShownAsTable, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CAPTION = "Counted in the PTX for sm_90, in warps of 32 threads. A count is not a time."
COLUMNS = [
    "instructions",
    "active lanes",
    "load requests",
    "load sectors",
    "store requests",
    "store sectors",
    "atomics",
]


def cells(counts: Counts) -> list[str]:
    values = [getattr(counts, column.replace(" ", "_")) for column in COLUMNS]
    return [f"{value:.0%}" if isinstance(value, float) else f"{value:,}" for value in values]


class Run(ShownAsTable):
    """What `lockstep` has counted so far."""

    def __init__(self, watch: int) -> None:
        self._records: dict[str, KernelRecord] = collections.defaultdict(functools.partial(KernelRecord, watch))

    @property
    def kernels(self) -> dict[str, Counts]:
        return {name: record.total() for name, record in self._records.items()}

    @property
    def total(self) -> Counts:
        return total_of(self.kernels.values())

    def table(self) -> Table:
        """The counts by kernel."""
        rows = list(self.kernels.items())
        if len(rows) != 1:
            rows.append(("total", self.total))
        return Table(["kernel", "launches", *COLUMNS], [[name, c.launches, *cells(c)] for name, c in rows], CAPTION)

    def lines(self, kernel: str) -> Table:
        """One kernel's counts by line of Python, the lines of the functions that it calls included."""
        counted = sorted(self._record(kernel).lines.items(), key=lambda item: item[0])
        rows = [[line.short_label, line.text, *cells(counts)] for line, counts in counted if counts.instructions]
        return Table(["line", "source", *COLUMNS], rows, f"{kernel}. {CAPTION}")

    def draw(self, kernel: str, *, array: str | None = None, steps: slice = slice(200)) -> "Figure":
        """The watched warp in the kernel's first launch: its lanes at each of these `steps`, and the sectors of its
        most scattered load, from `array` if one is named."""
        from gpulab.lockstep.picture import draw_warp  # which needs matplotlib

        return draw_warp(kernel, self._record(kernel), array, steps)

    def _record(self, kernel: str) -> KernelRecord:
        if kernel not in self._records:
            raise ValueError(f"kernel must be one of the names {list(self._records)}, got {kernel!r}")
        return self._records[kernel]

    def __repr__(self) -> str:
        return "<counts>"


def obstacle() -> str | None:
    """Why lockstep cannot run on this machine, if it cannot."""
    from gpulab.lockstep.intercept import has_cuda_compiler

    return None if has_cuda_compiler() else "lockstep needs Warp's CUDA compiler, which its macOS wheels do not have"


@contextlib.contextmanager
def lockstep(check: bool = True, *, watch: int = 0, max_steps: int = 3_000_000) -> Iterator[Run]:
    """Inside it, every Warp launch on CPU tensors runs the kernel's CUDA build in warps of 32, and is counted.

    With `check`, an access out of bounds raises `IndexError`, and a race `RuntimeError`. `watch` is the number of
    the warp that `draw` shows. A launch that takes over `max_steps` is taken for an endless loop.
    """
    # The rest of the workbook works without Warp.
    from gpulab.lockstep.intercept import launches_going_to
    from gpulab.lockstep.scheduler import run_launch

    if reason := obstacle():
        raise RuntimeError(reason)
    run = Run(watch)
    with launches_going_to(functools.partial(run_launch, records=run._records, check=check, max_steps=max_steps)):
        yield run
