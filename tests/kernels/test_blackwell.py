"""What only Blackwell's kernels do to keep the tensor cores busy, and sparsity under block scales."""

import re

import ml_dtypes
import numpy as np
import pytest

import bwgen
from bwgen import formats, sim, tile
from tests.support.exact import gemm, rings_of, sample, spec_of

PAIR = {"cta_group": 2, "cluster": (2, 1), "split_k": 1}


def scaled(format, scale, block, storage="blocked", sparse="", result="p[m, n]", *others):
    return spec_of(
        f"in a: {format}[M, K] {sparse}; in sa: {scale}[M, K / {block}] {storage}",
        f"in b: {format}[N, K]; in sb: {scale}[N, K / {block}] {storage}; out d: f32[M, N]",
        *others,
        f"let p[m, n] = sum(k, a[m, k] * sa[m, k / {block}] * b[n, k] * sb[n, k / {block}])",
        f"d[m, n] = {result}",
    )


@pytest.mark.parametrize(
    ("spec", "schedule"),
    [
        (sample("nvfp4"), {"tile": (256, 256, 64), **PAIR}),
        (
            scaled(
                "e4m3", "e8m0", 32, "blocked", "", "p[m, n] + c[m, n] + v[n]", "in c: f32[M, N]; in v: f32[N]"
            ),
            {},
        ),
        (sample("sparse"), {"tile": (128, 256, 64), "split_k": 2}),
    ],
    ids=["pair", "inputs and a bias", "split"],
)
def test_two_accumulators_that_overlap_take_turns(blackwell, spec, schedule):
    schedule = {"tile": (128, 256, 128), "split_k": 1, "scheduler": "static"} | schedule
    group = schedule.get("cta_group", 1)
    compiled = blackwell.exact(spec, schedule, {"M": 40, "N": 700, "K": 128}, sms=group)
    assert compiled.plan.overlap and compiled.plan.schedule.accumulators == 2


def test_passing_on_an_overlap_that_was_not_read_is_a_race():
    schedule = {"tile": (128, 256, 128), "scheduler": "static", "split_k": 1, "slice": 32}
    launch = bwgen.build(
        sample("mxfp8"), "sm_100a", "sim", schedule, {"M": 128, "N": 512, "K": 128}, sms=1
    ).simulation()
    forwards = re.sub(r"(setp.eq.s32 %\w+, %side\d), 0;", r"\1, 7;", launch.ptx)
    assert forwards != launch.ptx
    with pytest.raises(sim.Fault, match="race"):
        launch.run(ptx=forwards, seed=0)


def test_a_reduction_keeps_one_order_and_so_one_accumulator():
    spec = scaled("e4m3", "e8m0", 32, "blocked", "", "p[m, n]; s[m] = sum(n, p[m, n])", "out s: f32[M]")
    assert bwgen.compile(spec, schedule={"tile": (128, 256, 128)}).plan.schedule.accumulators == 1


@pytest.mark.parametrize(
    ("name", "shape", "warps"),
    [
        ("gemm", "32x32b", 4),
        ("swiglu", "32x32b", 8),
        ("fp8_blockwise", "32x32b", 8),
        ("linear_gelu", "16x256b", 8),
    ],
)
def test_an_epilogue_reads_by_row_unless_it_has_a_vector_of_columns(name, shape, warps):
    compiled = bwgen.compile(sample(name), dims=dict.fromkeys("MNK", 8192))
    (role,) = (role for role in compiled.built.program.roles if role.name == "epilogue")
    assert f"tcgen05.ld.sync.aligned.{shape}" in compiled.ptx and role.warps == warps


@pytest.mark.parametrize(
    "schedule", [{"tile": (256, 256, 128), **PAIR}, {"tile": (128, 64, 256), "split_k": 2}]
)
def test_one_warp_stages_the_factors_of_promotion(blackwell, schedule):
    compiled = blackwell.exact(sample("fp8_blockwise"), schedule, {"M": 140, "N": 200, "K": 336})
    assert "factors" in rings_of(compiled) and "fma.rn.f32x2" in compiled.ptx


@pytest.mark.parametrize(
    ("format", "scale", "block", "k"), [("e4m3", "e8m0", 32, 256), ("e2m1", "e4m3", 16, 448)]
)
def test_plain_scales_come_a_word_at_a_time(blackwell, format, scale, block, k):
    compiled = blackwell.exact(
        scaled(format, scale, block, ""), {"tile": (128, 192, 256)}, {"N": 200, "K": k}
    )
    assert compiled.plan.a.blocks.via == tile.CpAsync(4)


@pytest.mark.parametrize(
    ("width", "block", "by_tensor_cores"), [(64, 128, True), (64, 96, True), (96, 128, False)]
)
def test_the_tensor_cores_apply_e8m0_scales_of_longer_blocks_where_the_tile_lets_them(
    blackwell, width, block, by_tensor_cores
):
    compiled = blackwell.exact(scaled("e4m3", "e8m0", block, ""), {"tile": (128, width, 128)}, {"K": 400})
    assert (
        bool(compiled.plan.mma.hardware_scale)
        == by_tensor_cores
        != bool(compiled.plan.geometry.promote_every)
    )


@pytest.mark.parametrize(
    ("format", "scale", "block", "kind", "schedule"),
    [
        ("e2m1", "e4m3", 32, "mxf4nvf4", {"tile": (256, 256, 256), **PAIR}),
        ("e2m1", "e4m3", 32, "mxf4nvf4", {"tile": (128, 64, 128), "split_k": 3}),
        ("e2m1", "e8m0", 64, "mxf4", {"tile": (128, 192, 512)}),
        ("e4m3", "e8m0", 64, "mxf8f6f4", {"tile": (256, 128, 256), **PAIR}),
    ],
)
def test_a_sparse_operand_takes_block_scales(blackwell, format, scale, block, kind, schedule):
    compiled = blackwell.exact(scaled(format, scale, block, sparse="sparse"), schedule, {"K": 672})
    assert (
        f"tcgen05.mma.sp.cta_group::{schedule.get('cta_group', 1)}.kind::{kind}.block_scale" in compiled.ptx
    )


def test_sparse_fp4_is_compressed_in_pairs_and_can_be_read_anywhere(blackwell):
    rng = np.random.default_rng(0)
    kept = (
        rng.permuted(np.arange(4) < rng.integers(0, 3, (5, 6, 1)), axis=-1)
        .reshape(5, 24)
        .repeat(2, -1)[:, :45]
    )
    a = (kept * rng.choice([0, -0.5, 1, 6], kept.shape)).astype(ml_dtypes.float4_e2m1fn)
    compressed = formats.compress(a)
    np.testing.assert_array_equal(formats.unpack(formats.decompress(compressed), "e2m1", 45), a)
    np.testing.assert_array_equal(formats.compress(formats.pack(a), "e2m1").values, compressed.values)
    spec = spec_of("in a: e2m1[M, N] sparse; out y: f32[M, N]; y[m, n] = a[m, n]", dims="M = 5, N = 45")
    np.testing.assert_array_equal(blackwell.build(spec)(compressed), a.astype(np.float32))
    a[2, 8:16:2] = 1
    with pytest.raises(bwgen.ArgumentError, match=r"\[2, 8:16\] has more than 2 of 4 pairs"):
        formats.compress(a)


def test_the_warp_that_multiplies_does_not_search_for_each_tile_s_run():
    ptx = bwgen.compile(sample("moe")).ptx
    scans = re.findall(r"\b(copy|mma)_scan_runs(?:_\d)?:", ptx)
    assert sorted(scans) == ["copy", "copy", "mma"]  # each counts the tiles once


def test_two_pairs_share_b_where_the_tensor_cores_would_outrun_l2():
    def clusters(name, **keys):
        schedule = bwgen.compile(sample(name), schedule=keys, dims=dict.fromkeys("MNK", 8192)).plan.schedule
        return schedule.cluster, schedule.fallback_cluster

    assert clusters("sparse") == clusters("nvfp4") == ((4, 1), (2, 1))
    assert clusters("gemm") == clusters("sparse", scheduler="static") == ((2, 1), None)


def test_sparse_fp4_without_its_scales_is_refused():
    with pytest.raises(bwgen.SpecError, match="cannot be sparse"):
        bwgen.compile(gemm("e2m1").replace("[M, K]", "[M, K] sparse"))


@pytest.mark.parametrize(
    "sizes", [(1280, 4096, 4096), (2048, 5120, 4096), (16, 8192, 8192), (16, 2048, 14336)]
)
def test_a_default_schedule_keeps_most_sms_busy(sizes):
    schedule = bwgen.compile(sample("gemm"), dims=dict(zip("MNK", sizes, strict=True))).plan.schedule
    sides = sizes[1::-1] if schedule.swap else sizes[:2]
    ctas = np.prod(np.ceil(np.divide(sides, schedule.tile[:2]))) * schedule.cta_group * schedule.split_k
    assert schedule.scheduler == "stream_k" or ctas / (np.ceil(ctas / 148) * 148) > 0.8


def test_an_epilogue_computes_two_cells_at_once_and_gets_hopper_s_bits():
    spec = spec_of(
        "in a: bf16[M, K]; in b: bf16[N, K]; in s: f32[M]; in c: f32[N]; out d: f32[M, N]",
        "let h[m, n] = sum(k, a[m, k] * b[n, k]) * s[m] + c[n]",
        "d[m, n] = where(n % 3 == 0, h[m, n] - 0.1, gelu(h[m, n]))",
        dims="M = 20, N = 24, K = 1",
    )
    packed, plain = (bwgen.build(spec, arch, "sim") for arch in ("sm_100a", "sm_90a"))
    inputs, ptx = plain.example_inputs(), packed.compiled.ptx
    assert packed(**inputs).tobytes() == plain(**inputs).tobytes()
    assert "fma.rn.f32x2" in ptx and "fma.rn.f32 " not in ptx
    products = re.findall(r"mul\.rn\.f32x2 (%\w+)", ptx)  # which some versions of ptxas would fuse
    assert products and not any(re.search(rf"(add|sub)\.rn\.f32x2 .*{each}\b", ptx) for each in products)


@pytest.mark.parametrize(
    "format, scale, block, batch",
    [("e4m3", "e8m0", 32, ""), ("e2m1", "e4m3", 16, "l, ")],
    ids=["mxfp8", "nvfp4"],
)
def test_a_large_product_s_plain_scales_are_blocked_first(
    blackwell, monkeypatch, format, scale, block, batch
):
    axes = batch.upper()
    spec = spec_of(
        f"in a: {format}[{axes}M, K]; in sa: {scale}[{axes}M, K / {block}]; out d: f32[{axes}M, N]",
        f"in b: {format}[N, K]; in sb: {scale}[N, K / {block}]",
        f"d[{batch}m, n] = sum(k, a[{batch}m, k] * sa[{batch}m, k / {block}] * b[n, k] * sb[n, k / {block}])",
        dims="L = 2, " * bool(batch) + "M = 130, N = 24, K = 160",
    )
    assert len(bwgen.compile(spec, dims={"M": 2048, "N": 2048, "K": 2048}).passes) == 1
    assert len(bwgen.compile(spec, dims={"M": 8192, "N": 8192, "K": 8192}).passes) == 3
    monkeypatch.setattr("bwgen.fuse.copies._WIDE", 1)
    monkeypatch.setattr("bwgen.fuse.copies._FEWEST_SCALED", 1)
    compiled = blackwell.judged(spec, {"tile": (128, 64, 256)})
    assert len(compiled.passes) == 3 and "copy" not in [role.name for role in compiled.built.program.roles]
