"""Join the pieces of a mesh that was written in parallel."""

import numpy as np

from gpulab.workbook.data.cells import Block, Contents

DUPLICATE_CELL = 1  # a bit of VTK's `vtkGhostType`


def merge_points(points: np.ndarray, sizes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Which of all the pieces' points stay, and each point's place among those. Points at exactly one place merge.

    Two such points within one piece are the two sides of a baffle or a crack, and stay apart: the first merges with
    the other pieces' first, and the second with their second. VTK would merge them all.
    """
    place = np.unique(points, axis=0, return_inverse=True)[1].ravel()
    place_in_piece = place * len(sizes) + np.arange(len(sizes)).repeat(sizes)
    order = np.argsort(place_in_piece, kind="stable")
    earlier_copies = np.empty_like(order)
    earlier_copies[order] = np.arange(len(order)) - np.searchsorted(place_in_piece[order], place_in_piece[order])
    _, firsts, group = np.unique(earlier_copies * len(place) + place, return_index=True, return_inverse=True)
    kept = np.sort(firsts)
    return kept, np.searchsorted(kept, firsts[group])


def merge_pieces(mesh: Contents, sizes: list[int]) -> None:
    """`mesh` lists pieces of so many points, one after another. A shared point keeps the first one's values."""
    kept, new_index = merge_points(mesh.points, sizes)
    mesh.points = mesh.points[kept]
    mesh.point_data = {name: values[kept] for name, values in mesh.point_data.items()}
    ghosts = mesh.cell_data.get("vtkGhostType")  # a piece's copies of its neighbors' cells would count twice
    for index, (shape, corners, cells) in enumerate(mesh.blocks):
        own = slice(None) if ghosts is None else ghosts[cells] & DUPLICATE_CELL == 0
        mesh.blocks[index] = Block(shape, new_index[corners[own]], cells[own])
