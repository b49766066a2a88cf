"""The lessons themselves run under nbval. These tests cover their exercises, their links, and nbval's teeth."""

import importlib.util
import re
import shutil
import subprocess
import sys

import nbformat
import pytest

from gpulab.workbook.lessons.exercises import CHECKERS, check_exercise
from tests.helpers import ROOT

LESSONS = {path: nbformat.read(path, 4) for path in sorted((ROOT / "notebooks").glob("*.ipynb"))}
EXERCISES = {
    re.search(r"check_exercise\((\w+)\)", cell.source)[1]: after.source
    for lesson in LESSONS.values()
    for cell, after in zip(lesson.cells, lesson.cells[1:], strict=False)
    if "exercise" in cell.metadata.get("tags", [])
}
SLIPS = {  # one plausible slip in each solution
    "count_in_balls": ("<= radius", "< radius"),
    "cell_keys": (".floor()", ""),
    "neighborhood_mean": ("mask.sum(1).clamp(min=1)", "indices.shape[1]"),
    "images_needed": ("areas / cell.det().abs()", "1 / cell.norm(dim=1)"),
    "must_rebuild": (".norm(dim=1)", ".abs()"),
    "spring_forces": (".index_add(0, j, -vectors)", ""),
    "backward_bytes": ("3 * rows", "2 * rows"),
    "merge_moments": (" + gap**2 * a[0] * b[0] / count", ""),
    "partial_weight_gradients": ("p::programs", "p : len(dy) - len(dy) % programs : programs"),
    "sum_by_destination": ("index_add_", "index_copy_"),
    "first_node_layer": ("(wind @ for_wind.T)[batch]", "wind[batch] @ for_wind.T"),
    "relative_step_time": ("speed_ups.get(group, 1)", "max(speed_ups.values())"),
    "from_zero_padded": ("slots >= counts[..., None]", "indices == 0"),
    "halo_depths": ("source, destination =", "destination, source ="),
}


def load_answer(path, name, source):
    path.write_text(f"import torch, warp as wp\nfrom gpulab.workbook.session import run_kernel\n{source}")
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(f"{path.stem}_{name}", path))
    module.__spec__.loader.exec_module(module)
    return getattr(module, name)


@pytest.mark.parametrize("name", sorted(CHECKERS.keys() | EXERCISES.keys()))
def test_the_solution_passes_and_a_slip_does_not(tmp_path, capsys, name):
    assert "<summary>Hint</summary>" in EXERCISES[name]
    solution = re.search(r"```python\n(.*?)```", EXERCISES[name], re.DOTALL)[1]
    check_exercise(load_answer(tmp_path / "right.py", name, solution))
    assert f"{name}: correct" in capsys.readouterr().out
    with pytest.raises(AssertionError, match=f"{name} is wrong"):
        check_exercise(load_answer(tmp_path / "wrong.py", name, solution.replace(*SLIPS[name])))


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
    last = next(number for number, cell in enumerate(lesson.cells) if "def with_kernel" in cell.source)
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


def test_links_lead_somewhere():
    pages = {path: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("d[oa]*/*.md")]}
    pages |= {
        path: "\n".join(cell.source for cell in lesson.cells if cell.cell_type == "markdown")
        for path, lesson in LESSONS.items()
    }
    links = [
        path.parent / target
        for path, text in pages.items()
        for target in re.findall(r"\]\(([\w./]+\.\w+|[\w./]+/)[)#]", text)
    ]
    assert len(links) > 20 and [link for link in links if not link.exists()] == []
