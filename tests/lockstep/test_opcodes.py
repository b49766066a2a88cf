"""Each opcode on its own, in PTX written here, against NumPy or Python's exact numbers."""

import collections
import functools
import itertools
import math
import operator
import re
from fractions import Fraction

import numpy as np
import pytest
import torch

from gpulab.lockstep.counts import KernelRecord
from gpulab.lockstep.instructions import arithmetic
from gpulab.lockstep.instructions.accesses import ATOMICS
from gpulab.lockstep.machine.arguments import Argument
from gpulab.lockstep.machine.program import Program
from gpulab.lockstep.machine.ptx import Reader
from gpulab.lockstep.machine.scheduler import run_launch
from gpulab.lockstep.machine.threads import Grid


def dtype_of(kind):
    return np.dtype(f"{dict(b='u', u='u', s='i', f='f')[kind[0]]}{int(kind[1:]) // 8}")


def run_ptx(code, result_kind, *columns, declarations=""):
    """Each thread loads its row of the columns into %a, %b, ..., runs the code, and stores %out."""
    result = np.zeros(len(columns[0]), dtype_of(result_kind))
    arrays, lines = [result, *map(np.ascontiguousarray, columns)], []
    for number, (name, array) in enumerate(zip(["out", *"abcd"], arrays, strict=False)):
        lines.append(
            f".reg .b{8 * array.itemsize} %{name}; .reg .b64 %{name}_at; ld.param.u64 %{name}_at, [p{number}];"
            f"mad.wide.u32 %{name}_at, %tid.x, {array.itemsize}, %{name}_at;"
            f"ld.global.b{8 * array.itemsize} %{name}, [%{name}_at];"
        )
    parameters = ", ".join(f".param .u64 p{number}" for number in range(len(arrays)))
    text = (
        f"{declarations}\n.entry test({parameters})\n{{ .reg .pred %p, %q; .reg .b32 %r<4>; {''.join(lines)}\n"
        f"{code}\nst.global.b{8 * result.itemsize} [%out_at], %out; ret; }}"
    )
    program = Program("test", Reader(text, 0).read_kernel("test"))
    arguments = [Argument(array.ctypes.data.to_bytes(8, "little")) for array in arrays]
    records = collections.defaultdict(lambda: KernelRecord(0))
    run_launch(program, Grid((1,), (len(result),)), arguments, records, False, 10**5)
    return result


def samples(kind, position):
    """Edge values, which the first two columns pair in every way, and then random ones."""
    dtype, random = dtype_of(kind), np.random.default_rng(position)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        edges = [0, -0.0, 1, -1, 0.5, 1.5, -2.5, np.inf, -np.inf, np.nan, info.max, info.tiny / 4]
        rest = random.normal(size=400) * 2.0 ** random.integers(-12, 12, 400)
    else:
        info = np.iinfo(dtype)
        edges = np.array([value % 2**64 for value in (0, 1, 2, 7, 15, 31, 32, 64, -1, -7, info.min, info.max)], "u8")
        rest = random.integers(0, 2**64, 400, "u8") >> random.choice(np.array([0, 0, 40, 58], "u8"), 400)
    edges = np.array(edges).astype(dtype)
    return np.r_[np.repeat(edges, 12) if position % 2 else np.tile(edges, 12), rest.astype(dtype)]


def run_opcode(opcode, result_kind, *kinds):
    columns = [samples(kind, position) for position, kind in enumerate(kinds)]
    inputs = ", ".join(f"%{name}" for name in "abcd"[: len(kinds)])
    if result_kind == "pred":
        return run_ptx(f"{opcode} %p, {inputs}; selp.u32 %out, 1, 0, %p;", "u32", *columns), columns
    return run_ptx(f"{opcode} %out, {inputs};", result_kind, *columns), columns


def assert_equal_bits(actual, expected):
    expected = np.asarray(expected, actual.dtype)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[actual == actual].all()


def bits_in(kind):
    return int(kind[1:])


def toward_zero(a, b):
    return int(Fraction(a, b))


def permuted(low, high, choices):
    source, picks = (high << 32 | low).to_bytes(8, "little"), [(choices >> 4 * place) & 15 for place in range(4)]
    return int.from_bytes([255 * (source[pick - 8] > 127) if pick > 7 else source[pick] for pick in picks], "little")


def extracted(a, start, length, kind):
    start, length, top = start % 256, length % 256, bits_in(kind) - 1
    fill = (a >> min(start + length - 1, top)) & 1 if kind[0] == "s" and length else 0
    return sum(((a >> start + i) & 1 if i < length and start + i <= top else fill) << i for i in range(top + 1))


def inserted(field, into, start, length):
    for i in range(length % 256):
        into = into & ~(1 << start % 256 + i) | ((field >> i) & 1) << start % 256 + i
    return into


def on_both_halves(function, dtype, a, b):
    low, high = map(function, *(np.array([pair], "u4").view(dtype).tolist() for pair in (a, b)))
    return high << 16 | low % 2**16


def dot_of_bytes(signs, a, b, total):
    first, second = (np.array([word], "u4").view(dtype_of(f"{s}8")) for word, s in zip((a, b), signs, strict=True))
    return sum(map(operator.mul, first.tolist(), second.tolist())) + total


def integer_cases():
    """The opcode, the types of its result and inputs, and the answer in Python's integers (None if undefined)."""
    for kind in ("s16", "u16", "s32", "u32", "s64", "u64"):
        bits = bits_in(kind)
        two = {"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max}
        two["mul.hi"] = lambda a, b, bits=bits: a * b >> bits
        two["div"] = lambda a, b: toward_zero(a, b) if b else None
        two["rem"] = lambda a, b: a - b * toward_zero(a, b) if b else None
        yield from ((f"{name}.{kind}", kind, [kind] * 2, function) for name, function in two.items())
        yield f"mad.lo.{kind}", kind, [kind] * 3, lambda a, b, c: a * b + c
        yield f"mad.hi.{kind}", kind, [kind] * 3, lambda a, b, c, bits=bits: (a * b >> bits) + c
        yield f"shr.{kind}", kind, [kind, "u32"], lambda a, by: a >> min(by, 64)
        for name in ("eq", "ne", "lt", "le", "gt", "ge"):
            yield f"setp.{name}.{kind}", "pred", [kind] * 2, getattr(operator, name)
        for target in ("s8", "u16", "s32", "u64"):
            yield f"cvt.{target}.{kind}", target, [kind], int
        if bits < 64:
            wide = f"{kind[0]}{2 * bits}"
            yield f"mul.wide.{kind}", wide, [kind] * 2, operator.mul
            yield f"mad.wide.{kind}", wide, [kind, kind, wide], lambda a, b, c: a * b + c
        if bits > 16:
            yield f"bfe.{kind}", kind, [kind, "u32", "u32"], lambda *inputs, kind=kind: extracted(*inputs, kind)
        if kind[0] == "s":
            yield from ((f"{name}.{kind}", kind, [kind], getattr(operator, name)) for name in ("abs", "neg"))
    for bits, kind in ((32, "b32"), (64, "b64")):
        for name, function in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
            yield f"{name}.{kind}", kind, [kind] * 2, function
        yield f"not.{kind}", kind, [kind], operator.invert
        yield f"mov.{kind}", kind, [kind], int
        yield f"shl.{kind}", kind, [kind, "u32"], lambda a, by: a << min(by, 64)
        yield f"popc.{kind}", "u32", [kind], int.bit_count
        yield f"clz.{kind}", "u32", [kind], lambda a, bits=bits: bits - a.bit_length()
        yield f"bfind.u{bits}", "u32", [kind], lambda a: a.bit_length() - 1
        yield f"bfind.shiftamt.u{bits}", "u32", [kind], lambda a, bits=bits: bits - a.bit_length() if a else -1
        yield f"brev.{kind}", kind, [kind], lambda a, bits=bits: int(f"{a:0{bits}b}"[::-1], 2)
        yield f"bfi.{kind}", kind, [kind, kind, "u32", "u32"], inserted
    for name, function in {"add": operator.add, "min": min, "max": max}.items():
        for half in ("s16", "u16"):
            yield f"{name}.{half}x2", "b32", ["b32"] * 2, functools.partial(on_both_halves, function, dtype_of(half))
    for signs in itertools.product("us", repeat=2):
        yield "dp4a.{}32.{}32".format(*signs), "s32", ["b32", "b32", "s32"], functools.partial(dot_of_bytes, signs)
    yield "prmt.b32", "b32", ["b32"] * 3, permuted
    yield "shf.l.wrap.b32", "b32", ["b32"] * 3, lambda low, high, by: (high << 32 | low) << by % 32 >> 32
    yield "shf.r.clamp.b32", "b32", ["b32"] * 3, lambda low, high, by: (high << 32 | low) >> min(by, 32)


INTEGER_CASES = {opcode: rest for opcode, *rest in integer_cases()}


@pytest.mark.parametrize("opcode", INTEGER_CASES)
def test_integers(opcode):
    result_kind, kinds, function = INTEGER_CASES[opcode]
    actual, columns = run_opcode(opcode, result_kind, *kinds)
    for got, *inputs in zip(actual.tolist(), *(column.tolist() for column in columns), strict=True):
        if (expected := function(*inputs)) is not None:
            assert (got - expected) % 2 ** (8 * actual.itemsize) == 0, inputs


def flushed(values):
    return np.where(np.abs(values) < np.finfo(np.float32).tiny, np.copysign(0, values), values)


def smaller(a, b):
    """A NaN counts as the largest, and -0 as less than 0."""
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    return np.array([min(pair, key=lambda v: (v != v, v, math.copysign(1, v))) for pair in pairs], a.dtype)


def float_cases():
    for kind in ("f16", "f32", "f64"):
        two = {"add": np.add, "sub.rn": np.subtract, "mul.rn": np.multiply, "div.rn": np.divide}
        two |= {"min": smaller, "max": lambda a, b: -smaller(-a, -b), "copysign": lambda a, b: np.copysign(b, a)}
        two |= {"min.NaN": lambda a, b: np.where(either_nan(a, b), np.nan, smaller(a, b))}
        two |= {"max.NaN.xorsign.abs": lambda a, b: np.maximum(abs(a), abs(b)) * np.copysign(1, a) * np.copysign(1, b)}
        yield from ((f"{name}.{kind}", kind, [kind] * 2, function) for name, function in two.items())
        one = {"abs": np.abs, "neg": np.negative, "sqrt.rn": np.sqrt, "rcp.rn": lambda a: 1 / a}
        whole = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
        one |= {f"cvt.{mode}.{kind}": function for mode, function in whole.items()}
        yield from ((f"{name}.{kind}", kind, [kind], function) for name, function in one.items())
        for name in ("eq", "ne", "lt", "le", "gt", "ge"):
            holds = getattr(operator, name)
            yield f"setp.{name}.{kind}", "pred", [kind] * 2, lambda a, b, f=holds: f(a, b) & ~either_nan(a, b)
            yield f"setp.{name}u.{kind}", "pred", [kind] * 2, lambda a, b, f=holds: f(a, b) | either_nan(a, b)
        yield f"setp.nan.{kind}", "pred", [kind] * 2, either_nan
        yield f"setp.num.{kind}", "pred", [kind] * 2, lambda a, b: ~either_nan(a, b)
        for source in ("s32", "u64", "f16", "f32", "f64"):
            yield f"cvt.rn.{kind}.{source}", kind, [source], lambda a, kind=kind: a.astype(dtype_of(kind))
    properties = {"finite": lambda a: abs(a) < np.inf, "infinite": lambda a: abs(a) == np.inf}
    for name, function in (properties | {"number": lambda a: a == a, "notanumber": lambda a: a != a}).items():
        yield f"testp.{name}.f32", "pred", ["f32"], function
    approximate = {"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh}
    for name, function in (approximate | {"rsqrt": lambda a: 1 / np.sqrt(a)}).items():
        yield f"{name}.approx.f32", "f32", ["f32"], function
    yield "mul.ftz.f32", "f32", ["f32"] * 2, lambda a, b: flushed(flushed(a) * flushed(b))
    yield "cvt.sat.f32.f32", "f32", ["f32"], lambda a: np.nan_to_num(a).clip(0, 1) + 0


def either_nan(a, b):
    return np.isnan(a) | np.isnan(b)


FLOAT_CASES = {opcode: rest for opcode, *rest in float_cases()}


@pytest.mark.parametrize("opcode", FLOAT_CASES)
def test_floats(opcode):
    result_kind, kinds, function = FLOAT_CASES[opcode]
    actual, columns = run_opcode(opcode, result_kind, *kinds)
    with np.errstate(all="ignore"):
        assert_equal_bits(actual, function(*columns))


def rounded_exactly(exact, dtype, mode):
    near = dtype.type(float(exact))
    around = [np.nextafter(near, -np.inf), near, np.nextafter(near, np.inf)]
    below = max(value for value in around if Fraction(float(value)) <= exact)
    above = min(value for value in around if Fraction(float(value)) >= exact)
    nearest = min(below, above, key=lambda v: (abs(Fraction(float(v)) - exact), v.view(f"u{v.itemsize}") % 2))
    return {"rn": nearest, "rm": below, "rp": above, "rz": min(below, above, key=abs)}[mode]


EXACT = {"fma": lambda a, b, c: a * b + c, "add": operator.add, "sub": operator.sub, "mul": operator.mul, "cvt": abs}
ROUNDED = [f"{n}.{m}.{k}" for n, m, k in itertools.product(list(EXACT)[:4], ["rn", "rz", "rm", "rp"], ["f32", "f64"])]
ROUNDED += [f"cvt.{mode}.f32.f64" for mode in ("rz", "rm", "rp")]


@pytest.mark.parametrize("opcode", ROUNDED)
def test_one_rounding_of_the_exact_result(opcode):
    name, mode, result_kind = opcode.split(".")[:3]
    a, b, c = (samples(opcode[-3:], position)[144:] for position in range(3))
    c[:200] = -a[:200] * b[:200]  # leaves only what a separate product would have rounded away
    step = np.finfo(a.dtype).eps
    a[-1], b[-1], c[-1] = 1 + step, (1 - step) * step / 2, 1 + step  # just under a tie
    columns = {"fma": [a, b, c], "cvt": [a]}.get(name, [a, b])
    actual = run_ptx(f"{opcode} %out, {', '.join(['%a', '%b', '%c'][: len(columns)])};", result_kind, *columns)
    exact = map(operator.pos if name == "cvt" else EXACT[name], *(map(Fraction, column.tolist()) for column in columns))
    np.testing.assert_array_equal(actual, [rounded_exactly(value, actual.dtype, mode) for value in exact])


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_a_fused_multiply_add_of_infinities_and_zeros(kind):
    a, b, c = np.array(list(itertools.product([0, -0.0, 2, np.inf, -np.inf, np.nan], repeat=3)), dtype_of(kind)).T
    with np.errstate(all="ignore"):
        assert_equal_bits(run_ptx(f"fma.rn.{kind} %out, %a, %b, %c;", kind, a, b, c), a * b + c)


@pytest.mark.parametrize("source", ["f32", "f64"])
@pytest.mark.parametrize("target", ["s32", "u32", "s64", "u64"])
def test_floats_saturate_as_integers(target, source):
    actual, (values,) = run_opcode(f"cvt.rzi.{target}.{source}", target, source)
    limits, numbers = np.iinfo(actual.dtype), values == values
    assert actual[numbers].tolist() == [int(min(max(v, limits.min), limits.max)) for v in values[numbers].tolist()]
    nan = 0 if source == "f32" and limits.bits == 32 else 2 ** (limits.bits - 1)
    assert {abs(value) for value in actual[~numbers].tolist()} == {nan}


def test_bfloat16_agrees_with_torch():
    a, b = (torch.from_numpy(samples("f32", position)) for position in range(2))
    code = (
        ".reg .b16 %x, %y; cvt.rn.bf16.f32 %x, %a; cvt.rn.bf16.f32 %y, %b; add.bf16 %x, %x, %y; cvt.f32.bf16 %out, %x;"
    )
    assert_equal_bits(run_ptx(code, "f32", a.numpy(), b.numpy()), (a.bfloat16() + b.bfloat16()).float().numpy())


HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}
ON_HALVES = {"add": torch.add, "sub.rn": torch.sub, "mul.rn": torch.mul, "neg": torch.neg, "abs": torch.abs}
ON_HALVES |= {"min": torch.fmin, "max": torch.fmax}
PAIRS = [f"{name}.{half}x2" for name in ON_HALVES for half in HALVES]


def as_pairs(halves):
    return halves.view(torch.int32).numpy()


def from_pairs(pairs, half):
    return torch.from_numpy(pairs.view("i2")).view(HALVES[half]).float().numpy()


@pytest.mark.parametrize("opcode", PAIRS)
def test_pairs_of_halves_agree_with_torch(opcode):
    name, _, half = opcode.removesuffix("x2").rpartition(".")
    inputs = [torch.from_numpy(samples("f32", n)).to(HALVES[half]) for n in range(1 if name in ("neg", "abs") else 2)]
    actual = run_ptx(f"{opcode} %out, {', '.join(['%a', '%b'][: len(inputs)])};", "b32", *map(as_pairs, inputs))
    np.testing.assert_array_equal(from_pairs(actual, half), ON_HALVES[name](*inputs).float())


COMPARE_PAIRS = (
    "setp.ltu.{}x2 %p|%q, %a, %b; selp.b32 %r0, 1, 0, %p; selp.b32 %r1, 65536, 0, %q; or.b32 %out, %r0, %r1;"
)


@pytest.mark.parametrize("half", HALVES)
def test_a_comparison_of_pairs_has_two_results(half):
    a, b = (torch.from_numpy(samples("f32", position)).to(HALVES[half]) for position in range(2))
    actual = run_ptx(COMPARE_PAIRS.format(half), "b32", as_pairs(a), as_pairs(b))
    np.testing.assert_array_equal(actual.view("u2"), ~(a >= b))


@pytest.mark.parametrize("half", HALVES)
def test_a_comparison_of_halves_gives_a_number_or_a_mask(half):
    a, b = (torch.from_numpy(samples("f32", position)).to(HALVES[half]) for position in range(2))
    numbers = run_ptx(f"set.lt.{half}x2.{half}x2 %out, %a, %b;", "b32", as_pairs(a), as_pairs(b))
    masks = run_ptx(f"set.lt.u32.{half}x2 %out, %a, %b;", "b32", as_pairs(a), as_pairs(b))
    singles = run_ptx(f"set.lt.{half}.{half} %out, %a, %b;", "b16", as_pairs(a).view("u2"), as_pairs(b).view("u2"))
    for actual in (from_pairs(numbers, half), masks.view("u2") / 0xFFFF, from_pairs(singles, half)):
        np.testing.assert_array_equal(actual, a < b)


@pytest.mark.parametrize("source", ["s32", "s64", "f64"])
def test_a_wide_number_rounds_once_to_bfloat16(source):
    power = 30 if source == "s32" else 60
    tie, nudge = 2**power + 2 ** (power - 8), 2**10 if source == "f64" else 1
    values = np.array([tie - nudge, tie, tie + nudge, -tie - nudge, 0, -3], dtype_of(source))
    above = 2**power + 2 ** (power - 7)
    actual = run_ptx(f"cvt.rn.bf16.{source} %out, %a;", "b16", values)
    assert from_pairs(actual, "bf16").tolist() == [2**power, 2**power, above, -above, 0, -3]


@pytest.mark.parametrize("half", HALVES)
def test_two_floats_become_a_pair_with_the_first_on_top(half):
    high, low = samples("f32", 0), samples("f32", 1)
    actual = run_ptx(f"cvt.rn.{half}x2.f32 %out, %a, %b;", "b32", high, low)
    expected = torch.from_numpy(np.c_[low, high]).to(HALVES[half]).float()
    assert_equal_bits(from_pairs(actual, half), expected.flatten())


@pytest.mark.parametrize("half", HALVES)
def test_a_fused_multiply_add_of_halves_rounds_once(half):
    a, b, c = (1 + torch.rand(3, 200)).to(HALVES[half])
    step = torch.finfo(a.dtype).eps
    a[0], b[0], c[0] = 1.5, 1 + step, -(2**-24 if half == "f16" else 2**-40)  # just under a tie
    actual = run_ptx(f"fma.rn.{half}x2 %out, %a, %b, %c;", "b32", *map(as_pairs, (a, b, c)))
    exact = (a.double() * b.double() + c.double()).numpy()
    last_place = step * 2 ** np.floor(np.log2(exact))
    np.testing.assert_array_equal(from_pairs(actual, half), np.rint(exact / last_place) * last_place)


CARRIES = {
    "add.cc.u32 %r0, %r0, %r2; addc.u32 %r1, %r1, %r3;": lambda a, b: a + b,
    "sub.cc.u32 %r0, %r0, %r2; subc.u32 %r1, %r1, %r3;": lambda a, b: a - b,
    "mad.lo.cc.u32 %r0, %r2, %r3, %r0; madc.hi.u32 %r1, %r2, %r3, %r1;": lambda a, b: a + (b >> 32) * (b % 2**32),
    "add.cc.u32 %r0, %r0, %r2; addc.cc.u32 %r1, %r1, %r3; addc.u32 %r0, 0, 0; mov.b32 %r1, 0;": lambda a, b: a + b < a,
    "sub.cc.u32 %r0, %r0, %r2; subc.cc.u32 %r1, %r1, %r3; addc.u32 %r0, 0, 0; mov.b32 %r1, 0;": lambda a, b: a < b,
}


@pytest.mark.parametrize("code", CARRIES)
def test_carries_between_the_halves_of_a_register(code):
    a, b = samples("u64", 0), samples("u64", 1)
    actual = run_ptx(
        f"mov.b64 {{%r0, %r1}}, %a; mov.b64 {{%r2, %r3}}, %b; {code} mov.b64 %out, {{%r0, %r1}};", "u64", a, b
    )
    assert_equal_bits(actual, CARRIES[code](a, b))


@pytest.mark.parametrize("name", ["and", "or", "xor"])
def test_predicates_and_guards(name):
    a, b = samples("s32", 0), samples("s32", 1)
    code = f"""setp.gt.s32 %p, %a, 3; setp.gt.s32 %q, %b, 3; not.pred %q, %q; {name}.pred %p, %p, %q;
        mov.b32 %out, 5; @%p add.s32 %out, %out, %a; @!%p st.global.b32 [%b_at], 9;"""
    holds = getattr(np, f"logical_{name}")(a > 3, b <= 3)
    expected = np.where(holds, b, 9)
    assert_equal_bits(run_ptx(code, "s32", a, b), np.where(holds, a + 5, 5))
    assert_equal_bits(b, expected)


def test_narrow_and_wide_loads_and_an_inner_scope():
    rows = samples("u64", 0)
    code = """ld.global.s8 %r0, [%a_at+1]; { .reg .b32 %r0; mov.b32 %r0, 77; }
        ld.global.v2.u32 {%r1, %r2}, [%a_at]; sub.s32 %r1, %r1, %r2; add.s32 %out, %r0, %r1;"""
    assert_equal_bits(run_ptx(code, "s32", rows), rows.view("i1")[1::8] + rows.view("i4")[::2] - rows.view("i4")[1::2])


UPDATES = {"add": operator.add, "min": min, "max": max, "and": operator.and_, "or": operator.or_, "xor": operator.xor}
UPDATES |= {"exch": lambda old, new: new, "cas": lambda old, new: new if old == 3 else old}
UPDATES |= {"inc": lambda old, top: 0 if old >= top else old + 1}
UPDATES |= {"dec": lambda old, top: top if old == 0 or old > top else old - 1}


@pytest.mark.parametrize("name", ATOMICS)
def test_atomics_take_turns(name):
    values, places = np.random.default_rng(0).integers(0, 6, (2, 100), "u4")
    memory, expected, olds = np.arange(6, dtype="u4"), list(range(6)), []
    for place, value in zip(places.tolist(), values.tolist(), strict=True):
        olds.append(expected[place])
        expected[place] = UPDATES[name](expected[place], value)
    addresses = memory.ctypes.data + 4 * places.astype("u8")
    code = f"atom.global.{name}.u32 %out, [%a], {'3, ' * (name == 'cas')}%b;"
    assert run_ptx(code, "u32", addresses, values).tolist() == olds and memory.tolist() == expected


@pytest.mark.parametrize("kind", ["v2.f32", "noftz.v4.f16", "noftz.v4.bf16", "noftz.v2.f16x2", "noftz.v2.bf16x2"])
def test_atomics_on_vectors(kind):
    dtype = torch.float32 if kind == "v2.f32" else HALVES[kind.split(".")[-1].removesuffix("x2")]
    a, b = torch.randn(2, 32, 8 // dtype.itemsize).to(dtype)
    vector = "{%h0, %h1, %h2, %h3}" if "v4" in kind else "{%r0, %r1}"
    code = f""".reg .b16 %h<4>; mov.b64 {vector}, %b; atom.global.gpu.acq_rel.add.{kind} {vector}, [%a_at], {vector};
        mov.b64 %out, {vector};"""
    old, total = a.clone(), a + b
    actual = run_ptx(code, "s64", *(values.view(torch.int64).flatten().numpy() for values in (a, b)))
    assert torch.equal(a, total) and torch.equal(torch.from_numpy(actual).view(dtype), old.flatten())


def test_cache_hints_and_tritons_spelling_change_nothing():
    code = """.reg.b64 policy; createpolicy.fractional.L2::evict_last.b64 policy, 1.0; /* a; comment */
        ld.global.L1::evict_last.L2::cache_hint.L2::128B.b32 { %r0 }, [ %a_at + 0 ], policy; // and; another
        atom.global.add.L2::cache_hint.u32 %r1, [ %a_at + 0 ], %r0, policy; ld.global.b32 %out, [%a_at];"""
    assert_equal_bits(run_ptx(code, "u32", np.arange(5, dtype="u4")), 2 * np.arange(5))


def test_a_local_address_of_32_bits_finds_its_stack():
    code = """.reg .b64 %stack; .local .b8 __local_depot0[16]; .local .b8 __local_depot1[16];
        mov.b64 %stack, __local_depot1; cvt.u32.u64 %r0, %stack;
        st.local.b32 [%r0+8], %a;
        cvt.u64.u32 %stack, %r0; cvta.local.u64 %stack, %stack; ld.b32 %out, [%stack+8];"""
    assert run_ptx(code, "u32", np.arange(5, dtype="u4")).tolist() == [0, 1, 2, 3, 4]


# Each of 64 threads has 16 bytes of a tile, at %r0.
TILE = ".shared .align 16 .b8 tile[1024]; mov.b32 %r0, tile; mov.u32 %r1, %tid.x; mad.lo.u32 %r0, %r1, 16, %r0;"


@pytest.mark.parametrize("transposed", ["", ".trans"])
@pytest.mark.parametrize("matrices", [1, 2, 4])
def test_matrices_are_spread_over_a_warp(matrices, transposed):
    """Lane 4 * row + pair holds the columns 2 * pair and 2 * pair + 1. The last matrix is looked at."""
    rows, spread = np.arange(512, dtype="u2").reshape(64, 8), np.zeros((64, 2), "u2")
    for thread, half in itertools.product(range(64), range(2)):
        row, column = thread % 32 // 4, thread % 4 * 2 + half
        row, column = (column, row) if transposed else (row, column)
        spread[thread, half] = rows[thread // 32 * 32 + 8 * (matrices - 1) + row, column]
    shape, registers = f"sync.aligned.m8n8.x{matrices}{transposed}.shared.b16", ["%r1", "%r2", "%r3"][: matrices - 1]
    load = f"""{TILE} st.shared.v2.b64 [%r0], {{%a, %b}}; bar.sync 0;
        ldmatrix.{shape} {{{", ".join([*registers, "%out"])}}}, [%r0];"""
    assert_equal_bits(run_ptx(load, "u32", *rows.view("u8").T), spread.view("u4")[:, 0])
    for part in range(2):
        store = f"""{TILE} stmatrix.{shape} [%r0], {{{", ".join(["%b"] * (matrices - 1) + ["%a"])}}}; bar.sync 0;
            setp.eq.u32 %p, %b, {matrices - 1}; mov.b64 %out, 0; @%p ld.shared.b64 %out, [%r0+{8 * part}];"""
        matrix = np.arange(64, dtype="u4") % 32 // 8
        expected = np.where(matrix == matrices - 1, rows.view("u8")[:, part], 0)
        assert_equal_bits(run_ptx(store, "u64", spread.view("u4")[:, 0], matrix), expected)


def test_a_matrix_needs_the_whole_warp():
    with pytest.raises(RuntimeError, match=r"thread 32 .* without its whole warp"):
        run_ptx(f"{TILE} ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%out}}, [%r0];", "u32", np.zeros(40, "u4"))


def test_an_asynchronous_copy_fills_up_with_zeros():
    values, sizes = samples("u64", 0)[-64:], np.arange(64, dtype="u4") % 9
    code = f"""{TILE} cp.async.ca.shared.global [ %r0 + 0 ], [ %a_at + 0 ], 0x8, %b;
        cp.async.commit_group; cp.async.wait_group 0; ld.shared.b64 %out, [%r0];"""
    expected = [value % 256**size for value, size in zip(values.tolist(), sizes.tolist(), strict=True)]
    assert run_ptx(code, "u64", values, sizes).tolist() == expected


@pytest.mark.parametrize("team", [32, 8])
@pytest.mark.parametrize("name", ["add.s32", "min.s32", "max.u32", "and.b32", "or.b32", "xor.b32"])
def test_reductions_over_lanes(name, team):
    values = samples(name[-3:], 0)[-64:]
    members = ((2**team - 1) << np.arange(64) % 32 // team * team).astype("u4")
    expected = [functools.reduce(UPDATES[name[:-4]], row) for row in values.reshape(-1, team).tolist()]
    actual = run_ptx(f"redux.sync.{name} %out, %a, %b;", name[-3:], values, members)
    assert_equal_bits(actual, np.repeat(expected, team).astype(actual.dtype))


@pytest.mark.parametrize("width", [32, 8])
@pytest.mark.parametrize("mode", ["up", "down", "bfly", "idx"])
def test_shuffles(mode, width):
    values, lane = np.arange(100, 164, dtype="u4"), np.arange(64) % width
    source = {"up": lane - 3, "down": lane + 3, "bfly": lane ^ 3, "idx": 0 * lane + 3}[mode]
    limits = (32 - width) << 8 | (0 if mode == "up" else 31)
    actual = run_ptx(
        f"shfl.sync.{mode}.b32 %r0|%p, %a, 3, {limits}, -1; selp.b32 %r1, 1000, 0, %p; add.u32 %out, %r0, %r1;",
        "u32",
        values,
    )
    assert_equal_bits(actual, np.where((source >= 0) & (source < width), 1000 + values + source - lane, values))


@pytest.mark.parametrize("mode", ["ballot", "any", "all", "uni"])
def test_votes(mode):
    warps = np.array([[0] * 32, [1] * 32, [0, 0, 1, 0] * 8], "u4")
    expected = {"ballot": warps @ 2 ** np.arange(32), "any": warps.any(1), "all": warps.all(1), "uni": [1, 1, 0]}[mode]
    vote = (
        "vote.sync.ballot.b32 %out, %p, -1;"
        if mode == "ballot"
        else f"vote.sync.{mode}.pred %q, %p, -1; selp.b32 %out, 1, 0, %q;"
    )
    assert_equal_bits(run_ptx(f"setp.ne.u32 %p, %a, 0; {vote}", "u32", warps.ravel()), np.repeat(expected, 32))


def test_lane_masks_and_the_active_mask():
    lanes = np.arange(40, dtype="u4") % 32
    assert_equal_bits(run_ptx("popc.b32 %out, %lanemask_lt;", "u32", lanes), lanes)
    assert_equal_bits(run_ptx("popc.b32 %out, %lanemask_ge;", "u32", lanes), 32 - lanes)
    assert run_ptx("activemask.b32 %out;", "u32", lanes).tolist() == [2**32 - 1] * 32 + [255] * 8


def test_a_call_and_a_table_of_constants():
    function = """.const .align 4 .b8 table[8] = {7, 0, 0, 0, 9};
.func (.param .b32 result) plus_nine(.param .b32 input)
{ .reg .b32 %r<2>; ld.param.b32 %r0, [input]; ld.const.b32 %r1, [table+4]; add.s32 %r0, %r0, %r1;
st.param.b32 [result], %r0; ret; }"""
    call = """{ .param .b32 x; .param .b32 y; st.param.b32 [x], %a;
        call.uni (y), plus_nine, (x); ld.param.b32 %a, [y]; }"""
    values = np.arange(5, dtype="i4")
    assert_equal_bits(run_ptx(f"{call} {call} mov.b32 %out, %a;", "s32", values, declarations=function), values + 18)


def test_rounding_to_tf32():
    last = 2.0**-10
    values = [1 + 0.49 * last, 1 + 0.5 * last, -1 - 2.5 * last, 2 - 0.25 * last, np.inf, 3.4028e38, 0, np.nan]
    values = np.array(values, np.float32)
    values.view(np.uint32)[-1] = 0x7FFFFFFF  # a GPU's NaN, which a carry would turn into -0
    expected = [1, 1 + last, -1 - 3 * last, 2, np.inf, np.inf, 0, np.nan]
    np.testing.assert_array_equal(run_ptx("cvt.rna.tf32.f32 %out, %a;", "f32", values), expected)


UNKNOWN = ["add.sat.s32 %out, %a, %a;", "tex.1d.v4.s32.s32 %out, %a;", "mov.u32 %out, %clock;"]
UNKNOWN += ["fma.rn.relu.f16x2 %out, %a, %a, %a;", "setp.lt.s32 %p|%q, %a, %a;"]


@pytest.mark.parametrize("code", UNKNOWN)
def test_an_unknown_instruction_or_modifier_is_named(code):
    with pytest.raises(NotImplementedError, match=re.escape(code.split()[0])):
        run_ptx(code, "s32", np.zeros(1, "i4"))


def test_no_opcode_is_left_out_of_these_tests():
    tested = [*INTEGER_CASES, *FLOAT_CASES, *ROUNDED, "selp.b32", *re.findall(r"\w+\.[\w.]+", " ".join(CARRIES))]
    tested += [*PAIRS, "cvt.rn.f16x2.f32", "fma.rn.bf16", "setp.ltu.f16x2", "cvt.rn.bf16.s32"]
    tested += ["set.lt.u32.f16x2", "set.lt.f16.f16", "cvt.rna.tf32.f32"]
    first_matches = {next(filter(lambda p: re.fullmatch(p, opcode), arithmetic.BUILDERS), None) for opcode in tested}
    assert arithmetic.BUILDERS.keys() <= first_matches
    for name in (*arithmetic.ON_INTEGERS, *arithmetic.ON_FLOATS, *(f"setp.{n}" for n in arithmetic.COMPARISONS)):
        assert any(opcode.startswith(f"{name}.") for opcode in tested), name
