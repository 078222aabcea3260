import ctypes
import sys

import pytest

import bwgen
from bwgen.fuse.problem import Axis
from bwgen.isa.targets import SM_90A, TARGETS
from bwgen.kernels.gemm.schedule import Schedule
from bwgen.lang import load
from bwgen.measure import guards, report, selftest
from bwgen.measure.checks import Check, checks_for
from bwgen.measure.children import Failure
from bwgen.runtime.cuda import driver
from bwgen.runtime.samples import samples

GEMM = Check(samples()["gemm"], ("tile=64x64x64",), {"M": 64, "N": 64, "K": 64})


@pytest.fixture
def simulated_gpu(monkeypatch):
    """The simulator stands in for the GPU. What is put in the list is done to each of that GPU's results."""
    damage, build, outputs = [], selftest.build, selftest.guarded_call

    def build_simulated(spec, arch, device, *others, **options):
        kernel = build(spec, arch, "sim", *others, **options)
        kernel.damage = damage if device == "gpu" else []
        return kernel

    def damaged(kernel, inputs):
        results, stray = outputs(kernel, inputs)
        for change in kernel.damage:
            change(results)
        return results, stray

    monkeypatch.setattr(selftest, "build", build_simulated)
    monkeypatch.setattr(selftest, "guarded_call", damaged)
    monkeypatch.setattr(selftest, "LARGE", {Axis.M: 136, Axis.N: 72})
    return damage


@pytest.mark.parametrize("target", TARGETS.values(), ids=str)
def test_every_schedule_of_the_sweep_is_legal_and_each_scheduler_and_source_of_a_is_in_it(target):
    sweep = [check for check in checks_for(target, samples()) if check.settings]
    plans = [bwgen.compile(c.spec, target.name, c.schedule, c.dims).plan.schedule for c in sweep]
    plans = [plan for plan in plans if isinstance(plan, Schedule)]
    assert {plan.scheduler for plan in plans} == {"static", "dynamic", "stream_k"}
    assert len({plan.a_source for plan in plans}) == 2
    assert {plan.cta_group for plan in plans} == ({1} if target is SM_90A else {1, 2})


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("target", "check"),
    [(target, c) for target in (SM_90A, TARGETS["sm_100a"]) for c in checks_for(target, samples())],
    ids=lambda value: value.name,
)
def test_every_check_passes_in_the_simulator(simulated_gpu, target, check):
    assert not selftest.run_check(target, check).failed


def test_a_right_result_a_last_bit_that_differs_and_a_wrong_result_are_told_apart(simulated_gpu):
    def round_the_other_way(results):
        results["d"].view("u2")[3, 5] += 1 if results["d"].shape == (64, 64) else 0

    assert selftest.run_check(SM_90A, GEMM).text == "right, with the simulator's bits"
    simulated_gpu.append(round_the_other_way)
    row = selftest.run_check(SM_90A, GEMM)
    assert row.status == "bits" and "d[3, 5]" in row.text
    simulated_gpu[:] = [lambda results: results["d"][100:].fill(0)]  # which only the larger run has
    assert selftest.run_check(SM_90A, GEMM).status == "wrong"


@pytest.mark.parametrize("name, byte", [("d", 2 * 61), ("d", -1), ("a", 0)])
def test_a_stray_byte_in_any_allocation_is_a_wrong_result(simulated_gpu, monkeypatch, name, byte):
    def stray(kernel, given, launch=guards.launch_with_guards):
        launch(kernel, given)
        ctypes.c_uint8.from_address(given[name].ctypes.data + byte).value ^= 1

    monkeypatch.setattr(guards, "launch_with_guards", stray)
    row = selftest.run_check(SM_90A, Check(GEMM.spec, GEMM.settings, GEMM.dims | {"N": 61}))
    assert row.status == "wrong" and f"from byte {byte} of {name}" in row.text


def test_bits_are_not_compared_after_an_approximate_instruction(simulated_gpu):
    row = selftest.run_check(SM_90A, Check(samples()["linear_gelu"], dims=GEMM.dims))
    assert row.status == "ok" and "approx" in row.text


def test_a_sample_that_the_gpu_lacks_the_hardware_for_is_skipped():
    assert selftest.run_check(SM_90A, Check(samples()["nvfp4"])).status == "skipped"


@pytest.mark.parametrize(
    ("sample", "dims"),
    [
        ("attention", {"S": 4040, "T": 3080}),
        ("paged", {"B": 126, "T": 3080}),
        ("chain", {"M": 4040, "I": 3080}),
    ],
)
def test_attention_grows_along_its_keys_and_its_queries_or_at_decode_its_batch(sample, dims):
    assert selftest.dims_at(load(samples()[sample]), selftest.LARGE) == dims


def test_rows_of_one_spec_are_timed_together(card, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(selftest, "_card", lambda target: card)
    monkeypatch.setattr(selftest, "TIMED", dict.fromkeys(selftest.TIMED, 64))
    rows = [selftest.Row(check, "ok", "right") for check in (GEMM, Check(GEMM.spec))]
    speeds = [report.speed(row) for row in selftest.time_rows(SM_90A, rows)]
    assert all(
        "x cuBLAS bf16" in speed and " measured, " in speed and " predicted (" in speed for speed in speeds
    )
    assert card.captured[-1][0] == 3


def test_without_torch_a_hang_is_a_row_of_a_report_that_says_how_to_repeat_it(command, monkeypatch, tmp_path):
    def in_children(work, checks, seconds, at_once):
        yield checks[0], Failure("hang", "no result in 60 s")
        yield from ((check, selftest.Row(check, "ok", "right")) for check in checks[1:])

    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(driver, "find_gpu", lambda: driver.Gpu(0, "B200", (10, 0), 148))
    monkeypatch.setattr(report, "call", lambda function: 13_010)
    monkeypatch.setattr(selftest, "in_children", in_children)
    status, _ = command("selftest", "--only", "x64 cta_group=2 ", "-o", tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    assert status == 1
    for part in ("B200", "CUDA 13.1", "8 checks: 7 ok, 1 hang", "Not timed", "--set scheduler=static"):
        assert part in text


@pytest.mark.parametrize("arguments", [("bench", "gemm"), ("tune", "gemm"), ("selftest",)])
def test_without_a_gpu_each_command_says_so(command, monkeypatch, arguments):
    def gpus():
        raise bwgen.DeviceError("there is no NVIDIA driver on this machine")

    monkeypatch.setattr(driver, "gpus", gpus)
    status, text = command(*arguments)
    assert status == 2 and "no NVIDIA driver" in text


@pytest.mark.gpu
def test_on_a_gpu_the_selftest_passes(command, tmp_path):
    status, text = command("selftest", "--only", "stream_k", "-o", tmp_path / "report.md")
    assert status == 0, text
