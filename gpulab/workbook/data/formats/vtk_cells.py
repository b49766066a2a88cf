"""VTK's numbered cell types, as blocks of the plain shapes on their corners."""

import numpy as np

from gpulab.workbook.data.cells import SHAPES, Block, by_size, polylines, split_cells

EMPTY, POLY_VERTEX, POLY_LINE, TRIANGLE_STRIP, QUADRATIC_POLYGON, POLYHEDRON = 0, 2, 4, 6, 36, 42
PENTAGONAL_PRISM, HEXAGONAL_PRISM = 15, 16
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
# Pixels and voxels list their corners row by row, and VTK turns a wedge's triangles the other way than meshio.
TURNED_WEDGE = [0, 2, 1, 3, 5, 4]
CORNER_ORDER = {8: [0, 1, 3, 2], 11: [0, 1, 3, 2, 4, 5, 7, 6]} | dict.fromkeys(TYPES_OF["wedge"], TURNED_WEDGE)


def blocks_of_type(number: int, nodes: np.ndarray, cells: np.ndarray) -> list[Block]:
    size = nodes.shape[1]
    if number == EMPTY or size == 0:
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
    if number in (PENTAGONAL_PRISM, HEXAGONAL_PRISM):
        half = size // 2
        ends = [list(range(half))[::-1], list(range(half, size))]
        sides = [[i, (i + 1) % half, (i + 1) % half + half, i + half] for i in range(half)]
        return [split_cells("polyhedron face", nodes, cells, faces) for faces in (ends, sides)]
    shape = SHAPE_OF[number]
    corners = SHAPES[shape].corners or size
    if size < corners:
        raise ValueError(f"a {shape} has only {size} points")
    return [Block(shape, nodes[:, CORNER_ORDER.get(number, slice(corners))], cells)]


def vtk_blocks(types: np.ndarray, offsets: np.ndarray, nodes: np.ndarray) -> list[Block]:
    """All cells but the polyhedra, whose faces are stored apart. Cell i has `nodes[offsets[i] : offsets[i + 1]]`."""
    blocks = []
    sizes = np.diff(offsets)
    for number in np.unique(types[types != POLYHEDRON]).tolist():
        cells = np.flatnonzero(types == number)
        for table, chosen in by_size(nodes, offsets[cells], sizes[cells]):
            blocks += blocks_of_type(number, table, cells[chosen])
    return blocks


def unknown_types(types: np.ndarray) -> list[int]:
    composite = (POLY_VERTEX, POLY_LINE, TRIANGLE_STRIP, QUADRATIC_POLYGON, PENTAGONAL_PRISM, HEXAGONAL_PRISM)
    return sorted(set(np.unique(types).tolist()) - {EMPTY, POLYHEDRON, *composite, *SHAPE_OF})
