import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulab import BallQuery, ball_pairs, ball_query
from gpulab.layers.ball_query.op import SCANNED_PER_SLOT, ball_pairs_op, ball_query_op
from gpulab.layers.search.devices import CPU_PATH
from gpulab.workbook import check_ball_pairs, check_ball_query, lockstep, read_points
from gpulab.workbook.data.geometry import grid_around
from tests.helpers import CLOUDS, assert_same, cloud, on_side_stream, rand, real_data, replayed

ORIGIN = [[0, 0, 0]]
CASES = {  # points, queries, radius, indices, truncated
    "keeps the nearest": ([[0.9, 0, 0], [-0.8, 0, 0], [0.1, 0, 0], [-0.2, 0, 0]], ORIGIN, 1, [[2, 3]], [True]),
    "negative coordinates": ([[-0.25, 0, 0]], [[0.25, 0, 0]], 0.75, [[0, -1]], [False]),
    "on the sphere": ([[3, 4, 0]], ORIGIN, 5, [[0]], [False]),
    "padding is not point 0": (ORIGIN, [[0, 0, 0], [9, 0, 0]], 1, [[0, -1, -1], [-1, -1, -1]], [False, False]),
    "ties by index": ([[1, 0, 0], [-1, 0, 0], [1, 0, 0]], ORIGIN, 2, [[0, 1]], [True]),
    "outside the box": ([[0, 0, 0], [1, 0, 0]], [[-0.5, 0, 0], [40, 0, 0]], 1, [[0, -1], [-1, -1]], [False, False]),
    "no points": ([], ORIGIN, 1, [[-1, -1]], [False]),
    "two dimensions": ([[0, 0], [0, 2], [1, 0]], [[0, 0.5]], 1.25, [[0, 2, -1]], [False]),
    "radius zero": ([[1, 0, 0], [0, 0, 0]], ORIGIN, 0, [[1, -1]], [False]),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("case", CASES)
def test_known_traps(case, dtype, every_build):
    points, queries, radius, indices, truncated = CASES[case]
    queries = torch.tensor(queries, dtype=dtype, device=every_build)
    points = torch.tensor(points, dtype=dtype, device=every_build).view(-1, queries.shape[1])
    result = ball_query(points, queries, radius, len(indices[0]))
    assert result.indices.tolist() == indices
    assert result.truncated.tolist() == truncated
    assert result.counts.tolist() == [sum(index >= 0 for index in row) for row in indices]
    assert [field.dtype for field in result] == [torch.int64, torch.int64, torch.bool]


def test_a_batch_entry_with_queries_and_no_points(every_build):
    queries, batch = torch.zeros(2, 3, device=every_build), torch.arange(2, device=every_build)
    result = ball_query(queries[:1], queries, 1, 2, points_batch=batch[:1], queries_batch=batch)
    assert result.indices.tolist() == [[0, -1], [-1, -1]]


@given(
    kind=st.sampled_from(CLOUDS),
    size=st.sampled_from([0, 1, 15, 16, 17, 255, 256, 257, 700, 4096, 4097, 9000]),
    dim=st.sampled_from([2, 3]),
    radius=st.sampled_from([1e-4, 0.02, 0.2, 5.0, 1e9]),
    cap=st.sampled_from([1, 2, 7, 32, 300]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    seed=st.integers(0, 10**6),
)
def test_agrees_with_scipy(device, kind, size, dim, radius, cap, dtype, seed):
    points = cloud(kind, size, dim, seed, dtype).to(device)
    queries = torch.cat([cloud(kind, 25, dim, seed + 2, dtype).to(device), points[:5]])
    for select in ("nearest", "first", "any"):
        indices, counts, truncated = ball_query(points, queries, radius, cap, select=select)
        check_ball_query(indices, points, queries, radius, select=select, truncated=truncated)
        assert torch.equal(counts, (indices >= 0).sum(1))
    pairs = ball_pairs(points, queries, radius)
    check_ball_pairs(pairs, points, queries, radius)
    assert (pairs[0].diff() >= 0).all()


@given(
    size=st.integers(1, 3000),
    side=st.sampled_from([1, 3, 12]),
    systems=st.sampled_from([1, 2, 40]),
    radius=st.integers(0, 6),
    cap=st.integers(1, 40),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_ties_boundaries_and_batches_are_exact_on_whole_numbers(device, size, side, systems, radius, cap, dtype):
    points, queries = (rand(size, 3, seed=size) * side).floor().to(dtype), (rand(20, 3) * side).floor().to(dtype)
    points_batch, queries_batch = (
        (rand(size, seed=1) * systems).long() * 10**10,
        (rand(20, seed=2) * systems).long() * 10**10,
    )
    squares = (queries[:, None] - points).square().sum(-1)
    inside = (squares <= radius**2) & (queries_batch[:, None] == points_batch)
    ranked = squares.masked_fill(~inside, math.inf).sort(dim=1, stable=True)
    expected = torch.nn.functional.pad(ranked.indices.masked_fill(ranked.values.isinf(), -1), (0, cap), value=-1)[
        :, :cap
    ]

    batches = {"points_batch": points_batch.to(device), "queries_batch": queries_batch.to(device)}
    result = ball_query(points.to(device), queries.to(device), radius, cap, **batches)
    assert torch.equal(result.indices.cpu(), expected)
    assert torch.equal(result.truncated.cpu(), inside.sum(1) > cap)
    first = ball_query(points.to(device), queries.to(device), radius, cap, select="first", **batches)
    assert first.indices.tolist() == [(row.nonzero()[:, 0].tolist() + [-1] * cap)[:cap] for row in inside]
    assert torch.equal(first.truncated.cpu(), inside.sum(1) > cap)
    assert (
        sorted(ball_pairs(points.to(device), queries.to(device), radius, **batches).T.tolist())
        == inside.nonzero().tolist()
    )


@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_float64_tells_apart_what_float32_cannot(every_build, scale):
    points = torch.zeros(500, 3, dtype=torch.float64, device=every_build)
    points[:, 0] = scale * (1 + 1e-13 * torch.arange(500.0, 0, -1, dtype=torch.float64))
    assert ball_query(points, 0 * points[:1], 2 * scale, 3).indices.tolist() == [[499, 498, 497]]


@pytest.mark.parametrize("size", [4 * SCANNED_PER_SLOT, 4 * SCANNED_PER_SLOT + 1], ids=["scanned", "in cells"])
@pytest.mark.parametrize("dtype, dim", [(torch.float32, 3), (torch.float64, 2)])
def test_first_keeps_the_lowest_indices_of_each_cloud(every_build, size, dtype, dim):
    points = rand(3, size, dim, dtype=dtype, device=every_build)
    queries = 1.2 * rand(3, 40, dim, seed=1, dtype=dtype, device=every_build)
    for radius in (0.1, 0.4):
        indices, _, truncated = ball_query(points, queries, radius, 4, select="first")
        for b in range(3):
            check_ball_query(indices[b], points[b], queries[b], radius, select="first", truncated=truncated[b])


def test_first_leaves_a_cell_once_its_indices_are_too_high(cuda_compiler):
    def instructions(size):
        points = rand(size, 3)
        with lockstep(check=False) as run:
            ball_query(points, points[:32], 0.4, 4, select="first")
        return run.kernels["find_first"].instructions

    assert instructions(20_000) < 3 * instructions(2_000)  # for ten times the points in each ball


@pytest.mark.slow
def test_a_tree_of_seven_levels(device):
    points = torch.zeros(2**24 + 5, 2, device=device)
    points[:, 0] = torch.arange(len(points), device=device) - 2**23
    queries = points[[0, 2**23, -1]]
    nearest = [[0, 1, 2], [2**23, 2**23 - 1, 2**23 + 1], [2**24 + 4, 2**24 + 3, 2**24 + 2]]
    assert ball_query(points, queries, 2**23, 3).indices.tolist() == nearest
    assert ball_pairs(points, queries, 2**23).shape[1] == 2 * (2**23 + 1) + 2**24 + 1


def test_a_cloud_so_large_that_the_cpu_sorts_its_queries(device):
    points, queries = rand(CPU_PATH.cached_points + 1, 3).to(device), rand(2000, 3, seed=1).to(device)
    check_ball_query(ball_query(points, queries, 0.02, 8).indices, points, queries, 0.02)
    check_ball_pairs(ball_pairs(points, queries, 0.02), points, queries, 0.02)


def test_the_real_car(device):
    points = read_points(real_data("surfaces/drivaer_fastback_body.obj.gz")).to(device)
    queries = grid_around(points, (32, 16, 16), 0.25)
    assert len(points) == 125_446
    for radius, cap in ((0.05, 16), (0.25, 32), (1.0, 128)):
        result = ball_query(points, queries, radius, cap)
        check_ball_query(result.indices, points, queries, radius, truncated=result.truncated)
    for select in ("first", "any"):
        result = ball_query(points, queries, 0.25, 32, select=select)
        check_ball_query(result.indices, points, queries, 0.25, select=select, truncated=result.truncated)
    check_ball_pairs(ball_pairs(points, queries, 0.05), points, queries, 0.05)


def test_dense_batches_index_within_each_cloud(every_build):
    points, queries = rand(3, 400, 3, device=every_build), rand(3, 30, 3, seed=1, device=every_build)
    result, layer = ball_query(points, queries, 0.15, 6), BallQuery(0.15, 6)(points, queries)
    for b in range(3):
        check_ball_query(result.indices[b], points[b], queries[b], 0.15, truncated=result.truncated[b])
        offsets = (points[b][result.indices[b]] - queries[b, :, None]) * layer.mask[b, ..., None]
        torch.testing.assert_close((layer.offsets[b], layer.distances[b]), (offsets, offsets.norm(dim=-1)))


@pytest.mark.parametrize("shapes", [((0, 3), (4, 3)), ((4, 3), (0, 3)), ((2, 0, 2), (2, 4, 2)), ((0, 5, 3), (0, 4, 3))])
def test_empty_inputs(device, shapes):
    points, queries = (rand(*shape, device=device).requires_grad_() for shape in shapes)
    result = BallQuery(1, 5)(points, queries)
    assert result.offsets.shape == (*shapes[1][:-1], 5, shapes[1][-1]) and not result.mask.any()
    result.distances.sum().backward()
    assert not points.grad.any()


def test_strided_inputs_and_autocast_change_nothing(device):
    points, batch = rand(6, 800, device=device).T[::2, ::2], (torch.arange(800, device=device) % 3)[::2]
    before = points.clone()
    expected = BallQuery(0.2, 5)(points.contiguous(), points.contiguous(), batch.contiguous(), batch.int())
    with torch.autocast(device.type):
        assert_same(BallQuery(0.2, 5)(points, points, batch, batch), expected)
    assert torch.equal(points, before)


def test_gradients(device):
    points, queries = (rand(n, 3, seed=n, dtype=torch.float64, device=device).requires_grad_() for n in (14, 5))
    assert torch.autograd.gradcheck(lambda p, q: BallQuery(0.5, 4)(p, q)[2:], (points, queries), nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(lambda p, q: BallQuery(0.5, 4)(p, q)[2:], (points, queries), nondet_tol=1e-12)
    BallQuery(0.5, 4)(points, points).distances.sum().backward()
    assert points.grad.isfinite().all()


P, B = torch.zeros(4, 3), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"points": P.numpy()}, "points.*ndarray"),
        ({"points": P.long()}, "points.*int64"),
        ({"points": P.to_sparse()}, "points.*sparse"),
        ({"points": torch.zeros(4, 4)}, r"points.*\(4, 4\)"),
        ({"points": P[0]}, r"points.*\(3,\)"),
        ({"queries": P[:, :2]}, r"queries.*\(4, 2\)"),
        ({"queries": P[None]}, r"queries.*\(1, 4, 3\)"),
        ({"queries": P.double()}, "queries.*float64"),
        ({"queries": P.to("meta")}, "queries.*meta"),
        ({"points": P / 0}, "points.*nan"),
        ({"queries": 1 / P}, "queries.*inf"),
        ({"radius": -1}, "radius.*-1"),
        ({"radius": math.nan}, "radius.*nan"),
        ({"radius": -math.inf}, "radius.*-inf"),
        ({"radius": 1e30}, r"radius.*1e\+30"),
        ({"radius": "1"}, "radius.*str"),
        ({"max_points": 0}, "max_points.*0"),
        ({"max_points": 2.0}, "max_points.*float"),
        ({"queries": torch.zeros(10**5, 3), "max_points": 10**8}, "80,000.00 GB, over the limit"),
        ({"select": "last"}, "select.*last"),
        ({"points_batch": B}, "only points_batch"),
        ({"points_batch": B[:3], "queries_batch": B}, r"points_batch.*\(3,\)"),
        ({"points_batch": B, "queries_batch": B.float()}, "queries_batch.*float32"),
        ({"points_batch": B - 1, "queries_batch": B}, "points_batch.*-1"),
        ({"points": P[None], "queries": P[None], "points_batch": B, "queries_batch": B}, r"need \(N, D\)"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {"points": P, "queries": P, "radius": 1, "max_points": 2, **change}
    with pytest.raises((ValueError, TypeError), match=message):
        ball_query(**arguments)
    if not {"max_points", "select"} & change.keys():
        del arguments["max_points"]
        with pytest.raises((ValueError, TypeError), match=message):
            ball_pairs(**arguments)


def test_pairs_past_32_bits_are_refused_with_their_size(device):
    points = rand(300_000, 3, device=device)
    with pytest.raises(ValueError, match=r"radius=1000 gives about 9e\+10 pairs, over the limit of"):
        ball_pairs(points, points, 1000)


def test_the_ops_pass_opcheck(device):
    points, batch = rand(300, 3, device=device), torch.arange(300, device=device) % 2
    torch.library.opcheck(ball_query_op, (points, batch, None, points[:50], batch[:50], None, 0.2, 4, "nearest"))
    torch.library.opcheck(ball_pairs_op, (points, None, points[:50], None, 0.2))


def test_compiles_as_one_graph(device):
    layer = BallQuery(0.3, 4)
    compiled = torch.compile(layer, fullgraph=True)
    for size in (300, 77):
        points = rand(size, 3, device=device).requires_grad_()
        results = [function(points, points[:9] + 0.01) for function in (layer, compiled)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result.distances.sum(), points) for result in results))
    pairs = torch.compile(ball_pairs, fullgraph=True, backend="aot_eager")
    dense = torch.compile(ball_query, fullgraph=True, backend="aot_eager")
    for radius in (0.2, 0.3):
        check_ball_pairs(pairs(points, points, radius), points, points, radius)
        check_ball_query(dense(points[None], points[None], radius, 5).indices[0], points, points, radius)


def test_threads_change_nothing(device, restore_threads):
    def search(seed):
        points = rand(20_000, 3, seed=seed, device=device)
        return *ball_query(points, points, 0.06, 9, select="any"), ball_pairs(points, points, 0.04)

    torch.set_num_threads(1)
    expected = [search(seed) for seed in range(6)]
    torch.set_num_threads(5)
    with ThreadPoolExecutor(3) as pool:
        for result, alone in zip(pool.map(search, range(6)), expected, strict=True):
            assert_same(result, alone)


def search_in_worker(clouds):
    return clouds[0], ball_query(clouds[0], clouds[0], 0.1, 4).indices


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start):
    clouds = rand(2, 3000, 3)
    search_in_worker(clouds)  # the parent's thread pool exists by now
    loader = torch.utils.data.DataLoader(
        clouds, num_workers=1, collate_fn=search_in_worker, multiprocessing_context=start, timeout=200
    )
    for points, indices in loader:
        check_ball_query(indices, points, points, 0.1)


def test_side_stream(cuda):
    points = rand(5000, 3, device=cuda)
    check_ball_query(on_side_stream(lambda p: ball_query(p, p, 0.1, 8), points).indices, points, points, 0.1)


def test_second_gpu(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    points = rand(5000, 3, device="cuda:1")
    check_ball_query(ball_query(points, points, 0.1, 8).indices, points, points, 0.1)
    assert torch.cuda.current_device() == 0


def test_graph_replay(cuda):
    points, batch = rand(5000, 3, device=cuda), torch.zeros(5000, dtype=torch.int64, device=cuda)
    result = replayed(lambda: BallQuery(0.1, 8)(points, points, batch, batch), [points], [rand(5000, 3, seed=1)])
    check_ball_query(result.indices, points, points, 0.1)
