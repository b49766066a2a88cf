"""The end of a ladder of kernels: each rung's measured time beside its counted GPU work, and a predicted time."""

import math
from collections.abc import Iterable, Mapping

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from gpulab.lockstep import Counts
from gpulab.lockstep.tables import Table
from gpulab.workbook.drawing.colors import color_of
from gpulab.workbook.drawing.plots import literal, log_axes, show
from gpulab.workbook.measure.report import format_number, format_seconds
from gpulab.workbook.measure.timing import Measurement, Timings

NOT_COUNTED, NOT_PREDICTED = "not counted", "not predicted"


def show_ladder(
    timings: Timings,
    work: Mapping[str, Counts],
    per: tuple[int | Mapping[str, int], str],
    caption: str = "",
    *,
    predicted: Mapping[str, float] | None = None,
    predicted_for: str = "an H100",
) -> Table:
    """Draw the figure, and return the table. `per` says what the counted runs worked on, as in `(512, "query")`.
    Where the runs differ in size, it has the number for each name in `work`.

    A rung may be missing from `work`. One that has sectors and no instructions, as torch's ops do, shows those alone.
    `predicted` adds a panel of seconds by rung. `predicted_for` names their GPU, and their size if that differs.
    """
    if unknown := [name for name in [*work, *(predicted or {})] if name not in timings.names]:
        raise ValueError(f"work and predicted must name rungs of the timings, {timings.names}, got {unknown}")
    if not any(measurement.status == "ok" for measurement in timings.measurements):
        raise ValueError(f"none of the rungs {timings.names} ran, so there is nothing to show")
    size, item = per
    size_of = {name: size[name] if isinstance(size, Mapping) else size for name in work}
    sizes = [size_of.get(name, 1) for name in timings.names]  # the others have no counts to divide
    rungs = [timings[name] for name in timings.names]
    counts = [work.get(name, Counts()) for name in timings.names]
    instructions = [c.instructions / items for c, items in zip(counts, sizes, strict=True)]
    sectors = [(c.load_sectors + c.store_sectors) / items for c, items in zip(counts, sizes, strict=True)]

    height = 1.7 + 0.38 * len(rungs)
    panels = plt.subplots(1, 4 if predicted else 3, figsize=(12 if predicted else 11, height), sharey=True)[1]
    times_panel, instructions_panel, sectors_panel = panels[:3]
    draw_dots(times_panel, timings.names, [1e3 * rung.median for rung in rungs], "not timed")
    draw_dots(instructions_panel, timings.names, instructions, NOT_COUNTED)
    draw_dots(sectors_panel, timings.names, sectors, NOT_COUNTED)
    times_panel.set(title="Measured time", xlabel="milliseconds", ylim=(len(rungs) - 0.5, -0.7))
    times_panel.set_yticks(range(len(rungs)), map(literal, timings.names))
    instructions_panel.set(title="Counted instructions", xlabel=f"warp instructions per {literal(item)}")
    sectors_panel.set(title="Counted memory traffic", xlabel=f"32-byte sectors per {literal(item)}")
    method = f"Times are measured on {timings.hardware}. Work is counted for a GPU, and a count is not a time."

    first = next(rung.median for rung in rungs if rung.status == "ok")
    header = ["rung", "median time", "middle half", "speed-up", f"instructions per {item}", "active lanes"]
    header += [f"sectors per {item}", f"atomics per {item}"]
    rows = [
        [rung.name, *time_cells(rung, first), *count_cells(c, items)]
        for rung, c, items in zip(rungs, counts, sizes, strict=True)
    ]

    if predicted:
        milliseconds = [1e3 * predicted.get(name, 0) for name in timings.names]
        draw_dots(panels[3], timings.names, milliseconds, NOT_PREDICTED, fill="none")
        panels[3].set(title="Predicted time", xlabel="milliseconds")
        method += f" Predicted times come from the counts, and are for {predicted_for}."
        header.append("predicted time")
        for row, name in zip(rows, timings.names, strict=True):
            row.append(format_seconds(predicted[name]) if name in predicted else NOT_PREDICTED)
    show(f"{caption} Further left is better. {method}".strip())
    return Table(header, rows, method)


def draw_dots(axes: Axes, names: list[str], values: list[float], missing: str, fill: str = "full") -> None:
    """Dots, since the length of a bar means nothing on a logarithmic axis."""
    for row, (name, value) in enumerate(zip(names, values, strict=True)):
        if value > 0:
            axes.plot(value, row, "o", markersize=9, fillstyle=fill, color=color_of(name, names))
            axes.annotate(
                format_number(value), (value, row), (8, 0), textcoords="offset points", va="center", fontsize=9
            )
        else:
            axes.text(0.03, row, missing, transform=axes.get_yaxis_transform(), va="center", color="#777777")
    drawn = [value for value in values if value > 0] or [1]
    room = max(max(drawn) / min(drawn), 8) ** 0.12
    axes.set_xlim(min(drawn) / room, max(drawn) * room**3)
    log_axes(axes, "x")
    if max(drawn) > 8 * min(drawn):  # the panels are narrow
        axes.xaxis.set_major_locator(plt.LogLocator(numticks=5))


def time_cells(rung: Measurement, first: float) -> list[str]:
    if math.isnan(rung.median):
        return [rung.status, "", ""]
    spread = " to ".join(map(format_seconds, rung.quartiles)) if len(rung.seconds) > 1 else "one run"
    return [format_seconds(rung.median), spread, f"{format_number(first / rung.median)}x"]


def count_cells(counts: Counts, items: int) -> list[str]:
    sectors = counts.load_sectors + counts.store_sectors
    if not counts.instructions:
        return [NOT_COUNTED, "", format_number(sectors / items) if sectors else "", ""]
    lanes = f"{counts.active_lanes:.0%}"
    return [
        format_number(counts.instructions / items),
        lanes,
        format_number(sectors / items),
        format_number(counts.atomics / items),
    ]


def verdict(timings: Timings, name: str, rivals: Iterable[str]) -> str:
    """How one rung fared against those of its rivals that ran. It is a tie where their middle halves overlap."""
    rung = timings[name]
    if rung.status != "ok":
        return f"{name} was not timed: {rung.reason or rung.status}"
    results = []
    for rival in (timings[other] for other in rivals if timings[other].status == "ok"):
        if rung.quartiles[1] < rival.quartiles[0]:
            results.append(f"beats {rival.name} ({rival.median / rung.median:.2f}x as fast)")
        elif rival.quartiles[1] < rung.quartiles[0]:
            results.append(f"loses to {rival.name} ({rung.median / rival.median:.2f}x as slow)")
        else:
            results.append(f"ties with {rival.name}")
    return f"Measured in this run, {name} {'; '.join(results)}."
