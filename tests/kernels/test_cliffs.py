"""Calls that a gemm would run slowly as they stand, and the warning for those that stay slow."""

import warnings

import numpy as np
import pytest

import bwgen
from bwgen.compiler import Compiler, find_target
from bwgen.fuse import copies, folding, passes_of, problem_of, products
from bwgen.fuse.problem import Axis
from bwgen.ir.launch import Address
from bwgen.isa.targets import SM_100A
from bwgen.lang import load
from bwgen.measure.guards import Guarded
from bwgen.runtime.arrays.views import View
from bwgen.runtime.formulas import Evaluator
from bwgen.signature import Call, MemoryLayout, Size
from tests.fuse.attention_forms import FORMS, written_out
from tests.support.exact import gemm, spec_of

CUBE = {"M": 4096, "N": 4096, "K": 4096}
ACROSS, APART = MemoryLayout(0, 16), MemoryLayout(None, 2)
GATHER = spec_of(
    "in a: bf16[M, 200]; in b: bf16[N, K]; in at: i32[K]; out d: f32[M, N]",
    "d[m, n] = sum(k, a[m, at[k]] * b[n, k])",
)
BY_COLUMNS = spec_of(
    "in a: bf16[M, K]; in b: u4[K, N]; out d: f32[M, N]; d[m, n] = sum(k, a[m, k] * b[k, n])"
)
BATCH_LAST = spec_of(
    "in a: bf16[M, K, 8]; in b: bf16[N, K, 8]; out d: f32[8, M, N]",
    "d[c, m, n] = sum(k, a[m, k, c] * b[n, k, c])",
)
MIXTURE = spec_of(
    "in x: bf16[M, K]; in w: bf16[8, N, K]; in g: f32[M, 8]; out y: f32[M, N]",
    "y[m, n] = sum(e, g[m, e] * sum(k, x[m, k] * w[e, n, k]))",
)
CONVOLUTION = spec_of(
    "in x: bf16[B, M, M, K]; in w: bf16[N, 2, 2, K]; out y: f32[B, M, M, N]",
    "y[b, p, q, n] = sum(r, sum(s, sum(k, x[b, p + r - 1, q + s, k] * w[n, r, s, k])))",
    dims="B = 3, M = 5, N = 24, K = 16",
)
SHARED = "in x: bf16[B, M, K]; in w: bf16[N, K]; let h[b, m, n] = sum(k, x[b, m, k] * w[n, k])"
USES = {
    "stored": "out y: bf16[B, M, N]; y[b, m, n] = h[b, m, n]",
    "rows first": "in c: f32[B, N]; out y: f32[M, B, N]; y[m, b, n] = relu(h[b, m, n] + c[b, n]) + m",
    "with maxima": (
        "out y: f32[B, M, N]; out r: f32[B, M];y[b, m, n] = h[b, m, n]; r[b, m] = max(n, h[b, m, n])"
    ),
    "in place": "inout y: f32[B, M, N]; y[b, m, n] = y[b, m, n] + h[b, m, n]",
    "summed over rows": "out y: f32[B, N]; y[b, n] = sum(m, relu(h[b, m, n]))",
}


def passes(text, arch="sm_90a", layouts=None, **dims):
    return passes_of(load(text), Call(CUBE | dims, 132, layouts or {}), target=find_target(arch)).passes


@pytest.mark.parametrize(
    ("text", "call", "families"),
    [
        (gemm(), {"layouts": {"a": ACROSS, "b": ACROSS}}, "g"),
        (gemm("bf16", "e4m3"), {"layouts": {"b": ACROSS}, "M": 512}, "g"),
        (gemm("f32"), {"layouts": {"b": ACROSS}}, "g"),
        (gemm("e4m3"), {"layouts": {"b": ACROSS}}, "rg"),
        (gemm("e4m3"), {"layouts": {"b": ACROSS}, "arch": "sm_100a"}, "g"),
        (gemm("f32", "f32", "f32", "precision = tf32"), {"layouts": {"a": ACROSS}}, "rg"),
        (gemm(), {"layouts": {"a": APART}}, "rg"),
        (gemm(), {"K": 50257}, "rrg"),
        (gemm(), {"M": 100, "N": 100, "K": 257}, "g"),
        (gemm(), {"M": 16, "K": 4097}, "rrg"),
        (GATHER, {}, "rg"),
        (BATCH_LAST, {}, "rrg"),
        (BY_COLUMNS, {"M": 16}, "rg"),
        (BY_COLUMNS, {"arch": "sm_100a"}, "rg"),
    ],
)
def test_an_operand_is_copied_if_only_threads_could_load_it_and_it_is_large(text, call, families):
    assert "".join(each.family[0] for each in passes(text, **call)) == families


@pytest.mark.parametrize(
    ("text", "dims", "early"),
    [
        (GATHER, CUBE, False),
        (GATHER, CUBE | {"M": 8}, True),
        (BATCH_LAST, {"M": 512, "N": 512}, False),
        (gemm(), {"K": 4097}, True),
    ],
    ids=["gather", "small gather", "transpose", "odd K"],
)
def test_a_large_transpose_or_gather_waits_for_every_sm(text, dims, early):
    first, *_, product = bwgen.compile(text, "sm_90a", dims=CUBE | dims).passes
    assert (first.launch.starts_early, product.launch.starts_early) == (early, True)


@pytest.fixture
def eager(monkeypatch):
    """So that calls small enough to simulate are cut as large ones."""
    monkeypatch.setattr(copies, "_FEWEST_LOADS", 0)
    monkeypatch.setattr(folding, "_FEWEST_SAVED", 0)


@pytest.mark.parametrize(
    ("text", "depth", "place"),
    [
        (gemm(), 37, lambda _, array: Guarded(array)),
        (gemm("e4m3"), 48, lambda _, array: Guarded(array, (1, 0), padding=1)),
        (GATHER, 40, lambda _, array: Guarded(array)),
        (BY_COLUMNS, 40, lambda _, array: Guarded(array)),
        (BATCH_LAST, 16, lambda _, array: Guarded(array)),
    ],
    ids=["odd K", "transposed", "gathered", "4 bits", "batch last"],
)
def test_a_product_of_copies_is_exact(machine, eager, text, depth, place):
    compiled = machine.exact(text, dims={"M": 20, "N": 24, "K": depth}, place=place)
    assert compiled.passes[0].family == "rows"
    assert all(str(load.via).startswith("TMA") for load in compiled.plan.loads)


def shared_weights(use):
    return spec_of(SHARED, USES[use], dims="B = 30, M = 5, N = 24, K = 32")


@pytest.mark.parametrize(
    ("rows", "is_nested", "is_folded"),
    [(1, True, True), (1000, True, True), (256, True, False), (150, False, True), (1000, False, False)],
)
def test_batches_that_share_their_weights_fill_tiles_together(rows, is_nested, is_folded):
    layouts = {"x": MemoryLayout(2, 128, is_nested=is_nested)}
    (only,) = passes(shared_weights("stored"), layouts=layouts, B=64, M=rows)
    assert len(only.spec.mathematics.equations[0].indices) == (2 if is_folded else 3)


@pytest.mark.parametrize("use", USES)
def test_batches_that_share_their_weights_are_exact(machine, eager, use):
    compiled = machine.exact(shared_weights(use))
    assert (not compiled.plan.problem.batch_axes) == (use != "summed over rows")


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2)], ids=["dense", "rows first"])
def test_tma_takes_batches_as_rows_if_no_gap_parts_them(machine, eager, rows, order):
    def place(name, array):
        return Guarded(array, order if name == "x" else None)

    plan = machine.exact(shared_weights("in place"), {"swap": 0}, {"M": rows}, place=place).plan
    assert str(plan.a.load.via).startswith("TMA") == (order[0] == 0 or rows == 1)
    assert plan.epilogue.outputs[0].tma and plan.epilogue.inputs


def test_a_kernel_that_takes_batches_as_rows_refuses_gaps_between_them(eager):
    compiled = bwgen.compile(shared_weights("stored"))
    dims, (gaps,) = compiled.spec.dims, [x for x in compiled.launch.requirements if "of `x` leaves" in x.text]
    x = np.zeros((30, 10, 32), np.uint16)
    views = [{Address("x"): View.of(each)} for each in (x[:, ::2], x[:, :5])]
    assert [bool(Evaluator(dims, each, 0)(gaps.zero)) for each in views] == [False, True]


def test_the_images_of_a_convolution_fill_tiles_together(machine, eager):
    assert not machine.exact(CONVOLUTION).plan.problem.batch_axes


def test_a_product_is_stored_if_its_tiles_would_be_as_narrow_as_a_short_reduction():
    product, total = passes(MIXTURE)
    assert (total.family, problem_of(product.spec).sizes[Axis.N]) == ("rows", Size("N"))
    assert len(passes(MIXTURE, K=32)) == 1


REPEATED = spec_of(
    "in a: bf16[M, K]; in b: bf16[N, K]; in g: f32[M, 2 * N]; out r: f32[M]",
    "r[m] = relu(sum(j, g[m, j] * relu(sum(k, a[m, k] * b[j / 2, k]))))",
)


def test_a_product_whose_neighbours_are_equal_is_multiplied_once(machine, monkeypatch):
    sizes = {Size("M"), Size("N"), Size("K")}
    assert {*problem_of(passes(REPEATED)[0].spec).sizes.values()} == sizes
    monkeypatch.setattr(products.Products, "is_large", lambda *_: True)
    compiled = machine.exact(REPEATED, dims={"M": 20, "N": 12, "K": 16})
    assert {*compiled.plan.problem.sizes.values()} == sizes


BY_TWO_ROWS = spec_of(
    "in a: bf16[3, M, K]; in b: bf16[3, N, K]; in e: i32[3]; in f: i32[3]; out d: f32[M, N]",
    "d[m, n] = sum(k, a[group(n, f), m, k] * b[group(m, e), n, k])",
)


@pytest.mark.parametrize(
    ("text", "dims", "words"),
    [
        (BY_COLUMNS, CUBE | {"M": 16}, "cannot take `b` as it lies"),
        (written_out(FORMS["f32"]), {"S": 4096, "T": 4096}, "attention of line 3"),
        (BY_TWO_ROWS, CUBE, "cannot compute the product of line 4"),
    ],
    ids=["layout", "scores", "threads"],
)
def test_a_slow_path_warns_once_at_the_callers_line(text, dims, words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiler = Compiler(load(text), SM_100A)
        compiler.compile(Call(compiler.spec.dims, 8))
        assert not caught  # at small sizes
        for sms in (8, 148):
            compiler.compile(Call(compiler.spec.dims | dims, sms))
    (warning,) = caught
    assert (warning.category, warning.filename) == (bwgen.SlowPathWarning, __file__)
    assert words in str(warning.message)


@pytest.mark.parametrize("weight", ["(w[n, k] - z[n, k / 128])", "w[n, k]", "t[w[n, k]]"])
def test_the_backward_pass_of_a_quantized_layer_does_not_warn_of_the_forward_layout(weight):
    others = {"z": "u8[N, K / 128]", "t": "f32[16]"}
    forward = spec_of(
        "in x: bf16[M, K]; in w: u4[N, K]; in s: f16[N, K / 128]; out y: bf16[M, N]",
        *(f"in {name}: {type}" for name, type in others.items() if f"{name}[" in weight),
        f"y[m, n] = sum(k, x[m, k] * {weight} * s[n, k / 128])",
    )
    cut = passes_of(load(bwgen.grad(forward, ["x"])[1]), Call(CUBE | {"M": 16}, 132), target=SM_100A)
    assert not cut.slow_paths and [each.family for each in cut.passes] == ["rows", "gemm"]
