"""Count what an access asks of a GPU's memory."""

import numpy as np

from gpulab.lockstep.checks.access_kinds import Access
from gpulab.lockstep.counts import Load
from gpulab.lockstep.machine.memory import SECTOR, Part
from gpulab.lockstep.machine.meter import PLACE, PLACE_BITS, firsts, runs
from gpulab.lockstep.machine.threads import WARP, Lanes

BANKS, BANK_BYTES = 32, 4


def after_merging(warps: np.ndarray, addresses: np.ndarray) -> np.ndarray:
    """Which threads' atomics remain, if a warp whose lanes all update one address does so only once."""
    leaders = firsts(warps)
    scattered = warps[firsts(addresses) & ~leaders]
    return leaders | np.isin(warps, scattered)


def count_shared(lanes: Lanes, threads: np.ndarray, addresses: np.ndarray, width: int, access: Access) -> None:
    """A pass serves one word from each bank, to as many lanes as fill the banks: 32, or 16 or 8 with wide values.
    Lanes that want the same word share a pass, unless they update it atomically."""
    width = max(width, BANK_BYTES)
    per_pass = BANKS * BANK_BYTES // width
    wanted = np.sort(threads // per_pass << 32 | (addresses & 0xFFFFFFFF) // width)
    if access.verb != "atomically updates":
        wanted = wanted[firsts(wanted)]
    groups = wanted >> 32
    queues = np.bincount(groups * per_pass + (wanted & (per_pass - 1)), minlength=(groups[-1] + 1) * per_pass)
    fewest = runs(groups)
    passes = fewest if queues.max() == 1 else int(queues.reshape(-1, per_pass).max(1).sum())
    launch = lanes.wave.launch
    launch.record.lines[access.line].bank_conflicts += passes - fewest
    launch.meter.work.passes += passes


def count_global(lanes: Lanes, warps: np.ndarray, addresses: np.ndarray, access: Access) -> None:
    launch = lanes.wave.launch
    counts, meter = launch.record.lines[access.line], launch.meter
    shift = meter.shift_for(int(addresses[0])) // SECTOR
    sectors = np.sort((warps << PLACE_BITS) + addresses // SECTOR)
    sectors = sectors.compress(firsts(sectors))
    half_lines = (sectors + shift) >> 1
    meter.work.half_lines += runs(half_lines)
    counts.cache_lines += runs(half_lines >> 1)
    requests = lanes.warp_count if len(warps) == len(lanes.warps) else runs(warps)
    if access.verb == "reads":
        counts.load_requests += requests
        counts.load_sectors += len(sectors)
    elif access.verb == "writes":
        counts.store_requests += requests
        counts.store_sectors += len(sectors)
    if access.verb != "writes":
        meter.sectors_read.add(sectors & PLACE)
    if access.verb != "reads":
        meter.sectors_written.add(sectors & PLACE)


def count_atomics(lanes: Lanes, warps: np.ndarray, addresses: np.ndarray, access: Access, merged: bool) -> None:
    meter = lanes.wave.launch.meter
    lanes.wave.launch.record.lines[access.line].atomics += len(addresses)
    meter.atomics.add(addresses)
    meter.atomics_by_line[access.line].add(addresses)
    meter.turns.add(addresses[after_merging(warps, addresses)] if merged else addresses)
    grid = lanes.wave.launch.grid
    visitors = warps if grid.blocks == 1 else warps // (grid.padded_block // WARP)
    meter.visits.add((visitors << PLACE_BITS) + addresses)


def watch_load(lanes: Lanes, addresses: np.ndarray, width: int, access: Access) -> None:
    record = lanes.wave.launch.record
    if record.watching and (watched := lanes.watched):
        region = next(lanes.wave.memory.split(addresses[watched]))[0]
        record.loads.append(
            Load(access.line, region.name, lanes.threads[watched] % WARP, addresses[watched].copy(), width)
        )


def threads_in(space: str, parts: list[Part]) -> slice | np.ndarray | None:
    """One instruction may send its threads to several arrays, and even to both kinds of memory."""
    found = [chosen for region, chosen in parts if region.space == space]
    return None if not found else found[0] if len(found) == 1 else np.any(np.array(found), axis=0)


def count(lanes: Lanes, parts: list[Part], addresses: np.ndarray, width: int, access: Access, merged: bool) -> None:
    """`merged` is for the atomics that the assembler merges: see `merging.py`."""
    if (chosen := threads_in("shared", parts)) is not None:
        threads, places = lanes.threads[chosen], addresses[chosen]
        remaining = after_merging(threads // WARP, places) if merged else slice(None)
        count_shared(lanes, threads[remaining], places[remaining], width, access)
    if (chosen := threads_in("global", parts)) is not None:
        count_global(lanes, lanes.warps[chosen], addresses[chosen], access)
        if access.verb == "atomically updates":
            count_atomics(lanes, lanes.warps[chosen], addresses[chosen], access, merged)
        elif access.verb == "reads":
            watch_load(lanes, addresses, width, access)
    if byte_meter := lanes.wave.launch.byte_meter:
        for region, chosen in parts:
            if region.space == "global":
                byte_meter.add(lanes.warps[chosen], lanes.blocks[chosen], addresses[chosen] - region.tag, width, access)
