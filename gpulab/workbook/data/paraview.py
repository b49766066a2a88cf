"""Write values on a mesh's points as a VTU file, for ParaView."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import torch

from gpulab.saving import writing
from gpulab.workbook.data.cells import Block, Contents
from gpulab.workbook.data.files import FileName
from gpulab.workbook.data.formats.vtk import save_with_pyvista
from gpulab.workbook.data.meshes import graph_of, read_contents

DECLARATION = b'<?xml version="1.0"?>\n'


def mark_for(body: bytes) -> bytes:
    """The start of a file that we wrote. Its hash stops fitting when the user changes the file."""
    return (
        DECLARATION + f"<!-- Written by gpulab. SHA-256 of the rest: {hashlib.sha256(body).hexdigest()} -->\n".encode()
    )


def add_mark(path: Path) -> None:
    body = re.sub(rb"\A<\?xml.*?\?>\s*", b"", path.read_bytes())
    path.write_bytes(mark_for(body) + body)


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


def without_dropped_points(contents: Contents) -> Contents:
    """The file's cells on the points of `read_mesh`."""
    kept, _ = graph_of(contents)
    new_index = np.full(len(contents.points), -1)
    new_index[kept] = np.arange(len(kept))
    blocks = []
    for shape, corners, cells in contents.blocks:
        corners = new_index[corners]
        whole = (corners >= 0).all(1)  # not so a lone vertex
        if corners[whole].size:
            blocks.append(Block(shape, corners[whole], cells[whole]))
    return Contents(contents.points[kept], blocks)


def save_with_meshio(contents: Contents, path: Path) -> None:
    import meshio

    cells = [(block.shape, block.corners) for block in contents.blocks]
    meshio.vtu.write(path, meshio.Mesh(contents.points, cells, contents.point_data))


def write_vtu(source: FileName, fields: Mapping[str, torch.Tensor | np.ndarray], output: FileName) -> None:
    """Write the cells of `source` with `fields`, which are row for row with `read_mesh(source).points`.

    Only those points are written, so no value is made up, and a curved cell becomes the straight one on its corners.
    """
    output = Path(output).expanduser()
    if output.exists() and output.samefile(Path(source).expanduser()):
        raise ValueError(f"Cannot write {output}: it is the mesh's own file, whose fields would be lost")
    check_replaceable(output)
    contents = read_contents(source, without_dropped_points)
    for name, field in fields.items():
        values = torch.as_tensor(field).detach().cpu()
        if values.ndim not in (1, 2) or len(values) != len(contents.points):
            raise ValueError(
                f"{name!r} has shape {tuple(values.shape)}, but {source} has {len(contents.points):,} mesh points"
            )
        if values.dtype != torch.float64:
            values = values.float() if values.is_floating_point() else values.long()
        in_xml = escape(name, {'"': "&quot;"}).encode("ascii", "xmlcharrefreplace").decode()  # neither library does it
        contents.point_data[in_xml] = values.reshape(len(values), -1).squeeze(1).contiguous().numpy()
    has_polyhedra = any(block.shape == "polyhedron face" for block in contents.blocks)
    save = save_with_pyvista if has_polyhedra else save_with_meshio
    with writing(output) as draft:
        save(contents, draft)
        add_mark(draft)
        check_replaceable(output)  # again, since a large mesh takes minutes
