"""Long sums in half precision: a running total stalls at 256 times its terms in bfloat16, and overflows in float16."""

from typing import TypeGuard, TypeVar

import torch
from torch import nn

from gpulab.layers.layer_norm import HALVES
from gpulab.layers.layer_norm.backends import without_autocast
from gpulab.layers.torch_internals import has_hooks, with_weights

LARGEST_SCALED = 16  # which leaves the layers room to grow a value four thousand times
Kind = TypeVar("Kind", bound=nn.Module)


def product_dtype(weight: torch.Tensor) -> torch.dtype:
    """The dtype in which a linear layer with this weight works."""
    kind = weight.device.type
    if weight.dtype != torch.float64 and not weight.is_meta and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return weight.dtype


def safe_terms(dtype: torch.dtype) -> int:
    """How many terms a running total may take, each to within a sixteenth: 16 in bfloat16, 128 in float16."""
    return round(1 / (8 * torch.finfo(dtype).eps))


def safe_piece_size(wanted: int, rows: int, dtype: torch.dtype) -> int:
    """Autograd adds up the pieces' gradients of a weight in `dtype`, so there must not be too many pieces."""
    return max(wanted, -(-rows // safe_terms(dtype)))


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor


def in_float32(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    with without_autocast(x):
        if not any(weight.dtype in HALVES for weight in module.parameters()):
            return module(x)
        if torch.compiler.is_dynamo_compiling():  # torch 2.10 cannot trace the making of a stand-in
            tensors = dict(module.named_parameters()) | dict(module.named_buffers())
            return torch.func.functional_call(module, {name: widened(tensor) for name, tensor in tensors.items()}, x)
        return with_weights(module, widened)(x)


def is_plain(module: nn.Module, kind: type[Kind]) -> TypeGuard[Kind]:
    """Whether calling it does only what that kind of module does, so that its work can be done in another way."""
    return not has_hooks(module) and type(module).forward is kind.forward and "forward" not in module.__dict__


def with_scaled_rows(mlp: nn.Sequential, x: torch.Tensor) -> torch.Tensor:
    """An MLP on float32 rows that may be too large for float16, with its matrix products in float16 all the same.

    A product is linear, so each row can be shrunk before it, and stretched again after it.
    """
    if not is_plain(mlp, nn.Sequential):
        return in_float32(mlp, x)
    scales = (x.detach().abs().amax(1, keepdim=True) / LARGEST_SCALED).clamp(min=1)
    for layer in mlp:
        if is_plain(layer, nn.Linear) and layer.bias is not None:
            x = nn.functional.linear((x / scales).half(), layer.weight.half()) * scales + layer.bias
        else:
            x = in_float32(layer, x)
    return x
