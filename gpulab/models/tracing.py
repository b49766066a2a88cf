"""When the models must keep to plain torch."""

import torch

from gpulab.layers.layer_norm import in_forward_mode


def is_traced() -> bool:
    """The compiler, a tracer, `torch.func` or forward mode is watching: read no value, and use no backward of ours."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return torch._C._are_functorch_transforms_active() or in_forward_mode()
