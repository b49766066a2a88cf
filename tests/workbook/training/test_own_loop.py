"""The training loop of docs/training.md, with the variables at its top set as a reader would set them."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
import pyvista

from gpulab import workbook as wb
from tests.helpers import ROOT
from tests.workbook.training.cases import write_case

pytestmark = pytest.mark.slow


def run_loop(monkeypatch, **variables):
    """Returns the loop's variables, and its figure's caption."""
    page = (ROOT / "docs/training.md").read_text()
    code = re.search(r"## Your own training loop.*?```python\n(.*?)```", page, re.DOTALL)[1]
    for name, value in variables.items():
        code, count = re.subn(rf"(?m)^{name} = .*", f"{name} = {value!r}", code)
        assert count == 1
    names, captions = {}, []
    monkeypatch.setattr(wb, "show", captions.append)
    with plt.rc_context():
        exec(code, names)
        names["figure"] = plt.gcf()
        names["figure"].canvas.draw()
    plt.close()
    return names, captions[0]


@pytest.mark.parametrize(("dimensions", "field"), [(2, "p"), (3, "U")])
def test_it_learns_the_readers_field_and_holds_the_last_file_out(cases, monkeypatch, dimensions, field):
    for name, speed in zip(cases, (9.0, 11.0, 10.0), strict=True):
        truth = write_case(f"{name}.vtu", int(speed), dimensions=dimensions, speed=speed)[1][field]
    names, caption = run_loop(monkeypatch, FIELD=field, STEPS=120)
    np.testing.assert_array_equal(names["truth"], truth)
    assert np.linalg.norm(names["prediction"].numpy() - truth) < 0.5 * np.linalg.norm(truth - truth.mean(0))
    assert "c.vtu, which is held out" in caption
    assert ("cut open" in caption) == (dimensions == 3)


@pytest.mark.parametrize("depth", [1, 2])
def test_one_mesh_that_is_flat_or_one_cell_thick_is_drawn_in_its_plane(cases, monkeypatch, depth):
    grid = pyvista.ImageData(dimensions=(6, depth, 5)).cast_to_unstructured_grid()
    grid["p"] = grid.points[:, 0]
    grid.save("thin.vtu")
    names, caption = run_loop(monkeypatch, FILES=["thin.vtu"], INPUTS=[], STEPS=5)
    axes = names["figure"].axes[0]
    assert (axes.name, axes.get_xlabel(), axes.get_ylabel()) == ("rectilinear", "x", "z")
    assert "thin.vtu, which the model also trains on" in caption
