"""Where a spec is cut, and that the passes together compute it."""

import pytest

from bwgen.fuse import passes_of
from bwgen.lang import load
from bwgen.signature import Call
from tests.fuse.cuts import CUTS
from tests.support.specs import kernel


def families(spec, deterministic=False, **dims):
    passes = passes_of(spec, Call(spec.dims | dims, 132), deterministic).passes
    return "".join(each.family[0] for each in passes)


@pytest.mark.parametrize("name", CUTS)
def test_a_form_is_cut_into_the_fewest_passes(name):
    statements, expected = CUTS[name]
    assert families(load(kernel(statements))) == expected


@pytest.mark.parametrize("name", CUTS)
def test_the_passes_of_a_form_compute_it(machine, name):
    machine.judged(kernel(CUTS[name][0]), dims={"M": 21, "N": 18, "K": 24})
