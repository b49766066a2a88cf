"""`cp.async`: a copy from global to shared memory. A GPU makes it in the background, and lockstep at once."""

import re

import numpy as np

from gpulab.lockstep.checks.access_kinds import Access
from gpulab.lockstep.instructions.accesses import CACHE_HINT, reach
from gpulab.lockstep.instructions.operands import Operands, Read, Step
from gpulab.lockstep.machine.ptx import Instruction, literal_bits
from gpulab.lockstep.machine.threads import Lanes

COPY = re.compile(rf"cp\.async\.c[ag]\.shared(?:::cta)?\.global(?:\.{CACHE_HINT})*")
WAITS = ("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
BYTE = np.dtype(np.uint8)


def size_reader(operand: str, operands: Operands, width: int) -> Read:
    """How many bytes come from the source: a number, or a predicate that says "none". The rest are zeros."""
    if operands.types.get(operand) != "pred":
        return operands.reader(operand, "u32")
    read_ignored = operands.reader(operand, "pred")
    return lambda lanes: np.where(read_ignored(lanes), 0, width)


def copy_step(instruction: Instruction, operands: Operands) -> Step | None:
    if instruction.opcode in WAITS:
        return lambda lanes: None
    if not COPY.fullmatch(instruction.opcode):
        return None
    target, source, *sizes = instruction.operands[: -1 if "cache_hint" in instruction.opcode else None]
    read_target, read_source = operands.address_reader(target, "shared"), operands.address_reader(source, "global")
    width = literal_bits(sizes[0])
    read_size = size_reader(sizes[-1], operands, width)
    reads = Access("reads", instruction.line, is_gather=instruction.is_gather)
    writes = Access("writes", instruction.line)

    def step(lanes: Lanes) -> None:
        values = np.zeros((len(lanes.threads), width), BYTE)
        sources, sizes = read_source(lanes), lanes.each(read_size(lanes)).clip(max=width)
        for size in np.unique(sizes[sizes > 0]).tolist():
            positions = np.flatnonzero(sizes == size)
            readers = Lanes(lanes.wave, lanes.threads[positions])
            for start, length in pieces(size):
                for memory, index, chosen in reach(readers, sources[positions] + start, BYTE, length, reads):
                    values[positions[chosen], start : start + length] = memory[index[:, None] + np.arange(length)]
        for memory, index, chosen in reach(lanes, read_target(lanes), BYTE, width, writes):
            memory[index[:, None] + np.arange(width)] = values[chosen]

    return step


def pieces(size: int) -> list[tuple[int, int]]:
    """The start and length of aligned accesses that cover so many bytes: 12 are 8 and then 4."""
    return [(size - size % (2 * length), length) for length in (16, 8, 4, 2, 1) if size & length]
