import copy
import gc
import math
import pickle
import weakref

import pytest
import torch

from gpulab import BallQuery, PointIndex, ball_pairs, ball_query
from gpulab import workbook as wb
from gpulab.layers.ball_query import build as structures
from gpulab.workbook import check_ball_pairs, check_ball_query
from tests.helpers import assert_same, on_side_stream, rand, replayed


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


@pytest.fixture
def built(monkeypatch):
    """A weak reference to each structure that is built from here on."""
    references = []

    def watched(build):
        def call(*arguments):
            references.append(weakref.ref(structure := build(*arguments)))
            return structure

        return call

    for name in ("build_grid", "build_tree"):
        monkeypatch.setattr(structures, name, watched(getattr(structures, name)))
    gc.disable()  # memory must come back at once
    yield references
    gc.enable()


def one_point_by_numpy(points):
    points.numpy()[777] = points[3].numpy() + 0.001


def other_storage(points):
    points.data = rand(900, 3, seed=5, device=points.device)


def other_size_and_dtype(points):
    points.data = rand(70, 3, seed=5, dtype=torch.float64, device=points.device)


COUNTED_MOVES = [
    lambda points: points.sub_(2),
    lambda points: points[5:9].mul_(0.5),
    other_storage,
    other_size_and_dtype,
]
UNCOUNTED_MOVES = [lambda points: points.data.sub_(2), one_point_by_numpy]


def check_that_it_follows(points, move):
    check_searches(index := PointIndex(points), points, points[:40], 0.2)
    move(points)
    check_searches(index, points, points[:40], 0.2)


@pytest.mark.parametrize("move", COUNTED_MOVES)
def test_it_follows_its_points(every_build, move):
    check_that_it_follows(rand(900, 3, device=every_build), move)


@pytest.mark.parametrize("move", UNCOUNTED_MOVES)
def test_changes_that_torch_does_not_count_are_followed_on_the_cpu_and_refused_on_cuda(cuda_compiler, move):
    check_that_it_follows(rand(900, 3), move)
    with wb.lockstep(), pytest.raises(RuntimeError, match="changed through .data"):
        check_that_it_follows(rand(900, 3), move)


@torch.inference_mode()
def test_it_follows_points_that_have_no_count(every_build):
    check_that_it_follows(rand(900, 3, device=every_build), COUNTED_MOVES[0])


@pytest.mark.parametrize("fused", [False, True])
def test_it_follows_an_optimizer(every_build, fused):
    points, queries = rand(300, 3, device=every_build).requires_grad_(), rand(40, 3, seed=1, device=every_build)
    index, optimizer = PointIndex(points), torch.optim.Adam([points], 0.1, fused=fused)
    for _ in range(3):
        near = BallQuery(2, 1)(index, queries)
        torch.testing.assert_close(near.distances[:, 0], (queries[:, None] - points).norm(dim=2).amin(1))
        near.distances.sum().backward()
        optimizer.step()


def test_it_follows_a_compiled_step_that_searches_and_then_moves(every_build):
    points, queries = rand(900, 3, device=every_build), rand(40, 3, seed=1, device=every_build)
    index = PointIndex(points)
    step = torch.compile(lambda: points.add_(0.05 * ball_query(index, queries, 0.3, 4).counts.amax()))
    for _ in range(2):
        step()
        check_searches(index, points, queries, 0.3)


def test_it_follows_its_batch_and_its_lengths(every_build):
    points, batch = rand(300, 3, device=every_build), torch.ones(300, dtype=torch.int32, device=every_build)
    index = PointIndex(points, batch)
    assert ball_pairs(index, points, 0.1, queries_batch=0 * batch).numel() == 0
    batch.zero_()
    check_ball_pairs(ball_pairs(index, points, 0.1, queries_batch=batch), points, points, 0.1)
    index = PointIndex(points[None], lengths=(lengths := torch.tensor([300], device=every_build)))
    for length in (300, 100):
        lengths.fill_(length)
        check_ball_query(ball_query(index, points[None], 0.2, 5).indices[0], points[:length], points, 0.2)


def test_points_that_stay_are_built_once(every_build, built):
    points, lengths = rand(2, 300, 2, device=every_build).half(), torch.tensor([300, 9], device=every_build)
    points[1, 9:] = math.nan
    index = PointIndex(points)
    for _ in range(3):
        ball_query(index, points[:, :9], 0.2, 5, points_lengths=lengths)
    assert len(built) == 1


def test_only_a_few_structures_are_kept(built):
    points = rand(900, 3)
    index = PointIndex(points)
    for size in range(1, 21):
        check_searches(index, points, points[:5], 0.01 * 1.2**size, cap=size)
    assert len(built) >= 40 and sum(reference() is not None for reference in built) == 8
    del index
    ball_query(points, points, 0.2, 5)
    assert not any(reference() for reference in built)


def test_a_copy_passes_its_gradient_to_the_points_that_it_holds():
    points, queries = rand(300, 3).requires_grad_(), rand(20, 3, seed=1)
    (expected,) = torch.autograd.grad((queries[:, None] - points).norm(dim=2).amin(1).sum(), points)
    index = PointIndex(points)
    for held, copied in ((points, copy.copy(index)), copy.deepcopy((points, index))):
        BallQuery(2, 1)(copied, queries).distances.sum().backward()
        torch.testing.assert_close(held.grad, expected)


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


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_search_keeps_its_structure_until_the_points_move(device, built, backend):
    points, queries = rand(900, 3, device=device), rand(40, 3, seed=1, device=device)
    index = PointIndex(points)
    compiled = torch.compile(
        lambda queries: ball_query(index, queries, 0.2, 4).indices, fullgraph=True, backend=backend
    )
    for step in range(4):
        check_ball_query(compiled(queries), points, queries, 0.2)
        if step == 1:
            points.mul_(0.5)
    assert len(built) == 2


def test_the_compiled_module_takes_an_index(device):
    points = rand(900, 3, device=device)
    index, layer = PointIndex(points), BallQuery(0.2, 4)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for queries in (points[:40], points[40:99]):
        check_ball_query(compiled(index, queries).indices, points, queries, 0.2)
        assert_same(compiled(index, queries), layer(points, queries))


def test_a_replay_follows_the_points(cuda):
    points, queries = rand(900, 3, device=cuda), rand(40, 3, seed=1, device=cuda)
    index = PointIndex(points)
    result = replayed(lambda: ball_query(index, queries, 0.2, 5), [points], [rand(900, 3, seed=2)])
    check_ball_query(result.indices, points, queries, 0.2)


def test_a_stream_does_not_read_what_another_may_still_be_building(cuda, built):
    points = rand(900, 3, device=cuda)
    index = PointIndex(points)
    check_ball_query(
        on_side_stream(lambda queries: ball_query(index, queries, 0.2, 5), points).indices, points, points, 0.2
    )
    assert len(built) == 2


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
