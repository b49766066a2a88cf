"""Lesson 11's exercises, and the job that its rungs share. Each planted slip costs a build of a Triton kernel."""

import pytest
import torch
from torch import nn

from gpulab.lockstep import lockstep
from gpulab.models import MeshGraphNet
from gpulab.workbook.lessons import edge_update
from gpulab.workbook.lessons.figures.fusion import Rung
from gpulab.workbook.measure.traffic import bytes_moved
from tests.helpers import ROOT
from tests.lessons.answers import LESSONS, run_cell, solution

LESSON = LESSONS[ROOT / "notebooks/11_fusion.ipynb"]
CELLS = [cell.source for cell in LESSON.cells if cell.cell_type == "code"]
NAMES = ["unit_differences", "two_layers", "layer_backward", "filtered_sum"]
STORE = "    tl.store(out + edge * WIDTH + column, d * tl.rsqrt(squares + eps), live)\n"
THROUGH_MEMORY = """    tl.store(out + edge * WIDTH + column, d, live)
    tl.debug_barrier()
    d = tl.load(out + edge * WIDTH + column, live, 0.0, volatile=True)
    tl.debug_barrier()
"""
INTO_AN_INPUT = """    tl.debug_barrier()
    tl.store(source + edge, -1, live)
"""
ONE_PROGRAM = """
@triton.jit
def unit_differences(x, source, destination, eps, out, edges, TILE: tl.constexpr, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    if tl.program_id(0) == 0:
        for edge in range(edges):
            d = tl.load(x + tl.load(destination + edge) * WIDTH + column)
            d -= tl.load(x + tl.load(source + edge) * WIDTH + column)
            tl.store(out + edge * WIDTH + column, d * tl.rsqrt(tl.sum(d * d) + eps))

check_exercise(unit_differences)
"""


@pytest.fixture
def run_answer(tmp_path, cuda_compiler):
    pytest.importorskip("triton")
    return lambda source: run_cell(tmp_path, f"import triton\nimport triton.language as tl\n{source}")


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_stub_is_unsolved_and_the_solution_passes(run_answer, capsys, name):
    run_answer(next(cell for cell in CELLS if f"check_exercise({name})" in cell))
    assert capsys.readouterr().out == f"{name}: not solved yet\n"
    run_answer(solution(name))
    assert f"{name}: correct on 12 random inputs, and within its budget of bytes" in capsys.readouterr().out


SLIPS = [
    ("unit_differences", "@triton.jit\n", "", "it must be a kernel"),
    ("unit_differences", "end - start", "start - end", "destination's row minus the source's"),
    ("unit_differences", "d * d, 1,", "d * d, 0,", "runs down the tile's columns"),
    ("unit_differences", "tl.sum(d * d, 1, keep_dims=True)", "tl.sum(d * d)", "takes the whole tile"),
    ("unit_differences", "* tl.rsqrt(squares + eps)", "/ (tl.sqrt(squares) + eps)", "inside the square root"),
    ("unit_differences", "source + edge, live, 0", "source + edge", "out of bounds"),
    ("unit_differences", "out + edge * WIDTH", "out + edge * 16", "race"),
    ("unit_differences", "int64) * TILE", "int64) * 32", "is wrong"),
    ("unit_differences", STORE, STORE + INTO_AN_INPUT, "changes its input `source`"),
    ("unit_differences", STORE, THROUGH_MEMORY + STORE, "Counted bytes moved"),
    ("two_layers", "rows + y", "y", "x is not added"),
    ("two_layers", "z * tl.sigmoid(z)", "tl.sigmoid(z)", "the factor z is missing"),
    ("two_layers", "z * tl.sigmoid(z)", "z", "activation is missing"),
    ("two_layers", " * 2 * WIDTH + wide[None, :]", " + wide[None, :] * WIDTH", "twice as long"),
    ("layer_backward", "    s = ", "    z = tl.load(x + place, live, 0.0).to(tl.float32)\n    s = ", "compute again"),
    ("layer_backward", "(tl.float16), w)", "(tl.float16), tl.trans(w))", "and not by its transpose"),
    ("layer_backward", "tl.trans(w)", "w", "forward pass multiplies by the weight's transpose"),
    ("layer_backward", "(s + z * s * (1 - s))", "s", "lacks a term"),
    ("filtered_sum", " * tl.load(filters + edge * WIDTH + column, busy, 0.0)", "", "filters are left out"),
    ("filtered_sum", "tl.load(source + edge, busy, 0)", "node", "node's own row"),
    ("filtered_sum", "while tl.max(end - edge) > 0", "for _ in range(64)", "values differ"),
    ("filtered_sum", ", busy, 0.0)\n        running", ")\n        running", "Mask the loads"),
]


@pytest.mark.slow
@pytest.mark.parametrize("name, right, wrong, words", SLIPS, ids=[f"{slip[0]}: {slip[3]}" for slip in SLIPS])
def test_a_slip_is_named(run_answer, name, right, wrong, words):
    assert solution(name).count(right) == 1
    with pytest.raises((AssertionError, IndexError, RuntimeError)) as failure:
        run_answer(solution(name).replace(right, wrong))
    assert words in " ".join(str(failure.value).split())


@pytest.mark.slow
def test_one_program_may_not_do_all_the_work(run_answer):
    with pytest.raises(AssertionError, match="(?s)gives the right values.*A few threads do nearly all the work"):
        run_answer(ONE_PROGRAM)


@pytest.mark.slow
def test_a_build_tells_its_shared_memory_registers_and_spills(run_answer):
    from gpulab.workbook.lessons.triton_builds import needs_of

    kernel = run_answer(solution("layer_backward").rpartition("check_exercise")[0])["layer_backward"]
    rows = torch.empty(1, dtype=torch.float16)
    free, capped = (needs_of(kernel, rows, rows, rows, rows, 3, TILE=32, WIDTH=128, maxnreg=most) for most in (255, 48))
    assert free.shared_bytes >= 32 * 128 * 2  # a tile, on its way to the tensor cores
    assert free.registers > 48 and free.spilled_bytes == 0
    assert capped.registers == 48 and capped.spilled_bytes > 0


@pytest.mark.slow
def test_a_t4_multiplies_on_its_float32_lanes(run_answer):
    kernel = run_answer(solution("layer_backward").rpartition("check_exercise")[0])["layer_backward"]
    dy, x, dx = torch.randn(3, 150, 64, dtype=torch.float16)
    with lockstep() as run:
        kernel[(10,)](dy, x, torch.randn(64, 64, dtype=torch.float16), dx, 150, TILE=16, WIDTH=64)
    flops = 150 * 2 * 2 * 64**2  # two products
    rung = Rung(0, 0, 0, torch_bytes=32_000, scale=1e4, run=run, kernel_flops=flops)
    assert rung.predict("T4").seconds == pytest.approx(1e4 * (32_000 / 320e9 + flops / 8.1e12), rel=0.01)  # NVIDIA's
    assert rung.predict("H100").remark == run.predict("H100", scale=1e4).limit


@pytest.mark.slow
def test_the_compiler_counts_fused_ops_as_one_pass():
    pytest.importorskip("triton")
    from gpulab.workbook.lessons.triton_builds import compile_and_count

    x, moved = torch.randn(1000, requires_grad=True), []
    y = compile_and_count(lambda x: (2 * x).sin() + x, moved)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * (2 * x).cos() + 1)
    assert moved == [2 * x.nbytes, 3 * x.nbytes]  # x and y, and then x, dy and dx


def test_the_stored_lesson_ranks_the_compiler_too():
    """nbval does not compare that cell's output, so it would pass without."""
    (cell,) = [cell for cell in LESSON.cells if "compile_and_count(" in cell.source]
    assert "rows moved forward" in str(cell.outputs)


def test_the_right_answer_is_that_of_the_models_own_block():
    job = edge_update.random_job(20, 8)
    mlp = MeshGraphNet(1, 1, 1, hidden=8, layers=1, norm=nn.LayerNorm).blocks[0].edge_mlp
    for vector in mlp[5].parameters():
        nn.init.normal_(vector)
    mlp.double()
    for_e, *for_ends = mlp[0].weight.chunk(3, 1)
    weights = torch.stack([for_e, mlp[2].weight, mlp[4].weight, *for_ends])
    vectors = torch.stack([mlp[0].bias, mlp[2].bias, mlp[4].bias, mlp[5].weight, mlp[5].bias])
    e, x = job.e.double(), job.x.double()
    expected = e + mlp(torch.cat([e, x[job.graph.source], x[job.graph.destination]], 1))
    new_e, total, *_ = edge_update.in_float64(job._replace(weights=weights, vectors=vectors))
    torch.testing.assert_close(new_e, expected)
    torch.testing.assert_close(total, torch.stack([expected[job.graph.destination == n].sum(0) for n in range(len(x))]))


def test_the_backward_pass_in_torch_is_autograds_in_values_and_in_bytes(tmp_path):
    """Otherwise the step from torch to rung 1 would change two things."""
    source = next(cell for cell in CELLS if "def in_torch" in cell)
    in_torch = run_cell(tmp_path, source, {"F": nn.functional, "WIDTH": 32, "EPS": 1e-5})["in_torch"]
    job = edge_update.random_job(50, 32)
    ours, autograds = edge_update.trainable(in_torch), edge_update.by_autograd(in_torch)
    torch.testing.assert_close(
        edge_update.both_passes(ours, job), edge_update.both_passes(autograds, job), rtol=0.01, atol=0.01
    )
    moved = [bytes_moved(lambda update=update: edge_update.both_passes(update, job)) for update in (ours, autograds)]
    assert moved[0] == pytest.approx(moved[1], rel=0.002)


def test_no_hidden_value_is_left_near_a_kink():
    def nearest(job):
        first, second, _ = edge_update.layers_in_float64(job, *(tensor.double() for tensor in job[:4]))
        return min(first.abs().min(), second.abs().min())

    job = edge_update.random_job(50, 32)
    assert nearest(job) < edge_update.KINK <= nearest(edge_update.away_from_kinks(job))
