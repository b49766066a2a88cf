import html
import re

import matplotlib.pyplot as plt
import pytest

from gpulab.workbook import Table, plot_bars, plot_breakdowns, plot_relative, show
from gpulab.workbook.drawing import plots
from gpulab.workbook.lessons.ladder import show_ladder
from gpulab.workbook.measure.profiling import Breakdown
from gpulab.workbook.measure.timing import Measurement, Timings


@pytest.fixture
def drawn_text(monkeypatch, tmp_path):
    """The lines of the current figure as they are drawn. Mathematics is drawn in pieces, and is not among them."""

    def lines():
        with plt.rc_context({"svg.fonttype": "none"}):
            plt.savefig(tmp_path / "figure.svg")
        found = re.findall(r"<text[^>]*>([^<]+)</text>", (tmp_path / "figure.svg").read_text(encoding="utf-8"))
        return [html.unescape(line) for line in found]

    monkeypatch.setattr(plt, "show", lambda: None)
    yield lines
    plt.close("all")


def relative(timings, name):
    plot_relative(timings, name, name)
    show(name)


# Each figure, and how many of its texts hold the name.
FIGURES = [
    (relative, 4),
    (lambda timings, name: plot_bars(timings, name, name).legend(), 4),
    (lambda timings, name: plot_breakdowns({name: Breakdown({name: 1}, {}, 0, "", (name,))}), 2),
    (lambda timings, name: show_ladder(timings, {}, (1, name), 1), 2),
    (lambda timings, name: plots.show_recorded("any", name), 3),
]


@pytest.mark.parametrize("draw, times", FIGURES)
@pytest.mark.parametrize("name", ["$5 vs $9", r"_a $\no{$ \$"])
def test_a_name_is_drawn_as_it_is(monkeypatch, drawn_text, name, draw, times):
    timings = Timings([Measurement(name, name, 1, [1.0])], "a CPU")
    monkeypatch.setattr(plots, "recorded", lambda benchmark: [timings])
    draw(timings, name)
    assert sum(name in line for line in drawn_text()) == times


def test_a_sweep_is_drawn_by_size_and_names_what_has_no_place(drawn_text):
    rows = [Measurement("a", str(size), size, status="out of memory") for size in (9, 8)]
    rows += [Measurement("a", str(size), size, [1.0]) for size in (2, 4, 0)]
    line = plot_relative(Timings(rows, ""), "a", "size").lines[0]
    show("Measured.")
    assert list(line.get_xdata()[1:]) == [2, 4, 8, 9] and line.get_label() == "a (out of memory from 8)"
    assert any("Not drawn: the size 0" in line for line in drawn_text())


def test_memory_that_was_not_measured_is_not_drawn_as_zero():
    with pytest.raises(ValueError, match="memory=True"):
        plot_bars(Timings([Measurement("a", seconds=[1.0])], ""), None)


def test_a_header_may_hold_numbers():
    assert str(Table([1, 20], [["a", "b"]])) == "1  20\na  b"
