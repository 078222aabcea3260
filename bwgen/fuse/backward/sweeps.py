"""Gives the sums over each tile to as few passes of the backward kernel as can hold them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from bwgen.fuse.backward.operands import Operands
from bwgen.fuse.backward.sums import Sum, sums_in
from bwgen.fuse.backward.sweep import Sweep
from bwgen.fuse.backward.tiles import WIDEST, Term, Tile
from bwgen.fuse.questions import Questions
from bwgen.fuse.scatters import Scatters
from bwgen.fuse.temporaries import tensors_read
from bwgen.lang.nodes import Expr
from bwgen.lang.products import product_of
from bwgen.lang.terms import Equation, Index, free_indices
from bwgen.signature import Call, Size, Tensor

_MOST_KEPT = 2
_FEWEST_ADDED = 2048  # rows
_NARROW = 64  # columns, with which the weights take longer than the products
_MOST_COLUMNS = 2 * WIDEST  # of all the operands along one index, which shared memory holds at once


class Sweeps:
    def __init__(self, scatters: Scatters, questions: Questions) -> None:
        self.temporaries, self.scatters, self.questions = scatters.temporaries, scatters, questions
        self.of: dict[Equation, Sweep] = {}  # the equations that these passes compute
        self._operands = Operands(self.temporaries, questions)

    def rewritten(self, equations: list[Equation]) -> list[Equation]:
        """With reads of what the passes store in place of the sums. What those need may have more."""
        stored, known = self.temporaries.equations, len(self.temporaries.equations)
        equations = self._round(equations)
        while known < len(stored):
            tensor, known = [*stored][known], known + 1
            if self.of.keys().isdisjoint(stored[tensor]):
                stored[tensor] = self._round(stored[tensor])
        return equations

    def _round(self, equations: list[Equation]) -> list[Equation]:
        written = dict.fromkeys(each.tensor for each in equations)
        writes = {tensor: [each for each in equations if each.tensor == tensor] for tensor in written}
        gathered = [each for own in writes.values() for each in self._gathered(own)]
        users, levels = self._sums(gathered)
        values: dict[Equation, dict[Expr, Expr]] = {each: {} for each in gathered}
        finished: dict[Equation, Equation] = {}
        for tile in self._tiles(levels):
            for sweep in self._sweeps(tile):
                for term in sweep.terms:
                    own = users[term.sum]
                    sweep.compute(term, None if own[1:] else own[0], self.scatters.deterministic)
                    for user in own if term in sweep.values else ():
                        values[user][term.sum.node] = sweep.values[term]
                finished |= {x: y for x in sweep.finished for y in sweep.equations if x.tensor == y.tensor}
                self.of |= dict.fromkeys(sweep.equations, sweep)
        for each in (each for each in gathered if values[each]):
            finished[each] = each.with_roots(partial(self.temporaries.graph.replaced, nodes=values[each]))
        for tensor in {each.tensor for each in finished}:
            writes[tensor] = [finished.get(each, each) for each in gathered if each.tensor == tensor]
        return [each for own in writes.values() for each in own] if finished else equations

    def _gathered(self, equations: list[Equation]) -> list[Equation]:
        """A tensor's `+=` as sums over the terms that arrive at each element, if they may be a tile's."""
        if equations[0].adds and any(sums_in(self.temporaries, each) for each in equations):
            return self.scatters.writes(equations[0].tensor, equations, gathers=True)
        return equations

    def _sums(self, equations: list[Equation]) -> tuple[dict[Sum, list[Equation]], dict[Sum, int]]:
        """Which equations have each sum, and how many sums lie before it, each reading the last."""
        known: dict[tuple[object, ...], Sum] = {}
        users: dict[Sum, list[Equation]] = {}
        levels: dict[Sum, int] = {}
        reached: dict[Tensor, int] = {}
        for equation in equations:
            level = max((reached.get(tensor, 0) for tensor in tensors_read([equation])), default=0)
            sums = sums_in(self.temporaries, equation)
            reached[equation.tensor] = max(level + bool(sums), reached.get(equation.tensor, 0))
            for found in (known.setdefault((each.node, *each.scope.items()), each) for each in sums):
                users.setdefault(found, []).append(equation)
                levels.setdefault(found, level)
        return users, levels

    def _tiles(self, levels: dict[Sum, int]) -> list[Tile]:
        tiles: list[tuple[int, Tile]] = []
        for found in sorted(levels, key=lambda each: (-len(each.products), not each.column)):
            is_taken = any(level == levels[found] and tile.takes(found) for level, tile in tiles)
            if not is_taken and found.may_start_tile:
                tile = Tile(self.temporaries, self.questions, found)
                tiles += [(levels[found], tile)] if tile.takes(found) else []
        return [tile for _, tile in tiles if tile.is_worthwhile]

    def _sweeps(self, tile: Tile) -> Iterator[Sweep]:
        """Each loops along the index that most of its sums do."""
        terms = tile.terms

        def merit(index: Index) -> tuple[int, int]:
            along = [term for term in terms if index in term.along]
            return sum(bool(term.operand) for term in along), len(along)

        while terms:
            looped = max(tile.pair, key=merit)
            weighted = [term for term in terms if term.operand]
            own = [term for term in weighted if looped in term.along][:_MOST_KEPT]
            across = [term for term in weighted if looped not in term.along]
            own += across[:1] if across and self._adds(tile, across[0]) else []
            while own[1:] and not self._fits(tile, own):
                own.pop()
            own += [term for term in terms if not term.operand and (looped in term.along or not term.along)]
            terms = [term for term in terms if term not in own]
            yield Sweep(tile, looped, own, self._operands, self.scatters)

    def _adds(self, tile: Tile, term: Term) -> bool:
        """Whether adding a sum across CTAs beats another pass, which makes the products again.

        The additions grow with the columns. Clearing and rounding their total pays only after many of them.
        """
        columns, length = term.sizes[term.column], tile.scope[term.along[0]]
        fewest = _FEWEST_ADDED if tile.is_cheap(term.weights) else 0

        def pays(call: Call) -> bool:
            is_short = call.size(columns) > _NARROW and call.size(length) <= fewest
            return call.size(columns) <= WIDEST // 2 and not is_short

        return not self.scatters.deterministic and self.questions.ask(pays)

    def _fits(self, tile: Tile, terms: list[Term]) -> bool:
        operands = [(term.operand, term.sizes[term.column]) for term in terms if term.operand]
        for total in tile.products.values():
            operands += [
                (side.value, total.size) for p in filter(None, [product_of(total)]) for side in p.sides
            ]
        sizes = [
            [
                size
                for _, size in {
                    (tile.patterns.of(x).pattern, size) for x, size in operands if index in free_indices(x)
                }
            ]
            for index in tile.pair
        ]

        def columns(call: Call, size: Size) -> int:
            return WIDEST if call.size(size) > WIDEST // 2 else WIDEST // 2

        return self.questions.ask(
            lambda call: all(sum(columns(call, size) for size in own) <= _MOST_COLUMNS for own in sizes)
        )
