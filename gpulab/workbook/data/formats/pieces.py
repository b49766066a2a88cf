"""Join the pieces of a mesh that was written in parallel."""

import numpy as np

from gpulab.workbook.data.cells import Block, Contents

DUPLICATE_CELL = 1  # a bit of VTK's `vtkGhostType`


def join_pieces(contents: Contents, sizes: list[int]) -> Contents:
    """Merge the points that several pieces have at exactly the same place, and keep the first one's values.

    Two such points within one piece are the two sides of a baffle or a crack, and stay apart: the first merges with
    the other pieces' first, and the second with their second.
    """
    _, place = np.unique(contents.points, axis=0, return_inverse=True)
    place = place.ravel()
    place_in_piece = place * len(sizes) + np.arange(len(sizes)).repeat(sizes)
    order = np.argsort(place_in_piece, kind="stable")
    earlier_copies = np.empty_like(order)
    earlier_copies[order] = np.arange(len(order)) - np.searchsorted(place_in_piece[order], place_in_piece[order])
    _, firsts, group = np.unique(earlier_copies * len(place) + place, return_index=True, return_inverse=True)
    kept = np.sort(firsts)
    new_index = np.searchsorted(kept, firsts[group])

    ghosts = contents.cell_data.get("vtkGhostType")
    blocks = []
    for shape, corners, cells in contents.blocks:
        if corners.size and not (corners.min() >= 0 and corners.max() < len(place)):
            raise ValueError(f"a cell names a point that is not among the {len(place):,} in the file")
        own = slice(None) if ghosts is None else ghosts[cells] & DUPLICATE_CELL == 0  # a ghost would count twice
        blocks.append(Block(shape, new_index[corners[own]], cells[own]))
    contents.points, contents.blocks = contents.points[kept], blocks
    contents.point_data = {name: values[kept] for name, values in contents.point_data.items()}
    return contents
