"""Get a Triton kernel's PTX from the compiler's process, or a short error. The process starts when it is needed."""

import atexit
import contextlib
import functools
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from gpulab.layers.search.compiling import compile_lock
from gpulab.lockstep.compile_errors import CompileError, compile_error, cure_for
from gpulab.lockstep.machine.ptx import ARCHITECTURE
from gpulab.lockstep.machine.source_lines import SourceLine
from gpulab.lockstep.triton_kernels import compiler
from gpulab.lockstep.triton_kernels.requests import Definition, Request

# With these, Triton would interpret, leave out the lines, or build something else.
UNWANTED = ("TRITON_INTERPRET", "TRITON_DISABLE_LINE_INFO", "TRITON_STORE_BINARY_ONLY", "TRITON_OVERRIDE_ARCH")
UNSUPPORTED = re.compile(r"Unsupported function referenced: <(?:built-in \w+|function|ufunc) '?(?:\S+\.)?(\w+)")
CURES = {
    r"Did you forget to add @triton.jit|__setitem__": (
        "If this line indexes a tensor, write `tl.load(x + i)` or `tl.store(y + i, value)` instead."
    ),
    r"arange's arguments must be of type tl.constexpr|Shape element \d+ must have type `constexpr": (
        "A block's size must be known when the kernel compiles. Annotate its parameter with `: tl.constexpr`."
    ),
    r"(range|element \d+) must be a power of 2": "Round the size up with `triton.next_power_of_2`, and mask the rest.",
    r"Cannot access global variable (\w+)": r"Pass \1 as an argument, or define it as `\1 = tl.constexpr(...)`.",
    r"Unsupported function referenced": "A kernel can call only `tl`'s functions, as in `tl.exp`, and `@triton.jit`'s.",
    r"Cannot make_shape_compatible|Cannot broadcast": (
        "Give both sides one shape, with `[:, None]` or `[None, :]`. A sum keeps its axis with `keep_dims=True`."
    ),
    r"Both operands must be same dtype": "`tl.dot` takes two tiles of one dtype. Cast one, as in `a.to(b.dtype)`.",
    r"Expected dtype \['fp32', 'fp64'\]": "This function has no half-precision form. Give it `x.to(tl.float32)`.",
    r"keyword argument 'keepdim'": "Triton spells it `keep_dims`.",
    r"__pow__": "Triton has no `**`. Write `x * x`.",
    r"Loop-carried variable (\w+)|initial value for `(\w+)`": (
        r"Before the loop, give \1\2 the shape and dtype that it has inside, as with `tl.zeros`."
    ),
    r"Boolean value of Tensor|'scf.if' op operand": "An `if` takes one value. For a block, use `tl.where`.",
    r"Unsupported ptr type": "The first argument of `tl.load` and `tl.store` is a tensor's pointer plus offsets.",
    r"Can't get attribute '(\w+)' on <module '__main__'": r"For lockstep, move \1 to a module that can be imported.",
}


class Compiler:
    """Start-up takes about as long as a build, so one process serves them all."""

    def __init__(self) -> None:
        environment = {name: value for name, value in os.environ.items() if name not in UNWANTED}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        self.imports: dict[str, int] = {}  # those of the requests that it can serve
        self.log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", compiler.__file__, str(ARCHITECTURE)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=environment,
            start_new_session=True,  # out of reach of Ctrl-C
        )
        atexit.register(self.stop)

    def next_answer(self) -> dict[str, Any]:
        assert self.process.stdout is not None
        mark = compiler.ANSWER.encode()
        for line in self.process.stdout:
            if line.startswith(mark) and line.endswith(b"\n"):
                return json.loads(line.removeprefix(mark))
        return {"cause": f"Triton's compiler ended with status {self.process.wait()}", "places": [], "log": ""}

    def ask(self, request: Request) -> dict[str, Any]:
        assert self.process.stdin is not None
        self.log.seek(0)
        self.log.truncate()
        try:
            with contextlib.suppress(BrokenPipeError):  # it has ended, and the answer will say so
                pickle.dump((request.fingerprint, request.data), self.process.stdin)
                self.process.stdin.flush()
            answer = self.next_answer()
        except BaseException:  # after an interrupt, the next request would get this one's answer
            self.stop()
            raise
        self.log.seek(0)
        return answer | {"stderr": self.log.read().decode(errors="replace")}

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self.process.kill()
        self.log.close()
        with contextlib.suppress(BrokenPipeError), self.process:  # closes the pipes, and waits
            pass


@functools.cache
def compiler_for(process_id: int) -> Compiler:
    """A forked process must not share its parent's pipes."""
    return Compiler()


def answer_to(request: Request) -> dict[str, Any]:
    with compile_lock:  # one request at a time, and no fork in the middle of one
        current = compiler_for(os.getpid())
        imports = current.imports | request.imports
        # Only a new process gets today's `sys.path`, and reads an edited file again.
        if imports != current.imports or current.process.poll() is not None:
            current.stop()
            compiler_for.cache_clear()
            current = compiler_for(os.getpid())
            current.imports = imports
        return current.ask(request)


def calls_of(function: str, definitions: dict[str, Definition]) -> Iterator[SourceLine]:
    for definition in definitions.values():
        for number, text in enumerate(definition.source.splitlines(), start=1):
            if re.search(rf"(?<!tl\.)(?<!def )\b{function}\(", text):
                yield definition.line(number)


def short_error(name: str, answer: dict[str, Any], definitions: dict[str, Definition]) -> CompileError:
    """Names the innermost line that is the reader's."""
    by_source = {definition.source: definition for definition in definitions.values()}
    lines = [by_source[source].line(number) for source, number in answer["places"] if source in by_source]
    cause = answer["cause"]
    # A later stage of the compiler raises the same error whatever is wrong, and prints the cause.
    if printed := re.search(r"^(\w+\.py):(\d+):\d+: error: (.*)", answer["stderr"], re.MULTILINE):
        cause = printed[3]
        lines += [definitions[printed[1]].line(int(printed[2]))] if printed[1] in definitions else []
    if not lines and (called := UNSUPPORTED.search(cause)):  # Triton finds this before it knows of lines
        lines = list(calls_of(called[1], definitions))[:1]
    line = lines[-1] if lines else next(iter(definitions.values())).start
    return compile_error(name, line, cause, cure_for(cause, CURES), answer["log"] + answer["stderr"])


def build_for(name: str, request: Request) -> dict[str, Any]:
    """What `compiler.build` returns."""
    answer = answer_to(request)
    if "cause" in answer:
        raise short_error(name, answer, request.definitions)
    print(answer["printed"], end="")  # as from `tl.static_print`
    print(answer["stderr"], end="", file=sys.stderr)
    return answer
