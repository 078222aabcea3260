"""A gemm's schedule on a spec that runs as attention."""

import pytest

import bwgen
from bwgen.runtime.notices import notice
from tests.support.exact import spec_of

RELEASED = spec_of(
    "in q: bf16[M, K]; in w: bf16[N, K]; in v: bf16[N, 64]; out o: f32[M, 64]",
    "o[m, e] = sum(n, relu(sum(k, q[m, k] * w[n, k])) * v[n, e])",
    dims="M = 256, N = 256, K = 64",
)
OF_A_GEMM = {"tile": (256, 256, 32), "stages": 8}


def test_a_spec_that_was_one_gemm_gets_the_default(caplog):
    notice.cache_clear()
    assert bwgen.compile(RELEASED, "sm_90a", schedule=OF_A_GEMM).ptx == bwgen.compile(RELEASED, "sm_90a").ptx
    assert "default schedule" in caplog.text


@pytest.mark.parametrize(
    ("name", "inputs"), [("", None), ("attention", None), ("attention", ["q"]), ("block_sparse", ["v"])]
)
def test_any_other_is_refused(name, inputs):
    backward = bwgen.grad(bwgen.sample(name) if name else RELEASED, inputs)[1]
    with pytest.raises(bwgen.ScheduleError):
        bwgen.compile(backward, "sm_90a", schedule=OF_A_GEMM)
