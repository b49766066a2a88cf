import pytest

from tests.lessons.answers import assert_slip_is_named, assert_solved

SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("backward_bytes", "3 * rows", "2 * rows", "One tensor is missing"),
    ("merge_moments", " + gap**2 * a[0] * b[0] / count", "", "gap between"),
    ("partial_weight_gradients", "p::programs", "p : len(dy) - len(dy) % programs : programs", "last rows"),
]


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)
