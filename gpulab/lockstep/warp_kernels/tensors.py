"""Run a reader's own Warp kernel on torch tensors, so that a mistake costs one short message."""

import math
import re
import reprlib
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
import warp as wp

from gpulab.layers.search.compiling import cache_error
from gpulab.layers.search.launch import launch_on
from gpulab.lockstep import takeover
from gpulab.lockstep.compile_errors import CompileError
from gpulab.lockstep.warp_kernels import internals
from gpulab.lockstep.warp_kernels.errors import PARSING, explained, short_errors


def after_failure(kernel: wp.Kernel, error: Exception) -> Exception:
    """The error to show, without its frames. A kernel that does not compile is taken out of its module, or
    `wp.launch` would fail on all the others there."""
    if damaged := cache_error(error):
        return damaged
    if error.args and PARSING.match(str(error.args[0])):  # Warp reads a kernel with `wp.static` before it builds it
        error = explained(kernel, error)
    if isinstance(error, CompileError):
        internals.take_out_of_module(kernel)
    return error.with_traceback(None)


def twin_of(kernel: wp.Kernel) -> wp.Kernel:
    built = internals.kept_with(kernel)
    if "twin" not in built:
        built["twin"] = twin = internals.on_its_own(kernel, lineinfo=True)
        internals.around_each_build(twin, short_errors(twin))
    return built["twin"]


def as_warp_array(tensor: torch.Tensor, declared: Any, name: str) -> wp.array:
    if not hasattr(declared, "ndim"):
        raise TypeError(f"{name} is declared as {wp.types.type_repr(declared)}, got a tensor. Pass a Python value")
    element = None if declared.dtype is Any else declared.dtype
    try:
        array = wp.from_torch(tensor, element, requires_grad=False)
    except RuntimeError as error:
        dtype = wp.dtype_to_torch(internals.scalar_type(element))
        if tensor.dtype != dtype:
            raise TypeError(
                f"{name} is declared as {declared!r}, which holds {dtype}, got a tensor of {tensor.dtype}"
            ) from None
        remedy = ". Pass tensor.contiguous()" if "contiguous" in str(error) else ""
        raise ValueError(f"{name} is declared as {declared!r}. {error}{remedy}") from None
    if array.ndim != declared.ndim:
        raise ValueError(f"{name} is declared as {declared!r}, got a tensor of shape {tuple(tensor.shape)}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires grad, but autograd cannot see into a kernel, so no gradient would reach it from here. "
            "Pass tensor.detach(), or call the kernel inside a torch.autograd.Function."
        )
    return array


def check_shape(kernel: wp.Kernel, shape: tuple[int, ...], block_dim: int | None) -> None:
    """Warp runs these launches without complaint, and does part of their work twice, or not at all."""
    indices, source = internals.tid_dimensions(kernel), internals.source_of(kernel)
    if re.search(r"\btile_(load|store)\(", source) and (not block_dim or math.prod(shape) % block_dim):
        raise ValueError(
            f"{kernel.key} loads or stores tiles, which takes whole blocks of threads. "
            "For one block to each tile, pass threads=(tiles, 64) and block_dim=64."
        )
    if len(shape) != indices and shape[indices:] != (block_dim,):
        raise ValueError(
            f"{kernel.key} takes a {indices}-D index from wp.tid(), but threads is {len(shape)}-D: {shape}"
        )


def launch_on_tensors(
    kernel: wp.Kernel, threads: int | Sequence[int], args: Sequence[Any], block_dim: int | None
) -> None:
    wp.init()
    if not isinstance(kernel, wp.Kernel):
        raise TypeError(f"kernel must be a function with @wp.kernel above it, got {kernel!r}")
    shape = tuple(threads) if isinstance(threads, Sequence) else (threads,)
    if not all(isinstance(length, Integral) for length in shape):
        raise TypeError(f"threads, the second argument, must be an int or a tuple of ints, got {reprlib.repr(threads)}")
    twin, declared = twin_of(kernel), internals.argument_types(kernel)
    if len(args) != len(declared):
        raise TypeError(f"{kernel.key} takes {len(declared)} arguments ({', '.join(declared)}), got {len(args)}")
    devices = {arg.device for arg in args if isinstance(arg, torch.Tensor)}
    if len(devices) != 1:
        raise ValueError(
            f"{kernel.key} needs tensors, all on one device, got {sorted(map(str, devices))}. "
            "Make each result on its input's device, as in torch.zeros(n, device=points.device)"
        )
    if takeover.RUNNING.get():
        for name, arg in zip(declared, args, strict=True):
            takeover.check_on_the_cpu(kernel.key, name, arg)
    inputs = [
        as_warp_array(arg, kind, f"{kernel.key}'s argument `{name}`") if isinstance(arg, torch.Tensor) else arg
        for arg, (name, kind) in zip(args, declared.items(), strict=True)
    ]
    device = devices.pop()
    check_shape(kernel, shape, block_dim)
    if block_dim:  # left to itself, Warp gives the CPU blocks of one thread, and a tile kernel another result
        block_dim = internals.on_the_cpu_too(block_dim, str(device))
    launch_on(device, twin, shape, inputs, block_dim=block_dim)
    internals.put_back_in_module(kernel)  # if it failed before, and what it uses has been mended
    if block_dim:
        internals.keep_blocks_on_tape(block_dim)
