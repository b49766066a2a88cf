"""Differentiate the pairs' vectors and distances. Which pairs there are has no derivative.

Autograd gets a backward pass that is written by hand, for speed. A custom op cannot serve `torch.func` or forward mode,
so for those the vectors are tied to the inputs with plain torch, which can be differentiated in any way.
"""

from typing import Any

import torch

from gpulab.layers.neighbor_list.outputs import Outputs
from gpulab.layers.neighbor_list.parse import Call


def without_padding(edge_index: torch.Tensor, num_pairs: torch.Tensor, atoms: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices from 0 to `atoms` for all slots, and the mask of those in use. The unused ones name the atoms in turn:
    were their zero gradients all sent to one atom, a GPU would queue them."""
    slots = torch.arange(edge_index.shape[1], device=edge_index.device)
    used = (slots < num_pairs) & (num_pairs <= edge_index.shape[1])
    return edge_index.where(used, slots % (atoms + 1)), used[:, None]


def nan_on_overflow(distances: torch.Tensor) -> torch.Tensor:
    """Zero, unless the pairs did not fit."""
    return 0 * distances[:1].sum()


def save_pairs(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    call = Call(*inputs)
    ctx.atoms, ctx.padded = call.positions.shape[0], call.max_pairs is not None
    ctx.cell_shape = None if call.cell is None else call.cell.shape
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(call.batch, *output)


def pair_gradients(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """Plain torch on the saved outputs, so autograd can differentiate it again."""
    batch, vectors, distances, edge_index, shifts, num_pairs = ctx.saved_tensors
    pull = torch.zeros_like(vectors) if grads[0] is None else grads[0]
    if grads[1] is not None:  # a pair at distance zero has no direction, and pulls with zero
        pull = pull.addcmul(vectors, (grads[1] / distances.where(distances != 0, torch.inf))[:, None])
    if ctx.padded:
        edge_index, used = without_padding(edge_index, num_pairs, ctx.atoms)
        pull = pull.where(used, 0)
    overflow = nan_on_overflow(distances) if ctx.padded else 0

    def sum_by_atom(atoms: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(3, ctx.atoms + 1).index_add(1, atoms, values.T)[:, :-1].T.contiguous()

    (i, j), cell_grad = edge_index, None
    if ctx.needs_input_grad[1] and (batch is None or len(ctx.cell_shape) == 2):
        # In float64, neither autocast nor TF32 can round the product.
        cell_grad = (shifts.T.double() @ pull.double()).to(pull.dtype).expand(ctx.cell_shape) + overflow
    elif ctx.needs_input_grad[1]:
        by_atom = torch.stack([sum_by_atom(i, pull * shifts[:, axis, None]) for axis in range(3)], 1)
        cell_grad = pull.new_zeros(ctx.cell_shape).index_add(0, batch, by_atom) + overflow
    return sum_by_atom(j, pull) - sum_by_atom(i, pull) + overflow, cell_grad, *[None] * (len(ctx.needs_input_grad) - 2)


def detached(call: Call) -> Call:
    return call._replace(positions=call.positions.detach(), cell=None if call.cell is None else call.cell.detach())


def with_derivatives(call: Call, outputs: Outputs) -> Outputs:
    """The outputs for `detached(call)`, tied to `call`. `x - x.detach()` is zero, but has the derivatives of `x`."""
    vectors, distances, edge_index, shifts, num_pairs = outputs
    (i, j), used = without_padding(edge_index, num_pairs, call.positions.shape[0])
    one = 1 + nan_on_overflow(distances)
    moves = torch.nn.functional.pad(one * (call.positions - call.positions.detach()), (0, 0, 0, 1))
    change = moves.index_select(0, j) - moves.index_select(0, i)
    if call.cell is not None:
        stretch = call.cell - call.cell.detach()
        stretch = one * (stretch if call.pbc is None else stretch.where(call.pbc[:, :, None], 0))
        if call.batch is not None and call.cell.ndim == 3:
            systems = torch.nn.functional.pad(call.batch, (0, 1))
            stretch = stretch.index_select(0, systems[i])
        change = change + (shifts[:, :, None] * stretch).sum(1)  # not a matrix product, which autocast would round
    vectors = vectors + one * change.where(used, 0)
    # The root has no derivative at 0: keep zeros away from it, in every order.
    squares = vectors.square().sum(1)
    lengths = squares.where(squares != 0, 1).sqrt()
    return vectors, distances + (lengths - lengths.detach()), edge_index, shifts, num_pairs
