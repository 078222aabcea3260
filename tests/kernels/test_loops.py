"""The loop along K: several products, several summed indices, offsets, and conditions that narrow it."""

from dataclasses import replace

import numpy as np
import pytest

import bwgen
from bwgen.errors import SpecError
from bwgen.fuse import problem_of
from bwgen.lang import load
from bwgen.measure.guards import Guarded
from tests.support.exact import spec_of

SMALL = {"tile": (64, 32, 64)}
WAYS = [
    "plain",
    "two_ctas",
    "split",
    "swap",
    "stream",
    "dynamic",
    "ping_pong",
    "promoted",
    "four_ctas",
    "near",
]


def ways(quick):
    return [pytest.param(way, marks=[] if way in quick else [pytest.mark.exhaustive]) for way in WAYS]


def schedule_of(machine, way):
    return {
        "plain": SMALL,
        "two_ctas": machine.two_ctas(32),
        "split": SMALL | {"split_k": 3},
        "swap": SMALL | {"swap": 1},
        "stream": SMALL | {"scheduler": "stream_k", "max_sms": 7},
        "dynamic": machine.two_ctas(32) | {"scheduler": "dynamic", "split_k": 2},
        "ping_pong": SMALL | {"accumulators": 2, "split_k": 2, "stages": 2},
        "promoted": {"tile": (128, 128, 32), "promote_every": 1},
        "four_ctas": SMALL | {"cluster": (2, 2)},
        "near": {"tile": (128, 32, 64), "a_source": "tmem" if machine.has_pairs else "registers"},
    }[way]


def laid(transposed=(), unaligned=()):
    """Rows are padded with NaN to 16 bytes, so that TMA can take all but the `unaligned`."""

    def place(name, array):
        order = [*range(array.ndim)]
        if name in transposed:
            order[-2:] = order[:-3:-1]
        padding = -array.shape[order[-1]] % 16 if order else 0
        return Guarded(array, order, padding, shift=name in unaligned)

    return place


def transports(compiled):
    return [str(load.via).split()[0] for load in compiled.plan.loads]


def roles(compiled):
    return [role.name for role in compiled.built.program.roles]


def added(format="bf16", dims="M = 140, N = 40, K = 136, R = 16, J = 70"):
    return spec_of(
        f"in x: {format}[M, K]; in w: {format}[N, K]; in t: {format}[M, R]; in b: {format}[N, R]",
        f"in u: {format}[M, J]; in v: {format}[N, J]; in c: f32[N]; out y: f32[M, N]",
        "let p[m, n] = sum(k, x[m, k] * w[n, k]) + sum(r, b[n, r] * t[m, r]) + sum(j, u[m, j] * v[n, j])",
        "y[m, n] = relu(p[m, n]) + c[n]",
        dims=dims,
    )


@pytest.mark.parametrize("way", ways(["split"]))
def test_added_products_share_one_accumulator_and_one_role_that_loads(machine, way):
    compiled = machine.exact(added(), schedule_of(machine, way), place=laid())
    assert len(compiled.plan.problem.b) == 1 and transports(compiled) == ["TMA"] * len(compiled.plan.loads)


@pytest.mark.parametrize("way", ways(["dynamic"]))
def test_each_added_product_has_its_own_layout_and_transport(machine, way):
    machine.exact(added(), schedule_of(machine, way), place=laid(("t", "w", "v"), unaligned=("b", "u")))


@pytest.mark.parametrize(
    "empty",
    ["K", pytest.param("R", marks=pytest.mark.exhaustive), pytest.param("KRJ", marks=pytest.mark.exhaustive)],
)
def test_an_added_product_may_be_empty(machine, empty):
    machine.exact(added(), SMALL | {"split_k": 2}, {"M": 20, "N": 20} | dict.fromkeys(empty, 0), place=laid())


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["f32", "e4m3", "i8"])
def test_added_products_may_be_converted_or_promoted(machine, format):
    machine.exact(added(format), None, {"M": 40}, place=laid(("t", "w")))


@pytest.mark.parametrize(
    "declared, term",
    [
        ("in t: f16[M, R]; in u: f16[N, R]", "t[m, r] * u[n, r]"),
        ("in t: bf16[M, R]; in u: bf16[N, R]; in s: f32[N, R / 16]", "t[m, r] * u[n, r] * s[n, r / 16]"),
        ("in t: bf16[M, R]; in u: bf16[N, R]; in s: f32", "t[m, r] * u[n, r] * s"),
        ("in t: bf16[M, R]; in u: bf16[N, R]", "where(r < 3, t[m, r] * u[n, r], 0)"),
    ],
)
def test_products_that_cannot_share_an_accumulator_are_not_one_kernel(declared, term):
    tensors = f"in a: bf16[M, K]; in b: bf16[N, K]; {declared}; out y: f32[M, N]"
    text = spec_of(
        tensors, f"y[m, n] = sum(k, a[m, k] * b[n, k]) + sum(r, {term})", dims="M = 8, N = 8, K = 8, R = 16"
    )
    with pytest.raises(SpecError):
        problem_of(load(text))


NESTED = {
    "heads": ("in x: bf16[M, H, D]; in w: bf16[N, H, D]", "sum(h, sum(d, x[m, h, d] * w[n, h, d]))"),
    "tokens": ("in x: bf16[H, D, M]; in w: bf16[H, D, N]", "sum(d, sum(h, x[h, d, m] * w[h, d, n]))"),
    "three": (
        "in x: bf16[2, M, H, D]; in w: bf16[H, 2, D, N]",
        "sum(g, sum(h, sum(d, x[g, m, h, d] * w[h, g, d, n])))",
    ),
    "convolution": ("in x: bf16[M, D]; in w: bf16[N, H, D]", "sum(d, sum(h, x[m + h - 1, d] * w[n, h, d]))"),
    "merged": ("in x: bf16[M, 200]; in w: bf16[N, H, D]", "sum(h, sum(d, x[m, h * D + d] * w[n, h, d]))"),
}


def nested(form):
    tensors, total = NESTED[form]
    return spec_of(tensors, f"out y: f32[M, N]; y[m, n] = {total}", dims="M = 136, N = 24, H = 3, D = 72")


@pytest.mark.parametrize(
    "form",
    [
        "three",
        "convolution",
        "merged",
        *(pytest.param(form, marks=pytest.mark.exhaustive) for form in ("heads", "tokens")),
    ],
)
@pytest.mark.parametrize("way", ways(["split"]))
def test_a_sum_over_several_indices_is_one_loop_that_tma_feeds(machine, form, way):
    compiled = machine.exact(nested(form), schedule_of(machine, way))
    assert set(transports(compiled)) == {"TMA"}


@pytest.mark.parametrize("form", [pytest.param("convolution", marks=pytest.mark.exhaustive), "merged"])
@pytest.mark.parametrize("empty", "HD")
def test_a_sum_over_several_indices_is_zero_if_one_has_no_range(machine, form, empty):
    dims = {"M": 8, "N": 8, "H": 3, "D": 64} | {empty: 0}
    nans = np.full((8, 200 if form == "merged" else dims["D"]), np.nan, "bfloat16")
    machine.exact(nested(form), SMALL, dims, inputs={"x": nans})


@pytest.mark.parametrize(
    "rows, depth, transposed, offset, via",
    [
        ("m + S", "k", False, 3, "TMA"),
        ("m - S", "k", True, 8, "TMA"),
        ("S + m", "k", True, 6, "cp.async"),
        ("m", "k + S", False, 16, "TMA"),
        ("m", "k - S", False, 2, "cp.async"),
        ("m", "k + S", False, 3, "plain"),
        ("m", "k + p[1]", True, 3, "TMA"),
        ("m", "k", False, 3, "TMA"),
    ],
)
def test_an_offset_goes_by_tma_where_it_is_aligned(machine, rows, depth, transposed, offset, via):
    """What follows K in `x` is NaN."""
    spec = spec_of(
        "in x: bf16[M, B]; in w: bf16[N, C]; in p: i32[S]; in c: f32[M, K]; out y: f32[M, N]",
        f"y[m, n] = sum(k < K, x[{rows}, {depth}] * w[n, k])",
        dims=f"B = 100, C = 80, M = 70, N = 16, K = 76, S = {offset}",
    )
    x = np.random.default_rng(0).integers(-3, 4, (70, 100)).astype("bfloat16")
    x[:, 76 + {"k": 0, "k - S": -offset}.get(depth, offset) :] = np.nan
    inputs = {"x": x, "p": np.full(offset, offset, np.int32)}
    compiled = machine.exact(spec, SMALL, inputs=inputs, place=laid("x" * transposed))
    assert transports(compiled) == [via, "TMA"]


@pytest.mark.parametrize("way", ways(["two_ctas"]))
def test_both_halves_of_an_experts_weights_go_by_tma(machine, way):
    spec = spec_of(
        "in x: bf16[M, K]; in ends: i32[E]; in up: bf16[E, 2 * I, K]; out h: f32[M, I]",
        "let pre[m, j] = sum(k, x[m, k] * up[group(m, ends), j, k])",
        "h[m, i] = relu(pre[m, i]) * pre[m, I + i]",
        dims="M = 100, K = 72, I = 44, E = 2",
    )
    schedule = schedule_of(machine, "plain" if way in ("swap", "promoted") else way)
    assert set(transports(machine.exact(spec, schedule))) == {"TMA"}


def narrowed(rows="k", condition="first[e] <= k and k < end[e]", after=""):
    return spec_of(
        "in a: bf16[K, M]; in b: bf16[K, N]; in token: i32[K]; in first: i32[E]; in end: i32[E]",
        "out y: f32[E, M, N]",
        f"y[e, m, n] = sum(k, where({condition}, a[k, m] * b[{rows}, n] {after}, 0))",
        dims="M = 40, N = 24, K = 300, E = 5",
    )


def poisoned():
    """Stretches that are short, empty, long, backwards and past the end, with NaN all round them."""
    first, end = np.int32([[-7, 9, 37, 290, 293], [5, 9, 230, 10, 2**31 - 1]])
    a, b = (np.random.default_rng(n).integers(-3, 4, (300, n)).astype("bfloat16") for n in (40, 24))
    for operand in (a, b):
        operand[5:37] = operand[230:293] = np.nan
    return {"a": a, "b": b, "first": first, "end": end, "token": np.arange(300, dtype=np.int32)}


@pytest.mark.parametrize("way", ways(["dynamic"]))
def test_a_stretch_of_rows_is_cut_by_tma_alone_and_nothing_outside_it_counts(machine, way):
    compiled = machine.exact(narrowed(), schedule_of(machine, way), inputs=poisoned())
    assert "copy" not in roles(compiled)


@pytest.mark.parametrize("way", ways(["two_ctas"]))
@pytest.mark.parametrize("rows, transposed", [("token[k]", ""), ("k", "a")])
def test_threads_mask_a_stretch_that_is_gathered_or_lies_along_the_lines(machine, way, rows, transposed):
    machine.exact(narrowed(rows), schedule_of(machine, way), inputs=poisoned(), place=laid(transposed))


@pytest.mark.parametrize("rows", [0, 9])
def test_an_empty_stretch_sums_to_zero_even_if_it_is_divided_by_its_length(machine, rows):
    spec, inputs = narrowed(condition="k < end[e]", after="/ end[e]"), {"end": np.zeros(2, np.int32)}
    inputs["a"] = np.full((rows, 40), np.nan, "bfloat16")
    kernel = machine.build(spec, SMALL, {"K": rows, "E": 2})
    assert not kernel(**kernel.example_inputs() | inputs).any()


@pytest.mark.parametrize("transposed", ["", "ab"])
def test_a_stretch_narrows_each_lap_of_an_outer_index(machine, transposed):
    spec = spec_of(
        "in a: bf16[H, K, M]; in b: bf16[H, K, N]; in s: i32; out y: f32[M, N]",
        "y[m, n] = sum(h, sum(k, where(k >= s, a[h, k, m] * b[h, k, n], 0)))",
        dims="M = 16, N = 8, K = 150, H = 2",
    )
    machine.exact(spec, SMALL | {"split_k": 3}, inputs={"s": 70}, place=laid(transposed))


def triangular(condition, masked):
    spec = load(
        spec_of(
            "in a: bf16[M, K]; in b: bf16[N, K]; out y: f32[M, N]",
            f"y[m, n] = sum(k, where({condition}, a[m, k] * b[n, k], 0))",
            dims="M = 300, N = 40, K = 328",
        )
    )
    spec.mathematics = replace(spec.mathematics, masked=frozenset(masked))
    return spec


@pytest.mark.parametrize("way", ways(["two_ctas"]))
@pytest.mark.parametrize(
    "condition, bounds",
    [
        pytest.param("k <= m", 1, marks=pytest.mark.exhaustive),
        ("k >= K - m and k < 300 - 2 * n", 2),
        pytest.param("k < m % 100 * 3", 0, marks=pytest.mark.exhaustive),
    ],
)
def test_a_triangular_product_takes_the_steps_that_any_row_of_its_cluster_needs(
    machine, way, condition, bounds
):
    spec, (m, n, k) = triangular(condition, "ab"), np.ix_(range(300), range(40), range(328))
    operands = []
    for rows, part in zip((m, n), (*condition.split(" and "), "True"), strict=False):
        values = np.random.default_rng(0).integers(-3, 4, (rows.size, 328))
        keep = np.squeeze(eval(part, {"m": m, "n": n, "k": k, "K": 328}))
        operands.append((values * keep).astype("bfloat16"))
    compiled = machine.exact(spec, schedule_of(machine, way), inputs=dict(zip("ab", operands, strict=True)))
    assert len(compiled.plan.problem.bounds) == bounds


def test_a_triangular_product_never_reads_the_steps_that_no_row_needs(machine):
    kernel = bwgen.build(triangular("k <= m", "a"), machine.arch, machine.device, SMALL, {"M": 64})
    b = np.ones((40, 328), "bfloat16")
    b[:, 64:] = np.nan
    assert (kernel(np.tri(64, 328).astype("bfloat16"), b) == np.arange(1, 65)[:, None]).all()


@pytest.mark.parametrize(
    "condition, masked",
    [("k <= m", ""), ("k <= m", "b"), ("k <= m and k >= n", "a"), ("k <= m + n", "ab"), ("k % 2 == 0", "ab")],
)
def test_a_condition_that_neither_the_loop_nor_an_operand_holds_is_not_one_kernel(condition, masked):
    with pytest.raises(SpecError):
        problem_of(triangular(condition, masked))


@pytest.mark.parametrize("scheduler", ["static", pytest.param("dynamic", marks=pytest.mark.exhaustive)])
def test_batch_axes_that_one_operand_lacks_are_further_tiles(machine, scheduler):
    spec = spec_of(
        "in x: bf16[A, B, M, K]; in w: bf16[B, H, N, K]; out y: f32[A, B, H, M, N]; out r: f32[A, B, H, M]",
        "let p[a, b, h, m, n] = sum(k, x[a, b, m, k] * w[b, h, n, k])",
        "y[a, b, h, m, n] = p[a, b, h, m, n]; r[a, b, h, m] = sum(n, p[a, b, h, m, n])",
        dims="A = 2, B = 2, H = 3, M = 70, N = 24, K = 16",
    )
    machine.exact(spec, {"tile": (64, 16, 64), "raster": 3, "scheduler": scheduler})
