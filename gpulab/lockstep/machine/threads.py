"""The threads of a launch and their registers. One register, in all the threads that run together, is one array."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gpulab.lockstep.checks.races import RaceFinder
from gpulab.lockstep.counts import KernelRecord
from gpulab.lockstep.machine.byte_meter import ByteMeter
from gpulab.lockstep.machine.memory import Memory
from gpulab.lockstep.machine.meter import Meter
from gpulab.lockstep.machine.source_lines import SourceLine

WARP = 32
WAVE_WARPS = 1024  # warps that run at a time: more would only take more memory for registers
EVERY_LANE = 2**WARP - 1


class Grid(NamedTuple):
    """The size of a launch. Threads are numbered with each block padded to whole warps, so `thread >> 5` is a warp."""

    shape: tuple[int, ...]  # in blocks, along x and perhaps y and z
    block_shape: tuple[int, ...]  # in threads, likewise
    tid_shape: tuple[int, ...] = ()  # the range of `wp.tid()`, if each thread has one of its own
    block_word: Literal["block", "program"] = "block"  # Triton's blocks are programs
    wanted: float = math.inf  # Warp rounds a launch up to whole blocks, and ends the threads beyond so many at once
    team: int = 1  # so many blocks in a row wait for each other, and so must run at the same time

    @property
    def blocks(self) -> int:
        return math.prod(self.shape)

    @property
    def block_dim(self) -> int:
        return math.prod(self.block_shape)

    @property
    def padded_block(self) -> int:
        return -(-self.block_dim // WARP) * WARP

    def name_of(self, thread: int) -> str:
        block, within = divmod(int(thread), self.padded_block)
        if (number := block * self.block_dim + within) < math.prod(self.tid_shape) and self.tid_shape:
            return f"thread {index_of(number, self.tid_shape, 'C')}"
        own = index_of(within, self.block_shape, "F")
        return f"thread {own} of {self.block_word} {index_of(block, self.shape, 'F')}"


def index_of(number: int, shape: tuple[int, ...], order: Literal["C", "F"]) -> int | tuple[int, ...]:
    """Warp's last axis changes fastest, which is order C, and CUDA's first."""
    index = tuple(map(int, np.unravel_index(number, shape, order)))
    return index[0] if len(index) == 1 else index


@dataclass
class Launch:
    name: str
    grid: Grid
    record: KernelRecord
    meter: Meter
    races: RaceFinder | None
    null_arrays: dict[str, int]  # those that are empty or None, with their first strides
    byte_meter: ByteMeter | None  # only for `bytes_moved`


def special_registers(grid: Grid, threads: np.ndarray) -> dict[str, np.ndarray]:
    """What tells a thread who it is."""
    lane_bit = 1 << (threads % WARP)
    values: dict[str, np.ndarray | int] = {"%laneid": threads % WARP, "WARP_SZ": WARP}
    values |= {"%lanemask_eq": lane_bit, "%lanemask_lt": lane_bit - 1, "%lanemask_le": 2 * lane_bit - 1}
    values |= {"%lanemask_ge": -lane_bit, "%lanemask_gt": -2 * lane_bit}
    blocks, within = np.divmod(threads, grid.padded_block)
    for name, numbers, shape in (("tid", within, grid.block_shape), ("ctaid", blocks, grid.shape)):
        for axis, length in zip("xyz", (*shape, 1, 1), strict=False):
            numbers, values[f"%{name}.{axis}"] = np.divmod(numbers, length)
            values[f"%n{name}.{axis}"] = length
    return {name: np.broadcast_to(value, len(threads)).astype(np.uint32) for name, value in values.items()}


class Wave:
    """Some whole blocks of a launch. Its own threads are numbered from 0."""

    def __init__(self, launch: Launch, blocks: range, memory: Memory, register_types: dict[str, np.dtype]) -> None:
        self.launch, self.memory, self.register_types, grid = launch, memory, register_types, launch.grid
        self.first_thread = blocks.start * grid.padded_block
        self.registers = special_registers(grid, np.arange(self.first_thread, blocks.stop * grid.padded_block))
        self.alive = np.tile(np.arange(grid.padded_block) < grid.block_dim, len(blocks))
        # Which threads begin the kernel's own code.
        self.began = self.alive & (blocks.start * grid.block_dim + self.alive.cumsum() <= grid.wanted)
        self.steps = 0  # the interpreter's effort so far, which `max_steps` limits

    def register(self, name: str) -> np.ndarray:
        """Made on first use: most registers never outlive a few instructions."""
        if name not in self.registers:
            self.registers[name] = np.zeros(len(self.alive), self.register_types[name])
            if name.startswith(("%f", "%r")):  # NaN or -1, since zero would hide a sum with no first value
                self.registers[name].view(np.uint8).fill(0xFF)
        return self.registers[name]

    def name_of(self, thread: int) -> str:
        return self.launch.grid.name_of(self.first_thread + thread)

    def report(self, thread: int, fault: str, line: SourceLine) -> str:
        return f"{self.launch.name}: {self.name_of(thread)} {fault}\n    {line}"


class Lanes(dict[str, np.ndarray]):
    """The threads that are at one place in the code, and their registers by name.

    A register is gathered when it is first read, and put back only when the threads part or are joined by others.
    A value that all of them share may have length 1.
    """

    def __init__(self, wave: Wave, threads: np.ndarray) -> None:
        self.wave, self.threads, self.warps = wave, threads, threads >> 5
        self.warp_count = 1 + int(np.count_nonzero(self.warps[1:] != self.warps[:-1]))
        self.unsaved: set[str] = set()

    def __missing__(self, register: str) -> np.ndarray:
        self[register] = self.wave.register(register)[self.threads]
        return self[register]

    def save(self) -> None:
        for register in self.unsaved & self.keys():
            stored = self.wave.register(register)
            stored[self.threads] = self[register].view(stored.dtype)
        self.unsaved.clear()

    def each(self, values: np.ndarray) -> np.ndarray:
        """One value for each thread."""
        return values if len(values) == len(self.threads) else values.repeat(len(self.threads))

    @functools.cached_property
    def blocks(self) -> np.ndarray:
        return self.threads // self.wave.launch.grid.padded_block

    @functools.cached_property
    def watched(self) -> slice | None:
        """Those of the warp that `draw` shows, if any are here."""
        warp = self.wave.launch.record.watched_warp - self.wave.first_thread // WARP
        start, stop = self.warps.searchsorted([warp, warp + 1])
        return slice(start, stop) if start < stop else None
