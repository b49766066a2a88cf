"""The short neighbor list meets the same oracles as the layer, within the limits that it states."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulab.short.neighbor_list import neighbor_list
from gpulab.workbook import check_neighbors, check_periodic_neighbors, read_structure
from tests.helpers import on_side_stream, rand, real_data
from tests.layers.neighbor_list import test_neighbor_list


@pytest.mark.parametrize("case", sorted(test_neighbor_list.CASES))
def test_the_neighbor_lists_known_traps(case, every_build):
    x, cutoff, diagonal, options, expected = test_neighbor_list.CASES[case]
    positions = torch.tensor([[value, 0, 0] for value in x], device=every_build).float().view(-1, 3)
    cell = diagonal and torch.tensor(diagonal, device=every_build).float().diag()
    batch = torch.tensor(options["batch"], device=every_build) if "batch" in options else None
    result = neighbor_list(positions, cutoff, cell=cell, pbc=options.get("pbc"), batch=batch)
    assert test_neighbor_list.rows(result) == expected and result.num_pairs == len(expected)
    assert [field.dtype for field in result] == [torch.int64, torch.int32, torch.float32, torch.float32, torch.int64]


@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 17, 200]), min_size=1, max_size=3),
    cutoff=st.sampled_from([0.5, 1.7, 3.5]),
    seed=st.integers(0, 10**6),
)
def test_the_neighbor_list_agrees_with_ase(device, sizes, cutoff, seed):
    sides = 1.5 * (torch.tensor(sizes) + 1) ** (1 / 3)
    cells = ((torch.eye(3) + 0.6 * (rand(len(sizes), 3, 3, seed=seed) - 0.5)) * sides[:, None, None]).to(device)
    pbc = rand(len(sizes), 3, seed=seed + 1) < 0.7
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))[rand(sum(sizes)).argsort()].to(device)
    positions = torch.einsum("na,nab->nb", 3 * rand(len(batch), 3, seed=seed + 2, device=device) - 1, cells[batch])
    result = neighbor_list(positions, cutoff, cell=cells, pbc=pbc, batch=batch)
    i, j = result.edge_index
    assert torch.equal(batch[i], batch[j]) and (i.diff() >= 0).all()
    test_neighbor_list.check_geometry(result, positions, cells, batch)
    for system in batch.unique().tolist():
        local, here, atoms = (batch == system).cumsum(0) - 1, batch[i] == system, positions[batch == system]
        pairs = local[result.edge_index[:, here]]
        check_periodic_neighbors(pairs, result.shifts[here], atoms, cutoff, cells[system], pbc[system])


@pytest.mark.parametrize("open_row", [0, 1e-3, 1e9, math.nan])
@pytest.mark.parametrize("pbc", [(True, True, False), (False, True, False), (False, False, False)])
def test_the_vector_of_an_open_axis_is_ignored(device, pbc, open_row):
    positions = 12 * rand(60, 3, device=device) - 6
    skewed = torch.tensor([[4, 0.5, 1], [-1.5, 2, 0.7], [0.3, 1, 5]], device=device)
    periodic = torch.tensor(pbc, device=device)[:, None]
    result = neighbor_list(positions, 3.0, cell=skewed.where(periodic, open_row), pbc=pbc)
    check_periodic_neighbors(result.edge_index, result.shifts, positions, 3.0, skewed, pbc)
    i, j = result.edge_index
    torch.testing.assert_close(result.vectors, positions[j] - positions[i] + result.shifts.float() @ skewed)


def test_a_huge_cell_rounds_no_pair_away(device):
    positions, cell = 4 * rand(400, 3, device=device) - 2, 9000 * torch.eye(3, device=device)
    result = neighbor_list(positions, 1.0, cell=cell)  # half of the atoms are wrapped to the far side
    check_neighbors(result.edge_index, positions, 1.0)
    far = neighbor_list(moved := positions + cell[0] * (positions[:, :1] < 0), 1.0, cell=cell)
    i, j = far.edge_index
    expected = moved.double()[j] - moved.double()[i] + far.shifts.double() @ cell.double()
    torch.testing.assert_close(far.vectors, expected.float())


def test_solvated_dhfr(device):
    structure = read_structure(real_data("periodic/5dfr_solv-cube_equil.pdb")).to(device)
    result = neighbor_list(structure.positions, 5.0, cell=structure.cell)
    check_neighbors(result.edge_index, structure.positions, 5.0, box=structure.cell.diag())


def test_gradients_agree_with_brute_force_in_float64(device):
    positions, cells, batch = test_neighbor_list.small_crystals(device)
    inputs = positions.requires_grad_(), cells.requires_grad_()
    shifts = torch.cartesian_prod(*[torch.arange(-4.0, 5, device=device).double()] * 3)
    distances = (positions[None, :, None] - positions[:, None, None] + (shifts @ cells)[batch, None]).norm(dim=3)
    expected = distances[(distances > 0) & (distances < 1.9) & (batch[:, None] == batch)[..., None]].cos().sum()
    energy = neighbor_list(positions.float(), 1.9, cell=cells.float(), batch=batch).distances.cos().sum()
    gradients = (torch.autograd.grad(value, inputs) for value in (energy, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


def test_side_stream(cuda):
    points = rand(3000, 3, device=cuda)
    check_neighbors(on_side_stream(lambda p: neighbor_list(p, 0.1), points).edge_index, points, 0.1)


P, C, B = rand(4, 3), torch.eye(3), torch.tensor([0, 0, 1, 1])
TILTED = torch.tensor([[9000.0, 0, 9000], [0, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"positions": P.double()}, "positions must be a torch.float32.*got.*float64"),
        ({"positions": P + 10_000}, "10,000 cutoffs"),
        ({"positions": P * math.nan}, "must be finite"),
        ({"positions": rand(10_001, 3), "cutoff": 2}, "100,010,000 pairs"),
        ({"cutoff": -1}, "cutoff must be"),
        ({"cutoff": None}, "cutoff must be"),
        ({"cell": C, "pbc": [True, False]}, "pbc must be"),
        ({"positions": P + 4000 * C[2] - 5000 * C[0], "cell": TILTED, "pbc": [True, False, False]}, "wrapped"),
        ({"cell": C[0]}, "cell must be a torch.float32"),
        ({"cell": 0 * C}, "thick"),
        ({"cell": 0.09 * C}, "thick along each periodic axis$"),
        ({"cell": 0.09 * C, "pbc": [False, True, False]}, "thick"),
        ({"cell": C[[0, 0, 2]], "pbc": [True, True, False]}, "thick"),
        ({"cell": C * C[0], "pbc": [True, True, False]}, "thick"),
        ({"cell": C * math.nan}, "cell must be finite"),
        ({"cell": 1e5 * C}, "10,000 cutoffs"),
        ({"pbc": True}, "cell=None"),
        ({"cell": C.expand(2, 3, 3)}, "batch must be"),
        ({"cell": C[None], "batch": B}, "each one's cell"),
        ({"batch": -B}, "batch must name"),
        ({"batch": B * 2**15}, "32,767"),
    ],
)
def test_the_neighbor_list_enforces_its_limits(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        neighbor_list(**{"positions": P, "cutoff": 1, **change})
