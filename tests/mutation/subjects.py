"""The kernels that are mutated, and what becomes of a mutant."""

import re
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from unittest.mock import patch

import numpy as np

import bwgen
from bwgen import sim
from bwgen.runtime.simulated import SimulatedPasses
from tests.mutation.harmless import excuse
from tests.mutation.mutants import mutants

SAMPLES = Path(__file__).parents[2] / "samples"
# Most faults do not depend on the seed, but which cluster gets which tile does, and how far a lane lags.
SEEDS, MOST_SEEDS = range(30), 100


@dataclass
class Subject:
    """A sample on a GPU so small that every ring wraps, and every CTA has several tiles."""

    sample: str
    arch: str
    schedule: dict = field(default_factory=dict)
    dims: dict = field(default_factory=dict)
    sms: int = 2
    about: str = ""  # a pattern for the mutants that no other subject has
    seeds = SEEDS

    @property
    def spec(self):
        return SAMPLES / f"{self.sample}.bwk"

    @cached_property
    def kernel(self):
        return bwgen.build(self.spec, self.arch, "sim", self.schedule, self.dims, sms=self.sms)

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
        """Of the pass with most mbarriers, if there are several."""
        passes = self.kernel.compiled_for(**self.inputs).passes
        return max((each.ptx for each in passes), key=lambda ptx: ptx.count("mbarrier"))

    def simulation(self, ptx, arguments):
        whole = self.kernel.simulation(**arguments)
        launches = whole.passes if isinstance(whole, SimulatedPasses) else [whole]
        assert self.ptx in [each.ptx for each in launches]
        launches = [replace(each, ptx=ptx) if each.ptx == self.ptx else each for each in launches]
        return replace(whole, passes=launches) if isinstance(whole, SimulatedPasses) else launches[0]

    @cached_property
    def mutants(self):
        return [mutant for mutant in mutants(self.ptx) if re.search(self.about, mutant.context)]

    def outcome(self, ptx, seeds=None):
        """How a kernel is caught: "fault", "note", "wrong result", or None."""
        for seed in seeds or self.seeds:
            arguments = self.arguments()
            try:
                report = self.simulation(ptx, arguments).run(seed=seed)
            except sim.Fault as fault:
                if fault.kind == "unsupported":  # that would say nothing of the mutation
                    raise
                return "fault"
            if any(arguments[name].tobytes() != array.tobytes() for name, array in self.expected.items()):
                return "wrong result"
            if report.notes:
                return "note"
        return None

    def verdict(self, mutant, seeds=None):
        """How a mutant is caught; or else "harmless" or "unexplained", and a remark."""
        seeds = seeds or self.seeds
        outcome, reason = self.outcome(mutant.ptx, seeds), excuse(mutant)
        if not outcome and reason:
            return "harmless", reason
        outcome = outcome or self.outcome(mutant.ptx, range(len(seeds), MOST_SEEDS))
        return (outcome, "") if outcome else ("unexplained", f"{self.sample} for {self.arch}, {mutant}")


@dataclass
class AttentionSubject(Subject):
    """Only the family's own barriers are broken: the GEMMs have the same scheduler, counts and teardown."""

    spread, ends = 400, ((140, 150, 200), (67, 70, 165))
    seeds = range(5)  # one CTA takes every tile
    shared_with_gemms = re.compile(
        r"_work_|%work_|^scheduler|teardown|^roles_end|^setup_allocate|griddepcontrol|bar\.warp\.sync"
        r"|doubled|16 bytes|(one|a warp) more:|mbarrier\.init.* \+ \d+\]"
    )

    @cached_property
    def inputs(self):
        """Scores so far apart that peaks rise by much, and every row's last key short of a whole step."""
        inputs = self.kernel.example_inputs()
        if "q" in inputs and inputs["q"].itemsize > 1:
            inputs["q"] = (inputs["q"].astype(np.float32) * self.spread).astype(inputs["q"].dtype)
        if "length" in inputs:
            inputs["length"][:] = self.dims["T"] - 5
            inputs["length"][1] = 11  # its first step is its last
        if "k_ends" in inputs:
            inputs["q_ends"][:], inputs["k_ends"][:] = self.ends
        return inputs

    @cached_property
    def mutants(self):
        return [
            mutant
            for mutant in super().mutants
            if mutant.kind != "descriptor" and not self.shared_with_gemms.search(mutant.context)
        ]


class BackwardSubject(AttentionSubject):
    """No row has more than two tiles of keys, so that dQ's bits do not depend on the order of its adds."""

    spread = 1  # the logsumexp is an input, drawn at random
    ends = (150, 200), (140, 143)  # the first tile has several steps; the last clears keys and no queries

    @property
    def spec(self):
        return bwgen.grad(super().spec.read_text(encoding="utf-8"))[1]

    @cached_property
    def kernel(self):
        with patch("bwgen.fuse.backward.sweeps._FEWEST_ADDED", 0):  # or so few rows have a pass for dQ alone
            kernel = super().kernel
            assert "cp.reduce.async.bulk" in kernel.compiled.ptx
        return kernel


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


def attention(sample, arch, tile, about="", **dims):
    return AttentionSubject(sample, arch, {"tile": tile, "stages": 2}, dims, 1, about)


def shared_keys(arch):
    schedule = {"tile": (128, 32, 32), "stages": 2, "cluster": (2, 1)}
    return AttentionSubject("chain", arch, schedule, {"M": 700, "I": 96, "D": 32}, 2, "mbarrier|multicast")


def backward(arch, tile, depth):
    runs = "^(?!mma_has_piece_2_end)"  # only a tile's first step has rows to clear
    return BackwardSubject("varlen", arch, {"tile": tile}, PACKED | {"B": 2, "D": depth}, 1, runs)


BATCHES, DEEP = {"L": 4, "M": 200, "N": 248, "K": 192}, {"M": 328, "N": 128, "K": 512}
WAVES = {"M": 328, "N": 384, "K": 256}  # four whole waves, and one tile to share
CUT = {"M": 160, "N": 224}  # far enough short of a tile that the boxes are cut at the edge
PAGES = {"B": 3, "H": 2, "G": 1, "T": 64, "Pages": 12, "D": 16}
NO_CLEARING = r"^(?!\w*has_piece)"  # which does not run unless a sequence ends before its tensor does
PACKED = {"B": 3, "H": 1, "S": 200, "T": 170}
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
    "moe-sm_100a-threads": paired("moe", gather="threads"),
    **{f"gemm-{arch}-split_k": gemm(arch, 2, DEEP, split_k=2) for arch in TARGETS},
    **{f"gemm-{arch}-stream_k": gemm(arch, 2, WAVES, scheduler="stream_k") for arch in TARGETS},
    "gemm-sm_90a-dynamic": gemm(
        "sm_90a", 2, {"M": 1040, "N": 96, "K": 192}, scheduler="dynamic", cluster=(2, 1)
    ),
    "w4a16-sm_90a-inner_split": Subject(
        "w4a16",
        "sm_90a",
        {"tile": (64, 16, 128), "swap": 1, "inner_split": 2, "stages": 2},
        {"M": 16, "N": 200, "K": 256},
        1,
        "sums",
    ),
    # Two tiles of queries; one, with rows of V to clear; keys that are also the values.
    "attention-sm_100a": attention(
        "attention", "sm_100a", (256, 16, 16), NO_CLEARING, B=1, H=3, G=3, S=140, T=56, D=16
    ),
    "paged-sm_100a": attention("paged", "sm_100a", (128, 16, 16), **PAGES),
    "latent-sm_100a": attention("latent", "sm_100a", (128, 32, 256), "^mma", B=3, T=128, Pages=6),
    # Two softmaxes for one tile's keys, whose outputs are merged.
    "attention-sm_100a-merged": attention(
        "attention", "sm_100a", (128, 128, 16), "^correction", B=1, H=3, G=3, S=70, T=260, D=16
    ),
    # Warpgroups that take turns and clear rows together; one that hands its weights to another.
    "varlen-sm_90a": attention("varlen", "sm_90a", (128, 16, 128), **PACKED),
    "latent-sm_90a": attention("latent", "sm_90a", (64, 32, 512), B=3, T=128, Pages=6),
    # Queries that threads copy, and values that they transpose.
    "paged-sm_90a": attention("paged", "sm_90a", (64, 16, 16), "^copy|queries", **PAGES),
    "fp8_attention-sm_90a": attention("fp8_attention", "sm_90a", (64, 32, 32), "^convert|values", S=96, D=32),
    **{f"chain-{arch}-cluster": shared_keys(arch) for arch in TARGETS},
    # At this size Blackwell's dQ lies over a product in tensor memory.
    "backward-sm_100a": backward("sm_100a", (128, 128, 128), 128),
    "backward-sm_90a": backward("sm_90a", (128, 64, 64), 64),
}
