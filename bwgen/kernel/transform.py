"""Threads rewrite an operand from its stage into shared or tensor memory."""

from __future__ import annotations

from collections.abc import Iterator

from bwgen.ir import ops
from bwgen.ir.values import Int, Reg, at
from bwgen.isa.mma import K_BYTES
from bwgen.kernel.context import Kernel
from bwgen.kernel.convert import Converter
from bwgen.kernel.load import stage_address
from bwgen.kernel.ring import Ring
from bwgen.kernel.shared import byte_offset
from bwgen.kernel.work import each_tile
from bwgen.plan.operands import Place
from bwgen.plan.roles import Step

_THREADS = 128
_CHUNK = 16  # bytes


def transform(k: Kernel) -> None:
    stages, pieces = Ring.consumer(k, "operands", Step.TRANSFORM), Ring.producer(k, "pieces", Step.TRANSFORM)
    member = k.member(Step.TRANSFORM)
    lanes = k.own_lanes("pieces") if k.plan.operands.piece_columns else None
    with (
        each_tile(k, Step.TRANSFORM) as tile,
        tile.steps() as step,
        stages.next() as stage,
        pieces.next() as slot,
    ):
        for feed in k.plan.operands.transformed:
            k.b.comment(f"{feed.stream.name}, {feed.conversion.value}, goes {feed.place.value.split(',')[0]}")
            for converter in Converter(k, feed, tile, step, stage_address(k, stage), k.geometry.k).cases():
                if lanes is not None and feed.place is Place.TMEM_STORED:
                    _to_tmem(k, converter, member, lanes + slot * k.plan.operands.piece_columns)
                else:
                    _to_shared(k, converter, member, k.region("pieces") + slot * k.plan.operands.piece_bytes)
    pieces.drain()


def _chunks(k: Kernel, member: Reg, lines: int, chunks: int) -> Iterator[tuple[Int, Int]]:
    """Neighbouring threads take a chunk of neighbouring lines, which the swizzle puts in different banks."""
    abreast = _THREADS // lines if _THREADS % lines == 0 else 1
    for first_line in range(0, lines, _THREADS):
        line = member % lines if abreast > 1 else member + first_line
        with k.b.when(abreast > 1 or first_line + _THREADS <= lines or line < lines, "has_line"):
            for first in range(0, chunks, abreast):
                chunk = member // lines + first if abreast > 1 else first
                with k.b.when(first + abreast <= chunks or chunk < chunks, "has_chunk"):
                    yield line, chunk


def _to_shared(k: Kernel, converter: Converter, member: Reg, slot: Reg) -> None:
    tile = converter.feed.tile
    count = _CHUNK * 8 // tile.bits
    for line, chunk in _chunks(k, member, tile.lines, tile.line_bytes // _CHUNK):
        row, column = (chunk * count, line) if tile.transposed else (line, chunk * count)
        pieces = converter.words(row, column, count, down=tile.transposed)
        for offset, words in zip(converter.feed.offsets, pieces, strict=True):
            k.b.store("shared", slot + byte_offset(tile, line, chunk * _CHUNK) + offset, *words)


def _to_tmem(k: Kernel, converter: Converter, member: Reg, slot: Reg) -> None:
    """A thread writes one lane. Row m of A lies in the lanes that hold row m of the sums."""
    geometry, count = k.geometry, K_BYTES * 8 // converter.feed.tile.bits
    sparse_lanes = geometry.rows == 64 and not geometry.folded
    row = member // 32 * 16 + member % 16 if sparse_lanes else member % geometry.rows
    for step in range(geometry.steps):
        for offset, words in zip(
            converter.feed.offsets, converter.words(row, step * count, count), strict=True
        ):
            k.b.emit(ops.StoreTmem(at(slot + offset + step * len(words)), words, f"32x32b.x{len(words)}"))
