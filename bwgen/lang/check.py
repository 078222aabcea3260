"""A syntax tree to checked mathematics."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from bwgen.diagnostics import quoted, suggest
from bwgen.errors import Label, Span
from bwgen.lang import limits
from bwgen.lang.calls import REDUCTIONS
from bwgen.lang.declarations import Declarations
from bwgen.lang.expressions import BoundedGraph, Let, Statement, check_rank
from bwgen.lang.folding import without_idle_casts
from bwgen.lang.nodes import Cast, Expr, Kind, Read
from bwgen.lang.reductions import arriving
from bwgen.lang.refusal import refusal
from bwgen.lang.syntax import KEYWORDS, Node, reserved
from bwgen.lang.terms import Equation, Index, Position, Reduce
from bwgen.signature import Tensor


@dataclass(frozen=True, eq=False)
class Mathematics:
    name: str
    span: Span  # of the name
    dims: dict[str, int]
    tensors: tuple[Tensor, ...]
    options: dict[str, tuple[str, Span]]  # `precision` and `accumulate`, where they are set
    equations: tuple[Equation, ...]
    lets: tuple[tuple[str, Expr], ...] = ()  # to name values by, and to store
    masked: frozenset[str] = (
        frozenset()
    )  # in a pass, operands that are 0 where their product's condition fails


def check(kernel: Node, needs_equations: bool) -> Mathematics:
    name, *items = kernel.parts
    if name.text in KEYWORDS - {"sparse", "blocked"}:
        raise reserved(name.span)
    declared = _declarations(items)
    definitions = _Definitions(declared)
    for item in items:
        if item.rule in ("let", "equation"):
            definitions.add(item)
    equations, tensors = definitions.equations, tuple(declared.tensors.values())
    _check_outputs(declared, equations if equations or needs_equations else None, name.span)
    _check_order(equations)
    lets = tuple((word, let.value) for word, let in definitions.lets.items())
    return Mathematics(name.text, name.span, declared.dims, tensors, declared.options, tuple(equations), lets)


def _declarations(items: list[Node]) -> Declarations:
    declared, totals = Declarations(), set[str]()
    for dim in (dim for item in items if item.rule == "dims" for dim in item.parts):
        declared.add_dim(dim)
    for item in items:
        if item.rule == "tensor":
            declared.add_tensor(item)
        elif item.rule == "option":
            declared.add_option(item)
        elif item.rule == "let":
            name = item.parts[0].parts[0]
            if not (_adds(item) and name.text in totals):
                declared.claim(name)
            totals |= {name.text} if _adds(item) else set()
    return declared


def _adds(item: Node) -> bool:
    return item.parts[1].rule == "ADD"


def _names_in(subscripts: list[Node], bound: tuple[str, ...] = (), depth: int = 0) -> Iterator[Node]:
    """Those that have no brackets, and that no reduction binds."""
    for node in subscripts:
        limits.NESTING.check(depth, node.span)
        parts = node.parts
        if node.rule == "name" and node.text not in bound:
            yield node
        elif node.rule == "call" and parts[0].text in REDUCTIONS and parts[1:]:
            index = parts[1].parts[0].text
            yield from _names_in(parts[2:], (*bound, index), depth + 1)
        else:
            is_group = node.rule == "call" and parts[0].text == "group"
            yield from _names_in(parts[:2] if is_group else parts, bound, depth + 1)


class _Definitions:
    def __init__(self, declared: Declarations) -> None:
        self.declared, self.graph = declared, BoundedGraph()
        self.equations: list[Equation] = []
        self.lets: dict[str, Let] = {}
        self._lets_read: set[str] = set()

    def add(self, item: Node) -> None:
        self.graph.place, left = item.span, item.parts[0]
        limits.RANK.check(len(left.parts) - 1, left.span)
        statement = Statement(item, self.declared, self.lets, self.graph)
        if item.rule == "equation":
            self.equations.append(self._equation(item, statement))
        else:
            self.lets[left.parts[0].text] = (self._total if _adds(item) else self._let)(item, statement)
        self._lets_read |= statement.lets_read

    def _let(self, item: Node, statement: Statement) -> Let:
        left, right = item.parts
        for subscript in (subscript for subscript in left.parts[1:] if subscript.rule != "name"):
            message = f"left of a `let`'s `=` an index is a plain name, not {quoted(subscript.span)}"
            raise refusal(
                "bad-index", message, subscript.span, fix="to add terms at computed places, write `+=`"
            )
        indices = [statement.bind(name) for name in left.parts[1:]]
        value = statement.value(right)
        return Let({index: statement.ranges.size_of(index) for index in indices}, value, left.span)

    def _total(self, item: Node, statement: Statement) -> Let:
        """A `let` with `+=` is the sum of the terms that arrive at each place."""
        graph, (left, _, right) = self.graph, item.parts
        name, earlier = left.parts[0], self.lets.get(left.parts[0].text)
        axes = [
            Index(f"axis{number}") for number in range(len(earlier.indices if earlier else left.parts[1:]))
        ]
        names = {
            statement.bind(n, n.span.start): n for n in _names_in(left.parts[1:]) if statement.is_free(n)
        }
        subscripts = statement.subscripts(left, [None] * len(axes), (earlier or left).span)
        term = statement.value(right)
        if name.text in self._lets_read | statement.lets_read:
            message = f"`{name.text}` is added to after it has been read"
            raise refusal("duplicate", message, left.span, fix="put every `+=` above the first use")
        plain = {x.index for x in subscripts if isinstance(x, Position)}
        sizes = {i: statement.size_of(i, n.span) for i, n in names.items() if i not in plain}
        places = [graph.position(axis, left.span) for axis in axes]
        value = arriving(
            graph, places, subscripts, sizes, graph.convert(term, "i32") if term.kind == "bool" else term
        )
        shape = [statement.ranges.size_of(x.index) if isinstance(x, Position) else None for x in subscripts]
        if earlier:
            kind: Kind = "f32" if "f32" in (earlier.value.kind, value.kind) else "i32"
            value = graph.apply(
                "+", *(graph.convert(x, kind) for x in (earlier.value, value)), span=left.span
            )
            shape = [first or size for first, size in zip(earlier.indices.values(), shape, strict=True)]
        return Let(dict(zip(axes, shape, strict=True)), value, left.span)

    def _equation(self, item: Node, statement: Statement) -> Equation:
        left, adds, graph = item.parts[0], _adds(item), self.graph
        tensor, written = self._target(left.parts[0], adds), left.parts[1:]
        check_rank(left, len(tensor.shape), tensor.span)
        is_plain = not adds and all(subscript.rule == "name" for subscript in written)
        is_whole = is_plain and tensor.role == "out"
        names = {statement.bind(n): n for n in _names_in(written) if is_whole or statement.is_free(n)}
        subscripts = statement.subscripts(left, list(tensor.shape), tensor.span)
        value = statement.value(item.parts[-1])
        indices = {index: statement.size_of(index, name.span) for index, name in names.items()}
        if isinstance(bare := without_idle_casts(value), Reduce):
            value = bare
        if tensor.is_bool and not _is_0_or_1(value):
            value = graph.convert(value, "bool")
        if value.kind == "bool":
            value = graph.convert(value, "i32")
        equation = Equation(tensor, indices, value, left.span, tuple(subscripts), adds)
        for other in (other for other in self.equations if other.tensor is tensor):
            if equation.is_plain or other.is_plain or other.adds != adds:
                first = Label(other.span, "first defined here")
                cause = "only equations with `+=`, or only those at computed places, can share a tensor"
                fix = "define it once; `let` names the steps on the way"
                raise refusal(
                    "duplicate", f"`{tensor.name}` is defined twice", left.span, first, cause=cause, fix=fix
                )
        return equation

    def _target(self, name: Node, adds: bool) -> Tensor:
        tensor = self.declared.tensors.get(name.text)
        if tensor is None:
            outputs = [t.name for t in self.declared.tensors.values() if t.role != "in"]
            otherwise = (
                "declare it with `out`, or put `let` in front; a schedule's keys go inside `schedule { }`"
            )
            fix = suggest(name.text, [*outputs, "precision", "accumulate"], otherwise)
            raise refusal("unknown-name", f"there is no output `{name.text}`", name.span, fix=fix)
        declaration = Label(tensor.span, "declared here")
        if tensor.role == "in":
            message = f"`{name.text}` is an `in`, and cannot be written"
            raise refusal(
                "write-to-input", message, name.span, declaration, fix="declare it `out` or `inout`"
            )
        if adds and tensor.is_bool:
            message, fix = (
                f"`{name.text}` is bool, and cannot be added to",
                "count in a `let`, and compare that with 0",
            )
            raise refusal("bad-type", message, name.span, declaration, fix=fix)
        return tensor


def _check_order(equations: list[Equation]) -> None:
    last = {equation.tensor: number for number, equation in enumerate(equations)}
    for number, equation in enumerate(equations):
        for read in (
            node for node in equation.walk() if isinstance(node, Read) and node.tensor.role == "out"
        ):
            if last[read.tensor] >= number:
                message = f"`{read.tensor.name}` is read before it has been written"
                here = Label(equation.span, "this equation needs it")
                fix = "put its equations above this one, or declare it `inout` to read what it held before"
                raise refusal("read-before-written", message, read.span, here, fix=fix)


def _is_0_or_1(value: Expr) -> bool:
    """Once it is stored: a `max` over nothing saturates to 0."""
    if isinstance(value, Reduce):
        return value.function == "max" and _is_0_or_1(value.body)
    return (isinstance(value, Cast) and value.operand.kind == "bool") or (
        isinstance(value, Read) and value.tensor.is_bool
    )


def _check_outputs(declared: Declarations, equations: list[Equation] | None, kernel: Span) -> None:
    """`equations` is None for an interface."""
    outputs = [tensor for tensor in declared.tensors.values() if tensor.role != "in"]
    if not outputs:
        fix = "declare one, such as `out d: bf16[M, N]`" + ", and define it" * (equations is not None)
        raise refusal("no-output", "this kernel has no output", kernel, fix=fix)
    for tensor in outputs:
        if equations is not None and all(equation.tensor is not tensor for equation in equations):
            fix = f"add an equation `{tensor.name}[...] = ...`, or delete it"
            raise refusal("no-output", f"`{tensor.name}` is never written", tensor.span, fix=fix)
        for dim in (size.dim for size in tensor.shape if size.dim and not declared.is_given(size.dim)):
            cause = "sizes are taken from the arguments at each call"
            fix = "write a number for this axis, or a dim of an input"
            raise refusal("bad-size", f"no input has an axis of `{dim}`", tensor.span, cause=cause, fix=fix)
