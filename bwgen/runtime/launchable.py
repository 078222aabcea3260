"""All that the runtime knows of a compiled spec, whatever wrote its kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from bwgen.ir.launch import Launch
from bwgen.isa.targets import Target
from bwgen.runtime.temporaries import Temporaries
from bwgen.signature import Signature


class Launchable(Protocol):
    """It is also hashable and weakly referable: its module stays loaded for as long as it lives."""

    @property
    def spec(self) -> Signature: ...

    @property
    def target(self) -> Target: ...

    @property
    def passes(self) -> Sequence[Launchable]:
        """The kernels that a call launches, in order. One kernel is its own only pass."""

    @property
    def temporaries(self) -> Temporaries: ...

    @property
    def launch(self) -> Launch: ...

    @property
    def ptx(self) -> str: ...

    @property
    def kernel_source(self) -> str: ...

    @property
    def cubin(self) -> bytes: ...
