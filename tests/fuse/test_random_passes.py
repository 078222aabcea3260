"""Random specs from the whole grammar, cut into passes and printed, with the reference for a machine."""

import numpy as np
import pytest

from bwgen.fuse import passes_of
from bwgen.lang import load
from bwgen.lang.printer import text_of
from bwgen.reference.examples import example_inputs
from bwgen.reference.judge import judge
from bwgen.reference.patterns import product_or_dot
from bwgen.signature import Call
from tests.reference.layers import stored, through_passes
from tests.support.random_layers import LARGE, random_layer

BATCHES = [
    range(0, 20),
    pytest.param(range(20, 50), marks=pytest.mark.exhaustive),
    (122, 329, 872, 899, 1135),  # each reads a `let` at several places
    *(pytest.param(range(n, n + 50), marks=pytest.mark.exhaustive) for n in range(50, 2000, 50)),
]


def each_layer(seeds, check):
    for seed in seeds:
        layer = random_layer(seed, ("sm_90a", "sm_100a")[seed % 2])
        try:
            check(layer, load(layer.text), seed)
        except Exception as error:
            error.add_note(f"seed {seed}: {layer.schedule}\n{layer.text}")
            raise


def cut(layer, spec, dims):
    call = Call({dim: dims[dim] for dim in spec.dims}, sms=132)
    return passes_of(spec, call, deterministic=bool(layer.schedule)), call


def check_values(layer, spec, seed):
    inputs = example_inputs(spec, spec.dims, seed)
    for passes in dict.fromkeys(cut(layer, spec, dims)[0] for dims in (spec.dims, LARGE)):
        verdict = judge(spec, spec.dims, inputs, through_passes(spec, passes, spec.dims, inputs))
        assert verdict.passed, verdict.text


def check_work(layer, spec, seed):
    """At sizes where the products outweigh all else."""
    passes, call = cut(layer, spec, LARGE)
    assert sum(passes.work(call)) <= 2 * layer.need(LARGE), (passes.work(call), layer.need(LARGE))


def check_as_written(layer, spec, seed):
    """Term by term, with no sum rearranged. Only scaled operands, which may be rounded, still multiply."""

    def scaled_product(total, tf32):
        product = product_or_dot(total, tf32)
        return (
            product
            if product and any(side.operand and side.operand.scale for side in product.sides)
            else None
        )

    inputs = example_inputs(spec, spec.dims, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bwgen.lang.reductions._as_products", lambda *_: None)
        patch.setattr("bwgen.reference.context.product_or_dot", scaled_product)
        outputs = stored(load(layer.text), spec.dims, inputs)
    verdict = judge(spec, spec.dims, inputs, outputs)
    assert verdict.passed, verdict.text


def check_text(layer, spec, seed):
    inputs = example_inputs(spec, spec.dims, seed)
    np.testing.assert_equal(
        stored(load(text_of(spec.mathematics)), spec.dims, inputs), stored(spec, spec.dims, inputs)
    )


@pytest.mark.parametrize("seeds", BATCHES, ids=str)
def test_the_passes_one_after_another_compute_the_spec(seeds):
    each_layer(seeds, check_values)


@pytest.mark.parametrize("seeds", BATCHES, ids=str)
def test_the_passes_do_at_most_twice_the_work_that_is_needed(seeds):
    each_layer(seeds, check_work)


@pytest.mark.parametrize("seeds", BATCHES, ids=str)
def test_the_printed_spec_has_the_same_values(seeds):
    each_layer(seeds, check_text)


@pytest.mark.parametrize("seeds", BATCHES, ids=str)
def test_sums_taken_as_products_have_the_values_of_their_terms(seeds):
    each_layer(seeds, check_as_written)
