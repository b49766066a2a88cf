"""One plot style, and the figures that several lessons draw."""

import textwrap
from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from gpulab.workbook.measure.profiling import COPIES, PYTHON, REST, WAITS, Breakdown, largest
from gpulab.workbook.measure.report import note, notebook_shell
from gpulab.workbook.measure.results import recorded
from gpulab.workbook.measure.timing import Timings

# Okabe and Ito's colors, which the color-blind can tell apart.
COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#444444"]
NEUTRAL = {PYTHON: ("#888888", None), COPIES: ("white", "///"), WAITS: ("white", "xxx"), REST: ("#CCCCCC", None)}
MARKERS = "os^DvPX*"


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
    set_caption(plt.gcf(), caption)
    plt.show()


def set_caption(figure: Figure, caption: str) -> None:
    figure.supxlabel(
        textwrap.fill(caption, int(14 * figure.get_figwidth())), fontsize=8.5, color="#444444", parse_math=False
    )
    if shell := notebook_shell():  # nbval compares a figure's text, which would hold its size
        shell.display_formatter.formatters["text/plain"].for_type(Figure, lambda _, out, cycle: out.text("<figure>"))


def literal(name: str) -> str:
    """Matplotlib would read what stands between two dollar signs as mathematics."""
    return name.replace("$", r"\$")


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


def plot_relative(timings: Timings, baseline: str, xlabel: str, axes: Axes | None = None) -> Axes:
    """Time relative to a baseline against size, lower is better. Bands hold the middle half of the runs."""
    axes = axes or plt.subplots()[1]
    base = baseline_seconds(timings, baseline)
    for number, name in enumerate(timings.names):
        series, color = timings.series(name), COLORS[number % len(COLORS)]
        sizes = [m.size for m in series]
        low, median, high = np.array(
            [
                np.divide([m.quartiles[0], m.median, m.quartiles[1]], base.get((m.workload, m.size), np.nan))
                for m in series
            ]
        ).T
        missing = next((m for m in series if m.status != "ok"), None)
        since = "" if missing is None or missing is series[0] else f" from {missing.size:,.0f}"
        label = literal(name if missing is None else f"{name} ({missing.status}{since})")
        axes.plot(sizes, median, marker=MARKERS[number % len(MARKERS)], color=color, label=label)
        axes.fill_between(sizes, low, high, color=color, alpha=0.15, linewidth=0)
    axes.set(xlabel=xlabel, ylabel=f"time relative to {baseline}\n(lower is better)")
    log_axes(axes)
    axes.legend()
    return axes


def plot_bars(timings: Timings, baseline: str | None, xlabel: str = "", axes: Axes | None = None) -> Axes:
    """Bars by workload: time relative to a baseline, or peak memory if there is none. What did not run says so."""
    axes = axes or plt.subplots()[1]
    base = {} if baseline is None else baseline_seconds(timings, baseline)
    workloads = list(dict.fromkeys(m.workload for m in timings.measurements))
    width = 0.86 / len(timings.names)
    for number, name in enumerate(timings.names):
        color = COLORS[number % len(COLORS)]
        axes.bar(0, 0, 0, color=color, label=literal(name))
        for m in timings.series(name):
            x = workloads.index(m.workload) - 0.43 + (number + 0.5) * width
            value = m.median / base.get((m.workload, m.size), np.nan) if baseline else (m.peak_bytes or 0) / 1e9
            text: dict[str, Any] = {"fontsize": 7.5, "rotation": 90, "ha": "center", "va": "bottom"}
            if m.status == "ok" and np.isfinite(value):
                axes.bar(x, value, width, color=color)
                axes.annotate(f" {value:.2f}", (x, value), **text)
            else:
                foot = axes.get_xaxis_transform()  # a logarithmic axis has no zero to stand on
                why = "no baseline" if m.status == "ok" else m.status
                axes.plot(x, 0, "x", color=color, clip_on=False, transform=foot)
                axes.text(x, 0.04, why, color="#555555", transform=foot, **text)
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set(xlabel=xlabel, xlim=(-0.5, len(workloads) - 0.5), ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.set_ylabel(f"time relative to\n{baseline}\n(lower is better)" if baseline else "peak memory (GB)")
    axes.grid(axis="x", visible=False)
    return axes


def show_recorded(benchmark: str, baseline: str, starting: str = "", dtype: str = "float32", most: int = 10) -> None:
    """Draw a benchmark's first `most` workloads from each file in `data/results`, labelled with its hardware."""
    for timings in recorded(benchmark):
        rows = [m for m in timings.measurements if m.workload.startswith(starting)]
        compared = [m.workload for m in rows if m.name == baseline][:most]
        if not compared:  # a file of other workloads
            continue
        ran = {m.name for m in rows if m.workload in compared and m.status == "ok"}
        rows = [m for m in rows if m.workload in compared and m.name in ran]
        if baseline not in ran:
            note(f"Not drawn: {timings.hardware} has no times for {baseline}.")
            continue
        axes = plot_bars(Timings(rows, timings.hardware), baseline, axes=plt.subplots(figsize=(10, 3.6))[1])
        axes.set_xticks(
            axes.get_xticks(),
            [textwrap.fill(label.get_text().removeprefix(starting), 14) for label in axes.get_xticklabels()],
            fontsize=8,
        )
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1))
        if axes.get_ylim()[1] > 8:
            axes.set_ylim(0.02, 2.5 * axes.get_ylim()[1])
            log_axes(axes, "y")
        show(f"Recorded by `gpulab bench {benchmark}`: measured on {timings.hardware}, {dtype}.")


def plot_breakdowns(breakdowns: Mapping[str, Breakdown], groups: int | None = None) -> Axes:
    """One stacked bar per profile (two on a GPU: its own timeline and the host's). Waits and copies are hatched."""
    bars: dict[str, dict[str, float]] = {}
    for label, result in breakdowns.items():
        bars |= (
            {f"{label}, GPU": result.device, f"{label}, host": result.host} if result.device else {label: result.host}
        )
    shares = [{name: value / sum(bar.values()) for name, value in bar.items()} for bar in bars.values()]
    peaks = {name: max(share.get(name, 0) for share in shares) for share in shares for name in share}
    groups = groups or (len(peaks) if all(result.groups for result in breakdowns.values()) else 7)
    names = [name for name in largest(dict(sorted(peaks.items(), key=lambda item: -item[1])), groups) if name != REST]
    # A group has the same color in every figure, and its backward pass is dotted.
    kinds = {name: name.removesuffix(", forward").removesuffix(", backward") for name in names}
    named = [group for result in breakdowns.values() for group in result.groups]
    colored = [kind for kind in dict.fromkeys([*named, *kinds.values()]) if kind not in NEUTRAL]
    order = [*colored, *NEUTRAL]
    names.sort(key=lambda name: (order.index(kinds[name]), name.endswith("backward")))
    axes = plt.subplots(figsize=(9.5, max(1.5 + 0.45 * len(bars), 1.2 + 0.2 * len(names))))[1]
    labels = [f"{literal(label)}\n{sum(bar.values()) * 1e3:,.1f} ms" for label, bar in bars.items()]
    widths = {name: np.array([100 * share.get(name, 0) for share in shares]) for name in names}
    if (rest := 100 - sum(widths.values(), np.zeros(len(bars)))).max() > 1e-6:
        widths[REST], kinds[REST] = rest, REST
    left = np.zeros(len(bars))
    for name, width in widths.items():
        color, hatch = NEUTRAL.get(kinds[name]) or (COLORS[colored.index(kinds[name]) % len(COLORS)], None)
        hatch = ".." if name.endswith(", backward") else hatch
        axes.barh(labels, width, left=left, label=literal(name), color=color, hatch=hatch, edgecolor="#333333", lw=0.4)
        left = left + width
    axes.set(xlabel="share of self time (%)", xlim=(0, 100))
    axes.invert_yaxis()
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1))
    return axes
