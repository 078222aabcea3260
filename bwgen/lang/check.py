"""A syntax tree to checked mathematics."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.diagnostics import quoted, suggest
from bwgen.errors import Label, Span
from bwgen.lang import limits
from bwgen.lang.declarations import Declarations
from bwgen.lang.expressions import BoundedGraph, Let, Statement, check_rank
from bwgen.lang.nodes import Cast, Expr, Read
from bwgen.lang.refusal import refusal
from bwgen.lang.syntax import KEYWORDS, Node, reserved
from bwgen.lang.terms import Equation, Reduce
from bwgen.signature import Tensor


@dataclass(frozen=True, eq=False)
class Mathematics:
    name: str
    span: Span  # of the name
    dims: dict[str, int]
    tensors: tuple[Tensor, ...]
    options: dict[str, tuple[str, Span]]  # `precision` and `accumulate`, where they are set
    equations: tuple[Equation, ...]


def check(kernel: Node, needs_equations: bool) -> Mathematics:
    name, *items = kernel.parts
    if name.text in KEYWORDS - {"sparse", "blocked"}:
        raise reserved(name.span)
    declared = _declarations(items)
    graph, lets = BoundedGraph(), dict[str, Let]()
    equations: dict[str, Equation] = {}
    for item in items:
        graph.place = item.span
        statement = Statement(item, declared, lets, graph)
        if item.rule == "let":
            lets[item.parts[0].parts[0].text] = _let(item, statement)
        elif item.rule == "equation":
            tensor = _target(item.parts[0], declared, equations)
            equations[tensor.name] = _equation(item, tensor, statement)
    tensors = tuple(declared.tensors.values())
    _check_outputs(declared, equations if equations or needs_equations else None, name.span)
    return Mathematics(name.text, name.span, declared.dims, tensors, declared.options, (*equations.values(),))


def _declarations(items: list[Node]) -> Declarations:
    declared = Declarations()
    for dim in (dim for item in items if item.rule == "dims" for dim in item.parts):
        declared.add_dim(dim)
    for item in items:
        if item.rule == "tensor":
            declared.add_tensor(item)
        elif item.rule == "option":
            declared.add_option(item)
        elif item.rule == "let":
            declared.claim(item.parts[0].parts[0])
    return declared


def _index_names(left: Node) -> list[Node]:
    subscripts = left.parts[1:]
    limits.RANK.check(len(subscripts), left.span)
    for subscript in subscripts:
        if subscript.rule != "name":
            raise refusal(
                "scatter",
                f"left of `=` an index is a plain name, not {quoted(subscript.span)}",
                subscript.span,
                cause="each element of an output is written once, in place; there is no scatter",
                fix="compute an index on the right instead, as in `y[m, n] = sum(k, x[token[m], k] * ...)`",
            )
    return subscripts


def _let(item: Node, statement: Statement) -> Let:
    left, right = item.parts
    indices = [statement.bind(name) for name in _index_names(left)]
    value = statement.expression(right)
    return Let({index: statement.ranges.size_of(index) for index in indices}, value, left.span)


def _target(left: Node, declared: Declarations, equations: dict[str, Equation]) -> Tensor:
    name = left.parts[0]
    tensor = declared.tensors.get(name.text)
    if tensor is None:
        outputs = [t.name for t in declared.tensors.values() if t.role != "in"]
        otherwise = "declare it with `out`, or put `let` in front; a schedule's keys go inside `schedule { }`"
        fix = suggest(name.text, [*outputs, "precision", "accumulate"], otherwise)
        raise refusal("unknown-name", f"there is no output `{name.text}`", name.span, fix=fix)
    if tensor.role == "in":
        message = f"`{name.text}` is an `in`, and cannot be written"
        declaration = Label(tensor.span, "declared here")
        raise refusal("write-to-input", message, name.span, declaration, fix="declare it `out` or `inout`")
    if tensor.name in equations:
        first = Label(equations[tensor.name].span, "first defined here")
        fix = "define it once; `let` names the steps on the way"
        raise refusal("duplicate", f"`{name.text}` is defined twice", left.span, first, fix=fix)
    return tensor


def _equation(item: Node, tensor: Tensor, statement: Statement) -> Equation:
    left, right = item.parts
    check_rank(left, len(tensor.shape), tensor.span)
    indices = {}
    for name, size in zip(_index_names(left), tensor.shape, strict=True):
        index = statement.bind(name)
        statement.ranges.note(statement.position(index, name.span), size, name.span)
        indices[index] = size
    value = statement.expression(right)
    for index in indices:
        statement.ranges.size_of(index)
    if tensor.is_bool and not _is_0_or_1(value):
        value = statement.graph.convert(value, "bool")
    if value.kind == "bool":
        value = statement.graph.convert(value, "i32")
    return Equation(tensor, indices, value, left.span)


def _is_0_or_1(value: Expr) -> bool:
    """Once it is stored: a `max` over nothing saturates to 0."""
    if isinstance(value, Reduce):
        return value.function == "max" and _is_0_or_1(value.body)
    return (isinstance(value, Cast) and value.operand.kind == "bool") or (
        isinstance(value, Read) and value.tensor.is_bool
    )


def _check_outputs(declared: Declarations, equations: dict[str, Equation] | None, kernel: Span) -> None:
    """`equations` is None for an interface."""
    outputs = [tensor for tensor in declared.tensors.values() if tensor.role != "in"]
    if not outputs:
        fix = "declare one, such as `out d: bf16[M, N]`" + ", and define it" * (equations is not None)
        raise refusal("no-output", "this kernel has no output", kernel, fix=fix)
    for tensor in outputs:
        if equations is not None and tensor.name not in equations:
            fix = f"add an equation `{tensor.name}[...] = ...`, or delete it"
            raise refusal("no-output", f"`{tensor.name}` is never written", tensor.span, fix=fix)
        for dim in (size.dim for size in tensor.shape if size.dim and size.dim not in declared.given_dims):
            cause = "sizes are taken from the arguments at each call"
            fix = "write a number for this axis, or a dim of an input"
            raise refusal("bad-size", f"no input has an axis of `{dim}`", tensor.span, cause=cause, fix=fix)
