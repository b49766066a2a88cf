import pytest

from tests.lessons.answers import assert_slip_is_named, assert_solved

SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("halo_depths", "source, destination =", "destination, source =", "wrong way"),
    ("halo_depths", "depth + 1", "depth", "one hop early"),
    ("halo_depths", "depth + 1", "depth + 2", "too far"),
    ("halo_depths", "arriving & is_new", "arriving", "must keep it"),
    ("halo_depths", "depth + 1", "min(depth, 8) + 1", "is wrong"),
    ("halo_depths", "return depths", "owned |= depths >= 0\n    return depths", "changes its input `owned`"),
]


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)
