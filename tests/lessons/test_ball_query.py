import matplotlib.pyplot as plt
import pytest
import torch

from gpulab.workbook.lessons.figures import ball_query as figures
from tests.lessons.answers import assert_slip_is_named, assert_solved, run_cell

SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("count_in_balls", "<= radius", "< radius", "exactly on the sphere"),
    ("count_in_pipe", "xs[p] <= center", "xs[p] < center", "ends too soon"),
    ("count_in_pipe", "wp.lower_bound(xs, center[0] - radius)", "int(0)", "instructions a query"),
    ("neighbor_distances", "p >= 0", "p >= -1", "reads points[-1], an index that was computed as negative"),
    ("cell_keys", "2**21", "2**16", "too little room"),
    ("cell_keys", "2**21", "2**20", "too little room"),
    ("cell_keys", ".floor()", "", "toward zero"),
    ("neighborhood_mean", "mask.sum(1).clamp(min=1)", "indices.shape[1]", "divided by K"),
]


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)


THREAD_FOR_EACH_QUERY = """
@wp.kernel
def measure(points: wp.array[wp.vec3], queries: wp.array[wp.vec3], indices: wp.array2d[int], out: wp.array2d[float]):
    q = wp.tid()
    for slot in range(indices.shape[1]):
        if indices[q, slot] >= 0:
            out[q, slot] = wp.length(points[indices[q, slot]] - queries[q])

def neighbor_distances(points, queries, indices):
    out = torch.zeros(indices.shape)
    run_kernel(measure, len(queries), points, queries, indices.int(), out)
    return out

check_exercise(neighbor_distances)
"""


def test_a_thread_for_each_query_is_right_but_over_budget(tmp_path, cuda_compiler):
    with pytest.raises(AssertionError, match="right values, but misses its budget.\nCounted sectors per store"):
        run_cell(tmp_path, THREAD_FOR_EACH_QUERY)


def test_the_truncation_figure_reports_each_rules_shift(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    points, queries = torch.tensor([[-1.0, 0, 0], [0, 0.5, 0], [1, 0, 0]]), torch.tensor([[0.0, 0, 0], [9, 9, 9]])
    figures.draw_truncation(points, queries, 2, {"left": torch.tensor([[0], [-1]]), "near": torch.tensor([[1], [-1]])})
    titles = [axes.get_title() for axes in plt.gcf().axes]
    plt.close()
    assert titles == ["left: mean x offset -0.50 radii", "near: mean x offset +0.00 radii"]


def test_the_truncation_figure_says_when_nothing_is_truncated(capsys):
    figures.draw_truncation(torch.zeros(1, 3), torch.zeros(1, 3), 1, {"any": torch.tensor([[0, -1]])})
    assert "nothing is truncated" in capsys.readouterr().out
