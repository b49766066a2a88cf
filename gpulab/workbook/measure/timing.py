"""Honest timing: warm up, wait for the device, take turns, report the median and the spread."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from tqdm import tqdm

from gpulab.lockstep.tables import ShownAsTable, Table
from gpulab.workbook.measure.machine import Device, hardware, synchronize
from gpulab.workbook.measure.memory_budget import check_budget, fits_in
from gpulab.workbook.measure.memory_cap import memory_cap
from gpulab.workbook.measure.out_of_memory import is_out_of_memory
from gpulab.workbook.measure.peak import peak_memory
from gpulab.workbook.measure.report import format_bytes, format_seconds

# A function to time, or the reason why there is none on this machine.
Contenders = Mapping[str, Callable[[], object] | str]


@dataclass
class Measurement:
    name: str
    workload: str = ""
    size: float = 0
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    status: str = "ok"  # or "out of memory", "not available", "over budget", "failed"
    reason: str = ""

    @property
    def median(self) -> float:
        """Seconds; NaN if it did not run."""
        return statistics.median(self.seconds) if self.status == "ok" and self.seconds else float("nan")

    @property
    def quartiles(self) -> tuple[float, float]:
        low, high = np.percentile(self.seconds if self.status == "ok" and self.seconds else [np.nan], [25, 75])
        return float(low), float(high)

    def middle_half(self) -> str:
        return " to ".join(map(format_seconds, self.quartiles)) if len(self.seconds) > 1 else "one run"

    def beats(self, other: "Measurement") -> bool:
        """Both ran, and its middle half lies wholly below the other's."""
        return self.quartiles[1] < other.quartiles[0]


@dataclass(repr=False)
class Timings(ShownAsTable):
    """Measurements from one machine. `timings[name]` is the last one with that name."""

    measurements: list[Measurement]
    hardware: str

    def __getitem__(self, name: str) -> Measurement:
        return {measurement.name: measurement for measurement in self.measurements}[name]

    def series(self, name: str) -> list[Measurement]:
        return [measurement for measurement in self.measurements if measurement.name == name]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(measurement.name for measurement in self.measurements))

    def table(self) -> Table:
        """Speed-ups are over the first contender that ran on each workload."""
        rows = []
        baselines: dict[tuple[str, float], float] = {}
        for m in self.measurements:
            if m.status != "ok":
                rows.append([m.workload, m.name, m.status, "", "", "", m.reason])
                continue
            speed_up = baselines.setdefault((m.workload, m.size), m.median) / m.median
            peak = "" if m.peak_bytes is None else format_bytes(m.peak_bytes)
            rows.append([m.workload, m.name, format_seconds(m.median), m.middle_half(), f"{speed_up:.2f}x", peak, ""])
        header = ["workload", "contender", "median", "middle half", "speed-up", "peak memory", "why not"]
        used = [column for column in range(len(header)) if any(row[column] for row in rows)]
        caption = f"Measured on {self.hardware}."
        return Table([header[column] for column in used], [[row[column] for column in used] for row in rows], caption)

    def __repr__(self) -> str:
        return "<timings>"


def time_once(function: Callable[[], object], device: Device = "cpu") -> float:
    synchronize(device)
    start = time.perf_counter()
    function()
    synchronize(device)
    return time.perf_counter() - start


def peak_and_time(function: Callable[[], object], device: Device) -> tuple[int, float]:
    """Both from one call. The time leaves out the collection of garbage with which `peak_memory` starts."""
    seconds = []

    def timed() -> object:
        start = time.perf_counter()
        result = function()
        synchronize(device)
        seconds.append(time.perf_counter() - start)
        return result

    return peak_memory(timed, device), seconds[0]


def compare(
    contenders: Contenders,
    device: Device = "cpu",
    *,
    repeats: int = 5,
    warmup: int = 1,
    memory: bool = False,
    memory_budget: float | None = None,
    keep_going: bool = False,
) -> Timings:
    """Time functions in turn, so that a slow moment of the machine hits them all alike.

    Running out of memory (or of `memory_budget` bytes) is recorded, and so is any other
    error with `keep_going`. `memory` adds one call that measures the peak, and that is timed only if
    `repeats` is 0. The budget is checked in an untimed first call, and compiling does not count against it.
    On a CPU, running out of memory can be caught only under Linux.
    """
    if repeats < (0 if memory else 1) or warmup < 0:
        raise ValueError(f"repeats must be at least 1 and warmup at least 0, got {repeats} and {warmup}")
    check_budget(memory_budget)
    turns = ["warm up"] * warmup + ["time"] * repeats + ["memory"] * memory
    if memory_budget:
        turns = ["budget", *turns[1:]] if warmup else ["budget", *turns]  # it serves as the first warm-up

    def take_turn(turn: str, function: Callable[[], object], result: Measurement) -> None:
        if turn == "budget":
            result.status = "ok" if fits_in(memory_budget or 0, function, device) else "out of memory"
            return
        # A fresh cap for each call, or what one contender leaves in the heap would starve the next.
        with memory_cap(device, memory_budget) if memory_budget else contextlib.nullcontext():
            if turn == "warm up":
                time_once(function, device)
            elif turn == "time":
                result.seconds.append(time_once(function, device))
            else:
                result.peak_bytes, seconds = peak_and_time(function, device)
                result.seconds = result.seconds or [seconds]

    results = {name: Measurement(name) for name in contenders}
    with memory_cap(device, None):
        for turn, (name, function) in itertools.product(turns, contenders.items()):
            result = results[name]
            if isinstance(function, str):
                result.status, result.reason = "not available", function
            elif result.status == "ok":
                try:
                    take_turn(turn, function, result)
                except Exception as error:
                    if is_out_of_memory(error):
                        result.status = "out of memory"
                    elif keep_going:
                        result.status, result.reason = "failed", f"{type(error).__name__}: {error}"
                    else:
                        raise
    return Timings(list(results.values()), hardware(device))


def predicted_seconds(smaller: list[Measurement], size: float) -> float:
    """Along the line through the two largest sizes. One size alone cannot tell a fixed cost from one that grows."""
    times = sorted({m.size: m.median for m in smaller if m.status == "ok"}.items())
    if len(times) < 2:
        return times[0][1] if times else 0
    (first_size, first_time), (last_size, last_time) = times[-2:]
    slope = (last_time - first_time) / (last_size - first_size)
    slope = min(max(slope, 0), last_time / last_size)  # noise must not make it fall, or outgrow the size
    return last_time + slope * (size - last_size)


def dropped_at(size: float, series: list[Measurement], budget: float) -> Measurement | None:
    """Why a contender need not be tried at this size. What it did at a larger size says nothing about that."""
    smaller = [m for m in series if m.size <= size]
    for m in smaller:
        if m.status in ("out of memory", "over budget"):
            return Measurement(m.name, status=m.status, reason=f"as at the size {m.size:,}")
    if predicted_seconds(smaller, size) > budget:
        return Measurement(series[0].name, status="over budget", reason=f"predicted to take over {budget:g} s")
    return None


def sweep(
    contenders_for: Callable[[int], Contenders],
    sizes: Iterable[int],
    device: Device = "cpu",
    *,
    budget: float = float("inf"),
    repeats: int = 3,
    memory: bool = False,
    memory_budget: float | None = None,
) -> Timings:
    """`compare` at each size. A contender is left out where it has run out of memory at a size that is no larger,
    or where its times at such sizes predict that one call would take over `budget` seconds."""
    sizes = list(sizes)
    if not budget >= 0 or not all(size >= 0 for size in sizes):
        raise ValueError(f"budget and sizes must be zero or more, got {budget} and {sizes}")
    check_budget(memory_budget)
    timings = Timings([], hardware(device))
    # With disable=None, only a terminal gets the bar. In a notebook it would leave an empty pink box.
    for size in tqdm(sizes, delay=10, leave=False, unit="size", disable=None):
        dropped = {name: why for name in timings.names if (why := dropped_at(size, timings.series(name), budget))}
        try:
            with memory_cap(device, memory_budget):
                contenders = {} if dropped and len(dropped) == len(timings.names) else contenders_for(size)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            contenders = {}
            dropped = {
                name: Measurement(name, status="out of memory", reason="the inputs did not fit")
                for name in timings.names or ["inputs"]
            }
        running = {name: function for name, function in contenders.items() if name not in dropped}
        step = compare(running, device, repeats=repeats, memory=memory, memory_budget=memory_budget)
        for name in {**contenders, **dropped}:
            measurement = dropped.get(name) or step[name]
            measurement.workload, measurement.size = f"{size:,}", size
            timings.measurements.append(measurement)
    return timings


def copy_bandwidth(device: Device = "cpu") -> float:
    """Bytes per second, read plus written, of a copy far larger than any cache."""
    source = torch.ones(2**26, device=device)
    target = torch.zeros_like(source)
    return 2 * source.nbytes / compare({"copy": lambda: target.copy_(source)}, device)["copy"].median
