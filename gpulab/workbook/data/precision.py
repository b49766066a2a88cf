"""Convert a file's numbers to the dtype that was asked for, and refuse if that would change what they mean."""

import numpy as np
import torch

DISTORTION = 0.01  # the share of its length by which rounding may change an edge
DISTORTION_NEAR_ORIGIN = 0.25  # there it changes only a tiny edge, such as the first of a boundary layer
FAR = 10  # from the origin, in multiples of the mesh's own size
CROWDED = 0.01  # the share of points with a distorted neighbor that a cloud may have: random points have a few
NOISE = 1e-14  # relative to the largest coordinate, float64's own rounding: sin(0) and sin(2 pi) are one place
SEAM = 1e-11  # relative to the mesh's size, how well a mesher makes the nodes of two blocks meet
CUBE_WEIGHTS = np.array([1, 2**21, 2**42])  # they give each cube of a grid its own number


def check_dtype(dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be one of torch's, such as torch.float64, got {dtype}")


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()  # NumPy has no bfloat16


def changes_ids(values: np.ndarray, rounded: np.ndarray) -> bool:
    """MSH stores integers as floats, so whole numbers count as ids. Round ones are quantities, and so are huge ones,
    unless all of those are one value, which marks a missing id."""
    if not np.array_equal(values, values.round(), equal_nan=True):
        return False
    sizes = np.abs(values)
    if len(np.unique(sizes[sizes >= 2**53])) > 1:
        return False
    return bool((values[(rounded != values) & (sizes < 2**53)] % 10).any())


def as_tensor(values: np.ndarray, dtype: torch.dtype, what: str) -> torch.Tensor:
    """A float may be rounded, but must not overflow, or vanish with all the others. An integer must be exact."""
    widest = {"f": np.float64, "u": np.uint64}.get(values.dtype.kind, np.int64)
    values = values.astype(widest, copy=False).view(widest)  # torch knows no `ulonglong`, which is VTK's uint64
    converted = torch.from_numpy(values).to(dtype)
    is_float = values.dtype.kind == "f"
    if is_float and dtype == torch.float64:
        return converted
    rounded = as_numpy(converted)
    if is_float and dtype.is_floating_point:
        is_finite = np.isfinite(values)
        vanishes = 0 < np.abs(values).max(initial=0, where=is_finite) < torch.finfo(dtype).tiny
        lost = vanishes or (np.isfinite(rounded) != is_finite).any() or changes_ids(values, rounded)
    else:
        with np.errstate(invalid="ignore"):  # NumPy compares an integer with a float in float64, so cast back too
            lost = ((rounded != values) | (rounded.astype(values.dtype) != values)).any()
    if lost:
        remedy = torch.uint64 if values.max() >= 2**63 else torch.int64
        if is_float or (dtype.is_floating_point and np.abs(values).max() <= 2**53):  # it suits other fields too
            remedy = torch.float64
        raise ValueError(f"{what} has values that {dtype} cannot hold: pass dtype={remedy}")
    return converted


def close_pairs(points: np.ndarray, reach: float) -> np.ndarray:
    """Pairs of points that share a cube of that side, as `(2, P)`. Equal points are always linked.

    It misses the pairs that a cube's face parts, but takes one sort, where a tree would take longer than the reading.
    """
    cubes = np.floor(points / reach).astype(np.int64) @ CUBE_WEIGHTS[: points.shape[1]]
    in_order = np.sort(cubes)
    shared = in_order[1:][in_order[1:] == in_order[:-1]]
    crowded = np.flatnonzero(np.isin(cubes, shared))
    crowded = crowded[np.lexsort([*points[crowded].T, cubes[crowded]])]
    pairs = np.stack([crowded[:-1], crowded[1:]])
    return pairs[:, cubes[pairs[0]] == cubes[pairs[1]]]


def short_edges(points: np.ndarray, edges: np.ndarray, reach: float) -> np.ndarray:
    for column in points.T:
        edges = edges[:, np.abs(column[edges[0]] - column[edges[1]]) < reach]
    return edges


def distortions(points: np.ndarray, rounded: np.ndarray, pairs: np.ndarray, noise: float) -> np.ndarray:
    """How far rounding moves the one end of each pair against the other, as a share of their distance."""
    offsets = points[pairs[0]] - points[pairs[1]]
    changes = rounded[pairs[0]] - rounded[pairs[1]] - offsets
    lengths = np.linalg.norm(offsets, axis=1)
    return np.linalg.norm(changes, axis=1) / np.where(lengths > noise, lengths, np.inf)


def size_of(points: np.ndarray) -> float:
    return float(np.ptp(points, axis=0).max()) if len(points) else 0


def rounding_fault(points: np.ndarray, converted: torch.Tensor, allowed: float, edges: np.ndarray | None = None) -> str:
    """What rounding to floats has done to the shape of the points, or nothing if it is intact."""
    rounded = as_numpy(converted)
    if np.array_equal(rounded, points):
        return ""
    if not np.isfinite(rounded).all():
        return "overflow"
    largest, limits = np.abs(points).max(), torch.finfo(converted.dtype)
    reach = 2 * limits.eps * max(largest, limits.tiny) / allowed  # rounding cannot distort a longer distance
    noise = NOISE * largest + SEAM * size_of(points)
    changes = distortions(points, rounded, close_pairs(rounded, reach), noise)
    if (changes == 1).any():
        return "merge distinct points"
    if (changes > allowed).sum() > CROWDED * len(points):
        return f"change the distances between neighbors by up to {changes.max():.0%}"
    if edges is not None:
        worst = distortions(points, rounded, short_edges(points, edges, reach), noise).max(initial=0)
        if worst > allowed:
            return f"change an edge by {worst:.0%} of its length"
    return ""


def as_coordinates(points: np.ndarray, dtype: torch.dtype, edges: np.ndarray | None = None) -> torch.Tensor:
    """Finite float64 points, which must keep their shape. Far from the origin, float32's steps are coarse."""
    if not dtype.is_floating_point:
        return as_tensor(points, dtype, "its list of points")
    converted = torch.from_numpy(points).to(dtype)
    if dtype == torch.float64:
        return converted
    largest = np.abs(points).max(initial=0)
    allowed = DISTORTION if largest > FAR * size_of(points) else DISTORTION_NEAR_ORIGIN
    if fault := rounding_fault(points, converted, allowed, edges):
        raise ValueError(f"its coordinates reach {largest:.3g}, and {dtype} would {fault}: pass dtype=torch.float64")
    return converted


def fits_float32(points: np.ndarray) -> bool:
    """A text file may declare float32, and then give coordinates with more digits than that holds."""
    return not rounding_fault(points, torch.from_numpy(points).float(), DISTORTION)
