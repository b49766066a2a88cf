import meshio
import numpy as np
import pytest
import torch

from gpulab.workbook.training.simulations import read_simulations
from tests.workbook.training.cases import run, write_grid


def write_again(source, path, *, order=None, dtype=np.float64, added=0.0):
    """The same case with its nodes in another order or precision, and perhaps another pressure."""
    mesh = meshio.read(source)
    order = np.arange(len(mesh.points)) if order is None else order
    cells = [(block.type, order.argsort()[block.data]) for block in mesh.cells]
    mesh.point_data["p"] = mesh.point_data["p"] + added
    fields = {name: values[order].astype(dtype) for name, values in mesh.point_data.items()}
    meshio.Mesh(mesh.points[order].astype(dtype), cells, fields).write(path)


@pytest.mark.parametrize("flags", ["", "c.vtu", "--train-on-all", "c.vtu --inputs inlet"])
def test_frames_that_nothing_tells_apart_are_refused(cases, flags):
    x = write_grid("0.vtu")
    write_grid("1.vtu", p=x + 0.1)
    with pytest.raises(SystemExit, match="0.vtu and 1.vtu have the same mesh.*differ in p, so nothing tells them"):
        run(f"--targets p --mesh 0.vtu 1.vtu {flags}")


@pytest.mark.parametrize("change", [{"order": np.random.default_rng(0).permutation(80)}, {"dtype": np.float32}])
def test_another_order_or_precision_does_not_make_another_case(cases, change):
    write_again("a.vtu", "frame.vtu", added=5.0, **change)
    write_again("a.vtu", "copy.vtu", **change)
    with pytest.raises(ValueError, match="a.vtu and frame.vtu have the same mesh and the same U"):
        read_simulations(["a.vtu", "b.vtu", "frame.vtu", "c.vtu"], ["p"], ["U"])
    with pytest.raises(ValueError, match="copy.vtu cannot be held out: it has the same data as a.vtu"):
        read_simulations(["a.vtu", "b.vtu", "copy.vtu"], ["p"], ["U"])
    assert len(read_simulations(["a.vtu", "copy.vtu", "b.vtu"], ["p"], ["U"])[0]) == 2


@pytest.mark.parametrize(
    "change", [{"inlet": 10.001}, {"inlet": 10 + 1e-3 * (np.arange(64) == 5)}, {"size": 7.01}, {"corner": (0, 0.01)}]
)
def test_a_small_change_of_the_inputs_tells_cases_apart(cases, change):
    x = write_grid("0.vtu")
    write_grid("1.vtu", p=x + 1, **change)
    run("--mesh 0.vtu 1.vtu --train-on-all --targets p --inputs inlet --steps 2")
    assert len(torch.load("run.pt")["meshes"]) == 2


def test_other_edges_on_the_same_points_tell_cases_apart(cases):
    points = np.array([[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
    for number, bars in enumerate(([[0, 1], [1, 2], [2, 3]], [[0, 1], [0, 2], [0, 3]])):
        meshio.Mesh(points, [("line", np.array(bars))], {"p": points[:, number]}).write(f"{number}.vtu")
    assert read_simulations(["0.vtu", "1.vtu"], ["p"], [])[1].file == "1.vtu"


def test_the_frames_of_a_decaying_wave_are_not_matched_pair_by_pair(cases, monkeypatch):
    x = write_grid("grid.vtu")
    wave = np.cos(np.pi * (x + 0.5) / 4)  # it has no mean and no trend
    for frame in range(3):
        write_grid(f"{frame}.vtu", u=wave / (1 + frame), p=x + frame)
    monkeypatch.setattr("scipy.spatial.KDTree", lambda nodes: pytest.fail("the nodes of two frames were matched"))
    assert len(read_simulations(["0.vtu", "1.vtu", "2.vtu"], ["p"], ["u"])[0]) == 2
