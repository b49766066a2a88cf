"""The figures of lesson 2: a block's sum, an H100's occupancy, the roofline, and the model's error."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from gpulab.lockstep.machine.threads import WARP
from gpulab.lockstep.occupancy import MOST_WARPS, PROCESSORS, warps_that_fit
from gpulab.workbook.drawing.colors import COLORS, color_of
from gpulab.workbook.drawing.plots import literal, log_axes, show

H100_BANDWIDTH, H100_FLOPS = 3.35e12, 67e12  # published by NVIDIA for the SXM model: float32, without tensor cores
DARK, GRAY, EMPTY = "#222222", "#888888", "#E8E8E8"


def draw_value(axes: Axes, x: float, y: float, value: int, color: str) -> None:
    box = {"boxstyle": "round", "facecolor": color, "edgecolor": "none"}
    axes.text(x, y, f"{value:^3}", ha="center", va="center", color="white", bbox=box)


def draw_warp_sum(axes: Axes, values: np.ndarray, left: int) -> None:
    """One row for each round, in which the first half of the lanes add the values of the second."""
    for row in range(len(values).bit_length()):
        half = len(values) // 2
        for lane, value in enumerate(values):
            draw_value(axes, left + lane, row, value, COLORS[0])
            if half:
                axes.plot([left + lane, left + lane % half], [row, row + 1], color=GRAY, linewidth=1)
        values = values[:half] + values[half : 2 * half]


def show_reduction() -> None:
    """A block's sum, drawn for two warps of 8 lanes."""
    warps = np.random.default_rng(0).integers(1, 10, (2, 8))
    axes = plt.subplots(figsize=(9.5, 4.2))[1]
    for number, values in enumerate(warps):
        left = 9 * number
        axes.text(left + 3.5, -0.7, f"warp {number}", ha="center")
        draw_warp_sum(axes, values, left)
        axes.plot([left, number, 0], [3, 4, 5.5], color=GRAY, linewidth=1)
        draw_value(axes, number, 4, values.sum(), COLORS[5])
    axes.axhline(4.75, color=DARK, linestyle="--")
    draw_value(axes, 0, 5.5, warps.sum(), COLORS[5])
    rows = {0: "each thread's value", 1: "round 1", 2: "round 2", 3: "round 3"}
    rows_in_shared_memory = {4: "each warp writes its sum", 4.75: "barrier", 5.5: "thread 0 adds them"}
    axes.set_yticks([*rows, *rows_in_shared_memory], [*rows.values(), *rows_in_shared_memory.values()])
    axes.set(xlim=(-0.7, 16.7), ylim=(6, -1.1), xticks=[], frame_on=False)
    axes.grid(visible=False)
    show("A sketch, with warps of 8 lanes in place of 32. Blue values are in registers, and orange in shared memory.")


class Launch(NamedTuple):
    name: str
    threads: int
    block_dim: int
    registers: int | None  # of each thread, if known

    @property
    def blocks(self) -> int:
        return math.ceil(self.threads / self.block_dim)

    def warps_by_processor(self) -> np.ndarray:
        """At the start of the launch, if its blocks are dealt out evenly."""
        blocks = np.bincount(np.arange(self.blocks) % PROCESSORS, minlength=PROCESSORS)
        return np.minimum(blocks * math.ceil(self.block_dim / WARP), warps_that_fit(self.block_dim, self.registers))


def about_registers(launches: Sequence[Launch]) -> str:
    if any(launch.registers is None for launch in launches):
        return "The kernels' registers are unknown here, since Triton's cuobjdump could not read them."
    return "The kernels' registers are counted in their machine code for sm_90."


def show_occupancy(launches: Sequence[Launch], workload: str) -> None:
    """Each processor of an H100 as a column of places for warps."""
    panels = plt.subplots(1, len(launches), figsize=(10.5, 3.8), sharey=True, squeeze=False)[1][0]
    for axes, launch in zip(panels, launches, strict=True):
        warps = launch.warps_by_processor()
        axes.bar(range(PROCESSORS), MOST_WARPS, color=EMPTY)
        axes.bar(range(PROCESSORS), warps, color=color_of(launch.name))
        axes.set_title(
            f"{literal(launch.name)}: {launch.blocks:,} blocks of {launch.block_dim} threads\n"
            f"{np.count_nonzero(warps)} processors have a block, {warps.mean() / MOST_WARPS:.0%} of places filled"
        )
        axes.set(xlabel="processor", xlim=(-1, PROCESSORS), ylim=(0, MOST_WARPS), yticks=range(0, MOST_WARPS + 1, 16))
        axes.grid(visible=False)
    panels[0].set_ylabel("warps (gray: empty places)")
    show(
        f"{workload}. Predicted from NVIDIA's published limits for an H100 SXM, with the blocks dealt out evenly. "
        f"{about_registers(launches)}"
    )


def show_register_limit(launches: Sequence[Launch]) -> None:
    """The most that a processor can hold, however many blocks there are."""
    axes = plt.subplots()[1]
    registers = range(1, 256)
    for block_dim, style in ((256, "-"), (32, "--")):
        occupancy = [100 * warps_that_fit(block_dim, count) / MOST_WARPS for count in registers]
        axes.step(registers, occupancy, style, where="pre", color=GRAY, label=f"any kernel in blocks of {block_dim}")
    for launch, marker in zip(launches, "os^D", strict=False):
        if launch.registers is not None:
            reached = 100 * warps_that_fit(launch.block_dim, launch.registers) / MOST_WARPS
            label = f"{literal(launch.name)}: {launch.registers} registers, blocks of {launch.block_dim}"
            axes.plot(launch.registers, reached, marker, color=color_of(launch.name), markersize=8, label=label)
    axes.set(xlabel="registers per thread", ylabel="highest possible occupancy (%)", xlim=(0, 256), ylim=(0, 105))
    axes.set_xticks(range(0, 257, 32))
    axes.legend()
    show(f"Predicted from NVIDIA's published limits for an H100. {about_registers(launches)}")


def draw_roof(axes: Axes, bandwidth: float, peak_flops: float, name: str, color: str, style: str) -> None:
    ridge = peak_flops / bandwidth
    intensity = np.array([0.1, ridge, max(200, 2 * ridge)])
    label = f"{name}:\n{bandwidth / 1e9:,.0f} GB/s, {peak_flops / 1e9:,.0f} Gflop/s"
    axes.plot(intensity, np.minimum(bandwidth * intensity, peak_flops) / 1e9, style, color=color, label=label)
    axes.annotate("ridge", (ridge, peak_flops / 1e9), (0, 5), textcoords="offset points", ha="center", color=color)


def show_roofline(
    bandwidth: float, peak_flops: float, intensities: Mapping[str, float], speeds: Mapping[str, float], hardware: str
) -> None:
    """This machine's roof with the kernels' measured flops per second, beside an H100's published roof."""
    axes = plt.subplots(figsize=(10, 4.6))[1]
    draw_roof(axes, H100_BANDWIDTH, H100_FLOPS, "H100 SXM, published", GRAY, "--")
    draw_roof(axes, bandwidth, peak_flops, "this machine, measured", DARK, "-")
    for (name, intensity), marker in zip(intensities.items(), "os^D", strict=False):
        color, best = color_of(name, beside=intensities), min(H100_BANDWIDTH * intensity, H100_FLOPS)
        axes.plot(intensity, speeds[name] / 1e9, marker, color=color, label=f"{literal(name)}, measured here")
        label = f"{literal(name)}, predicted best on an H100"
        axes.plot(intensity, best / 1e9, marker, color=color, markerfacecolor="white", label=label)
    axes.set(xlabel="arithmetic intensity (flops per byte)", ylabel="billions of flops per second (Gflop/s)")
    log_axes(axes)
    axes.margins(y=0.1)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), labelspacing=1)
    show(
        f"Measured on {hardware}, float32. The intensities are counted. "
        "The H100's roof is published by NVIDIA, for float32 without tensor cores."
    )


def show_errors(series: Mapping[str, Mapping[str, tuple[float, float]]]) -> None:
    """A panel for each series, which holds each design's predicted and published seconds."""
    panels = plt.subplots(1, len(series), figsize=(11, 3.6), squeeze=False)[1][0]
    for axes, (title, designs) in zip(panels, series.items(), strict=True):
        predicted, published = 1e3 * np.array(list(designs.values())).T
        rows = np.arange(len(designs))
        axes.hlines(rows, predicted, published, color=GRAY, linewidth=1, zorder=1)
        axes.plot(predicted, rows, "o", color=COLORS[0], markerfacecolor="white", label="predicted")
        axes.plot(published, rows, "s", color=DARK, markersize=5, label="published")
        for row, time, error in zip(rows, np.maximum(predicted, published), published / predicted, strict=True):
            axes.annotate(f"{error:.1f}x", (time, row), (8, 0), textcoords="offset points", va="center", fontsize=9)
        axes.set_yticks(rows, list(designs))
        axes.set(title=title, xlabel="milliseconds", ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlim(0.8 * predicted.min(), published.max() * (published.max() / predicted.min()) ** 0.2)
        log_axes(axes, "x")
        axes.legend(loc="lower right")
    show(
        "Predicted from the counts of our own kernels, in float32. Published for kernels of the same designs, by "
        "yencal (transpose) and MasterSkepticista (sum). Each label is the published time over the predicted one."
    )
