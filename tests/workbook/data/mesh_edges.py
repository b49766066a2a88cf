"""Edges as pairs of places, so that two meshes compare equal however they number their points."""

import numpy as np


def edges_between(points, pairs):
    places = [tuple(point) for point in np.pad(np.asarray(points, float), ((0, 0), (0, 3 - len(points[0])))).tolist()]
    return {frozenset((places[start], places[end])) for start, end in pairs}


def edges_in(mesh):
    return edges_between(mesh.points.numpy(), mesh.edge_index.T.tolist())


def numbered_edges(mesh):
    """Each edge once, as "0-1 0-2"."""
    return " ".join(f"{start}-{end}" for start, end in sorted(mesh.edge_index.T.tolist()) if start < end)


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
