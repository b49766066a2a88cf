"""Find two threads that touch one place in no set order, one of them writing without an atomic.

Each place remembers its last writer, and the lowest and highest of its readers since. An atomic counts as a read,
as it clashes only with plain writes. Two readers are enough: the threads of a block or a warp are numbered in a
row, so a barrier that orders both of them before a write orders all those between.
"""

from typing import NamedTuple

import numpy as np

from gpulab.lockstep.source_lines import SourceLine

NEGATIVE = -(2**62)  # added to the lowest reader's stamp, so that it is below the 0 of a place with none


class Access(NamedTuple):
    verb: str  # "reads", "writes" or "atomically updates"
    line: SourceLine


class Race(NamedTuple):
    position: int  # among the threads of the present access
    other_thread: int
    other_access: Access


class History:
    """For each place in some memory, stamps of its accesses: the thread above 32 bits of time, or 0 for none."""

    def __init__(self, size: int, place_bytes: int) -> None:
        self.place_bytes = place_bytes
        self.writer, self.lowest_reader, self.highest_reader = np.zeros((3, size // place_bytes + 1), np.int64)


class RaceFinder:
    def __init__(self, threads: int, threads_per_block: int) -> None:
        self.threads_per_block = threads_per_block
        self.accesses: list[Access] = []  # an access's time is its position here, from 1
        self.last_barrier, self.last_warp_barrier = np.zeros((2, threads), np.int64)
        self.any_barrier = False

    def pass_barrier(self, threads: np.ndarray, whole_block: bool) -> None:
        (self.last_barrier if whole_block else self.last_warp_barrier)[threads] = len(self.accesses)
        self.any_barrier = True

    def unordered(self, stamps: np.ndarray, threads: np.ndarray) -> np.ndarray:
        """Which of these earlier accesses could as well have come after the threads' present one."""
        others = stamps >> 32
        clash = (stamps != 0) & (others != threads)
        if self.any_barrier and clash.any():
            times = stamps & 0xFFFFFFFF
            same_block = others // self.threads_per_block == threads // self.threads_per_block
            both_waited = np.minimum(self.last_warp_barrier[others], self.last_warp_barrier[threads])
            clash &= ~(same_block & (times <= self.last_barrier[threads]))
            clash &= ~((others >> 5 == threads >> 5) & (times <= both_waited))
        return clash

    def first_race(self, stamps: np.ndarray, threads: np.ndarray) -> Race | None:
        if not stamps.any() or not (clash := self.unordered(stamps, threads)).any():
            return None
        stamp = int(stamps.flat[clash.argmax()])
        return Race(int(clash.argmax()) % len(threads), stamp >> 32, self.accesses[(stamp & 0xFFFFFFFF) - 1])

    def record(
        self, history: History, offsets: np.ndarray, width: int, threads: np.ndarray, access: Access
    ) -> Race | None:
        """Each thread touches `width` bytes from its offset."""
        self.accesses.append(access)
        places = offsets // history.place_bytes + np.arange(max(1, width // history.place_bytes))[:, None]
        stamps = np.tile(threads << 32 | len(self.accesses), len(places))
        if race := self.first_race(history.writer[places], threads):
            return race
        if access.verb == "writes":
            history.writer[places.ravel()] = stamps  # of two threads that write at once, one finds the other here
            earlier = history.writer[places], history.highest_reader[places], history.lowest_reader[places] & ~NEGATIVE
            return next(filter(None, (self.first_race(found, threads) for found in earlier)), None)
        if self.any_barrier:  # a reader that is ordered before this one gives way to it
            for readers in (history.lowest_reader, history.highest_reader):
                readers[places[~self.unordered(readers[places] & ~NEGATIVE, threads)]] = 0
        np.minimum.at(history.lowest_reader, places.ravel(), stamps + NEGATIVE)
        np.maximum.at(history.highest_reader, places.ravel(), stamps)
        return None
