import ast
import inspect

import matplotlib.pyplot as plt
import pytest
import torch

from gpulab.workbook.exercises import check_exercise
from gpulab.workbook.lessons import cell_list
from gpulab.workbook.lessons.figures import ball_query as figures
from tests.helpers import ROOT
from tests.lessons.answers import LESSONS, assert_slip_is_named, assert_solved, run_cell

SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("count_in_balls", "<= radius", "< radius", "exactly on the sphere"),
    ("count_in_balls", "queries, radius, counts)", "queries, float(int(radius)), counts)", "rounded to a whole number"),
    ("count_in_balls", "<= radius", "<= 1.001 * radius", "just outside the sphere"),
    ("count_in_pipe", "<= radius * radius", "<= 1.001 * radius * radius", "is wrong"),
    ("count_in_pipe", "xs[p] <= center", "xs[p] < center", "ends too soon"),
    ("count_in_pipe", "wp.lower_bound(xs, center[0] - radius)", "int(0)", "instructions a query"),
    ("neighbor_distances", "p >= 0", "p >= -1", "reads points[-1], an index that was computed as negative"),
    ("cell_keys", "points / size", "points / max(1, int(size))", "get the keys"),
    ("cell_keys", "2**21", "2**16", "too little room"),
    ("cell_keys", "2**21", "2**20", "too little room"),
    ("cell_keys", ".floor()", "", "toward zero"),
    ("neighborhood_mean", "mask.sum(1).clamp(min=1)", "indices.shape[1]", "divided by K"),
    ("neighborhood_mean", "features[indices]", "features[indices.clamp_(min=0)]", "changes its input `indices`"),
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


FEW_THREADS = """
@wp.kernel
def count_many(points: wp.array[wp.vec3], queries: wp.array[wp.vec3], radius: float, step: int, counts: wp.array[int]):
    for q in range(wp.tid(), queries.shape[0], step):
        for p in range(points.shape[0]):
            if wp.length(points[p] - queries[q]) <= radius:
                counts[q] = counts[q] + 1

def count_in_balls(points, queries, radius):
    counts = torch.zeros(len(queries), dtype=torch.int32, device=queries.device)
    run_kernel(count_many, THREADS, points, queries, radius, THREADS, counts, block_dim=THREADS)
    return counts

check_exercise(count_in_balls)
"""


@pytest.mark.parametrize("threads, counted", [(1, "warps at work"), (1024, "blocks")])
def test_one_thread_or_one_block_may_not_count_alone(tmp_path, cuda_compiler, threads, counted):
    with pytest.raises(AssertionError, match=f"right values, but misses its budget.\nCounted {counted}: 1"):
        run_cell(tmp_path, FEW_THREADS, {"THREADS": threads})


def test_a_mean_may_start_from_zeros_of_the_default_dtype(capsys):
    def neighborhood_mean(features, indices):
        used = (indices >= 0).float()
        total = torch.zeros(len(indices), 1, features.shape[1], device=features.device)
        return total.baddbmm(used[:, None], features[indices])[:, 0] / used.sum(1, keepdim=True).clamp(min=1)

    check_exercise(neighborhood_mean)
    assert "neighborhood_mean: correct" in capsys.readouterr().out


def bodies(source):
    return {node.name: list(map(ast.dump, node.body)) for node in ast.parse(source).body if hasattr(node, "name")}


def test_lesson_4_imports_the_very_cell_list_that_lesson_3_builds():
    cells = LESSONS[ROOT / "notebooks/03_ball_query.ipynb"].cells
    built = next(cell.source for cell in cells if "def sort_by_cell" in cell.source)
    assert bodies(built) == bodies(inspect.getsource(cell_list))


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
