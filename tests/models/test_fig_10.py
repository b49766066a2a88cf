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
    assert ran == [f"{name} + nn.LayerNorm", "PyG + nn.LayerNorm", "fused + nn.LayerNorm"]
    assert ("allocator" in doctor.graph_library_on("dgl", "dgl", "cpu")) is lacks


def test_the_lesson_draws_the_benchmarks_bars_with_the_mark(dgl, monkeypatch):
    cells = [cell.source for cell in nbformat.read(ROOT / "notebooks/06_meshgraphnet.ipynb", 4).cells]
    first = next(number for number, source in enumerate(cells) if "BARS = " in source)
    monkeypatch.setattr(meshgraphnet, "dgl_lacks_torchs_allocator", lambda device: True)
    names = {"wb": wb, "figures": figures, "cylinder_flow": cylinder_flow, "cylinder_mesh": lambda _: cylinder_mesh(50)}
    names |= {"device": "cpu", "on_gpu": False, "measured": "", "sizes": Sizes(fig_10_blocks=1)}
    monkeypatch.setattr(plt, "show", lambda: None)
    exec(f"{cells[first]}\n{cells[first + 1]}", names)
    assert names["BARS"] == meshgraphnet.BARS
    figure = plt.gcf()
    plt.close()
    labels = [text.get_text() for text in figure.axes[0].get_legend().get_texts()] + [figure.axes[0].get_ylabel()]
    drawn, caption = (" ".join(text.split()) for text in (" ".join(labels), figure.get_supxlabel()))
    assert drawn.count("DGL (no torch allocator) + nn.LayerNorm") == 2
    assert "Transformer Engine" not in drawn and caption.count("not available") == 1
    assert all(name in caption for name, (_, kernel) in meshgraphnet.BARS.items() if kernel)


def test_a_back_end_keeps_its_color_whichever_others_ran():
    def colors(names):
        figures.plot_fig_10(Timings([Measurement(name, "1", 1, [1.0], peak_bytes=1) for name in names], "a GPU"))
        times, _, memory = plt.gcf().axes
        plt.close()
        legends = [axes.get_legend_handles_labels() for axes in (times, memory)]
        return [{label: bars[0].get_facecolor() for bars, label in zip(*legend, strict=True)} for legend in legends]

    every_bar, in_memory = colors(meshgraphnet.BARS)
    assert every_bar == in_memory and len(set(every_bar.values())) == len(meshgraphnet.BARS)
    assert colors(["fused + nn.LayerNorm", "PyG + nn.LayerNorm"])[0].items() < every_bar.items()


def test_a_dgl_without_cuda_is_not_available(dgl, cuda):
    if dgl.ndarray.gpu(0).exist:
        pytest.skip("this DGL has CUDA")
    reason = meshgraphnet.training_step(cylinder_flow(cylinder_mesh(50)).to(cuda), "dgl")
    assert "PyPI's DGL is for the CPU only" in reason and "pip install" in reason
    with pytest.raises(RuntimeError, match="CPU only"):
        doctor.graph_library_on("dgl", "dgl", "cuda")
