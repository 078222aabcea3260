"""Specs that have gradients."""

import pytest

from bwgen import SpecError
from bwgen.lang import load
from tests.support.specs import SAMPLES, sample


def has_gradient(spec):
    roles = {t.role for t in spec.tensors if t.role == "inout" or (t.format.is_float and not t.by_value)}
    return roles == {"in", "out"}


DIFFERENTIABLE_SAMPLES = [name for name in SAMPLES if has_gradient(sample(name))]


def shrunk(spec):
    """Sizes that are quick to evaluate, and still end within a block."""
    return {dim: size if size <= 40 else 33 + size % 7 for dim, size in spec.dims.items()}


def seeds(quick, every):
    return [
        seed if seed < quick else pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(every)
    ]


def without_inouts(draw, rng):
    """The first text drawn that has a gradient, once each `inout` is an `out`."""
    while True:
        text = draw(rng)
        try:
            spec = load(text.replace("inout ", "out "))
        except SpecError:  # it reads what the `inout` held
            continue
        if has_gradient(spec):
            print(spec.source.text)
            return spec
