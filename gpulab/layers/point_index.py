"""Points that are searched again and again keep their structures, for as long as they stay where they are."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gpulab.layers.clouds import Cloud, check_lengths, parse_cloud
from gpulab.layers.search.checks import holds_real_values
from gpulab.layers.search.devices import on_cuda_path
from gpulab.layers.structures import Structures

__all__ = ["PointIndex"]

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
CHANGED_UNSEEN = (
    "a PointIndex's tensor was changed through .data or by a kernel, such as a fused optimizer's. On CUDA, make a new "
    "index after that, or make it from a tensor that requires grad"
)


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Compared by its bits, a NaN in the padding equals itself."""
    return tensor.resolve_neg().view(INTEGER_OF_SIZE[tensor.itemsize])


def has_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    if on_cuda_path(first.device):
        return torch.equal(bits_of(first), bits_of(second))  # the host waits
    return np.array_equal(bits_of(first).numpy(), bits_of(second).numpy())  # ten times as fast as torch on a CPU


def present(tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def change_counts(tensors: list[torch.Tensor]) -> list[int] | None:
    """torch counts each tensor's changes in place. It misses writes through `.data` or by a kernel, and so those of
    some optimizers. None means that the counts say nothing."""
    if any(tensor.requires_grad or tensor.is_inference() for tensor in tensors):
        return None
    return [tensor._version for tensor in tensors]


class Keeper:
    """Keeps a copy of the last cloud that it was asked for, and its structures."""

    def __init__(self, own: list[torch.Tensor]) -> None:
        self.own, self.first_counts = own, change_counts(own)
        self.first_addresses = [tensor.data_ptr() for tensor in own]
        self.kept: tuple[Any, Cloud, Structures] | None = None

    def is_untouched(self, tensors: list[torch.Tensor]) -> bool:
        """Whether these are the index's own, with no change counted since it was made."""
        same_counts = self.first_counts is not None and change_counts(self.own) == self.first_counts
        return same_counts and [tensor.data_ptr() for tensor in tensors] == self.first_addresses

    def still_equals(self, cloud: Cloud, copy: Cloud) -> bool:
        now, then = present(cloud), present(copy)
        if not (on_cuda_path(cloud.coordinates.device) and self.is_untouched(now)):
            return all(map(has_same_bits, now, then))
        for tensor, old in zip(now, then, strict=True):  # points that are fixed should not make the host wait
            torch._assert_async((bits_of(tensor) == bits_of(old)).all(), CHANGED_UNSEEN)
        return True

    def structures_for(self, cloud: Cloud) -> Structures:
        device = cloud.coordinates.device
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return Structures(cloud)  # a replay must follow the points too, and may come after we have dropped ours
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None  # no other waits for its builds
        layout = stream, [None if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in cloud]
        if (kept := self.kept) and kept[0] == layout and self.still_equals(cloud, kept[1]):
            return kept[2]
        self.kept = kept = None  # frees the old ones first
        copy = Cloud._make(None if tensor is None else tensor.clone() for tensor in cloud)
        self.kept = kept = layout, copy, Structures(copy)
        return kept[2]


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
        if holds_real_values(points, batch, lengths):
            vars(self._handle)["keeper"] = Keeper(present((points, batch, lengths)))

    def __reduce__(self) -> tuple[Any, ...]:
        return PointIndex, (self._points, self._batch, self._lengths)
