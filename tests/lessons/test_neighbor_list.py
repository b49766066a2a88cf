import pytest

from tests.lessons.answers import assert_slip_is_named, assert_solved

SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("images_needed", "areas / cell.det().abs()", "1 / cell.norm(dim=1)", "vectors' lengths"),
    ("must_rebuild", ".norm(dim=1)", ".abs()", "each axis alone"),
    ("spring_forces", ".index_add(0, j, -vectors)", "", "both of its ends"),
]


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)
