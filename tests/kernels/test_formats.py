"""Operands that are scaled, sparse, widened or split."""

import ml_dtypes
import numpy as np
import pytest

import bwgen
from bwgen import formats, sim
from bwgen.kernels.gemm.operands import Home
from tests.support.exact import gemm, sample, spec_of
from tests.support.sweeps import sweep


@pytest.mark.parametrize("k", [0, 72])
@pytest.mark.parametrize("spec", [gemm("f32"), gemm("bf16", "i4")], ids=["split", "widened"])
def test_threads_fence_what_they_write_for_the_tensor_cores_even_when_k_is_0(machine, spec, k):
    dims = {"M": 8, "N": 16, "K": k}
    machine.exact(spec, {"a_source": "smem"}, dims)
    if machine.device == "sim":
        launch = machine.build(spec, {"a_source": "smem"}, dims).simulation()
        start = launch.ptx.index("---- convert")
        unfenced = launch.ptx[:start] + launch.ptx[start:].replace("fence.proxy.async.shared::cta;", "")
        with pytest.raises(sim.Fault, match="proxy"):
            launch.run(ptx=unfenced, seed=0)


def test_nan_in_the_padding_rows_of_blocked_scales_reaches_no_result(blackwell):
    dims = {"M": 31, "N": 40, "K": 480}
    plain = np.full((128, 30), np.nan, ml_dtypes.float8_e4m3fn)
    plain[:31] = 2.0 ** np.random.default_rng(0).integers(-1, 2, (31, 30))
    blackwell.exact(sample("nvfp4"), None, dims, inputs={"sa": formats.block_scales(plain)})


def test_groups_with_two_non_zeros_or_fewer_and_negative_zeros_multiply_as_dense(blackwell):
    rng = np.random.default_rng(0)
    kept = rng.permuted(np.arange(4) < rng.integers(0, 3, (40, 64, 1)), axis=-1).reshape(40, 256)
    a = np.where(kept, rng.integers(1, 4, kept.shape), rng.choice([0.0, -0.0], kept.shape)).astype(
        ml_dtypes.bfloat16
    )
    b = rng.integers(-1, 2, (24, 256)).astype(ml_dtypes.bfloat16)
    result = blackwell.build(sample("sparse"))(formats.compress(a), b)
    np.testing.assert_array_equal(
        result, (a.astype(np.float64) @ b.astype(np.float64).T).astype(result.dtype)
    )


@pytest.mark.parametrize(
    "format, k, cadence", [("bf16", 32, 4), ("bf16", 64, 2), ("e4m3", 64, 2), ("bf16", 256, 1)]
)
def test_metadata_comes_at_its_own_cadence_wherever_a_part_of_k_starts(blackwell, format, k, cadence):
    spec = gemm(format).replace("[M, K]", "[M, K] sparse")
    compiled = blackwell.exact(spec, {"tile": (128, 32, k), "split_k": 3}, {"M": 40, "N": 24, "K": 448})
    assert compiled.plan.a.blocks.cadence == cadence


@pytest.mark.parametrize("m, group", [(64, 1), (128, 1), (128, 2), (256, 2)])
@pytest.mark.parametrize("format, k", [("f16", 64), ("e5m2", 128), ("i8", 128)])
def test_a_comes_from_tensor_memory_at_every_height(blackwell, m, group, format, k):
    schedule = {"tile": (m, 32, k), "cta_group": group, "a_source": "tmem"}
    compiled = blackwell.exact(gemm(format), schedule, {"N": 32, "K": 2 * k})
    assert compiled.plan.a.home is (Home.TMEM_COPIED if m // group == 128 else Home.TMEM_STORED)


@pytest.mark.parametrize("a, b", [("e2m1", "e4m3"), ("e3m2", "e2m3")])
@pytest.mark.parametrize("k, carrier", [(256, "TMA"), (200, "plain loads")])
@pytest.mark.parametrize("source", ["smem", "tmem"])
def test_padded_operands_come_by_tma_where_k_is_a_multiple_of_128(blackwell, a, b, k, carrier, source):
    compiled = blackwell.exact(
        gemm(a, b), {"tile": (128, 32, 128), "a_source": source}, {"M": 40, "N": 32, "K": k}
    )
    assert str(compiled.plan.a.load.via) == carrier


@pytest.mark.parametrize("weight", ["i4", "u4", "i8", "e4m3", "e2m1"])
@pytest.mark.parametrize("swap", [0, 1])
@pytest.mark.each_value
def test_a_narrow_weight_is_widened_with_its_group_scales_on_either_side(machine, weight, swap):
    spec = spec_of(
        f"in x: f16[M, K]; in w: {weight}[N, K]; in s: f16[N, K / 32]; out y: f32[M, N]",
        "y[m, n] = sum(k, x[m, k] * w[n, k] * s[n, k / 32])",
        dims="M = 24, N = 40, K = 160",
    )
    machine.exact(spec, {"swap": swap})


def sums_of_ones_with_infinite_scales(kernel):
    inputs = {name: np.ones_like(value) for name, value in kernel.example_inputs().items()}
    inputs["s"][...] = np.inf
    return kernel(**inputs)


@pytest.mark.parametrize("k", [1, 71, 72, 128])
@pytest.mark.parametrize("swap", [0, 1])
@pytest.mark.parametrize(
    "weight, scale", [("i4[N, K]", "n, k / 32"), ("i8[K, N]", "n, k / 32"), ("e4m3[N, K]", "n")]
)
@pytest.mark.each_value
def test_an_infinite_scale_does_not_meet_the_zeros_past_the_end_of_k(machine, weight, scale, swap, k):
    spec = spec_of(
        f"in x: bf16[M, K]; in w: {weight}; in s: f32[{scale.upper()}]; out y: f32[M, N]",
        f"y[m, n] = sum(k, x[m, k] * w{weight[-6:].lower()} * s[{scale}])",
        dims=f"M = 8, N = 16, K = {k}",
    )
    assert np.isposinf(sums_of_ones_with_infinite_scales(machine.build(spec, {"swap": swap}))).all()


@pytest.mark.parametrize("k", [32, 144])
def test_nor_does_one_that_is_applied_to_the_sums(machine, k):
    spec = spec_of(
        "in a: e4m3[M, K]; in b: e4m3[N, K]; in s: f32[M, K / 128]; in t: f32[N, K / 32]; out y: f32[M, N]",
        "y[m, n] = sum(k, a[m, k] * s[m, k / 128] * b[n, k] * t[n, k / 32])",
        dims=f"M = 8, N = 16, K = {k}",
    )
    assert np.isposinf(sums_of_ones_with_infinite_scales(machine.build(spec))).all()


def test_an_integer_sum_wraps_and_does_not_saturate(machine):
    k = 33_056  # the first multiple of 32 at which the sum passes 2 ** 31
    a = np.full((1, k), 255, np.uint8)
    result = machine.build(gemm("u8", None, "i32"), {"split_k": 1})(a, a)
    assert result.item() == k * 255 * 255 - 2**32


@pytest.mark.parametrize("precision", sweep(["bf16x9", "bf16x6"], quick=["bf16x6"]))
@pytest.mark.parametrize("draw", sweep(["standard_normal", "random"], quick=["random"]))
def test_f32_from_pieces_is_within_4e_7_at_k_of_4096(machine, precision, draw):
    rng = np.random.default_rng(0)
    a, b = (getattr(rng, draw)((rows, 4096), dtype=np.float32) for rows in (32, 16))
    result = machine.build(gemm("f32", None, "f32", f"precision = {precision}"), {"split_k": 1})(a, b)
    exact = a.astype(np.float64) @ b.astype(np.float64).T
    assert np.linalg.norm(result - exact) / np.linalg.norm(exact) < 4e-7


def test_f32_from_pieces_never_makes_a_finite_number_of_one_that_is_not(machine):
    tiniest = 2.0 ** (-126 if machine.has_pairs else -110) * 1.2345678
    largest = float(np.finfo(np.float32).max)
    pairs = np.array(
        [(np.inf, 1), (np.inf, 0), (np.nan, 1), (largest, 0.5), (tiniest, 1e30), (2.0**119 * 1.7, 0.9)],
        np.float32,
    )
    a, b = np.zeros((2, len(pairs), 8), np.float32)
    a[:, 0], b[:, 0] = pairs.T
    results = np.diagonal(machine.build(gemm("f32"))(a, b))
    assert not np.isfinite(results[:3]).any()
    assert not np.isfinite(results[3]) or results[3] == pytest.approx(largest / 2, rel=2e-7)
    np.testing.assert_allclose(results[4:], pairs[4:].astype(np.float64).prod(axis=1), rtol=2e-7)


def test_a_subnormal_f32_is_right_to_within_its_own_last_place(blackwell):
    """The tensor core aligns a subnormal as if it were 2^-126, and drops what lies 25 bits below that."""
    subnormals = np.array([1e-40, -3.3e-39, 7e-43, 1.4e-45], np.float32)
    a, b = np.zeros((4, 8), np.float32), np.zeros((1, 8), np.float32)
    a[:, 0], b[0, 0] = subnormals, 1e30
    quotients = blackwell.build(gemm("f32"))(a, b)[:, 0].astype(np.float64) / b[0, 0]
    np.testing.assert_array_equal(quotients.astype(np.float32), subnormals)


@pytest.mark.parametrize(
    "spec, arch, other",
    [
        (sample("mxfp8"), "sm_90a", "sm_100a"),
        (sample("sparse"), "sm_90a", "sm_100a"),
        (gemm("e2m1"), "sm_90a", "sm_100a"),
        (sample("int8"), "sm_103a", "sm_100a"),
    ],
    ids=["block scales", "sparse", "fp4", "int8"],
)
def test_what_a_target_lacks_is_refused_with_one_that_has_it(spec, arch, other):
    with pytest.raises(bwgen.Error) as refusal:
        bwgen.compile(spec, arch)
    assert refusal.value.labels and other in refusal.value.fix
    assert bwgen.compile(spec, other).ptx
