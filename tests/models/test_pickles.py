"""Whole modules that `torch.save` stored still load and run. A pickle names each class and function by its file.

Each file was written by the code of its time. Version 2 added the neighbor list's skin, and version 3 its other options
and a block's `aggregation`.
"""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

from gpulab import LayerNorm, NeighborList, neighbor_list, replace_layer_norms
from gpulab.models import MeshGraphNet, SchNet
from tests.helpers import rand
from tests.models.test_meshgraphnet import by_definition
from tests.models.test_schnet import with_scipy


class OwnNorm(nn.LayerNorm):
    """The files name it."""


def path_of(version):
    return Path(__file__).with_name(f"modules_v{version}.pt")


@pytest.fixture(params=[1, 2, 3])
def stored(request):
    return torch.load(path_of(request.param), weights_only=False)


def test_layer_norms(stored):
    norms, x = stored["norms"], rand(5, 3)
    assert [(isinstance(norm, LayerNorm), norm.backend) for norm in norms] == [(True, "torch")] * 3
    assert isinstance(norms[2], OwnNorm)
    for norm, eps in zip(norms, (0.5, 0.25, 0.125), strict=True):
        expected = torch.layer_norm(x.double(), (3,), norm.weight.double(), norm.bias.double(), eps)
        torch.testing.assert_close(norm(x), expected.float())


def test_meshgraphnet(stored):
    model = stored["mesh"].double()
    inputs = rand(9, 4).double().requires_grad_(), rand(30, 3).double(), (9 * rand(2, 30)).long()
    assert isinstance(model, MeshGraphNet) and model.low_memory
    outputs = model(*inputs), by_definition(model, *inputs)
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), inputs[0])) for y in outputs])


def test_schnet(stored):
    model, inputs = stored["atoms"].double(), (torch.arange(12), 4 * rand(12, 3).double())
    assert isinstance(model, SchNet) and isinstance(model.neighbors, NeighborList)
    reference = copy.deepcopy(model)
    reference.neighbors = with_scipy
    torch.testing.assert_close(model(*inputs), reference(*inputs))
    model.neighbors = stored["search"]
    torch.testing.assert_close(model(*inputs), reference(*inputs))


def test_a_new_pickle_uses_the_same_names():
    """So a list of safe globals, which `torch.load` matches by name, serves old files and new ones."""

    def names(file):
        return {name for name in torch.serialization.get_unsafe_globals_in_checkpoint(file) if "gpulab" in name}

    modules = replace_layer_norms(OwnNorm(3)), MeshGraphNet(1, 1, 1, layers=1), SchNet(layers=1), neighbor_list
    torch.save(modules, file := io.BytesIO())
    assert names(io.BytesIO(file.getvalue())) == names(path_of(1))
