"""Calls whose sizes are new, against the mock driver: their quick check, `warm_up`, and stand-ins."""

import random
from concurrent.futures import Future

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bwgen
from bwgen import jit
from bwgen.compiler import Compiler, elsewhere
from bwgen.runtime.arrays.libraries import library_of
from bwgen.runtime.arrays.views import aligned_bytes
from bwgen.runtime.resizing import Resizer
from tests.runtime.samples import SCALED, integers, product

PARTS = """kernel parts {
  dim M = 8, N = 64, T = 16
  in x: f32[M, N]; in s: f32[M, N / 8]; in u: f32[2 * T]; in gain: f32; out y: f32[M, N]; out z: f32[T]
  y[m, n] = x[m, n] * s[m, n / 8] * gain
  z[t] = u[2 * t]
}"""


@pytest.fixture
def counted(monkeypatch):
    """Takes a function's owner and name, and gives a list that grows with each call."""

    def count(owner, name):
        calls, function = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
        return calls

    return count


@pytest.fixture
def jobs(monkeypatch):
    """Turns the option on. Gives the jobs, each with its kernel, which end only when the test says."""
    started = []

    class Pool:
        def submit(self, _, kernel):
            started.append((job := Future(), kernel))
            return job

    monkeypatch.setattr(elsewhere, "_pool", Pool)
    bwgen.compile_in_background()
    return started


def finish(jobs):
    for job, kernel in jobs:
        assert kernel.cubin
        job.set_result(None)


def multiplied(gpu, kernel, rows, depth=32):
    """The kernel that ran, once its result has been checked."""
    a, b = integers(rows, depth), integers(40, depth)
    d = kernel(gpu.cupy.array(a), gpu.cupy.array(b), 2.0)
    if gpu.executes:
        assert_array_equal(d.memory, 2 * product(a, b))
    return gpu.launches[-1].function.compiled


def own_kernel(kernel, rows, depth=32):
    return kernel.compiled_for(integers(rows, depth), integers(40, depth), 2.0)


def test_a_new_size_skips_the_full_check_and_gets_its_own_kernel(machine, counted):
    gpu, kernel, checks = machine(), bwgen.build(SCALED), counted(jit, "inspect")
    ran = [multiplied(gpu, kernel, rows) for rows in (24, 25, 300)]
    assert len(checks) == 1
    assert ran == [own_kernel(kernel, rows) for rows in (24, 25, 300)] and ran[0] is not ran[2]


def test_the_quick_check_and_the_full_one_agree_on_any_arguments(machine, counted):
    gpu, rng, quick, full = machine(executes=False), random.Random(0), bwgen.build(PARTS), bwgen.build(PARTS)
    full._compilers = quick._compilers

    def array(*shape):
        """Now and then it is a slice, or has a wrong size."""
        shape = [size + (rng.random() < 0.04) for size in shape]
        room = gpu.cupy.empty([size + 4 * (rng.random() < 0.2) for size in shape], np.float32)
        return room[tuple(map(slice, shape))]

    def outcome(kernel, arguments):
        gpu.launches.clear()
        try:
            results = kernel(*arguments)
        except bwgen.ArgumentError as error:
            return error.message
        places = {each.data.ptr: number for number, each in enumerate(results)}
        launches = [
            (each.function.compiled, each.grid, [places.get(x, x) for x in each.arguments.values()])
            for each in gpu.launches
        ]
        return [each.shape for each in results], launches

    checks, refused, skipped = counted(jit, "inspect"), 0, 0
    for _ in range(60):
        rows = rng.choice([(4,), (8,), (2, 4), (4, 2)])
        arguments = (
            array(*rows, 64),
            array(*rng.choice([rows, rows[::-1]]), 8),
            array(rng.choice([8, 16])),
            2.0,
        )
        checks.clear()
        result = outcome(quick, arguments)
        refused, skipped = refused + isinstance(result, str), skipped + (not checks)
        full._servers.clear()
        assert result == outcome(full, arguments)
    assert refused > 10 and skipped > 10


def test_torchs_strides_are_read_as_the_full_check_reads_them():
    torch = pytest.importorskip("torch")
    kernel = bwgen.build(SCALED, "sm_90a", "sim")

    def probed(rows):
        a, b = torch.zeros(2, rows, 48).half()[..., :32], torch.zeros(32, rows + 3).half().T
        objects, key, values = [aligned(a), aligned(b), 2.0], [], []
        for each in objects[:2]:
            library_of(each).probe(each, key, values)
        return (*key, None), objects, [*values, 2.0]

    def aligned(x):
        room = torch.from_numpy(aligned_bytes(x.untyped_storage().nbytes())).view(x.dtype)
        return room.as_strided(x.shape, x.stride())

    key, objects, _ = probed(5)
    given = kernel._named(objects, {})
    resizer = Resizer(kernel._check(given)[0], [*given], key)
    sized = resizer.read(*(later := probed(13)))
    expected = kernel.call_for(*later[1])
    call = resizer.call(sized, expected.sms)
    assert call.dims == expected.dims and all(call.layouts[name] == expected.layouts[name] for name in "ab")
    assert sized.allocators[0]().shape == (2, 13, 16)


def test_after_warm_up_no_size_plans_or_compiles(machine, counted):
    gpu, kernel = machine(), bwgen.build(SCALED, dims={"N": 40, "K": 32})
    warmed = kernel.warm_up(M=[24, 25, 300])
    assert len(warmed) == 2 and not any("built" in vars(each) for each in warmed), "it compiled them here"
    multiplied(gpu, kernel, 24)
    plans, loads = counted(Compiler, "compile"), gpu.calls.count("cuModuleLoadData")
    assert [multiplied(gpu, kernel, rows) for rows in (25, 300)] == warmed
    assert not plans and gpu.calls.count("cuModuleLoadData") == loads


@pytest.mark.parametrize("dims", [{"M": range(10**9)}, {"M": [-1]}, {"Q": 3}, {"M": 2.5}])
def test_warm_up_refuses_sizes_that_it_cannot_take(dims):
    with pytest.raises(bwgen.ArgumentError):
        bwgen.build(SCALED, "sm_90a", "sim").warm_up(**dims)


def test_a_loaded_kernel_serves_until_the_calls_own_has_compiled(machine, jobs):
    gpu, kernel = machine(), bwgen.build(SCALED)
    small = multiplied(gpu, kernel, 24)
    assert [multiplied(gpu, kernel, 300) for _ in range(2)] == [small, small] and len(jobs) == 1
    finish(jobs)
    assert multiplied(gpu, kernel, 300) is own_kernel(kernel, 300) is not small


def test_a_kernel_whose_requirements_fail_does_not_serve(machine, jobs):
    gpu, kernel = machine(), bwgen.build(SCALED)
    multiplied(gpu, kernel, 24)
    assert multiplied(gpu, kernel, 24, depth=33) is own_kernel(kernel, 24, 33) and not jobs


def test_close_sizes_share_a_plan_until_one_has_come_often(machine, jobs, counted):
    gpu, kernel = machine(executes=False), bwgen.build(SCALED)
    multiplied(gpu, kernel, 300)
    plans = counted(Compiler, "compile")
    for rows in (301, 302, 307):
        multiplied(gpu, kernel, rows)
    assert not plans
    for _ in range(300):
        multiplied(gpu, kernel, 307)
    assert len(plans) == 1


@pytest.mark.parametrize("cause", ["capture", "option", "failure"])
def test_a_call_gets_its_own_kernel_in_a_graph_without_the_option_and_if_the_job_fails(machine, jobs, cause):
    gpu, kernel = machine(executes=False), bwgen.build(SCALED)
    assert multiplied(gpu, kernel, 24) is multiplied(gpu, kernel, 300)
    if cause == "capture":
        gpu.cupy.stream = gpu.stream()
        gpu.begin_capture(gpu.cupy.stream)
    bwgen.compile_in_background(cause != "option")
    for job, _ in jobs:  # it never looks done, but a wait for it ends
        job.done = lambda cause=cause: cause == "failure"
        job.set_result(None)
    assert multiplied(gpu, kernel, 300) is own_kernel(kernel, 300)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [(9, 0), (10, 0)])
@pytest.mark.parametrize(
    ("name", "first", "others"),
    [
        (
            "attention",
            {"B": 1, "S": 1, "T": 600},
            [{"B": 1, "S": 140, "T": 150}, {"H": 6, "S": 3, "T": 9, "D": 64}],
        ),
        ("attention", {"B": 1, "S": 256, "T": 256}, [{"S": 1, "T": 300}, {"B": 1, "H": 3, "G": 3, "S": 70}]),
        ("layer_norm", {"M": 3}, [{"M": 70}, {"M": 5, "N": 128}]),
        ("moe_mlp", {"T": 70, "M": 150}, [{"T": 2, "M": 4}, {"T": 16, "M": 40, "E": 5}]),
        ("gemm", {"M": 1, "N": 64, "K": 2048}, [{"M": 130, "N": 72, "K": 64}]),
    ],
)
def test_a_stand_in_is_right_for_sizes_far_from_its_own(machine, jobs, capability, name, first, others):
    gpu, kernel = machine(capabilities=[capability]), bwgen.build(bwgen.sample(name))
    for dims in (first, *others):
        assert kernel.check(
            **{key: gpu.cupy.array(x) for key, x in kernel.example_inputs(**dims).items()}
        ).passed
    assert jobs
