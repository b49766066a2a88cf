"""`run_kernel`, and a beginner's mistakes in the first exercise, made in a real notebook."""

import re
from typing import Any

import nbclient
import nbformat
import pytest
import torch
import warp as wp

from gpulab import ball_query
from gpulab import workbook as wb
from tests.helpers import on_side_stream, rand
from tests.lessons.answers import solution


@wp.kernel
def scaled_x(points: wp.array[wp.vec3], factor: float, out: wp.array[float]):
    out[wp.tid()] = factor * points[wp.tid()][0]


def test_it_runs_on_views(device):
    points, out = torch.rand(8, 3, device=device)[::2], torch.zeros(4, device=device)
    wb.run_kernel(scaled_x, 4, points, 2, out)
    assert torch.equal(out, 2 * points[:, 0])


P, OUT = torch.zeros(4, 3), torch.zeros(4)


@pytest.mark.parametrize(
    "args, message",
    [
        ((P, 2), r"takes 3 arguments \(points, factor, out\), got 2"),
        ((P.double(), 2, OUT), "`points`.*torch.float32, got a tensor of torch.float64"),
        ((P[:, :2], 2, OUT), r"`points`.*\(4, 2\)"),
        ((torch.zeros(3, 4).T, 2, OUT), r"`points`.*contiguous\(\)"),
        ((P, OUT[0], OUT), "`factor`.*got a tensor"),
        ((P, 2, P), r"`out`.*shape \(4, 3\)"),
        ((P, 2, OUT.to("meta")), "one device"),
    ],
)
def test_a_wrong_argument_is_named(args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.run_kernel(scaled_x, 4, *args)


def test_a_gradient_that_would_be_dropped_is_refused_unless_autograd_is_off():
    points, out = P.clone().requires_grad_(), torch.zeros_like(OUT)
    with pytest.raises(ValueError, match="`points` requires grad"):
        wb.run_kernel(scaled_x, 4, points, 2, out)
    with torch.no_grad():
        wb.run_kernel(scaled_x, 4, points, 2, out)
    assert torch.equal(out, 2 * P[:, 0])


@wp.kernel
def sum_by_block(values: wp.array[float], sums: wp.array[float]):
    value = values[wp.tid()]
    wp.tile_store(sums, wp.tile_sum(wp.tile(value)), wp.tid() // 32)


def test_blocks_mean_the_same_on_every_build(every_build):
    values, sums = torch.arange(64.0, device=every_build), torch.zeros(2, device=every_build)
    wb.run_kernel(sum_by_block, 64, values, sums, block_dim=32)
    assert sums.tolist() == [sum(range(32)), sum(range(32, 64))]


@wp.kernel
def weighted_sum_by_block(values: wp.array[float], weights: wp.array[float], sums: wp.array[float]):
    block = wp.tid() // 32
    value = weights[block] * values[wp.tid()]
    wp.tile_store(sums, wp.tile_sum(wp.tile(value)), block)


def test_a_tape_runs_the_backward_pass_in_the_same_blocks(every_build):
    device, weights = str(every_build), torch.tensor([2.0, 3.0], device=every_build)
    values, sums = (wp.zeros(length, device=device, requires_grad=True) for length in (64, 2))
    with wp.Tape() as tape:
        wb.run_kernel(weighted_sum_by_block, 64, values, weights, sums, block_dim=32)
    tape.backward(grads={sums: wp.ones(2, device=device)})
    assert values.grad.numpy().tolist() == [2] * 32 + [3] * 32


@wp.kernel
def sum_rows(values: wp.array2d[float], sums: wp.array[float]):
    row = wp.tid()
    wp.tile_store(sums, wp.tile_sum(wp.tile_load(values[row], shape=100)), row)


@wp.kernel
def fill_grid(grid: wp.array2d[Any]):
    row, column = wp.tid()
    grid[row, column] = grid.dtype(1)


@pytest.mark.slow
def test_a_doubtful_launch_is_refused_and_a_right_one_is_not():
    values, sums = torch.zeros(3, 100), torch.zeros(3)
    wb.run_kernel(fill_grid, values.shape, values)
    wb.run_kernel(sum_rows, (3, 64), values, sums, block_dim=64)
    assert sums.tolist() == [100, 100, 100]
    for block_dim in (None, 64):
        with pytest.raises(ValueError, match="whole blocks"):
            wb.run_kernel(sum_rows, 3, values, sums, block_dim=block_dim)
    with pytest.raises(ValueError, match="2-D index.*threads is 1-D"):
        wb.run_kernel(fill_grid, 3, values)
    with pytest.raises(ValueError, match="1-D index.*threads is 2-D"):
        wb.run_kernel(scaled_x, P.shape, P, 2, OUT)


@pytest.mark.parametrize("args", [(P, 2, OUT), (8 / 2, P, 2, OUT)])
def test_a_missing_or_fractional_thread_count_is_named(args):
    with pytest.raises(TypeError, match="threads, the second argument"):
        wb.run_kernel(scaled_x, *args)


SOLUTION = solution("count_in_balls")
RACE = """@wp.kernel
def count_all(points: wp.array[wp.vec3], queries: wp.array[wp.vec3], radius: float, counts: wp.array[int]):
    q, p = wp.tid()
    if wp.length_sq(points[p] - queries[q]) <= radius * radius:
        counts[q] = counts[q] + 1

def count_in_balls(points, queries, radius):
    counts = torch.zeros(len(queries), dtype=torch.int32, device=queries.device)
    run_kernel(count_all, (len(queries), len(points)), points, queries, radius, counts)
    return counts
check_exercise(count_in_balls)"""
ADD = """@wp.func
def step():
    return 1.0
@wp.kernel
def add(values: wp.array[float]):
    values[0] += step()
values = torch.zeros(1)
run_kernel(add, 1, values)
wp.launch(add, 1, [wp.from_torch(values)], device="cpu")
print(values.item())"""
TYPO = """@wp.kernel
def fill(values: wp.array[float]):
    values[wp.tid()] = FILLING
filled = torch.zeros(1)
run_kernel(fill, 1, filled)"""
IN_LOCKSTEP = "\nwith lockstep():\n    wp.launch(fill, 1, [wp.from_torch(filled)])"
CELLS = {
    "start": "import torch, warp as wp\nfrom gpulab.workbook import lockstep, run_kernel, start\n"
    "from gpulab.workbook.exercises import check_exercise\nstart()",
    "race": RACE,
    "atomic": RACE.replace("counts[q] = counts[q] + 1", "wp.atomic_add(counts, q, 1)"),
    "overrun": SOLUTION.replace("count_all, len(queries)", "count_all, len(points)"),
    "int64": SOLUTION.replace("dtype=torch.int32", "dtype=torch.int64"),
    "endless": SOLUTION.replace("for p in range(points.shape[0]):", "p = int(0)\n    while count != -1:"),
    "constant": SOLUTION.replace("count = int(0)", "count = 0"),
    "called": SOLUTION.replace("run_kernel(count_all, len(queries), ", "count_all("),
    "vector": SOLUTION.replace("wp.length_sq(", "("),
    "no annotation": SOLUTION.replace("radius: float", "radius"),
    "called annotation": SOLUTION.replace("counts: wp.array[int]", "counts: wp.array(int)"),
    "tensor": SOLUTION.replace("counts: wp.array[int]", "counts: torch.Tensor"),
    "tensor in a function": "@wp.func\ndef first(n: int,\n    values: torch.Tensor):\n    return values[0]",
    "no such type": SOLUTION.replace("radius: float", "radius: wp.float"),
    "struct": "@wp.struct\nclass Atoms:\n    masses: torch.Tensor",
    "launch": TYPO.replace("FILLING", "1.0 / 3").rpartition("\n")[0] + IN_LOCKSTEP,
    "not a kernel's": "@torch.no_grad()\ndef make(x=wp.array(float)):\n    pass",
    "typo": TYPO,
    "other kernels": ADD,
    "typo mended": "FILLING = 7.0\nrun_kernel(fill, 1, filled)\nprint(filled.item())",
    "launched too": "wp.launch(fill, 1, [wp.from_torch(filled.zero_())], device='cpu')\nprint(filled.item())",
    "solution": SOLUTION,
    "moved overrun": "# two\n# lines\n" + SOLUTION.replace("count_all, len(queries)", "count_all, len(points)"),
    "new function": "@wp.func\ndef step():\n    return 10.0\nrun_kernel(add, 1, values)\nprint(values.item())",
}


@pytest.fixture(scope="module")
def shown(cuda_compiler, tmp_path_factory):
    """What the reader sees under each cell, all run in turn in one kernel."""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    folder = tmp_path_factory.mktemp("reader")  # where the checker records what was solved
    nbclient.execute(notebook, cwd=folder, timeout=300, allow_errors=True)
    texts = ("\n".join(o.get("text") or "\n".join(o.get("traceback", [])) for o in c.outputs) for c in notebook.cells)
    return dict(zip(CELLS, (re.sub(r"\x1b\[[\d;]*m", "", text) for text in texts), strict=True))


@pytest.mark.parametrize(
    "cell, message",
    [
        ("race", r"thread \(.*\) writes counts\[\d+\] in a race with thread \(.*\n +line 5 of its cell: counts\[q\] ="),
        ("overrun", r"reads queries\[(\d+)\], out of bounds: queries has shape \(\1,\)\n +line 6 of its cell: if"),
        ("moved overrun", "line 8 of its cell: if"),
        ("int64", "`counts`.*torch.int32, got a tensor of torch.int64"),
        ("endless", "still in a loop.*\n.*while count != -1"),
        ("called", "use wp.launch"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_a_short_message(shown, cell, message):
    assert re.search(message, shown[cell]) and len(shown[cell].splitlines()) < 35, shown[cell]


@pytest.mark.parametrize(
    "cell, message",
    [
        ("constant", r"a loop changes `count`.*\n.*count \+= 1\n.*`count = int\(0\)`"),
        ("typo", "`FILLING` is not defined\n.*= FILLING"),
        ("vector", r"compares vec3 with float32\n +line 6 of its cell: if .*\n.*wp.length\(v\)"),
        ("no annotation", "`radius` has no type\n +line 2 of its cell: def count_all.*\n.*`radius: float`"),
        ("called annotation", r"`counts` is a `wp.array\(int\)`.*\[brackets\]\n +line \d of its cell"),
        ("tensor", r"`counts` is a `torch.Tensor`.*\n +line \d of its cell(?s:.*)`wp.array\[float\]`"),
        ("tensor in a function", "first does not compile: its argument `values`.*\n +line 3 of its cell"),
        ("no such type", "`radius` is a `wp.float`"),
        ("struct", "Atoms does not compile.*'Tensor'(?s:.*)Give each field"),
        ("launch", "line 3 of its cell.*\n.*`3.0` for `3`"),
    ],
)
@pytest.mark.slow
def test_a_cell_that_does_not_compile_shows_only_a_few_lines(shown, cell, message):
    assert re.search(message, shown[cell]) and len(shown[cell].splitlines()) <= 5, shown[cell]
    assert shown[cell].endswith("compile.log")


@pytest.mark.slow
def test_any_other_error_keeps_its_traceback(shown):
    assert re.search(r"-> 2 def make(?s:.*)RuntimeError: Data", shown["not a kernel's"])
    assert "interactiveshell" not in shown["not a kernel's"]


def test_the_notebook_lives_on(shown):
    assert shown["atomic"] == shown["solution"] == "count_in_balls: correct on 24 random inputs\n"
    assert (shown["other kernels"], shown["new function"]) == ("2.0\n", "12.0\n")
    assert shown["typo mended"] == shown["launched too"] == "7.0\n"


def test_a_side_stream_stays_known_to_the_layers(cuda):
    @wp.kernel
    def halve(points: wp.array[wp.vec3]):
        points[wp.tid()] = 0.5 * points[wp.tid()]

    def search_twice(points):
        ball_query(points, points, 0.1, 4)
        wb.run_kernel(halve, len(points), half := points.clone())
        return ball_query(half, half, 0.1, 4).indices

    points = rand(500, 3, device=cuda)
    wb.check_ball_query(on_side_stream(search_twice, points), points / 2, points / 2, 0.1)
