"""Transforms inside transforms, and models that were changed by hand."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacrev, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from gpulab import LayerNorm, neighbor_list
from gpulab.models import MeshGraphNet, SchNet, schnet
from gpulab.workbook import check_close
from tests.helpers import rand

EDGES, EDGE_INDEX, NUMBERS = rand(40, 2).double(), (9 * rand(2, 40)).long(), torch.arange(9)


@pytest.mark.parametrize("name", ["fused", "pyg", "low_memory", "SchNet"])
def test_vmap_over_the_backward_pass_of_a_checkpoint(name, monkeypatch):
    monkeypatch.setattr(schnet, "PIECE_PAIRS", 16)
    if name == "SchNet":
        model, x = SchNet(8, 1, 4, 2.0).double(), rand(9, 3).double().requires_grad_()
        inputs = NUMBERS, x
    else:
        options = {"low_memory": True} if name == "low_memory" else {"backend": name}
        model, x = MeshGraphNet(3, 2, 2, hidden=8, layers=2, **options).double(), rand(9, 3).double().requires_grad_()
        inputs = x, EDGES, EDGE_INDEX
    y = (model(*inputs) if name == "low_memory" else checkpoint(model, *inputs, use_reentrant=False)).flatten()
    rows = vmap(lambda seed: torch.autograd.grad(y, x, seed, retain_graph=True)[0])(torch.eye(len(y)).double())
    one_by_one = [torch.autograd.grad(value, x, retain_graph=True)[0] for value in y]
    torch.testing.assert_close(rows, torch.stack(one_by_one))


@pytest.mark.parametrize(
    "derivative",
    [lambda f: jacrev(jacrev(f, 1), 0), lambda f: grad(lambda *inputs: vmap(grad(f, 1), (0, None))(*inputs).sum())],
    ids=["jacrev twice", "gradients for each sample"],
)
def test_layer_norms_mixed_second_derivative_under_vmap(derivative):
    def ours(x, weight):
        return functional_call(layer, {"weight": weight}, x).sin().sum()

    def formula(x, weight):
        centered = x - x.mean(-1, keepdim=True)
        return (weight * centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt()).sin().sum()

    layer, inputs = LayerNorm(4).double(), (rand(3, 4).double(), rand(4, seed=1).double())
    torch.testing.assert_close(derivative(ours)(*inputs), derivative(formula)(*inputs))


@pytest.mark.parametrize("record", [lambda m, x: torch.export.export(m, (x,)).module(), lambda m, x: make_fx(m)(x)])
def test_a_half_layer_norm_that_was_recorded_without_gradients_can_be_trained(record):
    layer, x = LayerNorm(8, dtype=torch.bfloat16), rand(100_000, 8, dtype=torch.bfloat16)
    with torch.no_grad():
        recorded = record(layer, x)
    recorded(x).float().sum().backward()
    check_close(layer.bias.grad, torch.full((8,), 100_000.0), 0.01)


def test_a_bias_of_another_dtype():
    layer, x = LayerNorm(4), rand(3, 4)
    layer.bias.data = rand(4).double()
    check_close(layer(x), nn.functional.layer_norm(x.double(), (4,)) + layer.bias, 1e-5)


@pytest.mark.parametrize("change", [lambda index: index + 1, lambda index: index + torch.tensor([[0], [100]])])
def test_schnet_does_not_take_a_wrong_index_for_padding(change):
    def neighbors(positions, cell, batch):
        pairs = neighbor_list(positions, 2.0)
        return SimpleNamespace(edge_index=change(pairs.edge_index), distances=pairs.distances, num_pairs=None)

    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        SchNet(8, 1, 4, 2.0, neighbors)(NUMBERS, rand(9, 3))


def test_a_users_search_gets_the_positions_as_they_were_given():
    def neighbors(positions, cell, batch):
        return neighbor_list(positions @ torch.eye(3, dtype=torch.bfloat16), 2.0)

    model, positions = SchNet(8, 1, 4, 2.0, neighbors), rand(9, 3).bfloat16()
    expected = SchNet(8, 1, 4, 2.0).double()
    expected.load_state_dict(model.bfloat16().state_dict())
    check_close(model(NUMBERS, positions), expected(NUMBERS, positions.double()), 0.05)


def test_a_float16_hub_with_buffers_and_a_compiled_part():
    model = MeshGraphNet(3, 2, 2, hidden=8, layers=1, norm=nn.BatchNorm1d).eval()
    inputs = rand(9, 3).half(), rand(200, 2).half(), torch.stack([torch.arange(200) % 9, torch.zeros(200).long()])
    expected = copy.deepcopy(model).double()(inputs[0].double(), inputs[1].double(), inputs[2])
    model.half().blocks[0].node_mlp.compile(backend="eager")
    check_close(model(*inputs), expected, 0.02)
