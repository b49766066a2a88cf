import pytest

from tests.lessons.answers import assert_slip_is_named, assert_solved

SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("from_zero_padded", "slots >= counts[..., None]", "indices == 0", "Point 0")
]


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)
