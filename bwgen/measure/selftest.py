"""Runs checks on the GPU, each in a process of its own. Only the timing needs torch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bwgen.budget import predict
from bwgen.compiler import Compiled, compile
from bwgen.errors import DeviceError, Error, SpecError
from bwgen.fuse import passes_of, problem_of
from bwgen.fuse.attention import Pairs
from bwgen.fuse.problem import Axis
from bwgen.isa.targets import Target
from bwgen.jit import Kernel, build
from bwgen.lang import Spec, load
from bwgen.measure.card import Card, usable_torch
from bwgen.measure.checks import Check
from bwgen.measure.children import Failure, in_children
from bwgen.measure.guards import compiled_for_guards, guarded_call
from bwgen.measure.sampling import judge_sample
from bwgen.measure.timing import Effort
from bwgen.reference.judge import judge
from bwgen.signature import Call, Size

if TYPE_CHECKING:
    from bwgen.measure.subject import Figures, Subject

LARGE = {Axis.M: 4040, Axis.N: 3080}  # more tiles than SMs, so that rings wrap and schedulers hand out work
TIMED = dict.fromkeys((Axis.M, Axis.N, Axis.K), 4096)
_FEW_QUERIES = 32
_EFFORT = Effort(rounds=20, turn_seconds=0.002, warm_seconds=0.1)
# The ISA leaves the last bits of these open, or the order in which their sums meet.
_UNREPEATABLE = re.compile(r"\.approx\b|\bdiv\.full\b|\b(?:red|atom|cp\.reduce)\.\S*add\S*\.b?f\d\d")
_card = cache(Card)


@dataclass(frozen=True)
class Row:
    check: Check
    status: str  # ok, skipped, wrong, bits (right, but not as simulated), error, crash or hang
    text: str
    schedule: Mapping[str, Any] = field(default_factory=dict)
    detail: str = ""
    figures: Figures | None = None
    prediction: str = ""  # beside the measured time

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "skipped")


def run_checks(checks: Sequence[Check], target: Target, seconds: float, at_once: int) -> Iterator[Row]:
    for check, row in in_children(partial(run_check, target), checks, seconds, at_once=at_once):
        yield Row(check, row.kind, row.text, detail=row.detail) if isinstance(row, Failure) else row


def run_check(target: Target, check: Check) -> Row:
    spec = load(check.spec)
    try:
        compile(spec, target.name, dims=check.dims)
    except SpecError as error:
        if error.code != "target-lacks":
            raise
        return Row(check, "skipped", error.message)
    kernel = build(spec, target.name, "gpu", check.schedule, check.dims)
    inputs = kernel.example_inputs()
    outputs, stray = guarded_call(kernel, inputs)
    compiled = compiled_for_guards(kernel, inputs)
    row = partial(Row, check, schedule=compiled.plan.schedule.keys())
    if stray or not (verdict := judge(spec, kernel.dims, inputs, outputs, sum_bits=compiled.sum_bits)):
        return row("wrong", f"at {kernel.dims}, {stray or verdict}")
    dims = kernel.dims | dims_at(spec, LARGE)
    many = kernel.example_inputs(1, **dims)
    results, stray = guarded_call(kernel, many)
    large = compiled_for_guards(kernel, many)
    if stray or not (verdict := judge_sample(large, dims, many, results)):
        text = stray or f"of those judged, {verdict}"
        return row("wrong", f"at {dims}, {text}", schedule=large.plan.schedule.keys())
    return row(*_against_simulator(kernel, compiled, inputs, outputs))


def dims_at(spec: Spec, sizes: Mapping[Axis, int]) -> dict[str, int]:
    """For the main product, or without one, for the first and the last axis of the largest result."""
    call = Call(spec.dims, 1)
    products = [each for each in passes_of(spec, call).passes if not each.rows]
    main = max(products, key=lambda each: each.work(call), default=None)
    if main and main.attention:
        axes, sizes = _attention_axes(main.attention, call, sizes)
    elif main:
        axes = problem_of(main.spec).sizes
    else:
        shape = max((tensor.shape for tensor in spec.tensors if tensor.role != "in"), key=len)
        axes = dict(zip((Axis.M, Axis.N), shape[:1] + shape[-1:], strict=False))
    return {
        dim: size for axis, size in sizes.items() if axis in axes and isinstance(dim := axes[axis].dim, str)
    }


def _attention_axes(
    problem: Pairs, call: Call, sizes: Mapping[Axis, int]
) -> tuple[dict[Axis, Size], Mapping[Axis, int]]:
    """M is for the queries and N for the keys. Where the queries are few, as at decode, the batch grows."""
    axes = {Axis.M: problem.sizes[Axis.M], Axis.N: problem.sizes[Axis.K]}
    batches = [problem.sizes[axis] for axis in problem.batch_axes if axis is not problem.parts]
    if batches and call.size(axes[Axis.M]) <= _FEW_QUERIES:
        return axes | {Axis.M: batches[0]}, {**sizes, Axis.M: sizes[Axis.M] // _FEW_QUERIES}
    return axes, sizes


def _against_simulator(
    kernel: Kernel, compiled: Compiled, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
) -> tuple[str, str]:
    """Neither may change a byte but the outputs' own, so with those equal, all of their memory is."""
    if found := _UNREPEATABLE.search(compiled.ptx):
        return "ok", f"right; bits not compared, because of `{found[0].lstrip('.')}`"
    keys, sms = compiled.schedule, kernel.call_for(**inputs).sms
    simulated, stray = guarded_call(
        build(kernel.spec, kernel.arch, "sim", keys, kernel.dims, sms=sms), inputs
    )
    if stray:
        return "bits", f"right, but in the simulator {stray}"
    for name, got in outputs.items():
        bits = f"u{got.itemsize}"
        if len(places := np.argwhere(got.view(bits) != simulated[name].view(bits))):
            at = tuple(places[0].tolist())
            first = (
                f"{name}{list(at)} is {float(got[at])!r}, and {float(simulated[name][at])!r} in the simulator"
            )
            return "bits", f"right, but {len(places):,} of {got.size:,} elements differ: {first}"
    return "ok", "right, with the simulator's bits"


def why_not_timed() -> str:
    try:
        usable_torch()
    except DeviceError as error:
        return error.message
    return ""


def run_timings(rows: Sequence[Row], target: Target, seconds: float) -> Iterator[Row]:
    """The rows that are right, with their figures. One process has the GPU to itself."""
    right = [row for row in rows if row.status in ("ok", "bits")]
    groups = [[row for row in right if row.check.spec == spec] for spec in {r.check.spec: 0 for r in right}]
    for group, timed in in_children(partial(time_rows, target), groups, seconds, reuse=True):
        yield from [_untimed(row, timed) for row in group] if isinstance(timed, Failure) else timed


def _untimed(row: Row, failure: Failure) -> Row:
    return replace(row, status=failure.kind, text=f"while timing: {failure.text}", detail=failure.detail)


def time_rows(target: Target, rows: Sequence[Row]) -> list[Row]:
    """Rows of one spec, in the same rounds."""
    from bwgen.measure.subject import Subject, WrongResult

    spec = load(rows[0].check.spec)
    subject = Subject(_card(target), spec, dims_at(spec, TIMED))
    kernels = [subject.build(row.check.schedule) for row in rows]
    subject.assemble(kernels)
    right, wrong = [], []
    for row, kernel in zip(rows, kernels, strict=True):
        try:
            subject.check(kernel)
            right.append((row, kernel))
        except WrongResult as error:
            text = f"at {subject.dims}, {error.message}"
            wrong.append(Row(row.check, "wrong", text, subject.schedule_of(kernel)))
    figures = subject.figures([kernel for _, kernel in right], _EFFORT)
    return wrong + [
        replace(row, figures=each, prediction=_prediction(subject, kernel, each.seconds))
        for (row, kernel), each in zip(right, figures, strict=True)
    ]


def _prediction(subject: Subject, kernel: Kernel, seconds: float) -> str:
    compiled, call = kernel.compiled_for(**subject.inputs), kernel.call_for(**subject.inputs)
    try:
        budgets = predict(compiled, call, subject.examples).values()
    except Error as error:
        return f"{seconds * 1e6:,.1f} µs measured, and no prediction: {error.message}"
    predicted, bound = sum(each.seconds for each in budgets), max(budgets, key=lambda b: b.seconds).bound
    return (
        f"{seconds * 1e6:,.1f} µs measured, {predicted * 1e6:,.1f} predicted "
        f"({predicted / seconds - 1:+.0%}; bound: {bound})"
    )
