from contextlib import nullcontext
from math import inf, nan

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulab.workbook import check_ball_pairs, check_ball_query, check_close, check_neighbors, check_periodic_neighbors

LINE = torch.tensor([[x, 0.0, 0] for x in (0.1, 0.2, 0.3, 1.0, 1.001)])
ORIGIN = torch.zeros(1, 3)


@pytest.mark.parametrize(
    "row, fault",
    [
        ([0, 1, 5], "out of range"),
        ([0, -1, 1], "padding before"),
        ([0, 1, 1], "twice"),
        ([0, 1, 4], "outside the ball"),
        ([0, 1, -1], "miss a point"),
        ([0, 2, 1], "not the nearest"),
        ([0, 1, 3], r"not the nearest.*got \[0, 1, 3\], scipy's nearest are \[0, 1, 2\]"),
    ],
)
def test_wrong_ball_queries_are_caught(row, fault):
    with pytest.raises(AssertionError, match=fault):
        check_ball_query([row], LINE, ORIGIN, 1.0)


@pytest.mark.parametrize(
    "row, fault",
    [
        ([3, 2], "ascending"),
        ([2, 4], r"pass over a lower index.*got \[2, 4\], scipy's first are \[2, 3\]"),
        ([3, 4], "pass over a lower index"),
        ([2, -1], "miss a point"),
    ],
)
def test_wrong_first_points_are_caught(row, fault):
    check_ball_query([[2, 3]], LINE.flip(0), ORIGIN, 0.5, select="first", truncated=[True])
    with pytest.raises(AssertionError, match=fault):
        check_ball_query([row], LINE.flip(0), ORIGIN, 0.5, select="first")


def test_the_first_point_may_be_on_the_boundary_or_after_it():
    for row in ([1, 2], [2, 3]):
        check_ball_query([row], LINE.flip(0), ORIGIN, 1.0, select="first")
    with pytest.raises(ValueError, match="select must be"):
        check_ball_query([[0]], LINE, ORIGIN, 1.0, select="frist")


def test_an_infinite_ball_holds_every_point_and_no_more():
    check_ball_query([[0, 1, 2, 3, 4, -1]], LINE, ORIGIN, torch.inf, truncated=[False])
    check_ball_query([[-1]], LINE[:0], ORIGIN, torch.inf, truncated=[False])
    with pytest.raises(AssertionError, match="miss a point"):
        check_ball_query([[0, 1, 2, 3, -1, -1]], LINE, ORIGIN, torch.inf)
    with pytest.raises(AssertionError, match="truncation flag"):
        check_ball_query([[0, 1, 2, 3, 4]], LINE, ORIGIN, torch.inf, truncated=[True])


def test_only_the_boundary_may_go_either_way():
    check_ball_query([[0, 1, 2, 3, -1]], LINE, ORIGIN, 1.0)
    check_ball_query([[0, 1, 2, -1, -1]], LINE, ORIGIN, 1.0)
    with pytest.raises(AssertionError, match="miss a point"):
        check_ball_query([[0, 1, 2, -1, -1]], LINE, ORIGIN, 1.00001)
    with pytest.raises(AssertionError, match="truncation flag"):
        check_ball_query([[0, 1]], LINE, ORIGIN, 1.0, truncated=[False])


def test_wrong_pairs_and_values_are_caught():
    with pytest.raises(AssertionError, match=r"listed twice.*not found by scipy, such as \[0, 4\].*2 pairs missing"):
        check_ball_pairs([[0, 0, 0], [0, 0, 4]], LINE, ORIGIN, 1.0)
    with pytest.raises(AssertionError, match=r"missing, such as \[4, 3\]"):
        check_neighbors([[3], [4]], LINE, 0.05)
    with pytest.raises(AssertionError, match="not found by ASE"):
        check_periodic_neighbors([[0], [0]], [[2, 0, 0]], ORIGIN, 1.1, torch.eye(3))
    with pytest.raises(AssertionError, match=r"At \(1,\): nan, expected 2"):
        check_close([1.0, torch.nan], [1.0, 2.0], 0.1)


@pytest.mark.parametrize(
    "actual, expected, tolerance",
    [
        ([0.0, 999.0], [inf, 1.0], 1e-6),
        ([inf, 999.0], [inf, 1.0], 1e-6),
        ([-inf], [inf], 1e-6),
        ([inf], [1e308], 2),
        ([nan], [nan], 1e-6),
        (np.uint8([0]), np.uint8([255]), 0.01),
        (np.int8([127]), np.int8([-128]), 0),
        ([0], [-(2**63)], 1e-6),
        ([2**63 - 1], [-(2**63)], 1e-6),
        ([2**53 + 1], [2**53], 0),
        ([2.0**53], [2**53 + 1], 0),
        (np.uint64([2**62 + 1]), [2**62], 1e-19),
        ([1 + 1j], [1.0], 1e-6),
        ([0j, 5], [complex(1, inf), 1], 1e-6),
        ([True], [False], 0),
        ([[1.0], [1.0]], [1.0, 1.0], 0),
        (1.0, inf, 0.5),
    ],
)
def test_values_that_differ_never_pass(actual, expected, tolerance):
    with pytest.raises(AssertionError):
        check_close(actual, expected, tolerance)


def test_values_that_agree_pass():
    check_close([inf, -inf, 1 + 1e-7], [inf, -inf, 1.0], 1e-6)
    check_close(inf, inf, 0)
    check_close(np.uint8([254]), np.uint8([255]), 0.01)
    check_close([True, False], [True, False], 0)
    check_close(3.0, 3, 0)
    check_close(torch.tensor([1 + 2j]).conj(), [1 - 2j], 0)


@given(st.integers(-(2**63), 2**63 - 3), st.integers(0, 2))
@settings(derandomize=True, deadline=None)
def test_integers_are_compared_and_shown_exactly(value, step):
    with pytest.raises(AssertionError, match=f"{value + step}, expected {value}") if step else nullcontext():
        check_close([value + step], [value], 0)


@pytest.mark.parametrize("tolerance", [nan, inf, -1e-6])
def test_a_tolerance_must_mean_something(tolerance):
    with pytest.raises(ValueError, match="tolerance must be"):
        check_close([1.0], [1.0], tolerance)


PAIR = torch.tensor([[0.1, 0, 0], [0.9, 0, 0]])  # neighbors through the face of a unit cell
BOTH_WAYS, SHIFTS, CUBE = [[0, 1], [1, 0]], [[-1, 0, 0], [1, 0, 0]], torch.eye(3)
NO_PAIRS, NO_SHIFTS = np.zeros((2, 0), int), np.zeros((0, 3), int)
WITH_NAN = torch.tensor([[0.0, 0, 0], [nan, 0, 0]])


@pytest.mark.parametrize(
    "check, fault",
    [
        (lambda: check_periodic_neighbors(BOTH_WAYS, [[-1, 0.9, 0], [1, 0, 0.9]], PAIR, 0.3, CUBE), "got 0.9"),
        (lambda: check_periodic_neighbors([*BOTH_WAYS, [-1, 1]], np.zeros((2, 2)), PAIR, 0.3, CUBE), "has shape"),
        (lambda: check_neighbors([[0.5, 1], [1, 0]], PAIR, 1), "got 0.5"),
        (lambda: check_neighbors(np.array(BOTH_WAYS) + 1j, PAIR, 1), "complex"),
        (lambda: check_neighbors(np.array(BOTH_WAYS, bool), PAIR, 1), "bool"),
        (lambda: check_neighbors(NO_PAIRS, PAIR, inf), "2 pairs missing"),
        (lambda: check_ball_pairs([[0.2], [0.7]], LINE, ORIGIN, 0.15), "got 0.2"),
        (lambda: check_ball_pairs([[0], [2**32]], LINE, ORIGIN, 0.15), "not found by scipy"),
        (lambda: check_ball_query([[0, -0.5]], LINE, ORIGIN, 0.15), "got -0.5"),
        (lambda: check_ball_query([[0, nan]], LINE, ORIGIN, 0.15), "got nan"),
        (lambda: check_ball_query(np.uint64([[0, 2**64 - 1]]), LINE, ORIGIN, 0.15), "fit int64"),
        (lambda: check_ball_query(np.zeros((1, 0), int), LINE, ORIGIN, 0.15), "no columns"),
        (lambda: check_ball_query([[0], [0]], LINE, LINE[:2] * 0, 0.15, truncated=[False]), "truncated has shape"),
        (lambda: check_ball_query([[0]], LINE, ORIGIN, 0.25, truncated=[nan]), "True or False"),
        (lambda: check_ball_query([[0]], np.uint8([[0]]), np.uint8([[255]]), 2, select="any"), "outside the ball"),
    ],
)
def test_a_meaningless_answer_fails(check, fault):
    with pytest.raises(AssertionError, match=fault):
        check()


def test_whole_floats_are_integers_and_a_box_may_be_a_number():
    check_periodic_neighbors(BOTH_WAYS, np.array(SHIFTS, float), PAIR, 0.3, CUBE)
    check_periodic_neighbors(BOTH_WAYS, SHIFTS, PAIR, 0.3, [1, 0, 0], [True, False, False])
    check_neighbors(np.array(BOTH_WAYS, float), PAIR, 0.5, box=1)
    check_neighbors(BOTH_WAYS, PAIR, inf)


EMPTY_ANSWERS = [
    lambda points, reach: check_ball_query([[-1]], points, ORIGIN, reach),
    lambda points, reach: check_ball_pairs(NO_PAIRS, points, ORIGIN, reach),
    lambda points, reach: check_neighbors(NO_PAIRS, points, reach),
    lambda points, reach: check_periodic_neighbors(NO_PAIRS, NO_SHIFTS, points, reach, CUBE),
]


@pytest.mark.parametrize("check", EMPTY_ANSWERS)
@pytest.mark.parametrize(
    "points, reach, cause",
    [
        (PAIR, nan, "zero or more, got nan"),
        (PAIR, -0.01, "zero or more"),
        (WITH_NAN, 0.3, "finite, got nan"),
        (PAIR + 1j, 0.01, "real"),
        (PAIR[None], 0.01, "one system at a time"),
        (PAIR.double() * 1e200, 1e200, "Change the unit"),
        (PAIR.double() * 1e-200, 1e-201, "Change the unit"),
    ],
)
def test_a_problem_without_an_answer_is_refused(check, points, reach, cause):
    with pytest.raises(ValueError, match=cause):
        check(points, reach)


@pytest.mark.parametrize("box", [[1, 1, 1], [9, 9, 1.7], [9, 9, 0], [9, 9, nan], 9 * torch.ones(3, 3)])
def test_a_box_in_which_an_atom_meets_two_images_is_refused(box):
    with pytest.raises(ValueError, match="box must"):
        check_neighbors(BOTH_WAYS, PAIR, 0.9, box=box)


@pytest.mark.parametrize("cell, cutoff", [(0 * CUBE, 0.1), (torch.ones(3, 3), 0.1), (nan * CUBE, 0.1), (CUBE, inf)])
def test_a_periodic_system_needs_a_real_cell_and_a_finite_cutoff(cell, cutoff):
    with pytest.raises(ValueError, match="must be"):
        check_periodic_neighbors(NO_PAIRS, NO_SHIFTS, PAIR, cutoff, cell)


def test_a_small_unit_forgives_no_missing_pair():
    with pytest.raises(AssertionError, match="2 pairs missing"):
        check_periodic_neighbors(NO_PAIRS, NO_SHIFTS, 1e-13 * PAIR, 1e-13, CUBE, False)


def test_slips_in_a_call_are_named():
    pair, shifts, positions = torch.tensor([[0, 1], [1, 0]]), torch.tensor([[-1, 0, 0], [1, 0, 0]]), LINE[[0, 3]]
    check_periodic_neighbors(pair, shifts, positions, 0.3, torch.eye(3), None)
    with pytest.raises(ValueError, match="use check_neighbors"):
        check_periodic_neighbors(pair, shifts, positions, 0.3, None, None)
    with pytest.raises(ValueError, match=r"box must hold the sides, got shape \(3, 3\)"):
        check_neighbors(pair, positions, 0.3, box=torch.eye(3))
    with pytest.raises(AssertionError, match="padding"):
        check_neighbors([[0, 1, -1], [1, 0, -1]], positions, 1.0)
    with pytest.raises(TypeError, match="got NoneType"):
        check_close(None, positions, 1e-6)
