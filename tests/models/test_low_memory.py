"""`low_memory` must run each block again with the weights that it first ran with, and keep little meanwhile."""

import copy
import itertools
import platform

import psutil
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.multiprocessing.reductions import StorageWeakRef
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from gpulab.models import MeshGraphNet, message_passing, recompute
from tests.helpers import rand
from tests.models.test_meshgraphnet import by_definition, problem


class NormWithBuffers(nn.LayerNorm):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("gain", torch.ones(width))
        self.register_buffer("power", torch.tensor(1))

    def forward(self, x):
        return super().forward(x) * self.gain**self.power


def two_models(device, **options):
    """A model with buffers, a parametrization and tied weights, and a copy of it that has other values."""
    model, *inputs = problem("random", device, low_memory=True, norm=NormWithBuffers, **options)
    nn.utils.parametrizations.weight_norm(model.blocks[1].node_mlp[2])
    model.blocks[2].edge_mlp[2].weight = model.blocks[0].edge_mlp[2].weight
    other = copy.deepcopy(model)
    for tensor in (*other.parameters(), *other.buffers()):
        tensor.data += 0.2 * torch.randn_like(tensor) if tensor.is_floating_point() else 1
    return model, other, inputs


def gradients(output, tensors):
    return torch.autograd.grad(output.sin().sum(), list(tensors))


OUTER = {
    "alone": lambda run, nodes: run(nodes),
    "checkpointed": lambda run, nodes: checkpoint(run, nodes, use_reentrant=False),
    "reentrant": lambda run, nodes: checkpoint(run, nodes, use_reentrant=True),
}


@pytest.mark.parametrize("outer", OUTER)
def test_lent_weights_get_their_gradients(backend, device, outer):
    model, other, (nodes, *rest) = two_models(device, backend=backend)
    own, lent = model.state_dict(keep_vars=True), dict(other.named_parameters()) | dict(other.named_buffers())
    output = OUTER[outer](lambda nodes: functional_call(model, lent, (nodes, *rest)), nodes)
    output.sin().sum().backward()
    wanted = [nodes, *other.parameters()]
    torch.testing.assert_close(
        [tensor.grad for tensor in wanted], gradients(by_definition(other, nodes, *rest), wanted)
    )
    assert all(tensor is own[name] and tensor.grad is None for name, tensor in model.state_dict(keep_vars=True).items())


def test_lent_weights_under_the_compiler(device, request):
    if device.type == "cuda":
        request.getfixturevalue("real_cuda")
    model, *inputs = problem("random", device, low_memory=True)
    other = MeshGraphNet(4, 3, 2, hidden=8, layers=3).to(device, torch.float64)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    lent = {f"_orig_mod.{name}": weight for name, weight in other.named_parameters()}
    outputs = functional_call(compiled, lent, tuple(inputs)), by_definition(other, *inputs)
    torch.testing.assert_close(*(gradients(output, other.parameters()) for output in outputs))


def test_a_step_of_meta_learning(device):
    """Weights that are no leaves, and a second derivative."""
    results = []
    for low_memory in (True, False):
        model, *inputs = problem("random", device, low_memory=low_memory, backend="fused" if low_memory else "pyg")
        weights = dict(model.named_parameters())
        slopes = torch.autograd.grad(model(*inputs).square().sum(), list(weights.values()), create_graph=True)
        adapted = {name: weights[name] - 0.01 * slope for name, slope in zip(weights, slopes, strict=True)}
        results.append(gradients(functional_call(model, adapted, tuple(inputs)), weights.values()))
    torch.testing.assert_close(*results)


def test_torch_func_takes_buffers_parametrizations_and_tied_weights(device):
    model, other, inputs = two_models(device)

    def loss(weights, buffers):
        return functional_call(model, (weights, buffers), tuple(inputs)).sin().sum()

    slopes = torch.func.grad(loss)(dict(other.named_parameters()), dict(other.named_buffers()))
    torch.testing.assert_close(list(slopes.values()), gradients(by_definition(other, *inputs), other.parameters()))


def test_torch_func_draws_the_same_random_numbers_again(device):
    model, nodes, *rest = problem("random", device, low_memory=True, norm=lambda width: nn.Dropout(0.3))
    torch.manual_seed(1)
    slope = torch.func.grad(lambda nodes: model(nodes, *rest).sin().sum())(nodes)
    torch.manual_seed(1)
    model.low_memory = False
    torch.testing.assert_close(slope, gradients(model(nodes, *rest), [nodes])[0])


@pytest.mark.parametrize("transformed", [False, True])
def test_lent_weights_keep_the_saving(transformed):
    """Counts how many blocks' activations are alive at once, over both passes."""

    def most_alive(low_memory):
        model = MeshGraphNet(4, 3, 2, hidden=8, layers=10, low_memory=low_memory)
        inputs, seen, counts = (rand(20, 4), rand(90, 3), (rand(2, 90) * 20).long()), [], []

        def count(module, arguments, output):
            seen.append(StorageWeakRef(torch.func.debug_unwrap(output).untyped_storage()))
            counts.append(sum(not storage.expired() for storage in seen))

        for block in model.blocks:
            block.edge_mlp[3].register_forward_hook(count)

        def loss(weights):
            return functional_call(model, weights, inputs).sum()

        lent = {name: 2 * weight for name, weight in model.named_parameters()}
        torch.func.grad(loss)(lent) if transformed else loss(lent).backward()
        return max(counts)

    assert most_alive(False) == 10 and most_alive(True) == 1


@pytest.mark.slow
def test_the_published_size_fits_in_7_gb(monkeypatch):
    """Counts the bytes at 200,400 nodes and 1.2 million edges, from a 200th of the rows in every tensor and piece."""
    monkeypatch.setattr(
        message_passing, "PIECE_VALUES", {"low_memory": message_passing.PIECE_VALUES["low_memory"] // 200}
    )
    model = MeshGraphNet(6, 3, 3, low_memory=True)
    inputs = rand(1002, 6), rand(6000, 3), (rand(2, 6000) * 1002).long()
    for weight in model.parameters():  # made before the count, since they do not grow with the mesh
        weight.grad = torch.zeros_like(weight)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        model(*inputs).sum().backward()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    in_use = list(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert 4 * 614e6 < 200 * max(in_use) < 7e9  # one block alone needs four edge tensors


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="about glibc's heap")
def test_a_large_step_gives_the_heaps_free_pages_back(monkeypatch):
    monkeypatch.setattr(recompute, "MAPPED_BYTES", 90 * 8 * 8)  # one edge tensor
    model, *inputs = problem("random", "cpu", low_memory=True)
    model(*inputs).sum().backward()
    kept = [b"x" * 50_000 for _ in range(4000)][::20]  # the holes between these stay resident
    before = psutil.Process().memory_info().rss
    model(*inputs)
    assert before - psutil.Process().memory_info().rss > 0.5 * 50_000 * (4000 - len(kept))


def test_the_published_depth_takes_ten_more_runs_of_a_block():
    model, runs = MeshGraphNet(4, 3, 2, hidden=8, low_memory=True), []
    for block in model.blocks:
        block.register_forward_pre_hook(lambda block, inputs: runs.append(block))
    model(rand(20, 4), rand(90, 3), (rand(2, 90) * 20).long()).sum().backward()
    assert len(runs) == 2 * 15 + 10


@pytest.mark.parametrize("layers", [1, 2, 4, 7, 15])
@pytest.mark.parametrize("transformed", [False, True])
def test_every_depth_has_the_plain_models_gradients(device, monkeypatch, layers, transformed):
    """Dropout in place of the norm shows whether every run of a block draws the same random numbers."""
    monkeypatch.setattr(message_passing, "PIECE_VALUES", dict.fromkeys(message_passing.PIECE_VALUES, 8 * 32))
    inputs = problem("random", device)[1:]
    model = MeshGraphNet(4, 3, 2, hidden=8, layers=layers, norm=lambda width: nn.Dropout(0.3)).to(device, torch.float64)
    weights, results = dict(model.named_parameters()), []

    def loss(weights):
        return functional_call(model, weights, inputs).sin().sum()

    for model.low_memory in (True, False):
        torch.manual_seed(1)
        if transformed:
            results.append(torch.func.grad(loss)(weights))
        else:
            results.append(torch.autograd.grad(loss(weights), [*inputs[:2], *weights.values()]))
    torch.testing.assert_close(*results)


def test_an_input_that_changed_since_the_forward_pass_is_refused():
    model, nodes, *rest = problem("random", "cpu", low_memory=True)
    output = model(nodes := nodes.detach(), *rest)
    nodes += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
