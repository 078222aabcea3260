import random

import numpy as np
import pytest

from bwgen.fuse import problem_of, transposed_of
from bwgen.fuse.problem import Apply, Axis, Cast, Coordinate, Number
from bwgen.isa.formats import F32, I32
from bwgen.lang import load
from bwgen.lang.terms import free_indices
from bwgen.reference.examples import example_inputs
from bwgen.reference.numbers import rounded
from bwgen.reference.reference import reference, scopes
from bwgen.signature import Size
from tests.fuse.problem_values import solve
from tests.support.random_specs import random_spec
from tests.support.specs import ATTENTION, FORMS, SAMPLES, kernel, sample

# These take several passes, or work on blocks of columns.
LAYERS = ["cross_entropy", "expert_grad", "layer_norm", "lora", "moe_mlp", "norm_linear"]
LAYERS += ["rope_cache", "swiglu_mxfp8"]


def assert_problem_equals_reference(spec, dims, seed=0, integers=False):
    inputs = example_inputs(spec, dims, seed, integers)
    expected = reference(spec, dims, inputs)
    for problem in filter(None, (problem_of(spec), transposed_of(spec))):
        solved = solve(problem, dims, inputs)
        assert solved.keys() == expected.keys()
        for name, values in expected.items():  # numbers are rounded to f32 in a problem
            np.testing.assert_allclose(solved[name], values, rtol=1e-5, atol=1e-5, err_msg=spec.source.text)


def small(spec):
    return {name: min(size, {"K": 150, "N": 9}.get(name, 6)) for name, size in spec.dims.items()}


@pytest.mark.parametrize("name", [name for name in SAMPLES if name not in LAYERS + ATTENTION])
def test_the_problem_of_a_sample_has_the_values_of_its_reference(name):
    assert_problem_equals_reference(sample(name), small(sample(name)))


@pytest.mark.parametrize("form", FORMS)
def test_the_problem_of_an_unusual_form_has_the_values_of_its_reference(form):
    spec = load(kernel(FORMS[form]))
    assert_problem_equals_reference(spec, spec.dims)


@pytest.mark.parametrize("count", [150, pytest.param(3000, marks=pytest.mark.exhaustive)])
def test_the_problem_of_a_random_spec_has_the_values_of_its_reference(count):
    for seed in range(count):
        exact = seed % 2 == 0
        spec = load(random_spec(random.Random(seed), "sm_100a", exact))
        assert_problem_equals_reference(spec, small(spec), seed, integers=exact)
        for store in problem_of(spec).stores:
            for node in (node for node in store.value.walk() if isinstance(node, Apply)):
                assert len({operand.kind for operand in node.operands[node.function == "where" :]}) == 1


def test_every_value_in_an_exact_random_spec_is_an_f32():
    for seed in range(40):
        spec = load(random_spec(np.random.default_rng(seed), "sm_90a", exact=True))
        for equation, scope in scopes(spec, spec.dims, example_inputs(spec, spec.dims, seed, integers=True)):
            for node in equation.value.walk():
                if free_indices(node) <= set(equation.indices):
                    value = scope.value(node)
                    assert np.array_equal(value, rounded(value, F32)), spec.source.text


def test_the_last_axis_of_the_output_is_n():
    assert problem_of(load(kernel(FORMS["transposed output"]))).a.read.tensor.name == "b"


def test_a_is_the_operand_that_the_products_share_whatever_the_output():
    gate = "in u: bf16[N, K]; out t: f32[N, M]; t[n, m] = P * sum(k, u[n, k] * a[m, k])"
    spec = load(kernel(gate))
    assert [operand.read.tensor.name for operand in (problem_of(spec).a, *problem_of(spec).b)] == [
        "a",
        "b",
        "u",
    ]
    swapped = transposed_of(spec)
    assert [each.read.tensor.name for each in (swapped.a, *swapped.more_a, *swapped.b)] == ["b", "u", "a"]


def test_a_vector_operand_has_one_row():
    sizes = problem_of(load(kernel(FORMS["matrix times vector"]))).sizes
    assert sizes == {Axis.M: Size(None, 1), Axis.N: Size("M"), Axis.K: Size("K")}


def test_a_let_is_one_object_wherever_it_is_used():
    pre, y = problem_of(sample("linear_gelu")).stores
    assert y.value.operands[0] is pre.value


def test_an_output_over_interleaved_rows_is_one_store_for_each_residue():
    problem = problem_of(
        load(
            sample("swiglu_interleaved").source.text.replace("}", "out p: f32[M, 2 * N] p[m, j] = h[m, j] }")
        )
    )
    columns = [store.target.indices[1] for store in problem.stores[1:]]
    assert [(c.times, c.plus) for c in columns] == [(2, 0), (2, 1)]
    assert [store.value.number for store in problem.stores[1:]] == [0, 1]


def test_indices_are_normalised_and_constants_folded():
    (store,) = problem_of(
        load(kernel("out d: f32[M, N]; d[m, n] = P * (1 / sqrt(16)) + c[(4 * m + 2) / 4, n + 3 - 1]"))
    ).stores
    scaled, read = store.value.operands
    assert isinstance(scaled.operands[1], Number) and scaled.operands[1].value == 0.25
    assert all(isinstance(index, Coordinate) for index in read.indices)
    assert [(i.times, i.plus, i.over) for i in read.indices] == [(1, 0, 1), (1, 2, 1)]


def test_a_row_scale_stays_with_a_widened_weight_and_leaves_any_other_sum():
    text = "in w: {}[N, K]; in s: f32[N]; out d: f32[M, N]; d[m, n] = sum(k, a[m, k] * w[n, k] * s[n])"
    (narrow,), (wide,) = (problem_of(load(kernel(text.format(format)))).b for format in ("i4", "bf16"))
    assert (narrow.scale.tensor.name, narrow.block, wide.scale) == ("s", 0, None)


def test_integer_products_sum_in_i32_and_are_converted_before_a_float_factor():
    problem = problem_of(load(sample("int8").source.text.replace("b[n, k])", "b[n, k] * 0.5)")))
    converted = problem.stores[0].value.operands[0]
    assert problem.accumulate == I32
    assert isinstance(converted, Cast) and converted.operand.kind == "i32"
