"""Check that two functions return the same, and refuse where that check could not fail."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gpulab.layers.torch_internals import change_count
from gpulab.workbook.measure.check_inputs import as_array
from gpulab.workbook.measure.checks import check_close
from gpulab.workbook.measure.rewinding import Start

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
ROUNDING = 1e-5  # a result this much smaller than another may be zero but for rounding
UPDATE_TOLERANCE = 0.2  # wide, since Adam turns a gradient that is only rounding into a whole step
IF_TINY = "It may be zero but for rounding, as the gradient of a bias before a BatchNorm is. If so, leave it out."
USUAL_CAUSES = (
    "Do both use the same weights and batch, zero the gradients, and have optimizers in the same state? "
    "Compiled dropout and a loader's workers draw other random numbers, so turn that noise off for the check. "
    "If you have lowered the precision, pass a larger `tolerance`."
)


class Agreement(NamedTuple):
    difference: float  # the largest in any part, as a share of that part's largest value
    tolerance: float


def parts_of(result: Any, name: str = "result") -> dict[str, Any]:
    """Each tensor, array, number, string and None in a nested result, under a name such as `result[1]['bias']`."""
    if isinstance(result, torch.Tensor | np.ndarray | np.generic | numbers.Number | str | None):
        return {name: result}
    if isinstance(result, Mapping):
        inner = {f"{name}[{key!r}]": value for key, value in result.items()}
    elif isinstance(result, tuple | list):
        inner = {f"{name}[{place}]": value for place, value in enumerate(result)}
    elif dataclasses.is_dataclass(result):
        inner = {f"{name}.{field.name}": getattr(result, field.name) for field in dataclasses.fields(result)}
    else:
        raise TypeError(
            f"{name} is a {type(result).__name__}, which cannot be compared. "
            "Return tensors, arrays or numbers, or tuples, lists or dicts of them"
        )
    return {path: part for key, value in inner.items() for path, part in parts_of(value, key).items()}


def snapshot(parts: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Copies of the numbers, since the next call may overwrite a buffer such as `.grad`."""
    return {
        name: as_array(part.to_dense() if isinstance(part, torch.Tensor) else part).copy()
        for name, part in parts.items()
        if not isinstance(part, str | None)
    }


def default_tolerance(parts: list[Any]) -> float:
    """That of the coarsest dtype. A Python float counts as float32, since it has most likely come from `.item()`."""
    dtypes = ["float32" if type(part) is float else str(getattr(part, "dtype", "")) for part in parts]
    names = [dtype.removeprefix("torch.").replace("complex64", "float32") for dtype in dtypes]
    return max(TOLERANCES.get(name, TOLERANCES["float64"]) for name in names)


def write_marks(parts: Mapping[str, Any]) -> dict[str, object]:
    """Where each tensor or array lies, and how often torch has written to it."""
    marks: dict[str, object] = {name: id(part) for name, part in parts.items() if isinstance(part, np.ndarray)}
    for name, part in parts.items():
        if isinstance(part, torch.Tensor) and part.layout == torch.strided:
            writes = 0 if part.is_inference() else change_count(part)
            marks[name] = (part.untyped_storage(), part.storage_offset(), writes)
    return marks


def largest(values: np.ndarray) -> float:
    sizes = np.abs(values.astype(np.result_type(values, np.float64)))
    return float(np.max(sizes, initial=0, where=np.isfinite(sizes)))


def relative_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    differs = actual != expected  # which leaves out equal infinities
    if not differs.any():
        return 0.0
    wide = np.result_type(actual, expected, np.float64)
    with np.errstate(divide="ignore", over="ignore"):
        return float(np.abs(actual[differs].astype(wide) - expected[differs]).max() / largest(expected))


def check_comparable(expected: Mapping[str, np.ndarray]) -> None:
    if not any(values.any() for values in expected.values()):
        raise ValueError(
            "before returns nothing to compare, or only zeros, so the check could not fail. "
            "Return what must stay the same, such as the output, or the loss and the gradients"
        )
    for name, values in expected.items():
        if np.isnan(values).any():
            raise ValueError(f"before's {name} holds NaN, which equals nothing. If it marks gaps, use nan_to_num")


def check_structure(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    if old.keys() != new.keys():
        only_old, only_new = [name for name in old if name not in new], [name for name in new if name not in old]
        raise AssertionError(f"the results have different parts: only before has {only_old}, only after {only_new}")
    for name in old:
        texts = [repr(part) if isinstance(part, str | None) else "numbers" for part in (old[name], new[name])]
        if texts[0] != texts[1]:
            raise AssertionError(f"{name} is {texts[0]} before, and {texts[1]} after")


def tiny_among(sizes: Mapping[str, float]) -> set[str]:
    greatest = max(sizes.values(), default=0)
    return {name for name, size in sizes.items() if size < ROUNDING * greatest}


def vanishing_gradients(
    parts: Mapping[str, Any], expected: Mapping[str, np.ndarray], gradients: list[torch.Tensor]
) -> dict[str, float]:
    """Those that are zero but for rounding, as a bias's before a BatchNorm is, each with the size to judge it by."""
    sizes = {name: largest(expected[name]) for name in expected if any(parts[name] is grad for grad in gradients)}
    return dict.fromkeys(tiny_among(sizes), max(sizes.values(), default=0))


def check_values(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], tolerance: float) -> float:
    """Returns the largest difference. An error names the worst part, so that one new tolerance would settle it."""
    for name in expected:
        if actual[name].shape != expected[name].shape:
            raise AssertionError(f"{name} has the shape {expected[name].shape} before, and {actual[name].shape} after")
        if np.isnan(actual[name]).any():
            raise AssertionError(f"{name} holds NaN after, and none before")
    differences = {name: relative_difference(actual[name], expected[name]) for name in expected}
    tiny = tiny_among({name: largest(values) for name, values in expected.items()})
    for name in sorted(differences, key=lambda name: (name in tiny, -differences[name])):
        is_exact = all(values[name].dtype.kind in "biu" for values in (actual, expected))
        try:
            check_close(actual[name], expected[name], 0 if is_exact else tolerance)
        except AssertionError as error:
            if is_exact:
                raise AssertionError(f"{name} must be equal, since it holds no floats, but {error}") from None
            raise AssertionError(
                f"{name} differs by {differences[name]:.2g} times its largest value, "
                f"and the tolerance is {tolerance:g}: {error}.\n{IF_TINY if name in tiny else USUAL_CAUSES}"
            ) from None
    return max(differences.values())


def check_same_results(
    before: Callable[[], object], after: Callable[[], object], start: Start, tolerance: float | None
) -> Agreement:
    start.rewind()
    old = parts_of(before())
    expected = snapshot(old)
    check_comparable(expected)
    update, vanishing = start.update_size(), vanishing_gradients(old, expected, start.gradients())
    start.rewind()
    left_behind, marks = snapshot(old), write_marks(old)
    new = parts_of(after())
    actual = snapshot(new)
    if tolerance is None:
        tolerance = default_tolerance([*old.values(), *new.values()])

    check_structure(old, new)
    settled = {  # a gradient that vanishes in both counts as equal
        name: expected[name]
        for name, size in vanishing.items()
        if actual[name].shape == expected[name].shape and np.abs(actual[name]).max(initial=0) <= tolerance * size
    }
    try:
        difference = check_values(actual | settled, expected, tolerance)
    except AssertionError as error:
        start.rewind()
        check_repeatable(snapshot(parts_of(before())) | settled, expected, tolerance, error)
        raise
    check_same_update(start.update_size(), update)
    for name, mark in write_marks(new).items():
        if marks.get(name) == mark and np.array_equal(actual[name], left_behind[name]):
            raise ValueError(
                f"{name} is the very tensor that before returned, and nothing shows that after wrote to it, so the "
                "check could not fail. Give each function a tensor of its own, or leave it out"
            )
    return Agreement(difference, tolerance)


def check_same_update(actual: float, expected: float) -> None:
    """A step that has stopped learning returns the same loss, and is much faster."""
    if not math.isclose(actual, expected, rel_tol=UPDATE_TOLERANCE):
        raise AssertionError(
            f"the results agree, but before moves the weights by {expected:.3g}, and after by {actual:.3g}. Is "
            "`backward()` or `optimizer.step()` missing, or is the optimizer of another kind or another model?"
        )


def check_repeatable(
    again: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], tolerance: float, mismatch: AssertionError
) -> None:
    """A function that disagrees with itself says nothing about the change."""
    try:
        check_structure(expected, again)
        check_values(again, expected, tolerance)
    except AssertionError:
        raise ValueError(
            "the results differ, but so do those of two calls of before. Give every call the same batch, zero the "
            "gradients first, draw only from the global generators, and change weights only through an optimizer"
        ) from mismatch
