"""A value that is too large to store goes in chunks: the passes round it run once for each chunk of a dim.

An equation with that dim on its left writes a chunk each time. A sum along it adds to a total, which a pass
clears before the chunks, and which the other equations read after them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from bwgen.fuse.passes import Pass, Passes, part_of
from bwgen.fuse.questions import Questions, volume
from bwgen.fuse.temporaries import Scope, Temporaries, own_scope, tensors_read
from bwgen.isa.formats import F32, I32
from bwgen.lang import Spec
from bwgen.lang.nodes import Expr
from bwgen.lang.products import nest_of
from bwgen.lang.terms import Equation, Group, Index, Reduce
from bwgen.signature import Call, Chunks, Compound, Size, Tensor

LARGEST = 256 << 20  # bytes of a value that is stored whole, unless an argument has as many elements
_GRANULE = 256  # a chunk is whole tiles long
_MOST_CHUNKS = 256
_MOST_REPEATED = 1.25  # times the work of the passes that store it whole

Cut = Callable[[Spec], Passes]


def in_chunks(spec: Spec, questions: Questions, cut: Cut) -> Passes:
    """The spec's passes. They take chunks if a temporary is too large, and some dim lets it be smaller."""
    whole = cut(spec)
    if not whole.temporaries or any(tensor.role == "inout" for tensor in spec.tensors):
        return whole

    def excess(call: Call) -> Tensor | None:
        largest = max(whole.temporaries, key=partial(_bytes, call))
        if _bytes(call, largest) <= LARGEST:
            return None
        most = max(volume(call, tensor.shape) for tensor in spec.tensors)
        return largest if volume(call, largest.shape) > most else None

    if not (value := questions.ask(excess)):
        return whole
    for dim, count in questions.ask(partial(_ways, value, list(_totals(spec, value)))):
        passes = _Chunker(spec, dim, count).passes(cut, value)
        if questions.ask(partial(_is_better, passes, whole)):
            return passes
    return whole


def _bytes(call: Call, tensor: Tensor) -> int:
    return tensor.format.bytes_of(volume(call, tensor.shape))


def _totals(spec: Spec, value: Tensor) -> Iterator[tuple[Size, list[Tensor]]]:
    """Each dim of the value along which the spec can be taken in chunks, and the totals that this needs."""
    for dim in dict.fromkeys(value.shape):
        if isinstance(dim.dim, str) and dim == Size(dim.dim) and (chunker := _Chunker(spec, dim, 1)).is_sound:
            yield dim, [each.tensor for each in chunker.before]


def _ways(value: Tensor, totals: list[tuple[Size, list[Tensor]]], call: Call) -> list[tuple[Size, int]]:
    """Dims and counts of chunks, the best first. A chunk may be as large as the totals that it updates."""
    ways = []
    for dim, tensors in totals:
        kept = sum(_bytes(call, each) for each in tensors)
        wanted = (
            1 << ((_bytes(call, value) - 1) // max(LARGEST, kept)).bit_length()
        )  # so that few cuts differ
        count = min(wanted, -(-call.size(dim) // _GRANULE), _MOST_CHUNKS)
        ways += [(kept + _bytes(call, value) // count, dim, count)] * (count > 1)
    return [(dim, count) for _, dim, count in sorted(ways, key=lambda way: way[0])]


def _is_better(passes: Passes, whole: Passes, call: Call) -> bool:
    held, before = (sum(_bytes(call, tensor) for tensor in each.temporaries) for each in (passes, whole))
    return held < before and sum(passes.work(call)) <= _MOST_REPEATED * sum(whole.work(call))


class _Chunker:
    def __init__(self, spec: Spec, dim: Size, count: int) -> None:
        self.spec, self.dim, self.span = spec, dim, spec.mathematics.span
        self.temporaries = Temporaries(spec.mathematics)
        self.graph = self.temporaries.graph
        self.length = Size(Compound("/", dim, Size(None, count * _GRANULE)), _GRANULE)
        number = self.temporaries.declare("chunk", I32, (), self.span, "")
        self.number = replace(number, role="in", by_value=True)
        self.before: list[Equation] = []
        self.each: list[Equation] = []
        self.after: list[Equation] = []
        self.is_sound = True
        for equation in spec.mathematics.equations:
            self._add(equation)
        self.is_sound &= bool(self.each) and all(x.role == "in" for x in tensors_read(self.each))

    def _add(self, equation: Equation) -> None:
        index = next((index for index, size in equation.indices.items() if size == self.dim), None)
        if index is None:
            self.after.append(self.temporaries.rewritten(equation, partial(self._total, equation.tensor)))
            return
        tensor = equation.tensor
        self.is_sound &= equation.is_plain and tensor.format.bits >= 8 and not tensor.blocked
        moved = equation.with_roots(lambda root: self._in_chunk(root, index))
        self.each.append(replace(moved, indices={**equation.indices, index: self.length}))

    def _total(self, user: Tensor, expr: Expr, scope: Scope) -> Expr | None:
        if not isinstance(expr, Reduce):
            return None
        nest = nest_of(expr) if (expr.function, expr.kind) == ("sum", "f32") else []
        if not (along := next((each for each in nest if each.size == self.dim), None)):
            return expr
        graph, span, axes = self.graph, expr.span, own_scope(expr, scope)
        place = self._in_chunk(graph.position(along.index, span), along.index)
        is_inside = graph.apply("<", place, graph.extent(self.dim, span), kind="bool", span=span)
        part = graph.masked(is_inside, self._in_chunk(nest[-1].body, along.index))
        for each in reversed(nest):
            part = graph.add(replace(each, body=part, size=self.length if each is along else each.size))
        total = self.temporaries.declare(f"{user.name}_sum", F32, axes.values(), span, "")
        self.before.append(self.temporaries.define(total, axes, graph.number(0.0, span)))
        self.each.append(replace(self.temporaries.define(total, axes, part), adds=True))
        return graph.read(total, *self.before[-1].subscripts, span=span)

    def _in_chunk(self, expr: Expr, index: Index) -> Expr:
        """Runs of rows are found for a whole axis, so it is not taken apart."""
        self.is_sound &= not any(isinstance(node, Group) and node.index == index for node in expr.walk())
        graph, span = self.graph, self.span
        first = graph.apply(
            "*", graph.read(self.number, span=span), graph.extent(self.length, span), span=span
        )
        place = graph.apply("+", first, graph.position(index, span), span=span)
        return graph.substitute(expr, ((index, place),))

    def passes(self, cut: Cut, value: Tensor) -> Passes:
        totals, whole = [each.tensor for each in self.before], self.spec.mathematics
        temporaries, groups, slow = list(totals), [], list[str]()
        for equations in (self.before, self.each, self.after):
            own = Passes((), ())
            if equations:
                # Only a chunk's writes must keep the rest of their tensors.
                part = part_of(whole, equations, None if equations is self.each else ())
                # Each cut sees every name that is in use, so that its own temporaries get others.
                taken = {x.name: x for x in (*whole.tensors, *temporaries, *part.tensors)}
                own = cut(self.spec.part(replace(part, tensors=(*taken.values(),))))
            groups.append(list(own.passes))
            temporaries += own.temporaries
            slow += own.slow_paths
        before, each, after = groups
        before += self._hoisted(each, {tensor.name for tensor in temporaries})
        looped, passes = range(len(before), len(before) + len(each)), list[Pass]()
        for number, one in enumerate((*before, *each, *after)):
            passes.append(self._named(one, passes, self._reason(one, value, number in looped)))
        count = Size(Compound("/", self.dim, self.length))
        return Passes(tuple(passes), tuple(temporaries), tuple(slow), Chunks(looped, self.number.name, count))

    def _hoisted(self, passes: list[Pass], temporaries: set[str]) -> list[Pass]:
        """Takes out those that would store the same values for every chunk."""
        hoisted = []
        for one in list(passes):
            varying = {self.number.name}.union(*(_written(other) for other in passes if other is not one))
            if _written(one) <= temporaries and varying.isdisjoint(_used(one)):
                hoisted.append(one)
                passes.remove(one)
        return hoisted

    def _reason(self, one: Pass, value: Tensor, is_looped: bool) -> str:
        if is_looped:
            return f"It runs for each chunk of `{self.dim.dim}`, as `{value.name}` is too large. {one.reason}"
        return one.reason or f"It runs once, and other passes for each chunk of `{self.dim.dim}`."

    def _named(self, one: Pass, earlier: Sequence[Pass], reason: str) -> Pass:
        """As one of all the passes, and with only the tensors that it uses."""
        stem, taken = one.spec.mathematics.equations[0].tensor.name, {each.name for each in earlier}
        name = next(x for x in (stem, *(f"{stem}_{n + 2}" for n in range(len(taken)))) if x not in taken)
        title, used = f"{self.spec.name}_{name}", _used(one)
        tensors = tuple(tensor for tensor in one.spec.tensors if tensor.name in used)
        return Pass(
            self.spec.part(replace(one.spec.mathematics, name=title, tensors=tensors)),
            one.rows and replace(one.rows, name=title),
            name,
            reason.strip(),
            one.attention and replace(one.attention, name=title),
        )


def _written(one: Pass) -> set[str]:
    return {each.tensor.name for each in one.spec.mathematics.equations}


def _used(one: Pass) -> set[str]:
    return _written(one) | {tensor.name for tensor in tensors_read(one.spec.mathematics.equations)}
