import ast
import collections
import importlib.metadata
import re
import subprocess
import sys
import tomllib

import nbclient
import nbformat
import pytest

from gpulab.commands.cli import main
from gpulab.commands.export import LAYERS, Source, defined_names, export_layer, export_short, only_needed
from tests.helpers import ROOT, run_python

CHECKS = {
    "ball_query": """
points = torch.rand(400, 3, generator=torch.Generator().manual_seed(0))
nearest = torch.cdist(points.double(), points.double()).topk(2, largest=False).indices
assert torch.equal(BallQuery(9, 2)(PointIndex(points), points).indices, nearest)
assert ball_query(points, points, 9, 2, select="any").truncated.all()
assert ball_pairs(points, points, 9).shape[1] == 400**2
""",
    "neighbor_list": """
assert neighbor_list(torch.zeros(1, 3), 3, cell=2 * torch.eye(3)).num_pairs == 18
grid, layer = torch.cartesian_prod(*[torch.arange(5.0)] * 3), NeighborList(1.1, skin=0.2)
assert [layer(grid, 5 * torch.eye(3)).num_pairs for _ in range(2)] == [750, 750] and layer.searches == 1
try: neighbor_list(torch.zeros(1, 2), 3)
except ValueError as error: assert "715,827" in str(error)
""",
    "layer_norm": """
x = torch.rand(3, 8, device="cuda" if torch.cuda.is_available() else "cpu")
for backend in ("auto", "triton") if sys.platform == "linux" else ("auto",):
    y = LayerNorm(8, device=x.device, backend=backend)(x)
    torch.testing.assert_close(y, torch.nn.functional.layer_norm(x, (8,)))
""",
}
SHORT_CHECKS = {
    "ball_query": "assert ball_query(torch.eye(3), torch.eye(3), 2, 2).indices.tolist() == [[0, 1], [1, 0], [2, 0]]",
    "neighbor_list": "assert neighbor_list(torch.zeros(1, 3), 3, cell=2 * torch.eye(3)).num_pairs == 18",
    "layer_norm": """
x = torch.rand(3, 8, requires_grad=True)
ours, theirs = LayerNorm(8)(x), torch.nn.functional.layer_norm(x, (8,))
torch.testing.assert_close(ours, theirs)
torch.testing.assert_close(torch.autograd.grad(ours[0, 0], x), torch.autograd.grad(theirs[0, 0], x))
""",
}
FILES = [(layer, export_layer, CHECKS[layer]) for layer in LAYERS]
FILES += [(layer, export_short, SHORT_CHECKS[layer]) for layer in LAYERS]
every_file = pytest.mark.parametrize("layer, export, checks", FILES, ids=[f"{f[1].__name__}-{f[0]}" for f in FILES])
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def ruff(*arguments, folder):
    subprocess.run([sys.executable, "-m", "ruff", *arguments, "--isolated", "pasted.py"], cwd=folder, check=True)


@every_file
def test_a_file_survives_ruff_and_runs_without_gpulab(tmp_path, layer, export, checks):
    (tmp_path / "pasted.py").write_text(export(layer))
    ruff("check", "--select", "F", folder=tmp_path)
    ruff("check", "--fix-only", "--select", "ALL", folder=tmp_path)
    ruff("format", folder=tmp_path)
    absent = ["gpulab", "scipy", *["warp"] * (layer == "layer_norm" and export is export_layer)]
    run_python(
        f"import sys, torch; sys.modules.update(dict.fromkeys({absent})); from pasted import *\n{checks}", cwd=tmp_path
    )


@every_file
def test_a_file_opens_with_its_version_and_use(layer, export, checks):
    header = export(layer).split("\n\n")[0]
    assert header.startswith(f"# {layer} from gpulab {importlib.metadata.version('gpulab')}, tested with torch 2.")
    assert "MIT License" in header and re.search(r"\n#     .* = \w+\(", header)
    parts = export(layer).count("\n# == Part ")
    assert export is export_short or (parts > 3 and f" {parts}. " in header)


@pytest.mark.parametrize("layer, export", [file[:2] for file in FILES if file[:2] != ("layer_norm", export_layer)])
def test_too_old_a_warp_is_refused_in_one_sentence(monkeypatch, layer, export):
    (oldest,) = re.findall(r"warp-lang>=([\d.]+)", str(PROJECT["dependencies"]))
    monkeypatch.setattr("warp.__version__", "1.17.0")
    with pytest.raises(ImportError, match=f"^This file needs warp-lang {oldest} or newer, but 1.17.0 is installed.$"):
        exec(export(layer), {})


@pytest.mark.parametrize("export", [export_layer, export_short])
@pytest.mark.parametrize("layer", LAYERS)
def test_joining_the_files_makes_no_names_clash(layer, export):
    """Running the file would not show a clash in the lines that only CUDA reaches."""
    module = ast.parse(export(layer))
    definitions = collections.Counter(name for statement in module.body for name in defined_names([statement]))
    assert [name for name, count in definitions.items() if count > 1] == []
    # A keyword or a member that shares a helper's name gets its underscore, and `owner.member` does not.
    renamed = {node.arg for node in ast.walk(module) if isinstance(node, ast.keyword)}
    for members in (node.body for node in ast.walk(module) if isinstance(node, ast.ClassDef)):
        renamed |= defined_names(members) | {node.target.id for node in members if isinstance(node, ast.AnnAssign)}
    assert not renamed & definitions.keys()


def test_the_short_files_are_short(capsys):
    for layer, most_lines in (("ball_query", 330), ("neighbor_list", 330), ("layer_norm", 150)):
        assert main(["export", layer, "--short"]) == 0
        lines = (ROOT / "gpulab" / "short" / f"{layer}.py").read_text().splitlines()
        assert 50 < len(lines) <= most_lines
        assert 50 < len(capsys.readouterr().out.splitlines()) <= len(lines) + 10  # the header and the check of Warp


def test_the_short_files_can_share_a_notebook():
    """A name that two of them define must mean the same in both, and only the public ones can meet the user's."""
    meanings = collections.defaultdict(set)
    for statement in (statement for layer in LAYERS for statement in ast.parse(export_short(layer)).body):
        for name in defined_names([statement]):
            meanings[name].add(ast.unparse(statement))
    assert [name for name, texts in meanings.items() if len(texts) > 1] == []
    public = {"ball_query", "BallQueryResult", "neighbor_list", "NeighborListResult", "LayerNorm"}
    assert {name for name in meanings if not name.startswith("_")} == public


def test_a_pasted_search_takes_its_cuda_path_in_lockstep(cuda_compiler, tmp_path):
    (tmp_path / "pasted.py").write_text(export_layer("ball_query"))
    code = """
import torch, pasted, gpulab, gpulab.workbook as wb
points = torch.rand(300, 3)
for module in (pasted, gpulab):
    with wb.lockstep() as run:
        wb.check_ball_query(module.ball_query(points, points, 0.1, 4).indices, points, points, 0.1)
    print(*(counts.launches for name, counts in run.kernels.items() if name.endswith("curve_keys")))
"""
    assert run_python(code, cwd=tmp_path) == "2\n2\n"  # the CPU path sorts the points once, and not the queries


@pytest.mark.slow
def test_all_pasted_twice_into_a_notebook_beside_the_package(tmp_path):
    checks = "\n".join(CHECKS.values())
    cells = [
        "import gpulab, sys, torch",
        *map(export_layer, LAYERS),
        checks,
        *map(export_layer, LAYERS),
        "launch = wrap = gap = within = WIDTH = None  # the reader's own names",
        checks,
        *map(export_short, LAYERS),
        *SHORT_CHECKS.values(),
        "assert gpulab.neighbor_list(torch.eye(3), 2).num_pairs == 6",
        "assert torch.ops.gpulab.ball_query is not torch.ops.gpulab___main__.ball_query",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=400)
    assert notebook.cells[-1].execution_count == len(cells)


def test_a_file_holds_only_those_private_names_of_torch_that_it_needs():
    assert "_assert_async" in export_layer("neighbor_list") and "_assert_async" not in export_layer("layer_norm")
    assert not any("FakeTensorMode" in export_layer(layer) for layer in LAYERS)


def test_a_definition_that_is_dropped_takes_its_decorators_along():
    source = Source("", [], [], set(), "@first\n@second\ndef dropped(): pass\ndef kept(): pass\n")
    assert only_needed(source, {"kept"}).code == "def kept(): pass"
