"""One training step of MeshGraphNet for each graph library and LayerNorm: float32, or float16 autocast on CUDA."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from gpulab import LayerNorm
from gpulab.benchmarks.layer_norm import bare_layer_norm, why_untimed
from gpulab.benchmarks.runner import Workload
from gpulab.models import MeshGraphNet
from gpulab.models.meshgraphnet import Norm
from gpulab.models.message_passing import GRAPHS, dgl_lacks_torchs_allocator
from gpulab.workbook.data.flow import Flow, cylinder_flow
from gpulab.workbook.data.geometry import cylinder_mesh
from gpulab.workbook.lessons.sizes import sizes_for
from gpulab.workbook.measure.timing import Contenders

BARS = {  # graph back end, LayerNorm kernel (see `norm_for`)
    "DGL + nn.LayerNorm": ("dgl", None),
    "DGL + Transformer Engine": ("dgl", "transformer_engine"),
    "PyG + nn.LayerNorm": ("pyg", None),
    "PyG + Transformer Engine": ("pyg", "transformer_engine"),
    "PyG + torch's kernel, half output": ("pyg", "torch"),
    "fused + nn.LayerNorm": ("fused", None),
    "fused + Triton": ("fused", "triton"),
}
HANDICAPPED_DGL = "DGL (no torch allocator)"


def norm_for(kernel: str | None, device: torch.device) -> Norm:
    """The published bars use `nn.LayerNorm` and Transformer Engine's own module. The others use our layer."""
    if kernel is None:
        return torch.nn.LayerNorm
    if kernel == "transformer_engine":
        return partial(bare_layer_norm, device=device)
    return partial(LayerNorm, backend=kernel)


def training_step(
    flow: Flow, backend: str, kernel: str | None = None, half: bool = False, **options: Any
) -> Callable[[], object] | str:
    """A function that runs one optimizer step, or the reason why this machine cannot."""
    device = flow.nodes.device
    if kernel and (reason := why_untimed(kernel, device)):
        return reason
    try:
        GRAPHS[backend](flow.edge_index[:, :0], 1, 1)
    except RuntimeError as error:  # its library cannot run here
        return str(error)
    model = MeshGraphNet(6, 3, 3, backend=backend, norm=norm_for(kernel, device), **options).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=half)

    def step() -> None:
        with torch.autocast(device.type, torch.float16, enabled=half):
            loss = torch.nn.functional.mse_loss(model(flow.nodes, flow.edges, flow.edge_index).float(), flow.target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def training_steps(flow: Flow, bars: Mapping[str, tuple[str, str | None]], half: bool, **options: Any) -> Contenders:
    """A step for each bar. A DGL that is slower than the published one says so in its name, which results keep."""
    steps = {}
    for name, (backend, kernel) in bars.items():
        step = training_step(flow, backend, kernel, half, **options)
        if backend == "dgl" and callable(step) and dgl_lacks_torchs_allocator(flow.nodes.device):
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
