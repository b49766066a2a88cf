"""Gmsh's MSH 2, 4.0 and 4.1. meshio ignores the tags that tie values to nodes and elements, so it is read here."""

from collections import defaultdict

import numpy as np

from gpulab.workbook.data.cells import SHAPES, Block, Contents
from gpulab.workbook.data.files import File
from gpulab.workbook.data.formats.msh_sections import Numbers, sections_of

Elements = dict[int, list[np.ndarray]]  # by type, tables with each element's tag and then its nodes' tags


def shape_and_size(element_type: int) -> tuple[str, int]:
    """From meshio's table of Gmsh's types, with names such as `tetra` and `tetra10`."""
    from meshio.gmsh import gmsh_to_meshio_type

    if element_type not in gmsh_to_meshio_type:
        raise ValueError(f"elements of Gmsh's type {element_type} are not supported")
    name = gmsh_to_meshio_type[element_type]
    shape = name.rstrip("0123456789")
    return shape, int(name.removeprefix(shape) or SHAPES[shape].corners or 0)


def read_nodes(numbers: Numbers, version: float) -> tuple[np.ndarray, np.ndarray]:
    """The nodes' tags and coordinates."""
    if version < 4:
        return numbers.tagged_rows(int(numbers.line()), 3)
    tags, points = [np.empty(0, np.int64)], [np.empty((0, 3))]
    for _ in range(numbers.sizes(4 if version > 4 else 2)[0]):
        first, second, parametric = numbers.ints(3)
        (count,) = numbers.sizes(1)
        dimension = first if version > 4 else second
        width = 3 + (dimension if parametric else 0)
        if version > 4:
            block_tags = numbers.sizes(count)
            rows = numbers.reals(count * width).reshape(count, width)
        else:
            block_tags, rows = numbers.tagged_rows(count, width)
        tags.append(block_tags)
        points.append(rows[:, :3])
    return np.concatenate(tags), np.concatenate(points)


def read_elements(numbers: Numbers, version: float) -> Elements:
    elements: Elements = defaultdict(list)
    if version >= 4:
        for _ in range(numbers.sizes(4 if version > 4 else 2)[0]):
            _, _, element_type = numbers.ints(3)
            (count,) = numbers.sizes(1)
            width = 1 + shape_and_size(element_type)[1]
            take = numbers.sizes if version > 4 else numbers.ints
            elements[element_type].append(take(count * width).reshape(count, width))
    elif numbers.binary:
        remaining = int(numbers.line())
        while remaining > 0:
            element_type, count, labels = numbers.ints(3)
            rows = numbers.ints(count * (1 + labels + shape_and_size(element_type)[1])).reshape(count, -1)
            elements[element_type].append(np.delete(rows, slice(1, 1 + labels), axis=1))
            remaining -= count
    else:
        lines = defaultdict(list)  # a line has the tag, the type, a count of labels, those labels, and the nodes
        for _ in range(int(numbers.line())):
            line = numbers.line()
            _, element_type, labels, _ = line.split(None, 3)
            lines[int(element_type), int(labels)].append(line)
        for (element_type, labels), alike in lines.items():
            rows = np.loadtxt(alike, np.int64, ndmin=2)
            size = shape_and_size(element_type)[1]
            if rows.shape[1] < 3 + labels + size:
                raise ValueError(f"element {rows[0, 0]} has fewer than its {size} nodes")
            elements[element_type].append(np.c_[rows[:, 0], rows[:, -size:]])
    return elements


def rows_of(wanted: np.ndarray, tags: np.ndarray) -> np.ndarray:
    """Where each wanted tag is among `tags`, which may have gaps and any order, or -1."""
    if len(tags) == 0:
        return np.full(wanted.shape, -1)
    order = np.argsort(tags, kind="stable")
    rows = order[np.searchsorted(tags[order], wanted, side="right") - 1]
    return np.where(tags[rows] == wanted, rows, -1)


def add_fields(contents: Contents, sections: list[Numbers], node_tags: np.ndarray, element_tags: np.ndarray) -> None:
    """Each field at its last time step. A step may come in several sections, and may cover part of the mesh."""
    steps = defaultdict(list)
    for numbers in sections:
        names, _, counts = [[numbers.line() for _ in range(int(numbers.line()))] for _ in range(3)]
        name = names[0].strip('"') if names else ""
        if numbers.name == "ElementNodeData":
            contents.field_faults[name] = "is $ElementNodeData: save it as $NodeData or $ElementData"
            continue
        step, components, count = map(int, counts[:3])
        try:
            part = numbers.tagged_rows(count, components)
        except ValueError as error:  # the mesh and the other fields can still be read
            contents.field_faults[name] = f"is damaged: {error}"
        else:
            steps[step, numbers.name, name].append(part)
    for (_, section, name), parts in sorted(steps.items()):
        given, values = map(np.concatenate, zip(*parts, strict=True))
        rows = rows_of(node_tags if section == "NodeData" else element_tags, given)
        field = np.ma.masked_all((len(rows), values.shape[1]))
        field[rows >= 0] = values[rows[rows >= 0]]
        if section == "NodeData":
            contents.point_data[name] = field.filled(np.nan)
        else:
            contents.cell_data[name] = field


def load_msh(file: File) -> Contents:
    version, sections = sections_of(file.read())
    nodes = [read_nodes(numbers, version) for numbers in sections if numbers.name == "Nodes"]
    if not nodes:
        others = [numbers.name for numbers in sections if numbers.name == "ParametricNodes"]
        raise ValueError("it has $ParametricNodes: save it without them" if others else "it has no $Nodes section")
    node_tags, points = map(np.concatenate, zip(*nodes, strict=True))
    contents = Contents(points)
    element_tags = np.empty(0, np.int64)
    for numbers in sections:
        if numbers.name == "Elements":
            for element_type, tables in read_elements(numbers, version).items():
                shape, _ = shape_and_size(element_type)
                table = np.concatenate(tables)
                corners = rows_of(table[:, 1:][:, : SHAPES[shape].corners], node_tags)
                if shape == "wedge":  # Gmsh turns its triangles the other way than VTK
                    corners = corners[:, [0, 2, 1, 3, 5, 4]]
                contents.blocks.append(Block(shape, corners, len(element_tags) + np.arange(len(table))))
                element_tags = np.concatenate([element_tags, table[:, 0]])
        if numbers.name in ("Nodes", "Elements"):
            numbers.finish()
    data = [numbers for numbers in sections if numbers.name in ("NodeData", "ElementData", "ElementNodeData")]
    add_fields(contents, data, node_tags, element_tags)
    return contents
