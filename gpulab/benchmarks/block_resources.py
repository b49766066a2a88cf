"""The registers, spills and shared memory of MeshGraphNet's Triton kernels, in their builds for real GPUs.

`python -m gpulab.benchmarks.block_resources` prints those of the published model. It needs no GPU.
"""

import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpulab.benchmarks.resources import read_cubin
from gpulab.lockstep.patching import replaced
from gpulab.lockstep.tables import Table
from gpulab.models import MeshGraphNet
from gpulab.models.triton_blocks import launches

ARCHITECTURES = (80, 89, 90)  # A100, L4 and RTX 40, H100


class Build(NamedTuple):
    kernel: str
    dtype: str
    architecture: int
    registers: int
    local_bytes: int  # of each thread, where spills go
    shared_bytes: int


def compile_blocks(architecture: int, dtype: torch.dtype, **options: Any) -> list[Build]:
    """What a training step would launch. Needs a process of its own, in which Triton is not interpreting."""
    import triton

    from gpulab.lockstep.triton_kernels.compiler import Driver
    from gpulab.models.triton_blocks import kernels

    builds = []

    def compile_only(name: str, *args: object, dtype: torch.dtype, **settings: Any) -> None:
        compiled = getattr(kernels, name).warmup(*args, grid=(1,), **settings)
        with tempfile.NamedTemporaryFile(buffering=0) as cubin:
            cubin.write(compiled.asm["cubin"])
            usage = read_cubin(Path(cubin.name))
        builds.append(Build(name, str(dtype), architecture, *usage, compiled.metadata.shared))

    triton.runtime.driver.set_active(Driver(architecture))
    model = MeshGraphNet(1, 1, 1, layers=1, backend="triton", **options).to(dtype)
    features, edge_index = torch.zeros(2, 1, dtype=dtype), torch.zeros(2, 2, dtype=torch.int64)
    with replaced(launches, "launch", compile_only), replaced(launches, "kernels_for", lambda device: kernels):
        model(features, features, edge_index).sum().backward()
    return builds


if __name__ == "__main__":
    os.environ.pop("TRITON_INTERPRET", None)
    dtypes = torch.float16, torch.float32
    print(
        Table(Build._fields, [row for gpu in ARCHITECTURES for dtype in dtypes for row in compile_blocks(gpu, dtype)])
    )
