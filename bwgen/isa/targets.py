"""The GPUs that bwgen compiles for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

SHARED_BYTES = 232_448  # of one CTA: an SM's 228 KiB less the 1 KiB that the system keeps
REGISTERS = 65_536  # of one SM
TMEM_COLUMNS = 512
MOST_THREADS = 1024  # of one CTA
NAMED_BARRIERS = 16
CLUSTER_CTAS = 8  # the most that every GPU with clusters schedules


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    gpu: str
    capability: tuple[int, int]
    sms: int  # of the usual card; a launch asks the device
    unit: Literal["wgmma", "tcgen05"]
    kinds: frozenset[str]  # of MMA

    @property
    def has_tmem(self) -> bool:
        """Whether accumulators lie in tensor memory. Otherwise they are registers."""
        return self.unit == "tcgen05"

    @property
    def spellings(self) -> tuple[str, ...]:
        """What people type for it, without underscores."""
        number = "".join(map(str, self.capability))
        return tuple(
            f"{prefix}{number}{suffix}" for prefix in ("", "sm", "compute") for suffix in ("", "a", "f")
        )

    def __str__(self) -> str:
        return self.name


_HOPPER = frozenset({"f16", "tf32", "f8", "i8"})
_BLACKWELL = frozenset({"f16", "tf32", "f8f6f4", "mxf8f6f4", "mxf4", "mxf4nvf4"})

SM_90A = Target("sm_90a", "H100 and H200", (9, 0), 132, "wgmma", _HOPPER)
SM_100A = Target("sm_100a", "B200", (10, 0), 148, "tcgen05", _BLACKWELL | {"i8"})
SM_103A = Target("sm_103a", "B300", (10, 3), 148, "tcgen05", _BLACKWELL)

TARGETS = {target.name: target for target in (SM_100A, SM_103A, SM_90A)}
