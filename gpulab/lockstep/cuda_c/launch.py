"""`run_cuda`: check a launch of CUDA C as a GPU would, and hand it to lockstep or to the GPU."""

import re
import reprlib
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from gpulab.lockstep import takeover
from gpulab.lockstep.cuda_c import driver as cuda_driver
from gpulab.lockstep.cuda_c.arguments import arguments_for
from gpulab.lockstep.cuda_c.builds import kernel_in, program_in
from gpulab.lockstep.cuda_c.source import Source
from gpulab.lockstep.machine.arguments import Argument
from gpulab.lockstep.machine.ptx import ARCHITECTURE
from gpulab.lockstep.machine.threads import Grid
from gpulab.lockstep.occupancy import LARGEST_BLOCK, LARGEST_GRID, MOST_SHARED_BYTES, MOST_STATIC_BYTES, MOST_THREADS

NAME = re.compile(r"[\w:]+ *(<[^;{}#\n]*>)?")  # it is pasted into the source, so it may hold no statement


def shape_of(what: str, size: Any, limits: tuple[int, ...]) -> tuple[int, ...]:
    shape = tuple(size) if isinstance(size, Sequence) else (size,)
    if not 1 <= len(shape) <= 3 or not all(isinstance(length, Integral) for length in shape):
        raise TypeError(f"{what} must be an int, or up to three of them with x first, got {reprlib.repr(size)}")
    for axis, length, largest in zip("xyz", shape, limits, strict=False):
        if not 1 <= length <= largest:
            raise ValueError(f"{what} must be from 1 to {largest:,} along {axis}, got {size}")
    return tuple(map(int, shape))


def device_for(name: str, args: Sequence[object], in_lockstep: bool) -> torch.device:
    devices = {arg.device for arg in args if isinstance(arg, torch.Tensor)}
    if len(devices) > 1:
        raise ValueError(f"{name} needs its tensors on one device, got {sorted(map(str, devices))}")
    if not devices and not in_lockstep and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    device = devices.pop() if devices else torch.device("cpu")
    if in_lockstep:
        for number, arg in enumerate(args, 1):
            takeover.check_on_the_cpu(name, f"argument {number}", arg)
    if not in_lockstep and device.type != "cuda":
        raise ValueError(f"{name} needs CUDA tensors. To run it on the CPU, call it inside `with lockstep():`")
    return device


def launch_in_lockstep(source: Source, grid: Grid, arguments: list[Argument], shared_bytes: int) -> None:
    variables = program_in(source, 0).listing.variables.values()
    shared = [variable for variable in variables if variable.space == "shared"]
    static_bytes = sum(variable.size for variable in shared)
    if static_bytes > MOST_STATIC_BYTES:
        raise ValueError(
            f"{source.name}'s `__shared__` arrays take {static_bytes:,} bytes, and a GPU allows {MOST_STATIC_BYTES:,}. "
            "For more, use `extern __shared__` and shared_bytes."
        )
    if shared_bytes > (room := MOST_SHARED_BYTES - static_bytes):
        raise ValueError(f"shared_bytes must be at most {room:,} for {source.name} on an H100, got {shared_bytes:,}")
    try:
        takeover.launch(program_in(source, shared_bytes), grid, arguments)
    except IndexError as error:
        if "shared memory" in str(error) and any(variable.size == 0 for variable in shared):
            error.add_note(f"An `extern __shared__` array takes its size from shared_bytes, which is {shared_bytes}.")
        raise


def launch(text: str, name: str, blocks: Any, threads: Any, args: Sequence[object], shared_bytes: int) -> None:
    for what, value in {"source": text, "name": name}.items():
        if not isinstance(value, str):
            raise TypeError(f"{what} must be a string of CUDA C, got {reprlib.repr(value)}")
    if not NAME.fullmatch(name):
        raise ValueError(f'name must be like "scale" or "blas::gemm<64, 8>", got {reprlib.repr(name)}')
    if not isinstance(shared_bytes, Integral):
        raise TypeError(f"shared_bytes must be an int, got {reprlib.repr(shared_bytes)}")
    if shared_bytes < 0:
        raise ValueError(f"shared_bytes must not be negative, got {shared_bytes}")
    grid = Grid(shape_of("grid", blocks, LARGEST_GRID), shape_of("block", threads, LARGEST_BLOCK))
    if grid.block_dim > MOST_THREADS:
        raise ValueError(f"block must have at most {MOST_THREADS:,} threads in all, got {threads}")
    source, in_lockstep = Source(text, name), bool(takeover.RUNNING.get())
    device = device_for(name, args, in_lockstep)
    kernel = kernel_in(source, ARCHITECTURE if in_lockstep else cuda_driver.architecture_of(device))
    if kernel.launch_bound and grid.block_dim > kernel.launch_bound:
        raise ValueError(f"{name}'s __launch_bounds__ allow {kernel.launch_bound} threads in a block, got {threads}")
    arguments = arguments_for(name, kernel.parameters, args)
    if in_lockstep:
        launch_in_lockstep(source, grid, arguments, int(shared_bytes))
    else:
        cuda_driver.launch(source, device, grid, arguments, int(shared_bytes))
