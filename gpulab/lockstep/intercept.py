"""Take over one Python thread's Warp launches. Warp is patched for all threads, but the others pass through."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import warp as wp

from gpulab.layers.search.compiling import compile_lock, compiling
from gpulab.lockstep import warp_internals
from gpulab.lockstep.arguments import Argument
from gpulab.lockstep.kernels import after_failure
from gpulab.lockstep.patching import muted_stderr, replaced
from gpulab.lockstep.program import Program
from gpulab.lockstep.ptx import ARCHITECTURE, Reader
from gpulab.lockstep.source_lines import SourceLine, assign_lines, python_files
from gpulab.lockstep.threads import Grid


class Takeover:
    """One `with lockstep()`. It is false once it has ended, since a task that was started inside may live on."""

    def __init__(self, run: Callable[[Program, Grid, list[Argument]], None]) -> None:
        self.run, self.one_at_a_time = run, threading.Lock()

    def __bool__(self) -> bool:
        return self in takeovers


RUNNING = contextvars.ContextVar[Any]("gpulab.lockstep", default=None)  # the layers look for this name
takeovers: set[Takeover] = set()  # of all threads: the first patches Warp, and the last restores it
patches, patching = contextlib.ExitStack(), threading.Lock()


@functools.cache
def start_warp() -> None:
    with compile_lock, muted_stderr(), compiling():  # it says "no driver"
        pass


def program_for(kernel: wp.Kernel, block_dim: int, backward: bool) -> Program:
    programs, key = warp_internals.kept_with(kernel), (block_dim, backward)
    if key not in programs:
        options = {"block_dim": block_dim, "enable_backward": backward, "lineinfo": True, "mode": "release"}
        with compile_lock:
            twin = warp_internals.on_its_own(kernel, **options)
            ptx, entry, shared_bytes = warp_internals.compile_to_ptx(twin, ARCHITECTURE, backward)
        listing = Reader(ptx, shared_bytes).read_kernel(entry)
        assign_lines(listing.instructions, python_files(ptx), SourceLine(*warp_internals.def_line(kernel)))
        name = kernel.key.split("__locals__")[-1]
        programs[key] = Program(f"{name} (backward)" if backward else name, listing)
    return programs[key]


def invoke(kernel: wp.Kernel, build: object, packed: Sequence[Any], backward: bool) -> None:
    """`packed` holds the launch's bounds, its arguments, and in a backward pass their gradients."""
    __tracebackhide__ = True
    declared, bounds, takeover = warp_internals.argument_types(kernel), packed[0], RUNNING.get()
    names = ["dim", *declared, *(f"{name}.grad" for name in declared)]
    arguments = list(map(Argument, names, [None, *declared.values(), *declared.values()], packed))
    grid = Grid(tuple(bounds.shape), bounds.size, getattr(build, "block_dim", warp_internals.DEFAULT_BLOCK_DIM))
    try:
        program = program_for(kernel, grid.block_dim, backward)
        if not isinstance(build, warp_internals.Unbuilt) and any(passage.is_ready for passage in program.passages):
            raise ValueError(
                f"{program.name}'s threads work together, and a launch that was recorded for the CPU "
                "has forgotten its block_dim. Record it inside lockstep."
            )
        with takeover.one_at_a_time:  # `asyncio.to_thread` lends it to other threads
            takeover.run(program, grid, arguments)
    except Exception as error:  # the message names the kernel's line, and our frames would bury it
        raise after_failure(kernel, error) from None


def only_in_lockstep(stand_in: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def either(*args: object, **options: object) -> Any:
        __tracebackhide__ = True
        return (stand_in if RUNNING.get() else original)(*args, **options)

    return either


@contextlib.contextmanager
def launches_going_to(run: Callable[[Program, Grid, list[Argument]], None]) -> Iterator[None]:
    takeover, outer = Takeover(run), RUNNING.get()
    try:
        with patching:
            takeovers.add(takeover)
            if len(takeovers) == 1:
                for owner, name, stand_in in warp_internals.stand_ins(invoke):
                    patches.enter_context(replaced(owner, name, only_in_lockstep(stand_in, getattr(owner, name))))
        RUNNING.set(takeover)
        yield
    finally:
        RUNNING.set(outer)
        with patching:
            takeovers.discard(takeover)
            if not takeovers:
                patches.close()
