"""PLY, from the tables that trimesh parses. Its meshes would be split at texture seams, and lose their edges."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np

from gpulab.workbook.data.cells import Block, Contents, by_size, split_cells
from gpulab.workbook.data.files import decode

UNEVEN = "it is cut short, or has lists of different lengths, such as triangles beside quads, which need an ASCII PLY"


def tidy(content: bytes) -> bytes:
    """The file with a plain header, and a plain body too unless that is binary."""
    binary = re.match(rb"(?s)(.{0,50}?\nformat binary.*?\nend_header[ \t]*\r?\n)", content)
    text = decode(binary[1] if binary else content)
    lines = [line for line in map(str.strip, text.split("\n")) if line]
    if not lines or lines[0].lower() != "ply":
        raise ValueError("it does not start with 'ply'")
    if "end_header" not in lines:
        raise ValueError("it is cut short: its header has no 'end_header'")
    end = lines.index("end_header") + 1
    header = "\n".join(line for line in lines[:end] if not line.startswith(("comment", "obj_info"))) + "\n"
    header = header.replace(" texcoord\n", " unused\n")  # so that trimesh leaves textures alone
    if binary:
        return header.encode() + content[binary.end() :]
    promised = sum(map(int, re.findall(r"(?m)^element\s+\S+\s+(\d+)", header)))
    if len(lines) - end < promised:
        raise ValueError(f"it is cut short: its header promises {promised:,} lines, and {len(lines) - end:,} follow")
    return (header + "\n".join(lines[end:])).encode()


def columns_of(element: dict[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """An element's single numbers, and its lists, by name."""
    numbers, lists = {}, {}
    for name, kind in element["properties"].items():
        if isinstance(element["data"], dict) and name not in element["data"]:  # declared, but on no line
            continue
        column = element["data"][name]
        if "," not in kind:
            numbers[name] = column.reshape(element["length"])
        elif column.dtype.names:  # binary: trimesh takes every list to be as long as the first
            if (column["f0"] != column["f0"][0]).any():
                raise ValueError(UNEVEN)
            lists[name] = column["f1"].reshape(element["length"], -1)
        else:
            lists[name] = column if column.dtype == object else column.reshape(element["length"], -1)
    return numbers, lists


def face_blocks(faces: np.ndarray) -> list[Block]:
    """Each polygon as a fan of triangles."""
    if faces.ndim == 2:
        groups = [(faces, np.arange(len(faces)))]
    else:
        sizes = np.array([len(face) for face in faces])
        groups = list(by_size(np.concatenate(list(faces)), sizes.cumsum() - sizes, sizes))
    blocks = []
    for nodes, cells in groups:
        nodes, size = nodes.astype(np.int64), nodes.shape[1]
        if size > 2:
            blocks.append(split_cells("triangle", nodes, cells, [[0, i, i + 1] for i in range(1, size - 1)]))
        elif size == 2:
            blocks.append(Block("line", nodes, cells))
    return blocks


def load_ply(path: Path) -> Contents:
    from trimesh.exchange import ply

    content = tidy(path.read_bytes())
    try:
        tables = ply.load_ply(io.BytesIO(content), fix_texture=False, skip_materials=True)["metadata"]["_ply_raw"]
    except ValueError as error:
        if "unexpected length" in str(error):
            raise ValueError(UNEVEN) from error
        raise
    elements = {name: columns_of(table) for name, table in tables.items() if table["length"]}
    if "vertex" not in elements:
        raise ValueError("it holds no points")
    point_data, _ = elements["vertex"]
    contents = Contents(np.column_stack([point_data.pop(axis) for axis in "xyz"]), point_data=point_data)
    if "face" in elements:
        contents.cell_data, lists = elements["face"]
        names = [name for name in ("vertex_index", "vertex_indices") if name in lists] or list(lists)
        contents.blocks += face_blocks(lists[names[0]])
    if "edge" in elements:
        numbers, lists = elements["edge"]
        ends = np.column_stack([*lists.values(), *numbers.values()])[:, :2].astype(np.int64)
        faces = tables["face"]["length"] if "face" in elements else 0
        contents.blocks.append(Block("line", ends, np.full(len(ends), faces)))
        for name, values in contents.cell_data.items():  # the edges share one more row, which has no value
            contents.cell_data[name] = np.ma.concatenate([values, np.ma.masked_all(1, values.dtype)])
    if "tristrips" in elements:
        contents.cell_fault = "it has triangle strips: save it with plain faces"
    return contents
