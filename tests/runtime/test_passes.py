"""A call that launches several kernels, with its temporaries in one workspace."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bwgen
from bwgen import compiler, tuned
from bwgen.isa.targets import SM_90A
from bwgen.runtime.formulas import Evaluator
from bwgen.signature import Call
from tests.runtime.chains import CHAIN, chain_inputs, chain_of, cut_by_hand  # noqa: F401
from tests.runtime.mock_driver import FIRST_CONTEXT

pytestmark = pytest.mark.usefixtures("cut_by_hand")

INPUTS = chain_inputs()
NAMES = ["first", "second", "third", "y"]


def stages(compiled):
    return [each.plan.schedule.stages for each in compiled.passes]


def with_blocks(blocks):
    return CHAIN.removesuffix("}") + blocks + "\n}"


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_the_simulator_runs_every_pass_and_reports_them_together(arch):
    kernel, inputs = bwgen.build(CHAIN, arch, "sim", {"second.split_k": 2}), chain_inputs(n=141)

    assert_array_equal(kernel(*inputs, 2.0), chain_of(*inputs, 2.0))

    report = kernel.last_report
    assert len(report.passes) == 4 and report.clusters == sum(each.clusters for each in report.passes)


def test_the_ptx_is_one_module_that_runs_and_the_cubin_has_every_entry():
    kernel, y = bwgen.build(CHAIN, "sm_90a", "sim"), np.zeros((24, 72), np.float32)
    compiled, entries = kernel.compiled, [f"bwk_chain_{name}" for name in NAMES]

    kernel.simulation(*INPUTS, 1.0, y=y).run(compiled.ptx)

    assert_array_equal(y, chain_of(*INPUTS, 1.0))
    assert compiled.ptx.count(".version") == 1
    for text in (compiled.ptx, compiled.ir, compiled.cuda):
        assert sorted(entries, key=text.index) == entries
    assert all(entry.encode() in compiled.cubin for entry in entries)


def test_a_pass_with_nothing_to_do_is_left_out():
    kernel = bwgen.build(CHAIN, "sm_90a", "sim")
    assert not kernel(*chain_inputs(n=0), 1.0).any() and len(kernel.last_report.passes) == 2


@pytest.mark.parametrize(("n", "pitch"), [(41, 96), (600, 1280)])
def test_temporaries_have_padded_rows_and_share_memory_once_they_are_dead(n, pitch):
    temporaries = bwgen.compile(CHAIN).temporaries
    evaluate = Evaluator({"M": 8, "N": n, "K": 64}, {}, 0)
    placed = {
        each.tensor.name: (evaluate(each.offset), evaluate(each.strides[0])) for each in temporaries.placed
    }
    assert placed == {"first": (0, pitch), "second": (8 * pitch, 128), "third": (0, pitch)}
    assert evaluate(temporaries.size) == 8 * (pitch + 128)


def test_calls_bound_launches_and_graphs_follow_a_workspace_that_moves(machine):
    gpu = machine()
    gpu.thread.contexts.append(FIRST_CONTEXT)
    kernel, arrays = bwgen.build(CHAIN), [gpu.cupy.array(each) for each in INPUTS]
    assert_array_equal(kernel(*arrays, 1.0).memory, chain_of(*INPUTS, 1.0))
    for block in (block for blocks in gpu.cupy.idle.values() for block in blocks):
        del gpu.memory[block.ctypes.data]  # so that a kernel cannot be given the first workspace again
    gpu.cupy.stream = stream = gpu.stream()
    gpu.calls.clear()

    assert_array_equal(kernel(*arrays, 2.0).memory, chain_of(*INPUTS, 2.0))
    assert "cuTensorMapEncodeTiled" not in gpu.calls and not gpu.cupy.lent
    assert [launch.stream for launch in gpu.launches] == [0] * 4 + [stream] * 4

    launch = kernel.bind(*arrays, 3.0)
    gpu.begin_capture(stream)
    y = launch()
    graph = gpu.end_capture(stream)
    arrays[0].memory[...] *= -1
    gpu.replay(graph)
    assert_array_equal(y.memory, chain_of(*INPUTS, -3.0))


def test_a_workspace_larger_than_the_memory_is_refused_with_the_value_that_needs_it(machine):
    gpu = machine(executes=False)
    kernel = bwgen.build(CHAIN)
    tall = gpu.cupy.array(np.zeros((32768, 8), np.float16))
    with pytest.raises(bwgen.DeviceError, match=r"(?s)2\.0 GiB.*1\.0 GiB.*`first`, f16\[32768, 32768\]"):
        kernel(tall, tall, gpu.cupy.array(np.zeros((8, 32768), np.float16)), 1.0)
    assert not gpu.launches


def test_the_simulator_refuses_a_workspace_larger_than_the_host_has():
    tall = np.broadcast_to(np.float16(0), (1 << 22, 1))
    with pytest.raises(bwgen.DeviceError, match=r"(?s)32\.0 TiB.*`first`"):
        bwgen.build(CHAIN, "sm_90a", "sim")(tall, tall, tall.T, 1.0)


def test_a_failed_allocation_names_the_value_too(machine):
    gpu = machine(executes=False)
    kernel = bwgen.build(CHAIN)
    gpu.refusals["cuMemAllocFromPoolAsync"] = 2
    with pytest.raises(bwgen.DeviceError, match=r"(?s)that much free.*`second`, f16\[24, 72\]"):
        kernel(*INPUTS, 1.0)
    assert not gpu.launches


def test_plain_keys_mean_the_main_pass_and_named_keys_their_own():
    spec = with_blocks(
        "schedule { stages = 2 }; schedule third { stages = 3 }; schedule y sm_90a { stages = 4 }"
    )
    compiled = bwgen.compile(spec, "sm_90a", {"second.stages": 1})
    assert stages(compiled) == [2, 1, 3, 4] and compiled.plan is compiled.passes[0].plan
    assert stages(bwgen.compile(spec, "sm_90a", {"third.stages": "5", "first.stages": 1}))[::2] == [1, 5]
    assert stages(bwgen.compile(spec, "sm_100a"))[3] != 4
    assert "// schedule third sm_90a {" in compiled.ptx


@pytest.mark.parametrize(
    ("schedule", "code", "words"),
    [
        ({"secnd.stages": 2}, "unknown-pass", "write `second`"),
        ({"y.stage": 2}, "unknown-key", "in the pass `y`"),
        ({"y.deterministic": 1}, "unknown-key", "of the whole spec"),
        ({"deterministic": 2}, "bad-value", "0 or 1"),
        ({"determinstic": 1}, "unknown-key", "write `deterministic`"),
    ],
)
def test_a_key_that_suits_no_pass_is_refused(schedule, code, words):
    with pytest.raises(bwgen.ScheduleError, match=words) as refused:
        bwgen.compile(CHAIN, schedule=schedule)
    assert refused.value.code == code


def test_the_fix_for_a_named_key_names_the_pass():
    with pytest.raises(bwgen.ScheduleError) as refused:
        bwgen.compile(CHAIN, schedule={"y.stages": 64, "y.tile": (128, 256, 64)})
    assert bwgen.compile(
        CHAIN, schedule={"y.stages": 64, "y.tile": (128, 256, 64), **refused.value.suggestions[0]}
    )


def test_the_whole_and_each_pass_survive_a_pickle():
    compiled = bwgen.compile(CHAIN, "sm_90a", {"third.stages": 3})
    for original in (compiled, compiled.passes[2]):
        assert pickle.loads(pickle.dumps(original)).ptx == original.ptx


def test_a_schedule_that_is_stored_for_a_pass_serves_that_pass(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("BWGEN_CACHE_DIR", str(tmp_path))
    machine(executes=False)
    spec = bwgen.build(CHAIN).spec
    planner, call = compiler.Compiler(spec, SM_90A).planner_of(Call(spec.dims, 4), "second")
    tuned.store(planner.spec, SM_90A, "Mock", call, {"raster": 3})

    compiled = bwgen.build(CHAIN, schedule={"deterministic": 1}).compiled

    assert [each.plan.schedule.raster == 3 for each in compiled.passes] == [False, True, False, False]
