"""A test of a pack's 16 lanes gives a mask with a bit for each. Warp has no words for that, so some of this is C++."""

from typing import Any

import warp as wp

LANES = 16  # a CPU tests them with one or two vector instructions, and a GPU reads them in wide loads
Numbers: Any = wp.types.vector(LANES, wp.int64)

# clang does not turn a loop over the lanes into the two vector instructions that it is.
ON_CPU = """
    typedef decltype(+values[0]) Number;
    Number __attribute__((ext_vector_type(16))) lanes;
    __builtin_memcpy(&lanes, &values, sizeof lanes);
    typedef bool Bits __attribute__((ext_vector_type(16)));
    return __builtin_bit_cast(unsigned short, __builtin_convertvector({test}, Bits));
"""
COMPARE = """
    int mask = 0;
    for (int lane = 0; lane < 16; lane++) mask |= values[lane] {operator} bound ? 1 << lane : 0;
    return mask;
"""
# The next two read a float's highest 32 bits as an integer, and take one instruction for each lane instead of three.
TOP_BITS = "auto top = [](auto value) { int bits; memcpy(&bits, (char*)(&value + 1) - 4, 4); return bits; };"
SHIFT_IN_SIGNS = """
    int mask = 0;
    for (int lane = 15; lane >= 0; lane--) asm("shf.l.wrap.b32 %0, %1, %0, 1;" : "+r"(mask) : "r"(top(values[lane])));
    return mask;
"""
NEAREST_NEGATIVE = """
    int least = 0;  // of the negative floats, the one nearest to zero is the least integer
    for (int lane = 0; lane < 16; lane++) least = wp::min(least, top(values[lane]));
    return least <= top(-margin);
"""


def for_each_device(on_cuda: str, test_on_cpu: str) -> str:
    return f"#ifdef __CUDA_ARCH__\n{on_cuda}\n#else\n{ON_CPU.format(test=test_on_cpu)}\n#endif\n"


@wp.func_native(for_each_device(COMPARE.format(operator="=="), "lanes == bound"))
def lanes_equal(values: Numbers, bound: wp.int64) -> int:  # type: ignore[empty-body]
    """A bit for each lane that holds this number."""


Scalar: Any
for Scalar in (wp.float32, wp.float64):  # a native function cannot be generic
    Lanes: Any = wp.types.vector(LANES, Scalar)

    @wp.func_native(for_each_device(COMPARE.format(operator="<="), "lanes <= bound"))
    def lanes_within(values: Lanes, bound: Scalar) -> int:  # type: ignore[empty-body]
        """A bit for each lane whose value is at or under the bound."""

    @wp.func_native(for_each_device(TOP_BITS + SHIFT_IN_SIGNS, "lanes < 0"))
    def negative_lanes(values: Lanes) -> int:  # type: ignore[empty-body]
        """A bit for each lane whose value is negative."""

    @wp.func_native(for_each_device(TOP_BITS + NEAREST_NEGATIVE, "(lanes < 0) & (lanes >= -margin)"))
    def any_just_negative(values: Lanes, margin: Scalar) -> bool:  # type: ignore[empty-body]
        """Whether a lane's value lies from `-margin` to zero."""


@wp.func
def lanes_between(start: int, stop: int) -> int:
    return (1 << wp.clamp(stop, 0, LANES)) - (1 << wp.clamp(start, 0, LANES))


@wp.func
def take_lane(mask: wp.ref[int]) -> int:
    """Remove the lowest lane from the mask, and return its number."""
    lowest = mask & -mask
    mask ^= lowest
    return wp.bit_count(lowest - 1)
