"""The ball query under checkpointing, `torch.func`, autocast and half precision, against plain torch in float64."""

import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from gpulab import BallQuery, PointIndex, ball_query
from gpulab.workbook import check_ball_query
from tests.helpers import rand

HALVES = [torch.float16, torch.bfloat16]
RADIUS, CAP = 0.45, 3
every_search = pytest.mark.parametrize(
    "select, radius", [("nearest", RADIUS), ("nearest", math.inf), ("first", RADIUS)]
)
with_and_without_an_index = pytest.mark.parametrize("wrap", [PointIndex, lambda points: points], ids=["index", "plain"])


def brute_force(points, queries, select="nearest", radius=RADIUS):
    """The distances that `BallQuery(radius, CAP, select)` should give."""
    distances = (points.double()[..., None, :, :] - queries.double()[..., None, :]).norm(dim=-1)
    ranks = distances.detach() if select == "nearest" else (distances > radius).double()
    kept = distances.gather(-1, ranks.sort(dim=-1, stable=True).indices[..., :CAP])
    return torch.where(kept <= radius, kept, 0)


def two_batches(device):
    return rand(2, 20, 3, dtype=torch.float64, device=device), rand(2, 4, 3, seed=1, dtype=torch.float64, device=device)


def squared_sum(function):
    return lambda *inputs: function(*inputs).square().sum()


TRANSFORMS = {
    "grad": lambda function: torch.func.grad(squared_sum(function), (0, 1)),
    "jacrev": lambda function: torch.func.jacrev(function, (0, 1)),
    "jacfwd": lambda function: torch.func.jacfwd(function, (0, 1)),
    "hessian": lambda function: torch.func.hessian(squared_sum(function)),
    "vmap": torch.vmap,
    "vmap of queries": lambda function: lambda points, queries: torch.vmap(partial(function, points[0]))(queries),
    "vmap of points": lambda function: lambda points, queries: torch.vmap(function, (0, None))(points, queries[0]),
    "vmap of grad": lambda function: torch.vmap(torch.func.grad(squared_sum(function))),
}


@every_search
@with_and_without_an_index
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(device, name, wrap, select, radius):
    def distances(points, queries):
        return BallQuery(radius, CAP, select)(wrap(points), queries).distances

    transform, inputs = TRANSFORMS[name], two_batches(device)
    expected = transform(partial(brute_force, select=select, radius=radius))(*inputs)
    torch.testing.assert_close(transform(distances)(*inputs), expected)


def test_vmap_over_lengths(device):
    def distances(lengths):
        return BallQuery(RADIUS, CAP)(points, queries, points_lengths=lengths).distances

    points, queries = two_batches(device)
    expected = torch.stack([brute_force(points[:, :length], queries) for length in (20, 7)])
    torch.testing.assert_close(torch.vmap(distances)(torch.tensor([[20, 20], [7, 7]], device=device)), expected)


def keep_the_search():
    return create_selective_checkpoint_contexts([torch.ops.gpulab.ball_query.default])


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "not reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": keep_the_search},
}


@every_search
@with_and_without_an_index
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpointed_rollout(device, name, wrap, select, radius):
    def rollout(search, run):
        points, queries = inputs = [tensor.requires_grad_() for tensor in two_batches(device)]
        for _ in range(3):
            queries = run(lambda points, queries: queries + 0.3 * search(points, queries), points, queries)
        queries.square().sum().backward()
        return [tensor.grad for tensor in inputs]

    layer = BallQuery(radius, CAP, select)
    actual = rollout(lambda p, q: layer(wrap(p), q).distances, partial(checkpoint, **CHECKPOINTS[name]))
    expected = rollout(partial(brute_force, select=select, radius=radius), lambda step, *inputs: step(*inputs))
    torch.testing.assert_close(actual, expected)


@with_and_without_an_index
def test_functional_call_searches_the_points_that_it_is_given(device, wrap):
    class Anchors(torch.nn.Module):
        def __init__(self, points):
            super().__init__()
            self.points, self.search = torch.nn.Parameter(points), BallQuery(RADIUS, CAP)

        def forward(self, queries):
            return self.search(wrap(self.points), queries).distances

    points, queries = two_batches(device)
    model, other = Anchors(points), (1 - points).requires_grad_()
    model(queries)
    results = torch.func.functional_call(model, {"points": other}, queries), brute_force(other, queries)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), other) for result in results))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("field", ["offsets", "distances"])
@with_and_without_an_index
@pytest.mark.parametrize("batch", [(), (2,)], ids=["one cloud", "dense"])
@pytest.mark.parametrize("sizes", [(1, 5000), (5000, 1)], ids=["into a point", "into a query"])
def test_a_half_precision_gradient_is_summed_in_float32(device, sizes, batch, wrap, field, dtype):
    points = rand(*batch, sizes[0], 3, dtype=dtype, device=device).requires_grad_()
    queries = (2 + rand(*batch, sizes[1], 3, seed=1)).to(device, dtype).requires_grad_()
    near = getattr(BallQuery(9, sizes[0])(wrap(points), queries), field)
    offsets = points.double()[..., None, :, :] - queries.double()[..., None, :]
    expected = offsets if field == "offsets" else offsets.norm(dim=-1)
    assert near.dtype == dtype
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (points, queries)) for result in (near, expected)))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_half_precision_distances_are_rounded_once(device, dtype, scale):
    points, queries = ((scale * tensor).to(dtype) for tensor in two_batches(device))
    expected = brute_force(points, queries, radius=RADIUS * scale)
    assert torch.equal(BallQuery(RADIUS * scale, CAP)(points, queries).distances, expected.to(dtype))


@every_search
@pytest.mark.parametrize("dtype", HALVES)
def test_autocast_rounds_nothing(device, dtype, select, radius):
    points, queries = ((100 + tensor).float().requires_grad_() for tensor in two_batches(device))
    with torch.autocast(device.type, dtype):
        indices = ball_query(points[0, :, :2], queries[0, :, :2], radius, CAP, select=select).indices
        distances = BallQuery(radius, CAP, select)(PointIndex(points), queries).distances
    check_ball_query(indices, points[0, :, :2], queries[0, :, :2], radius, select=select)
    results = distances, brute_force(points, queries, select, radius).float()
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), points) for result in results))


def test_an_exported_search_takes_clouds_of_any_size():
    class Search(torch.nn.Module):
        def forward(self, points, queries):
            return ball_query(points, queries, RADIUS, CAP, select="first").indices

    sizes = {0: torch.export.Dim("points")}, {0: torch.export.Dim("queries")}
    exported = torch.export.export(Search(), (rand(30, 3), rand(9, 3)), dynamic_shapes=sizes).module()
    points, queries = rand(500, 3), rand(70, 3, seed=1)
    check_ball_query(exported(points, queries), points, queries, RADIUS, select="first")
