"""Arguments with more axes than declared."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bwgen
from tests.runtime.samples import SCALED, cuda, exact, integers, product

RESIDUAL = """
kernel residual {
  dim M = 24, N = 40, K = 32
  in a: f16[M, K]; in b: f16[N, K]; in c: f32[M, N]
  out d: f32[M, N]; out rows: f32[M]; out columns: f32[N]
  let h[m, n] = sum(k, a[m, k] * b[n, k]) + c[m, n]
  d[m, n] = h[m, n]
  rows[m] = sum(n, h[m, n])
  columns[n] = sum(m, h[m, n])
}
"""
B = integers(40, 32)


@pytest.fixture(scope="module")
def residual():
    return bwgen.build(RESIDUAL, "sm_90a", "sim")


@pytest.fixture(scope="module")
def scaled():
    return bwgen.build(SCALED, "sm_100a", "sim")


@pytest.mark.parametrize("leading", [(2, 12), (2, 1, 3, 4), (1, 1), (3, 0)])
def test_outputs_that_begin_with_the_dim_get_the_axes_back(residual, leading):
    a, c = integers(*leading, 32), integers(*leading, 40, dtype=np.float32)
    h = product(a, B) + c
    expected = h, h.sum(-1), h.reshape(-1, 40).sum(0)
    for results in (residual(a, B, c), residual.reference(a, B, c), residual(a, B, c.reshape(-1, 40))):
        for got, wanted in zip(results, expected, strict=True):
            assert got.shape == wanted.shape
            assert_array_equal(got, wanted)
    assert residual.check(a, B, c).passed


@pytest.mark.parametrize(
    "view", [np.s_[:, ::2, 8:40], np.s_[::-1, ::-1, :32], np.s_[1:2, 3:7, :32], np.s_[:, 5:6, :32]]
)
def test_evenly_spaced_rows_fold_in_place(scaled, view):
    a = integers(3, 8, 48)[view]
    room = np.full((*a.shape[:2], 48), np.nan, np.float32)
    scaled(a, B, 1.0, d=room[..., :40])
    assert_array_equal(room[..., :40], product(a, B))
    assert np.isnan(room[..., 40:]).all()


@pytest.mark.parametrize("a", [integers(3, 9, 32)[:, 1:], integers(8, 3, 32).swapaxes(0, 1)])
def test_others_are_refused(scaled, a):
    with pytest.raises(bwgen.ArgumentError, match=r"leading axes \[3, 8\] of `a` cannot be folded"):
        scaled(a, B, 1.0)


def test_arguments_that_fold_into_one_dim_must_agree(residual):
    with pytest.raises(bwgen.ArgumentError, match=r"`c` has the leading axes \[12, 2\], and `a` \[2, 12\]"):
        residual(integers(2, 12, 32), B, integers(12, 2, 40, dtype=np.float32))
    with pytest.raises(bwgen.ArgumentError, match=r"\[2, 13, 40\], which folds to \[26, 40\]"):
        residual(integers(2, 12, 32), B, integers(2, 13, 40, dtype=np.float32))


def test_a_packed_argument_does_not_fold():
    kernel = bwgen.build(SCALED.replace("b: f16", "b: i4"), "sm_90a", "sim")
    with pytest.raises(bwgen.ArgumentError, match=r"must be \[N, K\]"):
        kernel(integers(24, 32), np.zeros((2, 20, 16), np.uint8), 1.0)


@pytest.mark.gpu
def test_repeated_and_bound_calls_keep_each_calls_axes():
    torch = pytest.importorskip("torch")
    kernel, b = bwgen.build(SCALED), cuda(40, 32)
    for shape in [(2, 12), (24,), (4, 6), (2, 12)] * 2:
        a = cuda(*shape, 32)
        assert torch.equal(kernel(a, b, 1.0), exact(a, b))
        assert torch.equal(kernel.bind(a, b, 1.0)(), exact(a, b))
