"""Points are stored and tested in packs of 16, a lane each."""

from typing import Any

import warp as wp

from gpulab.layers.search.masks import LANES

Real: Any
for Real, fma in ((wp.float32, "fmaf"), (wp.float64, "fma")):  # a native function cannot be generic

    @wp.func_native(f"return {fma}(a, b, c);")
    def multiply_add(a: Real, b: Real, c: Real) -> Real:
        """`a * b + c` in one instruction, and rounded once on every device."""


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


@wp.func
def squares_over(pack: Any, query: Any, bound: Any):
    """Each lane's squared distance minus the bound, so that its sign says which is larger."""
    excess = type(pack[0])()
    for lane in range(LANES):
        x, y, z = pack[0, lane] - query[0], pack[1, lane] - query[1], pack[2, lane] - query[2]
        excess[lane] = multiply_add(x, x, multiply_add(y, y, multiply_add(z, z, -bound)))
    return excess


@wp.func
def store_in_pack(packs: wp.array[Any], slot: int, point: Any):
    """A pack is a matrix with the rows x, y and z. Slots number the lanes of all packs in turn."""
    for axis in range(3):
        packs[slot // LANES][axis, slot % LANES] = point[axis]
