"""Kernels that are pickled, copied or taken into another process."""

import copy
import multiprocessing
import pickle

import pytest
from numpy.testing import assert_array_equal

import bwgen
from tests.runtime.samples import SCALED, SMALL, integers, product, sample

A, B = integers(24, 32), integers(40, 32)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy, copy.copy])
def test_a_kernel_that_has_run_on_a_gpu_is_copied_with_its_options(machine, duplicate):
    gpu = machine()
    kernel = bwgen.build(SCALED, "sm_90a", "gpu", {"raster": 3}, {"M": 7})
    a, b = gpu.cupy.array(A), gpu.cupy.array(B)
    kernel(a, b, 1.0)

    twin = duplicate(kernel)

    assert_array_equal(twin(a, b, 2.0).memory, 2 * product(A, B))
    assert (twin.dims, twin.place, twin.compiled.ptx) == (kernel.dims, kernel.place, kernel.compiled.ptx)


def test_a_pickle_finds_its_device_where_it_is_called(machine):
    machine()
    anywhere, only_gpu = (pickle.dumps(bwgen.build(SCALED, device=device)) for device in ("auto", "gpu"))
    machine(capabilities=[(10, 0)])
    assert pickle.loads(anywhere).arch == "sm_100a"

    machine(capabilities=[])
    kernel = pickle.loads(only_gpu)
    assert "scaled" in repr(kernel)
    with pytest.raises(bwgen.DeviceError, match="no usable GPU"):
        kernel(A, B, 1.0)


def test_a_pickle_that_holds_every_attribute_still_loads():
    kernel, twin = sample("int8", arch="sm_90a", device="sim", dims=SMALL), object.__new__(bwgen.Kernel)
    twin.__setstate__(pickled(vars(kernel)))
    assert twin.compiled.ptx == kernel.compiled.ptx and twin.check().passed


def test_a_copy_of_a_bound_launch_is_bound_to_copies_of_its_arrays(machine):
    gpu = machine()
    a = gpu.cupy.array(A)
    launch = bwgen.build(SCALED).bind(a, gpu.cupy.array(B), 1.0)
    twin = copy.deepcopy(launch)
    a.memory[...] = -A

    results = twin(), launch()
    assert_array_equal([d.memory for d in results], [product(A, B), -product(A, B)])


@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy])
@pytest.mark.parametrize(("name", "arch"), [("int8", "sm_90a"), ("linear_gelu", "sm_100a")])
def test_a_copy_compiles_to_the_same_ptx(name, arch, duplicate):
    kernel = sample(name, arch=arch, device="sim")
    inputs = kernel.example_inputs(M=3, N=37, K=24)
    twin, compiled = duplicate(kernel), duplicate(kernel.compiled_for(**inputs))

    assert twin.compiled_for(**inputs).ptx == compiled.ptx == kernel.compiled_for(**inputs).ptx


def test_an_error_keeps_its_text_when_it_is_pickled():
    with pytest.raises(bwgen.ScheduleError) as caught:
        bwgen.compile(SCALED, schedule={"stages": 64})
    twin = pickled(caught.value)
    assert (str(twin), twin.suggestions) == (str(caught.value), caught.value.suggestions)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_simulator_works_after_a_fork():
    kernel = bwgen.build(SCALED, "sm_90a", "sim")
    kernel(A, B, 1.0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(kernel, (A, B, 2.0)).get(60), 2 * product(A, B))
