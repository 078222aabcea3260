"""mma.sync and movmatrix. The places of elements are the PTX ISA's formulas, written out lane by lane."""

import re

import ml_dtypes
import numpy as np
import pytest

from bwgen import sim
from bwgen.runtime.cuda.driver import find_gpu
from tests.sim.kernels import edited, fault, kernel

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32}
DTYPES |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
DTYPES |= {"s8": np.int8, "u8": np.uint8, "s4": np.int8, "u4": np.uint8, "s32": np.int32}
FORMS = [f"m16n8k{k}.{types}" for k in (8, 16) for types in ("f32.f16.f16", "f16.f16.f16", "f32.bf16.bf16")]
FORMS += [f"m16n8k{k}.f32.tf32.tf32" for k in (4, 8)]
FORMS += [
    f"m16n8k{k}.{d}.{types}"
    for k in (16, 32)
    for d in ("f32", "f16")
    for types in ("e4m3.e4m3", "e5m2.e5m2", "e4m3.e5m2")
]
FORMS += [
    f"{shape}.s32.{types}" for shape in ("m8n8k16", "m16n8k16", "m16n8k32") for types in ("s8.s8", "u8.s8")
]
FORMS += [
    f"{shape}.s32.{types}" for shape in ("m8n8k32", "m16n8k32", "m16n8k64") for types in ("s4.s4", "s4.u4")
]
FORMS += ["m16n8k32.satfinite.s32.s8.u8", "m16n8k64.satfinite.s32.u4.s4"]


def bits_of(name):
    return 4 if name[1:] == "4" else 8 * np.dtype(DTYPES[name]).itemsize


def on_fragments(statement, target="sm_90a"):
    """Each thread has 16 words of `data`: A's from 0, B's from 4, C's from 8, and D's from 12."""
    return kernel(
        f"""mov.u32 %r0, %ctaid.x; mad.lo.u32 %r0, %r0, 32, %t; mad.wide.u32 %d0, %r0, 64, %data;
        ld.global.v4.b32 {{%r10, %r11, %r12, %r13}}, [%d0];
        ld.global.v4.b32 {{%r14, %r15, %r16, %r17}}, [%d0 + 16];
        ld.global.v4.b32 {{%r18, %r19, %r20, %r21}}, [%d0 + 32];
        mov.b32 %r23, 0; mov.b32 %r24, 0; mov.b32 %r25, 0;
        {statement}
        st.global.v4.b32 [%d0 + 48], {{%r22, %r23, %r24, %r25}};""",
        target=target,
    )


class Mma:
    def __init__(self, form):
        shape, *options, self.d, self.a, self.b = form.split(".")
        self.m, self.n, self.k = m, n, k = [int(size) for size in re.findall(r"\d+", shape)]
        sums, bits = m * n * bits_of(self.d) // 1024, bits_of(self.a)
        counts = {22: sums, 10: m * k * bits // 1024, 14: n * k * bits // 1024, 18: sums}
        operands = [", ".join(f"%r{first + i}" for i in range(count)) for first, count in counts.items()]
        opcode = ".".join([shape, "row.col", *options, self.d, self.a, self.b, self.d])
        self.statement = f"mma.sync.aligned.{opcode} {{{'}, {'.join(operands)}}};"

    def words(self, a, b, c):
        """Matrices [warps, m, k], [warps, n, k] and [warps, m, n] as the kernel's data."""
        data, each = np.zeros((len(a), 32, 16), np.uint32), 32 // bits_of(self.a)
        group, thread = np.divmod(np.arange(32), 4)

        def put(first, i, values, name):
            bits = bits_of(name)
            codes = values.astype(DTYPES[name]).view(f"u{max(bits // 8, 1)}").astype(np.uint32)
            data[:, :, first + i * bits // 32] |= (codes & (1 << bits) - 1) << i * bits % 32

        for i in range(self.m * self.k // 32):
            k = each * thread + i % each + 4 * each * (i // (2 * each))
            put(0, i, a[:, group + 8 * (i // each % 2), k], self.a)
        for i in range(self.n * self.k // 32):
            put(4, i, b[:, group, each * thread + i % each + 4 * each * (i // each)], self.b)
        for i in range(self.m * self.n // 32):
            put(8, i, c[:, group + 8 * (i // 2), 2 * thread + i % 2], self.d)
        return data


def simulated(ptx, data, **launch):
    data = data.copy()
    sim.launch(ptx, [data], grid=len(data), **{"block": 32} | launch)
    return data[..., 12:]


@pytest.mark.parametrize("form", FORMS)
def test_mma_sync_multiplies_the_elements_that_the_isa_gives_each_lane(form):
    mma, rng = Mma(form), np.random.default_rng(0)
    a, b, c = (
        rng.integers(0 if name[0] == "u" else -4, 5, (1, *shape))
        for name, shape in [(mma.a, (mma.m, mma.k)), (mma.b, (mma.n, mma.k)), (mma.d, (mma.m, mma.n))]
    )
    expected = mma.words(a, b, a @ b.mT + c)[..., 8:12]
    np.testing.assert_array_equal(simulated(on_fragments(mma.statement), mma.words(a, b, c)), expected)


@pytest.mark.parametrize(("option", "total"), [("satfinite.", 2**31 - 1), ("", 2**31 + 30)])
def test_an_integer_sum_saturates_only_when_asked(option, total):
    mma = Mma(f"m16n8k32.{option}s32.s8.s8")
    data = mma.words(np.ones((1, 16, 32)), np.ones((1, 8, 32)), np.full((1, 16, 8), 2**31 - 2))
    assert (simulated(on_fragments(mma.statement), data) == total).all()


HALVES, ZEROS = Mma("m16n8k16.f32.f16.f16").statement, np.zeros((1, 32, 16), np.uint32)
TRANSPOSE = "movmatrix.sync.aligned.m8n8.trans.b16 %r22, %r10;"


def test_junk_in_rows_of_a_is_a_fault_only_if_their_sums_are_stored():
    ptx = on_fragments(HALVES.replace("%r11", "%r30"))  # rows 8 to 15, whose sums are the last two
    assert "the register %r30" in fault(simulated, ptx, ZEROS).message
    assert not simulated(edited(ptx, "st.global", "mov.b32 %r24, 0; mov.b32 %r25, 0; st.global"), ZEROS).any()


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("%r15", "%r30", "uninitialized"),
        ("%r19", "%r30", "uninitialized"),
        ("k16", "k8", "illegal"),
        ("row.col", "col.row", "illegal"),
        ("f16.f16", "f16.bf16", "illegal"),
        ("mma.", "setp.lt.u32 %p0, %t, 16; @%p0 mma.", "illegal"),
        ("m16n8k16", "m8n8k4", "unsupported"),
        ("f32.f16.f16.f32", "f64.f64.f64.f64", "unsupported"),
    ],
)
def test_a_wrong_mma_sync_is_reported(old, new, kind):
    assert fault(simulated, on_fragments(edited(HALVES, old, new)), ZEROS).kind == kind


def test_movmatrix_transposes():
    matrix, data = np.arange(64, dtype=np.uint16).reshape(8, 8), ZEROS.copy()
    data[0, :, 0] = matrix.view(np.uint32).ravel()
    result = simulated(on_fragments(TRANSPOSE), data)[0, :, 0]
    assert (result.copy().view(np.uint16).reshape(8, 8) == matrix.T).all()


def on_gpu(statement, data):
    cupy, target = pytest.importorskip("cupy"), find_gpu().target
    ptx = on_fragments(statement, target.name)
    array, module = cupy.asarray(data), cupy.cuda.Module()
    module.load(ptx.encode())
    module.get_function("test")((len(data),), (32,), (array,))
    return array.get()[..., 12:], simulated(ptx, data)


def telling_data(mma, rng, warps=64):
    """Numbers of one size, of many sizes and tiny ones, sums near their limit, and any bits at all."""

    def matrix(name, *shape):
        shape = (warps, *shape)
        if name[0] in "su":
            return rng.integers(-(2**11), 2**11, shape) + 2**31
        spread = rng.integers(-1, 2, shape) * rng.integers(0, 7, (warps, 1, 1))
        tiny = np.log2(float(ml_dtypes.finfo(DTYPES[name]).tiny)) * rng.choice([0, 0, 0.5, 1], (warps, 1, 1))
        return rng.normal(size=shape) * 2.0 ** (spread + tiny)

    numbers = mma.words(matrix(mma.a, mma.m, mma.k), matrix(mma.b, mma.n, mma.k), matrix(mma.d, mma.m, mma.n))
    words = rng.integers(0, 2**32, numbers.shape, np.uint32)
    edges = rng.choice(
        np.array([0, 0x8000_0000, 0x7F80_0000, 0x7C00_FC00, 0x8080_8080], np.uint32), words.shape
    )
    edges = np.where(rng.random(words.shape) < 0.1, edges, numbers * (rng.random((warps, 1, 16)) < 0.5))
    return np.concatenate([numbers, words, edges])


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_mma_sync_gives_the_bits_that_a_gpu_gives(form):
    mma = Mma(form)
    np.testing.assert_array_equal(*on_gpu(mma.statement, telling_data(mma, np.random.default_rng(0))))


@pytest.mark.gpu
def test_movmatrix_gives_the_bits_that_a_gpu_gives():
    data = np.random.default_rng(0).integers(0, 2**32, (1, 32, 16), np.uint32)
    np.testing.assert_array_equal(*on_gpu(TRANSPOSE, data))
