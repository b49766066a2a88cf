"""Keep only the inputs of a step, and run it again in the backward pass, with the weights that it first ran with.

`torch.func.functional_call` lends a module other weights, and has taken them back by the time of the backward pass.
"""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

from gpulab.layers.torch_internals import in_forward_mode, in_func_transform, weight_tables
from gpulab.models.message_passing import Graph
from gpulab.models.tracing import as_in_the_forward_pass, is_traced

Tensors = Sequence[torch.Tensor]
Step = Callable[..., Tensors]
Slot = tuple[dict[str, torch.Tensor], str]  # where a module keeps a parameter or a buffer
MAPPED_BYTES = 2**25  # glibc never grows its heap for a block of this size, but maps fresh pages


@contextlib.contextmanager
def holding(slots: list[Slot], weights: Tensors) -> Iterator[None]:
    replaced = []
    for (table, name), weight in zip(slots, weights, strict=True):
        if table[name] is not weight:
            replaced.append((table, name, table[name]))
            table[name] = weight
    try:
        yield
    finally:
        for table, name, own in replaced:
            table[name] = own


def trim_heap(inputs: Tensors) -> None:
    """Large tensors that land in holes of the C heap stay resident once freed: 0.6 GB of them at 1.2 million edges."""
    if is_traced() or sys.platform != "linux":
        return
    if any(tensor.is_cpu and tensor.nbytes >= MAPPED_BYTES for tensor in inputs):
        with contextlib.suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)


def recomputed(module: nn.Module, step: Step, graph: Graph, *inputs: torch.Tensor) -> Tensors:
    """`step(graph, *inputs)`, which uses the weights of `module`."""
    if in_forward_mode():  # torch cannot nest it through a custom function, and returns zeros
        return step(graph, *inputs)
    tables = [table for part in module.modules() for table in weight_tables(part)]
    slots = [(table, name) for table in tables for name in table if table[name] is not None]
    weights = [table[name] for table, name in slots]

    def with_first_weights(*inputs: torch.Tensor) -> Tensors:
        trim_heap(inputs)
        with holding(slots, weights), as_in_the_forward_pass(module, *inputs):
            return step(graph, *inputs)

    def from_arguments(edge_index: torch.Tensor, *tensors: torch.Tensor) -> Tensors:
        with holding(slots, tensors[: len(slots)]):
            return tuple(step(graph.rebuilt(edge_index), *tensors[len(slots) :]))

    if in_func_transform():
        again = as_it_runs_now(from_arguments, inputs[0])
        return Recomputed.apply(from_arguments, again, graph.edge_index, *weights, *inputs)
    # Tensors are passed one by one, so that checkpointing frees them as the backward pass goes.
    return checkpoint(with_first_weights, *inputs, use_reentrant=False)


def in_groups(steps: list[Step]) -> list[list[Step]]:
    """Groups to recompute as a whole, and then step by step: 15 steps become groups of 5, 4, 3, 2 and 1.

    The backward pass of a group holds the inputs of its own steps and of the groups before it. So each group
    can be one step longer than the next, and about sqrt(2 n) inputs are alive in place of n. At 1.2 million edges
    on a CPU, keeping most inputs saved a seventh of the time, but raised the peak from 6.9 GB to 12.6 GB (measured).
    """
    if torch.compiler.is_compiling():  # it recomputes nothing twice, so would hold a group's activations all at once
        leading = max(1, len(steps) // 5)
        return [steps[:leading]] + [[step] for step in steps[leading:]]
    groups: list[list[Step]] = []
    while steps:
        length = len(groups) + 1
        groups.insert(0, steps[-length:])
        steps = steps[:-length]
    return groups


def in_turn(steps: list[Step], graph: Graph, *state: torch.Tensor) -> Tensors:
    for step in steps:
        state = tuple(step(graph, *state))
    return state


def as_it_runs_now(step: Step, x: torch.Tensor) -> Step:
    """`step` under the present autocast, and with the present random numbers."""
    kind = x.device.type
    autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
    cpu_state, (devices, states) = torch.get_rng_state(), get_device_states(x)

    def again(*tensors: torch.Tensor) -> Tensors:
        with torch.random.fork_rng(devices), autocast():
            torch.set_rng_state(cpu_state)
            set_device_states(devices, states)
            return step(*tensors)

    return again


def in_place_of_floats(tensors: Tensors, floats: Tensors, others: Sequence[Any]) -> list[Any]:
    rest = iter(floats)
    return [next(rest) if tensor.is_floating_point() else other for tensor, other in zip(tensors, others, strict=True)]


def pull_back(step: Step, count: int, *tensors: torch.Tensor) -> Tensors:
    """The gradients of the floats among `count` inputs, which are followed by the gradients of the outputs."""
    inputs, grads = tensors[:count], tensors[count:]

    def of_floats(*floats: torch.Tensor) -> Tensors:
        return step(*in_place_of_floats(inputs, floats, inputs))

    backward = torch.func.vjp(of_floats, *[tensor for tensor in inputs if tensor.is_floating_point()])[1]
    return backward(grads)


class Recomputed(torch.autograd.Function):
    """Checkpointing for `torch.func`, which refuses torch's own. Every tensor that a step uses must be an argument."""

    generate_vmap_rule = True

    @staticmethod
    def forward(step: Step, again: Step, *inputs: torch.Tensor) -> Tensors:
        return step(*inputs)

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], outputs: Tensors) -> None:
        ctx.again = arguments[1]
        ctx.save_for_backward(*arguments[2:])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = ctx.saved_tensors
        # `torch.func` records the backward pass too, which would keep all that is recomputed.
        backward_step = partial(pull_back, ctx.again, len(inputs))
        results = Recomputed.apply(backward_step, backward_step, *inputs, *grads)
        return None, None, *in_place_of_floats(inputs, results, [None] * len(inputs))
