"""What `bwgen selftest` runs: every sample, and schedules and formats for each part of the hardware."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bwgen.isa.targets import Target
from bwgen.measure import products

_DIMS = {
    # Several tiles and K steps, with a part of one left over, and rows that end within 16 bytes.
    "gemm": {"M": 600, "N": 523, "K": 328},
    "fast_f32": {"K": 128},  # nine products make it slow to simulate
}

_PAIR = "tile=256x256x64 cta_group=2"
_ANYWHERE = (
    "gemm tile=128x128x64 cluster=1x1 scheduler=static max_sms=6",
    "gemm tile=128x128x64 cluster=1x1 scheduler=dynamic",
    "gemm tile=128x128x64 cluster=1x1 scheduler=stream_k",
    "gemm tile=128x128x64 cluster=1x1 scheduler=static split_k=3",
    "gemm tile=128x128x64 cluster=1x2 scheduler=static",
    "gemm tile=128x128x64 cluster=2x2 scheduler=dynamic",
    "gemm tile=128x128x64 cluster=1x2 scheduler=dynamic max_sms=6",
    "gemm tile=128x256x64 cluster=2x1 scheduler=stream_k",
    "gemm tile=128x128x32 swizzle=64",
    "gemm tile=128x128x16 swizzle=32",
    "gemm tile=128x128x64 promote_every=4",
    "gemm tile=64x128x64",
    "gemm tile=128x32x64 swap=1",
    "moe scheduler=dynamic",
    "residual_norm scheduler=stream_k",
    "weight_grad scheduler=static split_k=2",
    "attention scheduler=static stages=1",
    "attention tile=128x64x64 slice=16",
    "chain scheduler=dynamic",
)
_SWEEPS = {
    "wgmma": (
        "gemm tile=128x256x64 cluster=2x1 scheduler=static",
        "gemm tile=128x128x64 accumulators=2 scheduler=static",
        "gemm tile=128x128x64 accumulators=2 cluster=2x1 scheduler=dynamic",
        "gemm tile=128x128x64 cluster=4x1 scheduler=static",
        "gemm tile=128x128x64 a_source=registers",
        "attention tile=64x96x128",
        "window_sinks tile=192x128x64",
    ),
    "tcgen05": (
        f"gemm {_PAIR} cluster=2x1 scheduler=static",
        f"gemm {_PAIR} cluster=2x1 scheduler=dynamic",
        f"gemm {_PAIR} cluster=2x1 scheduler=stream_k",
        f"gemm {_PAIR} cluster=2x1 scheduler=static split_k=2",
        f"gemm {_PAIR} cluster=2x2 scheduler=dynamic",
        f"gemm {_PAIR} cluster=4x1 fallback_cluster=2x1 scheduler=dynamic",
        f"gemm {_PAIR} a_source=tmem",
        "gemm tile=128x256x64 cta_group=2",
        "gemm tile=128x256x64 cta_group=1 accumulators=1",
        "gemm tile=128x128x64 cta_group=1 a_source=tmem",
        f"linear_gelu {_PAIR}",
        f"moe {_PAIR}",
        f"moe {_PAIR} gather=threads",
        "residual_norm tile=64x128x64 cta_group=1",
        "fast_f32 tile=256x128x32 cta_group=2",
        "fp8_blockwise tile=256x128x128 cta_group=2",
        "mxfp8 tile=256x256x128 cta_group=2",
        "mxfp8 tile=128x192x128 cta_group=1",
        "nvfp4 tile=256x256x256 cta_group=2",
        "sparse tile=256x256x128 cta_group=2",
        "sparse_nvfp4 tile=256x256x256 cta_group=2",
        "attention tile=128x128x128",
        "attention tile=128x64x128 stages=3",
    ),
}


@dataclass(frozen=True)
class Check:
    spec: Path | str  # a sample, or a spec's text
    settings: tuple[str, ...] = ()  # as `--set` takes them
    dims: Mapping[str, int] = field(default_factory=dict)  # of the run that is simulated too

    @property
    def stem(self) -> str:
        return self.spec.stem if isinstance(self.spec, Path) else self.spec.split()[1]

    @property
    def name(self) -> str:
        return " ".join((self.stem, *self.settings))

    @property
    def schedule(self) -> dict[str, str]:
        return dict(setting.split("=") for setting in self.settings)


def checks_for(target: Target, samples: Mapping[str, Path]) -> list[Check]:
    lines = (line.split() for line in (*samples, *_ANYWHERE, *_SWEEPS[target.unit]))
    checks = [Check(samples[name], tuple(settings), _DIMS.get(name, {})) for name, *settings in lines]
    near = "tmem" if target.has_tmem else "registers"
    others = products.ANYWHERE + products.BLACKWELL * target.has_tmem
    others = tuple(each for each in others if "i8" in target.kinds or "i32[" not in each[0])
    return checks + [Check(spec, tuple(settings.format(near=near).split())) for spec, settings in others]
