from types import SimpleNamespace

import pytest
import torch
from scipy.spatial import KDTree

from gpulab import NeighborList
from gpulab.models import SchNet
from tests.helpers import rand


@pytest.fixture
def system(device):
    torch.manual_seed(0)
    model = SchNet(hidden=16, layers=2, radial=8, cutoff=3.0).to(device, torch.float64)
    return model, (1 + 8 * rand(40, device=device)).long(), 7 * rand(40, 3, seed=1, dtype=torch.float64, device=device)


def energy_and_forces(model, numbers, positions, **options):
    positions = positions.clone().requires_grad_()
    energy = model(numbers, positions, **options)
    return energy, -torch.autograd.grad(energy.sum(), positions)[0]


def with_scipy(positions, cell, batch):
    half = torch.from_numpy(KDTree(positions.numpy(force=True)).query_pairs(3.0, output_type="ndarray")).T.to(
        positions.device
    )
    edge_index = torch.cat([half, half.flip(0)], 1)
    return SimpleNamespace(
        edge_index=edge_index, distances=(positions[edge_index[0]] - positions[edge_index[1]]).norm(dim=1)
    )


def test_every_exact_search_gives_the_same_physics(system):
    model, *atoms = system
    results = []
    for model.neighbors in (
        with_scipy,
        NeighborList(3.0),
        NeighborList(3.0, skin=1),
        NeighborList(3.0, max_pairs=900),
        NeighborList(4.0),
    ):
        results.append(energy_and_forces(model, *atoms))
        torch.testing.assert_close(results[-1], results[0])
    assert results[0][1].abs().max() > 1e-4
    model.neighbors = NeighborList(3.0, max_pairs=10)
    assert model(*atoms, batch=torch.arange(40, device=atoms[0].device) % 2).isnan().all()
    shorter = [model(*atoms) for model.neighbors in (NeighborList(2.0), NeighborList(2.0, max_pairs=900))]
    torch.testing.assert_close(*shorter)


def test_rotation_translation_and_relabelling(system):
    model, numbers, positions = system
    turn, order = torch.linalg.qr(rand(3, 3).to(positions)).Q, rand(40, seed=3).argsort()
    energy, forces = energy_and_forces(model, numbers, positions)
    torch.testing.assert_close(
        energy_and_forces(model, numbers[order], positions[order] @ turn + 11), (energy, forces[order] @ turn)
    )


def test_batches_are_separate_and_a_doubled_cell_doubles_the_energy(system):
    model, numbers, positions = system
    batch, cell = torch.arange(40, device=positions.device) % 2, 5 * torch.eye(3).to(positions)
    torch.testing.assert_close(
        model(numbers, positions, batch), torch.cat([model(numbers[b::2], positions[b::2]) for b in (0, 1)])
    )
    doubled = model(
        numbers.repeat(2),
        torch.cat([positions, positions + cell[0]]),
        cell=cell * torch.tensor([[2], [1], [1]]).to(cell),
    )
    torch.testing.assert_close(doubled, 2 * model(numbers, positions, cell=cell))


def test_energy_and_force_are_continuous_at_the_cutoff(system):
    model, numbers, positions = system
    inside, outside = (
        energy_and_forces(model, numbers[:2], positions.new_tensor([[0, 0, 0], [x, 0, 0]]))
        for x in (3 - 1e-7, 3 + 1e-7)
    )
    torch.testing.assert_close(inside, outside)


def test_an_unknown_element_is_named():
    with pytest.raises(ValueError, match="atomic_numbers.*200"):
        SchNet()(torch.tensor([200]), torch.zeros(1, 3))
