"""CUDA C that does not compile gets the reader's own line, the cause and a cure, in a few lines."""

import traceback

import pytest
import torch

from gpulab.lockstep import lockstep, run_cuda
from gpulab.lockstep.compile_errors import CompileError
from gpulab.lockstep.cuda_c import headers

pytestmark = pytest.mark.usefixtures("cuda_compiler")


def kernel(body="a[i] = 1;", above="", kind="__global__ void"):
    """`above` is line 1, and `body` line 4."""
    return f"{above}\n{kind} fill(float* a, const float* b, int n) {{\n    int i = threadIdx.x;\n    {body}\n}}\n"


def run(source, name="fill"):
    with lockstep():
        run_cuda(source, name, 1, 1, torch.ones(4), torch.ones(4), 1)


SLIPS = {
    "no semicolon": (kernel("float x = 1  // one\n\n a[i] = x;"), "fill", 4, "semicolon"),
    "no semicolon within a line": (kernel("a[i] = 1 a[0] = 2;"), "fill", 4, "semicolon"),
    "unknown name": (kernel("a[j] = 1;"), "fill", 4, "spelling of `j`"),
    "no __global__": (kernel(kind="void"), "fill", 2, "__global__ void fill"),
    "one underscore": (kernel(kind="_global_ void"), "fill", 2, "two underscores"),
    "a result": (kernel(kind="__global__ float"), "fill", 2, "through a pointer"),
    "wrong name": (kernel(kind="__global__ void __launch_bounds__(32)"), "full", None, "kernels are: fill."),
    "the host's header": (kernel(above="#include <iostream>"), "fill", 1, "Delete this line"),
    "another library": (kernel(above="#include <cub/cub.cuh>"), "fill", 1, "not available"),
    "no header": (kernel("half h;"), "fill", 4, "#include <cuda_fp16.h>"),
    "the host's code": (kernel() + "int main() { fill<<<1, 1>>>(0, 0, 0); }", "fill", 6, "host's code"),
    "no arguments": (kernel(above="template <int N>"), "fill", 2, "fill<64, 8>"),
    "wrong arguments": (kernel(above="template <int N>"), "fill<float>", 2, "do not fit"),
    "no template": (kernel(), "fill<3>", 2, "not a template"),
    "inside a template": (kernel("T x = b;", "template <class T>"), "fill<float>", 4, "a value is `a[i]`"),
    "no namespace": (kernel(above="namespace tools {") + "}", "fill", 2, "space::fill"),
    "two of a name": (kernel() + "__global__ void fill(int) {}", "fill", 2, "name of its own"),
    "an open brace": (kernel("if (i < n) {"), "fill", 5, "`}` is missing"),
    "no axis": (kernel("a[blockIdx * n] = 1;"), "fill", 4, "`blockIdx.x`"),
    "a size at run time": (kernel("__shared__ float tile[n];"), "fill", 4, "extern __shared__"),
    "a const pointer": (kernel("b[i] = 1;"), "fill", 4, "Take `const` off"),
    "a power": (kernel("a[i] = b[i]**2;"), "fill", 4, "powf"),
    "an atomic on a value": (kernel("atomicAdd(a[i], 1.0f);"), "fill", 4, "takes a pointer"),
    "no raw string": (kernel('printf("one\n");'), "fill", 4, "`\\n`, make the source a raw string"),
    "no first value": (kernel("float s; s += b[i]; *a = s;"), "fill", 4, "`s` a first"),
    "a comparison for an assignment": (kernel("a[i] == b[i];"), "fill", 4, "one `=`"),
    "two indices": (kernel("a[i, 0] = 1;"), "fill", 4, "not `a[i, j]`"),
    "two lengths": (kernel("__shared__ float tile[32, 33];"), "fill", 4, "`float tile[32][33];`"),
    "a function of Warp's": (kernel("a[i] = wp.exp(b[i]);"), "fill", 4, "expf"),
    "Python's comment": (kernel("a[i] = 1;  # one"), "fill", 4, "starts with `//`"),
    "commas in a loop": (kernel("for (int k = 0, k < n, k++) a[k] = 1;"), "fill", 4, "Semicolons divide"),
    "another slip in a loop": (kernel("for (int k = min(i, n), l = 0; k < m; k++) a[k] = l;"), "fill", 4, "of `m`"),
    "no return": (
        kernel("*a = half_of(n);", "__device__ int half_of(int n) { if (n) return n / 2; }"),
        "fill",
        1,
        "`return`",
    ),
    "a file's name": ("fill.cu", "fill", 1, "read_text"),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_gets_its_line_and_its_cure(slip, capfd, monkeypatch, tmp_path):
    source, name, number, cure = SLIPS[slip]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(CompileError) as caught:
        run(source, name)
    message = str(caught.value)
    assert cure in message
    assert number is None or f"line {number} of kernel.cu: {source.splitlines()[number - 1].strip()}\n" in message
    assert len("".join(traceback.format_exception(caught.value)).splitlines()) < 15
    assert caught.value.log == (tmp_path / "gpulab" / "compile.log").read_text() != ""
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (kernel("a[i] = weights[i];", "__constant__ float weights[3];"), "cannot fill.*\n +line 1 of"),
        (kernel("a[i] = calls;", "__device__ int calls;") + "__global__ void add() { calls++; }", "cannot share"),
        (kernel("__shared__ float tile[20000]; tile[i] = 1; a[i] = tile[n];"), "80,000 bytes.*shared_bytes"),
    ],
)
def test_what_compiles_but_cannot_work_is_refused(source, message):
    with pytest.raises(ValueError, match=message):
        run(source)


LOOP = "for (int k = 0; k < n; k++)"


@pytest.mark.parametrize(
    ("body", "cure"),
    [
        (f"float s; {LOOP} s += b[k]; *a = s / n;", "float s = 0;"),
        (f"if (n) {{ float x = *b, s; {LOOP} s = s + x; *a = s; }}", "float s = 0;"),
        (f"float top; {LOOP} top = fmaxf(top, b[k]); *a = top;", "float top = 0;"),
        (f"int count; {LOOP} if (b[k] > 0) count++; *a = count;", "int count = 0;"),
        (f"float sums[2]; {LOOP} sums[k % 2] += b[k]; *a = sums[0];", "float sums[2] = {};"),
    ],
)
def test_a_sum_with_no_first_value_is_refused(body, cure):
    with pytest.raises(ValueError, match="before its value is set\n +line 4 of") as caught:
        run(kernel(body))
    assert f"Write `{cure}`" in str(caught.value)


@pytest.mark.parametrize(
    ("body", "above"),
    [
        (f"float s; s = 0; {LOOP} s += b[k]; *a = s;", ""),
        (f"float s; {LOOP} if (k) s += b[k]; else s = b[k]; *a = s;", ""),
        (f"float s; {LOOP} if (k) s += b[k]; else start(s); *a = s;", "__device__ void start(float& x) { x = 1; }"),
        (f"float s[1]; {LOOP} if (k) s[0] += 1; else *s = 1; *a = s[0];", ""),
        (f"float s; START; {LOOP} s += b[k]; *a = s;", "#define START s = 0"),
        ("Sum sum{}; sum.add(); *a = sum.s;", "struct Sum { float s; __device__ void add() { s += 1; } };"),
        (f"{{ float s; }} float s = 0; {LOOP} s += b[k]; *a = s;", ""),
    ],
)
def test_a_sum_that_gets_its_first_value_elsewhere_is_not(body, above):
    with lockstep():
        run_cuda(kernel(body, above), "fill", 1, 1, out := torch.zeros(1), torch.ones(4), 1)
    assert out == 1


@pytest.mark.parametrize("kind, first", [("float", torch.nan), ("int", -1)])
def test_an_unset_sum_that_is_not_refused_does_not_start_from_zero(kind, first):
    body = f"{kind} s; {LOOP} s += ({kind})b[k]; atomicAdd(a, s);"  # by the text alone, a call might set it
    with lockstep():
        run_cuda(kernel(body), "fill", 1, 1, out := torch.zeros(1), torch.ones(4), 4)
    assert out.item() == pytest.approx(first + 4, nan_ok=True)


def test_missing_headers_name_their_package(monkeypatch):
    monkeypatch.setattr(headers, "WHEELS", [])
    with pytest.raises(CompileError, match="pip install nvidia-cuda-runtime"):
        run(kernel(above="#include <cuda_bf16.h>"))


def test_a_file_in_the_working_folder_is_not_taken_for_the_source(monkeypatch, tmp_path):
    (tmp_path / "kernel.cu").write_text("something else")
    monkeypatch.chdir(tmp_path)
    with lockstep():
        run_cuda("__global__ void five(float* a) { *a = 5; }", "five", 1, 1, out := torch.zeros(1))
    assert out == 5
