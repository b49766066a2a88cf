"""`tl.dot` on tensor cores: its results against torch in float64, its counts by hand, and what is refused."""

import collections

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulab.lockstep import lockstep
from gpulab.lockstep.counts import KernelRecord
from gpulab.lockstep.machine.program import Program
from gpulab.lockstep.machine.ptx import Reader
from gpulab.lockstep.machine.scheduler import run_launch
from gpulab.lockstep.machine.threads import Grid

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

pytestmark = [pytest.mark.usefixtures("cuda_compiler"), pytest.mark.slow]
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@triton.jit
def tile(matrices, number, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr):
    start, rows, columns = matrices + number * ROWS * COLUMNS, tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    if TRANSPOSED:
        values = tl.trans(tl.load(start + columns[:, None] * ROWS + rows))
    else:
        values = tl.load(start + rows[:, None] * COLUMNS + columns)
    return values


@triton.jit(do_not_specialize=["steps"])
def sum_of_products(
    a, b, out, steps, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FLIPS: tl.constexpr, PRECISION: tl.constexpr
):
    total = tl.zeros((M, N), tl.float32)
    for step in range(steps):
        number = tl.program_id(0) * steps + step
        left, right = tile(a, number, M, K, FLIPS & 1), tile(b, number, K, N, FLIPS & 2)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(out + (tl.program_id(0) * M + tl.arange(0, M)[:, None]) * N + tl.arange(0, N), total)


def multiply(a, b, transposed="", warps=4, precision="tf32"):
    """Each program sums the products of its steps."""
    (programs, steps, rows, depth), columns = a.shape, b.shape[-1]
    a, b = (matrix.mT.contiguous() if name in transposed else matrix for name, matrix in (("a", a), ("b", b)))
    out, flips = torch.empty(programs, rows, columns), ("a" in transposed) + 2 * ("b" in transposed)
    with lockstep() as run:
        sum_of_products[(programs,)](a, b, out, steps, rows, columns, depth, flips, precision, num_warps=warps)
    return out.double(), run


def factors(dtype, rows, columns, depth, programs=2, steps=3):
    return torch.randn(programs, steps, rows, depth).to(dtype), torch.randn(programs, steps, depth, columns).to(dtype)


def as_a_tensor_core_reads(values):
    """TF32 keeps 11 significant bits, which a half has at most."""
    fraction, exponent = torch.frexp(values.double())
    return torch.ldexp((fraction * 2**11).trunc(), exponent - 11)


@pytest.mark.parametrize(
    "dtype, shape, transposed, warps",
    [
        # Fewer than 64 rows take `mma`.
        (F16, (16, 32, 32), "", 4),
        (BF16, (32, 64, 32), "ab", 8),
        (F32, (16, 32, 32), "b", 4),
        # `wgmma`, with lines of 32, 64 and 128 bytes, along the sum and across it.
        (F16, (64, 16, 16), "", 4),
        (BF16, (128, 32, 32), "a", 8),
        (F16, (64, 64, 32), "b", 4),
        (BF16, (64, 128, 128), "ab", 8),
        (F16, (64, 256, 16), "", 4),
        (F32, (128, 32, 64), "a", 4),
    ],
    ids=str,
)
def test_a_loop_of_products(dtype, shape, transposed, warps):
    a, b = factors(dtype, *shape)
    out, run = multiply(a, b, transposed, warps)
    expected = (as_a_tensor_core_reads(a) @ as_a_tensor_core_reads(b)).sum(1)
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-4)
    operations, rate = 2 * a.numel() * b.shape[-1], 989e12 / 2 if dtype == F32 else 989e12
    assert run.predict("H100", scale=1e6).by_resource["tensor cores"] == pytest.approx(1e6 * operations / rate)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from([(16, 32, 32), (64, 16, 16)]), st.integers(1, 5), st.integers(1, 5), st.integers(0, 2**32))
def test_whole_numbers_multiply_exactly(shape, programs, steps, seed):
    torch.manual_seed(seed)
    a, b = ((30 * matrix).round() for matrix in factors(F16, *shape, programs, steps))
    assert torch.equal(multiply(a, b)[0], (a.double() @ b.double()).sum(1))


def test_a_nan_or_an_infinity_stays_in_its_row():
    a, b = factors(F16, 64, 16, 16)
    a[0, 1, 9, 3], a[1, 2, 40, 15] = torch.nan, torch.inf
    expected = (a.double() @ b.double()).sum(1)
    torch.testing.assert_close(multiply(a, b)[0], expected, rtol=0, atol=1e-4, equal_nan=True)


def test_tf32_loses_bits_that_three_products_win_back():
    a, b = factors(F32, 16, 32, 32)
    exact = (a.double() @ b.double()).sum(1)
    one, three = ((multiply(a, b, "b", precision=name)[0] - exact).abs().max() for name in ("tf32", "tf32x3"))
    assert one > 5e-3 and three < 5e-5


@triton.jit
def two_layers(x, weights, out, gradient, M: tl.constexpr, H: tl.constexpr):
    """The second product takes A from registers, and the third sums over the rows, as a weight's gradient does."""
    rows = tile(x, 0, M, H, False)
    hidden = tl.maximum(tl.dot(rows, tile(weights, 0, H, H, True)), 0).to(rows.dtype)
    tl.store(out + tl.arange(0, M)[:, None] * H + tl.arange(0, H), tl.dot(hidden, tile(weights, 1, H, H, False)))
    tl.store(gradient + tl.arange(0, H)[:, None] * H + tl.arange(0, H), tl.dot(tl.trans(hidden), rows))


@pytest.mark.parametrize("dtype, rows, warps", [(F16, 32, 4), (BF16, 128, 8), (F32, 64, 4)], ids=str)
def test_a_chain_of_products(dtype, rows, warps):
    x, weights = torch.randint(-2, 3, (rows, 64)).double(), torch.randint(-2, 3, (2, 64, 64)).double()
    out, gradient = torch.empty(rows, 64), torch.empty(64, 64)
    with lockstep():
        two_layers[(1,)](x.to(dtype), weights.to(dtype), out, gradient, rows, 64, num_warps=warps)
    hidden = (x @ weights[0].T).relu()  # whole numbers up to 256, which each type holds exactly
    assert torch.equal(out.double(), hidden @ weights[1]) and torch.equal(gradient.double(), hidden.T @ x)


@pytest.mark.parametrize(
    "dtype, shape, transposed, teraflops",
    [
        (F16, (16, 32, 32), "", {"T4": 65, "L4": 121, "RTX A6000": 155, "A100": 312}),
        (BF16, (32, 64, 32), "ab", {"T4": 8.1, "A100": 312}),  # a T4's figure for float32
        (F32, (16, 32, 32), "b", {"T4": 8.1, "A100": 156}),
    ],
    ids=["float16", "bfloat16", "tf32"],
)
def test_each_gpu_multiplies_at_its_published_rate(dtype, shape, transposed, teraflops):
    a, b = factors(dtype, *shape)
    _, run = multiply(a, b, transposed, warps=8 if dtype == BF16 else 4)
    for gpu, rate in teraflops.items():
        seconds = run.predict(gpu, scale=1e12).by_resource["tensor cores"]
        assert seconds == pytest.approx(2 * a.numel() * b.shape[-1] / rate, rel=0.01)


@triton.jit
def square(x, OUT: tl.constexpr):
    places = x + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    values = tl.load(places)
    tl.store(places, tl.dot(values, values, out_dtype=OUT).to(values.dtype))


@pytest.mark.parametrize("dtype, out_dtype", [(F16, tl.float16), (torch.int8, tl.int32)], ids=str)
def test_a_product_of_another_type_is_refused(dtype, out_dtype):
    with pytest.raises(NotImplementedError, match=r"PTX instruction `mma\.sync") as caught, lockstep():
        square[(1,)](torch.zeros(32, 32, dtype=dtype), out_dtype)
    assert "tl.dot(values, values" in str(caught.value) and "sums in float32" in caught.value.__notes__[0]


DESCRIPTOR = 3 << 62 | 16 << 32  # lines of 32 bytes, with 256 bytes from one core to the next
IN_REGISTERS = "{%r0, %r1, %r2, %r3}"


def wgmma(a=DESCRIPTOR, b=DESCRIPTOR, columns=128, signs="1, 1"):
    sums = ", ".join(f"%f{number}" for number in range(columns // 2))
    flags = "0" if a == IN_REGISTERS else "0, 0"
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.f16.f16 {{{sums}}}, {a}, {b}, 0, {signs}, {flags};"


def work_of(code, threads=256):
    """In two blocks, which each have 8,192 bytes of shared memory."""
    text = (
        ".shared .b8 tiles[8192];\n.shared .b8 other[16];\n.entry test()\n"
        f"{{ .reg .b32 %r<4>; .reg .f32 %f<128>; mov.u32 %r0, tiles; {code} ret; }}"
    )
    records = collections.defaultdict(lambda: KernelRecord(0))
    run_launch(Program("test", Reader(text, 0).read_kernel("test")), Grid((2,), (threads,)), [], records, True, 10**5)
    assert records["test"].total().bank_conflicts == 0
    return records["test"].work[0]


@pytest.mark.parametrize(
    "a, columns, rows_read", [(DESCRIPTOR, 128, 192), (IN_REGISTERS, 128, 128), (DESCRIPTOR, 8, 72)]
)
def test_a_group_reads_each_matrix_once(a, columns, rows_read):
    work, groups = work_of(wgmma(a, columns=columns)), 4
    assert work.passes == groups * rows_read * 32 / 128
    assert work.tensor_flops == {"f16": groups * 2 * 64 * columns * 16}


@pytest.mark.parametrize(
    "code, threads, error, message",
    [
        (wgmma(b=DESCRIPTOR + 4352 // 16), 128, IndexError, "reads byte 8,192 of shared memory `tiles`, out of bounds"),
        (wgmma(), 192, RuntimeError, "thread 128 of block 0 multiplies matrices without its whole group"),
        (wgmma(b=16 << 32), 128, NotImplementedError, "no swizzle"),
        (wgmma(a=DESCRIPTOR | 1 << 49), 128, NotImplementedError, "base offset"),
        (wgmma(signs="1, -1"), 128, NotImplementedError, "negated"),
        ("mov.u32 %r1, other;" + wgmma(), 128, NotImplementedError, "several arrays"),
        (
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%f0,%f1,%f2,%f3}, {%r0,%r1}, {%r2}, {%f0,%f1,%f2,%f3};",
            32,
            NotImplementedError,
            "m16n8k8.row.col.f32.f16",
        ),
    ],
    ids=["overrun", "half a group", "no swizzle", "base offset", "negated", "two arrays", "another shape"],
)
def test_what_triton_never_writes_is_refused(code, threads, error, message):
    with pytest.raises(error, match=message):
        work_of(code, threads)
