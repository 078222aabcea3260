"""Break one step of a kernel at a time. The simulator must say so, or the result be wrong."""

import re
from random import Random

import pytest

from tests.mutation.mutants import KINDS
from tests.mutation.subjects import SUBJECTS, gemm
from tests.test_golden import GOLDEN


def unexplained(subject, chosen, seeds=None):
    assert chosen
    verdicts = (subject.verdict(mutant, seeds) for mutant in chosen)
    return [remark for verdict, remark in verdicts if verdict == "unexplained"]


@pytest.mark.parametrize(
    "name",
    [
        *("gemm-sm_100a", "gemm-sm_90a-dynamic", "mxfp8-sm_100a-pair"),
        *("paged-sm_100a", "latent-sm_90a", "backward-sm_100a", "backward-sm_90a"),
    ],
)
def test_a_sample_of_each_kind_of_mutant_is_caught_or_harmless(name):
    random, every = Random(name), SUBJECTS[name].mutants
    by_kind = [[mutant for mutant in every if mutant.kind == kind] for kind in KINDS]
    count = 1 if name.startswith("backward") else 2  # it is the slowest to simulate
    chosen = [mutant for group in by_kind for mutant in random.sample(group, min(count, len(group)))]
    assert unexplained(SUBJECTS[name], chosen, range(1)) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SUBJECTS)
def test_every_mutant_is_caught_or_harmless(name):
    assert unexplained(SUBJECTS[name], SUBJECTS[name].mutants) == []


def test_a_response_is_fenced_for_when_a_tile_has_fewer_steps_than_there_are_stages():
    subject = gemm("sm_100a", 1, {"M": 1040, "N": 128, "K": 64}, stages=4)
    (mutant,) = (
        mutant
        for mutant in subject.mutants
        if mutant.label == "mma_wait_work_full" and "fence.proxy.async" in mutant.statement
    )
    assert subject.outcome(mutant.ptx)


def test_a_kernel_that_is_not_mutated_is_not_caught():
    subject = SUBJECTS["gemm-sm_100a"]
    assert subject.outcome(subject.ptx, range(5)) is None


def waits(texts):
    """Each side of each pipeline, from labels such as `mma_wait_scores1_empty_2`."""
    return {side for text in texts for side in re.findall(r"_wait_(\w+?)\d*_(full|empty|ready)\w*:", text)}


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
def test_every_pipeline_of_every_sample_is_in_some_subject(arch):
    in_samples = waits(path.read_text(encoding="utf-8") for path in GOLDEN.glob(f"*.{arch}.ptx"))
    in_subjects = waits(subject.ptx for subject in SUBJECTS.values() if subject.arch == arch)
    assert in_samples and in_samples - in_subjects == set()


def test_every_kind_of_mutant_is_made():
    assert {mutant.kind for mutant in SUBJECTS["mxfp8-sm_100a-pair"].mutants} == set(KINDS)
