"""VTU, through meshio where that reads all of it, so that most files need no pyvista."""

import base64
import contextlib
import io
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np

from gpulab.workbook.data.cells import SHAPES, Block, Contents
from gpulab.workbook.data.files import temporary_copy
from gpulab.workbook.data.formats.vtk import INSTALL, XML_POINTS, has_pyvista, load_xml, needs_pyvista, with_all_digits
from gpulab.workbook.data.formats.vtk_cells import TURNED_WEDGE
from gpulab.workbook.data.formats.vtk_xml import RAW_DATA, misfit_fields, piece_counts, plain_xml

LAGRANGE_SHAPES = {"curve": "line", "quadrilateral": "quad", "tetrahedron": "tetra"}
OFFSET = re.compile(rb"\soffset\s*=\s*[\"']\s*(\d+)\s*[\"']")


def raw_as_base64(content: bytes) -> bytes:
    """meshio does this too, but can swap two arrays when one's new offset equals the other's old one."""
    if not (raw := RAW_DATA.search(content)):
        return content
    head, data = content[: raw.start()], memoryview(content)[raw.end() :]
    word = 8 if re.search(rb"header_type\s*=\s*.UInt64", head) else 4
    encoded, new_offsets = bytearray(), {}
    for start, end in itertools.pairwise([*sorted(set(map(int, OFFSET.findall(head)))), len(data)]):
        new_offsets[start] = len(encoded)
        header_end = start + word
        if b"DataCompressor" in head:  # three counts, of which the first says how many sizes follow
            chunks = int.from_bytes(data[start:header_end], "big" if b"BigEndian" in head else "little")
            header_end = start + word * (3 + chunks)
        encoded += base64.b64encode(data[start:header_end]) + base64.b64encode(data[header_end:end])
    head = OFFSET.sub(lambda match: b' offset="%d"' % new_offsets[int(match[1])], head)
    return head + b'<AppendedData encoding="base64">_' + encoded + b"</AppendedData></VTKFile>"


def contents_of(mesh: Any) -> Contents:
    contents = Contents(mesh.points, point_data=mesh.point_data)
    if any(block.type.startswith("polyhedron") for block in mesh.cells):  # meshio misplaces their cell data
        contents.cell_fault = needs_pyvista("a VTU file with polyhedra")
        return contents
    contents.cell_data = {name: np.concatenate(parts) for name, parts in mesh.cell_data.items()}
    alike: dict[tuple[str, int], list[Block]] = {}  # meshio starts a new block at each change of type
    first = 0
    for block in mesh.cells:
        shape = block.type.lower().removeprefix("vtk_lagrange_").rstrip("0123456789")
        shape = LAGRANGE_SHAPES.get(shape, shape)
        corners = block.data[:, : SHAPES[shape].corners].astype(np.int64)
        if shape == "wedge" and block.type != "wedge":  # meshio turns only the plain ones
            corners = corners[:, TURNED_WEDGE]
        alike.setdefault((shape, corners.shape[1]), []).append(Block(shape, corners, first + np.arange(len(block))))
        first += len(block)
    for (shape, _), blocks in alike.items():
        _, tables, cells = zip(*blocks, strict=True)
        contents.blocks.append(Block(shape, np.concatenate(tables), np.concatenate(cells)))
    return contents


def load_grid(content: bytes) -> Contents:
    import meshio

    cell_counts = piece_counts(content, "NumberOfCells")
    has_faces = re.search(rb"Name\s*=\s*[\"'](faces|face_connectivity)[\"']", content) is not None
    if len(cell_counts) > 1 or has_faces:
        if has_pyvista():
            return load_xml(content, ".vtu")
        if len(cell_counts) > 1:
            raise ValueError(needs_pyvista("a VTU file with several pieces"))
    try:
        with temporary_copy(raw_as_base64(content), ".vtu") as copy, contextlib.redirect_stderr(io.StringIO()):
            mesh = meshio.vtu.read(copy)
        if dropped := sum(cell_counts) - sum(map(len, mesh.cells)):
            raise ValueError(f"{dropped:,} cells have a type that it does not know")
        contents = contents_of(mesh)
        contents.field_faults |= misfit_fields(content)
        return contents
    except Exception as error:  # meshio raises all sorts for what it does not know, such as newer versions
        if has_faces:
            raise ValueError(needs_pyvista("a VTU file with polyhedra")) from error
        if not has_pyvista():
            raise ValueError(
                f"meshio fails on it ({error!r}). Unless it is damaged, it needs the extra gpulab[pyvista]. {INSTALL}"
            ) from error
    return load_xml(content, ".vtu")


def load_vtu(path: Path) -> Contents:
    return with_all_digits(load_grid, plain_xml(path.read_bytes(), "UnstructuredGrid"), XML_POINTS)
