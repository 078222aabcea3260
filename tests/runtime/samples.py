"""Small kernels and exact inputs for the runtime's tests."""

import ml_dtypes
import numpy as np

import bwgen

BF16 = ml_dtypes.bfloat16
SMALL = {"M": 24, "N": 40, "K": 32}

SCALED = """
kernel scaled {
  dim M = 24, N = 40, K = 32
  in a: f16[M, K]
  in b: f16[N, K]
  in alpha: f32
  out d: f32[M, N]
  d[m, n] = alpha * sum(k, a[m, k] * b[n, k])
}
"""


def sample(name, **options):
    return bwgen.build(bwgen.sample(name), **options)


def integers(*shape, dtype=np.float16, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def product(a, b):
    return np.asarray(a).astype(np.float32) @ np.asarray(b).astype(np.float32).T


def cuda(*shape, dtype=None, device="cuda"):
    import torch

    return torch.randint(-2, 3, shape, device=device, dtype=torch.int8).to(dtype or torch.float16)


def exact(a, b):
    return (a.double() @ b.double().T).float()
