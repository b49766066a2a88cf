"""The short LayerNorm against scipy and torch in float64, within the limits that it states."""

import pytest
import scipy.stats
import torch

from gpulab.short.layer_norm import LayerNorm
from gpulab.workbook import check_close, lockstep
from tests.helpers import on_side_stream, rand

WIDTH = 37  # not a whole number of warps


def results(layer, x, dy):
    x = x.detach().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, [x, layer.weight, layer.bias], dy)


def check_against_float64(x, dy):
    layer = LayerNorm(x.shape[-1], eps=1e-3, device=x.device)
    exact = torch.nn.LayerNorm(x.shape[-1], eps=1e-3, dtype=torch.float64)
    torch.nn.init.normal_(exact.weight)
    torch.nn.init.normal_(exact.bias)
    layer.load_state_dict(exact.state_dict())
    for got, expected in zip(results(layer, x, dy), results(exact, x.cpu().double(), dy.cpu().double()), strict=True):
        check_close(got, expected, 1e-5)


@pytest.mark.parametrize("rows", [(), (0,), (1,), (3, 43)], ids=str)
def test_both_passes_agree_with_torch_in_float64(every_build, rows):
    x, dy = (rand((*rows, WIDTH), seed=seed, device=every_build) for seed in range(2))
    check_against_float64(x, dy)


def test_the_widest_row(device):
    check_against_float64(rand(70, 1024, device=device), rand(70, 1024, seed=1, device=device))


def test_a_transposed_input_and_a_broadcast_gradient(device):
    check_against_float64(rand(WIDTH, 70, device=device).T, rand(70, 1, seed=1, device=device).expand(70, WIDTH))


def test_a_large_mean_does_not_swamp_the_variance(every_build):
    x = torch.randn(9, WIDTH, device=every_build) + 1000
    y = LayerNorm(WIDTH, eps=0, device=every_build)(x)
    check_close(y, scipy.stats.zscore(x.cpu().double().numpy(), axis=1), 1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_under_autocast_half_precision_is_normalized_in_float32(device, dtype):
    x, dy = rand(70, WIDTH, device=device).to(dtype), rand(70, WIDTH, seed=1, device=device)
    with torch.autocast(device.type, dtype):
        y, dx, dweight, dbias = results(LayerNorm(WIDTH, device=device), x, dy)
    exact = results(torch.nn.LayerNorm(WIDTH, dtype=torch.float64), x.cpu().double(), dy.cpu().double())
    assert (y.dtype, dx.dtype) == (torch.float32, dtype)
    tolerances = (1e-5, torch.finfo(dtype).eps, 1e-5, 1e-5)
    for got, expected, tolerance in zip((y, dx, dweight, dbias), exact, tolerances, strict=True):
        check_close(got, expected, tolerance)


def test_autocast_does_not_round_float64():
    with torch.autocast("cpu"), pytest.raises(TypeError, match="input must be a float32 tensor, got torch.float64"):
        LayerNorm(4)(torch.ones(4).double())


def test_loads_are_coalesced_and_the_sum_needs_no_atomics(cuda_compiler):
    with lockstep() as run:
        results(LayerNorm(WIDTH), rand(130, WIDTH), rand(130, WIDTH))
    assert run.total.launches == 2 and run.total.atomics == 0
    assert run.total.load_sectors <= 4 * run.total.load_requests


def test_it_follows_torchs_stream(cuda):
    x, layer = rand(500, WIDTH, device=cuda), LayerNorm(WIDTH, device=cuda)
    assert torch.equal(on_side_stream(layer, x), layer(x))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: LayerNorm(1025), "from 1 to 1,024"),
        (lambda: LayerNorm(0), "from 1 to 1,024"),
        (lambda: LayerNorm((2, 3)), "must be an int"),
        (lambda: LayerNorm(4, eps=-1), "eps must be"),
        (lambda: LayerNorm(4)(torch.ones(4).half()), "input must be a float32 tensor, got torch.float16"),
        (lambda: LayerNorm(4)([1.0] * 4), "input must be a float32 tensor"),
        (lambda: LayerNorm(4).double()(torch.ones(4)), "weight must be a float32 tensor"),
        (lambda: LayerNorm(4)(torch.ones(4, 2)), r"rows of 4 values, got \(4, 2\)"),
        (lambda: LayerNorm(4)(torch.ones(4).expand(50_000_001, 4)), "up to 50,000,000 rows"),
        (lambda: LayerNorm(4)(torch.ones(4, device="meta")), "must be on cpu"),
    ],
)
def test_it_enforces_its_limits(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_second_derivative_is_refused():
    x = rand(2, WIDTH).requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(LayerNorm(WIDTH)(x).sum(), x, create_graph=True)
