"""A kernel made of CuTe's atoms, for a form that no kernel of CUTLASS has. It shows layouts alone."""

from dataclasses import dataclass

from bwgen.isa.formats import E2M1, E4M3
from tests.witnesses.nvcc import HERE, Compiled
from tests.witnesses.problems import Gemm


@dataclass(frozen=True)
class FoldedScales(Compiled):
    columns: int

    source = HERE / "cute_folded_scales.cu"

    @property
    def problem(self):
        return Gemm(E2M1, E2M1, size=(128, self.columns, 256), scale=E4M3, block=16)

    def macros(self):
        return {"COLUMNS": self.columns}

    def generate(self):
        launch = {
            "grid": [2, 1, 1],
            "block": [128, 1, 1],
            "cluster": [2, 1, 1],
            "shared_bytes": 32 << 10,
            "layouts": {"S": "(128,(16,16)):(16,(0,1))", "T": f"({self.columns},(16,16)):(16,(0,1))"},
            "params": [{"pointer": name} for name in "ABSTD"],
        }
        with self.built("-ptx") as (ptx, _):
            return ptx, launch


WITNESSES = {f"nvfp4_pair_m128_n{columns}": FoldedScales(columns) for columns in (128, 256)}
