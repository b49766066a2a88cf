"""The ball query's arguments, checked by their types and shapes. Their values are checked where the op reads them."""

import math
import numbers
from typing import NamedTuple

import torch

from gpulab.layers.search.checks import FLOATS, INTEGERS, check_batch, check_length, check_tensor

MAX_POINTS = 2**27  # a row's stride in bytes must fit in 32 bits


class Cloud(NamedTuple):
    coordinates: torch.Tensor  # (N, D) or (B, N, D)
    batch: torch.Tensor | None  # (N,)
    lengths: torch.Tensor | None  # (B,)


def parse_cloud(
    name: str, coordinates: torch.Tensor, batch: torch.Tensor | None, lengths: torch.Tensor | None, prefix: str
) -> Cloud:
    """Checks types and shapes. In errors, `prefix` comes before the names `batch` and `lengths`."""
    check_tensor(name, coordinates, FLOATS)
    shape = coordinates.shape
    if len(shape) not in (2, 3) or shape[-1] not in (2, 3):
        raise ValueError(f"{name} must have shape (N, D) or (B, N, D) with D 2 or 3, got {tuple(shape)}")
    if batch is not None:
        if len(shape) == 3:
            raise ValueError(f"batch vectors need (N, D) {name}, but {prefix}batch came with {tuple(shape)}")
        check_batch(f"{prefix}batch", batch, coordinates)
    if lengths is not None:
        if len(shape) != 3:
            raise ValueError(f"{prefix}lengths needs a dense batch of shape (B, N, D), got {tuple(shape)}")
        check_tensor(f"{prefix}lengths", lengths, INTEGERS, coordinates.device)
        if lengths.shape != shape[:1]:
            raise ValueError(
                f"{prefix}lengths must have shape ({shape[0]},), one for each cloud, got {tuple(lengths.shape)}"
            )
    return Cloud(coordinates.detach(), batch, lengths)


def parse_queries(
    queries: torch.Tensor, batch: torch.Tensor | None, lengths: torch.Tensor | None, cloud: Cloud, indexed: bool
) -> Cloud:
    probes, points = parse_cloud("queries", queries, batch, lengths, prefix="queries_"), cloud.coordinates
    if queries.device != points.device:
        raise ValueError(f"queries must be on {points.device} like the points, got {queries.device}")
    if queries.dtype != points.dtype:
        raise TypeError(f"queries must have the dtype of points, {points.dtype}, got {queries.dtype}")
    if queries.shape[:-2] != points.shape[:-2] or queries.shape[-1] != points.shape[-1]:
        expected = ", ".join(map(str, (*points.shape[:-2], "Q", points.shape[-1])))
        raise ValueError(f"queries must have shape ({expected}) to match points, got {tuple(queries.shape)}")
    if (cloud.batch is None) != (probes.batch is None):
        if indexed:
            raise ValueError("queries_batch must be given if the PointIndex was made with a batch, and only then")
        given = "points_batch" if probes.batch is None else "queries_batch"
        raise ValueError(f"points_batch and queries_batch go together, got only {given}")
    return probes


def check_select(select: str) -> str:
    if select not in ("nearest", "first", "any"):
        raise ValueError(f"select must be 'nearest', 'first' or 'any', got {select!r}")
    return select


def check_radius(radius: float, dtype: torch.dtype, may_be_infinite: bool) -> float:
    if not (isinstance(radius, (float, numbers.Real)) and radius == math.inf):
        return check_length("radius", radius, dtype)
    if not may_be_infinite:
        raise ValueError(
            "radius=inf puts every point in every ball: give a finite radius, "
            "or ask ball_query for the nearest points with select='nearest'"
        )
    return math.inf
