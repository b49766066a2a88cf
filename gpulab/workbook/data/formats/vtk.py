"""VTU, VTP and legacy VTK, through pyvista. It is slow to import, so that waits for the first such file."""

import contextlib
import re
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpulab.workbook.data.cells import Contents, check_corners
from gpulab.workbook.data.files import File, decode
from gpulab.workbook.data.formats.pieces import merge_pieces
from gpulab.workbook.data.formats.vtk_cells import KNOWN_TYPES, blocks_of
from gpulab.workbook.data.formats.vtk_xml import misfit_fields, plain_xml
from gpulab.workbook.data.precision import fits_float32

if TYPE_CHECKING:
    from pyvista import BaseReader, UnstructuredGrid

# Of other warnings, some are all that VTK says of a file that is cut short.
HARMLESS = re.compile("Could not locate key|higher than this reader supports|Reading file version")
# Where points in text are declared as float32, and what declares them as float64. VTK would round them as it reads.
XML_POINTS = (rb"(<Points>\s*<DataArray(?=[^>]*ascii)[^>]*?)Float32", rb"\1Float64")
LEGACY_POINTS = (rb"(\n(?:POINTS|[XYZ]_COORDINATES)\s+\d+\s+)float\b", rb"\1double")
FIELD_SECTION = re.compile(rb"\nFIELD(?=\s*\Z|\s+\D)")  # a field of that name has a number after it


@contextlib.contextmanager
def faults_raised() -> Iterator[None]:
    """VTK only reports a fault, and returns what it has read so far. So does `pyvista.read`."""
    import pyvista

    with pyvista.vtk_verbosity("off"), pyvista.VtkErrorCatcher(send_to_logging=False) as catcher:
        yield
    if faults := [event for event in catcher.events if not HARMLESS.search(event.alert)]:
        report = re.sub(r"\S*copy\.vt[upk]", "", faults[0].alert)  # the copy's name would only confuse
        raise ValueError(f"it is damaged or cut short. VTK reports: {' '.join(report.split())}")


@contextlib.contextmanager
def temporary_copy(content: bytes, suffix: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy" + suffix)
        copy.write_bytes(content)
        yield copy


def read_piece(reader: "BaseReader", piece: int = 0, pieces: int = 1) -> "UnstructuredGrid":
    import pyvista

    with faults_raised():
        reader.reader.UpdatePiece(piece, pieces, 0)
    with warnings.catch_warnings(action="ignore"):  # of fields with too few rows, which are refused by name
        mesh = pyvista.wrap(reader.reader.GetOutputDataObject(0))
        if not isinstance(mesh, pyvista.DataSet):
            raise ValueError("it holds no single mesh")
        if isinstance(mesh, pyvista.UnstructuredGrid):  # a cast would crash on one that has no cells
            return mesh
        return mesh.cast_to_unstructured_grid()


def contents_of(grid: "UnstructuredGrid", declared_float32: bool) -> Contents:
    contents = Contents(np.array(grid.points))
    if declared_float32 and fits_float32(contents.points):
        contents.points = contents.points.astype(np.float32)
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
    if unknown := set(np.unique(grid.celltypes).tolist()) - KNOWN_TYPES:
        contents.cell_fault = f"cells of VTK's type {min(unknown)} are not supported"
    elif grid.n_cells:
        contents.blocks = blocks_of(grid)
    return contents


def load_xml(file: File, kind: str, suffix: str) -> Contents:
    """Each piece is read on its own. When VTK's reader joins them, later polyhedra get the first piece's points."""
    import pyvista

    content, widened = re.subn(*XML_POINTS, plain_xml(file.read(), kind))
    with temporary_copy(content, suffix) as copy:
        with faults_raised():
            reader = pyvista.get_reader(copy)
        misfits = misfit_fields(content)
        for name in misfits:  # the mesh and the other fields can still be read
            reader.disable_point_array(name)
            reader.disable_cell_array(name)
        count = reader.reader.GetNumberOfPieces()
        pieces = [read_piece(reader, piece, count) for piece in range(count)]
    pieces = [piece for piece in pieces if piece.n_points]
    if len(pieces) == 1:
        contents = contents_of(pieces[0], widened > 0)
    else:
        for piece in pieces:
            check_corners(piece.cell_connectivity, piece.n_points)
        contents = contents_of(pyvista.MultiBlock(pieces).combine(), widened > 0)
        merge_pieces(contents, [piece.n_points for piece in pieces])
        if fault := misfits.get("vtkGhostType"):
            misfits |= dict.fromkeys(contents.cell_data, f"may count ghost cells twice, since vtkGhostType {fault}")
    contents.field_faults |= misfits
    return contents


load_vtu = partial(load_xml, kind="UnstructuredGrid", suffix=".vtu")
load_vtp = partial(load_xml, kind="PolyData", suffix=".vtp")


def check_field_sections(content: bytes) -> None:
    """VTK crashes on a faulty FIELD section, unless it is point or cell data of anything but a structured grid."""
    from vtkmodules.vtkIOLegacy import vtkDataReader

    header = b"\n".join(content[:1000].split(b"\n")[:3])
    for section in FIELD_SECTION.finditer(content, len(header)):
        if b" STRUCTURED_GRID" not in content[:1000] and content.find(b"_DATA ", len(header), section.end()) >= 0:
            return
        with temporary_copy(header + b"\n" + content[section.end() :], ".vtk") as copy, faults_raised():
            reader = vtkDataReader()  # read on its own, the section does no harm
            is_open = reader.OpenVTKFile(str(copy)) and reader.ReadHeader(str(copy))
            fields = reader.ReadFieldData() if is_open else None
            reader.CloseVTKFile()
        if fields is None:
            raise ValueError("it is damaged or cut short in a FIELD section")


def load_legacy_vtk(file: File) -> Contents:
    import pyvista

    content, widened = file.read(), 0
    if not re.match(rb"(?i).*\n.*\n\s*binary", content):  # the third line says which it is
        content, widened = re.subn(*LEGACY_POINTS, decode(content).lstrip().encode() + b"\n")
    if not content[:14].lower().startswith(b"# vtk datafile"):
        raise ValueError("it does not start with '# vtk DataFile'")
    if re.search(rb"\n(ORIGIN|SPACING).*\Z", content[-200:]):  # VTK would make up the rest
        raise ValueError("it is cut short")
    check_field_sections(content)
    with temporary_copy(content, ".vtk") as copy:
        with faults_raised():
            reader = pyvista.get_reader(copy)
        return contents_of(read_piece(reader), widened > 0)
