"""The lessons themselves run under nbval. These tests cover their stored outputs, and nbval's teeth."""

import shutil
import subprocess
import sys

import nbformat
import pytest

from gpulab.workbook.lessons.exercises.exercise import EXERCISES
from gpulab.workbook.lessons.exercises.kernel_exercise import KernelExercise
from tests.helpers import ROOT
from tests.lessons.answers import FOLDED, LESSONS, assert_solved, run_cell, solution


def test_every_checker_has_its_exercise_and_enough_ask_for_a_kernel():
    assert EXERCISES.keys() == FOLDED.keys()
    assert sum(isinstance(exercise, KernelExercise) for exercise in EXERCISES.values()) >= 40


@pytest.mark.parametrize("name", FOLDED)
def test_an_exercise_has_a_hint_and_a_tested_solution_that_runs_its_check(name):
    assert "<summary>Hint</summary>" in FOLDED[name] and solution(name).endswith(f"check_exercise({name})\n")
    lesson = type(EXERCISES[name]).__module__.rpartition(".")[2]
    assert f'"{name}"' in (ROOT / f"tests/lessons/test_{lesson}.py").read_text()


@pytest.mark.parametrize("name", [name for name in FOLDED if not isinstance(EXERCISES[name], KernelExercise)])
def test_a_solution_that_is_checked_on_the_gpu_passes_there(cuda, tmp_path, capsys, name):
    """A Warp kernel is checked in lockstep, on any machine. The capstone's op needs its kernels."""
    if name == "potential":
        earlier = ["potential_forward", "probe_gradient", "atom_gradients"]
        run_cell(tmp_path, "\n".join(map(solution, [*earlier, name])))
        assert f"{name}: correct" in capsys.readouterr().out
    else:
        assert_solved(tmp_path, capsys, name)


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_lessons_are_stored_with_outputs(path):
    """nbval compares nothing in a cell that was never run."""
    cells = [
        cell
        for cell in LESSONS[path].cells
        if cell.cell_type == "code" and "slider" not in cell.metadata.get("tags", [])
    ]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not [output for cell in cells for output in cell.outputs if output.get("name") == "stderr"]


def test_nbval_fails_on_a_wrong_answer(tmp_path):
    """The first cells of lesson 3, with a bug in one of them and a changed verdict in another."""
    lesson = nbformat.read(ROOT / "notebooks/03_ball_query.ipynb", 4)
    last = next(number for number, cell in enumerate(lesson.cells) if "def brute_force" in cell.source)
    lesson.cells = [
        cell for cell in lesson.cells[: last + 1] if cell.cell_type == "code" and "wb.sweep" not in cell.source
    ]
    for cell in lesson.cells:
        cell.source = cell.source.replace("<= radius * radius", "<= radius").replace("cdist agrees", "cdist differs")
    nbformat.write(lesson, tmp_path / "wrong.ipynb")
    shutil.copy(ROOT / "conftest.py", tmp_path)
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "wrong.ipynb"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert "2 failed, 3 passed" in done.stdout and "outside the ball" in done.stdout and "cdist differs" in done.stdout
