"""Try a reader's answer on inputs of growing size."""

import contextlib
import inspect
import itertools
from collections.abc import Iterable
from traceback import walk_tb
from types import TracebackType
from typing import Any

import torch

from gpulab.layers.torch_internals import custom_op_body
from gpulab.lockstep import lockstep
from gpulab.lockstep.compile_errors import CompileError
from gpulab.lockstep.run import Run
from gpulab.lockstep.warp_kernels.llvm import has_nvrtc
from gpulab.workbook.lessons.exercises.budgets import Limit, shared_out
from gpulab.workbook.lessons.exercises.exercise import EXERCISES, Draw, Exercise, Inputs, require
from gpulab.workbook.lessons.exercises.failure import as_numpy, shown_inputs, wrong_result
from gpulab.workbook.lessons.exercises.kernel_exercise import KernelExercise
from gpulab.workbook.lessons.exercises.rules import BrokenRule, rules_of
from gpulab.workbook.lessons.progress import record_solved
from gpulab.workbook.measure.machine import pick_device
from gpulab.workbook.measure.report import format_number, note

TRIES = 4  # at each size
MAX_STEPS = 1_000_000  # several times what a solution takes, and a few seconds of an endless loop


def check_exercise(answer: Any) -> None:
    """Try a function or a kernel on its exercise, which is found by name. A wrong answer raises, and shows the
    smallest input on which it failed."""
    __tracebackhide__ = True
    function = written_function(answer)
    name = getattr(function, "__name__", repr(answer))
    if name not in EXERCISES:
        raise ValueError(f"no exercise is called {name}: pass the exercise's own function, and keep its name")
    exercise = EXERCISES[name]
    try:
        if function is not answer and is_blank(function):
            print(f"{name}: not solved yet")
            return
        limits = try_every_size(exercise, answer)
        passed = exercise.examine(answer, **exercise.inputs(Draw(0, pick_device()), exercise.sizes[-1]))
    except AssertionError as error:
        raise AssertionError(str(error)) from None  # a fresh one, without the checker's frames
    except Exception as error:
        if not raised_by_stub(error, function):
            raise error.with_traceback(from_the_answer_on(error.__traceback__, function)) from None
        print(f"{name}: not solved yet")
        return
    print(f"{name}: correct on {TRIES * len(exercise.sizes)} random inputs" + (f", and {passed}" if passed else ""))
    record_solved(name)
    if limits:
        note(
            f"Within the budget, as counted{'' if has_nvrtc() else ' in the PTX from LLVM'}: "
            + "; ".join(f"{limit.what} {format_number(limit.counted)}" for limit in limits)
        )


def try_every_size(exercise: Exercise, answer: Any) -> list[Limit]:
    in_lockstep = isinstance(exercise, KernelExercise)
    device = torch.device("cpu") if in_lockstep else pick_device()
    limits: list[Limit] = []
    for seed, (size, _) in enumerate(itertools.product(exercise.sizes, range(TRIES))):
        inputs = exercise.inputs(Draw(seed, device), size)
        run = try_once(exercise, answer, inputs, in_lockstep, warns=seed == 0)  # one warning is enough
        if isinstance(exercise, KernelExercise) and run is not None and size == exercise.sizes[-1]:
            require(run.work, f"{exercise.name} breaks a rule: it launches no kernel")
            limits = list(exercise.budget(run.total, **inputs))
            keep_to([*limits, *shared_out(run.work[0], exercise.threads_wanted(**inputs))], exercise.name)
    return limits


def try_once(exercise: Exercise, answer: Any, inputs: Inputs, in_lockstep: bool, warns: bool) -> Run | None:
    copies = {name: value.clone() if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}
    try:
        with (
            lockstep(max_steps=MAX_STEPS) if in_lockstep else contextlib.nullcontext() as run,
            rules_of(exercise, copies, run, warns),
        ):
            got = exercise.call(answer, **copies)
    except BrokenRule as error:
        raise AssertionError(f"{exercise.name} breaks a rule: {error}.") from None
    except AssertionError as error:
        raise AssertionError(f"{exercise.name} is wrong: {error}\n{shown_inputs(inputs)}") from None
    except CompileError:  # the inputs have no part in it
        raise
    except (IndexError, RuntimeError, ValueError, ZeroDivisionError) as error:
        error.add_note(shown_inputs(inputs))
        raise
    require(got is not None, f"{exercise.name} is wrong: it returns nothing")
    try:
        exercise.judge(got, **as_numpy(inputs))
    except AssertionError as error:
        raise AssertionError(wrong_result(exercise, answer, got, inputs, str(error))) from None
    for name, before in inputs.items():
        if isinstance(before, torch.Tensor) and name not in exercise.changes:
            require(
                torch.equal(copies[name], before),
                f"{exercise.name} gives the right values, but changes its input `{name}`, which the caller may need.",
            )
    for result in got if isinstance(got, tuple) else [got]:
        if exercise.dtypes and (dtype := getattr(result, "dtype", type(result))) not in exercise.dtypes:
            allowed = " or ".join(map(str, exercise.dtypes))
            raise AssertionError(f"{exercise.name} gives the right values, but as {dtype}, and not as {allowed}.")
    if run is None or not isinstance(exercise, KernelExercise):
        return None
    launches = run.total.launches
    require(launches <= 1, f"{exercise.name} breaks a rule: it launches {launches} kernels, and may launch 1.")
    return run


def keep_to(limits: Iterable[Limit], name: str) -> None:
    for what, counted, advice, at_most, at_least in limits:
        allowed = f"at most {format_number(at_most)}" if counted > at_most else f"at least {format_number(at_least)}"
        require(
            at_least <= counted <= at_most,
            f"{name} gives the right values, but misses its budget.\n"
            f"Counted {what}: {format_number(counted)}. The budget is {allowed}.\n{advice}",
        )


def written_function(answer: Any) -> Any:
    """What the reader typed, which Warp keeps as `func` and Triton as `fn`."""
    if isinstance(answer, torch.library.CustomOpDef):
        return custom_op_body(answer)
    return getattr(answer, "func", getattr(answer, "fn", answer))


def is_blank(kernel_function: Any) -> bool:
    """A kernel cannot raise, so the body of its stub is `pass`."""
    code = [line.partition("#")[0].strip() for line in inspect.getsource(kernel_function).splitlines()]
    *_, before, last = filter(None, code)
    return last == "pass" and before.endswith(("):", "None:"))


def raised_by_stub(error: Exception, function: Any) -> bool:
    """Libraries raise NotImplementedError too, and theirs tells of a mistake."""
    *_, (raised_in, _) = walk_tb(error.__traceback__)
    return isinstance(error, NotImplementedError) and raised_in.f_globals is getattr(function, "__globals__", None)


def from_the_answer_on(traceback: TracebackType | None, function: Any) -> TracebackType | None:
    """Leave out the checker's own frames, which would bury the reader's."""
    while traceback is not None and traceback.tb_frame.f_globals is not getattr(function, "__globals__", None):
        traceback = traceback.tb_next
    return traceback
