"""Points are stored and tested in packs of 16, a lane each. The answer is a mask with a bit for each lane."""

from typing import Any

import warp as wp

LANES = 16  # a CPU tests them with one or two vector instructions, and a GPU reads them in wide loads


@wp.func
def load(array: wp.array[Any], index: int):
    """`array[index]`, without the cost of strides and negative indices."""
    contiguous = wp.array(ptr=array.ptr, shape=(array.shape[0],), dtype=array.dtype)
    return contiguous[index & 0x7FFFFFFF]


@wp.func
def load_wide(array: wp.array[Any], index: int):
    """`load` from an array that starts on a multiple of 16 bytes, as a new tensor does. Shown that, the CUDA
    compiler reads four floats with one instruction."""
    aligned = wp.array(ptr=array.ptr & ~wp.uint64(15), shape=(array.shape[0],), dtype=array.dtype)
    return aligned[index & 0x7FFFFFFF]


@wp.func
def store(array: wp.array[Any], index: int, value: Any):
    contiguous = wp.array(ptr=array.ptr, shape=(array.shape[0],), dtype=array.dtype)
    contiguous[index & 0x7FFFFFFF] = value


@wp.func
def squared_distances(pack: Any, query: Any):
    squares = type(pack[0])()
    for lane in range(LANES):
        x, y, z = pack[0, lane] - query[0], pack[1, lane] - query[1], pack[2, lane] - query[2]
        squares[lane] = x * x + y * y + z * z
    return squares


WITHIN = """
#ifdef __CUDA_ARCH__
    int mask = 0;
    for (int lane = 0; lane < 16; lane++) mask |= values[lane] <= bound ? 1 << lane : 0;
    return mask;
#else  // clang does not turn that loop into the two vector instructions that it is
    decltype(bound) __attribute__((ext_vector_type(16))) lanes;
    __builtin_memcpy(&lanes, &values, sizeof lanes);
    typedef bool bits __attribute__((ext_vector_type(16)));
    return __builtin_bit_cast(unsigned short, __builtin_convertvector(lanes <= bound, bits));
#endif
"""
for Scalar in (wp.float32, wp.float64, wp.int64):  # a native function cannot be generic
    Lanes: Any = wp.types.vector(LANES, Scalar)

    @wp.func_native(WITHIN)
    def lanes_within(values: Lanes, bound: Scalar) -> int:  # type: ignore[empty-body]
        """A bit for each lane whose value is at or under the bound."""


@wp.func
def lanes_between(start: int, stop: int) -> int:
    return (1 << wp.clamp(stop, 0, LANES)) - (1 << wp.clamp(start, 0, LANES))


@wp.func
def take_lane(mask: wp.ref[int]) -> int:
    """Remove the lowest lane from the mask, and return its number."""
    lowest = mask & -mask
    mask ^= lowest
    return wp.bit_count(lowest - 1)


@wp.func
def store_in_pack(packs: wp.array[Any], slot: int, point: Any):
    """A pack is a matrix with the rows x, y and z. Slots number the lanes of all packs in turn."""
    for axis in range(3):
        packs[slot // LANES][axis, slot % LANES] = point[axis]
