"""PTX from compilers in use on real GPUs. Right answers show that the simulator reads it as a GPU does."""

import numpy as np
import pytest

from bwgen import sim
from tests.witnesses import from_cutlass, from_triton
from tests.witnesses.cache import generated

pytestmark = pytest.mark.witness

WITNESSES = {f"cutlass_{name}": witness for name, witness in from_cutlass.WITNESSES.items()}
WITNESSES |= {f"triton_{name}": witness for name, witness in from_triton.WITNESSES.items()}


def argument(param, buffers):
    match param:
        case {"pointer": name}:
            return buffers[name]
        case {"map": {"buffer": name, **encoding}}:
            return sim.TensorMap(buffers[name], **encoding)
        case {"bytes": data, "fields": fields}:
            placed = {int(offset): argument(field, buffers) for offset, field in fields.items()}
            return sim.Struct(bytes.fromhex(data), placed)
    [(dtype, number)] = param.items()
    return np.dtype(dtype).type(number)


def right_run(name, seed):
    """The report of a launch whose answer has been found right."""
    ptx, launch = generated(name, WITNESSES[name])
    buffers, expected, tolerance = WITNESSES[name].problem.draw(
        np.random.default_rng(seed), launch["layouts"]
    )
    arguments = [argument(param, buffers) for param in launch["params"]]
    shape = {key: tuple(launch[key]) for key in ("grid", "block", "cluster")}

    report = sim.launch(ptx, arguments, **shape, shared_bytes=launch["shared_bytes"], seed=seed)

    wrong = ~(np.abs(buffers["D"].astype(float) - expected) <= tolerance)
    assert not wrong.any(), f"seed {seed}: {wrong.sum()} wrong, the first at {np.argwhere(wrong)[0]}"
    return report


@pytest.mark.parametrize("name", WITNESSES)
def test_another_compilers_kernel_gives_the_right_answer_with_no_fault(name):
    for seed in range(3):
        right_run(name, seed)


def test_cutlass_is_right_when_clusters_steal_work_and_when_they_are_refused():
    reports = [right_run("cutlass_int8_pair_m128", seed) for seed in range(20)]
    assert any(report.steals for report in reports)
    assert any(report.refusals for report in reports)
