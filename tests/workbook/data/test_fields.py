"""Reading a mesh's fields, and writing values for ParaView."""

import meshio
import numpy as np
import pytest
import pyvista
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulab.workbook import read_fields, read_mesh
from gpulab.workbook.data.paraview import write_vtu

# Points 0 and 3 are in no cell.
POINTS = np.array([[9, 9, 9], [0, 0, 0], [1, 0, 0], [8, 8, 8], [1, 1, 0], [0, 1, 0], [2, 0, 0]], float)
USED = [1, 2, 4, 5, 6]
CELLS = [("quad", [[1, 2, 4, 5]]), ("triangle", [[2, 6, 4]])]


def save_case(path, cells=CELLS, **data):
    meshio.write(path, meshio.Mesh(POINTS, cells, **data), "gmsh22" if path.suffix == ".msh" else None)
    return path


@pytest.mark.parametrize("suffix", [".vtu", ".vtk", ".msh"])
def test_fields_are_row_for_row_with_the_mesh(tmp_path, suffix):
    stress = np.arange(63.0).reshape(7, 9)
    point_data = {"p": np.arange(7.0), "U": POINTS, "stress": stress}
    path = save_case(tmp_path / f"case{suffix}", point_data=point_data)
    fields = read_fields(path, ["U", "stress", "p"])
    assert list(fields) == ["U", "stress", "p"]
    assert read_mesh(path).points.tolist() == POINTS[USED, :2].tolist()
    assert fields["U"].tolist() == POINTS[USED].tolist()
    assert fields["stress"].tolist() == stress[USED].tolist()
    assert fields["p"].tolist() == [[row] for row in USED] and fields["p"].dtype == torch.float32


@given(
    cells=st.lists(st.lists(st.integers(0, 6), min_size=3, max_size=6, unique=True), min_size=1, max_size=8),
    suffix=st.sampled_from([".vtu", ".vtp", ".vtk"]),
)
def test_cell_data_is_the_mean_over_each_points_cells(tmp_path_factory, cells, suffix):
    values = np.random.default_rng(0).random((len(cells), 2))
    surface = pyvista.PolyData.from_irregular_faces(POINTS, cells)
    surface.cell_data["shear"] = values
    path = tmp_path_factory.mktemp("cells") / f"case{suffix}"
    (surface.cast_to_unstructured_grid() if suffix == ".vtu" else surface).save(path)
    expected = [values[[point in cell for cell in cells]].mean(0) for point in sorted(set().union(*cells))]
    np.testing.assert_allclose(read_fields(path, ["shear"], torch.float64)["shear"], expected)


@pytest.mark.parametrize(
    ("suffix", "stored", "dtype"),
    [(".vtu", int, torch.float32), (".vtk", int, torch.int64), (".vtu", float, torch.int32)],
)
def test_cell_labels_are_not_averaged(tmp_path, suffix, stored, dtype):
    path = save_case(tmp_path / f"a{suffix}", cell_data={"material": np.array([[2], [4]], stored)})
    assert read_fields(path, "material", dtype)["material"][:, 0].tolist() == [2, 2, 2, 2, 4]


@given(cells=st.lists(st.lists(st.integers(0, 6), min_size=3, max_size=6, unique=True), min_size=1, max_size=8))
def test_each_point_gets_the_commonest_label_of_its_cells(tmp_path_factory, cells):
    labels = 2**60 + np.random.default_rng(0).integers(0, 2, (len(cells), 2))
    surface = pyvista.PolyData.from_irregular_faces(POINTS, cells)
    surface.cell_data["id"] = labels
    surface.save(path := tmp_path_factory.mktemp("labels") / "a.vtp")
    expected = []
    for point in sorted(set().union(*cells)):
        around = sorted(labels[[point in cell for cell in cells]].tolist())
        expected.append(max(around, key=around.count))
    assert read_fields(path, "id", torch.int64)["id"].tolist() == expected


def test_a_boundary_does_not_dilute_the_values_of_the_cells_inside(tmp_path):
    path = save_case(tmp_path / "a.vtu", [("line", [[1, 2]]), *CELLS], cell_data={"p": [[1000.0], [1.0], [2.0]]})
    assert read_fields(path, ["p"])["p"][:, 0].tolist() == [1, 1.5, 1.5, 1, 2]


def test_point_data_comes_before_cell_data_of_the_same_name(tmp_path):
    path = save_case(tmp_path / "a.vtu", point_data={"pMean": np.arange(7)}, cell_data={"pMean": [[-1], [-1]]})
    assert read_fields(path, "pMean")["pMean"][:, 0].tolist() == USED


def test_a_missing_name_lists_those_present(tmp_path):
    path = save_case(tmp_path / "a.vtu", point_data={"U": POINTS}, cell_data={"p": [[1], [2]]})
    with pytest.raises(ValueError, match="a.vtu: it has no field 'P'. Its fields: 'U', 'p'$"):
        read_fields(path, ["U", "P"])
    with pytest.raises(ValueError, match="Its fields: none$"):
        read_fields(save_case(tmp_path / "a.obj"), ["p"])


def test_values_keep_the_precision_that_is_asked_for(tmp_path):
    point_data = {"p": 101325 + 1e-6 * np.arange(7), "id": 2**60 + np.arange(7), "huge": np.full(7, 1e300)}
    path = save_case(tmp_path / "a.vtu", point_data=point_data)
    assert read_fields(path, ["p"], torch.float64)["p"][:, 0].tolist() == point_data["p"][USED].tolist()
    assert read_fields(path, ["id"], torch.int64)["id"][:, 0].tolist() == point_data["id"][USED].tolist()
    for name, dtype in [("p", torch.int64), ("id", torch.int32), ("p", torch.float16), ("huge", torch.float32)]:
        with pytest.raises(ValueError, match=f"'{name}' has values that {dtype} cannot hold"):
            read_fields(path, [name], dtype)


def test_a_field_of_text_is_refused_by_name(tmp_path):
    surface = pyvista.Cube()
    surface.cell_data["patch"] = ["wall"] * surface.n_cells
    surface.save(tmp_path / "a.vtp")
    assert len(read_mesh(tmp_path / "a.vtp").points) == 8
    with pytest.raises(ValueError, match="'patch' does not hold real numbers"):
        read_fields(tmp_path / "a.vtp", ["patch"])


@pytest.mark.parametrize("suffix", [".vtu", ".vtk"])
@pytest.mark.parametrize(
    "example",
    [
        "Tetrahedron",
        "Voxel",
        "Wedge",
        "Pyramid",
        "QuadraticTetrahedron",
        "QuadraticWedge",
        "HexagonalPrism",
        "Polyhedron",
    ],
)
def test_written_cells_fill_the_same_space(tmp_path, example, suffix):
    from pyvista.examples import cells

    grid = getattr(cells, example)().merge(cells.Hexahedron().translate((5, 0, 0)))
    grid.save(source := tmp_path / f"case{suffix}")
    points = read_mesh(source, torch.float64).points
    write_vtu(source, {"U": points}, tmp_path / "out.vtu")
    written = pyvista.read(tmp_path / "out.vtu")
    assert written["U"].tolist() == written.points.tolist() == points.tolist()
    volumes = [sorted(mesh.linear_copy().compute_cell_sizes()["Volume"]) for mesh in (written, grid)]
    np.testing.assert_allclose(*volumes, rtol=1e-6)


def test_writing_keeps_any_name(tmp_path):
    name, output = 'Δp <"a" & b>', tmp_path / "new folder" / "out.vtu"
    write_vtu(save_case(tmp_path / "case.obj"), {name: torch.arange(5.0)[:, None]}, output)
    written = pyvista.read(output)
    assert written[name].tolist() == [0, 1, 2, 3, 4]
    assert written.points.tolist() == POINTS[USED].tolist() and written.area == 1.5


@pytest.mark.parametrize(
    "rows, output, cause",
    [(7, "out.vtu", "has 5 mesh points"), (5, "out.vtk", "end in .vtu"), (5, "a.vtu", "own file")],
)
def test_a_refused_write_changes_no_file(tmp_path, rows, output, cause):
    source = save_case(tmp_path / "a.vtu")
    before = source.read_bytes()
    with pytest.raises(ValueError, match=cause):
        write_vtu(source, {"p": torch.zeros(rows)}, tmp_path / output)
    assert list(tmp_path.iterdir()) == [source] and source.read_bytes() == before


@pytest.mark.parametrize("suffix", [".vtu", ".vtp"])
@pytest.mark.parametrize("section", ["point_data", "cell_data"])
@pytest.mark.parametrize(("binary", "compression"), [(False, None), (True, None), (True, "zlib")])
def test_a_field_without_its_number_of_components_is_refused(tmp_path, suffix, section, binary, compression):
    plane = pyvista.Plane(i_resolution=2, j_resolution=2)
    grid = plane.cast_to_unstructured_grid() if suffix == ".vtu" else plane
    rows = 9 if section == "point_data" else 4
    getattr(grid, section).update({"U": np.ones((rows, 5)), "p": np.ones(rows)})
    grid.save(path := tmp_path / f"case{suffix}", binary=binary, compression=compression)
    path.write_text(path.read_text().replace(' NumberOfComponents="5"', ""))
    with pytest.raises(ValueError, match=f"'U' has {5 * rows} values, and its header declares {rows}"):
        read_fields(path, ["U"])
    assert read_fields(path, ["p"])["p"].tolist() == [[1]] * 9


def test_an_integer_in_a_text_ply_does_not_wrap(tmp_path):
    properties = "".join(f"property {declared}\n" for declared in ("float x", "float y", "float z", "uchar label"))
    header = f"ply\nformat ascii 1.0\nelement vertex 3\n{properties}element face 1\nproperty list uchar int corners\n"
    (tmp_path / "case.ply").write_text(header + "end_header\n0 0 0 1\n1 0 0 300\n0 1 0 2\n3 0 1 2\n")
    assert read_fields(tmp_path / "case.ply", "label", torch.int64)["label"].tolist() == [[1], [300], [2]]


@pytest.mark.parametrize(("names", "dtype"), [([["p", "U"]], torch.float32), (["p"], np.float64)])
def test_a_wrong_argument_is_not_blamed_on_the_file(tmp_path, names, dtype):
    with pytest.raises(TypeError, match="must be"):
        read_fields(save_case(tmp_path / "case.vtu", point_data={"p": np.arange(7.0)}), names, dtype)
