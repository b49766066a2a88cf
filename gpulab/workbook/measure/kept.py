"""The memory that autograd keeps for a backward pass."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def kept_storages() -> Iterator[set[torch.UntypedStorage]]:
    """A set that gets the storage of each tensor that is saved inside it. Several tensors may share one."""
    storages = set()

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storages.add(tensor.untyped_storage())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        yield storages
