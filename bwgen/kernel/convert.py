"""Reads elements from a stage, and makes of them what the tensor cores take."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from math import gcd

from bwgen.fuse.problem import Axis
from bwgen.ir.values import Int, Reg, Type, split
from bwgen.isa.formats import BF16, F32
from bwgen.kernel import codec
from bwgen.kernel.context import Kernel
from bwgen.kernel.load import first_row
from bwgen.kernel.shared import element_offset
from bwgen.kernel.tiles import Tile
from bwgen.plan.method import Conversion
from bwgen.plan.operands import Feed, Stream

_Field = tuple[Reg, int]  # a word, and the bit at which an element starts


def read_fields(
    k: Kernel, stream: Stream, stage: Reg, row: Int, column: Int, count: int, down: bool
) -> list[_Field]:
    """`count` elements from (row, column) on: along K, or `down` the rows."""
    tile, place = stream.tile, stage + stream.offset
    type = Type.F32 if stream.read.tensor.format is F32 else Type.I32
    at_once = min(count, 128 // tile.bits) if down == tile.transposed else 1
    fields = []
    for first in range(0, count, at_once):
        offset = element_offset(tile, row + first * down, column + first * (not down))
        words = k.b.load("shared", place + offset, at_once * tile.bits // 8, type=type)
        fields += [(words[bit // 32], bit % 32) for bit in range(0, at_once * tile.bits, tile.bits)]
    return fields


class Converter:
    def __init__(self, k: Kernel, feed: Feed, tile: Tile, step: Int, stage: Reg, spread: int) -> None:
        """Threads' columns differ only within an aligned `spread` of them."""
        self.spread = spread
        self.k, self.b, self.feed, self.tile, self.step, self.stage = k, k.b, feed, tile, step, stage
        self._clears = False
        self._joined: dict[Hashable, tuple[Reg, ...]] = {}

    def cases(self) -> Iterator[Converter]:
        """Zeros past the end of K times an infinite scale are NaN, so that step has code of its own."""
        if not self.feed.scale:
            yield self
            return
        whole = self.step < self.k.size(Axis.K) // self.k.geometry.k
        with self.b.when(whole, "whole_step"):
            yield self
        self._clears = True
        with self.b.when(self.b.negation(whole), "last_step"):
            yield self

    def joined(self, key: Hashable, words: tuple[Reg, ...]) -> tuple[Reg, ...]:
        """Registers that hold the words after whichever case has run."""
        if not self.feed.scale:
            return words
        variables = self._joined.setdefault(key, tuple(self.b.variable("fragment") for _ in words))
        for variable, word in zip(variables, words, strict=True):
            self.b.assign(variable, word)
        return variables

    def words(self, row: Int, column: Int, count: int, down: bool = False) -> list[tuple[Reg, ...]]:
        """For each piece, the words that hold `count` elements from (row, column) on."""
        b, feed = self.b, self.feed
        fields = read_fields(self.k, feed.stream, self.stage, row, column, count, down)
        if feed.conversion is Conversion.KEEP:
            words = list(dict.fromkeys(word for word, _ in fields))
            return [tuple(codec.pack(b, words, feed.tile.bits) if len(words) == count else words)]
        values = [
            codec.to_float(b, codec.decode(b, feed.stream.read.tensor.format, *field)) for field in fields
        ]
        if feed.conversion is Conversion.SPLIT:
            return self._split(values)
        if feed.scale:
            places = [(row + n * down, column + n * (not down)) for n in range(count)]
            values = [value * self._scale(*place, count) for value, place in zip(values, places, strict=True)]
            if self._clears:
                left = self.k.size(Axis.K) - self.step * self.k.geometry.k
                pairs = zip(values, places, strict=True)
                values = [b.held(b.select(depth < left, value, 0.0)) for value, (_, depth) in pairs]
        return [codec.encode(b, feed.format, values)]

    def _split(self, values: list[Reg]) -> list[tuple[Reg, ...]]:
        """Each piece is what the ones before left over. The subtraction is exact."""
        b, gain = self.b, self.k.plan.method.gain
        pieces = [codec.encode(b, BF16, values)]
        while len(pieces) < len(self.feed.offsets):
            values = [
                value - codec.decode(b, BF16, pieces[-1][n // 2], n % 2 * 16)
                for n, value in enumerate(values)
            ]
            if gain:
                values = [value * 2.0**gain for value in values]
            pieces.append(codec.encode(b, BF16, values))
        return pieces

    def _scale(self, row: Int, column: Int, count: int) -> Reg:
        """Columns that must share a scale ask for the same one, so that it is loaded once."""
        k, feed = self.k, self.feed
        assert feed.scale
        base, offset = split(column)
        shared = gcd(feed.block, k.geometry.k)
        if shared % self.spread == 0:
            base = 0
        elif isinstance(base, Reg):
            shared = gcd(shared, count)
        places = {
            feed.stream.side: first_row(k, self.tile, feed.stream) + row,
            Axis.K: self.step * k.geometry.k + base + offset // shared * shared,
        }
        return self.tile.at(places).value(feed.scale)
