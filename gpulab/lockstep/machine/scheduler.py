"""Run a launch. The threads that are at the earliest passage of code run it together, whatever their warp.

Each warp thereby goes through the same steps as it would alone, and one NumPy call serves them all.
"""

import collections
import dataclasses

import numpy as np

from gpulab.lockstep.checks.races import RaceFinder
from gpulab.lockstep.counts import KernelRecord, Moment
from gpulab.lockstep.machine.arguments import Argument, pointers_in, redirected
from gpulab.lockstep.machine.byte_meter import ByteMeter
from gpulab.lockstep.machine.flow import EXIT
from gpulab.lockstep.machine.memory import SPACING, Memory, ProcessMemory, Region, variable_region
from gpulab.lockstep.machine.meter import Meter
from gpulab.lockstep.machine.program import Program
from gpulab.lockstep.machine.spinning import Spinners
from gpulab.lockstep.machine.threads import WARP, WAVE_WARPS, Grid, Lanes, Launch, Wave


class Scheduler:
    def __init__(self, program: Program, wave: Wave, max_steps: int) -> None:
        self.passages, self.wave, self.max_steps = program.passages, wave, max_steps
        self.lanes = Lanes(wave, np.flatnonzero(wave.alive))
        # Groups of threads, by the passage that they run next.
        self.waiting = collections.defaultdict(list, {0: [self.lanes.threads]})
        self.spinners = Spinners(program.polling_loops)
        self.last_run = [0] * len(self.passages)
        self.issued = np.zeros(len(wave.alive) // WARP, np.int64)  # by each warp
        self.issued_lately = 0  # by the warps of `self.lanes`, and not yet added to that

    def run(self) -> None:
        while self.waiting or self.spinners.resting:
            number = self.choose()
            passage, lanes = self.passages[number], self.lanes
            for step in passage.steps:
                step(lanes)
            lanes.unsaved |= passage.results
            self.count(number)
            if self.spinners.rest(lanes, number, passage.stretch.if_true):
                continue
            taken = lanes.each(passage.condition(lanes)) if passage.condition else None
            if taken is None or taken.all():
                self.send(lanes.threads, passage.stretch.if_true)
            elif not taken.any():
                self.send(lanes.threads, passage.stretch.otherwise)
            else:
                self.send(lanes.threads[taken], passage.stretch.if_true)
                self.send(lanes.threads[~taken], passage.stretch.otherwise)
        self.settle()
        work = self.wave.launch.meter.work
        work.instructions += int(self.issued.sum())
        work.longest_warp = max(work.longest_warp, int(self.issued.max()))
        self.wave.launch.meter.end_wave()
        if byte_meter := self.wave.launch.byte_meter:
            byte_meter.end_wave()

    def settle(self) -> None:
        self.issued[self.lanes.warps] += self.issued_lately  # once for a warp, however often it is named
        self.issued_lately = 0

    def send(self, threads: np.ndarray, number: int) -> None:
        if number == EXIT:
            self.wave.alive[threads] = False
        else:
            self.waiting[number].append(threads)

    def switch_to(self, threads: np.ndarray) -> None:
        if threads is not self.lanes.threads:
            self.lanes.save()
            self.settle()
            self.lanes = Lanes(self.wave, threads)

    def choose(self) -> int:
        """The earliest passage at which some threads can go on. They become `self.lanes`."""
        for number in sorted(self.waiting):
            groups = self.waiting.pop(number)
            threads = groups[0] if len(groups) == 1 else np.sort(np.concatenate(groups))
            self.switch_to(threads)
            is_ready = self.passages[number].is_ready
            if is_ready is None or (ready := is_ready(self.lanes)).all():
                return number
            self.waiting[number].append(threads[~ready])
            if ready.any():
                self.switch_to(threads[ready])
                return number
        if not self.spinners.resting:
            raise RuntimeError(self.describe_deadlock())
        while self.spinners.resting:
            self.send(*self.spinners.resting.pop())
        return self.choose()

    def count(self, number: int) -> None:
        passage, lanes, record = self.passages[number], self.lanes, self.wave.launch.record
        for line, instructions in passage.costs.items():
            record.lines[line].instructions += instructions * lanes.warp_count
            record.lines[line].lane_instructions += instructions * len(lanes.threads)
        for line, instructions in passage.float64_costs.items():
            record.lines[line].float64_instructions += instructions * lanes.warp_count
        self.issued_lately += passage.length
        self.wave.launch.meter.work.float64_instructions += passage.float64_length * lanes.warp_count
        if record.watching and (watched := lanes.watched):
            at_work = lanes.threads[watched] % WARP
            record.moments += [Moment(line, at_work, cost) for line, cost in passage.costs.items()]
        # More threads make a step slower here, and an endless loop should end as soon.
        self.wave.steps += passage.effort * (1 + len(lanes.threads) // 2048)
        self.last_run[number] = self.wave.steps
        if self.wave.steps > self.max_steps:
            raise RuntimeError(self.describe_endless_loop())

    def describe_deadlock(self) -> str:
        lines = {number: self.passages[number].stretch.instructions[0].line for number in sorted(self.waiting)}
        places = [f"\n    {self.wave.name_of(self.waiting[number][0][0])} at {line}" for number, line in lines.items()]
        return (
            f"{self.wave.launch.name}: threads wait for each other at different places, so none can go on. "
            f"All the threads of a barrier, vote or shuffle must reach the same one.{''.join(places)}"
        )

    def describe_endless_loop(self) -> str:
        """Of the code that has run lately, the last is the outermost loop's way back."""
        lately = [number for number, step in enumerate(self.last_run) if step > self.max_steps // 2]
        line = [instruction.line for number in lately for instruction in self.passages[number].stretch.instructions][-1]
        return self.wave.report(self.lanes.threads[0], f"is still in a loop after {self.max_steps:,} steps", line) + (
            "\nCheck that its body changes what its condition tests. "
            "If it is long but not endless, use a smaller input, or lockstep(max_steps=...)."
        )


def wave_memory(program: Program, launch: Launch, blocks: int, lasting: list[Region]) -> Memory:
    """Shared memory is new for each block, and local memory for each thread."""
    regions = list(lasting)
    for name, variable in program.listing.variables.items():
        if variable.space in ("shared", "local"):
            copies = blocks if variable.space == "shared" else blocks * launch.grid.padded_block
            regions.append(variable_region(variable, program.operands.addresses[name], copies))
    return Memory(regions)


def run_launch(
    program: Program,
    grid: Grid,
    arguments: list[Argument],
    records: dict[str, KernelRecord],
    check: bool,
    max_steps: int,
    byte_meter: ByteMeter | None = None,
) -> None:
    variables, addresses = dict(program.listing.variables), program.operands.addresses
    first_tag = max([SPACING, *addresses.values()]) + SPACING
    passed, regions = redirected(arguments, first_tag) if check else (arguments, [])
    spans = [array.span(pointer) for array, pointer in pointers_in(arguments)]
    regions.append(ProcessMemory(open_to_kernels=not check, spans=spans))
    for name, argument in zip(program.listing.parameters, passed, strict=True):
        variables[name] = dataclasses.replace(variables[name], initial=argument.data)
    for_all = [name for name, variable in variables.items() if variable.space not in ("shared", "local")]
    filled = {name: variable_region(variables[name], addresses[name], 1) for name in for_all}
    regions += filled.values()

    empty = [array for array, pointer in pointers_in(arguments) if not pointer]
    null_arrays = {array.name: array.strides[0] if array.strides else 0 for array in empty}
    races = RaceFinder(grid.blocks * grid.padded_block, grid.padded_block) if check else None
    seen, real = ([pointer for _, pointer in pointers_in(each)] for each in (passed, arguments))
    meter = Meter(grid.blocks, zip(seen, real, strict=True))
    launch = Launch(program.name, grid, records[program.name], meter, races, null_arrays, byte_meter)
    launch.record.whole.launches += 1
    launch.record.whole.threads += grid.blocks * grid.block_dim
    blocks_at_once = grid.team * max(1, WAVE_WARPS * WARP // grid.padded_block // grid.team)
    with np.errstate(all="ignore"):  # a GPU overflows and divides by zero without complaint
        for first in range(0, grid.blocks, blocks_at_once):
            blocks = range(first, min(first + blocks_at_once, grid.blocks))
            memory = wave_memory(program, launch, len(blocks), regions)
            Scheduler(program, Wave(launch, blocks, memory, program.register_types), max_steps).run()
    meter.close(launch.record)
    for name, region in filled.items():
        if region.space == "global":  # a `__device__` variable keeps its value for the next launch
            variables[name].initial = region.data.tobytes()
