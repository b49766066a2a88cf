"""Neighbor list: every pair of atoms closer than a cutoff, across periodic images and batches."""

from typing import Any, NamedTuple

import torch
from torch.autograd.forward_ad import unpack_dual

from gpulab.layers.checks import (
    FLOATS,
    MAX_ROWS,
    check_batch,
    check_count,
    check_length,
    check_tensor,
    check_values,
    in_search_dtype,
    new_counts,
    pair_limit,
    refuse_pairs,
    running_sum,
    total_pairs,
)
from gpulab.layers.device import on_cuda_path
from gpulab.layers.lattice import Periodicity, check_lattices, parse_cell, wrap
from gpulab.layers.launch import OP_NAMESPACE, allocate, launch, quick
from gpulab.layers.neighbor_kernels import NOTES, filter_candidates, find_neighbors, pad_pairs
from gpulab.layers.tree import build_tree

__all__ = ["NeighborList", "NeighborListResult", "neighbor_list"]

TINY = 160  # atoms up to which trying every pair beats building a tree


class NeighborListResult(NamedTuple):
    edge_index: torch.Tensor  # (2, E) atoms i (ascending) and j
    shifts: torch.Tensor  # (E, 3) cell images crossed
    vectors: torch.Tensor  # (E, 3) positions[j] - positions[i] + shifts @ cell
    distances: torch.Tensor  # (E,)
    num_pairs: torch.Tensor  # the true count, also with `max_pairs`


def empty_pairs(size: Any, like: torch.Tensor, make: Any = allocate) -> list[torch.Tensor]:
    layouts = ((size, 3), like.dtype), ((size,), like.dtype), ((2, size), torch.int64), ((size, 3), torch.int32)
    return [make(shape, dtype=dtype, device=like.device) for shape, dtype in layouts]


def search_pairs(
    positions: torch.Tensor,
    cell: torch.Tensor | None,
    pbc: torch.Tensor | None,
    axes: int,
    batch: torch.Tensor | None,
    cutoff: float,
    half: bool,
    max_pairs: int | None,
    candidate_starts: torch.Tensor | None,
    candidate_j: torch.Tensor | None,
    candidate_shifts: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    atoms, pair_bytes, cause = positions.shape[0], 28 + 4 * positions.itemsize, f"cutoff={cutoff:g}"
    may_wait = max_pairs is None or not on_cuda_path(positions)
    positions = positions.contiguous()
    if max_pairs is not None:
        refuse_pairs(max_pairs, max_pairs, pair_bytes, "max_pairs", positions.device)
    if may_wait and candidate_j is None:  # a skin has checked already
        check_values("positions", positions, "batch", batch)

    kernel: Any = filter_candidates
    search: tuple[Any, ...]
    if candidate_j is not None:
        cells = None if cell is None else cell.double().reshape(-1, 3, 3).contiguous()
        search = (
            candidate_starts,
            candidate_j,
            candidate_shifts,
            cells,
            torch.empty_like(candidate_j, dtype=torch.uint8),
        )
    elif atoms == 0 or (atoms <= TINY and cell is None and batch is None):
        search = None, None, None, None, positions.new_empty(atoms * atoms, dtype=torch.uint8)
    else:
        periodic = wrap(positions, cutoff, cell, pbc, axes, batch)
        if may_wait and cell is not None:
            check_lattices(periodic, cell, batch, cutoff, pair_bytes)
        tree = build_tree(periodic.wrapped, batch)
        # A CUDA warp wants neighboring atoms; a CPU core wants to write the result front to back.
        atoms_order = tree.order if on_cuda_path(positions) else None
        notes = allocate((atoms, NOTES, 2), torch.int32, positions.device)
        epsilon = 1e-6 if positions.dtype == torch.float32 else 1e-10  # many times the rounding
        kernel, search = find_neighbors, (*tree, *periodic, atoms_order, notes, epsilon)
    search += positions, batch, cutoff, half

    starts = new_counts(atoms, pair_limit(pair_bytes, positions.device) if may_wait else 2**62, positions.device)
    launch(kernel, atoms, positions, *search, starts, None, None, None, None, None, grain=1024)
    if may_wait:
        total = total_pairs(starts, pair_bytes, cause)
    else:
        running_sum(starts)
    size = total if max_pairs is None else max_pairs
    vectors, distances, edge_index, shifts = empty_pairs(size, positions)
    outputs = (starts, *edge_index.unbind(), shifts, vectors, distances)
    if size:
        launch(kernel, atoms, positions, *search, *outputs, grain=512)
    if max_pairs is not None:
        launch(pad_pairs, size, positions, cutoff, *outputs, grain=2**17)
    return vectors, distances, edge_index, shifts, starts[-1].clone()


def neighbor_list_shapes(
    positions: torch.Tensor,
    cell: Any,
    pbc: Any,
    axes: int,
    batch: Any,
    cutoff: float,
    half: bool,
    max_pairs: int | None,
    *rest: Any,
) -> tuple[torch.Tensor, ...]:
    size = torch.library.get_ctx().new_dynamic_size() if max_pairs is None else max_pairs
    return *empty_pairs(size, positions, torch.empty), positions.new_empty((), dtype=torch.int64)


def save_pairs(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    positions, cell, _, _, batch = inputs[:5]
    ctx.atoms, ctx.cell_shape, ctx.padded = (
        positions.shape[0],
        None if cell is None else cell.shape,
        inputs[7] is not None,
    )
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(batch, *output[:4])


def pair_gradients(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    """Plain torch on the saved outputs, so autograd can differentiate it again."""
    batch, vectors, distances, edge_index, shifts = ctx.saved_tensors
    pull = torch.zeros_like(vectors) if grads[0] is None else grads[0]
    if grads[1] is not None:  # a pair at distance zero has no direction, and pulls with zero
        pull = pull + vectors * (grads[1] / torch.where(distances == 0, torch.inf, distances))[:, None]
    i, j = edge_index
    if ctx.padded:  # unused slots go to a spare row, which is dropped
        i, j = i % (ctx.atoms + 1), j % (ctx.atoms + 1)
    spare = pull.new_zeros(ctx.atoms + 1, 3)
    positions_grad = (spare.index_add(0, j, pull) - spare.index_add(0, i, pull))[:-1]
    positions_grad = positions_grad + 0 * distances[:1].sum() if ctx.padded else positions_grad  # NaN on overflow
    cell_grad = None
    if ctx.needs_input_grad[1]:
        by_atom = pull.new_zeros(ctx.atoms + 1, 3, 3).index_add(0, i, shifts[:, :, None] * pull[:, None, :])[:-1]
        if batch is None or len(ctx.cell_shape) == 2:
            cell_grad = by_atom.sum(0).expand(ctx.cell_shape)
        else:
            cell_grad = pull.new_zeros(ctx.cell_shape).index_add(0, batch.clamp(0, ctx.cell_shape[0] - 1), by_atom)
        cell_grad = cell_grad + 0 * distances[:1].sum() if ctx.padded else cell_grad
    return positions_grad, cell_grad, *[None] * 9


neighbor_list_op = torch.library.custom_op(f"{OP_NAMESPACE}::neighbor_list", search_pairs, mutates_args=())
neighbor_list_op.register_fake(neighbor_list_shapes)
neighbor_list_op.register_autograd(pair_gradients, setup_context=save_pairs)


def is_plain(*values: Any) -> bool:
    """Tensors whose memory holds their values, in a call that nothing traces or transforms."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return False
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return all(type(t) in (torch.Tensor, torch.nn.Parameter) and not (t.is_meta or t.is_neg()) for t in tensors)


def call_search(positions: torch.Tensor, cell: torch.Tensor | None, *args: Any) -> tuple[torch.Tensor, ...]:
    """The op, unless nothing needs it: on a small molecule its dispatch is a third of the call."""
    needs_grad = positions.requires_grad or (cell is not None and cell.requires_grad)
    direct = is_plain(positions, cell, *args) and not (needs_grad or torch.autograd._profiler_enabled())
    return (search_pairs if direct else neighbor_list_op)(positions, cell, *args)


def parse_atoms(positions: Any, cell: Any, pbc: Periodicity, batch: Any) -> tuple[Any, ...]:
    """Check the inputs, and return the op's first five arguments."""
    check_tensor("positions", positions, FLOATS)
    if positions.ndim != 2 or positions.shape[1] != 3 or positions.shape[0] > MAX_ROWS:
        raise ValueError(f"positions must have shape (N, 3), N up to {MAX_ROWS:,}, got {tuple(positions.shape)}")
    for name, value in (("positions", positions), ("cell", cell)):
        if isinstance(value, torch.Tensor) and unpack_dual(value).tangent is not None:  # torch would drop it
            raise ValueError(f"{name} has a forward-mode tangent, but only torch.autograd's reverse mode works")
    batch = None if batch is None else check_batch("batch", batch, positions)
    return in_search_dtype(positions), *parse_cell(positions, cell, pbc, batch), batch


def parse_options(cutoff: Any, half: Any, max_pairs: Any, dtype: torch.dtype) -> tuple[float, bool, int | None]:
    if not isinstance(half, bool):
        raise TypeError(f"half must be a bool, got {type(half).__name__}")
    cutoff = check_length("cutoff", cutoff, dtype, allow_zero=False)
    return cutoff, half, None if max_pairs is None else check_count("max_pairs", max_pairs, 1)


def as_result(outputs: tuple[torch.Tensor, ...], dtype: torch.dtype) -> NeighborListResult:
    vectors, distances, edge_index, shifts, num_pairs = outputs
    if vectors.dtype != dtype:
        vectors, distances = vectors.to(dtype), distances.to(dtype)
    return NeighborListResult(edge_index, shifts, vectors, distances, num_pairs)


def neighbor_list(
    positions: torch.Tensor,
    cutoff: float,
    *,
    cell: torch.Tensor | None = None,
    pbc: Periodicity = None,
    batch: torch.Tensor | None = None,
    half: bool = False,
    max_pairs: int | None = None,
) -> NeighborListResult:
    """Every pair of atoms at a distance `< cutoff`, with twice differentiable vectors and distances.

    `positions` is `(N, 3)`, wrapped or not. `cell` is `(3, 3)` or `(B, 3, 3)`, lattice vectors in rows;
    `pbc` is a bool, three bools or `(B, 3)`; `batch` may come in any order. `half` keeps `i <= j`.
    With `max_pairs` the shapes are fixed: unused slots have index -1 and distance `cutoff`, and if the
    pairs do not fit, `num_pairs > max_pairs` and every distance is NaN.
    """
    atoms = parse_atoms(positions, cell, pbc, batch)
    options = parse_options(cutoff, half, max_pairs, atoms[0].dtype)
    return as_result(call_search(*atoms, *options, None, None, None), positions.dtype)


def same_value(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
    return type(a) is type(b) and a == b


class NeighborList(torch.nn.Module):
    """`neighbor_list` as a module. With a skin, it searches to `cutoff + skin` and only filters those
    candidates until an atom has moved half the skin, or the cell, batch or atom count changes.

    That test reads the device, so the skin is not used in a compiled or traced call, nor on CUDA with `max_pairs`.
    """

    def __init__(self, cutoff: float, *, half: bool = False, skin: float = 0.0, max_pairs: int | None = None) -> None:
        super().__init__()
        self.cutoff, self.half_list, self.max_pairs = parse_options(cutoff, half, max_pairs, torch.float64)
        self.skin = check_length("skin", skin)
        self.searches = 0  # how often the skin's candidates were rebuilt
        self._saved: tuple[Any, ...] | None = None

    def forward(
        self,
        positions: torch.Tensor,
        cell: torch.Tensor | None = None,
        pbc: Periodicity = None,
        batch: torch.Tensor | None = None,
    ) -> NeighborListResult:
        atoms = parse_atoms(positions, cell, pbc, batch)
        options = parse_options(self.cutoff, self.half_list, self.max_pairs, atoms[0].dtype)
        reuse = (
            self.skin
            and is_plain(*atoms)
            and len(positions)
            and (self.max_pairs is None or not on_cuda_path(positions))
        )
        candidates = self._candidates(*atoms) if reuse else (None,) * 3
        return as_result(call_search(*atoms, *options, *candidates), positions.dtype)

    def _candidates(self, positions: torch.Tensor, *system: Any) -> tuple[torch.Tensor, ...]:
        positions = positions.detach()
        settings = (*system, self.cutoff, self.skin, self.half_list, positions.shape, positions.dtype, positions.device)
        if (saved := self._saved) is not None and all(map(same_value, settings, saved[1])):
            x, y, z = (quick(positions) - quick(saved[0])).T
            if (x * x + y * y + z * z).max() <= (self.skin / 2) ** 2:
                return saved[2]
        settings = tuple(value.detach().clone() if isinstance(value, torch.Tensor) else value for value in settings)
        reach = (self.cutoff + self.skin) * (1 + 1e-5)  # rounding must not eat into the skin
        _, _, (i, j), shifts, _ = call_search(positions, *system, reach, self.half_list, None, None, None, None)
        candidates = torch.searchsorted(i, torch.arange(len(positions) + 1, device=i.device)), j, shifts
        self._saved = positions.clone(), settings, candidates
        self.searches += 1
        return candidates

    def extra_repr(self) -> str:
        return f"cutoff={self.cutoff}, half={self.half_list}, skin={self.skin}, max_pairs={self.max_pairs}"
