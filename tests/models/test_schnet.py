import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from ase.neighborlist import primitive_neighbor_list
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree
from torch.utils._python_dispatch import TorchDispatchMode

from gpulab import NeighborList, neighbor_list
from gpulab.models import SchNet, schnet
from gpulab.workbook import check_close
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


MISFITS = [{"cutoff": 2.0}, {"cutoff": 3.0, "half": True}, {"cutoff": 3.0, "loop": True}]
WRAPPERS = {
    "module": lambda options: NeighborList(**options),
    "partial": lambda options: partial(neighbor_list, **options),
    "function": lambda options: lambda positions, **system: neighbor_list(positions, **options, **system),
}
SYSTEMS = {
    "three atoms": lambda: (torch.tensor([[0.0, 0, 0], [1, 0, 0], [2.5, 0, 0]]), {}),
    "a crystal of one atom": lambda: (torch.zeros(1, 3), {"cell": 2.5 * torch.eye(3)}),
    "unwrapped": lambda: (6 * (rand(60, 3) + (7 * rand(60, 3, seed=1)).floor()), {"cell": 6 * torch.eye(3)}),
    "two slabs": lambda: (
        6 * rand(200, 3),
        {"batch": torch.arange(200) % 2, "cell": 6 * torch.eye(3).repeat(2, 1, 1), "pbc": [[1, 1, 0], [0, 1, 1]]},
    ),
}


@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_list_that_does_not_fit_is_refused_and_one_that_does_is_not(wrapper, name):
    model, (positions, system) = SchNet(8, 2, 4, 3.0), SYSTEMS[name]()
    numbers = torch.ones(len(positions), dtype=torch.int64)
    expected = model(numbers, positions, **system)
    for options in ({"cutoff": 3.0}, {"cutoff": 4.0, "max_pairs": 30_000}):
        model.neighbors = WRAPPERS[wrapper](options)
        torch.testing.assert_close(model(numbers, positions, **system), expected)
    for options in MISFITS:
        model.neighbors = WRAPPERS[wrapper](options)
        with pytest.raises(ValueError, match="every pair within its cutoff, in both directions and without self loops"):
            model(numbers, positions, **system)


@pytest.mark.parametrize(
    "wrap", [lambda model: torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"), torch.func.grad]
)
def test_a_function_is_checked_where_its_pairs_cannot_be_read(wrap):
    def energy_with(**options):
        model = SchNet(8, 1, 4, 3.0, WRAPPERS["function"]({"max_pairs": 9, **options}))
        return wrap(lambda positions: model(torch.ones(3, dtype=torch.int64), positions, cell=cell).sum())(positions)

    positions, cell = SYSTEMS["three atoms"]()[0], 9 * torch.eye(3)
    assert energy_with(cutoff=3.0).isfinite().all()
    with pytest.raises(RuntimeError, match="some are missing"):
        energy_with(cutoff=2.0)


def altered(change):
    def search(positions, **system):
        pairs = neighbor_list(positions, 3.0, **system)
        edge_index, distances = change(pairs.edge_index, pairs.distances)
        return SimpleNamespace(edge_index=edge_index, distances=distances)

    return search


@pytest.mark.parametrize("name", SYSTEMS)
@pytest.mark.parametrize(
    "change, fault",
    [
        (lambda edges, distances: (edges.repeat(1, 2), distances.repeat(2)), "too many"),
        (lambda edges, distances: (edges, distances / 10), "too many|Check their unit"),
        (lambda edges, distances: (edges, distances**2), "missing or too long"),
        (lambda edges, distances: (edges, distances[:, None]), r"distances as \(E,\), got"),
    ],
    ids=["twice", "nanometers", "squared", "a column"],
)
def test_extra_pairs_and_wrong_distances_are_refused(change, fault, name):
    positions, system = SYSTEMS[name]()
    with pytest.raises(ValueError, match=fault):
        SchNet(8, 1, 4, 3.0, altered(change))(torch.ones(len(positions), dtype=torch.int64), positions, **system)


@pytest.mark.parametrize("forgotten", ["batch", "pbc"])
def test_a_search_that_forgets_an_argument_is_refused(forgotten):
    def search(positions, cell, **rest):
        return neighbor_list(positions, 3.0, cell=cell, **rest | {forgotten: None})

    model, numbers = SchNet(8, 1, 4, 3.0, search), torch.ones(60, dtype=torch.int64)
    with pytest.raises(ValueError, match="too many"):
        model(numbers, 6 * rand(60, 3), torch.arange(60) % 2, 6 * torch.eye(3), (True, True, False))


def test_a_pair_that_lacks_one_direction_is_found_at_any_atom_of_a_large_system():
    def without_one(edges, distances):
        kept = torch.arange(len(distances)) != 1001
        return edges[:, kept], distances[kept]

    chain = 2 * torch.arange(3000.0)[:, None] * torch.eye(3)[0]
    with pytest.raises(ValueError, match="some are missing"):
        SchNet(8, 1, 4, 3.0, altered(without_one))(torch.ones(3000, dtype=torch.int64), chain)


def test_a_cutoff_that_is_two_percent_short_is_refused():
    model = SchNet(8, 1, 4, 3.0, WRAPPERS["function"]({"cutoff": 2.94}))
    with pytest.raises(ValueError, match="some are missing"):
        model(torch.ones(100, dtype=torch.int64), 6 * rand(100, 3))


def test_a_search_that_returns_a_tuple_is_told_what_to_return():
    model = SchNet(8, 1, 4, 3.0, lambda positions, **_: tuple(neighbor_list(positions, 3.0)))
    with pytest.raises(TypeError, match="an object with the tensors edge_index and distances"):
        model(torch.ones(4, dtype=torch.int64), rand(4, 3))


def test_a_search_in_bfloat16_is_not_refused():
    model = SchNet(8, 1, 4, 3.0, altered(lambda edges, distances: (edges, distances.bfloat16())))
    assert model(torch.ones(200, dtype=torch.int64), 8 * rand(200, 3)).isfinite()


def test_torch_func_by_the_weights_takes_positions_that_require_grad():
    model, atoms = SchNet(8, 1, 4, 3.0), (torch.ones(4, dtype=torch.int64), rand(4, 3).requires_grad_())
    weights = dict(model.named_parameters())
    gradients = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, atoms).sum())(weights)
    torch.testing.assert_close(tuple(gradients.values()), torch.autograd.grad(model(*atoms), list(weights.values())))


def test_a_cap_is_found_in_one_dense_molecule_among_lone_atoms():
    def capped(positions, cell, batch):
        pairs = with_scipy(positions, cell, batch)
        i = pairs.edge_index[0]
        kept = (i[:, None] == i).tril().sum(1) <= 32
        return SimpleNamespace(edge_index=pairs.edge_index[:, kept], distances=pairs.distances[kept])

    positions = 10 * torch.arange(300.0)[:, None].repeat(1, 3)
    positions[5:7], positions[20:60] = 50 + rand(2, 3), 200 + rand(40, 3)
    with pytest.raises(ValueError, match="some are missing"):
        SchNet(8, 1, 4, 3.0, capped)(torch.ones(300, dtype=torch.int64), positions)


@given(
    seed=st.integers(0, 10**6), atoms=st.integers(1, 30), pbc=st.tuples(*[st.booleans()] * 3), width=st.floats(1.5, 9)
)
def test_an_exact_search_is_never_refused(seed, atoms, pbc, width):
    cell = width * (torch.eye(3) + 0.8 * (rand(3, 3, seed=seed) - 0.5))
    positions, numbers = (9 * rand(atoms, 3, seed=seed + 1) - 4) @ cell, torch.ones(atoms, dtype=torch.int64)

    def with_ase(positions, cell, batch, pbc):
        i, j, distances = map(
            torch.from_numpy, primitive_neighbor_list("ijd", pbc, cell.numpy(), positions.numpy(), 3.0)
        )
        return SimpleNamespace(edge_index=torch.stack([i, j]), distances=distances.float())

    model = SchNet(8, 1, 4, 3.0)
    energies = [model(numbers, positions, None, cell, pbc) for model.neighbors in (model.neighbors, with_ase)]
    torch.testing.assert_close(*energies, rtol=1e-4, atol=1e-4)


def test_one_missing_pair_in_a_small_batch_is_found():
    positions = SYSTEMS["three atoms"]()[0].repeat(10, 1) / 2
    positions[5, 0] = 2.5
    model = SchNet(8, 1, 4, 3.0, WRAPPERS["function"]({"cutoff": 2.2}))
    with pytest.raises(ValueError, match="some are missing"):
        model(torch.ones(30, dtype=torch.int64), positions, torch.arange(30) // 3)


def test_distances_without_a_gradient_are_refused_where_there_could_be_forces():
    model = SchNet(8, 1, 4, 3.0, lambda positions, cell, batch: with_scipy(positions.detach(), cell, batch))
    numbers, positions = torch.ones(4, dtype=torch.int64), rand(4, 3)
    assert model(numbers, positions).isfinite()
    with pytest.raises(ValueError, match="every force would be zero"):
        model(numbers, positions.requires_grad_())
    with torch.no_grad():
        assert model(numbers, positions).isfinite()


def test_a_partial_may_have_its_own_pbc_or_its_own_unit():
    def in_nanometers(positions, cutoff, **system):
        return neighbor_list(positions, 10 * cutoff, **system)

    model, numbers, positions = SchNet(8, 1, 4, 3.0), torch.ones(30, dtype=torch.int64), 6 * rand(30, 3)
    for search, pbc in (
        (partial(neighbor_list, cutoff=3.0, pbc=False), False),
        (partial(in_nanometers, cutoff=0.3), True),
    ):
        (other := copy.deepcopy(model)).neighbors = search
        cell = 6 * torch.eye(3)
        torch.testing.assert_close(other(numbers, positions, cell=cell), model(numbers, positions, cell=cell, pbc=pbc))


def test_a_misfit_is_refused_when_the_model_is_built_and_when_its_cutoff_grows():
    for options in MISFITS:
        with pytest.raises(ValueError, match="every pair within its cutoff"):
            SchNet(8, 1, 4, 3.0, NeighborList(**options))
    model = SchNet(8, 1, 4, 3.0)
    model.cutoff = 4.0
    with pytest.raises(ValueError, match=r"Set neighbors to NeighborList\(4.0\)"):
        model(torch.ones(3, dtype=torch.int64), rand(3, 3))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("example", [9, 0])
@pytest.mark.parametrize("periodic", [None, "cells", "flags"])
def test_a_trace_takes_any_number_of_systems(periodic, example):
    def inputs(atoms, systems):
        cell, pbc = 4 * torch.eye(3), torch.ones(systems, 3, dtype=torch.bool)
        rest = {None: (), "cells": (cell.repeat(systems, 1, 1),), "flags": (cell, pbc)}[periodic]
        return torch.ones(atoms, dtype=torch.int64), 3 * rand(atoms, 3), torch.arange(atoms) % systems, *rest

    model = SchNet(8, 2, 4, 3.0)
    traced = torch.jit.trace(model, inputs(example, 3))
    for systems in (1, 5):
        numbers, positions, _, *rest = arguments = inputs(20, systems)
        cell = 4 * torch.eye(3) if rest else None
        alone = [model(numbers[b::systems], positions[b::systems], cell=cell) for b in range(systems)]
        torch.testing.assert_close(traced(*arguments), torch.cat(alone))


def test_slips_in_a_call_are_named():
    model, numbers, positions = SchNet(8, 1, 4, 3.0), torch.ones(4, dtype=torch.int64), rand(4, 3)
    with pytest.raises(TypeError, match="positions must be a torch.Tensor, got ndarray"):
        model(numbers, positions.numpy())
    with pytest.raises(ValueError, match="batch names system 3, but batch_size is 2"):
        model(numbers, positions, torch.arange(4), batch_size=2)
    with pytest.raises(ValueError, match="batch_size=2 needs batch"):
        model(numbers, positions, batch_size=2)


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
    model.neighbors = NeighborList(3.0, max_pairs=10, on_overflow="nan")
    assert model(*atoms, batch=torch.arange(40, device=atoms[0].device) % 2).isnan().all()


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


@pytest.mark.parametrize("pad_index", [0, 17, 39, 40, 1000])
@pytest.mark.parametrize("wrapper", ["module", "function"])
def test_padding_has_no_effect_whatever_it_names(system, wrapper, pad_index):
    model, *atoms = system
    options = {"cutoff": 3.0, "pad_index": pad_index, "on_overflow": "nan"}
    padded = WRAPPERS[wrapper](options | {"max_pairs": 900})
    torch.testing.assert_close(*[energy_and_forces(model, *atoms) for model.neighbors in (with_scipy, padded)])
    assert model(atoms[0][:0], atoms[1][:0]).tolist() == [0]
    model.neighbors = WRAPPERS[wrapper](options | {"max_pairs": 10})
    assert all(result.isnan().all() for result in energy_and_forces(model, *atoms))


def test_a_crystal_a_slab_and_a_molecule_in_one_batch(system):
    """An open axis equals a periodic one with a vacuum."""
    model, numbers, positions = system
    batch = torch.arange(40, device=positions.device) % 3
    pbc = torch.tensor([[True, True, True], [True, True, False], [False, False, False]], device=positions.device)
    cell, with_vacuum = (torch.diag_embed(torch.where(pbc, 7, length)).to(positions) for length in (0, 100))
    expected = energy_and_forces(model, numbers, positions, batch=batch, cell=with_vacuum)
    torch.testing.assert_close(energy_and_forces(model, numbers, positions, batch=batch, cell=cell, pbc=pbc), expected)
    slab = model(numbers[1::3], positions[1::3], cell=cell[0], pbc=(1, 1, 0))
    torch.testing.assert_close(slab, expected[0][1:2])
    assert model(numbers, positions, 0 * batch, cell[0], pbc).shape == (3,)


def test_pbc_reaches_a_search_only_when_it_is_given(system):
    model, *atoms = system
    seen = []
    model.neighbors = lambda positions, **options: seen.append(options) or with_scipy(positions, None, None)
    model(*atoms), model(*atoms, pbc=False)
    assert seen == [{"cell": None, "batch": None}, {"cell": None, "batch": None, "pbc": False}]


@pytest.mark.parametrize("half_positions", [False, True])
@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 0.03), (torch.float16, 0.005)])
@pytest.mark.slow
def test_half_precision_sums_over_atoms_and_neighbors(device, monkeypatch, dtype, tolerance, half_positions):
    monkeypatch.setattr(schnet, "PIECE_PAIRS", 200)
    model = SchNet(hidden=16, layers=1, radial=8, cutoff=3.0).to(device, dtype)
    cluster, gas = 1.5 * rand(300, 3), 10 + 200 * rand(6000, 3, seed=1)
    positions = torch.cat([cluster, gas]).to(device, dtype if half_positions else torch.float32)
    numbers, batch = torch.ones(6300, dtype=torch.int64, device=device), (positions[:, 0] > 5).long()
    results = []
    for net, places in ((model, positions), (copy.deepcopy(model).double(), positions.double())):
        energies = net(numbers, places.requires_grad_(), batch)
        assert energies.dtype == places.dtype
        results.append([*energies, *torch.autograd.grad(energies.sum() / 8, [places, *net.parameters()])])
    for actual, expected in zip(*results, strict=True):
        check_close(actual, expected, tolerance)


def test_a_float32_energy_of_many_atoms_does_not_drift(device):
    model = SchNet(hidden=2, layers=1, radial=2).to(device)
    nothing = SimpleNamespace(
        edge_index=torch.zeros(2, 0, device=device).long(), distances=torch.zeros(0, device=device)
    )
    model.neighbors = lambda positions, cell, batch: nothing
    numbers, positions = torch.ones(500_000, device=device).long(), torch.zeros(500_000, 3, device=device)
    check_close(model(numbers, positions, 0 * numbers), 500_000 * model(numbers[:1], positions[:1]), 1e-5)


def test_pieces_have_the_derivatives_of_finite_differences(monkeypatch):
    monkeypatch.setattr(schnet, "PIECE_PAIRS", 7)
    model, numbers = SchNet(hidden=4, layers=2, radial=4, cutoff=3.0).double(), torch.arange(5)

    def energy(positions, weight):
        return 1000 * torch.func.functional_call(model, {"interactions.0.project.weight": weight}, (numbers, positions))

    inputs = [(2 * rand(*shape, dtype=torch.float64)).requires_grad_() for shape in ((5, 3), (4, 4))]
    assert torch.autograd.gradcheck(energy, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(energy, inputs, check_batched_grad=True)


class CountNewValues(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and op._schema.returns[0].alias_info is None:
            self.values += result.numel()
        return result


@pytest.mark.parametrize("on_forces", [False, True])
def test_the_backward_pass_makes_values_in_proportion_to_the_atoms(monkeypatch, on_forces):
    monkeypatch.setattr(schnet, "PIECE_PAIRS", 32)
    model, counts = SchNet(hidden=16, layers=1, radial=4, cutoff=1.5), []
    for atoms in (100, 1000):
        chain = (torch.arange(atoms)[:, None] * torch.eye(3)[0]).requires_grad_()
        loss = model(torch.ones(atoms, dtype=torch.int64), chain).sum()
        if on_forces:
            loss = torch.autograd.grad(loss, chain, create_graph=True)[0].square().sum()
        with CountNewValues() as count:
            loss.backward()
        counts.append(count.values)
    assert counts[1] < 10.2 * counts[0]
