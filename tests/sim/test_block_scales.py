"""Block scales on the tensor cores, in bwgen's own kernels: their sign, and their columns."""

import re
from functools import cache

import numpy as np
import pytest
from ml_dtypes import float4_e2m1fn, float8_e4m3fn

import bwgen
from bwgen import formats, sim

SPEC = """kernel scaled {
  dim M = 100, N = 72, K = 96, E = 1
  in  a:    e2m1[M, K]
  in  sa:   e4m3[M, K / 16] blocked
  in  ends: i32[E]
  in  b:    e2m1[E, N, K]
  in  sb:   e4m3[E, N, K / 16] blocked
  out d:    f32[M, N]
  d[m, n] = sum(k, a[m, k] * sa[m, k / 16] * b[group(m, ends), n, k] * sb[group(m, ends), n, k / 16])
}"""
RUN = 90  # rows; the others are in no run


@cache
def scaled():
    return bwgen.build(SPEC, "sm_100a", "sim")


def arguments(name="sa", place=(0, 0), scale=1.0):
    """All ones but for some scales of one operand, which are given with their padding."""
    scales = {"sa": np.ones((128, 8), float8_e4m3fn), "sb": np.ones((128, 8), float8_e4m3fn)}
    scales[name][place] = scale
    a, b = (formats.pack(np.ones(shape, float4_e2m1fn), "e2m1") for shape in [(100, 96), (1, 72, 96)])
    blocked = {name: formats.block_scales(values) for name, values in scales.items()}
    return {"a": a, "b": b, "ends": np.array([RUN], np.int32)} | blocked


@pytest.mark.parametrize("keep_going", [False, True])
@pytest.mark.parametrize("name", ["sa", "sb"])
def test_a_negative_scale_that_reaches_a_result_is_a_fault_that_names_it(name, keep_going):
    with pytest.raises(sim.Fault, match=r"negative e4m3 block scale(.|\n)*0xb8, in row 5 ") as caught:
        scaled().simulation(**arguments(name, (5, 1), -1.0)).run(keep_going=keep_going)
    assert caught.value.kind == "illegal"
    assert "tcgen05.mma" in caught.value.message


@pytest.mark.parametrize(
    ("name", "place"),
    [("sa", np.s_[100:]), ("sb", np.s_[72:]), ("sa", np.s_[:, 6:]), ("sa", np.s_[RUN:])],
    ids=["past M", "past N", "past K", "in no run"],
)
def test_a_scale_that_feeds_no_result_may_be_negative(name, place):
    d = scaled()(**arguments(name, place, -1.0))
    assert (d == np.where(np.arange(100) < RUN, 96, 0)[:, None]).all()


def test_a_scale_of_minus_zero_has_no_sign_to_lose():
    assert scaled()(**arguments("sa", (0, 0), -0.0))[0, 0] == 80


def test_scales_at_an_odd_column_are_misaligned():
    simulation = scaled().simulation(**arguments())
    ptx, count = re.subn(r"(tcgen05\.mma[^;]*)\](, \S+;)", r"\1 + 1]\2", simulation.ptx)
    assert count
    with pytest.raises(sim.Fault, match="not on 2 columns"):
        simulation.run(ptx)
