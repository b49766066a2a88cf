"""What the checks accept. A malformed answer is an AssertionError, and a problem without an answer a ValueError."""

from typing import Any

import numpy as np
import torch

LONGEST = 1e150  # scipy and ASE square their distances, and float64 ends at 1e308


def as_array(values: Any) -> np.ndarray:
    """Any tensor or array on the host, floats as float64."""
    try:
        tensor = (values if isinstance(values, torch.Tensor) else torch.tensor(np.array(values))).detach().cpu()
    except (TypeError, ValueError) as error:
        raise TypeError(f"expected one tensor or array of numbers, got {type(values).__name__}") from error
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)


def as_integers(values: Any, name: str, shape: tuple[int | str, ...]) -> np.ndarray:
    """An answer's indices or shifts, as int64. A word in `shape` stands for any length."""
    array = as_array(values)
    lengths = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or not all(isinstance(wanted, str) or got == wanted for got, wanted in lengths):
        raise AssertionError(f"{name} has shape {array.shape}, expected ({', '.join(map(str, shape))})")
    if array.dtype.kind not in "iuf":
        raise AssertionError(f"{name} must hold integers, got {array.dtype}")
    with np.errstate(invalid="ignore"):
        integers = array.astype(np.int64)
    if (changed := integers != array).any():
        raise AssertionError(f"{name} must hold integers that fit int64, got {array[changed][0]}")
    return integers


def as_flags(values: Any, name: str, length: int) -> np.ndarray:
    array = as_array(values)
    if array.shape != (length,):
        raise AssertionError(f"{name} has shape {array.shape}, expected ({length},)")
    if (neither := ~np.isin(array, (0, 1))).any():
        raise AssertionError(f"{name} must hold True or False, got {array[neither][0]}")
    return array == 1


def as_coordinates(values: Any, name: str) -> np.ndarray:
    """In float64 even if they are integers, whose differences would wrap around."""
    array = as_array(values)
    if (bad := np.iscomplex(array) | ~np.isfinite(array)).any():
        raise ValueError(f"{name} must be real and finite, got {array[bad][0]}")
    return array.real.astype(np.float64)


def as_points(values: Any, name: str) -> np.ndarray:
    points = as_coordinates(values, name)
    if points.ndim != 2:
        raise ValueError(f"{name} must have a row for each point, got shape {points.shape}. Check one system at a time")
    return points


def as_reach(value: Any, name: str, *clouds: np.ndarray) -> float:
    """A radius or a cutoff, for a search among `clouds`."""
    reach = float(value)
    if not reach >= 0:
        raise ValueError(f"{name} must be zero or more, got {reach}")
    extent = max(np.abs(cloud).max(initial=0) for cloud in clouds)
    longest = min(reach, extent)
    if longest > LONGEST or 0 < longest < 1 / LONGEST:
        raise ValueError(f"float64 cannot hold the square of a distance of {longest:g}. Change the unit")
    return reach
