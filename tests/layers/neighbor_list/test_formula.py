"""A float32 vector across a face is as good as one that float64 computed and rounded."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulab import neighbor_list
from gpulab.workbook import check_periodic_neighbors
from tests.helpers import rand

pytestmark = pytest.mark.usefixtures("either_search")


def by_pair(i, j, shifts, vectors):
    return dict(zip(map(tuple, torch.column_stack([i, j, shifts]).tolist()), vectors.tolist(), strict=True))


@settings(max_examples=settings.default.max_examples // 2)
@given(
    side=st.sampled_from([0.7, 2.5, 20.0, 190.0, 300.0, 5000.0]),
    images=st.sampled_from([1, 3, 32, 100]),
    unit=st.sampled_from([1.0, 1e-10, 3e9]),
    seed=st.integers(0, 10**6),
)
def test_vectors_are_accurate_and_both_directions_agree(every_build, side, images, unit, seed):
    """The atoms lie together around a corner, and then each is put into some image of the cell."""
    cell = (unit * side * (torch.eye(3) + 0.6 * (rand(3, 3, seed=seed) - 0.5))).to(every_build)
    moves = (images * (2 * rand(12, 3, seed=seed + 1) - 1)).round().to(every_build)
    positions = unit * (rand(12, 3, seed=seed + 2, device=every_build) - 0.5) + moves @ cell
    (i, j), shifts, vectors, distances, count = neighbor_list(positions, unit, cell=cell)

    exact = positions[j].double() - positions[i].double() + shifts.double() @ cell.double()
    assert count > 0 and (vectors - exact).abs().max() <= 2**-23 * unit and (distances < unit).all()
    assert by_pair(i, j, shifts, vectors) == by_pair(j, i, -shifts, -vectors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("side", [3, 7])
def test_a_pair_exactly_at_the_cutoff_is_left_out_and_one_just_inside_is_not(every_build, side, dtype):
    cell = side * torch.eye(3, dtype=dtype, device=every_build)
    positions = torch.tensor([[0.0, 0, 0], [side - 2, 0, 0]], dtype=dtype, device=every_build)
    images = 2 * (side == 3)  # the other way round, they are 1 apart
    assert neighbor_list(positions, 2.0, cell=cell).num_pairs == images
    positions[1, 0] += 4 * torch.finfo(dtype).eps
    assert neighbor_list(positions, 2.0, cell=cell).num_pairs == images + 2


@pytest.mark.parametrize("half", [False, True])
def test_a_crystal_with_a_whole_shell_at_the_cutoff(every_build, half):
    grid = torch.cartesian_prod(*[torch.arange(4.0)] * 3).to(every_build)
    cell = 4 * torch.eye(3, device=every_build)
    edge_index, shifts, *_, count = neighbor_list(grid, 2.0, cell=cell, half=half)
    assert count == 64 * (13 if half else 26)
    if not half:
        check_periodic_neighbors(edge_index, shifts, grid, 2.0, cell)


def test_float64_decides_both_directions_alike_far_from_the_origin(every_build):
    """Each atom has a partner at the cutoff, in another image. Wrapping rounds the two differently."""
    cell = 30 * (torch.eye(3) + 0.3 * rand(3, 3, dtype=torch.float64))
    atoms = 30 * rand(60, 3, seed=1, dtype=torch.float64) + 1e8
    partners = atoms + torch.nn.functional.normalize(rand(60, 3, seed=2, dtype=torch.float64))
    partners -= (1e6 * rand(60, 3, seed=3, dtype=torch.float64)).round() @ cell
    result = neighbor_list(torch.cat([atoms, partners]).to(every_build), 1.0, cell=cell.to(every_build))
    (i, j), shifts, vectors, distances, count = result
    assert count > 0 and (distances < 1).all()
    assert by_pair(i, j, shifts, vectors) == by_pair(j, i, -shifts, -vectors)
