"""`nn.LayerNorm` with a choice of kernel at each call: Transformer Engine's, ours in Triton, or torch's."""

import contextlib
import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch

from gpulab.layers.layer_norm_derivatives import torch_layer_norm, written_out, written_out_gradients
from gpulab.layers.layer_norm_engine import TransformerEnginePass, check_engine_weight, import_engine, kernel_failure
from gpulab.layers.layer_norm_triton import MAX_TRITON_WIDTH, TritonPass, triton_kernels

__all__ = ["LayerNorm", "replace_layer_norms"]

BACKENDS = ("auto", "transformer_engine", "triton", "torch")
HALVES = (torch.float16, torch.bfloat16)
REMEDIES = {
    "transformer_engine": 'pip install --no-build-isolation "transformer_engine[pytorch]"'
    " (it needs CUDA torch, cuDNN and Ampere or newer) and then, since torch for CUDA 13 pins a cuBLAS that is"
    ' too old for it, pip install --no-deps "nvidia-cublas>=13.2"',
    "triton": "pip install triton",
}
# Under this many values, "auto" uses torch. Predicted, not measured on a GPU: the way to Transformer Engine costs the
# host about 0.7 ms more. At its worst, torch's kernel reads x and dy, 8 bytes a value, with 4 of an H100's 132
# processors, so at about 100 GB/s. Even that gets through eight million values in that time.
MIN_ENGINE_VALUES = 2**23
Model = TypeVar("Model", bound=torch.nn.Module)
warned: list[str] = []


@functools.cache
def import_failure(backend: str) -> Exception | None:
    try:
        triton_kernels() if backend == "triton" else import_engine()
    except Exception as error:  # a broken install raises RuntimeError, OSError or AssertionError too
        return error.with_traceback(None)
    return None


def warn_once(fault: str) -> None:
    if not warned:
        warned.append(fault)
        warnings.warn(f"LayerNorm uses torch, since Transformer Engine cannot run: {fault}.", RuntimeWarning, 2)


def import_fault(backend: str) -> str | None:
    if (failure := import_failure(backend)) is None:
        return None
    return f"its import fails ({type(failure).__name__}: {failure}). Run {REMEDIES[backend]}"


def kernel_fault(backend: str, x: torch.Tensor, width: int) -> str | None:
    if backend != "transformer_engine" or x.numel() == 0 or torch.compiler.is_compiling():
        return None
    with on_device(x), without_autocast(x):
        failure = kernel_failure(width, x.dtype, x.device)
    return failure and f"its kernels fail ({failure}). Run {REMEDIES[backend]}"


def device_obstacle(backend: str, device: torch.device) -> str | None:
    if backend == "triton":
        interpreted = type(triton_kernels()[0]).__name__ == "InterpretedFunction"
        if device.type != "cuda" and not (interpreted and device.type == "cpu"):
            return f"the input is on {device}. Move it to CUDA, or set TRITON_INTERPRET=1 before Triton is imported"
    elif device.type != "cuda":
        return f"the input is on {device}. Move it to CUDA"
    elif torch.cuda.get_device_capability(device) < (8, 0):
        return "the GPU is older than Ampere. Use a newer one"
    return None


class KernelNorm(torch.autograd.Function):
    """A kernel serves both passes. Autograd cannot see into it, so for a second derivative the
    backward pass is written out in torch."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float, kernel: Any
    ) -> torch.Tensor:
        y, saved = kernel.forward(x, weight, bias, eps)
        ctx.save_for_backward(x, weight, bias, *saved)
        ctx.eps, ctx.kernel = eps, kernel
        return y

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        x, weight, bias, *saved = ctx.saved_tensors
        with on_device(x), torch.autocast(x.device.type, enabled=False):
            if not torch.is_grad_enabled():
                return *ctx.kernel.backward(grads[0].contiguous(), x, weight, ctx.eps, saved), None, None
            return *written_out_gradients(grads[0], x, x.shape[1:], weight, bias, ctx.eps), None, None


def on_device(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Both libraries launch on the current GPU, whichever one holds the input."""
    return torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext()


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_transformed(*tensors: torch.Tensor | None) -> bool:
    """Whether a transform of `torch.func` follows one of these. Under the compiler, whether there is a transform."""
    if not torch._C._are_functorch_transforms_active():
        return False
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    return torch.compiler.is_compiling() or any(tensor is not None and is_wrapped(tensor) for tensor in tensors)


def is_saved_with_derivatives() -> bool:
    """Whether this call goes into a file that can be differentiated later, where no rule of ours can step in."""
    is_saved = torch.jit.is_tracing() or (torch.compiler.is_exporting() and torch.is_grad_enabled())
    return is_saved and not torch.onnx.is_in_onnx_export()


def without_autocast(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    enabled = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if enabled else contextlib.nullcontext()


def torch_suffices(x: torch.Tensor, shape: Sequence[int], weight: Any, bias: Any) -> bool:
    """Torch's kernel needs nothing cast or flattened. On a small input, each such step would cost as much as it."""
    if len(shape) > 1 and not x.is_cpu:
        return False
    if bias is not None and (weight is None or bias.dtype != weight.dtype):
        return False
    alike = weight is None or weight.dtype == x.dtype
    if x.dtype not in HALVES:
        return alike
    if x.is_cpu:  # only its backward pass is too coarse, and a trace may get one later
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0
        inference = not torch.is_grad_enabled() and not traced
        return inference and (weight is None or weight.dtype in (x.dtype, torch.float32))
    return alike and x.is_cuda and not torch.is_autocast_enabled("cuda")


def check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")
    return backend


class LayerNorm(torch.nn.LayerNorm):
    """`nn.LayerNorm`, with the same parameters and `state_dict`, whose output keeps the input's dtype.

    `backend="auto"` uses Transformer Engine for large inputs where it can serve, else torch. A back end asked
    for by name (`"transformer_engine"`, `"triton"`, `"torch"`) raises `RuntimeError` when it cannot run.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        shape = list(normalized_shape) if isinstance(normalized_shape, Sequence) else [normalized_shape]
        if not shape or not all(hasattr(size, "__index__") and size >= 0 for size in shape):
            raise ValueError(f"normalized_shape must be one or more sizes, got {normalized_shape!r}")
        if not 0 <= eps < math.inf:
            raise ValueError(f"eps must be finite and not negative, got {eps}")
        torch.nn.LayerNorm.__init__(self, shape, eps, elementwise_affine, bias, device, dtype)
        self.backend = check_backend(backend)

    def backend_for(self, x: torch.Tensor) -> str:
        """The name of the back end that would run on `x`."""
        if self.backend == "torch" or torch.jit.is_tracing():  # a trace, and so ONNX, can hold only torch's ops
            return "torch"
        width = math.prod(self.normalized_shape)
        if self.backend != "auto":
            named = check_backend(self.backend)
            if fault := import_fault(named) or self._obstacle(named, x) or kernel_fault(named, x, width):
                raise RuntimeError(f"LayerNorm's {named!r} back end cannot run: {fault}, or use backend='auto'.")
            return named if x.numel() else "torch"
        # The compiler fuses torch's LayerNorm with its neighbors, and would break the graph at any other.
        if torch.compiler.is_compiling():
            return "torch"
        if x.numel() < MIN_ENGINE_VALUES or self._obstacle("transformer_engine", x):
            return "torch"
        if getattr(import_failure("transformer_engine"), "name", None) == "transformer_engine":  # absent, not broken
            return "torch"
        if fault := import_fault("transformer_engine") or kernel_fault("transformer_engine", x, width):
            warn_once(fault)
            return "torch"
        return "transformer_engine"

    def _obstacle(self, backend: str, x: torch.Tensor) -> str | None:
        """Why a kernel cannot serve this call, and what to do about it."""
        if obstacle := device_obstacle(backend, x.device):
            return obstacle
        if x.dtype == torch.float64 or (self.weight is not None and self.weight.dtype == torch.float64):
            return "it has no float64 kernel. Cast to float32"
        if backend == "triton" and math.prod(self.normalized_shape) > MAX_TRITON_WIDTH:
            return f"a row must fit in registers. Keep it to {MAX_TRITON_WIDTH} values"
        if backend == "transformer_engine" and (self.weight is None or self.bias is None):
            return "it needs a weight and a bias. Turn on elementwise_affine and bias"
        if torch._C._are_functorch_transforms_active() or in_forward_mode():
            return "it supports neither torch.func nor forward-mode derivatives. Use torch.autograd.grad"
        if backend == "transformer_engine" and not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
            return "it needs autograd's hooks for saved tensors. Leave them on"
        return None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x, shape, weight, bias = input, self.normalized_shape, self.weight, self.bias
        if not isinstance(x, torch.Tensor) or not x.is_floating_point():
            raise TypeError(f"input must be a floating-point tensor, got {getattr(x, 'dtype', type(x).__name__)}")
        if x.is_nested:
            return torch.nn.LayerNorm.forward(self, x)
        if not (tracing := torch.jit.is_tracing()):  # a trace would record the sizes that are read here
            self._check_input(x, weight)
        backend = self.backend_for(x)
        if in_forward_mode() or is_transformed(x, weight, bias) or (backend == "torch" and is_saved_with_derivatives()):
            return written_out(x, shape, weight, bias, self.eps)
        if backend == "torch" and torch_suffices(x, shape, weight, bias):
            return torch_layer_norm(x, shape, weight, bias, self.eps)
        flatten = len(shape) > 1 and not tracing
        if flatten:  # torch's CUDA backward pass is reported to write out of bounds on such shapes
            x = x.flatten(-len(shape))
            weight, bias = (None if value is None else value.flatten() for value in (weight, bias))  # type: ignore[assignment]
        with without_autocast(x):
            if backend == "torch":
                y = self._with_torch(x, (math.prod(shape),) if flatten else shape, weight, bias)
            else:
                y = self._with_kernel(backend, x, weight, bias)
        return y.unflatten(-1, shape) if flatten else y

    def _check_input(self, x: torch.Tensor, weight: torch.Tensor | None) -> None:
        if x.shape[-len(self.normalized_shape) :] != self.normalized_shape:
            raise ValueError(f"input must end in the normalized_shape {self.normalized_shape}, got {tuple(x.shape)}")
        if weight is not None and weight.device != x.device:
            raise ValueError(f"input must be on {weight.device} like the layer, got {x.device}")

    def _with_torch(self, x: torch.Tensor, shape: Sequence[int], weight: Any, bias: Any) -> torch.Tensor:
        # CUDA's half kernel keeps its statistics in float32, and moves half the bytes.
        dtype = (
            x.dtype
            if weight is None or (x.is_cuda and x.dtype in HALVES)
            else torch.promote_types(x.dtype, weight.dtype)
        )
        if x.is_cpu and dtype in HALVES:  # the CPU's would sum the parameters' gradients in half precision
            dtype = torch.float32
        weight, bias = (None if value is None else value.to(dtype) for value in (weight, bias))
        return torch_layer_norm(x.to(dtype), shape, weight, bias, self.eps).to(x.dtype)

    def _with_kernel(self, backend: str, x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
        weight = x.new_ones(x.shape[-1]) if weight is None else weight.contiguous()
        bias = x.new_zeros(x.shape[-1]) if bias is None else bias.contiguous()
        needs_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, weight, bias))
        kernel = TritonPass() if backend == "triton" else TransformerEnginePass(needs_backward)
        apply = torch.compiler.disable(KernelNorm.apply) if torch.compiler.is_compiling() else KernelNorm.apply
        with on_device(x):
            return apply(x.reshape(-1, x.shape[-1]).contiguous(), weight, bias, self.eps, kernel).view(x.shape)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if type(self).set_extra_state is torch.nn.Module.set_extra_state and prefix + "_extra_state" in state_dict:
            del state_dict[prefix + "_extra_state"]  # Transformer Engine's FP8 state; torch passes us a copy
            check_engine_weight(prefix + "weight", state_dict.get(prefix + "weight"))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, backend={self.backend!r}"


@functools.cache
def class_with_backends(original: type) -> type:
    """Our class in place of torch's. A subclass keeps its own methods, and can still be pickled."""
    if original is torch.nn.LayerNorm:
        return LayerNorm

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return blank_norm, (original,), self.__getstate__()

    return type(original.__name__, (original, LayerNorm), {"__reduce_ex__": reduce, "backend": "auto"})


def blank_norm(original: type) -> Any:
    return object.__new__(class_with_backends(original))


def replace_layer_norms(model: Model, backend: str = "auto") -> Model:
    """Give every `nn.LayerNorm` in `model` our back ends, in place, and return the model.

    Each module only changes its class, so its parameters, hooks and place in an optimizer stay.
    Modules with their own `forward`, or with a parametrization, are left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    check_backend(backend)
    for module in model.modules():
        forward = getattr(module.forward, "__func__", None)
        if forward is torch.nn.LayerNorm.forward and not torch.nn.utils.parametrize.is_parametrized(module):
            module.__class__ = class_with_backends(cast(type, type(module)))
        elif forward is not LayerNorm.forward:
            continue
        vars(module)["backend"] = backend
    return model
