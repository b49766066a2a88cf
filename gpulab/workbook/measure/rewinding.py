"""Undo what a call did to the random generators and to a model, so that the next one starts from the same place."""

import contextlib
import gc
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpulab.layers.torch_internals import hidden_from_compiler


def saved_generators() -> Callable[[], None]:
    """Returns the function that puts them back."""
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        torch.cuda.set_rng_state_all(gpus)

    return restore


class Contents:
    """What tensors, dicts and lists held. It goes back in place, since compiled code and CUDA graphs refer to them."""

    def __init__(self) -> None:
        self.saved: dict[int, tuple[Any, Any]] = {}

    def save(self, value: Any) -> None:
        if id(value) in self.saved:  # it may have changed since
            return
        if isinstance(value, torch.Tensor):
            self.saved[id(value)] = value, value.detach().clone()
        elif isinstance(value, dict | list):
            self.saved[id(value)] = value, value.copy()
            for part in value.values() if isinstance(value, dict) else value:
                self.save(part)

    def weights(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each saved tensor that is trained, with what it held."""
        return [(value, old) for value, old in self.saved.values() if getattr(value, "requires_grad", False)]

    @torch.inference_mode()  # in which any tensor may be written to
    def restore(self) -> None:
        for value, old in self.saved.values():
            if isinstance(value, dict):
                value.clear()
                value.update(old)
            elif isinstance(value, list):
                value[:] = old
            elif value.is_sparse or not torch.equal(value, old):  # a needless write would spoil a pending backward pass
                if value.shape != old.shape:
                    value.resize_(old.shape)
                value.copy_(old)


def every(kind: type) -> list[Any]:
    """All that exist. A hook could tell which modules run, but `torch.compile` would trace it, or refuse it."""
    return [value for value in gc.get_objects() if issubclass(type(value), kind)]


def saved_buffers(contents: Contents) -> Callable[[], None]:
    """Returns the function that gives each module its own buffers again, since `forward` may assign new ones."""
    attributes = []
    for module in every(nn.Module):
        if not hasattr(module, "training"):  # its __init__ has failed
            continue
        buffers = {
            name: buffer
            for name, buffer in module.named_buffers(recurse=False)
            if type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_meta
        }
        if buffers:
            contents.save(buffers)
            # Numbers such as a cache's length must stay in step with the buffers.
            numbers = {name: value for name, value in vars(module).items() if isinstance(value, int | float)}
            numbers.pop("training", None)  # or only the modules with buffers would change their mode
            attributes += [(module, name, value) for name, value in (buffers | numbers).items()]

    def restore() -> None:
        for module, name, value in attributes:
            if getattr(module, name, None) is not value:
                setattr(module, name, value)

    return restore


class Start(NamedTuple):
    """The place that each call starts from."""

    rewind: Callable[[], None]
    contents: Contents

    def update_size(self) -> float:
        """How far the optimizers have moved all their weights since, as a Euclidean distance."""
        return math.hypot(
            *(float((weight.detach() - old).abs().double().norm()) for weight, old in self.contents.weights())
        )

    def gradients(self) -> list[torch.Tensor]:
        return [weight.grad for weight, _ in self.contents.weights() if weight.is_leaf and weight.grad is not None]


@contextlib.contextmanager
def rewinding() -> Iterator[Start]:
    """It rewinds at the end too. An optimizer is noticed when it first steps."""
    contents = Contents()
    restore_generators, restore_buffers = saved_generators(), saved_buffers(contents)
    for scheduler in every(LRScheduler):
        contents.save(vars(scheduler))
        if hasattr(scheduler, "optimizer"):  # it may set the rate before the optimizer steps
            contents.save(scheduler.optimizer.param_groups)

    @hidden_from_compiler
    def remember(optimizer: Optimizer, *_: object) -> None:
        contents.save(optimizer.param_groups)  # with the weights
        contents.save(optimizer.state)

    def rewind() -> None:
        restore_generators()
        restore_buffers()
        contents.restore()

    with register_optimizer_step_pre_hook(remember):
        try:
            yield Start(rewind, contents)
        finally:
            rewind()
