"""Each cell is cut into bins, and the atoms are sorted by bin. A thread for each atom walks the bins around it twice:
to find and count its pairs, and to list them. A thread for each pair then measures it. A CPU uses one core.

Limits, all checked: float32 or float64; a cutoff from 1e-15 to 1e15; a million systems; atoms and cells within 10,000
cutoffs of the origin; periodic axes at least a tenth of the cutoff thick; no forward mode or `torch.func.grad`; 30
million pairs, or a `max_pairs` of up to 250 million, among an estimated 64 times as many candidates."""

import functools
import re
from typing import Any, NamedTuple

import torch
import warp as wp
from torch import Tensor

__all__ = ["NeighborListResult", "neighbor_list"]
MAX_PAIRS, MAX_SLOTS = 30_000_000, 250_000_000  # without and with `max_pairs`. Warp's strides have 32 bits.
MAX_SYSTEMS, MAX_CUTOFFS = 1_000_000, 10_000  # so that float32 can tell the systems and the bins apart
BIN_SIZE = wp.vec3(1.01, 1.01, 1.01 / 3)  # in cutoffs, with a margin for rounding. Flat bins fit a sphere closer.
SKIPS = wp.vec3ui([int(share * 2**32) for share in (0.245122334, 0.430159709, 0.414213562)])  # see `bucket_of`
ROUNDING = 3e-6  # bounds float32's error in a squared distance, as a share of the coordinates' size
MASK_BITS, SAVED_MASKS = 31, 32  # a mask has a bit for each candidate. The first walk saves each atom's first masks.
OP_NAMESPACE = "gpulab_short_" + re.sub(r"\W", "_", __name__, flags=re.ASCII)  # one for each copy of this file
warp_kernel = wp.kernel(module="unique", enable_backward=False, grid_stride=False, module_options={"fuse_fp": False})
warp_stream = functools.cache(wp.stream_from_torch)  # kept, because dropping one unregisters its stream from Warp
torch.empty(33_000_000, dtype=torch.uint8, device="cpu")  # once this is freed, glibc reuses the pages of large results


class NeighborListResult(NamedTuple):
    edge_index: Tensor  # (2, E) atoms i (ascending) and j
    shifts: Tensor  # (E, 3) cell images crossed
    vectors: Tensor  # (E, 3) positions[j] - positions[i] + shifts.to(cell) @ cell
    distances: Tensor  # (E,)
    num_pairs: Tensor  # the slots in use


@wp.struct
class Search:
    cutoff: wp.float64
    half: bool
    loop: bool
    cells: wp.array[wp.mat33d]  # with zero vectors on open axes
    inverses: wp.array[wp.mat33d]  # of the cells in cutoffs, with those vectors filled in
    bins: wp.array[wp.vec3i]  # of each cell, along each axis
    reach: wp.array[wp.vec3i]  # how many of those bins the cutoff spans
    cell_of: wp.array[wp.int64]  # for each atom
    bin_of: wp.array[wp.vec3i]
    wraps: wp.array[wp.vec3i]  # the whole cells by which each atom lies outside its cell
    starts: wp.array[int]  # each bucket's first place, once the atoms are sorted by bucket
    order: wp.array[int]  # the atom at each place
    points: wp.array[wp.vec4]  # its wrapped position in cutoffs, and twice its system, which keeps the systems apart
    masks: wp.array2d[int]
    edge_index: wp.array2d[wp.int64]
    shifts: wp.array[wp.vec3i]


@warp_kernel
def cut_cells(search: Search, pbc: wp.array[wp.vec3i]) -> None:
    """A thread for each cell. An open axis gets a vector at right angles, so long that no pair crosses its faces."""
    c = wp.tid()
    basis = search.cells[c] / search.cutoff
    for axis in range(3):
        if pbc[c][axis] == 0:
            u, v = basis[(axis + 1) % 3], basis[(axis + 2) % 3]
            normal = wp.cross(u, v)
            if normal == wp.vec3d():  # at most one of the two is known yet
                normal[wp.argmin(wp.abs(u + v))] = wp.float64(1.0)
                normal -= wp.dot(normal, wp.normalize(u + v)) * wp.normalize(u + v)
            basis[axis] = wp.normalize(normal) * wp.float64(4 * MAX_CUTOFFS)
    search.inverses[c] = wp.inverse(basis)
    for axis in range(3):
        thickness = 1.0 / float(wp.length(search.inverses[c][:, axis]))
        if 0.09999 < thickness < wp.inf:  # or else the reach stays zero, which the host refuses
            search.bins[c][axis] = wp.max(int(thickness / BIN_SIZE[axis]), 1)
            search.reach[c][axis] = int(wp.ceil(1.005 * float(search.bins[c][axis]) / thickness))


@wp.func
def bucket_of(search: Search, system: int, at: wp.vec3i) -> int:
    """A table of all bins could be huge, so bins share buckets. A step along z leads to the next bucket. One in x, y
    or the system skips a share of the table, so that no two bins around an atom meet, and list a pair twice."""
    buckets = search.starts.shape[0] - 1  # a power of two
    share = wp.dot(wp.vec3ui(wp.vec3i(at[0], at[1], system)), SKIPS)  # it overflows where the table ends
    return (int(wp.uint64(share) * wp.uint64(buckets) >> wp.uint64(32)) + at[2]) & (buckets - 1)


@warp_kernel
def bin_atom(search: Search, positions: Any, batch: wp.array[int], pbc: wp.array[wp.vec3i], out: wp.array[int]) -> None:
    """A thread for each atom, which wraps it and puts its bucket in `out`. The origin is halfway along an open axis."""
    i = wp.tid()
    c, position = search.cell_of[i], wp.vec3d(positions[i]) / search.cutoff
    fractions = position * search.inverses[c] + wp.vec3d(wp.vec3i(1) - pbc[c]) * wp.float64(0.5)
    wraps = wp.vec3d(wp.floor(fractions[0]), wp.floor(fractions[1]), wp.floor(fractions[2]))
    own = wp.min(wp.vec3i(wp.cw_mul(fractions - wraps, wp.vec3d(search.bins[c]))), search.bins[c] - wp.vec3i(1))
    wrapped = wp.vec3(position - wraps * search.cells[c] / search.cutoff)
    search.points[i] = wp.vec4(wrapped[0], wrapped[1], wrapped[2], float(2 * batch[i]))
    search.wraps[i] = wp.vec3i(wraps)
    search.bin_of[i] = own
    out[i] = bucket_of(search, batch[i], own)


@wp.func
def pair_vector(search: Search, positions: Any, i: int, j: int, shift: wp.vec3i) -> Any:
    """Exactly antisymmetric, so both directions agree. Without `fuse_fp`, it also rounds alike in every kernel."""
    start, end = positions[i], positions[j]
    if shift == wp.vec3i():  # or else two long vectors cancel, which float32 cannot afford
        return end - start
    return type(start)(wp.vec3d(end) - wp.vec3d(start) + wp.vec3d(shift) * search.cells[search.cell_of[i]])


@wp.func
def find_pairs(search: Search, positions: Any, place: int, image: wp.vec3i, start: int, count: int) -> int:
    """Test the atom at `place` against an image of the `count` atoms from `start` on. Returns a mask of its pairs."""
    address = (search.points.ptr & ~wp.uint64(15)) + wp.uint64(start) * wp.uint64(16)  # if CUDA sees that this is
    candidates = wp.array(ptr=address, shape=(count,), dtype=wp.vec4)  # aligned, it reads a point in one load
    i, here = int(search.order[place]), wp.vec4(search.points[place])
    doubt = ROUNDING * (1.0 + wp.length(here[:3]))
    lists_itself = bool(search.loop)
    if wp.dot(image, image) > 0:
        cell = wp.mat33(search.cells[search.cell_of[i]]) * (1.0 / float(search.cutoff))
        here[:3] -= wp.vec3(image) * cell  # move the atom the opposite way
        doubt += ROUNDING * wp.length(wp.vec3(image)) * wp.sqrt(wp.ddot(cell, cell))
        lists_itself = not search.half or wp.dot(image, wp.vec3i(10_000, 100, 1)) > 0  # one of two opposite images
    mask, sure = wp.int32(0), wp.int32(0)
    for bit in range(count):
        square = wp.length_sq(candidates[bit] - here)
        mask |= int(square < 1.0 + doubt) << bit
        sure |= int(square < 1.0 - doubt) << bit
    for bit in range(count if search.half or mask != sure else 0):  # a full list seldom needs this second look
        j = int(search.order[start + bit])
        mask &= ~(int(search.half and j < i) << bit)
        if (mask & ~sure) & (1 << bit) != 0:  # too close to call, so measure it as the result will
            distance = wp.length(pair_vector(search, positions, i, j, image + search.wraps[i] - search.wraps[j]))
            mask &= ~(int(distance >= type(distance)(search.cutoff)) << bit)
    if not lists_itself and start <= place < start + count:
        mask &= ~(1 << (place - start))
    return mask


@warp_kernel
def visit_neighbors(search: Search, positions: Any, writing: bool, slots: wp.array[wp.int64]) -> None:
    """A thread for each atom, in sorted order. It moves its slot on by its pairs, and lists them if `writing`."""
    place = wp.tid()
    i, system = int(search.order[place]), int(search.points[place][3]) // 2
    bins, reach = wp.vec3i(search.bins[search.cell_of[i]]), search.reach[search.cell_of[i]]
    first, last = search.bin_of[i] - reach, search.bin_of[i] + reach
    slot, masks = int(slots[i]), wp.int32(0)  # how many of each came before
    for x in range(first[0], last[0] + 1):
        for y in range(first[1], last[1] + 1):
            z = first[2]
            while z <= last[2]:  # the bins along z are read as one run, up to a face or the table's end
                image = wp.vec3i(x // bins[0], y // bins[1], z // bins[2])  # a bin beyond a face lies in an image
                at = wp.vec3i(x, y, z) - wp.cw_mul(image, bins)
                bucket = bucket_of(search, system, at)
                run = wp.min(wp.vec3i(last[2] + 1 - z, bins[2] - at[2], search.starts.shape[0] - 1 - bucket))
                stop = int(search.starts[bucket + run])
                for start in range(search.starts[bucket], stop, MASK_BITS):
                    if writing and masks < SAVED_MASKS:
                        mask = int(search.masks[masks, place])
                    else:
                        mask = find_pairs(search, positions, place, image, start, wp.min(stop - start, MASK_BITS))
                        search.masks[wp.min(masks, SAVED_MASKS), place] = mask  # the last row is never read
                    while mask != 0:
                        if writing:
                            bit = (wp.cast(float(mask & -mask), wp.int32) >> 23) - 127  # the lowest bit's exponent
                            search.edge_index[0, slot] = wp.int64(i)
                            search.edge_index[1, slot] = wp.int64(search.order[start + bit])
                            if wp.dot(image, image) > 0:  # the rest stay zero, which spares scattered stores
                                search.shifts[slot] = image
                        slot += 1
                        mask &= mask - 1  # drop the lowest bit
                    masks += 1
                z += run
    slots[i] = wp.int64(slot)


@warp_kernel
def measure_pairs(search: Search, positions: Any, num_pairs: wp.array[wp.int64], vectors: Any, distances: Any) -> None:
    """A thread for each slot, so that the threads of a warp write side by side."""
    slot = wp.tid()
    if slot < int(num_pairs[0]):
        i, j = int(search.edge_index[0, slot]), int(search.edge_index[1, slot])
        search.shifts[slot] = search.shifts[slot] + search.wraps[i] - search.wraps[j]  # between the atoms as given
        vectors[slot] = pair_vector(search, positions, i, j, search.shifts[slot])
        distances[slot] = wp.length(vectors[slot])


for vec3s, floats in ((wp.array[wp.vec3], wp.array[wp.float32]), (wp.array[wp.vec3d], wp.array[wp.float64])):
    wp.overload(bin_atom, {"positions": vec3s})  # declared now, since a later one would unload a CUDA graph's kernel
    wp.overload(visit_neighbors, {"positions": vec3s})
    wp.overload(measure_pairs, {"positions": vec3s, "vectors": vec3s, "distances": floats})


def to_warp(tensor: Tensor) -> wp.array:
    """An array of numbers, vectors or matrices. Warp would refuse the strides that an empty tensor may have."""
    tensor = tensor.contiguous() if len(tensor) else tensor.new_empty(tensor.shape)
    scalar = wp.dtype_from_torch(tensor.dtype)
    element = wp.types.vector(tensor.shape[1], scalar) if tensor.ndim == 2 else scalar
    return wp.from_torch(tensor, wp.mat33d if tensor.ndim == 3 else element, requires_grad=False)


def launch_on(kernel: wp.Kernel, threads: int, search: Search, first: Tensor, *others: Any) -> None:
    """On CUDA, use torch's stream, so that the kernel runs after the torch calls that make its inputs."""
    inputs = [to_warp(value) if isinstance(value, Tensor) else value for value in (search, first, *others)]
    stream = warp_stream(torch.cuda.current_stream(first.device)) if first.is_cuda else None
    with torch.cuda.device(first.device if stream else -1):  # or Warp would leave this GPU as the current one
        wp.launch(kernel, threads, inputs, device=str(first.device), stream=stream, block_dim=64)


def sort_atoms(search: Search, positions: Tensor, batch: Tensor, pbc: Tensor) -> Tensor:
    """Fill the tables of `search`. Returns the number of atoms in each atom's bucket."""
    points, buckets = batch.new_empty(len(batch), 4, dtype=torch.float32), torch.empty_like(batch)
    starts = batch.new_empty(2 ** (4 * len(batch) + 256).bit_length() + 1)  # so many that few bins share a bucket
    search.points, search.starts = to_warp(points), to_warp(starts)
    search.wraps, search.bin_of = map(to_warp, batch.new_empty(2, len(batch), 3))
    launch_on(bin_atom, len(batch), search, positions, batch, pbc, buckets)
    sizes = torch.zeros_like(starts).index_add_(0, buckets, torch.ones_like(buckets))
    torch.cumsum(sizes, 0, out=starts).sub_(sizes)
    order = buckets.argsort(stable=True).int()
    points.copy_(points.index_select(0, order))
    search.order = to_warp(order)
    search.masks = wp.from_torch(batch.new_empty(SAVED_MASKS + 1, len(batch)))
    return sizes.index_select(0, buckets)


@torch.library.custom_op(f"{OP_NAMESPACE}::neighbor_list", mutates_args=())
def search_op(
    positions: Tensor, cells: Tensor, cell_of: Tensor, max_pairs: int | None, pbc: Tensor, batch: Tensor,
    cutoff: float, half: bool, loop: bool, pad_index: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    def require(condition: Tensor, message: str) -> None:
        if max_pairs and condition.is_cuda:
            torch._assert_async(condition.all(), message)  # the host does not wait, and a failure stops what follows
        elif not condition.all():
            raise ValueError(message)

    room = MAX_PAIRS if max_pairs is None else max_pairs
    if not 0 < room <= MAX_SLOTS or (pad_index or 0) < 0:
        raise ValueError(f"max_pairs must be 1 to {MAX_SLOTS:,} and pad_index at least 0, got {max_pairs}, {pad_index}")
    require(pbc == pbc.bool(), "pbc must hold only bools, or 0 and 1")
    pbc = pbc.expand(len(cells), 3).int()
    cells = cells.where(pbc[..., None] == 1, 0).double()
    near = torch.cat([positions.abs(), cells.abs().sum(1)]) <= MAX_CUTOFFS * cutoff
    require(near, f"positions and cell must be finite, and within {MAX_CUTOFFS:,} cutoffs of the origin")
    named = (batch >= 0) & (batch.long() < MAX_SYSTEMS) & (cell_of < len(cells))
    require(named, f"batch must name systems from 0 to {MAX_SYSTEMS - 1:,}, and cell must hold each one's cell")

    wp.init()
    bins, reach = cells.new_zeros(2, len(cells), 3, dtype=torch.int32)
    search = Search()
    search.cutoff, search.half, search.loop = cutoff, half, loop
    search.cells, search.inverses = to_warp(cells), to_warp(cells.new_empty(cells.shape))
    search.bins, search.reach, search.cell_of = map(to_warp, (bins, reach, cell_of))
    launch_on(cut_cells, len(cells), search, pbc)
    require(reach > 0, "a periodic axis needs a cell at least a tenth of the cutoff thick. Check pbc and the units.")
    candidates = sort_atoms(search, positions, batch.int(), pbc) * (2 * reach + 1).prod(1)[cell_of]
    require(candidates.sum() <= 64 * max(MAX_PAIRS, room), "too many candidates. Check the cutoff's unit.")

    counts = torch.zeros_like(cell_of)
    launch_on(visit_neighbors, len(positions), search, positions, False, counts)
    num_pairs = counts.sum()
    require(num_pairs <= room, f"the pairs do not fit in {room:,} slots. Check the cutoff's unit, or raise max_pairs.")
    edge_index, shifts, vectors, distances, _ = empty_result(positions, cells, cell_of, max_pairs or int(num_pairs))
    if max_pairs:
        edge_index.fill_(-1 if pad_index is None else pad_index)
        vectors.zero_()[:, 0].fill_(0 if pad_index is None else cutoff)
        distances.fill_(cutoff)
    search.edge_index, search.shifts = wp.from_torch(edge_index), to_warp(shifts.zero_())
    launch_on(visit_neighbors, len(positions), search, positions, True, counts.cumsum(0) - counts)
    launch_on(measure_pairs, len(distances), search, positions, num_pairs[None], vectors, distances)
    return edge_index, shifts, vectors, distances, num_pairs


@search_op.register_fake
def empty_result(positions: Tensor, cells: Tensor, cell_of: Tensor, max_pairs: int | None, *others: Any) -> Any:
    slots = torch.library.get_ctx().new_dynamic_size() if max_pairs is None else max_pairs
    new = positions.new_empty
    return new(2, slots, dtype=torch.int64), new(slots, 3, dtype=torch.int32), new(slots, 3), new(slots), new(()).long()


def pair_gradients(ctx: Any, _edges: Any, _shifts: Any, by_vector: Tensor, by_distance: Tensor, _count: Any) -> Any:
    """Plain torch, so that autograd can differentiate it again. Padding and a distance of zero pull with zero."""
    cells, cell_of, edge_index, shifts, vectors, distances, num_pairs = ctx.saved_tensors
    slots = torch.arange(distances.shape[0], device=distances.device)
    pull = by_vector.T + vectors.T * (by_distance / distances.where(distances != 0, torch.inf))
    pull = pull.where(slots < num_pairs, 0)
    zeros = pull.new_zeros(3, cell_of.shape[0] + 1)  # for each atom, and a spare one in case there are none
    i, j = edge_index.where(slots < num_pairs, slots % zeros.shape[1])  # a GPU would queue padding that names one atom
    by_position = zeros.index_add(1, j, pull).index_add(1, i, -pull)[:, :-1].T
    if not ctx.needs_input_grad[1]:
        return by_position, *[None] * 9
    by_atom = torch.cat([zeros.index_add(1, i, pull * row) for row in shifts.T]).T[:-1].double()
    return by_position, by_atom.new_zeros(cells.shape[0], 9).index_add(0, cell_of, by_atom).view(-1, 3, 3), *[None] * 8


search_op.register_autograd(
    pair_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:3], *output)
)


def neighbor_list(
    positions: Tensor, cutoff: float, *, cell: Tensor | None = None, pbc: Any = None, batch: Tensor | None = None,
    half: bool = False, max_pairs: int | None = None, loop: bool = False, pad_index: int | None = None,
) -> NeighborListResult:  # fmt: skip
    """Every pair at a distance `< cutoff`. `cell` has lattice vectors in rows, `pbc` its periodic axes (all unless set)
    and `batch` each atom's system. `half` keeps `i <= j`, and `loop` adds `(i, i)`. The spare ones of `max_pairs` slots
    have distance `cutoff`, and index -1 with a zero vector, or `pad_index` with `(cutoff, 0, 0)`. CUDA then waits only
    to copy a `pbc`, and reports a bad value, or pairs that do not fit, by an assertion on the device."""
    if getattr(positions, "dtype", None) not in (torch.float32, torch.float64) or positions.shape[1:] != (3,):
        raise TypeError(f"positions must be a float32 or float64 torch.Tensor of shape (N, 3), got {positions!r:.80}")
    if not (isinstance(cutoff, (int, float)) and 1e-15 <= cutoff <= 1e15):
        raise ValueError(f"cutoff must be a Python number from 1e-15 to 1e15, got {cutoff!r}")
    pbc = (cell is not None) if pbc is None else pbc
    pbc = positions.new_full((), int(pbc)) if isinstance(pbc, int) else torch.as_tensor(pbc, device=positions.device)
    cell = positions.new_zeros(3, 3) if cell is None else cell
    if getattr(cell, "dtype", None) != positions.dtype or cell.ndim > 3 or cell.shape[-2:] != (3, 3):
        raise TypeError(f"cell must be a {positions.dtype} tensor of shape (3, 3) or (B, 3, 3)")
    cells = cell if cell.ndim == 3 else cell.expand(pbc.shape[0] if pbc.ndim == 2 else 1, 3, 3)
    if pbc.shape not in ((), (3,), (cells.shape[0], 3)):
        raise ValueError(f"pbc must be a bool, three bools, or three for each cell, got shape {tuple(pbc.shape)}")
    batch = positions.new_zeros(positions.shape[0]).long() if batch is None and cells.shape[0] == 1 else batch
    if not isinstance(batch, Tensor) or batch.is_floating_point() or batch.shape != positions.shape[:1]:
        raise TypeError("batch must be an integer tensor of shape (N,), and several cells need one")
    if not positions.device == cell.device == batch.device:
        raise ValueError(f"cell and batch must be on {positions.device}, like the positions")
    if torch.autograd.forward_ad.unpack_dual(positions).primal is not positions:  # in forward mode, at any depth
        raise NotImplementedError("this neighbor list has no forward mode")  # a custom op would drop the tangents
    cell_of = batch.long() if cell.ndim == 3 or pbc.ndim == 2 else torch.zeros_like(batch, dtype=torch.int64)
    op = getattr(torch.ops, OP_NAMESPACE).neighbor_list  # by name, since running this file again replaces the op
    return NeighborListResult(*op(positions, cells, cell_of, max_pairs, pbc, batch, cutoff, half, loop, pad_index))
