import shutil
from pathlib import Path

import meshio
import numpy as np
import pytest
import torch

from gpulab.workbook.training import predict
from tests.workbook.training.cases import run, write_case, write_grid

VERSION_2 = Path(__file__).with_name("checkpoint_version_2.pt")  # trained on `write_grid`
NEAR = [
    {"size": 8.5},
    {"side": 10, "size": 9.0},
    {"side": 9, "size": 8.75},
    {"size": 5.0},
    {"side": 16},
    {"side": 5},
    {"corner": (-1, 1)},
    {"inlet": 10 + 1e-6},
]
FAR = [
    ({"size": 7000.0}, "x is 0 to 7000, and was (0 to 7|3.5 with a standard deviation of 2.29)"),
    ({"size": 0.007}, "edge length is 0.001, and was 1"),
    ({"size": 7 / 2.54}, "edge length is 0.394, and was 1"),
    ({"corner": (0, 100)}, "y is 100 to 107, and was"),
    ({"corner": (-7, 0)}, "x is -7 to 0, and was"),
    ({"side": 57}, "edge length is 0.125, and was 1"),
    ({"side": 2}, "edge length is 7, and was 1"),
    ({"inlet": 10.01}, "inlet is 10.01, and was 10"),
]


@pytest.fixture(params=[2, 3], ids=["version 2", "version 3"])
def trained_on_the_grid(request, cases):
    write_grid("grid.vtu")
    if request.param == 2:
        shutil.copy(VERSION_2, "run.pt")
    else:
        run("--mesh grid.vtu --targets p --inputs inlet --layers 1 --steps 1")


def test_a_somewhat_different_mesh_is_served(trained_on_the_grid):
    for change in NEAR:
        write_grid("new.vtu", **change)
        assert predict("run.pt", "new.vtu")["p"].shape == (change.get("side", 8) ** 2, 1)


def test_a_case_far_outside_is_refused_unless_asked_for(trained_on_the_grid):
    for change, cause in FAR:
        write_grid("new.vtu", **change)
        with pytest.raises(ValueError, match=f"new.vtu is far outside.*{cause}.*extrapolate=True"):
            predict("run.pt", "new.vtu", output="out.vtu")
        assert not Path("out.vtu").exists()
        assert predict("run.pt", "new.vtu", extrapolate=True)["p"].isfinite().all()


def test_a_mesh_that_is_refined_along_one_axis_is_refused(cases):
    write_grid("grid.vtu")
    write_grid("new.vtu", rows=65)
    run("--mesh grid.vtu --targets p --steps 1")
    with pytest.raises(ValueError, match="edge length"):
        predict("run.pt", "new.vtu")


def test_a_body_that_moved_inside_its_far_field_is_refused(cases):
    write_grid("grid.vtu", 21, size=2.0, corner=(-1, -1))
    mesh = meshio.read("grid.vtu")
    for name, shift in (("body", 0), ("near", 0.2), ("moved", 0.6)):
        meshio.Mesh(20 * mesh.points**5 + [shift, 0, 0], mesh.cells, mesh.point_data).write(f"{name}.vtu")
    run("--mesh body.vtu --targets p --steps 1")
    assert len(predict("run.pt", "near.vtu")["p"]) == 441
    with pytest.raises(ValueError, match="median x is 0.6, and was 0"):
        predict("run.pt", "moved.vtu")


def test_an_input_must_be_near_its_range_and_in_its_units(cases):
    run("--mesh a.vtu b.vtu c.vtu --targets p --inputs inlet U")
    velocity = write_case("faster.vtu", 2, speed=13.0)[1]["U"]
    write_case("noisy.vtu", 2, U=velocity + [0, 0, 1e-8])
    for file in ("faster.vtu", "noisy.vtu"):
        assert len(predict("run.pt", file)["p"]) == 80
    for changes, cause in [
        ({"inlet": np.full(80, 20.0)}, "inlet is 20, and was 8 to 12"),
        ({"U": velocity + [0, 0, 0.1]}, r"U\[2\] is 0.1, and was 0"),
        ({"U": velocity / 1000}, "U is only -0.01.* to 0.01.*, and was -11.* to 11"),
    ]:
        write_case("new.vtu", 2, **changes)
        with pytest.raises(ValueError, match=cause):
            predict("run.pt", "new.vtu")


@pytest.mark.parametrize("version", [2, 3])
def test_unlike_training_meshes_are_all_served(cases, version):
    write_grid("coarse.vtu", 5, inlet=1.0)
    write_grid("fine.vtu", 17, inlet=50.0, corner=(20, 0))
    run("--mesh coarse.vtu fine.vtu --train-on-all --targets p --inputs inlet --steps 2")
    if version == 2:
        state = torch.load("run.pt")
        del state["ranges"]
        torch.save(state | {"version": 2}, "run.pt")
    assert [len(predict("run.pt", file)["p"]) for file in ("coarse.vtu", "fine.vtu")] == [25, 289]


def test_a_run_measures_the_error_far_outside_and_says_so(cases, capsys):
    write_case("fast.vtu", 2, speed=30.0)
    run("--mesh a.vtu b.vtu fast.vtu --targets p --inputs inlet --prediction out.vtu")
    printed = capsys.readouterr()
    assert "inlet is 30, and was 8 to 12" in printed.err and "Error on the held-out mesh fast.vtu" in printed.out
    assert "p_error" in meshio.read("out.vtu").point_data
