"""Triton's kernels for the tests of `bytes_moved`, and a custom op that mixes one with torch's ops."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n", "rounds"])
def mixed(x, index, weights, again, out, sums, n, rounds):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    inside = i < n
    gathered = tl.load(x + tl.load(index + i, inside), inside)
    value = gathered * tl.load(weights) + tl.load(weights + 1) * tl.load(weights + 2)
    tl.atomic_add(sums + i, value, inside)
    for round in range(rounds):
        tl.store(out + round * n + i, value + tl.load(again + i, inside), inside)


@triton.jit
def scale_rows(x, weight, factor, out):
    columns = tl.arange(0, 32)
    i = tl.program_id(0) * 32 + columns
    tl.store(out + i, factor * tl.load(x + i) * tl.load(weight + columns))


def scaled(x, weight):
    scale_rows[(len(x),)](x, weight, 1.0, out := torch.empty_like(x), num_warps=1)
    return out


@torch.library.custom_op("traffic_test::scaled_exp", mutates_args=())
def scaled_exp(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return scaled(x.exp(), weight)


@torch.library.custom_op("traffic_test::scaled_exp_backward", mutates_args=())
def scaled_exp_backward(dy: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    product = dy * x.exp()
    return scaled(product, weight), product.sum(0)


scaled_exp.register_autograd(
    lambda ctx, dy: scaled_exp_backward(dy, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
