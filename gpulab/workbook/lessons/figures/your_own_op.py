"""The figures of lesson 9."""

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.patches import Rectangle

from gpulab.workbook.drawing.colors import COLORS

VOLTS = 14.4  # the potential of one elementary charge at a distance of 1 Å


def draw_potential(probes: torch.Tensor, potential: np.ndarray, atoms: torch.Tensor, charges: torch.Tensor) -> None:
    """`probes` is a square grid in the plane z = 0."""
    side = round(len(probes) ** 0.5)
    x, y, _ = probes.cpu().reshape(side, side, 3).unbind(2)
    volts = VOLTS * potential.reshape(side, side)
    limit = np.quantile(np.abs(volts), 0.995)
    figure, axes = plt.subplots(figsize=(7.5, 5))
    field = axes.pcolormesh(x, y, volts, cmap="RdBu_r", vmin=-limit, vmax=limit, shading="gouraud")
    figure.colorbar(field, label="potential (V)")
    near_plane = atoms[:, 2].abs() < 1
    for label, chosen, color, size in ("oxygen", charges < 0, "black", 28), ("hydrogen", charges > 0, "white", 14):
        drawn = atoms[near_plane & chosen].cpu()
        axes.scatter(drawn[:, 0], drawn[:, 1], s=size, color=color, edgecolor="black", label=label)
    axes.set(aspect=1, xlabel="x (Å)", ylabel="y (Å)")
    axes.grid(visible=False)
    axes.legend(loc="upper right", frameon=True)


def draw_terms(probes: int = 5, atoms: int = 7) -> None:
    """The table of terms, with the row that one probe affects and the column that one atom affects."""
    axes = plt.subplots(figsize=(8, 3.2))[1]
    for p, a in np.ndindex(probes, atoms):
        axes.add_patch(Rectangle((a - 0.45, p - 0.45), 0.9, 0.9, color="#E4E4E4"))
    row = axes.add_patch(Rectangle((-0.5, 0.5), atoms, 1, color=COLORS[0], alpha=0.5))
    column = axes.add_patch(Rectangle((3.5, -0.5), 1, probes, color=COLORS[1], alpha=0.5))
    labels = ["probe 1 is in these terms,\nall in output 1", "atom 4 is in these,\none in every output"]
    axes.legend([row, column], labels, loc="upper left", bbox_to_anchor=(1.02, 1))
    axes.set(xlim=(-0.6, atoms - 0.4), ylim=(probes - 0.4, -0.6), xlabel="atom a", ylabel="probe p", aspect=1)
    axes.set(xticks=range(atoms), yticks=range(probes))
    axes.grid(visible=False)
