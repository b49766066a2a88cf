"""Watch what an answer asks of torch, so that the rules of an exercise are checked and not only stated."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gpulab.layers.torch_internals import TorchDispatchMode
from gpulab.lockstep.run import Run
from gpulab.workbook.lessons.exercises.exercise import Exercise, Inputs
from gpulab.workbook.lessons.exercises.kernel_exercise import BareKernelExercise, KernelExercise, mark_as_unwritten

MOST_OPS = 60  # many more than an answer without a loop needs, and far fewer than a loop over the largest input
EMPTY = {"empty", "empty_like", "new_empty", "empty_strided"}
FILLED = {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "full", "full_like", "new_full"}
COPIES = {"fill", "zero", "clone", "copy", "_to_copy", "lift_fresh", "scalar_tensor", "_unsafe_view"}
# The size of their result depends on the values, or the result is a Python value.
WAITING_OPS = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal"}
WAITING_OPS |= {"_unique2", "unique_consecutive", "unique_dim"}
MAKERS = {torch.empty, torch.zeros, torch.ones, torch.full, torch.arange, torch.tensor}
TO_THE_HOST = {"tolist", "numpy", "__array__", "cpu"}


class BrokenRule(AssertionError):
    pass


class OpWatcher(TorchDispatchMode):
    """Sees each of torch's low-level ops."""

    def __init__(self, exercise: Exercise, inputs: Inputs, run: Run | None) -> None:
        super().__init__()
        self.exercise, self.run, self.ops = exercise, run, 0
        self.data = tensors_in(inputs.values())  # and all that is made from them

    def touches_data(self, arguments: Iterable[Any]) -> bool:
        """Before the launch, torch may compute with constants, as in `-torch.ones(n)`."""
        if self.run is not None and self.run.work:
            return True
        places = {tensor.untyped_storage().data_ptr() for tensor in self.data}
        return any(tensor.untyped_storage().data_ptr() in places for tensor in tensors_in(arguments))

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        self.ops += 1
        if self.exercise.forbids_loops_and_waits and (wait := wait_in(name, args, kwargs)):
            raise BrokenRule(f"{wait} makes the host wait for the device")
        touches_data = isinstance(self.exercise, KernelExercise) and self.touches_data([*args, *kwargs.values()])
        if isinstance(self.exercise, KernelExercise) and touches_data:
            if not op.is_view and name not in {*EMPTY, *FILLED, *COPIES, *self.exercise.torch_ops}:
                raise BrokenRule(f"it calls torch's `{plain(name)}`. {what_torch_may_do(self.exercise)}")
        if self.ops > MOST_OPS:
            raise BrokenRule(f"it calls torch more than {MOST_OPS} times, so it has a Python loop over the data")
        result = op(*args, **kwargs)
        if touches_data and name not in {*EMPTY, *FILLED}:
            self.data += tensors_in([result])
        return mark_as_unwritten(result) if name in EMPTY else result


class HostWatcher(TorchFunctionMode):
    """Sees the ways out of torch, which are no ops on a CPU."""

    def __init__(self, warns: bool) -> None:
        super().__init__()
        self.warns = warns

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "to" and any(isinstance(arg, str) and arg == "cpu" for arg in [*args, *(kwargs or {}).values()]):
            name = "cpu"
        if name in TO_THE_HOST:
            way = "turning a tensor into a NumPy array" if name == "__array__" else f"`.{name}()`"
            raise BrokenRule(f"{way} brings the values to the host, which must wait for them. Keep them on the device")
        if self.warns and function in MAKERS and "device" not in (kwargs or {}):
            warnings.warn(
                f"torch.{name} without `device=` makes a tensor on the CPU, which fails when the inputs are on a GPU.",
                stacklevel=2,
            )
        return function(*args, **(kwargs or {}))


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """An op's argument or result may be a list of tensors."""
    flat = [part for value in values for part in (value if isinstance(value, list | tuple) else [value])]
    return [value for value in flat if isinstance(value, torch.Tensor)]


def wait_in(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    if name == "_local_scalar_dense":
        return "reading a tensor's value, as `.item()`, `int()`, `if` and `one_hot` do,"
    if name in ("index", "index_put") and any(getattr(index, "dtype", None) == torch.bool for index in args[1]):
        return "boolean indexing"
    sized_by_values = name == "repeat_interleave" and kwargs.get("output_size") is None
    return f"`{plain(name)}`" if name in WAITING_OPS or sized_by_values else None


def plain(name: str) -> str:
    return {"_local_scalar_dense": "item", "_unique2": "unique", "_cdist_forward": "cdist"}.get(name, name)


def what_torch_may_do(exercise: KernelExercise) -> str:
    extras = "".join(f", and `{plain(name)}`" for name in exercise.torch_ops)
    return f"Here the kernel does the work. torch may only make, copy and reshape tensors{extras}"


@contextlib.contextmanager
def rules_of(exercise: Exercise, inputs: Inputs, run: Run | None, warns: bool) -> Iterator[None]:
    launches_a_kernel = isinstance(exercise, KernelExercise) and not isinstance(exercise, BareKernelExercise)
    if exercise.forbids_loops_and_waits or launches_a_kernel:
        with HostWatcher(warns), OpWatcher(exercise, inputs, run):
            yield
    else:
        yield
