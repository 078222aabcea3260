"""A call's launches in the simulator."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from bwgen import sim
from bwgen.ir.launch import Address, Integer, Parameter, Pointer, Scalar, TensorMap, Workspace
from bwgen.runtime.arrays.sizes import host_memory
from bwgen.runtime.arrays.views import GARBAGE, Array, View, aligned_bytes
from bwgen.runtime.formulas import SPARE_BYTES, Evaluator
from bwgen.runtime.launchable import Launchable
from bwgen.runtime.launches import Launches, Step, launch_order

if TYPE_CHECKING:
    from bwgen.runtime.arrays.arguments import Arguments
    from bwgen.signature import Call

_HOST = "this machine"


@dataclass(frozen=True)
class Simulation:
    """One kernel as `sim.launch` takes it, so that it can also be run with other PTX."""

    ptx: str
    args: list[object]
    options: dict[str, Any]
    counters: Array

    def run(self, ptx: str | None = None, **options: Any) -> sim.Report:
        report = sim.launch(ptx or self.ptx, self.args, **self.options | options)
        if self.counters.any():
            index = int(self.counters.argmax()) // 4
            raise sim.Fault(
                "leak", f"the kernel left counter {index} of its workspace set for the next launch"
            )
        return report


@dataclass
class PassesReport(sim.Report):
    """Of all the passes together. CTAs are numbered on from one pass to the next."""

    passes: list[sim.Report] = field(default_factory=list)


@dataclass(frozen=True)
class SimulatedPasses:
    """The launches of a call, in order."""

    ptx: str  # one module with every entry
    passes: list[Simulation]
    fresh: list[list[Array]]  # for each pass, the memory in which it may expect nothing

    def run(self, ptx: str | None = None, **options: Any) -> sim.Report:
        whole, ctas = PassesReport(), 0
        for launch, arrays in zip(self.passes, self.fresh, strict=True):
            for array in arrays:
                array.fill(GARBAGE)
            try:
                report = launch.run(ptx, **options)
            except sim.Fault as fault:
                raise fault.adding(f"\n  in the kernel `{launch.options['entry']}`") from None
            whole.passes.append(report)
            whole.notes += report.notes
            whole.faults += report.faults
            whole.clusters += report.clusters
            whole.steals += report.steals
            whole.refusals += report.refusals
            whole.events |= {(ctas + cta, warp): events for (cta, warp), events in report.events.items()}
            ctas += prod(launch.options["grid"])
        return whole


def simulation(
    compiled: Launchable, call: Call, arguments: Arguments, views: Mapping[Address, View]
) -> Simulation | SimulatedPasses | None:
    """None if there is nothing to launch. The `views` are the arguments, in host memory."""

    def resident(kernel: Launchable) -> int:
        return max(1, call.sms // prod(kernel.launch.cluster))

    launches = Launches(compiled, call.dims, views, resident, lambda: (_HOST, host_memory()))
    if not launches.steps:
        return None
    try:
        scratch = aligned_bytes(launches.scratch_bytes)
    except MemoryError as error:
        raise shortage() if (shortage := launches.shortage(_HOST)) else error from None
    temporaries = {
        address: replace(view, address=scratch.ctypes.data + view.address, owner=scratch)
        for address, view in launches.temporaries.items()
    }
    own = scratch[launches.temporary_bytes :]
    chunks, steps = compiled.temporaries.chunks, {step.number: step for step in launches.steps}
    order = [(steps[at], numbers) for at, numbers in launch_order(steps, chunks, call.dims)]
    passes = [_launch(x, {**views, **temporaries}, own, {**arguments.numbers, **lap}) for x, lap in order]
    if len(compiled.passes) == 1:
        own.fill(GARBAGE)
        return passes[0]
    fresh, unused = [], list(compiled.temporaries.placed)
    for step, _ in order:
        new = [each for each in unused if step.number in each.passes]
        unused = [each for each in unused if step.number not in each.passes]
        fresh.append([own, *(temporaries[Address(each.tensor.name)].span().array() for each in new)])
    return SimulatedPasses(compiled.ptx, passes, fresh)


def _launch(
    step: Step, views: Mapping[Address, View], scratch: Array, numbers: Mapping[str, float | int]
) -> Simulation:
    launch, evaluate = step.kernel.launch, replace(step.evaluate, views=views)
    memory: dict[Address | Workspace, Array] = {
        Workspace("counters"): _filled(evaluate(launch.counter_bytes), 0),
        Workspace("scratch"): scratch[: evaluate(launch.scratch_bytes)],
    }
    written = {tensor.name for tensor in step.kernel.spec.tensors if tensor.role != "in"}
    for address, view in views.items():
        memory[address] = replace(view, writable=address.tensor in written).array()
    options = {
        "grid": (*step.grid, 1),
        "block": (launch.threads, 1, 1),
        "shared_bytes": launch.shared_bytes,
        "cluster": (*launch.cluster, 1),
        "fallback_cluster": launch.fallback_cluster and (*launch.fallback_cluster, 1),
        "resident_clusters": evaluate.resident,
        "entry": launch.entry,
    }
    args = [_argument(parameter, evaluate, memory, numbers) for parameter in launch.parameters]
    return Simulation(step.kernel.ptx, args, options, memory[Workspace("counters")])


def _argument(
    parameter: Parameter,
    evaluate: Evaluator,
    memory: Mapping[Address | Workspace, Array],
    numbers: Mapping[str, float | int],
) -> object:
    match value := parameter.value:
        case Integer():
            return np.dtype(f"u{value.bits // 8}").type(evaluate.integer(parameter.name, value))
        case Scalar():
            with np.errstate(over="ignore"):
                return (np.float32 if value.type == "f32" else np.int32)(numbers[value.tensor])
        case Pointer():
            return memory[value.value]
        case TensorMap():
            extents = evaluate.extents(value)
            if extents.offset is None:
                array = _filled(SPARE_BYTES, 0)
                array.flags.writeable = value.written
            else:
                view = replace(evaluate.views[value.base], writable=value.written)
                array = view.span().array()[extents.offset - view.reach[0] :]
            numbers_of_map = extents.sizes, extents.strides, extents.box, value.swizzle.value
            return sim.TensorMap(array, value.data_type, *numbers_of_map, l2_promotion=value.l2_promotion)


def _filled(size: int, byte: int) -> Array:
    array = aligned_bytes(size)
    array.fill(byte)
    return array
