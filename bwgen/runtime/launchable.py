"""All that the runtime knows of a compiled kernel, whatever wrote it."""

from __future__ import annotations

from typing import Protocol

from bwgen.ir.launch import Launch
from bwgen.isa.targets import Target
from bwgen.signature import Signature


class Launchable(Protocol):
    """It is also hashable and weakly referable: its module stays loaded for as long as it lives."""

    @property
    def spec(self) -> Signature: ...

    @property
    def target(self) -> Target: ...

    @property
    def launch(self) -> Launch: ...

    @property
    def ptx(self) -> str: ...

    @property
    def kernel_source(self) -> str: ...

    @property
    def cubin(self) -> bytes: ...
