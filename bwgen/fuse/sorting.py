"""A stable sort of integer keys, as equations: each pass merges the sorted runs that the one before it left.

A key's place is the count of those that precede it, which is found in each run by bisection. Runs of one key
are sorted already, so the first pass only compares.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

from bwgen.fuse.questions import Questions, volume
from bwgen.fuse.temporaries import Scope, Temporaries, own_scope
from bwgen.isa.formats import I32
from bwgen.lang.conditions import applied
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.terms import Equation, Index, Reduce, scaled
from bwgen.signature import Call, Size

_FEW_PAIRS = 1 << 22  # comparing so many takes no longer than a further kernel does to start
_MANY_SEARCHES = 1 << 19  # of a run, that take longer than a further merge
_FIRST_RUN = 128
_MERGED = 16  # runs in each later pass, and up to twice as many in the last


def _widths(keys: Size, searches: list[list[Size]], call: Call) -> tuple[int, ...]:
    """Of the runs that are made before the whole. Any of them sort any number of keys."""
    count, most = call.size(keys), max(volume(call, each) for each in searches)
    widths = [_FIRST_RUN] * (count > 2 * _FIRST_RUN and count * most > _FEW_PAIRS)
    while widths and count > 2 * _MERGED * widths[-1]:
        widths.append(_MERGED * widths[-1])
    places = volume(call, searches[0])
    if widths and 4 * places >= count and places * count >= _MANY_SEARCHES * widths[-1]:
        widths.append(1 << (count - 1).bit_length())  # so that each place is searched for in one run
    return tuple(widths)


class Sorter:
    def __init__(self, temporaries: Temporaries, questions: Questions) -> None:
        self.temporaries, self.questions = temporaries, questions
        self._scattered: dict[tuple[object, ...], tuple[Read, tuple[Index, ...]]] = {}

    def pays(self, keys: Size, places: list[Size]) -> bool:
        """Whether it is faster than comparing each key with each place."""
        return self.questions.ask(
            lambda call: bool(_widths(keys, [places], call)) and volume(call, places) > 4 * _FIRST_RUN
        )

    def sorted(self, key: Expr, index: Index, scope: Scope, places: list[Size], reason: str) -> Runs:
        """Along the index, for each value of the key's other indices. The last merge is left to be done.

        A key will be searched for at each of the `places`.
        """
        searches = [places, [*own_scope(key, scope).values()]]
        key = key if isinstance(key, Read) else self.temporaries.store(key, scope, "keys", reason)
        size, own = scope[index], self.temporaries.graph.position(index, key.span)
        runs = Runs(self, key, own, 1, index, dict(scope), reason)
        for width in self.questions.ask(partial(_widths, size, searches)):
            ranks = runs.ranks(width)
            keys, rows = runs.moved(runs.keys, ranks, "sorted"), runs.moved(runs.rows, ranks, "order")
            runs = Runs(self, keys, rows, width, index, runs.scope, reason)
        return runs

    def scattered(self, value: Expr, index: Index, place: Expr, axes: Scope, name: str, reason: str) -> Read:
        """A read of the value once its element `index` is at `place`, which is a permutation."""
        temporaries, graph, span = self.temporaries, self.temporaries.graph, value.span
        pair = graph.apply("+", value, place, span=span)
        key, free = temporaries.key(pair, axes), temporaries.patterns.of(pair).indices
        if key not in self._scattered:
            tensor = temporaries.declare(name, I32, axes.values(), span, reason)
            own = [graph.position(each, span) for each in axes]
            subscripts = tuple(place if each.index == index else each for each in own)
            temporaries.equations[tensor].append(Equation(tensor, dict(axes), value, span, subscripts))
            self._scattered[key] = graph.read(tensor, *own, span=span), free
        read, written = self._scattered[key]
        names = tuple((old, graph.position(new, span)) for old, new in zip(written, free, strict=True))
        return cast(Read, graph.substitute(read, names))


@dataclass(frozen=True)
class Runs:
    """Keys that are sorted in runs of `width`, and the place that each came from."""

    sorter: Sorter
    keys: Expr
    rows: Expr
    width: int
    index: Index
    scope: Scope
    reason: str

    def order(self) -> Read:
        """Where the key came from that is at this place once all are sorted."""
        return self.moved(self.rows, self.ranks(), "order")

    def inverse(self) -> Read:
        """Where this key is once all are sorted."""
        return self.moved(self.ranks(), self.rows, "places") if self.width > 1 else self.ranks()

    def moved(self, value: Expr, place: Expr, name: str) -> Read:
        axes = own_scope(self.keys, self.scope)
        return self.sorter.scattered(value, self.index, place, axes, name, self.reason)

    def count(self, relation: str, bound: Expr, name: str) -> Read:
        """Of the keys that are `<` or `<=` the bound."""
        return self._stored(self._counted(lambda key, _: self._of(relation, key, bound)), name)

    def ranks(self, width: int = 0) -> Read:
        """Each key's place once the runs are merged into ones of this width, or else into one."""
        of, own = self._of, self.sorter.temporaries.graph.position(self.index, self.keys.span)

        def precedes(key: Expr, place: Expr) -> Expr:
            return of("or", of("<", key, self.keys), of("and", of("==", key, self.keys), of("<", place, own)))

        if not width:
            return self._stored(self._counted(precedes), "ranks")
        first = of("-", own, of("%", own, width))
        return self._stored(of("+", first, self._counted(precedes, first, width)), "ranks")

    @property
    def _of(self) -> Callable[..., Expr]:
        return partial(applied, self.sorter.temporaries.graph, self.keys.span)

    def _stored(self, value: Expr, name: str) -> Read:
        return self.sorter.temporaries.store(value, self.scope, name, self.reason)

    def _counted(
        self, holds: Callable[[Expr, Expr], Expr], first: Expr | None = None, width: int = 0
    ) -> Expr:
        """The keys for which it holds, of all or of `width` from `first`. In each run those come first."""
        graph, of, span = self.sorter.temporaries.graph, self._of, self.keys.span
        run, size = graph.fresh("j"), self.scope[self.index]
        start: Expr = graph.position(run, span)
        start = of("*", start, self.width) if self.width > 1 else start
        start = of("+", first, start) if first else start

        def counts(place: Expr) -> Expr:
            found = holds(graph.substitute(self.keys, ((self.index, place),)), place)
            may_overrun = first or self.width > 1
            is_inside = of("<", place, graph.extent(size, span))
            return graph.convert(of("and", is_inside, found) if may_overrun else found, "i32")

        place, step = start, self.width // 2
        while step:
            place, step = of("+", place, of("*", counts(of("+", place, step - 1)), step)), step // 2
        body = of("+", of("-", place, start), counts(place)) if self.width > 1 else counts(place)
        runs = scaled(Size(None, width) if first else size, 1, self.width)
        return graph.add(Reduce(kind="i32", function="sum", index=run, size=runs, body=body, span=span))
