"""Checks against scipy and ASE in float64. They say what differs, and forgive only rounding at a boundary."""

from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree


def as_array(values: Any) -> np.ndarray:
    """Any tensor or array on the host, floats as float64."""
    tensor = (values if isinstance(values, torch.Tensor) else torch.tensor(np.array(values))).detach().cpu()
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def rounding(values: Any) -> float:
    """The relative error of a distance computed in the search's precision."""
    return 4 * torch.finfo(torch.float64 if torch.as_tensor(values).dtype == torch.float64 else torch.float32).eps


def check_close(actual: Any, expected: Any, tolerance: float) -> None:
    """The largest error may be `tolerance` times the largest expected value."""
    actual, expected = as_array(actual), as_array(expected)
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {actual.shape}, expected {expected.shape}")
    wrong = ~(np.abs(actual - expected) <= tolerance * np.abs(expected).max(initial=0))
    digits = 15 if 0 < tolerance < 1e-7 else 8  # enough to show the difference
    if wrong.ndim == 0 and wrong:
        raise AssertionError(f"got {actual:.{digits}g}, expected {expected:.{digits}g}")
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{wrong.sum():,} of {wrong.size:,} values differ. "
            f"At {place}: {actual[place]:.{digits}g}, expected {expected[place]:.{digits}g}"
        )


def check_ball_query(
    indices: Any, points: Any, queries: Any, radius: float, *, select: str = "nearest", truncated: Any = None
) -> None:
    """Check `(Q, max_points)` indices, padded with -1, against scipy's KD-tree. `radius` may be infinite."""
    if select not in ("nearest", "first", "any"):
        raise ValueError(f"select must be 'nearest', 'first' or 'any', got {select!r}")
    slack = rounding(points)
    indices, points, queries = as_array(indices), as_array(points), as_array(queries)
    if indices.ndim != 2 or len(indices) != len(queries):
        raise AssertionError(f"indices has shape {indices.shape}, expected ({len(queries)}, max_points)")
    cap, used = indices.shape[1], indices >= 0
    outer = radius * (1 + slack)
    tree = KDTree(points)
    best, nearest = tree.query(queries, cap + 1, distance_upper_bound=outer * 1.01 + 1e-150, workers=-1)
    best[nearest == len(points)] = np.nan  # scipy's "no point" is infinitely far, so inside an infinite ball

    def require(fine: np.ndarray, fault: str) -> None:
        bad = np.flatnonzero(~(fine if fine.ndim == 1 else fine.all(1)))
        if len(bad):
            row = bad[0]
            if select == "first":
                kind, expected = "first", sorted(tree.query_ball_point(queries[row], radius))
            else:
                kind, expected = "nearest", nearest[row][best[row] <= radius].tolist()
            raise AssertionError(
                f"{len(bad):,} of {len(queries):,} queries {fault}. The first is query {row}: "
                f"got {shorten(indices[row].tolist())}, scipy's {kind} are {shorten(expected[:cap])}"
            )

    require((indices >= -1) & (indices < len(points)), "hold an index out of range")
    require(used[:, :-1] | ~used[:, 1:], "have padding before a point")
    ordered = np.sort(indices, 1)
    require((ordered[:, 1:] != ordered[:, :-1]) | (ordered[:, 1:] < 0), "list a point twice")
    found = np.full(indices.shape, np.inf)
    found[used] = np.linalg.norm(points[indices[used]] - queries[used.nonzero()[0]], axis=1)
    require(~used | (found <= outer), "hold a point outside the ball")
    surely_inside = best <= radius * (1 - slack)
    require(used | ~surely_inside[:, :cap], "miss a point inside the ball")
    if select == "nearest":
        require(~used | np.isclose(found, best[:, :cap], rtol=2 * slack, atol=0), "are not the nearest points in order")
    if select == "first":
        require(~used[:, 1:] | (indices[:, 1:] > indices[:, :-1]), "are not in ascending order")
        require(~passes_over_a_point(indices, tree, queries, radius * (1 - slack)), "pass over a lower index")
    if truncated is not None:
        require(
            np.where(as_array(truncated), best[:, cap] <= outer, ~surely_inside[:, cap]),
            "have the wrong truncation flag",
        )


def passes_over_a_point(indices: np.ndarray, tree: KDTree, queries: np.ndarray, radius: float) -> np.ndarray:
    """For each query, whether its ball holds a point that is not in its row, though a higher index is."""
    passes = np.zeros(len(queries), bool)
    for row, kept in enumerate(indices):  # one ball at a time, since each may hold the whole cloud
        inside = np.array(tree.query_ball_point(queries[row], radius), np.int64)
        passes[row] = not np.isin(inside[inside < kept.max(initial=-1)], kept).all()
    return passes


def shorten(values: list[Any]) -> str:
    return str(values) if len(values) <= 8 else f"{str(values[:8])[:-1]}, ...]"


def check_rows(found: np.ndarray, reference: np.ndarray, required: np.ndarray, peer: str) -> None:
    """`found` must hold each required row of `reference` once, and may hold its other rows."""
    both = np.concatenate([found, reference]).astype(np.int64)
    order = np.lexsort(both.T[::-1])
    labels = np.empty(len(both), np.int64)
    labels[order] = np.cumsum(np.r_[False, (both[order[1:]] != both[order[:-1]]).any(1)])[: len(both)]
    ours, theirs = labels[: len(found)], labels[len(found) :]
    times = np.bincount(ours, minlength=len(both))
    faults = {
        "listed twice": found[times[ours] > 1],
        f"not found by {peer}": found[~np.isin(ours, theirs)],
        "missing": reference[required & (times[theirs] == 0)],
    }
    if message := [
        f"{len(rows):,} pairs {fault}, such as {rows[0].tolist()}" for fault, rows in faults.items() if len(rows)
    ]:
        raise AssertionError("; ".join(message))


def check_ball_pairs(pairs: Any, points: Any, queries: Any, radius: float) -> None:
    """Check `(2, E)` pairs of query and point, in any order, against scipy."""
    slack = rounding(points)
    near = KDTree(as_array(queries)).sparse_distance_matrix(
        KDTree(as_array(points)), radius * (1 + slack), output_type="ndarray"
    )
    check_rows(as_array(pairs).T, np.c_[near["i"], near["j"]], near["v"] <= radius * (1 - slack), "scipy")


def check_neighbors(edge_index: Any, positions: Any, cutoff: float, *, box: Any = None) -> None:
    """Check a full list of one system against scipy's `query_pairs`. `box` holds the three sides of a
    periodic box, each over twice the cutoff."""
    slack, positions = rounding(positions) * cutoff, as_array(positions)
    if box is not None:
        box = as_array(box)
        positions = positions % box % box  # a tiny negative number wraps to the side itself at first
    pairs = KDTree(positions, boxsize=box).query_pairs(cutoff + slack, output_type="ndarray")
    vectors = positions[pairs[:, 1]] - positions[pairs[:, 0]]
    lengths = np.linalg.norm(vectors if box is None else vectors - box * np.round(vectors / box), axis=1)
    check_rows(as_array(edge_index).T, np.r_[pairs, pairs[:, ::-1]], np.tile(lengths < cutoff - slack, 2), "scipy")


def check_periodic_neighbors(
    edge_index: Any, shifts: Any, positions: Any, cutoff: float, cell: Any, pbc: Any = True
) -> None:
    """Check a full list of one system with its shifts against ASE, which takes any cell."""
    from ase import Atoms
    from ase.neighborlist import neighbor_list

    slack = rounding(positions) * cutoff + 1e-12
    atoms = Atoms(positions=as_array(positions), cell=as_array(cell), pbc=as_array(pbc))
    i, j, images, lengths = neighbor_list("ijSd", atoms, cutoff + slack)
    check_rows(np.c_[as_array(edge_index).T, as_array(shifts)], np.c_[i, j, images], lengths < cutoff - slack, "ASE")
