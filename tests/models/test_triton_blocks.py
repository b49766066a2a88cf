"""`backend="triton"` against PyG in float64: in Triton's interpreter, in lockstep, and on a GPU if there is one."""

import contextlib
import copy
import json
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpulab.layers.running_lockstep import running_lockstep
from gpulab.lockstep import lockstep
from gpulab.models import MeshGraphNet
from gpulab.models.triton_blocks import launches, ops, sort_edges
from gpulab.workbook import check_close
from tests.helpers import PRETENDED, assert_same, rand, replayed, run_python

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


def results(model, nodes, edges, edge_index, autocast=None, run=lambda model: model, loss_scale=1):
    with torch.autocast(nodes.device.type, autocast, enabled=autocast is not None):
        output = run(model)(nodes, edges, edge_index)
    return [output, *torch.autograd.grad(loss_scale * output.double().sin().sum(), [nodes, edges, *model.parameters()])]


def check_against_pyg(model, nodes, edges, edge_index, tolerance=2e-5, loss_scale=1, **options):
    reference = copy.deepcopy(model).double()
    reference.backend = "pyg"
    expected = results(reference, nodes.double(), edges.double(), edge_index, loss_scale=loss_scale)
    found = results(model, nodes, edges, edge_index, loss_scale=loss_scale, **options)
    for got, right in zip(found, expected, strict=True):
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision, hidden, activation",
    [("bfloat16 autocast", 128, "silu"), ("bfloat16", 64, "silu"), ("float32", 32, "relu")],
)
def test_the_gpus_build_is_right_and_has_no_overrun_or_race(cuda_compiler, precision, hidden, activation):
    dtype, autocast, tolerance = PRECISIONS[precision]
    with lockstep() as run:
        for graph in ("random", "no edges"):
            inputs = problem(GRAPHS[graph], dtype=dtype, hidden=hidden, layers=1, activation=activation)
            check_against_pyg(*inputs, tolerance, autocast=autocast)
    assert set(run.kernels) == {"update_forward", "update_backward", "sum_segments"}
    assert run.total.atomics == 0


@settings(max_examples=10)
@given(nodes=st.integers(1, 40), edges=st.integers(0, 70), seed=st.integers(0, 99))
@pytest.mark.skipif(not IS_INTERPRETED, reason="needs Triton's interpreter")
def test_random_graphs(nodes, edges, seed):
    check_against_pyg(*problem((rand(2, edges, seed=seed) ** 3 * nodes).long(), nodes=nodes, layers=1))


def test_no_nodes(place):
    check_against_pyg(*problem(GRAPHS["no edges"], place, nodes=0, layers=1))


@pytest.mark.slow
def test_float32_follows_torchs_tf32_setting(device, cuda_compiler, request):
    if device.type == "cuda" and PRETENDED:
        pytest.skip("the interpreter has no TF32")
    model, *inputs = problem(GRAPHS["random"], device, layers=1, activation="relu")
    reference = copy.deepcopy(model).double()
    reference.backend = "pyg"
    expected = reference(inputs[0].double(), inputs[1].double(), inputs[2])
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    for setting, least, most in (("ieee", 0, 2e-6), ("tf32", 2e-5, 5e-3)):
        matmul.fp32_precision = setting
        with lockstep() if device.type == "cpu" else contextlib.nullcontext():
            assert least < (model(*inputs) - expected).abs().max() / expected.abs().max() < most


def test_every_launch_of_both_passes_gets_its_precision(place, request):
    def precisions(edges, dtype):
        model, *inputs = problem(torch.zeros(2, edges, dtype=torch.int64), place, dtype, layers=1)
        with mock.patch.object(launches, "launch") as launch:
            model(*inputs).sum().backward()
        return [(call.kwargs["dtype"], call.kwargs["PRECISION"]) for call in launch.mock_calls if "eps" in call.kwargs]

    assert precisions(1, torch.float32) == 6 * [(torch.float32, "tf32x3")]
    assert precisions(129, torch.float16)[2:4] == 2 * [(torch.float32, "tf32")]  # the nodes, whose sums may overflow
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert precisions(1, torch.float32) == 6 * [(torch.float32, "tf32")]


def test_weights_in_one_half_precision_under_autocast_to_the_other(place):
    check_against_pyg(*problem(GRAPHS["one edge"], place, torch.bfloat16, layers=1), 0.06, autocast=torch.float16)


@pytest.mark.parametrize("aggregation", ["sum", "mean"])
def test_a_sum_that_float16_cannot_hold(place, aggregation):
    edge_index = torch.stack([torch.arange(200) % NODES, torch.zeros(200, dtype=torch.int64)])
    model, *inputs = problem(edge_index, place, layers=1, aggregation=aggregation)
    model.blocks[0].edge_mlp[5].bias.data[0] = 400  # 200 of them pass 65,504
    check_against_pyg(model, *inputs, 0.02, autocast=torch.float16, loss_scale=1024)


def test_a_nan_reaches_its_own_node_and_those_that_it_has_edges_to(every_build):
    if every_build.type == "cpu" and not (IS_INTERPRETED or running_lockstep()):
        pytest.skip("needs Triton's interpreter")
    edge_index = GRAPHS["repeated edges, loops and lone nodes"]
    model, nodes, *rest = problem(edge_index, every_build, layers=1, activation="relu")
    nodes.data[0, 0] = torch.nan
    assert model(nodes, *rest).isnan().any(1).nonzero().flatten().tolist() == [0, 1]


def test_rows_past_the_last_do_not_spoil_the_sums_when_eps_is_zero(place):
    model, *inputs = problem(GRAPHS["random"], place, layers=1, norm=lambda width: nn.LayerNorm(width, eps=0))
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.zeros_(layer.bias)
    check_against_pyg(model, *inputs)


def test_results_repeat_to_the_bit(place):
    inputs = problem(GRAPHS["a hub"], place, layers=1)
    assert_same(results(*inputs), results(*inputs))


def test_it_loads_the_weights_of_the_other_back_ends(place):
    model, *inputs = problem(GRAPHS["one edge"], place, layers=1)
    other = problem(GRAPHS["one edge"], place, layers=1, backend="pyg", norm=nn.LayerNorm)[0]
    model.load_state_dict(other.state_dict())
    check_close(model(*inputs), other(*inputs), 2e-5)


def test_only_the_inputs_of_each_update_are_kept(place):
    def kept_rows(layers):
        model, *inputs = problem(GRAPHS["random"], place, layers=layers)
        kept = {}

        def keep(tensor):
            if tensor.ndim == 2 and len(tensor) in (NODES, 101):
                kept[tensor.data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(*inputs)
        return sum(tensor.numel() for tensor in kept.values()) // 32

    assert kept_rows(2) - kept_rows(1) == 101 + 2 * NODES  # e, x and the sums


RUNS = {
    "checkpoint": lambda model: lambda *inputs: checkpoint(model, *inputs, use_reentrant=False),
    "compiled": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "compiled for any size": lambda model: torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "run, low_memory, autocast",
    [
        ("checkpoint", False, None),
        ("checkpoint", True, torch.float16),
        ("compiled", True, None),
        ("compiled for any size", False, torch.float16),
    ],
)
def test_compiling_and_checkpointing(place, run, low_memory, autocast):
    torch.compiler.reset()
    inputs = problem(GRAPHS["a hub"], place, low_memory=low_memory)
    check_against_pyg(*inputs, 0.01 if autocast else 2e-5, autocast=autocast, run=RUNS[run])


@pytest.mark.slow
def test_the_ops_tell_the_compiler_the_truth(place):
    x, e = (rand(rows, 32, device=place).T.contiguous().T.requires_grad_() for rows in (NODES, 5))  # not contiguous
    matrices, vectors = rand(5, 32, 32, device=place) - 0.5, rand(5, 32, device=place).requires_grad_()
    graph = list(sort_edges(GRAPHS["repeated edges, loops and lone nodes"].to(place), NODES)[1])
    for op, arguments in {
        ops.encode: (e, matrices[:3], vectors, 1e-5, True),
        ops.update_edges: (e, x, matrices, vectors, graph, 1e-5, True, False),
        ops.update_nodes: (x, x, matrices[:4], vectors, 1e-5, True, False),
    }.items():
        torch.library.opcheck(op, arguments, test_utils=["test_faketensor", "test_aot_dispatch_static"])


@pytest.mark.slow
@pytest.mark.skipif(PRETENDED, reason="the pretended GPU replaces torch's compiler")
def test_export(place):
    model, *inputs = problem(GRAPHS["a hub"], place, layers=1)
    exported = torch.export.export(model, tuple(inputs)).module()
    model.backend = "pyg"
    check_close(exported(*inputs), model(*inputs), 2e-5)


@pytest.mark.parametrize("autocast, tolerance", [(None, 2e-5), (torch.float16, 0.01), (torch.bfloat16, 0.06)])
def test_inductor(real_cuda, autocast, tolerance):
    torch.compiler.reset()
    inputs = problem(GRAPHS["random"], real_cuda, hidden=128)
    check_against_pyg(*inputs, tolerance, autocast=autocast, run=partial(torch.compile, fullgraph=True))


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 2e-5), (torch.float16, 0.01)])
def test_a_cuda_graph_follows_new_edges(cuda, dtype, tolerance):
    model, nodes, edges, edge_index = problem(GRAPHS["random"], cuda, dtype, layers=1)
    reference, flipped = copy.deepcopy(model), edge_index.flip(0)
    reference.backend = "pyg"
    with torch.no_grad():
        output = replayed(lambda: model(nodes, edges, edge_index), [edge_index], [flipped])
        check_close(output, reference(nodes, edges, flipped), tolerance)


@pytest.mark.parametrize("architecture, most_spilled", [(90, 0), (80, 64)])
def test_the_published_model_fits_a_gpus_registers_and_shared_memory(architecture, most_spilled):
    code = f"""
import json, torch
from gpulab.benchmarks.block_resources import compile_blocks
print(json.dumps(compile_blocks({architecture}, torch.float16)))"""
    builds = json.loads(run_python(code, TRITON_INTERPRET=None))
    assert [kernel for kernel, *_ in builds].count("update_backward") == 3
    for kernel, *_, spilled, shared in builds:
        assert spilled <= most_spilled and shared <= 99 * 1024, (kernel, spilled, shared)  # an L4's
