"""A warp of 32 threads normalizes each row, and reads it once. The backward pass sums the parameters' gradients in
two stages: each warp adds up its own rows, and torch adds up the warps.

Limits, all checked: float32; the last dimension only, of 1 to 1,024 values; up to 50 million rows; no second
derivative. Under autocast it also takes half-precision input, and returns float32, as torch's does on CUDA. It always
has a weight and a bias, and compiles once for each width. A CPU uses one core.
"""

import functools
import math
from typing import Any

import torch
import warp as wp

__all__ = ["LayerNorm"]

MAX_WIDTH = 1024  # a row must fit in one warp's registers
MAX_ROWS = 50_000_000  # so that a thread's number fits in 32 bits
ROWS_PER_WARP = 64  # in the backward pass


@functools.cache
def norm_kernels(width: int) -> tuple[wp.Kernel, wp.Kernel]:
    """The size of a tile must be known when a kernel is compiled."""

    @wp.kernel(enable_backward=False, module="unique")
    def normalize(
        x: wp.array2d[float],
        weight: wp.array[float],
        bias: wp.array[float],
        eps: float,
        y: wp.array2d[float],
        means: wp.array[float],
        scales: wp.array[float],
    ) -> None:
        row, lane = wp.tid()
        values = wp.tile_load(x[row], width)
        mean = wp.tile_sum(values)[0] / float(width)
        # The mean is taken away before squaring, or a large one would swamp the variance.
        centered = values - wp.tile_full(width, mean, dtype=float)
        variance = wp.tile_sum(centered * centered)[0] / float(width)
        scale = 1.0 / wp.sqrt(variance + eps)
        wp.tile_store(y[row], centered * scale * wp.tile_load(weight, width) + wp.tile_load(bias, width))
        if lane == 0:
            means[row] = mean
            scales[row] = scale

    @wp.kernel(enable_backward=False, module="unique")
    def differentiate(
        dy: wp.array2d[float],
        x: wp.array2d[float],
        weight: wp.array[float],
        means: wp.array[float],
        scales: wp.array[float],
        dx: wp.array2d[float],
        dweights: wp.array2d[float],
        dbiases: wp.array2d[float],
    ) -> None:
        warp = wp.tid()
        weights = wp.tile_load(weight, width)
        dweight = wp.tile_zeros(width, dtype=float)
        dbias = wp.tile_zeros(width, dtype=float)
        for row in range(warp, x.shape[0], dweights.shape[0]):
            upstream = wp.tile_load(dy[row], width)
            centered = wp.tile_load(x[row], width) - wp.tile_full(width, means[row], dtype=float)
            normalized = centered * scales[row]
            g = upstream * weights
            shift = wp.tile_sum(g)[0] / float(width)
            stretch = wp.tile_sum(g * normalized)[0] / float(width)
            remainder = g - wp.tile_full(width, shift, dtype=float) - normalized * stretch
            wp.tile_store(dx[row], remainder * scales[row])
            dweight += upstream * normalized
            dbias += upstream
        wp.tile_store(dweights[warp], dweight)
        wp.tile_store(dbiases[warp], dbias)

    return normalize, differentiate


# Wrappers are kept, because dropping one unregisters its stream from Warp.
warp_stream = functools.cache(wp.stream_from_torch)


def launch_warps(kernel: wp.Kernel, warps: int, *inputs: Any) -> None:
    """On CUDA, use torch's stream. On a CPU, Warp gives each block one thread in place of 32."""
    wp.init()
    device = inputs[0].device
    stream = warp_stream(torch.cuda.current_stream(device)) if device.type == "cuda" else None
    inputs = tuple(value.detach() if isinstance(value, torch.Tensor) else value for value in inputs)
    wp.launch_tiled(kernel, dim=[warps], inputs=inputs, device=str(device), stream=stream, block_dim=32)


class NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> torch.Tensor:
        rows, width = x.shape
        normalize, _ = norm_kernels(width)
        y, means, scales = torch.empty_like(x), x.new_empty(rows), x.new_empty(rows)
        launch_warps(normalize, rows, x, weight, bias, eps, y, means, scales)
        ctx.save_for_backward(x, weight, means, scales)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("the short LayerNorm has no second derivative, so create_graph must be False")
        x, weight, means, scales = ctx.saved_tensors
        rows, width = x.shape
        _, differentiate = norm_kernels(width)
        warps = math.ceil(rows / ROWS_PER_WARP)
        dx, dweights, dbiases = torch.empty_like(x), x.new_empty(warps, width), x.new_empty(warps, width)
        launch_warps(differentiate, warps, grads[0].contiguous(), x, weight, means, scales, dx, dweights, dbiases)
        return dx, dweights.sum(0), dbiases.sum(0), None


class LayerNorm(torch.nn.LayerNorm):
    """`nn.LayerNorm` over the last dimension, with the same parameters and `state_dict`."""

    def __init__(self, normalized_shape: int, eps: float = 1e-5, *, device: Any = None) -> None:
        if not (type(normalized_shape) is int and 1 <= normalized_shape <= MAX_WIDTH):
            raise ValueError(f"normalized_shape must be an int from 1 to {MAX_WIDTH:,}, got {normalized_shape!r}")
        if not 0 <= eps < math.inf:
            raise ValueError(f"eps must be finite and not negative, got {eps}")
        super().__init__(normalized_shape, eps, device=device)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        (width,) = self.normalized_shape
        is_half = isinstance(input, torch.Tensor) and input.dtype in (torch.float16, torch.bfloat16)
        if is_half and torch.is_autocast_enabled(input.device.type):
            input = input.float()
        for name, given in (("input", input), ("weight", self.weight), ("bias", self.bias)):
            if not isinstance(given, torch.Tensor) or given.dtype != torch.float32:
                raise TypeError(f"{name} must be a float32 tensor, got {getattr(given, 'dtype', type(given))}")
        if input.device != self.weight.device:
            raise ValueError(f"input must be on {self.weight.device} like the layer, got {input.device}")
        if input.shape[-1:] != (width,) or input.numel() > MAX_ROWS * width:
            raise ValueError(f"input must be up to {MAX_ROWS:,} rows of {width} values, got {tuple(input.shape)}")
        x = input.reshape(-1, width).contiguous()
        return NormFunction.apply(x, self.weight.contiguous(), self.bias.contiguous(), self.eps).view(input.shape)
