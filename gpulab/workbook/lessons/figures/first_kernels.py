"""The diagrams and figures of lesson 1."""

from collections.abc import Iterable, Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Circle, Rectangle

from gpulab.workbook.drawing.colors import COLORS
from gpulab.workbook.drawing.plots import literal
from gpulab.workbook.measure.check_inputs import as_array

THREAD, FAULT, GREY = COLORS[0], COLORS[5], "#555555"
MEMORY, SHARED, BLOCK, PANEL = "#FBE7BD", "#BFE8DC", "#D6EAF7", "#F2F2F2"
Point = tuple[float, float]


def blank(axes: Axes, x: Point, y: Point) -> Axes:
    axes.set(xlim=x, ylim=y, aspect="equal")
    axes.axis("off")
    return axes


def canvas(x: Point, y: Point, inches_per_unit: float = 0.7) -> Axes:
    size = (x[1] - x[0]) * inches_per_unit, (y[1] - y[0]) * inches_per_unit + 0.4
    return blank(plt.subplots(figsize=size)[1], x, y)


def label(axes: Axes, x: float, y: float, text: object, color: str = "black", size: float = 10) -> None:
    axes.text(x, y, str(text), ha="center", va="center", color=color, fontsize=size)


def box(axes: Axes, x: float, y: float, width: float, height: float, color: str, text: object = "") -> None:
    """(x, y) is its middle."""
    axes.add_patch(Rectangle((x - width / 2, y - height / 2), width, height, facecolor=color, edgecolor=GREY))
    label(axes, x, y, text)


def arrow(axes: Axes, start: Point, end: Point, color: str = GREY, style: str = "->") -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": style, "color": color, "shrinkA": 0, "shrinkB": 0})


def row_name(axes: Axes, y: float, name: str) -> None:
    axes.text(-0.8, y, name, ha="right", va="center")


def array_row(axes: Axes, y: float, name: str, values: Iterable[object]) -> None:
    row_name(axes, y, name)
    for x, value in enumerate(values):
        box(axes, x, y, 1, 0.6, MEMORY, value)


def thread_row(axes: Axes, y: float, name: str, count: int) -> None:
    row_name(axes, y, name)
    for x in range(count):
        axes.add_patch(Circle((x, y), 0.3, color=THREAD))
        label(axes, x, y, x, "white")


def link_rows(axes: Axes, y: float, links: Iterable[tuple[int, int]], color: str = GREY) -> None:
    """Arrows from places in the row at `y` to places in the row below it."""
    for start, end in links:
        arrow(axes, (start, y - 0.3), (end, y - 0.9), color)


def draw_block(axes: Axes, x: float, y: float, number: int) -> None:
    box(axes, x, y, 2.7, 1.6, BLOCK)
    label(axes, x, y + 0.55, f"block {number}")
    for offset in np.linspace(-1.1, 1.1, 8):
        axes.add_patch(Circle((x + offset, y + 0.1), 0.12, color=THREAD))
    box(axes, x, y - 0.45, 2.45, 0.45, SHARED, "shared memory")


def draw_hardware() -> None:
    axes = canvas((-0.1, 16.1), (-0.1, 7.7), 0.6)
    box(axes, 1.3, 3.8, 2.6, 7.6, "white")
    label(axes, 1.3, 7.2, "Host (CPU)", size=12)
    box(axes, 1.3, 4.5, 2.2, 1.6, PANEL, "your Python")
    box(axes, 1.3, 0.85, 2.2, 1.1, MEMORY, "the host's\nmemory")

    box(axes, 10.3, 3.8, 11.4, 7.6, "white")
    label(axes, 10.3, 7.2, "Device (GPU)", size=12)
    for number, x in enumerate((6.4, 9.6)):
        box(axes, x, 4.5, 3, 4.4, PANEL)
        label(axes, x, 6.35, f"processor {number}")
        draw_block(axes, x, 5.15, number)
        draw_block(axes, x, 3.35, number + 2)
        arrow(axes, (x, 2.3), (x, 1.4), style="<->")
    label(axes, 8, 1.85, "reads and writes")
    label(axes, 13.7, 2.9, "... and about a hundred\nmore processors")
    label(axes, 13.9, 5.25, "a thread, with its\nvariables in registers", THREAD)
    arrow(axes, (12.2, 5.25), (10.85, 5.25), THREAD)
    box(axes, 10.3, 0.85, 10.8, 1.1, MEMORY, "global memory: your tensors, which every thread can reach")

    arrow(axes, (2.4, 4.5), (4.9, 4.5))
    label(axes, 3.6, 4.85, "launches")
    arrow(axes, (2.4, 0.85), (4.9, 0.85), style="<->")
    label(axes, 3.6, 1.2, "copies")


def draw_map(energies: torch.Tensor, weights: torch.Tensor) -> None:
    axes = canvas((-2.8, len(energies)), (-0.4, 2.8))
    array_row(axes, 2.4, "energies", [f"{value:.1f}" for value in energies.tolist()])
    thread_row(axes, 1.2, "wp.tid()", len(energies))
    array_row(axes, 0, "weights", [f"{value:.2f}" for value in weights.tolist()])
    for y in (2.4, 1.2):
        link_rows(axes, y, [(i, i) for i in range(len(energies))])


def draw_overrun(memory: torch.Tensor, length: int) -> None:
    """The first `length` values of `memory` are the kernel's array."""
    axes = canvas((-2.8, len(memory) + 1.5), (0.8, 3.3))
    array_row(axes, 2.4, "heights", [f"{value:g}" for value in memory[:length].tolist()])
    for x in range(length, len(memory)):
        box(axes, x, 2.4, 1, 0.6, "white", f"{memory[x]:g}")
    label(axes, (length + len(memory) - 1) / 2, 3, "not part of the array", FAULT)
    thread_row(axes, 1.2, "wp.tid()", length)
    link_rows(axes, 2.4, [(i, i) for i in range(length)] + [(i + 1, i) for i in range(length - 1)])
    link_rows(axes, 2.4, [(length, length - 1)], FAULT)


def draw_grid(heights: torch.Tensor) -> None:
    _, (left, right) = plt.subplots(1, 2, figsize=(9, 3.3))
    blank(left, (-0.6, 5.6), (3.6, -0.6)).set_title("The threads of a launch of shape (4, 6)")
    for i, j in np.ndindex(4, 6):
        distance = abs(i - 1) + abs(j - 2)
        box(left, j, i, 1, 1, {0: COLORS[4], 1: BLOCK}.get(distance, "white"), f"{i}, {j}")
    image = right.imshow(as_array(heights), cmap="RdBu_r", vmin=-1, vmax=1)
    right.set(xlabel="column j", ylabel="row i", title=f"ripple, on {heights.numel():,} threads")
    right.grid(False)
    plt.colorbar(image, ax=right, label="height")


def draw_histograms(counts: Mapping[str, torch.Tensor]) -> None:
    _, panels = plt.subplots(1, len(counts), figsize=(9, 2.8), sharey=True)
    for axes, (title, values) in zip(panels, counts.items(), strict=True):
        axes.bar_label(axes.bar(range(len(values)), values.tolist()), fontsize=9)
        axes.set(xlabel="bin of speed", title=f"{literal(title)}: {values.sum():,} in all", xticks=range(len(values)))
        axes.margins(y=0.15)
    panels[0].set_ylabel("particles")


def draw_turns(axes: Axes, title: str, turns: Sequence[tuple[int, str]], stored: Sequence[int]) -> None:
    """Each turn is a thread's number and what it does. `stored` is the count in memory after each turn."""
    blank(axes, (-2.1, 5.6), (-0.5, 2.3)).set_title(title)
    for y, name in ((1.8, "thread 0"), (1, "thread 1"), (0, "counts[b]")):
        row_name(axes, y, name)
    for turn, ((thread, action), value) in enumerate(zip(turns, stored, strict=True)):
        box(axes, 1.55 * turn, 1.8 - 0.8 * thread, 1.45, 0.6, BLOCK, action)
        box(axes, 1.55 * turn, 0, 1.45, 0.6, MEMORY, value)


def draw_race() -> None:
    _, (left, right) = plt.subplots(1, 2, figsize=(10, 2.5))
    in_turn = [(0, "reads 7"), (0, "writes 8"), (1, "reads 8"), (1, "writes 9")]
    at_once = [(0, "reads 7"), (1, "reads 7"), (0, "writes 8"), (1, "writes 8")]
    draw_turns(left, "One after the other: both are counted", in_turn, [7, 8, 8, 9])
    draw_turns(right, "Side by side: one is lost", at_once, [7, 7, 8, 8])


def draw_chain(beads: int = 5) -> None:
    axes = canvas((-0.8, 2.4 * beads - 1.6), (-0.9, 0.9), 0.8)
    for bead in range(beads):
        axes.add_patch(Circle((2.4 * bead, 0), 0.3, color=MEMORY, ec=GREY))
        label(axes, 2.4 * bead, -0.6, f"forces[{bead}]")
    for spring in range(beads - 1):
        x = 2.4 * spring + np.linspace(0.3, 2.1, 13)
        axes.plot(x, 0.12 * np.sin(np.arange(13) * np.pi / 2), color=GREY)
        label(axes, x.mean(), 0.65, f"tensions[{spring}]")
        arrow(axes, (x[0], 0.32), (x[0] + 0.6, 0.32), THREAD)
        arrow(axes, (x[-1], 0.32), (x[-1] - 0.6, 0.32), THREAD)


def draw_scan(counts: Sequence[int]) -> None:
    """Thread i has counts[i] results to write."""
    starts = np.cumsum(counts) - counts
    writers = np.repeat(np.arange(len(counts)), counts).tolist()
    axes = canvas((-4, max(len(counts), len(writers))), (-0.9, 3.5))
    array_row(axes, 3.1, "counts", counts)
    array_row(axes, 2.2, "starts", starts)
    thread_row(axes, 1.2, "wp.tid()", len(counts))
    array_row(axes, 0, "the list, by writer", writers)
    link_rows(axes, 1.2, [(writer, place) for place, writer in enumerate(writers)])
    row_name(axes, -0.6, "place")
    for place in range(len(writers)):
        label(axes, place, -0.6, place, GREY)


def draw_scan_steps(values: Sequence[int]) -> None:
    distances = [2**power for power in range((len(values) - 1).bit_length())]
    axes = canvas((-4, len(values)), (-1.2 * len(distances) - 0.4, 0.4))
    array_row(axes, 0, "values", values)
    sums = np.array(values)
    for step, distance in enumerate(distances):
        y = -1.2 * step
        sums[distance:] = sums[distance:] + sums[:-distance]
        array_row(axes, y - 1.2, f"after distance = {distance}", sums)
        link_rows(axes, y, [(i, i) for i in range(len(values))])
        link_rows(axes, y, [(i - distance, i) for i in range(distance, len(values))], THREAD)
