"""The kernels' uses as custom ops, which `torch.compile` and checkpointing take whole. Each keeps only its inputs.

`matrices` and `vectors` are an MLP's weights, as kernels.py lays them out.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import custom_op

from gpulab.models.triton_blocks import launches
from gpulab.models.triton_blocks.launches import Update, precision_for, refusal

Gradients = tuple[Tensor, Tensor, Tensor, Tensor]  # of an update's first four arguments


class SortedEdges(NamedTuple):
    """Edges in the order of their destinations. Node n's are those from `starts[n]` up to `starts[n + 1]`."""

    source: Tensor
    destination: Tensor
    starts: Tensor
    by_source: Tensor  # the order that would sort them by source
    source_starts: Tensor  # in that order


def edge_update(e: Tensor, x: Tensor, matrices: Tensor, vectors: Tensor, edges: SortedEdges) -> Update:
    """Each node is multiplied once as a source and once as a destination, and not once for each edge."""
    projected = matrices.new_empty(len(x), 2 * x.shape[1])
    torch.mm(x.to(matrices.dtype), matrices[3:].flatten(0, 1).T, out=projected)  # `out` keeps autocast away
    return Update(e.contiguous(), projected, edges.source, edges.destination, matrices, vectors)


@custom_op("gpulab::update_edges", mutates_args=())
def update_edges(
    e: Tensor, x: Tensor, matrices: Tensor, vectors: Tensor, graph: list[Tensor], eps: float, silu: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    """The new `e`, and its sum by destination, which is float32 if `wide`."""
    edges = SortedEdges(*graph)
    updated = launches.forward(edge_update(e, x, matrices, vectors, edges), eps, silu, precision_for(matrices.dtype))
    incoming = x.new_empty(x.shape, dtype=torch.float32 if wide else matrices.dtype)
    launches.sum_segments(updated, None, edges.starts, incoming)
    return updated, incoming


@custom_op("gpulab::update_edges_backward", mutates_args=())
def update_edges_backward(
    inputs: list[Tensor], graph: list[Tensor], grad_updated: Tensor, grad_incoming: Tensor, eps: float, silu: bool
) -> Gradients:
    e, x, matrices, vectors = inputs
    edges, precision = SortedEdges(*graph), precision_for(matrices.dtype)
    update = edge_update(e, x, matrices, vectors, edges)
    grad_e, grad_first, grad_matrices, grad_vectors = launches.backward(
        update, grad_updated.contiguous(), grad_incoming.contiguous(), eps, silu, precision
    )
    # The gradient of a gather is a sum over each node's edges.
    grad_projected = matrices.new_empty(len(x), 2 * x.shape[1])
    as_source, as_destination = grad_projected.chunk(2, 1)
    launches.sum_segments(grad_first, edges.by_source, edges.source_starts, as_source)
    launches.sum_segments(grad_first, None, edges.starts, as_destination)
    torch.mm(grad_projected.T, x.to(matrices.dtype), out=grad_matrices[3:].flatten(0, 1))
    grad_x = torch.mm(grad_projected, matrices[3:].flatten(0, 1), out=matrices.new_empty(x.shape))
    return grad_e, grad_x.to(x.dtype), grad_matrices, grad_vectors


@custom_op("gpulab::update_nodes", mutates_args=())
def update_nodes(
    x: Tensor, incoming: Tensor, matrices: Tensor, vectors: Tensor, eps: float, silu: bool, always_tf32: bool
) -> Tensor:
    """The new `x`. `incoming` has the dtype of `matrices`."""
    update = Update(x.contiguous(), incoming.contiguous(), None, None, matrices, vectors)
    return launches.forward(update, eps, silu, precision_for(matrices.dtype, always_tf32))


@custom_op("gpulab::update_nodes_backward", mutates_args=())
def update_nodes_backward(
    inputs: list[Tensor], grad_updated: Tensor, eps: float, silu: bool, always_tf32: bool
) -> Gradients:
    x, incoming, matrices, vectors = inputs
    update = Update(x.contiguous(), incoming.contiguous(), None, None, matrices, vectors)
    grad_incoming = incoming.new_empty(incoming.shape)
    grad_x, grad_first, grad_matrices, grad_vectors = launches.backward(
        update, grad_updated.contiguous(), grad_incoming, eps, silu, precision_for(matrices.dtype, always_tf32)
    )
    torch.mm(grad_first.T, incoming, out=grad_matrices[3])
    return grad_x, grad_incoming, grad_matrices, grad_vectors


@custom_op("gpulab::encode", mutates_args=())
def encode(products: Tensor, matrices: Tensor, vectors: Tensor, eps: float, silu: bool) -> Tensor:
    """The rest of an encoder, given the `products` of its inputs and its first weight."""
    update = Update(products.contiguous(), None, None, None, matrices, vectors)
    return launches.forward(update, eps, silu, precision_for(matrices.dtype))


@custom_op("gpulab::encode_backward", mutates_args=())
def encode_backward(inputs: list[Tensor], grad: Tensor, eps: float, silu: bool) -> tuple[Tensor, Tensor, Tensor]:
    products, matrices, vectors = inputs
    update = Update(products.contiguous(), None, None, None, matrices, vectors)
    return launches.backward(update, grad.contiguous(), None, eps, silu, precision_for(matrices.dtype))[1:]


# The compiler asks these for the shapes and dtypes of the results.


@update_edges.register_fake
def new_edges_and_sums(
    e: Tensor, x: Tensor, matrices: Tensor, vectors: Tensor, graph: list[Tensor], eps: float, silu: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    return e.new_empty(e.shape), x.new_empty(x.shape, dtype=torch.float32 if wide else matrices.dtype)


@update_nodes.register_fake
@encode.register_fake
def like_the_rows(rows: Tensor, *rest: object) -> Tensor:
    return rows.new_empty(rows.shape)


@update_edges_backward.register_fake
@update_nodes_backward.register_fake
@encode_backward.register_fake
def like_the_inputs(inputs: list[Tensor], *rest: object) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs)


# Autograd calls these.


def keep_edge_inputs(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    *tensors, graph, ctx.eps, ctx.silu, _ = inputs
    ctx.save_for_backward(*tensors, *graph)


def keep_node_inputs(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    *tensors, ctx.eps, ctx.silu, ctx.always_tf32 = inputs
    ctx.save_for_backward(*tensors)


def keep_encoder_inputs(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    *tensors, ctx.eps, ctx.silu = inputs
    ctx.save_for_backward(*tensors)


def kept_by(ctx: Any) -> list[Tensor]:
    if torch.is_grad_enabled():
        raise refusal("it has no second derivative. Leave out create_graph=True")
    return list(ctx.saved_tensors)


def edge_gradients(ctx: Any, grad_updated: Tensor, grad_incoming: Tensor) -> tuple[object, ...]:
    kept = kept_by(ctx)
    inputs, graph = kept[:4], kept[4:]
    grads = update_edges_backward(inputs, graph, grad_updated, grad_incoming, ctx.eps, ctx.silu)
    return *grads, [None] * len(graph), None, None, None


def node_gradients(ctx: Any, grad_updated: Tensor) -> tuple[object, ...]:
    return *update_nodes_backward(kept_by(ctx), grad_updated, ctx.eps, ctx.silu, ctx.always_tf32), None, None, None


def encoder_gradients(ctx: Any, grad: Tensor) -> tuple[object, ...]:
    return *encode_backward(kept_by(ctx), grad, ctx.eps, ctx.silu), None, None


encode.register_autograd(encoder_gradients, setup_context=keep_encoder_inputs)
update_edges.register_autograd(edge_gradients, setup_context=keep_edge_inputs)
update_nodes.register_autograd(node_gradients, setup_context=keep_node_inputs)
