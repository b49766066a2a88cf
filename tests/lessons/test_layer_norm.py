import pytest
import scipy.stats
import torch

from gpulab import workbook as wb
from gpulab.benchmarks.layer_norm import why_uncounted
from gpulab.lockstep.engine import source as engine_source
from tests.engine_on_cpu import engine_on_cpu, needs_kernels
from tests.helpers import ROOT, run_python
from tests.lessons.answers import LESSONS, assert_slip_is_named, assert_solved, run_cell, solution

BY_EACH_LANE = "for column in range(lane, 40, 32):\n        y[row, column] = x[row, column] * scale"
SOFTMAX_START = """    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
"""
SOFTMAX_BY_ONE_PROGRAM = """    for row in range(tl.num_programs(0) * (tl.program_id(0) == 0)):
        columns = tl.arange(0, COLUMNS)
        values = tl.load(x + row * width + columns, columns < width, -float("inf"))
        powers = tl.exp(values - tl.max(values))
        tl.store(y + row * width + columns, powers / tl.sum(powers), columns < width)
    return
"""
LARGEST_BY_A_LOOP = """    largest = -float("inf")
    for column in range(width):
        largest = tl.maximum(largest, tl.load(x + row * width + column))
    powers = tl.exp(values - largest)
"""
PARTIAL_SUMS = "torch.stack([products[p::programs].sum(0) for p in range(programs)])"
SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("backward_bytes", "3 * rows", "2 * rows", "One tensor is missing"),
    ("merge_moments", " + gap**2 * count_a * count_b / count", "", "gap between"),
    ("merge_moments", "gap * count_b / count", "gap / 2", "must weigh more"),
    ("merge_moments", "gap * count_b / count", "gap * 2 / 3", "is wrong"),
    ("merge_moments", "count_a * count_b / count", "count_a * 2 / 3", "is wrong"),
    ("partial_weight_gradients", "dy * normalized", "dy.mul_(normalized)", "changes its input `dy`"),
    ("partial_weight_gradients", "dy * normalized", "(dy * normalized)[:, :2]", "is wrong"),
    ("partial_weight_gradients", "p::programs", "p : len(dy) - len(dy) % programs : programs", "last rows"),
    ("rms_norm_rows", " / 40.0", "", "not divided by the width"),
    ("rms_norm_rows", "(mean_square + eps)", "(wp.max(mean_square, 1.0) + eps)", "is wrong"),
    ("rms_norm_rows", "40", "128", "divided by the lesson's WIDTH"),
    ("rms_norm_rows", "wp.tile_store", "if lane == 0:\n        wp.tile_store", "tile operation stands under an `if`"),
    ("rms_norm_rows", "wp.tile_store(y[row], values * scale)", BY_EACH_LANE, "sectors loaded per row: 10"),
    ("directions_backward", " - unit * wp.dot(g, unit)", "", "length is taken for a constant"),
    ("directions_backward", "wp.length(x[i])", "wp.max(wp.length(x[i]), 1.0)", "is wrong"),
    ("directions_backward", "wp.atomic_add(dgain, 0, ", "dgain[0] = dgain[0] + (", "race"),
    ("softmax_rows", '-float("inf")', "0.0", "load as 0"),
    ("softmax_rows", ', mask=inside, other=-float("inf")', "", "out of bounds"),
    ("softmax_rows", "y + row * width", "y", "race"),
    ("softmax_rows", "tl.max(values)", "tl.sum(tl.where(inside, values, 0.0)) / width", "Subtract the row's largest"),
    ("softmax_rows", "    powers = tl.exp(values - tl.max(values))\n", LARGEST_BY_A_LOOP, "Load the whole row"),
    ("softmax_rows", SOFTMAX_START, SOFTMAX_BY_ONE_PROGRAM + SOFTMAX_START, "A few threads do nearly all the work"),
]


@pytest.fixture
def compilers(request, name):
    if name == "softmax_rows":
        pytest.importorskip("triton")
        request.getfixturevalue("cuda_compiler")


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(compilers, tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(compilers, tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)


def test_partial_sums_may_start_from_zeros_of_torchs_default_dtype(tmp_path, capsys):
    right = solution("partial_weight_gradients")
    owners = "torch.arange(len(dy), device=dy.device) % programs"
    from_zeros = f"torch.zeros(programs, dy.shape[1], device=dy.device).index_add_(0, {owners}, products)"
    assert PARTIAL_SUMS in right
    run_cell(tmp_path, right.replace(PARTIAL_SUMS, from_zeros))
    assert "partial_weight_gradients: correct" in capsys.readouterr().out


def cell_with(words):
    lesson = LESSONS[ROOT / "notebooks/05_layer_norm.ipynb"]
    (cell,) = [cell for cell in lesson.cells if cell.cell_type == "code" and words in cell.source]
    return cell


@pytest.fixture
def names():
    """What the lesson's earlier cells define, apart from its kernels."""
    names = {"torch": torch, "nn": torch.nn, "scipy": scipy, "wb": wb, "WIDTH": 128, "EPS": 1e-5, "ROWS": 4}
    names |= {"device": torch.device("cpu"), "display": print, "runs": {}}
    exec(cell_with("def module_gradients").source.partition("groups =")[0], names)
    for words in ("def with_scipy", "def check_backward"):
        exec(cell_with(words).source, names)
    return names


def test_the_cell_that_calls_transformer_engine_fits_its_real_python(names, capsys):
    """Without a GPU, nbval takes the cell's other branch."""
    with engine_on_cpu():
        exec(cell_with("te.LayerNorm(").source, names | {"why_untimed": lambda backend, device: None})
    assert "Transformer Engine agrees" in capsys.readouterr().out


def test_the_sum_by_columns_is_predicted_on_four_processors_at_any_number_of_rows(cuda_compiler, tmp_path, names):
    sample = names["sample"]
    names |= {"means": sample.mean(1), "scales": 1 / sample.std(1, correction=0), "MESH_ROWS": 1_200_000}
    source = "\n".join(cell_with(words).source for words in ("def sum_by_columns", "STEP_BYTES ="))
    results = run_cell(tmp_path, source, names)
    row_bytes = 2 * 128 * 4 + 2 * 4  # of x and dy, the mean and the scale
    assert results["seconds_a_row"] == pytest.approx(row_bytes / (3350e9 * 4 / 132), rel=0.01)


@needs_kernels
def test_the_lesson_leaves_nothing_out_here_or_in_its_stored_outputs(cuda_compiler):
    """nbval does not compare notes, so it would pass either way."""
    assert why_uncounted("transformer_engine") is None and why_uncounted("triton") is None
    assert str(cell_with("why_uncounted(backend)").outputs).count("agree with float64") == 2
    assert "gradients agree" in str(cell_with("torch.compile(").outputs)


@needs_kernels
def test_without_the_wheel_the_lesson_gives_the_command_and_goes_on(monkeypatch, names, capsys):
    monkeypatch.setattr(engine_source, "WHEELS", ("not_installed",))
    engine_source.engine_headers.cache_clear()
    exec(cell_with("many_rows =").source.replace("30_000", "8"), names)
    exec(cell_with("why_uncounted(backend)").source.replace(', (OURS, "triton")', ""), names)
    exec(cell_with("stage_two =").source.replace("figures.show_engine_plan()", ""), names)
    assert "Run pip install --no-deps" in capsys.readouterr().out and not names["runs"]


def test_on_a_mac_no_command_is_offered_that_cannot_work(monkeypatch):
    monkeypatch.setattr("gpulab.benchmarks.layer_norm.has_nvrtc", lambda: False)
    assert all("need Linux" in why_uncounted(backend) for backend in ("transformer_engine", "triton"))


def test_without_a_cpp_compiler_the_lesson_says_so_and_goes_on(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    start = """
import torch
from gpulab import workbook as wb
EPS, (x, dy), (weight, bias) = 1e-5, torch.randn(2, 4, 128), torch.randn(2, 128)
"""
    functions = [
        cell_with("def separate_ops").source.partition("\n\n")[0],
        cell_with("def gradients").source.rpartition("\n\n")[2],
    ]
    printed = run_python("\n".join([start, *functions, cell_with("torch.compile(").source]))
    assert "torch.compile cannot run here" in printed and "C++ compiler" in printed
