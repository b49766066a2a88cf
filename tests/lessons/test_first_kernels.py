import pytest

from tests.lessons.answers import assert_slip_is_named, assert_solved, run_cell

SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("lennard_jones", "sigma / distances[i]", "distances[i] / sigma", "upside down"),
    ("smooth_signal", "wp.max(i - 1, 0)", "i - 1", "reads signal[-1], an index that was computed as negative"),
    ("plate_step", "after[i, j] = before[i, j]", "return", "is on the edge"),
    ("star_accelerations", "j != i", "j >= 0", "pulls on itself"),
    ("chain_forces", "forces[i] = force", "forces[i] += force", "Counted atomics"),
    ("deposit_charge", "grid[left] +=", "grid[left] = grid[left] +", "in a race"),
    ("list_escaping", "> limit", ">= limit", "exactly at the limit"),
    ("list_escaping", "torch.full((n,), -1,", "torch.zeros(n,", "should hold -1"),
    ("photon_sources", "+ k] = i", "+ k] = k", "the loop's counter"),
    ("photon_sources", "torch.empty(", "torch.repeat_interleave(counts); torch.empty(", "the kernel does the work"),
    ("scan_step", "i >= distance", "i > distance", "has a partner too"),
]
PLAUSIBLE = [  # the same for answers that narrow inputs would let pass, or whose right values miss the point
    ("lennard_jones", "(sigma / distances[i])", "(sigma / wp.max(distances[i], 1.0))", "is wrong"),
    ("lennard_jones", "- sixth)", "- sixth)\n    distances[i] = sixth", "changes its input `distances`"),
    ("smooth_signal", "(signal[left] + signal[i] +", "(float(int(signal[left] + signal[i])) +", "is wrong"),
    ("star_accelerations", "wp.length(offset)", "wp.max(wp.length(offset), 1.0)", "is wrong"),
    (
        "deposit_charge",
        "grid[left] += (1.0 - past) * charges[i]\n    grid[left + 1] += past * charges[i]",
        "for k in range(5):\n        grid[k] += wp.max(1.0 - wp.abs(positions[i] - float(k)), 0.0) * charges[i]",
        "The smallest input that fails",
    ),
    ("list_escaping", "n, velocities, limit,", "n, velocities, 3.0,", "is wrong"),
    (
        "list_escaping",
        "place = wp.atomic_add(count, 0, 1)",
        "count[0] += 1\n        place = int(0)\n        for j in range(i):\n"
        "            place += wp.where(wp.length(velocities[j]) > limit, 1, 0)",
        "No thread should look at the other molecules",
    ),
    (
        "photon_sources",
        "for k in range(counts[i]):\n        sources[starts[i] + k]",
        "start = int(0)\n    for j in range(i):\n        start += counts[j]\n"
        "    for k in range(counts[i]):\n        sources[start + k]",
        "Scan them once",
    ),
]
IN_STEPS = """
@wp.kernel
def append_in_steps(velocities: wp.array[wp.vec3], limit: float, step: int, ids: wp.array[int], count: wp.array[int]):
    for i in range(wp.tid(), velocities.shape[0], step):
        if wp.length_sq(velocities[i]) > limit * limit:
            ids[wp.atomic_add(count, 0, 1)] = i

def list_escaping(velocities, limit):
    indices = -torch.ones(len(velocities), dtype=torch.int32, device=velocities.device)
    count = indices.new_zeros(1)
    run_kernel(append_in_steps, {threads}, velocities, limit, {threads}, indices, count, block_dim=512)
    return indices, count

check_exercise(list_escaping)
"""


@pytest.mark.parametrize("name", sorted({name for name, *_ in SLIPS}))
def test_the_solution_passes(tmp_path, capsys, name):
    assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("name, right, wrong, words", SLIPS + PLAUSIBLE)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)


@pytest.mark.parametrize("threads, words", [(1, "misses its budget"), (512, "Counted blocks: 1")])
def test_one_thread_or_one_block_may_not_do_it_all(tmp_path, threads, words):
    with pytest.raises(AssertionError, match=words):
        run_cell(tmp_path, IN_STEPS.format(threads=threads))


def test_squared_speeds_and_negated_ones_pass(tmp_path, capsys):
    run_cell(tmp_path, IN_STEPS.format(threads="len(velocities)"))
    assert "list_escaping: correct" in capsys.readouterr().out
