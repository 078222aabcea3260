"""Calls of specs that have no matrix product."""

import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bwgen
from bwgen import formats
from bwgen.runtime.notices import notice
from tests.runtime.samples import integers

DOUBLE = "kernel double { dim M = 5, N = 9; in x: f32[M, N]; out y: f32[M, N]; y[m, n] = 2 * x[m, n] }"
COUNT = "kernel count { in first: i32; out y: i32[7]; y[n] = first + n }"
SCATTER = """kernel scatter {
  dim M = 64, N = 64, T = 4
  in x: f32[M, N]; in token: i32[M]; in like: f32[T]; out y: f32[T, N]
  y[token[m], n] += x[m, n]
}"""
NARROW = """kernel narrow {
  dim M = 5, N = 6
  in x: f32[M, N]; out scale: e8m0[M, N] blocked; out plain: e8m0[M, N]; out y: i4[M, N]
  scale[m, n] = exp2(x[m, n]); plain[m, n] = exp2(x[m, n]); y[m, n] = x[m, n]
}"""


def simulated(spec, **options):
    return bwgen.build(spec, "sm_90a", "sim", **options)


def test_a_key_has_no_effect_and_says_so_unless_it_names_the_pass(caplog):
    notice.cache_clear()
    compiled = bwgen.compile(DOUBLE, schedule={"stages": 2, "deterministic": 1})
    assert compiled.ptx == bwgen.compile(DOUBLE).ptx == pickle.loads(pickle.dumps(compiled)).ptx
    assert compiled.plan.schedule.keys() == compiled.schedule == {}
    assert len(caplog.messages) == 1 and "`stages` has no effect" in caplog.text
    with pytest.raises(bwgen.ScheduleError, match="the pass `y` has no matrix product"):
        bwgen.compile(DOUBLE, schedule={"y.stages": 2})
    with pytest.raises(bwgen.ScheduleError, match="no key `stage`"):
        bwgen.compile(DOUBLE, schedule={"stage": 2})


def test_a_call_with_no_array_gives_numpys():
    assert_array_equal(simulated(COUNT)(3), 3 + np.arange(7))


def test_new_outputs_are_blocked_and_packed_as_the_formats_make_them():
    x = integers(5, 6, dtype=np.float32)
    scale, plain, y = simulated(NARROW)(x)
    assert_array_equal(scale.view(np.uint8), formats.block_scales(plain).view(np.uint8), strict=True)
    assert_array_equal(y, formats.pack(x.astype("int4")), strict=True)


def test_an_output_that_is_packed_along_another_axis_is_refused():
    with pytest.raises(bwgen.ArgumentError, match="`y` is packed along axis 0"):
        simulated(NARROW)(integers(6, 6, dtype=np.float32), y=np.zeros((6, 3), np.uint8).T)


def test_torchs_deterministic_mode_is_read_at_each_call_and_only_where_it_matters(machine, monkeypatch):
    gpu, modes = machine(executes=False), []

    def enabled():
        modes.append(modes[-1] if modes else False)
        return modes[-1]

    def kernels(launch, mode):
        modes[:] = [mode]
        gpu.launches.clear()
        launch()
        return [each.function.compiled.launch.entry for each in gpu.launches]

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(are_deterministic_algorithms_enabled=enabled))
    scatter, double = bwgen.build(SCATTER), bwgen.build(DOUBLE)
    arrays = [gpu.cupy.array(each) for each in scatter.example_inputs().values()]
    free, ordered = (
        [each.launch.entry for each in bwgen.compile(SCATTER, schedule={"deterministic": mode}).passes]
        for mode in (0, 1)
    )

    assert free != ordered
    for launch in (lambda: scatter(*arrays), scatter.bind(*arrays)):
        assert [kernels(launch, mode) for mode in (False, True) * 2] == [free, ordered] * 2
    double(arrays[0])
    assert kernels(lambda: double(arrays[0]), True) and modes == [True]
