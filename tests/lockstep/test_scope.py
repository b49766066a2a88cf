"""Lockstep takes over one Python thread, leaves nothing behind, and needs nothing of the workbook."""

import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import warp as wp
from warp._src import codegen, context

from gpulab import ball_query
from gpulab.lockstep import lockstep, obstacle, run_kernel
from gpulab.workbook import check_ball_query
from tests.helpers import rand, run_python

pytestmark = pytest.mark.usefixtures("cuda_compiler")


@wp.kernel(module="unique", enable_backward=False)
def tell_block(out: wp.array[int]):
    out[wp.tid()] = wp.block_dim()


def block_seen(block_dim=None):
    """Warp's CPU build runs blocks of 1, and its CUDA build blocks of 256."""
    run_kernel(tell_block, 64, out := torch.zeros(64, dtype=torch.int32), block_dim=block_dim)
    return out.unique().item()


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def state_of_warp():
    wp.init()
    owners = context, context.Module, context.Runtime, codegen.Adjoint, wp.config
    return [dict(vars(owner)) for owner in owners], context.runtime.default_device


def test_another_threads_launches_and_searches_run_as_usual():
    points = rand(3000, 3)  # enough for the CPU's helper threads
    with lockstep() as run:
        assert in_another_thread(block_seen) == 1
        found = in_another_thread(lambda: ball_query(points, points, 0.1, 4).indices)
        assert run.total.launches == 0 and block_seen() == 256
    check_ball_query(found, points, points, 0.1)


def test_only_this_threads_default_device_is_the_cpu(monkeypatch):
    wp.init()
    monkeypatch.setattr(context.runtime, "default_device", gpu := object())
    with lockstep():
        assert wp.get_device().is_cpu and in_another_thread(wp.get_device) is gpu
    assert wp.get_device() is gpu


def test_two_threads_each_count_their_own_and_the_first_in_may_leave_first():
    before, steps = state_of_warp(), threading.Barrier(2, timeout=200)

    def second():
        with lockstep() as run:
            steps.wait()
            seen = [block_seen()]
            steps.wait()
            return run, [*seen, block_seen(), block_seen()]

    with ThreadPoolExecutor(1) as pool:
        with lockstep() as first:
            result = pool.submit(second)
            steps.wait()
            assert block_seen() == 256
        assert block_seen() == 1
        steps.wait()
    run, seen = result.result()
    assert (first.total.launches, run.total.launches, seen) == (1, 3, [256] * 3) and state_of_warp() == before


def test_nested_runs_and_the_way_out_after_an_error():
    before = state_of_warp()
    with pytest.raises(KeyError), lockstep() as outer:
        with contextlib.suppress(IndexError), lockstep() as inner:
            run_kernel(tell_block, 64, torch.zeros(1, dtype=torch.int32))
        assert [block_seen(), block_seen(32)] == [256, 32]
        raise KeyError
    assert block_seen() == 1 and state_of_warp() == before
    assert (outer.total.launches, inner.total.launches) == (2, 1)


def test_a_task_that_was_started_inside_is_in_lockstep_only_while_that_lasts():
    """asyncio gives each task a copy of the context."""
    with lockstep() as run:
        task = contextvars.copy_context()
        assert in_another_thread(lambda: task.run(block_seen)) == 256
    with lockstep():
        assert task.run(block_seen) == 1
    assert not any(value for variable, value in task.items() if variable.name == "gpulab.lockstep")
    assert run.total.launches == 1


def test_run_kernel_asks_for_cpu_blocks_without_warps_setting(monkeypatch):
    launch, settings = wp.launch, []
    monkeypatch.setattr(wp, "launch", lambda *a, **k: settings.append(wp.config.enable_cpu_blocks) or launch(*a, **k))
    assert block_seen(32) == 32 and settings == [False]


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * block_seen()


def test_autograds_backward_pass_belongs_to_the_thread_that_calls_it():
    x = torch.ones((), requires_grad=True)
    with lockstep() as run:
        assert torch.autograd.grad(Scaled.apply(x), x)[0] == 256
        y = Scaled.apply(x)
        assert in_another_thread(lambda: torch.autograd.grad(y, x))[0] == 1
    assert run.total.launches == 1


def test_an_old_numpy_is_refused(monkeypatch):
    monkeypatch.setattr(np, "__version__", "1.26.4")
    assert "needs NumPy 2" in obstacle()


def test_it_needs_only_the_base_dependencies(tmp_path):
    (tmp_path / "own_test.py").write_text("""
import sys
sys.modules.update(dict.fromkeys(["gpulab.workbook", "matplotlib", "scipy", "IPython", "triton"]))
import torch, warp as wp
from gpulab.lockstep import lockstep, obstacle, run_kernel
from gpulab.lockstep.occupancy import registers_of, warps_that_fit

@wp.kernel
def fill(out: wp.array[float]):
    out[wp.tid()] = 1.0

with lockstep() as run:
    run_kernel(fill, 64, torch.zeros(64))
print(obstacle(), registers_of(fill, 32), warps_that_fit(256, 32))
print(run.table())
print(repr(run.lines("fill")))
try:
    run.draw("fill")
except ImportError as error:
    print(error)
""")
    answers, header, row, caption, _, *lines, _, refusal = run_python("import own_test", cwd=tmp_path).splitlines()
    assert answers == "None None 64" and "Counted" in caption and "matplotlib" in refusal
    assert row.startswith("fill") and row[header.index("store sectors") :].split() == ["8", "0"]
    assert lines[-1].startswith("own_test.py:10  out[wp.tid()] = 1.0")
