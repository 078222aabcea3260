"""Narrow weights from shared memory into registers, as the tensor cores take them.

An SM issues under five instructions for each 4-bit weight that memory brings it. So two weights at a time
become a pair of 16-bit floats, and stay one wherever that rounds as arithmetic in f32 would.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from bwgen.ir.values import Int, Reg, Type, Value
from bwgen.isa.formats import BF16, E2M1, E4M3, E5M2, E8M0, F16, I8, U4, U8, Format
from bwgen.tile import codec
from bwgen.tile.cluster import Side
from bwgen.tile.layouts import Layout, Mode
from bwgen.tile.origin import misuse
from bwgen.tile.registers import RegisterTile, wrong_layout
from bwgen.tile.shared import SharedTile
from bwgen.tile.tensors import GlobalTensor
from bwgen.tile.trace import trace

_E2M1_VALUES = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_GAIN = 64.0  # bf16's subnormals count in 2 ** -133, and its largest power of two is 2 ** 127
_AND_XOR = 0x6A  # lop3's table for (a & b) ^ c
_BYTES = 0x0101_0101


class _Element(NamedTuple):
    format: Format
    word: Reg
    shift: int

    @property
    def value(self) -> Reg:
        is_plain = self.format.bits == 32
        return self.word if is_plain else codec.decode(trace().b, self.format, self.word, self.shift)

    @property
    def half(self) -> int:
        return self.shift // self.format.bits % 2 if self.format.bits >= 8 else 0

    def under(self, upper: int) -> Reg:
        """Its byte and its neighbour's, each under that one."""
        return _prmt(self.word, upper, 0x4140 + self.shift // 16 * 0x0202)

    def with_neighbour(self, format: Format, keeps_nan: bool = True) -> Reg:
        """As a pair in a format that holds them, of which it is that `half`. NaN may become an infinity."""
        first = self._replace(shift=self.shift - self.half * self.format.bits)
        if self.format is format:
            return self.word
        if self.format is E8M0:
            both = _packed("max", BF16, self.under(0) << 7, 2.0**-127)
            return _packed("fma", BF16, both, 0.0, both) if keeps_nan else both
        second = first._replace(shift=first.shift + 8) if self.format.bits == 8 else first
        return _pair(format, *(codec.to_float(trace().b, each.value) for each in (first, second)))

    def spread(self, both: Reg) -> Reg:
        """Its half, twice. A factor is prepared with its neighbour, and ptxas picks a half at no cost."""
        b = trace().b
        half = b.halves(both)[self.half]
        return b.compute("mov.b32", Type.I32, (half, half))


class _Codes(NamedTuple):
    """Some adjacent weights, from `byte` of these two words on. A `lane` adds its own number of bytes."""

    low: Reg
    high: Reg
    byte: int
    lane: int

    def picked(self, selector: int) -> Reg:
        """By a selector of `prmt` that counts from the first of their bytes."""
        return _prmt(self.low, self.high, self.selector(selector + self.byte * 0x1111))

    def selector(self, constant: int) -> Int:
        t, unit = trace(), self.lane * 0x1111
        return t.for_role(("selector", unit, constant), lambda: t.b.scaled(t.lane % 4, unit) + constant)


@dataclass(frozen=True)
class _Factor:
    """A tile with a column for each `span` of the weights'."""

    format: Format
    span: int
    elements: list[_Element]  # for each of the weights' cells

    @staticmethod
    def of(tile: RegisterTile, layout: Layout) -> _Factor:
        span, each = max(layout.shape[1] // tile.shape[1], 1), tile.per_register
        if tile.layout != layout.coarsened(span):
            raise wrong_layout(tile.layout, layout.coarsened(span))
        own = {
            cell: _Element(tile.format, tile.registers[n // each], n % each * tile.pitch)
            for n, cell in enumerate(tile.layout.cells)
        }
        return _Factor(tile.format, span, [own[row, column // span] for row, column in layout.cells])

    def part(self, cells: Sequence[int]) -> _Factor:
        return replace(self, elements=[self.elements[cell] for cell in cells])


def widened_parts(
    source: SharedTile,
    layout: Layout,
    format: Format,
    columns: int,
    *,
    table: GlobalTensor | None = None,
    zero: RegisterTile | float = 0,
    scale: RegisterTile | None = None,
    offset: RegisterTile | None = None,
    subtracts: bool = False,
    where: RegisterTile | None = None,
) -> Iterator[RegisterTile]:
    """`(weight - zero) * scale + offset`, rounded once to a format. A u4 may choose its weight in a `table`.

    Each factor has the layout `layout.coarsened(span)`. The scale and the offset are 0 unless `where` holds.
    With `subtracts`, the offset is subtracted.

    It yields so many of each warp's `columns` at a time, and loads a part while the last is widened: ptxas
    lifts no load above a `wgmma.fence`, so a warp would otherwise wait for every part.
    """
    if table and (source.format is not U4 or len(table.shape) != 1):
        raise misuse("format", "a table has one axis, and u4 elements index it")
    zeros = zero if isinstance(zero, int | float) else _Factor.of(zero, layout)
    factors = (None if each is None else _Factor.of(each, layout) for each in (scale, offset, where))
    whole = _Weights(source, layout, zeros, subtracts, *factors)
    width = layout.of_warp.shape[1]
    parts = (
        [whole.part(first, first + columns) for first in range(0, width, columns)]
        if columns < width
        else [whole]
    )
    for number, part in enumerate(parts):
        for each in parts[number : number + 2]:
            each.loaded  # noqa: B018
        yield part.to(format, table)


@dataclass(frozen=True)
class _Weights:
    source: SharedTile
    layout: Layout
    zero: _Factor | float
    subtracts: bool
    scale: _Factor | None
    offset: _Factor | None
    where: _Factor | None

    @property
    def is_bare(self) -> bool:
        """A u4 less 8 counts, since it is an i4 with its top bit flipped."""
        is_centred = self.source.format is U4 and self.zero == 8
        return not (self.scale or self.offset) and (is_centred or not self.zero)

    def part(self, first: int, stop: int) -> _Weights:
        own, cells = self.layout.of_warp.sliced(Side.COLUMNS, first, stop)
        layout = replace(own, warps=self.layout.warps)
        zero = self.zero.part(cells) if isinstance(self.zero, _Factor) else self.zero
        factors = (each and each.part(cells) for each in (self.scale, self.offset, self.where))
        return _Weights(
            self.source[:, first : first + layout.shape[1]], layout, zero, self.subtracts, *factors
        )

    def to(self, format: Format, table: GlobalTensor | None) -> RegisterTile:
        if format in (E4M3, I8) and self.is_bare and not table and (words := self.in_bytes(format)):
            return RegisterTile(self.layout, format, words)
        if not table and self.suits_pairs(format) and (words := self.in_pairs(format)):
            return RegisterTile(self.layout, format, words)
        return RegisterTile.of(self.layout, self.one_by_one(table)).to(format)

    @cached_property
    def loaded(self) -> RegisterTile | None:
        """The words that hold its cells, unless those are apart in memory.

        A fragment has a quarter of each few bytes of a row, so its four lanes all load all of them.
        """
        shared, layout = self.source.layout, self.layout
        if shared.transposed or shared.bits != shared.format.bits or layout.adjacent(Side.COLUMNS, 2) < 2:
            return None
        if layout.fragment_vector and not any(mode.across for mode in layout.warps):
            rows = dict.fromkeys(row for row, _ in layout.cells)
            cells = tuple((row, column) for row in rows for column in range(layout.shape[1]))
            layout = replace(layout, cells=cells, lanes=(Mode(4, 0, 0), *layout.lanes[1:]))
        self.source.prepare(layout)
        return self.source.load(layout)

    def codes(self, count: int) -> list[_Codes]:
        """For each `count` cells, if those are adjacent in memory. Empty otherwise."""
        loaded, layout, bits = self.loaded, self.layout, self.source.format.bits
        if loaded is None or layout.adjacent(Side.COLUMNS, count) < count:
            return []
        lane = layout.fragment_vector * bits // 8 if loaded.layout != layout else 0
        if lane and layout.fragment_vector != count:
            return []
        words, numbers = loaded.registers, {cell: n for n, cell in enumerate(loaded.layout.cells)}
        places = (divmod(numbers[cell], loaded.per_register) for cell in layout.cells[::count])
        return [
            _Codes(words[word], words[word + (lane > 1)], place * bits // 8, lane) for word, place in places
        ]

    def in_bytes(self, format: Format) -> list[Reg]:
        """Four 4-bit codes at a time. They choose their floats in a table."""
        stored = self.source.format
        if stored.bits != 4 or (stored.is_float and not format.is_float):
            return []
        fours, flip = [codes.picked(0x10) for codes in self.codes(4)], 8 * stored.signed
        centre = 8 if self.zero else flip
        if format.is_float:
            values = _E2M1_VALUES if stored.is_float else [(code ^ flip) - centre for code in range(16)]
            return [_looked_up([*map(_e4m3_code, values)], four) for four in fours]
        words = [_flipped(_prmt(four, four >> 4, 0x5140), 15 * _BYTES, flip * _BYTES) for four in fours]
        # Counting from 128, no byte borrows from the next.
        return [word + (128 - centre) * _BYTES ^ 128 * _BYTES for word in words] if centre else words

    def _takes_zero(self, format: Format) -> bool:
        """Whether subtracting it from a pair is exact. bf16 holds the integers up to 256."""
        stored, zero = self.source.format, self.zero
        if stored.is_float or not zero:
            return not zero
        if isinstance(zero, _Factor) and (zero.format.is_float or zero.format.bits > 8 or zero.span % 2):
            return False
        codes, zeros = _ends(stored), _ends(zero.format) if isinstance(zero, _Factor) else (zero, zero)
        return all(
            z % 1 == 0 and abs(q - z) <= (256 if format is BF16 else 512) for q in codes for z in zeros
        )

    def suits_pairs(self, format: Format) -> bool:
        stored, scale, offset = self.source.format, self.scale, self.offset
        splits = scale and scale.format is F16 and stored.bits == 4 and not offset
        return (
            (format is F16 or (format is BF16 and stored not in (E4M3, E5M2)))
            and self._takes_zero(format)
            and all(factor.span % 2 == 0 for factor in (scale, offset, self.where) if factor)
            and all(_holds(format, factor.format) for factor in (None if splits else scale, offset) if factor)
        )

    def _pairs(self, format: Format, centred: bool) -> tuple[list[Reg], float, float]:
        """Words that hold `(weight + bias) / gain` exactly, that bias and that gain."""
        b, stored = trace().b, self.source.format
        if stored not in (E2M1, E4M3, E5M2) and stored.is_float:
            return [], 0, 1
        codes = self.codes(2)
        if stored is E2M1 and b.target.has_tmem and not any(each.lane for each in codes):
            exact = [b.compute("cvt.rn.f16x2.e2m1x2", Type.I32, b.bytes_of(x.low)[x.byte]) for x in codes]
            if format is F16:
                return exact, 0, 1
            # 3.125 in f16 has the bits of 48 in bf16, whose last place is 2 ** 7 times as large.
            return [_packed("fma", F16, pair, 2.0**-7, 3.125) for pair in exact], 48, 1
        if stored is E2M1:
            return [*_e2m1_pairs(codes, format)], 48 if format is BF16 else 272, 1
        if stored.is_float:
            halves = (b.halves(each.picked(0x10))[0] for each in codes)
            return [b.compute(f"cvt.rn.f16x2.{stored}x2", Type.I32, half) for half in halves], 0, 1
        zero = self.zero if centred else 0
        zeros: Sequence[_Element | float] = (
            zero.elements[::2] if isinstance(zero, _Factor) else [zero] * len(codes)
        )
        pairs = [_integer_pair(each, stored, format, zero) for each, zero in zip(codes, zeros, strict=False)]
        return pairs, 0, _GAIN if format is BF16 else 1

    def in_pairs(self, format: Format) -> list[Reg]:
        pairs, bias, gain = self._pairs(format, centred=True)
        return [self._scaled(format, pair, 2 * number, bias, gain) for number, pair in enumerate(pairs)]

    def _scaled(self, format: Format, pair: Reg, cell: int, bias: float, gain: float) -> Reg:
        def do(name: str, *operands: Reg | float) -> Reg:
            return _packed(name, format, *operands)

        def spread(both: Reg, element: _Element) -> Reg:
            return self._masked(element.spread(both), cell)

        own = self.scale.elements[cell] if self.scale else None
        if bias and own and format is BF16 and own.format in (E8M0, E4M3) and not self.offset:
            # Such a scale has so few bits that its product with the bias is exact.
            both = own.with_neighbour(format, keeps_nan=False)
            return do("fma", pair, spread(both, own), spread(do("mul", both, -bias), own))
        pair = do("add", pair, -bias) if bias else pair
        if own and not _holds(format, own.format):
            high, low = (self._masked(part, cell) for part in _split(own.value * gain))
            return do("fma", pair, high, do("mul", pair, low))
        scale: Reg | float = gain
        if own:
            both = own.with_neighbour(format)
            scale = spread(do("mul", both, gain) if gain != 1 else both, own)
        if self.offset:
            offset = self.offset.elements[cell]
            both = offset.with_neighbour(format)
            return do("fma", pair, scale, spread(do("mul", both, -1) if self.subtracts else both, offset))
        return do("mul", pair, scale) if own or gain != 1 else pair

    def _masked(self, factor: Reg, cell: int) -> Reg:
        b = trace().b
        return b.held(b.select(self.where.elements[cell].word, factor, 0)) if self.where else factor

    def one_by_one(self, table: GlobalTensor | None) -> list[Reg]:
        b, centred = trace().b, not table and self._takes_zero(F16)
        pairs, bias, _ = ([], 0, 1) if table else self._pairs(F16, centred)
        pairs = [_packed("add", F16, pair, -bias) if bias else pair for pair in pairs]
        values: Sequence[Reg] = [codec.decode(b, F16, pair, shift) for pair in pairs for shift in (0, 16)]
        if not values:
            values, centred = self._entries(table) if table else self.source.load(self.layout).values, False
        results = []
        for cell, value in enumerate(values):
            value = codec.to_float(b, value)
            if self.zero and not centred:
                zero = self.zero.elements[cell].value if isinstance(self.zero, _Factor) else self.zero
                value = value - (codec.to_float(b, zero) if isinstance(zero, Reg) else zero)
            scale, offset = (
                self._masked(codec.to_float(b, factor.elements[cell].value), cell) if factor else None
                for factor in (self.scale, self.offset)
            )
            if offset is not None:
                results.append(
                    b.fma(value, 1.0 if scale is None else scale, -offset if self.subtracts else offset)
                )
            else:
                results.append(value if scale is None else value * scale)
        return results

    def _entries(self, table: GlobalTensor) -> list[Reg]:
        """Each lane holds one, and a shuffle reads only the low five bits of its lane's number."""
        t = trace()
        if not (self.layout.lanes and (codes := self.codes(2))):
            return [table.read([code]) for code in self.source.load(self.layout).values]
        own = t.for_role(("table", table.name), lambda: table.read([t.lane % 16]))
        return [t.b.shuffle("idx", own, each.picked(0) >> shift) for each in codes for shift in (0, 4)]


def _ends(format: Format) -> tuple[int, int]:
    least = -(1 << format.bits - 1) * format.signed
    return least, least + (1 << format.bits) - 1


def _holds(wide: Format, narrow: Format) -> bool:
    return narrow is wide or (wide is BF16 if narrow is E8M0 else narrow.bits <= 8)


def _prmt(low: Int, high: Int, selector: Int) -> Reg:
    return trace().b.compute("prmt.b32", Type.I32, low, high, selector)


def _pair(format: Format, low: Value, high: Value) -> Reg:
    """Of numbers that the format holds."""
    b = trace().b
    if isinstance(low, Reg) or isinstance(high, Reg):
        return codec.encode(b, format, [b.held(low), b.held(high)])[0]
    halves = (struct.pack("<e", x) if format is F16 else struct.pack("<f", x)[2:] for x in (low, high))
    return b.held(int.from_bytes(b"".join(halves), "little"))


def _packed(name: str, format: Format, *operands: Reg | float) -> Reg:
    words = (x if isinstance(x, Reg) else _pair(format, x, x) for x in operands)
    return trace().b.compute(f"{name}{'.rn' * (name != 'max')}.{format}x2", Type.I32, *words)


def _split(scale: Reg) -> tuple[Reg, Reg]:
    """An f16's upper eight bits and its lower three, which a 4-bit weight multiplies exactly, in bf16."""
    b = trace().b
    high = b.compute("and.b32", Type.F32, scale, 0xFFFF_0000)
    low = b.held(b.select(scale == high, b.held(0.0), scale - high))  # or an infinity would leave NaN
    return _pair(BF16, high, high), _pair(BF16, low, low)


def _integer_pair(codes: _Codes, stored: Format, format: Format, zero: _Element | float) -> Reg:
    """A code stays where it lies in its byte, as the low bits of a float whose last place suits it.

    In f16 that float is 1024, or 64 for an upper nibble. bf16 has only seven such bits, but its subnormals
    and its first binade are evenly spaced together, which makes eight.
    """
    upper = 16 if stored.bits == 4 else 1
    word, centre = _placed(codes, stored, format), _centre(zero, -_ends(stored)[0], upper, format)
    if format is F16:
        return _packed("sub", F16, word, centre)
    return _packed("fma", BF16, word, _pair(BF16, 2.0**127, 2.0**127 / upper), centre)


def _placed(codes: _Codes, stored: Format, format: Format) -> Reg:
    """Two codes in those floats. A signed one has its top bit flipped, which makes it count from 0."""
    flip, full = -_ends(stored)[0], (1 << stored.bits) - 1
    if not codes.lane and stored.bits == 8:
        return _prmt(codes.low ^ flip * _BYTES, 0x64 * (format is F16), 0x4140 + codes.byte * 0x0101)
    if not codes.lane and format is BF16:  # two masks serve a word, and a lower nibble's sign is a 0 byte
        low, high = (_flipped(codes.low, full * _BYTES << n, flip * _BYTES << n) for n in (0, 4))
        return _prmt(low, high, 0x8480 + codes.byte * 0x0101)
    picks, places, floats = (
        (0, 0x10_0001, 0x5400_6400) if stored.bits == 4 else (0x1100, 0x1_0001, 0x6400_6400)
    )
    return _flipped(codes.picked(picks), full * places, flip * places | floats * (format is F16))


def _flipped(word: Reg, mask: int, bits: int) -> Reg:
    return trace().b.compute("lop3.b32", Type.I32, word, mask, bits, _AND_XOR) if bits else word & mask


def _centre(zero: _Element | float, flip: int, upper: int, format: Format) -> Reg:
    """What `_integer_pair` subtracts in f16, and adds in bf16. A u8 is made a float as the codes are."""
    if isinstance(zero, _Element) and zero.format is U8:
        if format is F16:
            return _packed(
                "add", F16, zero.spread(zero.under(0x64)), _pair(F16, flip, 1024 // upper - 1024 + flip)
            )
        return zero.spread(_packed("fma", BF16, zero.under(0), -(2.0**127), -flip / _GAIN))
    value = codec.to_float(trace().b, zero.value) if isinstance(zero, _Element) else zero
    if format is F16:
        return _pair(F16, value + (1024 + flip), value + (1024 // upper + flip))
    centre = (value + flip if flip else value) * (-1 / _GAIN)
    return _pair(BF16, centre, centre)


def _kept(word: int) -> Reg:
    """An instruction has room for one constant. ptxas would make a second anew each time, if it knew it."""
    t = trace()
    return t.for_role(("kept", word), lambda: t.b.shuffle("bfly", t.lane ^ word, 1) ^ t.lane ^ 1)


def _looked_up(entries: Sequence[int], codes: Reg) -> Reg:
    """Four of 16 bytes. `prmt` chooses among eight under 128, and gives 0 if a code's top bit is set.

    Eight that are larger are even, so it chooses among their halves.
    """
    chosen = []
    for first in (0, 8):
        halved = int(max(entries[first : first + 8]) > 127)
        own = int.from_bytes(bytes(entry >> halved for entry in entries[first : first + 8]), "little")
        chosen.append(_prmt(_kept(own & 0xFFFF_FFFF), own >> 32, codes ^ first * 0x1111) << halved)
    return chosen[0] + chosen[1]


def _e2m1_pairs(codes: Sequence[_Codes], format: Format) -> Iterator[Reg]:
    """Each weight's quarters, plus 64, are the low byte of a float whose last place is a quarter."""
    entries, upper = [64 + int(4 * value) for value in _E2M1_VALUES], 0x42 if format is BF16 else 0x5C
    for number in range(0, len(codes), 2):
        first, second = codes[number], codes[min(number + 1, len(codes) - 1)]
        four = _looked_up(
            entries, _prmt(first.low, second.low, first.selector(first.byte | second.byte + 4 << 4))
        )
        yield from (_prmt(four, upper, selector) for selector in (0x4140, 0x4342)[: len(codes) - number])


def _e4m3_code(value: float) -> int:
    size = struct.unpack("<I", struct.pack("<f", abs(value)))[0] - (120 << 23) >> 20 if value else 0
    return 128 * (value < 0) + size
