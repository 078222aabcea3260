"""A launch in the simulator."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from bwgen import sim
from bwgen.ir.launch import Address, Integer, Parameter, Pointer, Scalar, TensorMap, Workspace
from bwgen.runtime.arrays.views import GARBAGE, Array, View, aligned_bytes
from bwgen.runtime.formulas import SPARE_BYTES, Evaluator
from bwgen.runtime.launchable import Launchable

if TYPE_CHECKING:
    from bwgen.runtime.arrays.arguments import Arguments
    from bwgen.signature import Call


@dataclass(frozen=True)
class Simulation:
    """A call as `sim.launch` takes it, so that it can also be run with other PTX."""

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


def simulation(
    compiled: Launchable, call: Call, arguments: Arguments, views: Mapping[Address, View]
) -> Simulation | None:
    """None if there is nothing to launch. The `views` are the arguments, in host memory."""
    launch = compiled.launch
    resident = max(1, call.sms // prod(launch.cluster))
    evaluate = Evaluator(call.dims, views, resident)
    grid = evaluate.grid(launch)
    if grid is None:
        return None
    memory: dict[Address | Workspace, Array] = {
        Workspace("counters"): _filled(evaluate(launch.counter_bytes), 0),
        Workspace("scratch"): _filled(evaluate(launch.scratch_bytes), GARBAGE),
    }
    for address, view in views.items():
        memory[address] = replace(view, writable=address in arguments.written).array()
    options = {
        "grid": (*grid, 1),
        "block": (launch.threads, 1, 1),
        "shared_bytes": launch.shared_bytes,
        "cluster": (*launch.cluster, 1),
        "fallback_cluster": launch.fallback_cluster and (*launch.fallback_cluster, 1),
        "resident_clusters": resident,
        "entry": launch.entry,
    }
    args = [_argument(parameter, evaluate, memory, arguments.numbers) for parameter in launch.parameters]
    return Simulation(compiled.ptx, args, options, memory[Workspace("counters")])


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
