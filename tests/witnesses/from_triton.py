"""Triton and Gluon kernels, compiled without a GPU. They need the package triton, at version 3.6."""

import os
import tempfile
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from bwgen.isa.formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, I8, I32, TF32, U8, Format
from tests.witnesses.problems import Attention, Chain, Copies, Gemm, Heads

TYPES = {F32: "fp32", TF32: "fp32", F16: "fp16", BF16: "bf16", E4M3: "fp8e4nv", E5M2: "fp8e5"}
TYPES |= {I8: "i8", I32: "i32", U8: "u8", E8M0: "u8"}
MAP_TYPES = {8: 10, 9: 8, 10: 9}  # where Triton's codes differ from the driver's


class Tensor(NamedTuple):
    """Passed as a tensor descriptor if it has a block, and else as a pointer."""

    format: Format
    shape: tuple = ()
    block: tuple = ()

    def signature(self):
        return (
            f"tensordesc<{TYPES[self.format]}{list(self.block)}>" if self.block else f"*{TYPES[self.format]}"
        )

    def descriptor(self, buffer, meta):
        """The parameters into which Triton's driver turns a tensor descriptor."""
        strides = [prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        shape = [*self.shape[:-1], self.shape[-1] * (2 if meta["fp4_padded"] else 1)]
        tensor_map = {
            "buffer": buffer,
            "dtype": MAP_TYPES.get(meta["elem_type"], meta["elem_type"]),
            "dims": shape[::-1],
            "strides": [stride * meta["elem_size"] for stride in strides[-2::-1]],
            "box": meta["block_size"][::-1],
            "swizzle": meta["swizzle"],
        }
        return [{"map": tensor_map}, *[{"int32": size} for size in shape], *[{"int64": s} for s in strides]]


@dataclass(frozen=True)
class Triton:
    problem: object
    kernel: str
    grid: tuple
    arguments: list
    constants: dict = field(default_factory=dict)
    layouts: dict = field(default_factory=dict)
    arch: int = 100
    warps: int = 4
    ctas: int = 1

    def recipe(self):
        """Everything that decides the PTX and its launch."""
        return Path(__file__).with_name("triton_kernels.py").read_text() + repr(self)

    def generate(self):
        with tempfile.TemporaryDirectory() as folder:
            with patch.dict(os.environ, TRITON_CACHE_DIR=folder, TRITON_DISABLE_LINE_INFO="1"):
                names, kernel = self.compile()
            ptx, meta = kernel.asm["ptx"], kernel.metadata
        params, maps = [], iter(meta.tensordesc_meta or ())
        for name, value in zip(names, self.arguments, strict=False):
            if isinstance(value, int):
                params.append({"int32": value})
            else:
                params += value.descriptor(name, next(maps)) if value.block else [{"pointer": name}]
        return ptx, {
            "grid": [self.grid[0] * self.ctas, self.grid[1], 1],
            "block": [32 * meta.num_warps, 1, 1],
            "cluster": [self.ctas, 1, 1],
            "shared_bytes": meta.shared,
            "layouts": self.layouts,
            "params": params + [{"int64": 0}] * 2,  # two scratch pointers, which these kernels do not use
        }

    def compile(self):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.experimental.gluon._runtime import GluonASTSource

        from tests.witnesses import triton_kernels

        function = getattr(triton_kernels, self.kernel)
        types = ["i32" if isinstance(value, int) else value.signature() for value in self.arguments]
        signature = dict(zip(function.arg_names, types + ["constexpr"] * len(self.constants), strict=True))
        aligned = {  # what Triton's JIT would infer
            (place,): [["tt.divisibility", 16]]
            for place, value in enumerate(self.arguments)
            if (value % 16 == 0 if isinstance(value, int) else not value.block)
        }
        version = 88 if self.arch == 100 else 87  # the newest that Triton's assembler for each takes
        source = GluonASTSource if function.is_gluon() else triton.compiler.ASTSource
        return function.arg_names, triton.compile(
            source(function, signature, self.constants, aligned),
            target=GPUTarget("cuda", self.arch, 32),
            options={"num_warps": self.warps, "num_ctas": self.ctas, "ptx_version": version},
        )


def tiled(problem, tile):
    """The grid, and descriptors of A, B and D. Triton takes fp4 as bytes."""
    (m, n, k), (tile_m, tile_n, tile_k) = problem.size, tile

    def operand(format_, rows, tile_rows, mn_major):
        per_unit, order = 2 if format_ is E2M1 else 1, -1 if mn_major else 1
        shape, block = (rows, k // per_unit), (tile_rows, tile_k // per_unit)
        return Tensor(U8 if format_ is E2M1 else format_, shape[::order], block[::order])

    a, b = (
        operand(problem.a, m, tile_m, problem.a_mn_major),
        operand(problem.b, n, tile_n, problem.b_mn_major),
    )
    return (-(-m // tile_m), -(-n // tile_n)), a, b, Tensor(problem.out, (m, n), (tile_m, tile_n))


def tma(problem, tile, **options):
    grid, *tensors = tiled(problem, tile)
    majors = {"a_mn_major": problem.a_mn_major, "b_mn_major": problem.b_mn_major}
    return Triton(problem, "tma", grid, [*tensors, problem.size[2]], majors, **options)


def scaled(problem, tile):
    grid, a, b, d = tiled(problem, tile)
    along, tile_along = problem.size[2] // problem.block // 4, tile[2] // problem.block // 4
    scales, layouts = [], {}
    for name, rows, tile_rows in zip("ST", problem.size, tile, strict=False):
        shape, block = (1, rows // 128, along, 2, 256), (1, tile_rows // 128, tile_along, 2, 256)
        scales.append(Tensor(problem.scale, shape, block))
        layouts[name] = f"((32,4,{rows // 128}),({problem.block},4,{along})):((16,4,{512 * along}),(0,1,512))"
    formats = {"a_format": problem.a.name, "b_format": problem.b.name}
    return Triton(problem, "scaled", grid, [a, b, *scales, d, problem.size[2] // tile[2]], formats, layouts)


def chained(format_, tile_m, **options):
    a, b = Tensor(format_, (256, 64), (tile_m, 64)), Tensor(format_, (256, 64), (128, 64))
    v, d = Tensor(format_, (64, 256), (64, 128)), Tensor(F32, (256, 64), (tile_m, 64))
    return Triton(Chain(format_), "chained", (256 // tile_m, 1), [a, b, v, d, 256], **options)


def attention(format_, depth, tile, causal=False, specialised=False, **options):
    size = Heads(1, 2, 2, 128, 512, depth)
    q = Tensor(format_, (size.heads * size.queries, depth), (tile[0], depth))
    k = Tensor(format_, (size.heads * size.keys, depth), (tile[1], depth))
    arguments = [q, k, k, q, Tensor(F32), size.queries, size.keys]
    grid, constants = (size.queries // tile[0], size.heads), {"causal": causal, "specialised": specialised}
    return Triton(
        Attention(format_, size, format_, causal), "attention", grid, arguments, constants, **options
    )


def reversed_rows():
    grid, a, b, d = tiled(INTO_BF16, (128, 128, 64))
    tensors = [a._replace(block=(1, 64)), b, d._replace(block=(1, 128))]
    return Triton(INTO_BF16, "reversed_rows", grid, [*tensors, 256, 512])


INTO_BF16 = Gemm(out=BF16)
BOTH_MN = {"a_mn_major": True, "b_mn_major": True}
POINTERS = [Tensor(BF16), Tensor(BF16), Tensor(F32)]

BOTH_TARGETS = {
    "bf16": tma(Gemm(), (128, 128, 64)),
    "bf16_m64_b_mn_major": tma(Gemm(b_mn_major=True), (64, 128, 64)),
    "bf16_mn_major": tma(Gemm(**BOTH_MN), (128, 128, 64)),
    "bf16_swizzle64": tma(Gemm(), (128, 128, 32)),
    "bf16_swizzle32": tma(Gemm(), (128, 128, 16)),
    "bf16_n256_ragged": tma(Gemm(size=(200, 328, 264)), (128, 256, 32), warps=8),
    "f16_n16_mn_major": tma(Gemm(F16, F16, size=(136, 40, 200), **BOTH_MN), (64, 16, 32)),
    "f16_n32_mn_major": tma(Gemm(F16, F16, size=(136, 40, 200), **BOTH_MN), (128, 32, 128)),
    "f16_into_f16": tma(Gemm(F16, F16, F16, error=2e-3), (128, 128, 64)),
    "tf32": tma(Gemm(TF32, TF32), (128, 128, 32)),
    "cp_async": Triton(Gemm(), "pointers", (2, 2), [*POINTERS, 256, 512]),
    "persistent": Triton(
        INTO_BF16, "persistent", (1, 1), [*tiled(INTO_BF16, (128, 128, 64))[1:], 256, 256, 512]
    ),
    "chained_bf16": chained(BF16, 128),
    "chained_f16_m64": chained(F16, 64),
    "chained_fp8": chained(E4M3, 128),
    "attention": attention(BF16, 64, (64, 64), causal=True),
}

WITNESSES = {
    **BOTH_TARGETS,
    "fp8": tma(Gemm(E4M3, E4M3), (128, 128, 128)),
    "e5m2_mn_major": tma(Gemm(E5M2, E5M2, **BOTH_MN), (128, 64, 64)),
    "mxfp8": scaled(Gemm(E4M3, E4M3, scale=E8M0), (128, 128, 128)),
    "mxfp8_n256": scaled(Gemm(E5M2, E4M3, scale=E8M0), (128, 256, 128)),
    "mxfp4": scaled(Gemm(E2M1, E2M1, scale=E8M0), (128, 128, 256)),
    "nvfp4": scaled(Gemm(E2M1, E2M1, scale=E4M3, block=16), (128, 128, 256)),
    "nvfp4_n256": scaled(Gemm(E2M1, E2M1, scale=E4M3, block=16), (128, 256, 128)),
    "mxfp8_mxfp4": scaled(Gemm(E4M3, E2M1, scale=E8M0), (128, 128, 128)),
    "gather_scatter": reversed_rows(),
    "attention_specialised": attention(F16, 128, (128, 64), specialised=True),
    "gluon_pair": Triton(Gemm(size=(256, 128, 64), b_mn_major=True), "pair", (1, 1), POINTERS, ctas=2),
    "gluon_load_shapes": Triton(Copies(), "load_shapes", (1, 1), [Tensor(F32)] * 2),
    **{f"hopper_{name}": replace(witness, arch=90) for name, witness in BOTH_TARGETS.items()},
    "hopper_fp8": tma(Gemm(E4M3, E5M2, error=1e-3), (128, 128, 128), arch=90),
    "hopper_int8": tma(Gemm(I8, I8, I32), (128, 128, 128), arch=90),
}
