"""The integer arithmetic of machine code, which decides a warp's branches and addresses.

A value is a number that all lanes share, or an array with one for each. What depends on floating-point data
is unknown: it has no entry in the registers, and reading it raises KeyError.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from bwgen.budget.sass import Instruction

Registers = dict[Any, Any]  # by name; constants by their offset, and spills by ("local", address)
Reader = Callable[[Registers], Any]
Effect = tuple[Sequence[str], Callable[[Registers], Sequence[Any]]]  # the results' names, and their values

WORD = 0xFFFFFFFF
LANES = np.arange(32)
_FIXED = {"RZ": 0, "URZ": 0, "SRZ": 0, "PT": True, "UPT": True, "!PT": False, "!UPT": False}
_REGISTER, _PREDICATE = re.compile(r"U?R(\d+|Z)"), re.compile(r"!?U?P[\dT]")
_RELATIONS = {name.upper(): getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_JOINS = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
_ONLY_READS = {"BAR", "WARPSYNC", "NANOSLEEP", "RET", "BRA", "BRX", "BRXU", "CALL", "EXIT"}


def first_lane(value: Any) -> Any:
    return value[0].item() if type(value) is np.ndarray else value


def choice(condition: Any, yes: Any, no: Any) -> Any:
    return np.where(condition, yes, no) if type(condition) is np.ndarray else yes if condition else no


def neighbours(register: str, count: int) -> list[str]:
    stem = register.rstrip("0123456789")
    return (
        [register] * count
        if stem == register
        else [f"{stem}{int(register[len(stem) :]) + n}" for n in range(count)]
    )


def words_of(instruction: Instruction) -> int:
    return next((int(each) // 32 for each in instruction.modifiers if each in ("64", "128", "256")), 1)


@cache
def reader(operand: str) -> Reader:
    """A negation is not reduced to 32 bits, so that a sum's carry is the hardware's."""
    if operand in _FIXED or re.fullmatch(r"-?0x[0-9a-f]+", operand):
        value = _FIXED[operand] if operand in _FIXED else int(operand, 16) & WORD
        return lambda _: value
    if operand[0] in "-~!":
        inner, mask, plus = reader(operand[1:]), True if operand[0] == "!" else WORD, operand[0] == "-"
        return (lambda r: (inner(r) ^ mask) + 1) if plus else lambda r: inner(r) ^ mask
    if operand.startswith("c[0x0]"):
        place = address(operand)
        return lambda r: r[first_lane(place(r)) & WORD]
    return operator.itemgetter(operand)


@cache
def _wide(operand: str) -> Reader:
    if operand.startswith("c["):
        place = address(operand)
        return lambda r: r[place(r)] + (_signed(r[place(r) + 4]) << 32)
    if operand[0] == "-":
        inner = _wide(operand[1:])
        return lambda r: -inner(r)
    if not _REGISTER.fullmatch(operand):
        return reader(operand)
    low, high = map(reader, neighbours(operand, 2))
    return lambda r: low(r) + (_signed(high(r)) << 32)


@cache
def address(operand: str) -> Reader:
    """What stands in an operand's last brackets."""
    terms = operand[operand.rindex("[") + 1 : operand.rindex("]")].split("+")
    offset = sum(int(term, 16) for term in terms if "0x" in term)
    is_split = any(term.endswith(".U32") for term in terms)  # a 32-bit offset from a uniform base
    parts = [
        (_wide if suffix == "64" or (is_split and not suffix) else reader)(name)
        for name, _, suffix in (term.partition(".") for term in terms if "0x" not in term)
    ]
    return lambda r: sum([part(r) for part in parts], offset)


def _signed(value: Any) -> Any:
    return (value & WORD ^ 1 << 31) - (1 << 31)


def _unsigned(value: Any) -> Any:
    return value & WORD


def _as_float(bits: Any) -> Any:
    return np.asarray(bits & WORD).astype(np.uint32).view(np.float32)


def _plain(array: Any) -> Any:
    return array.astype(np.int64) if array.ndim else int(array)


def float_bits(value: Any) -> Any:
    return _plain(np.asarray(value, np.float32).view(np.uint32))


def _of(function: Callable[..., Any], results: Sequence[str], *sources: str | Reader) -> Effect:
    readers = [reader(each) if isinstance(each, str) else each for each in sources]
    if len(results) > 1:
        return results, lambda r: function(*[read(r) for read in readers])
    return results, lambda r: (function(*[read(r) for read in readers]),)


def effect_of(instruction: Instruction) -> Effect | None:
    """None where its results are unknown."""
    name = instruction.opcode.removeprefix("U")  # the uniform datapath computes alike
    return _EFFECTS[name](instruction) if name in _EFFECTS else None


def results_of(instruction: Instruction) -> list[str]:
    """Enough of them that no later branch rests on a stale value."""
    first, second, *_ = (*instruction.operands, "", "")
    if instruction.opcode in _ONLY_READS:
        return []
    if _PREDICATE.fullmatch(first):
        return [first, second]
    wide = 2 if "WIDE" in instruction.modifiers else words_of(instruction)
    return neighbours(first, wide) if _REGISTER.fullmatch(first) else []


def _move(i: Instruction) -> Effect:
    result, source = [each for each in i.operands if not _PREDICATE.fullmatch(each)][:2]
    if source.startswith("c[0x0]"):
        place, count = address(source), words_of(i)
        return neighbours(result, count), lambda r: [
            r.get(first_lane(place(r)) + 4 * n & WORD, 0) for n in range(count)
        ]
    if "64" in i.modifiers or (i.opcode == "CS2R" and "32" not in i.modifiers):
        return _of(lambda a: (a & WORD, a >> 32 & WORD), neighbours(result, 2), _wide(source))
    return _of(first_lane if result[0] == "U" else _unsigned, [result], source)


def _carries(i: Instruction) -> tuple[list[str], list[str], list[str]]:
    """The predicates that it writes, its numbers, and the predicates that it reads."""
    numbers = [n for n, each in enumerate(i.operands) if n and not _PREDICATE.fullmatch(each)]
    return [*i.operands[1 : numbers[0]]], [i.operands[n] for n in numbers], [*i.operands[numbers[-1] + 1 :]]


def _add(i: Instruction) -> Effect | None:
    carries, terms, incoming = _carries(i)
    if "64" in i.modifiers:
        pair = neighbours(i.operands[0], 2)
        return _of(lambda *each: (sum(each) & WORD, sum(each) >> 32 & WORD), pair, *map(_wide, terms))

    def add(*each: Any) -> tuple[Any, ...]:
        return (total := sum(each)) & WORD, total >> 32 > 0, total >> 32 > 1

    if all(each.endswith("PT") for each in carries):
        return _of(lambda *each: sum(each) & WORD, i.operands[:1], *terms, *incoming)
    return _of(add, [i.operands[0], *carries], *terms, *incoming)


def _multiply(i: Instruction) -> Effect:
    (carries, (a, b, c), incoming), result = _carries(i), i.operands[0]
    if not {"WIDE", "HI"} & {*i.modifiers}:
        return _of(lambda a, b, *c: a * b + sum(c) & WORD, [result], a, b, c, *incoming)
    kind, first = _unsigned if "U32" in i.modifiers else _signed, int("HI" in i.modifiers)

    def multiply(a: Any, b: Any, *c: Any) -> tuple[Any, ...]:
        total = kind(a) * kind(b) + sum(c)
        return (total & WORD, total >> 32 & WORD, False)[first:]

    results = [*neighbours(result, 2 - first), *(carries or ["PT"])]
    return _of(multiply, results, a, b, _wide(c), *incoming)


def _shift_and_add(i: Instruction) -> Effect:
    carries, (a, b, *high, count), incoming = _carries(i)
    shift, is_high = int(count, 16), "HI" in i.modifiers

    def lea(a: Any, b: Any, high: Any, *carry: Any) -> tuple[Any, ...]:
        high = _signed(a) >> 31 if "SX32" in i.modifiers else high
        shifted = high << shift | (a & WORD) >> 32 - shift if is_high else a << shift
        return (total := (shifted & WORD) + b + sum(carry)) & WORD, total >> 32 > 0

    return _of(lea, [i.operands[0], *(carries or ["PT"])], a, b, *(high or ["RZ"]), *incoming)


def _funnel(i: Instruction) -> Effect:
    modifiers = {*i.modifiers}
    most, is_signed = 63 if {"U64", "S64"} & modifiers else 32, bool({"S32", "S64"} & modifiers)

    def shift(low: Any, count: Any, high: Any) -> Any:
        count = count & 31 if "W" in modifiers else choice(count > most, most, count)
        high = _signed(high) if is_signed else high
        if "L" in modifiers:
            return (high << 32 | low) << count >> (32 if "HI" in modifiers else 0) & WORD
        return (high if "HI" in modifiers else high << 32 | low) >> count & WORD

    return _of(shift, i.operands[:1], *i.operands[1:4])


def _by_table(table: int, ones: Any) -> Callable[..., Any]:
    rows = [(row & 4, row & 2, row & 1) for row in range(8) if table >> row & 1]

    def apply(a: Any, b: Any, c: Any) -> Any:
        total = ones ^ ones
        for x, y, z in rows:
            total = total | (a if x else a ^ ones) & (b if y else b ^ ones) & (c if z else c ^ ones)
        return total

    return apply


def _logic(i: Instruction) -> Effect:
    *results, a, b, c, table, _ = i.operands
    apply = _by_table(int(table, 16), WORD)
    if len(results) == 1:
        return _of(apply, results, a, b, c)
    return _of(lambda *each: ((value := apply(*each)) != 0, value), results, a, b, c)


def _compare(i: Instruction) -> Effect:
    relation, join = _RELATIONS[i.modifiers[0]], next(_JOINS[m] for m in i.modifiers if m in _JOINS)
    kind = _unsigned if "U32" in i.modifiers else _signed
    result, _, a, b, other, *low = i.operands
    if {"U64", "S64"} & {*i.modifiers}:
        return _of(lambda a, b, p: join(relation(a, b), p), [result], _wide(a), _wide(b), other)
    if low:  # the high words of a 64-bit comparison
        return _of(
            lambda a, b, p, low: join(choice(a == b, low, relation(kind(a), kind(b))), p),
            [result],
            a,
            b,
            other,
            *low,
        )
    return _of(lambda a, b, p: join(relation(kind(a), kind(b)), p), [result], a, b, other)


def _extreme(i: Instruction) -> Effect:
    _, numbers, (is_least, *_) = _carries(i)
    kind, adds = _unsigned if "U32" in i.modifiers else _signed, "ADD" in i.opcode

    def extreme(is_least: Any, *values: Any) -> Any:
        terms = map(kind, (values[0] + values[1], values[2]) if adds else values)
        best = reduce(lambda a, b: choice((a < b) == is_least, a, b), terms)
        return (choice(best < 0, 0, best) if "RELU" in i.modifiers else best) & WORD

    return _of(extreme, i.operands[:1], is_least, *numbers)


def _permute(a: Any, selector: Any, b: Any) -> Any:
    total, both = 0, b << 32 | a
    for place in range(4):
        byte = both >> (selector >> 4 * place & 7) * 8 & 0xFF
        total = total | choice(selector >> 4 * place & 8 > 0, (byte >> 7) * 0xFF, byte) << 8 * place
    return total


def _shuffle(i: Instruction) -> Effect:
    def shuffle(value: Any, lane: Any) -> tuple[Any, Any]:
        sources = {"IDX": lane & 31, "UP": LANES - lane, "DOWN": LANES + lane, "BFLY": LANES ^ lane}
        source = sources[i.modifiers[0]]
        valid = (source >= 0) & (source < 32)
        return valid, _plain(value[choice(valid, source, LANES)]) if type(value) is np.ndarray else value

    return _of(shuffle, i.operands[:2], *i.operands[2:4])


def _vote(i: Instruction) -> Effect:
    def vote(condition: Any) -> tuple[Any, ...]:
        ballot = int(np.sum(condition * (1 << LANES)))
        return (ballot, ballot == WORD if "ALL" in i.modifiers else ballot > 0)[3 - len(i.operands) :]

    return i.operands[:-1], lambda r: vote(reader(i.operands[-1])(r))


def _bit_length(value: Any) -> Any:
    return _plain(np.asarray(np.frexp(value)[1]))


def _to_predicates(i: Instruction) -> Effect:
    source, _, byte = i.operands[1].partition(".B")
    bits = [n for n in range(7) if int((*i.operands, "0x7f")[2], 16) >> n & 1]
    names = [f"{i.operands[0][:-1]}{n}" for n in bits]
    return names, lambda r: [r[source] >> 8 * int(byte or 0) + n & 1 > 0 for n in bits]


def _from_predicates(i: Instruction) -> Effect:
    result, kind, base, mask = i.operands
    shift = 8 * int(i.modifiers[0][1]) if i.modifiers else 0
    bits = [n for n in range(7) if int(mask, 16) >> n & 1]

    def pack(base: Any, *predicates: Any) -> Any:
        kept = base & ~(int(mask, 16) << shift)
        return kept | sum(each * (1 << shift + n) for each, n in zip(predicates, bits, strict=True))

    return _of(pack, [result], base, *(f"{kind[:-1]}{n}" for n in bits))


def _simple(function: Callable[..., Any]) -> Callable[[Instruction], Effect]:
    return lambda i: _of(function, i.operands[:1], *i.operands[1:])


def _to_float(i: Instruction) -> Effect | None:
    kind = _unsigned if "U32" in i.modifiers else _signed
    return _of(lambda a: float_bits(kind(a)), i.operands[:1], i.operands[1])


def _constant(i: Instruction) -> Effect | None:
    """ptxas moves a number as two halves, where that spares another pipe."""
    result, a, b, *halves = i.operands
    if (a, b, len(halves)) != ("-RZ", "RZ", 2) or "NAN" in "".join(halves) or i.modifiers[:1] == ("BF16_V2",):
        return None
    high, low = np.array([float(each) for each in halves], np.float16).view(np.uint16).tolist()
    return [result], lambda _: (high << 16 | low,)


def _reduce(i: Instruction) -> Effect | None:
    function = {"MIN": np.min, "MAX": np.max}.get(i.modifiers[0] if i.modifiers else "")
    kind = _signed if "S32" in i.modifiers else _unsigned
    return function and _simple(lambda a: int(function(kind(a))) & WORD)(i)


def _reciprocal(i: Instruction) -> Effect | None:
    """The hardware divides integers through floats."""
    return _simple(lambda a: float_bits(1 / _as_float(a)))(i) if i.modifiers == ("RCP",) else None


_EFFECTS: dict[str, Callable[[Instruction], Effect | None]] = {
    **dict.fromkeys(("MOV", "R2UR", "S2R", "S2UR", "CS2R", "LDC", "LDCU"), _move),
    **dict.fromkeys(("IADD3", "IADD", "VIADD"), _add),
    **dict.fromkeys(("VIMNMX", "VIMNMX3", "IMNMX", "VIADDMNMX"), _extreme),
    **dict.fromkeys(("I2F", "I2FP"), _to_float),
    **dict.fromkeys(("P2R", "P2UR"), _from_predicates),
    **dict.fromkeys(("R2P", "R2UP"), _to_predicates),
    "IMAD": _multiply,
    "LEA": _shift_and_add,
    "SHF": _funnel,
    "LOP3": _logic,
    "PLOP3": lambda i: _of(_by_table(int(i.operands[5], 16), True), i.operands[:1], *i.operands[2:5]),
    "ISETP": _compare,
    "SEL": _simple(lambda a, b, condition: choice(condition, a, b)),
    "PRMT": _simple(_permute),
    "IABS": _simple(lambda a: abs(_signed(a))),
    "POPC": _simple(lambda a: _plain(np.bitwise_count(a))),
    "FLO": _simple(lambda a: _bit_length(a) - 1 & WORD),
    "SHFL": _shuffle,
    **dict.fromkeys(("REDUX", "CREDUX"), _reduce),
    "HFMA2": _constant,
    **dict.fromkeys(("VOTE", "VOTEU"), _vote),
    "MUFU": _reciprocal,
    "FMUL": _simple(lambda a, b: float_bits(_as_float(a) * _as_float(b))),
    "F2I": _simple(lambda a: _plain(np.nan_to_num(_as_float(a)).astype(float).clip(-(2**31), WORD)) & WORD),
}
