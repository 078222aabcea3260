"""Instructions that copy registers whole, or turn one kind of address into another."""

from __future__ import annotations

from bwgen.sim.decoding import Decoding, Formula, elements, family
from bwgen.sim.faults import Fault
from bwgen.sim.instructions import arithmetic
from bwgen.sim.machine import Step, Strand
from bwgen.sim.memory import RANK_SHIFT, WINDOWS
from bwgen.sim.syntax import Name
from bwgen.sim.values import DTYPES, Poisoned, Value, blend, ones, origin_of, parts, poison

_TIMERS = {Name(name) for name in ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")}


def resized(value: Value, width: int) -> Value:
    """The low bits of a value, or the value extended with zeros."""
    if type(value) is Poisoned:
        return poison(resized(value.value, width), resized(value.bits, width), width, value.origin)
    if type(value) is int:
        return value & ones(width)
    return (value & ones(width) if value.dtype == object else value).astype(DTYPES[width])


@family("mov")
def _mov(d: Decoding) -> Step:
    destination, source = d.take(2)
    if isinstance(destination, tuple) or isinstance(source, tuple):
        return _repack(d)
    name, bits = d.type()
    target = d.target(destination, name)
    if source in _TIMERS:
        return _timer(target, bits)
    slot, d.only_computes = d.source(source, name), True

    def step(s: Strand, r: list[Value]) -> None:
        r[target] = r[slot]

    def resize(s: Strand, r: list[Value]) -> None:
        r[target] = resized(r[slot], width)

    width = d.file.widths[target]
    return step if d.file.widths[slot] == width else resize


def _timer(target: int, bits: int) -> Step:
    """Time is not modelled. A timer only runs forwards, fast enough for a timeout to expire."""

    def step(s: Strand, r: list[Value]) -> None:
        s.warp.gpu.time += 1
        r[target] = 1000 * s.warp.gpu.time & ones(bits)

    return step


def _repack(d: Decoding) -> Step:
    """`mov d, {a, b}` and `mov {a, b}, d`."""
    _, bits = d.type()
    outputs, inputs = map(elements, d.operands)
    if 1 not in (len(outputs), len(inputs)) or len(outputs) * len(inputs) not in (1, 2, 4) or bits < 16:
        raise Fault("illegal", "mov packs or unpacks two or four registers")
    narrow, wide = bits // len(inputs), bits // len(outputs)
    sources = [d.source(element, f"b{narrow}") for element in inputs]
    targets = [d.target(element, f"b{wide}") for element in outputs]
    widths = [{d.file.widths[slot] for slot in slots} for slots in (sources, targets)]
    if min(narrow, wide) < 8 or widths != [{narrow}, {wide}]:
        raise Fault("illegal", f"the parts and the whole of this mov must each make {bits} bits")
    operation = arithmetic.lookup("mov", (f"b{bits}",), len(sources), len(targets))
    d.only_computes, d.formula = True, Formula(operation, sources, targets) if operation else None

    def move(values: list[Value]) -> list[Value]:
        whole = resized(values[0], bits)
        for index, value in enumerate(values[1:], 1):
            whole = whole | resized(value, bits) << index * narrow
        return [resized(whole >> index * wide & ones(wide), wide) for index in range(len(targets))]

    def general(s: Strand, r: list[Value]) -> None:
        values = [r[slot] for slot in sources]
        if Poisoned in map(type, values):
            halves = (move(list(half)) for half in zip(*map(parts, values), strict=True))
            results = [poison(v, u, wide, origin_of(*values)) for v, u in zip(*halves, strict=True)]
        else:
            results = move(values)
        for target, result in zip(targets, results, strict=True):
            r[target] = result

    def join_halves(s: Strand, r: list[Value]) -> None:  # as for every descriptor
        low, high = r[sources[0]], r[sources[1]]
        if type(low) is int and type(high) is int:
            r[targets[0]] = low | high << narrow
        else:
            general(s, r)

    return join_halves if len(sources) == 2 else general


@family("selp")
def _selp(d: Decoding) -> Step:
    name, bits = d.type()
    destination, first, second, condition = d.take(4)
    target, a, b = d.target(destination, name), d.source(first, name), d.source(second, name)
    predicate = d.source(condition, "pred")
    if {d.file.widths[slot] for slot in (target, a, b)} != {bits}:
        raise Fault("illegal", f"the operands of selp must have {bits} bits")
    d.only_computes = True

    def step(s: Strand, r: list[Value]) -> None:
        p = r[predicate]
        if type(p) is int:
            p &= s.active
            r[target] = r[a] if p == s.active else blend(p, r[a], r[b], bits) if p else r[b]
        else:
            r[target] = arithmetic.spoilt(blend(p.value, r[a], r[b], bits), p, bits)

    return step


@family("cvta")
def _cvta(d: Decoding) -> Step:
    inward, space, (name, bits) = d.has("to"), d.space(), d.type()
    destination, source = d.take(2)
    target, slot = d.target(destination, name), d.source(source, name)
    window = WINDOWS.get("shared" if space == "cluster" else space, 0)
    change = (-window if inward else window) & ones(bits)

    def step(s: Strand, r: list[Value]) -> None:
        value = parts(r[slot])[0] + change & ones(bits)
        r[target] = arithmetic.spoilt(value, r[slot], bits) if type(r[slot]) is Poisoned else value

    return step


@family("mapa")
def _mapa(d: Decoding) -> Step:
    d.space()
    name, bits = d.type()
    destination, source, rank = d.take(3)
    target, address, cta = d.target(destination, name), d.source(source, name), d.source(rank)
    keep = ones(bits) ^ 0xFF << RANK_SHIFT

    def step(s: Strand, r: list[Value]) -> None:
        ranks = resized(s.defined(r[cta], "a CTA's rank") & 0xFF, bits)
        r[target] = s.defined(r[address], "an address") & keep | ranks << RANK_SHIFT

    return step


@family("getctarank")
def _getctarank(d: Decoding) -> Step:
    d.space()
    destination, source = d.take(2)
    target, address = d.target(destination), d.source(source, d.type()[0])

    def step(s: Strand, r: list[Value]) -> None:
        r[target] = resized(s.defined(r[address], "an address") >> RANK_SHIFT & 0xFF, 32)

    return step


@family("createpolicy")
def _createpolicy(d: Decoding) -> Step:
    """Caches are not modelled, so any policy will do."""
    d.has("fractional", "range", "cvt", "global", "L2", "b64")
    d.prefixed("L2::")
    target = d.target(d.take(1, 4)[0], "b64")

    def step(s: Strand, r: list[Value]) -> None:
        r[target] = 0

    return step
