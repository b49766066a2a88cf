"""The ball query's points and queries: as the caller gives them, and as the kernels read them."""

from typing import Any, NamedTuple

import torch

from gpulab.layers.search.checks import (
    FLOATS,
    INTEGERS,
    assert_values,
    check_batch,
    check_tensor,
    check_values,
    search_dtype,
)
from gpulab.layers.search.devices import on_cuda_path

SPARE_SYSTEMS = {"points": 0, "queries": 1}  # after the last one. There are two, so that padding never finds padding.


class Cloud(NamedTuple):
    coordinates: torch.Tensor  # (N, D) or (B, N, D)
    batch: torch.Tensor | None  # (N,)
    lengths: torch.Tensor | None  # (B,)


class Rows(NamedTuple):
    coordinates: torch.Tensor  # (N, 3) or (B * N, 3), in the search's precision
    batch: torch.Tensor | None  # each row's system
    cloud_size: int  # no system has more rows


def parse_cloud(name: str, coordinates: Any, batch: Any, lengths: Any, prefix: str) -> Cloud:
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


def check_lengths(name: str, lengths: torch.Tensor, size: int) -> None:
    rule = f"{name} must be from 0 to the padded size, {size}"
    if on_cuda_path(lengths.device):
        torch._assert_async(((lengths >= 0) & (lengths.long() <= size)).all(), rule)
        return
    for number, length in enumerate(lengths.tolist()):
        if not 0 <= length <= size:
            raise ValueError(f"{rule}, got {length} for cloud {number}")


def as_rows(name: str, cloud: Cloud) -> Rows:
    """Rows past a length become zeros in a system of their own."""
    given, batch, lengths = cloud
    rows = given.flatten(0, -2).to(search_dtype(given.dtype))
    if given.shape[-1] == 2:
        rows = torch.nn.functional.pad(rows, (0, 1))
    if given.ndim == 2:
        return Rows(rows, None if batch is None else batch.long(), len(rows))
    clouds, size = given.shape[:2]
    batch = torch.arange(clouds, device=given.device)[:, None].expand(clouds, size)
    if lengths is not None:
        check_lengths(f"{name}_lengths", lengths, size)
        padding = torch.arange(size, device=given.device) >= lengths[:, None]
        batch = torch.where(padding, clouds + SPARE_SYSTEMS[name], batch)
        rows = torch.where(padding.flatten()[:, None], 0, rows)
    return Rows(rows, batch.flatten(), size)


def check_rows(name: str, rows: Rows, may_wait: bool) -> None:
    (check_values if may_wait else assert_values)(name, rows.coordinates, f"{name}_batch", rows.batch)
