"""Neither library has a wheel for our torch, so brute force stands in for them."""

import pytest
import torch

from tests.helpers import rand
from tests.recipes.page import recipe


@pytest.fixture(scope="module")
def cluster():
    return recipe("torch_cluster")


@pytest.fixture(scope="module")
def ball_query():
    return recipe("PyTorch3D").ball_query


def on_a_grid(*shape, seed=0, dtype=torch.float32):
    """Whole coordinates give exact distances, equal points, and many points on a ball's boundary."""
    return (6 * rand(*shape, seed=seed)).floor().to(dtype)


def squared_distances(queries, points, queries_batch=None, points_batch=None):
    squares = (queries[:, None].double() - points.double()).square().sum(-1)
    return squares if points_batch is None else squares.where(queries_batch[:, None] == points_batch, torch.inf)


def first_in_each_row(inside, cap):
    return (inside & (inside.cumsum(1) <= cap)).nonzero().T


def three_systems(size):
    return torch.tensor([0, 1, 3])[3 * torch.arange(size) // size]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("dim", [2, 3])
def test_radius(cluster, dim, batched, dtype):
    x, y = on_a_grid(450, dim, dtype=dtype), on_a_grid(30, dim, seed=1, dtype=dtype)
    batch_x, batch_y = (three_systems(450), three_systems(30)) if batched else (None, None)
    inside = squared_distances(y, x, batch_y, batch_x) < 9
    assert 32 < inside.sum(1).max() < 450
    assert torch.equal(cluster.radius(x, y, 3, batch_x, batch_y), first_in_each_row(inside, 32))
    assert torch.equal(cluster.radius(x, y, 3, batch_x, batch_y, 450), inside.nonzero().T)


@pytest.mark.parametrize("cap", [1, 5, 90])
@pytest.mark.parametrize("loop", [False, True])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("dim", [2, 3])
def test_radius_graph(cluster, dim, batched, loop, cap):
    x, batch = on_a_grid(90, dim), three_systems(90) if batched else None
    inside = (squared_distances(x, x, batch, batch) < 4).fill_diagonal_(loop)
    center, neighbor = first_in_each_row(inside, cap)
    assert torch.equal(cluster.radius_graph(x, 2, batch, loop, cap), torch.stack([neighbor, center]))
    assert torch.equal(
        cluster.radius_graph(x, 2, batch, loop, cap, "target_to_source"), torch.stack([center, neighbor])
    )


@pytest.mark.parametrize("k", [4, 25])  # a system has 20 points
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("dim", [2, 3])
def test_knn(cluster, dim, batched, k):
    x, y = 1000 * rand(60, dim), 1000 * rand(12, dim, seed=1)
    batch_x, batch_y = (three_systems(60), three_systems(12)) if batched else (None, None)
    squares, nearest = squared_distances(y, x, batch_y, batch_x).topk(k, largest=False)
    found = squares.isfinite()
    assert torch.equal(cluster.knn(x, y, k, batch_x, batch_y), torch.stack([found.nonzero()[:, 0], nearest[found]]))


@pytest.mark.parametrize("loop", [False, True])
def test_knn_graph(cluster, loop):
    x, batch = rand(60, 2), three_systems(60)
    squares = squared_distances(x, x, batch, batch).fill_diagonal_(0 if loop else torch.inf)
    center, neighbor = torch.arange(60).repeat_interleave(4), squares.topk(4, largest=False).indices.flatten()
    assert torch.equal(cluster.knn_graph(x, 4, batch, loop), torch.stack([neighbor, center]))


def test_an_empty_cloud_has_no_edges(cluster):
    x, empty = rand(5, 3), rand(0, 3)
    for edges in (cluster.radius(empty, x, 1), cluster.radius_graph(empty, 1), cluster.knn(x, empty, 2)):
        assert edges.shape == (2, 0) and edges.dtype == torch.int64


def test_refusals(cluster, ball_query):
    x, wide = rand(5, 3), rand(5, 8)
    with pytest.raises(ValueError, match="Euclidean"):
        cluster.knn(x, x, 2, cosine=True)
    with pytest.raises(ValueError, match="flow"):
        cluster.radius_graph(x, 1, flow="both")
    with pytest.raises(ValueError, match="shape"):
        cluster.knn(wide, wide, 2)
    with pytest.raises(ValueError, match="shape"):
        ball_query(wide[None], wide[None])


def pytorch3d_layout(p1, p2, lengths1, lengths2, slots, radius):
    dists, idx = torch.zeros(*p1.shape[:2], slots), torch.full((*p1.shape[:2], slots), -1)
    knn = torch.zeros(*idx.shape, p1.shape[2])
    for cloud in range(len(p1)):
        for query in range(lengths1[cloud]):
            squares = (p2[cloud, : lengths2[cloud]] - p1[cloud, query]).square().sum(1)
            found = (squares < radius**2).nonzero()[:slots, 0]
            used = cloud, query, slice(len(found))
            dists[used], idx[used], knn[used] = squares[found], found, p2[cloud, found]
    return dists, idx, knn


@pytest.mark.parametrize("dim", [2, 3])
def test_pytorch3d_on_padded_clouds(ball_query, dim):
    p1, p2 = on_a_grid(3, 10, dim), on_a_grid(3, 80, dim, seed=1)
    lengths = torch.tensor([10, 4, 7]), torch.tensor([80, 30, 0])
    p1[1, 4:], p2[1, 30:] = torch.nan, torch.nan
    results = []
    for search in (ball_query, pytorch3d_layout):
        dists, idx, knn = search(p1.requires_grad_(), p2.requires_grad_(), *lengths, 6, 2)
        results.append((dists, idx, knn, *torch.autograd.grad(dists.sum() + knn.sum(), [p1, p2])))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_pytorch3d_with_its_defaults(ball_query):
    p1, p2 = rand(2, 10, 3), rand(2, 80, 3, seed=1)
    found = ball_query(p1, p2)
    torch.testing.assert_close(
        (found.dists, found.idx, found.knn), pytorch3d_layout(p1, p2, [10] * 2, [80] * 2, 500, 0.2)
    )
    assert ball_query(p1, p2, return_nn=False).knn is None
