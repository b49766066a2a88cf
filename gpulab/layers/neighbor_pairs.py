"""The neighbor list's kernels with a thread for each pair: test candidate pairs, and write the result."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import warp as wp

from gpulab.layers.search.compiling import KERNEL_OPTIONS, per_precision
from gpulab.layers.search.cpu import allocate
from gpulab.layers.search.devices import on_cuda_path
from gpulab.layers.search.launch import launch, set_fields
from gpulab.layers.search.memory import fits, too_large
from gpulab.layers.search.packs import load, load_wide, store
from gpulab.layers.search.tally import budget_of, give_up, new_tally, pair_budget, read_total

SHIFTED = wp.int64(2**31)  # a record is two numbers, `a << 32 | b`, plus this bit if a shift is stored beside it
BAD_VALUES = (
    "neighbor_list needs finite positions within its limits, a cell that is neither singular nor tiny beside the "
    "cutoff, and a batch that is not negative and has its cells. To see the fault, call it without max_pairs"
)
MORE_ROOM = "Raise max_pairs, or pass on_overflow='nan' and compare num_pairs with it"


class Call(NamedTuple):
    positions: torch.Tensor  # (N, 3)
    cell: torch.Tensor | None  # (3, 3) for all systems, or (B, 3, 3)
    pbc: torch.Tensor | None  # (1, 3) or (B, 3)
    batch: torch.Tensor | None  # (N,)
    cutoff: float
    half: bool
    max_pairs: int | None
    loop: bool = False
    pad_index: int | None = None
    on_overflow: str = "raise"
    ordered: bool = False  # by `j` and the shift too, not only by `i`


@wp.struct
class Records:
    """Each record is two numbers and a shift: the atoms `i` and `j` of a pair, or a pack and the mask of its hits.
    Most have no shift, and then cost only one store and one load."""

    numbers: wp.array[wp.int64]
    shifts: wp.array[wp.vec3i]


@wp.struct
class Candidates:
    every_pair: bool  # of a small molecule. Otherwise the candidates are the records.
    records: Records
    wrapped: bool  # since the records were written, by so many periodic cells for each atom
    jumps: wp.array[wp.vec4i]
    picked: bool  # pair p of the result is candidate `picks[p]`. Otherwise it is candidate p.
    picks: wp.array[wp.int64]


@wp.func
def write_record(records: Records, row: int, a: int, b: int, shift: wp.vec3i):
    numbers = wp.int64(a) << wp.int64(32) | wp.int64(b)
    if not is_zero(shift):
        store(records.shifts, row, shift)
        numbers |= SHIFTED
    store(records.numbers, row, numbers)


@wp.func
def read_record(records: Records, row: int) -> tuple[int, int, wp.vec3i]:
    numbers = load(records.numbers, row)
    shift = load(records.shifts, row) if numbers & SHIFTED != 0 else wp.vec3i()
    return int(numbers >> wp.int64(32)), int(numbers & ~SHIFTED), shift


@wp.func
def read_candidate(atoms: Any, candidates: Candidates, row: int) -> tuple[int, int, wp.vec3i]:
    if candidates.every_pair:
        return row // atoms.positions.shape[0], row % atoms.positions.shape[0], wp.vec3i()
    i, j, shift = read_record(candidates.records, row)
    if candidates.wrapped:
        shift += xyz(load_wide(candidates.jumps, i) - load_wide(candidates.jumps, j))
    return i, j, shift


@wp.func
def is_zero(shift: wp.vec3i) -> bool:
    return (shift[0] | shift[1] | shift[2]) == 0


@wp.func
def xyz(padded: Any):
    return wp.vector(padded[0], padded[1], padded[2])


@wp.func
def system_of(atoms: Any, i: int) -> wp.int64:
    return load(atoms.batch, i) if atoms.batched else wp.int64(0)


@wp.func
def cell_of(atoms: Any, i: int) -> int:
    return wp.clamp(int(atoms.batch[i]), 0, atoms.cells.shape[0] - 1) if atoms.cell_per_system else 0


@wp.func
def pair_vector(atoms: Any, i: int, j: int, shift: wp.vec3i):
    """The one formula that decides a pair. It is exactly antisymmetric, so both directions agree."""
    start, end = xyz(load_wide(atoms.positions, i)), xyz(load_wide(atoms.positions, j))
    if is_zero(shift):
        return end - start
    # Two long vectors cancel here, which float32 cannot afford.
    return type(start)(wp.vec3d(end) - wp.vec3d(start) + wp.vec3d(shift) * load(atoms.cells, cell_of(atoms, i)))


@wp.func
def is_listed(atoms: Any, i: int, j: int, shift: wp.vec3i) -> bool:
    direction = j - i  # a half list keeps the positive direction. An atom's own images go by their shift.
    for axis in range(3):
        direction = wp.where(direction == 0, shift[axis], direction)
    return (direction >= 0 or not atoms.half) and wp.length(pair_vector(atoms, i, j, shift)) < atoms.cutoff


@wp.func
def copy_atom(atoms: Any, i: int, position: Any):
    atoms.positions[i] = wp.vector(position[0], position[1], position[2], position[2])
    if not (wp.isfinite(position) and system_of(atoms, i) >= 0):
        give_up(atoms.tally)


@wp.func
def rows_used(atoms: Any, out: Any) -> int:
    """How many pairs there are, or -1 if they do not fit."""
    total = load(atoms.tally, atoms.tally.shape[0] - 2)
    return wp.where(budget_of(atoms.tally) >= 0 and total <= out.i.shape[0], int(total), -1)


@wp.func
def write_pair(out: Any, row: int, i: int, j: int, shift: wp.vec3i, vector: Any):
    store(out.i, row, wp.int64(i))
    store(out.j, row, wp.int64(j))
    store(out.shifts, row, shift)
    store(out.vectors, row, vector)
    store(out.distances, row, wp.length(vector))


@per_precision
def pair_kernels(dtype: torch.dtype) -> SimpleNamespace:
    real: Any = wp.dtype_from_torch(dtype)
    vec3: Any = wp.types.vector(3, real)

    @wp.struct
    class Atoms:
        positions: wp.array[wp.types.vector(4, real)]  # padded, so that one wide load reads a position
        cutoff: real
        half: bool
        loop: bool
        batched: bool
        batch: wp.array[wp.int64]
        periodic: bool
        cell_per_system: bool
        cells: wp.array[wp.mat33d]  # with zeros for the rows of open axes
        fixed_shape: bool
        tally: wp.array[wp.int64]

    @wp.struct
    class Pairs:
        i: wp.array[wp.int64]
        j: wp.array[wp.int64]
        shifts: wp.array[wp.vec3i]
        vectors: wp.array[vec3]
        distances: wp.array[real]

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def copy_atoms(first: int, atoms: Atoms, given: wp.array[vec3]) -> None:
        """A thread for each atom: pad its position."""
        i = first + wp.tid()
        copy_atom(atoms, i, given[i])

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def test_pairs(first: int, atoms: Atoms, candidates: Candidates, keep: wp.array[bool]) -> None:
        """A thread for each pair of a small molecule: does it belong in the list?"""
        row = first + wp.tid()
        i, j, shift = read_candidate(atoms, candidates, row)
        may_pair = (i != j or atoms.loop) and system_of(atoms, i) == system_of(atoms, j)
        store(keep, row, may_pair and is_listed(atoms, i, j, shift))

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def write_pairs(first: int, atoms: Atoms, candidates: Candidates, out: Pairs) -> None:
        """A thread for each pair, so that neighboring threads write neighboring rows of each output."""
        row = first + wp.tid()
        if not atoms.fixed_shape or row < rows_used(atoms, out):
            candidate = int(load(candidates.picks, row)) if candidates.picked else row
            i, j, shift = read_candidate(atoms, candidates, candidate)
            write_pair(out, row, i, j, shift, pair_vector(atoms, i, j, shift))

    @wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
    def pad_pairs(first: int, atoms: Atoms, pad_index: int, out: Pairs) -> None:
        """A thread for each row: mark it as unused, or as NaN if the pairs did not fit."""
        row, used = first + wp.tid(), rows_used(atoms, out)
        if used < 0:
            write_pair(out, row, pad_index, pad_index, wp.vec3i(), vec3(real(wp.nan)))
        elif row >= used:
            x = wp.where(pad_index < 0, real(0.0), atoms.cutoff)
            write_pair(out, row, pad_index, pad_index, wp.vec3i(), vec3(x, real(0.0), real(0.0)))
            out.distances[row] = atoms.cutoff

    return SimpleNamespace(Atoms=Atoms, Pairs=Pairs, copy=copy_atoms, test=test_pairs, write=write_pairs, pad=pad_pairs)


def pair_bytes(positions: torch.Tensor) -> int:
    return 28 + 4 * positions.itemsize


def may_wait(call: Call) -> bool:
    """Whether the host may read the count of the pairs."""
    return call.max_pairs is None or not on_cuda_path(call.positions.device)


def fill_atoms(atoms: Any, call: Call, tally_rows: int) -> None:
    positions, cell, pbc, batch, cutoff, half, max_pairs, loop, *_ = call
    device, bytes_each = positions.device, pair_bytes(positions)
    if max_pairs is not None and not fits(max_pairs * bytes_each, device):
        raise too_large(f"max_pairs={max_pairs:,}", max_pairs * bytes_each, device)
    atoms.cutoff, atoms.half, atoms.loop, atoms.fixed_shape = cutoff, half, loop, max_pairs is not None
    tally = new_tally(tally_rows, pair_budget(bytes_each, device) if may_wait(call) else 2**62, device)
    set_fields(atoms, positions=positions.new_empty(len(positions), 4), tally=tally)
    if batch is not None:
        set_fields(atoms, batched=True, batch=batch, cell_per_system=cell is not None and cell.ndim == 3)
    if cell is not None and pbc is not None:
        set_fields(atoms, periodic=True, cells=cell.double().where(pbc[:, :, None], 0))


def empty_outputs(size: Any, positions: torch.Tensor) -> list[torch.Tensor]:
    real = positions.dtype
    layouts = ((size, 3), real), ((size,), real), ((2, size), torch.int64), ((size, 3), torch.int32)
    return [allocate(shape, dtype, positions.device) for shape, dtype in layouts]


def assert_count(call: Call, tally: torch.Tensor) -> None:
    """What the host would check if it could wait. The device does it, as it does for an index out of range."""
    torch._assert_async(tally[-1] >= 0, BAD_VALUES)
    if call.max_pairs is not None and call.on_overflow == "raise":
        message = f"the pairs do not fit in max_pairs={call.max_pairs:,}. {MORE_ROOM}"
        torch._assert_async(tally[-2] <= call.max_pairs, message)


def new_pairs(call: Call, atoms: Any) -> tuple[Any, Any]:
    """Make room for the pairs that were counted. Returns the outputs and their struct, or Nones if there is no room."""
    positions, tally, kernels = call.positions, atoms.tally.tensor, pair_kernels(call.positions.dtype)
    count: int | None = None
    if not may_wait(call):
        assert_count(call, tally)
    elif (count := read_total(tally, pair_bytes(positions))) is None:
        return None, None
    elif call.max_pairs is not None and count > call.max_pairs and call.on_overflow == "raise":
        raise ValueError(f"the {count:,} pairs do not fit in max_pairs={call.max_pairs:,}. {MORE_ROOM}")
    vectors, distances, edge_index, shifts = outputs = empty_outputs(call.max_pairs or count, positions)
    i, j = edge_index
    out = set_fields(kernels.Pairs(), i=i, j=j, shifts=shifts, vectors=vectors, distances=distances)
    pad_index = -1 if call.pad_index is None else call.pad_index
    launch(kernels.pad, call.max_pairs or 0, positions.device, atoms=atoms, pad_index=pad_index, out=out)
    return (*outputs, tally[-2].clone()), out


def write_kept(call: Call, atoms: Any, candidates: Candidates, keep: torch.Tensor) -> Any:
    """The outputs for the candidates that passed their test, or None if the budget was spent."""
    kernels, device = pair_kernels(call.positions.dtype), call.positions.device
    # NumPy finds the kept ones twenty times as fast as torch does on a CPU.
    picks = None if on_cuda_path(device) else torch.from_numpy(keep.numpy().nonzero()[0])
    atoms.tally.tensor[:1].fill_(keep.sum() if picks is None else len(picks))
    outputs, out = new_pairs(call, atoms)
    if outputs:
        picks = keep.nonzero_static(size=out.i.size)[:, 0] if picks is None else picks
        set_fields(candidates, picked=True, picks=picks)
        launch(kernels.write, out.i.size, device, brief=True, atoms=atoms, candidates=candidates, out=out)
    return outputs


def filter_every_pair(call: Call) -> Any:
    kernels, given = pair_kernels(call.positions.dtype), call.positions
    atoms = kernels.Atoms()
    fill_atoms(atoms, call, tally_rows=1)
    launch(kernels.copy, len(given), given.device, atoms=atoms, given=given)
    candidates, keep = set_fields(Candidates(), every_pair=True), given.new_empty(len(given) ** 2, dtype=torch.bool)
    launch(kernels.test, len(keep), given.device, atoms=atoms, candidates=candidates, keep=keep)
    return write_kept(call, atoms, candidates, keep)
