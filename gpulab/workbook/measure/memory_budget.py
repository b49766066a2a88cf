"""Find out whether a call fits in a budget of memory, apart from what it compiles or imports."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from numbers import Real

import numpy as np

from gpulab.lockstep.patching import replaced
from gpulab.workbook.measure.machine import Device
from gpulab.workbook.measure.memory_cap import data_limit, memory_cap
from gpulab.workbook.measure.peak import peak_memory


def check_budget(budget: float | None) -> None:
    if budget is not None and not isinstance(budget, Real):
        raise TypeError(f"memory_budget must be a number of bytes, such as 1e9 for 1 GB, got {budget!r}")
    if budget is not None and not budget > 0:
        raise ValueError(f"memory_budget must be a positive number of bytes, got {budget}")


@contextlib.contextmanager
def uncapped_setup() -> Iterator[None]:
    """Lift the cap while a first call compiles or imports, since neither recovers from running out of memory.

    Warp's compiler ends the process, and a package that is imported by half stays broken.
    """
    steps = [(sys.modules["importlib._bootstrap"], "_find_and_load")]  # every way to import leads here
    if warp := sys.modules.get("warp"):
        steps += [(warp, "launch"), (warp, "load_module")]
    with contextlib.ExitStack() as stack:
        for module, name in steps:
            stack.enter_context(replaced(module, name, data_limit(None)(getattr(module, name))))
        yield


def fits_in(budget: float, function: Callable[[], object], device: Device) -> bool:
    """A first call that goes over may only have compiled or imported something, so it gets a second try."""

    def capped() -> object:  # each try gets a fresh cap, and any thread that watches it starts outside
        with memory_cap(device, budget):
            return function()

    np.ones((512, 512)) @ np.ones((512, 512))  # OpenBLAS ends the process if it cannot get its buffers
    with uncapped_setup():
        return peak_memory(capped, device) <= budget or peak_memory(capped, device) <= budget
