"""One plot style, and the figures that several lessons draw."""

import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import matplotlib.pyplot as plt
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from gpulab.lockstep.patching import replaced
from gpulab.workbook.drawing.colors import COLORS, PROFILE_GROUPS, color_of
from gpulab.workbook.measure.profiling import COPIES, PYTHON, REST, WAITS, Breakdown, largest, without_phase
from gpulab.workbook.measure.report import format_number, note
from gpulab.workbook.measure.results import recorded
from gpulab.workbook.measure.timing import Measurement, Timings

NEUTRAL = {PYTHON: ("#888888", None), COPIES: ("white", "///"), WAITS: ("white", "xxx"), REST: ("#CCCCCC", None)}
WHISKERS = "Whiskers hold the middle half of the runs."
MARKERS = "os^DvPX*"
LEFT_OUT: WeakKeyDictionary[Any, list[str]] = WeakKeyDictionary()  # by figure, sentences for its caption
GROUP_WIDTH = 0.86  # of the distance between two workloads


class Series(NamedTuple):
    """One contender's part of a figure that is grouped by workload."""

    label: str
    color: str
    places: list[float]
    medians: np.ndarray
    whiskers: np.ndarray  # the distances down and up to the quartiles


def use_style() -> None:
    plt.style.use(
        {
            "axes.prop_cycle": cycler(color=COLORS),
            "axes.grid": True,
            "axes.axisbelow": True,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": 11,
            "figure.constrained_layout.use": True,
            "figure.dpi": 90,
            "figure.facecolor": "white",  # readable in a dark theme too
            "figure.figsize": (8, 3.8),
            "grid.alpha": 0.25,
            "legend.fontsize": 9,
            "legend.frameon": False,
        }
    )


def show(caption: str) -> None:
    """Finish the current figure. The caption says whether it is measured, on what, and in which dtype."""
    figure = plt.gcf()
    text = " ".join([caption, *dict.fromkeys(LEFT_OUT.pop(figure, []))])
    width = int(14 * figure.get_figwidth())
    figure.supxlabel(textwrap.fill(text, width), fontsize=8.5, color="#444444", parse_math=False)
    # nbval compares a figure's text, which would hold its size.
    with replaced(Figure, "__repr__", lambda figure: "<figure>"):
        plt.show()


def literal(name: str) -> str:
    """Matplotlib would read what stands between two dollar signs as mathematics, and would leave a name that starts
    with an underscore out of a legend."""
    text = name.replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def add_to_caption(axes: Axes, sentence: str) -> None:
    LEFT_OUT.setdefault(axes.figure, []).append(sentence)


def draw_arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float], color: str) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": color, "linewidth": 1.5})


def log_axes(axes: Axes, which: str = "xy") -> None:
    """Logarithmic axes with plain numbers on them."""
    for letter in which:
        axes.set(**{f"{letter}scale": "log"})
        axis = getattr(axes, f"{letter}axis")
        low, high = axis.get_view_interval()
        widest = 50 if letter == "x" and high > 5000 else 500  # long numbers need room
        axis.set_major_locator(
            LogLocator(subs=(1, 2, 3, 5, 7) if high < 6 * low else (1, 2, 5) if high < widest * low else (1,))
        )
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def baseline_seconds(timings: Timings, baseline: str) -> dict[tuple[str, float], float]:
    if baseline not in timings.names:
        raise ValueError(f"baseline must be one of {timings.names}, got {baseline!r}")
    return {(m.workload, m.size): m.median for m in timings.series(baseline)}


def relative_time(m: Measurement, base: Mapping[tuple[str, float], float]) -> np.ndarray:
    return np.array([m.quartiles[0], m.median, m.quartiles[1]]) / base.get((m.workload, m.size), np.nan)


def plot_relative(timings: Timings, baseline: str, xlabel: str, axes: Axes | None = None) -> Axes:
    """Time relative to a baseline against size, lower is better. Bands hold the middle half of the runs."""
    axes = axes or plt.subplots()[1]
    base = baseline_seconds(timings, baseline)
    for number, name in enumerate(timings.names):
        series, color = sorted(timings.series(name), key=lambda m: m.size), color_of(name, timings.names)
        sizes = [m.size or np.nan for m in series]
        low, median, high = np.array([relative_time(m, base) for m in series]).T
        missing = next((m for m in series if m.status != "ok"), None)
        since = "" if missing is None or missing is series[0] else f" from {missing.size:,.0f}"
        label = literal(name if missing is None else f"{name} ({missing.status}{since})")
        axes.plot(sizes, median, marker=MARKERS[number % len(MARKERS)], color=color, label=label)
        axes.fill_between(sizes, low, high, color=color, alpha=0.15, linewidth=0)
    if any(m.size == 0 for m in timings.measurements):
        add_to_caption(axes, "Not drawn: the size 0, which a logarithmic axis does not have.")
    axes.set(xlabel=literal(xlabel), ylabel=f"time relative to {literal(baseline)}\n(lower is better)")
    log_axes(axes)
    axes.legend()
    return axes


def values_by_name(timings: Timings, baseline: str | None, axes: Axes) -> dict[str, dict[str, np.ndarray]]:
    """A value between its quartiles, by contender and then by workload. The caption names what has none."""
    base = {} if baseline is None else baseline_seconds(timings, baseline)
    values: dict[str, dict[str, np.ndarray]] = {}
    missing: dict[str, dict[str, list[str]]] = {}  # the workloads, by reason, then by contender
    for m in timings.measurements:
        if baseline is not None:
            value = relative_time(m, base)
        else:
            value = np.full(3, np.nan if m.peak_bytes is None else m.peak_bytes / 1e9)
        if m.status == "ok" and np.isfinite(value).all():
            values.setdefault(m.name, {})[m.workload] = value
        else:
            lacking = "not measured" if baseline is None else "no baseline"
            reason = lacking if m.status == "ok" else m.status
            missing.setdefault(reason, {}).setdefault(m.name, []).append(m.workload)
    for reason, contenders in missing.items():
        named = [f"{name} at {' and '.join(where)}" if name in values else name for name, where in contenders.items()]
        add_to_caption(axes, f"Not drawn ({reason}): {'; '.join(named)}.")
    return values


def side_by_side(timings: Timings, baseline: str | None, axes: Axes) -> list[Series]:
    """Give each workload a place along the axes, and each contender a part of that place."""
    by_name = values_by_name(timings, baseline, axes)
    drawn = {workload for values in by_name.values() for workload in values}
    workloads = list(dict.fromkeys(m.workload for m in timings.measurements if m.workload in drawn))
    axes.set_xticks(range(len(workloads)), [literal(workload) for workload in workloads])
    quantity = "peak memory (GB)" if baseline is None else f"time relative to\n{literal(baseline)}\n(lower is better)"
    axes.set(xlim=(-0.5, max(len(workloads), 1) - 0.5), ylabel=quantity)
    axes.grid(axis="x", visible=False)

    series = []
    for number, (name, values) in enumerate(by_name.items()):
        offset = GROUP_WIDTH * ((number + 0.5) / len(by_name) - 0.5)
        places = [workloads.index(workload) + offset for workload in values]
        low, medians, high = np.array(list(values.values())).T
        whiskers = np.abs([medians - low, high - medians])
        series.append(Series(literal(name), color_of(name, by_name), places, medians, whiskers))
    return series


def plot_bars(timings: Timings, baseline: str | None, xlabel: str = "", axes: Axes | None = None) -> Axes:
    """Bars by workload: time relative to a baseline, or peak memory if there is none.

    Whiskers hold the middle half of the runs. `show` names in the caption what did not run."""
    if baseline is None and all(m.peak_bytes is None for m in timings.measurements):
        raise ValueError("no peak memory was measured: pass memory=True to compare or sweep, or name a baseline")
    axes = axes or plt.subplots()[1]
    series = side_by_side(timings, baseline, axes)
    for label, color, places, medians, whiskers in series:
        width = GROUP_WIDTH / len(series)
        bars = axes.bar(places, medians, width, yerr=whiskers, error_kw={"linewidth": 0.8}, color=color, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7.5, rotation=90)
    axes.set(xlabel=literal(xlabel), ylim=(0, 1.1 * axes.get_ylim()[1]))
    return axes


def plot_dots(timings: Timings, baseline: str) -> Axes:
    """Relative times that may lie far apart. They need a logarithmic axis, on which a bar's length means nothing."""
    axes = plt.subplots(figsize=(10, 3.8))[1]
    for number, (label, color, places, medians, whiskers) in enumerate(side_by_side(timings, baseline, axes)):
        axes.plot(places, medians, MARKERS[number % len(MARKERS)], color=color, label=label)
        bottoms, tops = medians - whiskers[0], medians + whiskers[1]
        axes.vlines(places, bottoms, tops, color="black", linewidth=0.8, zorder=3)
        style: dict[str, Any] = {"ha": "center", "fontsize": 7.5, "rotation": 90, "textcoords": "offset points"}
        for place, median, bottom, top in zip(places, medians, bottoms, tops, strict=True):
            if median < 1:  # away from the baseline's line, and from the dots near it
                axes.annotate(f"{median:.2f}", (place, bottom), (0, -7), va="top", **style)
            else:
                axes.annotate(f"{median:.2f}", (place, top), (0, 7), **style)
    for place in axes.get_xticks()[1::2]:
        axes.axvspan(place - 0.5, place + 0.5, color="#F2F2F2", zorder=0)
    axes.axhline(1, color="#777777", linewidth=0.8, zorder=1)
    axes.margins(y=0.2)  # room for the numbers
    log_axes(axes, "y")
    return axes


def show_recorded(benchmark: str, baseline: str, starting: str = "", dtype: str = "float32", most: int = 10) -> None:
    """Draw a benchmark's first `most` workloads from each file in `data/results`, labelled with its hardware.

    Where `baseline` did not run, the first contender that did takes its place."""
    for timings in recorded(benchmark):
        rows = [m for m in timings.measurements if m.workload.startswith(starting)]
        compared = [m.workload for m in rows if m.name == baseline][:most]
        if not compared:  # a file of other workloads
            continue
        rows = [m for m in rows if m.workload in compared]
        ran = [m.name for m in rows if m.status == "ok"]
        if not ran:
            note(f"Not drawn: nothing of this benchmark ran on {timings.hardware}.")
            continue
        unit = baseline if baseline in ran else ran[0]
        axes = plot_dots(Timings(rows, timings.hardware), unit)
        workloads = {literal(workload): workload.removeprefix(starting) for workload in compared}
        labels = [literal(textwrap.fill(workloads[label.get_text()], 14)) for label in axes.get_xticklabels()]
        axes.set_xticks(axes.get_xticks(), labels, fontsize=8)
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1))
        show(f"Recorded by `gpulab bench {benchmark}`: measured on {timings.hardware}, {dtype}. {WHISKERS}")


def plot_breakdowns(breakdowns: Mapping[str, Breakdown], groups: int | None = None) -> Axes:
    """One stacked bar per profile, in milliseconds. A GPU gets two: its own timeline and the host's.

    Waits and copies are hatched, and a backward pass is dotted."""
    bars: dict[str, dict[str, float]] = {}
    for label, result in breakdowns.items():
        if result.device:
            bars |= {f"{label}, GPU": result.device, f"{label}, host": result.host}
        else:
            bars[label] = result.host
    named = [group for result in breakdowns.values() for group in result.groups]
    all_named = all(result.groups for result in breakdowns.values())
    names = parts_to_draw(list(bars.values()), named, groups or (None if all_named else 7))
    totals = np.array([1e3 * sum(bar.values()) for bar in bars.values()])
    widths = {name: np.array([1e3 * bar.get(name, 0) for bar in bars.values()]) for name in names}
    if ((rest := totals - sum(widths.values())) > 1e-8 * totals).any():
        widths[REST] = rest

    axes = plt.subplots(figsize=(9.5, max(1.5 + 0.45 * len(bars), 1.2 + 0.2 * len(names))))[1]
    stack_bars(axes, list(bars), widths, [f"{format_number(total)} ms" for total in totals])
    axes.set(xlabel="self time (ms)", xlim=(0, 1.14 * totals.max()))
    return axes


def stack_bars(axes: Axes, bars: list[str], widths: Mapping[str, np.ndarray], ends: list[str]) -> None:
    """`widths` holds each group's part of every bar, and `ends` the text after each bar."""
    labels, left = list(map(literal, bars)), np.zeros(len(bars))
    for name, width in widths.items():
        kind = without_phase(name)
        color, hatch = NEUTRAL.get(kind) or (PROFILE_GROUPS.color_of(kind, map(without_phase, widths)), None)
        hatch = ".." if name.endswith(", backward") else hatch
        axes.barh(labels, width, left=left, label=literal(name), color=color, hatch=hatch, edgecolor="#333333", lw=0.4)
        left = left + width
    for label, total, end in zip(labels, left, ends, strict=True):
        axes.annotate(f" {end}", (total, label), va="center", fontsize=9)
    axes.grid(axis="y", visible=False)
    axes.invert_yaxis()
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1))


def parts_to_draw(bars: list[dict[str, float]], named: list[str], most: int | None) -> list[str]:
    """The parts with the largest share of some bar: the reader's own groups first, and forward before backward."""
    shares = {name: max(bar.get(name, 0) / sum(bar.values()) for bar in bars) for bar in bars for name in bar}
    ranked = dict(sorted(shares.items(), key=lambda item: -item[1]))
    names = [name for name in largest(ranked, most or len(ranked)) if name != REST]
    kinds = [kind for kind in [*named, *map(without_phase, names)] if kind not in NEUTRAL] + list(NEUTRAL)
    return sorted(names, key=lambda name: (kinds.index(without_phase(name)), name.endswith("backward")))
