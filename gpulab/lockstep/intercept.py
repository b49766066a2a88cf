"""Take over Warp's launches on the CPU. Warp still checks and packs the arguments, and then calls us to run them.

Warp has no documented way to do this, so the tests of this file must be run when it is upgraded.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import warp as wp
from warp._src import context

from gpulab.layers.search.compiling import compiling
from gpulab.lockstep.arguments import Argument
from gpulab.lockstep.build import ARCHITECTURE, program_for
from gpulab.lockstep.kernels import after_failure
from gpulab.lockstep.patching import muted_stderr
from gpulab.lockstep.program import Program
from gpulab.lockstep.threads import Grid

DEFAULT_BLOCK_DIM, MAX_BLOCK_DIM = 256, 1024  # on CUDA
RUNNING = contextvars.ContextVar("gpulab.lockstep", default=False)  # the layers look for this name
TAKEN = threading.RLock()  # patches must be undone in reverse order, so a second Python thread waits for the first


class Unbuilt:
    """Stands in for a module's CPU build, which would take seconds, and fail on code that is only for CUDA."""

    cluster_dim, det_launch_meta = 1, None

    def __init__(self, module: wp.Module, block_dim: int, kernel: wp.Kernel | None = None) -> None:
        self.module, self.block_dim, self.kernel = module, block_dim, kernel

    def get_kernel_hooks(self, kernel: wp.Kernel) -> "Unbuilt":
        return Unbuilt(self.module, self.block_dim, kernel)

    # Only a launch that was recorded inside lockstep, and is replayed outside, gets as far as these.
    def forward(self, *packed: Any) -> None:
        self.module.load("cpu", self.block_dim).get_kernel_hooks(self.kernel).forward(*packed)

    def backward(self, *packed: Any) -> None:
        self.module.load("cpu", self.block_dim).get_kernel_hooks(self.kernel).backward(*packed)


def load_nothing(module: wp.Module, device: Any, block_dim: int | None = None, *rest: Any, **options: Any) -> Unbuilt:
    if not wp.get_device(device).is_cpu:
        raise ValueError(f"lockstep runs on CPU tensors, got a launch on {device}. Move the inputs with .cpu()")
    module.get_module_hash()  # which also reads from each kernel how many dimensions it has
    return Unbuilt(module, block_dim or DEFAULT_BLOCK_DIM)


def block_dim_on_cuda(device: Any, block_dim: int | None, **options: Any) -> int:
    if block_dim is not None and block_dim > MAX_BLOCK_DIM:
        raise ValueError(f"block_dim must be at most {MAX_BLOCK_DIM}, got {block_dim}")
    return DEFAULT_BLOCK_DIM if block_dim is None or block_dim <= 0 else int(block_dim)


def has_cuda_compiler() -> bool:
    with muted_stderr(), compiling():  # which starts Warp, and it says "no driver"
        return ARCHITECTURE in wp.get_cuda_supported_archs()


@contextlib.contextmanager
def launches_going_to(run: Callable[[Program, Grid, list[Argument]], None]) -> Iterator[None]:
    one_at_a_time = threading.Lock()

    def invoke(kernel: wp.Kernel, hooks: Any, params: Sequence[Any], backward: bool) -> None:
        __tracebackhide__ = True
        bounds, declared = params[0], kernel.adj.args
        names = ["dim", *(arg.label for arg in declared), *(f"{arg.label}.grad" for arg in declared)]
        types = [None, *(arg.type for arg in declared * 2)]
        grid = Grid(tuple(bounds.shape), bounds.size, getattr(hooks, "block_dim", DEFAULT_BLOCK_DIM))
        try:
            with one_at_a_time:
                program = program_for(kernel, grid.block_dim, backward)
                if not isinstance(hooks, Unbuilt) and any(passage.is_ready for passage in program.passages):
                    raise ValueError(
                        f"{program.name}'s threads work together, and a launch that was recorded for the CPU "
                        "has forgotten its block_dim. Record it inside lockstep."
                    )
                run(program, grid, list(map(Argument, names, types, params)))
        except Exception as error:  # the message names the kernel's line, and our frames would bury it
            raise after_failure(kernel, error) from None

    with (
        TAKEN,
        mock.patch.multiple(context, invoke=invoke, invoke_cpu_blocks=invoke),
        mock.patch.object(context, "_resolve_launch_block_dim", block_dim_on_cuda),
        mock.patch.object(wp.Module, "load", load_nothing),
        wp.ScopedDevice("cpu"),
    ):
        token = RUNNING.set(True)
        try:
            yield
        finally:
            RUNNING.reset(token)
