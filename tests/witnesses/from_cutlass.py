"""CUTLASS kernels, compiled without a GPU. They need the package nvidia-cutlass, nvcc 13.0 and g++."""

import json
import re
import subprocess
from dataclasses import dataclass

from bwgen.isa.formats import BF16, E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, F16, F32, I8, I32, TF32
from tests.witnesses.nvcc import HERE, Compiled
from tests.witnesses.problems import Attention, Gemm, Heads

TYPES = {F32: "float", TF32: "tfloat32_t", F16: "half_t", BF16: "bfloat16_t"}
TYPES |= {I8: "int8_t", I32: "int32_t"}
TYPES |= {format_: f"float_{format_.name}_t" for format_ in (E4M3, E5M2, E3M2, E2M3, E2M1)}


class Described(Compiled):
    """The source's host side prints the launch."""

    def recipe(self):
        return super().recipe() + (HERE / "describe.h").read_text()

    def generate(self):
        zeroed = "-Xcompiler=-ftrivial-auto-var-init=zero"  # or stack garbage fills the padding of Params
        with self.built("--keep", "-Xptxas=-O0", zeroed, "-o", "describe") as (ptx, folder):
            launch = json.loads(subprocess.check_output([f"{folder}/describe", *map(str, self.problem.size)]))
        data, maps = launch.pop("bytes"), launch.pop("maps")
        raw = bytes.fromhex(data)
        fields = {tag.start(): {"map": maps[int(tag[1])]} for tag in re.finditer(rb"TENSORMAP(\d{3})", raw)}
        fields |= {tag.start(): {"pointer": tag[1].decode()} for tag in re.finditer(rb"\0{4}([A-Z])ptr", raw)}
        return ptx, launch | {"params": [{"bytes": data, "fields": fields}]}


@dataclass(frozen=True)
class Cutlass(Described):
    problem: Gemm
    tile: tuple
    cluster: tuple
    schedule: str
    epilogue: str = ""
    arch: str = "100"
    fallback: tuple | None = None  # with one, the kernel learns its cluster's shape on the GPU

    source = HERE / "cutlass_gemm.cu"

    def macros(self):
        p = self.problem
        pair = "2Sm" if "2Sm" in self.schedule else "1Sm"
        macros = {
            "ARCH": f"Sm{self.arch}",
            "OPCLASS": f"OpClass{'BlockScaled' * bool(p.scale)}{'Sparse' * p.sparse}TensorOp",
            "TILE": ",".join(f"_{size}" for size in self.tile),
            "CLUSTER": "int,int,_1" if self.fallback else ",".join(f"_{size}" for size in (*self.cluster, 1)),
            "PREFERRED": ",".join(map(str, self.cluster)),
            "FALLBACK": ",".join(map(str, self.fallback or self.cluster)),
            "SCHEDULE": f"Kernel{self.schedule}",
            "EPILOGUE": self.epilogue or f"TmaWarpSpecialized{pair}",
            "SUM": TYPES[F32 if p.out.is_float else I32],
            "OUT": TYPES[p.out],
            "LAYOUT_A": "Col" if p.a_mn_major else "Row",
            "LAYOUT_B": "Row" if p.b_mn_major else "Col",
            "IS_SPARSE": int(p.sparse),
            "IS_SCALED": int(bool(p.scale)),
        }
        padded = not self.schedule.endswith(("Mxf4Sm100", "Nvf4Sm100"))
        for name, format_, logical in [("A", p.a, 1 + p.sparse), ("B", p.b, 1)]:
            scaled = f"{'mx' if p.scale is E8M0 else 'nv'}_float{format_.bits}_t<{TYPES[format_]}>"
            macros[f"ELEMENT_{name}"] = scaled if p.scale else TYPES[format_]
            macros[f"ALIGN_{name}"] = logical * (128 if padded and format_.bits < 8 else 128 // format_.bits)
        return macros


@dataclass(frozen=True)
class CutlassAttention(Described):
    """A kernel of CUTLASS's example 77."""

    problem: Attention
    scheduler: str = "Individual"

    source = HERE / "cutlass_attention.cu"
    includes = (*Compiled.includes, "cutlass_library/source/examples/77_blackwell_fmha")
    flags = (*Compiled.flags, "--use_fast_math")  # as the example is built

    def macros(self):
        p = self.problem
        forward, backward = "ResidualMask", "ResidualMaskForBackward"
        if p.causal:
            forward, backward = "CausalMask<false>", "CausalForBackwardMask<false>"
        return {
            "ELEMENT": TYPES[p.format],
            "OUT": TYPES[p.out],
            "DEPTH": p.size.depth,
            "MASK": backward if p.backward else forward,
            "SCHEDULER": f"{self.scheduler}TileScheduler",
            "IS_BACKWARD": int(p.backward),
        }


def gemm(*formats, size=(512, 256, 512), **options):
    return Gemm(*formats, size=size, **options)


ONE, TWO = "TmaWarpSpecialized1Sm", "TmaWarpSpecialized2Sm"
RAGGED = (392, 208, 464)
BOTH_MN = {"a_mn_major": True, "b_mn_major": True}
NVFP4 = {"scale": E4M3, "block": 16}

WITNESSES = {
    "bf16_pairs_2x2": Cutlass(gemm(), (256, 128, 64), (2, 2), f"{TWO}Sm100"),
    "int8_pair_m128": Cutlass(gemm(I8, I8, I32), (128, 128, 128), (2, 1), f"{TWO}Sm100"),
    "bf16x9_pair": Cutlass(gemm(F32, F32, error=1e-7), (256, 128, 16), (2, 1), f"{TWO}FastFP32Sm100"),
    "nvfp4_fallback": Cutlass(
        gemm(E2M1, E2M1, size=(1024, 512, 512), **NVFP4),
        (256, 256, 256),
        (4, 1),
        f"{TWO}Nvf4Sm100",
        fallback=(2, 1),
    ),
    "sparse_bf16_pair": Cutlass(gemm(sparse=True), (256, 128, 64), (2, 1), f"Sparse{TWO}Sm100"),
    "sparse_fp8": Cutlass(gemm(E4M3, E4M3, sparse=True), (128, 128, 128), (1, 2), f"Sparse{ONE}Sm100"),
    "sparse_tf32": Cutlass(gemm(TF32, TF32, sparse=True), (128, 128, 32), (1, 1), f"Sparse{ONE}Sm100"),
    "tf32_mn_major": Cutlass(gemm(TF32, TF32, size=RAGGED, **BOTH_MN), (128, 128, 32), (1, 1), f"{ONE}Sm100"),
    "e3m2_e2m3": Cutlass(gemm(E3M2, E2M3), (128, 128, 128), (1, 1), f"{ONE}Sm100"),
    "mxfp6_mxfp4_n192": Cutlass(
        gemm(E2M3, E2M1, size=(256, 576, 512), scale=E8M0), (128, 192, 128), (1, 1), f"{ONE}Mxf8f6f4Sm100"
    ),
    "mxfp8_pairs_n64": Cutlass(gemm(E4M3, E5M2, scale=E8M0), (256, 64, 128), (4, 1), f"{TWO}Mxf8f6f4Sm100"),
    "mxfp4_pair_n192": Cutlass(
        gemm(E2M1, E2M1, size=(256, 576, 512), scale=E8M0), (256, 192, 256), (2, 1), f"{TWO}Mxf4Sm100"
    ),
    "bf16x9_pair_m128": Cutlass(
        gemm(F32, F32, size=(256, 128, 128), b_mn_major=True, error=1e-7),
        (128, 128, 16),
        (2, 1),
        f"{TWO}FastFP32Sm100",
    ),
    "f16_pairs_m128_mn_major": Cutlass(
        gemm(F16, F16, F16, size=RAGGED, **BOTH_MN), (128, 64, 64), (4, 2), f"{TWO}Sm100"
    ),
    "fp8_m64_mn_major": Cutlass(
        gemm(E4M3, E5M2, BF16, size=(400, 208, 464), **BOTH_MN), (64, 128, 128), (2, 2), f"{ONE}Sm100"
    ),
    "sparse_int8_pair": Cutlass(gemm(I8, I8, I32, sparse=True), (256, 128, 256), (2, 1), f"Sparse{TWO}Sm100"),
    "sparse_mxfp8": Cutlass(
        gemm(E4M3, E4M3, sparse=True, scale=E8M0, block=64),
        (128, 128, 256),
        (1, 1),
        f"Sparse{ONE}Mxf8f6f4Sm100",
        "TmaWarpSpecialized1SmMxf8f6f4",
    ),
    "sparse_mxfp4": Cutlass(
        gemm(E2M1, E2M1, sparse=True, scale=E8M0, block=64),
        (128, 128, 256),
        (1, 1),
        f"Sparse{ONE}Mxf4Sm100",
        "TmaWarpSpecialized1SmMxf4",
    ),
    "sparse_nvfp4_pair": Cutlass(
        gemm(E2M1, E2M1, sparse=True, scale=E4M3, block=32),
        (256, 128, 256),
        (2, 1),
        f"Sparse{TWO}Nvf4Sm100",
        "TmaWarpSpecialized2SmNvf4",
    ),
    # Not ragged in K: there CUTLASS clears the stage with plain stores and no proxy fence, which is a race.
    "bf16_cp_async": Cutlass(
        gemm(size=(392, 208, 512)),
        (128, 128, 64),
        (1, 1),
        "WarpSpecialized1SmSm100",
        "NoSmemWarpSpecialized1Sm",
    ),
    "hopper_cooperative": Cutlass(
        gemm(BF16, BF16, BF16, size=RAGGED, b_mn_major=True),
        (128, 128, 64),
        (2, 1),
        "TmaWarpSpecializedCooperative",
        "TmaWarpSpecializedCooperative",
        arch="90",
    ),
    "hopper_ping_pong": Cutlass(
        gemm(E4M3, E4M3, error=1e-3),
        (64, 128, 128),
        (1, 2),
        "TmaWarpSpecializedPingpong",
        "TmaWarpSpecialized",
        arch="90",
    ),
    "attention": CutlassAttention(Attention(BF16, Heads(1, 2, 1, 300, 600, 128), causal=True), "Persistent"),
    "attention_fp8": CutlassAttention(Attention(E4M3, Heads(2, 1, 1, 200, 400, 64), out=F16)),
    "attention_backward": CutlassAttention(
        Attention(BF16, Heads(1, 2, 1, 232, 296, 128), causal=True, backward=True)
    ),
}
