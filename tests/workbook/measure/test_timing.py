import re
import subprocess
import sys
import threading

import pytest
import torch
import warp as wp

from gpulab.workbook import Table, compare, peak_memory, sweep
from gpulab.workbook.measure import timing


@pytest.fixture
def clock(monkeypatch):
    """A list of what ran. Each entry is a name and the seconds that it adds to a fake clock."""
    log = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(seconds for _, seconds in log))
    return log


def test_contenders_take_turns_and_the_warm_up_is_not_counted(clock):
    costs = iter([100, 1, 9, 2])
    timings = compare(
        {"a": lambda: clock.append(("a", next(costs))), "b": lambda: clock.append(("b", 4)), "c": "no GPU"}, repeats=3
    )
    assert [name for name, _ in clock] == ["a", "b"] * 4
    assert (timings["a"].median, timings["a"].quartiles) == (2, (1.5, 5.5))
    assert (timings["c"].status, timings["c"].reason) == ("not available", "no GPU")
    assert "0.50x" in str(timings)


def test_a_sweep_drops_what_would_take_too_long(clock):
    timings = sweep(
        lambda n: {"slow": lambda: clock.append(("", n)), "fast": lambda: clock.append(("", 1e-3))},
        [1, 4, 16],
        budget=5,
    )
    assert [m.status for m in timings.series("slow")] == ["ok", "ok", "over budget"]
    assert [m.status for m in timings.series("fast")] == ["ok"] * 3


@pytest.mark.parametrize(
    "sizes, seconds_at, over_budget",
    [
        ([0, 1, 2], lambda n: 0.1 + n, []),
        ([0, 1, 9], lambda n: 0.1 + n, [9]),
        ([100, 10, 1], lambda n: n**2 / 100, []),
        ([1, 2, 50, 3, 60], lambda n: n, [50, 60]),
        ([4, 4, 4], lambda n: n, []),
        ([6, 6, 7], lambda n: n, [6, 7]),
        ([1, 1000, 10**6], lambda n: 1, []),  # a fixed cost does not grow
    ],
)
def test_a_sweep_leaves_out_only_what_would_really_take_too_long(clock, sizes, seconds_at, over_budget):
    timings = sweep(lambda n: {"a": lambda: clock.append(("a", seconds_at(n)))}, sizes, budget=5)
    assert [m.size for m in timings.measurements if m.status != "ok"] == over_budget


@pytest.mark.parametrize("in_the_inputs", [False, True])
def test_running_out_of_memory_says_nothing_about_a_smaller_size(in_the_inputs):
    def contenders_for(size):
        def allocate():
            return bytearray(size)

        if in_the_inputs:
            allocate()
        return {"a": allocate}

    timings = sweep(contenders_for, [2, 2**60, 1, 2**61])
    assert [m.status for m in timings.series("a")] == ["ok", "out of memory", "ok", "out of memory"]


@pytest.mark.parametrize("sizes, budget", [([1], float("nan")), ([1], -1), ([1, -1], 5)])
def test_a_sweep_refuses_what_it_cannot_predict_with(sizes, budget):
    with pytest.raises(ValueError, match="zero or more"):
        sweep(lambda n: {"a": int}, sizes, budget=budget)


def test_the_one_cold_run_is_timed_without_the_meters_own_work(clock, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: clock.append(("collect", 100)))
    assert compare({"a": lambda: clock.append(("a", 1))}, repeats=0, memory=True)["a"].seconds == [1]


def test_work_on_a_gpu_is_waited_for_though_no_device_is_named(clock, monkeypatch):
    queue = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: queue and clock.append(queue.pop()))
    assert compare({"a": lambda: queue.append(("kernel", 3))})["a"].median == 3


@pytest.mark.parametrize(
    "measure", [lambda device: compare({"a": int}, device), lambda device: peak_memory(int, device)]
)
def test_another_accelerator_is_not_taken_for_the_cpu(measure):
    with pytest.raises(ValueError, match='got "mps"'):
        measure("mps")


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is for Linux")
def test_running_out_of_memory_is_a_result():
    timings = sweep(lambda n: {"ones": lambda: torch.ones(n)}, [10, 10**9, 10**10], memory_budget=2e8)
    assert [m.status for m in timings.measurements] == ["ok", "out of memory", "out of memory"]
    assert len(torch.empty(10**9)) == 10**9  # the cap is gone again


def test_a_function_that_is_a_little_over_its_budget_is_out_of_memory():
    timings = compare({"40 MB": lambda: torch.ones(10**7), "120 MB": lambda: torch.ones(3 * 10**7)}, memory_budget=8e7)
    assert [m.status for m in timings.measurements] == ["ok", "out of memory"]


def test_the_cap_itself_takes_nothing_from_a_small_budget():
    assert compare({"nothing": int}, memory_budget=5e5)["nothing"].status == "ok"


@pytest.mark.parametrize("warmup, calls", [(0, 4), (1, 4), (2, 5)])
def test_the_call_that_checks_the_budget_is_the_first_warm_up(clock, warmup, calls):
    timings = compare({"a": lambda: clock.append(("a", 1))}, repeats=3, warmup=warmup, memory_budget=1e8)
    assert len(clock) == calls and timings["a"].seconds == [1, 1, 1]


@pytest.mark.parametrize("budget", [-1, 0, float("nan")])
def test_a_budget_must_be_positive(budget):
    with pytest.raises(ValueError, match="memory_budget must be a positive"):
        compare({"a": int}, memory_budget=budget)


def test_a_budget_with_a_unit_is_explained():
    message = "memory_budget must be a number of bytes, such as 1e9.*got '1GB'"
    with pytest.raises(TypeError, match=message):
        compare({"a": int}, memory_budget="1GB")
    with pytest.raises(TypeError, match=message):
        sweep(lambda size: {"a": int}, [1], memory_budget="1GB")


COLD_START = """
import importlib, threading, gpulab, numpy, torch, warp as wp
from scipy.spatial import KDTree
from gpulab import workbook as wb

wp.config.kernel_cache_dir = "cache"
wp.init()


def cold_kernel():
    @wp.kernel(module="unique")
    def count(out: wp.array(dtype=float), step: float):
        out[wp.tid()] += step * wp.static(float(len(contenders)))

    return lambda: wp.launch(count, 4, [wp.zeros(4, device="cpu"), 1.0], device="cpu")


def with_no_memory_left(function):
    def fill_and_call():
        held = []
        try:
            while True:
                held.append(torch.empty(2**21, dtype=torch.uint8))
        except RuntimeError:
            held.pop()
        function()

    return fill_and_call


def start_a_huge_thread():
    usual = threading.stack_size(2**34)
    try:
        threading.Thread(target=int).start()
    finally:
        threading.stack_size(usual)


points = torch.rand(100, 3)
contenders = {"threads": lambda: KDTree(points).query(points, workers=4), "torch": lambda: torch.ones(10**5).sum()}
contenders["kernel"] = cold_kernel()
contenders["full, kernel"] = with_no_memory_left(cold_kernel())
contenders["full, import"] = with_no_memory_left(lambda: importlib.import_module("heavy"))
contenders["full, layer"] = with_no_memory_left(lambda: gpulab.ball_pairs(points, points, 0.1))
contenders["full, NumPy"] = with_no_memory_left(lambda: numpy.ones((300, 300)) @ numpy.ones((300, 300)))
contenders["huge thread"] = start_a_huge_thread
for budget in (5e6, 2e7):
    timings = wb.compare(contenders, repeats=1, memory_budget=budget)
    print("statuses:", [measurement.status for measurement in timings.measurements])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is for Linux")
def test_a_small_budget_lets_a_fresh_process_compile_import_and_start_threads(tmp_path):
    (tmp_path / "heavy.py").write_text("table = bytes(10**8)")
    (tmp_path / "cold.py").write_text(COLD_START)
    command = [sys.executable, "cold.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False, timeout=300)
    assert done.returncode == 0, done.stderr
    either = "'(?:ok|out of memory)'"  # with no memory left, a layer's own tensors may not fit
    expected = rf"\['ok', 'ok', 'ok', 'ok', 'ok', {either}, {either}, 'out of memory'\]"
    assert len(re.findall(expected, done.stdout)) == 2, done.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is for Linux")
def test_launches_that_overlap_in_threads_leave_the_cap_in_place(monkeypatch):
    import resource

    import warp

    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))
    monkeypatch.setattr(warp, "launch", lambda entered, awaited: (entered.set(), awaited.wait(10)))

    def overlap():
        first = threading.Thread(target=lambda: (warp.launch(first_is_in, second_is_in), first_is_out.set()))
        first.start()
        first_is_in.wait(10)
        warp.launch(second_is_in, first_is_out)
        first.join()

    def probe():
        limits.append(resource.getrlimit(resource.RLIMIT_DATA)[0])

    limits = []
    compare({"overlap": overlap, "probe": probe}, repeats=1, memory_budget=1e8)
    assert limits and resource.RLIM_INFINITY not in limits


def test_other_errors_are_raised_unless_asked_to_go_on():
    with pytest.raises(ZeroDivisionError):
        compare({"bad": lambda: 1 / 0})
    timings = compare({"bad": lambda: 1 / 0, "good": int}, keep_going=True)
    assert [m.status for m in timings.measurements] == ["failed", "ok"]


def test_peak_memory_counts_a_known_allocation(device):
    assert peak_memory(lambda: torch.ones(25_000_000, device=device), device) == pytest.approx(1e8, rel=0.2)


def test_names_are_escaped():
    for shown in (compare({"<script>": int}), Table(["<script>"], [["<script>"]], "<script>")):
        assert "<script>" not in shown._repr_html_() and "&lt;script&gt;" in shown._repr_html_()


def test_peak_memory_counts_what_a_library_takes_from_the_driver(cuda, monkeypatch):
    free, total = torch.cuda.mem_get_info(cuda)
    taken, seen = [], threading.Event()

    def mem_get_info(device):
        answer = free - sum(taken), total
        if answer[0] < free:
            seen.set()
        return answer

    def with_a_buffer_of_its_own():
        taken.append(5e7)
        seen.wait(60)
        taken.clear()

    monkeypatch.setattr(torch.cuda, "mem_get_info", mem_get_info)
    assert peak_memory(with_a_buffer_of_its_own, cuda) == 5e7


def test_peak_memory_counts_warps_own_buffers(real_cuda):
    wp.empty(1, device="cuda")
    assert peak_memory(lambda: wp.zeros(250_000_000, device="cuda"), real_cuda) == pytest.approx(1e9, rel=0.2)
