"""Every sample, on its own example inputs."""

from importlib.resources import files

import pytest

import bwgen
from bwgen.measure.guards import guarded_call
from bwgen.runtime.cuda.driver import find_gpu
from tests.support.exact import gemm, sample

NAMES = sorted(
    path.name.removesuffix(".bwk") for path in files("bwgen.samples").iterdir() if path.name.endswith(".bwk")
)
BLACKWELL_ONLY = {"mxfp8", "nvfp4", "sparse", "sparse_nvfp4"}
# For those that are slow to simulate: fewer heads and batches, or a shorter sum.
SMALLER = {
    "attention": {"B": 1, "H": 2, "G": 1},
    "block_sparse": {"H": 1, "S": 384},
    "fast_f32": {"K": 96},
    "gemm_pair": {"L": 1},
    "window_sinks": {"H": 4, "S": 200},
}
CASES = [pytest.param(name, SMALLER.get(name), id=name) for name in NAMES]
CASES += [pytest.param(name, None, id=f"{name}-whole", marks=pytest.mark.exhaustive) for name in SMALLER]


@pytest.mark.parametrize(("name", "dims"), CASES)
def test_a_sample_passes_with_every_check_and_no_note(machine, name, dims):
    if name in BLACKWELL_ONLY and not machine.has_pairs:
        pytest.skip("Hopper lacks the instruction")
    kernel = machine.build(sample(name), dims=dims)
    verdict = kernel.check(**kernel.example_inputs())
    assert verdict.passed, verdict.text
    assert machine.device == "gpu" or not kernel.last_report.notes


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spec",
    [
        gemm("bf16"),
        gemm("f16"),
        gemm("f16", None, "f16", "accumulate = f16"),
        gemm("e4m3", "e5m2"),
        gemm("f32"),
        gemm("f32", None, "f32", "precision = tf32"),
        sample("fp8_blockwise"),
    ],
    ids=["bf16", "f16", "f16 sums", "fp8", "bf16x9", "tf32", "fp8_blockwise"],
)
@pytest.mark.parametrize("split_k", [1, 3])
def test_the_simulator_gives_the_bits_that_the_gpu_does(spec, split_k):
    arch, dims = find_gpu().target.name, {"M": 136, "N": 261, "K": 1024}
    schedule = {"tile": (128, 64, 64), "cluster": (2, 1), "split_k": split_k}
    real, simulated = (bwgen.build(spec, arch, device, schedule, dims) for device in ("gpu", "sim"))
    inputs = real.example_inputs()
    (got, stray), (expected, simulated_stray) = (guarded_call(each, inputs) for each in (real, simulated))
    assert not stray and not simulated_stray
    assert [array.tobytes() for array in got.values()] == [array.tobytes() for array in expected.values()]
