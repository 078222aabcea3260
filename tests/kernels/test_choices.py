"""What the plan derives, against numbers worked out by hand."""

import pytest

import bwgen
from bwgen.isa.descriptors import INSTRUCTION_DESCRIPTORS, SMEM_DESCRIPTOR, WGMMA_DESCRIPTOR, Swizzle
from bwgen.isa.formats import BF16, E2M1, E4M3, E8M0, F32
from tests.support.exact import assert_exact, rings_of, sample

LARGE = {"M": 8192, "N": 8192, "K": 8192}


def test_a_128_byte_swizzle_sets_the_descriptor_bits_the_isa_names():
    fields = {"start": 0x400, "leading": 16, "stride": 1024, "swizzle": Swizzle.B128}
    assert SMEM_DESCRIPTOR.encode(**fields) == 0x4000_4040_0001_0040
    assert WGMMA_DESCRIPTOR.encode(**fields) == 0x4000_0040_0001_0040


def test_instruction_descriptors_have_the_bits_that_other_compilers_give():
    dense = INSTRUCTION_DESCRIPTORS["f16"].encode(d_type=F32, a_type=BF16, b_type=BF16, m=128, n=256)
    scaled = INSTRUCTION_DESCRIPTORS["mxf8f6f4"].encode(
        a_type=E4M3, b_type=E2M1, scale_type=E8M0, m=128, n=256, a_scale_id=1, b_scale_id=1
    )
    assert (dense, scaled) == (0x0840_0490, 0x28C0_1410)


@pytest.mark.parametrize(
    "arch, schedule, expected",
    [
        # Three leaders load into each CTA; 4 warps in each of 2 CTAs read accumulators; the scheduler reads
        # its own answers, as do 8 loading, 4 multiplying and 32 finishing warps.
        (
            "sm_100a",
            {"tile": (256, 256, 64), "cta_group": 2, "cluster": (4, 2), "scheduler": "dynamic"},
            {"operands": (1, 3), "accumulators": (1, 8), "work": (1, 45)},
        ),
        ("sm_90a", {"tile": (128, 256, 64), "cluster": (2, 2), "scheduler": "static"}, {"operands": (1, 24)}),
    ],
)
def test_arrival_counts_follow_from_who_arrives(arch, schedule, expected):
    compiled = bwgen.compile(sample("gemm"), arch, schedule)
    cluster, rings = compiled.built.program.cluster, rings_of(compiled)
    counts = {
        name: (ring.count("full", cluster), ring.count("empty", cluster)) for name, ring in rings.items()
    }
    assert counts == expected


@pytest.mark.parametrize("name, k", [("gemm", 64), ("fp8_rowwise", 128), ("mxfp8", 128), ("nvfp4", 256)])
def test_a_large_product_on_blackwell_gets_the_published_schedule(name, k):
    compiled = bwgen.compile(sample(name), dims=LARGE)
    plan, chosen = compiled.plan, compiled.plan.schedule
    pair = chosen.fallback_cluster or chosen.cluster
    assert (chosen.tile, chosen.cta_group, pair, chosen.raster) == ((256, 256, k), 2, (2, 1), 8)
    assert chosen.stages in (5, 6) and chosen.slice in (32, 64) and "try_cancel" in compiled.ptx
    assert chosen.accumulators == 2 and bool(plan.overlap) == bool(plan.mma.hardware_scale)


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
@pytest.mark.parametrize("m", [1, 7, 16])
def test_a_few_rows_go_on_the_narrow_side(arch, m):
    chosen = bwgen.compile(sample("gemm"), arch, dims=LARGE | {"M": m}).plan.schedule
    assert chosen.swap == 1 and chosen.tile[1] <= 32


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
def test_a_small_result_with_a_long_sum_is_split(arch):
    assert (
        bwgen.compile(sample("gemm"), arch, dims={"M": 128, "N": 128, "K": 65536}).plan.schedule.split_k > 4
    )


@pytest.mark.parametrize(
    ("sizes", "tile"),
    [
        ((80_000, 24, 512), (128, 32, 128)),
        ((8192, 8192, 24), (None, None, 32)),
        ((64, 48_192, 64), (64, 256, 64)),
    ],
)
def test_a_tile_on_hopper_is_no_larger_than_a_short_side(sizes, tile):
    chosen = bwgen.compile(sample("gemm"), "sm_90a", dims=dict(zip("MNK", sizes, strict=True))).plan.schedule
    assert all(most is None or size <= most for size, most in zip(chosen.tile, tile, strict=True))


def test_short_runs_go_on_the_narrow_side_on_hopper():
    dims = {"M": 65536, "N": 128, "K": 128, "E": 4096}
    chosen = bwgen.compile(sample("moe"), "sm_90a", dims=dims).plan.schedule
    assert chosen.swap == 1 and chosen.tile[1] <= 32


def test_schedules_that_differ_only_at_launch_share_a_cubin():
    first, second = (
        bwgen.compile(sample("gemm"), schedule={"tile": (128, 64, 64), "split_k": n}) for n in (2, 3)
    )
    assert first.kernel_source == second.kernel_source and first.launch != second.launch


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
def test_names_that_ptx_and_c_use_collide_with_nothing(arch):
    spec = """kernel shared { dim tid = 8, int = 8, steps = 8
      in smem: bf16[tid, steps]; in float: bf16[int, steps]; in lane: f32; in warp: f32[int]
      out ret: f32[tid, int]
      ret[m, n] = sum(k, smem[m, k] * float[n, k]) * lane + warp[n] }"""
    assert bwgen.compile(spec, arch).cubin
    assert bwgen.build(spec, arch, "sim").check().passed


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_gpu_of_one_sm_gets_no_cluster_unless_one_is_asked_for(arch):
    dims = {"M": 264, "N": 72, "K": 32}
    assert assert_exact(sample("gemm"), arch, dims=dims, sms=1).launch.cluster == (1, 1)
    assert assert_exact(sample("gemm"), arch, {"cluster": (2, 2)}, dims, sms=1).launch.cluster == (2, 2)


@pytest.mark.parametrize("sms", [0, -1, 2.0, "2", 2**31, 10**20])
def test_a_number_of_sms_that_no_gpu_has_is_refused(sms):
    with pytest.raises(bwgen.ArgumentError, match="`sms` cannot be"):
        bwgen.build(sample("gemm"), device="sim", sms=sms)
