"""The figures and the long tables of lesson 4."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Circle, Polygon

from gpulab import neighbor_list
from gpulab.lockstep.tables import Table
from gpulab.workbook.data import published
from gpulab.workbook.data.structures import Structure
from gpulab.workbook.drawing.colors import COLORS, color_of
from gpulab.workbook.drawing.plots import literal, log_axes
from gpulab.workbook.measure.profiling import Breakdown
from gpulab.workbook.measure.timing import Timings

BLUE, ORANGE, GREY = COLORS[0], COLORS[1], "#BBBBBB"
CONTENDERS = {"before": "dense", "after": "gpulab"}  # what stands for each here
PUBLISHED_COLORS = {"before": "#882255", "after": "#44AA99"}
GROUP_NAMES = {"linear": "matrix products"}  # the lessons' name for a row of the published profile


def dots(axes: Axes, points: np.ndarray, **style: Any) -> None:
    axes.scatter(points[:, 0], points[:, 1], **style)


def draw_neighborhood(structure: Structure, cutoff: float) -> None:
    """A structure from above, with the neighbors of its most central atom, periodic images included."""
    positions = structure.positions.cpu()
    atom = int((positions - positions.mean(0)).norm(dim=1).argmin())
    pairs = neighbor_list(structure.positions, cutoff, cell=structure.cell, pbc=structure.pbc)
    near = positions[atom] + pairs.vectors[pairs.edge_index[0] == atom].cpu()
    x, y = positions[atom, :2].tolist()

    axes = plt.subplots(figsize=(8, 4.2))[1]
    dots(axes, positions.numpy(), s=6 if len(positions) > 200 else 90, color=GREY, label="the file's atoms")
    axes.plot(x, y, "k+", markersize=12, label="one atom")
    images = "" if structure.cell is None else ",\nperiodic images included"
    dots(axes, near.numpy(), s=14, color=BLUE, label=f"its neighbors ({len(near)}){images}")
    axes.add_patch(Circle((x, y), cutoff, fill=False, linestyle="--", label="the cutoff"))
    axes.set(aspect=1, xlabel="x (Å)", ylabel="y (Å)")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def draw_owners(lists: Mapping[str, torch.Tensor]) -> None:
    """For each `edge_index`, the atom that wrote each slot."""
    panels = plt.subplots(1, len(lists), figsize=(10, 3.2), sharey=True, squeeze=False)[1][0]
    for axes, (name, edge_index) in zip(panels, lists.items(), strict=True):
        axes.plot(edge_index[0].cpu(), ".", markersize=4, color=color_of(name, lists))
        axes.set(title=literal(name), xlabel="slot in the list")
    panels[0].set_ylabel("atom i, whose thread wrote it")
    panels[0].yaxis.set_major_locator(plt.MaxNLocator(integer=True))


def draw_images() -> None:
    """The two ways to find a neighbor in another image, on a made-up cell in two dimensions."""
    cell, radius = np.array([[1.0, 0.0], [0.3, 0.8]]), 0.42
    atoms = np.array([[0.85, 0.5], [0.12, 0.62], [0.4, 0.15], [0.45, 0.85]]) @ cell
    i, j = atoms[:2]
    copying, moving = plt.subplots(1, 2, figsize=(10, 3.9), sharey=True)[1]
    for shift in itertools.product((-1, 0, 1), repeat=2):
        draw_cell(copying, cell, atoms, shift)
    draw_cell(moving, cell, atoms, (0, 0))
    draw_pair(copying, i, j + cell[0], radius, ("i", "j + S C"))
    draw_pair(moving, i - cell[0], j, radius, ("i − S C", "j"))
    moving.add_patch(Circle(tuple(i), radius, fill=False, linestyle=":", color="#777777"))
    moving.annotate("i", tuple(i), (-4, 7), textcoords="offset points")
    copying.set_title("Atom i meets j in the image with shift S = (1, 0)")
    moving.set_title("The same pair without copies: move i back by S")
    for axes in (copying, moving):
        axes.set(aspect=1, xlim=(-1, 2.3), ylim=(-0.85, 1.65))
        axes.set_axis_off()


def draw_cell(axes: Axes, cell: np.ndarray, atoms: np.ndarray, shift: tuple[int, ...]) -> None:
    corners = (np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) + shift) @ cell
    color = GREY if any(shift) else "black"
    axes.add_patch(Polygon(corners, fill=False, color=color, zorder=1 if any(shift) else 2))
    dots(axes, atoms + np.array(shift) @ cell, s=22, color=color)


def draw_pair(axes: Axes, center: np.ndarray, neighbor: np.ndarray, radius: float, names: tuple[str, str]) -> None:
    axes.add_patch(Circle(tuple(center), radius, color=BLUE, alpha=0.15))
    axes.plot(*np.array([center, neighbor]).T, color=BLUE)
    dots(axes, np.array([center, neighbor]), s=45, color=[BLUE, ORANGE], zorder=3)
    axes.annotate(names[0], tuple(center), (-6, 0), textcoords="offset points", ha="right", va="center")
    axes.annotate(names[1], tuple(neighbor), (6, 0), textcoords="offset points", va="center")


def profile_table(profiles: Mapping[str, list[Breakdown]], caption: str) -> Table:
    """`profiles` has a profile from before and one from after for each published case, in their order."""
    rows = []
    for (name, pair), (case, shares) in zip(profiles.items(), published.SHARES.items(), strict=True):
        first = [name, case]
        for row, theirs in shares.items():
            group = GROUP_NAMES.get(row, row)
            here = " → ".join(f"{profile.share(group):.1%}" for profile in pair)
            there = f"{theirs[0]}% → {theirs[1]}%" if theirs else "not listed"
            rows.append([first[0], f"share of {group}", here, first[1], there])
            first = ["", ""]
        rows.append(["", "host waits, counted", " → ".join(str(profile.reads_back) for profile in pair), "", ""])
    return Table(["input here", "", "here: before → after", "published input", "before → after"], rows, caption)


def paired_milliseconds(timings: Timings) -> dict[int, tuple[float, float]]:
    """Before and after, at each batch size where both ran. One without the other compares nothing."""
    pairs = zip(*(timings.series(contender) for contender in CONTENDERS.values()), strict=True)
    return {
        int(before.size): (1e3 * before.median, 1e3 * after.median)
        for before, after in pairs
        if before.status == after.status == "ok"
    }


def draw_batch_times(names: Iterable[str], times: Mapping[str, Timings]) -> None:
    """`names` stand for the published molecules, in their order. `times` has a sweep for some of those names."""
    figure, panels = plt.subplots(1, len(published.MILLISECONDS), figsize=(11, 4.6), sharey=True)
    for axes, name, (molecule, theirs) in zip(panels, names, published.MILLISECONDS.items(), strict=True):
        for when, color in PUBLISHED_COLORS.items():
            sizes = published.BATCH_SIZES[: len(theirs[when])]
            axes.plot(sizes, theirs[when], "s--", markersize=4, color=color, label=f"published, {when}")
        if name in times:
            draw_measured_times(axes, times[name])
        stands_in = name in times and name != molecule
        axes.set(title=f"{literal(name)} (published: {molecule})" if stands_in else molecule, xlabel="batch size")
        axes.set_xlim(0.7, 1500)
    for axes in panels:
        log_axes(axes)
    panels[0].set_ylabel("milliseconds per inference")
    lines = {line.get_label(): line for axes in panels for line in axes.get_lines()}
    figure.legend(handles=list(lines.values()), loc="outside upper center", ncols=4)


def draw_measured_times(axes: Axes, timings: Timings) -> None:
    pairs = paired_milliseconds(timings)
    for side, (when, contender) in enumerate(CONTENDERS.items()):
        axes.plot(
            list(pairs),
            [pair[side] for pair in pairs.values()],
            "o-",
            markersize=9 if when == "before" else 4,  # so that both show where they coincide
            color=color_of(contender),
            label=f"measured, {when} ({contender})",
        )


def batch_table(names: Iterable[str], times: Mapping[str, Timings], caption: str) -> Table:
    """The numbers that `draw_batch_times` draws. What was not measured here is left blank."""
    columns: dict[str, dict[int, tuple[float | None, ...]]] = {}
    for name, (molecule, theirs) in zip(names, published.MILLISECONDS.items(), strict=True):
        if name in times:
            columns[f"{name} here"] = {**paired_milliseconds(times[name])}
        padded = itertools.zip_longest(published.BATCH_SIZES, theirs["before"], theirs["after"])
        columns[f"{molecule} published"] = {size: (before, after) for size, before, after in padded}
    rows = [
        [size, *(before_and_after(column.get(size, ())) for column in columns.values())]
        for size in published.BATCH_SIZES
    ]
    return Table(["batch", *columns], rows, caption)


def before_and_after(pair: tuple[float | None, ...]) -> str:
    return " / ".join("–" if value is None else f"{value:,.1f}" for value in pair)


def draw_search_times(timings: Timings, xlabel: str) -> None:
    """Milliseconds against size, on which a quadratic search is twice as steep as a linear one."""
    axes = plt.subplots()[1]
    for name in timings.names:
        ran = [measurement for measurement in timings.series(name) if measurement.status == "ok"]
        sizes = [measurement.size for measurement in ran]
        low, high = 1e3 * np.reshape([measurement.quartiles for measurement in ran], (-1, 2)).T
        color = color_of(name) if name in CONTENDERS.values() else "black"
        axes.plot(sizes, [1e3 * measurement.median for measurement in ran], "o-", color=color, label=literal(name))
        axes.fill_between(sizes, low, high, color=color, alpha=0.15, linewidth=0)
    axes.set(xlabel=literal(xlabel), ylabel="milliseconds")
    log_axes(axes)
    axes.legend(loc="upper left")


def draw_drift(drifts: Mapping[str, torch.Tensor]) -> None:
    """`drifts` has the exact list first, and then the capped one."""
    axes = plt.subplots()[1]
    for (name, drift), color in zip(drifts.items(), (BLUE, ORANGE), strict=True):
        axes.plot(100 * drift, color=color, label=literal(name))
    axes.set(xlabel="step", ylabel="change in total energy (%)")
    axes.legend()
