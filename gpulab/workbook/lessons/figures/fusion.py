"""The figures and tables of lesson 11."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyBboxPatch, Rectangle

from gpulab.lockstep.model import GPUS, product_rate
from gpulab.lockstep.occupancy import MOST_SHARED_BYTES
from gpulab.lockstep.run import Run
from gpulab.lockstep.tables import Table
from gpulab.workbook.drawing.colors import COLORS
from gpulab.workbook.drawing.plots import WHISKERS, draw_arrow, literal, log_axes, show
from gpulab.workbook.lessons.ladder import CARDS, ONLY_BYTES, Dot, Panel, draw_panels, measured_panel
from gpulab.workbook.measure.report import format_seconds
from gpulab.workbook.measure.timing import Timings

if TYPE_CHECKING:  # it imports Triton
    from gpulab.workbook.lessons.triton_builds import Needs

BLUE, ORANGE, GREEN, PINK, SKY, RED, _, GRAY = COLORS
KB = 1024
# The most shared memory that one block can have, by NVIDIA's CUDA C++ Programming Guide.
SHARED_BYTES = {"L4": 99 * KB, "RTX A6000": 99 * KB, "A100": 163 * KB, "H100": MOST_SHARED_BYTES}
COUNTED = "Rows are counted on a small mesh in float16. torch.compile counts its own, as it fuses for a CPU."
PREDICTED = "Times are predicted for 1.2M edges: torch's ops from their bytes, and our kernels by run.predict."
STEPS = ["multiply", "gather\nand add", "ReLU", "multiply", "ReLU", "multiply", "norm", "add e"]


class Rung(NamedTuple):
    """The first three are in rows for each edge. `scale` leads from the counted mesh to the predicted one."""

    forward: float
    backward: float
    kept: float
    torch_bytes: int
    scale: float
    run: Run | None = None
    kernel_flops: int = 0  # of the products. The run's own count is of an H100's build, which does some of them twice.

    def torch_seconds(self, card: str) -> float:
        return self.scale * self.torch_bytes / GPUS[card].bandwidth

    def predict(self, card: str) -> Dot:
        """The time of the whole rung, and the limit of our kernels in it."""
        if self.run is None or not self.run.work:
            return Dot(self.torch_seconds(card), ONLY_BYTES)
        prediction = self.run.predict(card, scale=self.scale)
        limits = {prediction.limit: prediction.seconds}
        if card == "T4":  # for which Triton builds a product from plain multiplications and additions
            limits["products, without tensor cores"] = self.scale * self.kernel_flops / product_rate(GPUS[card], "f32")
        limit = max(limits, key=limits.__getitem__)
        return Dot(self.torch_seconds(card) + limits[limit], limit)


def rung_table(rungs: Mapping[str, Rung]) -> Table:
    rows = []
    for name, rung in rungs.items():
        counts = [f"{value:.1f}" for value in (rung.forward, rung.backward, rung.kept)]
        seconds, limit, _ = rung.predict("H100")
        times = map(format_seconds, (seconds, rung.torch_seconds("H100")))
        rows.append([name, *counts, *times, "" if limit == ONLY_BYTES else limit])
    header = ["rung", "rows moved forward", "and backward", "rows kept"]
    header += ["predicted, H100", "of which torch's ops", "our kernels' limit"]
    return Table(header, rows, f"For each edge. {COUNTED} {PREDICTED}")


def draw_stack(axes: Axes, parts: Mapping[str, tuple[Sequence[float], str]], number_format: str) -> None:
    left = np.zeros(1)
    for label, (values, color) in parts.items():
        bars = axes.barh(range(len(values)), values, left=left, color=color, label=label)
        left = left + values
    axes.bar_label(bars, [number_format.format(total) for total in left], padding=3)
    axes.set_xlim(0, 1.18 * left.max())
    axes.grid(False, axis="y")


def show_rungs(rungs: Mapping[str, Rung]) -> None:
    moved, kept = plt.subplots(1, 2, figsize=(10, 4), sharey=True, width_ratios=[2, 1])[1]
    each = list(rungs.values())
    passes = {"forward": ([rung.forward for rung in each], BLUE), "backward": ([rung.backward for rung in each], SKY)}
    draw_stack(moved, passes, "{:.0f}")
    draw_stack(kept, {"kept": ([rung.kept for rung in each], PINK)}, "{:.1f}")
    moved.legend(loc="lower right")
    moved.set_yticks(range(len(rungs)), map(literal, rungs))
    moved.invert_yaxis()
    moved.set(title="Counted: moved", xlabel="rows for each edge")
    kept.set(title="Counted: kept", xlabel="rows for each edge")
    show(f"Both passes of one edge update. Shorter is better. {COUNTED} A count is not a time.")


def show_ranking(rungs: Mapping[str, Rung], timings: Timings | None, refuses_a_t4: str) -> None:
    """As `show_ladder` does, for rungs that are part torch and part kernel, and that only a GPU can time."""
    names, panels = list(rungs), []
    caption = f"Both passes of one edge update, in float16. Further left is better. {PREDICTED}"
    if timings is not None:
        panels.append(measured_panel(timings, "cannot run"))
        caption += f" Measured on {timings.hardware}. {WHISKERS}"
    for card in CARDS:
        able = [name for name in names if (card, name) != ("T4", refuses_a_t4)]
        dots = {name: rungs[name].predict(card) for name in able}
        panels.append(Panel(f"Predicted for the {card}, and our kernels' limit", dots, "cannot run"))
    draw_panels(names, panels, width=2 + 4.2 * len(panels))
    show(caption)


def draw_box(axes: Axes, left: float, width: float, bottom: float, height: float, color: str, text: str = "") -> None:
    axes.add_patch(FancyBboxPatch((left, bottom), width, height, "round,pad=0.02", facecolor=color, edgecolor=GRAY))
    axes.text(left + width / 2, bottom + height / 2, text, ha="center", va="center", fontsize=9)


def draw_update(axes: Axes, title: str) -> None:
    """What both ways share: the steps on the chip, and the inputs and the result in main memory."""
    for bottom, height, color, name in ((1.3, 1.2, BLUE, "on the\nchip"), (-0.1, 0.7, GRAY, "main\nmemory")):
        axes.add_patch(Rectangle((-0.3, bottom), len(STEPS) + 0.6, height, facecolor=color, alpha=0.12))
        axes.text(-0.4, bottom + height / 2, name, ha="right", va="center")
    for place, step in enumerate(STEPS):
        draw_box(axes, place + 0.17, 0.66, 1.5, 0.55, "white", step)
    for place, name in ((0, "e"), (1, "both\nends"), (len(STEPS) - 1, "new e")):
        draw_box(axes, place + 0.24, 0.52, 0.0, 0.45, "white", name)
    draw_arrow(axes, (0.5, 0.45), (0.5, 1.5), GRAY)
    draw_arrow(axes, (1.5, 0.45), (1.5, 1.5), GRAY)
    draw_arrow(axes, (len(STEPS) - 0.5, 1.5), (len(STEPS) - 0.5, 0.45), GRAY)
    axes.set(xlim=(-1, len(STEPS) + 0.4), ylim=(-0.2, 2.55), title=title)
    axes.axis("off")


def show_what_stays_on_the_chip() -> None:
    apart, fused = plt.subplots(2, figsize=(10, 5.2))[1]
    draw_update(apart, "torch: a kernel for each op, so every result goes out to memory and comes back")
    draw_update(fused, "Fused: one kernel, in which a tile of rows stays on the chip")
    for gap in range(1, len(STEPS)):
        draw_box(apart, gap - 0.12, 0.24, 0.05, 0.4, ORANGE)
        draw_arrow(apart, (gap - 0.3, 1.5), (gap - 0.05, 0.45), RED)
        draw_arrow(apart, (gap + 0.05, 0.45), (gap + 0.3, 1.5), RED)
        draw_box(fused, gap - 0.05, 0.1, 1.65, 0.25, ORANGE)
    fused.add_patch(Rectangle((0.05, 1.4), len(STEPS) - 0.1, 1.02, fill=False, edgecolor=BLUE, linewidth=1.5))
    inside = "one program: its tile lies in registers, and the weights pass through shared memory"
    fused.text(len(STEPS) / 2, 2.24, inside, ha="center", va="center", color=BLUE)
    show(
        "Each orange box is an intermediate result, with a row for each edge. The diagram is simpler than the count: "
        '"gather and add" is four ops, and the projections and the sum are left out.'
    )


def needs_table(builds: Mapping[tuple[str, int, int], "Needs"]) -> Table:
    """`builds` is keyed by the pass, the width and the rows in a tile."""
    rows = []
    for (name, width, tile), needs in builds.items():
        cards = ", ".join(card for card, most in SHARED_BYTES.items() if needs.shared_bytes <= most) or "none"
        weight, shared = (f"{size / KB:,.0f} KB" for size in (2 * width**2, needs.shared_bytes))
        rows.append([name, width, tile, weight, needs.registers, f"{needs.spilled_bytes:,}", shared, cards])
    header = ["pass", "width", "TILE", "one weight", "registers", "bytes spilled", "shared memory", "which fits on"]
    limits = ", ".join(f"{card} {most // KB}" for card, most in SHARED_BYTES.items())
    caption = (
        "Read from builds for an H100, in float16; another card's build may differ. Registers and spills are for each "
        f"thread. The most shared memory for a block in KB, as published by NVIDIA: {limits}."
    )
    return Table(header, rows, caption)


def show_limits(widths: Sequence[int], seconds: Mapping[str, Sequence[float]]) -> None:
    axes = plt.subplots(figsize=(8, 3.8))[1]
    for (name, values), style, color in zip(seconds.items(), ("s-", "o-", "^--"), (GRAY, GREEN, RED), strict=True):
        axes.plot(widths, 1e3 * np.array(values), style, color=color, label=literal(name))
    log_axes(axes)
    axes.set_xticks(widths, [f"{width:,}" for width in widths])
    axes.set(xlabel="width of a row", ylabel="least time (milliseconds)")
    axes.legend()
    show("Predicted for the forward pass on an H100, at 1.2M edges in float16, from counts and NVIDIA's peak rates.")
