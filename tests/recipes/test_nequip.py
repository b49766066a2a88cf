"""The reference is NequIP's default back end, matscipy. Its networks need a newer e3nn than MACE allows, so the model
here is its ZBL pair potential, inside the module that gives every NequIP model its forces and stress."""

import pytest
import torch
from ase import Atoms

from tests.recipes.page import SHORT, error, recipe
from tests.recipes.structures import CUTOFF, sorted_rows, structures

TYPES = ["H", "O", "Si", "Cu"]

pytestmark = pytest.mark.filterwarnings("ignore:register_new_resolver")


@pytest.fixture(scope="module", autouse=True, params=[{}, SHORT], ids=["package", "short file"])
def registered(request, peers):
    with torch.serialization.safe_globals([slice]):  # e3nn 0.4.4 loads its constants with torch.load
        recipe("NequIP", request.param)


@pytest.fixture(params=[torch.float32, torch.float64], ids=str)
def dtype(request):
    """NequIP takes its precision from this default."""
    torch.set_default_dtype(request.param)
    yield request.param
    torch.set_default_dtype(torch.float32)


def as_data(systems):
    """One system stays without a batch, as in their data sets and their ASE calculator."""
    from nequip.data import AtomicDataDict, from_ase
    from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper

    add_types = ChemicalSpeciesToAtomTypeMapper(TYPES, {name: name for name in TYPES})
    frames = [add_types(from_ase(system)) for system in systems]
    return frames[0] if len(frames) == 1 else AtomicDataDict.batched_from_list(frames)


def with_pairs(data, device="cpu", **options):
    from nequip.data.transforms import NeighborListTransform

    return NeighborListTransform(CUTOFF, **options)({key: value.to(device) for key, value in data.items()})


def assert_as_with_their_search(data, device="cpu", **options):
    ours, theirs = with_pairs(data, device, backend="gpulab", **options), with_pairs(data, **options)
    assert {key: (value.shape, value.dtype, value.device.type) for key, value in ours.items()} == {
        key: (value.shape, value.dtype, torch.device(device).type) for key, value in theirs.items()
    }
    assert all(torch.equal(ours[key].cpu(), value) for key, value in data.items())
    no_shifts = torch.zeros(theirs["edge_index"].shape[1], 3)
    rows = [sorted_rows(found["edge_index"], found.get("edge_cell_shift", no_shifts)) for found in (ours, theirs)]
    assert rows[0] == rows[1]


@pytest.mark.parametrize("name", structures())
def test_one_system(name, dtype):
    assert_as_with_their_search(as_data([structures()[name]]))


def test_a_mixed_batch(device, dtype):
    assert_as_with_their_search(as_data(structures().values()), device)


@pytest.mark.parametrize("copies", [1, 3])
def test_data_without_a_cell(device, copies):
    data = as_data(copies * [structures()["molecule without a cell"]])
    del data["cell"]
    assert_as_with_their_search(data, device)


def test_a_cutoff_for_each_type():
    cutoffs = {"Cu": 3.0, "Si": 3.5}
    assert_as_with_their_search(as_data(structures().values()), per_edge_type_cutoff=cutoffs, type_names=TYPES)


def test_energy_forces_and_stress(dtype):
    from nequip import nn
    from nequip.nn.embedding import EdgeLengthNormalizer
    from nequip.nn.pair_potential import ZBL

    lengths = EdgeLengthNormalizer(r_max=CUTOFF, type_names=TYPES)
    zbl = ZBL(TYPES, TYPES, units="metal", irreps_in=lengths.irreps_out)
    total = nn.AtomwiseReduce("atomic_energy", "total_energy", irreps_in=zbl.irreps_out)
    model = nn.ForceStressOutput(nn.SequentialGraphNetwork({"lengths": lengths, "zbl": zbl, "total": total}))

    data = as_data([system for system in structures().values() if system.cell.rank == 3])
    ours, theirs = model(with_pairs(data, backend="gpulab")), model(with_pairs(data))
    for key in ("total_energy", "forces", "stress"):
        assert error(ours[key], theirs[key]) < 100 * torch.finfo(dtype).eps


def test_it_is_offered_for_cuda():
    """Otherwise their calculators would search on the CPU."""
    from nequip.data._nl import NEIGHBORLIST_BACKEND_OPTIONS

    assert NEIGHBORLIST_BACKEND_OPTIONS["gpulab"].supports_cuda


def test_a_periodic_axis_needs_a_cell_vector():
    data = as_data([Atoms("H", cell=[9, 9, 0], pbc=True)])
    assert with_pairs(data)["edge_cell_shift"][:, 2].max() >= 3  # their images are 1 apart
    with pytest.raises(ValueError, match="cell"):
        with_pairs(data, backend="gpulab")
    del data["cell"]
    with pytest.raises(ValueError, match="cell"):
        with_pairs(data, backend="gpulab")
