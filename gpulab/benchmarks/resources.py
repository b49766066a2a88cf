"""What can be known about the CUDA kernels without a GPU. `python -m gpulab.benchmarks.resources` prints it."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import warp as wp

from gpulab.layers.ball_query.find_in_grid import grid_searches
from gpulab.layers.ball_query.find_in_tree import nearest_kernel
from gpulab.layers.ball_query.grid import grid_kernels
from gpulab.layers.ball_query.tree import tree_kernels
from gpulab.layers.layer_norm.triton_kernels import tile_for, triton_kernels
from gpulab.layers.neighbor_list.anchors import anchor_kernels
from gpulab.layers.neighbor_list.build import build_kernels
from gpulab.layers.neighbor_list.count import count_kernels
from gpulab.layers.neighbor_list.few_atoms import few_kernels
from gpulab.layers.neighbor_list.lattice import lattice_kernels
from gpulab.layers.neighbor_list.outputs import output_kernels
from gpulab.layers.neighbor_list.write import write_kernels
from gpulab.layers.search.devices import CUDA_PATH, CpuPath, CudaPath
from gpulab.lockstep.occupancy import Usage, usage_in
from gpulab.lockstep.patching import replaced
from gpulab.lockstep.tables import Table

ARCHITECTURES = (75, 80, 90)  # T4, A100, H100


class Resources(NamedTuple):
    kernel: str
    dtype: str
    architecture: int
    registers: int
    local_bytes: int  # stack and local memory, where spills go


def warp_kernels(dtype: torch.dtype, path: CpuPath | CudaPath = CUDA_PATH) -> list[wp.Kernel]:
    """Every kernel of the searches."""
    ball_steps = grid_kernels, grid_searches, tree_kernels
    atom_steps = few_kernels, lattice_kernels, build_kernels, count_kernels, output_kernels, anchor_kernels
    groups = [*(define(dtype) for define in ball_steps + atom_steps), write_kernels(dtype, path.thread_per_pair)]
    nearest = nearest_kernel(dtype), nearest_kernel(dtype, unbounded=True)
    members = [*nearest, *(member for group in groups for member in vars(group).values())]
    return [member for member in members if isinstance(member, wp.Kernel)]


def read_cubin(path: Path) -> Usage:
    (usage,) = usage_in(path).values()
    return usage


def compile_warp(folder: Path) -> Iterator[Resources]:
    for dtype in ("float32", "float64"):
        for kernel in warp_kernels(getattr(torch, dtype)):
            module, module_dir = kernel.module, folder / kernel.module.name
            for architecture in ARCHITECTURES:
                (cubin,) = wp.compile_aot_module(module, arch=architecture, module_dir=module_dir, use_ptx=False)
                yield Resources(kernel.__name__, dtype, architecture, *read_cubin(cubin))


def compile_triton(folder: Path) -> Iterator[Resources]:
    import triton
    from triton.backends.compiler import GPUTarget

    for kernel in triton_kernels():
        for dtype, width in (("fp32", 128), ("fp16", 128), ("bf16", 128), ("fp32", 37), ("fp32", 8192)):
            *sizes, (_, warps) = tile_for(width).items()
            types = {"rows": "i32", "width": "i32", "eps": "fp32", "ROWS": "constexpr", "COLUMNS": "constexpr"}
            types |= dict.fromkeys(("weight", "bias", "partial_sums"), "*fp32")
            signature = {name: types.get(name, f"*{dtype}") for name in kernel.arg_names}
            # At a real launch, Triton specializes on pointers and sizes that are multiples of 16.
            aligned = [
                name for name, kind in signature.items() if kind[0] == "*" or (name == "width" and width % 16 == 0)
            ]
            hints = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
            for architecture in ARCHITECTURES:
                source = triton.compiler.ASTSource(kernel, signature, dict(sizes), hints)
                compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": warps})
                (folder / "triton.cubin").write_bytes(compiled.asm["cubin"])
                yield Resources(
                    kernel.__name__, f"{dtype} x {width}", architecture, *read_cubin(folder / "triton.cubin")
                )


def compile_all() -> list[Resources]:
    """Needs a process in which Triton is not interpreting."""
    with tempfile.TemporaryDirectory() as folder, replaced(wp.config, "log_level", wp.LOG_WARNING):
        return [*compile_warp(Path(folder)), *compile_triton(Path(folder))]


if __name__ == "__main__":
    os.environ.pop("TRITON_INTERPRET", None)
    print(Table(Resources._fields, compile_all()))
