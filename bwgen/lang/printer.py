"""Checked mathematics back to the text of a spec.

The mathematics has every `let` written out, so the printer names values anew: those that are used twice, and
those too long for a line. The keys of tuned schedules are digests of this text; see `canonical`.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from bwgen.isa.formats import F32
from bwgen.lang.calls import FLOAT_FUNCTIONS
from bwgen.lang.check import Mathematics
from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Number, Read
from bwgen.lang.patterns import Patterns
from bwgen.lang.syntax import KEYWORDS
from bwgen.lang.terms import (
    Affine,
    Equation,
    Graph,
    Group,
    Index,
    Position,
    Reduce,
    affine,
    free_indices,
    is_within,
    scaled,
)
from bwgen.signature import LARGEST_I32, Size, Tensor, spelled

_LONGEST_REPEATED = 30  # characters of a value that is written at each use
_LONGEST_OPERAND = 100  # characters; this also keeps brackets within the limit on nesting


class _Binding(IntEnum):
    """How tightly a text holds together, in the order of the grammar's rules."""

    OR = 0
    AND = 1
    NOT = 2
    COMPARISON = 3
    TERMS = 4
    FACTORS = 5
    SIGNED = 6
    ATOM = 7


_OPERATORS = {
    "or": _Binding.OR,
    "and": _Binding.AND,
    **dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), _Binding.COMPARISON),
    **dict.fromkeys(("+", "-"), _Binding.TERMS),
    **dict.fromkeys(("*", "/", "//", "%"), _Binding.FACTORS),
}


class _Text(NamedTuple):
    text: str
    binding: _Binding = _Binding.ATOM

    def within(self, least: int) -> str:
        return self.text if self.binding >= least else f"({self.text})"


class _Bound(NamedTuple):
    """An index that is in scope."""

    name: str
    size: Size


class _Range(NamedTuple):
    """What the checker would infer of an index from one subscript. It prefers one that is not scaled."""

    is_scaled: bool
    size: Size


class _Let(NamedTuple):
    name: str
    places: list[int]  # of its subscripts among the indices of its pattern


_Scope = Mapping[Index, _Bound]
Names = Callable[[Expr], str | None]  # what a value should be called, if anything


def text_of(mathematics: Mathematics, names: Names | None = None) -> str:
    """A spec with this mathematics, and no comments or schedules.

    It parses back unless it outgrows the limits on a spec's size, or a `let` hid an axis of another dim from
    the checker, as `let window[i, j] = x[i + j]` does for `window[m, 1]`.
    """
    sections = [
        [f"dim {', '.join(f'{name} = {size}' for name, size in mathematics.dims.items())}"]
        * bool(mathematics.dims),
        [declaration_of(tensor) for tensor in mathematics.tensors],
        [f"{key} = {value}" for key, (value, _) in sorted(mathematics.options.items())],
        _Statements(mathematics, names, {}).lines,
    ]
    body = "\n".join("".join(f"  {line}\n" for line in lines) for lines in sections if lines)
    return f"kernel {mathematics.name} {{\n{body}}}\n"


def statements_of(mathematics: Mathematics, names: Names, lets: Mapping[str, Sequence[Index]]) -> list[str]:
    """The equations alone, for a text that has the `let`s of `mathematics` already, with those indices."""
    return _Statements(mathematics, names, lets).lines


def declaration_of(tensor: Tensor) -> str:
    shape = "" if tensor.by_value else f"[{', '.join(map(spelled, tensor.shape))}]"
    storage = " blocked" * tensor.blocked + " sparse" * tensor.sparse
    return f"{tensor.role} {tensor.name}: {tensor.type_name}{shape}{storage}"


class _Statements:
    """The equations, each after the `let`s that it is the first to use."""

    def __init__(
        self, mathematics: Mathematics, names: Names | None, written: Mapping[str, Sequence[Index]]
    ) -> None:
        values = [root for equation in mathematics.equations for root in equation.roots]
        nodes = {node for value in values for node in value.walk()}
        self._instance = Patterns().of
        distinct = {self._pattern(node): node for node in nodes}
        operands = (child for node in distinct.values() for child in node.children)
        self._uses = Counter(map(self._pattern, (*values, *operands)))
        for pattern, node in distinct.items():
            if _widens(node):  # it may go unwritten, and leave its operand at each use
                self._uses[self._pattern(node.children[0])] += self._uses[pattern] - 1

        tensors = mathematics.tensors
        self._not_indices = {*KEYWORDS, *mathematics.dims, *(t.name for t in tensors if not t.shape)}
        indices = [node.index for node in nodes if isinstance(node, Reduce)]
        indices += [index for equation in mathematics.equations for index in equation.indices]
        taken = {*mathematics.dims, *(named.name for named in tensors), *(index.name for index in indices)}
        self._names, self._taken = names or (lambda _: None), taken
        self._is_named = names is not None
        self._lets: dict[int, _Let] = {}  # by pattern
        for name, value in mathematics.lets if names else ():
            taken.add(name)
            self._not_indices |= set() if written.get(name) else {name}
            pattern, free = self._instance(value)
            if name in written and {*written[name]} == {*free}:
                self._lets.setdefault(pattern, _Let(name, [*map(free.index, written[name])]))
        self._aliases: dict[Tensor, str] = {}
        self._ranges: dict[Expr, dict[Index, _Range]] = {}
        self._forms: dict[Expr, Affine | None] = {}
        self._reductions_written = 0
        self.lines: list[str] = []
        for equation in mathematics.equations:
            self._add(equation)

    def _pattern(self, expr: Expr) -> int:
        return self._instance(expr).pattern

    def _new_name(self, stem: str | None = None) -> str:
        numbered = (f"{stem}_{number + 1}" if stem else f"t{number}" for number in itertools.count(1))
        name = next(x for x in itertools.chain([stem], numbered) if x and x not in self._taken)
        self._taken.add(name)
        return name

    def _add(self, equation: Equation) -> None:
        scope: _Scope = {}
        for index, size in equation.indices.items():
            scope = self._with(scope, index, size)
        value = self._text(equation.value, scope, longest=math.inf).text
        target = _element(
            equation.tensor.name, (self._text(x, scope, True).text for x in equation.subscripts)
        )
        self.lines.append(f"{target} {'+=' if equation.adds else '='} {value}")

    def _with(self, scope: _Scope, index: Index, size: Size) -> _Scope:
        name = index.name
        while name in self._not_indices or any(name == bound.name for bound in scope.values()):
            name += "_"
        return {**scope, index: _Bound(name, size)}

    def _alone(self, scope: _Scope, indices: Sequence[Index]) -> _Scope:
        """These, under their own names where another index had those."""
        own: _Scope = {}
        for index in (index for index in scope if index in indices):
            own = self._with(own, index, scope[index].size)
        return own

    def _text(
        self, expr: Expr, scope: _Scope, in_index: bool = False, longest: float = _LONGEST_OPERAND
    ) -> _Text:
        """The expression itself, or the `let` that names it."""
        if self._is_named and isinstance(expr, Reduce) and (moved := self._moved_let(expr, scope)):
            return moved
        if not self._can_be_named(expr, scope):
            return self._written_out(expr, scope, in_index)
        pattern, indices = self._instance(expr)
        if pattern not in self._lets:
            before = self._reductions_written
            written = self._written_out(expr, scope, in_index)
            reduces = self._reductions_written > before
            too_costly = self._uses[pattern] > 1 and (reduces or len(written.text) > _LONGEST_REPEATED)
            is_named = self._names(expr) and longest < math.inf
            if not expr.children or not (is_named or too_costly or len(written.text) > longest):
                return written
            own = self._alone(scope, indices) if self._is_named else scope
            value = self._written_out(expr, own, False) if in_index or self._is_named else written
            places = [indices.index(index) for index in scope if index in indices]
            self._lets[pattern] = _Let(self._new_name(self._stem(expr)), places)
            self.lines.append(f"let {self._use(expr, own)} = {value.text}")
            self._reductions_written = before
        return _Text(self._use(expr, scope))

    def _stem(self, expr: Expr) -> str | None:
        if not self._is_named:
            return None
        kind = "mask" if expr.kind == "bool" else "total" if isinstance(expr, Reduce) else "term"
        return self._names(expr) or kind

    def _moved_let(self, total: Reduce, scope: _Scope) -> _Text | None:
        """A named sum at a computed place, as `h[m, j % I]`. Such a subscript gives its index no range."""
        reads = (x for x in total.walk() if isinstance(x, Read) and self._pattern(total) not in self._lets)
        for at, size in (pair for x in reads for pair in zip(x.indices, x.tensor.shape, strict=True)):
            free = free_indices(at)
            if not isinstance(at, Apply) or affine(at, self._forms) or not (free and free <= scope.keys()):
                continue
            graph = Graph()
            own = graph.fresh(min(free).name)
            whole = graph.replaced(total, {at: graph.position(own, at.span)})
            pattern, indices = self._instance(whole)
            within = self._with({i: x for i, x in scope.items() if i not in free}, own, size)
            if free.isdisjoint(indices) and (pattern in self._lets or self._names(whole)):
                self._text(whole, within)
                if let := self._lets.get(pattern):
                    names = {i: x.name for i, x in scope.items()} | {own: self._text(at, scope, True).text}
                    return _Text(_element(let.name, (names[indices[place]] for place in let.places)))
        return None

    def _use(self, expr: Expr, scope: _Scope) -> str:
        pattern, indices = self._instance(expr)
        let = self._lets[pattern]
        return _element(let.name, (scope[indices[place]].name for place in let.places))

    def _can_be_named(self, expr: Expr, scope: _Scope) -> bool:
        """`s[k / 32]` with `s: f32[4]` cannot if k ranges over 100, since a `let` of it ranges over 128."""
        return all(
            at.size == scope[index].size or (not at.is_scaled and is_within(scope[index].size, at.size))
            for index, at in self._ranges_in(expr).items()
        )

    def _ranges_in(self, expr: Expr) -> dict[Index, _Range]:
        """The range that the expression alone gives to each index that it does not bind."""
        if expr not in self._ranges:
            found = [item for child in expr.children for item in self._ranges_in(child).items()]
            if isinstance(expr, Read):
                for subscript, axis in zip(expr.indices, expr.tensor.shape, strict=True):
                    if (form := affine(subscript, self._forms)) and form.index:
                        size = scaled(axis, form.over, form.times)
                        found.append((form.index, _Range((form.times, form.over) != (1, 1), size)))
            found.sort(key=lambda item: item[1].is_scaled)
            free = self._instance(expr).indices
            self._ranges[expr] = {index: at for index, at in reversed(found) if index in free}
        return self._ranges[expr]

    def _name_to_read(self, read: Read, scope: _Scope) -> str:
        """Only a `let` can be read over part of an axis, so one stands for the tensor there."""
        tensor, forms = read.tensor, (affine(subscript, self._forms) for subscript in read.indices)
        sizes = [
            (scaled(scope[form.index].size, form.times, form.over), axis)
            for form, axis in zip(forms, tensor.shape, strict=True)
            if form and form.index
        ]
        if not any(size != axis and is_within(size, axis) for size, axis in sizes):
            return tensor.name
        if tensor not in self._aliases:
            names: _Scope = {}
            for number, axis in enumerate(tensor.shape):
                names = self._with(names, Index("ijklpqrs"[number]), axis)
            self._aliases[tensor], axes = self._new_name(), [bound.name for bound in names.values()]
            self.lines.append(f"let {_element(self._aliases[tensor], axes)} = {_element(tensor.name, axes)}")
        return self._aliases[tensor]

    def _agrees(self, total: Reduce) -> bool:
        """Whether every axis that the index is used on has its size."""
        return all(
            scaled(total.size, form.times, form.over) == axis
            or scaled(axis, form.over, form.times) == total.size
            for read in total.body.walk()
            if isinstance(read, Read)
            for subscript, axis in zip(read.indices, read.tensor.shape, strict=True)
            if (form := affine(subscript, self._forms)) and form.index == total.index
        )

    def _written_out(self, expr: Expr, scope: _Scope, in_index: bool) -> _Text:
        match expr:
            case Number():
                return _number(expr)
            case Extent():
                return _Text(spelled(expr.size))
            case Position():
                return _Text(scope[expr.index].name)
            case Group():
                return _Text(f"group({scope[expr.index].name}, {expr.ends.name})")
            case Read():
                subscripts = (self._text(subscript, scope, True).text for subscript in expr.indices)
                return _Text(_element(self._name_to_read(expr, scope), subscripts))
            case Cast():
                implied = expr.format.is_float and _widens(expr.operand)
                operand = expr.operand.children[0] if implied else expr.operand
                return _Text(f"{expr.format.name}({self._text(operand, scope, in_index).text})")
            case Reduce():
                inside = self._with(scope, expr.index, expr.size)
                self._reductions_written += 1
                body = self._text(expr.body, inside, longest=_LONGEST_OPERAND * (1 + self._is_named)).text
                inferred = self._ranges_in(expr.body).get(expr.index)
                is_implied = inferred and inferred.size == expr.size and self._agrees(expr)
                bound = "" if is_implied else f" < {spelled(expr.size)}"
                return _Text(f"{expr.function}({inside[expr.index].name}{bound}, {body})")
        assert isinstance(expr, Apply)
        function, operands = expr.function, _without_implied_casts(expr, in_index)
        match expr:
            case Apply(function="//", kind="i32", operands=(_, Number(value=divisor))) if (
                in_index and divisor > 0
            ):
                function = "/"
        return _applied(function, [self._text(operand, scope, in_index) for operand in operands])


def _element(name: str, subscripts: Iterable[str]) -> str:
    inside = ", ".join(subscripts)
    return f"{name}[{inside}]" if inside else name


def _widens(expr: Expr) -> bool:
    """Whether it is the cast that the checker puts round an integer or a condition that meets an f32."""
    return isinstance(expr, Cast) and expr.format == F32 and expr.operand.kind != "f32"


def _without_implied_casts(expr: Apply, in_index: bool) -> list[Expr]:
    takes_floats = expr.function in FLOAT_FUNCTIONS or (expr.function == "/" and not in_index)
    if takes_floats or any(operand.kind == "f32" and not _widens(operand) for operand in expr.operands):
        return [operand.children[0] if _widens(operand) else operand for operand in expr.operands]
    return list(expr.operands)


def _applied(function: str, operands: list[_Text]) -> _Text:
    if function == "neg":
        return _Text(f"-{operands[0].within(_Binding.ATOM)}", _Binding.SIGNED)
    if function == "not":
        return _Text(f"not {operands[0].within(_Binding.NOT)}", _Binding.NOT)
    if function not in _OPERATORS:
        return _Text(f"{function}({', '.join(operand.text for operand in operands)})")
    binding, (left, right) = _OPERATORS[function], operands
    first = left.within(binding + (binding is _Binding.COMPARISON))  # comparisons do not chain
    return _Text(f"{first} {function} {right.within(binding + 1)}", binding)


def _number(number: Number) -> _Text:
    """The language has no literal for NaN or for the least i32."""
    if math.isnan(number.value):
        return _Text("inf - inf", _Binding.TERMS)
    if number.kind == "i32" and number.value < -LARGEST_I32:
        return _Text(f"-{LARGEST_I32} - 1", _Binding.TERMS)
    text = repr(float(number.value) if number.kind == "f32" else int(number.value))
    return _Text(text, _Binding.SIGNED if text.startswith("-") else _Binding.ATOM)
