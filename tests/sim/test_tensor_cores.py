"""The hand-overs round tcgen05 and wgmma. Descriptors are literals worked out from the PTX ISA."""

import numpy as np
import pytest

from bwgen import sim
from tests.sim.kernels import SEEDS, edited, fault, kernel, wait, without

PARAMS = ".param .u64 a, .param .u64 b, .param .u64 data, .param .u32 steps"

# Thread t writes row t of A, [128, 16], and row t % 8 of B, [8, 16], unswizzled: the halves of K lie apart.
FILL = """
    mad.wide.u32 %d1, %t, 32, %a; mad.lo.u32 %r1, %t, 16, %s;
    ld.global.v4.b32 {%r4, %r5, %r6, %r7}, [%d1]; st.shared.v4.b32 [%r1], {%r4, %r5, %r6, %r7};
    ld.global.v4.b32 {%r4, %r5, %r6, %r7}, [%d1 + 16];
    st.shared.v4.b32 [%r1 + 2048], {%r4, %r5, %r6, %r7}; // second half
    setp.lt.u32 %p1, %t, 8; mad.wide.u32 %d1, %t, 32, %b;
    @%p1 ld.global.v2.b64 {%d4, %d5}, [%d1]; @%p1 st.shared.v2.b64 [%r1 + 4096], {%d4, %d5};
    @%p1 ld.global.v2.b64 {%d4, %d5}, [%d1 + 16]; @%p1 st.shared.v2.b64 [%r1 + 4224], {%d4, %d5};
    fence.proxy.async.shared::cta; // proxy
    bar.sync 0; // filled
"""
STEP = "add.u32 %r3, %r3, 1; ld.param.u32 %r2, [steps]; setp.lt.u32 %p3, %r3, %r2; @%p3 bra AGAIN;"

BLACKWELL = kernel(
    f"""
    setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p2, %w, 0; @%p0 mbarrier.init.shared.b64 [%s + 4352], 1;
    @%p2 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%s + 4360], 32;
    @%p2 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;
    mov.u32 %r3, 0;
AGAIN:
    {FILL}
    ld.shared.u32 %r8, [%s + 4360];
    tcgen05.fence::after_thread_sync; // after barrier
    @%p0 tcgen05.mma.cta_group::1.kind::f16 [%r8], 0x400800800040, 0x400800080140, 0x8020010, 0;
    @%p0 tcgen05.mma.cta_group::1.kind::f16 [%r8], 0x400800800040, 0x400800080140, 0x8020010, 1, 1;
    @%p0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%s + 4352]; // commit
    and.b32 %r9, %r3, 1;
    {wait("%s + 4352", "%r9")} // product
    tcgen05.fence::after_thread_sync; // after wait
    mad.lo.u32 %r9, %w, 32 << 16, %r8;
    tcgen05.ld.sync.aligned.32x32b.x8.b32 {{%r10, %r11, %r12, %r13, %r14, %r15, %r16, %r17}}, [%r9];
    tcgen05.wait::ld.sync.aligned; // loaded
    tcgen05.fence::before_thread_sync; // before
    {STEP}
    mad.wide.u32 %d0, %t, 32, %data;
    st.global.v8.b32 [%d0], {{%r10, %r11, %r12, %r13, %r14, %r15, %r16, %r17}};
    bar.sync 0; // done
    @%p0 mbarrier.inval.shared.b64 [%s + 4352];
    @%p2 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r8, 32; // dealloc
    """,
    PARAMS,
)

WGMMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r10, %r11, %r12, %r13}, 0x800800040, 0x800080140"
HOPPER = kernel(
    f"""
    mov.u32 %r3, 0;
AGAIN:
    {FILL}
    wgmma.fence.sync.aligned; // fence
    {WGMMA}, 0, 1, 1, 0, 0;
    /* between */
    {WGMMA}, 1, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned; // commit
    wgmma.wait_group.sync.aligned 0; // wait
    {STEP}
    bfe.u32 %r4, %t, 2, 3; mad.lo.u32 %r4, %w, 16, %r4; and.b32 %r5, %t, 3; mad.lo.u32 %r4, %r4, 4, %r5;
    mad.wide.u32 %d0, %r4, 8, %data;
    st.global.v2.b32 [%d0], {{%r10, %r11}}; st.global.v2.b32 [%d0 + 256], {{%r12, %r13}};
    """,
    PARAMS,
    "sm_90a",
)

A, B = (np.random.default_rng(rows).integers(-4, 5, (rows, 16)).astype(np.float16) for rows in (128, 8))
PRODUCT = A.astype(np.float32) @ B.T


def gemm(ptx, steps=2, seed=0):
    d = np.zeros((128, 8), np.float32)
    arguments = [A.copy(), B.copy(), d, np.uint32(steps)]
    return d, sim.launch(ptx, arguments, block=128, shared_bytes=4376, seed=seed).notes


@pytest.mark.parametrize("seed", SEEDS)
def test_tcgen05_multiplies_scales_the_old_sum_and_leaves_no_note(seed):
    d, notes = gemm(BLACKWELL, seed=seed)
    assert (d == 1.5 * PRODUCT).all()
    assert notes == []


@pytest.mark.parametrize("seed", SEEDS)
def test_chained_wgmmas_accumulate_and_leave_no_note(seed):
    d, notes = gemm(HOPPER, seed=seed)
    assert (d[:64] == 2 * PRODUCT[:64]).all()
    assert notes == []


def copied_early(before_wait):
    """HOPPER, with %r20 stored in place of %r11."""
    return edited(edited(HOPPER, "// commit", before_wait), "{%r10, %r11}; st", "{%r10, %r20}; st")


@pytest.mark.parametrize("copies", ["mov.b32 %r20, %r11;", "mov.b32 %r21, %r11; mov.b32 %r20, %r21;"])
def test_a_sum_that_is_copied_before_the_wait_and_used_after_it_is_right_and_a_note(copies):
    d, notes = gemm(copied_early(copies), steps=1)
    assert (d[:64] == 2 * PRODUCT[:64]).all()
    assert [note.code for note in notes] == ["wgmma-wait"]


def test_a_lane_mask_keeps_those_rows_from_being_written():
    d, _ = gemm(edited(BLACKWELL, "0x8020010, 1, 1", "0x8020010, {0, 0xFFFF, 0, 0}, 1"))
    assert (d == PRODUCT * np.where(np.arange(128) // 16 == 2, 1, 2)[:, None]).all()


def test_a_b300_reduces_the_columns_that_it_loads():
    ptx = edited(edited(BLACKWELL, "sm_100a", "sm_103a"), "}, [%r9];", "}, %r18, [%r9]; mov.b32 %r10, %r18;")
    d, _ = gemm(edited(ptx, "ld.sync.aligned.32x32b.x8.b32", "ld.red.sync.aligned.32x32b.x8.max.abs.f32"))
    assert (d[:, 0] == 1.5 * abs(PRODUCT).max(axis=1)).all()


@pytest.mark.parametrize("tag", ["after barrier", "after wait", "before"])
def test_a_missing_tcgen05_fence_is_a_note(tag):
    assert {note.code for note in gemm(without(BLACKWELL, tag))[1]} == {"tcgen05-fence"}


OTHER = "%s + 4368"
COMMIT_OTHER = f"@%p0 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [{OTHER}];"


def with_another_barrier(ptx, waits=False):
    ptx = edited(ptx, "mov.u32 %r3, 0;", f"mov.u32 %r3, 0; @%p0 mbarrier.init.shared.b64 [{OTHER}], 1;")
    ending = f"{wait(OTHER, 0) * waits} bar.sync 0; @%p0 mbarrier.inval.shared.b64 [{OTHER}];"
    return edited(ptx, "bar.sync 0; // done", ending)


@pytest.mark.parametrize("waits", [False, True])
def test_a_wait_for_a_later_commit_does_not_show_that_an_earlier_one_has_arrived(waits):
    ptx = edited(BLACKWELL, "@%p0 tcgen05.commit", f"{COMMIT_OTHER} @%p0 tcgen05.commit")
    notes = gemm(with_another_barrier(ptx, waits), steps=1)[1]
    assert [note.code for note in notes] == ([] if waits else ["commit-wait"])


def test_a_later_commit_that_nothing_waits_for_is_a_note_if_its_mmas_are_over_and_else_a_race():
    ptx = with_another_barrier(edited(BLACKWELL, "// commit", COMMIT_OTHER))
    ptx = edited(ptx, "@%p2 tcgen05.dealloc", "bar.sync 0; @%p2 tcgen05.dealloc")
    assert {note.code for seed in range(12) for note in gemm(ptx, 1, seed)[1]} == {"commit-wait"}
    mma = "@%p0 tcgen05.mma.cta_group::1.kind::f16 [%r8 + 8], 0x400800800040, 0x400800080140, 0x8020010, 0;"
    assert fault(gemm, edited(ptx, COMMIT_OTHER, mma + COMMIT_OTHER), steps=1).kind == "race"


def test_a_load_from_freed_columns_is_a_race_if_the_dealloc_overtook_it_and_else_out_of_bounds():
    load = "@!%p2 tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r10}, [%r9];"
    late = fault(gemm, edited(BLACKWELL, "// dealloc", f"bar.sync 0; {load}"))
    assert late.kind == "bounds"
    overtaken = fault(gemm, edited(BLACKWELL, "// dealloc", load + " tcgen05.wait::ld.sync.aligned;"))
    assert overtaken.kind == "race" and "tcgen05.dealloc" in overtaken.message


def test_a_load_of_whole_words_may_start_at_any_column():
    one_column = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r10}, [%r9 + 3]; tcgen05.wait::ld"
    assert (gemm(edited(BLACKWELL, "tcgen05.wait::ld", one_column))[0][:, 0] == 1.5 * PRODUCT[:, 3]).all()


def test_lanes_from_128_in_the_second_cta_of_a_pair_are_its_own_and_a_note():
    offset = "mov.u32 %r20, %cluster_ctarank; mad.lo.u32 %r9, %r20, 128 << 16, %r9;"
    ptx = edited(BLACKWELL, "tcgen05.ld.", f"{offset} tcgen05.ld.")
    ptx = edited(ptx, "%t, 32, %data;", "%t, 32, %data; mad.wide.u32 %d0, %r20, 4096, %d0;")
    d = np.zeros((2, 128, 8), np.float32)
    report = sim.launch(ptx, [A, B, d, np.uint32(1)], grid=2, cluster=2, shared_bytes=4376)
    assert (d == 1.5 * PRODUCT).all()
    assert [note.code for note in report.notes] == ["pair-lanes"]


BROKEN = {
    "no proxy fence": (without(BLACKWELL, "proxy"), "race", "fence.proxy.async"),
    "no commit": (without(BLACKWELL, "commit"), "deadlock", "lacks 1 of its 1 arrivals"),
    "another thread's commit": (
        edited(BLACKWELL, "@%p0 tcgen05.commit", "setp.eq.u32 %p4, %t, 1; @%p4 tcgen05.commit"),
        "race",
        "by the same thread",
    ),
    "no wait::ld": (without(BLACKWELL, "loaded"), "race", "tcgen05.wait::ld"),
    "no dealloc": (without(BLACKWELL, "dealloc"), "leak", "32 columns"),
    "half of A": (without(BLACKWELL, "second half"), "uninitialized", "smem+0x800"),
    "stale sums": (edited(BLACKWELL, "0x8020010, 0;", "0x8020010, 1;"), "uninitialized", "accumulator"),
    "another warp's lanes": (edited(BLACKWELL, "%w, 32 << 16", "1, 32 << 16"), "illegal", "can reach only"),
    "past the allocation": (edited(BLACKWELL, "}, [%r9]", "}, [%r9 + 28]"), "bounds", "allocated"),
    "D off 4 columns": (edited(BLACKWELL, "f16 [%r8]", "f16 [%r8 + 2]"), "bounds", "not on 4 columns"),
    "A off 4 columns": (edited(BLACKWELL, "0x400800800040", "[%r8 + 10]"), "bounds", "not on 4 columns"),
    "a copy off 4 columns": (
        edited(
            BLACKWELL, "// after barrier", "@%p0 tcgen05.cp.cta_group::1.128x128b [%r8 + 9], 0x400800800040;"
        ),
        "bounds",
        "the tcgen05.cp is misaligned",
    ),
    "halves at an odd column": (
        edited(BLACKWELL, "// loaded", "tcgen05.st.sync.aligned.32x32b.x1.unpack::16b.b32 [%r9 + 9], {%t};"),
        "bounds",
        "not on 2 columns",
    ),
    "halves at an odd offset": (
        edited(BLACKWELL, "// loaded", "tcgen05.st.sync.aligned.16x32bx2.x1.unpack::16b.b32 [%r9], 1, {%t};"),
        "bounds",
        "not on 2 columns",
    ),
    "lanes from 128 alone": (
        edited(BLACKWELL, "}, [%r9]", "}, [%r9 + (128 << 16)]"),
        "illegal",
        "reach only",
    ),
    "M of 96": (edited(BLACKWELL, "0x8020010", "0x6020010"), "illegal", "M is 96"),
    "reserved bit": (edited(BLACKWELL, "0x8020010", "0x8020050"), "illegal", "reserved"),
    "no such swizzle": (edited(BLACKWELL, "0x400800800040", "0x6000400800800040"), "illegal", "swizzle"),
    "descriptor out of range": (
        edited(BLACKWELL, "0x400800800040", "0x480000800040"),
        "bounds",
        "descriptor of A",
    ),
    "a pair alone": (edited(BLACKWELL, "cta_group::1", "cta_group::2"), "illegal", "needs pairs"),
    "two cta_groups": (edited(BLACKWELL, "mma.cta_group::1", "mma.cta_group::2"), "illegal", "one cta_group"),
    "odd allocation": (edited(BLACKWELL, "4360], 32", "4360], 48"), "illegal", "not 48"),
    "tcgen05 on Hopper": (edited(BLACKWELL, "sm_100a", "sm_90a"), "illegal", "does not exist on sm_90a"),
    "wgmma on Blackwell": (edited(HOPPER, "sm_90a", "sm_100a"), "illegal", "does not exist on sm_100a"),
    "no wgmma.fence": (without(HOPPER, "fence"), "race", "wgmma.fence"),
    "no wgmma commit": (without(HOPPER, "commit"), "race", "wgmma"),
    "no wgmma wait": (without(HOPPER, "wait"), "race", "wgmma"),
    "no proxy fence for wgmma": (without(HOPPER, "proxy"), "race", "fence.proxy.async"),
    "read under a wgmma": (edited(HOPPER, "/* between */", "mov.b32 %r20, %r11;"), "race", "under a wgmma"),
    "sum under a wgmma": (copied_early("add.f32 %r20, %r11, %r11;"), "race", "under a wgmma"),
    "guarded copy": (copied_early("@%p1 mov.b32 %r20, %r11;"), "race", "under a wgmma"),
    "copy into a sum": (copied_early("mov.b32 %r20, 0; mov.b32 %r10, %r11;"), "race", "under a wgmma"),
    "copy used early": (copied_early("mov.b32 %r20, %r11; neg.f32 %r21, %r20;"), "race", "under a wgmma"),
    "copy is no wait": (
        edited(without(copied_early("mov.b32 %r20, %r11;"), "wait"), STEP, ""),
        "race",
        "under a wgmma",
    ),
    "write under a wgmma": (edited(HOPPER, "/* between */", "mov.b32 %r11, 0;"), "race", "under a wgmma"),
    "write after the fence": (edited(HOPPER, "// fence", "add.f32 %r10, %r4, %r4;"), "race", "wgmma.fence"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_hand_over_or_descriptor_is_reported(name):
    ptx, kind, words = BROKEN[name]
    found = fault(gemm, ptx)
    assert found.kind == kind
    assert words in found.message


@pytest.mark.parametrize(
    "ptx",
    [without(BLACKWELL, "product"), without(BLACKWELL, "done"), without(HOPPER, "filled")],
    ids=["product", "done", "filled"],
)
def test_a_missing_wait_is_found_whichever_side_runs_first(ptx):
    for seed in range(8):
        with pytest.raises(sim.Fault) as caught:
            gemm(ptx, seed=seed)
        assert caught.value.kind == "race"
