"""What an exercise consists of: inputs of growing size, the right answer, the likely slips, and its rules."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch

from gpulab.workbook.measure.check_inputs import as_array
from gpulab.workbook.measure.checks import check_close

Inputs = dict[str, Any]
Slips = Iterator[tuple[str, Any]]
EXERCISES: dict[str, "Exercise"] = {}


class Draw:
    """Seeded random inputs."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.random, self.device = np.random.default_rng(seed), device

    def choice(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def whole(self, low: int, high: int, *shape: int) -> torch.Tensor:
        """int64, from `low` up to but without `high`. Small whole numbers make a failure easy to follow by hand."""
        return torch.tensor(self.random.integers(low, high, shape), device=self.device)

    def uniform(self, low: float, high: float, *shape: int) -> torch.Tensor:
        """float32, with two decimals. Whole numbers would hide an answer that rounds."""
        return torch.tensor(self.random.uniform(low, high, shape).round(2), dtype=torch.float32, device=self.device)

    def number(self, low: float, high: float) -> float:
        """For an argument, which must vary, or an answer could ignore it."""
        return round(float(self.random.uniform(low, high)), 2)

    def distinct_points(self, side: int, count: int) -> torch.Tensor:
        """int64, on a cubic grid, and no two in one place."""
        sites = self.random.choice(side**3, count, replace=False)
        return torch.tensor(np.stack(np.unravel_index(sites, (side, side, side)), 1), device=self.device)

    def normal(self, *shape: int) -> torch.Tensor:
        """float64, with two decimals, so that a failure can show them whole."""
        return torch.tensor(self.random.normal(size=shape).round(2), device=self.device)


class Exercise:
    """Subclass this, and name the subclass after the reader's function: `LennardJones` checks `lennard_jones`.

    `call`, `examine` and `budget` get the inputs as tensors. The others get NumPy arrays, floats in float64.
    """

    name: ClassVar[str] = ""
    sizes: ClassVar[tuple[int, ...]] = (1, 2, 3, 5, 33, 300)  # ascending, so the first failure is the smallest
    tolerance: float = 1e-5  # as a share of the largest expected value
    dtypes: ClassVar[tuple[torch.dtype, ...]] = ()  # those that a result may have, if the exercise says
    cause_of_nan: ClassVar[str] = "a sum that did not start from zero, or a division of zero by zero"
    forbids_loops_and_waits: ClassVar[bool] = False
    changes: ClassVar[tuple[str, ...]] = ()  # the inputs that the answer may write to

    def __init_subclass__(cls) -> None:
        EXERCISES.pop(cls.name, None)  # still its base's name, and a class that others build on is no exercise
        cls.name = "_".join(re.findall("[A-Z][^A-Z]*", cls.__name__)).lower()
        if cls.name in EXERCISES and type(EXERCISES[cls.name]).__module__ != cls.__module__:
            raise ValueError(f"two exercises are called {cls.name}")
        EXERCISES[cls.name] = cls()

    def inputs(self, draw: Draw, size: int) -> Inputs:
        """The arguments by name, in the order in which the answer takes them."""
        raise NotImplementedError

    def call(self, answer: Any, *args: Any, **inputs: Any) -> Any:
        return answer(*inputs.values())

    def expected(self, *args: Any, **inputs: Any) -> Any:
        """An array or a number, or a tuple of them."""
        raise NotImplementedError

    def slips(self, *args: Any, **inputs: Any) -> Slips:
        """For each likely mistake, a sentence that names it, and what an answer with it would return."""
        yield from ()

    def judge(self, got: Any, *args: Any, **inputs: Any) -> None:
        """Raise AssertionError if `got` is wrong. Replace this where more than one result is right."""
        self.compare(got, self.expected(**inputs))

    def examine(self, answer: Any, *args: Any, **inputs: Any) -> str | None:
        """Slow tests, which run once, after all results were right. Returns what the answer has passed."""
        return None

    def compare(self, got: Any, expected: Any) -> None:
        if not isinstance(expected, tuple):
            require(not isinstance(got, tuple) or len(got) == np.size(expected), "it should return one result")
            check_close(got, expected, self.tolerance if as_array(expected).dtype.kind == "f" else 0)
            return
        require(
            isinstance(got, tuple | list) and len(got) == len(expected), f"it should return {len(expected)} results"
        )
        for number, (mine, theirs) in enumerate(zip(got, expected, strict=True), 1):
            try:
                self.compare(mine, theirs)
            except AssertionError as error:
                raise AssertionError(f"in result {number}, {error}") from None


def require(condition: Any, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)
