"""Narrow weights, widened in the kernel that multiplies them."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest

import bwgen
from bwgen import formats, tile
from bwgen.isa.formats import FORMATS
from bwgen.kernels.gemm.operands import Home
from tests.formats.test_checkpoints import gptq, layer
from tests.support.exact import gemm, sample, spec_of

ZERO_POINT, OFFSET, TABLE = (
    "(w[n, k] - z[n, B]) * s[n, B]",
    "(w[n, k] * s[n, B] + o[n, B])",
    "t[w[n, k]] * s[n, B]",
)
SCALED, CENTRED = "w[n, k] * s[n, B]", "(w[n, k] - 8) * s[n, B]"
FORMS = {"zero": ZERO_POINT, "offset": OFFSET, "table": TABLE, "scale": SCALED, "eight": CENTRED}
FORMS["less"] = OFFSET.replace("+", "-")


def weighted(formula, w="u4", s="bf16", x="bf16", block=32, z="u8", dims="M = 24, N = 40, K = 160"):
    """A block of 0 is a whole row."""
    shape, formula = (
        f"[N, K / {block}]" if block else "[N]",
        formula.replace(", B", f", k / {block}" * bool(block)),
    )
    others = {"z": z + shape, "s": s + shape, "o": s + shape, "t": "f32[16]"}
    declared = [f"in {name}: {type}" for name, type in others.items() if f"{name}[" in formula]
    tensors = f"in x: {x}[M, K]; in w: {w}[N, K]; out y: f32[M, N]"
    return spec_of(tensors, *declared, f"y[m, n] = sum(k, x[m, k] * {formula})", dims=dims)


def is_one_kernel_that_widens_its_a(compiled):
    return len(compiled.passes) == 1 and compiled.plan.a.home in (Home.REGISTERS, Home.TMEM_STORED)


def every_code(format, rng, shape):
    """But those that are not finite."""
    codes = np.arange(1 << min(format.bits, 16), dtype=f"u{max(format.bits // 8, 1)}")
    values = codes.view(format.dtype_name) if format.bits < 32 else rng.normal(size=999).astype(np.float32)
    with np.errstate(invalid="ignore"):
        sizes = abs(values.astype(float))
    return rng.choice(values[(sizes < 2**8) | ((sizes <= 448) & (format.bits <= 8))], shape)


QUICK = {
    ("zero", "u4", "bf16", "bf16"),
    ("zero", "u4", "f16", "bf16"),
    ("offset", "i4", "f16", "f16"),
    ("less", "u4", "bf16", "bf16"),
    ("less", "u4", "f32", "f16"),
    ("scale", "e2m1", "e8m0", "bf16"),
    ("scale", "i8", "bf16", "bf16"),
    ("scale", "e4m3", "f32", "bf16"),
    ("table", "u4", "f32", "bf16"),
}
KINDS = [
    pytest.param(*kind, marks=() if kind in QUICK else pytest.mark.exhaustive)
    for kind in itertools.product(
        FORMS,
        ("u4", "i4", "e2m1", "u8", "i8", "e4m3"),
        ("bf16", "f16", "f32", "e8m0", "e4m3"),
        ("bf16", "f16"),
    )
    if kind[0] != "table" or kind[1] == "u4"
]


@pytest.mark.parametrize(("form", "w", "s", "x"), KINDS)
def test_each_weight_is_its_formula_rounded_once(machine, form, w, s, x):
    """Under an identity matrix, the result is the weights as the tensor cores had them."""
    kernel = machine.build(weighted(FORMS[form], w, s, x, dims="M = 64, N = 64, K = 64"), {"swap": 1})
    rng, tensors = np.random.default_rng(0), kernel.spec.tensors
    given = {
        t.name: every_code(t.format, rng, [16] if t.name == "t" else (64, 2))
        for t in tensors
        if t.role == "in"
    }
    given |= {"x": np.eye(64).astype(given["x"].dtype), "w": every_code(FORMATS[w], rng, (64, 64))}
    given["s"] = np.where(abs(given["s"].astype(float)) < 64, given["s"], np.ones_like(given["s"]))
    if "z" in given and w[1] == "4":
        given["z"] %= 17
    codes = given["t"][given["w"].astype(int)] if "t" in given else given["w"]
    zero, scale, offset = (given[name].astype(float).repeat(32, 1) if name in given else 0 for name in "zso")
    exact = (codes.astype(float) - zero - 8 * (form == "eight")) * scale + offset * (
        -1 if form == "less" else 1
    )
    found, wanted = kernel(**given).T, exact.astype(np.float32).astype(given["x"].dtype).astype(np.float32)
    differs = (found != wanted) & (abs(wanted) >= 2.0**-126)  # the tensor cores may drop less
    if "o" in given:  # which need not be rounded to f32 on the way
        differs &= abs(found - exact) > abs(wanted - exact)
    assert not differs.any() and is_one_kernel_that_widens_its_a(kernel.compiled_for(**given))


@pytest.mark.parametrize(
    ("formula", "x", "z", "families"),
    [
        ("(w[n, k] - 8)", "i8", "", ["gemm"]),
        ("(w[n, k] - 8)", "u8", "", ["gemm"]),
        ("(2 * w[n, k] - 15)", "i8", "", ["rows", "gemm"]),
        ("(w[n, k] - z[n, B])", "i8", "u4", ["rows", "gemm"]),
        ("(w[n, k] + 240)", "i8", "", ["rows", "gemm"]),
        ("(w[n, k] - z[n, B])", "i8", "u8", ["rows", "rows", "gemm"]),
    ],
)
def test_a_formula_of_integers_that_fits_a_byte_meets_the_tensor_cores(machine, formula, x, z, families):
    kernel = machine.build(weighted(formula, x=x, z=z, dims="M = 8, N = 24, K = 72").replace("f32", "i32"))
    rng = np.random.default_rng(0)
    formats = {t.name: t.format for t in kernel.spec.tensors}
    given = {name: every_code(formats[name], rng, v.shape) for name, v in kernel.example_inputs().items()}
    w, z = given["w"].astype(int), given["z"].astype(int).repeat(32, 1)[:, :72] if z else 0
    weights = eval(formula.replace("[n, k]", "").replace("[n, B]", ""), {"w": w, "z": z})
    np.testing.assert_array_equal(kernel(**given), given["x"].astype(int) @ weights.T)
    assert [each.family for each in kernel.compiled_for(**given).passes] == families


@pytest.mark.parametrize("weight", ["e2m1", "i4"])
def test_an_e8m0_scale_may_be_nan_or_the_least(machine, weight):
    kernel = machine.build(weighted(SCALED, weight, "e8m0", dims="M = 1, N = 2, K = 32"))
    x, w = np.full((1, 32), 2.0**100, ml_dtypes.bfloat16), np.full((2, 32), 4, FORMATS[weight].dtype_name)
    np.testing.assert_array_equal(kernel(x, w, np.uint8([[0], [255]])), [[2.0**-20, np.nan]])


@pytest.mark.parametrize(
    ("k", "block", "carriers"),
    [
        (512, 32, ["TMA", "TMA"]),
        (384, 32, ["cp.async of 4 bytes", "cp.async of 8 bytes"]),
        (352, 128, ["plain loads", "plain loads"]),
        (200, 0, []),
        (288, 96, []),
    ],
)
def test_factors_come_in_the_stage_as_their_rows_allow(machine, k, block, carriers):
    compiled = machine.exact(weighted(ZERO_POINT, block=block), {"split_k": 3}, {"M": 3, "K": k})
    assert [str(load.via) for load in compiled.plan.a.factors] == carriers


def test_factors_whose_rows_are_adjacent_come_by_tma(machine):
    kernel = machine.build(weighted(ZERO_POINT, block=64), None, {"M": 3, "N": 16, "K": 576})
    given = kernel.example_inputs()
    transposed = given | {name: np.asfortranarray(given[name]) for name in "zs"}
    assert (kernel(**transposed) == kernel(**given)).all()
    assert [str(load.via) for load in kernel.compiled_for(**transposed).plan.a.factors] == ["TMA", "TMA"]


@pytest.mark.parametrize(
    "rows", [("2, N", "0, n", "1, n"), ("2 * N", "2 * n", "2 * n + 1")], ids=["apart", "interleaved"]
)
def test_a_gate_and_its_values_are_both_the_mmas_a(machine, rows):
    def product(row):
        return f"sum(k, x[m, k] * (w[{row}, k] - z[{row}, k / 32]) * s[{row}, k / 32])"

    spec = spec_of(
        f"in x: bf16[M, K]; in w: u4[{rows[0]}, K]",
        f"in z: u8[{rows[0]}, K / 32]; in s: bf16[{rows[0]}, K / 32]",
        "out y: f32[M, N]",
        f"y[m, n] = relu({product(rows[1])}) * {product(rows[2])}",
        dims="M = 9, N = 136, K = 512",
    )
    compiled = machine.exact(spec)
    assert is_one_kernel_that_widens_its_a(compiled) and len(compiled.plan.along(tile.ROWS)) == 2


@pytest.mark.parametrize(
    ("spec", "keys"),
    [
        (weighted(ZERO_POINT, block=128), {"tile": (64, 8, 256), "inner_split": 4, "split_k": 2}),
        (weighted(SCALED, "i4", "f32", "i8", 128), {"tile": (64, 8, 256)}),
        (gemm("i8", "i8", d="i32"), {"tile": (64, 8, 128)}),
        (gemm("f32", "f32"), {"tile": (64, 8, 64), "scheduler": "stream_k"}),
    ],
    ids=["zero points", "promoted scales", "integers", "pieces"],
)
def test_sets_of_warpgroups_share_out_each_stage(machine, spec, keys):
    if machine.arch != "sm_90a":
        with pytest.raises(bwgen.ScheduleError, match="has no `inner_split`"):
            bwgen.compile(spec, machine.arch, {"inner_split": 2})
        return
    keys = {"swap": 1, "inner_split": 2, "max_sms": 2} | keys
    assert machine.exact(spec, keys, {"M": 3, "N": 136, "K": 416}).plan.geometry.inner_split > 1


@pytest.mark.parametrize(("x", "w"), [("e4m3", "u4"), ("e5m2", "e2m1"), ("i8", "i4")])
def test_four_bits_multiply_eight(machine, x, w):
    codes = every_code(FORMATS[w], np.random.default_rng(0), (40, 288))
    machine.exact(gemm(x, w), None, {"M": 9, "N": 40, "K": 288}, inputs={"b": codes})


@pytest.mark.parametrize("x", ["e4m3", "i8"])
def test_against_eight_bits_the_scales_apply_to_the_sums(machine, x):
    compiled = machine.exact(weighted(SCALED, "i4", "f32", x, 128), None, {"K": 384})
    assert is_one_kernel_that_widens_its_a(compiled) and compiled.plan.geometry.promote_every


@pytest.mark.parametrize("formula", [SCALED, pytest.param(ZERO_POINT, marks=pytest.mark.exhaustive)])
def test_many_rows_widen_the_weights_once_in_a_pass_of_their_own(machine, formula):
    compiled = machine.exact(weighted(formula), None, {"M": 3072, "N": 8, "K": 40})
    assert [each.family for each in compiled.passes] == ["rows", "gemm"]


def test_fp8_activations_are_widened_ahead_to_meet_a_weight_with_a_zero_point(machine):
    rows, product = machine.exact(weighted(ZERO_POINT, x="e4m3"), None, {"M": 3, "K": 64}).passes
    assert rows.family == "rows" and product.plan.a.weight.zero


def test_a_scale_may_belong_to_a_block_of_rows_too(machine):
    spec = weighted(SCALED, "e4m3", "f32", block=128).replace("[N, K / 128]", "[N / 16, K / 128]")
    assert machine.exact(spec.replace("s[n,", "s[n / 16,"), None, {"M": 3, "K": 256}).plan.a.factors


def test_scales_in_odd_rows_are_aligned_ahead_for_many_rows(machine, monkeypatch):
    monkeypatch.setattr("bwgen.fuse.copies._FEWEST_LOADS", 1)
    spec = sample("mxfp4_experts").replace("kernel ", "kernel odd_")
    copy, product = machine.exact(spec, None, {"M": 256, "N": 8, "K": 96, "E": 2}).passes
    assert copy.family == "rows" and [str(load.via) for load in product.plan.a.factors] == ["TMA"]


def test_a_copy_of_e8m0_scales_keeps_every_code_and_rounds_none(machine):
    kernel = machine.build(spec_of("in s: e8m0[N, K]; out t: e8m0[N, K]", "t[n, k] = s[n, k]"))
    codes = np.arange(258).astype(np.uint8).reshape(43, 6)
    assert (kernel(codes).view(np.uint8) == codes).all() and "f32" not in kernel.compiled_for(codes).ptx


def test_an_expert_has_only_its_share_of_the_rows():
    sizes = {"T": 4096, "M": 16384, "N": 5760, "K": 3072}
    counts = [len(bwgen.compile(sample("mxfp4_experts"), dims=sizes | {"E": e}).passes) for e in (32, 2)]
    assert counts == [1, 2]


def test_the_halves_of_a_checkpoint_in_act_order_add_up_to_its_product(machine):
    group_of, x = np.arange(512) % 4, np.random.default_rng(0).integers(-2, 3, (3, 512))
    codes, zeros, scales, weights = layer(group_of)
    total = 0
    for half in (slice(256), slice(256, 512)):
        q = formats.from_gptq(*gptq(codes[:, half], zeros, scales), group_of[half])
        kernel = machine.build(weighted(ZERO_POINT, s="f16", block=q.block))
        total += kernel(x[:, half][:, q.order].astype(ml_dtypes.bfloat16), q.values, q.zeros, q.scales)
    assert (total == x @ weights.T).all()


def test_a_global_scale_comes_before_the_rounding_to_f16(machine):
    spec = spec_of(
        "in x: f16[M, K]; in w: e2m1[N, K]; in s: e4m3[N, K / 16]; in g: f32; out y: f16[M, N]",
        "y[m, n] = sum(k, x[m, k] * w[n, k] * s[n, k / 16] * g)",
    )
    w, s = np.full((8, 64), 6, ml_dtypes.float4_e2m1fn), np.full((8, 4), 448, ml_dtypes.float8_e4m3fn)
    assert (machine.build(spec)(np.full((1, 64), 16, np.float16), w, s, 2.0**-10) == 2688).all()


@pytest.mark.parametrize(
    ("k", "block"),
    [
        pytest.param(k, block, marks=() if (k, block) == (7392, 64) else pytest.mark.exhaustive)
        for k in (10944, 7392)
        for block in (32, 64, 128, k, 0)
    ],
)
def test_k_need_be_no_multiple_of_a_stage_or_of_a_block(machine, k, block):
    machine.exact(weighted(ZERO_POINT, block=block), None, {"M": 2, "N": 8, "K": k})


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n > 0)) for n in range(200)]
)
def test_random_weights_under_random_tiles(machine, seed):
    draw = random.Random(seed)
    w, form = draw.choice(["u4", "u4", "i4", "e2m1", "i8", "e4m3", "e3m2"]), draw.choice([*FORMS.values()])
    spec = weighted(
        SCALED if form == TABLE and w != "u4" else form,
        w,
        s=draw.choice(["bf16", "f16", "f32", "e8m0", "e4m3"]),
        x=draw.choice(["bf16", "f16"]),
        block=draw.choice([0, 8, 16, 32, 48, 128, 512]),
        z=draw.choice(["u8", "u4", "i8", "f16", "i32"]),
    )
    if draw.random() < 0.2:
        spec = spec.replace(f"{w}[N, K]", f"{w}[K, N]").replace("w[n, k]", "w[k, n]")
    tiles = [(128, 16, 256), (64, 32, 64), (128, 48, 48), (256, 32, 128), (128, 16, 16), (128, 32, 192)]
    schedule = {"swap": draw.choice([0, 1, 1]), "tile": draw.choice(tiles), "split_k": draw.choice([1, 2])}
    schedule |= draw.choice([{}, {}, {}, {"a_source": "smem"}, {"promote_every": 1}])
    if machine.arch == "sm_90a" and seed % 2 and schedule["tile"][2] % 32 == 0:
        schedule["inner_split"] = 2
    dims = {"M": draw.randint(1, 40), "N": draw.choice([7, 48, 144]), "K": draw.choice([1, 77, 96, 256, 544])}
    machine.judged(spec, schedule, dims)
