"""The searches' CUDA path and CUDA kernels, run in lockstep with bounds and races checked."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulab import NeighborList, ball_pairs, ball_query, neighbor_list
from gpulab import workbook as wb
from gpulab.benchmarks.ball_query import CAR, small_car
from gpulab.benchmarks.neighbor_list import SOLVATED
from gpulab.benchmarks.resources import warp_kernels
from tests.helpers import CLOUDS, cloud, rand, real_data

pytestmark = pytest.mark.slow
fewer_examples = settings(max_examples=settings.default.max_examples // 2)


@pytest.fixture(autouse=True)
def run(cuda_compiler):
    with wb.lockstep() as run:
        yield run


def test_these_calls_reach_every_kernel(run, monkeypatch):
    monkeypatch.setattr("gpulab.layers.neighbor_list.count.SAMPLE_ABOVE", 1024)
    neighbor_list(rand(1100, 3), 0.05)
    points = rand(300, 3)
    ball_query(points, points, 0.1, 4)
    ball_query(points, points, 0.1, 4, select="any")
    ball_query(points, points, 0.1, 4, select="first")
    ball_pairs(points, points, 0.1)
    neighbor_list(points, 0.1, cell=torch.eye(3), max_pairs=999)
    layer = NeighborList(0.1, skin=0.05)
    layer(points)
    layer(points)
    neighbor_list(points[:30], 0.4)
    assert run.kernels.keys() == {kernel.__name__ for kernel in warp_kernels(torch.float32)}


@fewer_examples
@given(
    kind=st.sampled_from(CLOUDS),
    size=st.sampled_from([1, 16, 17, 257, 600]),
    queries=st.sampled_from([1, 33, 270]),
    dim=st.sampled_from([2, 3]),
    radius=st.sampled_from([1e-4, 0.05, 0.2, 5.0]),
    cap=st.sampled_from([1, 7, 40]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    seed=st.integers(0, 10**6),
)
def test_ball_queries_agree_with_scipy(kind, size, queries, dim, radius, cap, dtype, seed):
    points, queries = cloud(kind, size, dim, seed, dtype), cloud(kind, queries, dim, seed + 2, dtype)
    for select in ("nearest", "first", "any"):
        indices, _, truncated = ball_query(points, queries, radius, cap, select=select)
        wb.check_ball_query(indices, points, queries, radius, select=select, truncated=truncated)
    wb.check_ball_pairs(ball_pairs(points, queries, radius), points, queries, radius)


@pytest.mark.usefixtures("either_search")
@fewer_examples
@given(
    sizes=st.lists(st.sampled_from([1, 2, 17, 200]), min_size=1, max_size=2),
    cutoff=st.sampled_from([0.7, 1.7]),
    periodic=st.booleans(),
    options=st.sampled_from([{}, {"skin": 0.3}, {"max_pairs": 9000}, {"half": True}]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    seed=st.integers(0, 10**6),
)
def test_neighbor_lists_agree_with_ase(sizes, cutoff, periodic, options, dtype, seed):
    sides = 1.5 * (torch.tensor(sizes) + 1) ** (1 / 3)
    cells = ((torch.eye(3) + 0.6 * (rand(len(sizes), 3, 3, seed=seed) - 0.5)) * sides[:, None, None]).to(dtype)
    pbc = (rand(len(sizes), 3, seed=seed + 1) < 0.7) & periodic
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    positions = torch.einsum("na,nab->nb", 2 * rand(len(batch), 3, seed=seed + 2, dtype=dtype) - 0.5, cells[batch])

    system = (cells, pbc) if periodic else (None, None)
    layer = NeighborList(cutoff, **options)
    for _ in range(2 if layer.skin else 1):  # only the second call filters a skin's candidates
        result = layer(positions, *system, batch if len(sizes) > 1 else None)
    edge_index, shifts = result.edge_index[:, : result.num_pairs], result.shifts[: result.num_pairs]
    i, j = edge_index
    vectors = positions[j] - positions[i] + torch.einsum("ea,eab->eb", shifts.to(dtype), cells[batch[i]])
    torch.testing.assert_close(result.vectors[: len(i)], vectors, rtol=0, atol=1e-5)
    torch.testing.assert_close(result.distances[: len(i)], vectors.norm(dim=1), rtol=0, atol=1e-5)
    if options.get("half"):
        edge_index, shifts = torch.cat([edge_index, edge_index.flip(0)], 1), torch.cat([shifts, -shifts])
    for number, first in enumerate(itertools.accumulate([0, *sizes[:-1]])):
        here, atoms = batch[edge_index[0]] == number, positions[batch == number]
        wb.check_periodic_neighbors(
            edge_index[:, here] - first, shifts[here], atoms, cutoff, cells[number], pbc[number]
        )


@pytest.mark.parametrize("select", ["any", "first", "nearest"])
def test_the_real_car(select):
    real_data(CAR)
    points, queries, radius, cap = small_car()
    indices, _, truncated = ball_query(points, queries, radius, cap, select=select)
    wb.check_ball_query(indices, points, queries, radius, select=select, truncated=truncated)


def test_solvated_dhfr():
    structure = wb.read_structure(real_data(SOLVATED))
    result = neighbor_list(structure.positions, 5.0, cell=structure.cell)
    wb.check_neighbors(result.edge_index, structure.positions, 5.0, box=structure.cell.diag())


def test_a_profile_counts_no_host_wait_that_is_none():
    points = rand(200, 3)
    assert wb.breakdown(lambda: neighbor_list(points, 0.1, max_pairs=999)).reads_back == 0
