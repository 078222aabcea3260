"""What hand-written kernels do beyond the PTX ISA, and GPUs let pass."""

import pytest

from bwgen import sim
from tests.sim.kernels import SEEDS, fault, kernel, wait

MEET = "barrier.cluster.arrive; barrier.cluster.wait;"


def hand_back(arrivals):
    """In each CTA of a pair, warp 1 frees a stage at both CTAs' barriers, and warp 0 then signals it full."""
    return kernel(
        f"""setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p1, %w, 1;
        setp.eq.u32 %p4, %t, 32; setp.eq.u32 %p5, %t, 33; or.pred %p6, %p4, %p5;
        @%p0 mbarrier.init.shared.b64 [%s], 2; @%p0 mbarrier.init.shared.b64 [%s + 8], 32; {MEET}
        and.b32 %r1, %t, 1; mapa.shared::cluster.u32 %r1, %s, %r1; mov.u32 %r2, 0;
    AGAIN:
        @%p1 bra CONSUME;
        {wait("%s", "%r2")}
        mbarrier.arrive.shared.b64 _, [%s + 8]; bra NEXT;
    CONSUME:
        bar.warp.sync -1;
        {" ".join(f"@{lanes} mbarrier.arrive.shared::cluster.b64 _, [%r1];" for lanes in arrivals)}
        {wait("%s + 8", "%r2")}
    NEXT:
        add.u32 %r2, %r2, 1; setp.lt.u32 %p3, %r2, 2; @%p3 bra AGAIN;
        {MEET} @%p0 mbarrier.inval.shared.b64 [%s]; @%p0 mbarrier.inval.shared.b64 [%s + 8];""",
        "",
    )


def on_a_pair(ptx, seed):
    return sim.launch(ptx, grid=2, cluster=2, block=64, shared_bytes=16, seed=seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_one_instruction_that_arrives_at_both_ctas_is_a_note(seed):
    assert "joint-arrive" in [note.code for note in on_a_pair(hand_back(["%p6"]), seed).notes]


def test_the_same_arrivals_by_two_instructions_are_a_race():
    assert "may count toward phase 0 or phase 1" in fault(on_a_pair, hand_back(["%p4", "%p5"])).message


def test_a_joint_arrival_that_no_wait_orders_is_a_race():
    assert fault(on_a_pair, hand_back(["%p6"]).replace(wait("%s + 8", "%r2"), "")).kind == "race"


def test_setmaxnreg_with_no_register_limit_does_nothing_and_is_a_note():
    report = sim.launch(kernel("setmaxnreg.inc.sync.aligned.u32 232;", ""))
    assert [note.code for note in report.notes] == ["register-limit"]


def test_warps_of_a_warpgroup_that_keep_different_numbers_of_registers_are_a_note():
    body = """setp.eq.u32 %p0, %w, 3;
        @%p0 setmaxnreg.dec.sync.aligned.u32 24; @!%p0 setmaxnreg.dec.sync.aligned.u32 32;"""
    report = sim.launch(kernel(body, "", directives=".maxnreg 64"), block=128)
    assert {note.code for note in report.notes} == {"register-counts"}
