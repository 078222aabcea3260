"""The derived specs, evaluated by the reference, give what torch's autograd gives in float64."""

import random

import pytest

pytest.importorskip("torch")

from bwgen import SpecError
from bwgen.lang import load
from bwgen.lang.calls import FLOAT_FUNCTIONS, ROUNDINGS
from tests.autodiff.forms import GRADIENT_FORMS
from tests.fuse.cuts import CUTS
from tests.support.autograd import assert_agrees_with_autograd
from tests.support.gradients import DIFFERENTIABLE_SAMPLES, has_gradient, seeds, shrunk, without_inouts
from tests.support.random_layers import random_layer
from tests.support.random_specs import random_spec
from tests.support.specs import FORMS, kernel, sample

OTHER_FORMS = FORMS | {name: statements for name, (statements, _) in CUTS.items()}


@pytest.mark.parametrize("name", DIFFERENTIABLE_SAMPLES)
def test_a_sample(name):
    gradients = assert_agrees_with_autograd(sample(name), dims=shrunk(sample(name)))
    assert all(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("name", GRADIENT_FORMS)
def test_a_form(name):
    gradients = assert_agrees_with_autograd(kernel(GRADIENT_FORMS[name]))
    assert any(gradient.any() for gradient in gradients.values())


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OTHER_FORMS)
def test_a_form_of_the_other_tests(name):
    if has_gradient(spec := load(kernel(OTHER_FORMS[name]))):
        assert_agrees_with_autograd(spec)
    else:
        with pytest.raises(SpecError, match="has no gradient"):
            assert_agrees_with_autograd(spec)


@pytest.mark.parametrize("function", [*FLOAT_FUNCTIONS, *ROUNDINGS, "abs", "relu"])
def test_a_function(function):
    x = "x[n] * x[n] + 0.1" if function in ("log", "log2", "sqrt", "rsqrt") else "2 * x[n]"
    assert_agrees_with_autograd(
        f"kernel f {{ dim N = 64; in x: f32[N]; out y: f32[N]; y[n] = {function}({x}) }}"
    )


@pytest.mark.parametrize(
    ("name", "wrt", "of"),
    [
        ("attention", "k", ["lse"]),
        ("moe_mlp", "weight", None),
        ("lora", "a,alpha", None),
        ("window_sinks", "sink", None),
        ("layer_norm", "gain", ["total"]),
    ],
)
def test_some_gradients_of_some_outputs(name, wrt, of):
    gradients = assert_agrees_with_autograd(sample(name), wrt, of, dims=shrunk(sample(name)))
    assert [*gradients] == wrt.split(",")


def test_heads_that_are_no_multiple_of_their_keys():
    assert_agrees_with_autograd(sample("attention"), dims={"H": 5, "G": 2, "S": 7, "T": 5, "D": 4})


_CANCELS = pytest.mark.xfail(
    raises=AssertionError, strict=True, reason="a saved f32 leaves up to 1e-5 for an exact 0"
)
_TOO_LARGE = pytest.mark.xfail(
    raises=SpecError, strict=True, reason="its gradient is past the limit of reductions"
)
KNOWN_FAILURES = {71: _CANCELS, 304: _CANCELS, 284: _TOO_LARGE, 343: _TOO_LARGE}


@pytest.mark.parametrize("seed", seeds(12, 400))
def test_a_random_layer(request, seed):
    if seed in KNOWN_FAILURES:
        request.applymarker(KNOWN_FAILURES[seed])
    spec = without_inouts(lambda rng: random_layer(rng.randrange(2**30), "sm_100a").text, random.Random(seed))
    assert_agrees_with_autograd(spec, dims=shrunk(spec), seed=seed)


@pytest.mark.parametrize("seed", seeds(6, 200))
def test_a_random_product(seed):
    spec = without_inouts(lambda rng: random_spec(rng, "sm_100a", False), random.Random(seed))
    assert_agrees_with_autograd(spec, dims=shrunk(spec), seed=seed)
