"""The short ball query meets the same oracles as the layer, within the limits that it states."""

import importlib.util
import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpulab
from gpulab.benchmarks.ball_query import uniform
from gpulab.commands.export import export_short
from gpulab.lockstep import lockstep
from gpulab.short import ball_query as short
from gpulab.short.ball_query import ball_query
from gpulab.workbook import check_ball_query
from gpulab.workbook.data.geometry import ahmed_body, grid_around
from tests.helpers import CLOUDS, assert_same, cloud, on_side_stream, rand, replayed
from tests.layers.ball_query.test_ball_query import CASES

DTYPES = [torch.float32, torch.float64]


def brute_force(points, queries, radius, cap, allowed=True):
    """`allowed` says which points each query may find."""
    squares = (points[..., None, :, :] - queries[..., None, :]).double().square().sum(-1)
    squares = squares.where((squares <= radius**2) & allowed, math.inf)
    nearest = torch.nn.functional.pad(squares, (0, cap), value=math.inf).sort(stable=True)
    inside = nearest.values.isfinite()
    return nearest.indices.where(inside, -1)[..., :cap], inside.sum(-1).clamp(max=cap), inside.sum(-1) > cap


def lattice(*shape, seed, **options):
    """Every distance is exact, and there are many ties, copies and points on the sphere."""
    return (8 * rand(*shape, seed=seed)).floor().sub(4).to(**options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES)
def test_known_traps(case, dtype, every_build):
    points, queries, radius, indices, truncated = CASES[case]
    queries = torch.tensor(queries, dtype=dtype, device=every_build)
    points = torch.tensor(points, dtype=dtype, device=every_build).view(-1, queries.shape[1])
    result = ball_query(points, queries, radius, len(indices[0]))
    assert (result.indices.tolist(), result.truncated.tolist()) == (indices, truncated)
    assert result.counts.tolist() == [sum(index >= 0 for index in row) for row in indices]
    assert [field.dtype for field in result] == [torch.int64, torch.int64, torch.bool]


@given(
    kind=st.sampled_from(CLOUDS),
    size=st.sampled_from([0, 1, 8, 9, 16, 17, 256, 257, 4096, 4097]),
    dim=st.sampled_from([2, 3]),
    radius=st.sampled_from([1e-4, 0.02, 0.2, 1e9]),
    cap=st.sampled_from([1, 2, 7, 300]),
    radii_away=st.sampled_from([0, -24_000]),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 10**6),
)
def test_agrees_with_scipy(device, kind, size, dim, radius, cap, radii_away, dtype, seed):
    points = cloud(kind, size, dim, seed, dtype).to(device) + radii_away * radius
    queries = torch.cat([cloud(kind, 35, dim, seed + 2, dtype).to(device) + radii_away * radius, points[:5]])
    indices, counts, truncated = ball_query(points, queries, radius, cap)
    check_ball_query(indices, points, queries, radius, truncated=truncated)
    assert torch.equal(counts, (indices >= 0).sum(1))


def check_batches(device, clouds, size, radius, cap, dtype, seed):
    """The same clouds as a dense batch, as a padded one, and as a shuffled ragged one."""
    points = lattice(clouds, size, 3, seed=seed, dtype=dtype, device=device)
    queries = lattice(clouds, 11, 3, seed=seed + 1, dtype=dtype, device=device)
    assert_same(ball_query(points, queries, radius, cap), brute_force(points, queries, radius, cap))

    lengths = (rand(2, clouds, seed=seed + 2) * torch.tensor([[size + 1], [12]])).int().to(device)
    is_point, is_query = (torch.arange(n, device=device) < lengths[i, :, None] for i, n in enumerate([size, 11]))
    padded = points.where(is_point[..., None], math.nan), queries.where(is_query[..., None], math.nan)
    result = ball_query(*padded, radius, cap, points_lengths=lengths[0], queries_lengths=lengths[1])
    assert_same(result, brute_force(points, queries, radius, cap, is_query[..., None] & is_point[:, None]))

    names = torch.tensor([0, 1, 7, 2**63 - 1], device=device)
    points_batch, queries_batch = (names[(4 * rand(clouds * n, seed=seed + n)).long()] for n in (size, 11))
    flat = points.flatten(0, 1), queries.flatten(0, 1), radius, cap
    result = ball_query(*flat, points_batch=points_batch, queries_batch=queries_batch)
    assert_same(result, brute_force(*flat, queries_batch[:, None] == points_batch))


@given(
    clouds=st.sampled_from([0, 1, 2, 5]),
    size=st.sampled_from([0, 1, 3, 25, 300]),
    radius=st.sampled_from([0, 1, 3, 99]),
    cap=st.sampled_from([1, 3, 40]),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 10**6),
)
def test_batches_and_ties_agree_with_brute_force(device, clouds, size, radius, cap, dtype, seed):
    check_batches(device, clouds, size, radius, cap, dtype, seed)


@pytest.mark.parametrize("dtype", DTYPES)
def test_batches_have_no_race_and_no_overrun(cuda_compiler, dtype):
    with lockstep():
        check_batches("cpu", 4, 70, 3, 6, dtype, seed=0)


@pytest.mark.parametrize("dtype, scale", [(torch.float32, 1e18), (torch.float64, 1e150), (torch.float64, 1e-149)])
def test_the_ends_of_the_range(device, dtype, scale):
    points = scale * cloud("uniform", 300, 3, 0, dtype).to(device)
    indices, _, truncated = ball_query(points, points, scale / 5, 8)
    check_ball_query(indices, points, points, scale / 5, truncated=truncated)
    largest = torch.finfo(dtype).max * torch.tensor([[1.0, 1, 1], [-1, -1, -1]], dtype=dtype, device=device)
    assert ball_query(largest.repeat(9, 1), largest, scale, 2).indices.tolist() == [[0, 2], [1, 3]]


def test_strided_input_and_numpy_numbers(device):
    points = lattice(3, 200, seed=0, device=device).T[::2]
    assert_same(
        ball_query(points, points[:1].expand(5, 3), np.float32(2), np.int64(4)),
        brute_force(points, points[[0] * 5], 2, 4),
    )


def sum_of_squares(points, queries, search=ball_query):
    indices = search(points, queries, 0.4, 5)[0]
    offsets = points[torch.arange(len(points), device=points.device)[:, None, None], indices] - queries[:, :, None]
    return (offsets.square().sum(-1) * (indices >= 0)).sum()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph_with_gradients(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(sum_of_squares, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for step, (clouds, size) in enumerate([(2, 50), (4, 70)]):
        inputs = [rand(clouds, n, 3, seed=n, device=device).requires_grad_() for n in (size, size // 5)]
        with torch.compiler.set_stance("fail_on_recompile" if dynamic and step else "default"):
            ours, expected = compiled(*inputs), sum_of_squares(*inputs, search=brute_force)
        torch.testing.assert_close(*(torch.autograd.grad(value, inputs) for value in (ours, expected)))


def test_the_op_keeps_torchs_rules(device):
    points, batch = rand(20, 3, device=device), torch.arange(20, device=device) % 2
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(short.ball_query_op, (points, points, 0.5, 4, [batch, None, batch, None]), test_utils=checks)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit:DeprecationWarning")
def test_a_trace_is_refused():
    with pytest.raises(RuntimeError, match="unsupported input"):
        torch.jit.trace(lambda x: tuple(ball_query(x, x, 2, 4)), rand(9, 3))


def test_copies_live_side_by_side_and_can_be_imported_again(tmp_path):
    (tmp_path / "pasted.py").write_text(export_short("ball_query"))
    searches, points = [ball_query, gpulab.ball_query], lattice(50, 3, seed=0)
    for name in ("one.search", "other", "other"):
        spec = importlib.util.spec_from_file_location(name, tmp_path / "pasted.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        searches.append(module.ball_query)
        for search in searches:
            assert_same(search(points, points, 2, 4), brute_force(points, points, 2, 4))


def test_side_stream(cuda):
    points = rand(3000, 3, device=cuda)
    check_ball_query(on_side_stream(lambda p: ball_query(p, p, 0.1, 8), points).indices, points, points, 0.1)


@pytest.mark.parametrize("shape", [(300,), (3, 100)])
def test_a_cuda_graph_captures_it_since_the_host_never_waits(cuda, shape):
    points, new = (lattice(*shape, 3, seed=seed, device=cuda) for seed in (0, 1))
    options = {"points_lengths": torch.full((3,), 100, device=cuda)} if len(shape) == 2 else {}
    result = replayed(partial(ball_query, points, points, 2, 4, **options), [points], [new])
    assert_same(result, brute_force(new, new, 2, 4))


def around_a_car(radius, cap):
    points = 4.4 * ahmed_body(4000)
    return points, grid_around(points, (8, 8, 8), 0.25), radius, cap


def on_itself(points, radius):
    return points, points[..., :1024, :], radius, 8


WORKLOADS = {
    "uniform": lambda: uniform(2048),
    "a narrow ball": lambda: around_a_car(0.25, 16),
    "a wide ball": lambda: around_a_car(2.0, 16),
    "a far point": lambda: on_itself(cloud("stray", 4000, 3, 0, torch.float32), 0.1),
    "copies": lambda: on_itself(cloud("copies", 4000, 3, 0, torch.float32), 0.1),
    "small clouds": lambda: on_itself(rand(80, 25, 3), 0.5),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_its_instructions_stay_near_the_layers_and_none_is_in_float64(cuda_compiler, name):
    problem, most = WORKLOADS[name](), 2.2 if name in ("a wide ball", "copies") else 2
    with lockstep(check=False) as ours:
        result = ball_query(*problem)
    with lockstep(check=False) as layers:
        assert_same(result, gpulab.ball_query(*problem))
    assert ours.total.instructions <= most * layers.total.instructions
    assert ours.total.float64_instructions == 0 and ours.total.launches <= 6


P, B = rand(4, 3), torch.tensor([0, 0, 1, 1])
DENSE = {"points": P.view(2, 2, 3), "queries": P.view(2, 2, 3)}


@pytest.mark.parametrize(
    "change, message",
    [
        ({"points": P.half()}, "points must be a float32 or float64 tensor, got torch.float16"),
        ({"queries": P.numpy()}, "queries must be a float32"),
        ({"points": P[0]}, r"points must be \(N, D\)"),
        ({"points": rand(4, 4)}, "D 2 or 3"),
        ({"points": P[:1].expand(2**30 + 1, 3)}, r"up to 2\*\*30 rows"),
        ({"queries": P.double()}, "must agree in dtype"),
        ({"queries": P[:, :2]}, "must agree"),
        ({"queries": P[None]}, "must agree"),
        ({"queries": P.to("meta")}, "must agree.*meta"),
        ({"points": P * math.nan}, "points must be finite"),
        ({"queries": P * math.inf}, "queries must be finite"),
        ({"radius": -1}, "radius must be"),
        ({"radius": math.inf}, r"radius must be.* to 1e\+18"),
        ({"radius": 1e-19}, "radius must be"),
        ({"radius": None}, "radius must be"),
        ({"max_points": 0}, "max_points must be"),
        ({"max_points": 2**16 + 1}, "max_points must be"),
        ({"max_points": 2.0}, "max_points must be an int"),
        ({"select": "any"}, "select"),
        ({"points_batch": B}, "go together"),
        ({"points_batch": B, "queries_batch": -B}, "queries_batch must not be negative"),
        ({"points_batch": B.float(), "queries_batch": B}, "points_batch.*integers"),
        ({"points_batch": B, "queries_batch": B[:3]}, r"queries_batch.*len\(queries\)"),
        ({"points_lengths": B}, "points_lengths needs 3-D points"),
        ({**DENSE, "points_batch": B[:2], "queries_batch": B[:2]}, "points_batch needs 2-D points"),
        ({**DENSE, "points_lengths": 3 * B[1:3]}, "points_lengths must fit"),
        ({**DENSE, "queries_lengths": -B[1:3]}, "queries_lengths must fit"),
    ],
)
def test_it_enforces_its_limits(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ball_query(**{"points": P, "queries": P, "radius": 1, "max_points": 2, **change})
