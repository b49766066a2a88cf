import pytest

from gpulab import workbook as wb
from gpulab.workbook.exercises import check_exercise
from gpulab.workbook.lessons.progress import record_path, record_solved
from tests.helpers import run_python
from tests.lessons.answers import FOLDED, RANKINGS, run_cell, solution


def listed(column):
    table = wb.progress()
    return {name for row in table.rows for name in row[table.header.index(column)].split(", ") if name}


def test_every_exercise_is_left_until_it_is_solved(tmp_path):
    def halo_depths(edge_index, owned, depth):
        return owned.long()

    with pytest.raises(AssertionError):
        check_exercise(halo_depths)
    assert listed("left") == {*FOLDED, *RANKINGS} and not listed("solved")
    run_cell(tmp_path, solution("halo_depths"))
    assert listed("solved") == {"halo_depths"} and "halo_depths" not in listed("left")


def test_it_lasts_over_a_restart_anywhere_in_the_workbook(tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks/00_start_here.ipynb").touch()
    monkeypatch.setattr("gpulab.workbook.lessons.progress.record_path", record_path)
    monkeypatch.chdir(tmp_path / "notebooks")
    record_solved("drift")
    script = f"import os; from gpulab import workbook as wb; os.chdir({str(tmp_path)!r}); "
    assert run_python(script + "print([row[2] for row in wb.progress().rows if row[2]])") == "['drift']\n"


def test_a_folder_that_cannot_be_written_does_not_fail_a_right_answer(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("gpulab.workbook.lessons.progress.record_path", lambda: tmp_path / "missing/solved")
    run_cell(tmp_path, solution("halo_depths"))
    printed = capsys.readouterr().out
    assert "correct" in printed and "could not be saved" in printed
