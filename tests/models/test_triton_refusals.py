"""What `backend="triton"` cannot serve is an error that names it."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from gpulab import LayerNorm
from gpulab.models import MeshGraphNet
from gpulab.models.triton_blocks.launches import kernels_for
from tests.helpers import run_python
from tests.models.test_triton_blocks import GRAPHS, IS_INTERPRETED, problem

pytestmark = pytest.mark.skipif(not IS_INTERPRETED, reason="needs Triton's interpreter")


def small(**options):
    return problem(GRAPHS["one edge"], layers=1, **options)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"hidden": 48}, r"widths \(32, 64, 128\), got 48"),
        ({"hidden": 256}, "got 256"),
        ({"norm": nn.RMSNorm}, "RMSNorm"),
        ({"norm": nn.Identity}, "Identity"),
        ({"norm": partial(nn.LayerNorm, bias=False)}, "a weight and a bias"),
        ({"norm": partial(LayerNorm, backend="transformer_engine")}, "transformer_engine"),
    ],
)
def test_a_model_that_it_cannot_run_is_not_built(options, cause):
    with pytest.raises(RuntimeError, match=cause):
        MeshGraphNet(4, 3, 2, backend="triton", **options)


class Adapted(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("mlp", ["edge_encoder", "blocks.0.edge_mlp", "blocks.0.node_mlp"])
@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda mlp: mlp.register_forward_hook(print), "hooks"),
        (lambda mlp: mlp[2].register_forward_pre_hook(print), "hooks"),
        (lambda mlp: mlp[5].register_full_backward_hook(print), "hooks"),
        (lambda mlp: nn.utils.parametrizations.spectral_norm(mlp[2]), "parametrizations"),
        (lambda mlp: mlp.append(nn.Dropout()), "three linear layers"),
        (lambda mlp: mlp.add_module("2", Adapted(32, 32)), "Adapted"),
        (lambda mlp: setattr(mlp[2], "forward", torch.neg), "nn.Linear"),
        (lambda mlp: mlp.add_module("2", nn.Linear(32, 32, bias=False)), "bias=False"),
        (lambda mlp: mlp.add_module("3", nn.ReLU()), "SiLU.* and ReLU"),
        (lambda mlp: mlp.add_module("4", nn.Linear(32, 64)), "one width"),
        (lambda mlp: mlp.add_module("5", nn.BatchNorm1d(32)), "BatchNorm1d"),
    ],
)
def test_a_changed_mlp(mlp, change, cause):
    model, *inputs = small()
    change(model.get_submodule(mlp))
    with pytest.raises(RuntimeError, match=cause):
        model(*inputs)


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_on_a_block_or_on_every_module(kind):
    model, *inputs = small()
    on_a_block, on_all = (
        getattr(model.blocks[0], f"register_{kind}"),
        vars(nn.modules.module)[f"register_module_{kind}"],
    )
    for register in (on_a_block, on_all):
        with register(lambda *_: None), pytest.raises(RuntimeError, match="hooks"):
            model(*inputs)


@pytest.mark.parametrize("change, cause", [(lambda x: x[:, :16], "one width"), (lambda x: x[:5], "5 nodes")])
def test_rows_that_a_kernel_would_read_past(change, cause):
    model, *inputs = small()
    model.node_encoder.register_forward_hook(lambda module, inputs, x: change(x))
    with pytest.raises(RuntimeError, match=cause):
        model(*inputs)


@pytest.mark.parametrize("dtype, cause", [(torch.float64, "float64"), (torch.bfloat16, "interpreter gets bfloat16")])
def test_a_dtype(dtype, cause):
    model, *inputs = small(dtype=dtype)
    with pytest.raises(RuntimeError, match=cause):
        model(*inputs)


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_second_derivative(low_memory):
    model, nodes, *rest = small(low_memory=low_memory)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(model(nodes, *rest).sum(), nodes, create_graph=True)


def test_transforms_and_traces():
    model, nodes, *rest = small()
    model(nodes, *rest)  # the graph that this keeps must not let them pass
    with pytest.raises(RuntimeError, match="torch.func"):
        torch.func.grad(lambda nodes: model(nodes, *rest).sum())(nodes)
    with pytest.raises(RuntimeError, match="forward-mode"), forward_ad.dual_level():
        model(forward_ad.make_dual(nodes, nodes), *rest)
    with pytest.raises(RuntimeError, match="TorchScript"):
        torch.jit.trace(model, (nodes, *rest))


def test_a_gpu_with_too_little_shared_memory(monkeypatch):
    import triton

    model, *inputs = small()
    error = triton.OutOfResources(81_920, 65_536, "shared memory")
    monkeypatch.setattr(kernels_for(torch.device("cpu")).update_forward, "run", mock.Mock(side_effect=error))
    with pytest.raises(RuntimeError, match="too little shared memory: update_forward needs 81,920, and gets 65,536"):
        model(*inputs)


def test_without_triton_without_a_gpu_and_on_an_old_one():
    code = """
import sys, pytest, torch
sys.modules["triton"] = None
from gpulab.models import MeshGraphNet
from gpulab.models.triton_blocks.launches import kernels_for
model = MeshGraphNet(1, 1, 1, hidden=32, layers=1, backend="triton")
inputs = torch.ones(1, 1), torch.ones(1, 1), torch.zeros(2, 1, dtype=torch.int64)
pytest.raises(RuntimeError, model, *inputs).match("pip install triton")
del sys.modules["triton"]
pytest.raises(RuntimeError, model, *inputs).match("the model is on cpu")
torch.cuda.get_device_capability = lambda device: (7, 5)
pytest.raises(RuntimeError, kernels_for, torch.device("cuda")).match("older than Ampere")
"""
    run_python(code, TRITON_INTERPRET=None)
