"""The neighbor list's arguments become a `Call`. Types and shapes are checked here, and values in the kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch

from gpulab.layers.search.checks import (
    FLOATS,
    INTEGERS,
    MAX_ROWS,
    check_batch,
    check_count,
    check_length,
    check_tensor,
    search_dtype,
)
from gpulab.layers.search.devices import is_gpu
from gpulab.layers.torch_internals import assert_on_device, holds_real_values, in_func_transform

MAX_ATOMS = MAX_ROWS // 3  # each gets at least three rows for its hits, and the rows are numbered in 32 bits
WORD_BITS = 63  # of an int64, without its sign

Periodicity = int | Sequence[int] | Sequence[Sequence[int]] | np.ndarray | torch.Tensor | None
Options = tuple[float, bool, int | None, bool, int | None, str]  # those of `parse_options`


class Call(NamedTuple):
    positions: torch.Tensor  # (N, 3)
    cell: torch.Tensor | None  # (3, 3) for all systems, or (B, 3, 3)
    pbc: torch.Tensor | None  # (1, 3) or (B, 3). None means that every axis of a cell is periodic.
    batch: torch.Tensor | None  # (N,)
    cutoff: float
    half: bool
    max_pairs: int | None
    loop: bool = False
    pad_index: int | None = None
    on_overflow: str = "raise"
    ordered: bool = False  # as a skin would order the pairs


def parse_call(
    positions: torch.Tensor, cell: torch.Tensor | None, pbc: Periodicity, batch: torch.Tensor | None, *options: Any
) -> Call:
    check_tensor("positions", positions, FLOATS)
    if positions.ndim != 2 or positions.shape[1] != 3:
        raise ValueError(f"positions must have shape (N, 3), N up to {MAX_ATOMS:,}, got {tuple(positions.shape)}")
    if batch is not None:
        check_batch("batch", batch, positions)
        batch = batch.long()
    cell, pbc = parse_cell(positions, cell, pbc, batched=batch is not None)
    dtype = search_dtype(positions.dtype)
    return Call(widened(positions), cell, pbc, batch, *parse_options(dtype, *options))


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.itemsize == 2 else tensor


def parse_options(
    dtype: torch.dtype,
    cutoff: float,
    half: bool,
    max_pairs: int | None,
    loop: bool,
    pad_index: int | None,
    on_overflow: str,
) -> Options:
    for name, flag in (("half", half), ("loop", loop)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be a bool, got {type(flag).__name__}")
    if on_overflow not in ("raise", "nan"):
        raise ValueError(f"on_overflow must be 'raise' or 'nan', got {on_overflow!r}")
    cutoff = check_length("cutoff", cutoff, dtype, allow_zero=False)
    return cutoff, half, parse_size("max_pairs", max_pairs, 1), loop, parse_size("pad_index", pad_index, 0), on_overflow


def parse_size(name: str, value: int | None, least: int) -> int | None:
    """A size such as `64 * N` may be symbolic. Comparing it would freeze N, so only the op checks it, when it runs."""
    if value is None or isinstance(value, torch.SymInt) or (torch.compiler.is_compiling() and type(value) is int):
        return value
    return check_count(name, value, least)


def parse_cell(
    positions: torch.Tensor, cell: torch.Tensor | None, pbc: Periodicity, batched: bool
) -> tuple[torch.Tensor | None, ...]:
    """Returns the cell and its `(B, 3)` flags as a `Call` holds them, or two Nones if nothing is periodic."""
    if cell is None and pbc is None:
        return None, None
    if isinstance(pbc, (np.ndarray, np.generic)):  # the compiler cannot read an array's values
        pbc = torch.as_tensor(pbc) if torch.compiler.is_dynamo_compiling() else pbc.tolist()
    pbc = [pbc] * 3 if isinstance(pbc, int) else pbc
    all_open = is_three_flags(pbc) and not any(pbc)
    all_periodic = pbc is None or (is_three_flags(pbc) and all(pbc))
    if cell is None:
        if not all_open and pbc_tensor(pbc, torch.device("cpu")).any():
            raise ValueError("pbc asks for a periodic axis, got cell=None")
        return None, None
    pbc = None if all_periodic else pbc_tensor(pbc, positions.device)
    check_tensor("cell", cell, FLOATS, positions.device)
    if search_dtype(cell.dtype) != search_dtype(positions.dtype):
        raise TypeError(f"cell must have the dtype of positions, {positions.dtype}, got {cell.dtype}")
    if cell.ndim not in (2, 3) or cell.shape[-2:] != (3, 3) or (cell.shape[0] == 0 and len(positions)):
        raise ValueError(f"cell must have shape (3, 3) or (B, 3, 3), got {tuple(cell.shape)}")
    if pbc is not None and pbc.ndim == 2 and cell.ndim == 2:
        cell = cell.expand(pbc.shape[0], 3, 3)
    systems = cell.shape[0] if cell.ndim == 3 else 1  # `len` would freeze a symbolic size
    if pbc is not None and pbc.ndim == 2 and (pbc.shape[0] != systems or (systems == 0 and len(positions))):
        raise ValueError(f"pbc must have a row for each of the {systems} cells, got {tuple(pbc.shape)}")
    if not batched and systems > 1:
        raise ValueError(f"batch must say which of the {systems} cells each atom is in, got None")
    if all_open:
        return None, None
    return widened(cell), None if pbc is None else pbc.expand(systems, 3)


def pbc_tensor(pbc: Any, device: torch.device) -> torch.Tensor:
    if is_three_flags(pbc):
        return flags_on(device, pbc)
    if is_gpu(device) and isinstance(pbc, (list, tuple)) and pbc and all(map(is_three_flags, pbc)):
        return flags_on(device, [flag for row in pbc for flag in row]).view(-1, 3)
    if isinstance(pbc, (list, tuple)) and all(isinstance(flag, int) for flag in pbc) and not set(pbc) <= {0, 1}:
        raise ValueError(f"pbc must hold only 0 and 1, got {sorted(set(pbc))}")
    try:
        pbc = pbc if isinstance(pbc, torch.Tensor) else torch.tensor(pbc, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"pbc must be a bool, three bools or (B, 3) bools (or 0 and 1), got {pbc!r}") from error
    if pbc.is_floating_point():
        raise TypeError(f"pbc must be bools, or the integers 0 and 1, got {pbc.dtype}")
    check_tensor("pbc", pbc, (torch.bool, *INTEGERS))
    if pbc.ndim > 2 or pbc.shape[-1:] not in ((), (3,)):
        raise ValueError(f"pbc must have shape (), (3,) or (B, 3), got {tuple(pbc.shape)}")
    readable = pbc.is_cpu and holds_real_values(pbc)  # without a host wait, and without breaking a trace
    if pbc.dtype != torch.bool:  # cell lengths passed by mistake would all count as true
        are_flags = (pbc == pbc.bool()).all()
        if readable and not are_flags:
            raise ValueError(f"pbc must hold only 0 and 1, got {pbc.unique().tolist()}")
        if not in_func_transform():  # `vmap` cannot assert
            assert_on_device(are_flags, "pbc must hold only 0 and 1")
    if readable and is_gpu(device):
        return flags_on(device, pbc.flatten().tolist()).view(pbc.shape)
    return pbc.to(device, torch.bool)


def is_three_flags(pbc: object) -> TypeGuard[Sequence[int]]:
    if not isinstance(pbc, (list, tuple)) or len(pbc) != 3:
        return False
    return all(isinstance(flag, (int, np.integer, np.bool_)) and flag in (0, 1) for flag in pbc)


def flags_on(device: torch.device, flags: Sequence[int]) -> torch.Tensor:
    """A copy from the host would make a GPU wait, and no CUDA graph could capture it. So the flags travel as the
    arguments of kernels, and many of them in the bits of whole numbers."""
    if all(flags):
        return torch.ones(len(flags), dtype=torch.bool, device=device)
    if len(flags) <= 3:
        return torch.stack([torch.full((), bool(flag), device=device) for flag in flags])
    groups = [flags[start : start + WORD_BITS] for start in range(0, len(flags), WORD_BITS)]
    numbers = [sum(int(flag) << bit for bit, flag in enumerate(group)) for group in groups]
    words = torch.stack([torch.full((1,), number, device=device) for number in numbers])
    bits = (words >> torch.arange(WORD_BITS, device=device)) & 1
    return bits.flatten()[: len(flags)].bool()
