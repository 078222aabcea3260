"""Predicts a kernel's time, and what bounds it, from its machine code. It needs no GPU."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from bwgen.budget.job import PARAMETERS, Job, Ring, Warps
from bwgen.budget.limits import Budget, Sample
from bwgen.budget.sass import Code, disassemble
from bwgen.budget.walk import REGION_BITS, Memory
from bwgen.compiler import Compiled
from bwgen.compiler.compiled import CompiledPasses
from bwgen.ir.launch import Address, Integer, Pointer, Scalar, TensorMap
from bwgen.isa.formats import I32
from bwgen.reference.examples import example_inputs
from bwgen.reference.reference import reference
from bwgen.runtime.arrays.arguments import stored_form
from bwgen.runtime.arrays.views import View, dense_strides
from bwgen.runtime.formulas import ELEMENT_BITS, Evaluator
from bwgen.signature import Call, Tensor
from bwgen.tile import WARPGROUP, Pipeline, Program, Scheduler, Source

__all__ = ["Budget", "predict"]

_MOST_INTEGERS = 1 << 22  # of a tensor whose values may steer a kernel
_ALL_UNITS = 1 << 24  # as the clusters that are resident, it gives each unit of work its own
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64


def predict(
    compiled: Compiled, call: Call | None = None, inputs: Mapping[str, Any] | None = None
) -> dict[Compiled, Budget]:
    """Of each pass that has work to do, for dense arguments; by default, at the sizes it was compiled for.

    Lengths, ends and indices steer a kernel. They are those of `inputs`, in NumPy, or else the examples'.
    """
    return {kernel: Sample.of(job).budget() for kernel, job in jobs(compiled, call, inputs).items()}


def jobs(
    compiled: Compiled, call: Call | None = None, inputs: Mapping[str, Any] | None = None
) -> dict[Compiled, Job]:
    call, spec = call or compiled.request.call, compiled.spec
    steering = [
        tensor.name
        for tensor in spec.tensors
        if tensor.format.name in ("i32", "u8") and prod(map(call.size, tensor.shape)) <= _MOST_INTEGERS
    ]
    values = example_inputs(spec, call.dims, only=steering)
    values |= {name: inputs[name] for name in values if inputs and name in inputs}
    temporaries = {each.tensor.name for each in compiled.temporaries.placed}
    for each in compiled.cut.passes if isinstance(compiled, CompiledPasses) else ():
        tensors = each.spec.tensors
        scattered = (x for x in tensors if x.role == "inout" and x.format is I32 and x.name not in values)
        values |= {
            x.name: np.zeros([*map(call.size, x.shape)], np.int32) for x in scattered if x.name in temporaries
        }
        is_known = all(x.name in values if x.role != "out" else x.format is I32 for x in tensors)
        if is_known and each.work(call) <= _MOST_INTEGERS:
            made = reference(
                each.spec, call.dims, {x.name: values[x.name] for x in tensors if x.role != "out"}
            )
            values |= {name: np.asarray(value, np.int32) for name, value in made.items()}
        else:  # or later passes would take its zeros for its results
            unknown = {x.name for x in tensors if x.role != "in"} & temporaries
            values = {name: value for name, value in values.items() if name not in unknown}
    found = {kernel: _job(kernel, call, values) for kernel in compiled.passes}
    return {kernel: job for kernel, job in found.items() if job.units}


def _job(kernel: Compiled, call: Call, values: Mapping[str, Any]) -> Job:
    launch, program, tensors = kernel.launch, kernel.built.program, kernel.spec.tensors
    views, memory = dict[Address, View](), dict[int, Memory]()
    for region, tensor in enumerate((tensor for tensor in tensors if not tensor.by_value), 1):
        view = views[Address(tensor.name)] = _view(tensor, call, region << REGION_BITS)
        views[Address(tensor.name, metadata=True)] = replace(
            view, shape=(*view.shape, 2), strides=(*view.strides, 1)
        )
        content = (
            np.ascontiguousarray(values[tensor.name]).reshape(-1).view(np.uint8)
            if tensor.name in values
            else None
        )
        memory[region] = Memory(view.size * view.itemsize, content)
    scheduler = next((part for part in program.parts if isinstance(part, Scheduler)), None)
    is_divided = scheduler is None or scheduler.source is Source.STREAM_K
    resident = max(call.sms // program.cluster.size, 1) if is_divided else _ALL_UNITS
    evaluate = Evaluator(call.dims, views, resident)

    def size(*roles: str) -> int:
        own = (views[Address(each.name)] for each in tensors if each.role in roles and not each.by_value)
        return sum(view.size * view.itemsize for view in own)

    parameters = dict(_parameters(kernel, evaluate, values))
    return Job(
        Code(disassemble(kernel.cubin)),
        kernel.target,
        call.sms,
        parameters,
        (evaluate(launch.grid[0]), evaluate(launch.grid[1]), 1),
        launch.cluster,
        launch.threads,
        launch.shared_bytes,
        [*_warps(program)],
        size("in", "inout"),
        size("out", "inout"),
        scheduler is not None,
        [
            Ring(part.name, [region.start for region in part.regions.values()], part.stages)
            for part in program.parts
            if isinstance(part, Pipeline) and part.copies == 1
        ],
        memory,
        {
            offset: prod(map(evaluate, each.value.box)) * ELEMENT_BITS[each.value.data_type] // 8
            for offset, each in zip(parameters, launch.parameters, strict=True)
            if isinstance(each.value, TensorMap)
        },
        launch.fallback_cluster is not None,
    )


def _view(tensor: Tensor, call: Call, address: int) -> View:
    shape, dtype = stored_form(tensor, call.dims)
    shape = (*shape[:-1], -(-shape[-1] // 2)) if tensor.sparse else shape
    width = np.dtype(dtype).itemsize
    return View(address, shape, dense_strides(shape, width), dtype, width)


def _parameters(
    kernel: Compiled, evaluate: Evaluator, values: Mapping[str, Any]
) -> Iterator[tuple[int, bytes]]:
    offset = PARAMETERS[kernel.target.has_tmem]
    for parameter in kernel.launch.parameters:
        match value := parameter.value:
            case TensorMap():
                data = bytes(_MAP_BYTES)
            case Integer():
                data = evaluate.integer(parameter.name, value).to_bytes(value.bits // 8, "little")
            case Scalar():
                data = (
                    struct.pack("<i", values.get(value.tensor, 1))
                    if value.type == "s32"
                    else struct.pack("<f", 1)
                )
            case Pointer(value=Address() as tensor):
                data = struct.pack("<Q", evaluate(tensor))
            case _:
                data = bytes(8)
        offset += -offset % min(len(data), _MAP_ALIGNMENT)
        yield offset, data
        offset += len(data)


def _warps(program: Program) -> Iterator[Warps]:
    """A warpgroup's warps go alike. So do all of a role's, in a kernel that has no pipeline."""
    is_flat = not any(isinstance(part, Pipeline) for part in program.parts)
    for role in program.roles:
        count = role.warps if role.is_light or is_flat else WARPGROUP
        for first in range(role.first_warp, role.first_warp + role.warps, count):
            yield Warps(role.name, first, count, role.ping_pong)
