"""Instructions by which the lanes of a warp exchange values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from bwgen.sim.decoding import Decoding, family
from bwgen.sim.faults import Fault
from bwgen.sim.machine import BLOCK, Step, Strand
from bwgen.sim.syntax import SINK, Operand, Pair
from bwgen.sim.values import (
    ALL_LANES,
    LANE,
    WORD,
    Array,
    Poisoned,
    Value,
    blend,
    flags_of,
    lanes_of,
    mask_of,
    parts,
    poison,
    signed,
    spread,
)

Collective = Callable[[Strand, list[Value], int], tuple[Value, ...]]  # given the lanes that take part


def _collective(d: Decoding, members: Operand, targets: list[int], compute: Collective) -> Step:
    """Each set of lanes that names one member mask runs the instruction on its own."""
    slot, widths = d.source(members), d.file.widths

    def step(s: Strand, r: list[Value]) -> int | None:
        value = s.defined(r[slot], "a member mask")
        masks = [value] if type(value) is int else sorted(set(value[flags_of(s.active)].tolist()))
        everyone = reduce(operator.or_, masks)
        if s.active & ~everyone:
            raise Fault(
                "illegal", f"lanes {s.active & ~everyone:#010x} run this and are not in its member mask"
            )
        if s.lacks(everyone):
            return BLOCK
        results = [compute(s, r, mask & s.active) for mask in masks]
        for index, target in enumerate(targets):
            r[target] = results[0][index]
            for mask, result in zip(masks[1:], results[1:], strict=True):
                r[target] = blend(mask, result[index], r[target], widths[target])
        return None

    return step


def _value_and_predicate(d: Decoding, operand: Operand) -> list[int]:
    first, second = (operand.first, operand.second) if isinstance(operand, Pair) else (operand, SINK)
    return [d.target(first), d.target(second, "pred")]


@family("activemask")
def _activemask(d: Decoding) -> Step:
    target = d.target(d.take(1)[0], d.type()[0])

    def step(s: Strand, r: list[Value]) -> None:
        r[target] = s.active

    return step


@family("elect.sync")
def _elect(d: Decoding) -> Step:
    destination, members = d.take(2)
    return _collective(
        d, members, _value_and_predicate(d, destination), lambda s, r, mask: (lanes_of(mask)[0], mask & -mask)
    )


def _shuffle_sources(mode: str, b: Value, c: Value) -> tuple[Array, int]:
    """The lane that each lane reads, and the mask of those whose choice was in range."""
    lane, b, c = LANE.astype(np.int64), np.asarray(b & 31, np.int64), np.asarray(c, np.int64)
    segment = c >> 8 & 31
    bound = lane & segment | c & 31 & ~segment
    source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[mode]
    valid = source >= bound if mode == "up" else source <= bound
    return np.where(valid, source, lane), mask_of(valid)


_uniform_shuffle_sources = lru_cache(maxsize=1024)(_shuffle_sources)


@family("shfl.sync")
def _shfl(d: Decoding) -> Step:
    mode = d.pick("up", "down", "bfly", "idx")
    d.pick("b32")
    destination, *operands, members = d.take(5)
    a, b, c = map(d.source, operands)
    origin = f"a lane that does not take part in the shfl at line {d.site.line}"

    def compute(s: Strand, r: list[Value], mask: int) -> tuple[Value, int]:
        choice, clamp = s.defined(r[b], "a lane's index"), s.defined(r[c], "a clamp")
        uniform = type(choice) is int and type(clamp) is int
        source, valid = (_uniform_shuffle_sources if uniform else _shuffle_sources)(mode, choice, clamp)
        one_source = uniform and mode == "idx" and clamp == 31
        moved = [
            v if type(v) is int else v.item(choice & 31) if one_source else v[source] for v in parts(r[a])
        ]
        result = poison(moved[0], moved[1], 32, r[a].origin) if type(r[a]) is Poisoned else moved[0]
        if mask != ALL_LANES and (absent := mask & ~mask_of(flags_of(mask)[source])):
            result = blend(absent, Poisoned(0, WORD, ALL_LANES, origin), result, 32)
        return result, valid

    return _collective(d, members, _value_and_predicate(d, destination), compute)


@family("vote.sync")
def _vote(d: Decoding) -> Step:
    mode, (name, _) = d.pick("all", "any", "uni", "ballot"), d.type()
    destination, predicate, members = d.take(3)
    slot = d.source(predicate, "pred")

    def compute(s: Strand, r: list[Value], mask: int) -> tuple[int]:
        votes = s.defined(r[slot], "a vote") & mask
        if mode == "ballot":
            return (votes,)
        return (ALL_LANES * {"all": votes == mask, "any": votes != 0, "uni": votes in (0, mask)}[mode],)

    return _collective(d, members, [d.target(destination, name)], compute)


@family("match.any.sync")
def _match(d: Decoding) -> Step:
    name, bits = d.type()
    destination, operand, members = d.take(3)
    slot = d.source(operand, name)

    def compute(s: Strand, r: list[Value], mask: int) -> tuple[Array]:
        values = spread(s.defined(r[slot], "match"), bits)
        return (np.array([mask_of(values == value) & mask for value in values], np.uint32),)

    return _collective(d, members, [d.target(destination)], compute)


def _reduce_floats(words: list[int], choose: Any, magnitude: bool, keeps_nan: bool) -> int:
    numbers = [
        word & 0x7FFF_FFFF if magnitude else word for word in words if word & 0x7FFF_FFFF <= 0x7F80_0000
    ]
    if not numbers or (keeps_nan and len(numbers) < len(words)):
        return 0x7FFF_FFFF
    return int(choose(numbers, key=lambda word: ~(word & 0x7FFF_FFFF) if word >> 31 else word))


@family("redux.sync")
def _redux(d: Decoding) -> Step:
    action, name = d.pick("add", "min", "max", "and", "or", "xor"), d.pick("u32", "s32", "b32", "f32")
    magnitude, keeps_nan = d.has("abs"), d.has("NaN")
    destination, operand, members = d.take(3)
    slot = d.source(operand, name)
    combine = {"add": operator.add, "and": operator.and_, "or": operator.or_, "xor": operator.xor}.get(action)
    choose = min if action == "min" else max

    def compute(s: Strand, r: list[Value], mask: int) -> tuple[Value]:
        words = spread(parts(r[slot])[0], 32)[flags_of(mask)].tolist()
        if combine:
            result = reduce(combine, words) & WORD
        elif name == "f32":
            result = _reduce_floats(words, choose, magnitude, keeps_nan)
        else:
            result = choose(words, key=signed if name == "s32" else int)
        spoilt = type(r[slot]) is Poisoned and r[slot].lanes & mask
        return (Poisoned(result, WORD, ALL_LANES, r[slot].origin) if spoilt else result,)

    return _collective(d, members, [d.target(destination, name)], compute)
