"""Write values on a mesh's points as a VTU file, for ParaView."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import torch

from gpulab.workbook.data.cells import Block, Contents
from gpulab.workbook.data.files import FileName
from gpulab.workbook.data.formats.vtk import save_with_pyvista
from gpulab.workbook.data.meshes import graph_of, read_contents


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
    if output.suffix.lower() != ".vtu":
        raise ValueError(f"Cannot write {output}: the name must end in .vtu")
    if output.exists() and output.samefile(Path(source).expanduser()):
        raise ValueError(f"Cannot write {output}: it is the mesh's own file, whose fields would be lost")
    contents = read_contents(source, without_dropped_points)
    for name, field in fields.items():
        values = torch.as_tensor(field).detach().cpu()
        if values.ndim not in (1, 2) or len(values) != len(contents.points):
            raise ValueError(
                f"{name!r} has shape {tuple(values.shape)}, but {source} has {len(contents.points):,} mesh points"
            )
        values = values if values.dtype == torch.float64 else values.float()
        in_xml = escape(name, {'"': "&quot;"}).encode("ascii", "xmlcharrefreplace").decode()  # neither library does it
        contents.point_data[in_xml] = values.reshape(len(values), -1).squeeze(1).contiguous().numpy()
    has_polyhedra = any(block.shape == "polyhedron face" for block in contents.blocks)
    save = save_with_pyvista if has_polyhedra else save_with_meshio
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:  # an earlier file stays until this one is whole
        save(contents, Path(folder, "whole.vtu"))
        os.replace(Path(folder, "whole.vtu"), output)
