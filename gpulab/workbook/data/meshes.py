"""The reader's own points, meshes and fields."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from gpulab.workbook.data.cells import Contents, average_to_points, edges_of, labels_to_points
from gpulab.workbook.data.files import File, FileName, loaded
from gpulab.workbook.data.formats.msh import load_msh
from gpulab.workbook.data.formats.obj import load_obj
from gpulab.workbook.data.formats.ply import load_ply
from gpulab.workbook.data.formats.stl import load_stl
from gpulab.workbook.data.formats.su2 import load_su2
from gpulab.workbook.data.formats.vtk import load_legacy_vtk, load_vtp, load_vtu
from gpulab.workbook.data.precision import as_coordinates, as_tensor, check_dtype

MESH_LOADERS: dict[str, Callable[[File], Contents]] = {
    ".stl": load_stl,
    ".obj": load_obj,
    ".ply": load_ply,
    ".vtu": load_vtu,
    ".vtp": load_vtp,
    ".vtk": load_legacy_vtk,
    ".msh": load_msh,
    ".su2": load_su2,
}


class Mesh(NamedTuple):
    points: torch.Tensor  # (N, 2) or (N, 3)
    edge_index: torch.Tensor  # (2, E), both directions


def load_npy(file: File) -> Contents:
    return Contents(np.lib.format.read_array(file, allow_pickle=False))


def checked_points(contents: Contents) -> np.ndarray:
    """Finite `(N, 3)` points in float64."""
    points = contents.points
    if points.size == 0:
        raise ValueError("it holds no points")
    if points.ndim != 2 or points.shape[1] not in (2, 3) or points.dtype.kind not in "fiu":
        raise ValueError(f"expected real numbers of shape (N, 2) or (N, 3), found {points.dtype} {points.shape}")
    if not np.isfinite(points).all():
        raise ValueError(f"point {np.isfinite(points).all(1).argmin()} is not finite")
    return np.pad(points.astype(np.float64), ((0, 0), (0, 3 - points.shape[1])))


def graph_of(contents: Contents) -> tuple[np.ndarray, torch.Tensor]:
    """Which of the file's points lie on an edge, and the edges between them, renumbered."""
    if contents.cell_fault:
        raise ValueError(contents.cell_fault)
    edges = edges_of(contents.blocks, len(contents.points)).numpy()
    if edges.size == 0:
        raise ValueError("it holds points but no cells")
    on_edge = np.bincount(edges[1], minlength=len(contents.points)) > 0
    new_index = on_edge.cumsum() - 1
    return np.flatnonzero(on_edge), torch.from_numpy(new_index[edges])


def field_at_points(contents: Contents, name: str, dtype: torch.dtype, always_average: bool) -> np.ndarray:
    """A field with a row for each of the file's points. Point data comes before cell data of the same name."""
    if name in contents.field_faults:
        raise ValueError(f"its field {name!r} {contents.field_faults[name]}")
    if name in contents.point_data:
        values = contents.point_data[name]
        return values.reshape(len(values), -1)
    if name in contents.cell_data:
        values = contents.cell_data[name]
        has_labels = values.dtype.kind != "f" or not dtype.is_floating_point
        to_points = labels_to_points if has_labels and not always_average else average_to_points
        return to_points(values.reshape(len(values), -1), contents.blocks, len(contents.points))
    present = ", ".join(map(repr, contents.point_data | contents.cell_data)) or "none"
    raise ValueError(f"it has no field {name!r}. Its fields: {present}")


def as_field(values: np.ndarray, dtype: torch.dtype, name: str) -> torch.Tensor:
    if np.ma.is_masked(values):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    return as_tensor(np.asarray(values), dtype, f"its field {name!r}")


def read_mesh_and_fields(
    file: FileName, names: Iterable[str], points_dtype: torch.dtype, dtype: torch.dtype, *, always_average: bool = False
) -> tuple[Mesh, dict[str, torch.Tensor]]:
    """`read_mesh` and `read_fields` from one reading of the file."""
    check_dtype(dtype)
    with loaded(file, MESH_LOADERS) as contents:
        points = checked_points(contents)
        kept, edge_index = graph_of(contents)
        points = points[kept]
        flat = np.ptp(points[:, 2]) == 0
        coordinates = as_coordinates(points[:, :2] if flat else points, points_dtype, edge_index.numpy())
        fields = {}
        for name in names:
            fields[name] = as_field(field_at_points(contents, name, dtype, always_average)[kept], dtype, name)
        return Mesh(coordinates, edge_index), fields


def read_points(name: FileName, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """All the `(N, 3)` points of a mesh file or an NPY file. Flat ones get z = 0."""
    check_dtype(dtype)
    with loaded(name, MESH_LOADERS | {".npy": load_npy}) as contents:
        return as_coordinates(checked_points(contents), dtype)


def read_mesh(name: FileName, dtype: torch.dtype = torch.float32) -> Mesh:
    """The corners and edges of the cells of an STL, OBJ, PLY, VTU, VTP, VTK, MSH or SU2 file. Flat meshes get two
    coordinates. Points on no edge, such as the mid-side nodes of curved cells, are not part of the graph.
    PLY's polygons come as triangles."""
    return read_mesh_and_fields(name, [], dtype, dtype)[0]


def read_fields(
    file: FileName, names: str | Iterable[str], dtype: torch.dtype = torch.float32
) -> dict[str, torch.Tensor]:
    """The named fields as `(N, C)` tensors, row for row with `read_mesh(file).points`. Cell data is averaged to
    the points, but of integer labels each point gets the commonest."""
    wanted = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) for name in wanted):
        raise TypeError(f"each field's name must be a string, got {wanted}")
    return read_mesh_and_fields(file, wanted, torch.float64, dtype)[1]
