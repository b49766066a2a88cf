"""Join the pieces of a mesh that was written in parallel."""

import numpy as np

from gpulab.workbook.data.cells import Block, Contents, check_corners

DUPLICATE_CELL = 1  # a bit of VTK's `vtkGhostType`


def merge_points(pieces: list[Contents]) -> tuple[np.ndarray, np.ndarray]:
    """Which of all the pieces' points stay, and each point's place among those. Points at exactly one place merge.

    Two such points within one piece are the two sides of a baffle or a crack, and stay apart: the first merges with
    the other pieces' first, and the second with their second.
    """
    _, place = np.unique(np.concatenate([piece.points for piece in pieces]), axis=0, return_inverse=True)
    place = place.ravel()
    owner = np.arange(len(pieces)).repeat([len(piece.points) for piece in pieces])
    place_in_piece = place * len(pieces) + owner
    order = np.argsort(place_in_piece, kind="stable")
    earlier_copies = np.empty_like(order)
    earlier_copies[order] = np.arange(len(order)) - np.searchsorted(place_in_piece[order], place_in_piece[order])
    _, firsts, group = np.unique(earlier_copies * len(place) + place, return_index=True, return_inverse=True)
    kept = np.sort(firsts)
    return kept, np.searchsorted(kept, firsts[group])


def stacked(fields: list[dict[str, np.ndarray]], faults: dict[str, str]) -> dict[str, np.ndarray]:
    """The fields that every piece has. The others are added to `faults`."""
    whole = {}
    for name in dict.fromkeys(name for own in fields for name in own):
        if all(name in own for own in fields):
            whole[name] = np.concatenate([own[name] for own in fields])
        else:
            faults[name] = "is missing from some pieces"
    return whole


def join_pieces(pieces: list[Contents]) -> Contents:
    """One mesh. A point that several pieces share keeps the first one's values."""
    pieces = [piece for piece in pieces if len(piece.points)] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    kept, new_index = merge_points(pieces)
    whole = Contents(np.concatenate([piece.points for piece in pieces])[kept])
    point_data = stacked([piece.point_data for piece in pieces], whole.field_faults)
    whole.point_data = {name: values[kept] for name, values in point_data.items()}
    whole.cell_data = stacked([piece.cell_data for piece in pieces], whole.field_faults)
    earlier_points = earlier_cells = 0
    for piece in pieces:
        whole.cell_fault = whole.cell_fault or piece.cell_fault
        whole.field_faults |= piece.field_faults
        ghosts = piece.cell_data.get("vtkGhostType")
        for shape, corners, cells in piece.blocks:
            check_corners(corners, len(piece.points))
            own = slice(None) if ghosts is None else ghosts[cells] & DUPLICATE_CELL == 0  # a ghost would count twice
            whole.blocks.append(Block(shape, new_index[earlier_points + corners[own]], earlier_cells + cells[own]))
        earlier_points += len(piece.points)
        earlier_cells += piece.cell_count
    return whole
