"""The figures and the long table of lesson 4."""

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
from gpulab.workbook.drawing.plots import MARKERS, add_to_caption, literal, log_axes, show
from gpulab.workbook.measure.timing import Timings

BLUE, ORANGE, GREY = COLORS[0], COLORS[1], "#BBBBBB"
PUBLISHED_COLORS = {"before": "#882255", "after": "#44AA99"}
LAYER, STEP = "gpulab", "SchNet's step"  # the step includes the layer's search
Seconds = Mapping[str, float]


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
    """The two ways to find a neighbor in another image, on a made-up box in two dimensions."""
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


def draw_published_times() -> None:
    panels = plt.subplots(1, len(published.MILLISECONDS), figsize=(10, 3.4), sharex=True, sharey=True)[1]
    for axes, (molecule, times) in zip(panels, published.MILLISECONDS.items(), strict=True):
        for when, color in PUBLISHED_COLORS.items():
            sizes = published.BATCH_SIZES[: len(times[when])]
            axes.plot(sizes, times[when], "s--", markersize=4, color=color, label=when)
        axes.set(title=molecule, xlabel="batch size")
    for axes in panels:
        log_axes(axes)
    panels[0].set_ylabel("milliseconds per step")
    panels[0].legend(loc="upper left")
    show("Published by TorchMD-Net, from one GPU. A line ends where the next batch did not run.")


def draw_parts(timings: Mapping[str, Timings], predicted: Mapping[str, Seconds], gpu: str) -> None:
    """A row for each case, with a dot for each search and one for the model's whole step."""
    here, there = plt.subplots(1, 2, figsize=(11, 2.2 + 0.75 * len(timings)), sharey=True)[1]
    for row, (case, measured) in enumerate(timings.items()):
        for number, name in enumerate(measured.names):
            height = row + 0.17 * (number - (len(measured.names) - 1) / 2)
            style: dict[str, Any] = {"marker": MARKERS[number], "color": color_of(name, measured.names), "ls": ""}
            here.plot(1e3 * measured[name].median, height, label=None if row else name, **style)
            here.plot(1e3 * np.array(measured[name].quartiles), [height, height], color="black", linewidth=1)
            there.plot(1e3 * predicted[case][name], height, fillstyle="none", **style)
            if measured[name].status != "ok":
                add_to_caption(here, f"Not drawn ({measured[name].status}): {name} at {case}.")
    for axes, title in ((here, "Measured here"), (there, f"Predicted for the {gpu}")):
        axes.hlines(np.arange(1, len(timings)) - 0.5, 0, 1, GREY, transform=axes.get_yaxis_transform(), linewidth=0.8)
        axes.set(title=title, xlabel="milliseconds", ylim=(len(timings) - 0.5, -0.5))
        axes.grid(axis="y", visible=False)
        log_axes(axes, "x")
    here.set_yticks(range(len(timings)), map(literal, timings))
    here.figure.legend(loc="outside upper center", ncols=4)


def gain_table(
    timings: Mapping[str, Timings], predicted: Mapping[str, Seconds], gpu: str, theirs: Iterable[tuple[str, int]]
) -> Table:
    """`theirs` has the published molecule and batch size for each case."""
    medians = [{name: case[name].median for name in case.names} for case in timings.values()]
    rivals = [name for name in medians[0] if name not in (LAYER, STEP)]
    rows = [["step, published", "torch_cluster", *(written(published_gain(*case)) for case in theirs)]]
    for rival in rivals:
        rows.append(["search alone, measured", rival, *(search_gain(case, rival) for case in timings.values())])
    for label, cases in {"from its measured parts": medians, f"predicted for the {gpu}": predicted.values()}.items():
        for rival in rivals:
            rows.append([f"step, {label}", rival, *(step_gain(case, rival) for case in cases)])
    caption = "Above 1, the new search wins. It is a tie where the middle halves of the runs overlap."
    return Table(["gain of the", "over", *timings], rows, caption)


def written(gain: float) -> str:
    return "not timed" if np.isnan(gain) else f"{gain:.1f}x"


def search_gain(timings: Timings, rival: str) -> str:
    ours, other = timings[LAYER], timings[rival]
    is_tie = ours.status == other.status == "ok" and not ours.beats(other) and not other.beats(ours)
    return "tie" if is_tie else written(other.median / ours.median)


def step_gain(seconds: Seconds, rival: str) -> str:
    """How many times as long the step would take with `rival` in the place of the layer."""
    return written((seconds[STEP] - seconds[LAYER] + seconds[rival]) / seconds[STEP])


def published_gain(molecule: str, batch_size: int) -> float:
    times, place = published.MILLISECONDS[molecule], published.BATCH_SIZES.index(batch_size)
    return times["before"][place] / times["after"][place]


def draw_drift(drifts: Mapping[str, torch.Tensor]) -> None:
    """`drifts` has the exact list first, and then the capped one."""
    axes = plt.subplots()[1]
    for (name, drift), color in zip(drifts.items(), (BLUE, ORANGE), strict=True):
        axes.plot(100 * drift, color=color, label=literal(name))
    axes.set(xlabel="step", ylabel="change in total energy (%)")
    axes.legend()
