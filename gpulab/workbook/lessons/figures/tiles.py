"""The figures and tables of lesson 10."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from gpulab.lockstep.prediction import Prediction
from gpulab.lockstep.run import Run, caption
from gpulab.lockstep.tables import Table
from gpulab.workbook.drawing.colors import COLORS
from gpulab.workbook.drawing.plots import draw_arrow, show
from gpulab.workbook.measure.report import format_number

BLUE, ORANGE, GREEN, _, SKY, RED, _, GRAY = COLORS
CUBLAS_GFLOPS = 23_249.6  # from SGEMM_CUDA's table, like the rungs' figures in benchmarks/ladders/published.py


def counts_table(runs: Mapping[str, Run], items: Mapping[str, int], unit: str) -> Table:
    """`items` holds the number of terms or values that each run worked on."""
    rows = []
    for name, run in runs.items():
        total, passes = run.total, sum(work.passes for work in run.work)
        counts = total.instructions, total.load_requests, total.load_sectors, total.store_sectors
        counts_each = [32 * count / items[name] for count in (*counts, passes, total.bank_conflicts)]
        rows.append([name, *map(format_number, counts_each)])
    header = ["rung", "instructions", "load requests", "load sectors", "store sectors", "passes", "bank conflicts"]
    return Table(header, rows, f"For every 32 {unit}, which is one for each lane. {caption()}")


def draw_matrix(axes: Axes, corner: tuple[float, float], marked: np.ndarray, color: str, name: str) -> None:
    """`marked` holds each cell's strength of color, from 0 to 1. The name stands above the matrix."""
    left, top = corner
    for (row, column), strength in np.ndenumerate(marked):
        face = (color, strength) if strength else "white"
        axes.add_patch(Rectangle((left + column, top + row), 1, 1, facecolor=face, edgecolor="#BBBBBB", linewidth=0.5))
    axes.text(left + marked.shape[1] / 2, top - 0.2, name, ha="center", va="bottom")


def draw_product(axes: Axes, a: np.ndarray, b: np.ndarray, c: np.ndarray, names: tuple[str, str, str]) -> None:
    """With a to the left of c and b above it, a value's row and column lead straight to it."""
    depth, gap = len(b), 1.6
    draw_matrix(axes, (-depth - gap, 0), a, BLUE, names[0])
    draw_matrix(axes, (0, -depth - gap), b, ORANGE, names[1])
    draw_matrix(axes, (0, 0), c, GREEN, names[2])
    start, end = -1.25 * depth - gap, 1.25 * c.shape[1]  # with room that sets it off from the next panel
    axes.set(xlim=(start, end), ylim=(len(c) + 0.2, -depth - gap - 1.4), aspect="equal")
    axes.axis("off")


def parts_used(side: int, rows: slice, columns: slice, now: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The marks on a, b and c, for those who make c[rows, columns], and have got to the terms `now`."""
    a, b, c = np.zeros((3, side, side))
    a[rows] = b[:, columns] = 0.2
    a[rows, now] = b[now, columns] = c[rows, columns] = 1
    return a, b, c


def show_what_a_warp_reads() -> None:
    lanes, one, now = slice(0, 8), slice(2, 3), slice(4, 5)
    down, along = plt.subplots(1, 2, figsize=(9, 4.8))[1]
    draw_product(down, *parts_used(8, lanes, one, now), ("a: a row apart", "b: one value", "c"))
    draw_product(along, *parts_used(8, one, lanes, now), ("a: one value", "b: side by side", "c"))
    down.set_title("Rung 1: lanes down a column of c")
    along.set_title("Rung 2: lanes along a row of c")
    show(
        "A diagram of a warp with only 8 lanes, which makes the green values. It loads the dark values for one k, "
        "and the pale ones for the others. Memory holds each matrix row after row."
    )


def show_tiles() -> None:
    square = slice(4, 8)
    for step, axes in enumerate(plt.subplots(1, 3, figsize=(11, 3.8))[1]):
        draw_product(axes, *parts_used(12, square, square, slice(4 * step, 4 * step + 4)), ("a", "b", "c"))
        axes.set_title(f"start = {4 * step}")
        if step < 2:
            draw_arrow(axes, (4 * step - 9.6, 6), (4 * step - 6.6, 6), GRAY)
            draw_arrow(axes, (6, 4 * step - 9.6), (6, 4 * step - 6.6), GRAY)
    show(
        "A diagram of one block, with tiles of 4 x 4 in place of 32 x 32. At each step it copies the two dark tiles "
        "to shared memory, and adds their product to its green square of c."
    )


def show_values_of_a_thread() -> None:
    shapes = {"Rung 3": (1, 1), "Rung 4": (8, 1), "Rung 5": (8, 8)}
    for axes, (rung, (rows, columns)) in zip(plt.subplots(1, 3, figsize=(11, 3.9))[1], shapes.items(), strict=True):
        marks = parts_used(8, slice(rows), slice(columns), slice(4, 5))
        draw_product(axes, *marks, ("a_tile", "b_tile", "registers"))
        axes.set_title(f"{rung}: {rows + columns} reads for {rows * columns} term{'s' * (rows > 1)}")
    show("A diagram of one thread. For one k, it reads the dark values of both tiles, and adds to its green sums.")


def show_banks() -> None:
    banks = 8
    titles = {banks: "Rows as long as there are banks: 8 passes", banks + 1: "Rows that are one longer: 1 pass"}
    for axes, (width, title) in zip(plt.subplots(1, 2, figsize=(9, 4.2))[1], titles.items(), strict=True):
        marked = np.zeros((banks, width))
        marked[:, 2] = 1
        draw_matrix(axes, (0, 0), marked, SKY, title)
        for row, column in np.ndindex(marked.shape):
            bank, color = (row * width + column) % banks, "black" if column < banks else "#AAAAAA"
            axes.text(column + 0.5, row + 0.5, str(bank), ha="center", va="center", color=color)
        if width > banks:
            axes.text(width + 0.15, banks / 2, "padding", rotation=270, va="center", color=GRAY)
        axes.set(xlim=(-0.2, banks + 1.8), ylim=(banks + 0.2, -1), aspect="equal")
        axes.axis("off")
    show("A diagram with 8 banks and 8 lanes, in place of 32. Each place shows its bank. A warp reads the blue column.")


def draw_beside_published(
    predictions: Mapping[str, Prediction], work: float, published: Mapping[str, float], unit: str
) -> None:
    """`work` is in operations or bytes, and the published rates in billions of them a second."""
    axes = plt.subplots(figsize=(9, 1.6 + 0.6 * len(published)))[1]
    rates = {name: work / prediction.seconds / 1e9 for name, prediction in predictions.items()}
    rows = {name: row for row, name in enumerate(published)}
    places = [row - 0.2 if name in rates else row for name, row in rows.items()]
    bars = axes.barh(places, list(published.values()), 0.38, color=GRAY)
    axes.bar_label(bars, list(map(format_number, published.values())), padding=3, fontsize=9)
    hollow = axes.barh([rows[name] + 0.2 for name in rates], list(rates.values()), 0.38, fill=False, edgecolor=RED)
    labels = [f"{format_number(rate)}, set by {predictions[name].limit}" for name, rate in rates.items()]
    axes.bar_label(hollow, labels, padding=3, fontsize=9, color=RED)
    axes.set_yticks(list(rows.values()), list(rows))
    longest = max(1.1 * max(published.values()), 1.55 * max(rates.values()))  # with room for the labels
    axes.set(xlabel=f"{unit} (longer is better)", xlim=(0, longest))
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    axes.legend([bars, hollow], ["published", "predicted"], loc="upper right")


def show_products_beside_published(
    predictions: Mapping[str, Prediction], flops: float, published: Mapping[str, float]
) -> None:
    draw_beside_published(predictions, flops, {**published, "cuBLAS": CUBLAS_GFLOPS}, "GFLOP/s")
    show(
        "An RTX A6000, in float32. Published by SGEMM_CUDA for its own kernels, at a side of 4,092. "
        "Predicted by run.predict for this lesson's kernels, at a side of 4,096."
    )


def show_transposes_beside_published(
    predictions: Mapping[str, Prediction], size: float, published: Mapping[str, float]
) -> None:
    draw_beside_published(predictions, size, published, "GB/s, read and written")
    show(
        "An H100, in float32. Published at yencal.github.io for its own kernels, at a side of 32,768. "
        "Predicted by run.predict for this lesson's kernels, at a side of 8,192."
    )
