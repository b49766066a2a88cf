"""How a `PointIndex` notices that its points have changed, without making a GPU wait if it can."""

from collections.abc import Iterable

import torch

from gpulab.layers.ball_query.build import Structures
from gpulab.layers.ball_query.parse import Cloud
from gpulab.layers.search.devices import current_stream, is_capturing, path_for
from gpulab.layers.torch_internals import assert_on_device, change_count

INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
CHANGED_UNSEEN = (
    "a PointIndex's tensor was changed through .data or by a kernel, such as a fused optimizer's. On CUDA, make a new "
    "index after that, or make it from a tensor that requires grad"
)


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Compared by its bits, a NaN in the padding equals itself."""
    return tensor.resolve_neg().view(INTEGER_OF_SIZE[tensor.itemsize])


def present(tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def change_counts(tensors: list[torch.Tensor]) -> list[int] | None:
    """torch counts each tensor's changes in place. It misses writes through `.data` or by a kernel, and so those of
    some optimizers. None means that the counts say nothing."""
    if any(tensor.requires_grad or tensor.is_inference() for tensor in tensors):
        return None
    return [change_count(tensor) for tensor in tensors]


class Keeper:
    """Keeps a copy of the last cloud that it was asked for, and its structures."""

    def __init__(self, own: list[torch.Tensor]) -> None:
        self.own, self.first_counts = own, change_counts(own)
        self.first_addresses = [tensor.data_ptr() for tensor in own]
        self.kept: tuple[object, Cloud, Structures] | None = None

    def is_untouched(self, tensors: list[torch.Tensor]) -> bool:
        """Whether these are the index's own, with no change counted since it was made."""
        same_counts = self.first_counts is not None and change_counts(self.own) == self.first_counts
        return same_counts and [tensor.data_ptr() for tensor in tensors] == self.first_addresses

    def still_equals(self, cloud: Cloud, copy: Cloud) -> bool:
        now, then, path = present(cloud), present(copy), path_for(cloud.coordinates.device)
        pairs = [(bits_of(tensor), bits_of(old)) for tensor, old in zip(now, then, strict=True)]
        if not (path.reading_waits and self.is_untouched(now)):
            return all(path.equal(bits, old_bits) for bits, old_bits in pairs)
        for bits, old_bits in pairs:  # points that are fixed should not make the host wait
            assert_on_device((bits == old_bits).all(), CHANGED_UNSEEN)
        return True

    def structures_for(self, cloud: Cloud) -> Structures:
        if is_capturing(cloud.coordinates.device):
            return Structures(cloud)  # a replay must follow the points too, and may come after we have dropped ours
        stream = current_stream(cloud.coordinates.device)  # no other waits for its builds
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
