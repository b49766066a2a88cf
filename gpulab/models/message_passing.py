"""Four ways to run one MeshGraphNet block on the same weights.

Each computes `e += edge_mlp([e, x_source, x_destination])` and the sum of the new `e` by destination.
A back end keeps the edges as a list of pieces, which for DGL, PyG and Triton has one entry.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, Self

import torch
from torch import nn
from torch.nn.functional import linear

from gpulab.layers.search.devices import is_capturing
from gpulab.layers.torch_internals import in_func_transform
from gpulab.models import triton_blocks
from gpulab.models.piecewise import GatherRows
from gpulab.models.precision import in_float32, is_plain, widened, with_scaled_rows
from gpulab.models.tracing import is_traced

Pieces = Sequence[torch.Tensor]
ONE_PIECE = 2**62  # a piece size
PIECE_VALUES = {  # in one piece of edges
    "cpu": 2**19,  # a few such tensors fit in the last cache
    "cuda": ONE_PIECE,  # each further piece would launch all of a block's kernels again
    "low_memory": 2**24,  # small pieces that outlive their neighbors would fragment the C heap
}
INSTALL_CUDA_DGL = (
    "pip install --no-deps --force-reinstall --no-index dgl -f https://data.dgl.ai/wheels/torch-2.4/cu124/repo.html"
)


@contextlib.contextmanager
def dgl_import_settings() -> Iterator[None]:
    """What DGL needs while it is imported, and no longer."""
    empty = ModuleType("dgl.graphbolt")
    # Version 2's sampling library loads only beside the torch that it was built for, and is not needed.
    if "dgl" not in sys.modules and importlib.metadata.version("dgl").startswith("2."):
        sys.modules.setdefault("dgl.graphbolt", empty)
    was_set = "DGLBACKEND" in os.environ
    os.environ.setdefault("DGLBACKEND", "pytorch")  # or it prints, and writes a settings file
    try:
        yield
    finally:
        if not was_set:
            del os.environ["DGLBACKEND"]
        parts = [vars(part) for name, part in sys.modules.copy().items() if name.split(".")[0] == "dgl" and part]
        for table in (sys.modules, *parts):  # those that imported it hold it too
            for name in [name for name, value in table.copy().items() if value is empty]:
                del table[name]


@functools.cache
def import_dgl() -> ModuleType:
    try:
        with dgl_import_settings():
            return importlib.import_module("dgl")
    except Exception as error:
        remedy = "On Python 3.11: pip install dgl==1.1.3 packaging (3.12: dgl==2.1.0 pandas; 3.13 has no wheel)"
        raise RuntimeError(f"backend='dgl' cannot run: {type(error).__name__}: {error}. {remedy}") from error


def dgl_lacks_torchs_allocator(device: torch.device) -> bool:
    """DGL finds torch's caching allocator only beside the exact torch that it was built for, and is silent otherwise.

    On a GPU it then calls `cudaMalloc` and `cudaFree` in every block, and `cudaFree` makes the host wait.
    """
    return device.type == "cuda" and not import_dgl()._ffi.base.is_tensor_adaptor_enabled()


class Graph:
    """What the back ends share.

    `crowded` says that a node may have too many edges for a sum in half precision. Sums over edges are then
    float32, and so is whatever is gathered, since a gather's gradient is such a sum.
    """

    def __init__(self, edge_index: torch.Tensor, nodes: int, piece_size: int, crowded: bool = False) -> None:
        self.edge_index, self.nodes, self.crowded = edge_index, nodes, crowded
        self.piece_size = max(1, piece_size)
        # `bincount` would make the host wait.
        self.degrees = edge_index.new_zeros(nodes).scatter_add(0, edge_index[1], torch.ones_like(edge_index[1]))

    def rebuilt(self, edge_index: torch.Tensor) -> Self:
        return type(self)(edge_index, self.nodes, self.piece_size, self.crowded)

    def split(self, rows: torch.Tensor) -> Pieces:
        return [rows] if self.piece_size == ONE_PIECE else rows.split(self.piece_size)

    def wide(self, tensor: torch.Tensor) -> torch.Tensor:
        return widened(tensor) if self.crowded else tensor

    def encode_edges(self, mlp: nn.Module, features: torch.Tensor) -> torch.Tensor:
        return mlp(features)

    def update_edges(self, mlp: nn.Sequential, x: torch.Tensor, pieces: Pieces) -> tuple[Pieces, torch.Tensor]:
        raise NotImplementedError

    def update_nodes(
        self, mlp: nn.Sequential, x: torch.Tensor, incoming: torch.Tensor, may_overflow: bool
    ) -> torch.Tensor:
        """`may_overflow` says that `incoming` may not fit in float16 until the norm has shrunk it."""
        if may_overflow:
            # float32 is more exact. But where edges cannot be counted, every mesh would lose its float16 products.
            run = with_scaled_rows if is_traced() or is_capturing(x.device) else in_float32
            return x + run(mlp, torch.cat([incoming, x], 1)).to(x.dtype)
        return x + mlp(torch.cat([incoming.to(x.dtype), x], 1))


class DglGraph(Graph):
    def __init__(self, edge_index: torch.Tensor, nodes: int, piece_size: int, crowded: bool = False) -> None:
        super().__init__(edge_index, nodes, ONE_PIECE, crowded)
        if in_func_transform():
            raise RuntimeError("backend='dgl' cannot run under torch.func. Use 'fused' or 'pyg'")
        dgl = import_dgl()
        try:
            self.graph = dgl.graph(tuple(edge_index), num_nodes=nodes)
            self.graph.edges()  # a build without CUDA takes CUDA indices, and fails only here
        except dgl.DGLError as error:
            remedy = f"PyPI's DGL is for the CPU only. Use backend='fused' or 'pyg', or run {INSTALL_CUDA_DGL}"
            raise RuntimeError(f"backend='dgl' cannot run on {edge_index.device}. {remedy}") from error

    def update_edges(self, mlp: nn.Sequential, x: torch.Tensor, pieces: Pieces) -> tuple[Pieces, torch.Tensor]:
        def update(edges: Any) -> dict[str, torch.Tensor]:
            e = edges.data["e"]
            return {"e": e + mlp(torch.cat([e, edges.src["x"].to(e.dtype), edges.dst["x"].to(e.dtype)], 1))}

        functions = import_dgl().function
        with self.graph.local_scope():
            self.graph.ndata["x"], self.graph.edata["e"] = self.wide(x), pieces[0]
            self.graph.apply_edges(update)
            e = self.graph.edata["e"]
            if len(e) == 0:  # DGL sends no messages, and so leaves no sum
                return [e], x.new_zeros(x.shape) + e.sum()
            # It has no half-precision sum on the CPU, and casts by itself under CUDA's autocast.
            self.graph.edata["e"] = self.wide(e) if e.is_cuda else widened(e)
            with torch.autocast(e.device.type, enabled=False) if self.crowded else contextlib.nullcontext():
                self.graph.update_all(functions.copy_e("e", "message"), functions.sum("message", "sum"))
            return [e], self.graph.ndata["sum"]


@functools.cache
def pyg_layer() -> nn.Module:
    try:
        from torch_geometric.nn import MessagePassing
    except ImportError as error:
        raise RuntimeError(f"backend='pyg' cannot run: {error}. Run pip install torch-geometric") from error

    class EdgeUpdate(MessagePassing):
        def forward(
            self, graph: Graph, x: torch.Tensor, e: torch.Tensor, mlp: nn.Module
        ) -> tuple[Pieces, torch.Tensor]:
            e = self.edge_updater(graph.edge_index, x=graph.wide(x), e=e, mlp=mlp)
            return [e], self.propagate(graph.edge_index, e=graph.wide(e), size=(graph.nodes, graph.nodes))

        def edge_update(self, x_j: torch.Tensor, x_i: torch.Tensor, e: torch.Tensor, mlp: nn.Module) -> torch.Tensor:
            return e + mlp(torch.cat([e, x_j.to(e.dtype), x_i.to(e.dtype)], 1))

        def message(self, e: torch.Tensor) -> torch.Tensor:
            return e

    return EdgeUpdate(aggr="sum")


class PygGraph(Graph):
    def __init__(self, edge_index: torch.Tensor, nodes: int, piece_size: int, crowded: bool = False) -> None:
        super().__init__(edge_index, nodes, ONE_PIECE, crowded)
        self.layer = pyg_layer()

    def update_edges(self, mlp: nn.Sequential, x: torch.Tensor, pieces: Pieces) -> tuple[Pieces, torch.Tensor]:
        return self.layer(self, x, pieces[0], mlp)


class FusedGraph(Graph):
    def __init__(self, edge_index: torch.Tensor, nodes: int, piece_size: int, crowded: bool = False) -> None:
        super().__init__(edge_index, nodes, piece_size, crowded)
        self.destinations = self.split(edge_index[1])
        self.ends = self.split(torch.stack([2 * edge_index[0], 2 * edge_index[1] + 1], 1))

    def update_edges(self, mlp: nn.Sequential, x: torch.Tensor, pieces: Pieces) -> tuple[Pieces, torch.Tensor]:
        first, *rest = mlp
        if not is_plain(first, nn.Linear):
            raise RuntimeError("backend='fused' splits edge_mlp[0], so cannot run its hooks or adapters: use 'pyg'")
        edge_weight, source_weight, destination_weight = first.weight.chunk(3, 1)
        # W [e, x_s, x_d] = W_e e + W_s x_s + W_d x_d: project each node once, not once for each edge.
        bias = nn.functional.pad(first.bias, (x.shape[1], 0))
        table = linear(x, torch.cat([source_weight, destination_weight]), bias).view(-1, x.shape[1])
        edge_weight = edge_weight.to(table.dtype).contiguous()
        dtype, table = table.dtype, self.wide(table)
        total, updated, plain = self.wide(pieces[0].new_zeros(x.shape)), [], is_traced()
        for e, ends, destinations in zip(pieces, self.ends, self.destinations, strict=True):
            if plain:
                hidden = table[ends].sum(1, dtype=table.dtype).to(dtype) + e.to(dtype) @ edge_weight.T
            else:
                hidden, table = GatherRows.apply(table, ends)
                hidden = hidden.to(dtype).addmm_(e.to(dtype), edge_weight.T)
            for layer in rest:
                hidden = layer(hidden)
            updated.append(e + hidden)
            messages = self.wide(updated[-1])
            if plain:  # torch's older ONNX exporter turns `index_add` into an op that does not sum
                total = total.scatter_add(0, destinations[:, None].expand_as(messages), messages)
            else:
                total.index_add_(0, destinations, messages)
        return updated, total


class TritonGraph(Graph):
    """It keeps the edges' rows in the order of their destinations, so that each node's edges lie side by side."""

    def __init__(self, edge_index: torch.Tensor, nodes: int, piece_size: int, crowded: bool = False) -> None:
        triton_blocks.check_call(edge_index.device)
        super().__init__(edge_index, nodes, ONE_PIECE, crowded)
        self.order, self.edges = triton_blocks.sort_edges(edge_index, nodes)

    def split(self, rows: torch.Tensor) -> Pieces:
        return [rows[self.order]]

    def encode_edges(self, mlp: nn.Module, features: torch.Tensor) -> torch.Tensor:
        return triton_blocks.encode(mlp, features)

    def update_edges(self, mlp: nn.Sequential, x: torch.Tensor, pieces: Pieces) -> tuple[Pieces, torch.Tensor]:
        e, incoming = triton_blocks.update_edges(mlp, x, pieces[0], self.edges, self.crowded)
        return [e], incoming

    def update_nodes(
        self, mlp: nn.Sequential, x: torch.Tensor, incoming: torch.Tensor, may_overflow: bool
    ) -> torch.Tensor:
        return triton_blocks.update_nodes(mlp, x, incoming, may_overflow)


GRAPHS: dict[str, type[Graph]] = {"dgl": DglGraph, "pyg": PygGraph, "fused": FusedGraph, "triton": TritonGraph}
