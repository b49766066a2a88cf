"""Tell the reader what went wrong: the input, what came back, what should have, and the likely slip."""

import ast
import copy
import inspect
import textwrap
from typing import Any

import numpy as np
import torch

from gpulab.workbook.lessons.exercises.exercise import Exercise, Inputs
from gpulab.workbook.lessons.exercises.kernel_exercise import UNWRITTEN
from gpulab.workbook.measure.check_inputs import as_array

FLOAT32_TOLERANCE = 1e-6


def as_numpy(inputs: Inputs) -> Inputs:
    return {name: as_array(value) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


def shown(name: str, value: Any) -> str:
    if isinstance(value, tuple) and any(isinstance(part, torch.Tensor | np.ndarray) for part in value):
        return "\n".join(shown(f"{name} {number}", part) for number, part in enumerate(value, 1))
    start = f"    {name} = "
    if not isinstance(value, torch.Tensor | np.ndarray):
        return f"{start}{value}"
    array = as_array(value)
    text = np.array2string(array, 100, 5, suppress_small=True, separator=", ", prefix=start, threshold=48, edgeitems=3)
    return start + text + (f"  (shape {array.shape})" if array.size > 48 or array.size == 0 else "")


def shown_inputs(inputs: Inputs) -> str:
    return "The smallest input that fails:\n" + "\n".join(shown(name, value) for name, value in inputs.items())


def matches(exercise: Exercise, got: Any, other: Any) -> bool:
    try:
        exercise.compare(got, other)
    except AssertionError:
        return False
    return True


def has_unwritten(got: Any) -> bool:
    if isinstance(got, tuple):
        return any(map(has_unwritten, got))
    return isinstance(got, torch.Tensor) and bool((got.isnan() | (got.double() == UNWRITTEN)).any())


def is_right_in_float32(exercise: Exercise, got: Any, inputs: Inputs) -> bool:
    if exercise.tolerance >= FLOAT32_TOLERANCE:
        return False
    lenient = copy.copy(exercise)
    lenient.tolerance = FLOAT32_TOLERANCE
    return matches(lenient, got, exercise.expected(**as_numpy(inputs)))


def has_tile_under_if(answer: Any) -> bool:
    if not hasattr(answer, "func"):  # where a Warp kernel keeps what the reader typed
        return False
    tree = ast.parse(textwrap.dedent(inspect.getsource(answer.func)))
    branches = [node for node in ast.walk(tree) if isinstance(node, ast.If)]
    return any("wp.tile" in ast.unparse(branch) for branch in branches)


def likely_slips(exercise: Exercise, answer: Any, got: Any, inputs: Inputs) -> list[str]:
    """The exercise's own slips that give this very result, or else what the result or the source betrays."""
    with np.errstate(all="ignore"):  # a slip may well divide by zero
        slips = [sentence for sentence, result in exercise.slips(**as_numpy(inputs)) if matches(exercise, got, result)]
    if has_tile_under_if(answer):
        return ["A tile operation stands under an `if`. Every thread of the block must reach it.", *slips]
    if is_right_in_float32(exercise, got, inputs):
        return ["Something passed through float32. `float` has 32 bits in a kernel, so declare it as `wp.float64`."]
    if not slips and has_unwritten(got):
        return [f"A NaN or a {UNWRITTEN} is a place that nothing wrote, {exercise.cause_of_nan}."]
    return slips


def wrong_result(exercise: Exercise, answer: Any, got: Any, inputs: Inputs, difference: str) -> str:
    lines = [f"{exercise.name} is wrong: {difference}", shown_inputs(inputs), "gives", shown("result", got)]
    if type(exercise).expected is not Exercise.expected:
        lines.append(shown("expected", exercise.expected(**as_numpy(inputs))))
    for number, slip in enumerate(likely_slips(exercise, answer, got, inputs)):
        lines.append(textwrap.fill(f"{'Or' if number else 'Likely slip'}: {slip}", 110))
    return "\n".join(lines)
