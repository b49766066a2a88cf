"""The neighbor list as a torch op: it builds, counts and writes, or says why it cannot."""

import math
from typing import Any, NoReturn

import torch

from gpulab.layers.neighbor_list.build import build_search
from gpulab.layers.neighbor_list.count import count_pairs
from gpulab.layers.neighbor_list.derivatives import detached, pair_gradients, save_pairs, with_derivatives
from gpulab.layers.neighbor_list.few_atoms import has_few_atoms, search_few
from gpulab.layers.neighbor_list.lattice import MAX_SHIFT, check_lattices
from gpulab.layers.neighbor_list.order import sort_pairs, suits_a_skin
from gpulab.layers.neighbor_list.outputs import Outputs, empty_outputs, pair_bytes
from gpulab.layers.neighbor_list.parse import MAX_ATOMS, Call, parse_size
from gpulab.layers.neighbor_list.write import write_counted
from gpulab.layers.search.checks import check_count, check_values
from gpulab.layers.search.launch import OP_NAMESPACE
from gpulab.layers.search.memory import fits, too_large
from gpulab.layers.search.structs import Struct
from gpulab.layers.search.tally import mean_count, too_many_pairs
from gpulab.layers.torch_internals import is_transformed


@torch.library.custom_op(f"{OP_NAMESPACE}::neighbor_list", mutates_args=())
def neighbor_list_op(
    positions: torch.Tensor,
    cell: torch.Tensor | None,
    pbc: torch.Tensor | None,
    batch: torch.Tensor | None,
    cutoff: float,
    half: bool,
    max_pairs: int | None,
    loop: bool = False,
    pad_index: int | None = None,
    on_overflow: str = "raise",
    ordered: bool = False,
) -> Outputs:
    max_pairs, pad_index = parse_size("max_pairs", max_pairs, 1), parse_size("pad_index", pad_index, 0)
    return find_pairs(Call(positions, cell, pbc, batch, cutoff, half, max_pairs, loop, pad_index, on_overflow, ordered))


def find_pairs(call: Call) -> Outputs:
    device = call.positions.device
    if call.max_pairs is not None and not fits(size := call.max_pairs * pair_bytes(call.positions), device):
        raise too_large(f"max_pairs={call.max_pairs:,}", size, device)
    if has_few_atoms(call) and (outputs := search_few(call)):
        return outputs
    check_count("the number of atoms", len(call.positions), 0, MAX_ATOMS)
    search = build_search(call)
    count_pairs(call, search)
    if (outputs := write_counted(call, search)) is None:
        refuse(call, search)
    if call.ordered and suits_a_skin(call, outputs):
        sort_pairs(outputs)
    return outputs


def refuse(call: Call, search: Struct) -> NoReturn:
    """Say why a search gave up."""
    positions, cell, _, batch, cutoff, *_ = call
    check_values("positions", positions, "batch", batch)
    if cell is not None:
        if batch is not None and cell.ndim == 3 and (highest := int(batch.max())) >= len(cell):
            raise ValueError(f"batch names system {highest}, but cell and pbc describe only {len(cell)}")
        check_lattices(call, search.lattices)
    if math.isnan(pairs_each := mean_count(search.atoms.tally)):
        raise ValueError(f"positions must lie within {MAX_SHIFT:,} cells of the origin (fewer on a tilted open axis)")
    raise too_many_pairs("cutoff", cutoff, pairs_each * len(positions), pair_bytes(positions), positions.device)


@neighbor_list_op.register_fake
def neighbor_list_shapes(*arguments: Any) -> tuple[torch.Tensor, ...]:
    call = Call(*arguments)
    size = torch.library.get_ctx().new_dynamic_size() if call.max_pairs is None else call.max_pairs
    return *empty_outputs(size, call.positions), call.positions.new_empty((), dtype=torch.int64)


neighbor_list_op.register_autograd(pair_gradients, setup_context=save_pairs)


def serve_forward_mode(library: torch.library.Library) -> None:
    """A custom op drops tangents without a word. A saved model holds only the op, so the op must pass them on."""
    reverse_mode = torch.library.get_kernel(f"{OP_NAMESPACE}::neighbor_list", "AutogradCPU")

    def any_mode(keys: torch.DispatchKeySet, *arguments: Any) -> tuple[torch.Tensor, ...]:
        call = Call(*arguments)
        if is_transformed(call.positions, call.cell):
            return with_derivatives(call, reverse_mode.call_boxed(keys, *detached(call)))
        return reverse_mode.call_boxed(keys, *arguments)

    for key in ("AutogradCPU", "AutogradCUDA"):
        library.impl("neighbor_list", any_mode, key, with_keyset=True)


op_library = torch.library.Library(OP_NAMESPACE, "IMPL")  # its kernels last as long as it does
serve_forward_mode(op_library)
