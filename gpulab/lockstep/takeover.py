"""Which `with lockstep()` a Python thread is in. Libraries are patched for all threads, but the others pass through."""

import contextlib
import contextvars
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

from gpulab.layers.torch_internals import has_no_memory
from gpulab.lockstep.import_watch import watching_for
from gpulab.lockstep.ledger import IN_AN_OP, LEDGERS, ON_ANOTHER_THREAD, note_uncounted
from gpulab.lockstep.machine.arguments import Argument, spans_of
from gpulab.lockstep.machine.byte_meter import ByteMeter
from gpulab.lockstep.machine.program import Program
from gpulab.lockstep.machine.threads import Grid
from gpulab.lockstep.patching import replaced

RunLaunch = Callable[..., None]  # takes a program, its grid and its arguments, and a `byte_meter` by name
StandIn = tuple[object, str, Callable[..., Any]]  # an owner, the name of its function, and what replaces that


class Takeover:
    """One `with lockstep()`. It is false once it has ended, since a task that was started inside may live on."""

    def __init__(self, run: RunLaunch) -> None:
        self.run, self.one_at_a_time = run, threading.Lock()

    def __bool__(self) -> bool:
        return self in takeovers

    def transformer_engine(self) -> ModuleType:
        """For LayerNorm, which may not import lockstep."""
        from gpulab.lockstep.engine import layer_norm as engine

        return engine

    @staticmethod
    def for_backward_pass() -> contextlib.AbstractContextManager[object]:
        """For LayerNorm too. A backward pass after the `with`, or on another thread, gets a lockstep of its own."""
        from gpulab.lockstep.run import lockstep

        return contextlib.nullcontext() if RUNNING.get() else lockstep()


RUNNING = contextvars.ContextVar[Any]("gpulab.lockstep", default=None)  # the layers look for this name
takeovers: set[Takeover] = set()  # of all threads: the first patches the libraries, and the last restores them
patches, patching = contextlib.ExitStack(), threading.Lock()
triton_is_patched = threading.Event()


def check_on_the_cpu(kernel: str, name: str, argument: object) -> None:
    if isinstance(argument, torch.Tensor) and (has_no_memory(argument) or argument.device.type != "cpu"):
        place = f"on {argument.device}" if argument.is_meta or not has_no_memory(argument) else "fake"
        cure = "Pass a small real one" if has_no_memory(argument) else "Move it with .cpu()"
        raise ValueError(f"{kernel}: lockstep runs on CPU tensors, but {name} is {place}. {cure}")


def byte_meter_for(program: Program, arguments: list[Argument]) -> ByteMeter:
    """A `__device__` variable is an array too."""
    addresses, variables = program.operands.addresses, program.listing.variables.items()
    own = [(addresses[name], addresses[name] + each.size) for name, each in variables if each.space == "global"]
    return ByteMeter([*spans_of(arguments), *own])


def launch(program: Program, grid: Grid, arguments: list[Argument]) -> None:
    """Run and count a kernel in this thread's lockstep."""
    takeover, byte_meter = RUNNING.get(), byte_meter_for(program, arguments) if LEDGERS.get() else None
    with takeover.one_at_a_time:  # `asyncio.to_thread` lends it to other threads
        takeover.run(program, grid, arguments, byte_meter=byte_meter)
        if byte_meter is None:
            note_uncounted(program.name, ON_ANOTHER_THREAD)
        else:
            for ledger in LEDGERS.get():
                ledger.by_name[program.name] += byte_meter.moved()


def note_passing_launch(kernel: object = None, *rest: object) -> None:
    """A kernel keeps its Python function as `func` in Warp, and as `fn` in Triton. Other calls launch nothing."""
    if inspect.isfunction(function := getattr(kernel, "func", None) or getattr(kernel, "fn", None)):
        note_uncounted(function.__name__, ON_ANOTHER_THREAD)


def only_in_lockstep(stand_in: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def either(*args: object, **options: object) -> Any:
        __tracebackhide__ = True
        if IN_AN_OP.get():
            return original(*args, **options)
        if RUNNING.get():
            return stand_in(*args, **options)
        note_passing_launch(*args)
        return original(*args, **options)

    return either


def patch(stand_ins: Iterable[StandIn]) -> None:
    for owner, name, stand_in in stand_ins:
        patches.enter_context(replaced(owner, name, only_in_lockstep(stand_in, getattr(owner, name))))


def patch_triton() -> None:
    """Once it is imported, which may be inside the `with` block. Doing that here would cost those who never use it."""
    if not sys.modules.get("triton"):
        return
    import triton  # noqa: F401  # waits, if another thread is still importing it

    from gpulab.lockstep.triton_kernels.launch import stand_ins

    with patching:
        if takeovers and not triton_is_patched.is_set():
            triton_is_patched.set()
            patches.callback(triton_is_patched.clear)
            patch(stand_ins())


@contextlib.contextmanager
def launches_going_to(run: RunLaunch, stand_ins: Iterable[StandIn]) -> Iterator[None]:
    takeover, outer = Takeover(run), RUNNING.get()
    try:
        with patching:
            takeovers.add(takeover)
            if len(takeovers) == 1:
                patch(stand_ins)
                patches.enter_context(watching_for("triton", patch_triton))
        patch_triton()
        RUNNING.set(takeover)
        yield
    finally:
        RUNNING.set(outer)
        with patching:
            takeovers.discard(takeover)
            if not takeovers:
                patches.close()
