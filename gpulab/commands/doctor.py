"""`gpulab doctor`: try each back end on a tiny problem, and say why one does not work and what to do."""

import importlib
import importlib.metadata
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import gpulab
from gpulab.models import MeshGraphNet
from gpulab.models.message_passing import dgl_lacks_torchs_allocator


class Finding(NamedTuple):
    name: str
    works: bool
    detail: str

    def __str__(self) -> str:
        return f"{'works' if self.works else 'no':<6} {self.name:<19} {self.detail}"


def driver_version() -> str | None:
    if shutil.which("nvidia-smi") is None:
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    return answer.stdout.split()[0] if answer.returncode == 0 and answer.stdout.strip() else None


def torch_on_cuda() -> str:
    driver = driver_version()
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, driver {driver or 'unknown'}"
    if driver is None:
        raise RuntimeError("no NVIDIA driver answers. Every lesson runs on the CPU; for a GPU see docs/gpu-setup.md")
    built = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "for the CPU only"
    raise RuntimeError(
        f"the driver is {driver}, and torch is built {built}. Install a build that matches it, from pytorch.org"
    )


def warp_driver_advice(toolkit: tuple[int, int], driver: str | None) -> str | None:
    needed = 580 if toolkit[0] >= 13 else 525
    need = f"this Warp, built with CUDA {toolkit[0]}.{toolkit[1]}, needs driver R{needed} or newer"
    if driver is None:
        return f"no NVIDIA driver answers, and {need}"
    if int(driver.split(".")[0]) < needed:
        remedy = "Upgrade the driver" + ", or install a +cu12 wheel from Warp's GitHub releases" * (toolkit[0] >= 13)
        return f"{need}, found {driver}. {remedy}"
    return None


def warp_on(device: str) -> str:
    search = gpulab.ball_query  # raises if Warp is missing
    warp = importlib.import_module("warp")
    if device == "cuda":
        from gpulab.layers.search.compiling import compiling

        with compiling():  # which starts Warp quietly
            toolkit = warp.get_cuda_toolkit_version() or (13, 0)
        driver = driver_version()
        # A container may have a driver, but no nvidia-smi to name it.
        if (driver or not torch.cuda.is_available()) and (advice := warp_driver_advice(toolkit, driver)):
            raise RuntimeError(advice)
        torch_on_cuda()
    points = torch.eye(3, device=device)
    torch.testing.assert_close(search(points, points, 1.0, 1).indices.cpu(), torch.arange(3)[:, None])
    return f"warp-lang {warp.__version__}"


def layer_norm_on(backend: str, device: str) -> str:
    """Both passes, since a library may compile each one's kernels only when it first runs."""
    x, dy = torch.randn(4, 128, device=device, requires_grad=True), torch.randn(4, 128, device=device)
    results = []
    for layer in (gpulab.LayerNorm(128, device=device, backend=backend), torch.nn.LayerNorm(128, device=device)):
        y = layer(x)
        results.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], dy)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    where = "on CUDA" if device == "cuda" else "in the interpreter: right, but slow"
    return f"{backend} {importlib.import_module(backend).__version__} {where}"


def graph_library_on(backend: str, package: str, device: str) -> str:
    model = MeshGraphNet(1, 1, 1, hidden=4, layers=1, backend=backend).to(device)
    features = torch.ones(2, 1, device=device)
    model(features, features, torch.tensor([[0, 1], [1, 0]], device=device)).sum().backward()
    found = f"{package} {importlib.metadata.version(package)} on {device}"
    if backend == "dgl" and dgl_lacks_torchs_allocator(torch.device(device)):
        return f"{found}, but slowed: it was built for another torch, and cannot use this one's allocator"
    return found


def workbook_packages() -> str:
    names = ("scipy", "matplotlib", "jupyterlab", "nbval", "ase", "meshio", "pyvista", "openmm")
    try:
        found = [f"{name} {importlib.metadata.version(name)}" for name in names]
    except importlib.metadata.PackageNotFoundError as error:
        raise RuntimeError(f'{error.name} is missing. In a checkout: pip install ".[workbook]"') from error
    return ", ".join(found[:3])


def examine() -> list[Finding]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    trials: dict[str, Callable[[], str]] = {
        "torch on CUDA": torch_on_cuda,
        "Warp on the CPU": partial(warp_on, "cpu"),
        "Warp on CUDA": partial(warp_on, "cuda"),
        "Transformer Engine": partial(layer_norm_on, "transformer_engine", device),
        "Triton": partial(layer_norm_on, "triton", device),
        "DGL": partial(graph_library_on, "dgl", "dgl", device),
        "PyTorch Geometric": partial(graph_library_on, "pyg", "torch-geometric", device),
        "the workbook": workbook_packages,
    }
    findings = []
    for name, trial in trials.items():
        try:
            findings.append(Finding(name, True, trial()))
        except Exception as error:
            findings.append(Finding(name, False, str(error) or type(error).__name__))
    return findings


def run(strict: bool) -> int:
    findings = examine()
    print(*findings, sep="\n")
    return int(strict and not all(finding.works for finding in findings))
