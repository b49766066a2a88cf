"""What is particular to OBJ, PLY, STL and SU2."""

import struct

import meshio
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpulab.workbook import read_fields, read_mesh, read_points
from tests.workbook.data.mesh_edges import edges_between, edges_in, numbered_edges, saved
from tests.workbook.data.saved_as import SAVED_AS, awkward_copy

CORNERS = [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]]
OBJ_POINTS = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\n"


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize(
    "cells, edges",
    [
        ("f 1 2 3\nl 3 4", "0-1 0-2 1-2 2-3"),
        ("l 1 2 3 4", "0-1 1-2 2-3"),
        ("l 1/1 2/2\nl -1 -2", "0-1 2-3"),
        ("l 1 2 3 4 1", "0-1 0-3 1-2 2-3"),
        ("f 1 2 \\\n3 4", "0-1 0-3 1-2 2-3"),
        ("f \\\n  1 2 \\ \n\t3\\\n4", "0-1 0-3 1-2 2-3"),
        ("mtllib C:\\materials\\\nf 1 2 3 4  # a quad \\", "0-1 0-3 1-2 2-3"),
        ("vt 0 0\nvt 1 1\nf 1/1 2/1 3/1\nf 1/2 3/2 4/2", "0-1 0-2 0-3 1-2 2-3"),
    ],
)
def test_obj_lines_and_faces(tmp_path, cells, edges, how):
    mesh = read_mesh(awkward_copy(tmp_path, ".obj", f"{OBJ_POINTS}{cells}\n".encode(), how))
    assert mesh.points.tolist() == CORNERS
    assert numbered_edges(mesh) == edges


@given(st.data())
def test_obj_against_a_plain_count_of_edges(tmp_path_factory, data):
    points = np.random.default_rng(0).random((8, 3))
    text = "".join(f"v {x} {y} {z}\n" for x, y, z in points.tolist())
    pairs = []
    for _ in range(data.draw(st.integers(1, 4))):
        keyword = data.draw(st.sampled_from("fl"))
        corners = data.draw(st.lists(st.integers(0, 7), min_size=3, max_size=6, unique=True))
        pairs += zip(corners, corners[1:] + (corners[:1] if keyword == "f" else []), strict=False)
        text += keyword
        for corner in corners:
            text += data.draw(st.sampled_from([" ", "\t", " \\\n"]))
            text += str(data.draw(st.sampled_from([corner + 1, corner - 8])))
            text += data.draw(st.sampled_from(["", "/1", "//1", "/1/1"]))
        text += "\n"
    mesh = read_mesh(saved(tmp_path_factory.mktemp("obj"), "a.obj", text), torch.float64)
    assert edges_in(mesh) == edges_between(points, pairs)


def ply(encoding, faces, *, texture=False, edges=()):
    """Four points with a `quality`, and faces with a `zone`."""
    header = [f"ply\nformat {encoding} 1.0\ncomment TextureFile scan.png\nelement vertex 4"]
    header += [f"property float {name}" for name in ("x", "y", "z", "quality")]
    header += [f"element face {len(faces)}\nproperty list uchar int vertex_indices"]
    header += ["property list uchar float texcoord"] * texture + ["property short zone"]
    header += [f"element edge {len(edges)}\nproperty int vertex1\nproperty int vertex2\nend_header\n"]
    rows = [("4f", [*point, 10 + index]) for index, point in enumerate(CORNERS)]
    for zone, face in enumerate(faces):
        layout, numbers = f"B{len(face)}i", [len(face), *face]
        if texture:  # each face has its own patch, so every shared edge is a seam
            layout += f"B{2 * len(face)}f"
            numbers += [2 * len(face), *(zone / 2 + place / 16 for place in range(2 * len(face)))]
        rows.append((layout + "h", [*numbers, zone]))
    rows += [("2i", edge) for edge in edges]
    if encoding == "ascii":
        body = "".join(" ".join(map(str, numbers)) + "\n" for _, numbers in rows).encode()
    else:
        order = "<" if "little" in encoding else ">"
        body = b"".join(struct.pack(order + layout, *numbers) for layout, numbers in rows)
    return "\n".join(header).encode() + body


PLY_ENCODINGS = ["ascii", "binary_little_endian", "binary_big_endian"]


@pytest.mark.parametrize("encoding", PLY_ENCODINGS)
@pytest.mark.parametrize("texture", [False, True])
@pytest.mark.parametrize(
    "faces, lines, edges",
    [
        ([[0, 1, 2], [0, 2, 3]], [], "0-1 0-2 0-3 1-2 2-3"),
        ([[0, 1, 2, 3]], [], "0-1 0-2 0-3 1-2 2-3"),
        ([[1, 3, 2], [0, 1, 2, 3]], [], "0-1 0-2 0-3 1-2 1-3 2-3"),
        ([[0, 1, 2, 3], [1, 3, 2]], [], "0-1 0-2 0-3 1-2 1-3 2-3"),
        ([[0, 1, 2]], [[2, 3]], "0-1 0-2 1-2 2-3"),
        ([], [[0, 1], [2, 3]], "0-1 2-3"),
    ],
)
def test_ply_keeps_its_points_and_edges(tmp_path, encoding, texture, faces, lines, edges):
    path = saved(tmp_path, "scan.ply", ply(encoding, faces, texture=texture, edges=lines))
    assert read_points(path).tolist() == read_mesh(path).points.tolist() == CORNERS
    assert numbered_edges(read_mesh(path)) == edges
    assert read_fields(path, ["quality"])["quality"].tolist() == [[10], [11], [12], [13]]


@pytest.mark.parametrize("encoding", PLY_ENCODINGS)
def test_a_ply_polygon_counts_once_at_each_corner(tmp_path, encoding):
    path = saved(tmp_path, "scan.ply", ply(encoding, [[0, 1, 2], [0, 1, 2, 3]], edges=[[1, 3]]))
    assert read_fields(path, "zone")["zone"].tolist() == [[0], [0], [0], [1]]  # a tie goes to the lower zone


@pytest.mark.parametrize("encoding", PLY_ENCODINGS)
def test_a_ply_point_on_no_face_has_no_label(tmp_path, encoding):
    path = saved(tmp_path, "scan.ply", ply(encoding, [[0, 1, 2]], edges=[[2, 3]]))
    assert read_fields(path, "zone")["zone"][:, 0].isnan().tolist() == [False, False, False, True]
    with pytest.raises(ValueError, match="'zone' has values that torch.int64 cannot hold"):
        read_fields(path, "zone", torch.int64)


@pytest.mark.parametrize("encoding", PLY_ENCODINGS)
@pytest.mark.parametrize("faces", [[[0, 1, 2], [0, 2, 3]], [[0, 1, 2], [0, 1, 2, 3]]])
@pytest.mark.parametrize("lost", [3, 7, 20, 40])
def test_a_cut_ply_is_refused(tmp_path, encoding, faces, lost):
    with pytest.raises(ValueError, match="cut short"):
        read_mesh(saved(tmp_path, "scan.ply", ply(encoding, faces)[:-lost]))


def ascii_solid(name, triangle):
    vertices = "".join("vertex {} {} {}\n".format(*CORNERS[corner]) for corner in triangle)
    return f"solid {name}\nfacet normal 0 0 0\nouter loop\n{vertices}endloop\nendfacet\nendsolid {name}\n"


@pytest.mark.parametrize("names", [("inlet", "wall"), ("wall", "wall"), ("", "")])
def test_stl_joins_all_its_solids(tmp_path, names):
    path = saved(tmp_path, "a.stl", ascii_solid(names[0], [0, 1, 2]) + ascii_solid(names[1], [0, 2, 3]))
    assert len(read_points(path)) == 4
    assert edges_in(read_mesh(path)) == edges_between(CORNERS, [(0, 1), (1, 2), (2, 0), (2, 3), (3, 0)])


@pytest.mark.parametrize("size, gap", [(1, 6e-18), (1e-9, 0)])
def test_stl_solids_close_their_seams_and_keep_their_size(tmp_path, size, gap):
    def solid(*triangles):
        facets = ["".join(f"vertex {x} {y} 0\n" for x, y in triangle) for triangle in triangles]
        return "solid\n" + "".join(f"facet\nouter loop\n{facet}endloop\nendfacet\n" for facet in facets) + "endsolid\n"

    text = solid([(0, 0), (size, 0), (0, size)], [(size, gap), (size, size), (0, size)])
    mesh = read_mesh(saved(tmp_path, "a.stl", text + solid([(0, 0), (0, size), (-size, 0)])))
    assert mesh.points.shape == (5, 2) and mesh.edge_index.shape == (2, 14)


@pytest.mark.parametrize(("name", "end"), [("part\0", ""), ("part", "\0")])
def test_a_text_stl_may_hold_a_nul(tmp_path, name, end):
    facet = "facet normal 0 0 1\nouter loop\nvertex 0 0 0\nvertex 0 1 0\nvertex 1 0 0\nendloop\nendfacet\n"
    (tmp_path / "part.stl").write_text(f"solid {name}\n{facet}endsolid\n{end}")
    assert read_points(tmp_path / "part.stl").tolist() == [[0, 0, 0], [0, 1, 0], [1, 0, 0]]


def test_a_binary_stl_may_start_with_solid(tmp_path):
    triangle = struct.pack("<12fH", 0, 0, 1, *np.ravel(CORNERS[1:]), 0)
    content = b"solid part".ljust(80) + struct.pack("<I", 1) + triangle
    assert sorted(read_points(saved(tmp_path, "a.stl", content)).tolist()) == sorted(CORNERS[1:])
    with pytest.raises(ValueError, match="promises 134 bytes, and it has 130"):
        read_points(saved(tmp_path, "a.stl", content[:-4]))


def su2_zone(x):
    points = f"NPOIN= 3\n{x} 0.0 0\n{x + 1} 0.0 1\n{x} 1.0 2\n"
    return f"NDIME= 2\nNELEM= 1\n5 0 1 2 0\n{points}NMARK= 1\nMARKER_TAG= wall\nMARKER_ELEMS= 1\n3 0 1\n"


SU2_SQUARE = "NDIME= 2\nNELEM= 2\n5 0 1 2 0\n5 0 2 3 1\nNPOIN= 4\n0.0 0.0 0\n1.5 0.0 1\n1.5 1.0 2\n0.0 1.0 3\n"
FFD_BOX = "FFD_NBOX= 1\nFFD_NLEVEL= 1\nFFD_TAG= BOX\nFFD_CORNER_POINTS= 4\n0 0\n1 0\n1 1\n0 1\n"


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize("places", [(3, 6), (3, 6, 9), (3, 3)])
def test_su2_keeps_every_zone(tmp_path, places, how):
    zones = "".join(f"IZONE= {number}\n{su2_zone(x)}" for number, x in enumerate(places, 1))
    mesh = read_mesh(awkward_copy(tmp_path, ".su2", f"NZONE= {len(places)}\n{zones}".encode(), how))
    assert mesh.points.tolist() == [point for x in places for point in ([x, 0], [x + 1, 0], [x, 1])]
    assert numbered_edges(mesh) == " ".join(["0-1 0-2 1-2", "3-4 3-5 4-5", "6-7 6-8 7-8"][: len(places)])


@pytest.mark.parametrize(
    "text",
    [
        SU2_SQUARE + "NMARK= 1\nMARKER_TAG= wall\nMARKER_ELEMS= 1\n3 0 1\n" + FFD_BOX,
        SU2_SQUARE + "NMARK= 0\nNPERIODIC= 1\nPERIODIC_INDEX= 0\n0 0 0\n0 0 0\n0 0 0\n",
        SU2_SQUARE + "NMARK= 1\nMARKER_TAG= SEND_RECEIVE\nMARKER_ELEMS= 1\nSEND_TO= 1\n1 2 0\n",
        "% a square\n" + SU2_SQUARE.replace("NPOIN= 4", "%\n% its points\n%\nNPOIN=4 4").replace(" ", "\t"),
        "NDIME= 2\nNPOIN= 4\n0 0\n1.5 0\n1.5 1\n0 1\nNELEM= 2\n5 0 1 2\n5 0 2 3\n",
    ],
    ids=["FFD box", "periodic", "halo", "comments and tabs", "points first"],
)
def test_su2_with_more_than_a_mesh(tmp_path, text):
    mesh = read_mesh(saved(tmp_path, "square.su2", text))
    assert mesh.points.tolist() == [[0, 0], [1.5, 0], [1.5, 1], [0, 1]]
    assert numbered_edges(mesh) == "0-1 0-2 0-3 1-2 2-3"


@pytest.mark.parametrize("suffix, file_format", [(".su2", "su2"), (".msh", "gmsh22"), (".vtu", "vtu")])
@pytest.mark.parametrize(
    "shape, example",
    [("tetra", "Tetrahedron"), ("pyramid", "Pyramid"), ("wedge", "Wedge"), ("hexahedron", "Hexahedron")],
)
def test_solid_cells_have_the_edges_that_vtk_gives_them(tmp_path, suffix, file_format, shape, example):
    from pyvista.examples import cells

    grid = getattr(cells, example)()
    cell = grid.get_cell(0)
    meshio.write(tmp_path / f"a{suffix}", meshio.Mesh(grid.points, [(shape, [cell.point_ids])]), file_format)
    expected = edges_between(grid.points, [edge.point_ids for edge in cell.edges])
    assert edges_in(read_mesh(tmp_path / f"a{suffix}", torch.float64)) == expected


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.obj", OBJ_POINTS, "points but no cells"),
        ("a.obj", OBJ_POINTS + "f 1 2 5", "not among the 4"),
        ("a.obj", OBJ_POINTS + "f 0 1 2", "not among the 4"),
        ("a.obj", OBJ_POINTS + "l 1 -5", "not among the 4"),
        ("a.obj", OBJ_POINTS + "f 1 2 3\ncurv 0 1 1 2", "free-form curves"),
        ("a.obj", "v 0,5 1 2", "expected numbers in the line 'v 0,5 1 2'"),
        ("a.obj", OBJ_POINTS + "v 1 2", "2 coordinates, and others 3"),
        ("a.obj", OBJ_POINTS + "v 1 nan 2", "point 4 is not finite"),
        ("a.ply", ply("ascii", [[0, 1, 4]]), "not among the 4"),
        ("a.ply", ply("ascii", [[0, 1, 2]]).replace(b"float z", b"float height"), "no property 'z'"),
        ("a.su2", SU2_SQUARE.removesuffix("0.0 1.0 3\n"), "NPOIN promises 4 lines, and 3 follow"),
        ("a.su2", SU2_SQUARE.replace("NELEM= 2", "NELEM= 1"), "NELEM promises only 1"),
        ("a.su2", SU2_SQUARE.replace("5 0 1 2", "22 0 1 2"), "type 22"),
        ("a.su2", "NZONE= 2\nIZONE= 1\n" + su2_zone(0), "promises 2 zones"),
        ("a.su2", f"IZONE= 1\n{su2_zone(0).replace('1 2 0', '1 3 0')}IZONE= 2\n{su2_zone(3)}", "3 in its zone"),
        ("a.su2", "SOLVER= EULER", "no SU2 mesh"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_refusal_names_its_cause(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=f"Cannot read .*{name}: .*{cause}"):
        read_mesh(saved(tmp_path, name, content))
