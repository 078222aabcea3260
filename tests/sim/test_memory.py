"""Bounds, aliases, and happens-before between warps, CTAs and clusters."""

import numpy as np
import pytest

from bwgen import sim
from tests.sim.kernels import SEEDS, STORE_R0, edited, fault, kernel, line_of, run, wait, without

COPY = kernel(
    """mad.wide.u32 %d1, %t, 4, %source; ld.global.u32 %r0, [%d1];""" + STORE_R0,
    ".param .u64 source, .param .u64 data",
)


def test_a_view_is_a_pointer_into_its_buffer_and_is_bounded_by_its_own_extent():
    buffer = np.arange(100, dtype=np.uint32)
    sim.launch(COPY, [buffer[1:33], buffer[50:82]], block=32)
    assert buffer[49:83].tolist() == [49, *range(1, 33), 82]

    found = fault(sim.launch, COPY, [buffer[1:32], buffer[50:82]], block=32)
    assert found.kind == "bounds"
    assert "byte 124 of `source`" in found.message


def test_views_that_overlap_race_with_each_other():
    buffer = np.zeros(100, np.uint32)
    assert fault(sim.launch, COPY, [buffer[1:65], buffer[:64]], block=64).kind == "race"


@pytest.mark.parametrize(
    ("body", "data", "kind"),
    [
        ("ld.global.u32 %r0, [%data];", np.zeros(0, np.uint32), "bounds"),
        ("ld.global.u32 %r0, [%data + -4];", np.zeros(8, np.uint32), "bounds"),
        ("ld.global.v2.u32 {%r0, %r1}, [%data];", np.zeros(8, np.uint32)[1:], "bounds"),
        ("ld.global.u32 %r0, [0];", None, "bounds"),
        ("st.shared.u32 [%s + 1024], 0;", None, "bounds"),
        ("mad.lo.u32 %r0, %t, 2, %s; st.shared.u32 [%r0], 0;", None, "bounds"),
        ("mapa.shared::cluster.u32 %r0, %s, 1; st.shared::cluster.u32 [%r0], 0;", None, "bounds"),
        ("st.global.u32 [%data], 0;", np.frombuffer(bytes(4), np.uint32), "illegal"),
        ("ld.global.u32 %r0, [%data]; griddepcontrol.wait;", None, "race"),
    ],
)
def test_a_stray_misaligned_or_early_access_is_a_fault(body, data, kind):
    assert fault(run, body, data).kind == kind


def test_a_narrow_signed_load_extends_its_sign():
    assert run(f"ld.global.s8 %r0, [%data]; {STORE_R0}", np.full(32, 0x80, np.uint32))[0] == 0xFFFFFF80


EXCHANGE = f"""
    add.u32 %r1, %s, %t; st.shared.u8 [%r1], %t;
    bar.sync 0; // between
    xor.b32 %r2, %r1, 32; ld.shared.u8 %r0, [%r2]; {STORE_R0}"""


def test_warps_that_exchange_bytes_race_without_a_barrier_and_both_lines_are_named():
    assert (run(EXCHANGE, block=64) == np.arange(64) ^ 32).all()

    hasty = edited(without(EXCHANGE, "between"), STORE_R0)
    found = fault(run, hasty, block=64)
    assert found.kind == "race"
    assert set(found.lines) == {line_of(kernel(hasty), text) for text in ("st.shared", "ld.shared")}
    assert "seed=3" in found.message


def test_neighbouring_bytes_of_two_warps_do_not_race():
    body = "and.b32 %r1, %t, 31; mad.lo.u32 %r1, %r1, 2, %w; add.u32 %r1, %r1, %s; st.shared.u8 [%r1], 1;"
    assert (run(f"{body} bar.sync 0; ld.shared.u32 %r0, [%s]; {STORE_R0}", block=64) == 0x01010101).all()


def test_an_overwrite_races_with_every_reader_and_not_only_the_last():
    body = """
        setp.eq.u32 %p0, %w, 0; @%p0 st.shared.u32 [%s], 1; bar.sync 0;
        ld.shared.u32 %r0, [%s]; setp.lt.u32 %p1, %w, 3; @%p1 bar.sync 1, 96; @%p0 st.shared.u32 [%s], 2;"""
    run(body, block=96)
    assert "warp 3" in fault(run, body, block=128).message


def test_two_stores_of_one_value_are_a_note_and_of_two_values_a_race():
    report = sim.launch(kernel("st.global.u32 [%data], 7;"), [np.zeros(1, np.uint32)], block=64)
    assert [note.code for note in report.notes] == ["same-value"]
    assert fault(run, "st.global.u32 [%data], %w;", block=64).kind == "race"


def test_atomics_of_many_ctas_neither_race_nor_lose_updates():
    body = """
        atom.global.add.u32 %r0, [%data], 1; red.global.max.u32 [%data + 4], %r0;
        red.global.add.f32 [%data + 8], 0f3F000000; atom.global.inc.u32 %r1, [%data + 12], 9;"""
    data = run(body, np.zeros(4, np.uint32), block=64, grid=3)
    assert data.tolist() == [192, 191, np.float32(96).view(np.uint32), 2]


# Each CTA waits for the one after it, so all must be resident, and adds to the sum that it left.
CHAIN = """
    mov.u32 %r1, %ctaid.x; mov.u32 %r2, %nctaid.x; sub.u32 %r2, %r2, %r1; setp.eq.u32 %p0, %t, 0;
    @!%p0 bra READY;
    SPIN: nanosleep.u32 20; ld.acquire.gpu.global.u32 %r3, [%data]; add.u32 %r3, %r3, 1;
    setp.ne.u32 %p1, %r3, %r2; @%p1 bra SPIN;
    READY: bar.sync 0;
    mad.wide.u32 %d0, %t, 4, %data; ld.global.u32 %r0, [%d0 + 4]; add.u32 %r0, %r0, %t;
    st.global.u32 [%d0 + 4], %r0;
    bar.sync 0; // gather
    @%p0 red.release.gpu.global.add.u32 [%data], 1;"""
FENCED_CHAIN = edited(
    edited(
        CHAIN, "ld.acquire.gpu.global.u32 %r3, [%data];", "ld.volatile.global.u32 %r3, [%data]; membar.gl;"
    ),
    "@%p0 red.release",
    "fence.acq_rel.gpu; @%p0 red.relaxed",
)


def chain(body, **launch):
    return run(body, np.zeros(65, np.uint32), block=64, grid=6, **launch)


@pytest.mark.parametrize("body", [CHAIN, FENCED_CHAIN], ids=["acquire", "fence"])
def test_a_release_and_an_acquire_order_ctas_of_different_clusters(body):
    for seed in SEEDS:
        assert chain(body, seed=seed).tolist() == [6, *range(0, 6 * 64, 6)]


@pytest.mark.parametrize(
    "body",
    [
        edited(CHAIN, "ld.acquire", "ld.relaxed"),
        edited(CHAIN, "red.release", "red.relaxed"),
        edited(CHAIN, "red.release.gpu", "red.release.cta"),
        edited(CHAIN, "ld.acquire.gpu", "ld"),
        without(CHAIN, "gather"),
        edited(FENCED_CHAIN, "membar.gl;"),
        edited(FENCED_CHAIN, "fence.acq_rel.gpu", "fence.acq_rel.cluster"),
    ],
    ids=["no acquire", "no release", "narrow scope", "weak flag", "no barrier", "no fence", "narrow fence"],
)
def test_a_flag_that_does_not_order_its_data_is_a_race(body):
    assert fault(chain, body).kind == "race"


def test_a_spin_on_a_cluster_that_cannot_become_resident_is_a_deadlock():
    found = fault(chain, CHAIN, resident_clusters=5)
    assert found.kind == "deadlock"
    assert "spins on byte 0 of `data`, which stays at 0" in found.message
    assert "1 CTAs have not started" in found.message


def test_a_spin_that_tells_its_cta_through_shared_memory_is_a_deadlock_too(monkeypatch):
    monkeypatch.setattr("bwgen.sim.scheduler.MAX_POLLS", 50)
    body = """
        setp.eq.u32 %p0, %t, 0;
        SPIN: @%p0 atom.acquire.global.cas.b32 %r0, [%data], 1, 2; @%p0 st.shared.u32 [%s], %r0; bar.sync 0;
        ld.shared.u32 %r1, [%s]; bar.sync 0; setp.eq.u32 %p1, %r1, 0; @%p1 bra SPIN;"""
    assert run(body, np.ones(1, np.uint32), block=64)[0] == 2
    assert fault(run, body, block=64).kind == "deadlock"


def test_a_cta_finds_its_shared_memory_unwritten_whatever_ran_before_it():
    body = f"""
        mov.u32 %r1, %ctaid.x; setp.eq.u32 %p0, %r1, 0; @%p0 st.shared.u32 [%s], 1; @%p0 ret;
        ld.shared.u32 %r0, [%s]; {STORE_R0}"""
    assert fault(run, body, grid=2, resident_clusters=1).kind == "uninitialized"


def test_a_poll_that_gives_up_is_no_deadlock():
    body = """
        mov.u32 %r0, 0; SPIN: ld.volatile.global.u32 %r1, [%data + 124]; add.u32 %r0, %r0, 1;
        setp.lt.u32 %p0, %r0, 100; @%p0 bra SPIN;"""
    assert run(body + STORE_R0)[0] == 100


REMOTE = f"""
    mov.u32 %r1, %cluster_ctarank; xor.b32 %r2, %r1, 1; mad.lo.u32 %r3, %t, 4, %s; st.shared.u32 [%r3], %r1;
    barrier.cluster.arrive; barrier.cluster.wait; // start
    mapa.shared::cluster.u32 %r4, %r3, %r2; ld.shared::cluster.u32 %r0, [%r4];
    barrier.cluster.arrive.relaxed; barrier.cluster.wait; // end
    setp.eq.u32 %p0, %r1, 1; @%p0 ret; {STORE_R0}"""


def test_a_cta_reads_its_peers_shared_memory_between_two_cluster_barriers():
    assert (run(REMOTE, grid=2, cluster=2) == 1).all()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (without(REMOTE, "start"), "need not have started"),
        (without(REMOTE, "end"), "exit"),
        (edited(REMOTE, "cluster.arrive;", "cluster.arrive.relaxed;"), "only relaxed synchronisation"),
    ],
    ids=["start", "end", "relaxed"],
)
def test_a_peer_must_have_started_published_and_stayed(body, words):
    found = fault(run, body, grid=2, cluster=2)
    assert found.kind == "race"
    assert words in found.message


SEND = f"""
    mov.u32 %r1, %cluster_ctarank; xor.b32 %r2, %r1, 1; setp.eq.u32 %p0, %t, 0;
    @%p0 mbarrier.init.shared.b64 [%s], 1; barrier.cluster.arrive; barrier.cluster.wait;
    @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s], 128;
    mapa.shared::cluster.u32 %r3, %s, %r2; mad.lo.u32 %r4, %t, 4, %r3;
    st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r4 + 128], %t, [%r3];
    {wait("%s", 0)} // landed
    mad.lo.u32 %r5, %t, 4, %s; ld.shared.u32 %r0, [%r5 + 128]; setp.eq.u32 %p1, %r1, 1; @%p1 ret;
    {STORE_R0}"""


def test_an_asynchronous_store_is_ordered_by_the_barrier_that_counts_its_bytes():
    assert (run(SEND, grid=2, cluster=2) == np.arange(32)).all()
    assert fault(run, edited(without(SEND, "landed"), STORE_R0), grid=2, cluster=2).kind == "race"


STAGED = f"""
    mad.lo.u32 %r1, %t, 4, %s; mad.wide.u32 %d1, %t, 4, %data; min.u32 %r2, %t, 4;
    cp.async.ca.shared.global [%r1], [%d1], 4, %r2; cp.async.commit_group;
    cp.async.wait_group 0;
    ld.shared.u32 %r0, [%r1]; {STORE_R0}"""


def test_cp_async_fills_with_zeros_past_its_source_size_and_must_be_waited_for():
    assert run(STAGED, np.full(32, -1).astype(np.uint32))[:5].tolist() == [
        0,
        0xFF,
        0xFFFF,
        0xFFFFFF,
        0xFFFFFFFF,
    ]
    assert fault(run, edited(STAGED, "wait_group 0", "wait_group 1")).kind == "race"


def test_stmatrix_and_a_transposed_ldmatrix_transpose_a_matrix():
    body = """
        mad.wide.u32 %d1, %t, 4, %data; ld.global.u32 %r1, [%d1]; mad.lo.u32 %r2, %t, 16, %s;
        stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r2], {%r1};
        ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r0}, [%r2];"""
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    assert (run(body + STORE_R0, matrix.copy()) == matrix.T).all()


def test_forgetting_old_histories_loses_no_race(monkeypatch):
    monkeypatch.setattr("bwgen.sim.shadow.SPARE_HISTORIES", 4)
    body = """
        setp.eq.u32 %p0, %w, 0; @%p0 st.shared.u8 [%s + 512], 1; mad.lo.u32 %r1, %t, 4, %s; mov.u32 %r2, 0;
        L: st.shared.u32 [%r1], %r2; add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, 200; @%p1 bra L;
        @!%p0 ld.shared.u8 %r0, [%s + 512];"""
    assert "smem+0x200" in fault(run, body, block=64).message
