"""One training step of MeshGraphNet for each graph library and LayerNorm: float32, or float16 autocast on CUDA."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from gpulab import LayerNorm
from gpulab.benchmarks.layer_norm import why_untimed
from gpulab.benchmarks.runner import Workload
from gpulab.models import MeshGraphNet
from gpulab.models.message_passing import GRAPHS
from gpulab.workbook.flow import Flow, cylinder_flow
from gpulab.workbook.geometry import cylinder_mesh
from gpulab.workbook.timing import Contenders

BARS = {  # graph back end, LayerNorm back end (None for nn.LayerNorm)
    "DGL + nn.LayerNorm": ("dgl", None),
    "DGL + Transformer Engine": ("dgl", "transformer_engine"),
    "PyG + nn.LayerNorm": ("pyg", None),
    "PyG + Transformer Engine": ("pyg", "transformer_engine"),
    "PyG + torch's kernel, half output": ("pyg", "torch"),
    "fused + nn.LayerNorm": ("fused", None),
    "fused + Triton": ("fused", "triton"),
}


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
    norm: Any = partial(LayerNorm, backend=kernel) if kernel else torch.nn.LayerNorm
    model = MeshGraphNet(6, 3, 3, backend=backend, norm=norm, **options).to(device)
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


def workloads(device: torch.device, full: bool) -> Iterator[Workload]:
    on_gpu = device.type == "cuda"

    def bars(nodes: int) -> Contenders:
        flow = cylinder_flow(cylinder_mesh(nodes)).to(device)
        return {name: training_step(flow, backend, kernel, on_gpu) for name, (backend, kernel) in BARS.items()}

    def low_memory() -> Contenders:
        return {
            "fused, low_memory": training_step(
                cylinder_flow(cylinder_mesh(200_400)).to(device), "fused", low_memory=True
            )
        }

    for nodes in (10_000, 50_000, 100_000, 200_000) if on_gpu else (2_500, 10_000):
        yield Workload(f"{nodes:,} nodes", nodes, partial(bars, nodes), 5)
    if full:
        yield Workload("200k nodes, low memory, float32", 200_400, low_memory, 3 if on_gpu else 0)
