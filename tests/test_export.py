import subprocess
import sys

import nbclient
import nbformat
import pytest

from gpulab.export import LAYERS, export_layer
from tests.helpers import run_python

CHECKS = {
    "ball_query": """
points = torch.rand(400, 3, generator=torch.Generator().manual_seed(0))
nearest = torch.cdist(points.double(), points.double()).topk(2, largest=False).indices
assert torch.equal(BallQuery(9, 2)(points, points).indices, nearest)
""",
    "neighbor_list": """
assert neighbor_list(torch.zeros(1, 3), 3, cell=2 * torch.eye(3)).num_pairs == 18
try: neighbor_list(torch.zeros(1, 2), 3)
except ValueError as error: assert "2,147" in str(error)
""",
    "layer_norm": """
x = torch.rand(3, 8, device="cuda" if torch.cuda.is_available() else "cpu")
for backend in ("auto", "triton") if sys.platform == "linux" else ("auto",):
    y = LayerNorm(8, device=x.device, backend=backend)(x)
    torch.testing.assert_close(y, torch.nn.functional.layer_norm(x, (8,)))
""",
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_file_runs_in_an_empty_folder_without_gpulab(tmp_path, layer):
    source = export_layer(layer)
    (tmp_path / "pasted.py").write_text(source)
    assert "MIT License" in source[:400] and "Tested with torch 2." in source[:400]
    subprocess.run(
        [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F", "pasted.py"], cwd=tmp_path, check=True
    )
    absent = ["gpulab", "scipy", *["warp"] * (layer == "layer_norm")]
    run_python(
        f"import sys, torch; sys.modules.update(dict.fromkeys({absent})); from pasted import *\n{CHECKS[layer]}",
        cwd=tmp_path,
    )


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
    assert run_python(code, cwd=tmp_path) == "4\n4\n"  # the CPU path sorts the points once, and not the queries


def test_all_pasted_twice_into_a_notebook_beside_the_package(tmp_path):
    checks = "\n".join(CHECKS.values())
    cells = [
        "import gpulab, sys, torch",
        *map(export_layer, LAYERS),
        checks,
        *map(export_layer, LAYERS),
        "launch = wrap = gap = within = WIDTH = None  # the reader's own names",
        checks,
        "assert gpulab.neighbor_list(torch.eye(3), 2).num_pairs == 6",
        "assert torch.ops.gpulab.ball_query is not torch.ops.gpulab___main__.ball_query",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=400)
    assert notebook.cells[-1].execution_count == len(cells)
