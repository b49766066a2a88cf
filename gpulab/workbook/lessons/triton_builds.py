"""What a Triton kernel's build for an H100 asks of a processor. It needs Triton, but no GPU."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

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
