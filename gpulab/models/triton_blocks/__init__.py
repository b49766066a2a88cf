"""MeshGraphNet's `backend="triton"`: which blocks and calls its kernels serve, and how they get an MLP's weights."""

from typing import Any

import torch
from torch import nn

from gpulab.layers.layer_norm import HALVES, LayerNorm
from gpulab.layers.torch_internals import has_hooks, in_forward_mode, in_func_transform
from gpulab.models.precision import is_plain, product_dtype
from gpulab.models.triton_blocks import ops
from gpulab.models.triton_blocks.launches import kernels_for, refusal
from gpulab.models.triton_blocks.ops import SortedEdges

WIDTHS = (32, 64, 128)


def mlp_obstacle(mlp: Any) -> str | None:
    """Why the kernels would not compute what calling `mlp` does. They read its weights, and call none of its parts."""
    if any(has_hooks(part) for part in mlp.modules()):
        return "its kernels would skip the hooks on a block's MLP or its layers. Remove them"
    if not is_plain(mlp, nn.Sequential) or len(mlp) != 6:
        return "a block's MLP must be three linear layers, two activations and a norm. Put those back"
    first, activation, second, other_activation, third, norm = mlp
    for layer in (first, second, third):
        if not is_plain(layer, nn.Linear) or layer.bias is None:
            return f"its kernels know only nn.Linear with a bias, got {layer}. Merge any adapter into the weights"
    if not any(is_plain(activation, kind) and is_plain(other_activation, kind) for kind in (nn.ReLU, nn.SiLU)):
        return f"its kernels know two ReLUs or two SiLUs, got {activation} and {other_activation}. Use those"
    is_ours = is_plain(norm, LayerNorm) and norm.backend != "transformer_engine"
    if not (is_ours or is_plain(norm, nn.LayerNorm)) or norm.weight is None or norm.bias is None:
        return f"its kernels have their own LayerNorm, with a weight and a bias, got {norm}. Use the default norm"
    width = first.out_features
    if width not in WIDTHS:
        return f"its kernels serve the widths {WIDTHS}, got {width}. Use one of those"
    if any(layer.weight.shape != (width, width) for layer in (second, third)) or norm.weight.shape != (width,):
        return f"all layers of a block's MLP must have one width, {width}. Put those back"
    return None


def check_call(device: torch.device) -> None:
    if in_func_transform() or in_forward_mode():
        raise refusal("it supports neither torch.func nor forward-mode derivatives. Use torch.autograd.grad")
    if torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():
        raise refusal("a TorchScript or ONNX file cannot hold its kernels. Use torch.compile")
    if not torch.compiler.is_compiling():  # each launch asks again
        kernels_for(device)


def check_mlp(mlp: nn.Sequential, inputs: int, width: int) -> torch.dtype:
    """The dtype of its products, if the kernels can run it on so many rows of `width`, joined end to end."""
    if obstacle := mlp_obstacle(mlp):
        raise refusal(obstacle)
    weight: Any = mlp[0].weight
    if weight.shape != (width, inputs * width):
        raise refusal(f"a block's weight of shape {tuple(weight.shape)} does not fit rows of {width}. Use one width")
    if (dtype := product_dtype(weight)) not in (torch.float32, *HALVES):
        raise refusal(f"it has no kernels for {dtype}. Cast the model to float32")
    return dtype


def starts_of(ends: torch.Tensor, nodes: int) -> torch.Tensor:
    """`bincount` would make the host wait."""
    degrees = ends.new_zeros(nodes).scatter_add(0, ends, torch.ones_like(ends))
    return nn.functional.pad(degrees.cumsum(0), (1, 0))


def sort_edges(edge_index: torch.Tensor, nodes: int) -> tuple[torch.Tensor, SortedEdges]:
    """The order that sorts the edges by destination, and the edges in that order. A stable sort keeps it repeatable."""
    destination, order = edge_index[1].sort(stable=True)
    source = edge_index[0][order]
    by_source = source.argsort(stable=True)
    return order, SortedEdges(source, destination, starts_of(destination, nodes), by_source, starts_of(source, nodes))


def weights_of(mlp: Any, own_part: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernels' `matrices` and `vectors`. The rows to update are this part of the first layer's input."""
    first, _, second, _, third, norm = mlp
    parts = list(first.weight.split(first.out_features, 1))
    own = parts.pop(own_part)
    matrices = torch.stack([own, second.weight, third.weight, *parts])
    vectors = torch.stack([first.bias, second.bias, third.bias, norm.weight, norm.bias])
    return matrices.to(dtype), vectors.float()


def update_edges(
    mlp: Any, x: torch.Tensor, e: torch.Tensor, edges: SortedEdges, crowded: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new `e`, and its sum by destination. That is made in float32, and stays so if float16 might overflow."""
    dtype = check_mlp(mlp, 3, x.shape[1])
    settings = mlp[5].eps, isinstance(mlp[1], nn.SiLU), crowded and dtype == torch.float16
    return ops.update_edges(e, x, *weights_of(mlp, 0, dtype), list(edges), *settings)


def update_nodes(mlp: Any, x: torch.Tensor, incoming: torch.Tensor, may_overflow: bool) -> torch.Tensor:
    """Rows that may overflow float16 are multiplied in TF32, which has its precision and the range of float32."""
    dtype = check_mlp(mlp, 2, x.shape[1])
    if may_overflow:
        dtype = torch.float32
    settings = mlp[5].eps, isinstance(mlp[1], nn.SiLU), may_overflow
    return ops.update_nodes(x, incoming.to(dtype), *weights_of(mlp, 1, dtype), *settings)
