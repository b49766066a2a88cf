"""Triton's kernels in lockstep: their results, their counts, and what is reported."""

import collections
import concurrent.futures
import importlib
import inspect
import os
import re
import runpy
import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulab import LayerNorm
from gpulab.lockstep import lockstep
from gpulab.lockstep.compile_errors import CompileError
from tests.helpers import PRETENDED, run_python

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from gpulab.lockstep.triton_kernels.builds import Compiler, compiler_for  # noqa: E402
from gpulab.lockstep.triton_kernels.requests import Request  # noqa: E402
from tests.lockstep import triton_examples  # noqa: E402
from tests.lockstep.triton_examples import EXAMPLES, add  # noqa: E402

pytestmark = [pytest.mark.usefixtures("cuda_compiler"), pytest.mark.slow]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def assert_close(results, answers):
    for result, answer in zip(results, answers, strict=True):
        tolerance = TOLERANCES.get(result.dtype, 0)
        torch.testing.assert_close(result.double().cpu(), answer.double().cpu(), rtol=tolerance, atol=tolerance)


def line_of(kernel, text):
    """As a report gives it."""
    lines, first = inspect.getsourcelines(kernel.fn)
    number, line = next((number, line) for number, line in enumerate(lines, first) if text in line)
    return f"line {number} of {os.path.basename(inspect.getfile(kernel.fn))}: {line.strip()}"


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_correct_kernel_gives_the_answer_and_no_report(example):
    with lockstep() as run:
        assert_close(*example("cpu"))
    assert run.total.launches == 1


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_gpu_gives_the_same_values(example, real_cuda):
    torch.manual_seed(0)
    on_gpu, _ = example(real_cuda)
    torch.manual_seed(0)
    with lockstep():
        assert_close(example("cpu")[0], on_gpu)


def test_tensors_on_a_gpu_are_refused(cuda):
    values = torch.zeros(16, device=cuda)
    with pytest.raises(ValueError, match="CPU tensors, but a is on cuda"), lockstep():
        add[(1,)](values, values, values, 16, BLOCK=128)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_both_passes_of_our_layer_norm(dtype):
    layer, (x, dy) = LayerNorm(128, backend="triton", dtype=dtype), torch.randn(2, 21, 128).to(dtype)
    inputs = [x.requires_grad_(), *map(torch.nn.init.normal_, layer.parameters())]
    with lockstep() as run:
        results = [y := layer(x), *torch.autograd.grad(y, inputs, dy)]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = torch.nn.functional.layer_norm(wide[0], (128,), *wide[1:])
    assert_close(results, [expected, *torch.autograd.grad(expected, wide, dy.double())])
    assert list(run.kernels) == ["forward_kernel", "backward_kernel"]
    assert run.kernels["forward_kernel"].store_sectors == y.nbytes // 32


@settings(max_examples=20)
@given(count=st.integers(0, 700), start=st.sampled_from([0, 1]))
def test_any_length_and_alignment(count, start):
    a, b, out = torch.rand(3, 704)
    expected = out.clone()
    expected[start : start + count] = (a + b)[start : start + count]
    with lockstep():
        add[(triton.cdiv(count, 512),)](a[start:], b[start:], out[start:], count, BLOCK=512)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("count, start, values_at_once", [(512, 0, 4), (511, 0, 1), (512, 1, 1)])
def test_loads_are_wide_only_where_a_gpus_would_be(count, start, values_at_once):
    """Triton needs to know that the pointer and the count are multiples of 16."""
    a, b, out = torch.rand(3, 704)[:, start:]
    with lockstep() as run:
        add[(1,)](a, b, out, count, BLOCK=512)
    assert (run.total.threads, run.total.store_requests) == (128, 512 // 32 // values_at_once)


def test_the_librarys_instructions_go_to_the_line_that_called_it():
    with lockstep() as run:
        triton_examples.persistent_softmax("cpu")
    rows = {row[1]: row for row in run.lines("softmax").rows}
    assert {row[0].partition(":")[0] for row in rows.values()} == {"triton_examples.py"}
    lines = {line.text: counts for line, counts in run._records["softmax"].lines.items()}
    (loading,), (storing,) = ([text for text in lines if word in text] for word in ("tl.load", "tl.store"))
    assert (lines[loading].load_sectors, lines[storing].store_sectors) == (11 * 200 // 8, 11 * 200 // 8)
    # Each warp takes a row's maximum in five shuffles and five comparisons, at the least.
    assert lines["weights = tl.exp(values - tl.max(values, 0))"].instructions >= 11 * 2 * 10


@triton.jit
def copy_to(source, target, read_at, write_at, BLOCK: tl.constexpr = 64):
    i = tl.arange(0, BLOCK)
    values = tl.load(source + read_at + i)
    tl.store(target + write_at * tl.program_id(0) + i, values)


@pytest.mark.parametrize(
    "source, target, read_at, fault, text",
    [
        (torch.zeros(60), torch.zeros(64), 0, r"reads source\[60\], out of bounds", "tl.load"),
        (torch.zeros(64), torch.zeros(64), -16, r"reads source\[-16\], out of bounds", "tl.load"),
        (torch.zeros(64), torch.zeros(50), 0, r"writes target\[50\], out of bounds", "tl.store"),
        (torch.zeros(64, 2)[:, 0], torch.zeros(64), 0, r"reads the gap after source\[0\].*its strides", "tl.load"),
    ],
)
def test_a_missing_mask_or_stride_is_reported(source, target, read_at, fault, text):
    with pytest.raises(IndexError, match=rf"copy_to: thread \d+ of program 0 {fault}") as caught, lockstep():
        copy_to[(1,)](source, target, read_at, 64)
    assert line_of(copy_to, text) in str(caught.value)


def test_two_programs_that_store_to_one_place_race():
    with pytest.raises(RuntimeError, match=r"writes target\[48\] in a race with .* program") as caught, lockstep():
        copy_to[(2,)](torch.zeros(64), torch.zeros(128), 0, 48)
    assert line_of(copy_to, "tl.store") in str(caught.value)


def test_a_shift_in_place_races_within_one_program():
    values = torch.zeros(80)
    with pytest.raises(RuntimeError, match=r"of program 0 writes .* in a race with .* of program 0"), lockstep():
        copy_to[(1,)](values, values, 16, 64)


@triton.jit
def count_programs(count):
    tl.store(count, tl.load(count) + 1)


def test_a_sum_without_its_lock_races():
    with pytest.raises(RuntimeError, match=r"writes count\[0\] in a race"), lockstep():
        count_programs[(2,)](torch.zeros(1))


@triton.jit
def unlocks_too_soon(lock, sums):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    places = sums + tl.arange(0, 128)
    tl.store(places, tl.load(places) + 1)
    tl.atomic_xchg(lock, 0)


@pytest.mark.skipif(triton.__version__.startswith("3.9"), reason="it adds the missing barrier by itself")
def test_a_lock_that_one_warp_opens_before_the_others_have_stored_races():
    with pytest.raises(RuntimeError, match=r"(?s)sums\[\d+\] in a race.*tl.debug_barrier"), lockstep():
        unlocks_too_soon[(2,)](torch.zeros(1, dtype=torch.int32), torch.zeros(128))


@triton.jit
def scatter(out):
    i = tl.arange(0, 32)
    tl.store(out + i // 2, i)


def test_two_lanes_that_store_to_one_place_race():
    with pytest.raises(RuntimeError, match=r"writes out\[0\] in a race"), lockstep():
        scatter[(1,)](torch.zeros(16), num_warps=1)


@pytest.mark.parametrize("option, error", [("num_warps", ValueError), ("num_ctas", NotImplementedError)])
def test_what_lockstep_or_a_gpu_lacks_is_refused(option, error):
    with pytest.raises(error, match=option), lockstep():
        count_programs[(1,)](torch.zeros(1), **{option: 64 if option == "num_warps" else 2})


def test_a_triton_launch_is_unchecked_on_request():
    with lockstep(check=False) as run:
        count_programs[(2, 3)](count := torch.zeros(1))
    assert count == 1 and run.total.threads == 6 * 128


Pair = collections.namedtuple("Pair", "out scale")
OFFSET = tl.constexpr(100)
helpers = types.ModuleType("helpers")


@triton.jit
def power(x, EXPONENT: tl.constexpr):
    return x if EXPONENT == 1 else x * power(x, EXPONENT - 1)


helpers.power = power


def test_arguments_of_every_kind():
    bias = tl.constexpr(1000)

    @triton.heuristics({"HAS_EXTRA": lambda known: known["extra"] is not None})
    @triton.jit(do_not_specialize=["unknown_one"])
    def kinds(out, pair, extra, one, unknown_one, big, flag, FUNCTION: tl.constexpr, HAS_EXTRA: tl.constexpr):
        tl.static_assert(one == 1 and not HAS_EXTRA and big.dtype == tl.int64 and unknown_one.dtype == tl.int32)
        tl.store(out, big + unknown_one + flag + OFFSET + bias)
        tl.store(pair.out, helpers.power(pair.scale, 3) + FUNCTION(pair.scale, 2))

    out, pair = torch.zeros(1, dtype=torch.int64), Pair(torch.zeros(1), 0.5)
    with lockstep() as run:
        kinds[(1,)](out, pair, None, 1, 1, FUNCTION=power, flag=True, big=-(2**40), num_warps=2)
    assert (out.item(), pair.out.item(), run.total.threads) == (1102 - 2**40, 0.375, 64)


def test_autotune_runs_its_first_configuration_and_remembers_none():
    configs = [triton.Config({"BLOCK": 512}, num_warps=warps) for warps in (4, 8)]
    tuned, (a, b, out) = triton.autotune(configs, key=["count"])(add), torch.rand(3, 1024)
    with lockstep() as run:
        tuned[lambda known: (1024 // known["BLOCK"],)](a, b, out, 1024)
    assert torch.equal(out, a + b) and (run.total.launches, run.total.threads) == (1, 256) and not tuned.cache


@pytest.mark.parametrize(
    "grid, args, error, message",
    [
        (4, [torch.zeros(1)], TypeError, r"a tuple of one to three ints, as in count_programs\[\(rows,\)\]"),
        ((1000 / 128,), [torch.zeros(1)], TypeError, r"must hold ints, got \(7.8125,\).*triton.cdiv"),
        ((1, 70_000), [torch.zeros(1)], ValueError, "65535"),
        ((1,), [], TypeError, r"count_programs\(count\): missing a required argument: 'count'"),
        ((1,), [torch.zeros(1, device="meta")], ValueError, "count is on meta"),
        ((1,), [(number for number in ())], TypeError, "cannot hand to Triton's compiler.*generator"),
    ],
)
def test_a_bad_launch_is_refused(grid, args, error, message):
    with pytest.raises(error, match=message), lockstep():
        count_programs[grid](*args)


@triton.jit
def speak(x):
    tl.device_print("x", tl.load(x))
    tl.device_assert(tl.load(x) > 0, "positive")


def test_a_kernel_prints_and_asserts(capsys):
    with pytest.raises(RuntimeError, match="fails an assertion") as caught, lockstep():
        speak[(1,)](torch.tensor([-7]), num_warps=1, debug=True)
    assert "x: -7" in capsys.readouterr().out and line_of(speak, "device_assert") in str(caught.value)


WIDTH = 64


def not_jitted(x):
    return x


@triton.jit
def range_of(size):
    return tl.arange(0, size)


@triton.jit
def slips(x, size, SLIP: tl.constexpr):
    if SLIP == "size":
        tl.store(x + range_of(size), 0)
    if SLIP == "power":
        tl.store(x + tl.arange(0, 100), 0)
    if SLIP == "global":
        tl.store(x + WIDTH, 0)
    if SLIP == "shapes":
        tl.store(x + tl.arange(0, 8) + tl.arange(0, 16), 0)
    if SLIP == "if":
        tl.store(x, 1 if tl.arange(0, 8) > 0 else 0)
    if SLIP == "pointer":
        tl.load(size)
    if SLIP == "index":
        x[0] = 1.0
    if SLIP == "dot":
        tl.dot(tl.zeros((16, 16), tl.float32), tl.zeros((16, 16), tl.float16))
    if SLIP == "half":
        tl.exp(tl.load(x).to(tl.float16))
    if SLIP == "keepdim":
        tl.sum(tl.arange(0, 8), 0, keepdim=True)
    if SLIP == "square":
        tl.store(x, tl.load(x) ** 2)
    if SLIP == "loop":
        total = 0.0
        for i in range(size):
            total += tl.load(x + i + tl.arange(0, 8))


@triton.jit
def calls_python(x):
    tl.store(x, not_jitted(1))


SLIPS = {
    "size": (range_of, "tl.arange", ": tl.constexpr"),
    "power": (slips, "100", "next_power_of_2"),
    "global": (slips, "WIDTH", "WIDTH = tl.constexpr"),
    "shapes": (slips, "16", "one shape"),
    "if": (slips, "1 if", "tl.where"),
    "pointer": (slips, "load(size)", "pointer plus offsets"),
    "index": (slips, "x[0]", "tl.store(y + i, value)"),
    "dot": (slips, "tl.dot", "one dtype"),
    "half": (slips, "tl.exp", "x.to(tl.float32)"),
    "keepdim": (slips, "keepdim=", "`keep_dims`"),
    "square": (slips, "** 2", "x * x"),
    "loop": (slips, "for i", "give total the shape"),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_gets_its_line_and_a_cure(slip):
    with pytest.raises(CompileError, match="slips does not compile") as caught, lockstep():
        slips[(1,)](torch.zeros(128), 8, slip)
    (function, text, cure), message = SLIPS[slip], str(caught.value)
    assert line_of(function, text) in message and cure in message and len(message.splitlines()) == 4
    assert "Traceback" in caught.value.log


@triton.jit
def calls_numpy(x):
    tl.store(x, tl.exp(tl.load(x)))
    tl.store(x, np.exp(tl.load(x)))


@pytest.mark.parametrize("kernel, call", [(calls_python, "not_jitted("), (calls_numpy, "np.exp(")])
def test_a_function_that_is_not_tritons(kernel, call):
    with pytest.raises(CompileError, match="`@triton.jit`") as caught, lockstep():
        kernel[(1,)](torch.zeros(1))
    assert line_of(kernel, call) in str(caught.value)


@triton.jit
def times_pi(x):
    tl.store(x, tl.load(x) * np.pi)


def test_a_modules_constant_does_not_bring_its_function_named_load():
    with lockstep():
        times_pi[(1,)](x := torch.ones(1))
    assert x.item() == np.float32(np.pi)


def test_the_compiler_starts_anew_after_it_has_ended():
    with lockstep():
        count_programs[(1,)](count := torch.zeros(1))
        compiler_for(os.getpid()).stop()
        count_programs[(1,)](count)
    assert count == 2


def test_an_interrupted_build_leaves_neither_its_process_nor_its_answer(monkeypatch):
    def interrupt(compiler):
        raise KeyboardInterrupt

    process = compiler_for(os.getpid()).process
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), lockstep():
        patch.setattr(Compiler, "next_answer", interrupt)
        scatter[(1,)](torch.zeros(16), num_warps=1)
    with lockstep():
        count_programs[(1,)](count := torch.zeros(1))
    assert process.poll() is not None and count == 1


@pytest.mark.parametrize("ending", ["", "os._exit(3)"])
def test_a_compiler_that_prints_or_ends_as_it_starts(tmp_path, monkeypatch, ending):
    (tmp_path / "sitecustomize.py").write_text(f"import os\nos.write(1, b'Welcome\\nto Python')\n{ending}")
    monkeypatch.syspath_prepend(tmp_path)
    compiler = Compiler()
    answer = compiler.ask(Request(count_programs, (torch.zeros(1),), {}))
    compiler.stop()
    assert "ended with status 3" in answer["cause"] if ending else answer["entry"] == "count_programs"


@triton.jit
def scaled(x):
    return x * helpers.FACTOR


@triton.jit
def apply_to(x, FUNCTION: tl.constexpr):
    tl.store(x, FUNCTION(tl.load(x)))


@triton.jit
def scale(x):
    tl.store(x, scaled(tl.load(x)))


@pytest.mark.parametrize("kernel, args", [(scale, ()), (apply_to, (scaled,))], ids=["named", "passed"])
def test_a_change_that_tritons_cache_overlooks_gets_a_new_build(kernel, args):
    for factor in (2, 3):
        helpers.FACTOR = tl.constexpr(factor)
        with lockstep():
            kernel[(1,)](x := torch.ones(1), *args)
        assert x == factor


@triton.jit
def store_size(out, SETTINGS: tl.constexpr):
    tl.store(out, SETTINGS.size)


def test_a_class_that_is_edited_and_imported_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for size in (1, 22):
        (tmp_path / "my_settings.py").write_text(f"class Settings:\n    size = {size}\n")
        with lockstep():
            store_size[(1,)](out := torch.zeros(1), importlib.import_module("my_settings").Settings)
        del sys.modules["my_settings"]
        assert out == size


def test_other_tensors_and_numbers_share_a_cache():
    launches = [(*torch.zeros(3, count), count, 512) for count in (5, 64)]
    assert len({Request(add, args, {}).fingerprint for args in launches}) == 1


STORES = "import triton, triton.language as tl\n@triton.jit\ndef {}(out):\n    tl.store(out, {})\n"


@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="only the interpreter keeps no source")
def test_an_edited_file_does_not_change_a_kernel_that_is_loaded(tmp_path):
    (path := tmp_path / "edited.py").write_text(STORES.format("first", 1))
    used, unused = (runpy.run_path(str(path))["first"] for _ in range(2))
    with lockstep():
        used[(1,)](out := torch.zeros(1))
        path.write_text(STORES.format("second", 22))
        used[(1,)](out)
        with pytest.raises(RuntimeError, match="edited.py has changed since first was defined"):
            unused[(1,)](out)
    assert out == 1


@pytest.mark.skipif(PRETENDED or not triton.knobs.runtime.interpret, reason="needs the interpreter, on the CPU")
def test_another_thread_interprets_as_usual_and_does_not_disturb():
    """The interpreter leaves `tl` patched after a call of `tl.sum`."""
    with lockstep() as run, concurrent.futures.ThreadPoolExecutor() as pool:
        assert_close(*pool.submit(triton_examples.scans_and_transposes, "cpu").result())
        assert run.total.launches == 0
        assert_close(*triton_examples.scans_and_transposes("cpu"))
    assert_close(*triton_examples.scans_and_transposes("cpu"))
    assert run.total.launches == 1


CELL = """
import triton
import triton.language as tl

@triton.jit
def fill(out):
    tl.store(out + tl.arange(0, 64), 1.0)

fill[(1,)](out := torch.zeros(64))
"""
NOTEBOOK = """
import sys, torch
from IPython.core.interactiveshell import InteractiveShell
from gpulab import LayerNorm
from gpulab.lockstep import lockstep

shell = InteractiveShell(user_ns={"torch": torch})
with lockstep() as run:
    assert "triton" not in sys.modules
    shell.run_cell(sys.argv[1]).raise_error()
    x = torch.randn(21, 128, requires_grad=True)
    LayerNorm(128, backend="triton")(x).sum().backward()
    try:
        shell.user_ns["fill"][(1,)](torch.zeros(60))
    except IndexError as error:
        print(error)
print(shell.user_ns["out"].sum().item(), *run.kernels, type(shell.user_ns["fill"]).__name__)
assert type(shell.user_ns["fill"]).run.__module__.startswith("triton")
assert not any("gpulab" in type(finder).__module__ for finder in sys.meta_path)
"""


def test_a_notebook_that_imports_triton_inside_the_block_without_the_interpreter():
    printed = run_python(NOTEBOOK, CELL, TRITON_INTERPRET=None)
    assert re.search(r"writes out\[60\].*\n +line \d of its cell: tl.store\(out", printed)
    assert printed.endswith("64.0 fill forward_kernel backward_kernel JITFunction\n")
