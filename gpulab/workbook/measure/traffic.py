"""Count the bytes that a function's ops and kernels read and write."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from gpulab.layers.torch_internals import (
    TorchDispatchMode,
    callers_autocast,
    custom_op_kernel,
    custom_op_named,
    has_no_memory,
    schema_of,
    tree_leaves,
)
from gpulab.lockstep.ledger import counted_as_one_op, open_ledger, refuse
from gpulab.lockstep.run import lockstep_if_needed
from gpulab.workbook.measure.op_bytes import by_name, op_bytes, written_bytes

TORCHS_OWN = {"aten", "prims", "profiler", "quantized", "mkldnn", "c10d", "_c10d_functional"}  # namespaces


class Traffic(TorchDispatchMode):
    """While it is active, it adds the bytes of each of torch's ops to `by_op`, under a name such as `aten::addmm`."""

    only_watches = True  # a layer would take any other mode for a tracer, and give up its skin

    def __init__(self, by_op: Counter[str]) -> None:
        super().__init__()
        self.by_op = by_op

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # a fake tensor is asked for its device
            return op(*args, **kwargs)
        with self:  # in inference mode, an op such as `reshape` arrives whole, and only its parts tell what it does
            result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if op.namespace not in TORCHS_OWN:
            return self.look_inside(op, args, kwargs)
        with counted_as_one_op():
            result = op(*args, **kwargs)
        if moved := op_bytes(op, args, kwargs, result):
            self.by_op[schema_of(op).name] += moved
        return result

    def look_inside(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a custom op's body here. Called as an op, it would be hidden from this mode."""
        name, leaves = schema_of(op).name, tree_leaves([args, kwargs])
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if any(map(has_no_memory, tensors)):
            refuse(name, "on meta and fake tensors, a custom op gives only its shapes. Pass real CPU tensors")
        devices = [tensor.device for tensor in tensors] or [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
        custom_op = custom_op_named(op.name())
        if custom_op is None or (body := custom_op_kernel(custom_op, device)) is None:
            refuse(name, f"torch.library.custom_op has given it no body for {device}. Count a version that has one")
        before = self.by_op.total()
        with callers_autocast(op, device), self:
            result = body(*args, **kwargs)
        if self.by_op.total() == before and written_bytes(op, by_name(op, args, kwargs), result):
            refuse(name, "no op or kernel in its body writes its results. Use those in place of NumPy or C++")
        return result


def bytes_by_op(function: Callable[[], object]) -> dict[str, int]:
    """`bytes_moved` for each of torch's ops and each kernel, by name, largest first."""
    from gpulab.workbook.measure.unseen import refusing_unseen_kernels  # which needs Warp

    with (
        lockstep_if_needed(),
        refusing_unseen_kernels(function),
        open_ledger() as ledger,
        torch.autograd.set_multithreading_enabled(False),  # or a GPU's backward pass would leave this thread
        Traffic(ledger.by_name),
    ):
        function()
    return dict(ledger.by_name.most_common())


def bytes_moved(function: Callable[[], object]) -> int:
    """The bytes that ops and kernels read and write in one call of `function`, with any backward pass that it runs.
    The count knows nothing of caches.

    One of torch's ops makes one pass over its tensors, which may be on any device, or fake. A view is free, and a
    broadcast operand is read once. A gather reads only the rows that it takes, each as often as it takes it. A scatter
    touches only the rows that it is sent to, and reads them too if it adds. A custom op counts as what its body runs.

    A kernel of Warp, Triton or CUDA C runs in lockstep, on CPU tensors. Each global load and store counts every time
    that a warp makes it, for the distinct bytes that its active lanes name, and an atomic counts as both. The exception
    is a broadcast operand, such as a weight: if two or more blocks read an array, and all read the same bytes, those
    count once for the launch. A read whose address comes from loaded data is a gather, and never gets that discount.
    But lanes that gather or update the same bytes in one instruction pay once, where torch's ops pay for each index.
    Inside `with lockstep()`, that run also checks and counts the kernels. Otherwise nothing checks their indices.

    These raise an error: a kernel on CUDA, meta or fake tensors or on another thread, a custom op whose body is out
    of sight, `torch.compile`, a replayed graph, and the kernels built into DGL and Warp. These go unnoticed: NumPy, a
    C++ extension that is not a torch op, torch's ops on another thread, and a kernel's local memory and spills.
    """
    return sum(bytes_by_op(function).values())
