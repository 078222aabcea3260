"""Epilogues that look across an aligned block of columns, restated as formulas of each column's own products.

A warp holds whole blocks, as MMA fragments: of each eight columns, four lanes have two neighbours each.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

from bwgen.fuse.contraction import is_contraction
from bwgen.fuse.tables import Table, applied
from bwgen.lang import limits
from bwgen.lang.check import Mathematics
from bwgen.lang.nodes import Apply, Cast, Expr, Number, Read
from bwgen.lang.terms import (
    Equation,
    Graph,
    Group,
    Index,
    Position,
    Reduce,
    free_indices,
    outermost_reductions,
    scaled,
)
from bwgen.signature import Size

FRAGMENT = 8  # columns
BLOCKS = (FRAGMENT, *range(16, 129, 16))  # each is a legal width of a tile

Places = frozenset[int]


@dataclass(frozen=True, eq=False, kw_only=True)
class InBlock(Expr):
    """A value that depends on where `column` lies in its block."""

    column: Expr
    operands: tuple[Expr, ...] = ()

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.column, *self.operands

    def with_children(self, rewrite: Callable[[Expr], Expr]) -> Self:
        return replace(self, column=rewrite(self.column), operands=tuple(map(rewrite, self.operands)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Across(InBlock):
    """The operand, reduced over the aligned `size` columns that hold this one."""

    function: str
    size: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Moved(InBlock):
    """The operand, `shifts[place]` columns further on. The same thread holds that column."""

    shifts: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Periodic(InBlock):
    """An index or a condition that the compiler knows, but for so much for each block and for each lane."""

    table: Table

    @property
    def lane_step(self) -> int:
        return self.table.values[2] - self.table.values[0]


@dataclass(frozen=True, eq=False)
class BlockEquation(Equation):
    """It counts at the first of `every` columns only."""

    every: int = 1


def in_blocks(mathematics: Mathematics) -> Iterator[tuple[int, Mathematics]]:
    """Each width of block that would serve, the best first, and the same mathematics in terms of it."""
    nodes = {node for equation in mathematics.equations for node in equation.walk()}
    if sum(isinstance(node, Reduce) for node in nodes) < 2:
        return
    products = {node for node in nodes if isinstance(node, Reduce) and is_contraction(node)}
    # A wider block is worth it if `n % 128`, say, then takes no instruction.
    divisors = (node.operands[1] for node in nodes if isinstance(node, Apply) and node.function == "%")
    periods = {each.value for each in divisors if isinstance(each, Number) and each.value in BLOCKS}
    for block in sorted(BLOCKS, key=lambda block: any(block % period for period in periods)):
        equations = tuple(_restated(each, block, products) or each for each in mathematics.equations)
        if equations != mathematics.equations:
            yield block, replace(mathematics, equations=equations)


class _Unfit(Exception):
    """A formula reaches outside its block, or into another thread."""


def _restated(equation: Equation, block: int, products: set[Reduce]) -> BlockEquation | None:
    value, indices = equation.value, dict(equation.indices)
    totals = [total for total in outermost_reductions(value) if total not in products]
    sizes = sorted({total.size.times for total in totals if total.size.dim is None})
    # Which index goes along the columns, by how many at a time, and whether the value reduces over them all.
    options = [(index, every, False) for every in (1, *sizes) for index in reversed(indices)]
    if block in sizes:
        options.append((Index("column", -1), block, False))
    if isinstance(value, Reduce) and value in totals:
        options += [(index, 1, True) for index in (value.index, *reversed(indices))]
    for index, every, is_whole in (option for option in options if block % option[1] == 0):
        own = value.size if isinstance(value, Reduce) and value.index == index else Size(None)
        size, graph = scaled(indices.get(index, own), every, 1), Graph()
        columns = _Columns(graph, graph.position(index, equation.span), block, size, products)
        scope = _Scope(columns, frozenset([index]), {index: columns.number_of(every)})
        try:
            restated = value.with_children(scope.rewrite) if is_whole else scope.rewrite(value)
        except _Unfit:
            continue
        is_new = index not in indices and not is_whole
        if any(isinstance(node, Across | Moved) for node in restated.walk()) and (
            not is_new or columns.has_own_axis(restated)
        ):
            first = ((index, columns.affine(1, 0, every)),)
            subscripts = tuple(graph.substitute(each, first) for each in equation.subscripts)
            resized = indices if is_whole else {**indices, index: size}
            return BlockEquation(
                equation.tensor, resized, restated, equation.span, subscripts, equation.adds, every
            )
    return None


@dataclass(frozen=True)
class _Columns:
    graph: Graph
    column: Position
    block: int
    size: Size
    products: set[Reduce]

    @property
    def stride(self) -> int:
        """From one block to the next. Where there is only one, `d < 64` is known too."""
        return 0 if self.size == Size(None, self.block) else self.block

    def number_of(self, width: int) -> Table:
        """`n // width`"""
        return Table(tuple(place // width for place in range(self.block)), self.stride // width)

    def affine(self, times: int, plus: int, over: int) -> Expr:
        value: Expr = self.column
        for function, operand, identity in (("*", times, 1), ("+", plus, 0), ("//", over, 1)):
            if operand != identity:
                number = self.graph.number(operand, value.span)
                value = self.graph.apply(function, value, number, span=value.span)
        return value

    def fitted(self, table: Table, places: Places) -> Expr | None:
        """As a plain multiple or part of the column, if it is one at those places."""
        first, parts = min(places), (over for over in range(2, self.block + 1) if self.block % over == 0)
        multiples = ((times, 1) for times in range(1, limits.PRODUCTS.most + 1))
        for times, over in (*multiples, *((1, over) for over in parts)):
            plus = (table.values[first] - first * times // over) * over
            if table.slope * over == self.stride * times and all(
                table.values[place] == (place * times + plus) // over for place in places
            ):
                return self.affine(times, plus, over)
        return None

    def has_own_axis(self, value: Expr) -> bool:
        """Not as in `w[16 * g + i]`, where each block would be a product of its own, and overlap the next."""
        reads = (node for node in value.walk() if isinstance(node, Read))
        return any(self.column in read.indices for read in reads)


class _Scope:
    """`tables` has the indices that follow the column, and formulas of other `indices` that are steady."""

    def __init__(
        self, columns: _Columns, indices: frozenset[Index], tables: Mapping[Index | Expr, Table]
    ) -> None:
        self.columns, self.graph, self.indices, self.given = columns, columns.graph, indices, tables
        self.everywhere = frozenset(range(columns.block))
        self._tables: dict[Expr, Table | None] = {}
        self._done: dict[tuple[Expr, Places], Expr] = {}

    def varies(self, expr: Expr) -> bool:
        return not self.indices.isdisjoint(free_indices(expr))

    def table(self, expr: Expr) -> Table | None:
        if expr not in self._tables:
            self._tables[expr] = self.given.get(expr) or (None if expr.kind == "f32" else self._table(expr))
        return self._tables[expr]

    def _table(self, expr: Expr) -> Table | None:
        match expr:
            case Position():
                return self.given.get(expr.index)
            case Number():
                return Table((int(expr.value),) * self.columns.block)
            case Cast(operand=operand) if operand.kind == "bool":
                return self.table(operand)
            case Apply(function=function, operands=operands):
                tables = [table for operand in operands if (table := self.table(operand))]
                return applied(function, tables) if len(tables) == len(operands) else None
        return None

    def _known_parts(self, expr: Expr) -> dict[Expr, Table]:
        """Its largest parts that vary along the columns and have tables."""
        found, seen, pending = {}, {expr}, [expr]
        while pending:
            if self.varies(node := pending.pop()):
                if table := self.table(node):
                    found[node] = table
                else:
                    pending += [child for child in dict.fromkeys(node.children) if child not in seen]
                    seen.update(node.children)
        return found

    def rewrite(self, expr: Expr, places: Places | None = None) -> Expr:
        """It need be right only at those places of a block."""
        key = expr, places if places and outermost_reductions(expr) else self.everywhere
        if key not in self._done:
            self._done[key] = self.graph.add(self._rewritten(*key))
        return self._done[key]

    def _rewritten(self, expr: Expr, places: Places) -> Expr:
        if isinstance(expr, Reduce):
            return (
                self._product(expr, places) if expr in self.columns.products else self._across(expr, places)
            )
        if self.varies(expr) and (table := self.table(expr)):
            if expr.kind == "i32" and (plain := self.columns.fitted(table, self.everywhere)):
                return plain
            periodic = Periodic(kind=expr.kind, column=self.columns.column, table=table, span=expr.span)
            steps = {table.values[p + 2] - table.values[p] for p in self.everywhere if p % FRAGMENT < 6}
            if steps == {0 if expr.kind == "bool" else periodic.lane_step}:
                return periodic
        if self.varies(expr) and (isinstance(expr, Position | Group) or expr in self.given):
            raise _Unfit
        if isinstance(expr, Apply) and expr.function == "where" and (table := self.table(expr.operands[0])):
            (condition, yes, no), taken = expr.operands, frozenset(p for p in places if table.values[p])
            if taken == places or not taken:
                return self.rewrite(yes if taken else no, places)
            operands = self.rewrite(condition), self.rewrite(yes, taken), self.rewrite(no, places - taken)
            return replace(expr, operands=operands)
        return expr.with_children(lambda child: self.rewrite(child, places))

    def _across(self, total: Reduce, places: Places) -> Across:
        """Its index becomes the place in the block. What else follows the column must be steady there."""
        size, block = total.size.times, self.columns.block
        if total.size.dim or size not in BLOCKS or block % size or not outermost_reductions(total.body):
            raise _Unfit
        if total.index in self.indices:
            raise _Unfit
        tables: dict[Index | Expr, Table] = {total.index: Table(tuple(p % size for p in range(block)))}
        for part, table in self._known_parts(total.body).items():
            steady = {place // size: table.values[place] for place in places}
            if any(steady[place // size] != table.values[place] for place in places):
                raise _Unfit
            values = (steady.get(place // size, value) for place, value in enumerate(table.values))
            tables[part] = Table(tuple(values), table.slope)
        wanted = {place // size for place in places}
        inside = _Scope(self.columns, self.indices | {total.index}, tables)
        body = inside.rewrite(total.body, frozenset(p for p in range(block) if p // size in wanted))
        return Across(
            kind=total.kind,
            column=self.columns.column,
            operands=(body,),
            function=total.function,
            size=size,
            span=total.span,
        )

    def _product(self, total: Reduce, places: Places) -> Expr:
        """The product of the column that its operand's subscript names, moved here."""
        parts = self._known_parts(total)
        if not parts or any(isinstance(node, Group) and self.varies(node) for node in total.walk()):
            raise _Unfit
        rows = max(parts.values(), key=lambda table: (table.slope, len({table.values[p] for p in places})))
        shifts = self._shifts(rows, places)
        sources, restated = frozenset(place + shifts[place] for place in places), {}
        for part, table in parts.items():
            at = {place + shifts[place]: table.values[place] for place in places}
            there = Table(tuple(at.get(place, 0) for place in range(self.columns.block)), table.slope)
            plain = self.columns.fitted(there, sources) if part.kind == "i32" else None
            if plain is None or any(at[place + shifts[place]] != table.values[place] for place in places):
                raise _Unfit
            restated[part] = plain
        product = self._replaced(total, restated)
        if not any(shifts):
            return product
        column = self.columns.column
        return Moved(kind=total.kind, column=column, operands=(product,), shifts=shifts, span=total.span)

    def _replaced(self, expr: Expr, done: dict[Expr, Expr]) -> Expr:
        if expr not in done:
            done[expr] = self.graph.add(expr.with_children(lambda child: self._replaced(child, done)))
        return done[expr]

    def _shifts(self, rows: Table, places: Places) -> tuple[int, ...]:
        """From each place to the one whose row that is. Rows may be interleaved, or lie far off."""
        block = self.columns.block
        for times in range(1, limits.PRODUCTS.most + 1):
            if rows.slope != times * self.columns.stride or len({rows.values[p] % times for p in places}) > 1:
                continue
            shifts = {place: rows.values[place] // times - place for place in places}
            if len(far := set(shifts.values())) == 1 and abs(far.pop()) >= BLOCKS[-1]:
                return (0,) * block
            by_register = {_register(place): shift for place, shift in shifts.items()}
            if all(
                0 <= place + shift < block
                and by_register[_register(place)] == shift
                and place % FRAGMENT // 2 == (place + shift) % FRAGMENT // 2
                for place, shift in shifts.items()
            ):
                return tuple(by_register.get(_register(place), 0) for place in range(block))
        raise _Unfit


def _register(place: int) -> int:
    """The place that the first of the four lanes holds in the same register."""
    return place // FRAGMENT * FRAGMENT + place % 2
