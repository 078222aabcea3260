"""Atomic updates: atom and red, and the arithmetic that bulk reductions share with them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from bwgen.sim import alu
from bwgen.sim.accesses import locate_lanes, touch
from bwgen.sim.decoding import Decoding, family
from bwgen.sim.faults import Fault
from bwgen.sim.instructions.fences import publish, scope_of, subscribe
from bwgen.sim.instructions.loads import Elements, polled
from bwgen.sim.machine import CtaRegion, Step, Strand
from bwgen.sim.memory import Region
from bwgen.sim.ordering import ATOMIC_STORE
from bwgen.sim.syntax import SINK, type_bits
from bwgen.sim.values import Array, Value, flags_of

REDUCTIONS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")

_OWN: dict[str, Callable[..., Any]] = {
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@cache
def updater(action: str, type_name: str, flushes: bool) -> Callable[..., Array]:
    """A function from old bytes and operand bytes, each [n, size], to new bytes."""
    operation = alu.lookup(
        action, ("ftz", type_name) if flushes and type_name == "f32" else (type_name,), 2, 1
    )
    bits = type_bits(type_name) or 0
    if not 16 <= bits <= 64 or (operation is None and action not in _OWN):
        raise Fault("unsupported", f"an atomic {action} of .{type_name} is not simulated")

    def update(*data: Array) -> Array:
        words = [each.view(f"u{bits // 8}") for each in data]
        new = operation.run(*words)[0] if operation and action not in _OWN else _OWN[action](*words)
        return np.ascontiguousarray(new, words[0].dtype).view(np.uint8)

    return update


def apply(region: Region, offsets: Array, update: Callable[..., Array], operands: list[Array]) -> Array:
    """Update the memory one lane after another, as far as order matters, and give the old bytes."""
    size = operands[0].shape[1]
    rows, memory = offsets // size, region.data.reshape(-1, size)
    undefined = region.undefined
    if isinstance(region, CtaRegion) and undefined is not None and undefined.reshape(-1, size)[rows].any():
        message = f"an atomic update reads {region.describe(int(offsets[0]))} before any write"
        region.cta.gpu.findings.unwritten(Fault("uninitialized", message))
    old = np.empty_like(operands[0])
    distinct = len(set(rows.tolist())) == len(rows)
    for turn in [slice(None)] if distinct else [slice(lane, lane + 1) for lane in range(len(rows))]:
        old[turn] = memory[rows[turn]]
        memory[rows[turn]] = update(old[turn], *(operand[turn] for operand in operands))
    return old


@family("atom", "red")
def _atomic(d: Decoding) -> Step:
    order = d.pick("relaxed", "acquire", "release", "acq_rel", default="relaxed")
    scope, space, action = scope_of(d, "gpu"), d.space(), d.pick(*REDUCTIONS, "exch", "cas")
    d.has("noftz")
    count, returns = 1 + (action == "cas"), d.mnemonic == "atom"
    given = d.take(1 + returns + count + bool(d.prefixed("L2::")))
    address, *operands = given[returns : 1 + returns + count]
    pointer, moved, site, pc = d.address(address, space), Elements.decode(d, operands[0]), d.site, d.index
    sources = [d.sources(operand, moved.name) for operand in operands]
    targets = d.targets(given[0], moved.name) if returns and given[0] != SINK else []
    if moved.count > 1 and space == "shared":
        raise Fault("illegal", "only global memory takes an atomic update of a vector")
    updates = {flushes: updater(action, moved.name, flushes) for flushes in (False, True)}

    def step(s: Strand, r: list[Value]) -> int | None:
        warp, old, changed = s.warp, np.zeros((32, moved.size), np.uint8), False
        data = [moved.to_bytes([s.datum(r[x], "an atomic update") for x in slots])[0] for slots in sources]
        for region, offsets, mask in locate_lanes(s, r, pointer, moved.size, "atomic update", s.active):
            lanes = flags_of(mask)
            if returns:
                subscribe(s, region, offsets.tolist(), scope, order in ("acquire", "acq_rel"))
            touch(warp, region, offsets, moved.size, warp.access(ATOMIC_STORE, site))
            old[lanes] = apply(region, offsets, updates[region.space == "global"], [x[lanes] for x in data])
            changed |= bool((region.data.reshape(-1, moved.size)[offsets // moved.size] != old[lanes]).any())
            publish(s, region, offsets.tolist(), scope, order in ("release", "acq_rel"), True, changed)
        alone = s.active & s.active - 1 == 0
        values = moved.to_registers(old[flags_of(s.active)] if alone else old, moved.bits)
        for target, value in zip(targets, values, strict=False):
            r[target] = value
        return polled(s, pc, region, offsets, old) if returns and not changed else None

    return step
