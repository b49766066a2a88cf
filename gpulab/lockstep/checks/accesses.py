"""Report an access that is out of bounds, or in a race."""

import numpy as np

from gpulab.lockstep.checks.access_kinds import Access
from gpulab.lockstep.checks.races import RaceFinder
from gpulab.lockstep.machine.memory import Part
from gpulab.lockstep.machine.threads import Lanes


def check_bounds(lanes: Lanes, part: Part, offsets: np.ndarray, width: int, access: Access) -> None:
    region, threads, wave, line = part[0], lanes.threads[part[1]], lanes.wave, access.line
    if (wrong := region.outside(offsets, width)).any():
        offset = int(offsets[wrong.argmax()])
        size = f"shape {region.shape}" if region.shape else f"{region.stop:,} bytes"
        fault = f"{region.describe(offset)}, out of bounds: {region.name} has {size}"
        if region.gaps is not None and not region.wraps:  # Warp follows the strides by itself
            fault += f", with gaps. Follow its strides, or pass {region.name}.contiguous()"
        if region is wave.memory.regions[0]:
            fault = describe_stray(region.base + offset, wave.launch.null_arrays, wave.launch.races is not None)
        raise IndexError(wave.report(threads[wrong.argmax()], f"{access.verb} {fault}", line))
    if np.bitwise_or.reduce(offsets) % width:
        first = (offsets % width).argmax()
        fault = f"{width} bytes at {region.describe(int(offsets[first]))}, whose address is not a multiple of {width}"
        raise IndexError(wave.report(threads[first], f"{access.verb} {fault}", line))


def describe_stray(address: int, null_arrays: dict[str, int], checked: bool) -> str:
    if null_arrays and abs(address) < 2**32:
        places = (f"{name}[{address // stride}]" if stride else name for name, stride in null_arrays.items())
        return f"{' or '.join(places)}, out of bounds: that array is empty or None"
    if not checked or abs(address) < 2**32:
        return f"address {address:#x}, where there is no memory"
    return (
        f"address {address:#x}, outside the launch's arrays. A kernel that follows pointers of its own, "
        "as with wp.HashGrid or a table of pointers, needs lockstep(check=False)"
    )


def check_race(lanes: Lanes, part: Part, offsets: np.ndarray, width: int, access: Access) -> None:
    region, threads, launch = part[0], lanes.threads[part[1]], lanes.wave.launch
    if launch.races is None or region.history is None:
        return
    race = launch.races.record(
        region.history, offsets + region.history_offset, width, threads + lanes.wave.first_thread, access
    )
    if race is not None:
        offset, other = int(offsets[race.position]), race.other_access
        place = region.describe(offset % region.copy_bytes if region.copy_bytes else offset)
        fault = f"{access.verb} {place} in a race with {launch.grid.name_of(race.other_thread)}, which {other.verb} it"
        other_line = "" if other.line == access.line else f"\n    {other.line}"
        thread, block_size = threads[race.position] + lanes.wave.first_thread, launch.grid.padded_block
        in_one_block = thread // block_size == race.other_thread // block_size
        raise RuntimeError(
            f"{lanes.wave.report(threads[race.position], fault, access.line)}{other_line}\n"
            f"On a GPU either may come first. {advice(launch.races, access, other, in_one_block)}"
        )


def advice(races: RaceFinder, access: Access, other: Access, in_one_block: bool) -> str:
    if {access.kind, other.kind} == {"read", "atomic"}:
        return "Use the value that the atomic returns, or read in another launch. Within a block, a barrier will do."
    cure = "Give each thread a place of its own, use an atomic, or put a barrier between the two."
    if not in_one_block:
        cure = (
            "Give each thread of the whole launch a place of its own, or use an atomic. "
            "No barrier can order two blocks."
        )
    if any(earlier.may_lock for earlier in races.accesses):
        cure += (
            "\nA lock or a flag orders threads only if an atomic sets it, after a fence such as __threadfence(), "
            "or in Triton after tl.debug_barrier(). "
            "Lockstep follows no chain of several: if yours is one, use lockstep(check=False)."
        )
    return cure
