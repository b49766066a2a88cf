"""VTU, VTP and legacy VTK. VTK itself writes the files, and says what their edges are."""

import re
from pathlib import Path

import numpy as np
import pytest
import pyvista
import torch
from vtkmodules.vtkFiltersSources import vtkCellTypeSource
from vtkmodules.vtkIOLegacy import vtkUnstructuredGridWriter
from vtkmodules.vtkIOXML import vtkXMLUnstructuredGridWriter

from gpulab.workbook import read_fields, read_mesh, read_points
from tests.helpers import run_python
from tests.workbook.data.mesh_edges import edges_between, edges_in, numbered_edges, saved
from tests.workbook.data.saved_as import SAVED_AS, awkward_copy

CELL_TYPES = [
    *("LINE", "TRIANGLE", "QUAD", "TETRA", "HEXAHEDRON", "WEDGE", "PYRAMID"),
    *("PENTAGONAL_PRISM", "HEXAGONAL_PRISM", "POLYHEDRON", "CUBIC_LINE"),
    *(f"QUADRATIC_{shape}" for shape in ("EDGE", "TRIANGLE", "QUAD", "TETRA", "HEXAHEDRON", "WEDGE", "PYRAMID")),
    *("BIQUADRATIC_QUAD", "TRIQUADRATIC_HEXAHEDRON", "TRIQUADRATIC_PYRAMID", "BEZIER_TRIANGLE", "BEZIER_HEXAHEDRON"),
    *(f"LAGRANGE_{shape}" for shape in ("CURVE", "TRIANGLE", "QUADRILATERAL", "TETRAHEDRON", "HEXAHEDRON", "WEDGE")),
]

# A tetrahedron, and a polyhedron in the layout that OpenFOAM writes.
FOAM_VTU = """<?xml version="1.0"?>
<VTKFile type="UnstructuredGrid" version="0.1" byte_order="LittleEndian"><UnstructuredGrid>
<Piece NumberOfPoints="5" NumberOfCells="2">
<Points><DataArray type="Float32" NumberOfComponents="3" format="ascii">0 0 0 1 0 0 0 1 0 0 0 1 1 1 1</DataArray>
</Points>
<Cells><DataArray type="Int32" Name="connectivity" format="ascii">0 1 2 3 1 2 3 4</DataArray>
<DataArray type="Int32" Name="offsets" format="ascii">4 8</DataArray>
<DataArray type="UInt8" Name="types" format="ascii">10 42</DataArray>
<DataArray type="Int32" Name="faces" format="ascii">4 3 1 3 2 3 1 2 4 3 2 3 4 3 3 1 4</DataArray>
<DataArray type="Int32" Name="faceoffsets" format="ascii">-1 17</DataArray></Cells>
<CellData><DataArray type="Float32" Name="p" format="ascii">10 20</DataArray></CellData>
</Piece></UnstructuredGrid></VTKFile>
"""


def grid_of(cell_type):
    """A few cells, with a point field `U` that equals the points, and a cell field `p`."""
    source = vtkCellTypeSource()
    source.SetCellType(pyvista.CellType[cell_type])
    source.SetBlocksDimensions(2, 2, 1)
    source.Update()
    grid = pyvista.wrap(source.GetOutput())
    grid.clear_data()
    grid.point_data["U"] = grid.points.copy()
    grid.cell_data["p"] = np.random.default_rng(0).random(grid.n_cells)
    return grid


def vtk_pairs(grid):
    """A curved edge lists its two ends first, except on a Lagrange tetrahedron, whose points run along it."""
    pairs = []
    for index in range(grid.n_cells):
        cell = grid.GetCell(index)
        for number in range(cell.GetNumberOfEdges() or 1):
            edge = cell.GetEdge(number) if cell.GetNumberOfEdges() else cell
            in_a_row = cell.GetCellType() == pyvista.CellType.LAGRANGE_TETRAHEDRON
            pairs.append((edge.GetPointId(0), edge.GetPointId(edge.GetNumberOfPoints() - 1 if in_a_row else 1)))
    return pairs


def vtk_edges(grid):
    return edges_between(grid.points, vtk_pairs(grid))


def assert_reads_as(path, grid):
    mesh, fields = read_mesh(path, torch.float64), read_fields(path, ["U", "p"], torch.float64)
    corners = np.unique(vtk_pairs(grid))
    assert edges_in(mesh) == vtk_edges(grid)
    assert torch.equal(fields["U"][:, : mesh.points.shape[1]], mesh.points)
    expected = np.c_[grid.points, grid.cell_data_to_point_data()["p"]][corners]
    np.testing.assert_allclose(sorted(torch.cat([fields["U"], fields["p"]], 1).tolist()), sorted(expected.tolist()))


@pytest.mark.parametrize("suffix", [".vtu", ".vtk"])
@pytest.mark.parametrize("cell_type", CELL_TYPES)
def test_every_kind_of_cell(tmp_path, cell_type, suffix):
    grid = grid_of(cell_type)
    grid.save(tmp_path / f"a{suffix}")
    assert_reads_as(tmp_path / f"a{suffix}", grid)
    assert read_points(tmp_path / f"a{suffix}").tolist() == grid.points.tolist()


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("version", [42, 51])
def test_both_legacy_versions_with_polyhedra_beside_other_cells(tmp_path, version, binary):
    grid = grid_of("POLYHEDRON").merge(grid_of("WEDGE").translate((0, 0, 1)))
    grid.point_data["U"] = grid.points.copy()
    writer = vtkUnstructuredGridWriter(file_name=str(tmp_path / "a.vtk"), file_version=version, file_type=1 + binary)
    writer.SetInputData(grid)
    writer.Write()
    assert_reads_as(tmp_path / "a.vtk", grid)


def save_vtu(path, grid, mode, compressor, header_bits=32):
    writer = vtkXMLUnstructuredGridWriter(file_name=str(path), header_type=header_bits)
    getattr(writer, f"SetDataModeTo{mode.replace('Raw', 'Appended')}")()
    getattr(writer, f"SetCompressorTypeTo{compressor}")()
    writer.SetEncodeAppendedData(mode != "Raw")
    writer.SetInputData(grid)
    writer.Write()
    return path.read_bytes()


@pytest.mark.parametrize("header_bits", [32, 64])
@pytest.mark.parametrize("compressor", ["None", "ZLib", "LZMA"])
@pytest.mark.parametrize("mode", ["Ascii", "Binary", "Appended", "Raw"])
def test_every_vtu_encoding(tmp_path, mode, compressor, header_bits):
    grid = grid_of("QUADRATIC_TETRA")
    save_vtu(tmp_path / "a.vtu", grid, mode, compressor, header_bits)
    expected = vtk_edges(grid)
    mesh = read_mesh(tmp_path / "a.vtu")
    assert edges_in(mesh) == expected
    assert torch.equal(read_fields(tmp_path / "a.vtu", ["U"])["U"], mesh.points)


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_polyhedron_as_openfoam_writes_it(tmp_path, how):
    path = awkward_copy(tmp_path, ".vtu", FOAM_VTU.encode(), how)
    assert numbered_edges(read_mesh(path)) == "0-1 0-2 0-3 1-2 1-3 1-4 2-3 2-4 3-4"
    assert read_fields(path, ["p"])["p"].tolist() == [[10], [15], [15], [15], [20]]


@pytest.mark.parametrize("suffix", [".vtp", ".vtk"])
@pytest.mark.parametrize("how, binary", [*((how, False) for how in SAVED_AS), ("clean", True), ("gzipped", True)])
def test_a_surface_of_vertices_lines_polygons_and_strips(tmp_path, suffix, how, binary):
    points = np.random.default_rng(0).integers(0, 99, (13, 3)).astype(float)
    surface = pyvista.PolyData(
        points, verts=[1, 12], lines=[3, 0, 1, 2], faces=[5, 3, 4, 5, 6, 7], strips=[4, 8, 9, 10, 11]
    )
    surface.cell_data["p"] = [1.0, 2, 3, 4]
    surface.save(tmp_path / f"clean{suffix}", binary=binary)
    path = awkward_copy(tmp_path, suffix, (tmp_path / f"clean{suffix}").read_bytes(), how)
    assert read_points(path).tolist() == points.tolist()
    assert numbered_edges(read_mesh(path)) == "0-1 1-2 3-4 3-7 4-5 5-6 6-7 8-9 8-10 9-10 9-11 10-11"
    assert read_fields(path, ["p"])["p"][:, 0].tolist() == [2] * 3 + [3] * 5 + [4] * 4


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("kind", ["image", "rectilinear", "structured"])
def test_legacy_grids(tmp_path, kind, depth):
    grid = pyvista.ImageData(dimensions=(4, 3, depth))
    if kind != "image":
        grid = getattr(grid, f"cast_to_{kind}_grid")()
    grid.point_data["U"] = np.array(grid.points)
    grid.cell_data["p"] = np.arange(grid.n_cells, dtype=float)
    grid.save(tmp_path / "a.vtk")
    assert_reads_as(tmp_path / "a.vtk", grid)


def test_legacy_vtk_keeps_several_fields_of_one_kind(tmp_path):
    text = "# vtk DataFile Version 2.0\n\nASCII\nDATASET POLYDATA\nPOINTS 2 float\n0 0 0 1 0 0\nLINES 1 3\n2 0 1\n"
    text += "POINT_DATA 2\nSCALARS p float\nLOOKUP_TABLE default\n1 2\nSCALARS k float\nLOOKUP_TABLE default\n3 4\n"
    text += "VECTORS U float\n1 0 0 2 0 0\nVECTORS wall%20shear float\n0 5 0 0 6 0"
    fields = read_fields(saved(tmp_path, "a.vtk", text), ["p", "k", "U", "wall shear"])
    assert [values.sum(1).tolist() for values in fields.values()] == [[1, 2], [3, 4], [1, 2], [5, 6]]


def save_as_pieces(path, pieces):
    texts = []
    for piece in pieces:
        piece.save(path, binary=False)
        texts.append(re.fullmatch(r"(?s)(.*?)(<Piece.*</Piece>)(.*)", path.read_text()))
    path.write_text(texts[0][1] + "\n".join(text[2] for text in texts) + texts[0][3])
    return path


@pytest.mark.parametrize("ghosts", [False, True])
@pytest.mark.parametrize(
    "cell_type, suffix",
    [("TETRA", ".vtu"), ("POLYHEDRON", ".vtu"), ("QUADRATIC_HEXAHEDRON", ".vtu"), ("TRIANGLE", ".vtp")],
)
def test_pieces_are_joined_into_the_whole_mesh(tmp_path, cell_type, suffix, ghosts):
    grid = grid_of(cell_type)
    pieces = []
    for own in np.array_split(np.arange(grid.n_cells), 3):
        grid.cell_data["vtkGhostType"] = np.isin(np.arange(grid.n_cells), own, invert=True).astype(np.uint8)
        piece = grid.extract_cells(np.union1d(own, [0]) if ghosts else own)
        if suffix == ".vtp":
            surface = pyvista.PolyData(piece.points, faces=piece.cells)
            surface.copy_attributes(piece)
            piece = surface
        pieces.append(piece)
    del grid.cell_data["vtkGhostType"]
    path = save_as_pieces(tmp_path / f"a{suffix}", pieces)
    assert_reads_as(path, grid)
    assert len(read_points(path)) == grid.n_points


def test_the_two_sides_of_a_baffle_stay_apart(tmp_path):
    points = [[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 0], [1, 0, 0], [0, -1, 0]]
    left = pyvista.PolyData(points, faces=[3, 0, 1, 2, 3, 3, 4, 5])
    right = pyvista.PolyData([[0.0, 1, 0], [2, 2, 0], [0, 2, 0]], faces=[3, 0, 1, 2])
    mesh = read_mesh(save_as_pieces(tmp_path / "a.vtp", [left, right]))
    assert numbered_edges(mesh) == "0-1 0-2 1-2 2-6 2-7 3-4 3-5 4-5 6-7"


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("suffix", [".vtu", ".vtp", ".vtk"])
def test_a_cut_file_is_refused_or_loses_nothing(tmp_path, capfd, suffix, binary):
    surface = pyvista.Icosphere(nsub=1)
    surface.clear_data()
    surface.point_data["p"] = np.arange(100.0, 100 + surface.n_points)
    path = tmp_path / f"a{suffix}"
    (surface.cast_to_unstructured_grid() if suffix == ".vtu" else surface).save(path, binary=binary)
    whole = path.read_bytes()
    lengths = list(range(len(whole) // 10, len(whole) - 8, len(whole) // 10))
    if binary or suffix != ".vtk":  # as text, legacy VTK cannot show that its last number has lost digits
        lengths += range(len(whole) - 8, len(whole))
    for length in lengths:
        path.write_bytes(whole[:length])
        try:
            values = read_fields(path, ["p"])["p"]
        except ValueError as error:
            assert "cut short" in str(error)
        else:
            assert values[:, 0].tolist() == surface["p"].tolist()
    assert capfd.readouterr() == ("", "")


def one_cube(kind):
    cube = getattr(pyvista.ImageData(dimensions=(2, 2, 2), origin=(5, 6, 7)), kind)()
    cube.clear_data()
    cube.field_data["time"] = [1.5]
    cube.point_data.set_array(np.arange(8, dtype=np.float32), "p")
    return cube


@pytest.mark.parametrize("compressor", ["None", "ZLib"])
@pytest.mark.parametrize("mode", ["Ascii", "Binary", "Appended", "Raw"])
def test_a_cut_vtu_is_refused_in_every_encoding(tmp_path, mode, compressor):
    whole = save_vtu(path := tmp_path / "a.vtu", one_cube("cast_to_unstructured_grid"), mode, compressor).rstrip()
    cuts = [whole[:length] for length in range(len(whole) - 1, 100, -11)]
    if (end := whole.find(b"</AppendedData")) > 0:  # the end tags may be there all the same
        cuts += [
            whole[:length] + whole[end:]
            for length in range(end - 8, whole.index(b"_", whole.index(b"<AppendedData")), -11)
        ]
    for content in cuts:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="cut short"):
            read_points(path)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("kind", ["copy", "cast_to_structured_grid", "cast_to_unstructured_grid"])
@pytest.mark.slow
def test_no_cut_in_a_legacy_file_crashes_vtk_or_changes_a_value(tmp_path, kind, binary):
    cube = one_cube(kind)
    cube.save(path := tmp_path / "a.vtk", binary=binary)
    whole = path.read_bytes()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        try:
            assert read_points(path).tolist() == cube.points.tolist()
            assert read_fields(path, "p")["p"][:, 0].tolist() == list(range(8))
        except ValueError:
            assert length < len(whole)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("10", "has 1 values"),
        ("10 -inf", "has -inf"),
        ("1.0-100 20", "has something other"),
        ("**** 20", "has something other"),
    ],
)
def test_a_field_that_vtk_would_misread_leaves_the_mesh_readable(tmp_path, values, cause):
    path = saved(tmp_path, "a.vtu", FOAM_VTU.replace("10 20", values))
    assert len(read_mesh(path).points) == 5
    with pytest.raises(ValueError, match=f"its field 'p' {cause}"):
        read_fields(path, "p")


def test_pyvista_is_imported_only_for_a_file_that_needs_it():
    assert run_python("import sys, gpulab.workbook.data.paraview; print('pyvista' in sys.modules)").strip() == "False"


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.vtp", FOAM_VTU, "holds VTK's UnstructuredGrid"),
        ("a.vtk", FOAM_VTU, "does not start with '# vtk DataFile'"),
        ("a.vtu", "<html>Not found</html>", "no <VTKFile> tag"),
        ("a.vtu", FOAM_VTU.replace("0 1 2 3 1", "0 1 2 9 1"), "not among the 5"),
        ("a.vtu", FOAM_VTU.replace("10 42", "41 42"), "type 41"),
        ("a.vtu", FOAM_VTU.replace(" 1 1 1<", "<"), "damaged or cut short"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_refusal_names_its_cause(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=f"Cannot read .*{name}: .*{cause}"):
        read_mesh(saved(tmp_path, name, content))


@pytest.mark.parametrize(("name", "points", "edges"), [("exodus_key.vtu", 6, 6), ("version_4_2.vtu", 3, 3)])
def test_a_harmless_warning_of_vtk_is_no_damage(name, points, edges):
    mesh = read_mesh(Path(__file__).parents[1] / "files" / name)
    assert (len(mesh.points), mesh.edge_index.shape[1]) == (points, 2 * edges)


@pytest.mark.parametrize(
    "old, new, cause",
    [
        (" 1 1 1<", " 1 1.0-100 1<", "its points have something other than numbers"),
        (">4 8<", ">0 4 8<", "a tetra has only 0 points"),
        ('Cells="2"', 'Cells="-2"', "NumberOfCells is negative"),
    ],
)
def test_a_mesh_that_vtk_would_misread_or_crash_on_is_refused(tmp_path, old, new, cause):
    with pytest.raises(ValueError, match=cause):
        read_mesh(saved(tmp_path, "a.vtu", FOAM_VTU.replace(old, new)))


@pytest.mark.parametrize("kind", ["copy", "cast_to_structured_grid", "cast_to_rectilinear_grid"])
def test_a_wrong_count_in_an_early_field_section_is_refused(tmp_path, kind):
    one_cube(kind).save(path := tmp_path / "a.vtk", binary=False)
    path.write_text(path.read_text().replace("FieldData 1\ntime", "FieldData 2\ntime"))
    with pytest.raises(ValueError, match="damaged or cut short"):
        read_points(path)


def triangle_with(shift, **fields):
    triangle = pyvista.PolyData(np.eye(3) + shift, faces=[3, 0, 1, 2])
    for name, value in fields.items():
        triangle.point_data.set_array(np.full(3, value), name)
    return triangle


@pytest.mark.parametrize("q_is_in_first", [False, True])
def test_a_field_that_one_piece_lacks_is_refused_and_spoils_no_other(tmp_path, q_is_in_first):
    pieces = [triangle_with(0, q=7.0, p=1.0), triangle_with(5, p=1.0)]
    path = save_as_pieces(tmp_path / "a.vtp", pieces if q_is_in_first else pieces[::-1])
    assert read_fields(path, "p")["p"].tolist() == [[1]] * 6
    with pytest.raises(ValueError, match="its field 'q' is missing from some pieces"):
        read_fields(path, "q")


@pytest.mark.parametrize("second", [{"q": 4.0, "p": 3.0}, {"p": 3, "q": 4.0}])
def test_fields_that_the_pieces_declare_differently_are_refused(tmp_path, second):
    path = save_as_pieces(tmp_path / "a.vtp", [triangle_with(0, p=1.0, q=2.0), triangle_with(5, **second)])
    assert len(read_mesh(path).points) == 6
    with pytest.raises(ValueError, match="its field 'p' has another type or place"):
        read_fields(path, "p")


def test_cell_data_is_refused_if_only_some_pieces_mark_their_ghosts(tmp_path):
    pieces = [triangle_with(0), triangle_with(0)]
    for piece in pieces:
        piece.cell_data["p"] = [1.0]
    pieces[1].cell_data["vtkGhostType"] = np.ones(1, np.uint8)
    with pytest.raises(ValueError, match="its field 'p' may count ghost cells twice"):
        read_fields(save_as_pieces(tmp_path / "a.vtp", pieces), "p")
