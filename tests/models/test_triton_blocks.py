"""`backend="triton"` against PyG in float64: in Triton's interpreter, in lockstep, and on a GPU if there is one."""

import contextlib
import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpulab.lockstep import lockstep
from gpulab.models import MeshGraphNet
from gpulab.workbook import check_close
from tests.helpers import PRETENDED, assert_same, rand, replayed

pytest.importorskip("triton")

NODES = 37  # like the edges, they fill no tile
GRAPHS = {
    "random": (rand(2, 101) * NODES).long(),
    "repeated edges, loops and lone nodes": torch.tensor([[0, 0, 0, 3, 36], [1, 1, 1, 3, 0]]),
    "a hub": torch.stack([torch.arange(70) % NODES * (torch.arange(70) % 2), torch.full((70,), 20)]),
    "one edge": torch.tensor([[36], [35]]),
    "no edges": torch.zeros(2, 0, dtype=torch.int64),
}
PRECISIONS = {  # the weights' dtype, autocast's, and the tolerance
    "float32": (torch.float32, None, 2e-5),
    "float16": (torch.float16, None, 0.01),
    "bfloat16": (torch.bfloat16, None, 0.06),
    "float16 autocast": (torch.float32, torch.float16, 0.01),
    "bfloat16 autocast": (torch.float32, torch.bfloat16, 0.06),
}
IS_INTERPRETED = PRETENDED or not torch.cuda.is_available()


@pytest.fixture
def place(device):
    """A device whose kernels run outside lockstep."""
    if device.type == "cpu" and not IS_INTERPRETED:
        pytest.skip("needs Triton's interpreter")
    return device


def problem(edge_index, device="cpu", dtype=torch.float32, nodes=NODES, **options):
    """SiLU by default, since a ReLU's slope jumps at a rounding error."""
    options = {"hidden": 32, "layers": 2, "activation": "silu", "backend": "triton"} | options
    model = MeshGraphNet(4, 3, 2, **options)
    for name, parameter in model.named_parameters():
        if ".5." in name:  # a norm starts as ones and zeros, which would hide a mix-up
            parameter.data += 0.3 * torch.randn_like(parameter)
    features = rand(nodes, 4, dtype=dtype, device=device), rand(edge_index.shape[1], 3, dtype=dtype, device=device)
    return model.to(device, dtype), *(tensor.requires_grad_() for tensor in features), edge_index.to(device)


def results(model, nodes, edges, edge_index, autocast=None, run=lambda model: model):
    with torch.autocast(nodes.device.type, autocast, enabled=autocast is not None):
        output = run(model)(nodes, edges, edge_index)
    return [output, *torch.autograd.grad(output.double().sin().sum(), [nodes, edges, *model.parameters()])]


def check_against_pyg(model, nodes, edges, edge_index, tolerance=2e-5, **options):
    reference = copy.deepcopy(model).double()
    reference.backend = "pyg"
    expected = results(reference, nodes.double(), edges.double(), edge_index)
    for got, right in zip(results(model, nodes, edges, edge_index, **options), expected, strict=True):
        check_close(got, right, tolerance)


@pytest.mark.parametrize("activation, aggregation", [("relu", "sum"), ("silu", "mean")])
@pytest.mark.parametrize("graph", GRAPHS)
def test_outputs_and_every_gradient_are_pygs(place, graph, activation, aggregation):
    check_against_pyg(*problem(GRAPHS[graph], place, activation=activation, aggregation=aggregation))


@pytest.mark.parametrize("hidden", [32, 64, 128])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_width_and_precision(place, precision, hidden):
    dtype, autocast, tolerance = PRECISIONS[precision]
    if "bfloat16" in precision and IS_INTERPRETED:
        pytest.skip("the interpreter has no bfloat16, so lockstep tests it")
    inputs = problem(GRAPHS["random"], place, dtype, hidden=hidden, layers=1)
    check_against_pyg(*inputs, tolerance, autocast=autocast)
