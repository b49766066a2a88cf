"""The figures of lesson 5."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from gpulab.workbook.drawing.colors import COLORS, color_of
from gpulab.workbook.drawing.plots import draw_arrow, literal, show

LARGEST_ERROR = 100  # that is drawn
BLOCKS, WARPS, TURNS = 3, 4, 2  # in the picture of Transformer Engine's plan
LANES, PER_LANE = 32, 4


def show_cancellation(offsets: Sequence[float], errors: Mapping[str, Sequence[float]], measured: str) -> None:
    axes = plt.subplots()[1]
    for (name, values), style in zip(errors.items(), ("o-", "^--", "s-"), strict=True):
        drawn = np.fmin(values, LARGEST_ERROR)  # fmin replaces a NaN too
        axes.loglog(offsets, drawn, style, color=color_of(name, list(errors)), label=literal(name))
    axes.set(xlabel="mean of the row (standard deviations)", ylabel="largest error in y")
    axes.legend()
    show(f"{measured} Errors against scipy in float64. A point at {LARGEST_ERROR} is a larger error, or a NaN.")


def draw_row(axes: Axes, left: float, top: float, color: str, cell_width: float, alpha: float = 0.6) -> None:
    """A row of 128 values, with a box for each lane's share."""
    for lane in range(LANES):
        corner = (left + lane * cell_width, top)
        axes.add_patch(Rectangle(corner, cell_width, 1, facecolor=color, alpha=alpha, edgecolor="white"))


def draw_input_rows(axes: Axes) -> None:
    for row in range(TURNS * BLOCKS * WARPS):
        block, warp = divmod(row % (BLOCKS * WARPS), WARPS)
        draw_row(axes, 0, row, COLORS[block], cell_width=1, alpha=0.4 if warp % 2 else 0.7)
        axes.text(-0.5, row + 0.5, f"row {row}: block {block}, warp {warp}", ha="right", va="center", fontsize=8)
    for lane in (0, LANES - 1):
        axes.add_patch(Rectangle((lane, 0), 1, 1, fill=False, edgecolor="black"))
        label = f"lane {lane}: columns {PER_LANE * lane} to {PER_LANE * (lane + 1) - 1}"
        axes.text(lane + (lane > 0), -0.3, label, ha="right" if lane else "left", fontsize=8)
    axes.text(LANES / 2, -2, "x and dy: a warp for each row", ha="center", fontweight="bold")
    axes.text(
        LANES / 2, TURNS * BLOCKS * WARPS + 1.2, "and so on, in turns, down all the rows", ha="center", fontsize=9
    )


def draw_two_stages(axes: Axes) -> None:
    left, width, result_top = 44, 16, 19
    for block in range(BLOCKS):
        top = 9.5 + 1.2 * block
        draw_row(axes, left, top, COLORS[block], width / LANES)
        for turn in range(TURNS):
            middle = (turn * BLOCKS + block + 0.5) * WARPS
            draw_arrow(axes, (LANES + 0.3, middle), (left - 0.3, top + 0.5), COLORS[block])
    draw_arrow(axes, (left + width / 2, 13.2), (left + width / 2, result_top - 0.3), "black")
    draw_row(axes, left, result_top, "#444444", width / LANES)
    axes.text(left + width / 2, 7.6, "Stage one: each block\nsums its own rows", ha="center", fontweight="bold")
    axes.text(left + width / 2, 8.8, "ln_bwd_general_kernel", ha="center", fontsize=8)
    axes.text(left + width / 2 + 0.7, 16.2, "Stage two:\nadd the blocks", fontweight="bold")
    axes.text(left + width / 2 + 0.7, 17.4, "ln_bwd_finalize_general_kernel", fontsize=8)
    axes.text(left + width / 2, result_top + 2.2, "the weight's gradient", ha="center")


def show_engine_plan() -> None:
    axes = plt.subplots(figsize=(10, 5))[1]
    draw_input_rows(axes)
    draw_two_stages(axes)
    axes.set(xlim=(-12, 70), ylim=(TURNS * BLOCKS * WARPS + 2, -3))
    axes.axis("off")
    show(
        f"A diagram of Transformer Engine's backward pass, drawn from its source with {BLOCKS} blocks, where an H100 "
        "runs over a thousand. The forward pass divides the rows in the same way. Nothing here is measured."
    )
