"""LayerNorm's back ends beside `nn.LayerNorm`, forward and backward, on rows of width 128."""

import importlib
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch

from gpulab import LayerNorm
from gpulab.benchmarks.runner import Workload
from gpulab.layers.layer_norm.backends import named_fault
from gpulab.lockstep import lockstep
from gpulab.lockstep.warp_kernels.llvm import has_nvrtc
from gpulab.workbook.measure.timing import Contenders

SMALL_CALLS = 100  # one call is too short to time
COUNTED_ROWS, MESH_ROWS = 60_000, 1_200_000  # the first is enough for each block's own work to matter little


def why_untimed(backend: str, device: torch.device) -> str | None:
    """Why a kernel cannot be timed on this device; None if it can."""
    if device.type != "cuda":
        return "needs a CUDA device"  # Triton's interpreter checks answers, but says nothing about speed
    try:
        LayerNorm(128, device=device, backend=backend).backend_for(torch.ones(1, 128, device=device))
    except RuntimeError as error:
        return str(error)
    return None


def why_uncounted(backend: str) -> str | None:
    """Why lockstep cannot run a back end's kernels on this machine, and what to do about it; None if it can."""
    if sys.platform != "linux" or not has_nvrtc():
        return "these kernels need Linux, where make lab installs them"
    with lockstep(check=False):
        return named_fault(backend, torch.nn.LayerNorm(128), torch.ones(1, 128))


def bare_layer_norm(width: int, device: torch.device) -> torch.nn.Module:
    """Transformer Engine's own module, as the published figures use it."""
    return importlib.import_module("transformer_engine.pytorch").LayerNorm(width, device=device)


def layer_norm_passes(rows: int, device: torch.device, dtype: torch.dtype) -> Contenders:
    x = torch.randn(rows, 128, device=device, dtype=dtype, requires_grad=True)
    dy = torch.randn_like(x)

    def passes(layer: torch.nn.Module) -> Callable[[], object]:
        inputs = [x, *layer.to(device, dtype).parameters()]
        return lambda: torch.autograd.grad(layer(x), inputs, dy)

    return {
        "nn.LayerNorm": passes(torch.nn.LayerNorm(128)),
        "gpulab, auto": passes(LayerNorm(128)),
        "Transformer Engine": why_untimed("transformer_engine", device)
        or passes(LayerNorm(128, backend="transformer_engine")),
        "Transformer Engine, unwrapped": why_untimed("transformer_engine", device)
        or passes(bare_layer_norm(128, device)),
        "Triton": why_untimed("triton", device) or passes(LayerNorm(128, backend="triton")),
    }


def small_forward_passes(device: torch.device) -> Contenders:
    """What the wrapper itself costs: on 4 rows the arithmetic is next to nothing."""
    x = torch.randn(4, 128, device=device)

    def calls(layer: torch.nn.Module) -> None:
        for _ in range(SMALL_CALLS):
            layer(x)

    return {
        "nn.LayerNorm": partial(calls, torch.nn.LayerNorm(128, device=device)),
        "gpulab, auto": partial(calls, LayerNorm(128, device=device)),
    }


def workloads(device: torch.device, full: bool) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"
    for dtype in (torch.float32, torch.float16) if on_gpu else (torch.float32,):
        for rows in (1_000, 10_000, 100_000, 1_200_000) if full or on_gpu else (1_000, 10_000, 100_000):
            name = f"{rows:,} x 128, {str(dtype).removeprefix('torch.')}"
            yield Workload(name, rows, partial(layer_norm_passes, rows, device, dtype), 41 if rows <= 100_000 else 9)
    yield Workload(
        f"small input, {SMALL_CALLS} forward passes on 4 rows", 4, partial(small_forward_passes, device), 101
    )


def counted_pass(layer: torch.nn.Module, x: torch.Tensor, backward: bool) -> Callable[[], object] | str:
    with lockstep(check=False):  # what runs in here is not counted
        try:
            if isinstance(layer, LayerNorm):
                layer.backend_for(x)
        except RuntimeError as error:
            return str(error)
        if not backward:
            return partial(layer, x)
        return partial(torch.autograd.grad, layer(x), [x, *layer.parameters()], torch.randn_like(x))


def counted_passes(dtype: torch.dtype, backward: bool) -> Contenders:
    from gpulab.short import layer_norm as short  # which needs Warp

    x = torch.randn(COUNTED_ROWS, 128, dtype=dtype, requires_grad=True)
    layers: dict[str, torch.nn.Module] = {
        "Transformer Engine's kernels, counted": LayerNorm(128, dtype=dtype, backend="transformer_engine"),
        "gpulab, Triton": LayerNorm(128, dtype=dtype, backend="triton"),
    }
    if dtype == torch.float32:
        layers["gpulab, short (Warp)"] = short.LayerNorm(128)
    return {name: counted_pass(layer, x, backward) for name, layer in layers.items()}


def counted_workloads() -> Iterator[Workload]:
    for dtype in (torch.float32, torch.float16):
        for way in ("forward", "backward"):
            name = f"counted, LayerNorm, {way}, {str(dtype).removeprefix('torch.')}"
            build = partial(counted_passes, dtype, way == "backward")
            yield Workload(name, COUNTED_ROWS, build, predicted_size=MESH_ROWS)
