"""MeshGraphNet's `backend="triton"`: which blocks and calls its kernels serve, and how they get an MLP's weights."""

from typing import Any

import torch
from torch import nn

from gpulab.layers.layer_norm import HALVES, LayerNorm
from gpulab.layers.layer_norm.backends import without_autocast
from gpulab.layers.torch_internals import has_global_hooks, has_hooks, in_forward_mode, in_func_transform
from gpulab.models.precision import is_plain, product_dtype
from gpulab.models.triton_blocks import launches, ops
from gpulab.models.triton_blocks.launches import refusal
from gpulab.models.triton_blocks.ops import SortedEdges

WIDTHS = (32, 64, 128)


def mlp_obstacle(mlp: Any) -> str | None:
    """Why the kernels would not compute what calling `mlp` does. They read its weights, and call none of its parts."""
    if has_global_hooks() or any(has_hooks(part) for part in mlp.modules()):
        return "its kernels would skip the hooks on the blocks' MLPs and the edges' encoder. Remove them"
    if any(hasattr(part, "parametrizations") for part in mlp.modules()):
        return "its kernels take plain weights. Remove the parametrizations"
    if not is_plain(mlp, nn.Sequential) or len(mlp) != 6:
        return "each MLP must be three linear layers, two activations and a norm. Put those back"
    layers: list[Any] = list(mlp)
    first, activation, second, other_activation, third, norm = layers
    for layer in (first, second, third):
        if not is_plain(layer, nn.Linear) or layer.bias is None:
            return f"its kernels know only nn.Linear with a bias, got {layer}. Merge any adapter into the weights"
    if not any(is_plain(activation, kind) and is_plain(other_activation, kind) for kind in (nn.ReLU, nn.SiLU)):
        return f"its kernels know two ReLUs or two SiLUs, got {activation} and {other_activation}. Use those"
    is_ours = is_plain(norm, LayerNorm) and norm.backend != "transformer_engine"
    if not (is_ours or is_plain(norm, nn.LayerNorm)) or norm.weight is None or norm.bias is None:
        return f"its kernels have their own LayerNorm, with a weight and a bias, got {norm}. Use the default norm"
    width = len(first.weight)
    if width not in WIDTHS:
        return f"its kernels serve the widths {WIDTHS}, got {width}. Use one of those"
    if any(layer.weight.shape != (width, width) for layer in (second, third)) or norm.weight.shape != (width,):
        return f"all layers of an MLP must have one width, {width}. Put those back"
    return None


def check_call(device: torch.device) -> None:
    if in_func_transform() or in_forward_mode():
        raise refusal("it supports neither torch.func nor forward-mode derivatives. Use torch.autograd.grad")
    if torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():
        raise refusal("a TorchScript or ONNX file cannot hold its kernels. Use torch.compile")
    if not torch.compiler.is_compiling():  # each launch asks again
        launches.kernels_for(device)


def check_block(block: nn.Module) -> None:
    if has_hooks(block):
        raise refusal("it sorts the edges, so the hooks on a block would get them in another order. Remove those")


def check_layers(mlp: Any) -> None:
    if obstacle := mlp_obstacle(mlp):
        raise refusal(obstacle)


def check_mlp(mlp: Any) -> torch.dtype:
    """The dtype of its products, if the kernels can run it."""
    check_layers(mlp)
    if (dtype := product_dtype(mlp[0].weight)) not in (torch.float32, *HALVES):
        raise refusal(f"it has no kernels for {dtype}. Cast the model to float32")
    return dtype


def check_rows(mlp: Any, *joined: torch.Tensor) -> None:
    """A kernel would read past the end of rows that are too narrow."""
    width, inputs = mlp[0].weight.shape
    if inputs != len(joined) * width or any(rows.shape[1:] != (width,) for rows in joined):
        shapes = [tuple(rows.shape) for rows in joined]
        raise refusal(f"an MLP that starts with {mlp[0]} got the shapes {shapes}. Give the model one width")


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


def weights_of(mlp: Any, own: torch.Tensor, others: list[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    """The kernels' `matrices` and `vectors`. `own` and `others` are the parts of the first layer's weight."""
    first, _, second, _, third, norm = mlp
    with without_autocast(own):  # which cannot stack one kind of half precision under the other
        matrices = torch.stack([own, second.weight, third.weight, *others])
        vectors = torch.stack([first.bias, second.bias, third.bias, norm.weight, norm.bias])
    return [matrices.to(dtype), vectors.float()]


def settings_of(mlp: Any) -> tuple[float, bool]:
    """The ops' `eps` and `silu`."""
    return mlp[5].eps, isinstance(mlp[1], nn.SiLU)


def encode(mlp: Any, features: torch.Tensor) -> torch.Tensor:
    """The first product has too few inputs to fill a tile, so it is torch's."""
    dtype = check_mlp(mlp)
    products = nn.functional.linear(features, mlp[0].weight)
    unused = torch.zeros_like(mlp[2].weight)
    return ops.encode(products, *weights_of(mlp, unused, [], dtype), *settings_of(mlp))


def update_edges(
    mlp: Any, x: torch.Tensor, e: torch.Tensor, edges: SortedEdges, crowded: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new `e`, and its sum by destination. That is made in float32, and stays so if float16 might overflow."""
    dtype = check_mlp(mlp)
    check_rows(mlp, e, x, x)
    if e.shape[0] != edges.source.shape[0] or x.shape[0] != edges.starts.shape[0] - 1:
        raise refusal(f"a block got {x.shape[0]} nodes and {e.shape[0]} edges, unlike its graph. Keep every row")
    own, *others = mlp[0].weight.chunk(3, 1)
    wide = crowded and dtype == torch.float16
    return ops.update_edges(e, x, *weights_of(mlp, own, others, dtype), list(edges), *settings_of(mlp), wide)


def update_nodes(mlp: Any, x: torch.Tensor, incoming: torch.Tensor, may_overflow: bool) -> torch.Tensor:
    """Rows that may overflow float16 are multiplied in TF32, which has its precision and the range of float32."""
    dtype = check_mlp(mlp)
    check_rows(mlp, incoming, x)
    if may_overflow:
        dtype = torch.float32
    other, own = mlp[0].weight.chunk(2, 1)
    weights = weights_of(mlp, own, [other], dtype)
    return ops.update_nodes(x, incoming.to(dtype), *weights, *settings_of(mlp), may_overflow)
