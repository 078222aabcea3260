"""The derived specs of attention's variants give what torch's autograd gives in float64."""

import numpy as np
import pytest

pytest.importorskip("torch")

from bwgen.lang import load
from tests.support.autograd import (
    assert_agrees_with_autograd,
    by_autograd,
    by_derived_specs,
    plain_inputs,
    seeds_for,
)
from tests.support.training import PACKED, VARIANTS


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant(name):
    gradients = assert_agrees_with_autograd(VARIANTS[name], dims={"H": 4, "G": 2, "S": 9, "T": 50, "D": 4})
    assert all(gradient.any() for gradient in gradients.values())


def test_rows_past_the_last_sequence_have_no_gradient():
    spec = load(PACKED)
    dims = spec.with_dims({"B": 2})
    inputs = plain_inputs(spec, dims) | {"q_ends": np.array([2, 5]), "k_ends": np.array([3, 6])}
    ours = by_derived_specs(spec, dims, inputs, seeds := seeds_for(spec, dims))
    for name, theirs in by_autograd(spec, dims, inputs, seeds, [*ours]).items():
        np.testing.assert_allclose(ours[name], theirs, atol=1e-5)
        assert ours[name][:5].any() and not ours[name][6:].any()
