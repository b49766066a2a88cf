"""VTP, legacy VTK, and the VTU files that meshio cannot read, through pyvista."""

import importlib.util
import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpulab.workbook.data.cells import Block, Contents, by_size
from gpulab.workbook.data.files import decode, temporary_copy
from gpulab.workbook.data.formats.pieces import join_pieces
from gpulab.workbook.data.formats.vtk_cells import CORNER_ORDER, POLYHEDRON, TYPES_OF, unknown_types, vtk_blocks
from gpulab.workbook.data.formats.vtk_xml import misfit_fields, piece_counts, plain_xml
from gpulab.workbook.data.precision import fits_float32

INSTALL = 'In a checkout: pip install ".[pyvista]"'
# Of other warnings, some are all that VTK says of a file that is cut short.
HARMLESS = re.compile("Could not locate key|higher than this reader supports|Reading file version")
# Where points in text are declared as float32, and what declares them as float64.
XML_POINTS = (rb"(<Points>\s*<DataArray(?=[^>]*ascii)[^>]*?)Float32", rb"\1Float64")
LEGACY_POINTS = (rb"(\n(?:POINTS|[XYZ]_COORDINATES)\s+\d+\s+)float\b", rb"\1double")


def has_pyvista() -> bool:
    return importlib.util.find_spec("pyvista") is not None


def needs_pyvista(what: str) -> str:
    return f"{what} needs the extra gpulab[pyvista]. {INSTALL}"


def read_grid(reader: Any, piece: int, pieces: int) -> Any:
    """VTK only reports a fault, and returns what it has read so far. So does `pyvista.read`."""
    import pyvista

    with pyvista.vtk_verbosity("off"), pyvista.VtkErrorCatcher(send_to_logging=False) as catcher:
        reader.UpdatePiece(piece, pieces, 0)
    if faults := [event for event in catcher.events if not HARMLESS.search(event.alert)]:
        report = " ".join(faults[0].alert.replace(reader.GetFileName(), "").split())
        raise ValueError(f"it is damaged or cut short. VTK reports: {report}")
    with warnings.catch_warnings(action="ignore"):  # of fields with too few rows, which are refused by name
        loaded = pyvista.wrap(reader.GetOutputDataObject(0))
        if not isinstance(loaded, pyvista.DataSet):
            raise ValueError("it holds no single mesh")
        return loaded.cast_to_unstructured_grid()


def offsets_and_values(lists: Any) -> tuple[np.ndarray, np.ndarray]:
    from vtkmodules.util.numpy_support import vtk_to_numpy

    return vtk_to_numpy(lists.GetOffsetsArray()), vtk_to_numpy(lists.GetConnectivityArray())


def polyhedron_blocks(grid: Any) -> list[Block]:
    if grid.GetPolyhedronFaces() is None:
        raise ValueError("its polyhedra have no faces")
    cell_offsets, faces = offsets_and_values(grid.GetPolyhedronFaceLocations())
    face_offsets, nodes = offsets_and_values(grid.GetPolyhedronFaces())
    owners = np.arange(len(cell_offsets) - 1).repeat(np.diff(cell_offsets))
    tables = by_size(nodes, face_offsets[faces], np.diff(face_offsets)[faces])
    return [Block("polyhedron face", table, owners[chosen]) for table, chosen in tables]


def contents_of(grid: Any) -> Contents:
    contents = Contents(np.array(grid.points), cell_count=grid.n_cells)
    for arrays, fields, rows in (
        (grid.point_data, contents.point_data, grid.n_points),
        (grid.cell_data, contents.cell_data, grid.n_cells),
    ):
        for name in list(arrays):
            values = np.asarray(arrays[name])
            if values.dtype.kind not in "fiub":
                contents.field_faults[name] = "does not hold real numbers"
            elif len(values) != rows:
                contents.field_faults[name] = f"has {len(values):,} rows in place of {rows:,}"
            else:
                fields[name] = values
    if grid.n_cells == 0:
        return contents
    types = np.asarray(grid.celltypes)
    if unknown := unknown_types(types):
        contents.cell_fault = f"cells of VTK's type {unknown[0]} are not supported"
        return contents
    contents.blocks = vtk_blocks(types, *offsets_and_values(grid.GetCells()))
    if POLYHEDRON in types:
        contents.blocks += polyhedron_blocks(grid)
    return contents


def load_with(reader: Any, content: bytes, pieces: int = 1) -> Contents:
    """Each piece is read on its own. When VTK joins them, it gives later polyhedra the first piece's points."""
    with temporary_copy(content, ".vtk") as copy:
        reader.SetFileName(str(copy))
        return join_pieces([contents_of(read_grid(reader, piece, pieces)) for piece in range(pieces)])


def with_all_digits(load: Callable[[bytes], Contents], content: bytes, points: tuple[bytes, bytes]) -> Contents:
    """The libraries round text to its declared float32 as they read. Round it only if the mesh keeps its shape."""
    content, is_widened = re.subn(*points, content)
    contents = load(content)
    if is_widened and fits_float32(contents.points):
        contents.points = contents.points.astype(np.float32)
    return contents


def load_xml(content: bytes, suffix: str) -> Contents:
    from vtkmodules.vtkIOXML import vtkXMLPolyDataReader, vtkXMLUnstructuredGridReader

    reader = vtkXMLPolyDataReader() if suffix == ".vtp" else vtkXMLUnstructuredGridReader()
    contents = load_with(reader, content, max(len(piece_counts(content, "NumberOfPoints")), 1))
    contents.field_faults |= misfit_fields(content)
    return contents


def load_vtp(path: Path) -> Contents:
    content = plain_xml(path.read_bytes(), "PolyData")
    if not has_pyvista():
        raise ValueError(needs_pyvista("a VTP file"))
    return with_all_digits(partial(load_xml, suffix=".vtp"), content, XML_POINTS)


def load_legacy_vtk(path: Path) -> Contents:
    content = path.read_bytes()
    is_binary = re.match(rb"(?i).*\n.*\n\s*binary", content)  # the third line says which it is
    if not is_binary:
        content = decode(content).lstrip().encode() + b"\n"
    if not content[:14].lower().startswith(b"# vtk datafile"):
        raise ValueError("it does not start with '# vtk DataFile'")
    if not has_pyvista():
        raise ValueError(needs_pyvista("a legacy VTK file"))
    from vtkmodules.vtkIOLegacy import vtkDataSetReader

    reader = vtkDataSetReader()
    for kind in ("Scalars", "ColorScalars", "Vectors", "Normals", "Tensors", "TCoords", "Fields"):
        getattr(reader, f"ReadAll{kind}On")()  # or it keeps only the first field of each kind
    if is_binary:
        return load_with(reader, content)
    return with_all_digits(partial(load_with, reader), content, LEGACY_POINTS)


def save_with_pyvista(contents: Contents, path: Path) -> None:
    """meshio cannot write polyhedra beside other cells."""
    import pyvista

    lists, types = [], []
    faces: dict[int, list[np.ndarray]] = {}
    for shape, corners, cells in contents.blocks:
        number = POLYHEDRON if shape == "polyhedron face" else TYPES_OF[shape][0]
        corners = corners[:, CORNER_ORDER.get(number, slice(None))]
        counted = np.insert(corners, 0, corners.shape[1], axis=1)  # VTK puts its length before each list
        if number == POLYHEDRON:
            for cell, face in zip(cells.tolist(), counted, strict=True):
                faces.setdefault(cell, []).append(face)
        else:
            lists.append(counted.ravel())
            types += [number] * len(corners)
    for own_faces in faces.values():
        lists.append(np.concatenate([[1 + sum(map(len, own_faces)), len(own_faces)], *own_faces]))
        types.append(POLYHEDRON)
    grid = pyvista.UnstructuredGrid(np.concatenate(lists), np.array(types, np.uint8), contents.points)
    grid.point_data.update(contents.point_data)
    grid.save(path)
