"""Made-up laser scans of land from the air, for lesson 7."""

from pathlib import Path

import numpy as np

CLASSES = ("ground", "roof", "tree")
UNLABELED = -1


def aerial_scan(count: int, seed: int) -> np.ndarray:
    """A row for each point: x, y and z in meters, and its class. A tenth of the points have none."""
    random = np.random.default_rng(seed)
    places = random.uniform(-25, 25, (count, 2))
    heights = np.sin(places[:, 0] / 9 + seed) + np.cos(places[:, 1] / 13)
    labels = np.zeros(count)
    for house in random.uniform(-20, 20, (4, 2)):
        offsets = np.abs(places - house)
        on_roof = (offsets < (6, 4)).all(1)
        heights[on_roof], labels[on_roof] = 9 - 0.7 * offsets[on_roof, 1], CLASSES.index("roof")
    for tree in random.uniform(-22, 22, (9, 2)):
        in_crown = (np.linalg.norm(places - tree, axis=1) < 3) & (labels == 0)
        heights[in_crown], labels[in_crown] = random.uniform(4, 11, in_crown.sum()), CLASSES.index("tree")
    labels[random.random(count) < 0.1] = UNLABELED
    return np.c_[places, heights, labels]


def write_scans(folder: str, scans: int, count: int) -> list[Path]:
    """As text, in which many data sets of point clouds come."""
    paths = [Path(folder, f"scan_{seed}.txt") for seed in range(scans)]
    for seed, path in enumerate(paths):
        np.savetxt(path, aerial_scan(count, seed))
    return paths
