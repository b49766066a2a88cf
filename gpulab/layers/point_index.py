"""Points that are searched again and again keep their structures, for as long as they stay where they are."""

from typing import Any

import numpy as np
import torch

from gpulab.layers.clouds import Cloud, check_lengths, parse_cloud
from gpulab.layers.search.checks import holds_real_values
from gpulab.layers.search.launch import on_cuda_path
from gpulab.layers.structures import Structures

__all__ = ["PointIndex"]

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
CHANGED_UNSEEN = "a PointIndex's tensor was changed through .data or by a kernel. On CUDA, make a new index after that"


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Compared by its bits, a NaN in the padding equals itself."""
    return tensor.resolve_neg().view(INTEGER_OF_SIZE[tensor.itemsize])


class Snapshot:
    """A copy of a tensor, which can tell whether a tensor still equals it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.source, self.copy = tensor, tensor.clone()
        self.version = None if tensor.is_inference() else tensor._version  # torch's count of its changes in place

    def matches(self, tensor: torch.Tensor, learned: bool) -> bool:
        """The count is not enough: it misses writes through `.data` or NumPy, and those of a fused optimizer."""
        now, then = bits_of(tensor), bits_of(self.copy)
        if not on_cuda_path(tensor.device):
            return np.array_equal(now.numpy(), then.numpy())  # ten times as fast as torch.equal
        if learned or self.version is None or not tensor.is_set_to(self.source):
            return torch.equal(now, then)  # the host waits
        if self.source._version != self.version:
            return False
        torch._assert_async((now == then).all(), CHANGED_UNSEEN)
        return True


class Keeper:
    """Keeps the structures of the last cloud that it was asked for."""

    def __init__(self, points: torch.Tensor) -> None:
        self.points = points
        self.kept: tuple[Any, list[Snapshot], Structures] | None = None

    def structures_for(self, cloud: Cloud) -> Structures:
        device = cloud.coordinates.device
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return Structures(cloud)  # a replay must follow the points too, and may come after we have dropped ours
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None  # no other waits for its builds
        layout = stream, [None if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in cloud]
        tensors = [tensor for tensor in cloud if tensor is not None]
        if (kept := self.kept) and kept[0] == layout:
            pairs = zip(kept[1], tensors, strict=True)
            if all(snapshot.matches(tensor, self.points.requires_grad) for snapshot, tensor in pairs):
                return kept[2]
        self.kept = kept = None  # frees the old ones first
        snapshots = [None if tensor is None else Snapshot(tensor) for tensor in cloud]
        structures = Structures(Cloud._make(snapshot and snapshot.copy for snapshot in snapshots))
        self.kept = layout, [snapshot for snapshot in snapshots if snapshot], structures
        return structures


def structures_of(cloud: Cloud, handle: torch.Tensor | None) -> Structures:
    """`handle` is that of a `PointIndex`, if the cloud came in one."""
    keeper = getattr(handle, "keeper", None)
    return Structures(cloud) if keeper is None else keeper.structures_for(cloud)


class PointIndex:
    """Stands in for `points`, `points_batch` and `points_lengths` in `ball_query`, `ball_pairs` and `BallQuery`.
    It gives the results of those tensors as they are at each search, but builds anew only when they have changed."""

    def __init__(
        self, points: torch.Tensor, batch: torch.Tensor | None = None, lengths: torch.Tensor | None = None
    ) -> None:
        parse_cloud("points", points, batch, lengths, prefix="")
        if lengths is not None and holds_real_values(lengths):
            check_lengths("lengths", lengths, points.shape[1])
        self._points, self._batch, self._lengths = points, batch, lengths
        # A torch op takes only tensors, so the keeper rides on one. That works in a compiled call too.
        self._handle = torch.empty(1, device=points.device)
        if not torch.compiler.is_compiling():
            vars(self._handle)["keeper"] = Keeper(points)

    def __reduce__(self) -> tuple[Any, ...]:
        return PointIndex, (self._points, self._batch, self._lengths)
