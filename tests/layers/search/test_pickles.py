"""Modules that were saved whole. Version 1 lacks `loop`, `pad_index` and `PointIndex`, and both lack `on_overflow`."""

from pathlib import Path

import pytest
import torch

from gpulab import BallQuery, NeighborList, PointIndex

CORNERS = torch.eye(3)  # each is 1.41 from the others


@pytest.mark.parametrize("version", [1, 2])
def test_saved_modules_load_and_search(version):
    with torch.serialization.safe_globals([BallQuery, NeighborList, PointIndex]):
        saved = torch.load(Path(__file__).with_name(f"pickle_version_{version}.pt"), weights_only=True)
    points = CORNERS if version == 1 else saved["index"]
    assert isinstance(points, PointIndex) == (version == 2)
    assert saved["balls"](points, CORNERS).indices.tolist() == [[0, 1], [1, 0], [2, 0]]
    assert saved["neighbors"](CORNERS).edge_index.tolist() == [[0, 0, 1], [1, 2, 2]]
