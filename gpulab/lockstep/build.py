"""Have Warp compile one kernel for an H100, with line numbers, and prepare the PTX to run."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any
from unittest import mock

import warp as wp
from warp._src.codegen import Adjoint

from gpulab.lockstep.kernels import kept_with, on_its_own
from gpulab.lockstep.program import Program
from gpulab.lockstep.ptx import Reader
from gpulab.lockstep.source_lines import SourceLine, assign_lines, python_files

ARCHITECTURE = 90


def generate_cuda(module: wp.Module) -> tuple[Any, ...]:
    """The CUDA source with the right line numbers throughout, and then what else Warp's compiler needs."""
    line_directive = Adjoint.get_line_directive

    def also_for_generic_functions(function: Adjoint, *args: Any) -> str | None:
        function.fun_lineno = function.fun_lineno or function.func.__code__.co_firstlineno
        return line_directive(function, *args)

    with mock.patch.object(Adjoint, "get_line_directive", also_for_generic_functions):
        module.get_module_hash()
        options = module.resolve_options(wp.config) | {"output_arch": ARCHITECTURE}
        source, *rest = module._run_codegen(options, is_cpu=False)
    # A comment heads each function. A native snippet has no line numbers, and must not go on with the last one's.
    return re.sub(r"^// .*:\d+$", '#line 1 "snippet.h"', source, flags=re.MULTILINE), *rest


def compile_to_ptx(module: wp.Module) -> tuple[str, dict[str, int]]:
    """The PTX, and Warp's notes on it."""
    source, *rest = generate_cuda(module)
    # Warp's own cache would not notice that a kernel has moved to other lines.
    folder = Path(wp.config.kernel_cache_dir, f"lockstep_{hashlib.sha256(source.encode()).hexdigest()[:16]}")
    with mock.patch.object(module, "_run_codegen", return_value=(source, *rest)):
        (path,) = wp.compile_aot_module(module, arch=ARCHITECTURE, module_dir=folder, use_ptx=True)
    return path.read_text(encoding="utf-8"), json.loads((folder / module._get_meta_name()).read_bytes())


def program_for(kernel: wp.Kernel, block_dim: int, backward: bool) -> Program:
    programs, key = kept_with(kernel), ("program", block_dim, backward)
    if key not in programs:
        twin = on_its_own(kernel, block_dim=block_dim, enable_backward=backward, lineinfo=True, mode="release")
        ptx, notes = compile_to_ptx(twin.module)
        entry = f"{twin.get_mangled_name()}_cuda_kernel_{'backward' if backward else 'forward'}"
        listing = Reader(ptx, notes[f"{entry}_smem_bytes"]).read_kernel(entry)
        assign_lines(listing.instructions, python_files(ptx), SourceLine(kernel.adj.filename, kernel.adj.fun_lineno))
        name = kernel.key.split("__locals__")[-1]
        programs[key] = Program(f"{name} (backward)" if backward else name, listing)
    return programs[key]
