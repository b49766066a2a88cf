"""The claims of docs/deploying.md that are quick to check. AOTInductor compiles C++ for too long to be among them."""

import re

import onnxruntime
import pytest
import torch

import gpulab
from gpulab.commands.export import export_layer
from gpulab.models import MeshGraphNet, SchNet
from tests.helpers import ROOT, rand, run_python

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit:DeprecationWarning")

ANY_ROWS = {0: torch.export.Dim.DYNAMIC}


class Balls(torch.nn.Module):
    def forward(self, points):
        return gpulab.ball_query(points, points, 0.3, 8).indices, gpulab.ball_pairs(points, points, 0.3)


class Crystal(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.schnet = SchNet(8, 1, 4, 0.3, gpulab.NeighborList(0.3, skin=0.1))

    def forward(self, numbers, positions, cell):
        return self.schnet(numbers, positions, cell=cell)


def graph(size):
    return rand(size, 4), rand(30 * size, 3), (size * rand(2, 30 * size)).long()


def crystal(size):
    return torch.arange(size) % 9, rand(size, 3), torch.eye(3)


def cases():
    """By name: a model, its inputs for a size, and which of their axes vary."""
    return {
        "norm": (gpulab.LayerNorm(16), lambda size: (rand(size, 16),), [ANY_ROWS]),
        "mesh": (MeshGraphNet(4, 3, 2, hidden=8, layers=2), graph, [ANY_ROWS, ANY_ROWS, {1: torch.export.Dim.DYNAMIC}]),
        "balls": (Balls(), lambda size: (rand(size, 3),), [ANY_ROWS]),
        "crystal": (Crystal(), crystal, [ANY_ROWS, ANY_ROWS, None]),
    }


LOAD_ALL = """
import pytest, torch

def load(file):
    return torch.jit.load(file) if file.endswith(".pt") else torch.export.load(file).module()

def check(file):
    inputs, expected = torch.load(file.split(".")[0] + ".expected")
    torch.testing.assert_close(load(file)(*inputs), expected)

for file in ["norm.pt", "norm.pt2", "mesh.pt", "mesh.pt2"]:
    check(file)
searches = ["balls.pt", "balls.pt2", "crystal.pt", "crystal.pt2"]
for file in searches:
    with pytest.raises(RuntimeError):
        load(file)
import gpulab
for file in searches:
    check(file)
"""


def test_saved_files_run_at_another_size_and_only_the_searches_need_gpulab(tmp_path):
    for name, (model, inputs, axes) in cases().items():
        torch.jit.trace(model, inputs(60)).save(tmp_path / f"{name}.pt")
        torch.export.save(torch.export.export(model, inputs(60), dynamic_shapes=axes), tmp_path / f"{name}.pt2")
        torch.save((inputs(300), model(*inputs(300))), tmp_path / f"{name}.expected")
    run_python(LOAD_ALL, cwd=tmp_path)


@pytest.mark.parametrize("name", cases())
def test_torchscript_refuses(name):
    with pytest.raises((RuntimeError, torch.jit.frontend.FrontendError)):
        torch.jit.script(cases()[name][0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["balls", "crystal"])
def test_onnx_refuses_a_search(name, tmp_path):
    model, inputs, _ = cases()[name]
    with pytest.raises(RuntimeError, match="gpulab::"):
        torch.onnx.export(model, inputs(60), tmp_path / "model.onnx", dynamo=False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("aggregation", ["sum", "mean"])
def test_onnx_sums_all_the_edges_of_a_node(aggregation, tmp_path):
    model, file = MeshGraphNet(4, 3, 2, hidden=8, layers=2, aggregation=aggregation), str(tmp_path / "model.onnx")
    axes = {"nodes": {0: "N"}, "edges": {0: "E"}, "edge_index": {1: "E"}}
    torch.onnx.export(model, graph(20), file, dynamo=False, input_names=list(axes), dynamic_axes=axes)
    nodes, edges, edge_index = inputs = graph(50)
    (found,) = onnxruntime.InferenceSession(file).run(
        None, dict(zip(axes, map(torch.Tensor.numpy, inputs), strict=True))
    )
    model.backend = "pyg"
    expected = model.double()(nodes.double(), edges.double(), edge_index)
    torch.testing.assert_close(torch.from_numpy(found).double(), expected, rtol=0, atol=1e-4)
    edge_index[0, 7] = -1
    with pytest.raises(Exception, match="out of"):
        onnxruntime.InferenceSession(file).run(None, dict(zip(axes, map(torch.Tensor.numpy, inputs), strict=True)))


CHECK_FORCES = """
offsets = positions[:, None] - positions
offsets = offsets - 10 * (offsets / 10).round()
distances = offsets[~torch.eye(200, dtype=torch.bool)].norm(dim=1)
expected = (3 - distances).clamp(min=0).square().sum() / 2
torch.testing.assert_close(energy, expected, rtol=1e-5, atol=0)
torch.testing.assert_close(forces, -torch.autograd.grad(expected, positions)[0], rtol=0, atol=1e-3)
"""


def snippets():
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)


def test_the_page_exports_and_loads(tmp_path, monkeypatch):
    saving, loading, _ = snippets()
    monkeypatch.chdir(tmp_path)
    exec(saving, {})
    run_python("import torch; torch.manual_seed(0)\n" + loading + CHECK_FORCES, cwd=tmp_path)


def test_the_pages_cuda_graphs_run(cuda):
    exec(snippets()[2], names := {})
    first, *_, last = names["distances"]
    assert 0 < last.max() <= 0.05 and not torch.equal(first, last)


LOAD_PASTED = """
import gpulab, pytest, renamed, torch

with pytest.raises(RuntimeError):
    torch.export.load("repulsion.pt2")
import my_search
assert "gpulab_my_search.neighbor_list" in str(torch.export.load("repulsion.pt2"))
"""


def test_a_pasted_file_must_keep_its_name(tmp_path):
    for name in ("my_search", "renamed"):
        (tmp_path / f"{name}.py").write_text(export_layer("neighbor_list"))
    run_python(snippets()[0].replace("from gpulab import", "from my_search import"), cwd=tmp_path)
    run_python(LOAD_PASTED, cwd=tmp_path)
