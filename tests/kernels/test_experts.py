"""Gathered rows and runs of rows."""

from itertools import accumulate

import numpy as np
import pytest

import bwgen
from tests.support.exact import sample, spec_of
from tests.support.sweeps import sweep


def with_runs(machine, runs, rows, schedule):
    dims = {"T": 50, "M": rows, "N": 72, "K": 72, "E": len(runs)}
    return machine.exact(
        sample("moe"), schedule, dims, inputs={"ends": np.array([*accumulate(runs)], np.int32)}
    )


@pytest.mark.parametrize("scheduler", ["static", "dynamic", "stream_k"])
def test_no_cluster_spans_two_runs(machine, scheduler):
    with_runs(machine, [384, 128], 512, machine.two_ctas() | {"scheduler": scheduler})


@pytest.mark.parametrize("arch", ["sm_100a", "sm_90a"])
def test_a_dynamic_scheduler_hands_out_no_tile_past_the_last_run(arch):
    """The host must allow for a tile more in each run. A role waits for the queue after each tile."""
    dims, schedule = {"M": 200, "N": 8, "K": 8, "E": 30}, {"tile": (64, 16, 16), "scheduler": "dynamic"}
    kernel = bwgen.build(sample("moe"), arch, "sim", schedule, dims, sms=2)
    inputs = kernel.example_inputs() | {"ends": np.full(30, 200, np.int32)}
    report = kernel.simulation(**inputs, y=np.zeros((200, 8), inputs["x"].dtype)).run(trace=True)
    waits = [x for events in report.events.values() for x in events if x.kind == "wait"]
    assert sum(x.label.startswith("load_wait_work_full") for x in waits) == 4


@pytest.mark.parametrize(
    "runs, rows", [([0, 0, 0], 0), ([0, 0, 0], 9), ([0, 5, 0, 130], 135), ([1] * 40, 50)]
)
def test_runs_may_be_empty_and_rows_in_no_run_are_zero(machine, runs, rows):
    with_runs(machine, runs, rows, {"tile": (64, 80, 128)})


@pytest.mark.parametrize("schedule", [{}, {"swap": 1}, {"split_k": 2}], ids=str)
@pytest.mark.parametrize(
    "format, scales, factors",
    [
        ("bf16", "", ""),
        ("bf16", "in s: f32[M]", "* s[m]"),
        ("e4m3", "in s: f32[M, K / 128]", "* s[m, k / 128]"),
    ],
)
@pytest.mark.each_value
def test_a_row_in_no_run_sums_to_zero_whatever_it_holds(machine, schedule, format, scales, factors):
    spec = spec_of(
        f"in x: {format}[M, K]; in w: {format}[E, N, K]; in ends: i32[E]; out y: f32[M, N]",
        scales,
        f"y[m, n] = sum(k, x[m, k] * w[group(m, ends), n, k] {factors}) + 1",
        dims="M = 40, N = 24, K = 256, E = 2",
    )
    kernel = machine.build(spec, schedule)
    inputs = {name: np.ones_like(value) for name, value in kernel.example_inputs().items()}
    for value in (inputs[name] for name in ("x", "s") if name in inputs):
        value[30:] = np.nan
    inputs["ends"][:] = 10, 30
    for y in (kernel(**inputs), kernel.reference(**inputs)):
        assert (y[:30] == 257).all() and (y[30:] == 1).all()
    assert kernel.check(**inputs)


@pytest.mark.parametrize("scheduler", ["static", "dynamic"])
@pytest.mark.parametrize(
    "ends", [[100, 30, 70], [-5, 2**31 - 1, 9], [90, -(2**31), 120], [140, *[3] * 40, 150, 20]], ids=str
)
@pytest.mark.each_value
def test_an_end_below_an_earlier_one_makes_an_empty_run(machine, ends, scheduler):
    dims = {"T": 50, "M": 200, "N": 24, "K": 24, "E": len(ends)}
    schedule = {"tile": (64, 32, 64), "scheduler": scheduler}
    machine.exact(sample("moe"), schedule, dims, inputs={"ends": np.array(ends, np.int32)})


def test_a_gathered_row_outside_the_tensor_is_zero(machine):
    token = np.array([-1, 0, 49, 50, 2**31 - 1, -(2**31), 7, 7], np.int32)
    machine.exact(sample("moe"), None, {"T": 50, "M": 8, "N": 8}, inputs={"token": token})


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("spread", [False, True])
def test_counts_and_registers_add_up_with_a_gather_an_input_and_two_ctas(machine, gather, residual, spread):
    spec = spec_of(
        "in x: bf16[M, K]; in w: bf16[N, K]; out y: bf16[M, N]",
        "in token: i32[M]" * gather,
        "in c: bf16[M, N]" * residual,
        f"y[m, n] = sum(k, x[{'token[m]' if gather else 'm'}, k] * w[n, k])" + " + c[m, n]" * residual,
    )
    compiled = machine.exact(
        spec, (machine.two_ctas(256) if spread else {"tile": (128, 256, 64)}) | {"stages": 2}
    )
    roles = [role.name for role in compiled.built.program.roles]
    assert ("copy" in roles, bool(compiled.plan.epilogue.inputs)) == (gather, residual)


@pytest.mark.parametrize(
    "schedule",
    [
        {"swap": 0, "max_sms": 1},
        pytest.param({"swap": 1, "cluster": (1, 2)}, marks=pytest.mark.exhaustive),
        pytest.param(
            {"swap": 1, "raster": 1, "scheduler": "dynamic", "max_sms": 2}, marks=pytest.mark.exhaustive
        ),
    ],
    ids=str,
)
def test_hundreds_of_runs_are_searched_from_where_the_last_tile_lay(machine, schedule):
    runs, dims = np.zeros(530, np.int32), {"T": 9, "M": 80, "N": 8 + 64 * schedule["swap"], "K": 8, "E": 530}
    runs[[3, 255, 260, 527]] = 2, 70, 1, 4
    ends = np.where(np.arange(530) % 7 == 2, -1, runs.cumsum()).astype(np.int32)
    keys = {"tile": (64, 16, 16), "scheduler": "static"} | schedule
    assert machine.exact(sample("moe"), keys, dims, inputs={"ends": ends}).plan.has_many_runs


@pytest.mark.parametrize("weight", sweep(["(w[G] - 8)", "tanh(w[G] - 1)"], quick=["(w[G] - 8)"]))
def test_a_row_in_no_run_has_a_sum_of_0_whatever_formula_its_weights_are(machine, weight):
    tensors = "in x: bf16[M, K]; in e: i32[3]; in w: u4[3, N, K]; out y: f32[M, N]"
    spec = spec_of(
        tensors,
        f"y[m, n] = sum(k, x[m, k] * {weight.replace('G', 'group(m, e), n, k')})",
        dims="M = 20, N = 16, K = 32",
    )
    machine.judged(spec, inputs={"e": np.array([3, 6, 12], np.int32)})
