import matplotlib.pyplot as plt
import pytest
import torch
from ase.build import bulk
from ase.neighborlist import neighbor_list

from gpulab.workbook.data.structures import Structure
from gpulab.workbook.lessons.figures.neighbor_list import (
    batch_table,
    draw_batch_times,
    draw_neighborhood,
    profile_table,
)
from gpulab.workbook.measure.profiling import Breakdown
from gpulab.workbook.measure.timing import Measurement, Timings
from tests.lessons.answers import assert_slip_is_named, assert_solved

SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("images_needed", "areas / cell.det().abs()", "1 / cell.norm(dim=1)", "vectors' lengths"),
    ("must_rebuild", ".norm(dim=1)", ".abs()", "each axis alone"),
    ("spring_forces", ".index_add(0, j, -vectors)", "", "both of its ends"),
    ("append_half_list", "i + 1", "i", "an atom with itself"),
    ("append_half_list", "slot < pairs.shape[0]", "slot >= 0", "out of bounds"),
    ("append_half_list", "slot += 1", "slot += wp.atomic_add(total, 0, 0) * 0 + 1", "Counted atomics per atom"),
    ("append_half_list", "slot += 1", "slot += 0", "no pair of the half list"),
    ("pair_owners", "slot + 1", "slot", "first end that is above"),
    ("pair_owners", "slot = wp.tid()", "slot = wp.tid() * 7919 % owners.shape[0]", "sectors per store request"),
    ("soft_sphere_forces", "vector / distance", "vector", "divided by d"),
    ("soft_sphere_forces", "distance < cutoff", "distance > 0.0", "beyond the cutoff"),
    ("soft_sphere_forces", "wp.atomic_add(forces, i, gradient)", "forces[i] = forces[i] + gradient", "race"),
]


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)


def test_the_picture_of_a_crystal_has_the_periodic_images():
    diamond = bulk("C")
    positions, cell = torch.tensor(diamond.positions).float(), torch.tensor(diamond.cell.array).float()
    draw_neighborhood(Structure(torch.tensor(diamond.numbers), positions, cell, (True,) * 3), 5.0)
    atoms, neighbors = (len(dots.get_offsets()) for dots in plt.gca().collections)
    plt.close()
    assert (atoms, neighbors) == (2, (neighbor_list("i", diamond, 5.0) == 0).sum())


def test_only_batches_that_ran_with_both_searches_are_shown():
    runs = [
        Measurement("dense", size=1, seconds=[0.004]),
        Measurement("gpulab", size=1, seconds=[0.003]),
        Measurement("dense", size=2, seconds=[0.008]),
        Measurement("gpulab", size=2, status="over budget"),
    ]
    names, times = ["a", "b", "c", "d"], {"b": Timings(runs, "a CPU")}
    table = batch_table(names, times, "")
    assert table.header[1:4] == ["ALA2 published", "b here", "CLN published"]
    assert [row[2] for row in table.rows[:2]] == ["4.0 / 3.0", ""]
    assert [row[-1] for row in table.rows[:2]] == ["124.3 / 17.1", "– / 18.8"]

    draw_batch_times(names, times)
    panels = plt.gcf().axes
    plt.close()
    assert [len(axes.get_lines()) for axes in panels] == [2, 4, 2, 2]
    assert [line.get_xydata().tolist() for line in panels[1].get_lines()[2:]] == [[[1, 4]], [[1, 3]]]


def test_the_matrix_products_stand_beside_the_published_linear():
    profile = Breakdown({"matrix products": 3.0, "search": 1.0}, {}, 0, "a CPU", ("cudaFree",))
    table = profile_table({name: [profile, profile] for name in "abc"}, "")
    assert table.rows[1][1:] == ["share of matrix products", "75.0% → 75.0%", "", "80.0% → 94.9%"]
