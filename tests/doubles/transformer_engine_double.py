"""A test double with the signature and the quirks of `transformer_engine.pytorch.LayerNorm` 2.21, on the CPU."""

import torch
from torch.autograd.function import once_differentiable

calls = {"forward": 0, "backward": 0}


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, module):
        calls["forward"] += 1
        dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else weight.dtype
        assert dtype != torch.float64 and x.numel() > 0, "the real kernel cannot do this"
        rows = x.contiguous().to(dtype).view(-1, weight.numel())
        y, mean, rstd = torch.native_layer_norm(rows.float(), rows.shape[1:], weight.float(), bias.float(), module.eps)
        ctx.save_for_backward(rows, mean, rstd)
        ctx.module = module
        return y.to(dtype).view(x.shape)  # a view, so changing it in place raises

    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        calls["backward"] += 1
        rows, mean, rstd = saved = ctx.saved_tensors
        weight = ctx.module.weight.float()  # read now, not in the forward pass
        grads = torch.ops.aten.native_layer_norm_backward(
            dy.float().reshape(rows.shape), rows.float(), rows.shape[1:], mean, rstd, weight, weight, [True] * 3
        )
        dtype = rows.dtype
        for tensor in saved:  # freed by hand, so a second backward pass raises
            tensor.data = tensor.new_empty(0)
        return grads[0].to(dtype).view(dy.shape), grads[1].to(dtype), grads[2].to(dtype), None


class LayerNorm(torch.nn.Module):
    def __init__(
        self,
        normalized_shape=None,
        eps=1e-5,
        sequence_parallel=None,
        params_dtype=None,
        zero_centered_gamma=False,
        hidden_size=None,
        *,
        device=None,
        dtype=None,
        sm_margin=0,
    ):
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(normalized_shape, device=device or "cuda", dtype=dtype))
        self.bias = torch.nn.Parameter(torch.zeros_like(self.weight))

    @torch.compiler.disable
    def forward(self, x):
        return Kernel.apply(x, self.weight, self.bias, self)

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        assert state.dtype == torch.uint8
