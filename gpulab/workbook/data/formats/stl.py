"""STL, through trimesh. Alone, it would drop a solid that is cut short, and merge a tiny mesh into one point."""

import io

import numpy as np

from gpulab.workbook.data.cells import Block, Contents
from gpulab.workbook.data.files import File, decode


def welded_corners(solid: dict[str, np.ndarray]) -> np.ndarray:
    """Close the seams whose two sides differ only by rounding, as sin(0) and sin(2 pi) do, in one of several solids."""
    import trimesh

    mesh = trimesh.Trimesh(solid["vertices"], solid["faces"], process=False)
    size = np.ptp(solid["vertices"], axis=0).max()
    if 1e-4 < size < np.inf:  # trimesh rounds to eight decimals, which would crush a smaller solid
        mesh.merge_vertices()
    return mesh.triangles.reshape(-1, 3)


def load_stl(file: File) -> Contents:
    import trimesh

    content = file.read()
    promised = 84 + 50 * int.from_bytes(content[80:84], "little")  # only its length marks a binary STL
    if len(content) != promised:
        decoded = decode(content)
        text = decoded.replace("\0", " ").strip()  # programs in C may leave one after a name
        if not text.rpartition("\n")[2].strip().lower().startswith("endsolid"):  # trimesh would drop the last solid
            if "\0" in decoded:
                raise ValueError(f"its binary header promises {promised:,} bytes, and it has {len(content):,}")
            raise ValueError("it does not end in 'endsolid'")
        content = text.encode()
    loaded = trimesh.exchange.stl.load_stl(io.BytesIO(content))
    if "geometry" in loaded:  # several solids, or none
        corners = np.concatenate([np.empty((0, 3)), *map(welded_corners, loaded["geometry"].values())])
    else:
        corners = loaded["vertices"]
    points, merged = np.unique(corners, axis=0, return_inverse=True)  # it repeats each corner for every triangle
    triangles = merged.reshape(-1, 3)
    return Contents(points, [Block("triangle", triangles, np.arange(len(triangles)))])
