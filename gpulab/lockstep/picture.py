"""Draw one warp: which of its lanes work at each step, and which sectors one of its loads touches."""

import textwrap

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from gpulab.lockstep.counts import MOST_MOMENTS, KernelRecord, Load
from gpulab.lockstep.machine.memory import SECTOR
from gpulab.lockstep.machine.source_lines import SourceLine
from gpulab.lockstep.warp_kernels.llvm import counted_in

COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#444444"]  # Okabe and Ito's
OTHER_LINES, UNUSED = "#999999", "#DDDDDD"


class Picture(Figure):
    def __repr__(self) -> str:
        return "<figure>"  # what a notebook stores beside the image, which must be the same on every machine


def add_legend(axes: Axes, colors: dict[str, str]) -> None:
    patches = [Patch(color=color) for color in colors.values()]
    labels = [label.replace("$", r"\$") for label in colors]  # or a line of Python could be read as mathematics
    axes.legend(patches, labels, loc="upper left", bbox_to_anchor=(0, -0.16), frameon=False, fontsize=8)


def colors_of(lines: list[SourceLine]) -> dict[SourceLine, str]:
    """For the commonest lines. Each gets the color of its number if that is free, and so keeps it between figures."""
    commonest = sorted(sorted(set(lines), key=lambda line: (-lines.count(line), line))[: len(COLORS)])
    files = [line.file for line in lines]
    owners: dict[str, SourceLine] = {}
    for line in sorted(commonest, key=lambda line: -files.count(line.file)):
        owners.setdefault(COLORS[line.number % len(COLORS)], line)
    owned = {line: color for color, line in owners.items()}
    free = (color for color in COLORS if color not in owners)
    return {line: owned.get(line) or next(free) for line in commonest}


def draw_lanes(axes: Axes, record: KernelRecord, steps: slice) -> None:
    """A column for each instruction, in the color of its line of Python."""
    if not isinstance(steps, slice):
        raise TypeError(f"steps must be a slice, such as slice(100, 300), got {steps!r}")
    everything = [moment for moment in record.moments for _ in range(moment.instructions)]
    numbers = range(len(everything))[steps]
    if not numbers:
        raise ValueError(f"steps must select some of the {len(everything):,} that were kept, got {steps}")
    moments = everything[steps]
    lines = [moment.line for moment in moments]
    colors = colors_of(lines)
    image = np.ones((32, len(moments), 3))
    for column, moment in enumerate(moments):
        image[moment.lanes, column] = plt.matplotlib.colors.to_rgb(colors.get(moment.line, OTHER_LINES))
    axes.imshow(image, aspect="auto", interpolation="nearest", extent=(numbers[0], numbers[-1] + 1, 31.5, -0.5))
    axes.hlines(np.arange(31) + 0.5, numbers[0], numbers[-1] + 1, color="white", linewidth=0.6)
    at_least = "at least " if len(record.moments) >= MOST_MOMENTS else ""
    axes.set(xlabel=f"step (of {at_least}{len(everything):,} instructions issued)", title="Lanes at work (white: idle)")
    legend = {f"{line.short_label}  {textwrap.shorten(line.text, 70)}": color for line, color in colors.items()}
    legend |= {"other lines": OTHER_LINES} if len(set(lines)) > len(colors) else {}
    add_legend(axes, legend)


def sectors_of(load: Load) -> np.ndarray:
    return np.unique(load.addresses // SECTOR)


def draw_sectors(axes: Axes, load: Load) -> None:
    """The sectors side by side, however far apart they lie, and in each the bytes that each lane asked for."""
    sectors = sectors_of(load)
    for number in range(len(sectors)):
        axes.axvspan(number + 0.5, number + 1.5, facecolor=UNUSED, edgecolor="white", linewidth=1.5)
    starts = 0.5 + np.searchsorted(sectors, load.addresses // SECTOR) + load.addresses % SECTOR / SECTOR
    for lane, start in zip(load.lanes, starts, strict=True):
        axes.add_patch(Rectangle((start, lane - 0.4), load.width / SECTOR, 0.8, color="black", linewidth=0.8))
    used = len(np.unique(load.addresses)) * load.width / (SECTOR * len(sectors))
    plural = "s" if len(sectors) > 1 else ""
    axes.set_title(f"One load from {load.array}:\n{len(sectors)} sector{plural}, {used:.0%} of the bytes used")
    axes.set(xlim=(0.5, len(sectors) + 0.5), xlabel=f"sector of {SECTOR} bytes, in order of address")
    axes.xaxis.set_major_locator(plt.MaxNLocator(8, integer=True, min_n_ticks=1))
    add_legend(axes, {f"asked for, at {load.line.label}": "black", "fetched": UNUSED})


def draw_warp(kernel: str, record: KernelRecord, array: str | None, steps: slice) -> Figure:
    if not record.moments:
        raise ValueError(f"the first launch of {kernel} has no warp {record.watched_warp}: choose another with watch=")
    loads = [load for load in record.loads if array in (None, load.array)]
    if array is not None and not loads:
        arrays = sorted({load.array for load in record.loads})
        raise ValueError(f"array must be one that this warp loaded from, {arrays}, got {array!r}")
    widths = [2, 1] if loads else [1]
    figure = plt.figure(figsize=(10.5, 5.6), layout="constrained", FigureClass=Picture)
    plt.close(figure)  # a notebook shows it as the cell's result, and would show it twice, or half drawn after an error
    figure.subplots(1, len(widths), width_ratios=widths)
    draw_lanes(figure.axes[0], record, steps)
    if loads:
        draw_sectors(figure.axes[1], max(loads, key=lambda load: len(sectors_of(load))))
    for axes in figure.axes:
        axes.set(ylabel="lane", ylim=(31.5, -0.5), yticks=[0, 8, 16, 24, 31])
        axes.grid(visible=False)
    caption = f"Warp {record.watched_warp} of {kernel}. Counted in {counted_in()}: a step is not a time."
    figure.supxlabel(caption, fontsize=8.5, color="#444444")
    return figure
