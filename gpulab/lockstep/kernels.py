"""Run a reader's own Warp kernel on torch tensors, so that a mistake costs one short message."""

import contextlib
import copy
import functools
import itertools
import math
import re
import reprlib
import weakref
from collections.abc import Sequence
from numbers import Integral
from typing import Any
from unittest import mock

import torch

kept: weakref.WeakKeyDictionary[Any, tuple[object, dict[Any, Any]]] = weakref.WeakKeyDictionary()
load_numbers = itertools.count(step=10**6)
ADVICE = {  # for the compiler's messages that do not say what to write
    r"wp\.tile\(.*'Reference' object": "wp.tile needs a variable. Write `value = values[i]` first.",
    r"must be the same.*float64": "A plain 2.0 is a float32. Write `wp.float64(2.0)`, and `x * x` for `x**2.0`.",
    r"'Var' has no len": "A shape or a vector cannot be unpacked in a kernel. Take its parts with `[0]` and `[1]`.",
    r"`tid` is not an attribute": "Call it: `wp.tid()`.",
}


def kept_with(kernel: Any) -> dict[Any, Any]:
    """A place for what was built from a kernel. It is emptied when the kernel's module changes, as when a cell
    defines one of its functions anew, which Warp marks by replacing the module's `hashers`."""
    if kernel not in kept or kept[kernel][0] is not kernel.module.hashers:
        kept[kernel] = kernel.module.hashers, {}
    return kept[kernel][1]


def on_its_own(kernel: Any, **options: Any) -> Any:
    """The kernel in a module of its own. Warp compiles all the kernels of a file or a notebook together, so there
    one with a mistake breaks the rest."""
    import warp as wp

    twin = copy.copy(kernel)
    twin.module, twin.overloads = wp.Module(f"{kernel.key}_alone"), {}
    twin.module.cpu_exec_id = next(load_numbers)  # Warp tells apart the builds of one name by this
    twin.module.options.update(kernel.module.options, **options)
    twin.module.register_kernel(twin)
    return twin


def after_failure(kernel: Any, error: Exception) -> Exception:
    """The error to show, without its frames. A kernel that does not compile is taken out of its module, or
    `wp.launch` would fail on all the others there."""
    import warp as wp

    from gpulab.layers.search.compiling import cache_error

    if explained := cache_error(error):
        return explained
    message = str(error.args[0]) if error.args else ""
    if message.startswith("Error while parsing function"):
        kernel.module._live_kernels.discard(kernel)
        kernel.module.mark_modified()  # which also forgets the failed build
        if isinstance(error, KeyError):  # an unknown name, and a KeyError would print its line breaks as \n
            return wp.WarpCodegenError(message)
        if hasattr(error, "__notes__"):  # inside lockstep it comes here twice: for the kernel's twin, then for itself
            return error.with_traceback(None)
        if found := re.search(r"mutating a constant (\w+)", message):
            error.add_note(
                f"Give `{found[1]}` a type where you first set it, as in `{found[1]} = int(0)` or `float(0.0)`."
            )
        for pattern, advice in ADVICE.items():
            if re.search(pattern, message, re.DOTALL):
                error.add_note(advice)
    return error.with_traceback(None)


def as_warp_array(tensor: torch.Tensor, declared: Any, name: str) -> Any:
    import warp as wp

    if not hasattr(declared, "ndim"):
        raise TypeError(f"{name} is declared as {wp.types.type_repr(declared)}, got a tensor. Pass a Python value")
    element = None if declared.dtype is Any else declared.dtype
    try:
        array = wp.from_torch(tensor, element, requires_grad=False)
    except RuntimeError as error:
        dtype = wp.dtype_to_torch(getattr(element, "_wp_scalar_type_", element))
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


def shape_of(threads: int | Sequence[int]) -> tuple[int, ...]:
    shape = tuple(threads) if isinstance(threads, Sequence) else (threads,)
    if not all(isinstance(length, Integral) for length in shape):
        raise TypeError(f"threads, the second argument, must be an int or a tuple of ints, got {reprlib.repr(threads)}")
    return shape


def check_shape(kernel: Any, shape: tuple[int, ...], block_dim: int | None) -> None:
    """Warp runs these launches without complaint, and does part of their work twice, or not at all."""
    indices = kernel.adj.kernel_dim
    if re.search(r"\btile_(load|store)\(", kernel.adj.source) and (not block_dim or math.prod(shape) % block_dim):
        raise ValueError(
            f"{kernel.key} loads or stores tiles, which takes whole blocks of threads. "
            "For one block to each tile, pass threads=(tiles, 64) and block_dim=64."
        )
    if len(shape) != indices and shape[indices:] != (block_dim,):
        raise ValueError(
            f"{kernel.key} takes a {indices}-D index from wp.tid(), but threads is {len(shape)}-D: {shape}"
        )


def launch_on_tensors(kernel: Any, threads: int | Sequence[int], args: Sequence[Any], block_dim: int | None) -> None:
    import warp as wp

    from gpulab.layers.search.launch import launch_on_cuda

    wp.init()
    if not isinstance(kernel, wp.Kernel):
        raise TypeError(f"kernel must be a function with @wp.kernel above it, got {kernel!r}")
    shape, declared = shape_of(threads), kernel.adj.args
    if len(args) != len(declared):
        names = ", ".join(arg.label for arg in declared)
        raise TypeError(f"{kernel.key} takes {len(declared)} arguments ({names}), got {len(args)}")
    devices = {arg.device for arg in args if isinstance(arg, torch.Tensor)}
    if len(devices) != 1:
        raise ValueError(
            f"{kernel.key} needs tensors, all on one device, got {sorted(map(str, devices))}. "
            "Make each result on its input's device, as in torch.zeros(n, device=points.device)"
        )
    device, inputs = devices.pop(), list(args)
    for number, arg in enumerate(declared):
        if isinstance(args[number], torch.Tensor):
            inputs[number] = as_warp_array(args[number], arg.type, f"{kernel.key}'s argument `{arg.label}`")
    built = kept_with(kernel)
    if "twin" not in built:
        built["twin"] = on_its_own(kernel)
        kernel.adj.get_references()  # which also reads how many indices it takes from wp.tid()
    check_shape(kernel, shape, block_dim)
    run = functools.partial(wp.launch, built["twin"], shape, inputs, device=str(device), block_dim=block_dim)
    # Left to itself, Warp gives the CPU blocks of one thread, and a tile kernel another result.
    with mock.patch.object(wp.config, "enable_cpu_blocks", True) if block_dim else contextlib.nullcontext():
        if device.type == "cuda":
            launch_on_cuda(run, device)
        else:
            run()


def run_kernel(kernel: Any, threads: int | Sequence[int], *args: Any, block_dim: int | None = None) -> None:
    """`wp.launch` on torch's current stream, with tensors viewed as the arrays that the kernel declares."""
    __tracebackhide__ = True
    try:
        launch_on_tensors(kernel, threads, args, block_dim)
    except Exception as error:  # the message names the kernel and its line, and Warp's frames would bury it
        raise after_failure(kernel, error) from None
