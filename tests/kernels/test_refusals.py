"""A schedule that cannot work is refused with the place, the arithmetic and a fix that compiles."""

import random

import pytest

import bwgen
from bwgen.errors import ScheduleError
from bwgen.kernels.gemm.schedule import KEYS
from tests.support.exact import sample
from tests.support.random_cases import random_schedule

REFUSED = [
    ("gemm", "sm_100a", "tile = 128 x 256 x 64; stages = 9", "smem-overflow", "232,448"),
    ("gemm", "sm_90a", "tile = 256 x 256 x 64", "register-overflow", "65,536"),
    ("mxfp8", "sm_100a", "tile = 128 x 256 x 128; accumulators = 3", "tmem-overflow", "780 columns"),
    ("gemm", "sm_100a", "tile = 100 x 256 x 64", "tile-shape", "not 100"),
    ("gemm", "sm_100a", "tile = 128 x 250 x 64", "tile-shape", "250"),
    ("gemm", "sm_90a", "tile = 128 x 256 x 60", "tile-shape", "multiple of 16"),
    ("gemm", "sm_100a", "tile = 256 x 256 x 64; cta_group = 1", "tile-shape", "64 or 128"),
    ("sparse", "sm_100a", "tile = 128 x 64 x 96", "tile-shape", "metadata"),
    ("sparse", "sm_100a", "swizzle = 32", "swizzle", "64 bytes"),
    ("gemm", "sm_100a", "cluster = 4 x 4", "cluster-size", "limit is 8"),
    ("gemm", "sm_100a", "cluster = 1 x 2; cta_group = 2", "cluster-shape", "even"),
    ("gemm", "sm_100a", "cluster = 2 x 1; fallback_cluster = 2 x 2", "cluster-shape", "divide"),
    ("gemm", "sm_100a", "cluster = 4 x 1; max_sms = 2", "max-sms", "4 SMs"),
    ("gemm", "sm_90a", "cta_group = 2", "target-lacks", "sm_100a"),
    ("gemm", "sm_90a", "a_source = tmem", "target-lacks", "Blackwell"),
    ("gemm", "sm_90a", "accumulators = 3", "accumulators", "at most 2"),
    ("fast_f32", "sm_100a", "promote_every = 3", "promotion", "one stage"),
    ("swiglu_mxfp8", "sm_90a", "swap = 1", "swap", "blocks lie along N"),
    ("gemm", "sm_90a", "tile = 128 x 40 x 64; slice = 16", "slice", "40"),
    ("gemm", "sm_100a", "stages = 0", "bad-value", "from 1"),
    ("gemm", "sm_100a", "tile = 128 x 256", "bad-value", "128 x 256 x 64"),
    ("gemm", "sm_100a", "scheduler = dynamik", "bad-value", "`scheduler = dynamic`"),
]


def scheduled(name, keys):
    return sample(name).rstrip().removesuffix("}") + f"  schedule {{ {keys} }}\n}}\n"


@pytest.mark.parametrize("name, arch, keys, code, words", REFUSED)
def test_a_refusal_names_its_cause_and_each_fix_compiles(name, arch, keys, code, words):
    spec = scheduled(name, keys)
    with pytest.raises(ScheduleError) as refusal:
        bwgen.compile(spec, arch)
    error = refusal.value
    assert error.code == code
    assert words in str(error) and "^" in str(error)
    assert error.labels[0].span.line == spec.count("\n") - 1
    assert error.suggestions
    for fix in error.suggestions:
        assert bwgen.compile(spec, arch, fix).cubin


def test_a_misspelt_key_gets_a_suggestion():
    with pytest.raises(ScheduleError, match="write `stages`"):
        bwgen.compile(scheduled("gemm", "stagse = 4"))


@pytest.mark.parametrize("value", [1.5, -1, 10**30, (), [1, "2"], {}, "4; }", object()])
@pytest.mark.parametrize("key", ["tile", "stages", "scheduler"])
def test_any_wrong_value_from_python_is_an_error_of_bwgen(key, value):
    with pytest.raises(bwgen.Error):
        bwgen.compile(sample("gemm"), schedule={key: value})


def test_a_targets_block_overrides_the_general_one_and_python_overrides_both():
    spec = scheduled(
        "gemm", "stages = 2; raster = 3; swizzle = 64 } schedule sm_90a { stages = 3; raster = 5"
    )
    chosen = bwgen.compile(spec, "sm_90a", {"raster": 7, "swizzle": "auto"}).plan.schedule
    assert (chosen.stages, chosen.raster, chosen.swizzle) == (3, 7, 128)


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
@pytest.mark.parametrize("name", ["gemm", "swiglu", "fast_f32", "fp8_blockwise", "moe", "weight_grad"])
def test_a_random_schedule_is_kept_to_the_letter_or_refused_with_fixes_that_plan(name, arch):
    rng = random.Random(name + arch)
    for _ in range(12):
        schedule = random_schedule(rng, sample(name), arch)
        try:
            schedules = [schedule] if bwgen.compile(sample(name), arch, schedule) else []
        except ScheduleError as error:
            schedules = [schedule | dict(fix) for fix in error.suggestions]
        assert schedules
        for keys in schedules:
            chosen = bwgen.compile(sample(name), arch, keys).plan.schedule
            assert all(getattr(chosen, key) == keys[key] for key in KEYS if keys.get(key, "auto") != "auto")
