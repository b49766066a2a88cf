"""Run a launch, and if that leaves a doubt, run it again on copies of its arrays to settle it."""

import bisect
import collections
import copy
import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from gpulab.lockstep.checks.doubts import DOUBTS, Doubts
from gpulab.lockstep.checks.index_marks import DIVISION_ADVICE
from gpulab.lockstep.counts import KernelRecord
from gpulab.lockstep.machine.arguments import Argument, Array, span_with, spans_of
from gpulab.lockstep.machine.byte_meter import ByteMeter
from gpulab.lockstep.machine.memory import bytes_at
from gpulab.lockstep.machine.program import Program
from gpulab.lockstep.machine.ptx import Listing
from gpulab.lockstep.machine.scheduler import run_launch
from gpulab.lockstep.machine.threads import Grid

ALIGNMENT = 256  # a copy keeps these low bits of its address, which kernels test
OTHER_RESULTS = (1, -1, 2**30 + 2**14)  # to try for a division by zero
MARKED_STEPS = 4  # times `max_steps`, since marks take steps, and keep the compiler from saving others
FAULTS = (IndexError, RuntimeError)


class WarpProgram(Program):
    """A Warp kernel, with what its source adds to the checks."""

    always_in_doubt = False
    divisors: set[int]  # the places of the arguments that it divides by
    marked: Callable[[], Program]  # makes the build that settles a doubt


def device_variables(program: Program) -> dict[str, bytes]:
    return {name: each.initial for name, each in program.listing.variables.items() if each.space == "global"}


class Snapshot:
    """A launch's arrays and `__device__` variables as they are now. Arrays that overlap do so in its copies too."""

    def __init__(self, program: Program, arguments: list[Argument]) -> None:
        self.arguments, self.variables = arguments, device_variables(program)
        self.spans = spans_of(arguments)
        self.saved = [part.copy() for part in self.originals()]

    def originals(self) -> list[np.ndarray]:
        return [bytes_at(start, stop - start) for start, stop in self.spans]

    def copy(self) -> tuple[list[Argument], list[np.ndarray]]:
        """Arguments that point to new copies, and those copies."""
        copies, shifts = [], {}
        for span, saved in zip(self.spans, self.saved, strict=True):
            room = np.zeros(len(saved) + 3 * ALIGNMENT, np.uint8)
            start = ALIGNMENT + (span.start - room.ctypes.data) % ALIGNMENT
            copies.append(room[start : start + len(saved)])
            copies[-1][:] = saved
            shifts[span] = room.ctypes.data + start - span.start

        def in_the_copy(array: Array, pointer: int) -> int:
            return pointer + shifts[span_with(pointer, self.spans)]

        return [argument.with_pointers(in_the_copy) for argument in self.arguments], copies


def without_printing(listing: Listing) -> Listing:
    kept = [instruction for instruction in listing.instructions if instruction.opcode != "call vprintf"]
    return dataclasses.replace(listing, instructions=kept, variables=copy.deepcopy(listing.variables))


def attempt(
    program: Program,
    grid: Grid,
    arguments: list[Argument],
    max_steps: int,
    doubts: Doubts,
    records: dict[str, KernelRecord] | None = None,
    byte_meter: ByteMeter | None = None,
) -> Exception | None:
    """Run with every check, and return the fault that ends the launch, if one does."""
    records = collections.defaultdict(functools.partial(KernelRecord, -1)) if records is None else records
    token = DOUBTS.set(doubts)
    try:
        run_launch(program, grid, arguments, records, True, max_steps, byte_meter)
    except FAULTS as fault:
        return fault
    finally:
        DOUBTS.reset(token)
    return None


def can_hide_an_overrun(array: Array) -> bool:
    """Whether an index beyond the first axis can land inside the array, as in a transposed or an expanded tensor."""
    inner = array._replace(shape=array.shape[1:], strides=array.strides[1:]).span(0)
    return bool(array.shape) and all(array.shape) and abs(array.strides[0]) < inner.stop - inner.start


def settle_indices(program: WarpProgram, grid: Grid, before: Snapshot, max_steps: int, had_fault: bool) -> None:
    arguments, _copies = before.copy()  # which must live as long as the run
    steps = max_steps if had_fault else MARKED_STEPS * max_steps  # that fault may be an endless loop
    fault = attempt(program.marked(), grid, arguments, steps, Doubts())
    if isinstance(fault, IndexError) or (fault and not had_fault):
        raise fault


def settle_divisions(
    program: Program, grid: Grid, before: Snapshot, max_steps: int, divisions: int, fault: Exception | None
) -> None:
    """Masked-off lanes divide too, and a compiler may divide ahead of the test that guards it. So a division by zero
    is a mistake only if its result matters: if the launch ends otherwise when that result is another."""
    quiet = Program(program.name, without_printing(program.listing))

    def report_if_it_matters(other_result: int, to_change: int) -> str:
        arguments, copies = before.copy()
        for name, value in before.variables.items():
            quiet.listing.variables[name].initial = value
        doubts = Doubts(to_change=to_change, other_result=other_result)
        other_fault = attempt(quiet, grid, arguments, max_steps, doubts)
        ends_alike = str(other_fault) == str(fault) and device_variables(quiet) == device_variables(program)
        return "" if ends_alike and all(map(np.array_equal, copies, before.originals())) else doubts.last_changed

    for other_result in OTHER_RESULTS:
        changing = functools.cache(functools.partial(report_if_it_matters, other_result))
        if changing(divisions):
            first = 1 if changing(1) else bisect.bisect_left(range(divisions), True, key=lambda n: bool(changing(n)))
            raise ZeroDivisionError(f"{changing(first)}\n{DIVISION_ADVICE}")


def run_checked(
    program: Program,
    grid: Grid,
    arguments: list[Argument],
    records: dict[str, KernelRecord],
    max_steps: int,
    byte_meter: ByteMeter | None,
) -> None:
    if program.mistake:
        raise RuntimeError(program.mistake)
    before, doubts = Snapshot(program, arguments), Doubts()
    fault = attempt(program, grid, arguments, max_steps, doubts, records, byte_meter)
    if isinstance(program, WarpProgram):
        arrays = [array for argument in arguments for array in argument.arrays]
        needs_its_axis = isinstance(fault, IndexError) and any(len(array.shape) > 1 for array in arrays)
        got_a_zero_divisor = any(not any(arguments[place].data) for place in program.divisors)
        in_doubt = program.always_in_doubt or doubts.about_an_index or doubts.zero_divisions or got_a_zero_divisor
        if in_doubt or needs_its_axis or any(map(can_hide_an_overrun, arrays)):
            settle_indices(program, grid, before, max_steps, had_fault=fault is not None)
    if doubts.zero_divisions:
        settle_divisions(program, grid, before, max_steps, doubts.zero_divisions, fault)
    if fault:
        raise fault
