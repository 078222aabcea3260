"""Calls that leave some role few registers assemble with no spill."""

import random

import pytest

import bwgen
from bwgen.runtime.cuda.nvrtc import assemble
from tests.support.exact import spec_of
from tests.support.random_specs import random_spec
from tests.support.sweeps import sweep

LARGE = "M = 8192, N = 4096, K = 4096"


def gathered(a, b, stored="m, n"):
    lists = {"e": "i32[M]", "f": "i32[N]", "ends": "i32[8]"}
    return spec_of(
        f"in a: bf16[M, K]; in b: bf16[{'8, ' * ('ends' in b)}N, K]; out y: f32[{stored.upper()}]",
        *(f"in {name}: {type}" for name, type in lists.items() if f"{name}[" in a + b or f" {name})" in b),
        f"y[{stored}] = sum(k, a[{a}, k] * b[{b}, k])",
        dims=LARGE,
    )


GEMMA = """
kernel gemma {
  dim H = 16, S = 8192, D = 256
  in q: bf16[H, S, D]; in k: bf16[H, S, D]; in v: bf16[H, S, D]; in shown: u8[S]; out o: bf16[H, S, D]
  let p[h, i, j] = 50 * tanh(sum(d, q[h, i, d] * k[h, j, d]) / 800)
  o[h, i, e] = sum(j, softmax(j, where(j <= i and i - j < 4096 and shown[j], p[h, i, j], -inf)) * v[h, j, e])
}
"""
CASES = {
    "capped heads of 256": lambda: (GEMMA, {}),
    "gathered B": lambda: (gathered("m", "f[n]"), {}),
    "both gathered": lambda: (gathered("e[m]", "f[n]"), {}),
    "runs along the columns": lambda: (gathered("e[m]", "group(m, ends), n", "n, m"), {}),
    "capped": lambda: (bwgen.sample("window_sinks"), {"S": 8192, "H": 64, "D": 128}),
    "ALiBi's grad_q": lambda: (bwgen.grad(bwgen.sample("block_sparse"), ["q"])[1], {"S": 4096, "D": 128}),
}
SLOW = {"capped heads of 256": pytest.mark.exhaustive}


@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW.get(name, ())) for name in CASES])
def test_hopper_does_not_spill(name):
    pytest.importorskip("cuda.bindings")
    spec, dims = CASES[name]()
    for each in bwgen.compile(spec, "sm_90a", dims=dims).passes:
        assert assemble(each.kernel_source, each.target).spill_bytes == 0, each.name


@pytest.mark.parametrize("seed", sweep(range(96), quick=[24, 31]))
def test_no_default_schedule_of_a_random_spec_spills_on_hopper(seed):
    pytest.importorskip("cuda.bindings")
    spec = random_spec(random.Random(seed), "sm_90a", seed % 2 == 0)
    for each in bwgen.compile(spec, "sm_90a", dims={"M": 8192, "N": 4096, "K": 4096}).passes:
        assert assemble(each.kernel_source, each.target).spill_bytes == 0, each.name


def test_blackwells_two_softmax_warpgroups_share_their_code():
    def reciprocals(rows):
        schedule, dims = {"tile": (rows, 64, 64)}, {"S": 1024}
        ptx = bwgen.compile(bwgen.sample("window_sinks"), "sm_100a", schedule=schedule, dims=dims).ptx
        return ptx.count("rcp.")  # one for each capped score

    assert reciprocals(256) < 1.1 * reciprocals(128)
