"""Draw a field and its prediction on any mesh, in 2-D or 3-D."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm, Normalize

from gpulab.workbook.data.meshes import Mesh
from gpulab.workbook.drawing.plots import literal


def window(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The box to show. It holds all of an even mesh, and leaves out a far field that has few of the nodes."""
    low, high = np.quantile(points, [0.2, 0.8], axis=0)
    margin = (high - low).max() or np.inf
    return np.maximum(low - margin / 2, points.min(0)), np.minimum(high + margin / 2, points.max(0))


def axes_to_draw(points: np.ndarray) -> list[int]:
    """A mesh that is flat or one cell thick, as OpenFOAM's 2-D cases are, is drawn in its plane."""
    deep = [axis for axis, column in enumerate(points.T) if len(np.unique(column)) > 2]
    return deep if len(deep) == 2 else list(range(points.shape[1]))


def plot_prediction(mesh: Mesh, truth: torch.Tensor, prediction: torch.Tensor, name: str) -> str:
    """Draw two `(N, C)` fields and their difference. Returns what the caption must say about the view."""
    drawn = axes_to_draw(mesh.points.numpy())
    points, edges = mesh.points.numpy()[:, drawn], mesh.edge_index.T.numpy()
    across, up = "xyz"[drawn[0]], "xyz"[drawn[1]]
    fields = {"truth": truth, "prediction": prediction, "error": prediction - truth}
    is_scalar, is_flat = truth.shape[1] == 1, points.shape[1] == 2
    values = {title: (field[:, 0] if is_scalar else field.norm(dim=1)).numpy() for title, field in fields.items()}

    low, high = window(points)
    shown = ((points >= low) & (points <= high)).all(1)
    view = "The mesh" if shown.all() else "The part of the mesh with most of the nodes"
    if not is_flat:  # the near half would hide the inside
        shown &= points[:, 1] >= np.quantile(points[shown, 1], 0.5, method="lower")
        view += ", cut open across y"
    dot_size = np.clip(15_000 / shown.sum(), 0.5, 20)

    figure = plt.figure(figsize=(11, 3.6), layout="constrained")
    shared = Normalize(values["truth"].min(), values["truth"].max())
    for column, (title, colors) in enumerate(values.items(), 1):
        style: dict[str, Any] = {"cmap": "viridis", "norm": shared}
        if title == "error":
            style = {"cmap": "coolwarm", "norm": CenteredNorm()} if is_scalar else {"cmap": "cividis_r"}
        axes: Any = figure.add_subplot(1, 3, column, projection=None if is_flat else "3d")
        if is_flat:  # the mesh's own edges, since new triangles would fill its holes
            dots = axes.scatter(*points.T, c=colors, s=dot_size, linewidths=0, **style)
            lines = LineCollection(list(points[edges]), array=colors[edges].mean(1), norm=dots.norm, cmap=dots.cmap)
            axes.add_collection(lines)
        else:
            dots = axes.scatter(*points[shown].T, c=colors[shown], s=dot_size, linewidths=0, depthshade=False, **style)
            axes.set(zlabel="z", zlim=(low[2], high[2]))
        axes.set(title=title, xlabel=across, ylabel=up, xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
        axes.locator_params(nbins=4 if is_flat else 2)
        quantity = f"error in {name}" if title == "error" else name
        label = literal(quantity if is_scalar else f"|{quantity}|") + " (the file's units)"
        bar = figure.colorbar(dots, ax=axes, label=label, location="bottom", shrink=0.85, pad=0.05 if is_flat else 0.12)
        bar.ax.locator_params(nbins=4)
    return f"{view}, with lengths in the file's units."
