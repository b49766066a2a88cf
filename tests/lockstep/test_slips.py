"""A kernel that does not compile gets its line, the cause and a cure. test_run_kernel.py looks at a notebook."""

import os
import re
import traceback
from pathlib import Path

import pytest
import torch
import warp as wp

from gpulab.lockstep import lockstep, run_kernel
from gpulab.lockstep.compile_errors import CompileError, compile_error, first_error
from gpulab.lockstep.machine.source_lines import SourceLine
from gpulab.lockstep.patching import stderr_held_back
from tests.lessons import answers

FILE = """import math, random, typing
import numpy as np
TABLE, TWO = torch.ones(3), np.float64(2)
def plain(x):
    return x
@wp.func
def twice(x: float):
    return 2.0 * x
{functions}
@wp.kernel
def slip(a: wp.array[float], p: wp.array[wp.vec3], g: wp.array2d[float], n: wp.array[int], r: float):
    i = wp.tid()
    {body}
    a[0] = r
"""
# The last line of each is the one to blame. The words are what the message must hold, in this order.
SLIPS = {
    "x = 0\nx += 1.0": "int32 and float32|`x = float(0.0)`",
    "x = 0\nx = x + a[i]": "`x = float(0.0)`",
    "x = 0\nx = a[i]": "`x` is int32|`x = float(0.0)`",
    "x = 0.0\nx += 2 * r": "`2.0` for `2`",
    "x = 1.5\nfor j in range(a.shape[0]):\n    x += a[j]": "`x = float(1.5)`",
    "x = 0\nfor j in range(a.shape[0]):\n    x += 1": "`x = int(0)`",
    "x = False\nfor j in range(a.shape[0]):\n    x = True": "`x = bool(False)`",
    "x = wp.inf\nfor j in range(a.shape[0]):\n    x = wp.min(x, r)": "`x = float(wp.inf)`",
    "x=-wp.inf\nfor j in range(a.shape[0]):\n    x = wp.max(x, r)": "`x = float(-wp.inf)`",
    "x, y = wp.inf, 0.0\nfor j in range(a.shape[0]):\n    x = wp.min(x, r)": "`x = float(...)`",
    "x = 0.0\nx += p[i]": "`x = wp.vec3(0.0)`",
    "x = float(0.0)\nx = x + p[i]": "`x = wp.vec3(0.0)`",
    "k = wp.floor(r)\na[k] += 1.0": "index must be an int|`int(x)`",
    "g[i, r] += 1.0": "index must be an int|`int(x)`",
    "wp.atomic_add(a, 0, wp.tile_sum(wp.tile(r)))": "`wp.tile_sum(t)[0]`",
    "a[i] = wp.tile_sum(wp.tile(r))": "`wp.tile_sum(t)[0]`",
    "x = float('inf')": "`float(wp.inf)`",
    "x: float = 0.0": "no annotations|`x = float(0.0)`",
    "x = y = 0.0": "a line of its own",
    "x = None": "no `None`",
    "x = 1.0 if r > 0.0 else 0": "float32 in one branch|one type in both",
    "a[i] = a[i + 1] / 3": "float32 and int32|`3.0` for `3`",
    "a[i] = a[2 * i] / a.shape[0]": "Write `float(i)`",
    "a[i] = 0": "stores int32 in an array of float32|`0.0` for `0`",
    "a[i] = wp.max(r, 0)": "`0.0` for `0`",
    "a[i] = wp.sqrt(i)": "`sqrt` cannot take (int32)|`float(i)`",
    "a[i] = r ** 2": "`x ** 2.0`",
    "a[i] = r ^ 2": "not a power",
    "a[i] = round(r, 2)": "whole numbers only",
    "a[i] = r * TWO": "numpy.float64|`float(...)`",
    "n[i] = r": "`wp.int32(x)`",
    "x = wp.float64(r) * 2.0": "`wp.float64(2.0)`",
    "wp.atomic_add(a, 0, 1)": "`1.0` for `1`",
    "wp.atomic_add(a[0], 1.0)": "`wp.atomic_add(a, i, value)`",
    "p[i] = p[i] / 2": "`2.0` for `2`",
    "p[i] = p[i] + 1.0": "`wp.vec3(x)`",
    "p[i] = p[i] * p[i]": "`wp.cw_mul(u, v)`",
    "p[i] = p[i] ** 2.0": "`wp.length_sq(v)`",
    "p[i] = (r, r, r)": "`wp.vec3(x, y, z)`",
    "p[i] = wp.vec3(r, r)": "a value for each part",
    "a[i] = p[i]": "stores vec3|`wp.length(v)`",
    "a[i] = wp.dot(p[i])": "`wp.dot(u, v)`",
    "a[i] = p[i].norm()": "`wp.length(v)`",
    "a[i] = p[i].length": "no such attribute|`wp.length(v)`",
    "a[i] = p.x": "`a[i].x`",
    "x, y, z = p[i]": "cannot be unpacked|`[0]`",
    "x = not p[i]": "Test a number",
    "a = a * 2.0": "single elements",
    "a[:] = 0.0": "its own element",
    "a[i] = a[r]": "index must be an int|`int(x)`",
    "a[r] = 1.0": "index must be an int|`int(x)`",
    "a[i] = p[i, 0]": "2 indices|`a[i][0]`",
    "g[i] = 1.0": "`a[i, j]`",
    "a[i] = r[i]": "Drop the index",
    "a[i] = a(i)": "brackets",
    "x = len(a[i])": "Leave out the index",
    "x = a.size(0)": "`a.shape[0]`",
    "x = a.sum()": "in a loop",
    "x = a[i].sqrt()": "no methods",
    "x = math.hypot(r, r)": "`math.hypot`|Use Warp's functions",
    "x = np.linalg.norm(p[i])": "`wp.length(v)`",
    "x = torch.zeros(3)": "make a tensor outside",
    "x = random.random()": "`wp.randf(state)`",
    "x = wp.lenght(p[i])": "Did you mean `wp.length`?",
    "x = TABLE[i]": "torch.Tensor|`wp.array` argument",
    "x = radius": "`radius` is not defined|pass it as an argument",
    "x = wp.tid": "`wp.tid()`",
    "x = plain(r)": "`@wp.func`",
    "x = twice(i)": "cannot take (int32)|`twice(x: float)`",
    "x = twice(r, r)": "`twice(x: float)`",
    "a[i] = twice": "Call it",
    "x = wp.tile(a[i])": "`value = values[i]`",
    "x = [1.0, 2.0]": "`List`|Use a vector",
    "x = (1.0, 2.0)\na[i] = x[i]": "Use a vector",
    "x = [a[j] for j in range(3)]": "comprehensions|`for` loop",
    "x = i in (1, 2)": "`i == 1 or i == 2`",
    "x = lambda y: y": "`@wp.func`",
    "for x in a: pass": "`for j in range(a.shape[0]):`",
    "for j, x in enumerate(a): pass": "`for j in range(a.shape[0]):`",
    "for j in range(r): pass": "It takes ints",
    "print(f'{i}')": "f-strings|wp.printf",
    "import math": "outside the kernel",
    "raise ValueError": "write a flag",
    "return r": "cannot return values|`out[i] = x`",
    "x = wp.static(nowhere)": "'nowhere' is not defined",  # it has no cure of ours
}
IN_CPP = {  # Warp lets these through to the C++ compiler
    "if p[i] < r: pass": "compares vec3 with float32|`wp.length(v) < radius`",
    "if p[i] and p[0]: pass": "vec3 as true or false|Test a number",
    "if p[i]: pass": "as true or false|Test a number",
    "if a < r: pass": "single elements",
    "if i < a.shape: pass": "`a.shape[0]`",
}
IN_A_FUNCTION = {
    "return v[0] / 3": "`3.0` for `3`",
    "return v[wp.tid()]": "pass the index",
    "if v[0] > 0.0: return 1.0\nreturn 0": "one type everywhere",
    "if v < 1.0: pass": "compares vec3 with float32",
}


@pytest.fixture(autouse=True)
def log_file(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder / "gpulab/compile.log"


def define(folder, body="pass", functions="", change=("", "")):
    source = FILE.format(body=body.replace("\n", "\n    "), functions=functions)
    return answers.run_cell(folder, source.replace(*change))


def tensors(device="cpu"):
    floats = [torch.zeros(shape, device=device) for shape in (4, (4, 3), (4, 4))]
    return *floats, torch.zeros(4, dtype=torch.int32, device=device)


def launch(kernel):
    a, p, g, n = tensors()
    wp.launch(kernel, 1, [wp.from_torch(a), wp.from_torch(p, wp.vec3), wp.from_torch(g), wp.from_torch(n), 5.0])
    return a[0].item()


def failure(kernel, device="cpu"):
    with pytest.raises(CompileError) as caught:
        run_kernel(kernel, 1, *tensors(device), 1.0)
    return caught.value


def assert_explains(error, code, words):
    line = code.splitlines()[-1].strip()
    assert Path(error.line.file).read_text().splitlines()[error.line.number - 1].strip() == line
    assert f"line {error.line.number} of cell_" in str(error) and line in str(error)
    assert re.search("(?s:.*)".join(map(re.escape, words.split("|"))), str(error)), str(error)
    assert not re.search(r"_src|wp::|<class|ast\.", str(error))
    assert "".join(traceback.format_exception(error)).count("\n") < 15  # as a script prints it


def test_each_slip_gets_its_line_its_cause_and_its_cure(tmp_path, device):
    for code, words in SLIPS.items():
        assert_explains(failure(define(tmp_path, code)["slip"], device), code, words)


@pytest.mark.slow
def test_nvrtcs_errors_are_mapped_to_python(tmp_path, cuda_compiler, capfd):
    with lockstep():
        for code, words in IN_CPP.items():
            assert_explains(failure(define(tmp_path, code)["slip"]), code, words)
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_so_are_those_of_a_real_build_and_the_log_is_kept(tmp_path, device, capfd, log_file):
    wp.init()
    capfd.readouterr()
    code, words = next(iter(IN_CPP.items()))
    error = failure(define(tmp_path, code)["slip"], device)
    assert_explains(error, code, words)
    assert capfd.readouterr().err == ""
    assert str(error).endswith(str(log_file)) and log_file.read_text() == error.log and "wp::vec_t" in error.log


@pytest.mark.parametrize("declared", ["wp.vec3", "typing.Any"])
@pytest.mark.slow
def test_a_slip_in_a_function_gets_that_functions_line(tmp_path, cuda_compiler, declared):
    for code, words in IN_A_FUNCTION.items():
        function = "\n    ".join([f"@wp.func\ndef inner(v: {declared}):", *code.splitlines(), "return 1.0"])
        with lockstep():
            error = failure(define(tmp_path, "a[i] = inner(p[i])", function)["slip"])
        assert_explains(error, code, f"inner, which slip calls|{words}")


@pytest.mark.slow
def test_a_slip_in_a_native_snippet_is_not_blamed_on_the_function_before(tmp_path, cuda_compiler):
    snippet = "@wp.func_native('return x +;')\ndef native(x: float) -> float: ..."
    with lockstep():
        error = failure(define(tmp_path, "a[i] = native(twice(r))", snippet)["slip"])
    assert "native snippet" in str(error) and error.line.text.startswith("def slip")


@pytest.mark.parametrize("written", ["torch.Tensor", "np.ndarray", "wp.array", "list", "wp.array[torch.float32]"])
def test_a_wrong_annotation_is_named(tmp_path, cuda_compiler, written):
    change = "g: wp.array2d[float]", f"g: {written}"
    with pytest.raises(CompileError) as in_launch, lockstep():
        launch(define(tmp_path, change=change)["slip"])
    for error in in_launch.value, failure(define(tmp_path, change=change)["slip"]):
        assert f"`g` is a `{written}`" in str(error) and error.line.text.startswith("def slip")


def test_so_is_a_missing_one_that_warp_overlooks(tmp_path):
    assert "`r` has no type" in str(failure(define(tmp_path, change=("r: float):", "r) -> None:"))["slip"]))


BROKEN = {
    "in Warp": "def broken(r: float):\n    x = r / 3",
    "in C++": "def broken(r: float):\n    if wp.vec3(r) < r: pass",
    "annotation": "def broken(r: torch.float32):\n    pass",
    "static": "def broken(r: float):\n    x = wp.static(nowhere)",
}


@pytest.mark.parametrize("kind", BROKEN)
@pytest.mark.slow
def test_a_broken_kernel_spares_the_others_of_its_file(tmp_path, cuda_compiler, kind):
    cell = define(tmp_path, functions=f"@wp.kernel\n{BROKEN[kind]}")
    with lockstep():
        assert launch(cell["slip"]) == 5
        for _ in range(2):
            with pytest.raises(CompileError, match="broken does not compile"):
                wp.launch(cell["broken"], 1, [1.0])
        assert launch(cell["slip"]) == 5


def test_the_traceback_of_a_launch_ends_in_the_readers_code(tmp_path, cuda_compiler):
    with pytest.raises(CompileError) as caught, lockstep():
        launch(define(tmp_path, "x = r / 3")["slip"])
    assert {frame.filename for frame in traceback.extract_tb(caught.tb)} == {__file__}


def test_stderr_that_is_not_taken_appears_afterward(capfd):
    with pytest.raises(KeyboardInterrupt), stderr_held_back() as take:
        os.write(2, b"the compiler\n")
        assert take() == "the compiler\n"
        os.write(2, b"another thread\n")
        assert capfd.readouterr().err == ""
        raise KeyboardInterrupt
    assert capfd.readouterr().err == "another thread\n"


def test_a_log_that_cannot_be_saved_stays_with_the_error(log_file):
    log_file.parent.touch()
    error = compile_error("kernel", None, "a cause", None, "all of it")
    assert str(error).endswith("attribute `log`.") and error.log == "all of it"


def test_the_first_error_has_its_own_places_and_no_warnings():
    log = """a.cu(1): warning #1-D: unused
tile.h(5): error: no such member
          detected during instantiation of "T f(T)" at line 10 of my file.cu
a.cu(2): warning #1-D: unused
a.cu(3): error: another"""
    assert first_error(log) == ("no such member", [SourceLine("tile.h", 5), SourceLine("my file.cu", 10)])
