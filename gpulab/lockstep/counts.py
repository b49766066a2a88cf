"""What a run counted, by kernel and by line of Python."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpulab.lockstep.source_lines import SourceLine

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

    @property
    def active_lanes(self) -> float:
        return self.lane_instructions / (32 * self.instructions) if self.instructions else 0.0

    def __repr__(self) -> str:
        values = {name: value for name, value in vars(self).items() if name != "lane_instructions"}
        fields = ", ".join(f"{name}={value}" for name, value in values.items())
        return f"<counted: {fields}, active_lanes={self.active_lanes:.3f}>"


def total_of(parts: Iterable[Counts]) -> Counts:
    return Counts(*map(sum, zip(*map(dataclasses.astuple, parts), strict=True)))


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
        self.launches, self.watched_warp = 0, watched_warp
        self.lines: dict[SourceLine, Counts] = collections.defaultdict(Counts)
        self.moments: list[Moment] = []
        self.loads: list[Load] = []

    @property
    def watching(self) -> bool:
        return self.launches == 1 and len(self.moments) < MOST_MOMENTS

    def watched(self, threads: np.ndarray) -> np.ndarray:
        return threads >> 5 == self.watched_warp

    def total(self) -> Counts:
        return total_of([Counts(launches=self.launches), *self.lines.values()])
