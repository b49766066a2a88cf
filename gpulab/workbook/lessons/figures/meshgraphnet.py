"""The figures of lesson 6."""

from collections.abc import Mapping

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.collections import LineCollection
from matplotlib.patches import Circle

from gpulab.workbook.data.meshes import Mesh
from gpulab.workbook.drawing.plots import plot_bars, stack_bars
from gpulab.workbook.measure.timing import Timings

REACH = 3.4  # radii of the cylinder that the pressure is drawn out to
FEWEST_NODES = 30  # in view, so a coarse mesh is drawn farther out
PUBLISHED = {"baseline": 1, 'Transformer\nEngine: "about\na third less"': 2 / 3, 'PyG:\n"almost\nhalved"': 0.55}


def plot_pressure(mesh: Mesh, truth: torch.Tensor, prediction: torch.Tensor) -> str:
    """Draw the pressure around the unit cylinder. Returns what the caption must say about the view."""
    points = mesh.points.numpy()
    edges = list(points[mesh.edge_index.T.numpy()])
    nearest = np.sort(np.abs(points).max(1))[:FEWEST_NODES]
    reach = max(REACH, nearest[-1])
    fields = {"truth": truth, "prediction": prediction, "error": prediction - truth}
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.4), sharey=True)
    for axes, (name, values) in zip(panels, fields.items(), strict=True):
        limit = float((values if name == "error" else truth).abs().max())
        colors = axes.tripcolor(*points.T, values, shading="gouraud", cmap="RdBu_r", vmin=-limit, vmax=limit)
        axes.add_collection(LineCollection(edges, colors="black", linewidths=0.1))
        axes.add_patch(Circle((0, 0), 1, color="#888888", zorder=3))
        axes.set(title=name, aspect=1, xlim=(-reach, reach), ylim=(-reach, reach), xlabel="x (radii)")
        figure.colorbar(colors, ax=axes, label="pressure coefficient")
    panels[0].set_ylabel("y (radii)")
    return "The gray disc is the cylinder, and the wind comes from the lower left. The error has a scale of its own."


def plot_fig_10(timings: Timings) -> None:
    """The bars that ran beside the published claims, and below them peak memory, if it was measured."""
    ran = [measurement for measurement in timings.measurements if measurement.status == "ok"]
    has_memory = any(measurement.peak_bytes is not None for measurement in ran)
    layout, height = ("TTTP;MMM.", 7.2) if has_memory else ("TTTP", 4.4)
    figure, panels = plt.subplot_mosaic(layout, figsize=(11, height))
    times = plot_bars(timings, ran[0].name, "nodes (with six edges each)", panels["T"])
    times.set_title("Measured here: time of a training step")
    times.set_ylim(0, 1.15 * times.get_ylim()[1])  # room for the legend
    times.legend(loc="upper left", ncols=4, fontsize=8)
    if has_memory:
        plot_bars(timings, None, "nodes (with six edges each)", panels["M"]).set_title("Measured here: peak memory")

    claims = panels["P"]
    claims.bar(list(PUBLISHED), list(PUBLISHED.values()), color="white", edgecolor="black", hatch="//")
    claims.set(title="Published, on a GPU", ylabel="time relative to the baseline", ylim=times.get_ylim())
    claims.tick_params(axis="x", labelsize=8)
    claims.grid(axis="x", visible=False)


def plot_bytes(counted: Mapping[str, Mapping[str, int]]) -> None:
    """A bar for each variant, stacked by kind of op in the colors of the profiles."""
    axes = plt.subplots(figsize=(11, 4))[1]
    kinds = next(iter(counted.values()))
    gigabytes = {kind: np.array([by_kind[kind] for by_kind in counted.values()]) / 1e9 for kind in kinds}
    totals = np.sum(list(gigabytes.values()), axis=0)
    stack_bars(axes, list(counted), gigabytes, [f"{total:,.0f} GB ({total / totals[0]:.0%})" for total in totals])
    axes.set(xlabel="bytes read and written in one step (GB)", xlim=(0, 1.22 * totals.max()), title="Counted")
