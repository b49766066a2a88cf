"""MeshGraphNet (Pfaff et al., 2021), in the size that PhysicsNeMo benchmarks."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, cast

import torch
from torch import nn

from gpulab.layers.layer_norm import LayerNorm
from gpulab.layers.search.devices import is_capturing
from gpulab.models import message_passing, triton_blocks
from gpulab.models.message_passing import GRAPHS, ONE_PIECE, Graph, Pieces, TritonGraph
from gpulab.models.physicsnemo_weights import copy_layers, read_model
from gpulab.models.precision import HALVES, product_dtype, safe_piece_size, safe_terms
from gpulab.models.recompute import Step, Tensors, in_groups, in_turn, recomputed
from gpulab.models.settings import RecordsSettings
from gpulab.models.tracing import as_in_the_forward_pass, is_traced, within_range

Norm = Callable[[int], nn.Module]
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": partial(nn.ReLU, inplace=True), "silu": nn.SiLU}
AGGREGATIONS = ("sum", "mean")
ROW_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Identity)
ROW_LAYERS = (*ROW_NORMS, nn.Sequential, nn.Linear, nn.ReLU, nn.SiLU, nn.Dropout)


def make_mlp(inputs: int, hidden: int, outputs: int, norm: Norm | None, activation: str = "relu") -> nn.Sequential:
    layers = [
        nn.Linear(inputs, hidden),
        ACTIVATIONS[activation](),
        nn.Linear(hidden, hidden),
        ACTIVATIONS[activation](),
        nn.Linear(hidden, outputs),
    ]
    return nn.Sequential(*layers, *([] if norm is None else [norm(outputs)]))


def treats_rows_apart(module: nn.Module) -> bool:
    """Whether it is known to. A batch norm does not, and would give other results on the edges in pieces."""
    return isinstance(module, ROW_LAYERS) or type(module).__module__.startswith("transformer_engine")


def updates_statistics(module: nn.Module) -> bool:
    return module.training and getattr(module, "track_running_stats", False)


class Block(nn.Module):
    aggregation = "sum"  # for a pickle that has none

    def __init__(self, hidden: int, norm: Norm, activation: str = "relu", aggregation: str = "sum") -> None:
        super().__init__()
        self.edge_mlp = make_mlp(3 * hidden, hidden, hidden, norm, activation)
        self.node_mlp = make_mlp(2 * hidden, hidden, hidden, norm, activation)
        self.aggregation = aggregation

    def forward(self, graph: Graph, x: torch.Tensor, edges: Pieces) -> tuple[torch.Tensor, Pieces]:
        edges, incoming = graph.update_edges(self.edge_mlp, x, edges)
        if self.aggregation == "mean":
            incoming = incoming / graph.degrees.clamp(min=1)[:, None]
        may_overflow = self.aggregation == "sum" and graph.crowded and product_dtype(x) == torch.float16
        return graph.update_nodes(self.node_mlp, x, incoming, may_overflow), edges

    def extra_repr(self) -> str:
        return f"aggregation={self.aggregation!r}"


def mlp_step(mlp: nn.Module, graph: Graph, x: torch.Tensor) -> Tensors:
    return (mlp(x),)


def encoder_step(mlp: nn.Module, graph: Graph, features: torch.Tensor) -> Tensors:
    return (graph.encode_edges(mlp, features),)


def block_step(block: nn.Module, graph: Graph, x: torch.Tensor, *edges: torch.Tensor) -> Tensors:
    if isinstance(graph, TritonGraph):
        triton_blocks.check_block(block)
    x, updated = block(graph, x, edges)
    return x, *updated


def run_once(module: nn.Module, step: Step, graph: Graph, *inputs: torch.Tensor) -> Tensors:
    return step(graph, *inputs)


class MeshGraphNet(RecordsSettings):
    """Encode nodes and edges, pass messages `layers` times, decode the nodes.

    `backend` is `"dgl"`, `"pyg"`, `"fused"` or `"triton"`: all share one `state_dict`. `norm` is called with the
    width. `low_memory` keeps the inputs of only a few blocks, and runs the blocks again in the backward pass.
    `activation` is `"relu"` or `"silu"`, and `aggregation` `"sum"` or `"mean"`: a `state_dict` records both.

    The mean is zero for a node without edges. A norm that is not known to treat each row on its own gets all the edges
    at once, which is slower on a CPU. An eager call compares the edges with the last call's, which costs a host wait.
    With torch 2.10, a `low_memory` model with float16 weights compiles only without `fullgraph=True`.
    """

    def __init__(
        self,
        node_inputs: int,
        edge_inputs: int,
        outputs: int,
        *,
        hidden: int = 128,
        layers: int = 15,
        backend: str = "fused",
        norm: Norm = LayerNorm,
        low_memory: bool = False,
        activation: str = "relu",
        aggregation: str = "sum",
    ) -> None:
        super().__init__()
        for name, choice, choices in (
            ("backend", backend, tuple(GRAPHS)),
            ("activation", activation, tuple(ACTIVATIONS)),
            ("aggregation", aggregation, AGGREGATIONS),
        ):
            if choice not in choices:
                raise ValueError(f"{name} must be one of {choices}, got {choice!r}")
        for name, size in dict(
            node_inputs=node_inputs, edge_inputs=edge_inputs, outputs=outputs, hidden=hidden, layers=layers
        ).items():
            if not hasattr(size, "__index__") or size < 1:
                raise ValueError(f"{name} must be a positive integer, got {size!r}")
        self.node_inputs, self.edge_inputs, self.hidden = node_inputs, edge_inputs, hidden
        self.backend, self.low_memory = backend, low_memory
        self.node_encoder = make_mlp(node_inputs, hidden, hidden, norm, activation)
        self.edge_encoder = make_mlp(edge_inputs, hidden, hidden, norm, activation)
        self.blocks = nn.ModuleList(Block(hidden, norm, activation, aggregation) for _ in range(layers))
        self.decoder = make_mlp(hidden, hidden, outputs, None, activation)
        if backend == "triton":
            triton_blocks.check_layers(self.edge_encoder)
        self._last_graph: tuple[object, torch.Tensor, Graph] | None = None

    @classmethod
    def from_physicsnemo(cls, model: nn.Module, **options: Any) -> Self:
        """An equal model with copies of the weights of PhysicsNeMo's `MeshGraphNet`, on its device and in its dtype.

        `options` are `backend`, `norm` and `low_memory`, which is on by default if `model` has checkpoint segments.
        The training mode, `eps` and frozen parameters are kept. Hooks, parametrizations, tied weights, a subclass with
        its own `forward`, and any design that this class cannot equal are refused.
        """
        arguments, mlps = read_model(model)
        for name, value in arguments.items():
            if options.get(name, value) != value:
                raise ValueError(f"{name}={options[name]!r} contradicts the model, which has {value!r}")
        options.setdefault("low_memory", cast(Any, model).processor.num_processor_checkpoint_segments > 0)
        with torch.random.fork_rng(devices=[]):  # the weights that this draws are thrown away
            ours = cls(**(arguments | options))
        copy_layers(mlps, ours)
        return ours.train(model.training)

    def forward(
        self, node_features: torch.Tensor, edge_features: torch.Tensor, edge_index: torch.Tensor
    ) -> torch.Tensor:
        """`edge_index` is `(2, E)`: row 0 the source, row 1 the destination."""
        self._check_shapes(node_features, edge_features, edge_index)
        with as_in_the_forward_pass(self, node_features, edge_features, edge_index):
            return self._run(self._graph(edge_index.long(), node_features.shape[0]), node_features, edge_features)

    def _run(self, graph: Graph, node_features: torch.Tensor, edge_features: torch.Tensor) -> torch.Tensor:
        run = recomputed if self.low_memory and torch.is_grad_enabled() else run_once
        if run is recomputed and any(map(updates_statistics, self.edge_encoder.modules())):
            raise RuntimeError(
                "low_memory runs a block up to three times, and so would spoil the running statistics of its norms. "
                "Turn off low_memory, or the norms' track_running_stats"
            )
        first, *others = self.blocks

        # The encoders go with the first block, so that its input need not be kept.
        def first_step(graph: Graph, node_features: torch.Tensor, edge_features: torch.Tensor) -> Tensors:
            encode = partial(run, self.edge_encoder, partial(encoder_step, self.edge_encoder), graph)
            edges = [encode(piece)[0] for piece in graph.split(edge_features)]
            return block_step(first, graph, self.node_encoder(node_features), *edges)

        steps: list[Step] = [partial(run, self, first_step)]
        steps += [partial(run, block, partial(block_step, block)) for block in others]
        state: Tensors = node_features, edge_features
        for group in in_groups(steps):
            state = run(self, partial(in_turn, group), graph, *state) if len(group) > 1 else group[0](graph, *state)
        return run(self.decoder, partial(mlp_step, self.decoder), graph, state[0])[0]

    def _check_shapes(self, node_features: torch.Tensor, edge_features: torch.Tensor, edge_index: torch.Tensor) -> None:
        device, dtype = (weight := next(self.parameters())).device, weight.dtype
        for name, value in dict(
            node_features=node_features, edge_features=edge_features, edge_index=edge_index
        ).items():
            if not isinstance(value, torch.Tensor):
                raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
            if name != "edge_index" and value.dtype != dtype and not torch.is_autocast_enabled(device.type):
                raise TypeError(f"{name} must have the model's dtype, {dtype}, got {value.dtype}")
            if value.device != device:
                raise ValueError(f"{name} must be on {device} like the model, got {value.device}")
        if edge_index.dtype not in (torch.int32, torch.int64) or edge_index.ndim != 2 or len(edge_index) != 2:
            raise ValueError(
                f"edge_index must be integers of shape (2, E), got {edge_index.dtype} {tuple(edge_index.shape)}"
            )
        if node_features.ndim != 2 or node_features.shape[1] != self.node_inputs:
            raise ValueError(f"node_features must have shape (N, {self.node_inputs}), got {tuple(node_features.shape)}")
        if edge_features.shape != (expected := (edge_index.shape[1], self.edge_inputs)):
            raise ValueError(f"edge_features must have shape {expected}, got {tuple(edge_features.shape)}")

    def _graph(self, edge_index: torch.Tensor, nodes: int) -> Graph:
        """The back end's form of the graph, checked and built only when the edges differ from last time's."""
        dtype = product_dtype(next(self.parameters()))
        half = dtype in HALVES
        if is_traced():  # the compiler fuses the element-wise work by itself, and a trace must fit any size
            return GRAPHS[self.backend](within_range("edge_index", edge_index, nodes), nodes, ONE_PIECE, crowded=half)
        kind = "low_memory" if self.low_memory else "cpu" if edge_index.is_cpu else "cuda"
        piece_values = message_passing.PIECE_VALUES[kind]
        piece_size = safe_piece_size(piece_values // self.hidden, edge_index.shape[1], dtype)
        if piece_size < edge_index.shape[1] and not all(map(treats_rows_apart, self.edge_encoder.modules())):
            piece_size = ONE_PIECE
        if is_capturing(edge_index.device):
            return GRAPHS[self.backend](within_range("edge_index", edge_index, nodes), nodes, piece_size, crowded=half)
        key = self.backend, piece_size, nodes, dtype, edge_index.device, torch.is_inference_mode_enabled()
        last = self._last_graph
        if last is None or last[0] != key or not torch.equal(last[1], edge_index):
            if (outside := (edge_index < 0) | (edge_index >= nodes)).any():
                edge = int(outside.any(0).nonzero()[0])
                raise ValueError(
                    f"edge_index must be from 0 to {nodes - 1}, got {edge_index[:, edge].tolist()} in column {edge}"
                )
            edge_index = edge_index.clone(memory_format=torch.contiguous_format)
            crowded = half and any((ends.bincount() > safe_terms(dtype)).any() for ends in edge_index)
            last = self._last_graph = key, edge_index, GRAPHS[self.backend](edge_index, nodes, piece_size, crowded)
        return last[2]

    def _settings(self) -> dict[str, object]:
        """Read from the parts, which may have been replaced. Another library's norm may equal one of torch's."""
        parts = list(self.blocks.modules())

        def any_is(kind: type) -> bool:
            return any(isinstance(part, kind) for part in parts)

        found = {
            "activation": {kind.__name__.lower() for kind in (nn.ReLU, nn.SiLU) if any_is(kind)},
            "aggregation": {part.aggregation for part in parts if isinstance(part, Block)},
            "norm": {kind.__name__ for kind in ROW_NORMS if any_is(kind)},
            "eps": {str(part.eps) for part in parts if hasattr(part, "eps")},
            "num_groups": {str(part.num_groups) for part in parts if isinstance(part, nn.GroupNorm)},
        }
        return {name: " and ".join(sorted(values)) or None for name, values in found.items()}

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_last_graph": None}
