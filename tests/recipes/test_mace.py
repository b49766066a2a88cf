import numpy as np
import pytest
import torch
from ase.build import bulk, fcc111, molecule

from tests.recipes.page import error, recipe, with_each_file

CUTOFF, ELEMENTS, HEADS = 4.0, [1, 8, 14, 29], ["first", "second"]


@pytest.fixture(scope="module", autouse=True)
def in_float64():
    """MACE takes its precision from this default."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(scope="module")
def model(peers):
    from mace import modules

    # isort: split
    from e3nn import o3  # loads only after MACE has changed a setting of torch.load

    torch.manual_seed(0)
    return modules.ScaleShiftMACE(
        r_max=CUTOFF,
        num_bessel=4,
        num_polynomial_cutoff=5,
        max_ell=1,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        num_interactions=2,
        num_elements=len(ELEMENTS),
        hidden_irreps=o3.Irreps("4x0e + 4x1o"),
        MLP_irreps=o3.Irreps("4x0e"),
        atomic_energies=np.zeros((len(HEADS), len(ELEMENTS))),
        avg_num_neighbors=8.0,
        atomic_numbers=ELEMENTS,
        correlation=2,
        gate=torch.nn.functional.silu,
        radial_MLP=[8],
        heads=HEADS,
        atomic_inter_scale=[1.0, 1.0],
        atomic_inter_shift=[0.0, 0.0],
    )


def structures():
    """A crystal whose cell is smaller than the cutoff, a slab with hardly any vacuum, and two molecules."""
    systems = [bulk("Si"), fcc111("Cu", (2, 1, 2), vacuum=0.5), molecule("H2O"), molecule("H2O2", vacuum=1)]
    for system in systems:
        system.rattle(0.1)
    return systems


def as_tensors(systems):
    return (
        torch.tensor(np.concatenate([system.numbers for system in systems])),
        torch.tensor(np.concatenate([system.positions for system in systems])),
        torch.tensor(np.stack([system.cell.array for system in systems])),
        torch.tensor(np.stack([system.pbc for system in systems])),
        torch.repeat_interleave(torch.tensor([len(system) for system in systems])),
    )


def with_their_search(model, systems, head=0):
    from mace.data import AtomicData, config_from_atoms
    from mace.tools import AtomicNumberTable
    from mace.tools.torch_geometric import Batch

    configs = [config_from_atoms(system, head_name=HEADS[head]) for system in systems]
    graphs = [AtomicData.from_config(config, AtomicNumberTable(ELEMENTS), CUTOFF, HEADS) for config in configs]
    results = model(Batch.from_data_list(graphs).to_dict(), training=True, compute_stress=True)
    return results["energy"], results["forces"], results["stress"]


@with_each_file
@pytest.mark.parametrize("head", [0, 1])
@pytest.mark.parametrize("max_pairs", [None, 300])
@pytest.mark.parametrize("order", [1, -1])
def test_energy_forces_and_stress(model, max_pairs, order, head, file):
    systems = structures()[::order]
    ours = recipe("MACE", file).MaceWithSearch(model, max_pairs, head).eval()(*as_tensors(systems))
    for actual, expected in zip(ours, with_their_search(model, systems, head), strict=True):
        assert error(actual, expected) < 1e-10


@with_each_file
def test_training_through_a_padded_list(model, file):
    def gradient(results):
        loss = sum(result.square().sum() for result in results)
        slopes = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        return torch.cat([slope.flatten() for slope in slopes])

    ours = recipe("MACE", file).MaceWithSearch(model, 300)(*as_tensors(structures()))
    assert error(gradient(ours), gradient(with_their_search(model, structures()))) < 1e-10


def test_clamped_indices_would_give_nan_forces_and_a_wrong_stress(model):
    clamped = recipe("MACE", {"pad_index=dummy": "pad_index=0"}).MaceWithSearch(model, 300)
    _, forces, stress = clamped(*as_tensors(structures()))
    assert forces.isnan().any() and 0.01 < error(stress, with_their_search(model, structures())[2]) < torch.inf


@with_each_file
@pytest.mark.parametrize(
    "system, max_pairs, message",
    [(bulk("Si"), 10, "pairs do not fit"), (bulk("Fe"), None, "elements"), (fcc111("Cu", (1, 1, 2)), None, "volume")],
)
def test_refusals(model, system, max_pairs, message, file):
    with pytest.raises((ValueError, RuntimeError), match=message):
        recipe("MACE", file).MaceWithSearch(model, max_pairs)(*as_tensors([system]))
