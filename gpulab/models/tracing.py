"""When the models must keep to plain torch, and how they check values that they cannot read."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from gpulab.layers.layer_norm import in_forward_mode, is_transformed


def is_traced() -> bool:
    """The compiler, a tracer, `torch.func` or forward mode is watching: read no value, and use no backward of ours."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return torch._C._are_functorch_transforms_active() or in_forward_mode()


def as_in_the_forward_pass(module: nn.Module, *inputs: Any) -> contextlib.AbstractContextManager[Any]:
    """`vmap` over `torch.autograd.grad` makes a checkpoint run a call again inside a transform that does not follow
    any of its tensors. Hiding that transform keeps the call on the path that it took before."""
    if torch.compiler.is_compiling() or not torch._C._are_functorch_transforms_active():
        return contextlib.nullcontext()
    in_backward_pass = torch._C._current_graph_task_id() != -1
    tensors = [value for value in (*inputs, *module.parameters(), *module.buffers()) if isinstance(value, torch.Tensor)]
    if in_backward_pass and not is_transformed(*tensors):
        return temporarily_clear_interpreter_stack()
    return contextlib.nullcontext()


def is_captured(tensor: torch.Tensor) -> bool:
    """A CUDA graph is recording the work on this tensor's device, so no value can be read."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def require(holds: torch.Tensor, message: str) -> None:
    """Raises unless all of `holds` is true. Where the host cannot look, the device does, as for a bad index."""
    if not torch.compiler.is_compiling():
        holds = torch.func.debug_unwrap(holds)  # `vmap` cannot assert, so look at its whole batch
    elif torch._C._are_functorch_transforms_active():
        return
    if is_traced() or not holds.is_cpu:
        torch._assert_async(holds.all(), message)
    elif not holds.numpy().all():  # through torch, a profile would count a host wait that a GPU does not have
        raise ValueError(message)


def within_range(name: str, indices: torch.Tensor, size: int) -> torch.Tensor:
    """For indices that cannot be read. `torch.jit.trace` and ONNX drop assertions, and would count -1 from the end.
    So a bad index also becomes `size`, which no gather accepts."""
    inside = (indices >= 0) & (indices < size)
    require(inside, f"{name} holds an index that is negative or too large")
    return indices.where(inside, size)
