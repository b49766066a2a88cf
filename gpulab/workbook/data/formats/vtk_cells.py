"""VTK's numbered cell types, as blocks of the plain shapes on their corners."""

from typing import TYPE_CHECKING

import numpy as np

from gpulab.workbook.data.cells import SHAPES, Block, by_size, polylines, split_cells

if TYPE_CHECKING:
    from pyvista import UnstructuredGrid
    from vtkmodules.vtkCommonDataModel import vtkCellArray

EMPTY, POLY_VERTEX, POLY_LINE, TRIANGLE_STRIP, QUADRATIC_POLYGON, POLYHEDRON = 0, 2, 4, 6, 36, 42
PRISMS = (15, 16)  # with five sides, and with six
# The plain type comes first. Quadratic, Lagrange and Bezier cells follow, which all start with their corners.
TYPES_OF = {
    "vertex": (1,),
    "line": (3, 21, 35, 68, 75),
    "triangle": (5, 22, 34, 69, 76),
    "polygon": (7,),
    "quad": (9, 8, 23, 28, 30, 70, 77),
    "tetra": (10, 24, 71, 78),
    "hexahedron": (12, 11, 25, 29, 33, 72, 79),
    "wedge": (13, 26, 31, 32, 73, 80),
    "pyramid": (14, 27, 37, 74, 81),
}
SHAPE_OF = {number: shape for shape, numbers in TYPES_OF.items() for number in numbers}
KNOWN_TYPES = {EMPTY, POLY_VERTEX, POLY_LINE, TRIANGLE_STRIP, QUADRATIC_POLYGON, POLYHEDRON, *PRISMS, *SHAPE_OF}
CORNER_ORDER = {8: [0, 1, 3, 2], 11: [0, 1, 3, 2, 4, 5, 7, 6]}  # pixels and voxels list their corners row by row


def blocks_of_type(number: int, nodes: np.ndarray, cells: np.ndarray) -> list[Block]:
    size = nodes.shape[1]
    if number == EMPTY:
        return []
    if number == POLY_VERTEX:
        return [Block("vertex", nodes.reshape(-1, 1), cells.repeat(size))]
    if number == POLY_LINE:
        return [polylines(nodes, cells)]
    if number == TRIANGLE_STRIP:
        triangles = [[i + i % 2, i + 1 - i % 2, i + 2] for i in range(size - 2)]
        return [split_cells("triangle", nodes, cells, triangles)] if triangles else []
    if number == QUADRATIC_POLYGON:
        return [Block("polygon", nodes[:, : size // 2], cells)]
    if number in PRISMS:
        half = size // 2
        ends = [list(range(half))[::-1], list(range(half, size))]
        sides = [[i, (i + 1) % half, (i + 1) % half + half, i + half] for i in range(half)]
        return [split_cells("polyhedron face", nodes, cells, faces) for faces in (ends, sides)]
    shape = SHAPE_OF[number]
    corners = SHAPES[shape].corners or size
    if size < corners:
        raise ValueError(f"a {shape} has only {size} points")
    return [Block(shape, nodes[:, CORNER_ORDER.get(number, slice(corners))], cells)]


def lists_in(array: "vtkCellArray") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values of VTK's lists, where each list starts, and its size."""
    from vtkmodules.util.numpy_support import vtk_to_numpy

    offsets = vtk_to_numpy(array.GetOffsetsArray())
    return vtk_to_numpy(array.GetConnectivityArray()), offsets[:-1], np.diff(offsets)


def polyhedron_blocks(grid: "UnstructuredGrid") -> list[Block]:
    if grid.GetPolyhedronFaces() is None:
        raise ValueError("its polyhedra have no faces")
    faces, _, face_counts = lists_in(grid.GetPolyhedronFaceLocations())
    nodes, starts, sizes = lists_in(grid.GetPolyhedronFaces())
    owners = np.arange(len(face_counts)).repeat(face_counts)
    tables = by_size(nodes, starts[faces], sizes[faces])
    return [Block("polyhedron face", table, owners[chosen]) for table, chosen in tables]


def blocks_of(grid: "UnstructuredGrid") -> list[Block]:
    types, blocks = np.asarray(grid.celltypes), []
    nodes, starts, sizes = lists_in(grid.GetCells())
    for number in np.unique(types[types != POLYHEDRON]).tolist():
        cells = np.flatnonzero(types == number)
        for table, chosen in by_size(nodes, starts[cells], sizes[cells]):
            blocks += blocks_of_type(number, table, cells[chosen])
    return blocks + polyhedron_blocks(grid) if POLYHEDRON in types else blocks
