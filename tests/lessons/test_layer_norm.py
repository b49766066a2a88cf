import pytest
import scipy.stats
import torch

from gpulab import workbook as wb
from tests.engine_on_cpu import engine_on_cpu
from tests.helpers import ROOT
from tests.lessons.answers import LESSONS, assert_slip_is_named, assert_solved

BY_EACH_LANE = "for column in range(lane, 40, 32):\n        y[row, column] = x[row, column] * scale"
SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("backward_bytes", "3 * rows", "2 * rows", "One tensor is missing"),
    ("merge_moments", " + gap**2 * count_a * count_b / count", "", "gap between"),
    ("partial_weight_gradients", "p::programs", "p : len(dy) - len(dy) % programs : programs", "last rows"),
    ("rms_norm_rows", " / 40.0", "", "not divided by the width"),
    ("rms_norm_rows", "40", "128", "divided by the lesson's WIDTH"),
    ("rms_norm_rows", "wp.tile_store", "if lane == 0:\n        wp.tile_store", "tile operation stands under an `if`"),
    ("rms_norm_rows", "wp.tile_store(y[row], values * scale)", BY_EACH_LANE, "sectors loaded per row: 10"),
    ("directions_backward", " - unit * wp.dot(g, unit)", "", "length is taken for a constant"),
    ("directions_backward", "wp.atomic_add(dgain, 0, ", "dgain[0] = dgain[0] + (", "race"),
    ("softmax_rows", '-float("inf")', "0.0", "load as 0"),
    ("softmax_rows", ', mask=inside, other=-float("inf")', "", "Give tl.load a mask"),
    ("softmax_rows", "(powers), mask=inside", "(powers)", "Give tl.store a mask"),
    ("softmax_rows", "y + row * width", "y + row * COLUMNS", "writes outside y"),
    ("softmax_rows", "y + row * width", "y", "never written"),
    ("softmax_rows", " - tl.max(values)", "", "overflows"),
]


def skip_without_triton(name):
    if name == "softmax_rows":
        pytest.importorskip("triton")


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    skip_without_triton(name)
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    skip_without_triton(name)
    assert_slip_is_named(tmp_path, name, right, wrong, words)


def test_the_cell_that_calls_transformer_engine_fits_its_real_python(monkeypatch, capsys):
    """Without a GPU, nbval takes the cell's other branch."""
    cells = [cell.source for cell in LESSONS[ROOT / "notebooks/05_layer_norm.ipynb"].cells if cell.cell_type == "code"]
    names = {"torch": torch, "nn": torch.nn, "scipy": scipy, "wb": wb, "WIDTH": 128, "EPS": 1e-5, "ROWS": 4}
    names |= {"device": torch.device("cpu")}
    (profile,) = [cell for cell in cells if "def module_gradients" in cell]
    exec(profile.partition("groups =")[0], names)
    monkeypatch.setattr("gpulab.benchmarks.layer_norm.why_untimed", lambda backend, device: None)
    with engine_on_cpu():
        for words in ("def with_scipy", "def check_backward", "te.LayerNorm("):
            (cell,) = [cell for cell in cells if words in cell]
            exec(cell, names)
    assert "Transformer Engine agrees" in capsys.readouterr().out
