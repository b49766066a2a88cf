"""The bytes of Warp's, Triton's and CUDA C's kernels. Each expected count is worked out from the shapes."""

import collections
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import warp as wp
from hypothesis import given
from hypothesis import strategies as st

from gpulab import LayerNorm, NeighborList, ball_query, neighbor_list
from gpulab import workbook as wb
from gpulab.layers.torch_internals import fake_tensors
from gpulab.lockstep.checks.access_kinds import Access
from gpulab.lockstep.machine.byte_meter import ByteMeter
from gpulab.workbook.measure.traffic import bytes_by_op

pytestmark = pytest.mark.usefixtures("cuda_compiler")

# Each language has the same kernel, in blocks of 64 threads. Thread i reads `x[index[i]]` and 3 weights, and adds to
# `out[i]` atomically. It stores each of `rounds` results, and then reads `again[i]` anew, since that might be `out`.
SOURCE = r"""
__global__ void mixed(float* x, int* index, float* weights, float* again, float* out, float* sums, int n, int rounds) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float value = x[index[i]] * weights[0] + weights[1] * weights[2];
    atomicAdd(sums + i, value);
    for (int round = 0; round < rounds; round++) out[round * n + i] = value + again[i];
}
__device__ __noinline__ float pick(const float* table, int row) { return table[row]; }
__global__ void by_function(const float* table, const int* index, const float* weights, float* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[i] = pick(table, index[i]) * pick(weights, threadIdx.x);
}
__global__ void by_shared_memory(const float* table, const int* index, float* out) {
    __shared__ int rows[32];
    int i = blockIdx.x * 32 + threadIdx.x;
    rows[threadIdx.x] = index[i];
    __syncthreads();
    out[i] = table[rows[31 - threadIdx.x]];
}
__global__ void copy_async(const float4* table, const int* index, const float4* weights, float4* out) {
    __shared__ float4 tile[64];
    int i = blockIdx.x * 32 + threadIdx.x;
    unsigned place = __cvta_generic_to_shared(tile + threadIdx.x);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(place), "l"(table + index[i]));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(place + 512), "l"(weights + threadIdx.x));
    asm volatile("cp.async.wait_all;" ::: "memory");
    out[i] = tile[threadIdx.x];
}"""


@wp.kernel
def mixed(
    x: wp.array[float],
    index: wp.array[int],
    weights: wp.array[float],
    again: wp.array[float],
    out: wp.array[float],
    sums: wp.array[float],
    n: int,
    rounds: int,
):
    i = wp.tid()
    value = x[index[i]] * weights[0] + weights[1] * weights[2]
    wp.atomic_add(sums, i, value)
    for round in range(rounds):
        out[round * n + i] = value + again[i]


def triton_examples():
    pytest.importorskip("triton")
    from tests.workbook.measure import triton_examples

    return triton_examples


LAUNCHES = {
    "Warp": lambda n, *args: wb.run_kernel(mixed, n, *args, block_dim=64),
    "CUDA C": lambda n, *args: wb.run_cuda(SOURCE, "mixed", -(-n // 64), 64, *args),
    "Triton": lambda n, *args: triton_examples().mixed[(-(-n // 64),)](*args, num_warps=2),
}


def mixed_call(language, n, rounds=1, device="cpu"):
    """Every warp gathers all 32 rows of x, so every block reads the same bytes of it."""
    x, index, weights, again = torch.ones(32), torch.arange(n, dtype=torch.int32) % 32, torch.ones(3), torch.ones(n)
    tensors = [each.to(device) for each in (x, index, weights, again, torch.zeros(rounds * n), torch.zeros(n))]
    return lambda: LAUNCHES[language](n, *tensors, n, rounds)


def mixed_bytes(n, rounds=1, weight_reads=1):
    index, gather, atomic, loop = 4 * n, 4 * n, 2 * 4 * n, rounds * 2 * 4 * n
    return index + gather + atomic + loop + weight_reads * 3 * 4


@pytest.mark.parametrize("language", LAUNCHES)
@pytest.mark.parametrize(
    "n, rounds, weight_reads",
    [
        pytest.param(256, 1, 1, id="a small table is gathered, and weights are broadcast"),
        pytest.param(133, 1, 1, id="a masked tail is free"),
        pytest.param(128, 5, 1, id="a loop pays each time"),
        pytest.param(64, 5, 2, id="one block has no broadcast, so each warp pays"),
    ],
)
def test_kernels(language, n, rounds, weight_reads):
    assert bytes_by_op(mixed_call(language, n, rounds)) == {"mixed": mixed_bytes(n, rounds, weight_reads)}


def test_weights_count_once_in_a_launch_of_several_waves():
    assert wb.bytes_moved(mixed_call("CUDA C", 70_000)) == mixed_bytes(70_000)


@pytest.mark.parametrize(
    "name, weighted, row", [("by_function", True, 4), ("by_shared_memory", False, 4), ("copy_async", True, 16)]
)
def test_a_gather_is_known_by_any_route(name, weighted, row):
    table, index, out = torch.ones(128), torch.arange(96, dtype=torch.int32) % 32, torch.empty(384)
    weights = [torch.ones(128)] * weighted
    moved = wb.bytes_moved(lambda: wb.run_cuda(SOURCE, name, 3, 32, table, index, *weights, out))
    assert moved == 96 * (4 + 2 * row) + weighted * 32 * row


def test_lanes_that_gather_the_same_bytes_pay_once():
    table, index, out = torch.ones(12), torch.arange(96, dtype=torch.int32) // 8, torch.empty(96)
    moved = wb.bytes_moved(lambda: wb.run_cuda(SOURCE, "by_shared_memory", 3, 32, table, index, out))
    assert moved == table.nbytes + index.nbytes + out.nbytes


READS = st.tuples(st.integers(0, 3), st.sampled_from([4, 8, 16]), st.lists(st.integers(0, 3), min_size=1, max_size=5))


@given(st.lists(st.lists(READS, max_size=4), max_size=3))
def test_the_rule_against_sets_of_bytes(waves):
    meter, total, by_block = ByteMeter([(1024, 2048)]), 0, collections.defaultdict(set)
    for wave, reads in enumerate(waves):
        for block, width, places in reads:
            blocks = np.full(len(places), block)
            meter.add(blocks, blocks, 1024 + width * np.array(places), width, Access("reads", None))
            named = {width * place + byte for place in places for byte in range(width)}
            total += len(named)
            by_block[wave, block] |= named
        meter.end_wave()
    kinds = set(map(frozenset, by_block.values()))
    assert meter.moved() == (len(kinds.pop()) if len(by_block) > 1 and len(kinds) == 1 else total)


@pytest.mark.parametrize("language", LAUNCHES)
def test_a_lockstep_around_it_or_inside_it_also_sees_the_launch(language):
    call, runs = mixed_call(language, 128), []

    def in_lockstep():
        with wb.lockstep() as run:
            call()
        runs.append(run)

    with wb.lockstep() as outer:
        assert wb.bytes_moved(call) == mixed_bytes(128)
    assert wb.bytes_moved(in_lockstep) == mixed_bytes(128)
    assert outer.total.launches == runs[0].total.launches == 1


def test_a_second_run_that_settles_a_doubt_is_not_counted():
    source = "__global__ void share(int* x, int* out) { int v = x[threadIdx.x]; out[threadIdx.x] = 8 / v * x[32]; }"
    x, out = torch.zeros(33, dtype=torch.int32), torch.zeros(32, dtype=torch.int32)
    with wb.lockstep():
        assert wb.bytes_moved(lambda: wb.run_cuda(source, "share", 1, 32, x, out)) == (33 + 32) * 4


def test_calls_nest():
    call, x = mixed_call("CUDA C", 128), torch.ones(10)
    assert wb.bytes_moved(lambda: wb.bytes_moved(lambda: (call(), -x))) == mixed_bytes(128) + 2 * 40


@pytest.mark.parametrize("language", LAUNCHES)
def test_a_kernel_on_a_gpu_is_refused(language, cuda):
    with pytest.raises(ValueError, match=r"mixed: lockstep runs on CPU tensors, but .* on cuda:0. Move it"):
        wb.bytes_moved(mixed_call(language, 64, device=cuda))


@pytest.mark.parametrize("language", LAUNCHES)
def test_a_kernel_on_meta_or_fake_tensors_is_refused(language):
    with pytest.raises(ValueError, match=r"mixed: .* is on meta. Pass a small real one"):
        wb.bytes_moved(mixed_call(language, 64, device="meta"))
    with fake_tensors(), pytest.raises(ValueError, match=r"mixed: .* is fake. Pass a small real one"):
        wb.bytes_moved(mixed_call(language, 64))


@pytest.mark.parametrize(
    "name, call",
    [
        ("count_few", lambda: neighbor_list(torch.rand(20, 3), 0.4)),
        ("mixed", lambda: mixed_call("Triton", 64)()),
        ("mixed", wb.lockstep()(lambda: mixed_call("CUDA C", 64)())),
    ],
    ids=["Warp", "Triton", "in a lockstep of its own"],
)
def test_a_kernel_on_another_thread_is_refused(name, call):
    triton_examples()
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match=f"count {name}: it ran on another thread"):
        wb.bytes_moved(lambda: pool.submit(call).exception())


def test_a_recorded_launch_is_counted_only_on_the_cpu():
    floats, index = [wp.zeros(128, device="cpu") for _ in range(5)], wp.array(np.arange(128), int, device="cpu")
    with wb.lockstep():
        recorded = wp.launch(mixed, 128, [floats[0], index, *floats[1:], 128, 1], block_dim=64, record_cmd=True)
    assert wb.bytes_moved(lambda: recorded.launch()) == mixed_bytes(128)
    recorded.device = types.SimpleNamespace(is_cpu=False)
    with pytest.raises(RuntimeError, match=r"mixed on .*: lockstep runs on CPU tensors"):
        wb.bytes_moved(lambda: recorded.launch())


def test_without_lockstep_only_kernels_are_refused(monkeypatch):
    monkeypatch.setattr("gpulab.lockstep.run.obstacle", lambda: "lockstep needs NumPy 2")
    assert wb.bytes_moved(torch.ones(10).neg) == 2 * 40
    with pytest.raises(RuntimeError, match="count mixed: lockstep needs NumPy 2"):
        wb.bytes_moved(mixed_call("CUDA C", 64))


def test_a_custom_op_counts_as_its_body_in_both_passes():
    x, weight = torch.ones(100, 32, requires_grad=True), torch.ones(32, requires_grad=True)
    op, dy, size, row = triton_examples().scaled_exp, torch.ones(100, 32), 100 * 32 * 4, 32 * 4
    gradients = []
    counts = bytes_by_op(lambda: gradients.extend(torch.autograd.grad(op(x, weight), [x, weight], dy)))
    assert counts == {
        "scale_rows": 2 * (2 * size + row),
        "aten::exp": 2 * 2 * size,
        "aten::mul": 3 * size,
        "aten::sum": size + row,
    }
    torch.testing.assert_close(gradients, list(torch.autograd.grad(x.exp() * weight, [x, weight], dy)))


def test_one_of_torchs_ops_may_be_a_triton_kernel():
    """As `bmm` is for an outer product on a GPU, where lockstep could not run it."""
    library = torch.library.Library("aten", "FRAGMENT")
    library.define("traffic_test_scaled(Tensor x, Tensor weight) -> Tensor")
    library.impl("traffic_test_scaled", triton_examples().scaled, "CompositeExplicitAutograd")
    device = "cuda" if torch.cuda.is_available() else "cpu"  # in Triton's interpreter
    x, weight = torch.ones(4, 32, device=device), torch.ones(32, device=device)
    counts = bytes_by_op(lambda: torch.ops.aten.traffic_test_scaled(x, weight))
    assert counts == {"aten::traffic_test_scaled": 2 * x.nbytes + weight.nbytes}


def test_layer_norm_in_triton():
    pytest.importorskip("triton")
    layer, x, dy = LayerNorm(128, backend="triton"), torch.randn(64, 128, requires_grad=True), torch.ones(64, 128)
    row, sums = 128 * 4, 4 * 2  # 4 programs of 16 rows each leave 2 rows of sums
    assert bytes_by_op(lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)) == {
        "forward_kernel": (2 * 64 + 2) * row,
        "backward_kernel": (3 * 64 + 1 + sums) * row,
        "aten::sum": (sums + 2) * row,
    }


def test_ball_query():
    points, results = torch.rand(200, 3), []
    with wb.lockstep() as run:
        counts = bytes_by_op(lambda: results.append(ball_query(points, points, 0.2, 8, select="any")))
    wb.check_ball_query(results[0].indices, points, points, 0.2, select="any")
    assert {name for name in counts if not name.startswith("aten::")} == set(run.kernels) and "aten::sort" in counts
    assert counts["key_points"] == 2 * 200 * (3 * 4 + 8)  # each point and each query is read, and gets a key
    find, least = run.kernels["find_any"], points.nbytes + results[0].indices.nbytes
    assert least < counts["find_any"] < 32 * (find.load_sectors + find.store_sectors)


def test_neighbor_list():
    positions, results = torch.rand(20, 3), []
    with wb.lockstep() as run:
        counts = bytes_by_op(lambda: results.append(neighbor_list(positions, 0.4)))
    assert {name for name in counts if not name.startswith("aten::")} == {"count_few", "write_few"}
    write, least = run.kernels["write_few"], positions.nbytes + sum(part.nbytes for part in results[0][:4])
    assert least < counts["write_few"] < 32 * (write.load_sectors + write.store_sectors)


def test_a_neighbor_list_keeps_its_skin(monkeypatch):
    """Under a tracer it would search afresh, and that is not the call that was to be counted."""
    layer = sys.modules[NeighborList.__module__]
    monkeypatch.setattr(layer, "find_with_skin", with_skin := Mock(wraps=layer.find_with_skin))
    wb.bytes_moved(lambda: NeighborList(0.4, skin=0.1)(torch.rand(20, 3)))
    with_skin.assert_called_once()
