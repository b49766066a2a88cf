"""The exercises of lesson 9: the electric potential's kernels, and its custom op."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import cdist

from gpulab.workbook.lessons.exercises.exercise import Draw, Exercise, Inputs, KernelExercise, Limit, Slips, require
from gpulab.workbook.lockstep.counts import Counts
from gpulab.workbook.lockstep.run import lockstep, obstacle
from gpulab.workbook.measure.checks import check_close

Array = np.ndarray
SIZES = (1, 2, 3, 5, 96)
TOLERANCE = 1e-11  # float32 anywhere in the sum misses this


def charges_and_probes(draw: Draw, size: int) -> Inputs:
    """Never as many atoms as probes, and at times more, at times fewer, so that mixing them up shows."""
    atoms = size + 1 if size < 3 else 2 * size // 3
    return {
        "probes": draw.whole(-2, 3, size, 3).double(),
        "atoms": draw.whole(-2, 3, atoms, 3).double(),
        "charges": draw.normal(atoms),
        "softening": draw.choice(0.3, 0.7),
    }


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

    def budget(self, work: Counts, **inputs: Any) -> Iterator[Limit]:
        own_sum = "Give each result one thread, which sums in a variable and stores once. `a[i] += x` is an atomic."
        yield Limit("atomics", work.atomics, own_sum, at_most=0)
        yield Limit("store requests", work.store_requests, own_sum, at_most=12)
        yield Limit("share of active lanes", work.active_lanes, "Launch a thread for each result.", at_least=0.8)


class PotentialForward(SumOverPairs):
    name = "potential_forward"

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return charges_and_probes(draw, size)

    def expected(self, **inputs: Any) -> Array:
        return potential_by_scipy(**inputs)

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
        rounded = float(np.float32(softening))
        yield (
            "The softening is declared as `float`, which has 32 bits.",
            potential_by_scipy(probes, atoms, charges, rounded),
        )


class Gradient(SumOverPairs):
    def inputs(self, draw: Draw, size: int) -> Inputs:
        return {"grad": draw.normal(size), **charges_and_probes(draw, size)}

    def slips(self, **inputs: Any) -> Slips:
        def with_other(name: str, value: Any) -> Any:
            return self.expected(**inputs | {name: value})

        yield "`grad` is left out: the chain rule multiplies by it.", with_other("grad", np.ones_like(inputs["grad"]))
        yield "The charge is left out.", with_other("charges", np.ones_like(inputs["charges"]))
        yield "The softening is not squared.", with_other("softening", inputs["softening"] ** 0.5)
        yield "The sign of the positions' gradient is wrong.", with_other("charges", -inputs["charges"])


class ProbeGradient(Gradient):
    name = "probe_gradient"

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
    name = "atom_gradients"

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


@contextlib.contextmanager
def passing(test: str, advice: str) -> Iterator[None]:
    """torch's own reports run to pages, so keep the first lines of the cause."""
    try:
        yield
    except NotImplementedError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().splitlines()[:3]
        raise AssertionError(
            "\n".join([f"potential fails {test}:", *(f"    {line[:200]}" for line in cause), advice])
        ) from None


class Potential(Exercise):
    name = "potential"
    sizes, tolerance = SIZES[:-1], TOLERANCE

    def inputs(self, draw: Draw, size: int) -> Inputs:
        return charges_and_probes(draw, size)

    def expected(self, **inputs: Any) -> Array:
        return potential_by_scipy(**inputs)

    def examine(self, answer: Any, **inputs: Any) -> str:
        is_op = isinstance(answer, torch.library.CustomOpDef)
        require(is_op, "potential is a plain function. Make it an op with `torch.library.custom_op`.")
        *tensors, softening = inputs.values()
        arguments = (*(tensor.requires_grad_() for tensor in tensors), softening)
        with passing(
            "gradcheck",
            "`register_autograd` needs a function that returns a gradient for each argument, in "
            "their order, and None for `softening`.",
        ):
            torch.autograd.gradcheck(answer, arguments)
        with passing(
            "opcheck",
            "Every op needs a fake with its results' shapes, taken from `.shape`. "
            "The backward pass may reach a kernel only through an op.",
        ):
            torch.library.opcheck(answer, arguments)

        def loss(*arguments: Any) -> torch.Tensor:
            return answer(*arguments).sum()

        with passing("torch.compile", "Both passes must be recorded as one graph, with fake tensors."):
            torch._dynamo.reset_code(loss.__code__)  # or it refuses after a few attempts at the exercise
            compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
            gradients = torch.autograd.grad(compiled(*arguments), tensors)
            values = [tensor.detach().cpu().numpy() for tensor in tensors]
            expected = gradients_by_autograd(np.ones(len(values[0])), values[0], values[1], values[2], softening)
            for got, right in zip(gradients, expected, strict=True):
                check_close(got, right, TOLERANCE)
        if not obstacle():
            require_kernels(answer, [tensor.detach().cpu().requires_grad_() for tensor in tensors], softening)
        return "passes gradcheck, opcheck and torch.compile"


def require_kernels(op: Any, tensors: list[torch.Tensor], softening: float) -> None:
    with lockstep() as forward:
        total = op(*tensors, softening).sum()
    with lockstep() as backward:
        total.backward()
    for name, run in ("forward", forward), ("backward", backward):
        require(run.total.launches, f"potential breaks a rule: its {name} pass launches no kernel.")
