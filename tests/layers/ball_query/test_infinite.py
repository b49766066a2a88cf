"""`radius=math.inf`: the k nearest neighbors."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulab import BallQuery, ball_pairs, ball_query
from gpulab.workbook import check_ball_query
from tests.helpers import CLOUDS, cloud, rand


@given(
    kind=st.sampled_from(CLOUDS),
    size=st.sampled_from([0, 1, 15, 17, 257, 700, 4097]),
    dim=st.sampled_from([2, 3]),
    cap=st.sampled_from([1, 7, 16, 300]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    seed=st.integers(0, 10**6),
)
def test_agrees_with_scipy(device, kind, size, dim, cap, dtype, seed):
    points = cloud(kind, size, dim, seed, dtype).to(device)
    queries = torch.cat([100 * cloud(kind, 25, dim, seed + 2, dtype).to(device), points[:5]])
    indices, counts, truncated = ball_query(points, queries, math.inf, cap)
    check_ball_query(indices, points, queries, math.inf, truncated=truncated)
    assert (counts == min(size, cap)).all()


def test_systems_with_fewer_points_than_slots(every_build):
    sizes = torch.tensor([3, 0, 8, 400, 9])
    batch = torch.arange(5).repeat_interleave(sizes)[torch.randperm(420)].to(every_build)
    points, queries = rand(420, 3, device=every_build), rand(5, 3, seed=1, device=every_build)
    result = ball_query(points, queries, math.inf, 8, points_batch=batch, queries_batch=torch.arange(5).to(batch))
    assert result.truncated.tolist() == (sizes > 8).tolist()
    for system, row in enumerate(result.indices.tolist()):
        members = (batch == system).nonzero()[:, 0]
        nearest = members[(points[members].double() - queries[system]).norm(dim=1).argsort()]
        assert row == (nearest.tolist() + [-1] * 8)[:8]


@pytest.mark.parametrize("dtype, exponent", [(torch.float32, 66), (torch.float32, 127), (torch.float64, 1023)])
def test_squares_that_overflow_are_still_in_order(every_build, dtype, exponent):
    """A power of two changes no rounding, so scipy can check the points before they are scaled."""
    points = 3.9 * rand(300, 3, dtype=dtype, device=every_build) - 1.95
    points[100:110] = points[0]
    far = points * 2.0**exponent
    indices, _, truncated = ball_query(far, far[:33], math.inf, 12)
    check_ball_query(indices, points, points[:33], math.inf, truncated=truncated)
    assert indices[0, :11].tolist() == [0, *range(100, 110)]


def test_near_and_far_points_in_one_row(every_build):
    points = torch.tensor([[x, 0] for x in (3e38, -2e19, 1e19, 2e-9, 1e-9, 1e30)], device=every_build)
    for cap in (2, 3, 5, 6, 7):
        result = ball_query(points, 0 * points[:1], math.inf, cap)
        assert result.indices.tolist() == [[4, 3, 2, 1, 5, 0, -1][:cap]] and result.truncated == (cap < 6)


def test_distances_whose_squares_overflow(device):
    points = torch.tensor([[3e30, 4e30], [3, 4], [0, 0]], device=device, requires_grad=True)
    distances = BallQuery(math.inf, 4)(points, torch.zeros(1, 2, device=device)).distances
    torch.testing.assert_close(distances.cpu(), torch.tensor([[0, 5, 5e30, 0]]))
    distances.sum().backward()
    torch.testing.assert_close(points.grad.cpu(), torch.tensor([[0.6, 0.8], [0.6, 0.8], [0, 0]]))


def test_the_other_searches_name_the_remedy():
    points, remedy = rand(5, 3), "radius=inf.*give a finite radius.*select='nearest'"
    with pytest.raises(ValueError, match=remedy):
        ball_pairs(points, points, math.inf)
    for select in ("first", "any"):
        with pytest.raises(ValueError, match=remedy):
            ball_query(points, points, math.inf, 2, select=select)
        with pytest.raises(ValueError, match=remedy):
            BallQuery(math.inf, 2, select)


def test_a_compiled_call_may_change_to_an_infinite_radius(device):
    points, search = rand(300, 3, device=device), torch.compile(ball_query, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()
    for radius in (0.1, 0.2, math.inf, 0.15):
        check_ball_query(search(points, points, radius, 5).indices, points, points, radius)
