"""The compiled bars train the same model, compile once for each size, and say why they cannot run."""

import pytest
import torch

from gpulab.benchmarks import compiling, meshgraphnet
from gpulab.benchmarks.meshgraphnet import BARS, training_step
from gpulab.workbook.data.flow import cylinder_flow
from gpulab.workbook.data.geometry import cylinder_mesh

pytestmark = pytest.mark.slow


def test_each_size_is_compiled_in_its_first_step_and_trains_as_pyg_does(monkeypatch):
    graphs, calls, losses = [], [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    def loss(*args, real=torch.nn.functional.mse_loss):
        losses.append(real(*args))
        return losses[-1]

    def step_for(name, flow):
        torch.manual_seed(0)
        return training_step(flow, *BARS[name], hidden=8, layers=3)

    monkeypatch.setattr(meshgraphnet, "why_not_compiled", lambda device: None)
    monkeypatch.setattr(meshgraphnet, "compile_parts", lambda model: compiling.compile_parts(model, backend=backend))
    monkeypatch.setattr(torch.nn.functional, "mse_loss", loss)
    for nodes in (50, 100):  # together they pass torch's limit of eight builds
        flow = cylinder_flow(cylinder_mesh(nodes))
        steps = [step_for(name, flow) for name in ("PyG + nn.LayerNorm", "PyG, torch.compile", "fused, torch.compile")]
        for builds in (5, 0):  # two encoders, the decoder, and a block for each back end
            for seen in (graphs, calls, losses):
                seen.clear()
            for step in steps:
                step()
            assert len(graphs) == builds and len(calls) == 2 * (3 + 3)
            torch.testing.assert_close(losses[1:], [losses[0]] * 2)


def test_without_a_cpp_compiler_the_bar_gives_the_reason(monkeypatch):
    from torch._inductor import config

    monkeypatch.setattr(meshgraphnet, "why_not_compiled", compiling.why_not_compiled.__wrapped__)
    torch.compiler.reset()
    with config.patch({"cpp.cxx": ("no-such-compiler",), "fx_graph_cache": False}):
        reason = training_step(cylinder_flow(cylinder_mesh(50)), *BARS["PyG, torch.compile"])
    assert reason.startswith("torch.compile cannot run here") and "C++ compiler" in reason
