"""Padded dense batches: `points_lengths` and `queries_lengths`."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulab import BallQuery, PointIndex, ball_query
from gpulab.workbook import check_ball_query
from tests.helpers import rand
from tests.layers.search.test_gpu_work import launches_sorts_and_waits

SEARCHES = [("nearest", 0.3), ("nearest", math.inf), ("first", 0.3), ("any", 0.3)]


def padded(lengths, size, filler, dim=3, seed=0, device="cpu", **options):
    """Clouds around the origin, and their lengths."""
    clouds = rand(len(lengths), size, dim, seed=seed, device=device, **options) - 0.5
    for cloud, length in zip(clouds, lengths, strict=True):
        cloud[length:] = filler
    return clouds, torch.tensor(lengths, device=device)


def check_clouds(result, points, points_lengths, queries, queries_lengths, radius, select):
    for b, (n, q) in enumerate(zip(points_lengths.tolist(), queries_lengths.tolist(), strict=True)):
        indices, counts, truncated = (field[b] for field in result)
        check_ball_query(indices[:q], points[b, :n], queries[b, :q], radius, select=select, truncated=truncated[:q])
        assert (indices[q:] == -1).all() and not truncated[q:].any()
        assert torch.equal(counts, (indices >= 0).sum(1))


@pytest.mark.parametrize("select, radius", SEARCHES)
def test_padding_is_ignored(every_build, select, radius):
    points, n = padded([300, 0, 3, 150], 300, math.nan, device=every_build)
    queries, q = padded([5, 20, 20, 0], 20, math.nan, seed=1, device=every_build)
    result = ball_query(points, queries, radius, 4, select=select, points_lengths=n, queries_lengths=q)
    check_clouds(result, points, n, queries, q, radius, select)


@given(
    data=st.data(),
    clouds=st.integers(1, 4),
    size=st.sampled_from([0, 1, 17, 600]),
    filler=st.sampled_from([0.0, 1e30, math.inf, math.nan]),
    search=st.sampled_from(SEARCHES),
    dim=st.sampled_from([2, 3]),
    cap=st.sampled_from([1, 5, 40]),
    dtype=st.sampled_from([torch.float16, torch.float32, torch.float64]),
    integer=st.sampled_from([torch.int16, torch.int64]),
)
def test_agrees_with_scipy(device, data, clouds, size, filler, search, dim, cap, dtype, integer):
    def draw(most, seed):
        lengths = data.draw(st.lists(st.integers(0, most), min_size=clouds, max_size=clouds))
        cloud, lengths = padded(lengths, most, filler, dim, seed, device)
        return cloud.to(dtype), lengths.to(integer)

    (points, n), (queries, q), (select, radius) = draw(size, 0), draw(12, 1), search
    result = ball_query(points, queries, radius, cap, select=select, points_lengths=n, queries_lengths=q)
    check_clouds(result, points, n, queries, q, radius, select)


def test_either_length_may_come_alone(device):
    short, lengths = padded([30, 7], 30, math.nan, device=device)
    full, sizes = padded([30, 30], 30, 0, seed=1, device=device)
    check_clouds(ball_query(short, full, 0.5, 4, points_lengths=lengths), short, lengths, full, sizes, 0.5, "nearest")
    check_clouds(ball_query(full, short, 0.5, 4, queries_lengths=lengths), full, sizes, short, lengths, 0.5, "nearest")


@pytest.mark.parametrize("select, radius", SEARCHES)
def test_an_index_keeps_its_lengths_or_takes_those_of_a_call(device, select, radius):
    points, n = padded([300, 0, 150], 300, math.nan, device=device)
    queries, q = padded([5, 20, 20], 20, math.nan, seed=1, device=device)
    index = PointIndex(points, lengths=n)
    for stand_in, lengths in ((index, None), (copy.deepcopy(index), None), (PointIndex(points), n)):
        result = ball_query(stand_in, queries, radius, 4, select=select, points_lengths=lengths, queries_lengths=q)
        check_clouds(result, points, n, queries, q, radius, select)


@pytest.mark.parametrize("backend, radius", [(None, 0.3), ("aot_eager", 0.3), ("inductor", math.inf)])
def test_no_nan_reaches_offsets_or_gradients(device, backend, radius):
    layer = BallQuery(radius, 30)
    if backend:
        layer = torch.compile(layer, fullgraph=True, backend=backend, dynamic=True)
    points, n = padded([30, 0, 9], 30, math.nan, dtype=torch.float64, device=device)
    queries, q = padded([2, 6, 6], 6, math.nan, seed=1, dtype=torch.float64, device=device)
    inputs = points.requires_grad_(), queries.requires_grad_()
    near = layer(*inputs, points_lengths=n, queries_lengths=q)
    assert not near.offsets[~near.mask].any() and not near.distances[~near.mask].any()

    distances = torch.cat([(points[b, : n[b]] - queries[b, : q[b], None]).norm(dim=2).flatten() for b in range(3)])
    totals = near.distances.sum(), distances[distances <= radius].sum()
    torch.testing.assert_close(*totals)
    torch.testing.assert_close(*(torch.autograd.grad(total, inputs) for total in totals))
    with pytest.raises(ValueError, match="points_lengths must be from 0"):
        layer(points.cpu(), queries.cpu(), points_lengths=n.cpu() + 1, queries_lengths=q.cpu())


@pytest.mark.parametrize("select, radius", SEARCHES)
def test_cuda_never_waits(cuda_compiler, select, radius):
    points, n = padded([300, 40], 300, math.nan)
    layer = BallQuery(radius, 2, select)
    assert launches_sorts_and_waits(lambda: layer(points, points, points_lengths=n, queries_lengths=n))[2] == 0


P, N = torch.zeros(2, 4, 3), torch.tensor([4, 2])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"points_lengths": [4, 2]}, "points_lengths.*list"),
        ({"points_lengths": N.float()}, "points_lengths.*float32"),
        ({"points_lengths": N.to("meta")}, "points_lengths.*meta"),
        ({"queries_lengths": N[:1]}, r"queries_lengths must have shape \(2,\).*got \(1,\)"),
        ({"points_lengths": N + 1}, "points_lengths must be from 0 to the padded size, 4, got 5 for cloud 0"),
        ({"queries_lengths": N - 3}, "queries_lengths.*got -1 for cloud 1"),
        ({"points": P[0], "queries": P[0], "points_lengths": N}, "points_lengths needs a dense batch"),
        ({"points": PointIndex(P, lengths=N), "points_lengths": N}, "has its own lengths"),
        ({"points": padded([4, 1], 4, math.nan)[0], "points_lengths": N}, "points must be finite"),
        ({"queries": padded([4, 1], 4, math.inf)[0], "queries_lengths": N}, "queries must be finite"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ball_query(**{"points": P, "queries": P, "radius": 1, "max_points": 2, **change})
