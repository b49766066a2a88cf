import pytest
import torch

from gpulab.lockstep import run_cuda
from gpulab.workbook.exercises import check_ranking
from gpulab.workbook.lessons.progress import solved
from gpulab.workbook.measure.report import format_seconds
from tests.lessons.answers import RANKINGS, run_cell, solution

pytestmark = pytest.mark.usefixtures("cuda_compiler")

GATHER = """
__global__ void gather(const float* values, int step, float* out) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[i] = values[i * step];
}"""
ROOTS = """
__global__ void roots(double* values) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    values[i] = sqrt(sqrt(sqrt(values[i])));
}"""


def gather(step):
    return lambda: run_cuda(GATHER, "gather", 4, 256, torch.rand(8192), step, torch.empty(1024))


RIVALS = {"near": gather(1), "far": gather(8)}  # 8 and 36 bytes of main memory for each value


@pytest.mark.parametrize("name", RANKINGS)
def test_a_lessons_answer_is_the_models(tmp_path, capsys, name):
    cell, folded = RANKINGS[name]
    run_cell(tmp_path, f"{cell}\n{solution(name)}")
    assert f"{name}: not solved yet\n{name}: correct" in capsys.readouterr().out
    assert "<summary>Hint</summary>" in folded


def test_only_the_right_kernel_with_the_right_reason_is_solved():
    for faster, limit, words in [
        ("far", "main memory", "which is faster"),
        ("neither", "main memory", "which is faster"),
        ("near", "float64", "not its reason"),
    ]:
        with pytest.raises(AssertionError, match=words):
            check_ranking("gathers", RIVALS, "H100", 10_000, faster=faster, limit=limit)
    assert not solved()
    check_ranking("gathers", RIVALS, "H100", 10_000, faster="near", limit="main memory")
    assert solved() == {"gathers"}


@pytest.mark.parametrize("faster, limit", [("far", "main memory"), ("near", "float64")])
def test_a_wrong_answer_gets_the_times_of_each_rivals_largest_limits(faster, limit):
    with pytest.raises(AssertionError) as caught:
        check_ranking("gathers", RIVALS, "H100", 10_000, faster=faster, limit=limit)
    for rival, bytes_each, half_lines in ("near", 8, 4), ("far", 36, 18):
        memory, lines = 10_240_000 * bytes_each / 3350e9, 320_000 * half_lines / 132 / 1.98e9
        assert f"{rival}: main memory {format_seconds(memory)}; 128-byte lines {format_seconds(lines)}" in str(
            caught.value
        )


def test_launches_with_different_limits_still_have_a_right_reason(capsys):
    def mixed():
        gather(8)()
        run_cuda(ROOTS, "roots", 4, 256, torch.rand(1024, dtype=torch.float64))

    check_ranking("mixed", {"near": gather(1), "mixed": mixed}, "T4", 10_000, faster="near", limit="float64")
    assert "mixed: correct" in capsys.readouterr().out


def test_equal_kernels_tie(capsys):
    twins = {"one": gather(1), "other": gather(1)}
    with pytest.raises(AssertionError, match="which is faster"):
        check_ranking("twins", twins, "H100", 10_000, faster="one", limit="main memory")
    check_ranking("twins", twins, "H100", 10_000, faster="neither", limit="main memory")
    assert "twins: correct" in capsys.readouterr().out


@pytest.mark.parametrize(
    "rivals, answer, words",
    [
        (RIVALS, {"faster": "Near", "limit": "main memory"}, "faster must be one of .*neither"),
        (RIVALS, {"faster": "near", "limit": "memory"}, "limit must be one of .*main memory"),
        (RIVALS, {"faster": "near"}, "limit must be one of"),
        (RIVALS, {"faster": "neither"}, "limit must be one of .*even in a tie"),
        ({"near": gather(1)}, {}, "two functions"),
        ({"near": gather(1), "torch": lambda: None}, {"faster": "near"}, "torch launches no kernel"),
    ],
)
def test_a_slip_lists_the_choices(rivals, answer, words):
    with pytest.raises(ValueError, match=words):
        check_ranking("gathers", rivals, "H100", 1, **answer)
