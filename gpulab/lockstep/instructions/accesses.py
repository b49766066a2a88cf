"""Loads, stores and atomics. Each is checked for bounds and races, counted, and then carried out."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpulab.lockstep.checks.access_kinds import Access
from gpulab.lockstep.checks.accesses import check_bounds, check_race
from gpulab.lockstep.checks.triton_races import check_race_in_programs
from gpulab.lockstep.instructions.arithmetic import TYPES, on_pairs
from gpulab.lockstep.instructions.operands import Operands, Step, parts_of
from gpulab.lockstep.instructions.pointers import without_tag
from gpulab.lockstep.instructions.reductions import REDUCTIONS
from gpulab.lockstep.instructions.rounding import from_bfloat16, to_bfloat16
from gpulab.lockstep.machine.access_counts import count
from gpulab.lockstep.machine.ptx import Instruction
from gpulab.lockstep.machine.threads import Lanes

ATOMICS: dict[str, Callable[..., Any]] = {
    **REDUCTIONS,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
# Hints about caches and ordering change nothing where all threads see one memory.
CACHE_HINT = r"L[12]::(?:evict_(?:first|last|normal|unchanged)|no_allocate|cache_hint|64B|128B|256B)"
HINTS = (
    r"(?:\.(?:weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys|nc|ca|cg|cs|lu|cv|wb|wt|noftz"
    rf"|{CACHE_HINT}))*"
)
ACCESS = re.compile(
    rf"(?P<action>ld|st|atom|red){HINTS}(?:\.(?P<space>global|shared|local|const|param)(?:::cta)?)?{HINTS}"
    rf"(?:\.(?P<update>{'|'.join(ATOMICS)}){HINTS})?(?:\.v[248])?\.(?P<kind>{'|'.join(TYPES)})"
)


def reach(
    lanes: Lanes, addresses: np.ndarray, dtype: np.dtype, length: int, access: Access, merged: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray, slice | np.ndarray]]:
    """For each region that the threads touch: its values, each thread's index into them, and which threads."""
    width, parts = dtype.itemsize * length, list(lanes.wave.memory.split(addresses))
    for part in parts:
        region, chosen = part
        offsets = addresses[chosen] - region.base
        check_bounds(lanes, part, offsets, width, access)
        if region.copy_bytes:
            offsets += region.copy_bytes * (lanes.blocks if region.space == "shared" else lanes.threads)[chosen]
        check = check_race_in_programs if lanes.wave.launch.grid.block_word == "program" else check_race
        check(lanes, part, offsets, width, access)
        yield region.data.view(dtype), offsets // dtype.itemsize, chosen
    count(lanes, parts, addresses, width, access, merged)


def load(instruction: Instruction, operands: Operands, space: str | None, kind: str) -> Step:
    read_address = operands.address_reader(instruction.operands[1], space)
    writers = [operands.writer(register, kind) for register in parts_of(instruction.operands[0])]
    access, dtype = Access("reads", instruction.line, instruction.opcode, instruction.is_gather), TYPES[kind]

    def step(lanes: Lanes) -> None:
        values = np.empty((len(writers), len(lanes.threads)), dtype)
        for memory, index, chosen in reach(lanes, read_address(lanes), dtype, len(writers), access):
            for number, row in enumerate(values):
                row[chosen] = memory[number:].take(index)
        for write, row in zip(writers, values, strict=True):
            write(lanes, row)

    return step


def store(instruction: Instruction, operands: Operands, space: str | None, kind: str) -> Step:
    read_address = operands.address_reader(instruction.operands[0], space)
    readers = [operands.reader(operand, kind) for operand in parts_of(instruction.operands[1])]
    if space == "global" and kind in ("b64", "s64", "u64"):
        readers = list(map(without_tag, readers))
    access = Access("writes", instruction.line, instruction.opcode)

    def step(lanes: Lanes) -> None:
        for memory, index, chosen in reach(lanes, read_address(lanes), TYPES[kind], len(readers), access):
            for number, read in enumerate(readers):
                memory[number:][index] = lanes.each(read(lanes))[chosen]

    return step


def turns(index: np.ndarray) -> list[np.ndarray]:
    """Positions in `index`: first of each value's first appearance, then of each one's second, and so on."""
    order = np.argsort(index, kind="stable")
    turn = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    return np.split(order[np.argsort(turn)], np.bincount(turn).cumsum()[:-1])


def turns_at_swapping(
    memory: np.ndarray, index: np.ndarray, expected: np.ndarray, new: np.ndarray
) -> Iterator[np.ndarray]:
    """Likewise, but a swap that changes nothing shares the turn of the next that does. In a loop such as that of
    `wp.atomic_max`, all but one fail each time round, and a turn for each would make it look endless."""
    waiting, place = np.arange(len(index)), np.unique(index, return_inverse=True)[1]
    while len(waiting):
        changing = waiting[(memory[index[waiting]] == expected[waiting]) & (expected != new)[waiting]]
        first_change = np.full(len(index), len(index))
        np.minimum.at(first_change, place[changing], changing)
        is_due = waiting <= first_change[place[waiting]]
        yield waiting[is_due]
        waiting = waiting[~is_due]


def combination(update: str, kind: str) -> tuple[Callable[..., Any], str]:
    """An atomic's function, and the type that it works on: plain bits, for the types that NumPy lacks."""
    combine = ATOMICS[update]
    if kind == "bf16":
        return lambda old, new: to_bfloat16(combine(from_bfloat16(old), from_bfloat16(new))), "b16"
    if kind.endswith("x2"):
        return on_pairs(update, kind.removesuffix("x2")).function, "b32"
    return combine, kind


def atomic(instruction: Instruction, operands: Operands, space: str | None, kind: str, update: str) -> Step:
    """Threads that update one place take turns, lowest first. A GPU promises no order."""
    has_result = not instruction.opcode.startswith("red")
    result, address, *inputs = instruction.operands if has_result else ["_", *instruction.operands]
    read_address = operands.address_reader(address, space)
    access = Access("atomically updates", instruction.line, instruction.opcode)
    merged = instruction.is_merged
    combine, kind = combination(update, kind)
    # A vector's elements each have their inputs and their result. A cache policy may follow the inputs.
    elements = zip(*map(parts_of, inputs[: 2 if update == "cas" else 1]), strict=True)
    readers = [[operands.reader(operand, kind) for operand in element] for element in elements]
    writers, dtype = [operands.writer(register, kind) for register in parts_of(result)], TYPES[kind]

    def step(lanes: Lanes) -> None:
        old = np.empty((len(readers), len(lanes.threads)), dtype)
        values = [[lanes.each(read(lanes)) for read in element] for element in readers]
        for memory, index, chosen in reach(lanes, read_address(lanes), dtype, len(readers), access, merged):
            positions = np.arange(len(lanes.threads))[chosen]
            inputs = (value[chosen] for value in values[0])
            for turn in turns_at_swapping(memory, index, *inputs) if update == "cas" else turns(index):
                lanes.wave.steps += 1
                for number, element in enumerate(values):
                    places, whose = index[turn] + number, positions[turn]
                    old[number, whose] = memory[places]
                    memory[places] = combine(memory[places], *(value[whose] for value in element))
        for write, row in zip(writers, old, strict=False):
            write(lanes, row)

    return step


def access_step(instruction: Instruction, operands: Operands) -> Step | None:
    if instruction.opcode.startswith("createpolicy."):  # for a cache hint
        return lambda lanes: None
    if not (match := ACCESS.fullmatch(instruction.opcode)):
        return None
    if match["update"]:
        return atomic(instruction, operands, match["space"], match["kind"], match["update"])
    if match["action"] in ("ld", "st"):
        return (load if match["action"] == "ld" else store)(instruction, operands, match["space"], match["kind"])
    return None
