import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PRETENDED = "tests.pretend_gpu" in sys.modules


def run_python(code, *args, cwd=ROOT, timeout=400, **environment):
    """Run code in a new process, and return its stdout. A value of None removes a variable."""
    env = {name: value for name, value in {**os.environ, **environment}.items() if value is not None}
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def real_data(name):
    path = Path(os.environ.get("GPULAB_DATA", "")) / name
    if "GPULAB_DATA" not in os.environ or not path.exists():
        pytest.skip(f"needs {name} under GPULAB_DATA")
    return path


def rand(*shape, seed=0, **options):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(
        **{"dtype": torch.float32, **options}
    )


def assert_same(first, second):
    for a, b in zip(first, second, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def replayed(function, inputs, new_inputs):
    """Capture `function()` in a CUDA graph, overwrite its inputs, and replay it."""
    function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = function()
    for old, new in zip(inputs, new_inputs, strict=True):
        old.copy_(new)
    graph.replay()
    return result


def on_side_stream(function, points):
    """Call `function` on points that a busy side stream has yet to write."""
    late, stream = torch.zeros_like(points), torch.cuda.Stream()
    function(points)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        result = function(late.copy_(points))
    stream.synchronize()
    return result


CLOUDS = ["uniform", "graded", "stray", "far clusters", "flat", "copies"]


def cloud(kind, size, dim, seed, dtype):
    points = rand(size, dim, seed=seed, dtype=torch.float64) - 0.5
    if kind == "graded":
        points *= 1e-5 ** rand(size, 1, seed=seed + 1, dtype=torch.float64)
    elif kind == "stray":
        points[:1] = -3e30
    elif kind == "far clusters":
        points += 3e4 * (torch.arange(size) % 3)[:, None]
    elif kind == "flat":
        points[:, 0] = 0.25
    elif kind == "copies":
        points = points[torch.arange(size) % 5]
    return points.to(dtype)


def own_lines(lines):
    """With torch 2.10, Gloo greets each rank on stdout."""
    return (line for line in lines if line.strip() and "[Gloo]" not in line and "peer ranks" not in line)
