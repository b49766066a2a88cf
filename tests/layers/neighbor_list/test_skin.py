"""The skin must never show: not in the pairs, not in their order, and not in a gradient."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from gpulab import NeighborList
from gpulab.benchmarks.argon import argon_at_constant_pressure
from gpulab.workbook import check_neighbors, check_periodic_neighbors
from tests.helpers import assert_same, rand

pytestmark = pytest.mark.usefixtures("full_search")


def is_in_order(result):
    rows = torch.cat([result.edge_index.T, result.shifts], 1)[: result.num_pairs].tolist()
    return rows == sorted(rows)


def breathing_crystal(size, pbc, strain, steps, seed, dtype):
    """Atoms drift in a sheared cell that changes, and each step puts them into random images of it."""
    cell = 1.3 * size ** (1 / 3) * (torch.eye(3) + 0.5 * (rand(3, 3, seed=seed, dtype=torch.float64) - 0.5))
    fractions, velocity = rand(size, 3, seed=seed + 1).double(), 0.1 * (rand(size, 3, seed=seed + 2).double() - 0.5)
    for step in range(steps):
        cell = cell @ (torch.eye(3) + strain * (rand(3, 3, seed=seed + 3).double() - 0.7))
        images = (5 * rand(size, 3, seed=seed + 4 + step) - 2).floor() * torch.tensor(pbc)
        yield ((fractions + images) @ cell + step * velocity).to(dtype), cell.to(dtype)


@given(
    size=st.sampled_from([1, 3, 40, 200]),
    pbc=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    strain=st.sampled_from([0, 0.003, 0.05]),
    options=st.sampled_from([{}, {"half": True, "loop": True}, {"max_pairs": 9000, "pad_index": 0}]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    seed=st.integers(0, 10**6),
)
def test_a_step_depends_on_its_inputs_alone(size, pbc, strain, options, dtype, seed):
    layer, full = NeighborList(1.7, skin=0.5, **options), NeighborList(1.7, skin=0.5)
    for positions, cell in breathing_crystal(size, pbc, strain, 5, seed, dtype):
        result = layer(positions, cell, pbc)
        assert is_in_order(result)
        assert_same(result, NeighborList(1.7, skin=0.01, **options)(positions, cell, pbc))
        pairs = full(positions, cell, pbc)
        check_periodic_neighbors(pairs.edge_index, pairs.shifts, positions, 1.7, cell, pbc)
    assert layer.searches <= (5 if strain > 0.01 else 2)


def test_a_batch_of_changing_cells(every_build):
    pbc, layer = [(True, True, True), (True, False, True), (False, False, False)], NeighborList(1.7, skin=0.8)
    runs = [breathing_crystal(50, flags, 0.01, 4, seed, torch.float32) for seed, flags in enumerate(pbc)]
    batch = torch.arange(150, device=every_build) // 50
    for systems in zip(*runs, strict=True):
        positions, cells = (torch.stack(values).to(every_build) for values in zip(*systems, strict=True))
        result = layer(positions.flatten(0, 1), cells, pbc, batch)
        for number in range(3):
            here = batch[result.edge_index[0]] == number
            edge_index, shifts = result.edge_index[:, here] - 50 * number, result.shifts[here]
            check_periodic_neighbors(edge_index, shifts, positions[number], 1.7, cells[number], pbc[number])
    assert layer.searches == 1


@pytest.mark.parametrize("squeeze, step", [(0, 0.26), (0.34, 0), (0.2, 0.11)])
def test_the_closest_call(every_build, squeeze, step):
    """Two atoms start just beyond cutoff + skin, and end just within the cutoff, by a stretch, a move or both."""
    layer, cell = NeighborList(1.0, skin=0.5), 9 * torch.eye(3, device=every_build)
    positions = torch.tensor([[0.0, 0, 0], [1.501, 0, 0]], device=every_build)
    assert layer(positions, cell).num_pairs == 0
    scale = torch.tensor([1 - squeeze, 1, 1], device=every_build)
    positions = positions * scale + torch.tensor([[step, 0, 0], [-step, 0, 0]], device=every_build)
    assert layer(positions, cell * scale).num_pairs == 2


def test_pairs_at_the_cutoff_are_decided_as_without_a_skin(every_build):
    grid = torch.tensor(list(itertools.product(range(6), repeat=3)), dtype=torch.float32, device=every_build)
    layer, cell = NeighborList(2.0, skin=0.5), 6 * torch.eye(3, device=every_build)
    layer(grid + 0.1 * rand(216, 3, device=every_build), cell)
    assert layer(grid, cell).num_pairs == 216 * 26 and layer.searches == 1  # not the 6 at a distance of exactly 2


def test_argon_at_constant_pressure_is_searched_at_most_once_in_ten_steps(device):
    layer, frames = NeighborList(8.0, skin=1.0), argon_at_constant_pressure(100)
    for positions, cell in frames:
        edge_index = layer(positions.to(device), cell.to(device)).edge_index
    check_neighbors(edge_index, positions, 8.0, box=cell.diag())
    assert 2 <= layer.searches <= 10
    assert (frames[-1][0] - frames[0][0]).abs().max() > 15 and not torch.equal(frames[-1][1], frames[0][1])


@pytest.mark.parametrize("mode", ["plain", "reentrant", "forward pass under a mode"])
def test_gradients_through_a_checkpointed_rollout(device, mode):
    def with_layer(positions):
        pairs = layer(positions)
        return pairs.edge_index[0], pairs.vectors

    def brute_force(positions):
        i, j = (torch.cdist(positions, positions).fill_diagonal_(9) < 1.5).nonzero().T
        return i, positions[j] - positions[i]

    def step(search, positions):
        i, vectors = search(positions)
        return positions.index_add(0, i, 0.2 * vectors * (1.5 - vectors.norm(dim=1, keepdim=True)))

    layer, start = NeighborList(1.5, skin=0.5), (9 * rand(600, 3, dtype=torch.float64, device=device)).requires_grad_()
    ours = expected = start
    with FlopCounterMode(display=False) if "mode" in mode else torch.enable_grad():
        for _ in range(5):
            ours = checkpoint(step, with_layer, ours, use_reentrant=mode == "reentrant")
    for _ in range(5):
        expected = step(brute_force, expected)
    ours.sin().sum().backward()
    torch.testing.assert_close(start.grad, torch.autograd.grad(expected.sin().sum(), start)[0])
    assert layer.searches >= 2


@pytest.mark.parametrize("max_pairs", [None, 9, 4000])
def test_a_compiled_call_has_the_same_order(max_pairs):
    layer, positions, cell = (
        NeighborList(1.2, skin=0.3, max_pairs=max_pairs, on_overflow="nan"),
        rand(9, 3),
        torch.eye(3),
    )
    compiled = torch.compile(layer, backend="eager", fullgraph=True)(positions, cell)
    for _ in range(2):  # only the second call filters the candidates
        assert_same(compiled, layer(positions, cell))


def test_a_skin_from_inference_mode_serves_training(device):
    layer, positions = NeighborList(0.3, skin=0.1), rand(200, 3, device=device)
    cell = torch.eye(3, device=device)
    with torch.inference_mode():
        layer(positions.clone(), cell.clone())
    result = layer(positions.requires_grad_(), cell)
    check_neighbors(result.edge_index, positions, 0.3, box=[1, 1, 1])
    assert result.distances.requires_grad and layer.searches == 1


def test_threads_and_copies_do_not_share_scratch_memory():
    layer, frames = NeighborList(0.1, skin=0.05), [rand(2000, 3) + 0.01 * rand(2000, 3, seed=s) for s in range(1, 13)]
    layer(frames[0])
    layers = itertools.cycle([layer, layer, copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda layer, frame: layer(frame), layers, frames))
    for frame, result in zip(frames, results, strict=True):
        check_neighbors(result.edge_index, frame, 0.1)
        torch.testing.assert_close(result.vectors, frame[result.edge_index[1]] - frame[result.edge_index[0]])


def test_an_atom_that_jumps_too_far_is_refused():
    layer, positions, cell = NeighborList(0.3, skin=0.1), rand(50, 3, dtype=torch.float64), torch.eye(3).double()
    layer(positions, cell)
    positions[7, 0] += 2**33
    with pytest.raises(ValueError, match="positions must lie within"):
        layer(positions, cell)


@pytest.mark.parametrize("scale, message", [(0.0, "singular"), (torch.nan, "must be finite")])
def test_a_cell_that_goes_bad_is_refused(scale, message):
    layer, positions, cell = NeighborList(0.3, skin=0.1), rand(50, 3), torch.eye(3)
    layer(positions, cell)
    with pytest.raises(ValueError, match=message):
        layer(positions, cell * torch.tensor([1, 1, scale])[:, None])
    check_neighbors(layer(positions, cell).edge_index, positions, 0.3, box=[1, 1, 1])


def test_a_system_that_outgrows_its_skin_and_shrinks_again(monkeypatch):
    monkeypatch.setattr("gpulab.layers.search.devices.CpuPath.skin_pairs", 3000)
    layer, start, kept = NeighborList(0.2, skin=0.1), rand(300, 3), []
    for scale in (1.0, 0.99, 0.9, 0.88, 0.9, 0.99, 1.0):
        result = layer(scale * start)
        check_neighbors(result.edge_index, scale * start, 0.2)
        assert_same(result, NeighborList(0.2, skin=0.1)(scale * start))
        kept.append(layer._candidates is not None)
    assert kept == [True, True, False, False, False, True, True] and layer.searches == 5


def test_an_overflow_in_a_step_within_the_skin_is_an_error():
    layer, line = NeighborList(1.0, skin=0.5, max_pairs=3), torch.tensor([[0.0, 0, 0], [1, 0, 0], [2, 0, 0]])
    assert layer(1.05 * line).num_pairs == 0
    with pytest.raises(ValueError, match="the 4 pairs do not fit"):
        layer(0.95 * line)
    assert layer.searches == 1
