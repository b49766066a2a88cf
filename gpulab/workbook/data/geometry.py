"""Point clouds and meshes: generated ones, and the reader's own."""

import importlib
import math
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gpulab.workbook.data.files import FileName, read_file

# Corner pairs that make each kind of cell's edges. Higher-order cells list their corners first.
CELL_EDGES = {
    "line": "01",
    "triangle": "01 12 20",
    "quad": "01 12 23 30",
    "tetra": "01 12 20 03 13 23",
    "pyramid": "01 12 23 30 04 14 24 34",
    "wedge": "01 12 20 34 45 53 03 14 25",
    "hexahedron": "01 12 23 30 45 56 67 74 04 15 26 37",
}


class Mesh(NamedTuple):
    points: torch.Tensor  # (N, 2) or (N, 3)
    edge_index: torch.Tensor  # (2, E), both directions


def ahmed_body(count: int = 40_000, seed: int = 0) -> torch.Tensor:
    """Points spread evenly over the Ahmed reference body, in meters: 1.044 long, 0.389 wide and 0.288
    high, its nose rounded to 0.1, with a rear slant of 0.222 at 25 degrees (Ahmed, Ramm and Faltin, 1984)."""
    length, half_width, height, nose = 1.044, 0.389 / 2, 0.288, 0.1
    slant_start, slope = length - 0.222 * math.cos(math.radians(25)), math.tan(math.radians(25))
    x = np.r_[nose * (1 - np.cos(np.linspace(0, math.pi / 2, 24))), slant_start, length]
    inset = nose - np.sqrt(nose**2 - (nose - x.clip(max=nose)) ** 2)
    side, top = half_width - inset, height - inset - slope * (x - slant_start).clip(min=0)
    rings = np.stack([np.c_[x, y, z] for y, z in ((-side, inset), (side, inset), (side, top), (-side, top))], 1)
    turned = np.roll(rings, -1, 1)
    walls = np.stack([rings[:-1], turned[:-1], turned[1:], rings[1:]], 2).reshape(-1, 4, 3)
    quads = np.concatenate([walls, rings[[0, -1]]])
    triangles = np.concatenate([quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]])
    areas = np.linalg.norm(np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]), axis=1)
    random = np.random.default_rng(seed)
    chosen = triangles[np.sort(random.choice(len(areas), count, p=areas / areas.sum()))]
    points = np.einsum("pc,pcx->px", random.dirichlet(np.ones(3), count), chosen)
    return torch.from_numpy(points + [0, 0, 0.05]).float()  # it stands 50 mm above the road


def grid_around(points: torch.Tensor, shape: tuple[int, ...], margin: float) -> torch.Tensor:
    """The nodes of a regular grid over the points' bounding box, widened by `margin`."""
    ranges = zip(points.amin(0).tolist(), points.amax(0).tolist(), shape, strict=True)
    return torch.cartesian_prod(
        *[torch.linspace(low - margin, high + margin, count) for low, high, count in ranges]
    ).to(points)


def edges_of(cells: list[tuple[str, np.ndarray]], size: int) -> torch.Tensor:
    """The distinct edges of blocks of cells, in both directions."""
    pairs = [np.empty((0, 2), np.int64)]
    for kind, corners in cells:
        shape = kind.rstrip("0123456789")
        if shape == "polygon":
            pairs.append(np.stack([corners, np.roll(corners, 1, 1)], -1).reshape(-1, 2))
        elif shape in CELL_EDGES:
            pairs += [corners[:, [int(a), int(b)]] for a, b in map(tuple, CELL_EDGES[shape].split())]
        elif shape != "vertex":
            raise ValueError(f"cells of type {kind} are not supported")
    edges = np.concatenate(pairs).astype(np.int64)
    if len(edges) and not (edges.min() >= 0 and edges.max() < size):
        raise ValueError(f"a cell names a point that is not among the {size:,} in the file")
    edges = edges[edges[:, 0] != edges[:, 1]]
    keys = np.unique(np.r_[edges @ [size, 1], edges @ [1, size]])
    return torch.from_numpy(np.stack([keys % size, keys // size]))


def check_complete(path: Path) -> None:
    """Refuse what the readers would load only a part of, without a word."""
    content = path.read_bytes()
    if path.suffix == ".ply" and b"\nformat ascii" in content[:50]:
        header, _, body = content.partition(b"end_header\n")
        promised = sum(map(int, re.findall(rb"(?m)^element \S+ (\d+)", header)))
        if (found := body.count(b"\n")) < promised:
            raise ValueError(f"it is cut short: its header promises {promised:,} lines, and {found:,} follow")
    if (
        path.suffix == ".stl"
        and b"\0" not in content
        and not content.split(b"\n")[-2].strip().lower().startswith(b"endsolid")
    ):
        raise ValueError("it does not end in 'endsolid'")
    if path.suffix == ".vtu" and content.count(b"<Piece ") > 1:
        raise ValueError("it has several pieces: merge them into one first")


def plain_obj(content: bytes) -> bytes:
    """Only points and faces, counted from the start: meshio takes neither shared normals nor negative indices."""
    lines, count = [], 0
    for words in map(bytes.split, content.splitlines()):
        if words[:1] == [b"v"]:
            count += 1
            lines.append(b" ".join(words[:4]))
        elif words[:1] == [b"f"]:
            corners = [int(word.split(b"/")[0]) for word in words[1:]]
            lines.append(b"f " + b" ".join(b"%d" % (corner + (count + 1) * (corner < 0)) for corner in corners))
    return b"\n".join(lines)


def load_cells(path: Path) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
    check_complete(path)
    if path.suffix == ".npy":
        points, cells = np.load(path, allow_pickle=False), []
    elif path.suffix in (".stl", ".ply"):  # meshio hangs on a cut PLY header and misreads some STL
        import trimesh

        loaded: Any = trimesh.load(path, process=False)
        loaded = loaded.to_geometry() if isinstance(loaded, trimesh.Scene) else loaded
        points, faces = np.asarray(loaded.vertices), np.asarray(getattr(loaded, "faces", []), np.int64).reshape(-1, 3)
        if path.suffix == ".stl":  # it repeats each corner for every triangle
            points, merged = np.unique(points, axis=0, return_inverse=True)
            faces = merged.ravel()[faces]
        cells = [("triangle", faces)]
    else:
        if path.suffix == ".obj":
            path.write_bytes(plain_obj(path.read_bytes()))
        mesh = importlib.import_module("meshio." + {".msh": "gmsh"}.get(path.suffix, path.suffix[1:])).read(str(path))
        points = mesh.points[:, :3] if mesh.points.ndim == 2 else mesh.points  # colors may follow
        cells = [(block.type, block.data) for block in mesh.cells]
    if points.size == 0:
        raise ValueError("it holds no points")
    if points.ndim != 2 or points.shape[1] not in (2, 3) or points.dtype.kind not in "fiu":
        raise ValueError(f"expected real numbers of shape (N, 2) or (N, 3), found {points.dtype} {points.shape}")
    if not np.isfinite(points).all():
        raise ValueError(f"point {np.isfinite(points).all(1).argmin()} is not finite")
    return points.astype(np.float64), cells


def read_points(name: FileName, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The `(N, 3)` points of an STL, OBJ, PLY, VTU, MSH, SU2 or NPY file. Flat ones get z = 0."""
    points, _ = read_file(name, dict.fromkeys([".stl", ".obj", ".ply", ".vtu", ".msh", ".su2", ".npy"], load_cells))
    return torch.from_numpy(np.pad(points, ((0, 0), (0, 3 - points.shape[1])))).to(dtype)


def load_mesh(path: Path, dtype: torch.dtype) -> Mesh:
    points, cells = load_cells(path)
    edges = edges_of(cells, len(points))
    if edges.numel() == 0:
        raise ValueError("it holds points but no cells")
    corners, edge_index = edges.unique(return_inverse=True)
    points = points[corners.numpy()]
    return Mesh(
        torch.from_numpy(points[:, :2] if np.ptp(points[:, 2:], axis=0).sum() == 0 else points).to(dtype), edge_index
    )


def read_mesh(name: FileName, dtype: torch.dtype = torch.float32) -> Mesh:
    """The corners and edges of the cells of an STL, OBJ, PLY, VTU, MSH or SU2 file. Flat meshes get two
    coordinates. The mid-side nodes of curved cells are not corners, so they are not part of the graph.
    PLY's polygons come as triangles."""
    return read_file(
        name, dict.fromkeys([".stl", ".obj", ".ply", ".vtu", ".msh", ".su2"], partial(load_mesh, dtype=dtype))
    )


def cylinder_mesh(nodes: int, seed: int = 0) -> Mesh:
    """About `nodes` nodes, six edges each, in rings around a cylinder of radius 1, out to radius 5."""
    rings = max(2, round(math.sqrt(nodes / 3.5)))
    spokes = max(3, round(nodes / rings))
    ring, spoke = np.divmod(np.arange(rings * spokes), spokes)
    jitter = np.random.default_rng(seed).uniform(-0.2, 0.2, (2, len(ring))) * (ring > 0) * (ring < rings - 1)
    radius, angle = 5 ** ((ring + jitter[0]) / (rings - 1)), 2 * np.pi * (spoke + ring / 2 + jitter[1]) / spokes
    here = np.arange((rings - 1) * spokes)
    beside = ring[here] * spokes + (spoke[here] + 1) % spokes
    triangles = np.r_[np.c_[here, beside, here + spokes], np.c_[beside, beside + spokes, here + spokes]]
    points = torch.from_numpy(np.c_[radius * np.cos(angle), radius * np.sin(angle)]).float()
    return Mesh(points, edges_of([("triangle", triangles)], len(points)))
