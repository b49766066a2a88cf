"""PLY. Libraries split its points at texture seams, drop its edges, or refuse triangles beside quads."""

import numpy as np

from gpulab.workbook.data.cells import Block, Contents, polylines, split_cells
from gpulab.workbook.data.files import File
from gpulab.workbook.data.formats.ply_tables import Table, tables_of


def face_blocks(faces: Table) -> list[Block]:
    """Each polygon as a fan of triangles."""
    usual: list[str] = [name for name in ("vertex_index", "vertex_indices") if name in faces.lists]
    names = usual or list(faces.lists)
    if not names:
        raise ValueError("its faces have no list of corners")
    blocks = []
    for nodes, cells in faces.lists[names[0]]:
        nodes, size = nodes.astype(np.int64), nodes.shape[1]
        if size > 2:
            blocks.append(split_cells("triangle", nodes, cells, [[0, i, i + 1] for i in range(1, size - 1)]))
        elif size == 2:
            blocks.append(Block("line", nodes, cells))
    return blocks


def edge_blocks(edges: Table, cell: int) -> list[Block]:
    """An edge has a list of points, or else its two ends come first."""
    if edges.lists:
        tables = [nodes for nodes, _ in next(iter(edges.lists.values()))]
    else:
        tables = [np.column_stack(list(edges.numbers.values())[:2])]
    return [polylines(nodes.astype(np.int64), np.full(len(nodes), cell)) for nodes in tables]


def load_ply(file: File) -> Contents:
    tables = tables_of(file.read())
    if "vertex" not in tables:
        raise ValueError("it holds no points")
    point_data = tables["vertex"].numbers
    if missing := [axis for axis in "xyz" if axis not in point_data]:
        raise ValueError(f"its points have no property {missing[0]!r}")
    contents = Contents(np.column_stack([point_data.pop(axis) for axis in "xyz"]), point_data=point_data)
    faces = 0
    if "face" in tables:
        faces, contents.cell_data = tables["face"].rows, tables["face"].numbers
        contents.blocks += face_blocks(tables["face"])
    if "edge" in tables:
        contents.blocks += edge_blocks(tables["edge"], faces)
        for name, values in contents.cell_data.items():  # the edges share one more row, which has no value
            contents.cell_data[name] = np.ma.concatenate([values, np.ma.masked_all(1, values.dtype)])
    if "tristrips" in tables:
        contents.cell_fault = "it has triangle strips: save it with plain faces"
    return contents
