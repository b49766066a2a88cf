"""Prepare a kernel's PTX to run: each instruction becomes a Python function of the threads that reach it."""

import collections
import re
from dataclasses import dataclass, field

import numpy as np

from gpulab.lockstep.checks.doubts import division_step
from gpulab.lockstep.checks.index_marks import mark_step
from gpulab.lockstep.checks.index_watch import doubt_step
from gpulab.lockstep.checks.swap_loops import mark_first_loads
from gpulab.lockstep.instructions import narrow  # noqa: F401  (it adds to the opcodes that `operation_for` knows)
from gpulab.lockstep.instructions.accesses import ACCESS, access_step
from gpulab.lockstep.instructions.arithmetic import operation_for
from gpulab.lockstep.instructions.async_copies import copy_step
from gpulab.lockstep.instructions.collectives import collective_step, readiness
from gpulab.lockstep.instructions.matches import match_step
from gpulab.lockstep.instructions.matrices import matrix_step
from gpulab.lockstep.instructions.operands import CARRY, Operands, Read, Step, bits_of, parts_of
from gpulab.lockstep.instructions.pointers import hide_tags
from gpulab.lockstep.instructions.printing import print_step
from gpulab.lockstep.instructions.reductions import reduction_step
from gpulab.lockstep.instructions.tensor_cores import tensor_core_step
from gpulab.lockstep.machine.flow import JUMPS, Stretch, in_lockstep_order, waits_for_others
from gpulab.lockstep.machine.gathers import mark_gathers
from gpulab.lockstep.machine.memory import SHARED_WINDOW
from gpulab.lockstep.machine.merging import mark_merged_atomics
from gpulab.lockstep.machine.ptx import Instruction, Listing
from gpulab.lockstep.machine.source_lines import SourceLine
from gpulab.lockstep.machine.spinning import polling_loops
from gpulab.lockstep.machine.threads import Lanes

# The assembler that turns PTX into machine code removes most of these.
FREE = re.compile(r"mov\.|cvta\.|(ld|st)\.param\.")
FLOAT64 = re.compile(r"(add|sub|mul|mad|fma|div|rcp|r?sqrt|abs|neg|min|max|setp|cvt)\b.*\.f64\b")
# A GPU has no instruction for these, and the assembler writes about so many for each.
LONG = {re.compile(r"(div|rcp|sqrt)\.r[nzmp]\.|rsqrt\.approx\.f64"): 8, re.compile(r"(div|rem)\.[us]"): 20}
STOPS = {"trap": "aborts", "call __assertfail": "fails an assertion"}
SLOW = re.compile(rf"{ACCESS.pattern}|(mma|wgmma\.mma_async)\..*")
SLOW_EFFORT = 20  # a checked access or a matrix product takes the interpreter as long as so many other instructions


def arithmetic_step(instruction: Instruction, operands: Operands) -> Step | None:
    operation = operation_for(instruction.opcode)
    if operation is None or len(instruction.operands) != 1 + len(operation.inputs):
        return None
    readers = hide_tags(instruction.opcode, list(map(operands.reader, instruction.operands[1:], operation.inputs)))
    if operation.reads_carry:
        readers.append(operands.reader(CARRY, "pred"))
    writers = [operands.writer(target, operation.result) for target in parts_of(instruction.operands[0])]
    if len(writers) != operation.results:
        return None
    if operation.writes_carry:
        writers.append(operands.writer(CARRY, "pred"))
    write_only, function = writers[0], operation.function
    if len(writers) == 1:
        return lambda lanes: write_only(lanes, function(*[read(lanes) for read in readers]))

    def step(lanes: Lanes) -> None:
        for write, values in zip(writers, function(*[read(lanes) for read in readers]), strict=True):
            write(lanes, values)

    return step


def move_step(instruction: Instruction, operands: Operands) -> Step | None:
    """A copy, which may pack narrow registers into a wide one, or unpack it."""
    if not (match := re.fullmatch(r"mov\.(pred|[busf](?:16|32|64))", instruction.opcode)):
        return None
    targets, sources = map(parts_of, instruction.operands)
    if len(targets) == len(sources) == 1:
        read, write = operands.reader(sources[0], match[1]), operands.writer(targets[0], match[1])
        return lambda lanes: write(lanes, read(lanes))
    source_kind, target_kind = (f"b{int(match[1][1:]) // len(parts)}" for parts in (sources, targets))
    readers = [operands.reader(source, source_kind) for source in sources]
    writers = [operands.writer(target, target_kind) for target in targets]

    def step(lanes: Lanes) -> None:
        packed = np.stack([lanes.each(read(lanes)) for read in readers], 1).view(bits_of(target_kind))
        for write, values in zip(writers, packed.T.copy(), strict=True):
            write(lanes, values)

    return step


def address_step(instruction: Instruction, operands: Operands) -> Step | None:
    """Convert an address to or from the kind that can point anywhere. Those of shared memory differ."""
    if not (match := re.fullmatch(r"cvta(\.to)?\.(global|shared|local|const|param)\.u64", instruction.opcode)):
        return None
    shift = 0 if match[2] != "shared" else -SHARED_WINDOW if match[1] else SHARED_WINDOW
    read, write = operands.reader(instruction.operands[1], "s64"), operands.writer(instruction.operands[0], "s64")
    if match[2] == "local":
        return lambda lanes: write(lanes, operands.whole_address(read(lanes)))
    return lambda lanes: write(lanes, read(lanes) + shift)


def control_step(instruction: Instruction, operands: Operands) -> Step | None:
    """Jumps are the scheduler's work."""

    def trap(lanes: Lanes) -> None:
        raise RuntimeError(lanes.wave.report(lanes.threads[0], STOPS[instruction.opcode], instruction.line))

    if instruction.opcode in JUMPS:
        return lambda lanes: None
    return trap if instruction.opcode in STOPS else None


def only_where(read_guard: Read, step: Step) -> Step:
    def guarded(lanes: Lanes) -> None:
        threads = lanes.threads[lanes.each(read_guard(lanes))]
        if len(threads):
            lanes.unsaved.update(lanes)
            lanes.save()
            lanes.clear()
            chosen = Lanes(lanes.wave, threads)
            step(chosen)
            chosen.unsaved.update(chosen)
            chosen.save()

    return guarded


def length_of(instruction: Instruction) -> int:
    return next((length for pattern, length in LONG.items() if pattern.match(instruction.opcode)), 1)


# The first that knows an instruction decodes it.
DECODERS = (
    division_step,
    doubt_step,
    mark_step,
    move_step,
    address_step,
    access_step,
    arithmetic_step,
    tensor_core_step,
    collective_step,
    print_step,
    control_step,
    matrix_step,
    reduction_step,
    copy_step,
    match_step,
)


def step_for(instruction: Instruction, operands: Operands) -> Step:
    for decode in DECODERS:
        if step := decode(instruction, operands):
            if instruction.guard and instruction.opcode not in JUMPS:
                operands.read |= operands.written  # the other threads keep what they had
                return only_where(operands.reader(instruction.guard, "pred"), step)
            return step
    raise NotImplementedError


@dataclass
class Passage:
    """A stretch of code that is ready to run."""

    stretch: Stretch
    steps: list[Step] = field(default_factory=list)
    costs: collections.Counter[SourceLine] = field(default_factory=collections.Counter)  # instructions by line
    float64_costs: collections.Counter[SourceLine] = field(default_factory=collections.Counter)
    length: int = 0  # its instructions, with the long ones written out
    float64_length: int = 0
    results: set[str] = field(default_factory=set)  # registers that it writes and other passages read
    effort: int = 1  # what running it adds towards `max_steps`
    is_ready: Read | None = None  # if it starts with threads waiting for each other
    condition: Read | None = None


class Program:
    mistake: str | None = None  # that its source shows, without running it

    def __init__(self, name: str, listing: Listing) -> None:
        self.name, self.listing, self.operands = name, listing, Operands(listing)
        self.long_lived: set[str] = set()  # registers that a passage reads before it writes them
        mark_first_loads(listing.instructions)
        mark_merged_atomics(listing.instructions)
        mark_gathers(listing.instructions)
        self.passages = [self.prepare(stretch) for stretch in in_lockstep_order(listing.instructions)]
        for passage in self.passages:
            passage.results &= self.long_lived
        self.register_types = {name: bits_of(kind) for name, kind in self.operands.types.items()}
        self.polling_loops = polling_loops(self.passages)

    def prepare(self, stretch: Stretch) -> Passage:
        passage, operands = Passage(stretch), self.operands
        for instruction in stretch.instructions:
            operands.read, operands.written = set(), set()
            try:
                passage.steps.append(step_for(instruction, operands))
            except NotImplementedError as error:
                unknown = f"{instruction.opcode} {error}".strip()
                message = f"{self.name}: lockstep does not know the PTX instruction `{unknown}`\n    {instruction.line}"
                raise NotImplementedError(message) from None
            if waits_for_others(instruction):
                passage.is_ready = readiness(instruction, operands)
            if instruction.opcode in JUMPS and stretch.condition:
                passage.condition = operands.reader(stretch.condition, "pred")
            if not FREE.match(instruction.opcode) and not instruction.is_ours:
                passage.costs[instruction.line] += 1
                passage.length += length_of(instruction)
            if FLOAT64.match(instruction.opcode):
                passage.float64_costs[instruction.line] += 1
                passage.float64_length += length_of(instruction)
            passage.effort += SLOW_EFFORT if SLOW.fullmatch(instruction.opcode) else 1
            self.long_lived |= operands.read - passage.results
            passage.results |= operands.written
        return passage
