"""Instructions that threads run together: barriers, votes and shuffles."""

import re
from collections.abc import Callable

import numpy as np

from gpulab.lockstep.operands import Operands, Read, Step, parts_of
from gpulab.lockstep.ptx import Instruction
from gpulab.lockstep.threads import EVERY_LANE, WARP, Lanes

BLOCK_BARRIERS = ("bar.sync", "barrier.sync", "barrier.sync.aligned")
VOTES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "ballot.b32": lambda yes, voters: yes,
    "any.pred": lambda yes, voters: yes != 0,
    "all.pred": lambda yes, voters: yes == voters,
    "uni.pred": lambda yes, voters: (yes == voters) | (yes == 0),
}


def as_masks(flags: np.ndarray) -> np.ndarray:
    """From a flag for each thread of the wave, a bit for each lane of each warp."""
    return np.packbits(flags, bitorder="little").view(np.uint32)


def ballot(lanes: Lanes, flags: np.ndarray | bool) -> np.ndarray:
    """For each thread, the lanes of its warp that are here and have the flag."""
    everyone = np.zeros_like(lanes.wave.alive)
    everyone[lanes.threads] = flags
    return as_masks(everyone)[lanes.warps]


def readiness(instruction: Instruction, operands: Operands) -> Read:
    """Which of the threads at a collective instruction have nobody left to wait for. Those that ended do not count."""
    if instruction.opcode in BLOCK_BARRIERS:

        def block_is_here(lanes: Lanes) -> np.ndarray:
            alive = lanes.wave.alive.reshape(-1, lanes.wave.launch.grid.padded_block).sum(1)
            return np.bincount(lanes.blocks)[lanes.blocks] == alive[lanes.blocks]

        return block_is_here
    read_members = operands.reader(instruction.operands[-1], "b32")
    return lambda lanes: read_members(lanes) & as_masks(lanes.wave.alive)[lanes.warps] & ~ballot(lanes, True) == 0


def barrier(whole_block: bool) -> Step:
    """The waiting is over by the time that this runs."""

    def step(lanes: Lanes) -> None:
        if races := lanes.wave.launch.races:
            races.pass_barrier(lanes.threads + lanes.wave.first_thread, whole_block)

    return step


def vote(instruction: Instruction, operands: Operands, mode: str) -> Step:
    result, flag, members = instruction.operands
    read_flag, read_members = operands.reader(flag, "pred"), operands.reader(members, "b32")
    write = operands.writer(result, mode.partition(".")[2])

    def step(lanes: Lanes) -> None:
        voters = ballot(lanes, True) & read_members(lanes)
        write(lanes, VOTES[mode](ballot(lanes, read_flag(lanes)) & voters, voters))

    return step


def shuffle(instruction: Instruction, operands: Operands, mode: str) -> Step:
    """Each thread takes a value from another lane of its segment of the warp, or keeps its own if there is none."""
    read_value = operands.reader(instruction.operands[1], "b32")
    read_choice, read_limits = (operands.reader(operand, "s32") for operand in instruction.operands[2:4])
    result, found, *_ = [*parts_of(instruction.operands[0]), "_"]
    write_result, write_found = operands.writer(result, "b32"), operands.writer(found, "pred")

    def step(lanes: Lanes) -> None:
        lane, choice, limits = lanes.threads % WARP, read_choice(lanes) & 31, read_limits(lanes)
        segment_bits = (limits >> 8) & 31
        first = lane & segment_bits
        limit = first | (limits & 31 & ~segment_bits)
        sources = {"up": lane - choice, "down": lane + choice, "bfly": lane ^ choice}
        source = first | (choice & ~segment_bits) if mode == "idx" else sources[mode]
        exists = source >= limit if mode == "up" else source <= limit
        offered = np.full(len(lanes.wave.alive), EVERY_LANE, np.uint32)  # an absent lane's is undefined: NaN, or -1
        offered[lanes.threads] = read_value(lanes)
        write_result(lanes, offered[lanes.threads - lane + np.where(exists, source, lane)])
        write_found(lanes, exists)

    return step


def collective_step(instruction: Instruction, operands: Operands) -> Step | None:
    opcode = instruction.opcode
    if opcode == "activemask.b32":
        write = operands.writer(instruction.operands[0], "b32")
        return lambda lanes: write(lanes, ballot(lanes, True))
    if instruction.guard:
        return None
    if opcode in (*BLOCK_BARRIERS, "bar.warp.sync") and len(instruction.operands) == 1:
        return barrier(opcode in BLOCK_BARRIERS)
    if match := re.fullmatch(rf"vote\.sync\.({'|'.join(VOTES)})", opcode):
        return vote(instruction, operands, match[1])
    if match := re.fullmatch(r"shfl\.sync\.(up|down|bfly|idx)\.b32", opcode):
        return shuffle(instruction, operands, match[1])
    return None
