"""The bytes that MeshGraphNet's forward and backward pass move under a GPU's float16 autocast, counted without a GPU.

The real model runs on fake tensors, which have a shape and a dtype but no values, so any size is cheap. Three things
are stood in for: the two ways in which a LayerNorm treats dtypes on a GPU, and DGL's own kernels.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from gpulab.benchmarks.compiling import compile_parts
from gpulab.layers.torch_internals import fake_tensors
from gpulab.models import MeshGraphNet
from gpulab.models.message_passing import GRAPHS, ONE_PIECE, Graph, Pieces, pyg_layer
from gpulab.workbook.measure.profiling import REST, first_match
from gpulab.workbook.measure.traffic import bytes_by_op

NODES, EDGES_A_NODE, LAYERS = 200_000, 6, 15  # the published size
KINDS = {  # an op belongs to the first kind whose pattern its name matches
    "LayerNorm": "layer_norm",
    "gather and scatter": "index|gather|scatter|embedding",
    "concatenation": "aten::cat",
    "matrix products": "mm_?$",
    "casts": "_to_copy",
    "additions and ReLU": "aten::add_?$|relu|threshold",
}


class Float32Norm(nn.LayerNorm):
    """What `nn.LayerNorm` does under a GPU's autocast. The CPU's autocast has no such rule."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.float())


class HalfNorm(nn.LayerNorm):
    """torch's kernel, given half precision and returning it."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.layer_norm(input, self.normalized_shape, self.weight.half(), self.bias.half(), self.eps)


class SumByNode(torch.autograd.Function):
    """DGL's two kernels as torch ops that touch the same rows. The edges must be sorted by destination.

    The forward one reads each edge once and writes each node once. The backward one is a gather.
    """

    @staticmethod
    def forward(ctx: Any, e: torch.Tensor, destination: torch.Tensor, degrees: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(destination)
        e.new_zeros(len(degrees), e.shape[1])  # DGL clears its result first
        edges, starts = torch.arange(len(e)), degrees.cumsum(0) - degrees
        return nn.functional.embedding_bag(edges, e.detach(), starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[torch.Tensor, None, None]:
        return grads[0].index_select(0, ctx.saved_tensors[0]), None, None


class DglInTorch(Graph):
    """DGL's block. The library itself takes no fake tensors, and has no float16 on the CPU."""

    def update_edges(self, mlp: nn.Sequential, x: torch.Tensor, pieces: Pieces) -> tuple[Pieces, torch.Tensor]:
        (e,), (source, destination) = pieces, self.edge_index
        e = e + mlp(torch.cat([e, x.index_select(0, source), x.index_select(0, destination)], 1))
        messages = e.half() if torch.is_autocast_enabled("cpu") else e  # as DGL casts under a GPU's autocast
        return [e], SumByNode.apply(messages, destination, self.degrees)


def by_kind(by_op: dict[str, int]) -> dict[str, int]:
    totals = dict.fromkeys([*KINDS, REST], 0)
    for op, moved in by_op.items():
        totals[first_match([op], KINDS) or REST] += moved
    return totals


def ring_edges(nodes: int) -> torch.Tensor:
    """Each node hears from the six after it. The ring is alike all round, so each node adds the same work."""
    destination = torch.arange(nodes).repeat_interleave(EDGES_A_NODE)
    steps = torch.arange(1, EDGES_A_NODE + 1).repeat(nodes)
    return torch.stack([(destination + steps) % nodes, destination])


def both_passes(backend: str, half_norm: bool, nodes: int, layers: int, compiler: Any = None) -> Callable[[], None]:
    """`compiler` is a back end for `torch.compile`."""
    model = MeshGraphNet(6, 3, 3, layers=layers, norm=HalfNorm if half_norm else Float32Norm)
    if backend == "triton":  # its kernels have a norm of their own, and refuse to skip the `forward` of another
        for mlp in (model.edge_encoder, *model.blocks.modules()):
            if isinstance(mlp, nn.Sequential):
                mlp[-1] = nn.LayerNorm(model.hidden)
    if compiler:
        compile_parts(model, backend=compiler)
    # Pieces would change only whether the bytes come from a cache, which a count does not know.
    graph = (DglInTorch if backend == "dgl" else GRAPHS[backend])(ring_edges(nodes), nodes, ONE_PIECE)
    node_features, edge_features = torch.zeros(nodes, 6), torch.zeros(EDGES_A_NODE * nodes, 3)
    target = torch.zeros(nodes, 3)

    def run() -> None:
        with torch.autocast("cpu", torch.float16):
            output = model._run(graph, node_features, edge_features)  # `forward` would read the edges' values
        nn.functional.mse_loss(output.float(), target).backward()

    return run


def without_values(backend: str) -> AbstractContextManager[object]:
    if backend == "pyg":
        pyg_layer()  # the import must not see fake tensors
    return fake_tensors()


def step_bytes(backend: str, half_norm: bool, nodes: int = NODES, layers: int = LAYERS) -> dict[str, int]:
    """Bytes by kind of op, without the optimizer's. `half_norm` says that LayerNorm returns float16, not float32."""
    with without_values(backend):
        return by_kind(bytes_by_op(both_passes(backend, half_norm, nodes, layers)))
