"""What to tell a reader whose CUDA C does not compile."""

import re

from gpulab.lockstep.compile_errors import CompileError, compile_error, cure_for, first_error
from gpulab.lockstep.cuda_c.source import LAUNCHER, MAIN, Source
from gpulab.lockstep.machine.source_lines import SourceLine, quoting

UNKNOWN = r'identifier "{}" is undefined'
# Each pattern is looked for in the cause, which is followed by the line's text.
CURES = {
    r'source file "cuda_(fp16|bf16).h"': "CUDA's headers are missing: pip install nvidia-cuda-runtime",
    r'source file "\w+/': "That library is not available here. Write plain CUDA C.",
    r"cannot open source file": "Delete this line, or paste in a header of your own. printf and expf are built in.",
    UNKNOWN.format("(__)?(half|float2half).*"): "Add `#include <cuda_fp16.h>`.",
    UNKNOWN.format(r"\w*bfloat16\w*"): "Add `#include <cuda_bf16.h>`.",
    UNKNOWN.format(r"u?int\d+_t"): "Add `#include <stdint.h>`.",
    UNKNOWN.format(r"(FLT|DBL)_\w+"): "Add `#include <float.h>`.",
    UNKNOWN.format("U?(INT|LLONG)_(MAX|MIN)"): "Add `#include <limits.h>`.",
    UNKNOWN.format("(INFINITY|NAN|M_PI)"): "Add `#include <math.h>`.",
    UNKNOWN.format("uint"): "Write `unsigned`.",
    UNKNOWN.format("(wp|np|torch)"): "That is Python's. C has expf, sqrtf, fabsf, min and max, and threadIdx.x.",
    r"\bfor *\([^;\n]*,[^;\n]*,[^;\n]*\)": "Semicolons divide a `for`, as in `for (int i = 0; i < n; i++)`.",
    UNKNOWN.format(r"(?i:thread_?idx?|block_?idx?|block_?dim|grid_?dim)"): (
        "The names are threadIdx, blockIdx, blockDim and gridDim, each with .x, .y and .z."
    ),
    r"\n(?!__\w+__ )_*(global|device|shared)_* \w": r"Write `__\1__`, with two underscores on each side.",
    r"\n\S+\.cu$": "Pass the file's text, as in `Path(file).read_text()`.",
    UNKNOWN.format("_*sync_?threads_*"): "Write `__syncthreads()`.",
    UNKNOWN.format("(__(?:shfl|shfl_up|shfl_down|shfl_xor|ballot|any|all))"): r"Write `\1_sync(0xffffffff, ...)`.",
    r"<<<|\bint main\(|\bcuda(Malloc|Memcpy|Free)": "Leave out the host's code: run_cuda launches, on tensors.",
    r"\bstd::": "A kernel cannot use `std::`. Write printf, min, max, sqrtf and the like, without it.",
    UNKNOWN.format(r"(\w+)"): r"Check the spelling of `\1`, and declare it with its type before this line.",
    r"void return type|return value type does not match": "A kernel is `void`. Write its result through a pointer.",
    r"(?s)(operator|conversion).*\b(\w+Idx|\w+Dim)\b(?!\.)": r"Choose an axis, as in `\2.x`.",
    r"constant value(?s:.*)\[": (
        "An array's size must be a constant, or a template's argument. "
        "For shared memory, `extern __shared__ float tile[];` takes its size from shared_bytes."
    ),
    r"modifiable lvalue": "It is `const`, or no variable. Take `const` off a pointer that the kernel writes through.",
    r"pointer-to-object type": "Only a pointer, such as `float* a`, takes an index, and just one: `a[i * n + j]`.",
    r"integral or (unscoped )?enum type": "An index, and each side of `%`, must be an integer. For floats, use fmodf.",
    r"(\w+ \*)\" (is incompatible|cannot be)": "The types differ. For a pointer `a`, a value is `a[i]`, at `&a[i]`.",
    r'function "atomic\w+"': "An atomic takes a pointer, and a value of the same type: `atomicAdd(&total[0], 1.0f)`.",
    r'"(\w+)" is used before its value is set': (
        r"C does not start a variable at zero. Give `\1` a first value, as in `float \1 = 0;`."
    ),
    r"has no effect": "Assign with one `=`. An array takes one index: `a[i * n + j]`, and not `a[i, j]`.",
    r"missing return statement": "Every way through the function must end in a `return`.",
    r'expected a ";"': "A semicolon is missing.",
    r'expected a "\("': "C needs brackets, as in `if (i < n)` and `for (int i = 0; i < n; i++)`.",
    r"(?s)must be a pointer.*\*\*": "C has no `**`. Write `x * x`, or `powf(x, y)`.",
    r'unrecognized preprocessing|"#" not expected': "In C, a comment starts with `//`.",
    r"missing closing quote": r'If the text holds a `\\n`, make the source a raw string: r"""...""".',
    r"unrecognized token": "The line holds a character that C does not know, such as a curly quote.",
    r'expected a "]"\n.*\[[^]]*,': "Each axis has brackets of its own, as in `float tile[32][33];`.",
    r'expected a "([])}])"': r"A `\1` is missing, here or before.",
    r"expected a declaration": "There may be one `}` too many before this.",
    r"too much shared data": "`__shared__` arrays may take 48 KB. For more, use `extern __shared__` and shared_bytes.",
}
NEXT_LINE = re.compile(r".*\n(\s*)\S.*\n\1\^")  # a cause, its line, and a mark under that line's first letter
KERNEL_NAME = re.compile(r"__global__[^;{]*?\b(?!__launch_bounds__)(\w+)\s*\(")
NOT_WRITTEN = r"[^;=\n]*\b(const|constexpr|operator|__constant__|__shared__)\b"
LASTING_VARIABLE = rf"(?m)(^|(?<=[;{{}}]))(?!{NOT_WRITTEN})[^;{{}}\n]*\b__device__\b[^(\n]*[;=]"
INCLUDE_BY_PATH = re.compile(r'\s*#\s*include\s*["<](/|\.\./|\w:)')
UNSET_CONSTANT = r"\b__constant__\b[^=({;]*;"


def definition(source: Source) -> SourceLine | None:
    return source.line_with(rf"\b{re.escape(source.plain_name)}\s*\(") if source.plain_name else None


def not_a_kernel(source: Source, log: str) -> CompileError:
    cure = f"Write `__global__ void {source.plain_name}(...)`."
    return compile_error(source.name, definition(source), "it is not a `__global__` function", cure, log)


def last_line(source: Source, before: int | None = None) -> SourceLine:
    """The last that holds any code."""
    lines = source.code().split("\n")[: before - 1 if before else None]
    return source.line(1 + "\n".join(lines).rstrip().count("\n"))


def after_the_end(source: Source, cause: str, log: str) -> CompileError:
    """The error lies where we ask for the kernel, so its name is at fault, or the source is not finished."""
    code, name, line = source.code(), source.plain_name, definition(source)
    kernels = KERNEL_NAME.findall(code)
    if code.count("{") > code.count("}"):
        line, cause, cure = last_line(source), "the source ends too early", "A `}` is missing, here or before."
    elif name not in kernels:
        line, cause = None, f"the source has no kernel named `{name}`"
        cure = f"Its kernels are: {', '.join(kernels)}." if kernels else "A kernel starts with `__global__ void`."
    elif f'"{name}"' in cause or "namespace" in cause:
        cure = f'Give the name with the namespace that it is in, if any, as in "space::{name}".'
    elif re.search(rf"template\s*<[^;{{]*\b{name}\s*\(", code):
        cause = "it is a template, and the name's arguments are missing or do not fit"
        cure = f'Give a value for each, as in "{name}<64, 8>" or "{name}<float>".'
    elif "<" in source.name:
        cause, cure = "it is not a template", f'Call it "{name}".'
    elif kernels.count(name) > 1:
        cause, cure = "several kernels have this name", "Give each a name of its own."
    else:
        line, cause, cure = last_line(source), "the source ends too early", "A `;` or a `}` may be missing."
    return compile_error(source.name, line, cause, cure, log)


def explained(source: Source, log: str) -> CompileError:
    cause, places = first_error(log)
    line = next((quoting(place, source.files) for place in places if place.file in source.files), None)
    if line is None and places and places[0].file == LAUNCHER:
        return after_the_end(source, cause, log)
    if line is None:  # one of CUDA's headers has failed by itself
        failed = [header for header in re.findall(r"#include <(\w+)", source.code()) if f"/{header}" in log]
        line = source.line_with(f"#include <{failed[0]}") if failed else None
    elif line.file == MAIN and cause == 'expected a ";"' and NEXT_LINE.match(log, log.index(cause)):
        line = last_line(source, before=line.number)  # the compiler notices only at the next word
    cure = cure_for(f"{cause}\n{line.text if line else ''}", CURES)
    return compile_error(source.name, line, cause, cure or (line and "Check this line and the one before it."), log)


def check_source(source: Source) -> None:
    """Refuses what compiles, but would not do what it says."""
    for number, text in enumerate(source.text.split("\n"), start=1):
        if INCLUDE_BY_PATH.match(text):
            raise ValueError(
                f"{source.name}: run_cuda would not notice a change to a header of yours\n    {source.line(number)}\n"
                "Put its text in the source, as with `Path(header).read_text() + source`."
            )
    has_several_kernels = "<" in source.name or len(set(KERNEL_NAME.findall(source.code()))) > 1
    if has_several_kernels and (line := source.line_with(LASTING_VARIABLE)):
        raise ValueError(
            f"{source.name}: kernels are compiled apart, so they cannot share a `__device__` variable\n    {line}\n"
            "Pass a tensor in its place, declare it `const`, or keep one kernel in this source, and no template."
        )
    if line := source.line_with(UNSET_CONSTANT):
        raise ValueError(
            f"{source.name}: run_cuda cannot fill a `__constant__` variable\n    {line}\n"
            "Give its values in the source, or pass a tensor in its place."
        )
