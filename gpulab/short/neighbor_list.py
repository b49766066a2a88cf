"""Each cell is cut into bins, and the atoms are sorted by bin. A thread for each atom walks the bins around it twice:
to find and count its pairs, and to list them. A thread for each pair then measures it. A CPU uses one core.

Limits, all checked: float32 or float64; a cutoff from 1e-15 to 1e15; a million systems; atoms and cells within 10,000
cutoffs of the origin; periodic axes at least a tenth of the cutoff thick; no forward mode or `torch.func.grad`; 30
million pairs, or `max_pairs` if that is more, among an estimated 64 times as many candidates."""

import functools
import re
from typing import Any, NamedTuple

import torch
import warp as wp
from torch import Tensor

MAX_PAIRS, MAX_SYSTEMS, MAX_CUTOFFS = 30_000_000, 1_000_000, 10_000
BIN_SIZE = wp.vec3(1.01, 1.01, 1.01 / 3)  # in cutoffs, with a margin for rounding. Flat bins fit a sphere closer.
MASK_BITS, SAVED_MASKS = 31, 32  # a mask has a bit for each candidate. The first walk saves each atom's first masks.
OP_NAME = "gpulab_short_" + re.sub(r"\W", "_", __name__, flags=re.ASCII) + "::neighbor_list"  # one for each copy
warp_kernel = wp.kernel(module="unique", enable_backward=False, grid_stride=False, module_options={"fuse_fp": False})
torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")  # after freeing this, glibc reuses large results' pages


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
    """A table of all bins could be huge, so bins share buckets. A step along z leads to the next bucket, and one along
    x or y skips 24.5% or 43% of the table. So no two bins around an atom share one, which would list a pair twice."""
    buckets = search.starts.shape[0] - 1  # a power of two
    share = wp.dot(wp.vec3ui(wp.vec3i(at[0], at[1], system)), wp.vec3ui(0x3EC05657, 0x6E1EF25B, 0x6A09E667))  # of 2**32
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
def lowest_bit(mask: int) -> int:
    return (wp.cast(float(mask & -mask), wp.int32) >> 23) - 127  # that bit alone is a power of two: read its exponent


@wp.func
def find_pairs(search: Search, positions: Any, place: int, image: wp.vec3i, start: int, count: int) -> int:
    """Test the atom at `place` against an image of the `count` atoms from `start` on. Returns a mask of its pairs."""
    points = wp.array(ptr=search.points.ptr & ~wp.uint64(15), shape=(search.points.shape[0],), dtype=wp.vec4)
    i, here = int(search.order[place]), wp.vec4(points[place])  # shown that they are aligned, CUDA needs one load
    doubt, lists_itself = 3e-6 * (1.0 + wp.length(here[:3])), bool(search.loop)  # `doubt` bounds float32's rounding
    if wp.dot(image, image) > 0:
        cell = wp.mat33(search.cells[search.cell_of[i]]) * (1.0 / float(search.cutoff))
        here[:3] -= wp.vec3(image) * cell  # move the atom the opposite way
        doubt += 3e-6 * wp.length(wp.vec3(image)) * wp.sqrt(wp.ddot(cell, cell))
        lists_itself = not search.half or wp.dot(image, wp.vec3i(10_000, 100, 1)) > 0  # one of two opposite images
    mask, sure = wp.int32(0), wp.int32(0)
    for bit in range(count):
        square = wp.length_sq(points[start + bit] - here)
        mask |= int(square < 1.0 + doubt) << bit
        sure |= int(square < 1.0 - doubt) << bit
    if not lists_itself and start <= place < start + count:
        mask &= ~(1 << (place - start))
    unsettled = mask if search.half else mask & ~sure  # in a full list, only the rare pair at the very cutoff
    while unsettled != 0:
        j, lowest = int(search.order[start + lowest_bit(unsettled)]), unsettled & -unsettled
        if search.half and j < i:
            mask -= lowest
        elif lowest & sure == 0:
            distance = wp.length(pair_vector(search, positions, i, j, image + search.wraps[i] - search.wraps[j]))
            mask -= 0 if distance < type(distance)(search.cutoff) else lowest
        unsettled -= lowest
    return mask


@warp_kernel
def visit_neighbors(search: Search, positions: Any, writing: bool, slots: wp.array[wp.int64]) -> None:
    """A thread for each atom, in sorted order. It moves its slot on by its pairs, and lists them if `writing`."""
    place = wp.tid()
    i, system = int(search.order[place]), int(search.points[place][3]) // 2
    bins, reach = wp.vec3i(search.bins[search.cell_of[i]]), search.reach[search.cell_of[i]]
    first, last = search.bin_of[i] - reach, search.bin_of[i] + reach
    slot, masks = int(slots[i]), wp.int32(0)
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
                            search.edge_index[0, slot] = wp.int64(i)
                            search.edge_index[1, slot] = wp.int64(search.order[start + lowest_bit(mask)])
                        if writing and wp.dot(image, image) > 0:  # the rest stay zero, which spares scattered stores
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
warp_stream = functools.cache(wp.stream_from_torch)  # kept, because dropping one unregisters its stream from Warp


def to_warp(tensor: Tensor) -> wp.array:
    """An array of numbers, vectors or matrices, in the tensor's memory. An empty one may have any strides."""
    scalar, shape = wp.dtype_from_torch(tensor.dtype), tensor.shape[1:]
    element = scalar if not shape else wp.mat33d if len(shape) == 2 else wp.types.vector(shape[0], scalar)
    return wp.from_torch(tensor if len(tensor) else tensor.new_empty(0, *shape), element, requires_grad=False)


def launch_on(kernel: wp.Kernel, threads: int, device: torch.device, *values: Any) -> None:
    """On CUDA, use torch's stream, so that the kernel runs after the torch calls that make its inputs."""
    inputs = [to_warp(value) if isinstance(value, Tensor) else value for value in values]
    stream = warp_stream(torch.cuda.current_stream(device)) if device.type == "cuda" else None
    with torch.cuda.device(device if stream else -1):  # or Warp would leave this GPU as the current one
        wp.launch(kernel, threads, inputs, device=str(device), stream=stream, block_dim=64)


def sort_atoms(search: Search, positions: Tensor, batch: Tensor, pbc: Tensor, cell_of: Tensor) -> Tensor:
    """Fill the tables of `search`. Returns the number of atoms in each atom's bucket."""
    atoms, buckets = len(positions), torch.empty_like(batch)
    points, starts = batch.new_empty(atoms, 4).float(), batch.new_empty(2 ** (4 * atoms + 256).bit_length() + 1)
    search.cell_of, search.points, search.starts = map(to_warp, (cell_of, points, starts))
    search.wraps, search.bin_of = map(to_warp, batch.new_empty(2, atoms, 3))
    launch_on(bin_atom, atoms, positions.device, search, positions, batch, pbc, buckets)
    sizes = torch.zeros_like(starts).index_add_(0, buckets, torch.ones_like(buckets))
    torch.cumsum(sizes, 0, out=starts).sub_(sizes)
    order = buckets.argsort(stable=True).int()
    points.copy_(points.index_select(0, order))
    search.order, search.masks = to_warp(order), wp.from_torch(batch.new_empty(SAVED_MASKS + 1, atoms))
    return sizes.index_select(0, buckets)


@torch.library.custom_op(OP_NAME, mutates_args=())
def search_op(
    positions: Tensor, cells: Tensor, cell_of: Tensor, pbc: Tensor, batch: Tensor,
    cutoff: float, half: bool, loop: bool, pad_index: int | None, max_pairs: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    def require(condition: Tensor, message: str) -> None:
        if max_pairs and condition.is_cuda:
            torch._assert_async(condition.all(), message)  # the host does not wait, and a failure stops what follows
        elif not condition.all():
            raise ValueError(message)

    if (max_pairs is not None and not 0 < max_pairs <= 10**9) or (pad_index or 0) < 0:
        raise ValueError(f"max_pairs must be from 1 to 1e9, and pad_index at least 0, got {max_pairs} and {pad_index}")
    cells, pbc = cells.where(pbc[..., None], 0).double().contiguous(), pbc.expand(len(cells), 3).int().contiguous()
    positions, device, most_tests = positions.contiguous(), positions.device, 64 * max(MAX_PAIRS, max_pairs or 0)
    near = torch.cat([positions.abs(), cells.abs().sum(1)]) <= MAX_CUTOFFS * cutoff
    require(near, f"positions and cell must be finite, and within {MAX_CUTOFFS:,} cutoffs of the origin")
    named = (batch >= 0) & (batch < MAX_SYSTEMS) & (cell_of < len(cells))
    require(named, f"batch must name systems from 0 to {MAX_SYSTEMS - 1:,}, and cell must hold each one's cell")

    wp.init()
    search, inverses, bins, reach = Search(), torch.empty_like(cells), torch.zeros_like(pbc), torch.zeros_like(pbc)
    search.cutoff, search.half, search.loop = cutoff, half, loop
    search.cells, search.inverses, search.bins, search.reach = map(to_warp, (cells, inverses, bins, reach))
    launch_on(cut_cells, len(cells), device, search, pbc)
    require(reach > 0, "each periodic axis needs a cell that is at least a tenth of the cutoff thick")
    tests = sort_atoms(search, positions, batch.int(), pbc, cell_of) * (2 * reach + 1).prod(1)[cell_of]
    require(tests.sum() <= most_tests, f"cutoff={cutoff} gives over {most_tests:,} candidates. Check its unit.")

    launch_on(visit_neighbors, len(positions), device, search, positions, False, counts := torch.zeros_like(cell_of))
    num_pairs, room = counts.sum(), max_pairs or MAX_PAIRS
    require(num_pairs <= room, f"the pairs do not fit in {room:,} slots. Check the cutoff's unit, or raise max_pairs.")
    edge_index, shifts, vectors, distances, _ = empty_result(positions, max_pairs or int(num_pairs))
    if max_pairs:
        edge_index.fill_(-1 if pad_index is None else pad_index)
        vectors.zero_()[:, 0].fill_(0 if pad_index is None else cutoff)
        distances.fill_(cutoff)
    search.edge_index, search.shifts = wp.from_torch(edge_index), to_warp(shifts.zero_())
    launch_on(visit_neighbors, len(positions), device, search, positions, True, counts.cumsum(0) - counts)
    launch_on(measure_pairs, len(distances), device, search, positions, num_pairs[None], vectors, distances)
    return edge_index, shifts, vectors, distances, num_pairs


@search_op.register_fake
def empty_result(positions: Tensor, *others: Any) -> tuple[Tensor, ...]:
    slots = torch.library.get_ctx().new_dynamic_size() if others[-1] is None else others[-1]  # the last is their number
    new = positions.new_empty
    return new(2, slots, dtype=torch.int64), new(slots, 3, dtype=torch.int32), new(slots, 3), new(slots), new(()).long()


def pair_gradients(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    """Plain torch, so that autograd can differentiate it again. Padding and a distance of zero pull with zero."""
    cells, cell_of, edge_index, shifts, vectors, distances, num_pairs = ctx.saved_tensors
    atoms, slots = cell_of.shape[0], torch.arange(distances.shape[0], device=distances.device)
    pull = grads[2].T + vectors.T * (grads[3] / distances.where(distances != 0, torch.inf))
    pull = pull.where(slots < num_pairs, 0)
    i, j = edge_index.where(slots < num_pairs, slots % (atoms + 1))  # a GPU would queue padding that names one atom
    by_position = pull.new_zeros(3, atoms + 1).index_add(1, j, pull).index_add(1, i, -pull)[:, :-1].T
    if not ctx.needs_input_grad[1]:
        return by_position, *[None] * 9
    by_atom = torch.cat([pull.new_zeros(3, atoms + 1).index_add(1, i, pull * row) for row in shifts.T]).T[:-1].double()
    return by_position, by_atom.new_zeros(cells.shape[0], 9).index_add(0, cell_of, by_atom).view(-1, 3, 3), *[None] * 8


search_op.register_autograd(
    pair_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:3], *output)
)


def neighbor_list(
    positions: Tensor, cutoff: float, *, cell: Tensor | None = None, pbc: Any = None, batch: Tensor | None = None,
    half: bool = False, max_pairs: int | None = None, loop: bool = False, pad_index: int | None = None,
) -> NeighborListResult:  # fmt: skip
    """Every pair of atoms at a distance `< cutoff`. `cell` has the lattice vectors in rows, and `batch` names each
    atom's system, in any order. `half` keeps `i <= j`, and `loop` adds each atom's pair with itself.
    With `max_pairs`, unused slots have the distance `cutoff`, and index -1 with a zero vector, or `pad_index` with the
    vector `(cutoff, 0, 0)`. Pairs that do not fit are an error. CUDA then does not make the host wait, unless it must
    copy a list or a CPU tensor as `pbc`, and it reports an overflow or a bad value by an assertion on the device."""
    if getattr(positions, "dtype", None) not in (torch.float32, torch.float64) or positions.shape[1:] != (3,):
        raise TypeError("positions must be a float32 or float64 tensor of shape (N, 3)")
    if not (isinstance(cutoff, (int, float)) and 1e-15 <= cutoff <= 1e15):
        raise ValueError(f"cutoff must be a Python number from 1e-15 to 1e15, got {cutoff!r}")
    pbc = cell is not None if pbc is None else pbc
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
    if torch.autograd.forward_ad.unpack_dual(positions).primal is not positions:  # in forward mode, at any depth
        raise NotImplementedError("this neighbor list has no forward mode")  # a custom op would drop the tangents
    cell_of = batch.long() if cell.ndim == 3 or pbc.ndim == 2 else torch.zeros_like(batch, dtype=torch.int64)
    result = search_op(positions, cells, cell_of, pbc.bool(), batch.long(), cutoff, half, loop, pad_index, max_pairs)
    return NeighborListResult(*result)
