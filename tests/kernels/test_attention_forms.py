"""Attention as people write it and as chance does, in kernels."""

import numpy as np
import pytest

from bwgen.measure.guards import Guarded
from bwgen.reference.judge import judge
from tests.fuse.attention_forms import FORMS, written_out
from tests.support.random_attention import random_attention

QUICK = ("by hand, with sink", "weighted before rounding")


def unless(is_quick, value):
    return pytest.param(value, marks=[] if is_quick else [pytest.mark.exhaustive])


@pytest.mark.parametrize("name", [unless(name in QUICK, name) for name in FORMS])
def test_the_passes_of_a_form_compute_it(machine, name):
    machine.judged(written_out(FORMS[name]))


@pytest.mark.parametrize("seed", [unless(seed < 3, seed) for seed in range(300)])
def test_random_attention_is_one_pass_of_its_family_and_right(machine, seed):
    drawn = random_attention(2 * seed + machine.has_pairs)
    compiled = machine.judged(
        drawn.text, place=lambda _, array: Guarded(array, padding=drawn.padding), seed=seed, sms=drawn.sms
    )
    assert [each.family for each in compiled.passes if each.family != "rows"] == ["attention"], drawn.text


def test_the_blocks_that_a_table_hides_are_never_loaded(machine):
    """A weight of 0 would not stop their NaN."""
    kernel = machine.build(written_out(FORMS["bool tensor"]), dims={"H": 1, "S": 72, "T": 640})
    given = kernel.example_inputs()
    given["a"][:, 128:384], given["a"][:, 384:512] = False, True
    poisoned = given["v"].copy()
    poisoned[:, :, 128:384] = np.nan
    verdict = judge(kernel.spec, kernel.dims, given, {"o": kernel(**given | {"v": poisoned})})
    assert verdict.passed, verdict.text
