"""Gmsh's MSH, whose nodes and elements go by tags that may have gaps and any order."""

import meshio
import numpy as np
import pytest
import torch
from scipy.spatial import Delaunay

from gpulab.workbook import read_fields, read_mesh, read_points
from tests.workbook.data.mesh_edges import edges_between, edges_in, numbered_edges, saved
from tests.workbook.data.saved_as import SAVED_AS, awkward_copy

# A square of two triangles, a line on its boundary, and a node that no element uses.
SQUARES = {
    "2.2": """$MeshFormat\n2.2 0 8\n$EndMeshFormat
$Nodes\n5\n30 0 0 0\n99 5 5 0\n10 1 0 0\n20 1 1 0\n7 0 1 0\n$EndNodes
$Elements\n3\n8 2 2 0 1 30 10 20\n1 1 0 30 10\n5 2 4 0 1 1 2 30 20 7\n$EndElements
""",
    "4": """$MeshFormat\n4 0 8\n$EndMeshFormat
$Nodes\n1 5\n1 2 0 5\n30 0 0 0\n99 5 5 0\n10 1 0 0\n20 1 1 0\n7 0 1 0\n$EndNodes
$Elements\n2 3\n1 1 1 1\n1 30 10\n1 2 2 2\n8 30 10 20\n5 30 20 7\n$EndElements
""",
    "4.1": """$MeshFormat\n4.1 0 8\n$EndMeshFormat
$PhysicalNames\n1\n1 1 "Einlaß"\n$EndPhysicalNames
$Nodes\n2 5 7 99\n0 1 0 2\n30\n99\n0 0 0\n5 5 0\n2 1 1 3\n10\n20\n7\n1 0 0 .1 .2\n1 1 0 .3 .4\n0 1 0 .5 .6\n$EndNodes
$Elements\n2 3 1 8\n1 1 1 1\n1 30 10\n2 1 2 2\n8 30 10 20\n5 30 20 7\n$EndElements
""",
}


def data_section(kind, name, values, step=0):
    rows = "".join(f"{tag} {value}\n" for tag, value in values.items())
    return f'${kind}\n1\n"{name}"\n1\n0.0\n3\n{step}\n1\n{len(values)}\n{rows}$End{kind}\n'


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize("version", SQUARES)
def test_tags_tie_values_to_nodes_and_elements(tmp_path, version, how):
    text = SQUARES[version] + data_section("NodeData", "p", {7: 4, 10: 2, 20: 3, 30: 1, 99: -1})
    text += data_section("ElementData", "wall shear", {1: 1000, 5: 20, 8: 10})
    path = awkward_copy(tmp_path, ".msh", text.encode(), how)
    assert len(read_points(path)) == 5
    assert read_mesh(path).points.tolist() == [[0, 0], [1, 0], [1, 1], [0, 1]]
    assert numbered_edges(read_mesh(path)) == "0-1 0-2 0-3 1-2 2-3"
    fields = read_fields(path, ["p", "wall shear"])
    assert fields["p"].tolist() == [[1], [2], [3], [4]]
    assert fields["wall shear"].tolist() == [[15], [10], [15], [20]]


def test_a_field_comes_from_its_last_step_and_is_nan_where_it_has_no_value(tmp_path):
    text = SQUARES["2.2"] + data_section("NodeData", "p", {30: 1}, step=1) + data_section("NodeData", "p", {10: 2}, 1)
    text += data_section("NodeData", "p", {7: 9, 10: 9, 20: 9, 30: 9}) + data_section("ElementData", "wall", {1: 6})
    fields = read_fields(saved(tmp_path, "a.msh", text), ["p", "wall"])
    np.testing.assert_array_equal(fields["p"][:, 0], [1, 2, np.nan, np.nan])
    np.testing.assert_array_equal(fields["wall"][:, 0], [6, 6, np.nan, np.nan])


@pytest.mark.parametrize(
    "section, cause",
    [
        (data_section("NodeData", "p", {7: 1, 10: 2}).replace("10 2\n", ""), "is damaged: .* cut short"),
        (data_section("ElementNodeData", "p", {8: "3 1 2 3"}), "ElementNodeData"),
    ],
    ids=["damaged", "unsupported"],
)
def test_a_field_that_cannot_be_read_leaves_the_mesh_readable(tmp_path, section, cause):
    path = saved(tmp_path, "a.msh", SQUARES["4.1"] + section)
    assert len(read_mesh(path).points) == 4
    with pytest.raises(ValueError, match=f"its field 'p' .*{cause}"):
        read_fields(path, ["p"])


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("version", ["2.2", "4.0", "4.1"])
def test_files_that_meshio_writes(tmp_path, version, binary):
    points = np.random.default_rng(0).random((30, 3))
    tetrahedra = Delaunay(points).simplices
    meshio.gmsh.write(tmp_path / "a.msh", meshio.Mesh(points, [("tetra", tetrahedra)]), version, binary=binary)
    pairs = [(a, b) for corners in tetrahedra for a in corners for b in corners if a < b]
    assert edges_in(read_mesh(tmp_path / "a.msh", torch.float64)) == edges_between(points, pairs)


@pytest.mark.parametrize(
    "content, cause",
    [
        ('(0 "GAMBIT to Fluent File")\n(2 3)\n', "Fluent"),
        ("$NOD\n1\n1 0 0 0\n$ENDNOD\n", "format 1"),
        ("MESH dimension 3 ElemType Triangle Nnode 3\n", r"no \$MeshFormat"),
        (SQUARES["2.2"].replace("2.2", "3"), "format 3"),
        (SQUARES["2.2"].replace("Nodes", "ParametricNodes"), "ParametricNodes"),
        (SQUARES["2.2"].partition("$Nodes")[0], r"no \$Nodes"),
        (SQUARES["2.2"].partition("$Elements")[0], "points but no cells"),
        (SQUARES["2.2"].replace("8 2 2", "8 1000 2"), "type 1000"),
        (SQUARES["2.2"].replace("30 10 20", "30 10 21"), "not among the 5"),
        (SQUARES["2.2"].replace("99 5 5", "99 5,5 5"), "other than numbers"),
        (SQUARES["2.2"].replace("$Elements\n3", "$Elements\n2"), r"\$Elements section holds more than"),
        (SQUARES["4.1"].replace("$Elements\n2", "$Elements\n1"), r"\$Elements section holds more than"),
        *[(text[:-15], r"\$Elements section is cut short") for text in SQUARES.values()],
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_refusal_names_its_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"Cannot read .*a.msh: .*{cause}"):
        read_mesh(saved(tmp_path, "a.msh", content))
