import sys

import pytest
import torch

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


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is for Linux")
def test_running_out_of_memory_is_a_result():
    timings = sweep(lambda n: {"ones": lambda: torch.ones(n)}, [10, 10**9, 10**10], memory_budget=2e8)
    assert [m.status for m in timings.measurements] == ["ok", "out of memory", "out of memory"]
    assert len(torch.empty(10**8)) == 10**8  # the cap is gone again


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
