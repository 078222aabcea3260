"""With `keep_going`, races are collected and the run reaches its end."""

import pickle

import numpy as np
import pytest

from bwgen import sim
from tests.sim.kernels import SEEDS, STORE_R0, edited, fault, kernel, line_of, wait, without
from tests.sim.test_pipelines import RING
from tests.sim.test_tensor_cores import BLACKWELL, HOPPER, A, B

TWO_RACES = f"""mov.u32 %r1, 0;
AGAIN:
    st.shared.u32 [%s], %w;
    st.shared.u32 [%s + 64], %w;
    add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 5; @%p0 bra AGAIN;
    mov.u32 %r0, %t; mov.u32 %r2, %ctaid.x; mad.wide.u32 %data, %r2, 512, %data; {STORE_R0}
"""


def going(ptx, data=None, **launch):
    data = np.zeros(256, np.uint32) if data is None else data
    return sim.launch(ptx, [data], **{"shared_bytes": 1024, "keep_going": True} | launch)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_race_is_told_once_and_the_run_ends(seed):
    ptx, data = kernel(TWO_RACES), np.zeros((2, 128), np.uint32)
    faults, first = going(ptx, data, grid=2, seed=seed).faults, line_of(ptx, "st.shared")
    assert [(each.kind, each.lines, each.seed) for each in faults] == [
        ("race", (line, line), seed) for line in (first, first + 1)
    ]
    assert (data == np.arange(128)).all()


def test_a_collected_race_reads_as_a_raised_one_does():
    ptx = kernel(TWO_RACES)
    assert str(going(ptx, seed=SEEDS[-1]).faults[0]) == str(fault(going, ptx, keep_going=False))


def test_a_correct_kernel_has_no_faults():
    assert going(RING, block=64).faults == []


@pytest.mark.parametrize(
    ("ending", "kind"),
    [("trap;", "illegal"), ("ld.shared.u32 %r0, [%r30];", "uninitialized"), ("bar.sync %w;", "deadlock")],
)
def test_a_fatal_fault_carries_the_races_before_it(ending, kind):
    found = pickle.loads(pickle.dumps(fault(going, kernel(f"{TWO_RACES} bar.sync 0; {ending}"))))
    assert (found.kind, [each.kind for each in found.faults]) == (kind, ["race", "race"])
    assert all(each.message in found.message for each in found.faults)


def test_unwritten_data_is_raised_if_alone_and_is_listed_after_races_that_do_not_explain_it():
    junk = f"ld.shared.u32 %r0, [%s + 128]; {STORE_R0}"
    assert fault(going, kernel(junk)).kind == "uninitialized"
    assert [each.kind for each in going(kernel(TWO_RACES + junk)).faults] == ["race", "race", "uninitialized"]


ONE = "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%s], 1;"
PEER = "mov.u32 %r1, %cluster_ctarank; xor.b32 %r1, %r1, 1; mapa.shared::cluster.u32 %r1, %s, %r1;"
RACES = {
    "no wait for the data": (without(RING, "full"), {}),
    "no wait for the stage": (without(RING, "empty"), {}),
    "no barrier after init": (without(RING, "initialised"), {}),
    "an arrival after inval": (
        kernel(f"{ONE} @%p0 mbarrier.inval.shared.b64 [%s]; @%p0 mbarrier.arrive.shared.b64 _, [%s];"),
        {},
    ),
    "an arrival before the last phase's bytes": (
        kernel(
            f"""{ONE} @!%p0 ret; mbarrier.arrive.expect_tx.shared.b64 _, [%s], 16;
            mbarrier.arrive.shared.b64 _, [%s];
            mbarrier.complete_tx.shared.b64 [%s], 16; {wait("%s", 1)}"""
        ),
        {},
    ),
    "two arrivals at a barrier": (
        kernel(
            """setp.eq.u32 %p0, %w, 0; @%p0 bar.arrive 1, 96; @%p0 bar.arrive 1, 96;
            @!%p0 bar.sync 1, 96; @!%p0 bar.sync 1, 96;"""
        ),
        {"block": 96},
    ),
    "a peer that is gone": (kernel(f"{PEER} st.shared::cluster.u32 [%r1], 0;"), {"grid": 2, "cluster": 2}),
    "before the last kernel's end": (kernel("ld.global.u32 %r0, [%data]; griddepcontrol.wait;"), {}),
}


@pytest.mark.parametrize("name", RACES)
def test_a_run_goes_on_after_any_kind_of_race(name):
    ptx, launch = RACES[name]
    found = [each for seed in SEEDS for each in going(ptx, seed=seed, **{"block": 64} | launch).faults]
    assert {each.kind for each in found} - {"uninitialized"} == {"race"}


@pytest.mark.parametrize(
    "ptx",
    [
        without(BLACKWELL, "filled").replace("mov.u32 %r3, 0;", "mov.u32 %r3, 0; bar.sync 0;"),
        without(BLACKWELL, "product"),
        without(HOPPER, "wait"),
        edited(HOPPER, "// fence", "add.f32 %r10, %r4, %r4;"),
    ],
    ids=["operands", "tensor memory", "registers", "fence"],
)
def test_a_read_that_comes_too_early_is_told_as_its_race_alone(ptx):
    for seed in SEEDS:
        arguments = [A, B, np.zeros((128, 8), np.float32), np.uint32(1)]
        report = sim.launch(ptx, arguments, shared_bytes=4376, seed=seed, keep_going=True)
        assert {each.kind for each in report.faults} == {"race"}
