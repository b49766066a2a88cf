"""Put a reader's custom op through torch's own tests, and say briefly which one it fails."""

import contextlib
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gpulab.layers.torch_internals import TorchDispatchMode, custom_op_body, custom_op_named, forget_compiled, schema_of
from gpulab.lockstep import lockstep
from gpulab.workbook.lessons.exercises.exercise import require
from gpulab.workbook.measure.checks import check_close

FAKES = "Each op needs a fake with its results' shapes and dtypes. A backward pass may launch only through an op."
SIZES = "`len(tensor)` in a fake or in `backward` fixes the size, so each one is compiled anew. Use `tensor.shape[0]`."


class OpRecorder(TorchDispatchMode):
    """Finds the reader's ops, and counts their results: more than the annotation says would crash torch."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Sequence[Any]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if (custom_op := custom_op_named(op.name())) is None:
            return op(*args, **(kwargs or {}))
        self.calls.append((op, [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]))
        result = custom_op_body(custom_op)(*args, **(kwargs or {}))
        returned, declared = len(result) if isinstance(result, tuple) else 1, len(schema_of(op).returns)
        require(returned == declared, f"{op.name()} returns {returned} results, but its annotation names {declared}.")
        return result


@contextlib.contextmanager
def passing(test: str, advice: str) -> Iterator[None]:
    """torch's own reports run to pages, so keep the start of the cause."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except NotImplementedError:  # an earlier step is not solved yet
        raise
    except Exception as error:
        cause = textwrap.fill(str(error.__cause__ or error), 110, max_lines=4)
        raise AssertionError(f"the op fails {test}:\n{textwrap.indent(cause, '    ')}\n{advice}") from None


def check_op(op: Any, tensors: dict[str, torch.Tensor], *others: Any) -> None:
    """`tensors` are the op's first arguments, by name, and each must get a gradient."""
    is_op = isinstance(op, torch.library.CustomOpDef)
    require(is_op, "the answer is a plain function. Make it an op with `torch.library.custom_op`.")
    leaves = [tensor.requires_grad_() for tensor in tensors.values()]

    def total(*arguments: Any) -> torch.Tensor:
        return op(*arguments).sum()

    loss = total(*leaves, *others)
    backward = "`register_autograd` needs a function that returns a gradient for each argument, and None for a number."
    with passing("in its backward pass", backward), OpRecorder() as recorder:
        gradients = torch.autograd.grad(loss, leaves)

    for name, leaf in tensors.items():
        alone = [other if other is leaf else other.detach() for other in leaves]
        with passing(f"gradcheck for `{name}`", "Does `backward` pass `grad` on, and keep the arguments' order?"):
            torch.autograd.gradcheck(op, (*alone, *others))

    with passing("opcheck", FAKES):
        torch.library.opcheck(op, (*leaves, *others))
        for backward_op, arguments in recorder.calls:
            torch.library.opcheck(backward_op, tuple(arguments), test_utils=("test_schema", "test_faketensor"))

    with passing("torch.compile", FAKES):
        forget_compiled(total)  # or it refuses after a few attempts at the exercise
        compiled = torch.compile(total, fullgraph=True, dynamic=True, backend="aot_eager")
        for got, eager in zip(torch.autograd.grad(compiled(*leaves, *others), leaves), gradients, strict=True):
            check_close(got, eager, 1e-11)

    longer = [torch.cat([leaf, leaf]).detach().requires_grad_() for leaf in leaves]
    with passing("torch.compile at a second size", SIZES), torch.compiler.set_stance("fail_on_recompile"):
        compiled(*longer, *others)

    require_kernels(op, *(leaf.detach().cpu().requires_grad_() for leaf in leaves), *others)


def require_kernels(op: Any, *arguments: Any) -> None:
    with lockstep() as forward:
        total = op(*arguments).sum()
    with lockstep() as backward:
        total.backward()
    for name, run in ("forward", forward), ("backward", backward):
        require(run.total.launches, f"the op breaks a rule: its {name} pass launches no kernel.")
