"""Blackwell's TMA gathers four lines at a time. What it cannot reach, threads gather as on Hopper."""

import numpy as np
import pytest

from bwgen import tile
from tests.support.exact import sample, spec_of

_PAIR = {"tile": (256, 128, 64), "cta_group": 2}


def ways(compiled):
    return [type(load.via) for each in compiled.passes if each.family == "gemm" for load in each.plan.loads]


def gathered(format="bf16", x="x[token[m], k]", w="w[n, k]", shape="T, K", dims="K = 136"):
    return spec_of(
        f"in x: {format}[{shape}]; in token: i32[M]; in other: i32[N]; in w: {format}[N, K]",
        "precision = tf32" * (format == "f32"),
        f"out y: f32[M, N]; y[m, n] = sum(k, {x} * {w})",
        dims=f"T = 50, M = 140, N = 40, {dims}",
    )


@pytest.mark.parametrize(
    "format, schedule",
    [
        ("bf16", _PAIR | {"split_k": 2}),
        ("bf16", {"tile": (64, 16, 128), "swap": 1}),
        ("e4m3", {"tile": (128, 64, 128), "cluster": (2, 1)}),
        ("f32", {"tile": (64, 64, 32)}),
    ],
    ids=str,
)
def test_rows_come_by_tma_and_those_outside_the_tensor_are_zeros(blackwell, format, schedule):
    token = np.resize(np.array([-1, 0, 49, 50, 2**31 - 1, -(2**31), 7, 7, 3], np.int32), 140)
    compiled = blackwell.exact(gathered(format, dims="K = 144"), schedule, inputs={"token": token})
    assert tile.Gather in ways(compiled) and "cp.async.cg" not in compiled.ptx
    assert "notify" not in [role.name for role in compiled.built.program.roles]


@pytest.mark.parametrize(
    "spec, schedule, by_tma",
    [
        (gathered(), {"gather": "threads"} | _PAIR, 0),
        (gathered(dims="K = 132"), {}, 0),
        (gathered(x="x[token[m], 1, k]", shape="T, 2, K"), {}, 0),
        (gathered(w="w[other[n], k]"), {"tile": (128, 64, 64)}, 1),
        (gathered(w="w[other[n], k]"), {"tile": (64, 64, 64)}, 2),
    ],
    ids=["asked", "unaligned", "three axes", "too many lines", "both operands"],
)
def test_threads_gather_the_rest(blackwell, spec, schedule, by_tma):
    assert ways(blackwell.exact(spec, schedule)).count(tile.Gather) == by_tma


@pytest.mark.parametrize("schedule", [_PAIR, {"tile": (128, 128, 32), "split_k": 3}], ids=str)
def test_lines_along_k_are_looked_up_a_step_ahead_and_stop_with_their_run(blackwell, schedule):
    dims, ends = {"M": 230, "N": 40, "K": 72, "E": 3}, np.array([5, 5, 203], np.int32)
    compiled = blackwell.exact(sample("expert_grad"), schedule, dims, inputs={"ends": ends})
    assert tile.Gather in ways(compiled)


def test_packed_rows_come_by_tma_beside_scales_that_threads_gather(blackwell):
    spec = spec_of(
        "in x: e2m1[T, K]; in sx: e4m3[T, K / 16]; in token: i32[M]; out y: f32[M, N]",
        "in w: e2m1[N, K]; in sw: e4m3[N, K / 16] blocked",
        "y[m, n] = sum(k, x[token[m], k] * sx[token[m], k / 16] * w[n, k] * sw[n, k / 16])",
        dims="T = 50, M = 70, N = 40, K = 320",
    )
    assert {tile.Gather, tile.CpAsync} <= {*ways(blackwell.judged(spec, {"tile": (128, 64, 256)}))}
