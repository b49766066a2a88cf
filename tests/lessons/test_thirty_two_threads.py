import numpy as np
import pytest

from gpulab.workbook.lessons.figures import thirty_two_threads as figures
from tests.lessons.answers import assert_slip_is_named, assert_solved, run_cell, solution

pytestmark = pytest.mark.usefixtures("cuda_compiler")

SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("drift", "x.shape[0], threads", "wp.min(x.shape[0], threads), threads", "Each thread needs a loop"),
    ("relax_red", "row % 2", "1 - row % 2", "the black cells"),
    ("dipole", "thread == 0", "thread >= 0", "only thread 0"),
    (
        "dipole",
        "atomic_add(total, 0, block_sum)",
        "atomic_add(total, 0, wp.tile_sum(wp.tile(my_sum))[0])",
        "under an `if`",
    ),
    ("rescale_rows", "float(wp.inf)", "float(0.0)", "starts from 0"),
    ("oscillate", "    v[i] = velocity\n", "", "not written back to v"),
    ("oscillate", "range(steps)", "range(wp.max(steps, 1))", "steps = 0"),
    ("drift", "x.shape[0], threads", "x.shape[0], 64", "The smallest input that fails"),
    ("dipole", "blocks * wp.block_dim()", "256", "is wrong"),
    ("relax_red", "rows, columns = u.shape", "rows, columns = u.shape\n    u = u.clone()", "in place"),
    ("rescale_rows", "float(wp.inf)", "float(999.0)", "from an infinity"),
    ("tally_hits", "int(energies[i] / bin_width)", "min(int(energies[i] / bin_width), counts.shape[1] - 1)", "dropped"),
    ("pulse_heights", "float(times[i] - arrival)", "(float(times[i]) - float(arrival))", "cast before"),
]
OVER_BUDGET = [  # the same for kernels that give the right values
    (
        "drift",
        "for i in range(wp.tid(), x.shape[0], threads):",
        "each = (x.shape[0] + threads - 1) // threads\n"
        "    for i in range(wp.tid() * each, wp.min((wp.tid() + 1) * each, x.shape[0])):",
        "Counted sectors per load request",
    ),
    (
        "drift",
        "for i in range(wp.tid(), x.shape[0], threads):",
        "for i in range(wp.where(wp.tid() == 0, x.shape[0], 0)):",
        "for every 32 values: 64. The budget is at most 2",
    ),
    (
        "dipole",
        "if thread == 0:\n        wp.atomic_add(total, 0, block_sum)",
        "wp.atomic_add(total, 0, my_sum)",
        "Counted atomics",
    ),
    (
        "dipole",
        "range(first, x.shape[0], blocks * wp.block_dim())",
        "range(thread, wp.where(block == 0, x.shape[0], 0), 64)",
        "Counted warps at work",
    ),
    ("tally_hits", "(i // 32) %", "b %", "Counted atomics on the busiest address"),
    (
        "pulse_heights",
        "float(times[i] - arrival) / width",
        "float((times[i] - arrival) / wp.float64(width))",
        "Only the",
    ),
    ("rescale_rows", "range(lane, width, 32):\n        value", "range(width):\n        value", "No lane should walk"),
    (
        "oscillate",
        "position += dt * velocity",
        "position += dt * velocity\n        x[i] = position\n        v[i] = velocity\n        position = x[i]",
        "The budget is at most 16",
    ),
]


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS + OVER_BUDGET)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)


def test_a_thread_for_every_cell_leaves_lanes_idle(tmp_path):
    cell = """
@wp.kernel
def every_cell(u: wp.array2d[float]):
    row, column = wp.tid()
    if (row + column) % 2 == 0:
        vertical = u[(row - 1 + u.shape[0]) % u.shape[0], column] + u[(row + 1) % u.shape[0], column]
        left = u[row, (column - 1 + u.shape[1]) % u.shape[1]]
        u[row, column] = (vertical + left + u[row, (column + 1) % u.shape[1]]) / 4.0

def relax_red(u):
    run_kernel(every_cell, u.shape, u)
    return u

check_exercise(relax_red)
"""
    with pytest.raises(AssertionError, match="(?s)right values.*active lanes.*should have a red cell"):
        run_cell(tmp_path, cell)


def test_lanes_that_go_down_the_columns_miss_the_budget(tmp_path):
    cell = solution("relax_red").replace("row, k =", "k, row =").replace("(rows, columns // 2)", "(columns // 2, rows)")
    with pytest.raises(AssertionError, match="(?s)right values.*sectors per load request.*along a row"):
        run_cell(tmp_path, cell)


def test_an_if_for_the_wrap_passes(tmp_path, capsys):
    with_ifs = """if column == 0:
        left = u[row, u.shape[1] - 1]
    else:
        left = u[row, column - 1]
    if column == u.shape[1] - 1:
        right = u[row, 0]
    else:
        right = u[row, column + 1]
    """
    cell = solution("relax_red")
    run_cell(tmp_path, cell[: cell.index("left =")] + with_ifs + cell[cell.index("u[row, column] =") :])
    assert "relax_red: correct" in capsys.readouterr().out


def test_blocks_are_dealt_out_up_to_a_processors_limit():
    few = figures.Launch("few", threads=2489, block_dim=256, registers=32).warps_by_processor()
    assert few.tolist() == [8] * 10 + [0] * 122
    assert np.all(figures.Launch("many", threads=10**6, block_dim=256, registers=64).warps_by_processor() == 32)


def test_the_figures_say_when_registers_are_unknown(monkeypatch):
    captions = []
    monkeypatch.setattr(figures, "show", captions.append)
    launches = [figures.Launch("kernel", threads=1000, block_dim=64, registers=None)]
    figures.show_occupancy(launches, "a protein")
    figures.show_register_limit(launches)
    figures.plt.close("all")
    assert ["registers are unknown" in caption for caption in captions] == [True, True]
