"""The argument checks that the searches share."""

import numbers

import numpy as np
import torch

MAX_ROWS = 2**31 - 256  # kernels count points and pairs in 32 bits
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {dtypes}, got {value.dtype}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if value.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{name} must be on the CPU or on CUDA, got {value.device}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other inputs, got {value.device}")


def check_batch(name: str, batch: torch.Tensor, coordinates: torch.Tensor) -> None:
    check_tensor(name, batch, INTEGERS, coordinates.device)
    if batch.shape != coordinates.shape[:1]:
        raise ValueError(f"{name} must have shape ({len(coordinates)},), got {tuple(batch.shape)}")


def check_length(name: str, value: float, dtype: torch.dtype = torch.float64, allow_zero: bool = True) -> float:
    """A length whose square neither overflows nor vanishes in the search's precision."""
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    largest = 1e150 if dtype == torch.float64 else 1e18
    if not ((allow_zero and value == 0) or 1 / largest <= float(value) <= largest):
        zero = "0 or " if allow_zero else ""
        raise ValueError(f"{name} must be {zero}from {1 / largest:g} to {largest:g} for {dtype}, got {value}")
    return float(value)


def check_count(name: str, value: int, least: int, most: int = MAX_ROWS) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        remedy = ". Convert it with int()" if isinstance(value, torch.Tensor) else ""
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}{remedy}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most:,}, got {value}")
    return int(value)


def check_values(name: str, coordinates: torch.Tensor, batch_name: str, batch: torch.Tensor | None) -> None:
    """The checks that read the data, and so make a CUDA device wait."""
    if not (finite := np.isfinite(coordinates.numpy(force=True))).all():
        row = finite.all(1).argmin()
        raise ValueError(f"{name} must be finite, got {coordinates[row].tolist()} in row {row}")
    if batch is not None and (lowest := batch.numpy(force=True).min(initial=0)) < 0:
        raise ValueError(f"{batch_name} must not be negative, got {lowest}")


def search_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
