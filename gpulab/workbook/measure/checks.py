"""Checks against scipy and ASE in float64. They say what differs, and forgive only rounding at a boundary."""

from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree

from gpulab.workbook.measure.check_inputs import as_array, as_coordinates, as_flags, as_integers, as_points, as_reach


def rounding(values: Any) -> float:
    """The relative error of a distance computed in the search's precision."""
    return 4 * torch.finfo(torch.float64 if torch.as_tensor(values).dtype == torch.float64 else torch.float32).eps


def check_close(actual: Any, expected: Any, tolerance: float) -> None:
    """The largest error may be `tolerance` times the largest finite expected value. An infinity is close only to
    itself, and a NaN to nothing."""
    if not 0 <= tolerance < np.inf:
        raise ValueError(f"tolerance must be finite, and zero or more, got {tolerance}")
    actual, expected = as_array(actual), as_array(expected)
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {actual.shape}, expected {expected.shape}")
    wrong = ~are_close(actual, expected, float(tolerance))
    if not wrong.any():
        return
    place = tuple(np.argwhere(wrong)[0].tolist())
    digits = 15 if 0 < tolerance < 1e-7 else 8  # enough to show the difference
    got, wanted = (written(values[place].item(), digits) for values in (actual, expected))
    if wrong.ndim == 0:
        raise AssertionError(f"got {got}, expected {wanted}")
    raise AssertionError(f"{wrong.sum():,} of {wrong.size:,} values differ. At {place}: {got}, expected {wanted}")


def are_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> np.ndarray:
    has_integers = actual.dtype.kind in "iu" or expected.dtype.kind in "iu"
    if has_integers and tolerance < np.finfo(np.float64).eps:  # float64 would round those past 2**53
        exact = actual.dtype if actual.dtype == expected.dtype else object
        return np.asarray(actual.astype(exact) == expected.astype(exact))
    wide = np.result_type(actual, expected, np.float64)  # in which no difference wraps around
    actual, expected = actual.astype(wide, copy=False), expected.astype(wide, copy=False)
    with np.errstate(invalid="ignore", over="ignore"):
        errors, sizes = np.abs(actual - expected), np.abs(expected)
        allowed = tolerance * np.max(sizes, initial=0, where=np.isfinite(sizes))
    return (actual == expected) | (np.isfinite(errors) & (errors <= allowed))


def written(number: complex, digits: int) -> str:
    return str(number) if isinstance(number, int) else f"{number:.{digits}g}"


def check_ball_query(
    indices: Any, points: Any, queries: Any, radius: float, *, select: str = "nearest", truncated: Any = None
) -> None:
    """Check `(Q, max_points)` indices, padded with -1, against scipy's KD-tree. `radius` may be infinite."""
    if select not in ("nearest", "first", "any"):
        raise ValueError(f"select must be 'nearest', 'first' or 'any', got {select!r}")
    slack = rounding(points)
    points, queries = as_points(points, "points"), as_points(queries, "queries")
    radius = as_reach(radius, "radius", points, queries)
    indices = as_integers(indices, "indices", (len(queries), "max_points"))
    if indices.shape[1] == 0:
        raise AssertionError("indices has no columns, so it answers nothing")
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
        flags = as_flags(truncated, "truncated", len(queries))
        require(np.where(flags, best[:, cap] <= outer, ~surely_inside[:, cap]), "have the wrong truncation flag")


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
    if (found[:, 0] < 0).any():
        raise AssertionError("a pair has a negative index. If that is padding, pass only the first num_pairs pairs")
    both = np.concatenate([found, reference])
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
    points, queries = as_points(points, "points"), as_points(queries, "queries")
    radius = as_reach(radius, "radius", points, queries)
    found = as_integers(pairs, "pairs", (2, "E")).T
    near = KDTree(queries).sparse_distance_matrix(KDTree(points), radius * (1 + slack), output_type="ndarray")
    check_rows(found, np.c_[near["i"], near["j"]], near["v"] <= radius * (1 - slack), "scipy")


def check_neighbors(edge_index: Any, positions: Any, cutoff: float, *, box: Any = None) -> None:
    """Check a full list of one system against scipy's `query_pairs`. `box` holds the sides of a periodic box."""
    slack, positions = rounding(positions), as_points(positions, "positions")
    cutoff = as_reach(cutoff, "cutoff", positions)
    if box is not None:
        box = as_coordinates(box, "box")
        if box.shape not in ((), (1,), positions.shape[1:]):
            raise ValueError(f"box must hold the sides, got shape {box.shape}. check_periodic_neighbors takes a cell")
        if not (box > 0).all() or (box < 2 * cutoff).any():
            raise ValueError(
                f"box must hold sides of at least twice the cutoff of {cutoff:g}, since scipy finds only an atom's "
                f"nearest image, got {box.tolist()}. check_periodic_neighbors takes any cell"
            )
        positions = positions % box % box  # a tiny negative number wraps to the side itself at first
    found = as_integers(edge_index, "edge_index", (2, "E")).T
    pairs = KDTree(positions, boxsize=box).query_pairs(cutoff * (1 + slack), output_type="ndarray")
    vectors = positions[pairs[:, 1]] - positions[pairs[:, 0]]
    lengths = np.linalg.norm(vectors if box is None else vectors - box * np.round(vectors / box), axis=1)
    check_rows(found, np.r_[pairs, pairs[:, ::-1]], np.tile(lengths < cutoff * (1 - slack), 2), "scipy")


def check_periodic_neighbors(
    edge_index: Any, shifts: Any, positions: Any, cutoff: float, cell: Any, pbc: Any = True
) -> None:
    """Check a full list of one system with its shifts against ASE, which takes any cell."""
    from ase import Atoms
    from ase.neighborlist import neighbor_list

    slack, positions = rounding(positions) + 1e-12, as_points(positions, "positions")
    cutoff = as_reach(cutoff, "cutoff", positions)
    if cutoff == np.inf:
        raise ValueError("cutoff must be finite. Without a cell, check_neighbors takes an infinite one")
    if cell is None:
        raise ValueError("cell is None. For a system without one, use check_neighbors")
    atoms = Atoms(positions=positions, cell=as_coordinates(cell, "cell"), pbc=True if pbc is None else as_array(pbc))
    periodic = atoms.cell.array[atoms.pbc]
    if len(periodic) and np.linalg.matrix_rank(periodic) < len(periodic):  # ASE would make up the missing vectors
        raise ValueError(f"the cell's periodic vectors must be independent, got {periodic.tolist()}")
    pairs = as_integers(edge_index, "edge_index", (2, "E")).T
    found = np.c_[pairs, as_integers(shifts, "shifts", (len(pairs), 3))]
    i, j, images, lengths = neighbor_list("ijSd", atoms, cutoff * (1 + slack))
    check_rows(found, np.c_[i, j, images], lengths < cutoff * (1 - slack), "ASE")
