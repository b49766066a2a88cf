"""Loads, stores and atomics. Each is checked for bounds and races, counted, and then carried out."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpulab.lockstep.arithmetic import TYPES
from gpulab.lockstep.counts import Load
from gpulab.lockstep.memory import SECTOR, Region
from gpulab.lockstep.operands import Operands, Step, bits_of, parts_of
from gpulab.lockstep.ptx import Instruction
from gpulab.lockstep.races import Access
from gpulab.lockstep.rounding import from_bfloat16, to_bfloat16
from gpulab.lockstep.threads import WAVE_WARPS, Lanes

ATOMICS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
# Hints about caches and ordering change nothing where all threads see one memory.
HINTS = r"(?:\.(?:volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys|nc|ca|cg|cs|lu|cv|wb|wt|noftz))*"
ACCESS = re.compile(
    rf"(?P<action>ld|st|atom|red){HINTS}(?:\.(?P<space>global|shared|local|const|param))?{HINTS}"
    rf"(?:\.(?P<update>{'|'.join(ATOMICS)}){HINTS}|\.v[24])?\.(?P<kind>{'|'.join(TYPES)})"
)
Part = tuple[Region, slice | np.ndarray]  # a region, and which of the threads go there


def distinct(values: np.ndarray) -> int:
    values = np.sort(values)
    return 1 + int(np.count_nonzero(values[1:] != values[:-1]))


def about_rows(region: Region) -> str:
    """We see only an address, and two pairs of indices can give the same one."""
    note = f"\nCheck the column too: one past the end of a row of {region.name} counts as a place in the next row."
    return note if len(region.shape) > 1 else ""


def check_bounds(lanes: Lanes, part: Part, offsets: np.ndarray, width: int, access: Access) -> None:
    region, threads, wave, line = part[0], lanes.threads[part[1]], lanes.wave, access.line
    if (wrong := region.outside(offsets, width)).any():
        offset = int(offsets[wrong.argmax()])
        size = f"shape {region.shape}" if region.shape else f"{region.stop:,} bytes"
        fault = f"{region.describe(offset)}, out of bounds: {region.name} has {size}"
        if region is wave.memory.regions[0]:
            fault = describe_stray(region.base + offset, wave.launch.null_arrays)
        raise IndexError(wave.report(threads[wrong.argmax()], f"{access.verb} {fault}", line) + about_rows(region))
    if np.bitwise_or.reduce(offsets) % width:
        first = (offsets % width).argmax()
        fault = f"{width} bytes at {region.describe(int(offsets[first]))}, whose address is not a multiple of {width}"
        raise IndexError(wave.report(threads[first], f"{access.verb} {fault}", line))


def describe_stray(address: int, null_arrays: dict[str, int]) -> str:
    if null_arrays and abs(address) < 2**32:
        places = (f"{name}[{address // stride}]" if stride else name for name, stride in null_arrays.items())
        return f"{' or '.join(places)}, out of bounds: that array is empty or None"
    return (
        f"address {address:#x}, outside the launch's arrays. "
        "A kernel that follows pointers of its own, as with wp.HashGrid, needs lockstep(check=False)"
    )


def check_race(lanes: Lanes, part: Part, offsets: np.ndarray, width: int, access: Access) -> None:
    region, threads, launch = part[0], lanes.threads[part[1]], lanes.wave.launch
    if launch.races is None or region.history is None:
        return
    race = launch.races.record(
        region.history, offsets + region.history_offset, width, threads + lanes.wave.first_thread, access
    )
    if race is not None:
        offset, other = int(offsets[race.position]), race.other_access
        place = region.describe(offset % region.copy_bytes if region.copy_bytes else offset)
        fault = f"{access.verb} {place} in a race with {launch.grid.name_of(race.other_thread)}, which {other.verb} it"
        other_line = "" if other.line == access.line else f"\n    {other.line}"
        raise RuntimeError(
            f"{lanes.wave.report(threads[race.position], fault, access.line)}{other_line}\n"
            "On a GPU either may come first. Give each thread a place of its own, use an atomic such as "
            f"wp.atomic_add, or put a barrier between the two.{about_rows(region)}"
        )


def count(lanes: Lanes, parts: list[Part], addresses: np.ndarray, width: int, access: Access) -> None:
    record = lanes.wave.launch.record
    counts = record.lines[access.line]
    in_global = [chosen for region, chosen in parts if region.space == "global"]
    if not in_global:
        return
    if access.verb == "atomically updates":
        counts.atomics += sum(len(lanes.threads[chosen]) for chosen in in_global)
        return
    sectors_by_warp = addresses // SECTOR * WAVE_WARPS + lanes.warps
    requests = lanes.warp_count
    if len(in_global) < len(parts):
        sectors_by_warp = np.concatenate([sectors_by_warp[chosen] for chosen in in_global])
        requests = distinct(sectors_by_warp % WAVE_WARPS)
    if access.verb == "writes":
        counts.store_requests += requests
        counts.store_sectors += distinct(sectors_by_warp)
        return
    counts.load_requests += requests
    counts.load_sectors += distinct(sectors_by_warp)
    if record.watching and (watched := record.watched(lanes.threads + lanes.wave.first_thread)).any():
        region = next(lanes.wave.memory.split(addresses[watched]))[0]
        record.loads.append(Load(access.line, region.name, lanes.threads[watched] % 32, addresses[watched], width))


def reach(
    lanes: Lanes, addresses: np.ndarray, dtype: np.dtype, length: int, access: Access
) -> Iterator[tuple[np.ndarray, np.ndarray, slice | np.ndarray]]:
    """For each region that the threads touch: its values, each thread's index into them, and which threads."""
    width, parts = dtype.itemsize * length, list(lanes.wave.memory.split(addresses))
    for part in parts:
        region, chosen = part
        offsets = addresses[chosen] - region.base
        check_bounds(lanes, part, offsets, width, access)
        if region.copy_bytes:
            offsets += region.copy_bytes * (lanes.blocks if region.space == "shared" else lanes.threads)[chosen]
        check_race(lanes, part, offsets, width, access)
        yield region.data.view(dtype), offsets // dtype.itemsize, chosen
    count(lanes, parts, addresses, width, access)


def load(instruction: Instruction, operands: Operands, space: str | None, kind: str) -> Step:
    read_address = operands.address_reader(instruction.operands[1], space)
    writers = [operands.writer(register, kind) for register in parts_of(instruction.operands[0])]
    access, dtype = Access("reads", instruction.line), TYPES[kind]

    def step(lanes: Lanes) -> None:
        values = np.empty((len(writers), len(lanes.threads)), dtype)
        for memory, index, chosen in reach(lanes, read_address(lanes), dtype, len(writers), access):
            for number, row in enumerate(values):
                row[chosen] = memory[number:][index]
        for write, row in zip(writers, values, strict=True):
            write(lanes, row)

    return step


def store(instruction: Instruction, operands: Operands, space: str | None, kind: str) -> Step:
    read_address = operands.address_reader(instruction.operands[0], space)
    readers = [operands.reader(operand, kind) for operand in parts_of(instruction.operands[1])]
    access = Access("writes", instruction.line)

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


def atomic(instruction: Instruction, operands: Operands, space: str | None, kind: str, update: str) -> Step:
    """Threads that update one place take turns, lowest first. A GPU promises no order."""
    has_result = not instruction.opcode.startswith("red")
    result, address, *inputs = instruction.operands if has_result else ["_", *instruction.operands]
    read_address, access = operands.address_reader(address, space), Access("atomically updates", instruction.line)
    readers, combine = [operands.reader(operand, kind) for operand in inputs], ATOMICS[update]
    write = operands.writer(result, "b16" if kind == "bf16" else kind)
    dtype = bits_of(kind) if kind == "bf16" else TYPES[kind]

    def updated(old: np.ndarray, *values: np.ndarray) -> np.ndarray:
        return to_bfloat16(combine(from_bfloat16(old), *values)) if kind == "bf16" else combine(old, *values)

    def step(lanes: Lanes) -> None:
        old, values = np.empty(len(lanes.threads), dtype), [lanes.each(read(lanes)) for read in readers]
        for memory, index, chosen in reach(lanes, read_address(lanes), dtype, 1, access):
            positions = np.arange(len(old))[chosen]
            for turn in turns(index):
                lanes.wave.steps += 1
                places, whose = index[turn], positions[turn]
                old[whose] = memory[places]
                memory[places] = updated(memory[places], *(value[whose] for value in values))
        write(lanes, old)

    return step


def access_step(instruction: Instruction, operands: Operands) -> Step | None:
    if not (match := ACCESS.fullmatch(instruction.opcode)):
        return None
    if match["update"]:
        return atomic(instruction, operands, match["space"], match["kind"], match["update"])
    if match["action"] in ("ld", "st"):
        return (load if match["action"] == "ld" else store)(instruction, operands, match["space"], match["kind"])
    return None
