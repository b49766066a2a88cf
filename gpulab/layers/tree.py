"""Only for readers' copies of release 0.1.0's ball query lesson. The tree itself is in `search/tree.py`."""

from types import SimpleNamespace

import torch

from gpulab.layers.search.tree import curve_order


def build_tree(points: torch.Tensor, batch: None) -> SimpleNamespace:
    """That lesson draws the `order` of one cloud."""
    return SimpleNamespace(order=curve_order(points))
