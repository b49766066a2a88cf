"""Exercises whose work must be done by a kernel."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from gpulab.lockstep import Counts, run_kernel
from gpulab.workbook.lessons.exercises.budgets import Limits
from gpulab.workbook.lessons.exercises.exercise import Exercise

UNWRITTEN = -123_456_789  # what a fresh tensor of integers holds during a check; one of floats holds NaN


class KernelExercise(Exercise):
    """The answer is a function that launches one kernel. It runs in lockstep, where a race is a message."""

    torch_ops: ClassVar[tuple[str, ...]] = ()  # those that the answer may use besides making tensors, as in "cumsum"

    def threads_wanted(self, *args: Any, **inputs: Any) -> int:
        """How many threads the solution keeps busy. Only above 1,024 can a single block be told from many."""
        return len(next(iter(inputs.values())))

    def budget(self, work: Counts, *args: Any, **inputs: Any) -> Limits:
        """Limits on the counted work, which are checked at the largest size."""
        yield from ()


class BareKernelExercise(KernelExercise):
    """The answer is the kernel itself, which `call` launches."""

    def call(self, answer: Any, *args: Any, **inputs: Any) -> Any:
        """A thread for each value of an output that is like the first input. Replace this for any other launch."""
        first, *others = inputs.values()
        return output_of(answer, first.shape, first, *others, unwritten(first))


def output_of(kernel: Any, threads: int | Sequence[int], *args: Any, block_dim: int | None = None) -> torch.Tensor:
    """Launch a kernel whose last argument is its output."""
    run_kernel(kernel, threads, *args, block_dim=block_dim)
    return args[-1]


def unwritten(like: torch.Tensor) -> torch.Tensor:
    """An output in which the checker can tell the places that nobody wrote."""
    return mark_as_unwritten(torch.empty_like(like))


def mark_as_unwritten(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        return tensor.fill_(torch.nan)
    return tensor.fill_(UNWRITTEN if tensor.itemsize >= 4 else 1)
