"""Undo what a call did to the random generators and to the weights, so that the next one starts from the same place."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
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


@contextlib.contextmanager
def rewinding() -> Iterator[Callable[[], None]]:
    """Yields the function that rewinds, and calls it at the end too. An optimizer is noticed when it first steps."""
    restore_generators = saved_generators()
    states: dict[Optimizer, dict[str, Any]] = {}
    weights: dict[torch.Tensor, torch.Tensor] = {}

    @hidden_from_compiler
    def remember(optimizer: Optimizer, *_: object) -> None:
        if optimizer in states:
            return
        states[optimizer] = copy.deepcopy(optimizer.state_dict())
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight not in weights:  # another optimizer may have changed it already
                    weights[weight] = weight.detach().clone()

    def rewind() -> None:
        restore_generators()
        for optimizer, state in states.items():
            optimizer.load_state_dict(copy.deepcopy(state))
        for weight, values in weights.items():
            weight.detach().copy_(values)

    with register_optimizer_step_pre_hook(remember):
        try:
            yield rewind
        finally:
            rewind()
