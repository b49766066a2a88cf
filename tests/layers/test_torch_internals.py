"""When an upgrade of torch moves a private name or changes what it does, a test here fails and names it."""

import ast
import contextlib
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from tests.helpers import ROOT

ALIASED = [
    "torch._assert_async",
    "torch._disable_dynamo",
    "torch._C._profiler._RecordFunctionFast",
    "torch._C._are_functorch_transforms_active",
    "torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch._C._autograd._saved_tensors_hooks_is_enabled",
    "torch._subclasses.FakeTensorMode",
    "torch._library.custom_ops.OPDEFS",
    "torch.utils._pytree.tree_leaves",
]


@pytest.fixture
def internals():
    return importlib.import_module("gpulab.layers.torch_internals")


@contextlib.contextmanager
def relying_on(names):
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        pytest.fail(f"In torch {torch.__version__}, {names} has moved or changed ({error!r}). Mend torch_internals.py")


@pytest.mark.parametrize("name", ALIASED)
def test_the_names_that_the_import_needs_exist(name):
    with relying_on(name):
        pkgutil.resolve_name(name)


def test_assert_on_device(internals):
    with relying_on("torch._assert_async"):
        internals.assert_on_device(torch.tensor(True), "unused")
        with pytest.raises(RuntimeError, match="our words"):
            internals.assert_on_device(torch.tensor(False), "our words")


def test_a_profiler_range_has_the_scope_of_an_op(internals):
    with relying_on("torch._C._profiler._RecordFunctionFast"):
        with torch.profiler.profile() as profile, internals.profiler_range("ours"):
            torch.ones(1)
        (event,) = [event for event in profile.events() if event.name == "ours"]
        assert not event.is_user_annotation and event.cpu_children


def test_the_transforms_of_torch_func(internals):
    def look(x):
        assert internals.in_func_transform() and not internals.holds_real_values(outside)
        assert internals.is_transformed(None, outside, x) and not internals.is_transformed(None, outside)
        with internals.hide_func_transforms():
            assert not internals.in_func_transform()
        assert internals.in_func_transform()
        return x.sum()

    outside = torch.ones(2)
    with relying_on("_are_functorch_transforms_active, is_functorch_wrapped_tensor or the clearing of their stack"):
        assert not internals.in_func_transform() and not internals.is_transformed(outside)
        torch.func.vmap(look)(torch.ones(3, 2))
        torch.func.grad(look)(torch.ones(2))


def test_forward_mode(internals):
    x = torch.ones(2)
    with relying_on("forward_ad._current_level"):
        with forward_ad.dual_level():
            assert internals.in_forward_mode()
            assert internals.is_transformed(forward_ad.make_dual(x, x)) and not internals.is_transformed(x)
        assert not internals.in_forward_mode()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", [lambda f, x: make_fx(f)(x), lambda f, x: torch.jit.trace(f, x, check_trace=False)])
def test_tracers(internals, trace):
    def look(x):
        return x + 1 if internals.in_tracer() and not internals.holds_real_values(x) else x - 1

    with relying_on("torch._C._len_torch_dispatch_stack"):
        assert look(torch.zeros(1)) == -1
        assert trace(look, torch.zeros(1))(torch.zeros(1)) == 1


def test_only_plain_tensors_hold_real_values(internals):
    with relying_on("torch._subclasses.FakeTensorMode"):
        with internals.fake_tensors():
            fake = torch.ones(2**40)
        assert fake.is_cpu and not internals.holds_real_values(fake)
    assert internals.holds_real_values(torch.ones(1), nn.Parameter(torch.ones(1)), None, 1.0)
    assert not internals.holds_real_values(torch.ones(1, device="meta"))
    assert not internals.holds_real_values(torch.ones(1, dtype=torch.complex64).conj().imag)


def test_the_compiler_follows_the_predicates_and_forgets_one_function(internals):
    def look(x):
        internals.assert_on_device(x.sum() > 0, "not positive")
        plain = not (internals.in_func_transform() or internals.in_forward_mode() or internals.is_transformed(x))
        return x + 1 if plain and internals.in_tracer() and not internals.holds_real_values(x) else x - 1

    graphs = []
    compiled = torch.compile(look, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    with relying_on("torch._assert_async or a predicate, as torch.compile sees it,"):
        assert compiled(torch.ones(1)) == compiled(torch.ones(1)) == 2 and len(graphs) == 1
    with relying_on("torch._dynamo.reset_code"):
        internals.forget_compiled(look)
        assert compiled(torch.ones(1)) == 2 and len(graphs) == 2


def test_inductor_counts_the_bytes_of_a_fused_kernel(internals):
    def last_step(graph, inputs, **options):
        moved = internals.inductors_bytes(graph, inputs, **options)
        return lambda inputs: [torch.tensor(moved + len(inputs))]

    with relying_on("compile_fx, _post_fusion_custom_pass or get_read_write_buffers_sizes"):
        compiled = torch.compile(lambda x, y: (x * y).sin() + x, backend=internals.inductor_until(last_step))
        assert compiled(torch.ones(1000), torch.ones(1000)) == 3 * 4000 + 2  # it reads two arrays, and writes one


def test_change_count(internals):
    x = torch.ones(2)
    with relying_on("Tensor._version"):
        before = internals.change_count(x)
        x.sum()
        assert internals.change_count(x) == before
        x[:1].zero_()
        assert internals.change_count(x) > before


def test_the_running_node(internals):
    x, weight, seen = torch.ones(2, 3, requires_grad=True), torch.ones(3), []

    def look(*grads):
        seen.extend([internals.in_backward_pass(), *internals.saved_by_running_node("input", "weight", "bias")])

    with relying_on("torch._C._current_autograd_node, or its _saved_ attributes,"):
        y = torch.native_layer_norm(x, (3,), weight, None, 1e-5)[0]
        y.grad_fn.register_hook(look)
        y.sum().backward()
        assert list(map(id, seen)) == list(map(id, [True, x, weight, None])) and not internals.in_backward_pass()


def test_hooks_for_saved_tensors(internals):
    with relying_on("torch._C._autograd._top_saved_tensors_default_hooks"):
        assert not internals.has_saved_tensors_hooks()
        assert checkpoint(internals.has_saved_tensors_hooks, use_reentrant=False)
    with relying_on("torch._C._autograd._saved_tensors_hooks_is_enabled"):
        with torch.autograd.graph.disable_saved_tensors_hooks("off"):
            assert not internals.allows_saved_tensors_hooks()
        assert internals.allows_saved_tensors_hooks()


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_a_modules_hooks(internals, kind):
    module = nn.ReLU()
    with relying_on(f"Module._{kind.removeprefix('full_')}s"):
        with getattr(module, f"register_{kind}")(print):
            assert internals.has_hooks(module)
        assert not internals.has_hooks(module)


def test_hooks_on_every_module(internals):
    with relying_on("torch.nn.modules.module._has_any_global_hook"):
        with nn.modules.module.register_module_forward_pre_hook(print):
            assert internals.has_global_hooks()
        assert not internals.has_global_hooks()


def test_a_modules_weights(internals):
    norm = nn.BatchNorm1d(1, eps=1e-12).eval()
    with relying_on("Module._parameters or Module._buffers"):
        parameters, buffers = internals.weight_tables(norm)
        parameters["bias"], buffers["running_mean"] = torch.tensor([5.0]), torch.tensor([1.0])
        assert norm(torch.tensor([[3.0]])) == 7
    with relying_on("Module._modules or Module._compiled_call_impl"):
        model = nn.Sequential(norm)
        model.compile(backend="eager")
        assert internals.with_weights(model, torch.Tensor.double)(torch.tensor([[3.0]]).double()).round() == 7
        assert norm.bias.dtype == norm.running_mean.dtype == torch.float32


def test_the_mark_of_fsdp(internals):
    norm = nn.LayerNorm(1)
    with relying_on("Module._is_fsdp_managed_module"):
        files = (Path(torch.__file__).parent / "distributed" / "fsdp").rglob("*.py")
        assert any("._is_fsdp_managed_module = True" in file.read_text(encoding="utf-8") for file in files)
        norm._is_fsdp_managed_module = True
        assert internals.weight_tables(norm) == []


def test_the_metadata_of_a_state_dict_is_saved(internals, tmp_path):
    with relying_on("the _metadata of a state_dict"):
        state = nn.Sequential(nn.ReLU()).state_dict()
        internals.metadata_of(state)["0"]["ours"] = 1
        torch.save(state, tmp_path / "state.pt")
        assert internals.metadata_of(torch.load(tmp_path / "state.pt"))["0"]["ours"] == 1
        assert internals.metadata_of(dict(state)) == {}


def test_a_dispatch_mode_sees_ops_and_their_schemas(internals):
    class Watcher(internals.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            schemas.append(internals.schema_of(op))
            return op(*args, **(kwargs or {}))

    x, schemas = torch.ones(1), []
    with relying_on("TorchDispatchMode or OpOverload._schema"):
        with Watcher():
            x.neg_()
        assert [(s.name, s.is_mutable, len(s.arguments), len(s.returns)) for s in schemas] == [
            ("aten::neg_", True, 1, 1)
        ]


def test_custom_ops(internals):
    def body(x: torch.Tensor) -> torch.Tensor:
        return -x

    op = torch.library.custom_op("internals_test::negate", body, mutates_args=())
    with relying_on("torch._library.custom_ops.OPDEFS"):
        assert internals.custom_op_named("internals_test::negate") is op
        assert internals.custom_op_named("aten::neg") is None
    with relying_on("CustomOpDef._init_fn"):
        assert internals.custom_op_body(op) is body


def test_a_custom_ops_kernel_for_a_device(internals):
    def body(x: torch.Tensor) -> torch.Tensor:
        return -x

    op, x = torch.library.custom_op("internals_test::by_device", body, mutates_args=()), torch.ones(())
    op.register_kernel("cuda", lambda x: 2 * x)
    with relying_on("CustomOpDef._backend_fns"):
        assert [internals.custom_op_kernel(op, torch.device(kind))(x) for kind in ("cpu", "cuda")] == [-1, 2]


def test_a_mode_that_only_watches_is_no_tracer(internals):
    class Tracer(internals.TorchDispatchMode):
        pass

    class Watcher(Tracer):
        only_watches = True

    with relying_on("torch.utils._python_dispatch._get_current_dispatch_mode_stack"), Watcher():
        assert not internals.in_tracer()
        with Tracer():
            assert internals.in_tracer()
        with internals.fake_tensors():
            assert internals.in_tracer()


def test_a_mode_can_tell_its_callers_autocast(internals):
    class Mode(internals.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            with internals.callers_autocast(op, x.device):
                return torch.tensor(torch.is_autocast_enabled("cpu"))

    x = torch.ones(1)
    with relying_on("torch._C._dispatch_has_kernel_for_dispatch_key"), Mode():
        without = x.neg()
        with torch.autocast("cpu"):
            within = x.neg()
    assert within and not without


def test_tensors_without_memory(internals):
    with relying_on("torch._subclasses.FakeTensor"):
        with internals.fake_tensors():
            fake = torch.ones(1)
        tensors = fake, torch.ones(1, device="meta"), torch.ones(1)
        assert list(map(internals.has_no_memory, tensors)) == [True, True, False]


def test_compiled_code_is_announced(internals):
    def double(x):
        return 2 * x

    names, compiled = [], torch.compile(double, backend="aot_eager")
    y = compiled(torch.ones(1, requires_grad=True))
    with relying_on("torch._dynamo.eval_frame._callback_from_stance"), internals.before_compiled_code(names.append):
        torch.compiler.disable(double)(y)
        assert not names
        y.backward()
        assert set(names) == {"the backward pass of a compiled function"}
        compiled(torch.ones(1, requires_grad=True))
        assert names[-1] == "the compiled double"


def test_tree_leaves(internals):
    with relying_on("torch.utils._pytree.tree_leaves"):
        assert internals.tree_leaves([1, (2, {"key": [3]})]) == [1, 2, 3]


def private_uses(source):
    """The lines that reach a private name from one of torch's modules, or use one that torch's objects have."""
    members = {*dir(torch.Tensor), *dir(nn.Module()), "_schema", "_init_fn", "_metadata", "_is_fsdp_managed_module"}
    members -= {"_load_from_state_dict", "_save_to_state_dict"}  # torch's docs invite a subclass to override these
    nodes, roots, found = list(ast.walk(ast.parse(source))), {"torch"}, set()
    for node in nodes:
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if path.split(".")[0] == "torch":
                roots.add(alias.asname or alias.name)
                found |= {node.lineno} if "._" in path else set()
    for node in nodes:
        name = node.attr if isinstance(node, ast.Attribute) else node.value if isinstance(node, ast.Constant) else None
        if isinstance(name, str) and re.fullmatch(r"_[a-zA-Z]\w*", name):
            if name in members or ast.unparse(node).split(".")[0] in roots:
                found.add(node.lineno)
    return sorted(found)


@pytest.mark.parametrize(
    "source",
    [
        "torch._C._len_torch_dispatch_stack()",
        "from torch.utils._pytree import tree_leaves",
        "from torch import _dynamo",
        "from torch.autograd import forward_ad; forward_ad._current_level",
        "tensor._version",
        "op._schema",
        "vars(module)['_parameters']",
    ],
)
def test_each_way_to_a_private_name_is_found(source):
    assert private_uses(f"torch.__version__, row._replace()\n{source}") == [2]


def test_no_other_file_uses_a_private_name_of_torch():
    files = [file for file in sorted((ROOT / "gpulab").rglob("*.py")) if file.name != "torch_internals.py"]
    sources = {file: file.read_text(encoding="utf-8") for file in files}
    for file in (ROOT / "gpulab/short").glob("*.py"):  # these stand alone, and only this name checks without a wait
        sources[file] = sources[file].replace("torch._assert_async", "assert_on_device")
    uses = [f"{file}:{line}" for file in files for line in private_uses(sources[file])]
    assert files and not uses, "Give these a plain name in gpulab/layers/torch_internals.py:\n" + "\n".join(uses)
