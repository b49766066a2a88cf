import pytest
import torch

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
