"""The short ball query meets the same oracles as the layer, within the limits that it states."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulab.short.ball_query import ball_query
from gpulab.workbook import check_ball_query
from tests.helpers import cloud, on_side_stream, rand
from tests.layers.ball_query import test_ball_query


@pytest.mark.parametrize("case", sorted(test_ball_query.CASES.keys() - {"two dimensions", "radius zero"}))
def test_the_ball_querys_known_traps(case, every_build):
    points, queries, radius, indices, truncated = test_ball_query.CASES[case]
    points, queries = (torch.tensor(rows, device=every_build).float().view(-1, 3) for rows in (points, queries))
    result = ball_query(points, queries, radius, len(indices[0]))
    assert (result.indices.tolist(), result.truncated.tolist()) == (indices, truncated)
    assert result.counts.tolist() == [sum(index >= 0 for index in row) for row in indices]


@given(
    kind=st.sampled_from(["uniform", "graded", "flat", "copies"]),
    size=st.sampled_from([0, 1, 17, 3000]),
    radius=st.sampled_from([1e-4, 0.02, 0.2, 1e9]),
    cap=st.sampled_from([1, 7, 300]),
    radii_away=st.sampled_from([0, -24_000]),
    seed=st.integers(0, 10**6),
)
def test_the_ball_query_agrees_with_scipy(device, kind, size, radius, cap, radii_away, seed):
    points = cloud(kind, size, 3, seed, torch.float32).to(device) + radii_away * radius
    queries = torch.cat([cloud(kind, 25, 3, seed + 2, torch.float32).to(device) + radii_away * radius, points[:5]])
    indices, _, truncated = ball_query(points, queries, radius, cap)
    check_ball_query(indices, points, queries, radius, truncated=truncated)


def test_side_stream(cuda):
    points = rand(3000, 3, device=cuda)
    check_ball_query(on_side_stream(lambda p: ball_query(p, p, 0.1, 8), points).indices, points, points, 0.1)


P = rand(4, 3)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"points": P.double()}, "points must be a float32"),
        ({"queries": P[:, :2]}, r"queries.*shape \(N, 3\)"),
        ({"queries": P.to("meta")}, "queries must be on cpu"),
        ({"points": P * math.nan}, "must be finite"),
        ({"queries": P + 30_000}, "30,000 radii"),
        ({"radius": 0}, "radius must be"),
        ({"radius": None}, "radius must be"),
        ({"max_points": 1025}, "max_points must be"),
        ({"max_points": 2.0}, "max_points must be an int"),
    ],
)
def test_the_ball_query_enforces_its_limits(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ball_query(**{"points": P, "queries": P, "radius": 1, "max_points": 2, **change})


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit:DeprecationWarning")
def test_a_trace_that_would_lack_the_kernels_is_refused():
    with pytest.raises(RuntimeError, match="cannot record a Warp kernel"):
        torch.jit.trace(lambda x: ball_query(x, x, 0.5, 4), rand(9, 3))
