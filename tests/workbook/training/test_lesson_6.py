"""The first section of lesson 6, with the variables at its top set as a reader would set them."""

import re

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest
import pyvista

from gpulab import workbook as wb
from tests.helpers import ROOT
from tests.workbook.training.cases import write_case


def run_lesson(monkeypatch, **variables):
    """Returns the lesson's variables, and its notes and captions."""
    cells = nbformat.read(ROOT / "notebooks/06_meshgraphnet.ipynb", 4).cells
    end = next(number for number, cell in enumerate(cells) if cell.source.startswith("## One block"))
    code = "\n".join(cell.source for cell in cells[:end] if cell.cell_type == "code")
    for name, value in variables.items():
        code, count = re.subn(rf"(?m)^{name} = .*", f"{name} = {value!r}", code)
        assert count == 1
    names, said = {}, []
    monkeypatch.setattr(wb, "note", said.append)
    monkeypatch.setattr(wb, "show", said.append)
    with plt.rc_context():
        exec(code, names)
        names["figure"] = plt.gcf()
        names["figure"].canvas.draw()
    plt.close()
    return names, said


@pytest.mark.parametrize(("dimensions", "field"), [(2, "p"), (3, "U")])
def test_it_learns_the_readers_field_and_holds_the_last_file_out(cases, monkeypatch, dimensions, field):
    for name, speed in zip(cases, (9.0, 11.0, 10.0), strict=True):
        truth = write_case(f"{name}.vtu", int(speed), dimensions=dimensions, speed=speed)[1][field]
    names, said = run_lesson(monkeypatch, MESH=["a.vtu", "b.vtu", "c.vtu"], FIELD=field, INPUTS=["inlet"], STEPS=120)
    np.testing.assert_array_equal(names["truth"], truth)
    assert np.linalg.norm(names["prediction"].numpy() - truth) < 0.5 * np.linalg.norm(truth - truth.mean(0))
    assert all("c.vtu, which is held out" in text and "wind" not in text.lower() for text in said)
    assert ("cut open" in said[-1]) == (dimensions == 3)


@pytest.mark.parametrize(("field", "words"), [("p", "a.vtu, which the model also trains on"), (None, "built-in flow")])
def test_it_says_what_one_file_is_tested_on(cases, monkeypatch, field, words):
    assert words in run_lesson(monkeypatch, MESH="a.vtu", FIELD=field, STEPS=5)[1][0]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_mesh_that_is_flat_or_one_cell_thick_is_drawn_in_its_plane(cases, monkeypatch, depth):
    grid = pyvista.ImageData(dimensions=(6, depth, 5)).cast_to_unstructured_grid()
    grid["p"] = grid.points[:, 0]
    grid.save("thin.vtu")
    axes = run_lesson(monkeypatch, MESH="thin.vtu", FIELD="p", STEPS=5)[0]["figure"].axes[0]
    assert (axes.name, axes.get_xlabel(), axes.get_ylabel()) == ("rectilinear", "x", "z")


def test_a_coarse_mesh_is_in_view_whole(cases, monkeypatch):
    write_case("coarse.vtu", 0, nodes=12)
    names, said = run_lesson(monkeypatch, MESH="coarse.vtu", STEPS=5)
    assert names["mesh"].points.abs().max() <= names["figure"].axes[0].get_xlim()[1]
    assert "12 nodes" in said[-1]
