"""Mathematics printed as a spec, and its canonical text."""

import random
from dataclasses import fields, replace

import numpy as np
import pytest

import bwgen
from bwgen.lang import load, load_interface
from bwgen.lang.canonical import canonical_text
from bwgen.lang.nodes import Cast, Number
from bwgen.lang.printer import text_of
from bwgen.lang.terms import Reduce
from bwgen.reference.examples import example_inputs
from bwgen.reference.reference import reference
from tests.support.random_specs import random_spec
from tests.support.specs import FORMS, SAMPLES, kernel, sample

D = "out d: f32[M, N]; "
CHAIN = "let h0[m, n] = P;" + "".join(
    f"let h{i + 1}[m, n] = tanh(h{i}[m, n]) - h{i}[m, n];" for i in range(50)
)
AWKWARD = {
    "brackets": D + "d[m, n] = (P - (c[m, n] - 1)) * -(-m + 2) / (3 * (n + 1)) - -(-c[m, n])",
    "conditions": D + "d[m, n] = where(not (m < n or c[m, n]) and ((m < 2) == (n < 3)), P, m > n) + (not n)",
    "casts": D
    + "d[m, n] = bf16(m) + f32(m) * f32(n) + i8(P) + u8(m < n) + relu(f32(m)) + relu(m - 2) + m / 2",
    "numbers": D + "d[m, n] = minimum(P * 1e-7 + 3000000000, inf) + 2147483647 + 0.1",
    "floor outside an index": D + "let f[j] = j * 3; d[m, n] = P + f[(m - 1) / 2]",
    "true division in an index": D + "let f[j] = j / 4 * 3; d[m, n] = P + c[i32(f[m]), n / 2 + n / 3]",
    "shared floor": D
    + "d[m, n] = P + c[(m * n + m * 100 + n * 1000) / 700, (m * n + m * 100 + n * 1000) / 700]",
    "shared integer sum": "in q: i8[M, K]; out y: f32[M]; let s[m] = sum(k, q[m, k]);"
    "y[m] = s[m] * 0.5 + exp(s[m])",
    "sum within itself": "out y: f32[M]; let f[i] = sum(k, a[i, k]); y[m] = f[i32(f[m])]",
    "nested sums": D + "let p[m, n] = exp(P - max(j, c[m, j])); d[m, n] = p[m, n] / sum(j, p[m, j])",
    "rounded-up axis": "in scale_of_a_block: f32[4]; out y: f32[100]; y[m] = "
    + " + ".join(["tanh(scale_of_a_block[m / 32] * 2)"] * 2),
    "names in use": "in t1: f32; in i: f32; in i0: f32[]; in k1: f32; out t2: f32[M, N]; let h[m, n] = P;"
    "let f[j] = j; t2[t3, n] = h[t3, n] * h[t3, n] * t1 * i * i0 * k1 * f[n / 2]",
    "one pattern": "out g: f32[M, M]; let h[i, j] = sum(k, a[i, k] * a[j, k]) + i;"
    "g[i, j] = h[i, j] - 2 * h[j, i] + 3 * h[i, i]",
    "options": "precision = tf32; accumulate = f16;" + D + "d[m, n] = P",
    "long chain": D + CHAIN + "d[m, n] = h50[m, n]",
    "deep brackets": D
    + "let h0[m, n] = P;"
    + "".join(f"let h{i + 1}[m, n] = 1.5 - h{i}[m, n];" for i in range(110))
    + "d[m, n] = h110[m, n]",
}
TEXTS = {
    **{name: sample(name).source.text for name in SAMPLES},
    **{name: kernel(statements) for name, statements in (FORMS | AWKWARD).items()},
    **{
        f"random {seed}": random_spec(random.Random(seed), ("sm_90a", "sm_100a")[seed % 2], seed % 3 == 0)
        for seed in range(60)
    },
}


def meaning(mathematics):
    """The mathematics as values that compare equal whatever its indices are called."""
    numbers, known = {}, {}

    def number_of(expr, scope):
        if isinstance(expr, Cast) and expr.format.name == expr.operand.kind == "f32":
            return number_of(expr.operand, scope)
        if (expr, scope) not in known:
            own = {f.name: getattr(expr, f.name) for f in fields(expr)}
            inside = (expr.index, *scope) if isinstance(expr, Reduce) else scope
            if "index" in own:
                own["index"] = inside.index(expr.index)
            for name in ("span", "operand", "operands", "indices", "body"):
                own.pop(name, None)
            node = type(expr), *own.items(), *(number_of(child, inside) for child in expr.children)
            known[expr, scope] = numbers.setdefault(node, len(numbers))
        return known[expr, scope]

    equations = [
        (each.tensor, each.adds, *(number_of(x, (*each.indices,)) for x in each.roots))
        for each in mathematics.equations
    ]
    options = {key: value for key, (value, _) in mathematics.options.items()}
    return mathematics.name, mathematics.dims, mathematics.tensors, options, equations, list(numbers)


def values(spec, like):
    dims = {name: min(size, 40) for name, size in like.dims.items()}
    return reference(spec, dims, example_inputs(like, dims))


def canonical(statements):
    return canonical_text(load(kernel(statements)).mathematics)


@pytest.mark.parametrize("name", TEXTS)
def test_printing_and_parsing_gives_the_same_mathematics_and_values(name):
    spec = load(TEXTS[name])
    again = load(text_of(spec.mathematics))

    assert meaning(again.mathematics) == meaning(spec.mathematics)
    np.testing.assert_equal(values(again, spec), values(spec, spec))
    assert canonical_text(again.mathematics) == canonical_text(spec.mathematics)


@pytest.mark.parametrize("name", TEXTS)
def test_the_canonical_text_is_a_spec_of_the_same_values_and_its_own_canonical_text(name):
    spec = load(TEXTS[name])
    again = load(text := canonical_text(spec.mathematics))

    assert canonical_text(again.mathematics) == text
    wanted = values(spec, spec)
    for output, found in values(again, spec).items():  # constants are rounded to f32, as in a kernel
        np.testing.assert_allclose(found, wanted[output], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["moe", "residual_norm", "swiglu_interleaved", "weight_grad"])
def test_a_printed_spec_compiles_to_the_same_kernel(name):
    spec = sample(name)
    assert bwgen.compile(text_of(spec.mathematics)).ptx == bwgen.compile(spec).ptx


def test_a_printed_spec_reads_as_one_would_write_it():
    assert (
        text_of(sample("residual_norm").mathematics)
        == """\
kernel residual_norm {
  dim M = 256, N = 640, K = 128

  in x: bf16[M, K]
  in w: bf16[N, K]
  in skip: bf16[M, N]
  in alpha: f32
  out y: bf16[M, N]
  out ss: f32[M]

  let t1[m, n] = alpha * sum(k, x[m, k] * w[n, k]) + skip[m, n]
  y[m, n] = t1[m, n]
  ss[m] = sum(n, t1[m, n] * t1[m, n])
}
"""
    )


def test_an_interface_prints_as_its_declarations():
    text = "kernel bare {\n  in a: f32[4]\n  out d: f32[]\n}\n"
    assert text_of(load_interface(text).mathematics) == text


@pytest.mark.parametrize("value", [-(2**31), -3, -0.5, -np.inf, np.nan])
def test_a_number_that_has_no_literal_prints_as_an_expression_of_its_value(value):
    kind = "i32" if isinstance(value, int) else "f32"
    mathematics = load(f"kernel one {{ out y: {kind}[]\n y = 0 }}").mathematics
    (equation,) = mathematics.equations
    equation = replace(equation, value=Number(kind=kind, value=value, span=equation.span))

    spec = load(text_of(replace(mathematics, equations=(equation,))))

    np.testing.assert_equal(reference(spec, {}, {})["y"], value)


def test_the_canonical_text_ignores_the_name_comments_spacing_example_sizes_and_schedules():
    text = kernel(D + "d[m, n] = P")
    other = "# a comment\n" + text.replace("test", "other").replace("M = 5, N = 6", "N=60,M=50")
    other = other.replace("bf16", "bfloat16").replace("}", "schedule sm_90a { stages = 3 } }")
    assert canonical_text(load(other).mathematics) == canonical_text(load(text).mathematics)


R = "out r: f32[M];"
W = "in w: i4[N, K]; in s: f32[N];"


@pytest.mark.parametrize(
    ("declared", "one", "other"),
    [
        ("", "d[m, n] = P", "d[k, m] = sum(n, a[k, n] * b[m, n])"),
        ("", "d[m, n] = P", "d[m, n] = sum(k, b[n, k] * f32(a[m, k]))"),
        ("", "d[m, n] = P", "precision = bf16x9; accumulate = f32; let unused = 1; d[m, n] = +(P)"),
        ("", "d[m, n] = P * tanh(P)", "let h[i, j] = sum(k, a[i, k] * b[j, k]); d[m, n] = h[m, n] * tanh(P)"),
        ("", "d[m, n] = P * 0.5", "d[m, n] = sum(k, a[m, k] * (1 / 2) * b[n, k])"),
        ("", "d[m, n] = P * -1", "d[m, n] = sum(k, -a[m, k] * b[n, k])"),
        ("", "d[m, n] = P + 6.0", "d[m, n] = P + 2 * sqrt(9)"),
        ("", "d[m, n] = P + c[m + 1, n]", "d[m, n] = P + c[3 + m - 2, 2 * n / 2]"),
        (R, "d[m, n] = P; r[m] = max(n, P)", "r[m] = max(n, P); d[m, n] = P"),
        (W, "d[m, n] = sum(k, a[m, k] * w[n, k] * s[n])", "d[m, n] = sum(k, bf16(s[n] * w[n, k]) * a[m, k])"),
    ],
)
def test_two_ways_to_write_the_same_mathematics_have_one_canonical_text(declared, one, other):
    assert canonical(declared + D + one) == canonical(declared + D + other)


def test_different_mathematics_have_different_canonical_texts():
    variants = [
        W + D + "d[m, n] = P",
        W + D + "d[m, n] = P + 1",
        W + D + "d[m, n] = P + m",
        W + D + "d[m, n] = P + n",
        W + D + "d[m, n] = P; accumulate = f16",
        W + D + "d[m, n] = sum(k, a[m, k] * w[n, k] * s[n])",  # rounded to bf16 before the product
        W + D + "d[m, n] = sum(k, a[m, k] * w[n, k]) * s[n]",
        W + "out d: f16[M, N]; d[m, n] = P",
        W + "out d: f32[N, M]; d[n, m] = P",
    ]
    assert len(set(map(canonical, variants))) == len(variants)
