"""What a call of LayerNorm costs the host: both passes on 4 x 128 values, where the arithmetic is next to nothing.

Run it with `make host-cost`. It needs no GPU: Transformer Engine's Python runs on substitutes for its kernels.
"""

from unittest import mock

import torch

from gpulab import LayerNorm
from gpulab.benchmarks.engine_on_cpu import engine_on_cpu
from gpulab.benchmarks.layer_norm import both_passes
from gpulab.layers import layer_norm
from gpulab.workbook.measure.timing import Timings, compare

BARE = "Transformer Engine's module, on substitute kernels"
WRAPPED = "gpulab's wrapper, on substitute kernels"


def host_costs(repeats: int = 3000) -> Timings:
    x, dy = torch.randn(4, 128, requires_grad=True), torch.randn(4, 128)
    with engine_on_cpu() as library, mock.patch.object(layer_norm, "device_obstacle", lambda backend, device: None):
        layers = {
            BARE: library.LayerNorm(128, device="cpu"),
            WRAPPED: LayerNorm(128, backend="transformer_engine"),
            "gpulab, auto": LayerNorm(128),
            "nn.LayerNorm": torch.nn.LayerNorm(128),
        }
        return compare({name: both_passes(layer, x, dy) for name, layer in layers.items()}, repeats=repeats, warmup=20)


if __name__ == "__main__":
    torch.set_num_threads(1)  # waking other threads would cost more than these few values do
    timings = host_costs()
    print(timings)
    print(f"The wrapper takes {timings[WRAPPED].median / timings[BARE].median:.2f}x the time of the bare module.")
