"""`selftest` reaches every form of the asynchronous units that the compiler can emit."""

import random
from contextlib import suppress
from functools import cache

import pytest

import bwgen
from bwgen.isa.mma import BLOCK_SCALES, METADATA_DEPTH
from bwgen.isa.targets import SM_90A, SM_100A
from bwgen.measure.checks import checks_for
from bwgen.runtime.samples import samples
from tests.support.forms import forms_of
from tests.support.random_cases import random_schedule
from tests.support.random_specs import random_spec

_SMALL_SAMPLES = ("mxfp8", "nvfp4", "sparse", "sparse_nvfp4")


@cache
def forms_of_check(target, number):
    check = checks_for(target, samples())[number]
    with suppress(bwgen.SpecError):  # a sample that it skips
        return forms_of(bwgen.compile(check.spec, target.name, check.schedule, check.dims))
    assert not isinstance(check.spec, str)
    return set()


def reached(target, wanted=lambda check: True):
    numbers = (number for number, check in enumerate(checks_for(target, samples())) if wanted(check))
    return set().union(*(forms_of_check(target, number) for number in numbers))


def test_it_reaches_every_kind_dense_and_sparse_under_each_of_its_scales():
    forms = reached(SM_100A, lambda check: isinstance(check.spec, str) or check.name in _SMALL_SAMPLES)
    wanted = {
        f"kind {kind}{sparse}{scale}"
        for kind in SM_100A.kinds
        for sparse in ("", ", sparse")[: 1 + (kind in METADATA_DEPTH)]
        for scale in [f", {format} block{block}" for format, block in BLOCK_SCALES.get(kind, ())] or [""]
    }
    wanted |= {"M = 128 on 2, scaled", "a map of type 14, of 4 bits", "a map of type 15, of 6 bits"}
    assert len(wanted) == 19 and not wanted - forms


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", [SM_100A, SM_90A], ids=str)
def test_no_random_spec_and_schedule_has_a_form_that_it_misses(target):
    seeds, forms = {}, reached(target)
    for seed in range(200):
        rng = random.Random(seed)
        spec = random_spec(rng, target.name, True)
        schedule = random_schedule(rng, spec, target.name)
        try:
            compiled = bwgen.compile(spec, target.name, schedule)
        except bwgen.ScheduleError as error:
            compiled = bwgen.compile(spec, target.name, schedule | dict(error.suggestions[0]))
        seeds |= dict.fromkeys(forms_of(compiled), seed)
    backward = bwgen.compile(bwgen.grad(samples()["attention"])[1], target.name)
    seeds |= dict.fromkeys(forms_of(backward), "attention's backward pass")
    assert len(seeds) > 20 and not {form: seed for form, seed in seeds.items() if form not in forms}
