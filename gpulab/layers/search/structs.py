"""How torch tensors reach a kernel, alone or in a struct. Warp gets only their addresses."""

import functools
from typing import Any

import torch
import warp as wp

from gpulab.layers.search.compiling import compiling


@functools.cache
@compiling()
def row_type(dtype: torch.dtype, shape: tuple[int, ...]) -> type:
    scalar = wp.dtype_from_torch(dtype)
    if len(shape) == 2:
        return wp.types.matrix(shape, scalar)
    return wp.types.vector(shape[0], scalar) if shape else scalar


@functools.lru_cache(256)
def array_at(address: int, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> wp.array:
    """It only describes the memory. Allocators hand out the same few addresses, so most calls can reuse one."""
    return wp.array(ptr=address, dtype=row_type(dtype, shape[1:]), shape=shape[0], device=str(device))


def array_of(tensor: torch.Tensor) -> wp.array:
    """A contiguous tensor, which the caller keeps alive, as an array of its rows: numbers, vectors or matrices. Warp
    checks that type where it is used."""
    return array_at(tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.device)


class Struct:
    """An instance of a `wp.struct` as Python sees it. Its arrays are set and read as tensors, which it keeps alive."""

    def __init__(self, instance: object, **fields: object) -> None:
        vars(self)["instance"] = instance
        self.set(**fields)

    def set(self, **fields: object) -> None:
        kept = vars(self)
        for name, value in fields.items():
            kept[name] = value
            if isinstance(value, torch.Tensor):
                kept[name] = value.contiguous()
                value = array_of(kept[name])
            setattr(self.instance, name, value)

    def reserve(self, name: str, struct: type, count: int, device: torch.device) -> None:
        """Room for an array of structs, which only kernels read."""
        memory = torch.empty(count * wp.types.type_size_in_bytes(struct), dtype=torch.uint8, device=device)
        vars(self)[name] = memory
        setattr(self.instance, name, wp.array(ptr=memory.data_ptr(), dtype=struct, shape=count, device=str(device)))

    def __setattr__(self, name: str, value: object) -> None:
        self.set(**{name: value})

    def __getattr__(self, name: str) -> Any:
        """A field that was not set. If it is another struct, that one can be filled in place."""
        value = getattr(vars(self).get("instance"), name)
        return vars(self).setdefault(name, Struct(value)) if wp.types.is_struct(value) else value
