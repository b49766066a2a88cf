"""The exercises of lesson 9: the electric potential's kernels, and its custom op."""

from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist

from gpulab.lockstep import Counts
from gpulab.workbook.lessons.exercises.budgets import Limit, Limits
from gpulab.workbook.lessons.exercises.custom_ops import check_op
from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, Slips
from gpulab.workbook.lessons.exercises.kernel_exercise import KernelExercise

Array = np.ndarray
SIZES = (1, 2, 3, 7, 33, 1100)
FEW = 6  # terms in each sum of the largest input, whose job is to need many threads
TOLERANCE = 1e-11  # float32 anywhere in the sum misses this


def terms_for(results: int) -> int:
    """Never as many as the results, and at times more, at times fewer, so that mixing them up shows."""
    if results == SIZES[-1]:
        return FEW
    return results + 1 if results < 3 else 2 * results // 3


def charges_and_probes(draw: Draw, probes: int, atoms: int) -> Inputs:
    """float32 holds none of these values exactly. The distances range from none to beyond any cutoff."""
    spread = draw.choice(0.5, 2, 30)
    at_probes, at_atoms = spread * draw.normal(probes, 3), spread * draw.normal(atoms, 3)
    if probes == 2:
        at_probes[0] = at_atoms[0]
    return {"probes": at_probes, "atoms": at_atoms, "charges": draw.normal(atoms), "softening": draw.number(0.1, 0.9)}


def potential_by_scipy(probes: Array, atoms: Array, charges: Array, softening: float) -> Array:
    return (1 / np.hypot(cdist(probes, atoms), softening)) @ charges


def gradients_by_autograd(
    grad: Array, probes: Array, atoms: Array, charges: Array, softening: float
) -> tuple[Array, ...]:
    x, y, q = leaves = [torch.tensor(values, requires_grad=True) for values in (probes, atoms, charges)]
    potential = ((x[:, None] - y).square().sum(2) + softening**2).rsqrt() @ q
    return tuple(gradient.numpy() for gradient in torch.autograd.grad(potential, leaves, torch.tensor(grad)))


class SumOverPairs(KernelExercise):
    sizes, tolerance = SIZES, TOLERANCE
    cause_of_nan = "or a division by the plain distance, which is zero for a probe on an atom. Divide only by s"
    values_per_thread = 1

    def threads_wanted(self, **inputs: Any) -> int:
        return len(inputs["probes"])

    def budget(self, work: Counts, **inputs: Any) -> Limits:
        values = self.values_per_thread * self.threads_wanted(**inputs)
        own_sum = "Give each result one thread, which sums in a variable and stores once."
        yield Limit("atomics", work.atomics, f"{own_sum} `a[i] += x` is an atomic.", at_most=0)
        yield Limit("store requests for every 32 values", 32 * work.store_requests / values, own_sum, at_most=1.5)
        yield Limit("active lanes, in percent", 100 * work.active_lanes, "Give each result one thread.", at_least=80)


class PotentialForward(SumOverPairs):
    expected = staticmethod(potential_by_scipy)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return charges_and_probes(draw, size, terms_for(size))

    def slips(self, probes: Array, atoms: Array, charges: Array, softening: float) -> Slips:
        distances = cdist(probes, atoms)
        yield "The softening is not squared.", potential_by_scipy(probes, atoms, charges, softening**0.5)
        yield "The softening is left out.", potential_by_scipy(probes, atoms, charges, 0)
        yield "The softening belongs under the root.", (1 / (distances + softening)) @ charges
        yield "The square root is missing.", (1 / (distances**2 + softening**2)) @ charges
        yield (
            "Only the last atom counts: add to the sum.",
            potential_by_scipy(probes, atoms[-1:], charges[-1:], softening),
        )


class Gradient(SumOverPairs):
    def slips(self, **inputs: Any) -> Slips:
        def with_other(name: str, value: Any) -> Any:
            return self.expected(**inputs | {name: value})

        yield "`grad` is left out: the chain rule multiplies by it.", with_other("grad", np.ones_like(inputs["grad"]))
        yield "The charge is left out.", with_other("charges", np.ones_like(inputs["charges"]))
        yield "The softening is not squared.", with_other("softening", inputs["softening"] ** 0.5)
        yield "The sign of the positions' gradient is wrong.", with_other("charges", -inputs["charges"])


class ProbeGradient(Gradient):
    values_per_thread = 3

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"grad": draw.normal(size), **charges_and_probes(draw, size, terms_for(size))}

    def expected(self, **inputs: Any) -> Array:
        return gradients_by_autograd(**inputs)[0]

    def slips(self, **inputs: Any) -> Slips:
        yield from super().slips(**inputs)
        offsets = inputs["probes"][:, None] - inputs["atoms"]
        squared = np.square(offsets).sum(2) + inputs["softening"] ** 2
        weights = np.outer(inputs["grad"], inputs["charges"]) / squared
        yield (
            "It divides by s squared. The derivative of s itself brings a third s.",
            -(weights[..., None] * offsets).sum(1),
        )


class AtomGradients(Gradient):
    values_per_thread = 4

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"grad": draw.normal(terms_for(size)), **charges_and_probes(draw, terms_for(size), size)}

    def threads_wanted(self, **inputs: Any) -> int:
        return len(inputs["atoms"])

    def expected(self, **inputs: Any) -> tuple[Array, ...]:
        return gradients_by_autograd(**inputs)[1:]

    def slips(self, **inputs: Any) -> Slips:
        yield from super().slips(**inputs)
        for_atoms, for_charges = self.expected(**inputs)
        yield "The two results are swapped.", (for_charges, for_atoms)
        yield (
            "A term's derivative by its charge no longer holds the charge.",
            (for_atoms, for_charges * inputs["charges"]),
        )


class Potential(Exercise):
    sizes, tolerance = (1, 2, 3, 7), TOLERANCE  # 7 probes, 4 atoms: the compiler would take equal sizes for one
    expected = staticmethod(potential_by_scipy)

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return charges_and_probes(draw, size, terms_for(size))

    def examine(self, answer: Any, **inputs: Any) -> str:
        softening = inputs.pop("softening")
        check_op(answer, inputs, softening)
        return "passes gradcheck, opcheck and torch.compile"
