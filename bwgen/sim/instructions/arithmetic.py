"""The instructions of `bwgen.sim.alu`, on a strand's registers. Poison passes through them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from bwgen.sim import alu
from bwgen.sim.decoding import Decoding, Formula, elements
from bwgen.sim.faults import Fault
from bwgen.sim.instructions.shortcuts import Function, shortcut
from bwgen.sim.machine import Step, Strand
from bwgen.sim.syntax import Operand, Pair, type_bits
from bwgen.sim.values import (
    ALL_LANES,
    DTYPES,
    Array,
    Poisoned,
    Value,
    blend,
    flags_of,
    mask_of,
    ones,
    origin_of,
    parts,
    poison,
)

Evaluate = Callable[[Sequence[Value]], list[Value]]
Spread = Callable[[Evaluate, Sequence[Value], Sequence[Value]], list[Value]]

_NARROWING = ("shr", "div", "bfe")  # these often turn a thread's index into its warp's

lookup = cache(alu.lookup)


@lru_cache(maxsize=4096)
def _constant(value: int, dtype: Any) -> Array:
    return np.array([value], np.uint64).astype(dtype)


@cache
def _reader(type_name: str, width: int) -> Callable[[Value], Array]:
    dtype = alu.register_dtype(type_name)
    if type_name == "pred":
        return lambda p: flags_of(p) if 0 < p < ALL_LANES else _constant(p, dtype)
    if DTYPES.get(width) == dtype:
        return lambda value: _constant(value, dtype) if type(value) is int else value
    return lambda value: _constant(value & ones(64), dtype) if type(value) is int else value.astype(dtype)


@cache
def _writer(type_name: str, width: int, collapses: bool) -> Callable[[Array], Value]:
    bits = type_bits(type_name) or width
    if type_name == "pred":
        return lambda flags: mask_of(flags) if flags.size > 1 else ALL_LANES * flags.item()
    if bits < width:  # cvt may write a wider register
        narrow, wide = f"{'i' if type_name[0] == 's' else 'u'}{max(bits // 8, 1)}", DTYPES[width]
        return lambda a: a.astype(narrow).astype(wide) if a.size > 1 else a.astype(narrow).astype(wide).item()
    if collapses:
        return lambda a: a.item(0) if a.tobytes()[a.itemsize :] == a.tobytes()[: -a.itemsize] else a
    return lambda a: a if a.size > 1 else a.item()


def _destinations(operand: Operand) -> tuple[Operand, ...]:
    return (operand.first, operand.second) if isinstance(operand, Pair) else elements(operand)


def decode(d: Decoding) -> Step:
    outputs = _destinations(d.operands[0]) if d.operands else ()
    inputs = [element for operand in d.operands[1:] for element in elements(operand)]
    operation = lookup(d.mnemonic, tuple(d.qualifiers), len(inputs), len(outputs))
    if operation is None:
        raise Fault("unsupported", f"`{d.spelling}` with {len(d.operands)} operands is not simulated")
    d.qualifiers, d.only_computes = [], True
    widths, run = d.file.widths, operation.run
    sources = [d.source(x, name) for x, name in zip(inputs, operation.source_types, strict=True)]
    targets = [d.target(x, name) for x, name in zip(outputs, operation.result_types, strict=True)]
    readers = [_reader(name, widths[x]) for x, name in zip(sources, operation.source_types, strict=True)]
    collapses = d.mnemonic in _NARROWING
    writers = [_writer(t, widths[x], collapses) for x, t in zip(targets, operation.result_types, strict=True)]

    def evaluate(values: Sequence[Value]) -> list[Value]:
        results = run(*[read(value) for read, value in zip(readers, values, strict=False)])
        return [write(result) for write, result in zip(writers, results, strict=False)]

    opcode = d.instruction.opcode

    def general(s: Strand, r: list[Value]) -> None:
        values = [r[slot] for slot in sources]
        if Poisoned in map(type, values):
            spread = _poison_rule(opcode, operation)
            results = _with_poison(s, evaluate, spread, values, [widths[slot] for slot in targets])
        else:
            results = evaluate(values)
        for slot, result in zip(targets, results, strict=False):
            r[slot] = result

    types = zip(sources + targets, operation.source_types + operation.result_types, strict=True)
    if len(targets) > 1 or any(widths[slot] != type_bits(name) for slot, name in types):
        return general
    if not collapses and "pred" not in operation.source_types:
        d.formula = Formula(operation, sources, targets)
    step = _direct(run, readers, writers[0], sources, targets[0], general)
    quick = shortcut(opcode)
    return _shortened(*quick, sources, targets[0], step) if quick else step


def _direct(
    run: Function, readers: list[Function], write: Function, sources: list[int], target: int, slow: Step
) -> Step:
    """The general step, unrolled for the one or two sources that most instructions have."""
    if len(sources) > 2:
        return slow
    x, y, read_a, read_b = sources[0], sources[-1], readers[0], readers[-1]

    def unary(s: Strand, r: list[Value]) -> int | None:
        if type(r[x]) is Poisoned:
            return slow(s, r)
        r[target] = write(run(read_a(r[x]))[0])
        return None

    def binary(s: Strand, r: list[Value]) -> int | None:
        a, b = r[x], r[y]
        if type(a) is Poisoned or type(b) is Poisoned:
            return slow(s, r)
        r[target] = write(run(read_a(a), read_b(b))[0])
        return None

    return unary if len(sources) == 1 else binary


def _shortened(function: Function, on_arrays: bool, sources: list[int], target: int, slow: Step) -> Step:
    x, y = sources[0], sources[-1]
    taken = {int, np.ndarray} if on_arrays else {int}

    def binary(s: Strand, r: list[Value]) -> int | None:
        a, b = r[x], r[y]
        if type(a) in taken and type(b) in taken:
            try:
                r[target] = function(a, b)
                return None
            except ArithmeticError:
                pass
        return slow(s, r)

    def other(s: Strand, r: list[Value]) -> int | None:
        values = [r[slot] for slot in sources]
        if not taken.issuperset(map(type, values)):
            return slow(s, r)
        r[target] = function(*values)
        return None

    def unary(s: Strand, r: list[Value]) -> int | None:
        if type(r[x]) not in taken:
            return slow(s, r)
        r[target] = function(r[x])
        return None

    return {1: unary, 2: binary}.get(len(sources), other)


def spoilt(value: Value, cause: Poisoned, width: int) -> Value:
    """The value, wholly undefined in the lanes where the cause is."""
    bare, bits = parts(value)
    return poison(bare, blend(cause.lanes, ones(width), bits, width), width, cause.origin)


def _with_poison(
    s: Strand, evaluate: Evaluate, rule: tuple[int, Spread] | None, values: list[Value], widths: list[int]
) -> list[Value]:
    bare, bits = zip(*map(parts, values), strict=True)
    results = evaluate(bare)
    causes = [(i, v) for i, v in enumerate(values) if type(v) is Poisoned and v.lanes & s.active]
    exact = 0
    if causes and rule:
        exact, origin = rule[0], origin_of(*(cause for _, cause in causes))
        undefined = rule[1](evaluate, bare, bits)
        results = [poison(*each, origin) for each in zip(results, undefined, widths, strict=True)]
    for index, cause in causes:
        if index >= exact:
            results = [spoilt(result, cause, width) for result, width in zip(results, widths, strict=True)]
    return results


def _poison_rule(opcode: tuple[str, ...], operation: alu.Operation) -> tuple[int, Spread] | None:
    """For instructions that move bits about: how many leading sources have their poison followed bit by bit.

    Kernels pack a real element with one past the edge and then store only the first, or mask the second off.
    """
    mnemonic, integers = opcode[0], all(t[0] in "bsu" and t[1].isdigit() for t in opcode[1:])
    full = ones(type_bits(operation.result_types[0]) or 8)
    if mnemonic in ("and", "or"):
        flip = full if mnemonic == "or" else 0
        return 2, lambda _, v, u: [u[0] & u[1] | u[0] & (v[1] ^ flip) | u[1] & (v[0] ^ flip)]
    if mnemonic == "mov" or (mnemonic == "cvt" and integers):
        return 4, lambda evaluate, v, u: evaluate(u)
    if moved := {"shl": 1, "shr": 1, "bfe": 1, "prmt": 2, "bfi": 2, "shf": 2}.get(mnemonic):
        return moved, lambda evaluate, v, u: evaluate([*u[:moved], *v[moved:]])
    if mnemonic == "cvt" and operation.source_types == ("f32", "f32"):
        low = full >> full.bit_length() // 2
        dtype = DTYPES[full.bit_length()]
        return 2, lambda _, v, u: [(np.full(32, u[0] != 0) * (full ^ low) | (u[1] != 0) * low).astype(dtype)]
    return None
