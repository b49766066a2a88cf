"""Counting saves each atom's hits in rows. How many it gets changes the work, and never the result."""

import pytest
import torch

from gpulab import neighbor_list
from gpulab import workbook as wb
from gpulab.layers.neighbor_list import count
from gpulab.layers.search import memory
from tests.helpers import assert_same, rand

POSITIONS, CELL = rand(600, 3), torch.eye(3)


@pytest.fixture
def rooms(monkeypatch):
    """The rows that each atom was given, for each time that room was made."""
    given, make_room = [], count.make_room

    def noting(search, *sizes):
        make_room(search, *sizes)
        given.append(search.saved_rows)

    monkeypatch.setattr(count, "make_room", noting)
    monkeypatch.setattr(count, "SAMPLE_ABOVE", count.SAMPLE)
    return given


@pytest.mark.parametrize("rows", [3, 4, 9])
@pytest.mark.parametrize("half", [False, True])
def test_too_few_rows_change_nothing(every_build, monkeypatch, rows, half):
    grid = torch.cartesian_prod(*[torch.arange(7.0)] * 3).to(every_build)  # with pairs in doubt
    options = {"cell": 7 * CELL.to(every_build), "half": half}
    expected = neighbor_list(grid, 2.0, **options)
    monkeypatch.setattr(count, "MOST_ROWS", rows)
    assert_same(neighbor_list(grid, 2.0, **options), expected)
    assert expected.num_pairs == 343 * (13 if half else 26)


@pytest.mark.parametrize("cutoff, least, most", [(0.002, 3, 12), (0.1, 16, 44)])
def test_many_atoms_get_the_rows_that_a_sample_needs(every_build, rooms, cutoff, least, most):
    positions = rand(5000, 3, device=every_build)
    result = neighbor_list(positions, cutoff, cell=CELL.to(every_build))
    wb.check_neighbors(result.edge_index, positions, cutoff, box=[1, 1, 1])
    assert least <= rooms[-1] <= most


def test_a_call_that_cannot_wait_goes_by_max_pairs(cuda_compiler, rooms):
    positions = rand(5000, 3)
    with wb.lockstep() as run:
        result = neighbor_list(positions, 0.05, max_pairs=20_000)
    wb.check_neighbors(result.edge_index[:, : result.num_pairs], positions, 0.05)
    assert rooms == [12] and "sample_rows" not in run.kernels


def test_the_rows_stay_within_the_memory_limit(rooms, monkeypatch):
    monkeypatch.setattr(memory, "ALWAYS_FITS", 0)
    monkeypatch.setattr(memory, "device_memory", lambda device: 2 * 10**6)
    result = neighbor_list(POSITIONS, 0.1, cell=CELL)
    wb.check_neighbors(result.edge_index, POSITIONS, 0.1, box=[1, 1, 1])
    assert 0 < rooms[-1] * len(POSITIONS) * count.ROW_BYTES <= 10**6 / 4


def test_bad_values_among_many_atoms_are_named(rooms):
    positions = rand(5000, 3)
    positions[77] = torch.nan
    with pytest.raises(ValueError, match="row 77"):
        neighbor_list(positions, 0.1, cell=CELL)
