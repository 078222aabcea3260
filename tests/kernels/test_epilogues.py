"""The spec's expression, its reductions, and the way of results through shared memory."""

import ml_dtypes
import numpy as np
import pytest

from bwgen.lang.expressions import FLOAT_FUNCTIONS, ROUNDINGS
from tests.support.exact import rings_of, sample, spec_of

UNARY = sorted([*FLOAT_FUNCTIONS, *ROUNDINGS])


def applying(expression, type="f32"):
    return spec_of(
        f"in a: bf16[M, K]; in b: bf16[N, K]; in c: f32[M, N]; out d: {type}[M, N]",
        "let x[m, n] = sum(k, a[m, k] * b[n, k]) + c[m, n]",
        f"d[m, n] = {expression}",
        dims="M = 32, N = 16, K = 8",
    )


def telling_inputs(kernel):
    """The product is zero, so that the expression sees `c` with no error of summation to hide behind."""
    sizes = np.concatenate([np.linspace(0, 12, 192), np.geomspace(1e-20, 80, 64)])
    inputs = kernel.example_inputs()
    inputs["a"][...] = 0
    return inputs | {"c": np.concatenate([sizes, -sizes]).astype(np.float32).reshape(32, 16)}


@pytest.mark.parametrize("function", UNARY)
def test_each_function_is_right_from_its_tails_to_zero(machine, function):
    kernel = machine.build(applying(f"{function}(x[m, n])"))
    verdict = kernel.check(**telling_inputs(kernel))
    assert verdict.passed, verdict.text


@pytest.mark.parametrize(
    "format", ["f16", "bf16", "e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "i4", "u4", "i8", "u8", "i32"]
)
def test_a_cast_rounds_to_nearest_even_and_saturates(machine, format):
    kernel = machine.build(applying(f"{format}(x[m, n])"))
    inputs = telling_inputs(kernel)
    inputs["c"][:8] = np.arange(128).reshape(8, 16) / 16  # with many ties
    np.testing.assert_array_equal(kernel(**inputs), kernel.reference(**inputs))


@pytest.mark.parametrize("over, kept", [("m", "n"), ("n", "m")])
@pytest.mark.parametrize("function", ["sum", "max"])
def test_a_reduction_over_more_parts_than_meet_at_once_is_exact(machine, function, over, kept):
    spec = spec_of(
        f"in a: bf16[M, K]; in b: bf16[N, K]; out r: f32[{kept.upper()}]",
        f"r[{kept}] = {function}({over}, sum(k, a[m, k] * b[n, k]) - 100)",
    )
    machine.exact(spec, {"tile": (64, 16, 64)}, {over.upper(): 300, kept.upper(): 20, "K": 8})


@pytest.mark.parametrize("name, dims", [("residual_norm", {"M": 24}), ("weight_grad", {"N": 24, "K": 24})])
def test_reductions_give_the_same_bits_in_any_order_of_events(machine, name, dims):
    kernels = [
        machine.build(sample(name), {"tile": (64, 32, 64), "split_k": 2}, dims, seed) for seed in range(3)
    ]
    runs = [kernel(**kernel.example_inputs())[1].view(np.uint32) for kernel in kernels]
    assert all((run == runs[0]).all() for run in runs)


@pytest.mark.parametrize("schedule", [{}, {"swap": 0}, {"swap": 1}, {"cluster": (2, 2)}], ids=str)
def test_only_its_owner_reads_an_element_of_a_vector_that_is_updated(machine, schedule):
    spec = spec_of(
        "in a: bf16[M, K]; in x: bf16[K]; inout y: f32[M]; out s: f32[]",
        "let h[m] = sum(k, a[m, k] * x[k]); y[m] = y[m] + h[m]; s[] = sum(m, h[m])",
        dims="M = 16, K = 64",
    )
    machine.exact(spec, schedule)


@pytest.mark.parametrize(
    "output, equation",
    [
        ("i32[M, N]", "d[m, n] = maximum(maximum(c[m, n], -h[m, n]), c[m, 0])"),
        ("i32[M, N]", "d[m, n] = minimum(minimum(c[m, n], 0 - h[m, n]), c[m, 0])"),
        ("i32[M]", "d[m] = max(n, -h[m, n])"),
    ],
)
def test_a_negated_integer_keeps_its_sign_in_a_chain_of_extremes(machine, output, equation):
    spec = spec_of(
        f"in a: i8[M, K]; in b: i8[N, K]; in c: i32[M, N]; out d: {output}",
        f"let h[m, n] = sum(k, a[m, k] * b[n, k]); {equation}",
        dims="M = 16, N = 32, K = 32",
    )
    machine.exact(spec)


def test_a_bias_gradient_is_summed_from_the_loads_that_the_tensor_cores_read(machine):
    compiled = machine.exact(sample("weight_grad"), machine.two_ctas(), {"T": 200, "N": 264, "K": 72})
    assert [load.read.tensor.name for load in compiled.plan.loads] == ["dy", "x"]
    assert "reduce" in [end.role.name for end in rings_of(compiled)["operands"].consumers]


@pytest.mark.parametrize(
    ("order", "rows"),
    [("C", 16), *(pytest.param(*x, marks=pytest.mark.exhaustive) for x in (("C", 8), ("F", 8), ("F", 16)))],
)
def test_lanes_that_few_rows_leave_idle_share_their_sum_along_k(machine, order, rows):
    dy = np.random.default_rng(0).integers(-3, 4, (200, 24)).astype(ml_dtypes.bfloat16, order)
    schedule = {"swap": 1, "tile": (64, rows, 64)}
    machine.exact(sample("weight_grad"), schedule, {"T": 200, "N": 24, "K": 8}, inputs={"dy": dy})


def test_an_e8m0_read_outside_its_tensor_is_zero_though_the_format_has_none(machine):
    spec = spec_of(
        "in a: bf16[M, K]; in b: bf16[N, K]; in s: e8m0[M]; out d: f32[M, N]",
        "d[m, n] = sum(k, a[m, k] * b[n, k]) * s[m + 1]",
        dims="M = 8, N = 8, K = 8",
    )
    machine.exact(spec, inputs={"s": np.full(8, 2, ml_dtypes.float8_e8m0fnu)})


def test_bool_arrays_go_in_and_come_out(machine):
    spec = spec_of(
        "in a: bf16[M, K]; in b: bool[N, K]; in keep: bool[M, N]; out d: bool[M, N]; out some: bool[M]",
        "let h[m, n] = sum(k, a[m, k] * b[n, k])",
        "d[m, n] = keep[m, n] * h[m, n] / 64",
        "some[m] = max(n, h[m, n] > 12 and not keep[m, n])",
        dims="M = 70, N = 37, K = 48",
    )
    kernel = machine.build(spec)
    inputs = kernel.example_inputs()
    inputs["a"][...] = np.random.default_rng(0).integers(-2, 3, (70, 48))
    h, keep = inputs["a"].astype(np.float64) @ inputs["b"].T, inputs["keep"]
    d, some = kernel(**inputs)
    assert keep.dtype == d.dtype == some.dtype == bool and 0 < some.sum() < 70
    np.testing.assert_array_equal(d.view(np.uint8), keep & (h != 0))
    np.testing.assert_array_equal(some.view(np.uint8), ((h > 12) & ~keep).any(1))
    assert kernel.check(**inputs).passed
