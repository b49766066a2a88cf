"""Every model and LayerNorm back end, in every precision, under every way to take a gradient, against float64."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from gpulab import LayerNorm, NeighborList
from gpulab.layers.layer_norm import backends
from gpulab.models import MeshGraphNet, SchNet, message_passing, schnet
from gpulab.workbook import check_close
from tests.engine_on_cpu import engine_on_cpu
from tests.helpers import rand
from tests.models.test_meshgraphnet import by_definition
from tests.models.test_schnet import with_scipy

MESHES = [f"{backend}{mode}" for backend in ("fused", "pyg", "dgl") for mode in ("", ", low_memory")]
SEARCHES = {"SchNet": {}, "SchNet, skin": {"skin": 1.0}, "SchNet, padded": {"max_pairs": 200, "pad_index": 12}}
NORMS = ["torch", "triton", "transformer_engine"]
NO_TORCH_FUNC = ["dgl", "dgl, low_memory", "triton", "transformer_engine"]
PRECISIONS = {  # the weights' dtype, autocast's, and the tolerance
    "float32": (torch.float32, None, 1e-4),
    "bfloat16": (torch.bfloat16, None, 0.15),
    "float16": (torch.float16, None, 0.02),
    "bfloat16 autocast": (torch.float32, torch.bfloat16, 0.15),
    "float16 autocast": (torch.float32, torch.float16, 0.02),
}


@pytest.fixture(params=[*MESHES, *SEARCHES, *NORMS])
def subject(request, monkeypatch):
    """Its name, a module, its inputs, and a function that gives the same from a float64 copy of the module."""
    name = request.param
    monkeypatch.setattr(message_passing, "PIECE_VALUES", {"cpu": 16 * 40, "low_memory": 16 * 40})
    monkeypatch.setattr(schnet, "PIECE_PAIRS", 40)
    if name in MESHES:
        backend = name.split(",")[0]
        if backend == "dgl":
            skip_unless(message_passing.import_dgl)
        options = {"activation": "silu", "aggregation": "mean", "low_memory": "low_memory" in name}
        model = MeshGraphNet(4, 3, 2, hidden=16, layers=2, backend=backend, **options)
        inputs = [rand(12, 4), rand(90, 3), (rand(2, 90) * 12).long()]
        yield name, model, inputs, lambda *arguments: by_definition(*arguments, "mean")
    elif name in SEARCHES:
        model = Potential(hidden=16, layers=2, radial=8, cutoff=3.0, neighbors=NeighborList(3.0, **SEARCHES[name]))
        yield name, model, [4 * rand(12, 3)], energy_with_scipy
    else:
        monkeypatch.setattr(backends, "device_obstacle", lambda backend, device: None)
        if name == "triton" and (torch.cuda.is_available() or backends.import_failure(name)):
            pytest.skip("needs Triton's interpreter")
        with engine_on_cpu():
            yield name, LayerNorm(16, backend=name), [rand(12, 16)], nn.LayerNorm.forward


def skip_unless(prepare):
    try:
        prepare()
    except RuntimeError as error:
        pytest.skip(str(error))


class Potential(SchNet):
    def forward(self, positions):
        return 100 * super().forward(torch.arange(12), positions)


def energy_with_scipy(model, positions):
    model.neighbors = with_scipy
    return model(positions)


def by_backward(loss, x, weights):
    loss(x, weights).backward()
    return [x.grad, *(weight.grad for weight in weights.values())]


def checkpointed(reentrant):
    def way(loss, x, weights):
        return by_backward(lambda x, weights: checkpoint(loss, x, weights, use_reentrant=reentrant), x, weights)

    return way


def by_func_grad(loss, x, weights):
    of_x, of_weights = torch.func.grad(loss, (0, 1))(x, weights)
    return [of_x, *of_weights.values()]


def by_ensemble(loss, x, weights):
    """The mean of two members with the same weights."""

    def mean_loss(x, weights):
        stacked = {name: torch.stack([weight, weight]) for name, weight in weights.items()}
        return torch.func.vmap(loss, (None, 0))(x, stacked).mean()

    return by_backward(mean_loss, x, weights)


WAYS = {
    "backward": by_backward,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "func.grad": by_func_grad,
    "func.vmap": by_ensemble,
}


def refusal(name, way):
    """What cannot be done must raise."""
    if way.startswith("func") and name in NO_TORCH_FUNC:
        return pytest.raises(RuntimeError, match="torch.func")
    if "vectorized" in way and "dgl" in name:
        return pytest.raises(RuntimeError, match="data pointer")
    return contextlib.nullcontext()


def prepare(subject, precision):
    """The loss as a function of the first input and of lent weights, both of those, and the float64 reference."""
    _, model, inputs, by_reference = subject
    dtype, autocast, _ = PRECISIONS[precision]
    x, *rest = (value.to(dtype) if value.is_floating_point() else value for value in inputs)
    weights = {name: (own + 0.2 * torch.randn_like(own)).detach() for name, own in model.to(dtype).named_parameters()}
    reference = copy.deepcopy(model).double()
    reference.load_state_dict(weights)

    def scalar(output):
        return (output * (1 + torch.arange(output.numel()).view(output.shape).double().sin())).sum()

    def loss(x, weights):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            return scalar(functional_call(model, weights, (x, *rest)))

    def exact_loss(x):
        return scalar(by_reference(reference, x, *(v.double() if v.is_floating_point() else v for v in rest)))

    return loss, x.requires_grad_(), {name: w.requires_grad_() for name, w in weights.items()}, exact_loss, reference


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_gradients_with_lent_weights(subject, way, precision):
    loss, x, weights, exact_loss, reference = prepare(subject, precision)
    expected = torch.autograd.grad(exact_loss(x64 := x.double()), [x64, *reference.parameters()])
    with refusal(subject[0], way):
        for grad, expected_grad in zip(WAYS[way](loss, x, weights), expected, strict=True):
            check_close(grad, expected_grad, PRECISIONS[precision][2])


SECOND_WAYS = {
    "autograd": torch.autograd.functional.hessian,
    "autograd, vectorized": lambda loss, x: torch.autograd.functional.hessian(loss, x, vectorize=True),
    "func.hessian": lambda loss, x: torch.func.hessian(loss)(x),
    "func.jacrev twice": lambda loss, x: torch.func.jacrev(torch.func.jacrev(loss))(x),
    "func.jacrev of jacfwd": lambda loss, x: torch.func.jacrev(torch.func.jacfwd(loss))(x),
    "func.jacfwd twice": lambda loss, x: torch.func.jacfwd(torch.func.jacfwd(loss))(x),
}


@pytest.mark.parametrize("way", SECOND_WAYS)
def test_second_derivatives(subject, way):
    loss, x, weights, exact_loss, _ = prepare(subject, "float32")

    def of_first_row(loss):
        return lambda row: loss(torch.cat([row[None], x[1:].detach().to(row)]))

    expected = torch.autograd.functional.hessian(of_first_row(exact_loss), x[0].double())
    with refusal(subject[0], way):
        check_close(SECOND_WAYS[way](of_first_row(lambda x: loss(x, weights)), x[0]), expected, 1e-3)
