"""From a spec to a kernel's texts and its cubin."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bwgen.compat import plans as released
from bwgen.errors import Error, ScheduleError, Source
from bwgen.ir.launch import Launch, TensorMap
from bwgen.ir.printer import environment, listing, name_registers, ptx_lines
from bwgen.ir.values import Reg, Type
from bwgen.isa.targets import TARGETS, Target
from bwgen.kernel.program import Program, build_program
from bwgen.lang import Setting, Spec, load, parse_setting
from bwgen.plan.choose import Planner
from bwgen.plan.plan import Plan
from bwgen.plan.schedule import KEYS, one_of
from bwgen.plan.summary import schedule_lines, structure_lines
from bwgen.signature import Call


@dataclass(frozen=True)
class _Input:
    """A parameter, as the two shells declare it."""

    name: str
    register: Reg
    storage: str
    is_map: bool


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
    def _program(self) -> tuple[Program, list[str]]:
        program = build_program(self.plan)
        return program, name_registers((program.shared, *program.inputs), program.body)

    @cached_property
    def _body(self) -> list[str]:
        return list(ptx_lines(self._program[0].body))

    @property
    def launch(self) -> Launch:
        return self._program[0].launch

    def _shell(self, template: str, summary: list[str]) -> str:
        program, declarations = self._program
        inputs = [
            _Input(
                p.name,
                reg,
                "f32" if reg.type is Type.F32 else reg.type.storage,
                isinstance(p.value, TensorMap),
            )
            for p, reg in zip(self.launch.parameters, program.inputs, strict=True)
        ]
        return (
            environment()
            .get_template(template)
            .render(
                summary=[f"{self.launch.entry}, written by bwgen for {self.target}", *summary],
                target=self.target,
                entry=self.launch.entry,
                threads=self.launch.threads,
                inputs=inputs,
                declarations=declarations,
                shared=program.shared,
                body=self._body,
            )
        )

    @cached_property
    def ptx(self) -> str:
        return self._shell(
            "module.ptx.jinja", ["", *schedule_lines(self.plan), "", *structure_lines(self.plan)]
        )

    @cached_property
    def kernel_source(self) -> str:
        """What NVRTC compiles. It omits the schedule, so plans that differ only at launch share a cubin."""
        return self._shell("kernel.cu.jinja", ["", *structure_lines(self.plan)])

    @cached_property
    def ir(self) -> str:
        return "\n".join(listing(self._program[0].body)) + "\n"

    @cached_property
    def cuda(self) -> str:
        from bwgen.runtime.export import cuda_file

        return cuda_file(self)

    @cached_property
    def cubin(self) -> bytes:
        from bwgen.runtime.cuda.nvrtc import cubin_of

        return cubin_of(self.kernel_source, self.target)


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
    spec: str | os.PathLike[str] | Spec,
    arch: str | None = "sm_100a",
    schedule: Mapping[str, object] | None = None,
    dims: Mapping[str, int] | None = None,
) -> Compiled:
    """The kernel for dense tensors of the spec's example sizes, or of `dims`. It runs on other sizes too."""
    checked, target = load(spec), find_target(arch or "sm_100a")
    return Compiler(checked, target, schedule).compile(Call(checked.with_dims(dims or {}), target.sms))
