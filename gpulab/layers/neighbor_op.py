"""The neighbor list as a torch op: which search runs, why one fails, and the derivatives."""

import math
from typing import Any

import torch

from gpulab.layers.lattice import check_lattices
from gpulab.layers.neighbor_cells import MAX_SHIFT, count_pairs, list_pairs
from gpulab.layers.neighbor_pairs import Call, Candidates, anchored_atoms, empty_outputs, filter_candidates, pair_bytes
from gpulab.layers.search.checks import check_values
from gpulab.layers.search.launch import OP_NAMESPACE, set_fields
from gpulab.layers.search.tally import mean_count, too_many_pairs

ALL_PAIRS_ATOMS = 100  # up to so many atoms without a cell, every pair gets a thread, and nothing is sorted


@torch.library.custom_op(f"{OP_NAMESPACE}::neighbor_list", mutates_args=())
def neighbor_list_op(
    positions: torch.Tensor,
    cell: torch.Tensor | None,
    pbc: torch.Tensor | None,
    batch: torch.Tensor | None,
    cutoff: float,
    half: bool,
    max_pairs: int | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    call = Call(positions, cell, pbc, batch, cutoff, half, max_pairs)
    if len(positions) == 0 or (cell is None and len(positions) <= ALL_PAIRS_ATOMS):
        atoms, candidates = anchored_atoms(call, positions, leeway=0.0), set_fields(Candidates(), every_pair=True)
        outputs = filter_candidates(call, atoms, candidates, count=len(positions) ** 2)
    else:
        outputs = list_pairs(call, search := count_pairs(call))
    if outputs:
        return outputs

    check_values("positions", positions, "batch", batch)
    if cell is not None:
        if batch is not None and cell.ndim == 3 and (highest := int(batch.max())) >= len(cell):
            raise ValueError(f"batch names system {highest}, but cell and pbc describe only {len(cell)}")
        check_lattices(search.lattices, search.atoms.cells.tensor, cutoff)
    if math.isnan(pairs_each := mean_count(search.atoms.tally.tensor)):
        raise ValueError(f"positions must lie within {MAX_SHIFT:,} cells of the origin (fewer on a tilted open axis)")
    raise too_many_pairs(f"cutoff={cutoff:g}", pairs_each * len(positions), pair_bytes(positions), positions.device)


@neighbor_list_op.register_fake
def neighbor_list_shapes(*arguments: Any) -> tuple[torch.Tensor, ...]:
    call = Call(*arguments)
    size = torch.library.get_ctx().new_dynamic_size() if call.max_pairs is None else call.max_pairs
    return *empty_outputs(size, call.positions), call.positions.new_empty((), dtype=torch.int64)


def save_pairs(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    call = Call(*inputs[: len(Call._fields)])
    ctx.atoms, ctx.padded = call.positions.shape[0], call.max_pairs is not None
    ctx.cell_shape = None if call.cell is None else call.cell.shape
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(call.batch, *output[:4])


def pair_gradients(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """Plain torch on the saved outputs, so autograd can differentiate it again."""
    batch, vectors, distances, edge_index, shifts = ctx.saved_tensors
    pull = torch.zeros_like(vectors) if grads[0] is None else grads[0]
    if grads[1] is not None:  # a pair at distance zero has no direction, and pulls with zero
        pull = pull.addcmul(vectors, (grads[1] / distances.where(distances != 0, torch.inf))[:, None])
    if ctx.padded:  # unused rows add zero, or NaN on overflow. Were all sent to one atom, a GPU would queue them.
        unused = edge_index[0] < 0
        edge_index = edge_index.where(~unused, torch.arange(len(unused), device=unused.device) % (ctx.atoms + 1))
        pull = pull.where(~unused[:, None], 0)
    overflow = 0 * distances[:1].sum() if ctx.padded else 0

    def sum_by_atom(atoms: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(3, ctx.atoms + 1).index_add(1, atoms, values.T)[:, :-1].T.contiguous()

    (i, j), cell_grad = edge_index, None
    if ctx.needs_input_grad[1] and (batch is None or len(ctx.cell_shape) == 2):
        # In float64, neither autocast nor TF32 can round the product.
        cell_grad = (shifts.T.double() @ pull.double()).to(pull.dtype).expand(ctx.cell_shape) + overflow
    elif ctx.needs_input_grad[1]:
        by_atom = torch.stack([sum_by_atom(i, pull * shifts[:, axis, None]) for axis in range(3)], 1)
        systems = batch.clamp(0, ctx.cell_shape[0] - 1)
        cell_grad = pull.new_zeros(ctx.cell_shape).index_add(0, systems, by_atom) + overflow
    return sum_by_atom(j, pull) - sum_by_atom(i, pull) + overflow, cell_grad, *[None] * (len(ctx.needs_input_grad) - 2)


neighbor_list_op.register_autograd(pair_gradients, setup_context=save_pairs)
