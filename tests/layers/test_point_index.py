import copy
import math
import pickle

import pytest
import torch

from gpulab import BallQuery, PointIndex, ball_pairs, ball_query
from gpulab.workbook import check_ball_pairs, check_ball_query
from tests.helpers import assert_same, rand


def check_searches(index, points, queries, radius, cap=5):
    for select in ("nearest", "first", "any"):
        indices, _, truncated = ball_query(index, queries, radius, cap, select=select)
        check_ball_query(indices, points, queries, radius, select=select, truncated=truncated)
    check_ball_pairs(ball_pairs(index, queries, radius), points, queries, radius)


@pytest.mark.parametrize("dtype, dim", [(torch.float32, 3), (torch.float64, 2)])
def test_one_index_serves_any_radius_and_cap(every_build, dtype, dim):
    points = rand(900, dim, dtype=dtype, device=every_build)
    points[600:] = points[0]  # how many copies the tree keeps depends on the cap
    index = PointIndex(points)
    for radius, cap in ((0.1, 2), (0.0, 40), (0.101, 2), (0.5, 9)):
        check_searches(index, points, points[:40], radius, cap)
    check_ball_query(ball_query(index, points[:40], math.inf, 9).indices, points, points[:40], math.inf)


def test_it_keeps_a_copy(device):
    points, batch = rand(900, 3, device=device), torch.zeros(900, dtype=torch.int64, device=device)
    original, index, batched = points.clone(), PointIndex(points), PointIndex(points, batch)
    points.zero_()
    check_searches(index, original, original[:40], 0.2)
    batch.fill_(1)
    check_ball_pairs(ball_pairs(batched, original, 0.1, queries_batch=0 * batch), original, original, 0.1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda index: pickle.loads(pickle.dumps(index))])
def test_a_used_index_can_be_copied(duplicate):
    points = rand(900, 3)
    check_searches(index := PointIndex(points), points, points[:40], 0.2)
    check_searches(duplicate(index), points, points[:40], 0.2)


def test_batches(device):
    points, queries = rand(3, 400, 3, device=device), rand(3, 30, 3, seed=1, device=device)
    dense = ball_query(PointIndex(points), queries, 0.2, 6).indices
    systems = torch.arange(3, device=device)
    index = PointIndex(points.flatten(0, 1), systems.repeat_interleave(400))
    ragged = ball_query(index, queries.flatten(0, 1), 0.2, 6, queries_batch=systems.repeat_interleave(30)).indices
    for b in range(3):
        check_ball_query(dense[b], points[b], queries[b], 0.2)
        check_ball_query((ragged[30 * b : 30 * b + 30] - 400 * b).clamp(min=-1), points[b], queries[b], 0.2)


def test_gradients_reach_the_points_at_every_call(device):
    points = rand(300, 3, device=device).requires_grad_()
    index, queries = PointIndex(points), rand(20, 3, seed=1, device=device)
    (expected,) = torch.autograd.grad((queries[:, None] - points).norm(dim=2).amin(1).sum(), points)
    for _ in range(2):
        (gradient,) = torch.autograd.grad(BallQuery(2, 1)(index, queries).distances.sum(), points)
        torch.testing.assert_close(gradient, expected)


def test_compiles_as_one_graph(device):
    points = rand(900, 3, device=device)
    index, layer = PointIndex(points), BallQuery(0.2, 4)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for queries in (points[:40], points[40:99]):
        check_ball_query(compiled(index, queries).indices, points, queries, 0.2)
        assert_same(compiled(index, queries), layer(points, queries))


def test_what_a_graph_would_build_is_not_kept(cuda):
    points = rand(900, 3, device=cuda)
    ball_query(points, points, 0.2, 5)  # compiles the kernels
    index = PointIndex(points)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        ball_query(index, points, 0.2, 5)
    check_searches(index, points, points[:40], 0.2)


def test_bad_input_is_named():
    points, batch = rand(9, 3), torch.zeros(9, dtype=torch.int64)
    with pytest.raises(TypeError, match="points must be a torch.Tensor, got ndarray"):
        PointIndex(points.numpy())
    with pytest.raises(ValueError, match="has its own batch"):
        ball_query(PointIndex(points), points, 1, 1, points_batch=batch, queries_batch=batch)
    with pytest.raises(ValueError, match="queries_batch must be given if the PointIndex"):
        ball_query(PointIndex(points, batch), points, 1, 1)
    index = PointIndex(points / 0)
    for _ in range(2):
        with pytest.raises(ValueError, match="points must be finite"):
            ball_query(index, points, 1, 1)
