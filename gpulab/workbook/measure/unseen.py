"""Refuse the kernels that neither torch's dispatcher nor lockstep would show to `bytes_moved`."""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import warp as wp

from gpulab.layers.torch_internals import before_compiled_code
from gpulab.lockstep.import_watch import watching_for
from gpulab.lockstep.ledger import LEDGERS, note_uncounted, refuse
from gpulab.lockstep.patching import replaced
from gpulab.lockstep.warp_kernels.internals import native_work

COMPILED = "torch.compile's kernels pass by both torch's dispatcher and lockstep. Count the function uncompiled"
GRAPH = "a replay does not show its kernels. Count the function that was captured"
ON_A_GPU = "lockstep runs on CPU tensors. Move the inputs with .cpu()"
NATIVE = "it is compiled into Warp. Use torch's ops on tensors, or do that step before the call"
DGL = "it is one of DGL's own kernels. Count the same step in torch's ops or PyG's"
ENGINE = "lockstep runs its kernels only for gpulab's LayerNorm(backend='transformer_engine'), on CPU tensors. Use that"

patches, patching = contextlib.ExitStack(), threading.RLock()
users: set[object] = set()  # the calls of all threads: the first patches the libraries, and the last restores them


def report(name: str, reason: str) -> None:
    """A thread that is not being counted goes on."""
    (refuse if LEDGERS.get() else note_uncounted)(name, reason)


def forbid(owner: object, attribute: str, name: str, reason: str) -> None:
    original = getattr(owner, attribute)

    def forbidden(*args: object, **options: object) -> Any:
        report(name, reason)
        return original(*args, **options)

    patches.enter_context(replaced(owner, attribute, forbidden))


def forbid_dgl() -> None:
    kernels = sys.modules["dgl._sparse_ops"]
    for attribute in list(vars(kernels)):
        if found := re.fullmatch(r"_CAPI_DGL(?:Kernel|(?=CSR))(\w+)", attribute):
            forbid(kernels, attribute, found[1], DGL)


def forbid_engine() -> None:
    forbid(sys.modules["transformer_engine.pytorch"].LayerNorm, "forward", "Transformer Engine's LayerNorm", ENGINE)


def once_imported(library: str, then: Callable[[], None]) -> None:
    if sys.modules.get(library):
        then()
    else:
        patches.enter_context(watching_for(library, then))


def forbid_warp() -> None:
    """Lockstep refuses a new launch on a GPU, but one that was recorded earlier goes straight there."""
    replay = wp.Launch.launch

    def replay_on_the_cpu(launch: wp.Launch, *args: object, **options: object) -> None:
        if not launch.device.is_cpu:
            report(f"{launch.kernel.key} on {launch.device}", ON_A_GPU)
        replay(launch, *args, **options)

    patches.enter_context(replaced(wp.Launch, "launch", replay_on_the_cpu))
    forbid(wp, "capture_launch", "a graph of Warp's", GRAPH)
    for owner, attribute in native_work():
        forbid(owner, attribute, attribute, NATIVE)


@contextlib.contextmanager
def refusing_unseen_kernels(function: Callable[[], object]) -> Iterator[None]:
    if isinstance(getattr(function, "__self__", None), torch.cuda.CUDAGraph):  # `graph.replay`, from before the patch
        refuse("a CUDA graph", GRAPH)
    user = object()
    try:
        with patching:
            users.add(user)
            if len(users) == 1:
                patches.enter_context(before_compiled_code(functools.partial(report, reason=COMPILED)))
                forbid(torch.cuda.CUDAGraph, "replay", "a CUDA graph", GRAPH)
                forbid_warp()
                once_imported("dgl", forbid_dgl)
                once_imported("transformer_engine.pytorch", forbid_engine)
        yield
    finally:
        with patching:
            users.discard(user)
            if not users:
                patches.close()
