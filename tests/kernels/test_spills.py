"""Calls that leave some role few registers assemble with no spill."""

import pytest

import bwgen
from bwgen.runtime.cuda.nvrtc import assemble
from tests.support.exact import spec_of

LARGE = "M = 8192, N = 4096, K = 4096"


def gathered(a, b, stored="m, n"):
    lists = {"e": "i32[M]", "f": "i32[N]", "ends": "i32[8]"}
    return spec_of(
        f"in a: bf16[M, K]; in b: bf16[{'8, ' * ('ends' in b)}N, K]; out y: f32[{stored.upper()}]",
        *(f"in {name}: {type}" for name, type in lists.items() if f"{name}[" in a + b or f" {name})" in b),
        f"y[{stored}] = sum(k, a[{a}, k] * b[{b}, k])",
        dims=LARGE,
    )


CASES = {
    "gathered B": lambda: (gathered("m", "f[n]"), {}),
    "both gathered": lambda: (gathered("e[m]", "f[n]"), {}),
    "runs along the columns": lambda: (gathered("e[m]", "group(m, ends), n", "n, m"), {}),
    "capped": lambda: (bwgen.sample("window_sinks"), {"S": 8192, "H": 64, "D": 128}),
    "ALiBi's grad_q": lambda: (bwgen.grad(bwgen.sample("block_sparse"), ["q"])[1], {"S": 4096, "D": 128}),
}


@pytest.mark.parametrize("name", CASES)
def test_hopper_does_not_spill(name):
    pytest.importorskip("cuda.bindings")
    spec, dims = CASES[name]()
    for each in bwgen.compile(spec, "sm_90a", dims=dims).passes:
        assert assemble(each.kernel_source, each.target).spill_bytes == 0, each.name


def test_blackwells_two_softmax_warpgroups_share_their_code():
    def exponentials(rows):
        schedule, dims = {"tile": (rows, 128, 64)}, {"S": 1024}
        return bwgen.compile(bwgen.sample("window_sinks"), "sm_100a", schedule=schedule, dims=dims).ptx.count(
            "ex2."
        )

    assert exponentials(256) < 1.1 * exponentials(128)
