"""The job that every rung of lesson 11 does: its inputs, its right answer, and what torch does around a kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from gpulab.models.triton_blocks import sort_edges
from gpulab.models.triton_blocks.ops import SortedEdges
from gpulab.workbook.data.geometry import cylinder_mesh
from gpulab.workbook.measure.machine import Device

EPS = 1e-5
KINK = 0.01  # float16 moves a hidden value by far less than this


class Job(NamedTuple):
    """`weights` are the three layers', and then the first layer's for the source and for the destination. `vectors`
    are the three biases, and the norm's weight and bias. `upstream` holds the gradients of the two results."""

    e: Tensor
    x: Tensor
    weights: Any  # a tensor, or its parts
    vectors: Any
    graph: SortedEdges
    upstream: tuple[Tensor, Tensor]

    def to(self, device: Device) -> "Job":
        e, x, weights, vectors = (tensor.detach().to(device).requires_grad_() for tensor in self[:4])
        graph = SortedEdges(*(tensor.to(device) for tensor in self.graph))
        return Job(e, x, weights, vectors, graph, (self.upstream[0].to(device), self.upstream[1].to(device)))


Update = Callable[[Job], tuple[Tensor, Tensor]]  # gives the new `e`, and its sum by destination
Forward = Callable[[Job], tuple[Tensor, Sequence[Tensor]]]  # gives the new `e`, and what it keeps
Backward = Callable[[Job, Sequence[Tensor], Tensor], tuple[Tensor, ...]]  # gives the four inputs' gradients


def random_job(nodes: int, width: int) -> Job:
    """In float16, on a mesh whose edges are sorted by destination."""
    mesh = cylinder_mesh(nodes)
    _, graph = sort_edges(mesh.edge_index, len(mesh.points))
    e, de = torch.randn(2, len(graph.source), width, dtype=torch.float16)
    x, dx = torch.randn(2, len(mesh.points), width, dtype=torch.float16)
    weights, vectors = torch.randn(5, width, width) / width**0.5, torch.randn(5, width)
    return Job(e.clone(), x.clone(), weights.half(), vectors.half(), graph, (de, dx)).to("cpu")


def layers_in_float64(job: Job, e: Tensor, x: Tensor, weights: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
    """Each layer's result before its ReLU, as the model defines it: with the rows joined, and nothing projected."""
    joined = torch.cat([e, x[job.graph.source], x[job.graph.destination]], 1)
    first = linear(joined, torch.cat([weights[0], weights[3], weights[4]], 1), vectors[0])
    second = linear(first.relu(), weights[1], vectors[1])
    return first, second, linear(second.relu(), weights[2], vectors[2])


@torch.no_grad()
def away_from_kinks(job: Job) -> Job:
    """Draw an edge's row again while any of its hidden values is near zero, where rounding could flip ReLU's slope."""
    e, others = job.e.clone(), [tensor.double() for tensor in job[1:4]]
    doubtful = torch.arange(len(e))
    while len(doubtful):
        e[doubtful] = torch.randn_like(e[doubtful])
        graph = job.graph._replace(source=job.graph.source[doubtful], destination=job.graph.destination[doubtful])
        first, second, _ = layers_in_float64(job._replace(graph=graph), e[doubtful].double(), *others)
        doubtful = doubtful[torch.minimum(first.abs(), second.abs()).amin(1) < KINK]
    return job._replace(e=e.requires_grad_())


def in_float64(job: Job) -> list[Tensor]:
    """What `both_passes` should give."""
    e, x, weights, vectors = inputs = [tensor.detach().double().requires_grad_() for tensor in job[:4]]
    z = layers_in_float64(job, e, x, weights, vectors)[2]
    results = with_sum(job, e + layer_norm(z, z.shape[1:], vectors[3], vectors[4], EPS))
    return [*results, *torch.autograd.grad(results, inputs, [grad.double() for grad in job.upstream])]


def gradients(results: Sequence[Tensor], job: Job) -> tuple[Tensor, ...]:
    """Those of `e`, `x`, `weights` and `vectors`."""
    return torch.autograd.grad(results, job[:4], job.upstream)


def both_passes(update: Update, job: Job) -> list[Tensor]:
    results = update(job)
    return [*results, *gradients(results, job)]


def with_sum(job: Job, e: Tensor) -> tuple[Tensor, Tensor]:
    return e, e.new_zeros(job.x.shape).index_add_(0, job.graph.destination, e)


def by_autograd(forward: Forward) -> Update:
    def update(job: Job) -> tuple[Tensor, Tensor]:
        # Autograd would give each `weights[i]` a gradient as large as all of `weights`.
        parts = job._replace(weights=job.weights.unbind(), vectors=job.vectors.unbind())
        return with_sum(job, forward(parts)[0])

    return update


def backward_in_torch(job: Job, kept: Sequence[Tensor], dy: Tensor) -> tuple[Tensor, ...]:
    """The ops that autograd runs for the lesson's version in torch."""
    first, second, z, means, scales = kept
    norm = z.shape[1:], job.vectors[3], job.vectors[4]
    dtype = torch.native_layer_norm(z[:1], *norm, EPS)[1].dtype  # a CPU's statistics are float16, and a GPU's float32
    dz, *dnorm = torch.ops.aten.native_layer_norm_backward(
        dy, z, norm[0], means.to(dtype), scales.to(dtype), *norm[1:], [True, True, True]
    )
    dsecond = torch.ops.aten.threshold_backward(dz @ job.weights[2], second, 0)  # back through a ReLU
    dfirst = torch.ops.aten.threshold_backward(dsecond @ job.weights[1], first, 0)
    dweights = [dfirst.T @ job.e, dsecond.T @ first, dz.T @ second]
    dvectors = [dfirst.sum(0), dsecond.sum(0), dz.sum(0), *dnorm]
    dx, dprojections = back_to_the_nodes(job, dfirst)
    return dy + dfirst @ job.weights[0], dx, torch.stack(dweights + dprojections), torch.stack(dvectors)


def back_to_the_nodes(job: Job, dfirst: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The gradients of `x` and of the two weights that project it. A gather's gradient is a scatter."""
    as_source = torch.zeros_like(job.x).index_add_(0, job.graph.source, dfirst)
    as_destination = torch.zeros_like(job.x).index_add_(0, job.graph.destination, dfirst)
    dx = as_source @ job.weights[3] + as_destination @ job.weights[4]
    return dx, [as_source.T @ job.x, as_destination.T @ job.x]


def trainable(forward: Forward, backward: Backward = backward_in_torch) -> Update:
    """Join two passes, as lesson 5 does. The sum by destination stays in torch."""

    class Passes(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, job: Job, *inputs: Tensor) -> Tensor:
            e, kept = forward(job)
            ctx.job = job
            ctx.save_for_backward(*inputs, *kept)
            return e

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
            return None, *backward(ctx.job, ctx.saved_tensors[4:], dy.contiguous())

    return lambda job: with_sum(job, Passes.apply(job, *job[:4]))
