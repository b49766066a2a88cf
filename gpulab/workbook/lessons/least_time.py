"""The least time that torch's own ops could take on a GPU. Lockstep cannot run them, so `run.predict` omits them."""

from collections.abc import Callable
from typing import Any

from gpulab.layers.torch_internals import TorchDispatchMode
from gpulab.lockstep.model import GPUS, LAUNCH_SECONDS
from gpulab.workbook.measure.op_bytes import op_bytes


class OpCounter(TorchDispatchMode):
    launches = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.launches += op.namespace == "aten" and op_bytes(op, args, kwargs or {}, result) > 0
        return result


def launches_in(function: Callable[[], object]) -> int:
    """Each of torch's ops that moves bytes is at least one launch. Kernels and custom ops are left out."""
    with OpCounter() as counter:
        function()
    return counter.launches


def least_seconds(gpu: str, launches: int, moved: float) -> float:
    """`moved` is in bytes. Arithmetic, host waits and Python are taken to be free."""
    return max(launches * LAUNCH_SECONDS, moved / GPUS[gpu].bandwidth)
