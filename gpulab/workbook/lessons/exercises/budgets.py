"""Limits on the GPU work that lockstep counts in a reader's kernel."""

from collections.abc import Iterator
from typing import NamedTuple

from gpulab.lockstep import Counts
from gpulab.lockstep.counts import Work


class Limit(NamedTuple):
    """One line of a budget, such as `Limit("sectors per load", counted=32, at_most=4, advice="...")`."""

    what: str
    counted: float
    advice: str
    at_most: float = float("inf")
    at_least: float = 0


Limits = Iterator[Limit]


def shared_out(work: Work, threads_wanted: int) -> Limits:
    """A warp that issues half as much as the busiest counts as half. The allowance is for work that is uneven."""
    advice = f"A few threads do nearly all the work. Share it among {threads_wanted:,} threads, in warps of 32."
    yield Limit("warps at work", work.instructions / work.longest_warp, advice, at_least=threads_wanted / 32 / 4)
    if threads_wanted > 1024:
        yield Limit("blocks", work.blocks, "A block runs on one of a GPU's many processors. Launch more.", at_least=2)


def coalesced_stores(work: Counts, values: int, most_sectors: int, advice: str) -> Limits:
    """One lane that does all the work has perfect sectors, so the requests are limited too."""
    sectors = work.store_sectors / max(work.store_requests, 1)
    yield Limit("sectors per store request", sectors, advice, at_most=most_sectors)
    yield Limit("store requests for every 32 values", 32 * work.store_requests / values, advice, at_most=2.5)


def coalesced_loads(work: Counts, advice: str) -> Limit:
    return Limit("sectors per load request", work.load_sectors / max(work.load_requests, 1), advice, at_most=4)


def requests_for(values: int, work: Counts, at_most: int, advice: str) -> Limit:
    """One lane that does all the work has perfect sectors, and this limit is what it misses."""
    return Limit("load requests for every 32 values", work.load_requests / (values / 32), advice, at_most=at_most)
