"""The figures of lesson 7."""

import matplotlib.pyplot as plt
import torch

from gpulab.workbook.drawing.colors import COLORS
from gpulab.workbook.lessons.scans import CLASSES, UNLABELED


def draw_scan(points: torch.Tensor, labels: torch.Tensor) -> None:
    """From above and from the side, colored by class."""
    above, side = plt.subplots(1, 2, figsize=(9.5, 3.8), width_ratios=(1, 1.5))[1]
    kinds = [*enumerate(CLASSES), (UNLABELED, "no label")]
    for (label, name), color in zip(kinds, (COLORS[1], COLORS[0], COLORS[2], "#BBBBBB"), strict=True):
        x, y, z = points[labels == label].T
        above.scatter(x, y, s=6, color=color, linewidths=0)
        side.scatter(x, z, s=6, color=color, linewidths=0, label=name)
    above.set(title="From above", xlabel="x (m)", ylabel="y (m)", aspect="equal")
    side.set(title="From the side", xlabel="x (m)", ylabel="height (m)")
    side.legend(loc="upper left", bbox_to_anchor=(1.01, 1), markerscale=3)
