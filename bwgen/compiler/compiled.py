"""What the compiler gives: one kernel of any family, or the passes of a spec, with their texts and cubins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from bwgen import tile
from bwgen.errors import Error
from bwgen.fuse.passes import Passes
from bwgen.handwritten import Handwritten
from bwgen.ir.launch import Launch
from bwgen.isa.targets import Target
from bwgen.kernels.attention import program as attention
from bwgen.kernels.attention.backward import program as backward
from bwgen.kernels.attention.backward.plan import Plan as BackwardPlan
from bwgen.kernels.attention.plan import Plan as AttentionPlan
from bwgen.kernels.gemm import program as gemm
from bwgen.kernels.gemm.plan import Plan
from bwgen.kernels.gemm.schedule import Schedule
from bwgen.kernels.gemm.summary import load_lines, schedule_lines
from bwgen.kernels.rows import program as rows
from bwgen.kernels.rows.plan import RowsPlan
from bwgen.lang import Spec
from bwgen.lang.settings import key_of
from bwgen.runtime.temporaries import Temporaries
from bwgen.signature import Call


@dataclass(frozen=True)
class Request:
    """What the compiler was asked for."""

    spec: Spec
    call: Call
    schedule: Mapping[str, object] = field(default_factory=dict)


class Compiled:
    """One product's kernel, and what all others have in common. Each form is made when first asked for."""

    family = "gemm"
    name = ""  # of the pass, if it is one of a `CompiledPasses`
    temporaries = Temporaries()

    def __init__(self, spec: Spec, plan: Plan, request: Request | None = None, name: str = "") -> None:
        """By default, the request is for dense tensors of the example sizes."""
        self.spec, self.plan, self.target, self.name = spec, plan, plan.target, name
        self.request = request or Request(spec, Call(spec.dims, plan.target.sms))

    def __repr__(self) -> str:
        return f"<Compiled {self.spec.name} for {self.target}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        return self  # it never changes

    @property
    def passes(self) -> Sequence[Compiled]:
        """Its kernels, in the order of launch."""
        return (self,)

    @property
    def main(self) -> Compiled:
        """The pass with the most work, which `plan`, `built`, `launch` and a schedule's plain keys mean."""
        return self

    @property
    def schedule(self) -> dict[str, Any]:
        """The keys of every pass that has any, as `build` takes it."""
        return {
            key_of(each.name, key): value
            for each in self.passes
            if each.family in ("gemm", "attention")
            for key, value in each.plan.schedule.keys().items()
        }

    @cached_property
    def built(self) -> tile.Built:
        """Its roles, pipelines and memory, and its operations."""
        return tile.build(gemm.declare(self.plan))

    @cached_property
    def launch(self) -> Launch:
        return self.built.module.launch

    @property
    def sum_bits(self) -> int:
        """The precision in which the tensor cores add."""
        return self.plan.sum_bits

    @cached_property
    def ptx(self) -> str:
        return self._ptx(opens=True)

    @cached_property
    def kernel_source(self) -> str:
        """What NVRTC compiles. It omits the schedule, so plans that differ only at launch share a cubin."""
        return self._source(opens=True)

    @cached_property
    def ir(self) -> str:
        return self.built.module.listing()

    @cached_property
    def cuda(self) -> str:
        from bwgen.runtime.export import cuda_file

        return cuda_file(self)

    @cached_property
    def cubin(self) -> bytes:
        from bwgen.runtime.cuda.nvrtc import cubin_of

        return cubin_of(self.kernel_source, self.target)

    def _ptx(self, opens: bool) -> str:
        return self.built.module.ptx([*self._schedule_lines(), "", *self._summary()], opens)

    def _source(self, opens: bool) -> str:
        return self.built.module.source(["", *self._summary()], opens)

    def _schedule_lines(self) -> list[str]:
        return ["", *schedule_lines(self.plan, self.name)]

    def _summary(self) -> list[str]:
        return self.built.summary(*load_lines(self.plan))


@dataclass(frozen=True)
class Unscheduled:
    """The plan of a pass that takes no keys."""

    rows: RowsPlan
    schedule: Schedule = field(default_factory=Schedule)


class CompiledRows(Compiled):
    """A pass with no product."""

    family = "rows"
    plan: Unscheduled  # type: ignore[assignment]

    def __init__(self, spec: Spec, plan: RowsPlan, request: Request, name: str, target: Target) -> None:
        self.spec, self.target, self.name, self.request = spec, target, name, request
        self.plan = Unscheduled(plan)

    @cached_property
    def built(self) -> tile.Built:
        return tile.build(rows.declare(self.plan.rows))

    @property
    def sum_bits(self) -> int:
        return self.built.sum_bits

    def _schedule_lines(self) -> list[str]:
        return ["", *self.plan.rows.describe()]

    def _summary(self) -> list[str]:
        return self.built.summary()


class CompiledAttention(Compiled):
    """Products with a formula between them: attention's forward kernel, or its backward one."""

    family = "attention"
    plan: AttentionPlan | BackwardPlan  # type: ignore[assignment]

    def __init__(self, spec: Spec, plan: AttentionPlan | BackwardPlan, request: Request, name: str) -> None:
        self.spec, self.plan, self.target, self.name, self.request = spec, plan, plan.target, name, request

    @cached_property
    def built(self) -> tile.Built:
        plan = self.plan
        return tile.build(
            backward.declare(plan) if isinstance(plan, BackwardPlan) else attention.declare(plan)
        )

    @property
    def sum_bits(self) -> int:
        return self.built.sum_bits

    def _summary(self) -> list[str]:
        return self.built.summary(*self.plan.describe())


class CompiledPasses(Compiled):
    """A spec that is cut into passes. Its texts and its cubin hold them all; a call loads each one's own."""

    def __init__(
        self, request: Request, cut: Passes, passes: Sequence[Compiled], main: int, temporaries: Temporaries
    ) -> None:
        self.spec, self.cut, self.temporaries, self.request = request.spec, cut, temporaries, request
        self._passes, self._main = tuple(passes), passes[main]
        self.plan, self.target, self.family = self._main.plan, self._main.target, self._main.family

    @property
    def passes(self) -> Sequence[Compiled]:
        return self._passes

    @property
    def main(self) -> Compiled:
        return self._main

    @cached_property
    def built(self) -> tile.Built:
        return self._main.built

    @property
    def sum_bits(self) -> int:
        return min(each.sum_bits for each in self._passes)

    @cached_property
    def ir(self) -> str:
        if len(self._passes) == 1:
            return self._main.ir
        return "\n".join(f"# {each.launch.entry}\n{each.ir}" for each in self._passes)

    def _ptx(self, opens: bool) -> str:
        return "\n".join(each._ptx(each is self._passes[0]) for each in self._passes)

    def _source(self, opens: bool) -> str:
        return "\n".join(each._source(each is self._passes[0]) for each in self._passes)


class CompiledByHand(Compiled):
    """Of a kernel that is written on the tile layer."""

    family = "tile"

    def __init__(self, spec: Handwritten, built: tile.Built, call: Call) -> None:
        self.spec, self.built, self.target = spec, built, built.program.target
        self.request = Request(spec, call)

    @property
    def plan(self) -> Plan:  # type: ignore[override]
        message = f"`{self.spec.name}` is written on the tile layer, so it has no plan and no schedule"
        raise Error(message, code="no-schedule", fix="`built` has its roles, pipelines and memory")

    @property
    def sum_bits(self) -> int:
        return self.built.sum_bits

    @cached_property
    def cubin(self) -> bytes:
        from bwgen.runtime.cuda.nvrtc import Assembled, cubin_of
        from bwgen.runtime.notices import notice

        def warn(assembled: Assembled) -> None:
            spills = [f"it spills {assembled.spill_bytes:,} bytes of registers"] * (assembled.spill_bytes > 0)
            for cause in (*spills, *assembled.notes):
                notice(f"`{self.spec.name}` will be slower than it could be: {cause}")

        return cubin_of(self.kernel_source, self.target, warn)

    def _schedule_lines(self) -> list[str]:
        return []

    def _summary(self) -> list[str]:
        return self.built.summary()
