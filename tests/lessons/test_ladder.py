import matplotlib.pyplot as plt
import pytest
import torch

from gpulab.lockstep import run_cuda
from gpulab.workbook.lessons.counting import count_each
from gpulab.workbook.lessons.ladder import show_ladder, verdict
from gpulab.workbook.measure.timing import Measurement, Timings

TIMINGS = Timings([Measurement("torch", seconds=[0.4]), Measurement("kernel", seconds=[0.1, 0.1])], "a CPU")
COPY = """
__global__ void copy(const float* values, float* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[i] = values[i];
}"""


@pytest.fixture
def runs(cuda_compiler, monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    yield count_each({"kernel": lambda: run_cuda(COPY, "copy", 4, 256, torch.rand(1024), torch.empty(1024))})
    plt.close("all")


def test_each_rung_has_its_time_and_its_prediction_on_both_cards(runs):
    """A billion values are 8 GB, at 320 GB/s and at 3,350 GB/s."""
    table = show_ladder(TIMINGS, runs, (1024, "value"), 10**9)
    assert table.rows[0] == ["torch", "400 ms", "one run", "not counted", "", "", "not predicted", "not predicted"]
    assert table.rows[1][:3] == ["kernel", "100 ms", "100 ms to 100 ms"]
    assert table.rows[1][4:] == ["100%", "0.25", "25 ms (main memory)", "2.39 ms (main memory)"]
    drawn = [[line.get_xdata()[0] for line in axes.lines] for axes in plt.gcf().axes]
    assert drawn == [[400, 100], [pytest.approx(25)], [pytest.approx(8 / 3.35)]]


def test_bytes_give_only_a_bound_and_each_count_has_its_own_size(runs):
    table = show_ladder(TIMINGS, runs, ({"torch": 10, "kernel": 1024}, "value"), 10**9, moved={"torch": 160})
    assert [row[-2] for row in table.rows] == ["50 ms (at least, by its bytes)", "25 ms (main memory)"]
    assert table.rows[0][table.header.index("sectors per value")] == ""


def test_a_rung_that_was_not_timed_is_still_predicted(runs):
    timings = Timings([TIMINGS["torch"], Measurement("kernel", status="not available")], "a CPU")
    row = show_ladder(timings, runs, (1024, "value"), 10**9).rows[1]
    assert (row[1], row[-2]) == ("not available", "25 ms (main memory)")


def test_a_verdict_names_wins_ties_and_losses():
    seconds = {"it": [3, 4, 5], "slow": [7, 8, 9], "close": [4, 5, 6], "fast": [1, 1, 2]}
    absent = Measurement("absent", status="not available", reason="no compiler")
    timings = Timings([absent, *(Measurement(name, seconds=times) for name, times in seconds.items())], "a CPU")
    assert verdict(timings, "it", ["slow", "close", "absent", "fast"]) == (
        "Measured in this run, it beats slow (2.00x as fast); ties with close; loses to fast (4.00x as slow)."
    )
    assert verdict(timings, "absent", ["it"]) == "absent was not timed: no compiler"
    assert verdict(timings, "it", ["absent"]) == "it has no rival that ran."


def test_a_misspelled_rung_is_not_dropped(runs):
    with pytest.raises(ValueError, match="kernle"):
        show_ladder(TIMINGS, {"kernle": runs["kernel"]}, (1, "query"), 1)
    with pytest.raises(ValueError, match="troch"):
        show_ladder(TIMINGS, {}, (1, "query"), 1, moved={"troch": 1})
