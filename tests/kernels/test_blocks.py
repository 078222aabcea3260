"""Epilogues that look across a block of columns, scatter, add, pack, or reduce by a rule with a state."""

import numpy as np
import pytest

import bwgen
from bwgen import formats
from bwgen.errors import ScheduleError, SpecError
from bwgen.fuse import problem_of
from bwgen.lang import load
from bwgen.measure.guards import Guarded
from bwgen.runtime.cuda.nvrtc import assemble
from tests.support.exact import dense, guarded_run, spec_of

DIMS = "M = 40, N = 200, K = 24"
FLAT = "in a: bf16[M, K]; in b: bf16[N, K]; let p[m, n] = sum(k, a[m, k] * b[n, k])"
GATED = f"{FLAT}; in u: bf16[N, K]; let h[m, n] = p[m, n] * sum(k, a[m, k] * u[n, k])"
ANGLES = "in cs: f32[50, 64]; in sn: f32[50, 64]; in position: i32[M]"


def heads(size=128, type="bf16"):
    return f"in a: {type}[M, K]; in w: {type}[H, {size}, K]; let p[m, h, d] = sum(k, a[m, k] * w[h, d, k])"


def flat(*lines):
    return spec_of(*lines, dims=DIMS)


def by_head(*lines):
    return spec_of(*lines, dims="M = 40, H = 2, K = 24")


def quantised(of, block, scale, element, largest, storage=""):
    return (
        f"out s: {scale}[M, N / {block}] {storage}; out y: {element}[M, N]",
        f"let top[m, g] = max(i < {block}, abs({of}[m, {block} * g + i])) / {largest}",
        f"s[m, g] = top[m, g]; y[m, n] = {of}[m, n] / {scale}(top[m, n / {block}])",
    )


def rotated(of, half=64):
    turned = f"where(d < {half}, -{of}[m, h, d + {half}], {of}[m, h, d - {half}])"
    return f"{of}[m, h, d] * cs[position[m], d % {half}] + {turned} * sn[position[m], d % {half}]"


NORMED = "in gain: f32[128]; let q[m, h, d] = p[m, h, d] * rsqrt(mean(c, p[m, h, c] ** 2) + 1e-6) * gain[d]"
TURNED = "where(n % 128 < 64, -{0}[m, n + 64], {0}[m, n - 64])"

# Each with its block, and how many products it takes.
BLOCKS = {
    "mxfp8": (flat(GATED, *quantised("h", 32, "e8m0", "e4m3", 448, "blocked")), 32, 2),
    "nvfp4": (flat(FLAT, *quantised("p", 16, "e4m3", "e2m1", 6, "blocked")), 16, 1),
    "mxfp6": (flat(FLAT, *quantised("p", 32, "e8m0", "e3m2", 28)), 32, 1),
    "fp8 for each 128": (flat(GATED, *quantised("h", 128, "f32", "e4m3", 448)), 128, 2),
    "rope into a cache": (
        by_head(
            heads(),
            ANGLES,
            "in slot: i32[M]; inout y: bf16[99, H, 128]",
            f"y[slot[m], h, d] = {rotated('p')}",
        ),
        128,
        1,
    ),
    "norm and rope": (
        by_head(
            heads(),
            ANGLES,
            NORMED,
            f"out y: bf16[M, H, 128]; out r: f32[M, H]; y[m, h, d] = {rotated('q')}",
            "r[m, h] = mean(c, p[m, h, c] ** 2)",
        ),
        128,
        1,
    ),
    "heads of 96": (
        by_head(heads(96), ANGLES, f"out y: f32[M, H, 96]; y[m, h, d] = {rotated('p', 48)}"),
        96,
        1,
    ),
    "part of a head": (
        by_head(
            heads(64),
            ANGLES,
            f"out y: f16[M, H, 64]; y[m, h, d] = where(d < 32, {rotated('p', 16)}, p[m, h, d])",
        ),
        64,
        1,
    ),
    "flat heads": (
        flat(
            FLAT,
            ANGLES,
            "let q[m, n] = p[m, n] * rsqrt(mean(c < 128, p[m, n / 128 * 128 + c] ** 2) + 1)",
            f"out y: bf16[M, N]; y[m, n] = q[m, n] * cs[position[m], n % 64] + {TURNED.format('q')}",
        ),
        128,
        1,
    ),
    "interleaved pairs": (
        flat(
            FLAT,
            ANGLES,
            "let turned[m, n] = where(n % 2 == 0, -p[m, n + 1], p[m, n - 1]); out y: f32[M, N]",
            "y[m, n] = p[m, n] * cs[position[m], n % 64 / 2] + turned[m, n] * sn[position[m], n % 32]",
        ),
        64,
        1,
    ),
    "group norm with a residual": (
        flat(
            FLAT,
            "in c: bf16[M, N]; out y: f32[M, N]; out r: f32[N]; let t[m, n] = p[m, n] + c[m, n] + 1",
            "let centred[m, n] = t[m, n] - mean(i < 16, t[m, n - n % 16 + i])",
            "y[m, n] = centred[m, n] * rsqrt(mean(j < 16, centred[m, 16 * (n / 16) + j] ** 2) + 1)",
            "r[n] = sum(m, centred[m, n])",
        ),
        16,
        1,
    ),
    "softmax of a head": (
        by_head(heads(64), "out y: f32[M, H, 64]; y[m, h, d] = softmax(d, p[m, h, d])"),
        64,
        1,
    ),
    "pooled alone": (
        flat(
            FLAT,
            "out at: i32[M, N / 8]; out low: f32[M, N / 64]; out r: f32[M]",
            "at[m, g] = argmax(i < 8, p[m, 8 * g + i]); low[m, g] = min(i < 64, p[m, 64 * g + i] + i)",
            "r[m] = sum(n, p[m, n] - max(i < 8, p[m, n / 8 * 8 + i]))",
        ),
        64,
        1,
    ),
    "blocks of rows": (
        flat(FLAT, "out y: f32[M, N]; y[m, n] = p[m, n] - max(i < 16, p[m / 16 * 16 + i, n])"),
        16,
        1,
    ),
}
SLOTS = {"slot": np.array([-1, 99, *range(97, 21, -2)], np.int32)}


def inputs_of(spec, rows=40):
    return (
        {"slot": np.resize(np.append(SLOTS["slot"], [-7] * rows), rows).astype(np.int32)}
        if "slot" in spec
        else {}
    )


@pytest.mark.parametrize("name", BLOCKS)
def test_an_epilogue_looks_across_a_block_without_multiplying_again(machine, name):
    spec, block, products = BLOCKS[name]
    problem = problem_of(load(spec))
    assert (problem.block, len(problem.b)) == (block, products)
    machine.judged(spec, inputs=inputs_of(spec))


def askew(name, array):
    """Only the epilogue's tensors: with their axes reversed, or else off their alignment."""
    if name in ("y", "sn"):
        return Guarded(array, range(array.ndim)[::-1])
    return Guarded(array, padding=1, shift=1) if name in ("cs", "c", "s", "gain") else Guarded(array)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("variant", ["two CTAs", "split", "ragged", "whole", "askew"])
def test_blocks_are_right_under_any_schedule(machine, name, variant):
    spec, block, _ = BLOCKS[name]
    schedule, dims = {
        "two CTAs": (machine.two_ctas(n=max(block, 32)), {"M": 300, "N": 72}),
        "split": ({"split_k": 3}, {"M": 70, "N": 130, "K": 400}),
        "ragged": (None, {"M": 3, "N": 37, "K": 5}),
        "whole": (None, {"M": 256, "N": 256}),
        "askew": (None, {"M": 40}),
    }[variant]
    dims = {dim: size for dim, size in dims.items() if dim in load(spec).dims}
    machine.judged(
        spec, schedule, dims, inputs=inputs_of(spec, dims["M"]), place=askew if variant == "askew" else dense
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_large_call_with_blocks_does_not_spill(arch, name):
    spec = load(BLOCKS[name][0])
    dims = {dim: size for dim, size in {"M": 8192, "N": 6144, "K": 4096, "H": 48}.items() if dim in spec.dims}
    compiled = bwgen.compile(spec, arch, dims=dims)
    assembled = assemble(compiled.kernel_source, compiled.target)
    assert not assembled.spill_bytes and not assembled.notes


def test_the_padding_of_blocked_scales_is_zero_and_a_block_of_zeros_stays_zero(machine):
    kernel = machine.build(BLOCKS["mxfp8"][0], {"split_k": 2}, {"K": 200})
    given = kernel.example_inputs()
    given["b"][32:64] = 0
    _, outputs = guarded_run(kernel, given)
    scales = formats.unblock_scales(outputs["s"], (40, 7))
    np.testing.assert_array_equal(outputs["s"].view(np.uint8), formats.block_scales(scales).view(np.uint8))
    assert not scales[:, 1].view(np.uint8).any() and not outputs["y"][:, 32:64].astype(np.float32).any()


@pytest.mark.parametrize("schedule", [{"tile": (128, 48, 64)}, {"slice": 16}, {"swap": 1}], ids=str)
def test_a_schedule_that_would_cut_a_block_is_refused_with_a_fix(machine, schedule):
    spec = BLOCKS["mxfp6"][0]
    with pytest.raises(ScheduleError) as raised:
        bwgen.compile(spec, machine.arch, schedule=schedule)
    bwgen.compile(spec, machine.arch, schedule=schedule | raised.value.suggestions[0])


@pytest.mark.parametrize(
    "lines",
    [
        "out y: f32[M, N]; y[m, n] = p[m, n] * p[m, n + 1]",  # the next block's first column
        "out y: f32[M, N]; y[m, n] = p[m, n] * where(n % 4 < 2, p[m, n + 2], p[m, n - 2])",  # another lane's
        "out y: f32[M, N]; y[m, n] = max(i < 32, p[m, n + i])",
        "out y: f32[M, N]; y[m, n] = max(i < 32, p[m, n / 32 * 32 + i] * p[m, n])",
        "out y: f32[M, N]; y[m, n] = max(i < 32, p[m, n / 32 * 32 + i] * n)",
        "out y: f32[M, N]; y[m, n] = max(i < 32, p[m, n / 32 * 32 + i + 8])",
        "out y: f32[M, N]; y[m, n] = p[m, n] / max(i < 256, p[m, n / 256 * 256 + i])",
        "out y: f32[M, N / 16]; y[m, g] = max(i < 32, p[m, 16 * g + i])",
        "in t: i32[N]; out y: f32[M, N / 8]; y[m, g] = max(i < 8, sum(k, a[m, k] * b[t[8 * g + i], k]))",
        "inout y: f32[M, N / 8]; y[m, g] = y[m, g] + max(i < 8, p[m, 8 * g + i])",
        "in t: i32[M]; out y: f32[M, N]; y[t[m], n] += p[m, n]",
        "in t: i32[M]; inout y: bf16[M, N]; y[t[m], n] += p[m, n]",
        "in t: i32[M]; inout y: i32[M, N]; y[t[m], n] += p[m, n]",
        "in t: i32[M]; inout y: f32[M, N]; y[t[m], n] = y[t[m], n] + p[m, n]",
        "in t: i32[N]; inout y: e2m1[M, N]; y[m, t[n]] = p[m, n]",
        "out y: f32[M, N]; out z: f32[M, N]; y[m, n] = p[m, n]; z[m, n] = y[m, n]",
    ],
)
def test_what_one_tile_cannot_do_is_left_to_further_passes(lines):
    spec = load(flat(FLAT, lines))
    with pytest.raises(SpecError):
        problem_of(spec)


STORES = {
    "rows added": "in t: i32[M]; inout y: f32[30, N]; y[t[m] - 3, n] += p[m, n]",
    "integers added": "in t: i32[N]; inout y: i32[M, 9]; y[m, t[n] % 11 - 1] += i32(p[m, n])",
    "added in place": "inout y: f32[M, N]; y[m, n] += p[m, n]; y[m - 2, n] += 2 * p[m, n]",
    "a reduction added": "in t: i32[M]; inout y: f32[30]; y[t[m]] += max(n, p[m, n])",
    "rows scattered": "in slot: i32[M]; inout y: bf16[99, N]; y[slot[m], n] = p[m, n]",
    "transposed": "in slot: i32[M]; inout y: f16[N, 99]; y[n, slot[m]] = p[m, n]",
    "packed": "in slot: i32[M]; inout y: i4[99, N]; out z: e2m3[N, M];"
    "y[slot[m], n] = p[m, n]; z[n, m] = p[m, n]",
    "narrow reads": "in c: e2m1[M, N]; in e: e2m3[N]; in s: e8m0[M, N / 32] blocked; out y: f32[M, N];"
    "y[m, n] = p[m, n] + c[m, n] * s[m, n / 32] + e[n]",
    "gathered reads": "in t: i32[M]; in c: bf16[30, N]; out y: f32[M, N]; y[m, n] = p[m, n] + c[t[m] - 3, n]",
}


def check_store(machine, name, schedule=None, dims=None):
    spec = flat(FLAT, STORES[name])
    problem_of(load(spec))
    machine.exact(spec, schedule, dims, inputs=inputs_of(spec, (dims or {}).get("M", 40)))


@pytest.mark.parametrize("name", STORES)
def test_a_store_goes_to_its_computed_place_and_none_out_of_range(machine, name):
    check_store(machine, name, {"swap": 0}, {"N": 72})


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", STORES)
def test_such_stores_are_right_under_any_schedule(machine, name):
    check_store(machine, name, {"swap": 1}, {"M": 19, "N": 136})
    check_store(machine, name, machine.two_ctas(), {"M": 259, "N": 37})
    check_store(machine, name, {"split_k": 3}, {"N": 66, "K": 400})


def test_experts_add_their_rows_into_each_token(machine):
    spec = spec_of(
        "in a: bf16[M, K]; in w: bf16[3, N, K]; in ends: i32[3]; in t: i32[M]; inout y: f32[20, N]",
        "y[t[m], n] += sum(k, a[m, k] * w[group(m, ends), n, k])",
        dims="M = 90, N = 72, K = 24",
    )
    assert "red.global.add.v4.f32" in machine.exact(spec, {"swap": 0}).ptx


@pytest.mark.parametrize("over, kept", [("m", "n"), ("n", "m")])
def test_min_argmax_and_logsumexp_merge_across_tiles(machine, over, kept):
    size = kept.upper()
    spec = flat(
        f"{FLAT}; in c: f32[M, N]; out low: f32[{size}]; out at: i32[{size}]; out lse: f32[{size}]",
        *(
            f"{name}[{kept}] = {function}({over}, p[m, n] + c[m, n])"
            for name, function in {"low": "min", "at": "argmax", "lse": "logsumexp"}.items()
        ),
    )
    assert len(problem_of(load(spec)).reductions) == 3
    lines = np.random.default_rng(0).integers(-3, 3, (8, 150)).astype(np.float32)  # with many ties
    lines[0], lines[1, :70], lines[2, 9:], lines[3] = -np.inf, -np.inf, -1e30, -3e38
    lines[4, [99, 140]], lines[5, [77, 130]], lines[6] = np.inf, np.nan, 1e4 * np.arange(150)
    dims = {over.upper(): 150, size: 8}
    kernel = machine.build(spec, {"tile": (64, 32, 64)}, dims)
    given = kernel.example_inputs() | {"c": lines if over == "n" else lines.T.copy()}
    given["a"][...] = 0
    _, found = guarded_run(kernel, given)
    np.testing.assert_array_equal(found["low"], lines.min(1))
    np.testing.assert_array_equal(found["at"], lines.argmax(1))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found["lse"], np.logaddexp.reduce(lines.astype(np.float64), 1), rtol=1e-6)
