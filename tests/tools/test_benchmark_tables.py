import shutil

import pytest

from gpulab.workbook.measure.results import load_results, save_results
from tests.helpers import ROOT
from tools.benchmark_tables import PAGE, RESULTS, with_tables

TEXT = (ROOT / PAGE).read_text(encoding="utf-8")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / RESULTS, tmp_path / "results")


def test_the_page_agrees_with_the_result_files():
    assert with_tables(TEXT, ROOT / RESULTS) == TEXT, "run `make tables`"


def test_a_new_result_changes_its_row_and_nothing_else(folder):
    results = load_results(folder / "cpu-ball-query.json")
    rows = {m.name: m for m in results.benchmarks["ball_query"] if m.workload == "pairs, uniform"}
    rows["gpulab"].seconds = [0.1, 0.9, 0.2]
    rows["scipy"].seconds = [3.0]
    rows["scipy, tuned"].seconds = [0.05]
    save_results(results, folder / "cpu-ball-query.json")
    lines = zip(TEXT.splitlines(), with_tables(TEXT, folder).splitlines(), strict=True)
    assert [new for old, new in lines if new != old] == ["| uniform | 200 ms | 3 s (15.0x) | 50 ms (0.25x) |"]


def test_a_readers_own_results_leave_the_page_alone(folder):
    (folder / "mine.json").write_text("half a file")
    assert with_tables(TEXT, folder) == TEXT


@pytest.mark.parametrize("mark", ["", "<!-- table: pears -->", "<!-- table: pairs -->\nA sentence."])
def test_a_damaged_mark_is_named(mark):
    with pytest.raises(ValueError, match="marks do not match.*'pairs'"):
        with_tables(TEXT.replace("<!-- table: pairs -->", mark), ROOT / RESULTS)


def test_a_table_is_never_emptied(folder):
    results = load_results(folder / "cpu-ball-query.json")
    results.benchmarks["ball_query"] = [m for m in results.benchmarks["ball_query"] if m.workload != "pairs, uniform"]
    save_results(results, folder / "cpu-ball-query.json")
    with pytest.raises(ValueError, match="no workload for the table 'pairs'"):
        with_tables(TEXT, folder)
