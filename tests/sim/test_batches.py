"""A run of arithmetic that goes through NumPy in batches leaves what its instructions leave one by one."""

from random import Random

import numpy as np
import pytest

from bwgen import sim
from bwgen.sim import batches, program
from tests.sim.kernels import STORE_R0, edited, fault, kernel, line_of, run
from tests.sim.test_tensor_cores import HOPPER, gemm

FORMS = [
    "fma.rn.f32 R, R, R, R",
    "max.f32 R, R, R, R",
    "add.rm.f32 R, R, 0f4B400000",
    "cvt.rn.bf16x2.f32 R, R, R",
    "xor.b32 R, R, 77",
    "mov.b32 R, R",
    "mov.b32 R, 5",
    "setp.lt.s32 P, R, R",
    "selp.b32 R, R, R, P",
    "mov.b64 D, {R, R}",
    "mov.b64 {R, R}, D",
    "mul.f32x2 D, D, D",
]
REGISTERS = {"R": [f"%r{i}" for i in range(32)], "P": ["%p1", "%p2", "%p3"], "D": ["%d1", "%d2", "%d3"]}


def random_body(random, unwritten):
    """Bursts of like instructions, on so few registers that they depend on each other in every way."""
    lines = ["mad.wide.u32 %d0, %t, 128, %data;"]
    lines += [f"ld.global.b32 %r{i}, [%d0 + {4 * i}];" for i in range(unwritten, 32)]
    lines += [f"mov.b64 %d{i}, {{%r2{i}, %t}}; setp.lt.u32 %p{i}, %t, {9 * i};" for i in (1, 2, 3)]
    for form in random.choices(FORMS, k=12):
        for _ in range(random.randint(1, 6)):
            lines.append("".join(random.choice(REGISTERS.get(letter, letter)) for letter in form) + ";")
    return "\n".join(lines + [f"st.global.b32 [%d0 + {4 * i}], %r{i};" for i in range(32)])


def outcome(body):
    program.load.cache_clear()
    data = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)
    try:
        sim.launch(kernel(body), [data], block=32)
    except sim.Fault as error:
        return data.tobytes(), str(error)
    return data.tobytes(), None


@pytest.mark.parametrize("unwritten", [0, 1])
def test_random_runs_give_the_same_bits_and_the_same_faults_in_batches(unwritten, monkeypatch):
    bodies = [random_body(Random(seed), unwritten) for seed in range(15)]
    batched = list(map(outcome, bodies))
    assert program.load(kernel(bodies[-1]), None).run_ends
    assert any(message for _, message in batched) == bool(unwritten)
    monkeypatch.setattr(batches, "SHORTEST_RUN", 10_000)
    assert batched == list(map(outcome, bodies))
    program.load.cache_clear()


@pytest.mark.parametrize(("place", "message"), [("// commit", "under a wgmma"), ("// fence", "wgmma.fence")])
def test_an_accumulator_that_is_touched_amid_a_run_is_a_race_at_that_line(place, message):
    padding, touch = "\nadd.u32 %r20, %t, 1;" * batches.SHORTEST_RUN, "add.f32 %r10, %r4, %r4;"
    ptx = edited(HOPPER, place, f"{padding}\n{touch}{padding}")
    found = fault(gemm, ptx)
    assert message in str(found) and line_of(ptx, touch) in found.lines


def test_lanes_that_end_a_run_where_the_others_wait_skip_no_instruction():
    branch = "mov.u32 %r0, 0; setp.ge.u32 %p0, %t, 16; @%p0 bra joined;"
    body = branch + "\nadd.u32 %r0, %r0, 1;" * batches.SHORTEST_RUN + "\njoined: add.u32 %r0, %r0, 100;"
    assert run(body + STORE_R0).tolist() == [100 + batches.SHORTEST_RUN] * 16 + [100] * 16
