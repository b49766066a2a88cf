"""One training step of MeshGraphNet for each bar of Fig. 10, and ours: float32, or float16 autocast on CUDA."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from gpulab import LayerNorm
from gpulab.benchmarks.compiling import compile_parts, why_not_compiled
from gpulab.benchmarks.layer_norm import bare_layer_norm, why_untimed
from gpulab.benchmarks.runner import Workload
from gpulab.layers.layer_norm.backends import import_fault
from gpulab.models import MeshGraphNet
from gpulab.models.meshgraphnet import Norm
from gpulab.models.message_passing import GRAPHS, ONE_PIECE, dgl_lacks_torchs_allocator
from gpulab.workbook.data.flow import Flow, cylinder_flow
from gpulab.workbook.data.geometry import cylinder_mesh
from gpulab.workbook.lessons.sizes import sizes_for
from gpulab.workbook.measure.timing import Contenders


class Bar(NamedTuple):
    backend: str
    kernel: str | None = None  # of the LayerNorm: see `norm_for`
    compiled: bool = False


BARS = {
    "DGL + nn.LayerNorm": Bar("dgl"),
    "DGL + Transformer Engine": Bar("dgl", "transformer_engine"),
    "PyG + nn.LayerNorm": Bar("pyg"),
    "PyG + Transformer Engine": Bar("pyg", "transformer_engine"),
    "PyG + torch's kernel, half output": Bar("pyg", "torch"),
    "PyG, torch.compile": Bar("pyg", "auto", compiled=True),
    "fused": Bar("fused", "auto"),
    "fused, torch.compile": Bar("fused", "auto", compiled=True),
    "triton": Bar("triton", "auto"),
}
HANDICAPPED_DGL = "DGL (no torch allocator)"


def norm_for(kernel: str | None, device: torch.device) -> Norm:
    """The published bars use `nn.LayerNorm` and Transformer Engine's own module. The others use our layer."""
    if kernel is None:
        return torch.nn.LayerNorm
    if kernel == "transformer_engine":
        return partial(bare_layer_norm, device=device)
    return partial(LayerNorm, backend=kernel)


def why_triton_is_untimed(device: torch.device) -> str | None:
    """Lockstep and Triton's interpreter check answers, but say nothing about speed."""
    if device.type != "cuda":
        return "needs a CUDA device"
    if reason := import_fault("triton"):
        return f"needs Triton, and {reason}"
    if importlib.import_module("triton").knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, and the interpreter is never timed"
    flow = cylinder_flow(cylinder_mesh(50)).to(device)
    model = MeshGraphNet(6, 3, 3, layers=1, backend="triton").to(device)
    try:
        with torch.autocast(device.type, torch.float16):
            output = model(flow.nodes, flow.edges, flow.edge_index)
        output.sum().backward()
    except Exception as error:
        if "backend='triton' cannot run" in str(error):  # any other error is a fault, which the step itself will show
            return str(error)
    return None


def why_not_run(bar: Bar, flow: Flow) -> str | None:
    device = flow.nodes.device
    if bar.backend == "triton":
        return why_triton_is_untimed(device)
    if bar.kernel not in (None, "auto") and (reason := why_untimed(bar.kernel, device)):
        return reason
    try:
        GRAPHS[bar.backend](flow.edge_index[:, :0], 1, 1)
    except RuntimeError as error:  # its library cannot run here
        return str(error)
    return why_not_compiled(device) if bar.compiled else None


def training_step(
    flow: Flow, backend: str, kernel: str | None = None, compiled: bool = False, *, half: bool = False, **options: Any
) -> Callable[[], object] | str:
    """A function that runs one optimizer step, or the reason why this machine cannot. Its first call compiles."""
    device = flow.nodes.device
    if reason := why_not_run(Bar(backend, kernel, compiled), flow):
        return reason
    model = MeshGraphNet(6, 3, 3, backend=backend, norm=norm_for(kernel, device), **options).to(device)
    forward = partial(model, flow.nodes, flow.edges, flow.edge_index)
    if compiled:
        compile_parts(model)
        graph = GRAPHS[backend](flow.edge_index, len(flow.nodes), ONE_PIECE)  # as when the whole model is compiled
        forward = partial(model._run, graph, flow.nodes, flow.edges)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=half)

    def step() -> None:
        with torch.autocast(device.type, torch.float16, enabled=half):
            loss = torch.nn.functional.mse_loss(forward().float(), flow.target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def training_steps(flow: Flow, bars: Mapping[str, Bar], half: bool, **options: Any) -> Contenders:
    """A step for each bar. A DGL that is slower than the published one says so in its name, which results keep."""
    steps = {}
    for name, bar in bars.items():
        step = training_step(flow, *bar, half=half, **options)
        if bar.backend == "dgl" and callable(step) and dgl_lacks_torchs_allocator(flow.nodes.device):
            name = name.replace("DGL", HANDICAPPED_DGL)
        steps[name] = step
    return steps


def workloads(device: torch.device, full: bool) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"

    def bars(nodes: int) -> Contenders:
        return training_steps(cylinder_flow(cylinder_mesh(nodes)).to(device), BARS, on_gpu)

    def low_memory() -> Contenders:
        flow = cylinder_flow(cylinder_mesh(200_400)).to(device)
        return {"fused, low_memory": training_step(flow, "fused", low_memory=True)}

    smallest = min(10_000, sizes_for(device).fig_10_nodes[0])  # so that a small GPU has one that fits
    for nodes in (smallest, 50_000, 100_000, 200_000) if on_gpu else (2_500, 10_000):
        yield Workload(f"{nodes:,} nodes", nodes, partial(bars, nodes), 5)
    if full:
        yield Workload("200k nodes, low memory, float32", 200_400, low_memory, 3 if on_gpu else 0)
