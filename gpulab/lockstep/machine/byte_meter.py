"""Count the bytes of one launch for `bytes_moved`, whose docstring states the rule."""

import collections
from collections.abc import Iterable

import numpy as np

from gpulab.lockstep.checks.access_kinds import Access
from gpulab.lockstep.machine.meter import PLACE, PLACE_BITS, Tally, firsts


def without_overlaps(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ranges that cover the same bytes as these, each byte once."""
    order = np.argsort(starts)
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    after_a_gap = starts[1:] > stops[:-1]
    return starts[np.r_[True, after_a_gap]], stops[np.r_[after_a_gap, True]]


class Reads:
    """The reads of one array, gathers aside. They may turn out to be those of a broadcast operand."""

    def __init__(self) -> None:
        self.total = 0
        self.of_this_wave: dict[int, Tally] = collections.defaultdict(Tally)  # by width: each block with each offset
        self.distinct_by_block: list[int] = []  # bytes
        self.starts, self.stops = np.zeros((2, 0), np.int64)  # of what any block has read

    def add(self, blocks: np.ndarray, offsets: np.ndarray, width: int) -> None:
        self.total += len(offsets) * width
        self.of_this_wave[width].add((blocks << PLACE_BITS) + offsets)

    def end_wave(self) -> None:
        if not self.of_this_wave:
            return
        places = {width: tally.distinct() for width, tally in self.of_this_wave.items()}
        self.of_this_wave.clear()
        ends = [starts + width for width, starts in places.items()]
        starts, stops = without_overlaps(np.concatenate([*places.values()]), np.concatenate(ends))
        self.distinct_by_block += np.add.reduceat(stops - starts, np.flatnonzero(firsts(starts >> PLACE_BITS))).tolist()
        self.starts, self.stops = without_overlaps(np.r_[self.starts, starts & PLACE], np.r_[self.stops, stops & PLACE])

    def moved(self) -> int:
        distinct = int((self.stops - self.starts).sum())
        is_broadcast = len(self.distinct_by_block) > 1 and min(self.distinct_by_block) == distinct
        return distinct if is_broadcast else self.total


class ByteMeter:
    def __init__(self, arrays: Iterable[tuple[int, int]]) -> None:
        """`arrays` has the first address of each, and the one after its last. They do not overlap."""
        self.starts, self.stops = np.array([(0, 0), *sorted(arrays)]).T
        self.reads: dict[int, Reads] = collections.defaultdict(Reads)  # by the array's place in `starts`
        self.others = 0  # bytes that count whatever else the launch does

    def add(self, warps: np.ndarray, blocks: np.ndarray, addresses: np.ndarray, width: int, access: Access) -> None:
        """One instruction's access, with an entry for each thread."""
        _, distinct = np.unique((warps << PLACE_BITS) + (addresses - addresses.min()), return_index=True)
        if access.verb != "reads" or access.is_gather:
            self.others += len(distinct) * width * (2 if access.verb == "atomically updates" else 1)
            return
        blocks, addresses = blocks[distinct], addresses[distinct]
        arrays = self.starts.searchsorted(addresses, side="right") - 1
        inside = addresses < self.stops[arrays]
        self.others += int(np.count_nonzero(~inside)) * width
        for array in np.flatnonzero(np.bincount(arrays[inside])).tolist():
            chosen = inside & (arrays == array)
            self.reads[array].add(blocks[chosen], addresses[chosen] - self.starts[array], width)

    def end_wave(self) -> None:
        for reads in self.reads.values():
            reads.end_wave()

    def moved(self) -> int:
        return self.others + sum(reads.moved() for reads in self.reads.values())
