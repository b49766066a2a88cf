"""The private names of torch that we use, each under a plain name. None has a public form in torch 2.10 to 2.13.

An alias adds no time to a call.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

assert_on_device = torch._assert_async  # (condition, message), with no wait for the host
profiler_range = torch._C._profiler._RecordFunctionFast  # `record_function` would not be given a GPU kernel's time
in_func_transform = torch._C._are_functorch_transforms_active  # `vmap`, `grad` and the rest of `torch.func`
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor  # by `torch.func`. It stays so after the transform.
hide_func_transforms = torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack
allows_saved_tensors_hooks = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
fake_tensors = torch._subclasses.FakeTensorMode  # under it, a new tensor has a shape and a dtype, but no memory
custom_op_named = torch._library.custom_ops.OPDEFS.get  # None for one of torch's own ops
hidden_from_compiler = torch._disable_dynamo  # `torch.compiler.disable` would import the compiler at once
tree_leaves = torch.utils._pytree.tree_leaves  # all that nested lists, tuples and dictionaries hold


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def in_tracer() -> bool:
    """Whether the compiler, `torch.jit.trace` or a dispatch mode, such as that of `make_fx`, sees each op. A mode that
    says `only_watches` is no tracer: under it, a call should take its usual path."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._ops._len_torch_dispatch_stack_pre_dispatch():
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    return not all(hasattr(m, "only_watches") for m in torch.utils._python_dispatch._get_current_dispatch_mode_stack())


def is_transformed(*tensors: torch.Tensor | None) -> bool:
    """Whether `torch.func` or forward mode follows one of these. That a transform is active says too little: a
    checkpoint may run a call again inside one, and must then take the same path as before."""
    if not in_func_transform() and forward_ad._current_level < 0:
        return False
    if torch.compiler.is_compiling():  # which cannot ask a tensor
        return True
    return any(is_wrapped(t) or forward_ad.unpack_dual(t).tangent is not None for t in tensors if t is not None)


def holds_real_values(*values: object) -> bool:
    """Whether the memory of those that are tensors holds their values, in a call that nothing traces or transforms."""
    if in_tracer() or in_func_transform():
        return False
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    plain = torch.Tensor, torch.nn.Parameter
    return all(type(t) in plain and not (t.is_meta or t.is_neg() or is_wrapped(t)) for t in tensors)


def has_no_memory(tensor: torch.Tensor) -> bool:
    """Whether it is a meta tensor, or a fake one, which names the device that it stands for."""
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)


def change_count(tensor: torch.Tensor) -> int:
    """How often torch has changed it in place. Writes through `.data` or by a kernel are missed."""
    return tensor._version


def in_backward_pass() -> bool:
    return torch._C._current_autograd_node() is not None


def saved_by_running_node(*names: str) -> list[Any]:
    """In a hook on one of torch's backward passes, what it saved under these names."""
    node = torch._C._current_autograd_node()
    return [getattr(node, f"_saved_{name}") for name in names]


def has_saved_tensors_hooks() -> bool:
    """As inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Hooks on every module, as from `register_module_forward_hook`."""
    return bool(torch.nn.modules.module._has_any_global_hook())


def weight_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dictionaries that hold its own parameters and buffers. There are none to touch where FSDP swaps them."""
    return [] if getattr(module, "_is_fsdp_managed_module", False) else [module._parameters, module._buffers]


def with_weights(module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.nn.Module:
    """A stand-in with converted weights. `functional_call` would change `module`, which other threads may be using."""
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module), _compiled_call_impl=None)  # after `compile()`, it would call `module` itself
    for table in ("_parameters", "_buffers"):
        tensors = vars(module)[table].items()
        vars(stand_in)[table] = {name: None if tensor is None else convert(tensor) for name, tensor in tensors}
    parts = module._modules.items()
    stand_in._modules = {name: None if part is None else with_weights(part, convert) for name, part in parts}
    return stand_in


def metadata_of(state_dict: Mapping[str, object]) -> dict[str, dict[str, object]]:
    """What torch saves beside the keys, by the path of each module. A plain `dict` has none."""
    return getattr(state_dict, "_metadata", {})


def schema_of(op: Any) -> torch.FunctionSchema:
    """The name, arguments and results of an op that a dispatch mode is given."""
    return op._schema


def custom_op_body(op: torch.library.CustomOpDef) -> Callable[..., Any]:
    """The function that `torch.library.custom_op` was given."""
    return op._init_fn


def custom_op_kernel(op: torch.library.CustomOpDef, device: torch.device) -> Callable[..., Any] | None:
    """The function that runs for tensors on this device, which `register_kernel` may have given it."""
    return op._backend_fns.get(device.type, op._backend_fns.get(None))


def callers_autocast(op: Any, device: torch.device) -> torch.autocast:
    """A dispatch mode runs with autocast off. This is what a custom op's body would have had without the mode."""
    with torch.overrides.enable_reentrant_dispatch():
        enabled = torch.is_autocast_enabled(device.type)
    has_own_rule = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), f"Autocast{device.type.upper()}")
    return torch.autocast(device.type, enabled=enabled and not has_own_rule)


@contextlib.contextmanager
def before_compiled_code(tell: Callable[[str], None]) -> Iterator[None]:
    """Calls `tell` with a name as any thread enters a compiled function, or the backward pass of one."""
    from torch._dynamo import eval_frame

    choose = eval_frame._callback_from_stance

    def tell_and_choose(callback: Any) -> Any:
        chosen, node = choose(callback), torch._C._current_autograd_node()
        if None not in (callback, chosen):  # None is for code hidden from the compiler, as all that it has made is
            function = inspect.unwrap(sys._getframe(1).f_locals["fn"])
            function = getattr(function, "__self__", function)
            tell(f"the compiled {getattr(function, '__name__', type(function).__name__)}")
        elif node is not None and node.name() == "CompiledFunctionBackward":
            tell("the backward pass of a compiled function")
        return chosen

    eval_frame._callback_from_stance = tell_and_choose
    try:
        yield
    finally:
        eval_frame._callback_from_stance = choose


def forget_compiled(function: Callable[..., object]) -> None:
    """Drop what `torch.compile` has made of this function, and of no other."""
    torch._dynamo.reset_code(function.__code__)


def inductor_until(last_step: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
    """A back end for `torch.compile`: Inductor, up to where it has the graph of each pass. It then calls `last_step`
    with that graph, its inputs and its options, for a function that takes a list of the inputs."""
    from torch._inductor.compile_fx import compile_fx

    def boxed(*args: Any, **options: Any) -> Any:
        function: Any = last_step(*args, **options)
        function._boxed_call = True
        return function

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        mode: Any = torch._guards.TracingContext.get().fake_mode  # torch 2.10 refuses inputs that another has faked
        inputs = [mode.from_tensor(each, static_shapes=True) if torch.is_tensor(each) else each for each in inputs]
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx(graph, inputs, inner_compile=boxed)

    return backend


def inductors_bytes(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> int:
    """Inductor's own count of the bytes that its fused kernels would move. It writes no code, and spoils the graph."""
    from torch._inductor import compile_fx, config

    class Counted(BaseException):  # which Inductor does not take for an error of its own
        pass

    def stop(kernels: list[Any]) -> None:
        raise Counted(sum(kernel.get_read_write_buffers_sizes() for kernel in kernels))

    # For several threads it would leave each scatter to torch, which it does not do on a GPU.
    with config.patch({"_post_fusion_custom_pass": stop, "fx_graph_cache": False, "cpp.threads": 1}):
        try:
            compile_fx.compile_fx_inner(graph, inputs, **options)
        except Counted as counted:
            return counted.args[0]
    raise RuntimeError("Inductor did not say which kernels it has fused")
