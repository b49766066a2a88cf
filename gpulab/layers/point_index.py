"""Points that are searched again and again keep their structures, for as long as they stay where they are.

This belongs to the ball query, but pickles name the class by this file.
"""

import torch

from gpulab.layers.ball_query.build import check_lengths
from gpulab.layers.ball_query.keeper import Keeper, present
from gpulab.layers.ball_query.parse import parse_cloud
from gpulab.layers.torch_internals import holds_real_values


class PointIndex:
    """Stands in for `points`, `points_batch` and `points_lengths` in `ball_query`, `ball_pairs` and `BallQuery`.
    It gives the results of those tensors as they are at each search, but builds anew only when they have changed.

    It holds a copy of the points and its last eight structures, of 15 to 45 bytes a point each in float32: a grid for
    each radius, and a tree for each `max_points`. On CUDA it builds anew when the stream changes, and points that were
    made in inference mode cost a host wait. `torch.load` refuses an index by default, so save the points instead.
    """

    def __init__(
        self, points: torch.Tensor, batch: torch.Tensor | None = None, lengths: torch.Tensor | None = None
    ) -> None:
        parse_cloud("points", points, batch, lengths, prefix="")
        if lengths is not None and holds_real_values(lengths):
            check_lengths("lengths", lengths, points.shape[1])
        self._points, self._batch, self._lengths = points, batch, lengths
        # A torch op takes only tensors, so the keeper rides on one. That works in a compiled call too.
        self._handle = torch.empty(1, device=points.device)
        if holds_real_values(points, batch, lengths):
            vars(self._handle)["keeper"] = Keeper(present((points, batch, lengths)))

    def __reduce__(self) -> tuple[type, tuple[torch.Tensor | None, ...]]:
        return PointIndex, (self._points, self._batch, self._lengths)
