"""Occupancy, against cases worked by hand from NVIDIA's limits for compute capability 9.0."""

import sys

import pytest
import warp as wp

from gpulab.lockstep import occupancy


@pytest.mark.parametrize(
    "block_dim, registers, warps",
    [
        (256, 32, 64),
        (256, 33, 48),  # rounded up to 40
        (32, 16, 32),  # 32 blocks at most
        (33, 16, 64),  # a short warp takes a whole place
        (64, 40, 48),  # 51 would fit if the registers were one pool
        (768, 32, 48),  # whole blocks only
        (256, 255, 8),
        (1024, 65, 0),  # cannot be launched
        (256, None, 64),
    ],
)
def test_warps_that_fit(block_dim, registers, warps):
    assert occupancy.warps_that_fit(block_dim, registers) == warps


@pytest.mark.parametrize("block_dim, registers, named", [(0, 32, "block_dim"), (32, 256, "registers")])
def test_impossible_launches_are_refused(block_dim, registers, named):
    with pytest.raises(ValueError, match=f"{named} must be"):
        occupancy.warps_that_fit(block_dim, registers)


@wp.kernel
def double(values: wp.array[float]):
    values[wp.tid()] = 2.0 * values[wp.tid()]


@wp.kernel
def powers(matrices: wp.array[wp.mat44d], count: int):
    matrix = matrices[wp.tid()]
    for _ in range(count):
        matrix = matrix * matrix
    matrices[wp.tid()] = matrix


@pytest.mark.usefixtures("cuda_compiler")
def test_a_kernel_that_holds_more_values_has_more_registers():
    pytest.importorskip("triton")
    # Sixteen float64 values fill 32 registers.
    assert 0 < occupancy.registers_of(double, 256) <= 32 < occupancy.registers_of(powers, 256)


def test_registers_are_unknown_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert occupancy.registers_of(double, 256) is None
