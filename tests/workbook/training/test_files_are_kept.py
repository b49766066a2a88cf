"""No run overwrites a file that is not its own, and no damaged checkpoint is believed."""

import random
import shutil
import zipfile
from pathlib import Path

import meshio
import numpy as np
import pytest
import pyvista
import torch
from pyvista.examples import cells

from gpulab.workbook import train_parts
from gpulab.workbook.data.paraview import write_vtu
from gpulab.workbook.training import predict
from gpulab.workbook.training.checkpoints import read_checkpoint, save_checkpoint
from tests.workbook.training.cases import run

FLAGS = "--mesh a.vtu --targets p --layers 1 --steps 2"


def with_fields(*names):
    mesh = meshio.read("a.vtu")
    meshio.Mesh(mesh.points, mesh.cells, {name: np.ones(80) for name in names}).write("mine.vtu")


def saved_again_with_a_field():
    mesh = pyvista.read("out.vtu")
    mesh["my_error"] = np.ones(80)
    mesh.save("mine.vtu")


USERS_FILES = {
    "named like ours": lambda: with_fields("u_true", "mesh_error"),
    "named as ours": lambda: with_fields("p_predicted", "p_true", "p_error"),
    "saved again": saved_again_with_a_field,
    "edited": lambda: Path("mine.vtu").write_text(Path("out.vtu").read_text().replace("p_true", "measured")),
    "a checkpoint": lambda: shutil.copy("run.pt", "mine.vtu"),
    "a link": lambda: Path("mine.vtu").symlink_to("b.vtu"),
}


@pytest.mark.parametrize("kind", USERS_FILES)
def test_a_users_file_is_not_replaced(cases, kind):
    run(f"{FLAGS} --prediction out.vtu")
    USERS_FILES[kind]()
    before = Path("mine.vtu").read_bytes()
    cause = "mine.vtu exists, and is not an earlier prediction"
    with pytest.raises(SystemExit, match=cause):
        run(f"{FLAGS} --prediction mine.vtu")
    with pytest.raises(ValueError, match=cause):
        predict("run.pt", "a.vtu", output="mine.vtu")
    with pytest.raises(ValueError, match=cause):
        write_vtu("a.vtu", {}, "mine.vtu")
    assert Path("mine.vtu").read_bytes() == before


def test_an_earlier_prediction_is_replaced(cases):
    run(f"{FLAGS} --prediction out.vtu")
    predict("run.pt", "b.vtu", output="out.vtu")
    np.testing.assert_array_equal(pyvista.read("out.vtu").points, meshio.read("b.vtu").points)
    run(f"{FLAGS} --prediction out.vtu")
    np.testing.assert_array_equal(meshio.read("out.vtu").points, meshio.read("a.vtu").points)


def test_written_polyhedra_are_marked_too_and_integers_stay_exact(tmp_path):
    cells.Polyhedron().save(source := tmp_path / "case.vtu")
    for first in (0, 2**24):
        ids = first + np.arange(pyvista.read(source).n_points)
        write_vtu(source, {"id": ids}, tmp_path / "out.vtu")
        assert pyvista.read(tmp_path / "out.vtu")["id"].tolist() == ids.tolist()


@pytest.mark.parametrize(("name", "cause"), [("out.vtu", "out.vtu exists"), ("run.pt", "something else wrote run.pt")])
def test_a_file_that_appears_during_the_run_is_kept(cases, monkeypatch, name, cause):
    wrap = train_parts.DistributedDataParallel

    def write_and_wrap(model):
        Path(name).write_text("another run's work")
        return wrap(model)

    monkeypatch.setattr(train_parts, "DistributedDataParallel", write_and_wrap)
    with pytest.raises(SystemExit, match=cause):
        run(f"{FLAGS} --prediction out.vtu")
    assert Path(name).read_text() == "another run's work"


def test_a_run_leaves_its_checkpoint_and_touches_nothing_else(cases):
    Path("run.pt.draft").write_text("my notes")
    before = {file: file.read_bytes() for file in Path().iterdir()}
    run(f"{FLAGS} --save-every 1")
    Path("run.pt").unlink()
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_a_failed_save_keeps_the_last_checkpoint_and_leaves_no_draft(tmp_path):
    save_checkpoint(tmp_path / "run.pt", {"losses": [1.0]})
    with pytest.raises(TypeError, match="pickle"):
        save_checkpoint(tmp_path / "run.pt", {"losses": (loss for loss in [2.0])})
    assert [torch.load(file)["losses"] for file in tmp_path.iterdir()] == [[1.0]]


def test_links_are_written_through(cases):
    for name in ("run.pt", "out.vtu"):
        Path(name).symlink_to(f"scratch/{name}")
    run(f"{FLAGS} --save-every 1 --prediction out.vtu")
    assert Path("run.pt").is_symlink() and len(torch.load("scratch/run.pt")["losses"]) == 2
    assert Path("out.vtu").is_symlink() and "p_predicted" in meshio.read("scratch/out.vtu").point_data


def flipped(content, bit):
    damaged = bytearray(content)
    damaged[bit // 8] ^= 1 << bit % 8
    return damaged


@pytest.mark.parametrize("source", ["checkpoint_version_1.pt", "checkpoint_version_2.pt", None])
def test_a_flipped_weight_is_refused(cases, source):
    if source:
        shutil.copy(Path(__file__).with_name(source), "run.pt")
    else:
        run(FLAGS)
    content = Path("run.pt").read_bytes()
    weight = torch.load("run.pt")["model"]["decoder.4.weight"].numpy().tobytes()
    Path("run.pt").write_bytes(damaged := flipped(content, 8 * content.index(weight)))
    with pytest.raises(ValueError, match="run.pt is damaged.*checksum"):
        predict("run.pt", "a.vtu")
    with pytest.raises(SystemExit, match="run.pt is damaged.*checksum"):
        run(FLAGS)
    assert Path("run.pt").read_bytes() == damaged


def test_a_flipped_bit_anywhere_is_refused_or_harmless(tmp_path):
    path, weights = tmp_path / "run.pt", torch.arange(1.0, 9)
    save_checkpoint(path, {"weights": weights})
    content = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data/0")).encode()
    entry = content.rindex(name)  # 46 bytes before it tell torch what the member is, and where
    bits = [*range(8 * (entry - 46), 8 * entry), *random.Random(0).sample(range(8 * len(content)), 600)]
    for bit in bits:
        path.write_bytes(flipped(content, bit))
        try:
            state = read_checkpoint(path)
        except ValueError as error:
            assert "is damaged" in str(error)
        else:
            assert state.pop("weights").tolist() == weights.tolist()
            assert state == {"format": "gpulab-checkpoint", "version": 3}


@pytest.mark.parametrize("name", ["blob", "blob.vtk"])
def test_polyhedra_are_written_as_vtu_whatever_a_link_points_to(tmp_path, name):
    cells.Polyhedron().save(source := tmp_path / "case.vtu")
    (link := tmp_path / "out.vtu").symlink_to(tmp_path / name)
    write_vtu(source, {"id": np.arange(4)}, link)
    assert link.is_symlink() and pyvista.read(link, force_ext=".vtu")["id"].tolist() == [0, 1, 2, 3]
