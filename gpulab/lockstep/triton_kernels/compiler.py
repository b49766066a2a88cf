"""The process that compiles Triton kernels for lockstep. It runs as a script, and imports nothing of gpulab.

Triton's interpreter replaces parts of `triton.language` and does not put them all back, so a process in which it may
have run cannot compile. This one never interprets. Its driver claims to have an H100, so Triton itself decides how to
specialize a kernel for its arguments.
"""

import contextlib
import io
import json
import linecache
import marshal
import os
import pickle
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any, TextIO

import triton
from triton.backends.compiler import GPUTarget

MODULE = "gpulab.lockstep.triton_kernels.compiler"  # the name that the other process knows this file by
ANSWER = "answer: "  # starts each of its lines, since whatever runs as Python starts may print too


class Driver:
    def __init__(self, architecture: int) -> None:
        self.architecture = architecture

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self) -> int:
        return self.architecture  # Triton keeps each device's builds apart

    def get_current_stream(self, device: int) -> int:
        return 0


class Pointer:
    """All that Triton asks of a tensor."""

    def __init__(self, dtype: object, misalignment: int) -> None:
        self.dtype, self.misalignment = dtype, misalignment

    def data_ptr(self) -> int:
        return self.misalignment


def new_module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


def new_function(code: bytes, file: str, source: str, attributes: dict[str, Any]) -> types.FunctionType:
    """A function that seems to be alone in `file`, where Triton will look for its source."""
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    body = marshal.loads(code)
    function = types.FunctionType(body, {}, closure=tuple(types.CellType() for _ in body.co_freevars))
    for name, value in attributes.items():
        setattr(function, name, value)
    return function


def fill_scope(function: types.FunctionType, scope: dict[str, Any]) -> None:
    """Comes after `new_function`, since a function may name itself."""
    function.__globals__.update(scope)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        cell.cell_contents = scope.get(name)


def decorated(decorator: str, function: types.FunctionType, options: dict[str, Any]) -> Any:
    return getattr(triton, decorator)(function, **options)


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return globals()[name] if module == MODULE else super().find_class(module, name)


def build(kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    built = kernel.run(*args, grid=None, warmup=True, **options)
    metadata = built.metadata
    return {
        "ptx": built.asm["ptx"],
        "entry": metadata.name,
        "types": built.src.signature,  # "constexpr" for an argument that is compiled in
        "warps": metadata.num_warps,
        "shared_bytes": metadata.shared,
        "needs_more": metadata.num_ctas > 1 or metadata.global_scratch_size > 0,
    }


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def failure(error: Exception) -> dict[str, Any]:
    """Triton's error for a call is caused by the error inside the function that it called, and so on inwards."""
    chain = list(causes(error))
    located = [found for found in chain if isinstance(found, triton.CompilationError)]
    messages = [found.error_message for found in located if found.error_message]
    return {
        "places": [(found.src, getattr(found.node, "lineno", 1)) for found in located],
        "cause": messages[-1] if messages else f"{type(chain[-1]).__name__}: {chain[-1]}",
        "log": "".join(traceback.format_exception(error)),
    }


def serve(requests: io.BufferedReader, answers: TextIO) -> None:
    """Ends when the other process does."""
    # These builds name made-up files, which a profiler on a real GPU should never meet.
    caches = os.path.join(triton.knobs.cache.dir, "lockstep")
    while requests.peek(1):
        fingerprint, data = pickle.load(requests)
        triton.knobs.cache.dir = os.path.join(caches, fingerprint)
        request = Unpickler(io.BytesIO(data))
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                request.load()  # the code, to which the launch refers
                answer = build(*request.load())
            except Exception as error:
                answer = failure(error)
        print(f"\n{ANSWER}", json.dumps(answer | {"printed": printed.getvalue()}), file=answers, flush=True)


if __name__ == "__main__":
    pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # nothing that the compiler's C++ prints may get among the answers
    triton.runtime.driver.set_active(Driver(int(sys.argv[1])))
    serve(os.fdopen(0, "rb"), pipe)
