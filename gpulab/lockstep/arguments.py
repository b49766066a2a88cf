"""Find the arrays among a launch's arguments, and point the kernel at regions that stand for them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import warp as wp

from gpulab.lockstep.memory import SECTOR, SPACING, Region, bytes_at
from gpulab.lockstep.races import History
from gpulab.lockstep.warp_internals import member_types, scalar_bytes


class Argument(NamedTuple):
    name: str
    declared: Any  # its Warp type
    value: Any  # as Warp packed it, in ctypes


def arrays_in(argument: Argument) -> Iterator[Argument]:
    name, declared, value = argument
    if hasattr(value, "strides"):
        yield argument
    elif wp.types.type_is_struct(declared):
        for member, kind in member_types(declared).items():
            yield from arrays_in(Argument(f"{name}.{member}", kind, getattr(value, member)))


def array_region(name: str, pointer: int, array: Argument, base: int) -> Region:
    """The region starts at a real sector's start, so that the array lies across sectors as it really does."""
    shape, strides = tuple(array.value.shape[: array.value.ndim]), tuple(array.value.strides[: array.value.ndim])
    itemsize = wp.types.type_size_in_bytes(array.declared.dtype)
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)] if all(shape) else []
    low = pointer + sum(reach for reach in reaches if reach < 0)
    high = pointer + sum(reach for reach in reaches if reach > 0) + (itemsize if all(shape) else 0)
    first = low - low % SECTOR
    data = bytes_at(first, -(-(high - first) // SECTOR) * SECTOR)
    region = Region(name, "global", base, data, low - first, high - first, shape=shape, strides=strides)
    region.origin = pointer - first
    if math.prod(length for length, stride in zip(shape, strides, strict=True) if stride) * itemsize < high - low:
        region.gaps = np.ones(len(data), bool)
        np.lib.stride_tricks.as_strided(region.gaps[region.origin :], (*shape, itemsize), (*strides, 1))[...] = False
    return region


def share_histories(regions: list[Region], place_bytes: list[int]) -> None:
    """Views of the same memory get one history, so that a race between two arguments is seen."""
    groups: list[list[int]] = []
    starts, end = [region.data.ctypes.data for region in regions], 0
    for number in np.argsort(starts):
        if starts[number] + regions[number].start >= end:
            groups.append([])
        groups[-1].append(number)
        end = max(end, starts[number] + regions[number].stop)
    for group in groups:
        first = starts[group[0]]
        size = max(starts[number] + regions[number].stop for number in group) - first
        history = History(size, min(place_bytes[number] for number in group))
        for number in group:
            regions[number].history, regions[number].history_offset = history, starts[number] - first


def redirect_arrays(arguments: list[Argument], first_base: int) -> list[Region]:
    """Changes the arguments' pointers. A null one stays null, since Warp tests for that."""
    regions: list[Region] = []
    place_bytes = []
    for array in (array for argument in arguments for array in arrays_in(argument)):
        for member, name in (("data", array.name), ("grad", f"{array.name}.grad")):
            if pointer := getattr(array.value, member):
                region = array_region(name, pointer, array, first_base + len(regions) * SPACING)
                setattr(array.value, member, region.base + region.origin)
                regions.append(region)
                # Two threads may each have a component of a vector, or a member of a struct.
                place_bytes.append(scalar_bytes(array.declared.dtype))
    share_histories(regions, place_bytes)
    return regions
