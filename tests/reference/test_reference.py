import ml_dtypes
import numpy as np
import pytest

from bwgen import formats
from bwgen.isa.formats import BF16, E2M1, E2M3, E3M2, E4M3, E5M2, F16, I8, I32, U8
from bwgen.lang import load
from bwgen.reference.examples import example_inputs
from bwgen.reference.numbers import FUNCTIONS, range_of, rounded
from bwgen.reference.reference import elements, reference
from tests.support.specs import kernel, sample


def silu(x):
    return x / (1 + np.exp(-x))


def scaled(x, scales, block, rows=1):
    return x * scales.repeat(rows, 0).repeat(block, 1)[: len(x), : x.shape[1]]


def linear_gelu(x, w, bias):
    h = x @ w.T + bias
    return h, h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))


def moe(x, token, ends, w):
    runs = np.split(x[token.astype(int)], ends[:-1].astype(int))
    return [np.concatenate([rows @ weight.T for rows, weight in zip(runs, w, strict=True)])]


def residual_norm(x, w, skip, alpha):
    h = alpha * x @ w.T + skip
    return h, (h * h).sum(1)


IN_NUMPY = {
    **dict.fromkeys(["gemm", "fast_f32", "int8", "sparse"], lambda a, b: [a @ b.T]),
    "gemm_pair": lambda a, b: [a @ b],
    "fp8_rowwise": lambda a, b, sa, sb: [a @ b.T * np.outer(sa, sb)],
    "fp8_blockwise": lambda a, sa, b, sb: [scaled(a, sa, 128) @ scaled(b, sb, 128, 128).T],
    "mxfp8": lambda a, sa, b, sb: [scaled(a, sa, 32) @ scaled(b, sb, 32).T],
    "nvfp4": lambda a, sa, b, sb, alpha: [alpha * scaled(a, sa, 16) @ scaled(b, sb, 16).T],
    "sparse_nvfp4": lambda a, sa, b, sb: [scaled(a, sa, 32) @ scaled(b, sb, 32).T],
    "swiglu": lambda x, gate, up: [silu(x @ gate.T) * (x @ up.T)],
    "swiglu_interleaved": lambda x, w: [silu(x @ w[0::2].T) * (x @ w[1::2].T)],
    "weight_grad": lambda dy, x, dw: [dw + dy.T @ x, dy.sum(0)],
    "linear_gelu": linear_gelu,
    "moe": moe,
    "residual_norm": residual_norm,
}


def evaluated(statements, **given):
    spec = load(kernel(statements))
    inputs = example_inputs(spec, spec.dims) | given
    return reference(spec, spec.dims, inputs), inputs


@pytest.mark.parametrize("name", IN_NUMPY)
def test_the_reference_of_a_sample_is_its_formula_in_numpy(name):
    spec = sample(name)
    dims = {dim: size if dim in "LE" else size // 2 + 3 for dim, size in spec.dims.items()}
    inputs = example_inputs(spec, dims, seed=1)
    plain = {t.name: elements(t, dims, inputs[t.name]).astype(float) for t in spec.tensors if t.role != "out"}
    for got, expected in zip(reference(spec, dims, inputs).values(), IN_NUMPY[name](**plain), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("name", IN_NUMPY)
def test_any_dim_may_be_zero(name):
    spec = sample(name)
    for empty in spec.dims:
        dims = dict.fromkeys(spec.dims, 3) | {empty: 0}
        assert all(np.isfinite(x).all() for x in reference(spec, dims, example_inputs(spec, dims)).values())


def test_gathers_out_of_range_and_rows_in_no_run_read_zero():
    spec, dims = sample("moe"), {"T": 2, "M": 5, "N": 1, "K": 1, "E": 3}
    inputs = {
        "x": np.array([[1], [2]]),
        "token": np.array([1, -1, 2, 0, 0]),
        "ends": np.array([0, 3, 4]),
        "w": np.array([[[5]], [[7]], [[11]]]),
    }
    assert reference(spec, dims, inputs)["y"].ravel().tolist() == [14, 0, 0, 11, 0]


def test_a_scaled_narrow_weight_is_rounded_to_the_type_of_the_other_operand():
    text = "in w: i8[N, K]; in s: f32[N]; out d: f32[M, N]; d[m, n] = sum(k, a[m, k] * w[n, k] * s[n])"
    outputs, x = evaluated(text)
    weight = (x["w"] * x["s"][:, None]).astype(ml_dtypes.bfloat16).astype(float)
    np.testing.assert_allclose(outputs["d"], x["a"].astype(float) @ weight.T, rtol=1e-12)


def test_a_slash_rounds_down_only_in_an_index():
    outputs, _ = evaluated(
        "in v: i32[N / 2]; out d: f32[M, N]; d[m, n] = 0 * P + v[n / 2] + n / 2", v=[10, 20, 30]
    )
    assert outputs["d"][0].tolist() == [10, 10.5, 21, 21.5, 32, 32.5]


def test_i32_arithmetic_wraps_and_a_stored_i8_saturates():
    outputs, _ = evaluated("out d: i32[M, N]; out e: i8[M, N]; d[m, n] = 2147483647 + n; e[m, n] = 126 + n")
    assert outputs["d"][0, :2].tolist() == [2**31 - 1, -(2**31)]
    assert outputs["e"][0, :3].tolist() == [126, 127, 127]


def test_packed_bytes_are_read_as_their_elements():
    spec = sample("nvfp4")
    dims = {"M": 3, "N": 4, "K": 33}
    inputs = example_inputs(spec, dims)
    packed = inputs | {"a": formats.pack(inputs["a"]), "b": formats.pack(inputs["b"].T).T}
    assert np.array_equal(reference(spec, dims, packed)["d"], reference(spec, dims, inputs)["d"])


@pytest.mark.parametrize("format", [BF16, F16, E4M3, E5M2, E3M2, E2M3, E2M1], ids=repr)
def test_rounding_to_a_float_is_that_of_ml_dtypes_within_its_range(format):
    rng = np.random.default_rng(0)
    values = np.clip(rng.integers(-4096, 4096, 5000) * np.exp2(rng.integers(-30, 8, 5000)), *range_of(format))
    assert np.array_equal(rounded(values, format), values.astype(format.dtype_name).astype(float))


def test_only_types_of_eight_bits_or_fewer_and_integers_saturate():
    values = np.array([1e30, -np.inf, np.nan, 2.5, 3.5])
    np.testing.assert_equal(rounded(values, F16), [np.inf, -np.inf, np.nan, 2.5, 3.5])
    np.testing.assert_equal(rounded(values, E5M2), [57344, -57344, np.nan, 2.5, 3.5])
    assert rounded(values, I32).tolist() == [2**31 - 1, -(2**31), 0, 2, 4]
    assert rounded(values, I8).tolist() == [127, -128, 0, 2, 4]
    assert rounded(values, U8).tolist() == [255, 0, 0, 2, 4]


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu"])
def test_an_activation_and_its_derivative_are_torchs(name):
    torch = pytest.importorskip("torch")
    x = torch.linspace(-8, 8, 161, dtype=torch.float64, requires_grad=True)
    function = getattr(torch.nn.functional, name.removesuffix("_tanh"))
    y = function(x, approximate="tanh") if name == "gelu_tanh" else function(x)
    y.sum().backward()
    np.testing.assert_allclose(FUNCTIONS[name](x.detach().numpy()), y.detach().numpy(), atol=1e-13)
    np.testing.assert_allclose(FUNCTIONS[f"{name}_grad"](x.detach().numpy()), x.grad.numpy(), atol=1e-13)


def test_example_inputs_are_seeded_and_telling():
    moe, mx, sparse = (sample(name) for name in ("moe", "mxfp8", "sparse"))
    first, again, other = (example_inputs(moe, moe.dims, seed) for seed in (0, 0, 1))
    assert np.array_equal(first["x"], again["x"]) and not np.array_equal(first["x"], other["x"])
    runs = np.diff(first["ends"], prepend=0)
    assert runs.sum() == moe.dims["M"] and runs.min() == 0 and len(set(runs)) == len(runs)
    assert first["token"].min() >= 0 and moe.dims["T"] / 2 < first["token"].max() < moe.dims["T"]
    assert len(np.unique(example_inputs(mx, mx.dims)["sa"].view(np.uint8))) == 3
    assert len(np.unique(example_inputs(sparse, sparse.dims)["a"].metadata & 15)) == 6


def drawn(*keys):
    with np.errstate(over="ignore"):
        return FUNCTIONS["uniform"](*map(np.asarray, keys))


def test_uniform_never_changes():
    """Users' runs repeat by it."""
    assert [drawn(*keys) * 2**24 for keys in [(0,), (0, 0, 0), (42, 1, 2), (-1, 2**31 - 1)]] == [
        11157083,
        11778429,
        8220282,
        11730634,
    ]


def test_uniform_is_even_and_shows_no_pattern_along_or_between_its_keys():
    rows, columns = np.ogrid[:512, :512]
    u = drawn(0, rows, columns)
    assert u.min() >= 0 and u.max() < 1
    counts = np.bincount((u * 256).astype(int).ravel())
    assert abs(((counts - 1024) ** 2 / 1024).sum() - 255) < 4 * 23  # χ², within four deviations
    shifted = [np.roll(u, step, axis) for step in (1, 2, 64) for axis in (0, 1)]
    for other in (drawn(1, rows, columns), drawn(rows, 0, columns), u.T, *shifted):
        assert abs(np.corrcoef(u.ravel(), other.ravel())[0, 1]) < 5 / 512
    between_rows = np.corrcoef(u) - np.eye(512)
    assert np.abs(between_rows).max() < 6 / 512**0.5
