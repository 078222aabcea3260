"""From a spec, or a kernel that is written on the tile layer, to its texts and its cubin."""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from bwgen import tile
from bwgen.compat import plans as released
from bwgen.compat.chains import took_gemm_schedule
from bwgen.compiler.attention import AttentionPlan, AttentionPlanner
from bwgen.compiler.compiled import (
    Compiled,
    CompiledAttention,
    CompiledByHand,
    CompiledPasses,
    CompiledRows,
    Request,
)
from bwgen.compiler.schedules import Schedules, unknown_pass
from bwgen.errors import Error, ScheduleError, Source
from bwgen.fuse import passes_of
from bwgen.fuse.passes import Pass, Passes
from bwgen.handwritten import Handwritten, KernelSource, load_kernel
from bwgen.isa.targets import TARGETS, Target
from bwgen.kernels.gemm.choose import Planner
from bwgen.kernels.gemm.plan import Plan
from bwgen.kernels.gemm.schedule import DETERMINISTIC, KEYS, one_of
from bwgen.kernels.rows.plan import plan_rows
from bwgen.lang import Spec
from bwgen.lang.settings import key_of
from bwgen.runtime.notices import notice, warn_of_slow_path
from bwgen.runtime.temporaries import Temporaries, lay_out
from bwgen.signature import Call

__all__ = ["Compiled", "Compiler", "HandCompiler", "compile", "compiler_for", "find_target"]

AnyPlanner = Planner | AttentionPlanner
Tuned = Callable[[AnyPlanner, Call], Mapping[str, Any] | None]  # finds the schedule that is stored for a pass


class Compiler:
    """Compiles one spec for one target: each pass once for each plan that its calls lead to."""

    def __init__(
        self,
        spec: Spec,
        target: Target,
        schedule: Mapping[str, object] | None = None,
        examples: Mapping[str, int] | None = None,
    ) -> None:
        """`examples` are the sizes that the schedule was written for, if they are not the spec's."""
        self.spec, self.target, self._schedules = spec, target, Schedules(spec, target.name, schedule)
        spec.require_equations()
        self._examples = [Call(dims, target.sms) for dims in (examples, spec.dims) if dims is not None]
        self._planners: dict[tuple[Pass, bool], AnyPlanner] = {}
        self._warned: set[str] = set()
        self._temporaries: dict[Passes, Temporaries] = {}
        self._compiled: dict[Hashable, Compiled] = {}

    def compile(self, call: Call, tuned: Tuned | None = None, deterministic: bool = False) -> Compiled:
        """Either `deterministic` or the schedule's key is enough."""
        cut = self.cut(call, deterministic)
        self._schedules.check(cut, self._example_cuts)
        for text in (text for text in cut.slow_paths if text not in self._warned):
            warn_of_slow_path(f"in `{self.spec.name}`, {text}")
            self._warned.add(text)
        request = Request(
            self.spec, call, self._schedules.given | ({DETERMINISTIC: 1} if deterministic else {})
        )
        main, inner, passes = self._main(cut, call), self._with_temporaries(cut, call), []
        is_whole = len(cut.passes) == 1 and cut.passes[0].spec is self.spec
        for each in cut.passes:
            name = "" if is_whole else each.name
            if each.rows:
                rows = plan_rows(each.rows, self.target, inner)
                compiled: Compiled = CompiledRows(each.spec, rows, request, name, self.target)
            elif isinstance(plan := self._plan(each, each is cut.passes[main], inner, tuned), Plan):
                compiled = Compiled(each.spec, plan, request, name)
            else:
                compiled = CompiledAttention(each.spec, plan, request, name)
            passes.append(self._compiled.setdefault((each, compiled.plan), compiled))
        if is_whole:
            return passes[0]
        whole = CompiledPasses(request, cut, passes, main, self._temporaries[cut])
        return self._compiled.setdefault((cut, main, *passes), whole)

    def planner_of(self, call: Call, name: str = "") -> tuple[AnyPlanner, Call]:
        """That of the main pass, or of the one of that name, and the call as the pass sees it."""
        cut = self.cut(call)
        main = cut.passes[self._main(cut, call)]
        part = next((each for each in cut.passes if each.name == name), None) if name else main
        if part is None:
            raise unknown_pass(self.spec.name, cut.passes, name)
        if part.rows:
            message = f"`{part.spec.name}` has no matrix product, so it has no schedule"
            raise Error(message, code="no-schedule", cause="its layout follows from its sizes")
        return self._planner(part, part is main), self._with_temporaries(cut, call)

    def adds_in_any_order(self, call: Call) -> bool:
        """Whether it takes `deterministic` to get the same bits from each such call."""
        passes = () if self._schedules.deterministic else self.cut(call).passes
        return any(equation.adds for each in passes for equation in each.spec.mathematics.equations)

    def cut(self, call: Call, deterministic: bool = False) -> Passes:
        return passes_of(self.spec, call, deterministic or self._schedules.deterministic, self.target)

    def _example_cuts(self) -> Iterator[Passes]:
        return (self.cut(call, mode) for mode in (False, True) for call in self._examples)

    def _main(self, cut: Passes, call: Call) -> int:
        """A product comes before any other pass. The examples break a tie, as when a size is 0."""
        if len(cut.passes) == 1:
            return 0
        work, usual = cut.work(call), cut.work(self._examples[0])
        return max(range(len(work)), key=lambda at: (cut.passes[at].rows is None, work[at], usual[at]))

    def _with_temporaries(self, cut: Passes, call: Call) -> Call:
        if cut not in self._temporaries:
            self._temporaries[cut] = lay_out(cut.temporaries, [each.spec for each in cut.passes], cut.chunks)
        layouts = {each.tensor.name: each.layout(call.dims) for each in self._temporaries[cut].placed}
        return replace(call, layouts={**call.layouts, **layouts})

    def _planner(self, part: Pass, is_main: bool) -> AnyPlanner:
        if (part, is_main) not in self._planners:
            settings = self._schedules.of(part.name, is_main)
            planner: AnyPlanner = (
                AttentionPlanner(part.spec, part.attention, self.target, settings)
                if part.attention
                else Planner(part.spec, self.target, settings)
            )
            self._planners.setdefault((part, is_main), planner)
        return self._planners[part, is_main]

    def _plan(self, part: Pass, is_main: bool, call: Call, tuned: Tuned | None) -> Plan | AttentionPlan:
        planner = self._planner(part, is_main)
        try:
            return planner.plan(call, tuned(planner, call) if tuned else None)
        except ScheduleError as error:
            if part.attention and planner.wanted.keys() and took_gemm_schedule(self.spec):
                notice(f"`{self.spec.name}` runs as attention, with the default schedule: {error.message}")
                return planner.given({}).plan(call)
            if self._schedules.names(part.name):
                error.suggestions = tuple(
                    {key_of(part.name, key): value for key, value in keys.items()}
                    for keys in error.suggestions
                )
            if part.spec is not self.spec:
                error.message = f"in the pass `{part.name}`, {error.message}"
            raise


class HandCompiler:
    def __init__(self, spec: Handwritten, target: Target) -> None:
        self.spec, self.target = spec, target
        self._compiled: dict[tile.Built, Compiled] = {}

    def compile(self, call: Call) -> Compiled:
        built = self.spec.built_for(self.target, call)
        return self._compiled.setdefault(built, CompiledByHand(self.spec, built, call))


def compiler_for(
    spec: Spec,
    target: Target,
    schedule: Mapping[str, object] | None,
    examples: Mapping[str, int] | None = None,
) -> Compiler | HandCompiler:
    if not isinstance(spec, Handwritten):
        return Compiler(spec, target, schedule, examples)
    spec.refuse(schedule, target)
    return HandCompiler(spec, target)


def _rebuild(spec: Handwritten, arch: str, call: Call) -> Compiled:
    return HandCompiler(spec, find_target(arch)).compile(call)


def _recompile(
    source: Source, arch: str, schedule: Mapping[str, object], call: Call, name: str = ""
) -> Compiled:
    compiled = Compiler(Spec(source), find_target(arch), schedule).compile(call)
    return next(each for each in compiled.passes if each.name == name) if name else compiled


def _pickled(compiled: Compiled) -> tuple[Any, ...]:
    """A pickle asks the compiler again, since a plan's formats are told apart by identity."""
    request, arch = compiled.request, compiled.target.name
    if isinstance(compiled, CompiledByHand):
        return _rebuild, (request.spec, arch, request.call)
    open_keys = {key_of(each.name, key): None for each in compiled.passes if each.schedule for key in KEYS}
    keys = {**request.schedule, **open_keys, **compiled.schedule}
    return _recompile, (request.spec.source, arch, keys, request.call, compiled.name)


def _unpickle_released(self: Compiled, state: dict[str, Any]) -> None:
    """Only the first release's pickles come here. They hold a plan, which is made again."""
    spec, plan = state["spec"], state["plan"]
    target, call = find_target(plan.target.name), released.call_of(plan, spec)
    try:
        compiled = Compiler(spec, target, released.schedule_of(plan)).compile(call)
    except ScheduleError:  # a kernel's pickle must load even if a schedule that it once chose is gone
        compiled = Compiler(spec, target).compile(call)
    self.__class__ = type(compiled)
    vars(self).update(vars(compiled))


for _kind in (Compiled, CompiledAttention, CompiledRows, CompiledPasses, CompiledByHand):
    copyreg.pickle(_kind, _pickled)
Compiled.__setstate__ = _unpickle_released  # type: ignore[attr-defined]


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
