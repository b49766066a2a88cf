"""What a run counted, by kernel and by line of source."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpulab.lockstep.machine.source_lines import SourceLine

MOST_MOMENTS = 20_000  # of the watched warp


@dataclasses.dataclass(repr=False)
class Counts:
    """Counted GPU work. docs/lockstep.md defines each field."""

    launches: int = 0
    instructions: int = 0
    lane_instructions: int = 0  # once for each lane at work
    load_requests: int = 0
    load_sectors: int = 0
    store_requests: int = 0
    store_sectors: int = 0
    atomics: int = 0
    threads: int = 0
    float64_instructions: int = 0
    cache_lines: int = 0
    bank_conflicts: int = 0
    busiest_address: int = 0  # the largest of its parts, where the others are sums

    @property
    def active_lanes(self) -> float:
        return self.lane_instructions / (32 * self.instructions) if self.instructions else 0.0

    def __repr__(self) -> str:
        values = {name: value for name, value in vars(self).items() if name != "lane_instructions"}
        fields = ", ".join(f"{name}={value}" for name, value in values.items())
        return f"<counted: {fields}, active_lanes={self.active_lanes:.3f}>"


def total_of(parts: Iterable[Counts]) -> Counts:
    total = dataclasses.asdict(Counts())
    for part in parts:
        for name, value in vars(part).items():
            total[name] = max(total[name], value) if name == "busiest_address" else total[name] + value
    return Counts(**total)


@dataclasses.dataclass
class Work:
    """What one launch asks of each of a GPU's resources. A prediction is made from these."""

    blocks: int
    instructions: int = 0  # with each division or root as the several that the assembler makes of it
    longest_warp: int = 0  # the most of them that one warp issues
    float64_instructions: int = 0  # likewise with divisions and roots written out
    half_lines: int = 0  # the distinct halves of 128-byte lines in each global request, summed
    passes: int = 0  # of shared memory
    # The tensor cores' multiplications and additions, by the matrices' type: "f16", "bf16" or "tf32".
    tensor_flops: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    sectors: int = 0  # the distinct ones that it reads, and the distinct ones that it writes
    turns: int = 0  # the most atomics that queue at one address, after the assembler has merged some
    common_turns: int = 0  # the same, of the addresses that most blocks update, such as a total or a histogram's bins


class Moment(NamedTuple):
    line: SourceLine
    lanes: np.ndarray
    instructions: int


class Load(NamedTuple):
    line: SourceLine
    array: str
    lanes: np.ndarray
    addresses: np.ndarray
    width: int  # bytes that each lane reads


class KernelRecord:
    """All launches of one kernel, and what one warp did in the first of them."""

    def __init__(self, watched_warp: int) -> None:
        self.watched_warp = watched_warp
        self.whole = Counts()  # what belongs to no one line
        self.work: list[Work] = []  # of each launch
        self.lines: dict[SourceLine, Counts] = collections.defaultdict(Counts)
        self.moments: list[Moment] = []
        self.loads: list[Load] = []

    @property
    def watching(self) -> bool:
        return self.whole.launches == 1 and len(self.moments) < MOST_MOMENTS

    def total(self) -> Counts:
        return total_of([self.whole, *self.lines.values()])
