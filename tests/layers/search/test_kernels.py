"""What all kernels must share: they compile for CUDA, and launch safely from any thread or process."""

import gc
import json
import os
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import warp as wp

from gpulab import NeighborList, ball_pairs, ball_query, neighbor_list
from gpulab.benchmarks.resources import warp_kernels
from gpulab.layers.ball_query.tree import CURVE_BITS, build_tree, curve_order, hilbert_key
from gpulab.layers.search.compiling import KERNEL_OPTIONS
from gpulab.layers.search.cpu_threads import run_in_slices
from gpulab.layers.search.devices import CPU_PATH
from gpulab.layers.search.launch import launch, recorded
from gpulab.layers.search.structs import array_at
from gpulab.workbook import check_ball_query, run_kernel
from tests.helpers import ROOT, assert_same, rand, run_python

# The first has only a thread for each cell. The second holds the whole search, for the atoms that need another.
MORE_REGISTERS = {
    ("reduce_cells", "float32"): 152,
    ("list_neighbors", "float32"): 136,
    ("list_neighbors", "float64"): 184,
}


def test_every_kernel_compiles_for_cuda_without_spills():
    pytest.importorskip("triton")
    code = "import json; from gpulab.benchmarks.resources import compile_all; print(json.dumps(compile_all()))"
    found = json.loads(run_python(code, TRITON_INTERPRET=None))
    assert len({kernel for kernel, *_ in found}) == 25 and {row[2] for row in found} == {75, 80, 90}
    for kernel, dtype, _, registers, spilled in found:
        most = MORE_REGISTERS.get((kernel, dtype), 168 if dtype == "float64" else 128)
        assert registers <= most and not spilled, (kernel, dtype, registers, spilled)


@wp.kernel
def keys_of(cells: wp.array[wp.vec3i], keys: wp.array[wp.int64]):
    cell = cells[wp.tid()]
    keys[wp.tid()] = hilbert_key(cell[0], cell[1], cell[2])


def test_the_curve_visits_every_cell_by_single_steps():
    cells, keys = torch.cartesian_prod(*[torch.arange(16, dtype=torch.int32)] * 3), torch.empty(4096, dtype=torch.int64)
    run_kernel(keys_of, 4096, cells << (CURVE_BITS - 4), keys)
    keys >>= 3 * (CURVE_BITS - 4)
    assert sorted(keys.tolist()) == list(range(4096))
    assert (cells[keys.argsort()].diff(dim=0).abs().sum(1) == 1).all()


def every_search():
    points, batch, cell = rand(700, 3), torch.arange(700) % 2, torch.eye(3)
    with_skin = NeighborList(0.1, skin=0.05)
    return [
        *ball_query(points, points, 0.2, 5, points_batch=batch, queries_batch=batch),
        *ball_query(points, points, 0.2, 5, select="any"),
        *ball_query(points, points, 0.2, 5, select="first"),
        *ball_query(points[:40], points[:9], torch.inf, 50),
        ball_pairs(points, points, 0.1),
        *neighbor_list(points, 0.2, cell=cell, batch=batch, max_pairs=9000),
        *with_skin(points, cell),
        *with_skin(points, cell),
        *neighbor_list(points[:30], 0.4),
        *neighbor_list(rand(790, 3), 0.05),
    ]


def test_results_do_not_depend_on_the_order_of_threads(monkeypatch):
    monkeypatch.setattr("gpulab.layers.neighbor_list.count.SAMPLE_ABOVE", 750)
    monkeypatch.setattr("gpulab.layers.neighbor_list.count.SAMPLE", 64)
    expected, launched = every_search(), set()

    def one_by_one_shuffled(device, kernel, threads, inputs, block_dim):
        launched.add(kernel)
        command = wp.launch(kernel, 1, inputs, device="cpu", record_cmd=True)
        for first in random.Random(0).sample(range(threads), threads):
            command.set_param_by_name("first", first)
            command.launch()

    monkeypatch.setattr("gpulab.layers.search.launch.launch_again", one_by_one_shuffled)
    assert_same(every_search(), expected)
    assert launched == set(warp_kernels(torch.float32, CPU_PATH))


def test_calls_leave_no_objects_or_threads_behind():
    def census():
        for _ in range(50):
            every_search()
        array_at.cache_clear()  # these two have limits of their own
        vars(recorded).clear()
        gc.collect()
        return len(gc.get_objects()), threading.active_count()

    before, after = census(), census()
    assert after[0] - before[0] < 25 and after[1] <= before[1]


def test_a_recorded_launch_keeps_no_tensor_alive():
    results = [weakref.ref(tensor.untyped_storage()) for tensor in every_search()]
    gc.collect()
    assert [result() for result in results] == [None] * len(results)


def test_callers_and_helpers_that_switch_all_the_time(restore_threads):
    def copy_through_kernel(seed):
        values, copies = rand(64, seed=seed), torch.zeros(64)
        run_in_slices(lambda: wp.launch(copy_values, 64, [0, values, copies], device="cpu", record_cmd=True), 64, 1)
        return torch.equal(values, copies)

    launch(copy_values, 1, torch.device("cpu"), source=rand(1), target=rand(1))  # compiles it
    torch.set_num_threads(4)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(copy_through_kernel, range(600)))
    finally:
        sys.setswitchinterval(interval)


@wp.kernel(module="unique", module_options=KERNEL_OPTIONS)
def copy_values(first: int, source: wp.array[float], target: wp.array[float]):
    target[first + wp.tid()] = source[first + wp.tid()]


@pytest.mark.parametrize("wrong", [torch.zeros(4).double(), torch.zeros(4).int(), torch.zeros(4, 2)])
def test_a_launch_checks_dtypes(wrong):
    with pytest.raises(RuntimeError, match="argument 'source' expects an array with dtype"):
        launch(copy_values, 4, torch.device("cpu"), source=wrong, target=rand(4))


def test_large_results_are_ordinary_tensors(device):
    points = rand(30_000, 3, device=device)
    results = ball_query(points, points, 0.1, 32).indices, ball_pairs(points, points, 0.1)
    for result in (*results, *neighbor_list(points, 0.1)[:4]):
        before = result.flatten().clone()
        assert result.nbytes > 4e6 and torch.equal(result.resize_(2 * len(before))[: len(before)], before)


def test_the_tree_leaves_out_copies_that_can_never_be_among_the_nearest():
    points = torch.cat([rand(100, 3), torch.zeros(900, 3)])
    tree = build_tree(points, None, curve_order(points), max_copies=5)
    assert tree.leaves[:, 0].isfinite().sum() == 100 + 5


@pytest.mark.parametrize("padding", [1e10, torch.inf, torch.nan])
def test_padding_does_not_spoil_the_order(every_build, padding):
    clouds = rand(2, 5000, 3, device=every_build)
    clouds[:, 3500:] = padding
    points = clouds.flatten(0, 1)
    ordered = points[curve_order(points)]
    assert ordered[ordered[:, 0] <= 1].diff(dim=0).norm(dim=1).mean() < 0.1  # 0.66 in a random order


def test_import_is_silent_and_needs_only_torch_and_warp(tmp_path):
    code = """
import sys, torch, gpulab, warp._src.context as warp
assert warp.runtime is None and not torch.cuda.is_initialized()
assert not {"scipy", "matplotlib", "dgl", "torch_geometric", "triton", "transformer_engine"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_layer_norm_and_meshgraphnet_need_no_warp():
    code = """
import sys; sys.modules["warp"] = None
import gpulab, gpulab.models, gpulab.benchmarks.meshgraphnet, torch
model = gpulab.models.MeshGraphNet(1, 1, 1, hidden=4, layers=1)
print(model(torch.ones(2, 1), torch.ones(1, 1), torch.tensor([[0], [1]])).shape)
try: gpulab.ball_query
except ImportError as error: print(error)
"""
    assert run_python(code) == "torch.Size([2, 1])\ngpulab.ball_query needs Warp: pip install warp-lang\n"


def test_several_processes_start_on_an_empty_kernel_cache(tmp_path):
    code = "import torch, gpulab; print(gpulab.ball_pairs(torch.eye(3), torch.eye(3), 2).shape[1])"
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: run_python(code, WARP_CACHE_PATH=str(tmp_path)), range(3))) == ["9\n"] * 3
    assert any(tmp_path.iterdir())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles():
    code = """
import os, signal, threading, torch, gpulab, gpulab.layers.search.compiling as compiling
compiling.compile_lock.acquire()
threading.Timer(0.2, compiling.compile_lock.release).start()
if os.fork() == 0:
    signal.alarm(100)
    os._exit(gpulab.ball_pairs(torch.eye(3), torch.eye(3), 2).shape[1])
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run_python(code) == "9\n"


def test_threads_share_a_kernel_in_warps_debug_mode():
    code = """
import torch, warp, gpulab
warp.config.mode, points = "debug", torch.zeros(1500, 3)
torch.set_num_threads(4)
print({gpulab.ball_pairs(points[:99], points, 1).shape[1] for _ in range(50)}, warp.config.enable_tiles_in_stack_memory)
"""
    assert run_python(code) == "{148500} True\n"


def test_a_search_works_after_an_interrupted_one(monkeypatch):
    points, run, launches = rand(40_000, 3), wp.Launch.launch, []

    def interrupted(command):
        launches.append(command.kernel.__name__)
        if launches.count("find_nearest") >= 3:
            raise KeyboardInterrupt
        run(command)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(wp.Launch, "launch", interrupted)
        ball_query(points, points, 0.05, 8)
    check_ball_query(ball_query(points, points, 0.05, 8).indices, points, points, 0.05)


def test_a_first_cuda_launch_starts_warp_before_it_wraps_a_stream(cuda):
    code = "import torch, gpulab; x = torch.eye(3).cuda(); print(gpulab.ball_query(x, x, 1, 1).indices.tolist())"
    assert run_python(code) == "[[0], [1], [2]]\n"
