"""What `bytes_moved` cannot see is an error. Kernels that it could see elsewhere are in test_traffic_of_kernels.py."""

import contextlib
import importlib
import sys
import types

import pytest
import torch
import warp as wp

from gpulab import LayerNorm, ball_query
from gpulab.layers.torch_internals import fake_tensors
from gpulab.models import MeshGraphNet, message_passing
from gpulab.workbook import bytes_moved

X = 100 * 4


@torch.library.custom_op("traffic_test::negate", mutates_args=())
def negate(x: torch.Tensor, with_numpy: bool = False) -> torch.Tensor:
    return torch.from_numpy(-x.numpy()) if with_numpy else -x


def test_a_custom_op_of_torchs_ops_is_counted_on_any_device(device):
    x = torch.ones(100, device=device, requires_grad=True)
    assert bytes_moved(lambda: negate(x)) == 2 * X
    assert bytes_moved(lambda: negate(x[:0])) == 0


@pytest.mark.parametrize("own_rule, dtype, moved", [(False, torch.bfloat16, 4.5 * X), (True, torch.float32, 3 * X)])
def test_a_custom_ops_body_keeps_the_callers_autocast(own_rule, dtype, moved):
    """Each cast reads X and writes half of that, and then the product moves half as much."""

    @torch.library.custom_op(f"traffic_test::product_{own_rule}", mutates_args=())
    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b

    if own_rule:
        product.register_autocast("cpu", torch.float32)
    a, b, results = torch.ones(10, 10), torch.ones(10, 10), []
    assert bytes_moved(lambda: product(a, b)) == 3 * X
    with torch.autocast("cpu"):
        assert bytes_moved(lambda: results.append(product(a, b))) == moved
        assert results[0].dtype == product(a, b).dtype == dtype


def test_a_custom_op_that_changes_an_argument():
    @torch.library.custom_op("traffic_test::clear", mutates_args=["x"])
    def clear(x: torch.Tensor, other: torch.Tensor) -> None:
        x.numpy()[:] = 0

    x = torch.ones(100)
    assert bytes_moved(lambda: clear(x[:0], x)) == 0
    with pytest.raises(RuntimeError, match="traffic_test::clear: no op or kernel in its body"):
        bytes_moved(lambda: clear(x, x[:0]))


def test_a_layer_takes_its_usual_path():
    """Under a tracer it would cast half precision to float32 and back."""
    layer, x = LayerNorm(100, dtype=torch.bfloat16), torch.ones(8, 100, dtype=torch.bfloat16)
    with torch.no_grad():
        assert bytes_moved(lambda: layer(x)) == bytes_moved(lambda: torch.nn.LayerNorm.forward(layer, x))


def test_a_custom_op_that_works_in_numpy():
    with pytest.raises(RuntimeError, match="traffic_test::negate: no op or kernel in its body"):
        bytes_moved(lambda: negate(torch.ones(100), with_numpy=True))


@pytest.mark.parametrize("place", [lambda: torch.device("meta"), fake_tensors])
def test_a_custom_op_without_values(place):
    with place(), pytest.raises(RuntimeError, match="traffic_test::negate: on meta and fake tensors"):
        bytes_moved(lambda: negate(torch.ones(100)))


def test_an_op_that_is_registered_as_an_extension_would_do_it():
    library = torch.library.Library("traffic_test", "FRAGMENT")
    library.define("opaque(Tensor x) -> Tensor")
    library.impl("opaque", torch.neg, "CPU")
    with pytest.raises(RuntimeError, match=r"traffic_test::opaque: torch\.library\.custom_op has given it no body"):
        bytes_moved(lambda: torch.ops.traffic_test.opaque(torch.ones(100)))


def test_an_optimizers_profiler_ranges_are_no_custom_ops():
    weight = torch.ones(100, requires_grad=True)
    weight.grad = torch.ones(100)
    assert bytes_moved(torch.optim.SGD([weight]).step) == 3 * X


def test_a_refusal_that_was_caught_comes_again():
    def careless():
        with contextlib.suppress(RuntimeError):
            negate(torch.ones(100), with_numpy=True)

    with pytest.raises(RuntimeError, match="traffic_test::negate"):
        bytes_moved(careless)


def test_a_compiled_function_is_refused_and_still_compiles():
    def wave(x):
        return x.sin().cos()

    graphs, x = [], torch.ones(100, requires_grad=True)
    compiled = torch.compile(wave, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for compilations in (0, 1):
        with pytest.raises(RuntimeError, match=r"the compiled wave: .* uncompiled"):
            bytes_moved(lambda: compiled(x))
        assert len(graphs) == compilations
        compiled(x)
    with torch.compiler.set_stance("force_eager"):
        assert bytes_moved(lambda: compiled(x)) == 4 * X
    with torch.compiler.set_stance("eager_on_recompile"):
        assert bytes_moved(lambda: wave(x)) == 4 * X
        with pytest.raises(RuntimeError, match="the compiled wave"):
            bytes_moved(lambda: compiled(x))
    with pytest.raises(RuntimeError, match="the compiled Linear"):
        bytes_moved(lambda: torch.compile(torch.nn.Linear(100, 1), backend="eager")(x))
    with pytest.raises(RuntimeError, match="the backward pass of a compiled function"):
        bytes_moved(torch.compile(wave, backend="aot_eager")(x).sum().backward)


def test_dgls_kernels():
    try:
        message_passing.import_dgl()
    except RuntimeError as error:
        pytest.skip(str(error))
    model = MeshGraphNet(1, 1, 1, hidden=4, layers=1, backend="dgl")
    inputs = torch.ones(2, 1), torch.ones(1, 1), torch.tensor([[0], [1]])
    with pytest.raises(RuntimeError, match="SpMM: it is one of DGL's own kernels"):
        bytes_moved(lambda: model(*inputs))
    model(*inputs)


def test_a_library_that_is_imported_during_the_call(tmp_path, monkeypatch):
    (tmp_path / "pytorch.py").write_text("class LayerNorm:\n    def forward(self): pass")
    package = types.ModuleType("transformer_engine")
    package.__path__ = [str(tmp_path)]
    monkeypatch.setitem(sys.modules, "transformer_engine", package)
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", None)  # so that it is forgotten afterwards
    del sys.modules["transformer_engine.pytorch"]
    with pytest.raises(RuntimeError, match="Transformer Engine's LayerNorm"):
        bytes_moved(lambda: importlib.import_module("transformer_engine.pytorch").LayerNorm().forward())


@pytest.mark.parametrize(
    "work, name",
    [
        (lambda x: x.zero_(), "memset"),
        (lambda x: wp.copy(x[:4], x[4:]), "wp_memcpy_h2h"),
        (lambda x: wp.utils.array_scan(x, x), "wp_array_scan_float_host"),
        (lambda x: wp.capture_launch(None), "a graph of Warp's"),
        (lambda x: torch.cuda.CUDAGraph.replay(None), "a CUDA graph"),
    ],
)
def test_warps_own_kernels_and_graphs(work, name):
    x = wp.ones(8, device="cpu")
    with pytest.raises(RuntimeError, match=f"cannot count {name}"):
        bytes_moved(lambda: work(x))


def test_a_graphs_replay_as_the_function(cuda):
    with pytest.raises(RuntimeError, match="cannot count a CUDA graph"):
        bytes_moved(torch.cuda.CUDAGraph().replay)


def test_a_search_on_a_gpu_that_has_recorded_its_launches(cuda):
    points = torch.rand(50, 3, device=cuda)
    ball_query(points, points, 0.2, 8, select="any")
    with pytest.raises((RuntimeError, ValueError), match="lockstep runs on CPU tensors"):
        bytes_moved(lambda: ball_query(points, points, 0.2, 8, select="any"))


def test_torchs_ops_on_a_gpu_are_counted_in_both_passes(cuda):
    x, dy = torch.ones(100, device=cuda, requires_grad=True), torch.ones(100, device=cuda)
    assert bytes_moved(lambda: torch.autograd.grad(-x, x, dy)) == 4 * X
