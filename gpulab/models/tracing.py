"""When the models must keep to plain torch, and how they check values that they cannot read."""

import contextlib

import torch
from torch import nn

from gpulab.layers.torch_internals import (
    assert_on_device,
    hide_func_transforms,
    in_backward_pass,
    in_forward_mode,
    in_func_transform,
    is_transformed,
)


def is_traced() -> bool:
    """The compiler, a tracer, `torch.func` or forward mode is watching: read no value, and use no backward of ours."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or in_func_transform() or in_forward_mode()


def as_in_the_forward_pass(module: nn.Module, *inputs: object) -> contextlib.AbstractContextManager[object]:
    """`vmap` over `torch.autograd.grad` makes a checkpoint run a call again inside a transform that does not follow
    any of its tensors. Hiding that transform keeps the call on the path that it took before."""
    if torch.compiler.is_compiling() or not (in_func_transform() and in_backward_pass()):
        return contextlib.nullcontext()
    tensors = [value for value in (*inputs, *module.parameters(), *module.buffers()) if isinstance(value, torch.Tensor)]
    return contextlib.nullcontext() if is_transformed(*tensors) else hide_func_transforms()


def require(holds: torch.Tensor, message: str) -> None:
    """Raises unless all of `holds` is true. Where the host cannot look, the device does, as for a bad index."""
    if not torch.compiler.is_compiling():
        holds = torch.func.debug_unwrap(holds)  # `vmap` cannot assert, so look at its whole batch
    elif in_func_transform():
        return
    if is_traced() or not holds.is_cpu:
        assert_on_device(holds.all(), message)
    elif not holds.numpy().all():  # through torch, a profile would count a host wait that a GPU does not have
        raise ValueError(message)


def within_range(name: str, indices: torch.Tensor, size: int) -> torch.Tensor:
    """For indices that cannot be read. `torch.jit.trace` and ONNX drop assertions, and would count -1 from the end.
    So a bad index also becomes `size`, which no gather accepts."""
    inside = (indices >= 0) & (indices < size)
    require(inside, f"{name} holds an index that is negative or too large")
    return indices.where(inside, size)
