"""From a spec, or a kernel that is written on the tile layer, to its texts and its cubin."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from bwgen import tile
from bwgen.compat import plans as released
from bwgen.errors import Error, ScheduleError, Source
from bwgen.handwritten import Handwritten, KernelSource, load_kernel
from bwgen.ir.launch import Launch
from bwgen.isa.targets import TARGETS, Target
from bwgen.kernels.gemm.choose import Planner
from bwgen.kernels.gemm.plan import Plan
from bwgen.kernels.gemm.program import declare
from bwgen.kernels.gemm.schedule import KEYS, one_of
from bwgen.kernels.gemm.summary import load_lines, schedule_lines
from bwgen.lang import Setting, Spec, parse_setting
from bwgen.signature import Call


class Compiled:
    """One kernel. Each form of it is made when first asked for."""

    def __init__(self, spec: Spec, plan: Plan, call: Call | None = None) -> None:
        """`call` is one that leads to the plan; by default, that with dense tensors of the example sizes."""
        self.spec, self.plan, self.target = spec, plan, plan.target
        self._call = call or Call(spec.dims, plan.target.sms)

    def __repr__(self) -> str:
        return f"<Compiled {self.spec.name} for {self.target}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """It is planned again, since a plan's formats are told apart by identity."""
        keys = dict.fromkeys(KEYS) | self.plan.schedule.keys()
        return _recompile, (self.spec.source, self.target.name, keys, self._call)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only the first release's pickles come here. They hold a plan, which is made again."""
        spec, plan = state["spec"], state["plan"]
        target, call = find_target(plan.target.name), released.call_of(plan, spec)
        try:
            compiled = Compiler(spec, target, released.schedule_of(plan)).compile(call)
        except ScheduleError:  # a kernel's pickle must load even if a schedule that it once chose is gone
            compiled = Compiler(spec, target).compile(call)
        vars(self).update(vars(compiled))

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        return self  # it never changes

    @cached_property
    def built(self) -> tile.Built:
        """Its roles, pipelines and memory, and its operations."""
        return tile.build(declare(self.plan))

    @property
    def launch(self) -> Launch:
        return self.built.module.launch

    @property
    def sum_bits(self) -> int:
        """The precision in which the tensor cores add."""
        return self.plan.sum_bits

    @cached_property
    def ptx(self) -> str:
        return self.built.module.ptx([*self._schedule_lines(), "", *self._summary()])

    @cached_property
    def kernel_source(self) -> str:
        """What NVRTC compiles. It omits the schedule, so plans that differ only at launch share a cubin."""
        return self.built.module.source(["", *self._summary()])

    def _schedule_lines(self) -> list[str]:
        return ["", *schedule_lines(self.plan)]

    def _summary(self) -> list[str]:
        return self.built.summary(*load_lines(self.plan))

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


class CompiledByHand(Compiled):
    """Of a kernel that is written on the tile layer."""

    def __init__(self, spec: Handwritten, built: tile.Built, call: Call) -> None:
        self.spec, self.built, self.target, self._call = spec, built, built.program.target, call

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.spec, self.target.name, self._call)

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


class Compiler:
    """Compiles one spec for one target, once for each plan that its calls lead to."""

    def __init__(self, spec: Spec, target: Target, schedule: Mapping[str, object] | None = None) -> None:
        if not isinstance(schedule, Mapping | None):
            raise ScheduleError(
                f"a schedule is a dict, not a {type(schedule).__name__}", fix='pass {"stages": 4}'
            )
        settings = (*spec.settings(target.name), *(_setting(*item) for item in (schedule or {}).items()))
        self.spec, self.planner = spec, Planner(spec, target, {setting.key: setting for setting in settings})
        self._compiled: dict[Plan, Compiled] = {}

    def compile(self, call: Call, tuned: Mapping[str, object] | None = None) -> Compiled:
        plan = self.planner.plan(call, tuned)
        return self._compiled.setdefault(plan, Compiled(self.spec, plan, call))


class HandCompiler:
    def __init__(self, spec: Handwritten, target: Target) -> None:
        self.spec, self.target = spec, target
        self._compiled: dict[tile.Built, Compiled] = {}

    def compile(self, call: Call) -> Compiled:
        built = self.spec.built_for(self.target, call)
        return self._compiled.setdefault(built, CompiledByHand(self.spec, built, call))


def compiler_for(
    spec: Spec, target: Target, schedule: Mapping[str, object] | None
) -> Compiler | HandCompiler:
    if not isinstance(spec, Handwritten):
        return Compiler(spec, target, schedule)
    spec.refuse(schedule, target)
    return HandCompiler(spec, target)


def _rebuild(spec: Handwritten, arch: str, call: Call) -> Compiled:
    return HandCompiler(spec, find_target(arch)).compile(call)


def _recompile(source: Source, arch: str, schedule: Mapping[str, object], call: Call) -> Compiled:
    return Compiler(Spec(source), find_target(arch), schedule).compile(call)


def _setting(key: object, value: Any) -> Setting:
    if isinstance(value, Setting):
        return value
    if value is None or isinstance(value, str):
        return parse_setting(f"{key}={value or 'auto'}")
    try:
        number = (
            tuple(map(operator.index, value)) if isinstance(value, Sequence) else int(operator.index(value))
        )
    except TypeError:
        return Setting(str(key), repr(value))  # which no key takes
    return Setting(str(key), number)


def find_target(arch: str) -> Target:
    name = str(arch).strip().lower()
    if name in TARGETS:
        return TARGETS[name]
    meant = [
        t.name
        for t in TARGETS.values()
        if name.upper() in t.gpu.split() or name.replace("_", "") in t.spellings
    ]
    raise Error(
        f"there is no target `{arch}`",
        code="unknown-target",
        cause=f"bwgen compiles for {one_of(f'{target} ({target.gpu})' for target in TARGETS.values())}",
        fix=f"write `{meant[0]}`" if meant else "",
    )


def compile(
    spec: KernelSource,
    arch: str | None = "sm_100a",
    schedule: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
) -> Compiled:
    """The kernel for dense tensors of the spec's example sizes, or of `dims`. It runs on other sizes too."""
    checked, target = load_kernel(spec), find_target(arch or "sm_100a")
    return compiler_for(checked, target, schedule).compile(Call(checked.with_dims(dims or {}), target.sms))
