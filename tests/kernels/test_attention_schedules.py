"""The forms of the attention kernel that a schedule, or an operand's type, chooses."""

import numpy as np
import pytest

import bwgen
from tests.support.exact import sample, spec_of


def unmasked(q="bf16", kv="bf16", values="v[j, e]"):
    return spec_of(
        f"in q: {q}[S, D]; in k: {kv}[T, D]; in v: {kv}[{'T, D' if values == 'v[j, e]' else 'D, T'}]",
        "out o: bf16[S, D]",
        f"o[i, e] = sum(j, softmax(j, sum(d, q[i, d] * k[j, d]) / 8) * {values})",
        dims="S = 70, T = 208, D = 64",
    )


def judged_plan(machine, spec, schedule=None, sms=2, **dims):
    """Of the spec's only pass."""
    kernel = bwgen.build(spec, machine.arch, machine.device, schedule, dims, sms=sms)
    inputs = kernel.example_inputs()
    verdict = kernel.check(**inputs)
    assert verdict.passed, verdict.text
    (only,) = kernel.compiled_for(**inputs).passes
    return only.plan


def test_two_ctas_share_keys_and_values_though_one_has_no_queries_left(machine):
    schedule = {"tile": (128, 64, 64), "cluster": (2, 1)}
    assert judged_plan(machine, unmasked(), schedule, S=300).cta_group == 1 + machine.has_pairs


def test_a_cluster_is_refused_where_a_mask_gives_its_tiles_different_keys():
    with pytest.raises(bwgen.ScheduleError) as refused:
        bwgen.compile(sample("attention"), "sm_100a", {"cluster": (2, 1)})
    assert refused.value.code == "cluster-shape"


@pytest.mark.parametrize(("keys", "overlaps"), [(80, True), (128, False)])
def test_three_warpgroups_overlap_their_products_only_if_registers_allow(machine, keys, overlaps):
    if machine.has_pairs:
        pytest.skip("tensor memory holds the scores")
    assert judged_plan(machine, unmasked(), {"tile": (192, keys, 128)}, S=200, D=128).overlaps == overlaps


@pytest.mark.parametrize(("stored", "values"), [("e4m3", "v[j, e]"), ("i8", "v[e, j]"), ("e5m2", "v[j, e]")])
def test_the_kernel_itself_widens_an_8_bit_cache(machine, stored, values):
    plan = judged_plan(machine, unmasked(kv=stored, values=values))
    assert plan.k.converted and plan.v.converted


@pytest.mark.parametrize("values", ["v[j, e]", "v[e, j]"])
def test_8_bit_values_meet_8_bit_weights_however_they_lie(machine, values):
    plan = judged_plan(machine, unmasked("e4m3", "e4m3", values))
    assert plan.weights.bits == 8
    assert bool(plan.v.converted) == (not machine.has_pairs)


@pytest.mark.exhaustive
def test_a_few_queries_take_long_steps_of_an_8_bit_cache(machine):
    assert judged_plan(machine, unmasked(kv="e4m3"), S=5, D=128).keys == 128


def test_a_few_queries_can_have_8_bit_weights(machine):
    assert judged_plan(machine, unmasked("e4m3", "e4m3"), S=5).weights.bits == 8


@pytest.mark.parametrize("mask", [-1e12, -3.38e38])
def test_a_mask_that_is_added_to_a_whole_row_leaves_its_mean(machine, mask):
    spec = spec_of(
        "in q: f16[S, D]; in k: f16[T, D]; in v: f16[T, D]; in mask: f32[S, T]; out o: f32[S, D]",
        "o[i, e] = sum(j, softmax(j, sum(d, q[i, d] * k[j, d]) / 4 + mask[i, j]) * v[j, e])",
        dims="S = 2, T = 40, D = 16",
    )
    kernel = machine.build(spec)
    q, k, v, masks = kernel.example_inputs().values()
    masks[...] = mask
    assert kernel(q, k, v, masks)[1] == pytest.approx(v.astype(float).mean(0), abs=1e-5)


def test_promotion_keeps_what_hoppers_14_bit_sums_lose_of_a_long_row():
    def mean_of_equal_values(schedule):
        dims = {"S": 8, "T": 8192, "D": 32}
        kernel = bwgen.build(unmasked("e4m3", "e4m3"), "sm_90a", "sim", schedule, dims, sms=1)
        q, k, v = kernel.example_inputs().values()
        q[...], v[...] = 0, 1.125
        return kernel(q, k, v).astype(np.float32)

    assert mean_of_equal_values({}) == pytest.approx(1.125, rel=0.02)
    assert (mean_of_equal_values({"promote_every": 0}) < 1.04).all()


@pytest.mark.parametrize(("queries", "size"), [(100, 32), (130, 32), (8, 512)])
def test_every_column_of_every_height_of_tile_shrinks_when_a_peak_rises(machine, queries, size):
    spec = spec_of(
        "in q: bf16[S, D]; in c: bf16[T, D]; out o: f32[S, D]",
        "o[i, e] = sum(j, softmax(j, sum(d, q[i, d] * c[j, d])) * c[j, e])",
        dims=f"S = {queries}, T = 192, D = {size}",
    )
    kernel = bwgen.build(spec, machine.arch, machine.device, sms=1)
    q, c = kernel.example_inputs().values()
    q[...], c[:, 0] = 0, 20 * (np.arange(192) < 64)  # the last keys come first
    q[::3, 0] = 1
    assert kernel.check(q, c).passed


def test_two_softmaxes_that_share_out_the_keys_merge_though_one_has_seen_none(blackwell):
    spec = spec_of(
        "in q: bf16[S, D]; in c: bf16[T, D]; out o: f32[S, D]; out lse: f32[S]; out peak: f32[S]",
        "let s[i, j] = where(i <= j and j < 2 * i, sum(d, q[i, d] * c[j, d]) * 40 - 200, -inf)",
        "o[i, e] = sum(j, softmax(j, s[i, j]) * c[j, e])",
        "lse[i] = logsumexp(j, s[i, j])",
        "peak[i] = max(j, s[i, j])",
        dims="S = 100, T = 128, D = 16",
    )
    assert judged_plan(blackwell, spec).own_keys == 64


@pytest.mark.parametrize("queries", [pytest.param(20, marks=pytest.mark.exhaustive), 100])
def test_a_score_is_right_where_blackwell_takes_its_keys_in_pairs(blackwell, queries):
    spec = spec_of(
        "in q: bf16[S, D]; in k: bf16[T, D]; in b: f32[T]; out o: f32[S, D]; out lse: f32[S]",
        "let p[i, j] = sum(d, q[i, d] * k[j, d])",
        "let s[i, j] = 3 * tanh(p[i, j] / 3) - b[j] + (T - 2 * j + i) / 64 - abs(i - j) * b[j] / 8 - p[i, j]",
        "o[i, e] = sum(j, softmax(j, s[i, j]) * k[j, e])",
        "lse[i] = logsumexp(j, s[i, j])",
        dims=f"S = {queries}, T = 70, D = 16",
    )
    assert judged_plan(blackwell, spec, {"tile": (64 if queries < 64 else 128, 32, 16)}).problem.is_softmax


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("block", [48, 64, 128, 256])
def test_a_tile_is_chosen_that_a_table_of_blocks_can_skip(arch, block):
    compiled = bwgen.compile(sample("block_sparse").replace("128", str(block)), arch, dims={"S": 1 << 15})
    assert compiled.plan.skips and bool(compiled.plan.by_element) == (block < 64)


@pytest.mark.parametrize("stored", ["bf16", pytest.param("e4m3", marks=pytest.mark.exhaustive)])
def test_a_last_wave_of_few_tiles_is_cut_along_the_keys(machine, stored):
    if machine.has_pairs:
        pytest.skip("Blackwell cuts no tile")
    schedule = {"tile": (128, 64, 32), "scheduler": "stream_k"}
    assert judged_plan(machine, unmasked(stored, stored), schedule, sms=3, S=400, T=170, D=32).is_cut
