import matplotlib.pyplot as plt
import pytest

from gpulab.lockstep import Counts
from gpulab.workbook.lessons.ladder import show_ladder, verdict
from gpulab.workbook.measure.timing import Measurement, Timings

TIMINGS = Timings([Measurement("torch", seconds=[0.4]), Measurement("kernel", seconds=[0.1, 0.1])], "a CPU")


def test_the_table_and_the_figure_hold_time_and_work_per_item(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    work = Counts(instructions=500, lane_instructions=8000, load_sectors=30, store_sectors=10, atomics=20)
    table = show_ladder(TIMINGS, {"kernel": work}, per=(10, "query"))
    assert table.rows == [
        ["torch", "400 ms", "one run", "1x", "not counted", "", "", ""],
        ["kernel", "100 ms", "100 ms to 100 ms", "4x", "50", "50%", "4", "2"],
    ]
    assert [[line.get_xdata()[0] for line in axes.lines] for axes in plt.gcf().axes] == [[400, 100], [50], [4]]
    plt.close("all")


def test_a_prediction_has_a_panel_and_a_column_of_its_own_even_for_a_rung_that_was_not_timed(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    timings = Timings([*TIMINGS.measurements, Measurement("needs a GPU", status="not available")], "a CPU")
    predicted = {"kernel": 0.002, "needs a GPU": 0.001}
    table = show_ladder(timings, {}, per=(10, "query"), predicted=predicted, predicted_for="a T4")
    assert [row[1] for row in table.rows] == ["400 ms", "100 ms", "not available"]
    assert [row[-1] for row in table.rows] == ["not predicted", "2 ms", "1 ms"]
    assert table.header[-1] == "predicted time" and "for a T4" in table.caption
    panel = plt.gcf().axes[-1]
    assert panel.get_title() == "Predicted time"
    assert [line.get_xydata().tolist() for line in panel.lines] == [[[2, 1]], [[1, 2]]]
    plt.close("all")


def test_runs_of_different_sizes_are_each_divided_by_their_own(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    work = {"torch": Counts(load_sectors=60), "kernel": Counts(instructions=500, load_sectors=400)}
    table = show_ladder(TIMINGS, work, per=({"torch": 10, "kernel": 100}, "row"))
    assert [row[table.header.index("sectors per row")] for row in table.rows] == ["6", "4"]
    assert [[line.get_xdata()[0] for line in axes.lines] for axes in plt.gcf().axes[1:]] == [[5], [6, 4]]
    plt.close("all")


def test_a_verdict_names_wins_ties_and_losses():
    seconds = {"it": [3, 4, 5], "slow": [7, 8, 9], "close": [4, 5, 6], "fast": [1, 1, 2]}
    absent = Measurement("absent", status="not available", reason="no compiler")
    timings = Timings([absent, *(Measurement(name, seconds=times) for name, times in seconds.items())], "a CPU")
    assert verdict(timings, "it", ["slow", "close", "absent", "fast"]) == (
        "Measured in this run, it beats slow (2.00x as fast); ties with close; loses to fast (4.00x as slow)."
    )
    assert verdict(timings, "absent", ["it"]) == "absent was not timed: no compiler"


def test_a_misspelled_rung_is_not_dropped():
    with pytest.raises(ValueError, match="kernle"):
        show_ladder(TIMINGS, {"kernle": Counts()}, per=(1, "query"))
    with pytest.raises(ValueError, match="kernle"):
        show_ladder(TIMINGS, {}, per=(1, "query"), predicted={"kernle": 1.0})
