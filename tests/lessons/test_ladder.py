import matplotlib.pyplot as plt
import pytest

from gpulab.lockstep import Counts
from gpulab.workbook.lessons.ladder import show_ladder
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


def test_a_misspelled_rung_is_not_dropped():
    with pytest.raises(ValueError, match="kernle"):
        show_ladder(TIMINGS, {"kernle": Counts()}, per=(1, "query"))
