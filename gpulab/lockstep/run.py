"""The public calls. Each imports Warp only when it is called, since the rest of the workbook works without it."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpulab.lockstep.compile_errors import without_library_frames
from gpulab.lockstep.counts import Counts, KernelRecord, Work, total_of
from gpulab.lockstep.ledger import refuse
from gpulab.lockstep.prediction import Prediction
from gpulab.lockstep.tables import ShownAsTable, Table
from gpulab.lockstep.warp_kernels.llvm import counted_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure

USUAL = ("instructions", "active_lanes", "load_requests", "load_sectors", "store_requests", "store_sectors", "atomics")
BY_LINE = (*USUAL, "float64_instructions", "cache_lines", "bank_conflicts", "busiest_address")


def caption() -> str:
    return f"Counted in {counted_in()}, in warps of 32 threads. A count is not a time."


def titles(fields: Sequence[str], known: Sequence[str]) -> list[str]:
    if isinstance(fields, str) or any(field not in known for field in fields):
        raise ValueError(f"fields must be a list of names from {list(known)}, got {fields!r}")
    return [field.replace("_", " ") for field in fields]


def cells(counts: Counts, fields: Sequence[str]) -> list[str]:
    values = [getattr(counts, field) for field in fields]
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

    @property
    def work(self) -> list[Work]:
        """What each launch asks of a GPU's resources, kernel by kernel. `predict` starts from these."""
        return [work for record in self._records.values() for work in record.work]

    def table(self, fields: Sequence[str] = USUAL) -> Table:
        """These counts by kernel."""
        header = ["kernel", "launches", *titles(fields, ("threads", *BY_LINE))]
        rows = list(self.kernels.items())
        if len(rows) != 1:
            rows.append(("total", self.total))
        return Table(header, [[name, c.launches, *cells(c, fields)] for name, c in rows], caption())

    def lines(self, kernel: str, fields: Sequence[str] = USUAL) -> Table:
        """One kernel's counts by line of source, the lines of the functions that it calls included."""
        header = ["line", "source", *titles(fields, BY_LINE)]
        counted = sorted(self._record(kernel).lines.items(), key=lambda item: item[0])
        rows = [[line.short_label, line.text, *cells(c, fields)] for line, c in counted if c.instructions]
        return Table(header, rows, f"{kernel}. {caption()}")

    def predict(self, gpu: str = "H100", *, scale: float = 1) -> Prediction:
        """How long this GPU would take over the launches so far, each with `scale` times the blocks, on data of their
        own. It is a model's answer: docs/prediction.md shows its error."""
        return Prediction(self._records, gpu, scale)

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
    from gpulab.lockstep.warp_kernels.launch import start_warp

    start_warp()
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":  # it would widen the registers' integers
        return f"lockstep needs NumPy 2, but {np.__version__} is installed: pip install --upgrade numpy"
    return None


@contextlib.contextmanager
def lockstep(check: bool = True, *, watch: int = 0, max_steps: int = 3_000_000) -> Iterator[Run]:
    """Inside it, a launch of Warp, Triton or CUDA C on CPU tensors runs the GPU's build in warps of 32, and is counted.

    With `check`, an access out of bounds raises `IndexError`, and a race `RuntimeError`. `watch` is the number of
    the warp that `draw` shows. A launch that takes over `max_steps` is taken for an endless loop.
    """
    from gpulab.lockstep.checks.second_run import run_checked
    from gpulab.lockstep.machine.scheduler import run_launch
    from gpulab.lockstep.takeover import launches_going_to
    from gpulab.lockstep.warp_kernels import launch as warp_launch

    if reason := obstacle():
        raise RuntimeError(reason)
    run = Run(watch)
    run_one = run_checked if check else functools.partial(run_launch, check=False)
    run_and_count = functools.partial(run_one, records=run._records, max_steps=max_steps)
    with launches_going_to(run_and_count, warp_launch.stand_ins()), without_library_frames():
        yield run


def lockstep_if_needed() -> contextlib.AbstractContextManager[object]:
    """For `bytes_moved`: the lockstep that this thread is in, or else one that only counts. Where there can be none,
    it is a launch that fails, since a function of torch's ops needs none."""
    from gpulab.lockstep.takeover import RUNNING, launches_going_to
    from gpulab.lockstep.warp_kernels import launch as warp_launch

    if RUNNING.get():
        return contextlib.nullcontext()
    if reason := obstacle():
        return launches_going_to(lambda program, *_, **__: refuse(program.name, reason), warp_launch.stand_ins())
    return lockstep(check=False)


def run_kernel(kernel: Any, threads: int | Sequence[int], *args: object, block_dim: int | None = None) -> None:
    """`wp.launch` on torch's current stream, with tensors viewed as the arrays that the kernel declares."""
    from gpulab.lockstep.warp_kernels.tensors import after_failure, launch_on_tensors

    __tracebackhide__ = True
    try:
        launch_on_tensors(kernel, threads, args, block_dim)
    except Exception as error:  # the message names the kernel and its line, and Warp's frames would bury it
        raise after_failure(kernel, error) from None


def run_cuda(
    source: str, name: str, grid: int | Sequence[int], block: int | Sequence[int], *args: object, shared_bytes: int = 0
) -> None:
    """Launch the `__global__` function `name` of some CUDA C, in lockstep or on the tensors' GPU.

    `grid` and `block` are a number or up to three, x first. A tensor becomes its pointer, and a Python number takes
    its parameter's type. `shared_bytes` is the size of the `extern __shared__` array.
    """
    from gpulab.lockstep.cuda_c.launch import launch

    __tracebackhide__ = True
    try:
        launch(source, name, grid, block, args, shared_bytes)
    except Exception as error:  # the message names the kernel and its line, and our frames would bury it
        raise error.with_traceback(None) from None
