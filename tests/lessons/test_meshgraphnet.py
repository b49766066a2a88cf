import pytest

from tests.lessons.answers import assert_slip_is_named, assert_solved

SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("sum_by_destination", "index_add_", "index_copy_", "only the last counts"),
    ("first_node_layer", "(wind @ for_wind.T)[batch]", "wind[batch] @ for_wind.T", "gathers, then multiplies"),
    ("relative_step_time", "speed_ups.get(group, 1)", "max(speed_ups.values())", "its own group"),
]


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)
