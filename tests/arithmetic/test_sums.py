"""Tensor-core arithmetic that no recorded row reaches, against the model worked in fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

from bwgen.isa.formats import BF16, E2M1, E3M2, E4M3, E5M2, E8M0, F16, F32, I8, I32, TF32, U8
from bwgen.sim.sums import multiply_accumulate


def bits(values, format_):
    array = np.array(values).astype(format_.dtype_name)
    return array.view(f"u{array.itemsize}")


def one_sum(a, b, c=None, source=BF16, result=F32, unit="tcgen05", **options):
    a, b = (bits([[*row] + [0] * (256 // source.bits - len(row))], source) for row in (a, b))
    c = None if c is None else bits([[c]], result).astype(np.uint32)
    return multiply_accumulate(
        a, b, c, unit=unit, a_type=source, b_type=source, d_type=result, **options
    ).item()


@pytest.mark.parametrize(
    ("a", "b", "options", "word"),
    [
        ([1, 2**-12, 2**-12, 2**-12, 2**-12], [1, *[2**-13] * 4], {}, 0x3F800001),
        ([1, *[2**-13] * 8], [1, *[2**-13] * 8], {}, 0x3F800000),  # each is below 2^-25, and is cut away
        ([1, -(2**-12)], [1, 2**-13], {}, 0x3F7FFFFF),
        ([2.0**100, 2.0**100], [2.0**100, -(2.0**100)], {}, 0),
        ([2.0**100], [-(2.0**28)], {}, 0xFF800000),
        ([math.inf], [0], {}, 0x7FFFFFFF),
        ([math.inf], [1], {"c": -math.inf}, 0x7FFFFFFF),
        ([2.0**-70], [2.0**-79], {}, 1),
        ([-(2.0**-70)], [2.0**-80], {}, 0),
        ([3], [1], {"c": 256, "scale_d": 8, "negate_a": True}, 0xC0000000),
        ([3], [1], {"negate_a": True, "negate_b": True}, 0x40400000),
        ([1, 1], [1, 3 * 2**-11], {"source": F16, "result": F16}, 0x3C02),
        ([256], [256], {"source": F16, "result": F16}, 0x7C00),
        ([math.nan], [1], {"source": F16, "result": F16}, 0x7FFF),
        ([1 + 2**-11], [1], {"source": TF32}, 0x3F800000),
        ([2**-7], [2**-7], {"source": E4M3, "c": 1}, 0x3F800200),
        ([2**-7], [2**-7], {"source": E4M3, "c": 1, "unit": "wgmma"}, 0x3F800000),
        ([100], [1], {"source": I8, "result": I32, "c": 2**31 - 1}, 0x80000063),
        ([200], [1], {"source": U8, "result": I32, "c": 2**31 - 1, "saturate": True}, 0x7FFFFFFF),
    ],
)
def test_a_sum_is_cut_and_rounded_as_the_model_says(a, b, options, word):
    assert hex(one_sum(a, b, **options)) == hex(word)


def exponent(value, format_):
    return max(math.frexp(value)[1] - 1, format_.least_exponent)


def cut(value, unit_exponent):
    unit = Fraction(2) ** unit_exponent
    return math.trunc(Fraction(value) / unit) * unit


def modelled(a, b, c, a_scales, b_scales, a_type, b_type, scale_type, group):
    terms = [(c, exponent(c, F32))] if c else []
    for k in range(0, len(a), group):
        products = a[k : k + group] * b[k : k + group]
        s, t = (scales[k * len(scales) // len(a)] for scales in (a_scales, b_scales))
        own = exponent(a[k], a_type) + exponent(b[k], b_type) if group == 1 else 0
        if (products * s * t).any():
            terms.append((products.sum() * s * t, own + exponent(s, scale_type) + exponent(t, scale_type)))
    top = max(place for _, place in terms)
    total = sum(cut(value, top - (25 if group == 1 else 35)) for value, _ in terms)
    return float(cut(total, exponent(total, F32) - 23))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("a_type", "b_type", "scale_type", "depth", "count"),
    [
        (E4M3, E5M2, E8M0, 32, 1),
        (E3M2, E2M1, E8M0, 32, 1),
        (E2M1, E2M1, E8M0, 64, 2),
        (E2M1, E2M1, E4M3, 64, 4),
    ],
)
def test_every_element_of_a_scaled_tile_follows_the_model(a_type, b_type, scale_type, depth, count, sparse):
    rng, m, n = np.random.default_rng(0), 3, 24

    def drawn(values, format_):
        codes = bits(values, format_)
        return codes, codes.view(format_.dtype_name).astype(float)

    a_codes, a = drawn(rng.normal(0, 2, (m, depth)), a_type)
    b_codes, b = drawn(rng.normal(0, 2, (n, depth * (1 + sparse))), b_type)
    (s_codes, s), (t_codes, t) = (drawn(2.0 ** rng.uniform(-11, 8, (r, count)), scale_type) for r in (m, n))
    c_codes, c = drawn(rng.normal(0, 100, (m, n)), F32)
    k = np.arange(depth) * (1 + sparse) + rng.integers(0, 1 + sparse, (m, depth))
    types = {"a_type": a_type, "b_type": b_type, "scale_type": scale_type}
    extras = {"a_scales": s_codes, "b_scales": t_codes, "selected": k if sparse else None}

    d = multiply_accumulate(a_codes, b_codes, c_codes, unit="tcgen05", d_type=F32, **types, **extras)

    group = 16 if depth == 64 else 1
    wanted = [
        modelled(a[i], b[j, k[i]], c[i, j], s[i], t[j], **types, group=group) for i, j in np.ndindex(m, n)
    ]
    assert d.view(np.float32).ravel().tolist() == wanted


def test_a_selection_beyond_b_is_refused_before_native_code_reads_it():
    with pytest.raises(ValueError, match="do not agree"):
        one_sum([1], [1], selected=np.full((1, 16), 16))
