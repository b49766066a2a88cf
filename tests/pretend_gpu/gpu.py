"""The pretended GPU itself: which tensors are on it, and what it is doing.

The project's code sees those tensors on `cuda:0`. Libraries see them on the CPU, and so can compute with them.
"""

import contextlib
import functools
import sys
import threading
import weakref
from pathlib import Path
from types import SimpleNamespace

import torch
import warp

DEVICE = torch.device("cuda", 0)
GPU, HOST = "cuda:0", "cpu"  # a tensor that a library made from nothing has neither place, and may mix with both
LIBRARY_FOLDERS = sys.prefix, sys.base_prefix, str(Path(warp.__file__).parents[1]), str(Path(__file__).parent)
ACTING_FOR_US = "torch/nn/modules/module.py", "torch/testing/_comparison.py"


class Stream:
    def synchronize(self):
        wait("synchronize")


DEFAULT_STREAM = Stream()


class State(threading.local):
    """What a thread is doing."""

    stream = DEFAULT_STREAM
    launches = None  # while a graph is being captured: a function to repeat each of its launches
    pool = None  # while a graph or its warm-up runs: the storages that it made
    destination = None  # where the op that is running must put its result, if its caller said so
    compiled = False


state = State()
memory = SimpleNamespace(allocated=0, peak=0)


@contextlib.contextmanager
def changed(**values):
    before = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(before)


@functools.cache
def is_ours(file):
    return not file.startswith(LIBRARY_FOLDERS) or file.endswith(ACTING_FOR_US)


def called_by_us():
    """Whether the function that asks this was called by the project's code."""
    return is_ours(sys._getframe(2).f_code.co_filename)


def is_cuda(device):
    if not isinstance(device, (str, torch.device)) or torch.device(device).type != "cuda":
        return False
    if torch.device(device).index:
        raise RuntimeError(f"invalid device ordinal: there is one pretended GPU, got {device}")
    return True


def storage_of(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    has_memory = type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
    return tensor.untyped_storage() if has_memory and not tensor.is_meta else None


def place_of(tensor):
    return getattr(storage_of(tensor), "place", None)


def allocate(size):
    memory.allocated += size
    memory.peak = max(memory.peak, memory.allocated)


def put(storage, place):
    """Mark new memory. The mark is on the storage, so that every view has it."""
    if storage is not None and place and not hasattr(storage, "place"):
        storage.place = place
        if place == GPU:
            allocate(storage.nbytes())
            weakref.finalize(storage, allocate, -storage.nbytes())
            if state.pool is not None:
                state.pool.add(storage)
    return storage


def wait(cause):
    if state.launches is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing: {cause} makes the host wait")


def launched(again):
    if state.launches is not None:
        state.launches.append(again)
