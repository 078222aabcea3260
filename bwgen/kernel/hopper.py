"""Hopper's placement: the warpgroups that multiply also finish, so the sums stay in registers."""

from __future__ import annotations

from collections.abc import Sequence

from bwgen.ir import ops
from bwgen.ir.values import Condition, Int, Reg, Type, at
from bwgen.isa.formats import F16, I8, I32, Format
from bwgen.isa.mma import K_BYTES
from bwgen.kernel import codec
from bwgen.kernel.context import Kernel
from bwgen.kernel.convert import Converter
from bwgen.kernel.epilogue import Finisher
from bwgen.kernel.load import stage_address
from bwgen.kernel.multiply import Issue, Supply, runs
from bwgen.kernel.shared import byte_offset, unswizzled_offset
from bwgen.kernel.sums import RegisterSums, Seat
from bwgen.kernel.tiles import Tile
from bwgen.kernel.work import each_tile
from bwgen.plan.method import Conversion
from bwgen.plan.operands import Feed, Place
from bwgen.plan.roles import WARPGROUP, Step

_ROWS = 64  # of one wgmma
_A = dict[tuple[int, int], Reg | tuple[Reg, ...]]  # by step and piece


def math(k: Kernel) -> None:
    """With two teams, each multiplies its tile while the other finishes one."""
    b, seat, teams = k.b, Seat(k), k.geometry.teams
    core, finisher = _Wgmma(k, seat), Finisher(k, seat, Step.MATH)
    team = seat.number // WARPGROUP if teams > 1 else 0
    turn = b.variable("turn", 0)
    with each_tile(k, Step.MATH) as tile:
        mine = b.equals(turn, team) if teams > 1 else True
        b.update(turn, "xor.b32", turn, 1)
        with b.when(mine, "own_tile"):
            finisher.prepare(tile)
            finisher.finish(tile, core.multiply(tile, team))
        with b.when(b.negation(mine), "other_tile"):
            for ring in core.supply.rings.values():
                ring.skip(tile.share.end - tile.share.first)
            # A wait that began two laps early would pass on the wrong phase.
            b.emit(ops.SyncThreads(team + 1, 32 * WARPGROUP * teams))
    finisher.close()


def _spelling(format: Format) -> str:
    return {I8: "s8", I32: "s32"}.get(format, format.name)


class _Wgmma:
    def __init__(self, k: Kernel, seat: Seat) -> None:
        self.k, self.b, self.seat, self.method = k, k.b, seat, k.plan.method
        self.a, self.feeds, self.supply = k.plan.operands.a, k.plan.operands.b, Supply(k, Step.MATH)
        self.bands = range(seat.fragment.bands)
        group = seat.warp // WARPGROUP if seat.fragment.warps > WARPGROUP else 0
        self.a_shift = group * (unswizzled_offset(self.a.tile, _ROWS, 0) // 16)

    def multiply(self, tile: Tile, team: Int) -> RegisterSums:
        return (self._promoted if self.k.geometry.run_steps else self._chained)(tile, team)

    def _hand_over(self, team: Int) -> None:
        if self.k.geometry.teams > 1:
            self.b.emit(ops.SyncThreads(2 - team, 64 * WARPGROUP, "arrive"))

    def _chained(self, tile: Tile, team: Int) -> RegisterSums:
        """A stage's MMAs stay in flight while the next are issued, so it is released one step late."""
        b, supply, (issues,) = self.b, self.supply, runs(self.k)
        # Starting from zeros frees each register as soon as the epilogue has read it.
        sums = [[self._accumulator(0) for _ in self.feeds] for _ in self.bands]
        lags = self.a.place is not Place.REGISTERS and all(
            r.pipeline.depth > 1 for r in supply.rings.values()
        )
        held: dict[str, Int] = {name: b.variable(f"{name}_held", 0) for name in supply.rings}
        with tile.steps() as step:
            slots = supply.acquire()
            a = [self._a(tile, step, slots, band, issues) for band in self.bands]
            b.emit(ops.WgmmaFence())
            for issue in issues:
                for band in self.bands:
                    if self.k.plan.operands.joined:
                        joined = [register for registers in sums[band] for register in registers]
                        self._issue(slots, issue, a[band], self.feeds[0], joined, True)
                        continue
                    for feed, registers in zip(self.feeds, sums[band], strict=True):
                        self._issue(slots, issue, a[band], feed, registers, True)
            b.emit(ops.WgmmaCommit())
            b.emit(ops.WgmmaWait(int(lags)))
            with b.when(not lags or step > tile.share.first, "release"):
                supply.release(held if lags else slots)
            for name, variable in held.items():
                assert isinstance(variable, Reg)
                b.assign(variable, slots[name])
        self._hand_over(team)
        if lags:
            b.emit(ops.WgmmaWait(0))
            supply.release(held)
        return RegisterSums(
            self.k, self.seat, [[self._values(each, keep=True) for each in band] for band in sums]
        )

    def _promoted(self, tile: Tile, team: Int) -> RegisterSums:
        """While one warpgroup adds a run to its totals, the tensor cores serve the other."""
        k, b = self.k, self.b
        totals, partial = RegisterSums.zeros(k, self.seat), self._accumulator()
        stage = [(issues, band) for issues in runs(k) for band in self.bands]
        with tile.steps() as step:
            slots = self.supply.acquire()
            for issues, band in stage:
                a = self._a(tile, step, slots, band, issues)
                depth = step * k.geometry.k + issues[0].step * self.method.k
                for number, feed in enumerate(self.feeds):
                    factors = totals.factors(tile, depth, band, number, 0, self.seat.fragment.span)
                    b.emit(ops.WgmmaFence())
                    for issue in issues:
                        self._issue(slots, issue, a, feed, partial, False)
                    b.emit(ops.WgmmaCommit())
                    b.emit(ops.WgmmaWait(0))
                    if (issues, band) == stage[-1] and feed is self.feeds[-1]:
                        self.supply.release(slots)
                    totals.promote(band, number, 0, self._values(partial), factors)
        self._hand_over(team)
        return totals

    def _accumulator(self, initial: int | None = None) -> list[Reg]:
        count = self.seat.fragment.part_sums // (2 if self.method.sums is F16 else 1)
        type = Type.I32 if self.method.sums in (I32, F16) else Type.F32
        return [self.b.variable("sum", initial, type) for _ in range(count)]

    def _values(self, registers: list[Reg], keep: bool = False) -> list[Reg]:
        if self.method.sums is not F16:
            return registers
        values = [
            codec.decode(self.b, F16, self.b.held(pair), shift) for pair in registers for shift in (0, 16)
        ]
        return [self.b.variable("wide_sum", value) for value in values] if keep else values

    def _a(self, tile: Tile, step: Int, slots: dict[str, Int], band: int, issues: list[Issue]) -> _A:
        """The A operand of each instruction of a run."""
        k, seat, top = self.k, self.seat, band * self.seat.fragment.band_rows
        wanted = dict.fromkeys((issue.step, issue.a_piece) for issue in issues)
        if self.a.place is not Place.REGISTERS:
            return {
                (s, piece): self.supply.descriptor(slots, self.a, piece, s, top, self.a_shift)
                for s, piece in wanted
            }
        stage, row = stage_address(k, slots["operands"]), seat.warp * 16 + top
        fragments: _A = {}
        for converter in Converter(k, self.a, tile, step, stage, self.method.k // 2).cases():
            for s in dict.fromkeys(s for s, _ in wanted):
                for n, words in enumerate(self._fragments(converter, stage, row, s)):
                    fragments[s, n] = converter.joined((s, n), words)
        return fragments

    def _fragments(self, converter: Converter, stage: Reg, row: Int, step: int) -> list[tuple[Reg, ...]]:
        """For each piece, the four registers that hold 32 bytes of each of a warp's 16 rows."""
        lane, tile = self.k.lane, self.a.tile
        if self.a.conversion is Conversion.KEEP and not tile.transposed:
            words = self.b.registers(4, Type.I32)
            offset = byte_offset(tile, row + lane % 16, (lane & 16) + step * K_BYTES)
            self.b.emit(ops.LoadMatrices(words, at(stage + self.a.stream.offset + offset), False))
            return [words]
        count, depth = 32 // tile.bits, K_BYTES * 8 // tile.bits
        row, column = row + self.seat.lane_row, lane % 4 * count + step * depth
        corners = [
            converter.words(row + down, column + right, count) for right in (0, depth // 2) for down in (0, 8)
        ]
        return [tuple(words[0] for words in piece) for piece in zip(*corners, strict=True)]

    def _issue(
        self,
        slots: dict[str, Int],
        issue: Issue,
        a: _A,
        feed: Feed,
        sums: Sequence[Reg],
        continues: Condition,
    ) -> None:
        method, operand = self.method, a[issue.step, issue.a_piece]
        n = len(sums) * (4 if method.sums is F16 else 2)
        immediates: tuple[int, ...] = () if method.sums is I32 else (1, 1)
        if method.kind.slot_bits == 16:
            from_shared = (self.a, feed) if isinstance(operand, Reg) else (feed,)
            immediates += tuple(int(each.tile.transposed) for each in from_shared)
        self.b.emit(
            ops.Wgmma(
                tuple(sums),
                f"m{_ROWS}n{n}k{method.k}",
                (_spelling(method.sums), _spelling(method.a.format), _spelling(method.b.format)),
                operand,
                self.supply.descriptor(slots, feed, issue.b_piece, issue.step),
                continues if issue.opens else True,
                immediates,
            )
        )
