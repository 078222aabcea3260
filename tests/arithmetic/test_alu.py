"""Register instructions against words worked out from the PTX ISA, and against exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

from bwgen.sim.alu import lookup, register_dtype
from bwgen.sim.alu.rounding import format_of

ONE, INF, NAN, MINUS = 0x3F800000, 0x7F800000, 0x7FFFFFFF, 0x80000000

# The spelling, the sources, and the result or results. A Python float stands for an f32.
EXAMPLES = [
    ("add.s32", -1, 2, 1),
    ("add.sat.s32", 0x7FFFFFFF, 5, 0x7FFFFFFF),
    ("sub.sat.s32", MINUS, 1, MINUS),
    ("add.u16x2", 0x0001FFFF, 0x00010001, 0x00020000),
    ("mul.lo.s16", -3, 5, -15),
    ("mul.hi.s32", -2, 0x7FFFFFFF, -1),
    ("mul.hi.u32", -2, 0x7FFFFFFF, 0x7FFFFFFE),
    ("mul.hi.u64", -1, -1, -2),
    ("mul.hi.s64", -(2**40), 3 * 2**40, -3 * 2**16),
    ("mul.wide.s32", -2, 2**30, -(2**31)),
    ("mad.wide.u32", -1, 2, 2**40, 2**40 + 2**33 - 2),
    ("mul24.hi.s32", 0xFF800000, 0x7F000004, -512),
    ("div.s32", -7, 2, -3),
    ("rem.s32", -7, 2, -1),
    ("div.u64", -1, 3, 0x5555555555555555),
    ("min.s32", -1, 1, -1),
    ("min.u32", -1, 1, 1),
    ("max.relu.s16x2", 0xFFFF0005, 0xFFFE0003, 5),
    ("abs.s32", -5, 5),
    ("neg.s64", 5, -5),
    ("sad.s32", -2, 3, 10, 15),
    ("dp4a.u32.s32", 0x010203FF, 0x010101FF, 1, -248),
    ("dp2a.hi.s32.u32", 0xFFFF0002, 0x0305FFFF, 0, 7),
    ("popc.b64", -1, 64),
    ("clz.b32", 0, 32),
    ("clz.b64", 2**40, 23),
    ("bfind.u32", 0, -1),
    ("bfind.s32", -6, 2),
    ("bfind.shiftamt.u32", 8, 28),
    ("brev.b32", 6, 0x60000000),
    ("bfe.u32", 0xABCD1234, 28, 8, 0xA),
    ("bfe.s32", 0xABCD1234, 16, 8, -0x33),
    ("bfe.s32", MINUS, 40, 4, -1),
    ("bfe.s64", -1, 3, 0, 0),
    ("bfi.b32", 0xABC, 0x11111111, 4, 8, 0x11111BC1),
    ("szext.wrap.s32", 0x80, 8, -128),
    ("szext.clamp.u32", -1, 40, -1),
    ("bmsk.clamp.b32", 4, 8, 0xFF0),
    ("shl.b32", 1, 32, 0),
    ("shl.b16", 0x8001, 1, 2),
    ("shr.s32", MINUS, 99, -1),
    ("shr.u64", -1, 60, 15),
    ("shf.l.wrap.b32", 0x12345678, 0x9ABCDEF0, 40, 0xBCDEF012),
    ("shf.r.clamp.b32", 0x12345678, 0x9ABCDEF0, 40, 0x9ABCDEF0),
    ("lop3.b32", 0xF0, 0xCC, 0xAA, 0x6A, 0x6A),
    ("lop3.and.b32", 1, 1, 0, 0x80, True, (0, False)),
    ("prmt.b32", 0x33221180, 0x77665544, 0x8571, 0xFF557711),
    ("prmt.b32.f4e", 0x33221100, 0x77665544, 1, 0x44332211),
    ("prmt.b32.b4e", 0x33221100, 0x77665544, 1, 0x66770011),
    ("not.pred", True, False),
    ("xor.pred", True, False, True),
    ("cnot.b32", 7, 0),
    ("mov.b64", 1, 2, 0x200000001),
    ("mov.b32", 0x101, 2, 3, 4, 0x04030201),
    ("mov.b32", 0x12345678, (0x5678, 0x1234)),
    ("setp.lt.s32", -1, 0, True),
    ("setp.lo.u32", -1, 0, (False, True)),
    ("setp.ge.or.s16", -1, 0, True, (True, True)),
    ("setp.ne.f32", NAN, ONE, False),
    ("setp.neu.f32", NAN, ONE, True),
    ("setp.eq.ftz.f32", 1, MINUS, True),
    ("setp.gt.f16x2", 0x3C000000, 0, (False, True)),
    ("set.lt.f32.s32", -1, 0, ONE),
    ("set.eq.u32.bf16x2", 0x3F800000, 0x00008000, 0xFFFF),
    ("selp.b32", 1, 2, False, 2),
    ("slct.u32.f32", 1, 2, -0.0, 1),
    ("add.f32", INF, INF | MINUS, NAN),
    ("add.rm.f32", 1.0, -1.0, MINUS),
    ("add.rp.f32", 1.0, 2.0**-100, ONE + 1),
    ("add.rz.f32", 2.0**127, 2.0**127, INF - 1),
    ("add.sat.f32", NAN, 1.0, 0),
    ("mul.ftz.f32", -(2.0**-100), 2.0**-30, MINUS),
    ("fma.rn.f32", 1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80, ONE + 0x1001),  # a sum in f64 would make a tie
    ("fma.rn.f32x2", ONE << 32 | 0x40000000, 0x40400000_40400000, ONE, 0x40400000_40E00000),
    ("add.rm.ftz.f32x2", ONE << 32 | 0xBFC00000, 0x4B400000_4B400000, 0x4B400001_4B3FFFFE),
    ("mul.f32x2", ONE << 32 | 0x40000000, 0x40400000_40400000, 0x40400000_40C00000),
    ("fma.rn.f32.bf16", 0x4000, 0x4040, 1.0, 7.0),
    ("fma.rn.relu.f16x2", 0x3C00BC00, 0x40004000, 0, 0x40000000),
    ("fma.rn.f64", 0x3FF0000000000001, 0x3FF0000000000001, 0xBFF0000000000002, 0x3970000000000000),
    ("div.rz.f32", 1.0, 3.0, 0x3EAAAAAA),
    ("div.approx.f32", 2.0**127, 2.0**127, 0),
    ("div.full.f32", 2.0**127, 2.0**127, ONE),
    ("rcp.approx.ftz.f32", 1, INF),
    ("sqrt.rn.f32", 2.0, 0x3FB504F3),
    ("rsqrt.approx.f32", 4.0, 0.5),
    ("ex2.approx.f32", -149.0, 1),
    ("lg2.approx.f32", 8.0, 3.0),
    ("tanh.approx.bf16x2", 0x7F80FF80, 0x3F80BF80),
    ("min.f32", NAN, 2.0, 2.0),
    ("min.NaN.f32", 0xFFC00000, 2.0, NAN),
    ("min.f32", 0.0, -0.0, MINUS),
    ("max.f32", 0.0, -0.0, 0),
    ("max.f32", 1.0, NAN, 2.0, 2.0),
    ("max.abs.f32", 1.0, -3.0, 2.0, 3.0),
    ("min.xorsign.abs.f32", 1.0, -3.0, -1.0),
    ("neg.bf16x2", 0x3F80BF80, 0xBF803F80),
    ("neg.bf16x2", 0xD3BDFF81, 0x53BD7FFF),
    ("copysign.f32", -1.0, 2.0, -2.0),
    ("testp.subnormal.f32", 1, True),
    ("cvt.s64.s32", -1, -1),
    ("cvt.u64.u32", -1, 0xFFFFFFFF),
    ("cvt.s32.s8", 0x180, -128),
    ("cvt.sat.u8.s32", -5, 0),
    ("cvt.rzi.s32.f32", -2.75, -2),
    ("cvt.rni.s8.f32", 300.0, 127),
    ("cvt.rni.s32.f32", NAN, 0),
    ("cvt.rpi.u64.f32", INF, -1),
    ("cvt.rmi.f32.f32", -0.5, -1.0),
    ("cvt.rn.f32.u64", 2**60 + 2**36 + 1, 2.0**60 + 2.0**37),
    ("cvt.rz.f32.s32", 2**31 - 1, 0x4EFFFFFF),
    ("cvt.f32.f16", 1, 2.0**-24),
    ("cvt.rn.bf16x2.f32", 1.0, 0xFFC00000, 0x3F807FFF),
    ("cvt.rn.f16x2.f32", 65520.0, -2.0, 0x7C00C000),
    ("cvt.rn.relu.satfinite.f16x2.f32", INF, -2.0, 0x7BFF0000),
    ("cvt.rna.tf32.f32", ONE + 0x1000, ONE + 0x2000),
    ("cvt.rna.tf32.f32", 0xFFFFFFFF, 0xFFFFE000),
    ("cvt.rn.tf32.f32", ONE + 0x1000, ONE),
    ("cvt.rn.satfinite.e4m3x2.f32", -1000.0, NAN, 0xFE7F),
    ("cvt.rn.satfinite.e5m2x2.f16x2", 0x7C003C00, 0x7B3C),
    ("cvt.rn.satfinite.e2m1x2.f32", 2.5, -100.0, 0x4F),
    ("cvt.rn.satfinite.e2m3x2.f32", NAN, 0.125, 0x1F01),
    ("cvt.rn.satfinite.relu.e3m2x2.f32", -1.0, 1.0, 0x000C),
    ("cvt.rn.f16x2.e4m3x2", 0x7F38, 0x7FFF3C00),
    ("cvt.rn.f16x2.e2m1x2", 0xF1, 0xC6003800),
    ("cvt.rp.satfinite.ue8m0x2.f32", 3.0, INF, 0x81FE),
    ("cvt.rz.ue8m0x2.bf16x2", 0x40400000, 0x8000),
    ("cvt.rn.bf16x2.ue8m0x2", 0x7F00, 0x3F800040),
    ("cvt.pack.sat.s8.s32.b32", -200, 5, 0x1234, 0x12348005),
    ("cvt.pack.sat.u16.s32", 70000, -1, 0xFFFF0000),
]


def find(spelling, sources, destinations=1):
    mnemonic, *qualifiers = spelling.split(".")
    return lookup(mnemonic, qualifiers, sources, destinations)


def register(value, type_, shape):
    bits = np.float32(value).view(np.uint32) if isinstance(value, float) else value % 2**64
    filled = np.full(shape, bits, np.uint64).astype(register_dtype(type_))
    filled.flags.writeable = False
    return filled


def run(operation, *registers):
    with np.errstate(all="ignore"):
        return operation.run(*registers)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example[0])
def test_an_instruction_gives_the_bits_that_the_isa_defines_for_operands_of_any_shape(example):
    spelling, *sources, results = example
    results = results if isinstance(results, tuple) else (results,)
    operation = find(spelling, len(sources), len(results))
    for shapes in ([()] * 5, [(4, 32)] * 5, [(32,), (), (), (), ()], [(), (32,), (), (), ()]):
        ours = run(operation, *map(register, sources, operation.source_types, shapes))
        for got, wanted, type_ in zip(ours, results, operation.result_types, strict=True):
            np.testing.assert_array_equal(got, register(wanted, type_, got.shape), strict=True)


@pytest.mark.parametrize(
    ("spelling", "sources"),
    [
        ("add.cc.u32", 2),
        ("add.sat.u32", 2),
        ("add.s32", 3),
        ("add.rn.rz.f32", 2),
        ("mul.s32", 2),
        ("mul.wide.u64", 2),
        ("fma.f32", 3),
        ("setp.lt.b32", 2),
        ("cvt.f16.f32", 1),
        ("cvt.rs.f16x2.f32", 3),
        ("cvt.rn.e4m3x2.f32", 2),
        ("mov.b32.b32", 1),
        ("ld.global.b32", 1),
    ],
)
def test_a_spelling_with_any_unknown_part_is_refused(spelling, sources):
    assert find(spelling, sources) is None


def exactly_rounded(value, format_, rounding):
    exponent = max(math.frexp(value)[1] - 1, format_.least_exponent)
    unit = Fraction(2) ** (exponent - format_.fraction_bits)
    whole = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[rounding]
    return float(whole(value / unit) * unit)


FORMULAS = {"add": lambda a, b: a + b, "mul": lambda a, b: a * b, "div": lambda a, b: a / b}
FORMULAS["fma"] = lambda a, b, c: a * b + c


@pytest.mark.parametrize(
    "spelling",
    [f"{name}.{r}.{type_}" for name in FORMULAS for r in ("rn", "rz", "rm", "rp") for type_ in ("f32", "f64")]
    + [f"{name}.rn.{type_}" for name in ("add", "mul", "fma") for type_ in ("f16", "bf16")],
)
def test_arithmetic_is_the_exact_result_rounded_once(spelling):
    name, rounding, type_ = spelling.split(".")
    rng, format_, count = np.random.default_rng(0), format_of(type_), 3 if name == "fma" else 2
    exponents = rng.integers(-13, 4, (count, 200)) * (1 if type_ == "f16" else 3)
    values = (
        rng.uniform(1, 2, exponents.shape) * rng.choice([-1, 1], exponents.shape) * 2.0**exponents
    ).astype(format_.dtype_name)
    [bits] = run(find(spelling, count), *values.view(register_dtype(type_)))
    exact = [FORMULAS[name](*map(Fraction, column)) for column in values.T.astype(float)]
    wanted = [exactly_rounded(value, format_, rounding) for value in exact]
    assert bits.view(format_.dtype_name).astype(float).tolist() == wanted


def telling_bits(rng, type_, count):
    """Random words, small numbers, and the edges of integers and floats."""
    edges = [
        0,
        1,
        2**64 - 1,
        2**63,
        MINUS,
        NAN,
        INF,
        INF | MINUS,
        ONE,
        0x7F7FFFFF,
        0x800000,
        0x7C008000,
        0x7F80,
    ]
    normal = rng.normal(0, 4, count).astype(np.float32).view(np.uint32)
    kinds = [rng.integers(0, 2**64, count, np.uint64), rng.integers(0, 70, count, np.uint64), normal]
    words = np.choose(rng.integers(0, 4, count), [*kinds, rng.choice(np.array(edges, np.uint64), count)])
    return (words & 1 if type_ == "pred" else words).astype(register_dtype(type_))


def on_gpu(cupy, spelling, operation, registers):
    """Every operand travels as 64 bits, and is narrowed to its type inside the assembly."""
    types, lines = [*operation.result_types, *operation.source_types], []
    sizes = [8 * register_dtype(type_).itemsize for type_ in types]
    for i, (type_, size) in enumerate(zip(types, sizes, strict=True)):
        narrow = f"setp.ne.u64 x{i}, %{i}, 0;" if type_ == "pred" else f"cvt.u{size}.u64 x{i}, %{i};"
        lines += [f".reg .{'pred' if type_ == 'pred' else f'b{size}'} x{i};", narrow if i else ""]
    lines.append(f"{spelling} {', '.join(f'x{i}' for i in range(len(types)))};")
    lines.append("selp.u64 %0, 1, 0, x0;" if types[0] == "pred" else f"cvt.u64.u{sizes[0]} %0, x0;")
    inputs = ", ".join(f'"l"(s{i})' for i in range(len(registers)))
    kernel = cupy.ElementwiseKernel(
        ", ".join(f"uint64 s{i}" for i in range(len(registers))),
        "uint64 d",
        f'asm("{{ {" ".join(lines)} }}" : "=l"(d) : {inputs})',
    )
    return kernel(*[cupy.asarray(bits.astype(np.uint64)) for bits in registers]).get()


# Approximations, results that the ISA leaves open, operands other than registers, and Blackwell's own.
NOT_COMPARED = ("approx", "full", "div.s", "div.u", "rem", "lop3", "mov", "f32x2", "f32.bf16", "max.abs")
NOT_COMPARED += ("e2m", "e3m", "ue8m0")
COMPARED = {(name, len(rest) - 1) for name, *rest in EXAMPLES if not isinstance(rest[-1], tuple)}
COMPARED -= {("max.f32", 3)}
COMPARED = sorted(form for form in COMPARED if not any(part in form[0] for part in NOT_COMPARED))


@pytest.mark.gpu
@pytest.mark.parametrize(("spelling", "sources"), COMPARED)
def test_an_instruction_gives_the_bits_that_a_gpu_gives(spelling, sources):
    cupy, operation = pytest.importorskip("cupy"), find(spelling, sources)
    rng = np.random.default_rng(0)
    registers = [telling_bits(rng, type_, 4096) for type_ in operation.source_types]
    if spelling.startswith(("bfe", "bfi.")):  # the ISA limits a field's start and length to a byte
        registers[-2:] = [bits & 255 for bits in registers[-2:]]
    [ours], theirs = run(operation, *registers), on_gpu(cupy, spelling, operation, registers)
    if spelling.endswith("f64"):  # the ISA does not say which NaN an f64 gets
        ours, theirs = (np.where(np.isnan(bits.view(np.float64)), 1, bits) for bits in (ours, theirs))
    wrong = np.flatnonzero(ours != theirs)[:8]
    assert [[hex(int(bits[i])) for bits in (*registers, ours, theirs)] for i in wrong] == []
