"""Kernels whose counts follow by hand."""

import collections

import pytest
import torch
import warp as wp

from gpulab import workbook as wb
from gpulab.lockstep.counts import KernelRecord
from gpulab.lockstep.machine.program import Program
from gpulab.lockstep.machine.ptx import Reader
from gpulab.lockstep.machine.scheduler import run_launch
from gpulab.lockstep.machine.source_lines import SourceLine
from gpulab.lockstep.machine.threads import Grid
from gpulab.lockstep.picture import colors_of

pytestmark = pytest.mark.usefixtures("cuda_compiler")


def count_ptx(body, threads, block_dim=64):
    text = f".entry test(.param .u32 unused)\n{{ .reg .pred %p; .reg .b32 %r<3>; {body} }}"
    listing = Reader(text, 0).read_kernel("test")
    listing.parameters, records = [], collections.defaultdict(lambda: KernelRecord(0))
    run_launch(Program("test", listing), Grid((-(-threads // block_dim),), (block_dim,)), [], records, True, 10**5)
    total = records["test"].total()
    return total.instructions, round(32 * total.instructions * total.active_lanes)


def test_moves_and_parameters_are_free_and_a_short_warp_costs_a_whole_one():
    body = "mov.u32 %r0, %tid.x; ld.param.u32 %r1, [unused]; add.s32 %r0, %r0, %r1; ret;"
    assert count_ptx(body, 64) == (2 * 2, 2 * 64)
    assert count_ptx(body, 80, block_dim=40) == (2 * 4, 2 * 80)


@pytest.mark.parametrize("first_lanes, warps_that_part", [(8, 1), (32, 0)])
def test_both_sides_of_a_branch_are_issued_and_the_lanes_meet_again(first_lanes, warps_that_part):
    """The side that jumps lies after the meeting place, as compilers like to put it."""
    body = f"""setp.lt.u32 %p, %tid.x, {first_lanes}; @%p bra few;
        add.s32 %r0, %r0, 1;
        meet: add.s32 %r0, %r0, 1; add.s32 %r0, %r0, 1; ret;
        few: neg.s32 %r0, %r0; neg.s32 %r0, %r0; bra meet;"""
    issued = 2 * (2 + 3) + 3 + (1 + warps_that_part)
    assert count_ptx(body, 64) == (issued, 64 * (2 + 3) + 3 * first_lanes + (64 - first_lanes))


def test_a_warp_loops_as_long_as_its_slowest_lane():
    """Thread t goes round t + 1 times, by either of two ways back."""
    body = """mov.u32 %r0, 0;
        top: setp.eq.u32 %p, %r0, %tid.x; @%p bra done;
        add.s32 %r0, %r0, 1; and.b32 %r1, %tid.x, 1; setp.eq.u32 %p, %r1, 0; @%p bra top; bra top;
        done: ret;"""
    issued = sum(2 * (last + 1) + 5 * last + 1 for last in (31, 63))
    assert count_ptx(body, 64) == (issued, sum(2 * (t + 1) + (4 + t % 2) * t + 1 for t in range(64)))


@wp.kernel
def gather(values: wp.array[float], step: int, out: wp.array[float]):
    i = wp.tid()
    value = values[i * step]
    out[i] = value


@pytest.mark.parametrize("step, sectors", [(0, 1), (1, 4), (2, 8), (8, 32), (100, 32)])
def test_sectors_of_a_strided_load(step, sectors):
    values, out = torch.rand(12_800), torch.empty(128)
    with wb.lockstep() as run:
        wb.run_kernel(gather, 128, values, step, out)
    assert torch.equal(out, values[torch.arange(128) * step])
    total = run.total
    assert (total.launches, total.load_requests, total.store_requests, total.atomics) == (1, 4, 4, 0)
    assert (total.load_sectors, total.store_sectors, total.active_lanes) == (4 * sectors, 16, 1)


@pytest.mark.parametrize("check", [True, False])
def test_a_view_that_starts_inside_a_sector_touches_one_more(check):
    with wb.lockstep(check=check) as run:
        wb.run_kernel(gather, 32, torch.rand(40)[1:], 1, torch.empty(32))
    assert (run.total.load_sectors, run.total.store_sectors) == (5, 4)


@pytest.mark.parametrize("block_dim, requests", [(1, 96), (16, 6), (48, 4), (96, 3), (1024, 3)])
def test_warps_never_span_blocks(block_dim, requests):
    values, out = torch.rand(96), torch.empty(96)
    with wb.lockstep() as run:
        wb.run_kernel(gather, 96, values, 1, out, block_dim=block_dim)
    assert torch.equal(out, values) and run.total.load_requests == requests


def test_a_launch_of_several_waves():
    values, out = torch.rand(100_001), torch.empty(100_001)
    with wb.lockstep() as run:
        wb.run_kernel(gather, len(values), values, 1, out)
    assert torch.equal(out, values) and (run.total.load_requests, run.total.load_sectors) == (3126, 12_501)


@wp.func_native("""
#if defined(__CUDA_ARCH__)
    float4 four = ((const float4*)values.data)[i];
    return four.x + four.y + four.z + four.w;
#endif
""")
def sum_of_four(values: wp.array[float], i: int) -> float: ...


@wp.kernel
def wide(values: wp.array[float], out: wp.array[float]):
    out[wp.tid()] = sum_of_four(values, wp.tid())


def test_a_wide_load_is_one_request_and_must_be_aligned():
    values, out = torch.arange(260.0), torch.empty(64)
    with wb.lockstep() as run:
        wb.run_kernel(wide, 64, values, out)
        assert torch.equal(out, values[:256].view(64, 4).sum(1))
        assert (run.total.load_requests, run.total.load_sectors) == (2, 32)
        with pytest.raises(IndexError, match=r"16 bytes at values\[0\], whose address is not a multiple of 16"):
            wb.run_kernel(wide, 64, values[1:], out)


@wp.kernel
def histogram(bins: wp.array[int], counts: wp.array[int]):
    i = wp.tid()
    if i % 4 == 0:
        wp.atomic_add(counts, bins[i], 1)


@wp.kernel
def sum_by_block(values: wp.array[float], total: wp.array[float]):
    block, thread = wp.tid()
    value = values[block * 64 + thread]
    block_sum = wp.tile_sum(wp.tile(value))[0]
    if thread == 0:
        wp.atomic_add(total, 0, block_sum)


def test_the_atomics_that_a_tile_uses_in_shared_memory_are_not_counted():
    total = torch.zeros(1)
    with wb.lockstep() as run:
        wb.run_kernel(sum_by_block, (3, 64), torch.ones(192), total, block_dim=64)
    assert (total.item(), run.total.atomics) == (192, 3)


def test_atomics_count_once_a_thread_and_kernels_add_up():
    bins, counts = torch.randint(5, (128,), dtype=torch.int32), torch.zeros(5, dtype=torch.int32)
    with wb.lockstep() as run:
        for _ in range(2):
            wb.run_kernel(histogram, 128, bins, counts, block_dim=128)
        wb.run_kernel(gather, 32, torch.rand(32), 1, torch.empty(32))
    assert torch.equal(counts.long(), 2 * bins[::4].bincount(minlength=5))
    kernels = run.kernels
    assert (kernels["histogram"].launches, kernels["histogram"].atomics, kernels["gather"].atomics) == (2, 64, 0)
    assert run.total.instructions == sum(counts.instructions for counts in kernels.values())
    assert [row[:2] for row in run.table().rows] == [["histogram", "2"], ["gather", "1"], ["total", "3"]]
    assert by_line(run, "histogram", "atomics") == {"wp.atomic_add(counts, bins[i], 1)": "64"}
    assert "Counted" in str(run) and "Counted" in run.lines("gather")._repr_html_() and "counted" in repr(run.total)
    with pytest.raises(ValueError, match="histogram.*got 'histo'"):
        run.lines("histo")


def by_line(run, kernel, column):
    table = run.lines(kernel)
    return {row[1]: row[table.header.index(column)] for row in table.rows if row[table.header.index(column)] != "0"}


@wp.func
def last_of(values: wp.array[wp.Float], i: int):
    return values[i]


@wp.kernel
def three_arrays(a: wp.array[float], b: wp.array[float], c: wp.array[float], rounds: int, out: wp.array[float]):
    i = wp.tid()
    total = float(0.0)
    for k in range(rounds):
        x = a[k]
        y = b[i + k * 32]
        z = last_of(c, 8 * i + k)
        total += x * y + z * a[i]  # which the compiler loads once, before the loop
    out[i] = total


def test_each_load_is_billed_to_its_line_in_an_unrolled_loop_and_a_generic_function():
    with wb.lockstep() as run:
        wb.run_kernel(three_arrays, 32, *torch.rand(3, 512), 7, torch.empty(32))
    assert by_line(run, "three_arrays", "load sectors") == {
        "x = a[k]": "7",
        "y = b[i + k * 32]": "28",
        "return values[i]": "224",
        "total += x * y + z * a[i]  # which the compiler loads once, before the loop": "4",
    }
    assert by_line(run, "three_arrays", "store sectors") == {"out[i] = total": "4"}


def test_the_picture_of_one_warp():
    with wb.lockstep(watch=1) as run:
        wb.run_kernel(
            histogram, 64, torch.zeros(64, dtype=torch.int32), torch.zeros(1, dtype=torch.int32), block_dim=64
        )
        wb.run_kernel(gather, 32, torch.rand(32), 1, torch.empty(32), block_dim=32)
    lanes, sectors = run.draw("histogram").axes
    at_work = (lanes.images[0].get_array() < 1).any(2).T
    assert len(at_work) == run.kernels["histogram"].instructions / 2
    assert {tuple(step.nonzero()[0]) for step in at_work} == {tuple(range(32)), tuple(range(0, 32, 4))}
    assert "bins:\n4 sectors, 25% of the bytes used" in sectors.get_title()
    with pytest.raises(ValueError, match="has no warp 1"):
        run.draw("gather")
    with pytest.raises(ValueError, match=r"\['bins'\], got 'counts'"):
        run.draw("histogram", array="counts")


def test_a_line_keeps_its_color_beside_other_lines():
    lines = [SourceLine("cell", number) for number in range(20)]
    few, many = colors_of(lines[4:7]), colors_of(lines[2:7] + lines[12:15])
    assert few.items() <= many.items()
    assert len(set(many.values())) == len(many) == 8
