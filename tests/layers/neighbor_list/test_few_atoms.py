"""The short way for a few atoms, and the cells that it leaves to the full search."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulab import NeighborList, neighbor_list
from gpulab import workbook as wb
from gpulab.layers.neighbor_list.few_atoms import FEW_ATOMS
from tests.helpers import assert_same, rand
from tests.layers.neighbor_list.test_options import ases_rows


def rows_as_listed(result):
    return torch.cat([result.edge_index.T, result.shifts], 1).tolist()


@given(
    size=st.sampled_from([1, 2, 16, 17, 40]),
    sides=st.tuples(*[st.sampled_from([0.4, 1.1, 2.0, 2.1, 3.0, 40.0])] * 3),
    tilt=st.sampled_from([0.0, 0.5, 1.5]),
    pbc=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    spread=st.sampled_from([1.0, 12.0]),
    options=st.fixed_dictionaries({"half": st.booleans(), "loop": st.booleans()}),
    seed=st.integers(0, 10**6),
)
def test_any_cell_gives_ases_pairs_in_order(device, size, sides, tilt, pbc, spread, options, seed):
    cell = torch.tensor(sides)[:, None] * (torch.eye(3) + tilt * (rand(3, 3, seed=seed) - 0.5).triu(1))
    moves = (spread * (rand(size, 3, seed=seed + 1) - 0.5)).round() * torch.tensor(pbc)
    positions = 3 * rand(size, 3, seed=seed + 2) + moves @ cell
    result = NeighborList(1.0, skin=0.1, **options)(positions.to(device), cell.to(device), pbc)
    assert rows_as_listed(result) == ases_rows(positions.double(), 1.0, cell.double(), pbc, **options)


@pytest.mark.parametrize("side", [None, 1.5, 4.0])
def test_a_system_has_the_same_vectors_alone_and_in_a_large_batch(every_build, side):
    positions = 5 * rand(20, 3, device=every_build)
    cell = side and side * (torch.eye(3) + 0.2 * rand(3, 3)).to(every_build)
    copies = FEW_ATOMS // 20 + 1
    batch = torch.arange(20 * copies, device=every_build) // 20
    alone = neighbor_list(positions, 1.3, cell=cell)
    together = neighbor_list(positions.repeat(copies, 1), 1.3, cell=cell, batch=batch)
    order = np.lexsort(np.array(rows_as_listed(together)).T[::-1])[: alone.num_pairs].tolist()
    assert together.num_pairs == copies * alone.num_pairs
    assert_same(alone[1:4], [field[order] for field in together[1:4]])


CUBE = 3 * torch.eye(3)
CELLS = {  # a cell, how far the atoms are moved, and whether the short way serves them
    "a cube": (CUBE, 0, True),
    "a primitive cell": (1 - torch.eye(3), 0, True),
    "unwrapped atoms": (CUBE, 40, True),
    "far atoms": (CUBE, 900, False),
    "a skewed cell": (torch.tensor([[3.0, 0, 0], [30, 3, 0], [0, 0, 3]]), 0, False),
    "a thin cell": (torch.tensor([3, 3, 0.1]).diag(), 0, False),
    "a long cell": (torch.tensor([3.0, 3, 900]).diag(), 0, False),
}


@pytest.mark.parametrize("name", CELLS)
def test_which_cells_are_left_to_the_full_search(cuda_compiler, name):
    cell, move, is_served = CELLS[name]
    positions = 2 * rand(9, 3) + move
    with wb.lockstep() as run:
        result = neighbor_list(positions, 1.0, cell=cell)
    assert ("count_neighbors" not in run.kernels) == is_served
    wb.check_periodic_neighbors(result.edge_index, result.shifts, positions, 1.0, cell)


def test_a_skin_is_not_kept_where_a_fresh_search_is_quicker():
    for size in (22, 20_000):  # the second has about 200,000 pairs
        layer, positions = NeighborList(0.05, skin=0.01), rand(size, 3)
        results = [layer(positions) for _ in range(3)]
        assert layer.searches == 3
        wb.check_neighbors(results[-1].edge_index, positions, 0.05)
        assert_same(results[-1], torch.compile(layer, backend="eager", fullgraph=True, dynamic=False)(positions))
