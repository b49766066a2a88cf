"""The neighbor list as a torch op: which search runs, and why one fails."""

import math
from typing import Any

import torch

from gpulab.layers.lattice import check_lattices
from gpulab.layers.neighbor_cells import MAX_SHIFT, count_pairs, list_pairs
from gpulab.layers.neighbor_derivatives import detached, needs_plain_torch, pair_gradients, save_pairs, with_derivatives
from gpulab.layers.neighbor_order import sort_pairs
from gpulab.layers.neighbor_pairs import Call, empty_outputs, filter_every_pair, pair_bytes
from gpulab.layers.search.checks import check_count, check_values
from gpulab.layers.search.launch import OP_NAMESPACE
from gpulab.layers.search.tally import mean_count, too_many_pairs

ALL_PAIRS_ATOMS = 100  # up to so many atoms without a cell, every pair gets a thread, and nothing is sorted


def parse_size(name: str, value: Any, least: int) -> Any:
    """A size such as `64 * N` may be symbolic. Comparing it would freeze N, so only the op checks it, when it runs."""
    if value is None or isinstance(value, torch.SymInt) or (torch.compiler.is_compiling() and type(value) is int):
        return value
    return check_count(name, value, least)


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
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    check_count("the number of atoms", len(positions), 0)
    max_pairs, pad_index = parse_size("max_pairs", max_pairs, 1), parse_size("pad_index", pad_index, 0)
    call = Call(positions, cell, pbc, batch, cutoff, half, max_pairs, loop, pad_index, on_overflow, ordered)
    if len(positions) == 0 or (cell is None and len(positions) <= ALL_PAIRS_ATOMS):
        outputs = filter_every_pair(call)
    else:
        outputs = list_pairs(call, search := count_pairs(call))
    if outputs:
        if ordered:
            sort_pairs(outputs)
        return outputs

    check_values("positions", positions, "batch", batch)
    if cell is not None:
        if batch is not None and cell.ndim == 3 and (highest := int(batch.max())) >= len(cell):
            raise ValueError(f"batch names system {highest}, but cell and pbc describe only {len(cell)}")
        check_lattices(search.lattices, search.atoms.cells.tensor, cutoff)
    if math.isnan(pairs_each := mean_count(search.atoms.tally.tensor)):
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
        if needs_plain_torch(call := Call(*arguments)):
            return with_derivatives(call, reverse_mode.call_boxed(keys, *detached(call)))
        return reverse_mode.call_boxed(keys, *arguments)

    for key in ("AutogradCPU", "AutogradCUDA"):
        library.impl("neighbor_list", any_mode, key, with_keyset=True)


op_library = torch.library.Library(OP_NAMESPACE, "IMPL")  # its kernels last as long as it does
serve_forward_mode(op_library)
