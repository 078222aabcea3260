"""A whole kernel, and its texts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from bwgen.ir.emitter import one_line
from bwgen.ir.launch import Launch, TensorMap
from bwgen.ir.ops import Op
from bwgen.ir.printer import environment, listing, name_registers, ptx_lines
from bwgen.ir.values import Reg, Type
from bwgen.isa.targets import Target


@dataclass(frozen=True, eq=False)
class _Input:
    """A parameter, as the two shells declare it."""

    name: str
    register: Reg
    storage: str
    is_map: bool


class Module:
    def __init__(
        self,
        target: Target,
        launch: Launch,
        body: list[Op],
        shared: Reg,
        inputs: Sequence[Reg],
        ctas_per_sm: int = 1,
    ) -> None:
        """`shared` is the start of shared memory, and each of `inputs` a parameter of the launch."""
        self.target, self.launch, self.body, self._shared = target, launch, body, shared
        self._ctas_per_sm = ctas_per_sm  # for which ptxas leaves registers
        self.parameters = dict(zip(inputs, launch.parameters, strict=True))
        self._declarations = name_registers((shared, *inputs), body)
        self._inputs = [
            _Input(
                p.name, reg, "f32" if reg.type is Type.F32 else reg.type.storage, type(p.value) is TensorMap
            )
            for reg, p in self.parameters.items()
        ]

    def ptx(self, summary: Sequence[str], opens: bool = True) -> str:
        """Unless it `opens` its file, it leaves out what a file of several kernels declares once."""
        return self._shell("module.ptx.jinja", summary, opens)

    def source(self, summary: Sequence[str], opens: bool = True) -> str:
        """As NVRTC takes it."""
        return self._shell("kernel.cu.jinja", summary, opens)

    def listing(self) -> str:
        return "\n".join(listing(self.body)) + "\n"

    @cached_property
    def _lines(self) -> list[str]:
        return list(ptx_lines(self.body))

    def _shell(self, template: str, summary: Sequence[str], opens: bool) -> str:
        return (
            environment()
            .get_template(template)
            .render(
                summary=[f"{self.launch.entry}, written by bwgen for {self.target}", *map(one_line, summary)],
                opens=opens,
                ctas_per_sm=self._ctas_per_sm,
                target=self.target,
                entry=self.launch.entry,
                threads=self.launch.threads,
                inputs=self._inputs,
                declarations=self._declarations,
                shared=self._shared,
                body=self._lines,
            )
        )
