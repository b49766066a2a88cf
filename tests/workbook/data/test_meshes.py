import meshio
import numpy as np
import pytest
import torch

from gpulab.workbook import read_mesh, read_points
from gpulab.workbook.data.geometry import ahmed_body, cylinder_mesh
from tests.helpers import real_data
from tests.workbook.data.saved_as import SAVED_AS, awkward_copy

CORNERS, FACES = (
    np.array([[0, 0, 0], [0, 0, 1.5], [0, 1, 0], [2, 0, 0]]),
    np.array([[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]]),
)


def write_mesh(path, binary):
    options = {"binary": binary} if path.suffix in (".stl", ".ply", ".vtu", ".msh") else {}
    cells = [("tetra", [[0, 1, 2, 3]])] if path.suffix == ".su2" else [("triangle", FACES)]
    meshio.write(path, meshio.Mesh(CORNERS, cells), file_format="gmsh22" if path.suffix == ".msh" else None, **options)
    return path.read_bytes()


@pytest.mark.parametrize("suffix", [".stl", ".obj", ".ply", ".vtu", ".msh", ".su2"])
@pytest.mark.parametrize("how, binary", [*((how, False) for how in SAVED_AS), ("gzipped", True)])
def test_meshes_as_people_save_them(tmp_path, suffix, how, binary):
    path = awkward_copy(tmp_path, suffix, write_mesh(tmp_path / f"clean{suffix}", binary), how)
    assert read_points(path).tolist() == CORNERS.tolist()
    assert read_mesh(path).edge_index.shape == (2, 12)


def test_npy_and_obj_with_normals_and_colors(tmp_path):
    np.save(tmp_path / "flat.npy", CORNERS[:, :2])
    assert read_points(tmp_path / "flat.npy").tolist() == (CORNERS * [1, 1, 0]).tolist()
    (tmp_path / "a.obj").write_text("v 0 0 0 1 1 1\nv 1 0 0 1 1 1\nv 0 1 2 1 1 1\nvn 0 0 1\nf 1//1 -2//1 -1//1\n")
    assert read_mesh(tmp_path / "a.obj").edge_index.shape == (2, 6)
    assert read_points(tmp_path / "a.obj").tolist() == [[0, 0, 0], [1, 0, 0], [0, 1, 2]]


def test_generated_geometry():
    body = ahmed_body(50_000)
    torch.testing.assert_close(body.amax(0) - body.amin(0), torch.tensor([1.044, 0.389, 0.288]))
    assert body[body[:, 0] > 1.0439, 2].max() == pytest.approx(0.05 + 0.288 - 0.222 * np.sin(np.radians(25)), abs=1e-3)
    points, edge_index = cylinder_mesh(10_000)
    assert 5.9 < edge_index.shape[1] / len(points) <= 6 and abs(len(points) - 10_000) < 60


@pytest.mark.parametrize("name, points", [("cfd/mesh_NACA0012_inv.su2", 5233), ("cfd/inc-cylinder.msh", 7345)])
def test_real_meshes(name, points):
    assert len(read_points(real_data(name))) == points
    mesh = read_mesh(real_data(name))
    assert mesh.points.shape[1] == 2 and mesh.edge_index[1].bincount().min() >= 2


@pytest.mark.parametrize("suffix", [".ply", ".stl"])
def test_no_part_of_a_mesh_is_lost_silently(tmp_path, suffix):
    path = tmp_path / f"part{suffix}"
    whole = write_mesh(path, binary=False)
    path.write_bytes({".ply": whole[:-9], ".stl": whole + whole[:200]}[suffix])
    with pytest.raises(ValueError, match="cut short|endsolid"):
        read_mesh(path)
