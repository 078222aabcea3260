"""Attention's derived backward pass: each kind of score and mask, and faults that other kernels have had.

With q = 0 all scores are equal, so with a gradient of 1 a value's is the sum of its key's weights.
"""

from itertools import count
from random import Random

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_allclose, assert_array_equal

import bwgen
from bwgen.measure.guards import Guarded
from bwgen.runtime.cuda.nvrtc import assemble
from bwgen.runtime.formulas import Evaluator
from tests.support.exact import sample
from tests.support.gradients import seeds
from tests.support.training import CAUSAL, PACKED, PRODUCT, VARIANTS, Training, attention, sweeps_of

ARCHES = ["sm_90a", "sm_100a"]
LARGE = {"H": 16, "G": 16, "S": 4096, "T": 4096, "D": 128, "E": 128}
QUICK = ("window", "blocks", "starts", "dropout", "buckets")
exhaustive = pytest.mark.exhaustive


def compiled(spec, arch, dims, schedule=None):
    return bwgen.compile(bwgen.grad(spec)[1], arch, schedule, dims)


def assert_rows(gradient, rows):
    expected = np.broadcast_to(np.array(rows, float)[:, None], gradient.shape)
    assert_allclose(gradient, expected, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("size", [(1, 10, 20), pytest.param((2, 66, 130), marks=exhaustive)], ids=str)
def test_many_features_at_once(machine, size):
    spec = attention(
        "in seed: i32; in slope: f32[H]; in table: f32[4]",
        mask=f"{CAUSAL} and i + T - S - j < 90",
        score=f"2 * tanh({PRODUCT} / 2) - slope[h] * abs(i - j) / T + table[abs(i - j) / 40]",
        weight="where(uniform(seed, h, i, j) < 0.25, 0, softmax(j, s[h, i, j]) / 0.75)",
        lse=True,
    )
    gradients = Training(machine, spec, **dict(zip("HST", size, strict=True))).judged()
    assert all(gradient.any() for gradient in gradients.values()) and len(gradients) == 5


@exhaustive
@pytest.mark.parametrize("deterministic", [0, 1])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant(machine, name, deterministic):
    run = Training(machine, VARIANTS[name], {"deterministic": deterministic}, H=2)
    assert all(gradient.any() for gradient in run.judged().values())
    assert len(sweeps_of(run.compiled)) == 1 + deterministic


@exhaustive
@pytest.mark.parametrize("deterministic", [0, 1])
@pytest.mark.parametrize(
    "sizes", [(8, 8), (24, 40), (64, 64), (72, 72), (96, 96), (128, 128), (192, 128), (256, 256)], ids=str
)
def test_a_size_of_head(machine, sizes, deterministic):
    """With a cap, even so few keys take one pass if they may."""
    spec = VARIANTS["causal" if deterministic else "cap"]
    run = Training(machine, spec, {"deterministic": deterministic}, D=sizes[0], E=sizes[1])
    run.judged()
    assert len(sweeps_of(run.compiled)) == 1 + (deterministic or sizes[0] > 128)
    assert all(each.family != "gemm" for each in run.compiled.passes)


@exhaustive
@pytest.mark.parametrize("name", ["buckets", "slopes"])
def test_a_tables_gradient_beside_wide_heads(machine, name):
    Training(machine, VARIANTS[name], S=70, T=70, D=128, E=128).judged()


@exhaustive
def test_a_head_of_more_than_256_takes_plain_passes(machine):
    run = Training(machine, attention(mask=CAUSAL), S=20, T=30, D=264, E=264)
    run.judged()
    assert not sweeps_of(run.compiled)


@pytest.mark.parametrize("sms", [1, pytest.param(8, marks=exhaustive)])
def test_a_cta_sums_over_the_heads_that_share_its_keys_if_that_leaves_enough_tiles(machine, sms):
    run = Training(machine, attention(mask=CAUSAL), sms=sms, H=6, G=2, S=10, T=20)
    run.judged()
    assert bool(sweeps_of(run.compiled)[0].sharing) == (sms == 1 and machine.device == "sim")


@exhaustive
@pytest.mark.parametrize("mask", ["own[i] == other[j]", f"300 * own[i] <= j and {CAUSAL}"])
def test_blocks_of_a_mask_that_are_all_shown_all_hidden_or_mixed(machine, mask):
    tables = "in own: i32[S]; in slope: f32[H]" + "; in other: i32[T]" * ("other" in mask)
    spec = attention(tables, mask=mask, score=f"slope[h] * {PRODUCT}")
    run = Training(machine, spec, sms=2, S=530, T=530)
    for name in run.given.keys() & {"own", "other"}:
        run.given[name][:] = np.arange(530) >= 300
    run.judged()
    assert run.compiled.plan.clear and bool(run.compiled.plan.skips) == ("other" in mask)


@exhaustive
def test_few_keys_share_out_the_queries(machine):
    run = Training(machine, attention(), S=1100, T=20)
    run.judged()
    assert sweeps_of(run.compiled)[0].parts


@exhaustive
@pytest.mark.parametrize("wrt", ["q", "k", "v", "q,k", "q,v", "k,v", "slope"])
def test_some_of_the_gradients(machine, wrt):
    run = Training(machine, VARIANTS["slopes"], wrt=wrt)
    assert [*run.judged()] == wrt.split(",")
    assert all(each.family != "gemm" for each in run.compiled.passes)


@exhaustive
@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(machine, queries, keys):
    gradients = Training(machine, attention(mask=CAUSAL), S=queries, T=keys).gradients()
    assert not any(gradient.any() for gradient in gradients.values())


def test_in_a_fixed_order_no_cta_adds_to_anothers_sum(machine):
    run = Training(machine, attention(mask=CAUSAL), {"deterministic": 1}, S=20, T=130)
    run.judged()
    assert [each.added for each in sweeps_of(run.compiled)] == [None, None]


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=exhaustive) for x in VARIANTS])
def test_a_variant_has_five_products_and_skips_what_its_forward_pass_does(name):
    backward = compiled(VARIANTS[name], "sm_100a", LARGE)
    forward = bwgen.compile(VARIANTS[name], "sm_100a", dims=LARGE).plan
    (problem,) = sweeps_of(backward)
    assert len(problem.depths) == 5 and {each.family for each in backward.passes} == {"attention", "rows"}
    # A bound on a query's last key is one on a key's first query.
    assert bool(problem.first) >= bool(forward.problem.end) and bool(problem.end) >= bool(
        forward.problem.first
    )
    assert len(backward.plan.skips) == len(forward.skips)
    if name not in ("bias", "shared bias"):  # whose gradients are as large as the scores
        assert Evaluator(LARGE, {}, 0)(backward.temporaries.size) < 33 << 20


@pytest.mark.parametrize(
    ("name", "keys", "size", "passes"),
    [("causal", 1024, 128, 2), ("causal", 1024, 64, 1), ("cap", 1024, 128, 1), ("causal", 4096, 256, 2)],
)
def test_the_queries_gradient_has_its_own_pass_where_that_is_faster(name, keys, size, passes):
    dims = LARGE | {"S": keys, "T": keys, "D": size, "E": size}
    assert len(sweeps_of(compiled(VARIANTS[name], "sm_90a", dims))) == passes


@pytest.mark.parametrize(
    "schedule",
    [{"tile": (96, 64, 128)}, {"stages": 9}, {"scheduler": "stream_k"}, {"cluster": (2, 1)}],
    ids=str,
)
def test_a_schedule_that_the_kernel_cannot_follow_is_refused(schedule):
    with pytest.raises(bwgen.ScheduleError):
        compiled(VARIANTS["sinks"], "sm_90a", LARGE, schedule)


def assemblies():
    yield sample("attention"), {"B": 4, "S": 4096, "T": 4096}
    sizes = [("attention", {"D": size, "T": keys}) for size in (64, 128, 256) for keys in (1024, 4096)]
    others = [(name, {"S": 4096}) for name in ("block_sparse", "window_sinks")]
    for name, dims in (*sizes, *others, ("varlen", {"T": 4096}), ("chain", {"M": 4096, "I": 4096})):
        yield pytest.param(sample(name), dims, marks=exhaustive)
    yield from (pytest.param(spec, LARGE, marks=exhaustive) for spec in VARIANTS.values())


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(("spec", "dims"), [*assemblies()], ids=count())
def test_it_assembles_with_no_spill_and_no_note(spec, dims, arch):
    pytest.importorskip("cuda.bindings")
    for each in compiled(spec, arch, dims).passes:
        assembled = assemble(each.kernel_source, each.target)
        assert (assembled.spill_bytes, assembled.notes) == (0, ()), each.name


@pytest.mark.parametrize("seed", seeds(2, 150))
def test_a_random_variant_compiles_at_large_sizes_with_no_matrix_of_scores(seed):
    pick = Random(seed).choice
    sizes = pick([(16, 16), (40, 72), (64, 64), (80, 80), (128, 128), (128, 128), (192, 128), (256, 256)])
    heads = pick([(1, 1), (8, 1), (64, 64), (64, 16)])
    dims = dict(zip("HGSTDE", (*heads, pick([300, 4096]), pick([300, 4096]), *sizes), strict=True))
    backward = compiled(pick([*VARIANTS.values()]), pick(ARCHES), dims, {"deterministic": pick([0, 0, 1])})
    assert sweeps_of(backward) and all(each.ptx and each.family != "gemm" for each in backward.passes)


@pytest.mark.parametrize("arch", ARCHES)
def test_blocks_that_are_smaller_than_the_usual_tile_are_skipped_too(arch):
    spec = VARIANTS["blocks"].replace("S / 128", "S / 64").replace("i / 128", "i / 64")
    assert compiled(spec, arch, LARGE | {"D": 64, "E": 64}).plan.skips


@exhaustive
def test_a_query_that_sees_no_key_has_no_gradient_and_gives_none(machine):
    run = Training(machine, attention(mask=CAUSAL), S=5, T=2).set(q=0, grad_o=1)
    gradients = run.judged()
    assert not gradients["q"][0, :3].any()
    assert_rows(gradients["v"][0], [1.5, 0.5])


def test_nan_in_the_unused_slots_of_a_cache_changes_no_bit(machine):
    run = Training(machine, attention("in used: i32", mask="j < used"), S=1, T=128).set(used=40)
    run.given["k"][:, 40:] = run.given["v"][:, 40:] = 0
    clean = run.gradients()
    run.given["k"][:, 40:] = run.given["v"][:, 40:] = np.nan
    np.testing.assert_equal(run.gradients(), clean)
    assert clean["k"][:, :40].any() and not (clean["k"][:, 40:].any() or clean["v"][:, 40:].any())


@exhaustive
def test_nan_in_the_rest_of_a_latent_caches_last_page_changes_no_bit(machine):
    spec = sample("latent").replace("64", "4")
    run = Training(machine, spec, B=1, H=2, T=16, Pages=5)
    cache = run.set(table=[3, 0, 2, 4], length=9, scale=0.1).given["cache"]
    cache[2, 1:] = cache[[1, 4]] = 0
    clean = run.gradients()
    cache[2, 1:] = cache[[1, 4]] = np.nan
    np.testing.assert_equal(run.gradients(), clean)


@pytest.mark.parametrize("size", [16, pytest.param(256, marks=exhaustive)])
def test_packed_sequences_may_have_no_queries_or_no_keys_and_rows_past_the_last_may_hold_anything(
    machine, size
):
    run = Training(machine, PACKED, B=4, S=110, T=170, D=size)
    run.set(q_ends=[0, 70, 100, 100], k_ends=[50, 140, 140, 160])
    arguments = run.arguments()
    for name in ("q", "o", "lse", "grad_o", "k", "v"):
        arguments[name][160 if name in "kv" else 100 :] = np.nan
    gradients = run.judged(arguments=arguments)
    assert gradients["q"][:70].any() and not gradients["q"][70:].any()
    for name in "kv":
        assert gradients[name][50:140].any() and not np.delete(gradients[name], np.s_[50:140], 0).any()


@exhaustive
def test_nan_in_one_packed_sequence_reaches_no_other(machine):
    run = Training(machine, PACKED, B=3, S=30, T=30).set(q_ends=[10, 20, 30], k_ends=[10, 20, 30])
    clean = run.judged()
    for name in ("q", "k", "v", "grad_o"):
        run.given[name][10:20] = np.nan
    for name, gradient in run.gradients().items():
        assert_array_equal(np.delete(gradient, np.s_[10:20], 0), np.delete(clean[name], np.s_[10:20], 0))


@exhaustive
def test_the_unused_rows_between_sequences_have_no_gradient_whatever_they_hold(machine):
    lines = "in ends: i32[3]; in used: i32[3]", "let end[i] = ends[group(i, ends) - 1] + used[group(i, ends)]"
    inside = "group(j, ends) == group(i, ends) and i < end[i] and j < end[j]"
    run = Training(machine, attention(*lines, mask=inside), S=24, T=24).set(ends=[8, 16, 24], used=[5, 8, 1])
    arguments, unused = run.arguments(), [5, 6, 7, *range(17, 24)]
    for name in ("q", "k", "v", "o", "lse", "grad_o"):
        arguments[name][:, unused] = np.nan
    assert not any(gradient[:, unused].any() for gradient in run.judged(arguments=arguments).values())


@exhaustive
def test_sequences_of_one_query_or_none_with_heads_that_are_no_power_of_two(machine):
    Training(machine, PACKED, B=3, H=12, G=2, S=2, T=11).set(q_ends=[1, 1, 2], k_ends=[4, 4, 11]).judged()


@exhaustive
def test_a_window_with_no_limit_on_the_right_reaches_the_last_key(machine):
    run = Training(machine, attention(mask="j >= i - 33"), S=300, T=300).set(q=0, grad_o=1)
    weights = [1 / (300 - max(0, i - 33)) for i in range(300)]
    assert_rows(run.gradients()["v"][0], [sum(weights[: j + 34]) for j in range(300)])


@exhaustive
def test_a_window_of_four_has_four_queries(machine):
    run = Training(machine, attention(mask="j <= i and i - j < 4"), S=8, T=8).set(q=0, grad_o=1)
    assert_rows(run.gradients()["v"][0, 3:], [1, 1, 0.75, 0.5, 0.25])


@exhaustive
def test_the_rest_of_a_page_has_no_gradient(machine):
    run = Training(machine, sample("paged"), B=1, H=2, G=1, T=64, Pages=4, D=16)
    gradients = run.set(q=0, grad_o=1, length=17, table=[2, 0, 3, 1]).judged()
    assert_rows(gradients["v"][[2, 0, 3, 1]].reshape(64, 16), [2 / 17] * 17 + [0] * 47)


@exhaustive
def test_a_sink_counts_once_and_has_no_gradient_where_no_key_is_seen(machine):
    spec = VARIANTS["sinks"].replace(CAUSAL, "j >= first").replace("in sink", "in first: i32; in sink")
    run = Training(machine, spec, S=1, T=1024).set(q=0, v=1, grad_o=1, sink=0, first=1021)
    gradients = run.gradients()
    assert_rows(gradients["v"][0], [0] * 1021 + [0.25] * 3)
    assert_allclose(gradients["sink"], -16 * 0.75 * 0.25, rtol=1e-5)
    assert not any(gradient.any() for gradient in run.set(first=1024).gradients().values())


@exhaustive
def test_a_sink_takes_half_of_the_weight_of_one_key_at_latent_sizes(machine):
    run = Training(machine, VARIANTS["sinks"], S=1, T=1, D=576, E=512).set(q=0, v=1, grad_o=1, sink=0)
    gradients = run.gradients()
    assert_rows(gradients["v"][0], [0.5])
    assert_allclose(gradients["sink"], -128, rtol=1e-5)


@exhaustive
def test_a_logsumexps_gradient_is_that_of_the_natural_one_and_an_empty_row_passes_none_on(machine):
    run = Training(machine, attention(mask=CAUSAL, lse=True), S=3, T=2, D=16)
    gradients = run.set(q=0, k=4, grad_o=0, grad_lse=1).gradients()
    assert_rows(gradients["q"][0], [0, 1, 1])


@exhaustive
def test_views_of_any_strides_have_the_gradients_of_their_copies(machine):
    """The keys are half of a cache, and the gradient is that of a sum."""
    run = Training(machine, attention(mask=CAUSAL), H=2, G=2, S=8, T=16).set(grad_o=1)
    arguments = run.arguments()
    wanted = run.kernel(**arguments)
    for name in "kv":
        arguments[name] = np.concatenate([arguments[name], np.full_like(arguments[name], np.nan)], 1)[:, :16]
    ones = arguments["grad_o"]
    np.testing.assert_equal(run.kernel(**arguments | {"grad_o": as_strided(ones, strides=(0, 0, 0))}), wanted)


@exhaustive
def test_transposed_and_padded_tensors(machine):
    run = Training(machine, attention(mask=CAUSAL), H=2, G=2, S=24, T=40)
    run.judged(lambda name, array: Guarded(array, range(array.ndim)[::-1], padding=8))


@exhaustive
def test_a_call_has_the_same_bits_after_one_on_nan(machine):
    """The simulator also starts each call with rubbish in the workspace, registers and shared memory."""
    run = Training(machine, PACKED, B=2, S=44, T=61).set(q_ends=[33, 44], k_ends=[50, 61])
    fresh, arguments = run.judged(), run.arguments()
    spoilt = arguments | {name: np.full_like(arguments[name], np.nan) for name in "qkv"}
    assert np.isnan(run.gradients(arguments=spoilt)["q"]).all()
    np.testing.assert_equal(run.gradients(), fresh)
