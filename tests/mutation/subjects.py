"""The kernels that are mutated, and what becomes of a mutant."""

from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

import bwgen
from bwgen import sim
from tests.mutation.harmless import excuse

SAMPLES = Path(__file__).parents[2] / "samples"
# Most faults do not depend on the seed, but which cluster gets which tile does, and how far a lane lags.
SEEDS, MORE_SEEDS = range(30), range(30, 100)


@dataclass
class Subject:
    """A sample on a GPU so small that every ring wraps, and every CTA has several tiles."""

    sample: str
    arch: str
    schedule: dict = field(default_factory=dict)
    dims: dict = field(default_factory=dict)
    sms: int = 2

    @cached_property
    def kernel(self):
        spec = SAMPLES / f"{self.sample}.bwk"
        return bwgen.build(spec, self.arch, "sim", self.schedule, self.dims, sms=self.sms)

    @cached_property
    def inputs(self):
        return self.kernel.example_inputs()

    @cached_property
    def expected(self):
        """The results of the kernel as it is, once they have been judged against the reference."""
        assert not self.kernel.check(**deepcopy(self.inputs)).wrong
        assert self.kernel.last_report.notes == []
        results = self.kernel(**deepcopy(self.inputs))
        names = [tensor.name for tensor in self.kernel.spec.tensors if tensor.role != "in"]
        return dict(zip(names, results if len(names) > 1 else [results], strict=True))

    def arguments(self):
        blank = {name: np.full_like(array, 7) for name, array in self.expected.items()}
        return blank | self.inputs | {name: self.inputs[name].copy() for name in blank if name in self.inputs}

    @cached_property
    def ptx(self):
        return self.kernel.simulation(**self.arguments()).ptx

    def outcome(self, ptx, seeds=SEEDS):
        """How a kernel is caught: "fault", "note", "wrong result", or None."""
        for seed in seeds:
            arguments = self.arguments()
            try:
                report = self.kernel.simulation(**arguments).run(ptx, seed=seed)
            except sim.Fault as fault:
                if fault.kind == "unsupported":  # that would say nothing of the mutation
                    raise
                return "fault"
            if any(arguments[name].tobytes() != array.tobytes() for name, array in self.expected.items()):
                return "wrong result"
            if report.notes:
                return "note"
        return None

    def verdict(self, mutant):
        """How a mutant is caught; or else "harmless" or "unexplained", and a remark."""
        outcome, reason = self.outcome(mutant.ptx), excuse(mutant)
        if not outcome and reason:
            return "harmless", reason
        outcome = outcome or self.outcome(mutant.ptx, MORE_SEEDS)
        return (outcome, "") if outcome else ("unexplained", f"{self.sample} for {self.arch}, {mutant}")


# For each sample: its tile's K, sizes that give five tiles or more of three steps each, and the GPU's SMs.
SIZES = {
    "fast_f32": (32, {"M": 520, "N": 128, "K": 96}, 1),
    "fp8_blockwise": (128, {"M": 520, "N": 128, "K": 384}, 1),
    "fp8_rowwise": (128, {"M": 520, "N": 128, "K": 384}, 1),
    "gemm": (64, {"M": 520, "N": 128, "K": 192}, 1),
    "int8": (128, {"M": 520, "N": 128, "K": 384}, 1),
    "linear_gelu": (64, {"M": 520, "N": 128, "K": 192}, 1),
    "moe": (64, {"M": 400, "N": 128, "K": 192}, 1),
    "mxfp8": (128, {"M": 520, "N": 128, "K": 384}, 1),
    "nvfp4": (256, {"M": 520, "N": 128, "K": 768}, 1),
    "residual_norm": (64, {"M": 328, "N": 256, "K": 192}, 2),
    "sparse": (128, {"M": 520, "N": 128, "K": 384}, 1),
    "swiglu": (64, {"M": 520, "N": 128, "K": 192}, 1),
    "swiglu_interleaved": (64, {"M": 520, "N": 128, "K": 192}, 1),
    "weight_grad": (64, {"T": 384, "N": 200, "K": 256}, 2),
}
BLACKWELL_ONLY = ("mxfp8", "nvfp4", "sparse")
TARGETS = ("sm_100a", "sm_90a")


def plain(sample, arch, **keys):
    depth, dims, sms = SIZES[sample]
    return Subject(
        sample, arch, {"tile": (128, 128, depth), "cluster": (1, 1), "stages": 2} | keys, dims, sms
    )


def gemm(arch, sms, dims, **keys):
    return Subject("gemm", arch, plain("gemm", arch, **keys).schedule, dims, sms)


def paired(sample, **keys):
    depth, dims, _ = SIZES[sample]
    schedule = {"tile": (256, 128, depth), "cta_group": 2, "cluster": (2, 1), "stages": 2}
    return Subject(sample, "sm_100a", schedule | keys, dims | {"M": 1040}, 2)


BATCHES, DEEP = {"L": 4, "M": 200, "N": 248, "K": 192}, {"M": 328, "N": 128, "K": 512}
WAVES = {"M": 328, "N": 384, "K": 256}  # four whole waves, and one tile to share
CUT = {"M": 160, "N": 224}  # far enough short of a tile that the boxes are cut at the edge
SUBJECTS = {
    **{
        f"{sample}-{arch}": plain(sample, arch)
        for sample in SIZES
        for arch in TARGETS[: 1 if sample in BLACKWELL_ONLY else 2]
    },
    "gemm_pair-sm_100a": Subject("gemm_pair", "sm_100a", {"stages": 2}, BATCHES | {"N": 504}, 4),
    "gemm_pair-sm_90a": Subject(
        "gemm_pair", "sm_90a", {"tile": (128, 128, 64), "stages": 2}, BATCHES | CUT, 2
    ),
    **{f"weight_grad-{arch}": plain("weight_grad", arch, split_k=2) for arch in TARGETS},  # so that sums meet
    **{f"{sample}-sm_100a-pair": paired(sample) for sample in ("fast_f32", "moe", "mxfp8")},
    **{f"gemm-{arch}-split_k": gemm(arch, 2, DEEP, split_k=2) for arch in TARGETS},
    **{f"gemm-{arch}-stream_k": gemm(arch, 2, WAVES, scheduler="stream_k") for arch in TARGETS},
    "gemm-sm_90a-dynamic": gemm(
        "sm_90a", 2, {"M": 1040, "N": 96, "K": 192}, scheduler="dynamic", cluster=(2, 1)
    ),
}
