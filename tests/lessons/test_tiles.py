"""Lesson 10's exercises, and what its prose says of rung 5."""

import math
import re

import pytest
import torch

from gpulab.lockstep import lockstep
from tests.helpers import ROOT
from tests.lessons.answers import LESSONS, assert_slip_is_named, run_cell, solution

pytestmark = pytest.mark.usefixtures("cuda_compiler")

CELLS = [cell.source for cell in LESSONS[ROOT / "notebooks/10_tiles.ipynb"].cells if cell.cell_type == "code"]
NAMES = ["decayed_amounts", "table_of_gaps", "second_differences", "moving_mean", "add_transposed"]
NAMES += ["city_block_distances"]


def cell_with(words):
    return next(cell for cell in CELLS if words in cell)


def with_body(name, body):
    """The solution, with other statements in its kernel."""
    return re.sub(r'(?s)(?<=float\* out\) {\n).*(?=}""")', body, solution(name))


@pytest.mark.parametrize("name", NAMES)
def test_the_stub_is_unsolved_and_the_solution_passes(tmp_path, capsys, name):
    run_cell(tmp_path, cell_with(f"check_exercise({name})"))
    assert capsys.readouterr().out == f"{name}: not solved yet\n"
    run_cell(tmp_path, solution(name))
    assert f"{name}: correct" in capsys.readouterr().out


SLIPS = [
    ("decayed_amounts", "if (i < n) ", "", "out of bounds"),
    ("decayed_amounts", "(n + 255) // 256", "max(n // 256, 1)", "the grid is too small"),
    ("decayed_amounts", "-rates", "rates", "minus sign"),
    ("decayed_amounts", " * time", "", "not multiplied by the time"),
    ("decayed_amounts", "amounts[i] * expf(-rates[i] * time)", "int(amounts[i] * expf(-rates[i] * time))", "fraction"),
    ("decayed_amounts", "out[i] = ", "out[i] = ((float*)amounts)[i] = ", "changes its input `amounts`"),
    ("decayed_amounts", "blockIdx.x * blockDim.x + threadIdx.x", "threadIdx.x * gridDim.x + blockIdx.x", "sectors"),
    ("table_of_gaps", "fabsf", "", "keeps its sign"),
    ("table_of_gaps", "fabsf", "(int)fabsf", "drops its fraction"),
    ("table_of_gaps", "row * columns + column", "column * rows + row", "column after column"),
    ("table_of_gaps", "(len(v) + 31) // 32, (len(u) + 7) // 8", "(len(u) + 31) // 32, (len(v) + 7) // 8", "too small"),
    ("second_differences", "2 * here", "here", "count twice"),
    ("second_differences", "above = here;\n        here = below;", "", "never move on"),
    ("second_differences", "above = here;\n        here = below;", "here = below; above = here;", "is overwritten"),
    ("second_differences", "min(top + 8, rows)", "top + 8", "out of bounds"),
    ("moving_mean", "sum / width", "sum", "not divided"),
    ("moving_mean", "sum / width", "1 / width * sum", "divides two integers"),
    ("moving_mean", "k < width", "k < width - 1", "lacks its last value"),
    ("moving_mean", "i < 288", "i < 286", "that is read was filled"),
    ("moving_mean", "__syncthreads();", "", "race"),
    ("moving_mean", "tile[x + k]", "signal[first + x + k]", "Many windows hold each value"),
    ("add_transposed", "a[place] + ", "", "a is not added"),
    ("add_transposed", "tile[x][y]", "b[place]", "as if it had the shape of a"),
    ("add_transposed", "tile[x][y]", "b[(left + x) * rows + top + y]", "sectors per load request"),
    ("add_transposed", "[32][33]", "[32][32]", "Counted bank conflicts"),
    ("add_transposed", "[32][33]", "[32][34]", "an odd length"),
    ("add_transposed", "a, b, rows", "a, b.T.contiguous(), rows", "torch rearranges"),
    ("city_block_distances", "fabsf", "", "keep their signs"),
    ("city_block_distances", "fabsf(a_tile[y][k] - b_tile[x][k])", "a_tile[y][k] * b_tile[x][k]", "It multiplies"),
    ("city_block_distances", "start < depth;", "start < 32;", "Only the first tile"),
    ("city_block_distances", "__syncthreads();\n    }", "}", "race"),
    ("city_block_distances", "a_tile[y][x] = b_tile[y][x] = 0;", "", "that is read was filled"),
    ("city_block_distances", "[32][33]", "[32][32]", "Counted bank conflicts"),
    ("moving_mean", "float sum = 0;", "float sum;", "Write `float sum = 0;`"),
    ("city_block_distances", "float sum = 0;", "float sum;", "Write `float sum = 0;`"),
    ("decayed_amounts", "(n + 255) // 256", "16", "follow the input's shape"),
    ("decayed_amounts", "(n + 255) // 256", "1024", "follow the input's shape"),
    ("table_of_gaps", "(len(v) + 31) // 32, (len(u) + 7) // 8", "16, 16", "follow the input's shape"),
    ("table_of_gaps", "(len(u) + 7) // 8", "32", "follow the input's shape"),
    ("second_differences", "(columns + 31) // 32", "8", "follow the input's shape"),
    ("moving_mean", "(len(out) + 255) // 256", "8", "follow the input's shape"),
    ("add_transposed", "(rows + 31) // 32", "4", "follow the input's shape"),
    ("city_block_distances", "start < depth;", "start < 128;", "follow the input's shape"),
]


@pytest.mark.parametrize("name, right, wrong, words", SLIPS, ids=[f"{slip[0]}: {slip[2]} {slip[3]}" for slip in SLIPS])
def test_a_slip_is_named(tmp_path, name, right, wrong, words):
    assert_slip_is_named(tmp_path, name, right, wrong, words)


ONE_BLOCK = """
if (blockIdx.x == 0) for (int i = threadIdx.x; i < n; i += 256) out[i] = amounts[i] * expf(-rates[i] * time);"""
DOWN_COLUMNS = """
int row = blockIdx.y * 8 + threadIdx.x % 8, column = blockIdx.x * 32 + threadIdx.y * 4 + threadIdx.x / 8;
if (row < rows && column < columns) out[row * columns + column] = fabsf(u[row] - v[column]);"""
THREE_LOADS = """
int column = blockIdx.x * 32 + threadIdx.x;
for (int row = blockIdx.y; row < rows && column < columns; row += gridDim.y) {
    int i = row * columns + column;
    out[i] = u[i] - 2 * u[i + columns] + u[i + 2 * columns];
}"""
NO_TILES = """
int row = blockIdx.y * 32 + threadIdx.y, column = blockIdx.x * 32 + threadIdx.x;
if (row >= rows || column >= columns) return;
float sum = 0;
for (int k = 0; k < depth; k++) sum += fabsf(a[row * depth + k] - b[column * depth + k]);
out[row * columns + column] = sum;"""
WHOLE_COLUMNS = solution("second_differences").replace("min(top + 8, rows)", "rows").replace("(rows + 7) // 8", "1")
MISSES = {
    "Counted warps at work": with_body("decayed_amounts", ONE_BLOCK),
    "sectors per store request": with_body("table_of_gaps", DOWN_COLUMNS),
    "Three results need each value": with_body("second_differences", THREE_LOADS),
    "A few threads do nearly all the work": WHOLE_COLUMNS,
    "for every 256 terms": with_body("city_block_distances", NO_TILES),
    "make the block 32 wide": solution("city_block_distances")
    .replace("32", "16")
    .replace("33", "17")
    .replace("31", "15"),
}


@pytest.mark.parametrize("words", MISSES)
def test_right_values_that_miss_the_point_miss_the_budget(tmp_path, words):
    with pytest.raises(AssertionError, match=f"(?s)gives the right values.*{words}"):
        run_cell(tmp_path, MISSES[words])


FOUR_EACH = """
__shared__ float tile[32][33];
int x = threadIdx.x, top = blockIdx.y * 32, left = blockIdx.x * 32;
for (int y = threadIdx.y; y < 32; y += 8)
    if (left + y < columns && top + x < rows) tile[x][y] = b[(left + y) * rows + top + x];
__syncthreads();
for (int y = threadIdx.y; y < 32; y += 8) {
    int place = (top + y) * columns + left + x;
    if (top + y < rows && left + x < columns) out[place] = a[place] + tile[y][x];
}"""
OTHER_ANSWERS = {
    "decayed_amounts": solution("decayed_amounts")
    .replace("expf", "__expf")
    .replace("rates, time, n", "rates.contiguous(), time, n"),
    "second_differences": re.sub(r"\b8\b", "4", solution("second_differences")).replace("rows + 7", "rows + 3"),
    "add_transposed": with_body("add_transposed", FOUR_EACH).replace("(32, 32)", "(32, 8)"),
}


@pytest.mark.parametrize("name", OTHER_ANSWERS)
def test_another_right_answer_passes(tmp_path, capsys, name):
    run_cell(tmp_path, OTHER_ANSWERS[name])
    assert f"{name}: correct" in capsys.readouterr().out


def test_a_fixed_grid_passes_if_its_threads_loop(tmp_path, capsys):
    body = """for (int i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256)
        out[i] = amounts[i] * expf(-rates[i] * time);"""
    run_cell(tmp_path, with_body("decayed_amounts", body).replace("(n + 255) // 256", "16"))
    assert "decayed_amounts: correct" in capsys.readouterr().out


def test_a_thread_may_make_32_second_differences_as_stated_but_not_64(tmp_path, capsys):
    def walking(rows):
        return re.sub(r"\b8\b", str(rows), solution("second_differences")).replace("rows + 7", f"rows + {rows - 1}")

    run_cell(tmp_path, walking(32))
    assert "second_differences: correct" in capsys.readouterr().out
    with pytest.raises(AssertionError, match="warps at work"):
        run_cell(tmp_path, walking(64))


def test_the_two_suggested_changes_remove_rung_5s_conflicts_on_reading(tmp_path):
    cells = [cell_with("def multiply"), cell_with("OR_ZERO = "), cell_with("SQUARE = ").rpartition("climb(")[0]]
    lesson = run_cell(tmp_path, "\n".join(cells), {"ceil": math.ceil})
    a, b = torch.randn(131, 8), torch.randn(8, 150)

    def conflicts(source):
        with lockstep() as run:
            product = lesson["multiply"](source, 128, (16, 16), a, b)
        torch.testing.assert_close(product.double(), a.double() @ b.double(), rtol=0, atol=1e-5)
        return sum(
            int(row[2].replace(",", ""))
            for row in run.lines("product", ["bank_conflicts"]).rows
            if "+= a_tile" in row[1]
        )

    spread = lesson["SQUARE"].replace("8 * x + j", "x + 16 * j")
    assert conflicts(lesson["SQUARE"]) > conflicts(spread) > conflicts(spread.replace("[128][8]", "[128][9]")) == 0
