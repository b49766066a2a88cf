import pytest

from tests.helpers import ROOT, run_python
from tests.lessons.answers import LESSONS, assert_slip_is_named, run_cell, solution

KERNELS = ["potential_forward", "probe_gradient", "atom_gradients"]
ONE_BLOCK = """
@wp.kernel
def in_one_block(
    probes: wp.array[wp.vec3d], atoms: wp.array[wp.vec3d], charges: wp.array[wp.float64], softening: wp.float64,
    result: wp.array[wp.float64]
):
    for p in range(wp.tid(), probes.shape[0], THREADS):
        total = wp.float64(0.0)
        for a in range(atoms.shape[0]):
            total += charges[a] / wp.sqrt(wp.length_sq(probes[p] - atoms[a]) + softening * softening)
        result[p] = total

def potential_forward(probes, atoms, charges, softening):
    result = probes.new_empty(len(probes))
    run_kernel(in_one_block, THREADS, probes, atoms, charges, softening, result, block_dim=THREADS)
    return result

check_exercise(potential_forward)
"""
SLIPS = [  # the exercise, a part of its solution, a slip in its place, and words that must name the slip
    ("potential_forward", "softening * softening", "softening", "not squared"),
    ("potential_forward", "total += charges[a] / s", "total += charges[a] / s; result[p] = total", "store requests"),
    ("potential_forward", "softening * softening", "wp.float64(float(softening * softening))", "through float32"),
    ("potential_forward", "= probes[p]", "= wp.vec3d(wp.vec3(probes[p]))", "through float32"),
    ("potential_forward", "charges[a] / s", "charges[a] / wp.min(s, wp.float64(12.0))", "is wrong"),
    ("potential_forward", "softening * softening", "softening**2.0", "A plain `2.0` is a float32"),
    ("potential_forward", "p = wp.tid()", "p, _ = probes.shape", "cannot be unpacked"),
    ("potential_forward", "wp.tid()", "wp.tid", "Call it"),
    (
        "probe_gradient",
        "total += offset *",
        "total += offset / wp.length(offset) * wp.length(offset) *",
        "plain distance",
    ),
    ("probe_gradient", "-grad[p]", "grad[p]", "sign"),
    ("atom_gradients", "return grad_atoms, grad_charges", "return grad_charges, grad_atoms", "swapped"),
]
OP_SLIPS = [
    ("potential.register_autograd(backward, setup_context=save)", "", "in its backward pass"),
    (
        "torch.Tensor, torch.Tensor, torch.Tensor]",
        "torch.Tensor, torch.Tensor]",
        "returns 3 results, but its annotation names 2",
    ),
    ("charges.new_empty(charges.shape)", "charges.new_empty(charges.shape).float()", "fails opcheck"),
    (
        "return grad_probes, grad_atoms, grad_charges, None",
        "return grad_probes, -grad_atoms, grad_charges, None",
        "fails gradcheck for `atoms`",
    ),
    ("probes.new_empty(probes.shape[0])", "probes.new_empty(atoms.shape[0])", "fails opcheck"),
    ("probes.new_empty(probes.shape[0])", "probes.new_empty(len(probes))", "at a second size"),
    ("charges.new_empty(charges.shape)", "charges.new_empty(len(charges))", "at a second size"),
    ("= potential_gradients(grad", "= potential_gradients._init_fn(grad", "only through an op"),
    (
        "return potential_forward(probes, atoms, charges, softening)",
        "return (torch.cdist(probes, atoms) ** 2 + softening**2).rsqrt() @ charges",
        "launches no kernel",
    ),
]


def test_the_whole_lesson_runs_with_the_solutions_pasted_in(tmp_path):
    solutions = map(solution, [*KERNELS, "potential"])
    cells = [cell for cell in LESSONS[ROOT / "notebooks/09_your_own_op.ipynb"].cells if cell.cell_type == "code"]
    sources = [next(solutions) if "exercise" in cell.metadata.get("tags", []) else cell.source for cell in cells]
    (tmp_path / "lesson.py").write_text("\n".join(sources))
    printed = run_python('import matplotlib; matplotlib.use("agg"); import lesson', cwd=tmp_path)
    assert printed.count(": correct") == 4 and "passes gradcheck" in printed and "It used your op" in printed


@pytest.mark.parametrize("name, right, wrong, words", SLIPS)
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)


@pytest.mark.parametrize("threads, words", [(1, "misses its budget"), (1024, "Counted blocks")])
def test_one_block_may_not_do_all_the_work(tmp_path, threads, words):
    with pytest.raises(AssertionError, match=words):
        run_cell(tmp_path, ONE_BLOCK.replace("THREADS", str(threads)))


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    source = "\n".join(solution(name).replace(f"check_exercise({name})", "") for name in KERNELS)
    defined = run_cell(tmp_path_factory.mktemp("kernels"), source)
    return {name: defined[name] for name in KERNELS}


@pytest.mark.parametrize("right, wrong, words", OP_SLIPS)
def test_a_slip_in_the_op_is_named(tmp_path, kernels, right, wrong, words):
    assert right in solution("potential")
    with pytest.raises(AssertionError, match=words):
        run_cell(tmp_path, solution("potential").replace(right, wrong), kernels)


def test_a_plain_function_is_no_op(tmp_path, kernels):
    with pytest.raises(AssertionError, match="plain function"):
        run_cell(
            tmp_path, "def potential(*args):\n    return potential_forward(*args)\ncheck_exercise(potential)", kernels
        )
