"""Three ways to run one MeshGraphNet block on the same weights.

Each computes `e += edge_mlp([e, x_source, x_destination])` and the sum of the new `e` by destination.
A back end keeps the edges as a list of pieces, which for DGL and PyG has one entry.
"""

import functools
import importlib
import importlib.metadata
import os
import sys
import types
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.nn.functional import linear

Pieces = Sequence[torch.Tensor]
# Values in one piece of edges. A few such tensors should fit in a CPU's or a GPU's last cache.
PIECE_VALUES = {"cpu": 2**19, "cuda": 2**24}


@functools.cache
def import_dgl() -> Any:
    os.environ.setdefault("DGLBACKEND", "pytorch")  # or it prints, and writes a settings file
    try:
        if "dgl" not in sys.modules and importlib.metadata.version("dgl").startswith("2."):
            # Its sampling library loads only beside the torch that it was built for, and is not needed.
            sys.modules.setdefault("dgl.graphbolt", types.ModuleType("dgl.graphbolt"))
        return importlib.import_module("dgl")
    except Exception as error:
        remedy = "On Python 3.11: pip install dgl==1.1.3 packaging (3.12: dgl==2.1.0; 3.13 has no wheel)"
        raise RuntimeError(f"backend='dgl' cannot run: {type(error).__name__}: {error}. {remedy}") from error


def dgl_lacks_torchs_allocator(device: torch.device) -> bool:
    """DGL finds torch's caching allocator only beside the exact torch that it was built for, and is silent otherwise.

    On a GPU it then calls `cudaMalloc` and `cudaFree` in every block, and `cudaFree` makes the host wait.
    """
    return device.type == "cuda" and not import_dgl()._ffi.base.is_tensor_adaptor_enabled()


class Graph:
    """What the back ends share."""

    piece_size: int

    def __init__(self, edge_index: torch.Tensor, nodes: int, piece_size: int) -> None:
        self.degrees = count_edges(edge_index[1], nodes)

    def update_edges(self, mlp: nn.Sequential, x: torch.Tensor, pieces: Pieces) -> tuple[Pieces, torch.Tensor]:
        raise NotImplementedError


def count_edges(ends: torch.Tensor, nodes: int) -> torch.Tensor:
    """Like `bincount`, which would make the host wait."""
    return ends.new_zeros(nodes).scatter_add(0, ends, torch.ones_like(ends))


class DglGraph(Graph):
    def __init__(self, edge_index: torch.Tensor, nodes: int, piece_size: int) -> None:
        super().__init__(edge_index, nodes, piece_size)
        dgl = import_dgl()
        self.piece_size = max(1, edge_index.shape[1])
        try:
            self.graph = dgl.graph(tuple(edge_index), num_nodes=nodes)
        except dgl.DGLError as error:
            remedy = "PyPI's DGL is for the CPU only: see docs/gpu-setup.md"
            raise RuntimeError(f"backend='dgl' cannot run on {edge_index.device}. {remedy}") from error

    def update_edges(self, mlp: nn.Sequential, x: torch.Tensor, pieces: Pieces) -> tuple[Pieces, torch.Tensor]:
        def update(edges: Any) -> dict[str, torch.Tensor]:
            return {"e": edges.data["e"] + mlp(torch.cat([edges.data["e"], edges.src["x"], edges.dst["x"]], 1))}

        functions = import_dgl().function
        with self.graph.local_scope():
            self.graph.ndata["x"], self.graph.edata["e"] = x, pieces[0]
            self.graph.apply_edges(update)
            e = self.graph.edata["e"]
            if len(e) == 0:  # DGL sends no messages, and so leaves no sum
                return [e], x.new_zeros(x.shape) + e.sum()
            # It has no half-precision sum on the CPU, and casts by itself under CUDA's autocast.
            self.graph.edata["e"] = e if e.is_cuda else e.to(torch.promote_types(e.dtype, torch.float32))
            self.graph.update_all(functions.copy_e("e", "message"), functions.sum("message", "sum"))
            return [e], self.graph.ndata["sum"].to(e.dtype)


@functools.cache
def pyg_layer() -> Any:
    try:
        from torch_geometric.nn import MessagePassing
    except ImportError as error:
        raise RuntimeError(f"backend='pyg' cannot run: {error}. Run pip install torch-geometric") from error

    class EdgeUpdate(MessagePassing):
        def forward(self, edge_index: torch.Tensor, x: torch.Tensor, e: torch.Tensor, mlp: Any) -> Any:
            e = self.edge_updater(edge_index, x=x, e=e, mlp=mlp)
            return [e], self.propagate(edge_index, e=e, size=(len(x), len(x)))

        def edge_update(self, x_j: torch.Tensor, x_i: torch.Tensor, e: torch.Tensor, mlp: Any) -> torch.Tensor:
            return e + mlp(torch.cat([e, x_j, x_i], 1))

        def message(self, e: torch.Tensor) -> torch.Tensor:
            return e

    return EdgeUpdate(aggr="sum")


class PygGraph(Graph):
    def __init__(self, edge_index: torch.Tensor, nodes: int, piece_size: int) -> None:
        super().__init__(edge_index, nodes, piece_size)
        self.edge_index, self.piece_size = edge_index, max(1, edge_index.shape[1])
        self.layer = pyg_layer()

    def update_edges(self, mlp: nn.Sequential, x: torch.Tensor, pieces: Pieces) -> tuple[Pieces, torch.Tensor]:
        return self.layer(self.edge_index, x, pieces[0], mlp)


class GatherEnds(torch.autograd.Function):
    """`table[source] + table[destination]` for one piece of edges, and `table` again for the next piece.

    Plain indexing would give every piece a zero-filled gradient the size of the table. Handing the
    table on means that one gradient comes back through all the pieces, and each adds its rows to it.
    """

    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, ends: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.save_for_backward(ends)
        ctx.shape = table.shape
        ctx.set_materialize_grads(False)
        return nn.functional.embedding_bag(ends, table.detach(), mode="sum"), table.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, None]:
        (ends,), (rows_grad, table_grad) = ctx.saved_tensors, grads
        if rows_grad is None:
            return table_grad, None
        table_grad = rows_grad.new_zeros(ctx.shape) if table_grad is None else table_grad
        return table_grad.index_add_(0, ends[:, 0], rows_grad).index_add_(0, ends[:, 1], rows_grad), None


class FusedGraph(Graph):
    def __init__(self, edge_index: torch.Tensor, nodes: int, piece_size: int) -> None:
        super().__init__(edge_index, nodes, piece_size)
        # Under the compiler one piece is better: it fuses the element-wise work by itself.
        self.piece_size = max(1, edge_index.shape[1] if torch.compiler.is_compiling() else piece_size)
        self.destinations = edge_index[1].split(self.piece_size)
        self.ends = torch.stack([2 * edge_index[0], 2 * edge_index[1] + 1], 1).split(self.piece_size)

    def update_edges(self, mlp: nn.Sequential, x: torch.Tensor, pieces: Pieces) -> tuple[Pieces, torch.Tensor]:
        first, *rest = cast(Any, mlp)
        if first._forward_hooks or first._forward_pre_hooks or type(first).forward is not nn.Linear.forward:
            raise RuntimeError("backend='fused' splits edge_mlp[0], so cannot run its hooks or adapters: use 'pyg'")
        edge_weight, source_weight, destination_weight = first.weight.chunk(3, 1)
        # W [e, x_s, x_d] = W_e e + W_s x_s + W_d x_d: project each node once, not once for each edge.
        bias = nn.functional.pad(first.bias, (x.shape[1], 0))
        table = linear(x, torch.cat([source_weight, destination_weight]), bias).view(-1, x.shape[1])
        edge_weight = edge_weight.to(table.dtype).contiguous()
        total, updated = pieces[0].new_zeros(x.shape), []
        for e, ends, destinations in zip(pieces, self.ends, self.destinations, strict=True):
            if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
                hidden = table[ends].sum(1, dtype=table.dtype)
            else:
                hidden, table = GatherEnds.apply(table, ends)
            hidden.addmm_(e.to(table.dtype), edge_weight.T)
            for layer in rest:
                hidden = layer(hidden)
            updated.append(e + hidden)
            total.index_add_(0, destinations, updated[-1])
        return updated, total


GRAPHS: dict[str, type[Graph]] = {"dgl": DglGraph, "pyg": PygGraph, "fused": FusedGraph}
