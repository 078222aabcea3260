"""A chain of products that is cut by hand, so that tests know its passes and its temporaries."""

import numpy as np
import pytest

from bwgen import compiler
from bwgen.fuse import Pass, Passes
from bwgen.lang import load

_DIMS = "dim M = 24, N = 40, K = 72"
CHAIN = f"""kernel chain {{
  {_DIMS}
  in x: f16[M, K]; in up: f16[N, K]; in down: f16[K, N]; in alpha: f32; out y: f32[M, K]
  let first[m, n] = f16(sum(k, x[m, k] * up[n, k]))
  let second[m, k] = f16(sum(n, first[m, n] * down[k, n]))
  let third[m, n] = f16(sum(k, second[m, k] * up[n, k]))
  y[m, k] = alpha * sum(n, third[m, n] * down[k, n])
}}"""
_UP = "in {0}: f16[M, K]; in up: f16[N, K]; out {1}: f16[M, N]; {1}[m, n] = sum(k, {0}[m, k] * up[n, k])"
_DOWN = "in {0}: f16[M, N]; in down: f16[K, N]; {2}; {1}[m, k] = {3} sum(n, {0}[m, n] * down[k, n])"
_BODIES = {
    "first": _UP.format("x", "first"),
    "second": _DOWN.format("first", "second", "out second: f16[M, K]", ""),
    "third": _UP.format("second", "third"),
    "y": _DOWN.format("third", "y", "in alpha: f32; out y: f32[M, K]", "alpha *"),
}


@pytest.fixture
def cut_by_hand(monkeypatch):
    passes = tuple(
        Pass(load(f"kernel chain_{name} {{ {_DIMS}; {body} }}"), None, name, "It is a product.")
        for name, body in _BODIES.items()
    )
    cut = Passes(passes, tuple(each.spec.tensors[-1] for each in passes[:-1]))
    monkeypatch.setattr(compiler, "passes_of", lambda *_: cut)


def chain_inputs(m=24, n=40, k=72, seed=0):
    """Sparse enough that every sum is a small integer."""
    random = np.random.default_rng(seed)
    x, up, down = (
        random.choice([-1, 0, 1], shape, p=[0.1, 0.8, 0.1]).astype(np.float16)
        for shape in ((m, k), (n, k), (k, n))
    )
    return x, up, down


def chain_of(x, up, down, alpha):
    x, up, down = (array.astype(np.float64) for array in (x, up, down))
    return alpha * (x @ up.T @ down.T @ up.T @ down.T)


# Two sums read `d`, which is larger than any argument.
SUMMED_TWICE = """kernel summed_twice {
  dim M = 40, V = 490, K = 8
  in x: f32[M, K]; in w: f32[V, K]; out dx: bf16[M, K]; out dw: bf16[V, K]
  precision = tf32
  let d[m, v] = exp(sum(k, x[m, k] * w[v, k]) / 8) - where(v == 11 * m, 1.0, 0)
  dx[m, k] = 2 * sum(v, d[m, v] * w[v, k])
  dw[v, k] = sum(m, d[m, v] * x[m, k])
}"""
