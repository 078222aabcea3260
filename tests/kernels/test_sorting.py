"""Sums in a fixed order, and rows that choose their weights: both sort their keys."""

import numpy as np
import pytest

from bwgen.fuse import passes_of, problem_of, routing, sorting
from bwgen.lang import load
from bwgen.reference.examples import example_inputs
from bwgen.signature import Call
from tests.reference.layers import through_passes
from tests.support.exact import spec_of
from tests.support.sweeps import sweep

SCATTER = spec_of(
    "in at: i32[M]; in x: f32[M, N]; inout y: f32[V, N]; y[at[m], n] += x[m, n]", dims="M = 75, N = 4, V = 9"
)
EXPERTS = "in x: bf16[M, K]; in w: bf16[E, N, K]; out y: f32[M, N]"
ROUTED = {
    "looked up": "in e: i32[M]; y[m, n] = sum(k, x[m, k] * w[e[m], n, k])",
    "greatest": "in c: f32[M, E]; y[m, n] = sum(k, relu(x[m, k]) * w[argmax(e, c[m, e]), n, k])",
    "several": "in e: i32[M, 2]; in v: bf16[E, N, N]; let h[m, j, i] = sum(k, x[m, k] * w[e[m, j], i, k]);"
    "y[m, n] = sum(j, sum(i, relu(h[m, j, i]) * v[e[m, j], n, i]))",
    "moved runs": "in e: i32[E]; let h[m, n] = sum(k, x[m, k] * w[group(m, e), n, k]);"
    "y[m, n] = h[m - 1, n] + h[m, n] * h[M - 1 - m, n]",
    "scaled": "in e: i32[M]; in q: i4[E, N, K]; in s: f32[E, N, K / 8];"
    "y[m, n] = sum(k, x[m, k] * q[e[m], n, k] * s[e[m], n, k / 8])",
}


def routed(name):
    return spec_of(EXPERTS, ROUTED[name], dims="M = 21, N = 16, K = 16, E = 3")


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(sorting, "_FEW_PAIRS", 0)
    monkeypatch.setattr(sorting, "_FIRST_RUN", 8)
    monkeypatch.setattr(sorting, "_MERGED", 2)
    monkeypatch.setattr(routing, "_FEWEST_SAVED", 0)


def test_a_million_places_are_sorted_with_a_few_hundred_searches_each():
    call = Call({"M": 10**6, "N": 64, "V": 10**5}, 132)
    assert sum(passes_of(load(SCATTER), call, deterministic=True).work(call)) < 300 * 10**6


def test_many_places_are_each_searched_for_once(machine, short_runs, monkeypatch):
    monkeypatch.setattr(sorting, "_MANY_SEARCHES", 0)
    call = Call({"M": 75, "N": 4, "V": 40}, 132)
    cut = machine.exact(SCATTER, {"deterministic": 1}, dims=call.dims).cut
    assert next(each for each in cut.passes if each.name == "lasts").work(call) == 40


@pytest.mark.exhaustive
def test_merged_runs_keep_the_terms_of_a_place_in_their_order(machine, short_runs):
    rng = np.random.default_rng(0)
    at = rng.integers(-2, 11, 75, dtype=np.int32)
    compiled = machine.exact(SCATTER, {"deterministic": 1}, inputs={"at": at})
    dims = compiled.spec.dims
    memory = through_passes(
        compiled.spec, compiled.cut, dims, example_inputs(compiled.spec, dims) | {"at": at}
    )
    np.testing.assert_array_equal(memory["order_4"], np.argsort(at, kind="stable"))


@pytest.mark.parametrize("name", sweep(ROUTED, quick=["looked up", "greatest"]))
def test_many_rows_that_choose_their_weights_are_multiplied_in_runs(name):
    def runs(rows):
        passes = passes_of(load(routed(name)), Call({"M": rows, "N": 2048, "K": 2048, "E": 8}, 132)).passes
        return {problem_of(each.spec).run is not None for each in passes if each.family == "gemm"}

    assert runs(4096) == {True} and True not in runs(4)


@pytest.mark.parametrize("name", sweep(ROUTED, quick=["looked up"]))
def test_rows_in_the_order_of_their_choices_give_the_same_product(machine, short_runs, name):
    chooses = {"e": np.arange(21, dtype=np.int32) * 7 % 5 - 1} if name in ("looked up", "scaled") else {}
    assert machine.judged(routed(name), inputs=chooses).plan.problem.run
