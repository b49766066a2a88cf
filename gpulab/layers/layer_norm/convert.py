"""Give the norms of an existing model our back ends."""

from typing import TypeVar, cast

import torch

from gpulab.layers.layer_norm import LayerNorm, class_with_backends
from gpulab.layers.layer_norm.backends import check_backend

__all__ = ["replace_layer_norms"]

Model = TypeVar("Model", bound=torch.nn.Module)


def replace_layer_norms(model: Model, backend: str = "auto") -> Model:
    """Give every `nn.LayerNorm` in `model` our back ends, in place, and return the model.

    Each module only changes its class, so its parameters, hooks and place in an optimizer stay.
    Modules with their own `forward`, or with a parametrization, are left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    check_backend(backend)
    for module in model.modules():
        forward = getattr(module.forward, "__func__", None)
        if forward is torch.nn.LayerNorm.forward and not torch.nn.utils.parametrize.is_parametrized(module):
            module.__class__ = class_with_backends(cast(type, type(module)))
        elif forward is not LayerNorm.forward:
            continue
        vars(module)["backend"] = backend
    return model
