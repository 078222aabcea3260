"""Budgets against what a kernel's shape says that they must hold."""

import io

import numpy as np
import pytest
from rich.console import Console

import bwgen
from bwgen.budget import jobs, predict, sass
from bwgen.budget.chips import TENSOR_CORES, TMEM
from bwgen.budget.limits import DRAM, Sample
from bwgen.explain import explain
from bwgen.explain.terminal import show
from bwgen.runtime.samples import samples

CUBE = dict.fromkeys("MNK", 8192)


@pytest.fixture(autouse=True, scope="module")
def _tools():
    try:
        sass.disassemble(compiled("gemm", "sm_100a", CUBE).cubin)
    except bwgen.DeviceError as error:
        pytest.skip(error.message)


def compiled(sample, arch, dims, **schedule):
    return bwgen.compile(samples()[sample], arch, schedule, dims)


def sample_of(kernel, **inputs):
    return Sample.of(jobs(kernel, inputs=inputs)[kernel.main])


@pytest.mark.parametrize(("arch", "products"), [("sm_100a", 4096), ("sm_90a", 2048)])
def test_the_walk_finds_every_mma_and_every_byte_of_a_tile(arch, products):
    """`products` is what an SM's tensor cores make in a cycle."""
    kernel = compiled("gemm", arch, {"M": 8000, "N": 7000, "K": 1000})
    sample, geometry = sample_of(kernel), kernel.plan.geometry
    budget, loaded = sample.budget(), max(walked.box_bytes for walked in sample.walks.values())
    assert budget.steps == 16
    assert budget.limits[TENSOR_CORES] == geometry.rows * geometry.n * 1024 / products
    assert loaded == 2 * 1024 * (geometry.rows + geometry.n // geometry.cta_group)


def test_a_large_product_is_bound_by_the_tensor_cores_and_a_flat_one_by_dram():
    large, flat = (sample_of(compiled("gemm", "sm_100a", CUBE | {"M": m})).budget() for m in (8192, 16))
    assert (large.bound, flat.bound) == (TENSOR_CORES, DRAM)
    assert large.limits[TMEM] > 0 and large.tensor_use > 0.9


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("sample", "dims"),
    [
        ("mxfp4_experts", {"T": 16, "M": 16}),
        ("fp8_blockwise", {"M": 16}),
        ("weight_grad", {"T": 8192, "N": 16}),
    ],
)
def test_threads_that_convert_promote_or_reduce_keep_up_with_dram(sample, dims):
    assert sample_of(compiled(sample, "sm_100a", {"N": 8192, "K": 8192} | dims)).budget().bound == DRAM


@pytest.mark.exhaustive
def test_promotion_leaves_the_tensor_cores_busy():
    assert sample_of(compiled("fp8_blockwise", "sm_100a", CUBE)).budget().tensor_use > 0.9


def test_the_warps_that_gather_for_a_pair_bring_one_cta_s_bytes():
    sample = sample_of(compiled("moe", "sm_100a", {"K": 1024}, tile=(256, 64, 64)))
    loaded = sum(walked.box_bytes * warps.count for warps, walked in sample.walks.items())
    assert loaded == 2 * 1024 * (128 + 32) + 4  # and the number of the next tile


def test_a_cta_asks_l2_for_its_share_of_what_is_multicast():
    kernel = compiled("gemm", "sm_90a", CUBE, tile=(128, 256, 64), cluster=(2, 1))
    assert min(walked.box_share for walked in sample_of(kernel).walks.values()) == (128 + 128) / (128 + 256)


@pytest.mark.parametrize(("key", "pipeline"), [("accumulators", "accumulators"), ("stages", "operands")])
def test_a_pipeline_of_one_slot_is_named_as_the_bound(key, pipeline):
    budget = sample_of(compiled("gemm", "sm_100a", CUBE | {"K": 1024}, **{key: 1})).budget()
    assert budget.bound == f"the pipeline `{pipeline}`" and budget.tensor_use < 0.9


def test_a_causal_mask_halves_the_steps():
    kernel = compiled("attention", "sm_90a", {"B": 4, "H": 8, "G": 8, "S": 2048, "T": 2048})
    sample = sample_of(kernel)
    steps = sample.budget().limits[TENSOR_CORES] * sample.mean * 2048 / (2 * kernel.plan.rows * 128)
    assert steps == pytest.approx((2048 + 128) / 2, rel=0.05)


def test_the_ends_of_runs_decide_how_many_tiles_there_are():
    keys = {"tile": (128, 256, 64), "cluster": (1, 1), "scheduler": "static"}
    kernel = compiled("moe", "sm_90a", {"M": 1024, "N": 256, "K": 256}, **keys)
    for ends, tiles in (([256, 512, 768, 1024], 8), ([1, 2, 3, 1024], 11)):
        sample = sample_of(kernel, ends=np.int32(ends))
        assert sample.mean * sample.job.units == pytest.approx(tiles, abs=0.6)


def test_a_loop_whose_length_an_earlier_pass_works_out_is_followed():
    kernel = compiled("expert_grad", "sm_100a", {"M": 4096, "N": 256, "K": 256})
    budget = sample_of(kernel, ends=np.int32([1024, 2048, 3072, 4096])).budget()
    assert (
        not budget.is_least and budget.steps * kernel.plan.geometry.k * kernel.plan.schedule.split_k == 1024
    )


def test_a_pass_with_no_product_is_bound_by_its_bytes():
    (budget,) = predict(compiled("layer_norm", "sm_90a", {"M": 32768, "N": 4096})).values()
    assert budget.bound == DRAM and 2.5e12 < 8 * 32768 * 4096 / budget.seconds < 3.35e12


def shown(explanation):
    show(explanation, Console(file=(text := io.StringIO())))
    return " ".join(text.getvalue().split())


def test_explain_opens_with_the_prediction_and_its_slow_paths():
    text = shown(explain(samples()["gemm"], "sm_100a", {"stages": 1}, CUBE | {"K": 1024}))
    assert (
        text.index("Predicted time")
        < text.index("Slow path: the pipeline `operands`")
        < text.index("Schedule")
    )


def test_without_nvdisasm_explain_says_so_and_goes_on(monkeypatch):
    monkeypatch.setattr(sass.shutil, "which", lambda *names, **options: None)
    text = shown(explain(samples()["gemm"]))
    assert "pip install nvidia-cuda-nvdisasm" in text and "Registers" in text
