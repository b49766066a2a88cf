"""A dtype that would change what a file's numbers mean is refused, in every reader."""

import ase
import meshio
import numpy as np
import pytest
import pyvista
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulab.workbook import read_fields, read_mesh, read_points, read_structure

SQUARE = np.array([[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
ON_A_MAP = np.array([500_000, 5_400_000, 0])  # where float32 has steps of 0.03 and 0.5
FAR_SQUARE = ON_A_MAP + 0.1 * SQUARE


def save_square(path, points=SQUARE, **point_data):
    mesh = meshio.Mesh(points, [("triangle", [[0, 1, 2], [0, 2, 3]])], point_data)
    meshio.write(path, mesh, "gmsh22" if path.suffix == ".msh" else None)
    return path


@pytest.mark.parametrize("suffix", [".vtu", ".vtk", ".msh", ".obj", ".stl", ".ply"])
@pytest.mark.parametrize("read", [read_points, lambda *args: read_mesh(*args).points], ids=["points", "mesh"])
def test_points_that_would_merge_ask_for_float64(tmp_path, suffix, read):
    path = save_square(tmp_path / f"a{suffix}", FAR_SQUARE)
    with pytest.raises(ValueError, match="float32 would merge distinct points: pass dtype=torch.float64"):
        read(path)
    assert sorted(read(path, torch.float64)[:, :2].tolist()) == sorted(FAR_SQUARE[:, :2].tolist())


ROWS = "".join("{} {} {}\n".format(*point) for point in FAR_SQUARE)
XML_POINTS = f'<Points><DataArray type="Float32" NumberOfComponents="3" format="ascii">{ROWS}</DataArray></Points>'
XML_QUAD = """<DataArray type="Int32" Name="connectivity" format="ascii">0 1 2 3</DataArray>
<DataArray type="Int32" Name="offsets" format="ascii">4</DataArray>"""
LEGACY = "# vtk DataFile Version 3.0\nmap\nASCII\nDATASET "
DECLARED_AS_FLOAT32 = {
    "a.ply": "ply\nformat ascii 1.0\nelement vertex 4\nproperty float x\nproperty float y\nproperty float z\n"
    f"end_header\n{ROWS}",
    "a.vtk": f"{LEGACY}POLYDATA\nPOINTS 4 float\n{ROWS}POLYGONS 1 5\n4 0 1 2 3\n",
    "grid.vtk": f"{LEGACY}RECTILINEAR_GRID\nDIMENSIONS 2 2 1\nX_COORDINATES 2 float\n500000 500000.1\n"
    "Y_COORDINATES 2 float\n5400000 5400000.1\nZ_COORDINATES 1 float\n0\n",
    "image.vtk": f"{LEGACY}STRUCTURED_POINTS\nDIMENSIONS 2 2 1\nORIGIN 500000 5400000 0\nSPACING 0.1 0.1 1\n",
    "a.vtp": '<VTKFile type="PolyData"><PolyData><Piece NumberOfPoints="4" NumberOfPolys="1">'
    f"{XML_POINTS}<Polys>{XML_QUAD}</Polys></Piece></PolyData></VTKFile>",
    "a.vtu": '<VTKFile type="UnstructuredGrid"><UnstructuredGrid><Piece NumberOfPoints="4" NumberOfCells="1">'
    f'{XML_POINTS}<Cells>{XML_QUAD}<DataArray type="UInt8" Name="types" format="ascii">9</DataArray></Cells>'
    "</Piece></UnstructuredGrid></VTKFile>",
}


@pytest.mark.parametrize("name", DECLARED_AS_FLOAT32)
def test_text_keeps_the_digits_that_its_declared_type_would_lose(tmp_path, name):
    (tmp_path / name).write_text(DECLARED_AS_FLOAT32[name])
    assert sorted(read_points(tmp_path / name, torch.float64).tolist()) == sorted(FAR_SQUARE.tolist())


@pytest.mark.parametrize(
    ("points", "dtype", "cause"),
    [
        (ON_A_MAP + 0.7 * SQUARE, torch.float32, "would change"),
        (1e39 * SQUARE, torch.float32, "float32 would overflow"),
        (1e5 * SQUARE, torch.float16, "float16 would overflow"),
        (1e-50 * SQUARE, torch.float32, "would merge"),
        (100 + 0.1 * SQUARE, torch.bfloat16, "bfloat16 would merge"),
        (np.r_[FAR_SQUARE[1:], [[0, 0, 0]]], torch.float32, "would merge"),
        (0.5 * SQUARE, torch.int64, "int64 cannot hold"),
    ],
)
@pytest.mark.parametrize("read", [read_points, read_mesh])
def test_coordinates_that_the_dtype_would_ruin(tmp_path, points, dtype, cause, read):
    with pytest.raises(ValueError, match=f"Cannot read .*a.vtu: .*{cause}"):
        read(save_square(tmp_path / "a.vtu", points), dtype)


@given(size=st.floats(-3, 4), seed=st.integers(0, 100))
def test_a_mesh_is_refused_just_when_an_edge_would_be_distorted(tmp_path_factory, size, seed):
    points = ON_A_MAP + 10**size * (SQUARE + 0.2 * np.random.default_rng(seed).random((4, 3)))
    path = save_square(tmp_path_factory.mktemp("sizes") / "a.vtu", points)
    starts, ends = [0, 1, 2, 3, 0, 1], [1, 2, 3, 0, 2, 3]  # the last pair is no edge
    rounded = points.astype(np.float32).astype(np.float64)
    exact = points[starts] - points[ends]
    errors = np.linalg.norm(rounded[starts] - rounded[ends] - exact, axis=1) / np.linalg.norm(exact, axis=1)
    if errors[:5].max() > 0.01:
        with pytest.raises(ValueError, match="float64"):
            read_mesh(path)
    elif errors.max() <= 0.01:
        assert read_mesh(path).points.tolist() == rounded.tolist()


def test_harmless_rounding_is_served(tmp_path):
    random = np.random.default_rng(0).random((200_000, 3)) * [1, 1, 0]
    seam = [[1, np.sin(0), 0], [1 + 2e-16, np.sin(2 * np.pi), 0], [1, 0, 0]]
    for points in (random, np.array(seam), ON_A_MAP + 1000.1 * SQUARE, ON_A_MAP + SQUARE):
        np.save(tmp_path / "a.npy", points)
        assert np.array_equal(read_points(tmp_path / "a.npy"), points.astype(np.float32))


def save_boundary_layer(path, first):
    """An O-grid round an ellipse of chord 1, whose cells grow from that height to a far field."""
    angles, heights = np.linspace(0, 2 * np.pi, 33)[:, None], np.r_[0, np.geomspace(first, 50, 40)]
    x, y = 0.5 + (0.5 + heights) * np.cos(angles), (0.06 + heights) * np.sin(angles)
    grid = pyvista.StructuredGrid(x, y, 0 * x)
    grid.cast_to_unstructured_grid().save(path)
    return grid.points.astype(np.float32)


def test_a_boundary_layer_is_served_unless_its_cells_are_ruined(tmp_path):
    expected = save_boundary_layer(path := tmp_path / "a.vtu", first=1e-6)
    assert np.array_equal(read_points(path), expected) and np.array_equal(read_mesh(path).points, expected[:, :2])
    save_boundary_layer(path, first=1e-7)
    with pytest.raises(ValueError, match="float64"):
        read_mesh(path)


def test_text_that_declares_float32_keeps_a_boundary_layers_digits(tmp_path):
    points = [[0, 0, 0], [0.7, 0, 0], [0.700001, 0, 0], [0, 1, 0]]
    rows = "".join("{} {} {}\n".format(*point) for point in points)
    (tmp_path / "a.vtk").write_text(DECLARED_AS_FLOAT32["a.vtk"].replace(ROWS, rows))
    assert read_points(tmp_path / "a.vtk", torch.float64).tolist() == points


def test_two_blocks_may_meet_within_a_meshers_tolerance(tmp_path):
    points = np.r_[SQUARE, SQUARE + [1 + 2e-12, 0, 0]]
    meshio.Mesh(points, [("quad", [[0, 1, 2, 3], [4, 5, 6, 7]])]).write(tmp_path / "a.vtu")
    assert np.array_equal(read_mesh(tmp_path / "a.vtu").points, points[:, :2].astype(np.float32))


def test_fields_do_not_need_the_points_to_fit(tmp_path):
    path = save_square(tmp_path / "a.vtu", FAR_SQUARE, p=np.arange(4.0))
    for dtype in (torch.float32, torch.int64):
        assert read_fields(path, "p", dtype)["p"].tolist() == [[0], [1], [2], [3]]


@pytest.mark.parametrize(
    ("suffix", "ids", "narrow", "wide"),
    [
        (".vtu", 2**24 + np.arange(4), torch.float32, torch.float64),
        (".vtu", 2**53 + np.arange(4), torch.float64, torch.int64),
        (".vtu", 2**63 + np.arange(4, dtype=np.uint64), torch.int64, torch.uint64),
        (".vtu", -np.arange(4), torch.uint8, torch.int64),
        (".msh", 2.0**24 + np.arange(4), torch.float32, torch.float64),
        (".vtu", 1e-50 * np.arange(4), torch.float32, torch.float64),
    ],
)
def test_a_field_is_exact_or_names_the_dtype_that_holds_it(tmp_path, suffix, ids, narrow, wide):
    path = save_square(tmp_path / f"a{suffix}", id=ids)
    with pytest.raises(ValueError, match=f"'id' has values that {narrow} cannot hold: pass dtype={wide}"):
        read_fields(path, "id", narrow)
    assert read_fields(path, "id", wide)["id"][:, 0].tolist() == ids.tolist()


def test_large_and_small_quantities_are_only_rounded(tmp_path):
    fields = {"modulus": np.array([2.1e11, 7e10, 1e20, 3]), "trace": np.array([1e-60, 0.1, np.nan, np.inf])}
    read = read_fields(save_square(tmp_path / "a.vtu", **fields), fields)
    for name, values in fields.items():
        np.testing.assert_array_equal(read[name][:, 0], values.astype(np.float32))


def test_cell_ids_are_exact_too(tmp_path):
    plane = pyvista.Plane(i_resolution=1, j_resolution=1)
    plane.cell_data["id"] = [2**24 + 1]
    plane.save(tmp_path / "a.vtp")
    with pytest.raises(ValueError, match="float32 cannot hold"):
        read_fields(tmp_path / "a.vtp", "id")


@pytest.mark.parametrize(
    "atoms",
    [
        ase.Atoms("CO", [(0, 0, 0), (1e39, 0, 0)]),
        ase.Atoms("CO", [(1e8, 0, 0), (1e8 + 1.1, 0, 0)]),
        ase.Atoms("CO", [(0, 0, 0), (1.1, 0, 0)], cell=(5, 5, 1e39), pbc=True),
    ],
    ids=["overflow", "merged", "cell"],
)
def test_structures(tmp_path, atoms):
    atoms.write(tmp_path / "a.traj")
    with pytest.raises(ValueError, match="a.traj: .*float32 would .*: pass dtype=torch.float64"):
        read_structure(tmp_path / "a.traj")
    assert read_structure(tmp_path / "a.traj", torch.float64).positions.tolist() == atoms.positions.tolist()


def test_huge_floats_are_not_taken_for_ids(tmp_path):
    density = np.array([2.0**52 + 1, 3e16, 7e16, 9e16])
    field = read_fields(save_square(tmp_path / "a.vtu", density=density), "density")["density"]
    np.testing.assert_allclose(field[:, 0], density, rtol=1e-7)


@pytest.mark.parametrize("missing", [1e30, np.inf, np.nan])
def test_a_mark_for_a_missing_id_does_not_hide_the_others(tmp_path, missing):
    path = save_square(tmp_path / "a.vtu", id=np.array([2**24, 2**24 + 1, missing, missing]))
    with pytest.raises(ValueError, match="pass dtype=torch.float64"):
        read_fields(path, "id")
