"""mbarriers, TMA and cluster launch control."""

import io

import numpy as np
import pytest

from bwgen import sim
from tests.sim.kernels import SEEDS, edited, fault, kernel, line_of, run, wait, without

# Warp 0 copies five rows through a ring of two stages, and warp 1 adds them up.
RING = kernel(
    f"""
    // shared 0x0..0x100 rows
    // shared 0x100..0x110 rows.full
    // shared 0x110..0x120 rows.empty
    elect.sync _|%p0, -1; setp.lt.u32 %p1, %t, 2; mad.lo.u32 %r1, %t, 8, %s;
    @%p1 mbarrier.init.shared.b64 [%r1 + 0x100], 1;
    @%p1 mbarrier.init.shared.b64 [%r1 + 0x110], 32;
    bar.sync 0; // initialised
    mov.u32 %r2, 0; mov.u32 %r0, 0; setp.eq.u32 %p2, %w, 1;
NEXT:
    and.b32 %r3, %r2, 1; mad.lo.u32 %r4, %r3, 8, %s; mad.lo.u32 %r5, %r3, 128, %s; bfe.u32 %r6, %r2, 1, 1;
    @%p2 bra CONSUME;
PRODUCE:
    @!%p0 bra STEP; xor.b32 %r6, %r6, 1; mad.wide.u32 %d1, %r2, 128, %data;
    {wait("%r4 + 0x110", "%r6")} // empty
    mbarrier.arrive.expect_tx.shared.b64 _, [%r4 + 0x100], 128;
    cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%r5], [%d1], 128, [%r4 + 0x100];
    bra STEP;
CONSUME:
    {wait("%r4 + 0x100", "%r6")} // full
    mad.lo.u32 %r7, %t, 4, %r5; ld.shared.u32 %r8, [%r7 - 128]; add.u32 %r0, %r0, %r8;
    fence.proxy.async.shared::cta; // fence
    mbarrier.arrive.shared.b64 _, [%r4 + 0x110]; // release
STEP:
    add.u32 %r2, %r2, 1; setp.lt.u32 %p3, %r2, 5; @%p3 bra NEXT;
    mad.wide.u32 %d0, %t, 4, %data; @%p2 st.global.u32 [%d0 + 512], %r0;
    bar.sync 0;
    @%p1 mbarrier.inval.shared.b64 [%r1 + 0x100]; @%p1 mbarrier.inval.shared.b64 [%r1 + 0x110]; // inval
    """
)


def ring(ptx, **launch):
    rows = np.arange(192, dtype=np.uint32).reshape(6, 32)
    report = sim.launch(ptx, [rows], block=64, shared_bytes=0x120, **launch)
    assert (rows[5] == rows[:5].sum(axis=0)).all()
    return report


def test_a_correct_ring_has_no_fault_and_no_note_in_any_order():
    assert [ring(RING, seed=seed).notes for seed in range(12)] == [[]] * 12


def test_one_lane_that_arrives_for_its_warp_needs_a_warp_barrier_first():
    ptx = edited(edited(RING, "0x110], 32", "0x110], 1"), "// fence", "\nbar.warp.sync -1; // together")
    ptx = edited(ptx, "mbarrier.arrive.shared", "@%p0 mbarrier.arrive.shared")
    assert ring(ptx).notes == []
    notes = ring(without(ptx, "together")).notes
    assert [note.code for note in notes] == ["warp-sync"] * 2  # for the idle lanes' wait, and for their loads


@pytest.mark.parametrize(
    "body",
    [
        "st.shared.u32 [%r1], %t; bar.warp.sync -1; xor.b32 %r1, %r1, 4; ld.shared.u32 %r0, [%r1];",
        "st.shared.u32 [%r1], %t; fence.proxy.async; bar.warp.sync -1; {store} {drain}",
        "st.shared.u32 [%r1], %t; fence.proxy.async; bar.sync 0; {store} {drain} bar.warp.sync -1;"
        "st.shared.u32 [%r1], 0; ld.shared.u32 %r0, [%r1];",
    ],
    ids=["exchange", "one lane stores", "one lane waits"],
)
def test_lanes_that_rely_on_each_other_without_a_warp_barrier_get_a_note(body):
    body = "elect.sync _|%p0, -1; mad.lo.u32 %r1, %t, 4, %s;" + body.format(
        store="@%p0 cp.async.bulk.global.shared::cta.bulk_group [%data], [%s], 128;",
        drain="cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;",
    )
    for text, codes in [(body, []), (edited(body, "bar.warp.sync -1;"), ["warp-sync"])]:
        report = sim.launch(kernel(text), [np.zeros(32, np.uint32)], block=32, shared_bytes=128)
        assert [note.code for note in report.notes] == codes


@pytest.mark.parametrize(("tag", "code"), [("fence", "proxy-fence"), ("inval", "mbarrier-inval")])
def test_what_real_kernels_leave_out_is_a_note(tag, code):
    assert [note.code for note in ring(without(RING, tag)).notes] == [code]


@pytest.mark.parametrize(
    ("ptx", "kinds"),
    [
        (without(RING, "initialised"), {"race"}),
        (without(RING, "full"), {"race"}),
        (without(RING, "empty"), {"race"}),
        (edited(RING, "xor.b32 %r6, %r6, 1;"), {"deadlock"}),
        (edited(RING, "0x110], 32", "0x110], 16"), {"illegal"}),
        (edited(RING, "0x100], 128;", "0x100], 0;"), {"race", "deadlock"}),
        (edited(RING, "[%r5], [%d1], 128", "[%r5], [%d1], 120"), {"illegal"}),
        (edited(RING, "// initialised", "st.shared.u32 [%s + 0x100], 0;"), {"illegal"}),
    ],
    ids=["init", "full", "empty", "parity", "count", "no bytes", "size", "overwritten"],
)
def test_a_broken_ring_is_reported_under_every_seed(ptx, kinds):
    for seed in SEEDS:
        with pytest.raises(sim.Fault) as caught:
            ring(ptx, seed=seed)
        assert caught.value.kind in kinds


@pytest.mark.parametrize(
    ("ptx", "words"),
    [
        (
            edited(RING, "0x100], 128;", "0x100], 144;"),
            ["rows.full[0]", "lacks 16 of the 144 bytes", "CONSUME"],
        ),
        (edited(RING, "0x100], 128;", "0x100], 112;"), ["16 bytes more than the 112"]),
        (
            edited(RING, "0x110], 32", "0x110], 33"),
            ["phase 0", "rows.empty[0]", "lacks 1 of its 33 arrivals"],
        ),
        (without(RING, "release"), ["lane 0 of warp 0 of CTA 0, under PRODUCE", "lacks 32 of its 32"]),
    ],
    ids=["too few bytes", "too many bytes", "too few arrivals", "no arrivals"],
)
def test_a_deadlock_says_who_waits_on_what_and_how_much_is_missing(ptx, words):
    found = fault(ring, ptx)
    assert found.kind == "deadlock"
    assert [word for word in words if word not in found.message] == []
    assert line_of(ptx, "// full") in found.lines


@pytest.mark.parametrize(
    "repeat", ["@!p bra L;", "not.pred p, p; @p bra L;", "@p bra M; nanosleep.u32 9; bra L; M:"]
)
def test_a_waiter_that_nothing_waits_for_can_be_lapped_even_if_it_was_not(repeat):
    body = f"""
        setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s], 1; bar.sync 0;
        @%p0 mbarrier.arrive.shared.b64 _, [%s];
        {edited(wait("%s", 0), "@!p bra L;", repeat)}
        bar.sync 0; // seen
        @%p0 mbarrier.arrive.shared.b64 _, [%s];"""
    run(body, block=64)
    for seed in range(8):
        with pytest.raises(sim.Fault, match="lapped"):
            run(without(body, "seen"), block=64, seed=seed)


def test_two_lanes_of_one_warp_can_wait_for_each_other():
    body = f"""
        setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p1, %t, 1; @%p0 mbarrier.init.shared.b64 [%s], 1;
        bar.warp.sync -1;
        @!%p0 bra OTHERS; {wait("%s", 0)} st.global.u32 [%data], 5; ret;
        OTHERS: @%p1 mbarrier.arrive.shared.b64 _, [%s];"""
    assert run(body)[0] == 5


def test_what_idle_lanes_could_learn_by_running_ahead_does_not_order_their_warps_earlier_work():
    body = f"""
        setp.lt.u32 %p0, %t, 3; mad.lo.u32 %r1, %t, 8, %s; @%p0 mbarrier.init.shared.b64 [%r1], 1; bar.sync 0;
        elect.sync _|%p0, -1; setp.eq.u32 %p1, %w, 1; setp.eq.u32 %p2, %w, 2;
        @%p1 bra WRITER; @%p2 bra SIGNALLER;
        @!%p0 bra JOIN; {wait("%s", 0)} ld.shared.u32 %r0, [%s + 64];
        JOIN: {wait("%s + 8", 0)} ret;
        WRITER: @!%p0 ret; st.shared.u32 [%s + 64], 1; mbarrier.arrive.shared.b64 _, [%s + 8];
        mbarrier.arrive.relaxed.cta.shared.b64 _, [%s + 16]; ret;
        SIGNALLER: {wait("%s + 16", 0)} @%p0 mbarrier.arrive.shared.b64 _, [%s];"""
    assert fault(run, body, block=96).kind == "race"


def test_a_trace_lists_each_warps_waits_and_copies_in_order():
    events = ring(RING, trace=True).events
    waits = [
        (event.name, event.phase) for event in events[0, 1] if event.kind == "wait" and "rows" in event.name
    ]
    assert waits == [(f"rows.full[{step % 2}]", step // 2) for step in range(5)]
    assert [event.label for event in events[0, 0] if event.kind == "copy"] == ["PRODUCE"] * 5


def test_a_seed_repeats_its_order_and_other_seeds_give_others():
    orders = [str(ring(RING, trace=True, seed=seed).events) for seed in (0, 0, 1, 2, 3)]
    assert orders[0] == orders[1]
    assert len(set(orders)) > 2


TILE = """
    elect.sync _|%p0, -1; @!%p0 ret; mbarrier.init.shared.b64 [%s + 2048], 1;
    mbarrier.arrive.expect_tx.shared.b64 _, [%s + 2048], {size};
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [%s], [%source, {{{corner}}}], [%s + 2048];
    {wait}
    {store}.tensor.2d.global.shared::cta{action}.bulk_group [%result, {{0, 0}}], [%s];
    cp.async.bulk.commit_group;
    cp.async.bulk.wait_group.read 0; // drained
    """


def tile_kernel(corner="0, 0", size=1024, action="", after=""):
    store = "cp.reduce.async.bulk" if action else "cp.async.bulk"
    body = TILE.format(size=size, corner=corner, wait=wait("%s + 2048", 0), store=store, action=action)
    return kernel(body + after, ".param .align 64 .b8 source[128], .param .align 64 .b8 result[128]")


def move_tile(ptx, source, result, swizzles=(3, 3), dtype=2, **launch):
    maps = [
        sim.TensorMap(array, dtype, array.shape[::-1], array.strides[:1], [32, 8], swizzle)
        for array, swizzle in zip((source, result), swizzles, strict=True)
    ]
    return sim.launch(ptx, maps, block=32, shared_bytes=2056, **launch)


def numbered(rows=8):
    return np.arange(1, 1 + rows * 32, dtype=np.uint32).reshape(rows, 32)


def test_tma_fills_outside_the_tensor_and_clips_a_store_to_16_bytes():
    source, result = numbered(), np.full((8, 32), 999, np.uint32)
    move_tile(tile_kernel("-4, 3"), source[:, :23], result[:7, :28])
    expected = np.full((8, 32), 999)
    expected[:7, :28] = 0
    expected[:5, 4:27] = source[3:, :23]
    assert (result == expected).all()


def test_the_128_byte_swizzle_moves_each_16_bytes_by_its_row():
    source, result = numbered(), np.zeros((8, 32), np.uint32)
    move_tile(tile_kernel(), source, result, swizzles=(3, 0))
    row, piece = np.indices((8, 8))
    assert (result.reshape(8, 8, 4) == source.reshape(8, 8, 4)[row, piece ^ row]).all()


def test_a_tma_reduction_adds_and_a_tf32_map_rounds_to_nearest_even():
    source, result = numbered(), numbered()
    move_tile(tile_kernel(action=".add"), source, result)
    assert (result == 2 * source).all()

    source[0, :3] = 0x3F801000, 0x3F803000, 0x3F801001
    move_tile(tile_kernel(), source, result, dtype=11)
    assert result[0, :3].tolist() == [0x3F800000, 0x3F804000, 0x3F802000]


def test_the_source_of_a_tma_store_is_busy_until_its_group_is_waited_for():
    assert "bulk-wait" in [
        n.code for n in move_tile(without(tile_kernel(), "drained"), numbered(), numbered()).notes
    ]
    reuse = tile_kernel(after="st.shared.u32 [%s], 0;")
    move_tile(reuse, numbered(), numbered())
    assert fault(move_tile, without(reuse, "drained"), numbered(), numbered()).kind == "race"


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"strides": [120]}, "illegal", "multiples of 16"),
        ({"box": [64, 8]}, "illegal", "more than the swizzle"),
        ({"box": [32, 257]}, "illegal", "1 to 256"),
        ({"array": numbered().ravel()[1:]}, "illegal", "4 bytes past"),
        ({"dims": [32], "strides": [], "box": [32]}, "illegal", "rank 1"),
        ({"array": numbered(7)}, "bounds", "byte 896"),
    ],
)
def test_a_bad_tensor_map_is_a_fault(change, kind, words):
    good = {"array": numbered(), "dtype": 2, "dims": [32, 8], "strides": [128], "box": [32, 8], "swizzle": 3}
    maps = [sim.TensorMap(**good | change), sim.TensorMap(**good)]
    found = fault(sim.launch, tile_kernel(), maps, block=32, shared_bytes=2056)
    assert found.kind == kind
    assert words in found.message


# The map is copied to global memory, pointed at `data`, and used to store 128 bytes.
EDITED_MAP = kernel(
    """
    mad.lo.u32 %r1, %t, 4, %s; mad.wide.u32 %d1, %t, 4, %template; mad.wide.u32 %d2, %t, 4, %scratch;
    ld.u32 %r0, [%d1]; st.global.u32 [%d2], %r0; st.shared.u32 [%r1], %t; fence.proxy.async;
    elect.sync _|%p0, -1; @!%p0 ret;
    tensormap.replace.tile.global_address.global.b1024.b64 [%scratch], %data;
    fence.proxy.tensormap::generic.release.gpu; // release
    fence.proxy.tensormap::generic.acquire.gpu [%scratch], 128; // acquire
    cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%scratch, {0}], [%s];""",
    ".param .align 64 .b8 template[128], .param .u64 scratch, .param .u64 data",
)


def test_a_map_edited_on_the_device_works_after_both_of_its_fences():
    data, template = np.zeros(32, np.uint32), sim.TensorMap(numbered(), 2, [32], [], [32])
    launch = {"args": [template, np.zeros(128, np.uint8), data], "block": 32, "shared_bytes": 128}
    sim.launch(EDITED_MAP, **launch)
    assert (data == np.arange(32)).all()
    assert [fault(sim.launch, without(EDITED_MAP, tag), **launch).kind for tag in ("release", "acquire")] == [
        "race"
    ] * 2


# Each CTA counts a visit to its own index, and to each that its cluster steals.
STEALING = kernel(
    f"""
    .reg .b128 %q; elect.sync _|%p0, -1; @!%p0 ret;
    mov.u32 %r1, %ctaid.x; mov.u32 %r2, %cluster_ctarank; mov.u32 %r3, 0;
    mbarrier.init.shared.b64 [%s + 16], 1;
WORK:
    mad.wide.u32 %d0, %r1, 4, %data; red.global.add.u32 [%d0], 1;
    mbarrier.arrive.expect_tx.shared.b64 _, [%s + 16], 16; fence.proxy.async;
    barrier.cluster.arrive; barrier.cluster.wait; setp.eq.u32 %p1, %r2, 0;
    @%p1 clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes
        .multicast::cluster::all.b128 [%s], [%s + 16];
    {wait("%s + 16", "%r3")} xor.b32 %r3, %r3, 1; ld.shared.b128 %q, [%s];
    clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p2, %q;
    clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r1, %q; add.u32 %r1, %r1, %r2;
    @%p2 bra WORK;"""
)


def steal(ptx, **launch):
    visits = np.zeros(48, np.uint32)
    report = sim.launch(ptx, [visits], grid=48, block=32, shared_bytes=24, cluster=4, **launch)
    assert (visits == 1).all()
    return report


@pytest.mark.parametrize("fallback", [None, 2])
def test_every_cluster_is_launched_or_cancelled_once_with_steals_and_refusals(fallback):
    reports = [steal(STEALING, seed=seed, fallback_cluster=fallback) for seed in SEEDS]
    assert all(report.steals for report in reports)
    assert any(report.refusals for report in reports)
    assert any(report.clusters + report.steals > 12 for report in reports) == bool(fallback)


def test_the_index_in_a_refusal_is_undefined_and_asking_again_is_illegal():
    assert fault(steal, edited(STEALING, "@%p2 bra", "bra")).kind == "uninitialized"
    assert fault(steal, edited(STEALING, "@%p2 bra", "mov.u32 %r1, 0; bra")).kind == "illegal"


def test_a_long_run_shows_a_progress_bar_on_a_terminal_and_nowhere_else(monkeypatch):
    monkeypatch.setattr(sim, "QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    for is_terminal in (True, False):
        screen = io.StringIO()
        screen.isatty = lambda answer=is_terminal: answer
        monkeypatch.setattr("sys.stderr", screen)
        run("", grid=8)
        assert ("Simulating test" in screen.getvalue()) == is_terminal
