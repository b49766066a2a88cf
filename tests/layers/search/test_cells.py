"""The hashed cell list, on the inputs that are hard for one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulab import ball_pairs, ball_query, neighbor_list
from gpulab.layers.search.cells import CELL_MARGIN, COLUMN
from gpulab.workbook import check_ball_pairs, check_ball_query, check_neighbors
from tests.helpers import rand


def check_searches(points, radius):
    queries = points[:300]
    indices, _, truncated = ball_query(points, queries, radius, 6, select="any")
    check_ball_query(indices, points, queries, radius, select="any", truncated=truncated)
    check_ball_pairs(ball_pairs(points, queries, radius), points, queries, radius)
    check_neighbors(neighbor_list(points, radius).edge_index, points, radius)


@pytest.mark.parametrize("extent", [(30, 30, 1e-6), (1e-6, 30, 30), (0, 0, 900), (900, 0, 0)])
def test_sheets_and_lines(every_build, extent):
    check_searches(((rand(2000, 3) - 0.5) * torch.tensor(extent)).to(every_build), 1.0)


@given(size=st.sampled_from([3, 40, 250]), columns=st.integers(-3, 3), seed=st.integers(0, 10**6))
def test_no_pair_is_lost_or_doubled_where_two_columns_meet(device, size, columns, seed):
    """In a small table, the two columns often start at neighboring buckets."""
    border = CELL_MARGIN * COLUMN * torch.tensor([seed % 7, seed % 11, columns + 0.5])
    check_searches((border + 5 * (rand(size, 3, seed=seed) - 0.5)).to(device), 1.0)


@pytest.mark.parametrize("cells_apart", [4, 2**16, 2**32, 2**40, 2**45])
def test_clusters_whose_cells_share_buckets(every_build, cells_apart):
    corners = (5 * rand(250, 3, seed=1, dtype=torch.float64)).floor().sub(2).repeat(4, 1)
    points = CELL_MARGIN * cells_apart * corners + 2 * rand(1000, 3, dtype=torch.float64)
    check_searches(points.to(every_build), 1.0)


@pytest.mark.parametrize("far", [1e9, -1e17])
def test_far_points(every_build, far):
    points = 8 * rand(600, 3, device=every_build)
    points[:3] = far
    check_searches(points, 1.0)


@pytest.mark.parametrize("rows", [3, 8])
def test_atoms_with_more_hits_than_there_is_room_to_save(every_build, monkeypatch, rows):
    monkeypatch.setattr("gpulab.layers.neighbor_list.count.MOST_ROWS", rows)
    points, box = 5 * rand(400, 3, device=every_build), torch.full((3,), 5.0, device=every_build)
    check_neighbors(neighbor_list(points, 1.5, cell=box.diag()).edge_index, points, 1.5, box=box)
