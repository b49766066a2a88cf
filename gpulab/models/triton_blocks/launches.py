"""Launch the kernels. They are imported at the first launch, so that MeshGraphNet can be imported without Triton."""

from types import ModuleType
from typing import Any, NamedTuple

import torch

from gpulab.layers.layer_norm.backends import on_device
from gpulab.layers.running_lockstep import running_lockstep

SUMMED_NODES = 16  # by one program
IN_LOCKSTEP = "run both passes inside `with lockstep():`, after `from gpulab.lockstep import lockstep`"


class Update(NamedTuple):
    """The arguments that both kernels start with. kernels.py explains them."""

    rows: torch.Tensor
    others: torch.Tensor | None
    source: torch.Tensor | None
    destination: torch.Tensor | None
    matrices: torch.Tensor
    vectors: torch.Tensor


def refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"MeshGraphNet's backend='triton' cannot run: {reason}, or use backend='fused'.")


def kernels_for(device: torch.device, dtype: torch.dtype | None = None) -> ModuleType:
    """The kernels, if they can run here."""
    try:
        from gpulab.models.triton_blocks import kernels
    except ImportError as error:
        raise refusal(f"{error}. On Linux, run pip install triton") from error
    if device.type == "cpu" and running_lockstep():
        return kernels
    interpreted = type(kernels.update_forward).__name__ == "InterpretedFunction"
    if device.type != "cuda" and not (device.type == "cpu" and interpreted):
        raise refusal(f"the model is on {device}. Move it to CUDA. On a CPU, {IN_LOCKSTEP}")
    if interpreted and dtype == torch.bfloat16:
        raise refusal(f"Triton's interpreter gets bfloat16 wrong. Instead, {IN_LOCKSTEP}")
    if not interpreted and torch.cuda.get_device_capability(device) < (8, 0):
        raise refusal("Triton uses no tensor cores on a GPU older than Ampere. Use a newer one")
    return kernels


def launch(name: str, rows: torch.Tensor, *args: object, dtype: torch.dtype, count: int, **options: Any) -> None:
    """A program for each `TILE` of `count`. `dtype` is the narrowest that the kernel works in."""
    kernel = getattr(kernels_for(rows.device, dtype), name)
    from triton import OutOfResources, cdiv

    try:
        with on_device(rows):
            kernel[(cdiv(count, options["TILE"]),)](rows, *args, count=count, **options)
    except OutOfResources as error:
        lack = f"this GPU has too little {error.name}: {name} needs {error.required:,}, and gets {error.limit:,}"
        raise refusal(f"{lack}. Use half precision or a smaller width") from error


def precision_for(dtype: torch.dtype, always_tf32: bool = False) -> str:
    """TF32 keeps 11 of float32's 24 bits. Three such products, "tf32x3", make up for nearly all the rest.

    Triton's plain float32 product uses no tensor cores, and spills over 6 kB of registers for each thread.
    """
    allowed = always_tf32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32x3" if dtype == torch.float32 and not allowed else "tf32"


def tile_for(width: int, dtype: torch.dtype, precision: str) -> dict[str, Any]:
    """The most rows that the backward kernel holds in an H100's registers. Each warp takes 16 columns."""
    rows = 64 if dtype != torch.float32 else 32 if precision == "tf32" else 16
    return {"TILE": rows, "WIDTH": width, "PRECISION": precision, "num_warps": width // 16}


def forward(update: Update, eps: float, silu: bool, precision: str) -> torch.Tensor:
    (count, width), dtype = update.rows.shape, update.matrices.dtype
    updated = torch.empty_like(update.rows)
    tile = tile_for(width, dtype, precision)
    launch("update_forward", *update, updated, dtype=dtype, count=count, eps=eps, SILU=silu, **tile)
    return updated


def backward(
    update: Update,
    grad_updated: torch.Tensor,
    grad_incoming: torch.Tensor | None,
    eps: float,
    silu: bool,
    precision: str,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradients of `rows`, of the first layer's result, of the first three `matrices`, and of `vectors`."""
    (count, width), dtype = update.rows.shape, update.matrices.dtype
    tile = tile_for(width, dtype, precision)
    hidden = tuple(torch.empty_like(update.rows, dtype=dtype) for _ in range(2))
    grad_layers = tuple(torch.empty_like(update.rows, dtype=dtype) for _ in range(3))
    is_encoder = update.others is None
    grad_rows = grad_layers[0] if is_encoder else torch.empty_like(update.rows)
    partial_sums = update.vectors.new_empty(-(-count // tile["TILE"]), *update.vectors.shape)
    grads = grad_updated, grad_incoming, grad_rows, hidden, grad_layers, partial_sums
    transposed = update.matrices.mT.contiguous()  # in TF32, doing so in the kernel would double its predicted time
    launch("update_backward", *update, transposed, *grads, dtype=dtype, count=count, eps=eps, SILU=silu, **tile)

    grad_matrices = torch.zeros_like(update.matrices)
    if not is_encoder:
        torch.mm(grad_layers[0].T, update.rows.to(dtype), out=grad_matrices[0])
    torch.mm(grad_layers[1].T, hidden[0], out=grad_matrices[1])
    torch.mm(grad_layers[2].T, hidden[1], out=grad_matrices[2])
    return grad_rows, grad_layers[0], grad_matrices, partial_sums.sum(0)


def sum_segments(rows: torch.Tensor, order: torch.Tensor | None, starts: torch.Tensor, totals: torch.Tensor) -> None:
    count, width = totals.shape
    sizes = {"STEP": totals.stride(0) // width, "TILE": SUMMED_NODES, "WIDTH": width}
    launch("sum_segments", rows, order, starts, totals, dtype=rows.dtype, count=count, **sizes)
