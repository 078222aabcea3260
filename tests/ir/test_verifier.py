"""An operation that the hardware does not have cannot be made."""

from types import SimpleNamespace

import pytest

from bwgen import ProgramError
from bwgen.ir import ops
from bwgen.ir.builder import Builder
from bwgen.ir.values import Type, at
from bwgen.isa.formats import BF16, F16, F32
from bwgen.isa.targets import SM_90A, SM_100A


@pytest.fixture
def r():
    b = Builder(SM_100A)
    i, f, wide, p = (b.register(type) for type in (Type.I32, Type.F32, Type.I64, Type.PRED))
    return SimpleNamespace(b=b, i=i, f=f, wide=wide, p=p, chip=at(i), memory=at(wide))


def mma(r, group=1, kind="f16", **changes):
    fields = {"accumulator": r.chip, "a": r.wide, "b": r.wide, "instruction": r.i, "accumulate": r.p}
    return ops.Mma(group, kind, **fields | changes)


def wgmma(r, registers=4, formats=(F32, BF16, BF16), n=8, k=16):
    return ops.Wgmma(r.b.registers(registers, Type.F32), formats, n, k, r.wide, r.wide, True, (1, 1, 0, 0))


def test_the_operations_that_the_others_spoil_are_valid(r):
    assert mma(r).reads == [r.i, r.wide, r.wide, r.i, r.p]
    assert len(wgmma(r).reads) == 6


REFUSED = {
    "an i32 is used with a value of type f32": lambda r: r.f + r.i,
    "an f32 is used with a value of type i32": lambda r: r.i + r.f,
    "0.5 is used with a value of type i32": lambda r: r.i * 0.5,
    "an i32 is used with a value of type i64": lambda r: r.wide + r.i,
    "an i32 is used": lambda r: r.b.select(r.p, r.f, r.i),
    "an f32 is used": lambda r: r.b.variable("x", 0).set(r.f),
    "`/` does not take": lambda r: r.i / 2,
    "`//` does not take": lambda r: r.f // 2,
    "`\\+` does not take": lambda r: r.p + r.p,
    "takes integers": lambda r: r.f << 1,
    "a divisor is positive": lambda r: r.i // 0,
    "does not fit in the 32 bits": lambda r: r.i + 2**40,
    "only a variable": lambda r: r.i.set(1),
    "a branch takes a condition": lambda r: r.b.when(r.i, "x").__enter__(),
    "its step cannot be 0": lambda r: r.b.count("i", 0, 4, 0).__enter__(),
    "no instruction `frobnicate.f32`": lambda r: r.b.compute("frobnicate.f32", Type.F32, r.f),
    "`add.s32` takes 2 operands": lambda r: r.b.compute("add.s32", Type.I32, r.i),
    "`add.s32` cannot take an f32": lambda r: r.b.compute("add.s32", Type.I32, r.i, r.f),
    "`setp.lt.s32` cannot take an i32": lambda r: r.b.compute("setp.lt.s32", Type.I32, r.i, 1),
    "`cta_group` of Mma cannot be 7": lambda r: ops.Mma(7, "nonsense"),
    "`accumulator` of Mma is missing": lambda r: ops.Mma(1, "f16"),
    "WgmmaWait has the fields pending": lambda r: ops.WgmmaWait(0, groups=1),
    "`cta_group` of Mma cannot be True": lambda r: mma(r, True),
    "no kind `nonsense`": lambda r: mma(r, kind="nonsense"),
    "`b` of Mma cannot be an i32": lambda r: mma(r, b=r.i),
    "`accumulator` of Mma cannot be an address in an i64": lambda r: mma(r, accumulator=r.memory),
    "do not suit kind `mxf4`": lambda r: mma(r, kind="mxf4"),
    "do not suit kind `f16`": lambda r: mma(r, scales=(r.chip, r.chip), block=32),
    "cannot rescale by 8": lambda r: mma(r, kind="i8", rescale=8),
    "has 4 registers": lambda r: wgmma(r, registers=8),
    "cannot multiply bf16 by f16": lambda r: wgmma(r, formats=(F32, BF16, F16)),
    "no wgmma is 12 by 16": lambda r: wgmma(r, 6, n=12),
    "global memory is an i64": lambda r: r.b.load("global", r.i),
    "1, 2, 4, 8 or 16 bytes": lambda r: r.b.store("shared", r.i, 1, 2, 3),
    "16x256b cannot move 12": lambda r: ops.LoadTmem(r.b.registers(12, Type.F32), r.chip, "16x256b"),
    "in 48 columns": lambda r: ops.Allocate(r.chip, 48, 1),
    "no such named barrier": lambda r: ops.SyncThreads(16, 128),
    "whole warps": lambda r: ops.SyncThreads(1, 100),
    "cannot have 100 registers": lambda r: ops.SetRegisters("inc", 100),
    "from 1 to 5 axes": lambda r: ops.LoadBox(r.chip, r.wide, (0,) * 6, r.chip),
    "sm_100a has no `wgmma`": lambda r: r.b.emit(ops.WgmmaFence()),
    "sm_90a has no `tcgen05`": lambda r: Builder(SM_90A).emit(ops.WaitTmem("ld")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_malformed_operation_is_refused_as_it_is_made(r, message):
    with pytest.raises(ProgramError, match=message):
        REFUSED[message](r)
