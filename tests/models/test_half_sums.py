"""MeshGraphNet's long sums in half precision, against plain torch in float64."""

import copy
import re
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpulab.models import MeshGraphNet
from gpulab.workbook import check_close
from tests.helpers import rand

TOLERANCE = {torch.bfloat16: 0.06, torch.float16: 0.01}
EDGES = 100_000
every_precision = pytest.mark.parametrize(
    "dtype, autocast", [(dtype, on) for dtype in TOLERANCE for on in (False, True)]
)


def in_plain_torch(model, nodes, edges, edge_index):
    source, destination = edge_index
    x, e = model.node_encoder(nodes), model.edge_encoder(edges)
    for block in model.blocks:
        e = e + block.edge_mlp(torch.cat([e, x[source], x[destination]], 1))
        incoming = torch.zeros_like(x).index_add(0, destination, e)
        if block.aggregation == "mean":
            incoming = incoming / destination.bincount(minlength=len(x)).clamp(min=1)[:, None]
        x = x + block.node_mlp(torch.cat([incoming, x], 1))
    return model.decoder(x)


def check_model(edge_index, dtype, autocast, loss_scale, run=lambda model: model, hidden=8, **options):
    """SiLU, since a ReLU's slope jumps at a rounding error. `loss_scale` is what a `GradScaler` would find."""
    stored, device = torch.float32 if autocast else dtype, edge_index.device
    model = MeshGraphNet(2, 2, 2, hidden=hidden, layers=1, activation="silu", **options).to(device, stored)
    nodes, edges = (rand(rows, 2, device=device, dtype=stored) for rows in (edge_index.max() + 1, edge_index.shape[1]))
    with torch.autocast(device.type, dtype, enabled=autocast):
        output = run(model)(nodes.requires_grad_(), edges, edge_index)
    reference, nodes64 = copy.deepcopy(model).double(), nodes.double()
    expected = in_plain_torch(reference, nodes64, edges.double(), edge_index)
    assert output.dtype == dtype
    check_close(output, expected, TOLERANCE[dtype])
    grads = torch.autograd.grad(loss_scale * output.float().sum(), [nodes, *model.parameters()])
    expected_grads = torch.autograd.grad(loss_scale * expected.sum(), [nodes64, *reference.parameters()])
    for grad, expected_grad in zip(grads, expected_grads, strict=True):
        check_close(grad, expected_grad, 3 * TOLERANCE[dtype])


def star(device):
    """Every edge ends in node 0."""
    return torch.stack([torch.arange(EDGES, device=device) % 4, torch.zeros(EDGES, dtype=torch.int64, device=device)])


@every_precision
@pytest.mark.parametrize("aggregation", ["sum", "mean"])
@pytest.mark.slow
def test_many_edges_into_one_node(backend, device, dtype, autocast, aggregation):
    check_model(star(device), dtype, autocast, 1024, backend=backend, aggregation=aggregation)


@every_precision
def test_many_edges_out_of_one_node(backend, device, dtype, autocast):
    """The sum is in the backward pass: that of the gather, and that of a weight over the pieces."""
    edge_index = torch.stack([torch.zeros(20_000, dtype=torch.int64), torch.arange(20_000)]).to(device)
    check_model(edge_index, dtype, autocast, 0.25, backend=backend)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("low_memory", [False, True])
def test_the_compiler_cannot_see_the_degrees_and_is_right_anyway(device, autocast, low_memory):
    def compiled(model):
        # torch 2.10 cannot trace the widening of half-precision weights inside a recomputed block.
        one_graph = torch.__version__ >= "2.11" or autocast or not low_memory
        return torch.compile(model, fullgraph=one_graph, backend="aot_eager")

    # A norm over only 8 values can magnify the rounding of float16 products tenfold.
    check_model(star(device), torch.float16, autocast, 1024, compiled, hidden=32, low_memory=low_memory)


def test_a_mesh_keeps_its_sums_in_half_precision(device):
    model = MeshGraphNet(2, 2, 2, hidden=8, layers=1).to(device, torch.bfloat16)
    for edges, crowded in ((16, False), (17, True)):
        model(*(rand(rows, 2, device=device, dtype=torch.bfloat16) for rows in (4, edges)), star(device)[:, :edges])
        assert model._last_graph[2].crowded == crowded


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, op, types, args=(), options=None):
        if re.fullmatch("(add)?mm_?", op.overloadpacket.__name__):
            self.dtypes.add(args[0].dtype)
        return op(*args, **(options or {}))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_trace_in_float16_has_no_product_in_float32(autocast):
    stored = torch.float32 if autocast else torch.float16
    model = MeshGraphNet(2, 2, 2, hidden=8, layers=1).to(stored)
    inputs = rand(4, 2, dtype=stored), rand(9, 2, dtype=stored), star("cpu")[:, :9]
    with mock.patch("torch.compiler.is_compiling", lambda: True), Products() as products:
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            output = model(*inputs)
        output.sum().backward()
    assert products.dtypes == {torch.float16}


@pytest.mark.parametrize("part", ["node_mlp", "node_mlp.2"])
@pytest.mark.slow
def test_a_hook_on_the_node_mlp_still_runs(part):
    def hooked(model):
        model.blocks[0].get_submodule(part).register_forward_hook(lambda module, inputs, output: -output)
        return model

    with mock.patch("torch.compiler.is_compiling", lambda: True):
        check_model(star("cpu"), torch.float16, True, 1024, hooked, hidden=32)
