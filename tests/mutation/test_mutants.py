"""Break one step of a kernel at a time. The simulator must say so, or the result be wrong."""

from random import Random

import pytest

from tests.mutation.mutants import KINDS, mutants
from tests.mutation.subjects import SAMPLES, SUBJECTS, gemm


def unexplained(subject, chosen):
    assert chosen
    return [remark for verdict, remark in map(subject.verdict, chosen) if verdict == "unexplained"]


@pytest.mark.parametrize("name", ["gemm-sm_100a", "gemm-sm_90a-dynamic", "mxfp8-sm_100a-pair"])
def test_a_sample_of_each_kind_of_mutant_is_caught_or_harmless(name):
    random, every = Random(name), mutants(SUBJECTS[name].ptx)
    by_kind = [[mutant for mutant in every if mutant.kind == kind] for kind in KINDS]
    chosen = [mutant for group in by_kind for mutant in random.sample(group, min(2, len(group)))]
    assert unexplained(SUBJECTS[name], chosen) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SUBJECTS)
def test_every_mutant_is_caught_or_harmless(name):
    assert unexplained(SUBJECTS[name], mutants(SUBJECTS[name].ptx)) == []


def test_a_response_is_fenced_for_when_a_tile_has_fewer_steps_than_there_are_stages():
    subject = gemm("sm_100a", 1, {"M": 1040, "N": 128, "K": 64}, stages=4)
    (mutant,) = (
        mutant
        for mutant in mutants(subject.ptx)
        if mutant.label == "mma_wait_work_full" and "fence.proxy.async" in mutant.statement
    )
    assert subject.outcome(mutant.ptx)


def test_a_kernel_that_is_not_mutated_is_not_caught():
    subject = SUBJECTS["gemm-sm_100a"]
    assert subject.outcome(subject.ptx) is None


def test_every_sample_is_mutated_in_every_way():
    assert {subject.sample for subject in SUBJECTS.values()} == {path.stem for path in SAMPLES.glob("*.bwk")}
    assert {mutant.kind for mutant in mutants(SUBJECTS["mxfp8-sm_100a-pair"].ptx)} == set(KINDS)
