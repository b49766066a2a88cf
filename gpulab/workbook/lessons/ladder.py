"""The end of a ladder of kernels: each rung's measured time, beside its predicted time and limit on two GPUs."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from gpulab.lockstep import Counts
from gpulab.lockstep.run import Run
from gpulab.lockstep.tables import Table
from gpulab.workbook.drawing.colors import color_of
from gpulab.workbook.drawing.plots import WHISKERS, literal, log_axes, show
from gpulab.workbook.lessons.least_time import least_seconds
from gpulab.workbook.measure.report import format_number, format_seconds
from gpulab.workbook.measure.timing import Measurement, Timings

CARDS = ("T4", "H100")  # what Colab lends, and what a cluster has
NOT_COUNTED, NOT_PREDICTED = "not counted", "not predicted"
ONLY_BYTES = "at least, by its bytes"


class Dot(NamedTuple):
    seconds: float
    remark: str = ""
    spread: tuple[float, float] | None = None


class Panel(NamedTuple):
    title: str
    dots: Mapping[str, Dot]
    missing: str  # what a rung without a dot says


def show_ladder(
    timings: Timings,
    runs: Mapping[str, Run],
    per: tuple[int | Mapping[str, int], str],
    predict_for: int,
    caption: str = "",
    *,
    moved: Mapping[str, int] | None = None,
) -> Table:
    """Draw the figure, and return the table. `per` says what the `runs` worked on, as in `(512, "query")`, and
    `predict_for` how many of those the GPUs get. Where the runs differ in size, `per` has the number for each name.

    A rung may be missing from `runs`. For one of torch's ops, `moved` may hold its bytes, which bound its time.
    """
    moved = moved or {}
    if unknown := [name for name in [*runs, *moved] if name not in timings.names]:
        raise ValueError(f"runs and moved must name rungs of the timings, {timings.names}, got {unknown}")
    if not any(measurement.status == "ok" for measurement in timings.measurements):
        raise ValueError(f"none of the rungs {timings.names} ran, so there is nothing to show")
    size, item = per
    sizes = {name: size[name] if isinstance(size, Mapping) else size for name in [*runs, *moved]}

    predicted: dict[str, dict[str, Dot]] = {card: {} for card in CARDS}
    for card, dots in predicted.items():
        for name, run in runs.items():
            prediction = run.predict(card, scale=predict_for / sizes[name])
            dots[name] = Dot(prediction.seconds, prediction.limit)
        for name, count in moved.items():
            dots[name] = Dot(least_seconds(card, 1, count * predict_for / sizes[name]), ONLY_BYTES)

    items = item.removesuffix("y") + "ies" if item.endswith("y") else item + "s"
    method = f"Measured on {timings.hardware}. Predicted for {predict_for:,} {items}, from lockstep's counts."
    panels = [
        Panel(f"Predicted for the {card}, and its limit", dots, NOT_PREDICTED) for card, dots in predicted.items()
    ]
    draw_panels(timings.names, [measured_panel(timings, "not timed"), *panels], width=11)
    show(f"{caption} Further left is better. {method} {WHISKERS}".strip())

    header = ["rung", "measured", "middle half", f"instructions per {item}", "active lanes", f"sectors per {item}"]
    header += [f"predicted, {card}" for card in CARDS]
    rows = []
    for name in timings.names:
        counts = count_cells(runs[name].total, sizes[name]) if name in runs else [NOT_COUNTED, "", ""]
        predictions = [predicted_cell(dots.get(name)) for dots in predicted.values()]
        rows.append([name, *time_cells(timings[name]), *counts, *predictions])
    return Table(header, rows, method)


def measured_panel(timings: Timings, missing: str) -> Panel:
    dots = {m.name: Dot(m.median, spread=m.quartiles) for m in timings.measurements if m.status == "ok"}
    return Panel("Measured here", dots, missing)


def draw_panels(names: list[str], panels: list[Panel], width: float) -> None:
    figure = plt.subplots(1, len(panels), figsize=(width, 1.8 + 0.46 * len(names)), sharey=True)[0]
    for axes, (title, dots, missing) in zip(figure.axes, panels, strict=True):
        draw_dots(axes, names, dots, missing)
        axes.set(title=title, ylim=(len(names) - 0.4, -0.6))
        axes.set_yticks(range(len(names)), map(literal, names))


def draw_dots(axes: Axes, names: list[str], dots: Mapping[str, Dot], missing: str) -> None:
    """Dots, since the length of a bar means nothing on a logarithmic axis. A predicted one is hollow."""
    for row, name in enumerate(names):
        if name not in dots:
            axes.text(0.03, row, missing, transform=axes.get_yaxis_transform(), va="center", color="#777777")
            continue
        seconds, remark, spread = dots[name]
        marker = ">" if remark == ONLY_BYTES else "o"
        fill = "full" if spread else "none"
        color = color_of(name, names)
        axes.plot(1e3 * seconds, row, marker, markersize=8, markeredgewidth=2, fillstyle=fill, color=color)
        if spread:
            axes.hlines(row, 1e3 * spread[0], 1e3 * spread[1], color="black", linewidth=1, zorder=3)
        label, end = f"{format_number(1e3 * seconds)}\n{remark}".strip(), spread[1] if spread else seconds
        axes.annotate(label, (1e3 * end, row), (8, 0), textcoords="offset points", va="center", fontsize=8.5)
    drawn = [1e3 * seconds for dot in dots.values() for seconds in dot.spread or [dot.seconds]] or [1]
    room = max(max(drawn) / min(drawn), 8) ** 0.12
    axes.set(xlim=(min(drawn) / room, max(drawn) * room**9), xlabel="milliseconds (log scale)")  # room for remarks
    log_axes(axes, "x")
    if max(drawn) > 8 * min(drawn):  # the panels are narrow
        axes.xaxis.set_major_locator(plt.LogLocator(numticks=5))
        axes.set_xticks([tick for tick in axes.get_xticks() if min(drawn) / room <= tick <= max(drawn) * room**7])


def time_cells(rung: Measurement) -> list[str]:
    if math.isnan(rung.median):
        return [rung.status, ""]
    return [format_seconds(rung.median), rung.middle_half()]


def count_cells(counts: Counts, items: int) -> list[str]:
    sectors = counts.load_sectors + counts.store_sectors
    return [format_number(counts.instructions / items), f"{counts.active_lanes:.0%}", format_number(sectors / items)]


def predicted_cell(dot: Dot | None) -> str:
    return NOT_PREDICTED if dot is None else f"{format_seconds(dot.seconds)} ({dot.remark})"


def verdict(timings: Timings, name: str, rivals: Iterable[str]) -> str:
    """How one rung fared against those of its rivals that ran. It is a tie where their middle halves overlap."""
    rung = timings[name]
    if rung.status != "ok":
        return f"{name} was not timed: {rung.reason or rung.status}"
    results = []
    for rival in (timings[other] for other in rivals if timings[other].status == "ok"):
        if rung.beats(rival):
            results.append(f"beats {rival.name} ({rival.median / rung.median:.2f}x as fast)")
        elif rival.beats(rung):
            results.append(f"loses to {rival.name} ({rung.median / rival.median:.2f}x as slow)")
        else:
            results.append(f"ties with {rival.name}")
    if not results:
        return f"{name} has no rival that ran."
    return f"Measured in this run, {name} {'; '.join(results)}."
