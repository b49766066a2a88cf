"""A Triton launch inside lockstep: its build for an H100, its grid and its arguments."""

import functools
import inspect
import operator
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from gpulab.layers.torch_internals import tree_leaves
from gpulab.lockstep import takeover
from gpulab.lockstep.machine.arguments import POINTER_BYTES, Argument, Array
from gpulab.lockstep.machine.program import Program
from gpulab.lockstep.machine.threads import WARP, Grid
from gpulab.lockstep.occupancy import LARGEST_GRID, MOST_SHARED_BYTES, MOST_THREADS
from gpulab.lockstep.triton_kernels import internals
from gpulab.lockstep.triton_kernels.builds import build_for
from gpulab.lockstep.triton_kernels.lines import listing_with_lines
from gpulab.lockstep.triton_kernels.requests import Definition, Request

FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


@functools.lru_cache(maxsize=128)
def program_for(
    name: str, ptx: str, entry: str, shared_bytes: int, definitions: tuple[tuple[str, Definition], ...]
) -> Program:
    try:
        return Program(name, listing_with_lines(ptx, entry, shared_bytes, dict(definitions)))
    except NotImplementedError as error:
        if "mma" in str(error):
            error.add_note(
                "In lockstep, `tl.dot` takes float16, bfloat16 or float32, and sums in float32, its default out_dtype."
            )
        raise


def arguments_in(name: str, kind: Any, value: Any) -> Iterator[Argument]:
    """`kind` is Triton's name for the type, such as "*fp32" or "i32", or for a tuple a list of those."""
    tensor = internals.tensor_in(value)
    if isinstance(kind, list):
        for number, (inner_kind, inner) in enumerate(zip(kind, value, strict=True)):
            yield from arguments_in(f"{name}[{number}]", inner_kind, inner)
    elif kind == "constexpr":
        return
    elif isinstance(tensor, torch.Tensor):
        yield Argument.of(name, tensor)
    elif value is None:  # for a parameter that is annotated as a pointer
        yield Argument(bytes(POINTER_BYTES), [Array(name, 0, (0,), (0,), 1)])
    elif kind in FLOATS:
        yield Argument(torch.tensor([value], dtype=FLOATS[kind]).view(torch.uint8).numpy().tobytes())
    else:
        size = -(-int(kind[1:]) // 8)
        yield Argument(operator.index(value).to_bytes(size, "little", signed=value < 0))


def shape_of(name: str, grid: Any) -> tuple[int, ...]:
    if not isinstance(grid, (tuple, list)) or not 1 <= len(grid) <= 3:
        raise TypeError(f"{name}'s grid must be a tuple of one to three ints, as in {name}[(rows,)], got {grid!r}")
    if not all(hasattr(length, "__index__") for length in grid):
        raise TypeError(f"{name}'s grid must hold ints, got {grid!r}. To round up, write triton.cdiv(n, BLOCK)")
    shape = tuple(map(operator.index, grid))
    if not all(0 <= length <= largest for length, largest in zip(shape, LARGEST_GRID, strict=False)):
        raise ValueError(f"{name}'s grid must be from 0 to {LARGEST_GRID} on a GPU, got {shape}")
    return shape


def values_by_name(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    """The other options, such as `num_warps`, are for the compiler."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **{name: options[name] for name in options.keys() & signature.parameters})
    except TypeError as error:
        raise TypeError(f"{function.__name__}({', '.join(signature.parameters)}): {error}") from None
    bound.apply_defaults()
    return bound.arguments


def run(name: str, kernel: Any, shape: tuple[int, ...], values: dict[str, Any], options: dict[str, Any]) -> None:
    for key, value in values.items():
        for part in tree_leaves(value):
            takeover.check_on_the_cpu(name, key, internals.tensor_in(part))
    for_compiler = {key: value for key, value in options.items() if key not in values}
    try:
        request = Request(kernel, tuple(values.values()), for_compiler)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"{name} uses something that lockstep cannot hand to Triton's compiler: {error}") from None
    build = build_for(name, request)
    if build["needs_more"]:
        raise NotImplementedError(f"{name}: lockstep has neither clusters (num_ctas) nor tensor descriptors")
    if build["warps"] * WARP > MOST_THREADS:
        raise ValueError(f"{name}'s num_warps must be at most {MOST_THREADS // WARP}, got {build['warps']}")
    if build["shared_bytes"] > MOST_SHARED_BYTES:
        raise ValueError(
            f"{name} needs {build['shared_bytes']:,} bytes of shared memory, and an H100 has {MOST_SHARED_BYTES:,}. "
            "Use smaller blocks, or a smaller num_stages."
        )
    program = program_for(name, build["ptx"], build["entry"], build["shared_bytes"], (*request.definitions.items(),))
    arguments = [part for key, value in values.items() for part in arguments_in(key, build["types"][key], value)]
    # Triton adds pointers to scratch memory, which such a kernel does not use.
    arguments += [Argument(bytes(POINTER_BYTES))] * (len(program.listing.parameters) - len(arguments))
    if all(shape):
        takeover.launch(program, Grid(shape, (WARP * build["warps"],), block_word="program"), arguments)


def launch(kernel: Any, grid: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    __tracebackhide__ = True
    function = internals.function_of(kernel)
    try:
        name, values = function.__name__, values_by_name(function, args, options)
        run(name, kernel, shape_of(name, grid(values) if callable(grid) else grid), values, options)
    except Exception as error:  # the message names the kernel's line, and our frames would bury it
        raise error.with_traceback(None) from None


def stand_ins() -> list[takeover.StandIn]:
    return internals.stand_ins(launch)
