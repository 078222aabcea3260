"""Equations with no matrix product as one pass of the rows family, and what must be stored ahead of one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bwgen.fuse.questions import Questions, volume
from bwgen.fuse.temporaries import Scope, Temporaries, inside, own_scope, quotient_of
from bwgen.fuse.windows import with_vectors
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.patterns import Instance
from bwgen.lang.terms import (
    Equation,
    Group,
    Index,
    Reduce,
    affine,
    free_indices,
    outermost_reductions,
    scaled,
)
from bwgen.signature import Size, Tensor

_LONG_ROW = 1 << 15  # the most that one CTA reads about as fast as a further kernel starts
_STARVED, _LONG_INNER = 4, 4096  # values for each SM, and terms of each, that leave a warp busy for too long
_MANY = 1 << 21  # terms, that take longer than a further kernel does to start
_LARGEST_BLOCK = 1024
_MOST_ORDERS = 24
_ONE = Size(None)
_NAMES = {"sum": "sums", "max": "maxima", "min": "minima", "logsumexp": "lse", "argmax": "places"}

_Levels = tuple[frozenset[Index], ...]  # for each loop that the kernel has here, the indices that it knows


@dataclass(frozen=True, eq=False)
class Rows:
    """Equations over shared indices, with no `group` in them.

    A reduction that does not depend on the column, or on the index of the reduction round it, is to be
    evaluated once, and before anything in its row is stored. Without a column, all the indices are alike.
    """

    name: str
    tensors: tuple[Tensor, ...]
    equations: tuple[Equation, ...]
    indices: dict[Index, Size]  # of every equation
    column: tuple[Index, Size] | None  # which an equation may have besides


def name_of(total: Reduce) -> str:
    return _NAMES[total.function]


class Arranger:
    def __init__(self, temporaries: Temporaries, questions: Questions) -> None:
        self.temporaries, self.graph, self.questions = temporaries, temporaries.graph, questions

    def without_groups(self, expr: Expr, scope: Scope) -> Expr | None:
        if not isinstance(expr, Group):
            return None
        return self.graph.searched(self.graph.position(expr.index, expr.span), expr.ends, expr.span)

    def settled(self, equation: Equation) -> Equation:
        """With each reduction stored that the kernel would evaluate many times, or with too few CTAs."""
        equation = self.temporaries.rewritten(equation, self.without_groups)
        equation = with_vectors(self.temporaries, self.questions, equation)
        block = _block_of(equation)
        levels = self._levels([equation], equation.indices, block)
        equation = self._with_shared_stored(equation, levels, block)
        return equation.with_roots(lambda root: self._hoisted(root, equation.indices, levels, block, {}))

    def _with_shared_stored(self, equation: Equation, levels: _Levels, block: int) -> Equation:
        """With each long reduction stored that it needs both itself and inside one that is to be stored."""
        key, scope = self.temporaries.key, equation.indices
        totals = [total for root in equation.roots for total in outermost_reductions(root)]
        apart = (total for total in totals if _level_of(total, scope, levels, block) is None)
        inner = {key(x, inside(scope, total)) for total in apart for x in outermost_reductions(total.body)}
        shared = {key(x, scope) for x in totals if key(x, scope) in inner and self._is_long(x, scope)}

        def stored(expr: Expr, within: Scope) -> Expr | None:
            if not (isinstance(expr, Reduce) and key(expr, within) in shared):
                return None
            return self.temporaries.store(expr, within, name_of(expr), "Two passes would each evaluate it.")

        return self.temporaries.rewritten(equation, stored) if shared else equation

    def _is_long(self, total: Reduce, scope: Scope) -> bool:
        sizes = [total.size, *own_scope(total, scope).values()]
        return self.questions.ask(lambda call: call.size(total.size) >= 16 and volume(call, sizes) >= _MANY)

    def _levels(self, equations: Sequence[Equation], indices: Scope, block: int = 1) -> _Levels:
        whole = frozenset(indices)
        if not indices or block > 1:
            return (whole,)
        *rows, column = indices
        others = [indices[index] for index in rows]
        by_row = [
            x.size
            for each in equations
            for x in each.walk()
            if isinstance(x, Reduce) and column not in free_indices(x)
        ]
        nests = [[size] for size in (indices[column], *by_row)]
        nests += [
            x for each in equations for root in each.roots for x in _nests(root, column, indices[column])
        ]
        is_starved = bool(by_row) and self.questions.ask(
            lambda call: volume(call, others) < call.sms and max(volume(call, x) for x in nests) > _LONG_ROW
        )
        return (whole,) if is_starved else (frozenset(rows), whole)

    def _hoisted(
        self,
        expr: Expr,
        scope: Scope,
        levels: _Levels,
        block: int,
        done: dict[object, Expr],
        outer: Reduce | None = None,
    ) -> Expr:
        """Quotients of the last index by `block` are rows of their own. It may be the term of `outer`."""
        if (expr, levels) not in done:
            nodes: dict[Expr, Expr] = {}
            for total in outermost_reductions(expr):
                level = _level_of(total, scope, levels, block)
                if level is None or (outer and self._is_starved(total, outer, scope, levels[level])):
                    reason = "Where it is used, it would be evaluated many times over, or by too few CTAs."
                    nodes[total] = self.temporaries.store(total, scope, name_of(total), reason)
                else:
                    deeper = (*levels[: level + 1], levels[level] | {total.index})
                    body = self._hoisted(total.body, inside(scope, total), deeper, block, done, total)
                    nodes[total] = self.graph.add(replace(total, body=body))
            done[expr, levels] = self.graph.replaced(expr, nodes)
        return done[expr, levels]

    def _is_starved(self, total: Reduce, outer: Reduce, scope: Scope, level: frozenset[Index]) -> bool:
        """Only an outermost reduction is shared among CTAs, with those that are its whole term."""
        if outer.index not in level or (total is outer.body and total.function == outer.function):
            return False
        others = [scope[index] for index in level]
        return self.questions.ask(
            lambda call: volume(call, others) < _STARVED * call.sms and call.size(total.size) > _LONG_INNER
        )

    def arranged(self, statements: Sequence[Equation]) -> Rows | None:
        """The statements over one set of indices, if they go together. It has no name or tensors yet."""
        block = max(map(_block_of, statements))
        blocked = {[*each.indices.values()][-1] for each in statements if _block_of(each) > 1}
        split = [
            self._in_blocks(each, block)
            if _can_split(each, block) and [*each.indices.values()][-1] in blocked
            else each
            for each in statements
        ]
        frame = max(split, key=lambda each: len(each.indices))
        aligned = [frame if each is frame else self._aligned(each, frame) for each in split]
        if not all(aligned):
            return None
        equations = self._sharing([each for each in aligned if each])
        indices, column = dict(frame.indices), None
        if indices:
            *rows, last = indices
            has_rows = any(last not in each.indices for each in equations) or any(
                isinstance(x, Reduce) and free_indices(x) <= {*rows}
                for each in equations
                for x in each.walk()
            )
            column = (last, indices.pop(last)) if has_rows else None
        every = self._levels(equations, frame.indices) if statements[1:] else ()
        for equation in equations if statements[1:] else ():
            levels = tuple(level for level in every if level <= equation.indices.keys())
            if not levels or any(self._would_store(root, frame.indices, levels) for root in equation.roots):
                return None
        if any(
            _races(writer, was.is_plain, equations, column)
            for was, writer in zip(statements, equations, strict=True)
        ):
            return None
        return Rows("", (), tuple(equations), indices, column)

    def _would_store(self, expr: Expr, scope: Scope, levels: _Levels) -> bool:
        return self._hoisted(expr, scope, levels, 1, {}) is not self.graph.replaced(expr, {})

    def _in_blocks(self, equation: Equation, block: int) -> Equation:
        """Its last index as `block * g + i`, so that a block is a row. What lies past the end is dropped."""
        graph, span, (*rows, (index, size)) = self.graph, equation.span, equation.indices.items()
        outer, inner = (graph.position(graph.fresh(name), span) for name in "gi")
        forms = {node: affine(node) for node in equation.walk()}
        quotients: dict[Expr, Expr] = {
            node: outer
            for node, form in forms.items()
            if form and (form.index, form.times, form.plus, form.over) == (index, 1, 0, block)
        }
        place = graph.apply(
            "+", graph.apply("*", graph.number(block, span), outer, span=span), inner, span=span
        )
        indices = {**dict(rows), outer.index: scaled(size, 1, block), inner.index: Size(None, block)}
        equation = equation.with_roots(
            lambda x: graph.substitute(graph.replaced(x, quotients), ((index, place),))
        )
        return replace(equation, indices=indices)

    def _aligned(self, equation: Equation, frame: Equation) -> Equation | None:
        """With the frame's indices, or all but its last: in the order that shares most reads, or its own."""
        wanted = [*frame.indices.items()][: len(equation.indices)]
        if len(frame.indices) - len(wanted) > 1:
            return None
        orders = (
            order
            for order in itertools.permutations(equation.indices)
            if [equation.indices[index] for index in order] == [size for _, size in wanted]
        )
        own = self._reads(frame)
        best: tuple[tuple[int, bool], Equation] | None = None
        for order in itertools.islice(orders, _MOST_ORDERS):
            renamed = self.temporaries.renamed(equation, dict(zip(order, dict(wanted), strict=True)))
            merit = len(own & self._reads(renamed)), list(order) == list(equation.indices)
            best = (merit, renamed) if any(merit) and (not best or merit > best[0]) else best
        return best[1] if best else None

    def _reads(self, equation: Equation) -> set[Instance]:
        return {self.temporaries.patterns.of(x) for x in equation.walk() if isinstance(x, Read | Reduce)}

    def _sharing(self, equations: list[Equation]) -> list[Equation]:
        """With one object for the reductions that differ only in the names that they bind."""
        first: dict[Instance, Expr] = {}

        def shared(expr: Expr, scope: Scope) -> Expr | None:
            if not isinstance(expr, Reduce):
                return None
            total = replace(expr, body=rewrite(expr.body, inside(scope, expr)))
            return first.setdefault(self.temporaries.patterns.of(expr), total)

        rewrite = self.temporaries.rewriter(shared)
        return [each.with_roots(lambda root, each=each: rewrite(root, each.indices)) for each in equations]  # type: ignore[misc]


def _nests(expr: Expr, column: Index, length: Size) -> Iterator[list[Size]]:
    """The sizes of each nest of loops that one row takes for a value."""
    for total in outermost_reductions(expr):
        yield [total.size, *[length] * (column in free_indices(total))]
        for inner in (x for x in outermost_reductions(total.body) if total.index in free_indices(x)):
            yield [total.size, inner.size, *[length] * (column in free_indices(inner))]


def _can_split(equation: Equation, block: int) -> bool:
    """A thread writes whole bytes."""
    is_whole = equation.tensor.format.bits >= 8 or block % 8 == 0
    return 1 < block <= _LARGEST_BLOCK and equation.is_plain and bool(equation.indices) and is_whole


def _block_of(equation: Equation) -> int:
    """How many values of its last index share a reduction, as in `max(i < 32, x[32 * (n / 32) + i])`."""
    totals = (total for total in outermost_reductions(equation.value) for _ in [*equation.indices][-1:])
    blocks = (quotient_of(total, [*equation.indices][-1])[0] for total in totals)
    return next((block for block in blocks if _can_split(equation, block)), 1)


def _level_of(total: Reduce, scope: Scope, levels: _Levels, block: int) -> int | None:
    """The loop in which a reduction is evaluated once for each of its values, if there is one."""
    free, last = free_indices(total), [index for index in scope if index in levels[0]][-1:]
    if any(quotient_of(total, index)[0] not in (1, block if [index] == last else 1) for index in free):
        return None
    fitting = (
        n for n, level in enumerate(levels) if free <= level and all(scope[i] == _ONE for i in level - free)
    )
    return next(fitting, None)


def _races(
    writer: Equation, is_plain: bool, equations: list[Equation], column: tuple[Index, Size] | None
) -> bool:
    """Whether one thread might read an element of the tensor after another has written it."""
    for equation in equations:
        for read, is_once in _reads_of(writer.tensor, equation, column):
            is_own = read.indices == writer.subscripts and equation.indices == writer.indices and not is_once
            in_row = is_once and writer.is_plain and column and [*writer.indices][-1:] == [column[0]]
            if not (is_plain and (is_own or (in_row and read.indices[:-1] == writer.subscripts[:-1]))):
                return True
    return False


def _reads_of(
    tensor: Tensor, equation: Equation, column: tuple[Index, Size] | None
) -> Iterator[tuple[Read, bool]]:
    """Each, and whether it is in a reduction that does not depend on the column."""
    seen, pending = set(), [(root, False) for root in equation.roots]
    while pending:
        node, is_once = entry = pending.pop()
        if entry not in seen:
            seen.add(entry)
            if isinstance(node, Read) and node.tensor == tensor:
                yield node, is_once
            is_once |= bool(column and isinstance(node, Reduce) and column[0] not in free_indices(node))
            pending += [(child, is_once) for child in node.children]
