"""What a mesh file holds, whatever its format, and the edges and point values that follow from its cells."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch


class Shape(NamedTuple):
    dimension: int
    corners: int | None = None  # None: any number, joined in a ring
    edges: str = ""  # pairs of corners


SHAPES = {
    "vertex": Shape(0, 1),
    "line": Shape(1, 2, "01"),
    "triangle": Shape(2, 3, "01 12 20"),
    "quad": Shape(2, 4, "01 12 23 30"),
    "polygon": Shape(2),
    "tetra": Shape(3, 4, "01 12 20 03 13 23"),
    "pyramid": Shape(3, 5, "01 12 23 30 04 14 24 34"),
    "wedge": Shape(3, 6, "01 12 20 34 45 53 03 14 25"),
    "hexahedron": Shape(3, 8, "01 12 23 30 45 56 67 74 04 15 26 37"),
    "polyhedron face": Shape(3),
}


class Block(NamedTuple):
    """Cells of one shape and size. A polyline, a strip or a polyhedron takes several rows, which name the same cell."""

    shape: str
    corners: np.ndarray  # (rows, corners) indices of points, in VTK's order
    cells: np.ndarray  # (rows,) each row's place in the cell data


@dataclass
class Contents:
    points: np.ndarray
    blocks: list[Block] = field(default_factory=list)
    point_data: dict[str, np.ndarray] = field(default_factory=dict)
    cell_data: dict[str, np.ndarray] = field(default_factory=dict)  # masked where a cell has no value
    cell_fault: str = ""  # why the cells cannot be used, though the points can
    field_faults: dict[str, str] = field(default_factory=dict)  # why a field cannot be used, by name


def by_size(nodes: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Cut lists out of `nodes`. For each size, give the table of those lists, and which ones they are."""
    for size in np.unique(sizes):
        chosen = np.flatnonzero(sizes == size)
        yield nodes[starts[chosen, None] + np.arange(size)], chosen


def split_cells(shape: str, nodes: np.ndarray, cells: np.ndarray, parts: list[list[int]]) -> Block:
    """A row for each part of each cell. A part lists places among the cell's nodes."""
    return Block(shape, np.concatenate([nodes[:, part] for part in parts]), np.tile(cells, len(parts)))


def polylines(nodes: np.ndarray, cells: np.ndarray) -> Block:
    segments = np.stack([nodes[:, :-1], nodes[:, 1:]], -1).reshape(-1, 2)
    return Block("line", segments, cells.repeat(max(nodes.shape[1] - 1, 0)))


def distinct(keys: np.ndarray) -> np.ndarray:
    """As `np.unique`, whose hash table is many times slower on millions of distinct integers."""
    keys = np.sort(keys)
    return np.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])


def check_corners(corners: np.ndarray, size: int) -> None:
    if corners.size and not (corners.min() >= 0 and corners.max() < size):
        raise ValueError(f"a cell names a point that is not among the {size:,} in the file")


def edges_of(blocks: list[Block], size: int) -> torch.Tensor:
    """The distinct edges of cells on `size` points, in both directions, sorted by their second point."""
    keys = [np.empty(0, np.int64)]
    for shape, corners, _ in blocks:
        check_corners(corners, size)
        if SHAPES[shape].corners is None:
            starts, ends = corners, np.roll(corners, 1, 1)
        else:
            pairs = SHAPES[shape].edges.split()
            starts = corners[:, [int(pair[0]) for pair in pairs]]
            ends = corners[:, [int(pair[1]) for pair in pairs]]
        low, high = np.minimum(starts, ends).astype(np.int64), np.maximum(starts, ends).astype(np.int64)
        keys.append(distinct((low * size + high)[low != high]))
    low, high = np.divmod(distinct(np.concatenate(keys)), size)
    targets, sources = np.divmod(np.sort(np.concatenate([low * size + high, high * size + low])), size)
    return torch.from_numpy(np.stack([sources, targets]))


def cells_at_points(values: np.ndarray, blocks: list[Block], size: int) -> Any:
    """A sparse (points, cells) matrix, with a 1 where the point is a corner of a cell that has a value.

    Only a point's cells of the highest dimension count, so a wall's faces do not dilute the volume's values.
    """
    from scipy.sparse import csr_array

    has_value = np.ma.count_masked(values, axis=1) == 0
    touches = csr_array((size, len(values)), dtype=bool)
    for dimension in (3, 2, 1, 0):
        alike = [block for block in blocks if SHAPES[block.shape].dimension == dimension]
        if not alike:
            continue
        points = np.concatenate([block.corners.ravel() for block in alike])
        cells = np.concatenate([block.cells.repeat(block.corners.shape[1]) for block in alike])
        is_free = np.diff(touches.indptr) == 0
        given = has_value[cells] & is_free[points]
        # As bools, a corner that several faces of a polyhedron share counts once.
        touches += csr_array((np.ones(given.sum(), bool), (points[given], cells[given])), touches.shape)
    return touches.astype(np.int32)


def average_to_points(values: np.ndarray, blocks: list[Block], size: int) -> np.ndarray:
    """Each point's plain mean over its cells, or NaN if none of them has a value."""
    touches = cells_at_points(values, blocks, size)
    with np.errstate(invalid="ignore"):
        return touches @ np.ma.getdata(values).astype(np.float64) / touches.sum(1)[:, None]


def labels_to_points(values: np.ndarray, blocks: list[Block], size: int) -> np.ndarray:
    """The label that most of each point's cells have, the lowest in a tie, and masked if none of them has one.

    A mean would make up labels: 3 between the materials 2 and 4.
    """
    from scipy.sparse import csr_array

    rows = np.ma.getdata(values)
    order = np.lexsort(rows.T[::-1])
    is_new = np.r_[True, (rows[order[1:]] != rows[order[:-1]]).any(1)]
    labels = rows[order[is_new]]
    label_of_cell = csr_array((np.ones(len(rows), np.int32), (order, is_new.cumsum() - 1)))
    votes = (cells_at_points(values, blocks, size) @ label_of_cell).tocoo()
    most = np.zeros(size, votes.dtype)
    np.maximum.at(most, votes.row, votes.data)
    wins = votes.data == most[votes.row]
    winners = np.full(size, len(labels) - 1, votes.col.dtype)
    np.minimum.at(winners, votes.row[wins], votes.col[wins])
    return np.ma.array(labels[winners], mask=np.repeat(most[:, None] == 0, rows.shape[1], axis=1))
