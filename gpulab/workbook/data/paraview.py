"""Write values on a mesh's points as a VTU file, for ParaView."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import torch

from gpulab.saving import writing
from gpulab.workbook.data.cells import Block
from gpulab.workbook.data.files import FileName, loaded
from gpulab.workbook.data.formats.vtk_cells import POLYHEDRON, TYPES_OF
from gpulab.workbook.data.meshes import MESH_LOADERS, checked_points, graph_of


def mark_for(body: bytes) -> bytes:
    """The start of a file that we wrote. Its hash stops fitting when the user changes the file."""
    digest = hashlib.sha256(body).hexdigest()
    return f'<?xml version="1.0"?>\n<!-- Written by gpulab. SHA-256 of the rest: {digest} -->\n'.encode()


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(len(mark_for(b"")))
        return b"Written by gpulab" in start and start == mark_for(file.read())


def check_replaceable(output: Path) -> None:
    """Only a file that we wrote is overwritten. Any other may be a simulation that took days."""
    if output.suffix.lower() != ".vtu":
        raise ValueError(f"Cannot write {output}: the name must end in .vtu")
    if output.exists() and not (output.is_file() and is_ours(output)):
        raise ValueError(
            f"{output} exists, and is not an earlier prediction with gpulab's mark, or was changed since. "
            "Name a new file to write, or move that one away."
        )


def vtk_cells(blocks: list[Block], new_index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cells on renumbered points as VTK lists them, with its length before each list, and their types."""
    lists, types = [], []
    faces = defaultdict(list)
    for shape, corners, cells in blocks:
        whole = (new_index[corners] >= 0).all(1)  # not so a lone vertex
        counted = np.insert(new_index[corners[whole]], 0, corners.shape[1], axis=1)
        if shape == "polyhedron face":
            for cell, face in zip(cells[whole].tolist(), counted, strict=True):
                faces[cell].append(face)
        elif corners.size:
            lists.append(counted.ravel())
            types += [TYPES_OF[shape][0]] * len(counted)
    for own_faces in faces.values():
        lists.append(np.concatenate([[1 + sum(map(len, own_faces)), len(own_faces)], *own_faces]))
        types.append(POLYHEDRON)
    return np.concatenate(lists), np.array(types, np.uint8)


def write_vtu(source: FileName, fields: Mapping[str, torch.Tensor | np.ndarray], output: FileName) -> None:
    """Write the cells of `source` with `fields`, which are row for row with `read_mesh(source).points`.

    Only those points are written, so no value is made up, and a curved cell becomes the straight one on its corners.
    """
    import pyvista
    from vtkmodules.vtkIOXML import vtkXMLUnstructuredGridWriter

    output = Path(output).expanduser()
    if output.exists() and output.samefile(Path(source).expanduser()):
        raise ValueError(f"Cannot write {output}: it is the mesh's own file, whose fields would be lost")
    check_replaceable(output)
    with loaded(source, MESH_LOADERS) as contents:
        points = checked_points(contents)
        kept, _ = graph_of(contents)
    new_index = np.full(len(points), -1)
    new_index[kept] = np.arange(len(kept))
    grid = pyvista.UnstructuredGrid(*vtk_cells(contents.blocks, new_index), points[kept])
    for name, field in fields.items():
        values = np.asarray(field)
        if values.ndim not in (1, 2) or len(values) != len(kept):
            raise ValueError(f"{name!r} has shape {values.shape}, but {source} has {len(kept):,} mesh points")
        in_xml = escape(name, {'"': "&quot;"}).encode("ascii", "xmlcharrefreplace").decode()  # VTK does not do it
        grid.point_data[in_xml] = values.squeeze()
    writer = vtkXMLUnstructuredGridWriter(write_to_output_string=True)
    writer.SetInputData(grid)
    writer.SetDataModeToBinary()
    writer.Write()
    body = re.sub(r"\A<\?xml.*?\?>\s*", "", writer.GetOutputString()).encode()
    with writing(output) as draft:
        draft.write_bytes(mark_for(body) + body)
        check_replaceable(output)  # again, since a large mesh takes minutes
