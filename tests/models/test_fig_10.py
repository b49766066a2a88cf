"""The published bars use the published modules, and a handicapped DGL is marked wherever it is shown."""

from functools import partial

import matplotlib.pyplot as plt
import nbformat
import pytest
import torch

from gpulab import workbook as wb
from gpulab.benchmarks import meshgraphnet
from gpulab.commands import doctor
from gpulab.commands.cli import main
from gpulab.models import message_passing
from gpulab.models.triton_blocks.launches import refusal
from gpulab.workbook import load_results
from gpulab.workbook.data.flow import cylinder_flow
from gpulab.workbook.data.geometry import cylinder_mesh
from gpulab.workbook.lessons.figures import meshgraphnet as figures
from gpulab.workbook.lessons.sizes import Sizes
from gpulab.workbook.measure.timing import Measurement, Timings
from tests.engine_on_cpu import engine_on_cpu
from tests.helpers import ROOT


@pytest.fixture
def dgl():
    try:
        return message_passing.import_dgl()
    except RuntimeError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch):
    monkeypatch.setattr(meshgraphnet, "why_not_compiled", lambda device: "too slow for these tests")


def test_the_published_bar_trains_the_librarys_bare_module(monkeypatch):
    monkeypatch.setattr(meshgraphnet, "why_untimed", lambda kernel, device: None)
    flow, called = cylinder_flow(cylinder_mesh(50)), set()
    with engine_on_cpu() as library:
        step = meshgraphnet.training_step(flow, *meshgraphnet.BARS["PyG + Transformer Engine"], layers=1)
        with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: called.add(module)):
            step()
    norms = [module for module in called if "Norm" in type(module).__name__]
    assert [type(norm) for norm in norms] == [library.LayerNorm] * 4
    assert any(norm.bias.any() for norm in norms)  # they start at zero


@pytest.mark.parametrize("found", [False, True])
def test_only_a_cuda_dgl_without_its_adapter_lacks_the_allocator(dgl, monkeypatch, found):
    monkeypatch.setattr(dgl._ffi.base, "tensor_adapter_loaded", found)
    assert message_passing.dgl_lacks_torchs_allocator(torch.device("cuda")) is not found
    assert not message_passing.dgl_lacks_torchs_allocator(torch.device("cpu"))


@pytest.mark.parametrize("lacks, name", [(False, "DGL"), (True, "DGL (no torch allocator)")])
def test_results_and_the_doctor_mark_it(dgl, tmp_path, monkeypatch, lacks, name):
    for module in (meshgraphnet, doctor):
        monkeypatch.setattr(module, "dgl_lacks_torchs_allocator", lambda device: lacks)
    monkeypatch.setattr(meshgraphnet, "cylinder_mesh", lambda nodes: cylinder_mesh(50))
    monkeypatch.setattr(meshgraphnet, "MeshGraphNet", partial(meshgraphnet.MeshGraphNet, layers=1))
    output = tmp_path / "out.json"
    main(["bench", "meshgraphnet", "--only", "2,500", "--repeats", "1", "--device", "cpu", "--output", str(output)])
    ran = [m.name for m in load_results(output).benchmarks["meshgraphnet"] if m.status == "ok"]
    assert ran == [f"{name} + nn.LayerNorm", "PyG + nn.LayerNorm", "fused"]
    assert ("allocator" in doctor.graph_library_on("dgl", "dgl", "cpu")) is lacks


def bars_by_panel(figure):
    """For each panel, the length of the bar in each row that has one."""
    names = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    return [{names[round(bar.get_center()[1])]: bar.get_width() for bar in axes.patches} for axes in figure.axes]


def test_the_lesson_draws_every_bar_and_marks_what_it_is(dgl, monkeypatch):
    cells = [cell.source for cell in nbformat.read(ROOT / "notebooks/06_meshgraphnet.ipynb", 4).cells]
    chosen = [source for source in cells if any(call in source for call in ("sweep(", "recorded_counts(", "fig_10("))]
    monkeypatch.setattr(meshgraphnet, "dgl_lacks_torchs_allocator", lambda device: True)
    names = {"wb": wb, "figures": figures, "cylinder_flow": cylinder_flow, "cylinder_mesh": lambda _: cylinder_mesh(50)}
    names |= {"device": "cpu", "on_gpu": False, "measured": "", "sizes": Sizes(fig_10_blocks=1)}
    monkeypatch.setattr(plt, "show", lambda: None)
    monkeypatch.chdir(ROOT / "notebooks")
    exec("\n".join(chosen), names)
    figure = plt.gcf()
    plt.close()
    assert [axes.get_title().split()[0] for axes in figure.axes] == ["Published", "Predicted", "Measured"]
    published, predicted, measured = bars_by_panel(figure)
    assert list(measured) == ["DGL (no torch allocator) + nn.LayerNorm", "PyG + nn.LayerNorm", "fused"]
    assert len(published) == 4 and len(predicted) == len(meshgraphnet.BARS)
    assert published["PyG + Transformer Engine"] == 0  # the guide gives no value for it
    assert predicted["PyG + Transformer Engine"] == predicted["PyG + torch's kernel, half output"]
    assert predicted["fused"] == pytest.approx(336 / 697, abs=0.01)
    assert all(bar.get_hatch() for bar in figure.axes[1].patches)


def test_each_size_is_drawn_against_its_first_bar_that_ran():
    rows = [Measurement("DGL", "1", 1, status="not available"), Measurement("PyG", "1", 1, [4.0])]
    rows += [Measurement("fused", "1", 1, [1.0]), Measurement("PyG", "2", 2, status="out of memory")]
    rows += [Measurement("fused", "2", 2, [3.0]), Measurement("fused", "3", 3, status="out of memory")]
    figures.plot_fig_10(Timings(rows, "a GPU"), {"DGL": 0.2, "fused": 0.1}, "H100")
    figure = plt.gcf()
    plt.close()
    assert bars_by_panel(figure)[1:] == [{"DGL": 1, "fused": 0.5}, {"PyG": 1, "fused": 0.25}, {"fused": 1}, {}]
    assert [axes.get_xlabel().split("\n")[-1] for axes in figure.axes[1:4]] == ["DGL", "PyG", "fused"]
    assert "out of memory" in [text.get_text() for text in figure.axes[3].texts]


def test_triton_is_never_timed_in_the_interpreter(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    reason = meshgraphnet.training_step(cylinder_flow(cylinder_mesh(50)).to(device), *meshgraphnet.BARS["triton"])
    assert ("interpreter" if device.type == "cuda" else "needs a CUDA device") in reason


def test_triton_gives_a_refusal_as_its_reason_and_hides_no_fault(cuda, monkeypatch):
    def forward(*args):
        raise error

    pytest.importorskip("gpulab.models.triton_blocks.kernels")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(meshgraphnet.MeshGraphNet, "forward", forward)
    flow, error = cylinder_flow(cylinder_mesh(50)).to(cuda), refusal("too little shared memory")
    assert "shared memory" in meshgraphnet.training_step(flow, *meshgraphnet.BARS["triton"], layers=1)
    error = RuntimeError("a fault")
    step = meshgraphnet.training_step(flow, *meshgraphnet.BARS["triton"], layers=1)
    with pytest.raises(RuntimeError, match="a fault"):
        step()


def test_a_dgl_without_cuda_is_not_available(dgl, cuda):
    if dgl.ndarray.gpu(0).exist:
        pytest.skip("this DGL has CUDA")
    reason = meshgraphnet.training_step(cylinder_flow(cylinder_mesh(50)).to(cuda), "dgl")
    assert "PyPI's DGL is for the CPU only" in reason and "pip install" in reason
    with pytest.raises(RuntimeError, match="CPU only"):
        doctor.graph_library_on("dgl", "dgl", "cuda")
