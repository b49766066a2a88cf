"""Every private or undocumented name of Warp that gpulab uses. Its test says which of them an upgrade has moved."""

import ast
import contextlib
import copy
import hashlib
import itertools
import json
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import warp as wp
from warp._src import build, codegen, context, types

from gpulab.lockstep.patching import replaced
from gpulab.lockstep.warp_kernels import llvm
from gpulab.lockstep.warp_kernels.signatures import annotation_error

DEFAULT_BLOCK_DIM, MAX_BLOCK_DIM = 256, 1024  # on CUDA
TAPED_BLOCK_DIM = 6  # its place in what a tape records of a launch
CALL = re.compile(r"wp::(?P<name>\w+)(<.*>)?\((?P<operands>((\*\(var_\w+\)|var_\w+)(, )?)+)")
NATIVE_WORK = re.compile(
    r"wp_(mem(set|tile|cpy)|array_(copy|fill|sum|inner|scan)|(radix|segmented)_sort|runlength|bsr|hash_grid_update"
    r"|(bvh|mesh)_(create|refit|rebuild)|volume_\w*from|cuda_(launch_kernel|graph_launch)|apic_cpu_replay)\w*"
)
kept: weakref.WeakKeyDictionary[wp.Kernel, tuple[object, dict[object, Any]]] = weakref.WeakKeyDictionary()
load_numbers = itertools.count(step=10**6)


def argument_types(kernel: wp.Kernel) -> dict[str, Any]:
    return {argument.label: argument.type for argument in kernel.adj.args}


def member_types(struct: Any) -> dict[str, Any]:
    return {name: member.type for name, member in struct.vars.items()}


def scalar_type(element: Any) -> Any:
    return getattr(element, "_wp_scalar_type_", element)


def is_indexed_array(packed: object) -> bool:
    return isinstance(packed, types.indexedarray_t)


def source_of(kernel: wp.Kernel) -> str:
    return kernel.adj.source


def def_line(kernel: wp.Kernel) -> tuple[str, int]:
    return kernel.adj.filename, kernel.adj.fun_lineno


def tid_dimensions(kernel: wp.Kernel) -> int:
    """Known once the kernel has a twin."""
    return kernel.adj.kernel_dim


def kept_with(kernel: wp.Kernel) -> dict[object, Any]:
    """A place for what was built from a kernel. It is emptied when the kernel's module changes, as when a cell
    defines one of its functions anew, which Warp marks by replacing the module's `hashers`."""
    if kernel not in kept or kept[kernel][0] is not kernel.module.hashers:
        kept[kernel] = kernel.module.hashers, {}
    return kept[kernel][1]


def on_its_own(kernel: wp.Kernel, **options: object) -> wp.Kernel:
    """The kernel's twin, in a module of its own. Warp compiles all the kernels of a file or a notebook together,
    so there one with a mistake breaks the rest."""
    check_annotations(kernel)
    twin = copy.copy(kernel)
    twin.module, twin.overloads = wp.Module(f"{kernel.key}_alone"), {}
    twin.module.cpu_exec_id = next(load_numbers)  # Warp tells apart the builds of one name by this
    twin.module.options.update(kernel.module.options, **options)
    twin.module.register_kernel(twin)
    twin.adj.get_references()  # which also reads how many indices it takes from wp.tid()
    return twin


def put_back_in_module(kernel: wp.Kernel) -> None:
    if kernel not in kernel.module._live_kernels:
        kernel.module.register_kernel(kernel)


def take_out_of_module(kernel: wp.Kernel) -> None:
    kernel.module._live_kernels.discard(kernel)
    kernel.module.mark_modified()  # which also forgets the failed build


def check_annotations(kernel: wp.Kernel) -> None:
    """Warp does not name the argument, and misses one without an annotation if the kernel has `-> None`."""
    declared, code = argument_types(kernel), kernel.func.__code__
    for name in code.co_varnames[: code.co_argcount]:
        try:
            types.get_type_code(declared.get(name))
        except TypeError as error:
            take_out_of_module(kernel)
            raise annotation_error(kernel.func, name, str(error)) from None


def around_each_build(twin: wp.Kernel, decorator: Callable[[Any], Any]) -> None:
    """Warp builds at the first launch for each device, block size and set of generic types."""
    twin.module._compile = decorator(twin.module._compile)


@contextlib.contextmanager
def true_line_numbers(module: wp.Module) -> Iterator[None]:
    """Warp's errors, and the C++ that it writes with the option `lineinfo`, then name the right line of Python."""
    build_function, write_source = codegen.Adjoint.build, module._run_codegen

    def also_for_generic_functions(function: codegen.Adjoint, *args: object, **options: object) -> None:
        function.fun_lineno = function.fun_lineno or function.func.__code__.co_firstlineno
        build_function(function, *args, **options)

    def with_snippets_apart(*args: object, **options: object) -> tuple[Any, ...]:
        """A comment heads each function. A native snippet has no line numbers, and would go on with the last one's."""
        source, *rest = write_source(*args, **options)
        return re.sub(r"^// .*:\d+$", '#line 1 "snippet.h"', source, flags=re.MULTILINE), *rest

    with (
        replaced(codegen.Adjoint, "build", also_for_generic_functions),
        replaced(module, "_run_codegen", with_snippets_apart),
    ):
        yield


def on_the_cpu_too(block_dim: int, device: str) -> int:
    """`wp.config.enable_cpu_blocks` for the one launch that gets this `block_dim`."""
    resolved = context._resolve_launch_block_dim(wp.get_device(device), block_dim, enable_cpu_blocks=True)
    return context._ResolvedBlockDim(resolved)


def keep_blocks_on_tape(block_dim: int) -> None:
    """After such a launch. A `wp.Tape` looks at the setting again, and would run the backward pass in blocks of one."""
    if (tape := context.runtime.tape) is not None:
        tape.launches[-1][TAPED_BLOCK_DIM] = block_dim


class Function(NamedTuple):
    """A kernel or a `wp.func`, as Warp has read it."""

    definition: ast.FunctionDef
    arguments: dict[str, Any]  # their types
    file: str
    first_line: int
    is_the_kernel: bool


class Operand(NamedTuple):
    """A variable of the C++ that Warp generates."""

    code: str
    type: Any
    name: str = ""  # in Python, if it has one
    constant: int | None = None
    is_written_out: bool = False  # a literal or a named constant, but not the counter of an unrolled loop
    parameter: int = 0  # its place among the kernel's, if it is one. The launch's bounds come first.


class Call(NamedTuple):
    """A call of one of Warp's own functions. Indexing a vector, a matrix or a tile is named "component"."""

    name: str
    operands: list[Operand]
    file: str
    shape: tuple[int, ...] = ()  # of what has the components


def is_plain_array(kind: Any) -> bool:
    return types.matches_array_class(kind, wp.array) or isinstance(kind, wp.fixedarray)


def is_indexed_array_type(kind: Any) -> bool:
    return types.matches_array_class(kind, wp.indexedarray)


def operand_of(variable: codegen.Var, function: codegen.Adjoint, is_the_kernel: bool) -> Operand:
    names = [name for name, bound in function.symbols.items() if bound is variable]
    kind = types.strip_reference(variable.type)
    constant = int(variable.constant) if variable.constant is not None and wp.types.type_is_int(kind) else None
    places = [place for place, argument in enumerate(function.args, 1) if argument is variable]
    return Operand(
        code=variable.emit() if kind is variable.type else f"(*{variable.emit()})",
        type=kind,
        name=names[0] if names else "",
        constant=constant,
        is_written_out=constant is not None and not any(map(function.is_constant_iter_symbol, names)),
        parameter=places[0] if is_the_kernel and places else 0,
    )


def call_in(statement: str, function: codegen.Adjoint, is_the_kernel: bool) -> Call | None:
    if not (found := CALL.search(statement)):
        return None
    arguments = {argument.label: argument for argument in function.args}
    labels = re.findall(r"var_(\w+)", found["operands"])
    variables = [function.variables[int(label)] if label.isdigit() else arguments[label] for label in labels]
    return Call(found["name"], [operand_of(each, function, is_the_kernel) for each in variables], function.filename)


def generate(twin: wp.Kernel, options: dict, before: Callable[[Call], str | None]) -> tuple[Any, list[Function]]:
    """Warp's C++ and its notes on that, and the functions in it. What `before` gives goes before that call."""
    adjoint, functions = codegen.Adjoint, []
    build_function, add_statement, read_indices = adjoint.build, adjoint.add_forward, adjoint.eval_indices
    wrap_tile_index = adjoint.resolve_tile_int_index

    def build_and_note(function: codegen.Adjoint, *args: object, **options: object) -> None:
        build_function(function, *args, **options)
        arguments = {argument.label: argument.type for argument in function.args}
        place = function.filename, function.fun_lineno
        functions.append(Function(function.tree.body[0], arguments, *place, function is twin.adj))

    def show(call: Call | None, function: codegen.Adjoint) -> None:
        if call and (statement := before(call)):
            add_statement(function, statement)

    def show_and_add(function: codegen.Adjoint, statement: str, *args: object, **options: object) -> None:
        show(call_in(statement, function, function is twin.adj), function)
        add_statement(function, statement, *args, **options)

    def read_and_show(function: codegen.Adjoint, kind: Any, nodes: Sequence[ast.expr]) -> Sequence[codegen.Var]:
        indices = read_indices(function, kind, nodes)
        if wp.types.type_is_composite(kind):
            operands = [operand_of(index, function, function is twin.adj) for index in indices]
            whole = Operand("", kind, "the vector" if len(kind._shape_) == 1 else "the matrix")
            show(Call("component", [whole, *operands], function.filename, kind._shape_), function)
        return indices

    def show_and_wrap(function: codegen.Adjoint, index: codegen.Var, shape: tuple[int, ...], axis: int) -> codegen.Var:
        """A tile's indices come one at a time, so the others pass for slices."""
        if isinstance(index, codegen.Var) and axis < len(shape):
            operands = [Operand("", slice)] * len(shape)
            operands[axis] = operand_of(index, function, function is twin.adj)
            show(Call("component", [Operand("", None, "the tile"), *operands], function.filename, shape), function)
        return wrap_tile_index(function, index, shape, axis)

    with (
        replaced(adjoint, "build", build_and_note),
        replaced(adjoint, "add_forward", show_and_add),
        replaced(adjoint, "eval_indices", read_and_show),
        replaced(adjoint, "resolve_tile_int_index", show_and_wrap),
    ):
        twin.module.get_module_hash()
        return twin.module._run_codegen(options, is_cpu=False), functions


class Build(NamedTuple):
    ptx: str  # with the right line numbers throughout
    entry: str  # the kernel's name in it
    shared_bytes: int  # of dynamic shared memory
    functions: list[Function]


def compile_to_ptx(twin: wp.Kernel, architecture: int, backward: bool, before: Callable[[Call], str | None]) -> Build:
    """Call it inside `true_line_numbers`."""
    module, with_llvm, resolve_options = twin.module, not llvm.has_nvrtc(), twin.module.resolve_options
    # `wp.config.llvm_cuda` would hold for every thread.
    module.resolve_options = lambda *args, **options: resolve_options(*args, **options) | {"llvm_cuda": with_llvm}
    options = module.resolve_options(wp.config) | {"output_arch": architecture}
    with codegen._codegen_lock:
        (source, *rest), functions = generate(twin, options, before)
    source, files = llvm.with_lines_marked(source) if with_llvm else (source, "")
    # Warp's own cache would not notice that a kernel has moved to other lines.
    folder = Path(wp.config.kernel_cache_dir, f"lockstep_{hashlib.sha256(source.encode()).hexdigest()[:16]}")
    with replaced(module, "_run_codegen", lambda *args, **options: (source, *rest)):
        (path,) = wp.compile_aot_module(module, arch=architecture, module_dir=folder, use_ptx=True)
    entry = f"{twin.get_mangled_name()}_cuda_kernel_{'backward' if backward else 'forward'}"
    notes = json.loads((folder / module._get_meta_name()).read_bytes())
    return Build(path.read_text(encoding="utf-8") + files, entry, notes[f"{entry}_smem_bytes"], functions)


def compile_cuda_c(source: Path, ptx: Path, architecture: int, include: Sequence[Path] = ()) -> None:
    """With the NVRTC inside Warp. It writes its complaints to stderr, and then raises a plain Exception."""
    options = {"pch_dir": None, "use_precompiled_headers": False, "extra_include_dirs": list(map(str, include))}
    build.build_cuda(str(source), architecture, str(ptx), lineinfo=True, **options)


class Unbuilt:
    """Stands in for a module's CPU build, which would take seconds, and fail on code that is only for CUDA."""

    cluster_dim, det_launch_meta = 1, None

    def __init__(self, module: wp.Module, block_dim: int, kernel: wp.Kernel | None = None) -> None:
        self.module, self.block_dim, self.kernel = module, block_dim, kernel

    @property
    def module_hash(self) -> bytes:
        """Warp asks for it only to record a launch in a graph, which would replay the CPU's build unchecked."""
        raise RuntimeError("lockstep cannot capture a launch in a graph. Launch it outside the capture.")

    def get_kernel_hooks(self, kernel: wp.Kernel) -> "Unbuilt":
        check_annotations(kernel)
        return Unbuilt(self.module, self.block_dim, kernel)

    # Only a launch that was recorded inside lockstep, and is replayed outside, gets as far as these.
    def forward(self, *packed: object) -> None:
        self.module.load("cpu", self.block_dim).get_kernel_hooks(self.kernel).forward(*packed)

    def backward(self, *packed: object) -> None:
        self.module.load("cpu", self.block_dim).get_kernel_hooks(self.kernel).backward(*packed)


def load_nothing(module: wp.Module, device: Any, block_dim: int | None = None, *rest: Any, **options: Any) -> Unbuilt:
    if not wp.get_device(device).is_cpu:
        raise ValueError(
            f"lockstep runs on CPU tensors, got a launch from {module.name} on {device}. Move the inputs with .cpu()"
        )
    try:
        module.get_module_hash()  # which also reads from each kernel how many dimensions it has
    except Exception:  # one of the kernels has a mistake, which is for its own launch to report
        for kernel in module._live_kernels:
            kernel.adj.get_references()
    return Unbuilt(module, block_dim or DEFAULT_BLOCK_DIM)


def block_dim_on_cuda(device: object, block_dim: int | None, **options: object) -> int:
    if block_dim is not None and block_dim > MAX_BLOCK_DIM:
        raise ValueError(f"block_dim must be at most {MAX_BLOCK_DIM}, got {block_dim}")
    return DEFAULT_BLOCK_DIM if block_dim is None or block_dim <= 0 else int(block_dim)


def native_work() -> list[tuple[object, str]]:
    """The functions of Warp's C++ library that read or write arrays, each as its owner and its name there."""
    core, cpu = context.runtime.core, wp.get_device("cpu")
    return [(cpu, "memset"), (cpu, "memtile"), *((core, name) for name in vars(core) if NATIVE_WORK.fullmatch(name))]


def stand_ins(invoke: Callable[[wp.Kernel, object, Sequence[Any], bool], None]) -> list[tuple[object, str, Any]]:
    """What to replace so that Warp checks and packs a CPU launch as if for CUDA, and then hands it to `invoke`."""
    get_device = context.Runtime.get_device
    return [
        (context, "invoke", invoke),
        (context, "invoke_cpu_blocks", invoke),
        (context, "_resolve_launch_block_dim", block_dim_on_cuda),
        (context.Module, "load", load_nothing),
        # The default device is the CPU. `wp.ScopedDevice` would make it so for every thread.
        (context.Runtime, "get_device", lambda runtime, ident=None: get_device(runtime, ident or "cpu")),
    ]
