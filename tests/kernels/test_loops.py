"""The loop along K: several products, several summed indices, offsets, and conditions that narrow it."""

import pytest

from tests.support.exact import spec_of


@pytest.mark.parametrize("scheduler", ["static", "dynamic"])
def test_batch_axes_that_one_operand_lacks_are_further_tiles(machine, scheduler):
    spec = spec_of(
        "in x: bf16[A, B, M, K]; in w: bf16[B, H, N, K]; out y: f32[A, B, H, M, N]; out r: f32[A, B, H, M]",
        "let p[a, b, h, m, n] = sum(k, x[a, b, m, k] * w[b, h, n, k])",
        "y[a, b, h, m, n] = p[a, b, h, m, n]; r[a, b, h, m] = sum(n, p[a, b, h, m, n])",
        dims="A = 2, B = 2, H = 3, M = 70, N = 24, K = 16",
    )
    machine.exact(spec, {"tile": (64, 16, 64), "raster": 3, "scheduler": scheduler})
