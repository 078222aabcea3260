"""The right side of a `let` or an equation: names resolved, kinds made to agree, each `let` written out."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from bwgen.diagnostics import closest, listed, quoted, suggest
from bwgen.errors import Label, Span, SpecError
from bwgen.isa.formats import E8M0, F32, FORMATS, I32, Format
from bwgen.lang import limits
from bwgen.lang.declarations import Declarations, absent_type, format_named, whole_number
from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Kind, Read
from bwgen.lang.powers import power
from bwgen.lang.ranges import Ranges
from bwgen.lang.refusal import refusal
from bwgen.lang.syntax import KEYWORDS, SLASHES, Node, reserved
from bwgen.lang.terms import E, Graph, Group, Index, Position, Reduce, affine, kind_of
from bwgen.signature import LARGEST_I32, Size, Tensor, spelled

FLOAT_FUNCTIONS = (
    *("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "sigmoid", "gelu", "gelu_tanh", "silu"),
    *("relu_grad", "gelu_grad", "gelu_tanh_grad", "silu_grad"),
    *("exp2", "log2", "sin", "cos", "softplus"),
)
ROUNDINGS = ("round", "floor", "ceil")
ARITIES = {
    **dict.fromkeys(("where", "clamp"), 3),
    **dict.fromkeys(("maximum", "minimum"), 2),
    **dict.fromkeys(("abs", "relu", *ROUNDINGS, *FLOAT_FUNCTIONS), 1),
}
_ARITHMETIC = ("+", "-", "*", "/", "//", "%")

Substitution = tuple[tuple[Index, Expr], ...]


@dataclass(frozen=True)
class Let:
    indices: dict[Index, Size | None]
    value: Expr
    span: Span


class BoundedGraph(Graph):
    """A graph that refuses to grow past the limits, and can put expressions in place of indices."""

    def __init__(self) -> None:
        super().__init__()
        self._depths: dict[Expr, int] = {}
        self._substituted: dict[tuple[Expr, Substitution], Expr] = {}
        self._reductions = 0
        self.place: Span | None = None  # the statement that is being read

    def add(self, expr: E) -> E:
        expr = super().add(expr)
        if expr not in self._depths:
            self._depths[expr] = 1 + max((self._depths[child] for child in expr.children), default=0)
            self._reductions += isinstance(expr, Reduce)
            place = self.place or expr.span
            limits.NESTING.check(self._depths[expr], place)
            limits.OPERATIONS.check(len(self), place)
            limits.REDUCTIONS.check(self._reductions, place)
        return expr

    def substitute(self, expr: Expr, values: Substitution) -> Expr:
        if (expr, values) not in self._substituted:
            value = dict(values).get(expr.index) if isinstance(expr, Position | Group) else None
            if value is None:
                value = self.add(expr.with_children(lambda child: self.substitute(child, values)))
            elif isinstance(expr, Group):
                value = self.add(replace(expr, index=_plain_row(value, value.span)))
            self._substituted[expr, values] = value
        return self._substituted[expr, values]


class Statement:
    """Checks the expressions of one statement."""

    def __init__(self, node: Node, declared: Declarations, lets: dict[str, Let], graph: BoundedGraph) -> None:
        self.node, self.declared, self.lets, self.graph = node, declared, lets, graph
        self.ranges = Ranges()
        self._scope: dict[str, Index] = {}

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

    def position(self, index: Index, span: Span) -> Position:
        return self.graph.add(Position(kind="i32", index=index, span=span))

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
                return self.position(self._scope[node.text], node.span)
            case "name" if node.text == "inf":
                return self.graph.number(math.inf, node.span)
            case "name" if node.text in self.declared.dims:
                return self._extent(node)
        return self._element(node, depth + 1)

    def _extent(self, dim: Node) -> Expr:
        if dim.text not in self.declared.given_dims:
            fix = f"name a constant with `let {dim.text} = {self.declared.dims[dim.text]}` instead"
            cause = "sizes are taken from the arguments at each call"
            raise refusal("bad-size", f"no input has an axis of `{dim.text}`", dim.span, cause=cause, fix=fix)
        return self.graph.add(Extent(kind="i32", size=Size(dim.text), span=dim.span))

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
        arity = 1 if format else {**ARITIES, "bool": 1, "sum": 2, "max": 2, "group": 2}.get(function)
        if arity is None:
            raise self._unknown_function(name)
        if len(arguments) != arity:
            message = f"`{function}` takes {arity} argument{'s' * (arity > 1)}, not {len(arguments)}"
            example = _CALLS.get(function, f"{function}({', '.join('xy'[:arity])})")
            raise refusal("arguments", message, node.span, fix=f"write it as `{example}`")
        if function in ("sum", "max"):
            return self._reduce(node, depth)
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
            fix = f"declare `in seed: i32`, and write `{_CALLS['uniform']}`; it lies in [0, 1)"
            raise refusal("arguments", message, (floats or [node])[0].span, fix=fix)
        return self.graph.apply("uniform", *self._agreeing(*keys), kind="f32", span=node.span)

    def _cast(self, format: Format, operand: Expr, span: Span) -> Expr:
        if format == E8M0:
            fix = "make scales with `bwgen.formats.quantize`"
            raise refusal("bad-type", "a value cannot be rounded to e8m0", span, fix=fix)
        if format.is_float or (operand.kind == "bool" and format != I32):
            operand = self.graph.convert(operand, kind_of(format))
        if format in (F32, I32):
            return self.graph.convert(operand, kind_of(format))
        return self.graph.add(Cast(kind=kind_of(format), format=format, operand=operand, span=span))

    def _reduce(self, node: Node, depth: int) -> Expr:
        name, subject, body = node.parts
        if subject.rule == "binary" and subject.parts[1].text == "<" and subject.parts[0].rule == "name":
            message = f"`{name.text}({subject.parts[0].text} < ..., ...)` is reserved for later"
            fix = "reduce over a whole axis, and mask it with `where`"
            raise refusal("reserved-form", message, subject.span, fix=fix)
        compares = name.text == "max" and subject.text not in re.findall(r"\w+", body.text)
        if subject.rule != "name" or compares:
            fix = f"write it as `{_CALLS[name.text]}`"
            if compares:
                fix = f"for the greater of two values, write `maximum(x, y)`; to reduce, {fix}"
            message = f"the first argument of `{name.text}` is the index to reduce over"
            raise refusal("arguments", message, subject.span, fix=fix)
        index = self.bind(subject, binder=subject.span.start)
        (value,) = self._agreeing(self.expression(body, depth))
        del self._scope[index.name]
        size = self.ranges.size_of(index)
        if size is None:
            fix = f"use it on an axis of a tensor, as in `a[m, {index.name}]`"
            raise refusal(
                "index-size", f"nothing says what `{index.name}` ranges over", subject.span, fix=fix
            )
        return self.graph.add(
            Reduce(kind=value.kind, function=name.text, index=index, size=size, body=value, span=node.span)
        )

    def _group(self, node: Node, depth: int) -> Expr:
        _, row, name = node.parts
        index = _plain_row(self.expression(row, depth), row.span)
        ends = self.declared.tensors.get(name.text)
        if ends is None or ends.format != I32 or len(ends.shape) != 1 or ends.role != "in":
            message = "the second argument of `group` is an `in` of i32 with one axis, without brackets"
            fix = "declare `in ends: i32[E]`, and write `group(m, ends)`"
            if ends is None and name.rule == "name":
                fix = suggest(name.text, self.declared.tensors, fix)
            raise refusal("arguments", message, name.span, fix=fix)
        return self.graph.add(Group(kind="i32", index=index, ends=ends, span=node.span))

    def _element(self, node: Node, depth: int) -> Expr:
        name = node.parts[0]
        if let := self.lets.get(name.text):
            subscripts = self._subscripts(node, list(let.indices.values()), let.span, depth)
            pairs = zip(let.indices, subscripts, strict=True)
            changed = tuple((i, x) for i, x in pairs if not (isinstance(x, Position) and x.index == i))
            return self.graph.substitute(let.value, changed) if changed else let.value
        tensor = self._readable(name)
        subscripts = self._subscripts(node, list(tensor.shape), tensor.span, depth)
        return self.graph.add(
            Read(kind=kind_of(tensor.format), tensor=tensor, indices=tuple(subscripts), span=node.span)
        )

    def _subscripts(self, node: Node, shape: list[Size | None], declared: Span, depth: int) -> list[Expr]:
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
                self.ranges.note(subscript, size, written.span)
                _check_runs(subscript, size, written.span)
            subscripts.append(self.graph.convert(subscript, "i32"))
        return subscripts

    def _readable(self, name: Node) -> Tensor:
        tensor = self.declared.tensors.get(name.text)
        if tensor is None:
            raise self._unknown_name(name)
        if tensor.role == "out":
            message = f"`{name.text}` is an `out`, and cannot be read"
            fix = "name the value with `let` and use that, or declare it `inout` to read what it held before"
            raise refusal("read-of-output", message, name.span, Label(tensor.span, "declared here"), fix=fix)
        return tensor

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
            otherwise = "declare it; an index must appear left of `=`, or first in a `sum` or `max`"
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
        elif instead := _INSTEAD.get(word) or absent_type(word):
            fix = instead
        elif near := _FAMILIAR.get(word) or closest(word, [*ARITIES, *_CALLS, *FORMATS]):
            fix = f"did you mean `{near}`?"
        else:
            fix = f"write it with {listed(ARITIES)}"
        return refusal("unknown-function", f"there is no function `{word}`", name.span, fix=fix)


_CALLS = {
    "sum": "sum(k, a[m, k] * b[n, k])",
    "max": "max(n, h[m, n])",
    "group": "group(m, ends)",
    "where": "where(condition, x, y)",
    "clamp": "clamp(x, low, high)",
    "uniform": "uniform(seed, m, n)",
}
_FAMILIAR = {
    "min": "minimum",
    "swish": "silu",
    "ln": "log",
    "select": "where",
    "clip": "clamp",
    "rint": "round",
    "rand": "uniform",
    "random": "uniform",
}
_INSTEAD = {
    "pow": "write `x ** 2`",
    "square": "write `x ** 2`",
    "mod": "write `x % y`",
    "dropout": "write `where(uniform(seed, m, n) < p, 0, x / (1 - p))`",
}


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


def _plain_row(row: Expr, span: Span) -> Index:
    if not isinstance(row, Position):
        message = "the first argument of `group` must be an index itself"
        raise refusal("arguments", message, span, fix="write it as `group(m, ends)`")
    return row.index


def _check_runs(subscript: Expr, size: Size, span: Span) -> None:
    if isinstance(subscript, Group) and size != (runs := subscript.ends.shape[0]):
        message = f"there are {spelled(runs)} runs, but this axis has size {spelled(size)}"
        ends = Label(subscript.ends.span, "one end for each run")
        raise refusal("index-size", message, span, ends, fix=f"declare this axis as `{spelled(runs)}`")
