"""Neighbor list: every pair of atoms closer than a cutoff, across periodic images and batches."""

from typing import Any, NamedTuple

import torch
import warp as wp

from gpulab.layers.checks import (
    FLOATS,
    MAX_ROWS,
    check_batch,
    check_count,
    check_length,
    check_tensor,
    check_values,
    new_counts,
    pair_limit,
    record_count,
    refuse_pairs,
    running_sum,
    search_dtype,
    total_pairs,
)
from gpulab.layers.lattice import (
    BASIS,
    CELL,
    DUAL,
    MAX_IMAGES,
    STEPS,
    Periodicity,
    check_lattices,
    lattice_of,
    parse_cell,
    wrap,
)
from gpulab.layers.launch import OP_NAMESPACE, Boxes16, Points16, allocate, launch, packed, positive
from gpulab.layers.tree import (
    build_tree,
    children_in,
    lowest_bit,
    next_leaf,
    point_distances,
    row_at,
    row_in,
    span_of,
    start_walk,
    within,
)

__all__ = ["NeighborList", "NeighborListResult", "neighbor_list"]


class NeighborListResult(NamedTuple):
    edge_index: torch.Tensor  # (2, E) atoms i (ascending) and j
    shifts: torch.Tensor  # (E, 3) cell images crossed
    vectors: torch.Tensor  # (E, 3) positions[j] - positions[i] + shifts @ cell
    distances: torch.Tensor  # (E,)
    num_pairs: torch.Tensor  # the true count, also with `max_pairs`


@wp.func
def pair_vector(start: Any, end: Any, shift: wp.vec3i, cell: wp.mat33d):
    """The one formula that decides a pair. It is exactly antisymmetric, so both directions agree."""
    if (shift[0] | shift[1] | shift[2]) == 0:
        return end - start
    # Two long vectors cancel here, which float32 cannot afford.
    return type(start)(wp.vec3d(end) - wp.vec3d(start) + wp.vec3d(shift) * cell)


@wp.func
def is_listed(i: int, j: int, shift: wp.vec3i, half: bool):
    if i != j:
        return i < j or not half
    leading = wp.where(shift[0] != 0, shift[0], wp.where(shift[1] != 0, shift[1], shift[2]))
    return leading > 0 or (leading < 0 and not half)


@wp.func
def write_pairs(
    i: int,
    start: int,
    stop: int,
    positions: wp.array[Any],
    periodic: bool,
    cell: wp.mat33d,
    edge_i: wp.array[wp.int64],
    edge_j: wp.array[wp.int64],
    shifts: wp.array[wp.vec3i],
    vectors: wp.array[Any],
    distances: wp.array[Any],
):
    """Complete an atom's pairs, of which `edge_j` and (if periodic) `shifts` are written."""
    position = positions[i]
    pair = positive(start)
    while pair < stop:
        shift = wp.vec3i(0)
        if periodic:
            shift = shifts[pair]
        vector = pair_vector(position, positions[positive(edge_j[pair])], shift, cell)
        edge_i[pair] = wp.int64(i)
        shifts[pair] = shift
        vectors[pair] = vector
        distances[pair] = wp.length(vector)
        pair += 1


def find_neighbors(
    first: int,
    leaves: wp.array[Points16],
    boxes: wp.array[Boxes16],
    order: wp.array[wp.int64],
    systems: wp.array[wp.int64],
    lattices: wp.array2d[wp.mat33d],
    images: wp.array[wp.vec2d],
    wraps: wp.array[wp.vec3i],
    wrapped: wp.array[wp.vec3],
    positions: wp.array[wp.vec3],
    batch: wp.array[wp.int64],
    atoms_order: wp.array[wp.int64],
    cutoff: float,
    half: bool,
    starts: wp.array[wp.int64],
    edge_i: wp.array[wp.int64],
    edge_j: wp.array[wp.int64],
    shifts: wp.array[wp.vec3i],
    vectors: wp.array[wp.vec3],
    distances: wp.array[float],
) -> None:
    """Runs twice: with no pair arrays it counts into `starts`, then it writes from each atom's start."""
    i = row_in(atoms_order, first + wp.tid())
    counting = distances.shape[0] == 0
    if counting and starts[0] < wp.int64(0):
        starts[i + 1] = wp.int64(-1)
        return
    end = wp.int64(0)
    if not counting:
        if starts[i + 1] > wp.int64(distances.shape[0]):  # overflowing `max_pairs`
            return
        end = starts[i]
    position = positions[i]
    home = wrapped[i]
    to_j, to_shifts, all_wraps = packed(edge_j), packed(shifts), packed(wraps)

    # The images that the sphere overlaps: for most atoms of a large cell, only one.
    periodic = lattices.shape[0] > 0
    system, low, extent, cell = int(0), wp.vec3i(0), wp.vec3i(1), wp.mat33d()
    if periodic:
        system = lattice_of(batch, i, lattices.shape[0])
        cell = lattices[system, CELL]
        for axis in range(3):
            dual = lattices[system, DUAL][axis]
            fraction = wp.dot(dual, wp.vec3d(home))
            reach = wp.length(dual) * wp.float64(cutoff + rounding_slack(home, cutoff))
            low[axis] = int(wp.floor(fraction - reach))
            extent[axis] = int(wp.floor(fraction + reach)) - low[axis] + 1
        if not wp.isfinite(home):
            extent = wp.vec3i(0)
        if not images[system][0] <= wp.float64(MAX_IMAGES):  # only where the host could not look
            extent = wp.vec3i(0)
            end += wp.int64(MAX_ROWS) + wp.int64(1)

    span = span_of(systems, batch, i, order.shape[0])
    for number in range(extent[0] * extent[1] * extent[2]):
        query, image_shift = type(home)(home), wp.vec3i(0)
        if periodic:
            layer = number // extent[2]
            image = wp.vec3d(low + wp.vec3i(layer // extent[1], layer % extent[1], number % extent[2]))
            query = type(home)(wp.vec3d(home) - image * lattices[system, BASIS])
            image_shift = wp.vec3i(image * lattices[system, STEPS]) + wraps[i]
        # The tree holds rounded, wrapped atoms. Within `slack` of the sphere only `pair_vector` can tell.
        slack = rounding_slack(home, cutoff) + rounding_slack(query, cutoff)
        outer, inner = (cutoff + slack) * (cutoff + slack), (cutoff - slack) * wp.abs(cutoff - slack)
        walk = start_walk(boxes, order.shape[0], span, query, outer)
        while True:
            walk = next_leaf(boxes, walk, query, outer, False)
            if walk.leaf < 0:
                break
            squares = point_distances(leaves, walk.leaf, query)
            hits = within(squares, outer) & children_in(span, 1, walk.leaf)
            # So is the atom itself in doubt, and any pair of a half list.
            doubtful = hits & (wp.where(half, -1, ~within(squares, inner)) | within(squares, slack * slack))
            while doubtful != 0:
                lane = lowest_bit(doubtful)
                doubtful &= doubtful - 1
                j = positive(row_at(order, walk.leaf, lane))
                shift = wp.vec3i(0)
                if periodic:
                    shift = image_shift - wraps[j]
                listed = is_listed(i, j, shift, half)
                if not (listed and wp.length(pair_vector(position, positions[j], shift, cell)) < cutoff):
                    hits ^= 1 << lane
            if counting:
                end += wp.int64(wp.bit_count(hits))
                continue
            while hits != 0:
                j = positive(row_at(order, walk.leaf, lowest_bit(hits)))
                hits &= hits - 1
                to_j[positive(end)] = wp.int64(j)
                if periodic:
                    to_shifts[positive(end)] = image_shift - all_wraps[j]
                end += wp.int64(1)
    if counting:
        record_count(starts, i, end)
    else:
        write_pairs(
            i,
            int(starts[i]),
            int(end),
            packed(positions),
            periodic,
            cell,
            packed(edge_i),
            to_j,
            to_shifts,
            packed(vectors),
            packed(distances),
        )


@wp.func
def rounding_slack(point: Any, cutoff: Any):
    epsilon = type(cutoff)(wp.where(type(cutoff)(1.0) + type(cutoff)(1e-10) == type(cutoff)(1.0), 1e-6, 1e-9))
    return epsilon * (wp.max(wp.abs(point)) + cutoff)


def filter_candidates(
    first: int,
    candidate_starts: wp.array[wp.int64],
    candidate_j: wp.array[wp.int64],
    candidate_shifts: wp.array[wp.vec3i],
    cells: wp.array[wp.mat33d],
    positions: wp.array[wp.vec3],
    batch: wp.array[wp.int64],
    cutoff: float,
    starts: wp.array[wp.int64],
    edge_i: wp.array[wp.int64],
    edge_j: wp.array[wp.int64],
    shifts: wp.array[wp.vec3i],
    vectors: wp.array[wp.vec3],
    distances: wp.array[float],
) -> None:
    """`find_neighbors` for a skin: the same two runs, over a longer list instead of the tree."""
    i = first + wp.tid()
    counting = distances.shape[0] == 0
    periodic, cell = cells.shape[0] > 0, wp.mat33d()
    if periodic:
        cell = cells[lattice_of(batch, i, cells.shape[0])]
    end, stop = int(0), int(0)
    if not counting:
        if starts[i + 1] > wp.int64(distances.shape[0]):  # overflowing `max_pairs`
            return
        end = int(starts[i])
        stop = int(starts[i + 1])
    position = positions[i]
    atoms, from_j, from_shifts = packed(positions), packed(candidate_j), packed(candidate_shifts)
    to_j, to_shifts = packed(edge_j), packed(shifts)
    candidate, last = positive(candidate_starts[i]), int(candidate_starts[i + 1])
    while candidate < last:
        j = positive(from_j[candidate])
        shift = wp.vec3i(0)
        if periodic:
            shift = from_shifts[candidate]
        if end < stop:  # a miss is written too, then overwritten: cheaper than a branch
            to_j[positive(end)] = wp.int64(j)
            to_shifts[positive(end)] = shift
        end += int(wp.length(pair_vector(position, atoms[j], shift, cell)) < cutoff)
        candidate += 1
    if counting:
        starts[i + 1] = wp.int64(end)
    else:
        write_pairs(
            i,
            int(starts[i]),
            end,
            atoms,
            periodic,
            cell,
            packed(edge_i),
            to_j,
            to_shifts,
            packed(vectors),
            packed(distances),
        )


def pad_pairs(
    first: int,
    cutoff: float,
    starts: wp.array[wp.int64],
    edge_i: wp.array[wp.int64],
    edge_j: wp.array[wp.int64],
    shifts: wp.array[wp.vec3i],
    vectors: wp.array[wp.vec3],
    distances: wp.array[float],
) -> None:
    slot = first + wp.tid()
    total = starts[starts.shape[0] - 1]
    overflowed = total > wp.int64(distances.shape[0])
    if overflowed or wp.int64(slot) >= total:
        edge_i[slot] = wp.int64(-1)
        edge_j[slot] = wp.int64(-1)
        shifts[slot] = wp.vec3i(0)
        vectors[slot] = type(vectors[0])(wp.where(overflowed, type(cutoff)(wp.nan), type(cutoff)(0.0)))
        distances[slot] = wp.where(overflowed, type(cutoff)(wp.nan), cutoff)


def empty_pairs(size: Any, like: torch.Tensor, make: Any = allocate) -> list[torch.Tensor]:
    layouts = ((2, size), torch.int64), ((size, 3), torch.int32), ((size, 3), like.dtype), ((size,), like.dtype)
    return [make(shape, dtype=dtype, device=like.device) for shape, dtype in layouts]


@torch.library.custom_op(f"{OP_NAMESPACE}::neighbor_list", mutates_args=())
def neighbor_list_op(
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
    may_wait = max_pairs is None or not positions.is_cuda
    positions = positions.contiguous()
    if max_pairs is not None:
        refuse_pairs(max_pairs, max_pairs, pair_bytes, "max_pairs", positions.device)
    kernel: Any = filter_candidates
    search: tuple[Any, ...] = ()
    if candidate_starts is not None:
        cells = None if cell is None else cell.double().reshape(-1, 3, 3).contiguous()
        search = (candidate_starts, candidate_j, candidate_shifts, cells, positions, batch, cutoff)
    elif atoms:
        if may_wait:
            check_values("positions", positions, "batch", batch)
        periodic = wrap(positions, cutoff, cell, pbc, axes, batch)
        if may_wait and cell is not None:
            check_lattices(periodic, cell, batch, cutoff, pair_bytes)
        tree = build_tree(periodic.wrapped, batch)
        # A CUDA warp wants neighboring atoms; a CPU core wants to write the result front to back.
        atoms_order = tree.order if positions.is_cuda else None
        kernel, search = find_neighbors, (*tree, *periodic, positions, batch, atoms_order, cutoff, half)

    starts = new_counts(atoms, pair_limit(pair_bytes, positions.device) if may_wait else 2**62, positions.device)
    launch(kernel, atoms, positions, *search, starts, None, None, None, None, None, grain=512)
    if may_wait:
        total = total_pairs(starts, pair_bytes, cause)
    else:
        running_sum(starts)
    size = total if max_pairs is None else max_pairs
    edge_index, shifts, vectors, distances = empty_pairs(size, positions)
    outputs = (starts, *edge_index.unbind(), shifts, vectors, distances)
    if size:
        launch(kernel, atoms, positions, *search, *outputs, grain=256)
    if max_pairs is not None:
        launch(pad_pairs, size, positions, cutoff, *outputs, grain=2**17)
    return edge_index, shifts, vectors, distances, starts[-1].clone()


@neighbor_list_op.register_fake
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
    batch, edge_index, shifts, vectors, distances = ctx.saved_tensors
    pull = torch.zeros_like(vectors) if grads[2] is None else grads[2]
    if grads[3] is not None:  # a pair at distance zero has no direction, and pulls with zero
        pull = pull + vectors * (grads[3] / torch.where(distances == 0, torch.inf, distances))[:, None]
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
            cell_grad = pull.new_zeros(ctx.cell_shape).index_add(0, batch, by_atom)
        cell_grad = cell_grad + 0 * distances[:1].sum() if ctx.padded else cell_grad
    return positions_grad, cell_grad, *[None] * 9


neighbor_list_op.register_autograd(pair_gradients, setup_context=save_pairs)


def parse_atoms(positions: Any, cell: Any, pbc: Periodicity, batch: Any) -> tuple[Any, ...]:
    """Check the inputs, and return the op's first five arguments."""
    check_tensor("positions", positions, FLOATS)
    if positions.ndim != 2 or positions.shape[1] != 3 or positions.shape[0] > MAX_ROWS:
        raise ValueError(f"positions must have shape (N, 3), N up to {MAX_ROWS:,}, got {tuple(positions.shape)}")
    batch = None if batch is None else check_batch("batch", batch, positions)
    return positions.to(search_dtype(positions.dtype)), *parse_cell(positions, cell, pbc, batch), batch


def parse_options(cutoff: Any, half: Any, max_pairs: Any, dtype: torch.dtype) -> tuple[float, bool, int | None]:
    if not isinstance(half, bool):
        raise TypeError(f"half must be a bool, got {type(half).__name__}")
    cutoff = check_length("cutoff", cutoff, dtype, allow_zero=False)
    return cutoff, half, None if max_pairs is None else check_count("max_pairs", max_pairs, 1)


def as_result(outputs: tuple[torch.Tensor, ...], dtype: torch.dtype) -> NeighborListResult:
    edge_index, shifts, vectors, distances, num_pairs = outputs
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
    return as_result(neighbor_list_op(*atoms, *options, None, None, None), positions.dtype)


def same_value(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.dtype == b.dtype and a.device == b.device and torch.equal(a, b)
    return type(a) is type(b) and a == b


class NeighborList(torch.nn.Module):
    """`neighbor_list` as a module. With a skin, it searches to `cutoff + skin` and only filters those
    candidates until an atom has moved half the skin, or the cell, batch or atom count changes.

    That test reads the device, so the skin is not used under `torch.compile`, nor on CUDA with `max_pairs`.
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
        may_wait = not torch.compiler.is_compiling() and (self.max_pairs is None or not positions.is_cuda)
        candidates = self._candidates(*atoms) if self.skin and may_wait and len(positions) else (None,) * 3
        return as_result(neighbor_list_op(*atoms, *options, *candidates), positions.dtype)

    def _candidates(self, positions: torch.Tensor, *system: Any) -> tuple[torch.Tensor, ...]:
        positions = positions.detach()
        settings = (*system, self.cutoff, self.skin, self.half_list, positions.shape, positions.dtype, positions.device)
        if (saved := self._saved) is not None and all(map(same_value, settings, saved[1])):
            moves = positions - saved[0] if positions.is_cuda else positions.numpy() - saved[0].numpy()
            if ((moves * moves).sum(1) <= (self.skin / 2) ** 2).all():
                return saved[2]
        settings = tuple(value.detach().clone() if isinstance(value, torch.Tensor) else value for value in settings)
        reach = (self.cutoff + self.skin) * (1 + 1e-5)  # rounding must not eat into the skin
        (i, j), shifts, *_ = neighbor_list_op(positions, *settings[:4], reach, self.half_list, None, None, None, None)
        candidates = torch.searchsorted(i, torch.arange(len(positions) + 1, device=i.device)), j, shifts
        self._saved = positions.clone(), settings, candidates
        self.searches += 1
        return candidates

    def extra_repr(self) -> str:
        return f"cutoff={self.cutoff}, half={self.half_list}, skin={self.skin}, max_pairs={self.max_pairs}"
