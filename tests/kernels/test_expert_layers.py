"""Empty runs, rows in no run and NaN in another's run, through a layer of experts and its gradient."""

import numpy as np
import pytest

from bwgen.reference.examples import example_inputs
from bwgen.reference.judge import judge
from tests.support.exact import guarded_run, sample


def gradients(machine, ends, poisoned=slice(0)):
    """Those of the kernel, and those of each expert's own rows."""
    dims = {"T": 20, "M": max(ends), "N": 64, "K": 72, "E": len(ends)}
    kernel = machine.build(sample("expert_grad"), dims=dims)
    given = example_inputs(kernel.spec, dims, integers=True) | {"ends": np.array(ends, np.int32)}
    given["dy"][poisoned] = np.nan
    dy, x = given["dy"].astype(float), given["x"].astype(float)[given["token"]]
    wanted = [dy[start:end].T @ x[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return guarded_run(kernel, given)[1]["dw"].astype(float), np.stack(wanted)


@pytest.mark.parametrize("ends", [[5, 5, 135, 135], [0, 0, 0, 0]], ids=str)
def test_the_gradient_of_an_expert_with_no_rows_is_exactly_zero(machine, ends):
    dw, wanted = gradients(machine, ends)
    np.testing.assert_array_equal(dw, wanted)
    assert not dw[[1, 3]].any()


def test_nan_in_one_run_reaches_no_other_experts_gradient(machine):
    dw, wanted = gradients(machine, [32, 128, 288], poisoned=slice(32, 128))
    np.testing.assert_array_equal(dw, wanted)
    assert np.isfinite(dw[[0, 2]]).all()


def test_a_slot_of_no_expert_adds_nothing_whatever_its_row_holds(machine):
    """Sorted by expert, the slots whose id is -1 or E lie past the last end."""
    dims = {"T": 12, "M": 24, "K": 32, "I": 16, "E": 3}
    kernel = machine.build(sample("moe_mlp"), dims=dims)
    given = example_inputs(kernel.spec, dims) | {"ends": np.array([9, 9, 20], np.int32)}
    given["token"] = np.array([*range(11), *range(9), 9, 10, 11, 11], np.int32)
    given["x"][11], given["weight"][20:] = np.nan, 0
    routed = given | {name: given[name][:20] for name in ("token", "weight")}
    y = guarded_run(kernel, given)[1]["y"]
    assert not y[11].any()
    verdict = judge(kernel.spec, dims | {"M": 20}, routed, {"y": y})
    assert verdict.passed, verdict.text
