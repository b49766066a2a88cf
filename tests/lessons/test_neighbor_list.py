import matplotlib.pyplot as plt
import pytest
import torch
from ase.build import bulk
from ase.neighborlist import neighbor_list

from gpulab.workbook.data.structures import Structure
from gpulab.workbook.drawing.plots import show
from gpulab.workbook.exercises import check_exercise
from gpulab.workbook.lessons.figures.neighbor_list import draw_neighborhood, draw_parts, gain_table
from gpulab.workbook.lessons.least_time import launches_in, least_seconds
from gpulab.workbook.measure.timing import Measurement, Timings
from tests.lessons.answers import assert_slip_is_named, assert_solved, run_cell

LINEAR_SEARCH = """atom = int(0)
    while ends[atom] <= slot:
        atom += 1
    owners[slot] = atom"""
SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("images_needed", "areas / box.det().abs()", "1 / box.norm(dim=1)", "vectors' lengths"),
    ("images_needed", "(cutoff *", "(round(cutoff) *", "is wrong"),
    ("must_rebuild", "skin / 2", "round(skin) / 2", "is wrong"),
    ("must_rebuild", ".norm(dim=1)", ".abs()", "each axis alone"),
    ("spring_forces", ".index_add(0, j, -vectors)", "", "both of its ends"),
    ("append_half_list", "i + 1", "i", "an atom with itself"),
    ("append_half_list", "slot < pairs.shape[0]", "slot >= 0", "out of bounds"),
    ("append_half_list", "slot += 1", "slot += wp.atomic_add(total, 0, 0) * 0 + 1", "Counted atomics per atom"),
    ("append_half_list", "slot += 1", "slot += 0", "no pair of the half list"),
    ("pair_owners", "slot + 1", "slot", "first end that is above"),
    ("pair_owners", "slot = wp.tid()", "slot = wp.tid() * 7919 % owners.shape[0]", "sectors per store request"),
    ("pair_owners", "owners[slot] = wp.lower_bound(ends, slot + 1)", LINEAR_SEARCH, "Use a binary search"),
    ("soft_sphere_forces", "vector / distance", "vector", "divided by d"),
    ("soft_sphere_forces", "vector / distance", "vector / wp.max(distance, 1.0)", "is wrong"),
    ("soft_sphere_forces", "distance < cutoff", "distance > 0.0", "beyond the cutoff"),
    ("soft_sphere_forces", "wp.atomic_add(forces, i, gradient)", "forces[i] = forces[i] + gradient", "race"),
]


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)


ONE_THREAD = """
@wp.kernel
def append_half_list(positions: wp.array[wp.vec3], cutoff: float, total: wp.array[int], pairs: wp.array[wp.vec2i]):
    if wp.tid() == 0:
        slot = int(0)
        for i in range(positions.shape[0]):
            for j in range(i + 1, positions.shape[0]):
                if wp.length(positions[j] - positions[i]) < cutoff:
                    if slot < pairs.shape[0]:
                        pairs[slot] = wp.vec2i(i, j)
                    slot += 1
        total[0] = slot

check_exercise(append_half_list)
"""


def test_one_thread_needs_no_atomic_but_misses_the_budget(tmp_path, cuda_compiler):
    with pytest.raises(AssertionError, match="right values, but misses its budget.\nCounted instructions per atom"):
        run_cell(tmp_path, ONE_THREAD)


def test_forces_may_start_from_zeros_of_the_default_dtype(capsys):
    def spring_forces(edge_index, vectors, atoms):
        forces = torch.zeros(atoms, 3, device=vectors.device)
        return forces.index_add(0, edge_index.flatten(), torch.cat([vectors, -vectors]))

    check_exercise(spring_forces)
    assert "spring_forces: correct" in capsys.readouterr().out


def test_the_picture_of_a_crystal_has_the_periodic_images():
    diamond = bulk("C")
    positions, cell = torch.tensor(diamond.positions).float(), torch.tensor(diamond.cell.array).float()
    draw_neighborhood(Structure(torch.tensor(diamond.numbers), positions, cell, (True,) * 3), 5.0)
    atoms, neighbors = (len(dots.get_offsets()) for dots in plt.gca().collections)
    plt.close()
    assert (atoms, neighbors) == (2, (neighbor_list("i", diamond, 5.0) == 0).sum())


def timed(**milliseconds):
    """`None` did not run."""
    names = {"step": "SchNet's step"}
    rows = [
        Measurement(
            names.get(name, name), seconds=[1e-3 * run for run in runs or []], status="ok" if runs else "failed"
        )
        for name, runs in milliseconds.items()
    ]
    return Timings(rows, "a CPU")


TIMINGS = {
    "apart": timed(dense=[12, 12], gpulab=[2, 2], step=[10, 10]),
    "overlapping": timed(dense=[1, 5], gpulab=[1, 3], step=[10, 10]),
    "missing": timed(dense=None, gpulab=[2, 2], step=[10, 10]),
}
PREDICTED = dict.fromkeys(TIMINGS, {"dense": 9, "gpulab": 1, "SchNet's step": 4})


def test_a_gain_is_told_apart_from_a_tie_and_from_a_search_that_did_not_run():
    table = gain_table(TIMINGS, PREDICTED, "T4", [("ALA2", 1), ("ALA2", 512), ("FC9", 1)])
    assert [row[2:] for row in table.rows] == [
        ["1.1x", "5.4x", "7.3x"],  # 5.59 / 4.95, 117.01 / 21.69 and 124.32 / 17.14
        ["6.0x", "tie", "not timed"],
        ["2.0x", "1.1x", "not timed"],
        ["3.0x", "3.0x", "3.0x"],
    ]


def test_the_figure_of_the_parts_names_what_did_not_run(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    draw_parts(TIMINGS, PREDICTED, "T4")
    show("Measured.")
    caption = plt.gcf().get_supxlabel()
    plt.close()
    assert caption == "Measured. Not drawn (failed): dense at missing."


def test_views_launch_nothing_and_the_larger_bound_holds():
    x = torch.ones(4, 4)
    assert launches_in(lambda: (x.T[1:] + 1).sum()) == 2
    assert least_seconds("T4", 2, 320e9) == pytest.approx(1)
    assert least_seconds("T4", 1000, 8) == pytest.approx(3e-3)
