"""What other models need of the neighbor list: self loops, harmless padding, and flags as their data has them."""

import ase
import numpy as np
import pytest
import torch
from ase.neighborlist import neighbor_list as ase_neighbor_list
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from gpulab import NeighborList, neighbor_list
from tests.helpers import rand


def rows(result):
    return sorted(torch.cat([result.edge_index.T, result.shifts], 1)[: result.num_pairs].tolist())


def ases_rows(positions, cutoff, cell=None, pbc=True, loop=False, half=False):
    """ASE's bins are at least 3 wide, so it is slow on a small system. Scaling by 16 rounds nothing."""
    periodic = {} if cell is None else {"cell": 16 * cell.numpy(force=True), "pbc": pbc}
    atoms = ase.Atoms(positions=16 * positions.numpy(force=True), **periodic)
    found = np.column_stack(ase_neighbor_list("ijS", atoms, 16 * cutoff, self_interaction=loop)).tolist()
    return sorted([i, j, *shift] for i, j, *shift in found if not half or (j - i, *shift) >= (0, 0, 0, 0))


@given(
    size=st.sampled_from([1, 2, 30, 101, 250]),
    side=st.sampled_from([None, 0.8, 4.0]),
    half=st.booleans(),
    options=st.sampled_from([{}, {"skin": 0.3}, {"max_pairs": 6000, "pad_index": 0}]),
    seed=st.integers(0, 10**6),
)
def test_self_loops_agree_with_ase(device, size, side, half, options, seed):
    size = min(size, 20) if side == 0.8 else size
    positions = 5 * rand(size, 3, seed=seed, dtype=torch.float64, device=device)
    cell = side and side * torch.eye(3, dtype=torch.float64, device=device)
    layer = NeighborList(1.0, loop=True, half=half, **options)
    for _ in range(2 if layer.skin else 1):  # only the second call filters a skin's candidates
        result = layer(positions, cell)
    assert rows(result) == ases_rows(positions, 1.0, cell, loop=True, half=half)
    assert (result.edge_index[0, : result.num_pairs].diff() >= 0).all()


@pytest.mark.parametrize("size", [40, 400])
@pytest.mark.parametrize("pad_index", [0, 400])
def test_padding_names_an_index_and_has_no_gradient(every_build, size, pad_index):
    positions, options = rand(size, 3, device=every_build).requires_grad_(), {"loop": True, "pad_index": pad_index}
    expected = ases_rows(positions, 0.2, loop=True)
    count = len(expected)
    result = neighbor_list(positions, 0.2, max_pairs=count + 7, **options)
    assert rows(result) == expected and (result.edge_index[:, count:] == pad_index).all()
    assert (result.vectors[count:].cpu() == torch.tensor([0.2, 0, 0])).all()
    assert (result.distances[count:] == 0.2).all() and not result.shifts[count:].any()
    unused = (result.vectors[count:].sum() + result.distances[count:].sum()) * torch.nan
    assert not torch.autograd.grad(unused, positions)[0].any()

    cut = neighbor_list(positions, 0.2, max_pairs=count - 1, on_overflow="nan", **options)
    assert cut.num_pairs == count and (cut.edge_index == pad_index).all()
    assert cut.distances.isnan().all() and cut.vectors.isnan().all()
    assert torch.autograd.grad(cut.distances.sum(), positions)[0].isnan().all()


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor])
@pytest.mark.parametrize("flags", [[1, 0, 1], [0, 0, 0], [[1, 1, 0]]])
def test_pbc_as_zeros_and_ones(device, form, flags):
    positions, cell = rand(30, 3, device=device), torch.eye(3, device=device)
    expected = ases_rows(positions, 0.4, cell, np.ravel(flags).astype(bool))
    assert rows(neighbor_list(positions, 0.4, cell=cell, pbc=form(flags))) == expected


@pytest.mark.parametrize("flag", [0, 1, np.int64(1), torch.tensor(0)])
def test_pbc_as_one_number(flag):
    positions, cell = rand(30, 3), torch.eye(3)
    assert rows(neighbor_list(positions, 0.4, cell=cell, pbc=flag)) == ases_rows(positions, 0.4, cell, bool(flag))


class SixtyFourEach(torch.nn.Module):
    def forward(self, positions, cell, pbc, batch):
        count = positions.shape[0]
        options = {"max_pairs": 64 * count, "pad_index": count, "loop": True}
        return tuple(neighbor_list(positions, 0.3, cell=cell, pbc=pbc, batch=batch, **options))


def crystals(atoms, systems):
    pbc = torch.ones(systems, 3, dtype=torch.int64)
    return rand(atoms, 3), torch.eye(3).repeat(systems, 1, 1), pbc, torch.zeros(atoms, dtype=torch.int64)


def exported(model, example, strict):
    atoms, systems = {0: torch.export.Dim("atoms")}, {0: torch.export.Dim("systems")}
    return torch.export.export(model, example, dynamic_shapes=(atoms, systems, systems, atoms), strict=strict).module()


@pytest.mark.parametrize(
    "trace",
    [
        lambda model, example: exported(model, example, strict=False),
        lambda model, example: exported(model, example, strict=True),
        lambda model, example: make_fx(model, tracing_mode="symbolic")(*example),
    ],
    ids=["export", "strict export", "make_fx"],
)
def test_sizes_stay_symbolic(trace):
    traced = trace(SixtyFourEach(), crystals(20, 4))
    for atoms, systems in ((7, 2), (150, 5)):
        positions, cells, *_ = inputs = crystals(atoms, systems)
        edge_index, shifts, _, _, count = traced(*inputs)
        assert edge_index.shape == (2, 64 * atoms) and (edge_index[:, count:] == atoms).all()
        found = sorted(torch.cat([edge_index.T, shifts], 1)[:count].tolist())
        assert found == ases_rows(positions, 0.3, cells[0], loop=True)


def test_a_symbolic_size_is_checked_when_it_is_known():
    def search(positions):
        return neighbor_list(positions, 0.3, max_pairs=positions.shape[0] - 10).distances

    with pytest.raises(ValueError, match="max_pairs must be from 1 .* got 0"):
        make_fx(search, tracing_mode="symbolic")(rand(20, 3))(rand(10, 3))
