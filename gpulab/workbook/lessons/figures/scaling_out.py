"""The figures of lesson 8."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes

from gpulab.workbook.drawing.colors import color_of
from gpulab.workbook.drawing.plots import literal, log_axes

ByParts = Mapping[int, float]
WORK = "work, relative to no halo"
MEMORY = "memory per rank (GB)"


def plot_halo(points: torch.Tensor, error: torch.Tensor, owners: torch.Tensor, halo: torch.Tensor, depth: int) -> None:
    """The error without a halo, beside the parts and the halo of part 0."""
    error, owners, halo = error.cpu(), owners.cpu(), halo.cpu()
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8))
    dots = left.scatter(*points.T, c=error.clamp(min=1e-12), norm="log", s=9, cmap="cividis_r")
    figure.colorbar(dots, ax=left, label="error of the output")
    for part in owners.unique().tolist():
        right.scatter(*points[owners == part].T, s=9, label=f"part {part}")
    right.scatter(*points[halo].T, s=14, marker="x", color="black", linewidths=0.6, label="halo of part 0")
    right.legend(loc="upper left", bbox_to_anchor=(1, 1))
    for axes, title in ((left, "Without a halo"), (right, f"A halo {depth} edges deep")):
        axes.set(title=title, aspect=1, xlabel="x (radii)", ylabel="y (radii)")


def plot_halo_cost(
    counted: ByParts, predicted: ByParts, measured_gb: ByParts, with_halos: ByParts, without_halos: ByParts
) -> None:
    left, right = plt.subplots(1, 2, figsize=(10, 3.6))[1]
    line(left, counted, "o-", "counted")
    line(left, predicted, "--", "predicted, with halos")
    left.set(xlabel="parts", ylabel=WORK, title="Nodes in all parts together")
    line(right, measured_gb, "s", "measured")
    line(right, with_halos, "--", "predicted, with halos")
    line(right, without_halos, ":", "predicted, without halos")
    right.set(xlabel="parts", ylabel=MEMORY, title="The largest part")
    log_axes(left, "x")
    log_axes(right)
    for axes in (left, right):
        axes.set_xticks(list(counted))
        axes.legend()


def line(axes: Axes, values: ByParts, style: str, label: str) -> None:
    axes.plot(list(values), list(values.values()), style, color=color_of(label), label=label)


def plot_scaling(
    ranks: Sequence[int], factors: Mapping[str, torch.Tensor], memory_gb: Mapping[str, torch.Tensor]
) -> None:
    left, right = plt.subplots(1, 2, figsize=(10, 3.6))[1]
    for name, style in zip(factors, ("--", "-."), strict=True):
        left.plot(ranks, factors[name], style, label=literal(name))
        right.plot(ranks, memory_gb[name], style, label=literal(name))
    right.axhline(80, color="black", linewidth=0.8, label="an 80 GB GPU")
    left.set(xlabel="ranks", ylabel=WORK, title="Predicted")
    right.set(xlabel="ranks", ylabel=MEMORY, title="Predicted")
    for axes in (left, right):
        log_axes(axes)
        axes.legend()
