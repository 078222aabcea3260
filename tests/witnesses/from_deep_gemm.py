"""DeepGEMM's kernels, which have the tcgen05 fences that CUTLASS and Triton leave out.

They need the package sgl-deep-gemm, for its headers, and nvcc 13.0.
"""

from dataclasses import dataclass

from tests.witnesses.nvcc import HERE, Compiled
from tests.witnesses.problems import Gemm

TILE_M, TILE_N, TILE_K = TILE = 128, 128, 64
STAGES, SMS = 3, 2
F32_MAP, BF16_MAP, SWIZZLE_128B = 7, 9, 3  # the driver's codes


@dataclass(frozen=True)
class DeepGemm(Compiled):
    problem: Gemm
    cluster: int

    source = HERE / "deep_gemm.cu"
    package, includes = "sgl-deep-gemm", ("deep_gemm/include",)
    flags = ("-std=c++20",)

    def macros(self):
        return {"TILE": ",".join(map(str, TILE)), "STAGES": STAGES, "CLUSTER": self.cluster, "SMS": SMS}

    def generate(self):
        m, n, k = self.problem.size
        maps = [
            rows_map("A", BF16_MAP, 2, (m, k), TILE_M),
            rows_map("B", BF16_MAP, 2, (n, k), TILE_N // self.cluster),
            rows_map("D", F32_MAP, 4, (m, n), TILE_M),
        ]
        no_groups, no_epilogue = {"int64": 0}, {"bytes": "00" * 48, "fields": {}}
        launch = {
            "grid": [SMS, 1, 1],
            "block": [256, 1, 1],
            "cluster": [self.cluster, 1, 1],
            "shared_bytes": 200 << 10,
            "layouts": {},
            "params": [no_groups, *({"int32": size} for size in (m, n, k)), no_epilogue, *maps],
        }
        with self.built("-ptx") as (ptx, _):
            return ptx, launch


def rows_map(buffer, dtype, width, shape, rows):
    """Boxes of `rows` by 128 bytes."""
    extents = {"dims": shape[::-1], "strides": [shape[1] * width], "box": [128 // width, rows]}
    return {"map": {"buffer": buffer, "dtype": dtype, "swizzle": SWIZZLE_128B, **extents}}


PROBLEM = Gemm(size=(512, 384, 256))  # six tiles to a CTA, so that both accumulators are used again
WITNESSES = {"bf16": DeepGemm(PROBLEM, 1), "bf16_pair": DeepGemm(PROBLEM, 2)}
