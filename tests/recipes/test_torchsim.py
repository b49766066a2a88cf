"""TorchSim is written in Python 3.12. On 3.11, only the tests that call the recipe directly run, against ASE."""

import importlib
import sys

import numpy as np
import pytest
import torch
from ase.neighborlist import neighbor_list as ase_neighbor_list

from tests.recipes.page import SHORT, error, recipe
from tests.recipes.structures import CUTOFF, sorted_rows, structures

DTYPES = [torch.float32, torch.float64]


@pytest.fixture(scope="module", params=[{}, SHORT], ids=["package", "short file"])
def gpulab_nl(request):
    return recipe("TorchSim", request.param).gpulab_nl


def as_arguments(systems, dtype=torch.float64, device="cpu"):
    def stacked(arrays):
        return torch.tensor(np.concatenate(arrays), device=device)

    return {
        "positions": stacked([system.positions for system in systems]).to(dtype),
        "cell": stacked([system.cell.array[None] for system in systems]).to(dtype),
        "pbc": stacked([system.pbc[None] for system in systems]),
        "cutoff": CUTOFF,
        "system_idx": stacked([np.full(len(system), number) for number, system in enumerate(systems)]),
    }


def assert_as_in_ase(found, systems, self_interaction=False):
    expected, first = [], 0
    for number, system in enumerate(systems):
        i, j, shifts = ase_neighbor_list("ijS", system, CUTOFF, self_interaction=self_interaction)
        expected += np.c_[first + i, first + j, shifts, np.full(len(i), number)].tolist()
        first += len(system)
    edge_index, system_of_pair, shifts = found
    assert sorted_rows(edge_index, torch.cat([shifts, system_of_pair[:, None]], 1)) == sorted(expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("self_interaction", [False, True])
def test_a_mixed_batch(gpulab_nl, device, dtype, self_interaction):
    systems = structures().values()
    found = gpulab_nl(**as_arguments(systems, dtype, device), self_interaction=self_interaction)
    assert [part.dtype for part in found] == [torch.int64, torch.int64, dtype]
    assert {part.device.type for part in found} == {device.type}
    assert_as_in_ase(found, systems, self_interaction)


@pytest.mark.parametrize("name", structures())
def test_one_system(gpulab_nl, name):
    systems = [structures()[name]]
    assert_as_in_ase(gpulab_nl(*as_arguments(systems).values()), systems)


@pytest.mark.parametrize("pbc_form", ["flat", "shared"])
@pytest.mark.parametrize("cell_form", ["flat", "shared"])
def test_the_shapes_and_the_tensor_cutoff_of_version_0_6(gpulab_nl, cell_form, pbc_form):
    systems = 3 * [structures()["slab with hardly any vacuum"]]
    arguments = as_arguments(systems) | {"cutoff": torch.tensor(CUTOFF)}
    for name, form in (("cell", cell_form), ("pbc", pbc_form)):
        arguments[name] = arguments[name].flatten(0, 1) if form == "flat" else arguments[name][0]
    assert_as_in_ase(gpulab_nl(**arguments), systems)


@pytest.fixture(scope="module")
def torch_sim(peers):
    if sys.version_info < (3, 12) or torch.__version__ < "2.13":
        pytest.skip("TorchSim needs Python 3.12 and torch 2.13")
    return importlib.import_module("torch_sim")


def lennard_jones(dtype, **search):
    from torch_sim.models.lennard_jones import LennardJonesModel

    return LennardJonesModel(1.0, 1.0, torch.device("cpu"), dtype, cutoff=CUTOFF, compute_stress=True, **search)


def as_state(torch_sim, dtype):
    return torch_sim.initialize_state(list(structures().values()), torch.device("cpu"), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_energy_forces_and_stress(torch_sim, gpulab_nl, dtype):
    state = as_state(torch_sim, dtype)
    ours, theirs = lennard_jones(dtype, neighbor_list_fn=gpulab_nl)(state), lennard_jones(dtype)(state)
    for key in ("energy", "forces", "stress"):
        assert error(ours[key], theirs[key]) < 100 * torch.finfo(dtype).eps


def test_dynamics(torch_sim, gpulab_nl):
    def final_momenta(**search):
        model, start = lennard_jones(torch.float64, **search), as_state(torch_sim, torch.float64)
        start.rng = 0
        end = torch_sim.integrate(
            start, model, integrator=torch_sim.Integrator.nve, n_steps=20, temperature=3000, timestep=0.001
        )
        return end.momenta

    assert error(final_momenta(neighbor_list_fn=gpulab_nl), final_momenta()) < 1e-10
