"""Search without entering the op, where nothing traces the call. On a small molecule, entering it takes a sixth of
the time, or a quarter if gradients are wanted."""

from collections.abc import Callable
from typing import Any

import torch

from gpulab.layers.neighbor_list.derivatives import pair_gradients, save_pairs
from gpulab.layers.neighbor_list.outputs import Outputs
from gpulab.layers.neighbor_list.parse import Call
from gpulab.layers.search.launch import OP_NAMESPACE
from gpulab.layers.torch_internals import hidden_from_compiler, profiler_range

Finder = Callable[[Call], Outputs]


class NeighborSearch(torch.autograd.Function):
    """The op's derivatives, for any way to find the pairs."""

    @staticmethod
    def forward(ctx: Any, positions: torch.Tensor, cell: torch.Tensor | None, call: Call, find: Finder) -> Outputs:
        outputs = find(call)
        save_pairs(ctx, call, outputs)
        return outputs

    backward = staticmethod(pair_gradients)


@hidden_from_compiler
def search_eagerly(call: Call, find: Finder) -> Outputs:
    positions, cell, *_ = call
    with profiler_range(f"{OP_NAMESPACE}::neighbor_list"):
        if positions.requires_grad or (cell is not None and cell.requires_grad):
            return NeighborSearch.apply(positions, cell, call, find)
        return find(call)
