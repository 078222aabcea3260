"""Lanes, branches and registers."""

import itertools
import random

import numpy as np
import pytest

from bwgen.sim import alu
from bwgen.sim.instructions.shortcuts import shortcut
from bwgen.sim.syntax import type_bits
from tests.sim.kernels import STORE_R0, fault, run

LANE = np.arange(32)


def test_the_shortcuts_for_uniform_values_agree_with_the_arithmetic_on_arrays():
    names = ["add", "sub", "and", "or", "xor", "not", "neg", "shl", "shr", "min", "max", "div", "rem"]
    names += ["mul.lo", "mul.hi", "mul.wide", "mad.lo", "mad.wide"]
    names += [f"setp.{how}" for how in ["eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"]]
    types = [f"{kind}{bits}" for kind in "bsu" for bits in (16, 32, 64)]
    generator, compared = random.Random(0), 0
    for name, type_name, count in itertools.product(names + [f"cvt.{t}" for t in types], types, (1, 2, 3)):
        mnemonic, *qualifiers = opcode = (*name.split("."), type_name)
        if (operation := alu.lookup(mnemonic, qualifiers, count, 1)) is None:
            continue
        for _ in range(25):
            values = [
                generator.choice([0, 1, 5, 31, 64, -1, 1 << bits - 1, generator.getrandbits(bits)])
                % (1 << bits)
                for bits in map(type_bits, operation.source_types)
            ]
            arrays = [
                np.array([v], alu.register_dtype(t))
                for v, t in zip(values, operation.source_types, strict=True)
            ]
            try:
                quick = shortcut(opcode)[0](*values)
            except ArithmeticError:
                continue
            with np.errstate(all="ignore"):
                slow = operation.run(*arrays)[0].item()
            assert (bool(quick) if mnemonic == "setp" else quick) == slow, (opcode, values)
            compared += 1
    assert compared > 3000


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.idx.b32 %r0, %t, 5, 31, -1;", 5),
        ("shfl.sync.idx.b32 %r0, %t, 1, 0x181f, -1;", LANE // 8 * 8 + 1),
        ("shfl.sync.bfly.b32 %r0, %t, 4, 31, -1;", LANE ^ 4),
        ("shfl.sync.up.b32 %r0, %t, 3, 0, -1;", np.where(LANE < 3, LANE, LANE - 3)),
        (
            "shfl.sync.down.b32 %r0|%p0, %t, 3, 31, -1; @!%p0 mov.u32 %r0, 99;",
            np.where(LANE > 28, 99, LANE + 3),
        ),
        ("setp.lt.u32 %p0, %t, 3; vote.sync.ballot.b32 %r0, !%p0, -1;", 0xFFFFFFF8),
        ("setp.eq.u32 %p0, %t, 3; vote.sync.any.pred %p1, %p0, -1; selp.u32 %r0, 1, 2, %p1;", 1),
        ("sub.s32 %r1, %t, 9; redux.sync.min.s32 %r0, %r1, -1;", -9 % 2**32),
        ("redux.sync.add.u32 %r0, %t, -1;", 496),
        ("shr.u32 %r1, %t, 4; match.any.sync.b32 %r0, %r1, -1;", np.where(LANE < 16, 0xFFFF, 0xFFFF0000)),
        ("elect.sync _|%p0, -1; selp.u32 %r0, 1, 0, %p0;", LANE == 0),
        ("setp.lt.u32 %p0, %t, 5; bar.red.popc.u32 %r0, 1, %p0;", 5),
        ("mov.b64 %d1, {%t, 7}; mov.b64 {%r1, %r2}, %d1; mad.lo.u32 %r0, %r2, 100, %r1;", 700 + LANE),
        ("mov.u32 %r0, %lanemask_lt;", (1 << LANE) - 1),
    ],
)
def test_an_instruction_across_lanes_gives_what_the_isa_says(body, expected):
    assert (run(body + STORE_R0) == expected).all()


def test_lanes_that_loop_a_different_number_of_times_meet_again():
    body = """
        mov.u32 %r1, 0; mov.u32 %r2, 0;
        LOOP: add.u32 %r2, %r2, %r1; add.u32 %r1, %r1, 1; setp.le.u32 %p0, %r1, %t; @%p0 bra LOOP;
        shfl.sync.bfly.b32 %r0, %r2, 1, 31, -1;"""
    assert (run(body + STORE_R0) == (LANE * (LANE + 1) // 2)[LANE ^ 1]).all()


def test_an_indexed_branch_sends_each_lane_to_its_own_label():
    body = """
        rem.u32 %r1, %t, 3; TABLE: .branchtargets A, B, C; brx.idx %r1, TABLE;
        A: mov.u32 %r0, 10; bra END; B: mov.u32 %r0, 20; bra END; C: mov.u32 %r0, 30; END:"""
    assert (run(body + STORE_R0) == 10 + LANE % 3 * 10).all()


def test_a_barrier_is_reached_by_different_statements_and_not_at_all_by_threads_that_exit():
    body = """
        setp.ge.u32 %p0, %t, 48; @%p0 ret;
        mad.lo.u32 %r1, %t, 4, %s; st.shared.u32 [%r1], %t; setp.lt.u32 %p1, %t, 7; @%p1 bra FEW;
        barrier.sync 0; bra END; FEW: barrier.sync 0; END: ld.shared.u32 %r0, [%s + 4 * 47];"""
    assert run(body + STORE_R0, block=96).tolist() == [47] * 48 + [0] * 48


def test_local_memory_is_private_to_each_thread():
    body = ".local .align 4 .b8 own[8]; st.local.u32 [own + 4], %t; ld.local.u32 %r0, [own + 4];"
    assert (run(body + STORE_R0) == LANE).all()


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ("setp.eq.u32 %p0, %t, 0; @%p0 bra.uni END; END:", "illegal", "diverges"),
        ("setp.eq.u32 %p0, %t, 0; @%p0 shfl.sync.idx.b32 %r0, %t, 0, 31, -1;", "illegal", "guard leaves out"),
        ("bar.sync 1, 64;", "deadlock", "32 of its 64 threads"),
        ("barrier.cluster.wait;", "deadlock", "no barrier.cluster.arrive"),
        ("trap;", "illegal", "traps"),
        (f"add.u32 %r0, %r9, 1; {STORE_R0}", "uninitialized", "the register %r9"),
        ("ld.shared.u32 %r0, [%s]; setp.eq.u32 %p0, %r0, 0; @%p0 bra END; END:", "uninitialized", "smem+0x0"),
        ("ld.shared.u32 %r0, [%s]; ld.shared.u32 %r1, [%r0];", "uninitialized", "an address"),
    ],
)
def test_a_misuse_of_lanes_or_registers_is_a_fault(body, kind, words):
    found = fault(run, body)
    assert found.kind == kind
    assert words in found.message


@pytest.mark.parametrize("body", ["L: bra L;", "mov.u32 %r0, 1; L: add.u32 %r0, %r0, 2; bra L;"])
def test_a_loop_that_never_ends_is_a_deadlock(body, monkeypatch):
    monkeypatch.setattr("bwgen.sim.scheduler.MAX_IDLE_JUMPS", 5000)
    assert fault(run, body).kind == "deadlock"


@pytest.mark.parametrize(
    "discard",
    [
        "setp.eq.u32 %p0, %t, 99; selp.b32 %r0, %r1, %t, %p0;",
        "shl.b32 %r2, %r1, 16; or.b32 %r2, %r2, %t; and.b32 %r0, %r2, 0xFFFF;",
        "cvt.rn.f32.u32 %r2, %t; cvt.rn.f16x2.f32 %r3, %r1, %r2;"
        "mov.b32 {%h0, %h1}, %r3; cvt.rni.u32.f16 %r0, %h0;",
    ],
)
def test_uninitialised_bits_that_are_thrown_away_are_no_fault(discard):
    assert (run(f"ld.shared.u32 %r1, [%s]; add.f32 %r1, %r1, %r1; {discard} {STORE_R0}") == LANE).all()


def test_a_register_pool_that_cannot_pay_is_a_deadlock():
    def ask(count, seed=0):
        body = f"""
            setp.lt.u32 %p0, %w, 4; @%p0 setmaxnreg.dec.sync.aligned.u32 40;
            @!%p0 setmaxnreg.inc.sync.aligned.u32 {count};"""
        run(body, block=384, directives=".maxntid 384", seed=seed)

    ask(232)
    found = fault(ask, 240)
    assert found.kind == "deadlock"
    assert "each thread started with 168" in found.message
