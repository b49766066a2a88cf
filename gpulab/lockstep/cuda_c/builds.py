"""Compile CUDA C with the NVRTC inside Warp, for lockstep or for a GPU."""

import functools
import math
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import warp as wp

from gpulab.layers.search.compiling import compile_lock
from gpulab.lockstep.cuda_c.headers import STANDARD_HEADERS, cuda_include
from gpulab.lockstep.cuda_c.lost_assignments import lost_assignment
from gpulab.lockstep.cuda_c.signature import QUESTION, Parameter, entry_in, parameters_of
from gpulab.lockstep.cuda_c.slips import check_source, explained, not_a_kernel
from gpulab.lockstep.cuda_c.source import LAUNCHER, MAIN, Source
from gpulab.lockstep.cuda_c.unset_sums import check_sums
from gpulab.lockstep.machine.program import Program
from gpulab.lockstep.machine.ptx import ARCHITECTURE, Reader, Variable
from gpulab.lockstep.machine.source_lines import SourceLine, assign_lines, files_in, quoting
from gpulab.lockstep.patching import stderr_going_to
from gpulab.lockstep.warp_kernels import internals
from gpulab.lockstep.warp_kernels.launch import start_warp

# Warp compiles with NDEBUG, which would leave out every assert. It also hides warnings, and these three are mistakes:
# an expression with no effect, a variable that is used before it is set, and a function that returns nothing.
PRELUDE = "#undef NDEBUG\n#include <assert.h>\n#pragma nv_diag_error 174, 549, 940\n"


class Kernel(NamedTuple):
    source: Source
    ptx: str
    entry: str  # its name in the PTX
    parameters: list[Parameter]
    files: dict[int, str]  # the reader's own, by their numbers in the PTX
    first_line: SourceLine
    launch_bound: int | None  # the most threads in a block, if `__launch_bounds__` says so


def compiled(source: Source, architecture: int, form: str) -> bytes:
    """`form` is "ptx", or "cubin" for machine code."""
    start_warp()
    if architecture not in wp.get_cuda_supported_archs():
        raise RuntimeError(f"CUDA C needs Warp's NVRTC, and this Warp has none for sm_{architecture}, as on macOS")
    with tempfile.TemporaryDirectory() as temporary, compile_lock:
        folder = Path(temporary).resolve()
        whole = f'{PRELUDE}#include "{(folder / MAIN).as_posix()}"\n{QUESTION.replace("NAME", source.name)}'
        for name, text in (STANDARD_HEADERS | source.files | {LAUNCHER: whole}).items():
            (folder / name).write_text(text + "\n\n", encoding="utf-8", newline="")
        result, log = folder / f"result.{form}", folder / "log"
        try:
            with stderr_going_to(log):
                internals.compile_cuda_c(folder / LAUNCHER, result, architecture, [folder, *cuda_include()])
        except Exception:  # Warp raises nothing more exact
            said = log.read_text(encoding="utf-8", errors="replace")
            raise explained(source, said.replace(f"{folder}{os.sep}", "")) from None
        return result.read_bytes()


@functools.cache
def kernel_in(source: Source, architecture: int) -> Kernel:
    ptx = compiled(source, architecture, "ptx").decode(errors="replace").rstrip("\0")
    if (entry := entry_in(ptx)) is None:
        raise not_a_kernel(source, ptx)
    check_source(source)
    check_sums(source)
    paths = files_in(ptx).items()
    files = {number: name for number, path in paths for name in source.files if Path(path).match(name)}
    start = re.search(rf"\.entry {re.escape(entry)}\([^;{{]*{{(?s:.*?)\.loc\s+(\d+) (\d+)", ptx)
    assert start is not None
    # After a `#line`, the compiler may name a file that we do not have.
    first_line = SourceLine(files.get(int(start[1]), MAIN), int(start[2]))
    bound = re.search(r"\.maxntid ([\d, ]+)", start[0])
    most_threads = math.prod(map(int, bound[1].split(","))) if bound else None
    return Kernel(source, ptx, entry, parameters_of(source, ptx, first_line), files, first_line, most_threads)


def with_one_dynamic_array(ptx: str) -> str:
    """All `extern __shared__` arrays start at the same address, so they get the same name."""
    first, *others = re.findall(r"\.extern \.shared .* ([\w$]+)\[\];", ptx) or [""]
    for other in others:
        ptx = re.sub(rf"(?<=[\s[]){re.escape(other)}(?=[];+])", first, ptx)
    return ptx


@functools.cache
def device_variables(source: Source) -> dict[str, Variable]:
    """A kernel has one copy of each, whatever the `shared_bytes` of its launches."""
    return {}


@functools.cache
def program_in(source: Source, shared_bytes: int) -> Program:
    kernel = kernel_in(source, ARCHITECTURE)
    listing = Reader(with_one_dynamic_array(kernel.ptx), shared_bytes).read_kernel(kernel.entry)
    assign_lines(listing.instructions, kernel.files, kernel.first_line)
    quoted = functools.cache(functools.partial(quoting, texts=source.files))
    for instruction in listing.instructions:
        instruction.line = quoted(instruction.line)
    for name, variable in listing.variables.items():
        if variable.space == "global":
            listing.variables[name] = device_variables(source).setdefault(name, variable)
    program = Program(source.name, listing)
    program.mistake = lost_assignment(source, kernel.parameters, kernel.first_line)
    return program
