"""The lessons' own solutions, run as a reader would: pasted over the exercise's cell."""

import importlib.util
import re

import nbformat
import pytest

from tests.helpers import ROOT

LESSONS = {path: nbformat.read(path, 4) for path in sorted((ROOT / "notebooks").glob("*.ipynb"))}
FOLDED = {  # the cell after each exercise, with its hint and its solution
    re.search(r"check_exercise\((\w+)\)", cell.source)[1]: after.source
    for lesson in LESSONS.values()
    for cell, after in zip(lesson.cells, lesson.cells[1:], strict=False)
    if "exercise" in cell.metadata.get("tags", [])
}
RANKINGS = {  # the cell of each exercise that asks which kernel is faster, and the folded answer after it
    re.search(r'check_ranking\("(\w+)"', cell.source)[1]: (cell.source, after.source)
    for lesson in LESSONS.values()
    for cell, after in zip(lesson.cells, lesson.cells[1:], strict=False)
    if "ranking" in cell.metadata.get("tags", [])
}
IMPORTS = """import torch
import warp as wp
from gpulab import workbook as wb
from gpulab.workbook import run_kernel
from gpulab.workbook.exercises import check_exercise, check_ranking
wp.set_module_options({"enable_backward": False})
"""


def solution(name):
    folded = RANKINGS[name][1] if name in RANKINGS else FOLDED[name]
    return re.search(r"<summary>Solution</summary>.*?```python\n(.*?)```", folded, re.DOTALL)[1]


def run_cell(folder, source, from_earlier_cells=None):
    """From a file, since Warp and Triton read a kernel's source."""
    path = folder / f"cell_{len(list(folder.iterdir()))}.py"
    path.write_text(IMPORTS + source)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(f"{folder.name}_{path.stem}", path))
    vars(module).update(from_earlier_cells or {})
    module.__spec__.loader.exec_module(module)
    return vars(module)


def assert_solved(folder, capsys, name):
    run_cell(folder, solution(name))
    assert f"{name}: correct" in capsys.readouterr().out


def assert_slip_is_named(folder, name, right, wrong, words):
    """The solution with `wrong` in place of `right` must fail, with `words` in the message."""
    assert right in solution(name)
    with pytest.raises(Exception) as failure:
        run_cell(folder, solution(name).replace(right, wrong))
    message = " ".join([str(failure.value), *getattr(failure.value, "__notes__", [])])
    assert words in " ".join(message.split())
