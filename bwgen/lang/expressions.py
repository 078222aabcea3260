"""The right side of a `let` or an equation: names resolved, kinds made to agree, each `let` written out."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import cast

from bwgen.diagnostics import quoted, suggest
from bwgen.errors import Label, Span, SpecError
from bwgen.isa.formats import F32, I32, Format
from bwgen.lang import limits
from bwgen.lang.calls import ARITIES, EXAMPLES, FLOAT_FUNCTIONS, REDUCTIONS, ROUNDINGS, instead_of
from bwgen.lang.declarations import Declarations, format_named, whole_number
from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Kind
from bwgen.lang.patterns import Patterns
from bwgen.lang.powers import power
from bwgen.lang.ranges import Ranges
from bwgen.lang.reductions import reduction, softmax
from bwgen.lang.refusal import refusal
from bwgen.lang.syntax import KEYWORDS, SLASHES, Node, reserved
from bwgen.lang.terms import E, Graph, Group, Index, Position, Reduce, affine, kind_of
from bwgen.signature import LARGEST_I32, Size, spelled

_ARITHMETIC = ("+", "-", "*", "/", "//", "%")


@dataclass(frozen=True)
class Let:
    indices: dict[Index, Size | None]
    value: Expr
    span: Span


class BoundedGraph(Graph):
    """A graph that refuses to grow past the limits."""

    def __init__(self) -> None:
        super().__init__()
        self._depths: dict[Expr, int] = {}
        self._patterns, self._reductions = Patterns(), set[tuple[int, int]]()
        self.place: Span | None = None  # the statement that is being read

    def add(self, expr: E) -> E:
        if any(child not in self._depths for child in expr.children):  # made outside this graph
            expr = cast(E, expr.with_children(self.add))
        expr = super().add(expr)
        if expr not in self._depths:
            self._depths[expr] = 1 + max((self._depths[child] for child in expr.children), default=0)
            if isinstance(
                expr, Reduce
            ):  # a `let` that is read with other names for its indices is no new one
                self._reductions.add((self._patterns.of(expr).pattern, expr.span.start))
            place = self.place or expr.span
            limits.NESTING.check(self._depths[expr], place)
            limits.OPERATIONS.check(len(self), place)
            limits.REDUCTIONS.check(len(self._reductions), place)
        return expr


class Statement:
    """Checks the expressions of one statement."""

    def __init__(self, node: Node, declared: Declarations, lets: dict[str, Let], graph: BoundedGraph) -> None:
        self.node, self.declared, self.lets, self.graph = node, declared, lets, graph
        self.ranges = Ranges()
        self.lets_read: set[str] = set()
        self._scope: dict[str, Index] = {}
        self._sizes: dict[Index, Size] = {}
        self._awaited: dict[Index, Span] = {}  # by a softmax

    def value(self, node: Node) -> Expr:
        """Read twice if it has a softmax, whose index has a range only after the whole statement."""
        value = self.expression(node)
        for index, span in self._awaited.items():
            self._sizes[index] = self._sizes.get(index) or self.size_of(index, span)
        return self.expression(node) if self._awaited else value

    def size_of(self, index: Index, span: Span) -> Size:
        if size := self.ranges.size_of(index):
            return size
        fix = f"use it on an axis of a tensor, as in `a[m, {index.name}]`"
        fix += f", or bound it, as in `{index.name} < 32`" * (index.binder == span.start)
        raise refusal("index-size", f"nothing says what `{index.name}` ranges over", span, fix=fix)

    def bind(self, node: Node, binder: int = 0) -> Index:
        name = node.text
        if name in KEYWORDS:
            raise reserved(node.span)
        if name in self._scope:
            fix = "give this index a name of its own"
            raise refusal("duplicate", f"`{name}` is already an index here", node.span, fix=fix)
        if name in self.declared.names and not self._has_axes(name):
            other = Label(self.declared.names[name], "declared here")
            fix = f"name the index differently, such as `{name.lower() if name.isupper() else name + '_'}`"
            message = f"`{name}` is already declared, and cannot also be an index"
            raise refusal("duplicate", message, node.span, other, fix=fix)
        self._scope[name] = Index(name, binder)
        return self._scope[name]

    def is_free(self, name: Node) -> bool:
        """Whether a name without brackets can only be a new index."""
        word = name.text
        return (
            word != "inf"
            and word not in self._scope
            and (word not in self.declared.names or self._has_axes(word))
        )

    def expression(self, node: Node, depth: int = 0, in_index: bool = False) -> Expr:
        limits.NESTING.check(depth, node.span)
        first, *rest = node.parts
        match node.rule:
            case "number":
                whole = whole_number(first)
                fits = whole is not None and whole <= LARGEST_I32
                return self.graph.number(int(node.text) if fits else float(node.text), node.span)
            case "parentheses":
                return self.expression(first, depth + 1, in_index)
            case "unary":
                return self._unary(first.text, self.expression(rest[0], depth + 1, in_index), node.span)
            case "binary":
                left = self.expression(first, depth + 1, in_index)
                if rest[0].rule == "POWER":
                    return power(self.graph, left, self.expression(rest[1], depth + 1), node.span)
                right = self.expression(rest[1], depth + 1, in_index)
                if rest[0].text == "/" and in_index and left.kind == right.kind == "i32":
                    return self._floor(left, right, node)
                return self._binary(rest[0].text, left, right, node.span)
            case "call":
                return self._call(node, depth + 1, in_index)
            case "name" if node.text in self._scope:
                return self.graph.position(self._scope[node.text], node.span)
            case "name" if node.text == "inf":
                return self.graph.number(math.inf, node.span)
            case "name" if node.text in self.declared.dims:
                return self.graph.extent(self.declared.given(node), node.span)
        return self._element(node, depth + 1)

    def _has_axes(self, name: str) -> bool:
        """Whether every use of the name has brackets, so that an index may share it."""
        if name in self.lets:
            return bool(self.lets[name].indices)
        return name in self.declared.tensors and bool(self.declared.tensors[name].shape)

    def _agreeing(self, *operands: Expr, at_least: Kind = "i32") -> list[Expr]:
        kind: Kind = "f32" if any(operand.kind == "f32" for operand in operands) else at_least
        return [self.graph.convert(operand, kind) for operand in operands]

    def _unary(self, operator: str, operand: Expr, span: Span) -> Expr:
        if operator == "not":
            return self.graph.apply("not", self.graph.convert(operand, "bool"), span=span)
        (operand,) = self._agreeing(operand)
        return operand if operator == "+" else self.graph.apply("neg", operand, span=span)

    def _binary(self, operator: str, left: Expr, right: Expr, span: Span) -> Expr:
        if operator in ("and", "or"):
            return self.graph.apply(
                operator, *(self.graph.convert(x, "bool") for x in (left, right)), span=span
            )
        operands = self._agreeing(left, right, at_least="f32" if operator == "/" else "i32")
        return self.graph.apply(
            operator, *operands, span=span, kind=None if operator in _ARITHMETIC else "bool"
        )

    def _floor(self, left: Expr, right: Expr, node: Node) -> Expr:
        divisor = affine(right)
        if divisor is None or divisor.index:
            return self.graph.apply("//", left, right, span=node.span)
        if divisor.plus <= 0:
            message = f"an index is divided by {divisor.plus}, which is not positive"
            raise refusal("bad-index", message, node.parts[2].span, fix="write it as in `k / 32`")
        return self.graph.apply("//", left, self.graph.number(divisor.plus, right.span), span=node.span)

    def _call(self, node: Node, depth: int, in_index: bool) -> Expr:
        name, *arguments = node.parts
        function, format = name.text, format_named(name.text)
        if function == "uniform":
            return self._uniform(node, depth, in_index)
        pairs = dict.fromkeys((*REDUCTIONS, "softmax", "group"), 2)
        arity = 1 if format else {**ARITIES, "bool": 1, **pairs}.get(function)
        if arity is None:
            raise self._unknown_function(name)
        if len(arguments) != arity:
            message = f"`{function}` takes {arity} argument{'s' * (arity > 1)}, not {len(arguments)}"
            example = EXAMPLES.get(function, f"{function}({', '.join('xy'[:arity])})")
            raise refusal("arguments", message, node.span, fix=f"write it as `{example}`")
        if function in REDUCTIONS:
            return self._reduce(node, depth)
        if function == "softmax":
            return self._softmax(node, depth)
        if function == "group":
            return self._group(node, depth)
        operands = [self.expression(argument, depth, in_index) for argument in arguments]
        if function == "bool":
            return self.graph.convert(operands[0], "bool")
        if format:
            return self._cast(format, operands[0], node.span)
        if function == "where":
            operands = [self.graph.convert(operands[0], "bool"), *self._agreeing(*operands[1:])]
        else:
            operands = self._agreeing(*operands, at_least="f32" if function in FLOAT_FUNCTIONS else "i32")
        if function in ROUNDINGS and operands[0].kind == "i32":
            return operands[0]
        if function == "clamp":
            value, low, high = operands
            function, operands = "minimum", [self.graph.apply("maximum", value, low, span=node.span), high]
        if function == "relu" and operands[0].kind == "i32":
            function, operands = "maximum", [*operands, self.graph.number(0, node.span)]
        return self.graph.apply(function, *operands, span=node.span)

    def _uniform(self, node: Node, depth: int, in_index: bool) -> Expr:
        arguments = node.parts[1:]
        keys = [self.expression(argument, depth, in_index) for argument in arguments]
        floats = [argument for argument, key in zip(arguments, keys, strict=True) if key.kind == "f32"]
        if floats or not keys:
            message = "`uniform` takes integers: a seed, and the indices that it should vary along"
            fix = f"declare `in seed: i32`, and write `{EXAMPLES['uniform']}`; it lies in [0, 1)"
            raise refusal("arguments", message, (floats or [node])[0].span, fix=fix)
        return self.graph.apply("uniform", *self._agreeing(*keys), kind="f32", span=node.span)

    def _cast(self, format: Format, operand: Expr, span: Span) -> Expr:
        """`f32(x)` stays even round an f32, since it says what an operand is rounded to."""
        if format == I32 or (format == F32 and operand.kind == "bool"):
            return self.graph.convert(operand, kind_of(format))
        if format.is_float or operand.kind == "bool":
            operand = self.graph.convert(operand, kind_of(format))
        return self.graph.add(Cast(kind=kind_of(format), format=format, operand=operand, span=span))

    def _reduce(self, node: Node, depth: int) -> Expr:
        name, subject, body = node.parts
        function, bound = name.text, None
        if subject.rule == "binary" and subject.parts[1].text == "<":
            subject, _, bound = subject.parts
        compares = (
            function in ("max", "min") and not bound and subject.text not in re.findall(r"\w+", body.text)
        )
        if subject.rule != "name" or compares:
            fix = f"write it as `{EXAMPLES[function]}`"
            if compares:
                which = "greater" if function == "max" else "lesser"
                fix = f"for the {which} of two values, write `{function}imum(x, y)`; to reduce, {fix}"
            message = f"the first argument of `{function}` is the index to reduce over"
            raise refusal("arguments", message, subject.span, fix=fix)
        index = self.bind(subject, binder=subject.span.start)
        (value,) = self._agreeing(self.expression(body, depth))
        del self._scope[index.name]
        self._sizes[index] = self.declared.bound(bound) if bound else self.size_of(index, subject.span)
        return reduction(self.graph, function, index, self._sizes[index], value, node.span)

    def _softmax(self, node: Node, depth: int) -> Expr:
        _, subject, body = node.parts
        if subject.text not in self._scope:
            message = "the first argument of `softmax` is an index that is in scope, since it binds none"
            fix = "write it as in `p[i, j] = softmax(j, s[i, j])` or `sum(j, softmax(j, s[i, j]) * v[j, e])`"
            raise refusal("arguments", message, subject.span, fix=fix)
        index, scores = self._scope[subject.text], self.graph.convert(self.expression(body, depth), "f32")
        if index not in self._sizes:
            self._awaited[index] = subject.span
            return scores
        return softmax(self.graph, index, self._sizes[index], scores, node.span)

    def _group(self, node: Node, depth: int) -> Expr:
        _, row, name = node.parts
        (place,) = self._agreeing(self.expression(row, depth))
        if place.kind != "i32":
            message = "the first argument of `group` is a row's number"
            raise refusal("arguments", message, row.span, fix="write it as `group(m, ends)`")
        ends = self.declared.tensors.get(name.text)
        if ends is None or ends.format != I32 or len(ends.shape) != 1 or ends.role != "in":
            message = "the second argument of `group` is an `in` of i32 with one axis, without brackets"
            fix = "declare `in ends: i32[E]`, and write `group(m, ends)`"
            if ends is None and name.rule == "name":
                fix = suggest(name.text, self.declared.tensors, fix)
            raise refusal("arguments", message, name.span, fix=fix)
        return self.graph.group(place, ends, node.span)

    def _element(self, node: Node, depth: int) -> Expr:
        name = node.parts[0]
        if let := self.lets.get(name.text):
            self.lets_read.add(name.text)
            subscripts = self.subscripts(node, list(let.indices.values()), let.span, depth)
            pairs = zip(let.indices, subscripts, strict=True)
            changed = tuple((i, x) for i, x in pairs if not (isinstance(x, Position) and x.index == i))
            return self.graph.substitute(let.value, changed) if changed else let.value
        if (tensor := self.declared.tensors.get(name.text)) is None:
            raise self._unknown_name(name)
        subscripts = self.subscripts(node, list(tensor.shape), tensor.span, depth)
        return self.graph.read(tensor, *subscripts, span=node.span)

    def subscripts(self, node: Node, shape: list[Size | None], declared: Span, depth: int = 0) -> list[Expr]:
        check_rank(node, len(shape), declared)
        subscripts = []
        for written, size in zip(node.parts[1:], shape, strict=True):
            subscript = self.expression(written, depth, in_index=True)
            if subscript.kind == "f32":
                message = f"an index is a whole number, and {quoted(written.span)} is f32"
                fix = "round it with `i32(...)`"
                if any(map(_divides_integers, subscript.walk())):
                    fix = "outside square brackets `/` gives f32; write `//` there, which rounds down"
                raise refusal("bad-index", message, written.span, fix=fix)
            if isinstance(subscript, Extent) and subscript.size == size:
                dim = spelled(subscript.size)
                fix = (
                    f"did you mean `{dim.lower()}`?"
                    if dim.lower() in self._scope
                    else f"the last is `{dim} - 1`"
                )
                raise refusal(
                    "bad-index", f"`{dim}` is this axis's size, one past its end", written.span, fix=fix
                )
            if size is not None:
                self.ranges.note(subscript, size, written.span, of_let=node.parts[0].text in self.lets)
                _check_runs(subscript, size, written.span)
            subscripts.append(self.graph.convert(subscript, "i32"))
        return subscripts

    def _unknown_name(self, name: Node) -> SpecError:
        word = name.text
        message = f"there is no tensor, `let` or index `{word}` here"
        if word in KEYWORDS:
            return reserved(name.span)
        if word in self._scope:
            message, fix = f"`{word}` is an index, and has no elements", "delete the brackets"
        elif word in self.declared.dims:
            message, fix = f"`{word}` is a dim, and has no elements", "delete the brackets"
        elif word in self.declared.names:
            message, fix = f"`{word}` is used before it is defined", "define each `let` above its first use"
        elif word in ARITIES:
            message, fix = f"`{word}` is a function", f"call it with parentheses: `{word}(...)`"
        else:
            otherwise = "declare it; an index must appear left of `=`, or first in a reduction"
            if self.node.rule == "let":
                let, *indices = (part.text for part in self.node.parts[0].parts)
                otherwise += f", as in `let {let}[{', '.join([*indices, word])}] = ...`"
            fix = suggest(word, [*self._scope, *self.declared.tensors, *self.lets], otherwise)
        if name.source.text[: name.span.start].rstrip().endswith("//"):
            fix = f"{SLASHES}; otherwise {fix}"
        return refusal("unknown-name", message, name.span, fix=fix)

    def _unknown_function(self, name: Node) -> SpecError:
        word = name.text
        if word in self.declared.tensors or word in self.lets:
            fix = f"index it with square brackets: `{word}[...]`"
        else:
            fix = instead_of(word)
        return refusal("unknown-function", f"there is no function `{word}`", name.span, fix=fix)


def _divides_integers(expr: Expr) -> bool:
    """Whether it is a `/` between two values that were i32."""
    operands = expr.operands if isinstance(expr, Apply) and expr.function == "/" else ()
    return bool(operands) and all(isinstance(x, Cast) and x.operand.kind == "i32" for x in operands)


def check_rank(element: Node, rank: int, declared: Span) -> None:
    name, *subscripts = element.parts
    if len(subscripts) != rank:
        given = f"{len(subscripts)} {'index' if len(subscripts) == 1 else 'indices'}"
        message = f"`{name.text}` has {rank} {'axis' if rank == 1 else 'axes'}, but is given {given}"
        fix = "give one index for each axis, in square brackets"
        raise refusal("rank", message, element.span, Label(declared, "declared here"), fix=fix)


def _check_runs(subscript: Expr, size: Size, span: Span) -> None:
    if isinstance(subscript, Group) and size != (runs := subscript.ends.shape[0]):
        message = f"there are {spelled(runs)} runs, but this axis has size {spelled(size)}"
        ends = Label(subscript.ends.span, "one end for each run")
        raise refusal("index-size", message, span, ends, fix=f"declare this axis as `{spelled(runs)}`")
