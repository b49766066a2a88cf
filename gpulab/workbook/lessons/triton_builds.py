"""What Triton and `torch.compile` make of lesson 11's code, read from their builds. It needs Triton, but no GPU."""

import copy
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpulab.layers.torch_internals import forget_compiled, inductor_until, inductors_bytes
from gpulab.lockstep.machine.ptx import ARCHITECTURE
from gpulab.lockstep.occupancy import find_cuobjdump, usage_in
from gpulab.lockstep.triton_kernels.builds import build_for
from gpulab.lockstep.triton_kernels.requests import Request


class Needs(NamedTuple):
    shared_bytes: int  # of each program
    registers: int  # of each thread
    spilled_bytes: int  # likewise


def needs_of(kernel: Any, *args: object, **options: object) -> Needs:
    """Takes the arguments of a launch, but only builds. So it also serves a kernel that no GPU could run."""
    if (cuobjdump := find_cuobjdump()) is None:
        raise RuntimeError("reading machine code needs cuobjdump, which comes with Triton")
    build = build_for(kernel.fn.__name__, Request(kernel, args, options))
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        ptx.write_text(build["ptx"])
        assemble = [str(cuobjdump.with_name("ptxas")), f"--gpu-name=sm_{ARCHITECTURE}a", str(ptx), "-o", str(cubin)]
        subprocess.run(assemble, check=True, capture_output=True)
        return Needs(build["shared_bytes"], *usage_in(cubin)[build["entry"]])


def compile_and_count(function: Callable[..., Any], moved: list[int]) -> Callable[..., Any]:
    """`torch.compile`, stopped once it has fused the ops. The bytes of each pass's kernels are appended to `moved`,
    and the ops run in place of those kernels."""

    def counted_pass(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Callable[..., Any]:
        ops = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))  # counting spoils the graph
        moved.append(inductors_bytes(graph, inputs, **options))
        return lambda tensors: ops(*tensors)

    forget_compiled(function)  # torch keeps only eight builds, and a reader may run the cell more often
    compiled = torch.compile(function, backend=inductor_until(counted_pass), fullgraph=True, dynamic=False)

    def counted(*args: Any) -> Any:
        result = compiled(*args)
        if not moved:
            raise RuntimeError("it is switched off")
        return result

    return counted
