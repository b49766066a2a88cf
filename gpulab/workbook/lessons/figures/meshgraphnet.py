"""The figures of lesson 6."""

import textwrap
from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.patches import Circle

from gpulab.workbook.data.meshes import Mesh
from gpulab.workbook.drawing.colors import color_of
from gpulab.workbook.drawing.plots import stack_bars
from gpulab.workbook.measure.report import format_seconds
from gpulab.workbook.measure.timing import Measurement, Timings

REACH = 3.4  # radii of the cylinder that the pressure is drawn out to
PUBLISHED = {  # a relative time, and the guide's words for it
    "DGL + nn.LayerNorm": (1, "baseline"),
    "DGL + Transformer Engine": (2 / 3, '"about a third less"'),
    "PyG + nn.LayerNorm": (0.55, '"almost halved"'),
    "PyG + Transformer Engine": (0, "no value given"),
}


def plot_pressure(mesh: Mesh, truth: torch.Tensor, prediction: torch.Tensor) -> None:
    """Draw the pressure around the unit cylinder."""
    points = mesh.points.numpy()
    edges = list(points[mesh.edge_index.T.numpy()])
    fields = {"truth": truth, "prediction": prediction, "error": prediction - truth}
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.4), sharey=True)
    for axes, (name, values) in zip(panels, fields.items(), strict=True):
        limit = float((values if name == "error" else truth).abs().max())
        colors = axes.tripcolor(*points.T, values, shading="gouraud", cmap="RdBu_r", vmin=-limit, vmax=limit)
        axes.add_collection(LineCollection(edges, colors="black", linewidths=0.1))
        axes.add_patch(Circle((0, 0), 1, color="#888888", zorder=3))
        axes.set(title=name, aspect=1, xlim=(-REACH, REACH), ylim=(-REACH, REACH), xlabel="x (radii)")
        figure.colorbar(colors, ax=axes, label="pressure coefficient")
    panels[0].set_ylabel("y (radii)")


def plot_fig_10(timings: Timings, predicted: Mapping[str, float], gpu: str) -> None:
    """A row for each bar: what was published, the seconds `predicted` for that GPU, and each size that was measured."""
    workloads = list(dict.fromkeys(measurement.workload for measurement in timings.measurements))
    panels = 2 + len(workloads)
    axes = plt.subplots(1, panels, figsize=(6.5 + 1.5 * panels, 4.6), sharex=True, sharey=True)[1]
    claims, predictions, *measured = axes
    first = next(iter(predicted))
    for row, name in enumerate(timings.names):
        bar = name.replace(" (no torch allocator)", "")  # only the measured DGL has that handicap
        if bar in PUBLISHED:
            draw_bar(claims, row, *PUBLISHED[bar], color="white", edgecolor="black")
        if bar in predicted:
            share, color = predicted[bar] / predicted[first], color_of(name, timings.names)
            label = f"{share:.2f} ({format_seconds(predicted[bar])})"
            draw_bar(predictions, row, share, label, color=to_rgba(color, 0.4), edgecolor="#444444", hatch="///")
    claims.set_title("Published in words,\nfor a GPU")
    label_baseline(claims, next(iter(PUBLISHED)))
    label_baseline(predictions, first)
    predictions.set_title(f"Predicted for an {gpu},\n200,000 nodes")
    for panel, workload in zip(measured, workloads, strict=True):
        draw_measured(panel, [m for m in timings.measurements if m.workload == workload], timings.names)
        panel.set_title(f"Measured here,\n{workload} nodes")
    for panel in axes:
        panel.grid(axis="y", visible=False)
    claims.set_yticks(range(len(timings.names)), timings.names)
    claims.set(ylim=(len(timings.names) - 0.5, -0.5), xlim=(0, max(1.65, 1.25 * claims.get_xlim()[1])))


def draw_measured(axes: Axes, measurements: list[Measurement], names: list[str]) -> None:
    baseline = next((m for m in measurements if m.status == "ok"), None)
    if baseline:
        label_baseline(axes, baseline.name)
    for m in measurements:
        row = names.index(m.name)
        if baseline is None or m.status != "ok":
            axes.annotate(m.status, (0, row), (3, 0), textcoords="offset points", va="center", size=8, color="#777777")
            continue
        share, (low, high) = m.median / baseline.median, np.array(m.quartiles) / baseline.median
        whiskers = {"xerr": np.abs([[share - low], [high - share]]), "error_kw": {"linewidth": 0.8}}
        draw_bar(axes, row, share, f"{share:.2f}", color=color_of(m.name, names), **whiskers)


def label_baseline(axes: Axes, name: str) -> None:
    axes.set_xlabel(f"time relative to\n{textwrap.fill(name, 25)}", fontsize=9)


def draw_bar(axes: Axes, row: int, length: float, label: str, **style: Any) -> None:
    axes.bar_label(axes.barh(row, length, 0.7, **style), [label], padding=3, fontsize=8)


def plot_bytes(counted: Mapping[str, Mapping[str, int]]) -> None:
    """A bar for each variant, stacked by kind of op in the colors of the profiles."""
    axes = plt.subplots(figsize=(11, 4))[1]
    kinds = next(iter(counted.values()))
    gigabytes = {kind: np.array([by_kind[kind] for by_kind in counted.values()]) / 1e9 for kind in kinds}
    totals = np.sum(list(gigabytes.values()), axis=0)
    stack_bars(axes, list(counted), gigabytes, [f"{total:,.0f} GB ({total / totals[0]:.0%})" for total in totals])
    axes.set(xlabel="bytes read and written in one step (GB)", xlim=(0, 1.22 * totals.max()), title="Counted")
