"""The GPU path against a mock of the driver."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bwgen
from tests.runtime.mock_cupy import Foreign
from tests.runtime.mock_driver import CLUSTER, FIRST_CONTEXT, PREFERRED_CLUSTER, SERIALIZATION
from tests.runtime.samples import BF16, SCALED, integers, product, sample

A, B = integers(24, 32), integers(40, 32)


def maps_of(launch):
    return [value for value in launch.arguments.values() if isinstance(value, tuple)]


@pytest.mark.parametrize(
    ("capability", "arch"), [((9, 0), "sm_90a"), ((10, 0), "sm_100a"), ((10, 3), "sm_103a")]
)
def test_a_gpu_gets_the_target_of_its_capability(machine, capability, arch):
    gpu = machine(capabilities=[capability])
    kernel = bwgen.build(SCALED)

    assert_array_equal(kernel(A, B, 2.0), 2 * product(A, B))
    assert kernel.arch == arch
    assert gpu.launches[0].attributes[SERIALIZATION] == (1, 0, 0)
    assert not gpu.memory, "the copies of the host arrays were not freed"


@pytest.mark.parametrize(
    ("description", "arch", "words"),
    [
        ({"capabilities": [(8, 0)]}, None, "capability 8.0"),
        ({"capabilities": [(12, 0)]}, None, "capability 12.0"),
        ({"capabilities": [(10, 3)]}, "sm_100a", "cannot run sm_100a"),
        ({"capabilities": []}, None, "no usable GPU"),
        ({"version": 12_040}, None, "supports CUDA 12.4"),
    ],
)
def test_an_unusable_gpu_is_one_plain_error_or_one_notice(machine, caplog, description, arch, words):
    gpu = machine(**description)
    with pytest.raises(bwgen.DeviceError, match=words):
        bwgen.build(SCALED, arch, device="gpu")

    kernel = bwgen.build(SCALED, arch)
    for _ in range(2):
        assert_array_equal(kernel(A, B, 1.0), product(A, B))
    assert kernel.arch == "sm_100a" and not gpu.launches
    assert len(caplog.messages) == 1 and words in caplog.messages[0]


def test_without_nvidia_libraries_the_simulator_runs_and_the_gpu_is_refused():
    program = f"""
import sys; sys.modules["cuda"] = None
import bwgen
assert bwgen.build({SCALED!r}).check().passed
for attempt in (lambda: bwgen.build({SCALED!r}, device="gpu"), lambda: bwgen.compile({SCALED!r}).cubin):
    try: attempt()
    except bwgen.DeviceError as error: print(error.code)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["no-driver", "no-nvrtc"]


def test_gpu_arrays_are_simulated_only_when_asked(machine):
    gpu = machine(capabilities=[(8, 0)])
    a, b = gpu.cupy.array(A), gpu.cupy.array(B)

    with pytest.raises(bwgen.DeviceError, match=r"capability 8\.0"):
        bwgen.build(SCALED)(a, b, 1.0)
    assert_array_equal(bwgen.build(SCALED, device="sim")(a, b, 1.0).memory, product(A, B))


def test_a_call_runs_on_the_gpu_of_its_arrays_and_leaves_the_current_one(machine):
    gpu = machine(capabilities=[(9, 0), (10, 0)])
    gpu.thread.contexts.append(FIRST_CONTEXT)
    kernel = bwgen.build(SCALED)
    a, b = gpu.cupy.array(A, device=1), gpu.cupy.array(B, device=1)
    launch = kernel.bind(a, b, 1.0)

    for d in (kernel(a, b, 1.0), launch(), launch()):
        assert d.data.device_id == 1
        assert_array_equal(d.memory, product(A, B))
    assert len(gpu.launches) == 3 and gpu.thread.contexts == [FIRST_CONTEXT]
    with pytest.raises(bwgen.ArgumentError, match="`b` is on GPU 0, and `a` is on GPU 1"):
        kernel(a, gpu.cupy.array(B), 1.0)
    with pytest.raises(bwgen.ArgumentError, match="`b` is in host memory"):
        kernel(a, B, 1.0)


def test_a_repeated_call_encodes_nothing_and_follows_its_arrays_numbers_and_stream(machine):
    gpu = machine()
    gpu.thread.contexts.append(FIRST_CONTEXT)
    kernel = bwgen.build(SCALED)
    kernel(gpu.cupy.array(A), gpu.cupy.array(B), 1.0)
    other = integers(24, 32, seed=1)
    gpu.cupy.stream = gpu.stream()
    gpu.calls.clear()

    d = kernel(gpu.cupy.array(other), gpu.cupy.array(B), -3)

    assert_array_equal(d.memory, -3 * product(other, B))
    assert gpu.launches[-1].stream == gpu.cupy.stream
    assert set(gpu.calls) == {"cuCtxGetCurrent", "cuTensorMapReplaceAddress", "cuLaunchKernelEx"}


def test_a_repeated_call_with_another_alignment_is_planned_again(machine):
    gpu = machine()
    kernel, room = bwgen.build(SCALED), gpu.cupy.array(integers(24, 40))

    for a in (room[:, :32], room[:, 1:33]):
        assert_array_equal(kernel(a, gpu.cupy.array(B), 1.0).memory, product(a.memory, B))


def test_a_repeated_call_still_refuses_an_output_that_overlaps(machine):
    gpu = machine(executes=False)
    kernel, room = sample("gemm"), gpu.cupy.array(integers(64, 256, dtype=BF16))
    b = gpu.cupy.array(integers(128, 128, dtype=BF16))
    kernel(room[:, :128], b, d=room[:, 128:])

    with pytest.raises(bwgen.ArgumentError, match="`d` overlaps `a`"):
        kernel(room[:, :128], b, d=room[:, 64:192])
    assert len(gpu.launches) == 1


def test_a_bound_launch_is_one_driver_call_on_the_stream_of_the_moment(machine):
    gpu = machine(executes=False)
    gpu.thread.contexts.append(FIRST_CONTEXT)
    launch = bwgen.build(SCALED).bind(gpu.cupy.array(A), gpu.cupy.array(B), 1.0)
    streams = [0, gpu.stream()] * 2
    assert not gpu.launches

    for gpu.cupy.stream in streams:
        gpu.calls.clear()
        launch()
    assert [launched.stream for launched in gpu.launches] == streams
    assert gpu.calls == ["cuLaunchKernelEx"]


def test_threads_that_share_a_kernel_each_launch_on_their_own_arrays(machine):
    gpu = machine(executes=False)
    kernel, b = bwgen.build(SCALED), gpu.cupy.array(B)
    arrays = [gpu.cupy.array(A) for _ in range(4)]
    outputs = [kernel(a, b, float(index)) for index, a in enumerate(arrays)]
    expected = [launch.arguments for launch in gpu.launches]

    def repeat(index):
        for _ in range(50):
            kernel(arrays[index], b, float(index), d=outputs[index])

    threads = [threading.Thread(target=repeat, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [[launch.arguments for launch in gpu.launches].count(each) for each in expected] == [51] * 4


def test_host_views_keep_their_layout_on_the_gpu_and_their_surroundings(machine):
    gpu = machine()
    kernel, a = bwgen.build(SCALED), integers(24, 65)[::-1, 1:33]
    room = np.full((42, 26), np.nan, np.float32)

    kernel(a, B, 1.0, d=room[1:-1, 1:-1].T)

    assert gpu.launches[0].function.compiled is kernel.compiled_for(a, B, 1.0, d=room[1:-1, 1:-1].T)
    assert_array_equal(room, np.pad(product(a, B).T, 1, constant_values=np.nan))


def test_an_empty_sum_is_zero_and_an_empty_output_launches_nothing(machine):
    gpu = machine()
    kernel, array = bwgen.build(SCALED), gpu.cupy.array

    assert kernel(array(A[:0]), array(B), 1.0).shape == (0, 40) and not gpu.launches
    assert kernel.bind(array(A[:0]), array(B), 1.0)().shape == (0, 40) and not gpu.launches
    assert_array_equal(kernel(array(A[:, :0]), array(B[:, :0]), 1.0).memory, np.zeros((24, 40)))


def test_a_persistent_grid_has_no_more_clusters_than_the_driver_fits(machine):
    gpu = machine(sms=132, clusters=3, executes=False)
    schedule = {"cluster": (2, 1), "scheduler": "static"}
    bwgen.build(SCALED, schedule=schedule)(integers(4096, 32), integers(1024, 32), 1.0)

    assert gpu.launches[0].attributes[CLUSTER] == (2, 1, 1)
    assert np.prod(gpu.launches[0].grid) == 6


def test_a_fallback_cluster_is_the_regular_shape_and_the_other_the_preferred(machine):
    gpu = machine(capabilities=[(10, 0)], sms=148, executes=False)
    bwgen.build(SCALED, schedule={"cluster": (2, 2), "fallback_cluster": (2, 1)})(A, B, 1.0)

    attributes = gpu.launches[0].attributes
    assert (attributes[PREFERRED_CLUSTER], attributes[CLUSTER]) == ((2, 2, 1), (2, 1, 1))


def test_on_blackwell_the_map_of_a_small_tensor_loses_bit_85(machine):
    gpu = machine(capabilities=[(10, 0)], executes=False)
    a, b = gpu.cupy.array(integers(1024, 64)), gpu.cupy.array(integers(1023, 64))
    bwgen.build(SCALED)(a, b, 1.0)

    flags = {base: flags for base, flags, _ in maps_of(gpu.launches[0])}
    assert (flags[a.data.ptr], flags[b.data.ptr]) == (1 << 21, 0)


def test_the_cuda_array_interface_is_ordered_with_the_stream_that_it_names(machine):
    gpu = machine()

    kernel, stream = bwgen.build(SCALED), gpu.stream()
    a, b = Foreign(gpu, A, stream), Foreign(gpu, B, gpu.stream())
    d = Foreign(gpu, np.zeros((24, 40), np.float32), stream)

    assert kernel(a, b, 1.0, d=d) is d
    assert_array_equal(d.memory, product(A, B))
    assert gpu.launches[0].stream == stream
    ordering = [name for name in gpu.calls if name in ("cuStreamWaitEvent", "cuLaunchKernelEx")]
    assert ordering == ["cuStreamWaitEvent", "cuLaunchKernelEx", "cuStreamWaitEvent"]
    with pytest.raises(bwgen.ArgumentError, match="pass each output by name"):
        kernel(a, b, 1.0)


@pytest.mark.parametrize(
    ("function", "status", "code", "words"),
    [
        ("cuMemAlloc", 2, "memory", "out of memory"),
        ("cuCtxPushCurrent", 3, "forked", "spawn"),
        ("cuLaunchKernelEx", 3, "forked", "spawn"),
        ("cuDevicePrimaryCtxRetain", 46, "gpu-busy", "exclusive mode"),
        ("cuStreamSynchronize", 700, "kernel-fault", "lost the GPU"),
        ("cuMemAlloc", 900, "capture", "being captured"),
        ("cuModuleLoadData", 999, "driver", "an error of the mock"),
        ("cuLaunchKernelEx", 987, "driver", "987"),
    ],
)
def test_a_failure_of_the_driver_is_put_in_words(machine, function, status, code, words):
    machine(executes=False).refusals[function] = status
    with pytest.raises(bwgen.DeviceError, match=words) as caught:
        bwgen.build(SCALED)(A, B, 1.0)
    assert caught.value.code == code and function in str(caught.value)


def test_a_process_that_was_forked_from_a_user_of_cuda_is_told_so(machine, caplog):
    machine().refusals["cuInit"] = 3
    with pytest.raises(bwgen.DeviceError, match="forked"):
        bwgen.build(SCALED, device="gpu")
    assert_array_equal(bwgen.build(SCALED)(A, B, 1.0), product(A, B))
    assert "spawn" in caplog.text


def test_an_array_whose_memory_is_gone_is_named(machine):
    gpu = machine()
    a = Foreign(gpu, A)
    gpu.memory.clear()
    with pytest.raises(bwgen.ArgumentError, match=r"(?s)`a`.*not in a GPU's memory"):
        bwgen.build(SCALED)(a, Foreign(gpu, B), 1.0)
