"""Kinds of fault that users of other attention kernels have reported, with results worked out on paper.

With q = 0 all scores are equal, so a row is the mean of the values that it sees.
"""

from math import inf, log

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bwgen
from bwgen.measure.guards import Guarded
from bwgen.reference.examples import example_inputs
from bwgen.reference.judge import judge
from bwgen.runtime.formulas import Evaluator
from tests.support.exact import dense, guarded_run, sample, spec_of
from tests.support.given import Given

CAUSAL = "j <= i + T - S"
PRODUCT = "sum(d, q[i, d] * k[j, d])"


def one_head(mask="j >= 0", score=PRODUCT, *lines):
    return spec_of(
        "in q: f16[S, D]; in k: f16[T, D]; in v: f16[T, E]; out o: f32[S, E]; out lse: f32[S]",
        *lines,
        f"let s[i, j] = where({mask}, {score}, -inf)",
        "o[i, e] = sum(j, softmax(j, s[i, j]) * v[j, e])",
        "lse[i] = logsumexp(j, s[i, j])",
        dims="S = 8, T = 8, D = 16, E = 16",
    )


PACKED = spec_of(
    "in q: bf16[S, H, D]; in k: bf16[T, G, D]; in v: bf16[T, G, D]",
    "in q_ends: i32[B]; in k_ends: i32[B]; out o: bf16[S, H, D]; out lse: f32[H, S]",
    "let own[i] = group(i, q_ends)",
    "let score[h, i, j] = sum(d, q[i, h, d] * k[j, h / (H / G), d]) / sqrt(D)",
    "let s[h, i, j] = where(own[i] < B and group(j, k_ends) == own[i], score[h, i, j], -inf)",
    "o[i, h, e] = sum(j, softmax(j, s[h, i, j]) * v[j, h / (H / G), e])",
    "lse[h, i] = logsumexp(j, s[h, i, j])",
    dims="B = 1, H = 1, G = 1, S = 8, T = 8, D = 16",
)


class Run(Given):
    """A spec that has one attention pass, and example inputs that a test may change."""

    def __init__(self, machine, spec, sms=8, schedule=None, **dims):
        self.kernel = bwgen.build(spec, machine.arch, machine.device, schedule, dims, sms=sms)
        self.given = example_inputs(self.kernel.spec, self.kernel.dims)

    def outputs(self, place=dense):
        self.compiled, outputs = guarded_run(self.kernel, self.given, place)
        (self.problem,) = (each.plan.problem for each in self.compiled.passes if each.family == "attention")
        return {name: array.astype(float) for name, array in outputs.items()}

    def judged(self, place=dense):
        outputs = self.outputs(place)
        verdict = judge(self.kernel.spec, self.kernel.dims, self.given, outputs)
        assert verdict.passed, verdict.text
        assert not any(np.isnan(array).any() for array in outputs.values())
        return outputs

    @property
    def parts(self):
        return self.problem.sizes[self.problem.parts].times if self.problem.parts else 1


def column(values):
    return np.array(values, float)[:, None]


def assert_rows(output, rows):
    assert_allclose(output, np.broadcast_to(column(rows), output.shape), rtol=1e-5, atol=1e-6)


def assert_same(first, second):
    assert {name: x.tobytes() for name, x in first.items()} == {n: x.tobytes() for n, x in second.items()}


def test_a_query_that_sees_no_key_gives_zero_and_a_logsumexp_of_minus_infinity(machine):
    outputs = Run(machine, one_head(CAUSAL), S=5, T=2).set(q=0, v=column([1, 3])).outputs()
    assert_rows(outputs["o"], [0, 0, 0, 1, 2])
    assert_allclose(outputs["lse"], [-inf, -inf, -inf, 0, log(2)], atol=1e-6)


def test_nan_in_the_unused_slots_of_a_cache_changes_no_bit(machine):
    run = Run(machine, one_head("j < used", PRODUCT, "in used: i32"), S=1, T=128).set(used=40)
    run.given["k"][40:] = run.given["v"][40:] = 0
    clean = run.outputs()
    run.given["k"][40:] = run.given["v"][40:] = np.nan
    assert_same(run.judged(), clean)


def test_nan_in_the_rest_of_a_latent_caches_last_page_changes_no_bit(machine):
    spec = sample("latent").replace("64", "4")
    run = Run(machine, spec, B=1, H=2, T=16, Pages=5).set(table=[3, 0, 2, 4], length=9, scale=0.1)
    cache = run.given["cache"]
    cache[2, 1:] = cache[[1, 4]] = 0
    clean = run.outputs()
    cache[2, 1:] = cache[[1, 4]] = np.nan
    assert_same(run.judged(), clean)


def test_packed_sequences_may_have_no_queries_or_no_keys(machine):
    run = Run(machine, PACKED, B=4, S=100, T=160, D=256)
    outputs = run.set(q_ends=[0, 70, 100, 100], k_ends=[50, 140, 140, 160]).judged()
    assert outputs["o"][:70].any() and not outputs["o"][70:].any()


def test_rows_past_the_last_sequence_are_zero_whatever_they_hold(machine):
    run = Run(machine, PACKED, B=2, S=256, T=256).set(q_ends=[90, 200], k_ends=[90, 200])
    for name in "qkv":
        run.given[name][200:] = np.nan
    outputs = run.judged()
    assert not outputs["o"][200:].any() and (outputs["lse"][:, 200:] == -inf).all()


def test_nan_in_one_packed_sequence_reaches_no_other(machine):
    run = Run(machine, PACKED, B=3, S=30, T=30).set(q_ends=[10, 20, 30], k_ends=[10, 20, 30])
    clean = run.judged()["o"]
    for name in "qkv":
        run.given[name][10:20] = np.nan
    assert_array_equal(np.delete(run.outputs()["o"], np.s_[10:20], 0), np.delete(clean, np.s_[10:20], 0))


def test_a_tile_that_sees_no_key_takes_no_nan_from_another_sequence(machine):
    run = Run(machine, PACKED, B=2, S=20, T=10).set(q_ends=[10, 20], k_ends=[10, 10], v=np.nan)
    assert not run.outputs()["o"][10:].any()


@pytest.mark.exhaustive
def test_a_tile_that_sees_no_key_takes_no_nan_from_before_its_sequence(machine):
    run = Run(machine, one_head("start <= j and j <= i", PRODUCT, "in start: i32"), S=260, T=260)
    run.set(start=258).given["v"][:258] = np.nan
    assert not run.judged()["o"][:258].any()


def test_the_unused_rows_between_sequences_are_zero_whatever_they_hold(machine):
    lines = "in ends: i32[3]; in used: i32[3]", "let start[i] = ends[group(i, ends) - 1]"
    inside = "i < start[i] + used[group(i, ends)] and start[i] <= j and j < start[i] + used[group(i, ends)]"
    run = Run(machine, one_head(inside, PRODUCT, *lines), S=24, T=24).set(ends=[8, 16, 24], used=[5, 8, 1])
    unused = [5, 6, 7, *range(17, 24)]
    for name in "qkv":
        run.given[name][unused] = np.nan
    assert not run.judged()["o"][unused].any()


def test_decoding_needs_neither_a_query_for_each_sequence_nor_heads_in_powers_of_two(machine):
    Run(machine, PACKED, B=3, H=12, G=2, S=2, T=11).set(q_ends=[1, 1, 2], k_ends=[4, 4, 11]).judged()


def test_parts_of_the_keys_reach_the_last_key_when_only_the_first_is_bounded(machine):
    run = Run(machine, one_head("j >= i - 33"), sms=4, S=64, T=1100).set(q=0, v=column(range(1100)))
    assert_rows(run.outputs()["o"], [(max(0, i - 33) + 1099) / 2 for i in range(64)])
    assert run.parts == 4


def test_a_window_of_four_has_four_keys(machine):
    run = Run(machine, one_head("j <= i and i - j < 4")).set(q=0, v=column(range(8)))
    assert_rows(run.outputs()["o"], [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5])


def test_the_rest_of_a_page_takes_no_weight(machine):
    run = Run(machine, sample("paged"), B=1, H=2, G=1, T=64, Pages=4, D=16).set(q=0, v=1, length=17)
    assert (run.outputs()["o"] == 1).all()


SINK = spec_of(
    "in q: f16[S, D]; in k: f16[T, D]; in v: f16[T, D]; in sink: f32; in first: i32",
    "out o: f32[S, D]; out lse: f32[S]",
    f"let s[i, j] = where(j >= first, 20 * tanh({PRODUCT} / 20), -inf)",
    "let whole[i] = log(exp(sink) + sum(j, exp(s[i, j])))",
    "o[i, e] = sum(j, exp(s[i, j] - whole[i]) * v[j, e])",
    "lse[i] = whole[i]",
    dims="S = 1, T = 2048, D = 16",
)


@pytest.mark.parametrize("keys", [200, 2048])
def test_a_sink_counts_once_however_many_parts_the_keys_have(machine, keys):
    run = Run(machine, SINK, T=keys).set(q=0, v=1, sink=0.0, first=keys - 3)
    outputs = run.outputs()
    assert run.parts == {200: 1, 2048: 8}[keys]
    assert_rows(outputs["o"], [0.75])
    assert_allclose(outputs["lse"], log(4), rtol=1e-5)
    outputs = run.set(sink=0.5, first=keys).outputs()
    assert_rows(outputs["o"], [0])
    assert_allclose(outputs["lse"], 0.5, rtol=1e-5)


def test_a_sink_takes_half_of_the_weight_of_one_key_at_latent_sizes(machine):
    spec = spec_of(
        "in q: bf16[S, 576]; in c: bf16[T, 576]; in sink: f32; out o: f32[S, 512]",
        "let s[i, j] = sum(d, q[i, d] * c[j, d]); let v[j, d] = c[j, d]",
        "o[i, e] = sigmoid(logsumexp(j, s[i, j]) - sink) * sum(j, softmax(j, s[i, j]) * v[j, e])",
        dims="S = 1, T = 1",
    )
    assert_rows(Run(machine, spec).set(q=0, c=1, sink=0.0).outputs()["o"], [0.5])


def test_empty_parts_of_the_keys_merge_to_nothing(machine):
    """Each query sees one key or none, and between them they have all of the parts."""
    run = Run(machine, one_head("j == 400 * i - 100"), sms=4, S=4, T=1024).set(q=0, k=0, v=5)
    run.given["q"][:, 0] = run.given["k"][:, 0] = 1
    outputs = run.outputs()
    assert run.parts == 4
    assert_rows(outputs["o"], [0, 5, 5, 0])
    assert_allclose(outputs["lse"], [-inf, 1, 1, -inf], rtol=1e-5)


def test_two_calls_merge_through_their_logsumexps(machine):
    chunks = [Run(machine, one_head(), S=1, T=keys).set(q=0, v=v).outputs() for keys, v in ((3, 0), (1, 4))]
    weights = np.exp([each["lse"][0] for each in chunks])
    assert_allclose(weights, [3, 1], rtol=1e-5)
    assert_rows(sum(w * each["o"] for w, each in zip(weights, chunks, strict=True)) / weights.sum(), [1])


def test_the_first_half_of_a_cache_is_as_a_copy_of_it_after_a_call_on_the_whole(machine):
    kernel = machine.build(sample("attention"), dims={"B": 1, "H": 2, "G": 2, "S": 8, "T": 256, "D": 16})
    q, k, v = kernel.example_inputs().values()
    kernel(q, k, v)
    k[:, :, 128:] = v[:, :, 128:] = np.nan
    halves = k[:, :, :128], v[:, :, :128]
    assert kernel.check(q, *halves).passed
    assert_array_equal(kernel(q, *halves)[1], kernel(q, *(half.copy() for half in halves))[1])


def test_paged_prefill_has_the_same_bits_after_a_call_on_nan(machine):
    """The simulator also starts each call with rubbish in the workspace, registers and shared memory."""
    spec = spec_of(
        "in q: bf16[S, H, D]; in k: bf16[Pages, 16, D]; in v: bf16[Pages, 16, D]; in table: i32[B, T / 16]",
        "in ends: i32[B]; in length: i32[B]; out o: bf16[S, H, D]",
        "let own[i] = group(i, ends)",
        "let score[h, i, j] = sum(d, q[i, h, d] * k[table[own[i], j / 16], j % 16, d])",
        "let s[h, i, j] = where(j - length[own[i]] <= i - ends[own[i]], score[h, i, j], -inf)",
        "o[i, h, e] = sum(j, softmax(j, s[h, i, j]) * v[table[own[i], j / 16], j % 16, e])",
        dims="B = 2, H = 2, S = 44, T = 64, Pages = 8, D = 16",
    )
    run = Run(machine, spec).set(ends=[33, 44], length=[50, 11])
    fresh, given = run.judged(), run.given
    run.given = given | {name: np.full_like(given[name], np.nan) for name in "qkv"}
    assert np.isnan(run.outputs()["o"]).all()
    run.given = given
    assert_same(run.outputs(), fresh)


@pytest.mark.parametrize(("rise", "scale"), [(20, 1.0), (-20, 1.0), (20, -1.0), (-20, -1.0), (5000, 1.0)])
def test_scores_may_rise_or_fall_steeply_from_block_to_block(machine, rise, scale):
    run = Run(machine, one_head("j >= 0", f"scale * {PRODUCT}", "in scale: f32"), S=2, T=384).set(scale=scale)
    run.given["q"][:, 0], run.given["k"][:, 0] = 1, np.arange(384) // 128 * rise
    run.judged()


def test_transposed_and_padded_tensors_need_no_copy(machine):
    run = Run(machine, one_head(CAUSAL), S=24, T=40)
    run.judged(lambda name, array: Guarded(array, range(array.ndim)[::-1], padding=8))
    assert len(run.compiled.passes) == 1


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("name", ["attention", "block_sparse", "fp8_attention", "varlen", "window_sinks"])
def test_the_workspace_is_linear_in_the_length(name, arch):
    spec = bwgen.compile(sample(name), arch).spec

    def workspace(tokens):
        dims = spec.dims | {dim: tokens for dim in "ST" if dim in spec.dims}
        return Evaluator(dims, {}, 0)(bwgen.compile(sample(name), arch, dims=dims).temporaries.size)

    assert workspace(131_072) <= 2 * workspace(65_536) <= 131_072 * 4096


def test_the_ragged_end_of_a_padded_row_is_stored_from_its_own_slice(machine):
    tensors = "in x: bf16[M, K]; in a: bf16[R, K]; in b: bf16[N, R]; out y: f32[M, N]"
    chain = "y[m, n] = sum(r, relu(sum(k, x[m, k] * a[r, k])) * b[n, r])"
    spec = spec_of(tensors, chain, dims="M = 37, N = 39, K = 40, R = 16")
    machine.judged(spec, place=lambda name, array: Guarded(array, padding=name == "y"))


LENGTHS = spec_of(
    "in q: f16[B, H, S, D]; in k: f16[B, H, T, D]; in length: i32[B]; in reach: i32[H]",
    "out o: f32[B, H, S, D]; out lse: f32[B, H, S]; out peak: f32[B, H, S]",
    "let product[b, h, i, j] = sum(d, q[b, h, i, d] * k[b, h, j, d])",
    "let s[b, h, i, j] = where(length[b] - reach[h] <= j and j < length[b], product[b, h, i, j], -inf)",
    "o[b, h, i, e] = sum(j, softmax(j, s[b, h, i, j]) * k[b, h, j, e])",
    "lse[b, h, i] = logsumexp(j, s[b, h, i, j])",
    "peak[b, h, i] = max(j, s[b, h, i, j])",
    dims="B = 1, H = 1, S = 2, T = 1024, D = 16",
)


@pytest.mark.parametrize(
    "lengths", [[1024, 0, 70], pytest.param([*range(34), 900, 640], marks=pytest.mark.exhaustive)]
)
def test_uneven_sequences_are_cut_into_equal_shares_with_no_second_pass(machine, lengths):
    run = Run(machine, LENGTHS, sms=4, B=len(lengths)).set(length=lengths, reach=1024)
    run.judged()
    assert machine.has_pairs or run.compiled.plan.is_cut
    assert machine.has_pairs or machine.device == "gpu" or len(run.compiled.passes) == 1


@pytest.mark.exhaustive
def test_equal_shares_of_parts_of_which_most_are_empty(machine):
    """Those start after their sequence's end."""
    run = Run(machine, sample("latent"), sms=132, B=5, T=2048).set(length=[3, 2, 2, 2, 2])
    run.judged()
    assert run.parts == 8 and (machine.has_pairs or run.compiled.plan.is_cut)


def test_a_tile_that_is_cut_where_its_neighbour_is_may_have_more_keys_or_fewer(machine):
    if machine.has_pairs:
        pytest.skip("Blackwell cuts no tile")
    run = Run(machine, LENGTHS, sms=6, schedule={"scheduler": "stream_k", "raster": 2}, H=4)
    run.set(length=1000, reach=[1024, 100, 700, 1024]).judged()


@pytest.mark.exhaustive
def test_both_halves_of_a_latent_output_merge_where_a_sequence_is_cut(machine):
    run = Run(machine, sample("latent"), sms=3, B=2, H=20, T=1024, Pages=32)
    run.set(table=np.arange(32).reshape(2, 16), length=[1000, 3], scale=0.1).judged()


@pytest.mark.parametrize("length", [130, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_two_tiles_of_latent_heads_share_each_page_whose_rest_is_nan(machine, length):
    keys = -(-length // 64) * 64
    run = Run(machine, sample("latent"), sms=6, B=1 + (length > 200), H=70, T=keys, Pages=17)
    run.set(table=np.arange(keys // 64), length=3, scale=0.1).given["length"][0] = length
    run.given["cache"][length // 64, length % 64 :] = np.nan
    run.judged()
    assert machine.has_pairs or (run.compiled.plan.is_shared_out and run.compiled.plan.ctas == 2)
