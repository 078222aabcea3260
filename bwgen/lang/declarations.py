"""What a kernel declares: its sizes, its tensors and how it multiplies."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Literal, cast

from bwgen.diagnostics import closest, listed, quoted, suggest
from bwgen.errors import Label, Span
from bwgen.isa.formats import F32, FORMATS, I32, U8, Format
from bwgen.lang import limits
from bwgen.lang.refusal import refusal
from bwgen.lang.syntax import KEYWORDS, Node, reserved
from bwgen.lang.terms import scaled
from bwgen.signature import LARGEST_I32, Compound, Size, Tensor, extent

PRECISIONS = ("bf16x9", "bf16x8", "bf16x6", "tf32")
ACCUMULATORS = ("f32", "f16", "i32")

_OTHER_SPELLINGS = {
    "f32": ("fp32", "float"),
    "f16": ("fp16", "half"),
    "e4m3": ("fp8_e4m3", "float8_e4m3"),
    "e5m2": ("fp8_e5m2",),
    "e2m1": ("fp4",),
    "e8m0": ("ue8m0",),
}
_SPELLINGS = {
    spelling: format
    for name, format in FORMATS.items()
    for spelling in (name, format.dtype_name, *_OTHER_SPELLINGS.get(name, ()))
}
_ABSENT = {
    **dict.fromkeys(("u64", "uint64", "u32", "uint32"), "i32"),
    **dict.fromkeys(("i16", "int16", "u16", "uint16", "int"), "i32"),
    **dict.fromkeys(("f64", "fp64", "float64", "double"), "f32"),
}


def absent_type(word: str) -> str:
    """The fix for a type that other languages have, or ""."""
    if word.lower() in ("i64", "int64", "long"):
        return "write `i32`; such an input takes int64 arrays too"
    instead = _ABSENT.get(word.lower())
    return (
        f"write `{instead}`, and convert any such array to {FORMATS[instead].dtype_name}" if instead else ""
    )


def format_named(word: str) -> Format | None:
    return _SPELLINGS.get(word.lower())


def whole_number(token: Node) -> int | None:
    digits = token.text.replace("_", "")
    return int(digits) if digits.isdigit() else None


class Declarations:
    def __init__(self) -> None:
        self.names: dict[str, Span] = {}  # of dims, tensors and lets
        self.dims: dict[str, int] = {}
        self.tensors: dict[str, Tensor] = {}
        self.options: dict[str, tuple[str, Span]] = {}

    def claim(self, name: Node) -> str:
        if name.text in KEYWORDS:
            raise reserved(name.span)
        if name.text in self.names:
            first = Label(self.names[name.text], "first declared here")
            message = f"`{name.text}` is declared twice"
            raise refusal("duplicate", message, name.span, first, fix="rename or delete one of them")
        self.names[name.text] = name.span
        return name.text

    def add_dim(self, node: Node) -> None:
        name, example = node.parts
        value = whole_number(example)
        if value is None or value > LARGEST_I32:
            message = f"a size is a whole number up to {LARGEST_I32:,}, not {example.text}"
            raise refusal("bad-size", message, example.span, fix=f"write it as in `{name.text} = 512`")
        self.dims[self.claim(name)] = value

    def add_option(self, node: Node) -> None:
        key, _, word = node.parts
        if key.text in self.options:
            first = Label(self.options[key.text][1], "first set here")
            raise refusal("duplicate", f"`{key.text}` is set twice", node.span, first, fix="delete one")
        choices = PRECISIONS if key.text == "precision" else ACCUMULATORS
        value = named.name if (named := format_named(word.text)) else word.text.lower()
        if value not in choices:
            message = f"`{key.text}` cannot be `{word.text}`"
            cause = f"it is {listed(choices)}"
            raise refusal("bad-option", message, word.span, cause=cause, fix=suggest(value, choices))
        self.options[key.text] = (value, node.span)

    def add_tensor(self, node: Node) -> None:
        role, name, declared, *storage = node.parts
        type_name, *sizes = declared.parts
        limits.TENSORS.check(len(self.tensors) + 1, node.span)
        limits.RANK.check(len(sizes), declared.span)
        is_bool = type_name.text.lower() == "bool"
        tensor = Tensor(
            self.claim(name),
            cast(Literal["in", "out", "inout"], role.text),
            U8 if is_bool else _format(type_name),
            tuple(self._size(size) for size in sizes),
            node.span,
            by_value=declared.rule == "name",
            blocked=any(word.text == "blocked" for word in storage),
            sparse=any(word.text == "sparse" for word in storage),
            is_bool=is_bool,
        )
        _check_type(tensor, declared)
        for word in storage:
            _check_storage(tensor, word)
        self.tensors[tensor.name] = tensor

    def is_given(self, dim: object) -> bool:
        """Whether a call's arguments set it."""
        return any(size.dim == dim for t in self.tensors.values() if t.role != "out" for size in t.shape)

    def given(self, dim: Node) -> Size:
        if not self.is_given(dim.text):
            fix = f"name a constant with `let {dim.text} = {self.dims[dim.text]}` instead"
            cause = "sizes are taken from the arguments at each call"
            raise refusal("bad-size", f"no input has an axis of `{dim.text}`", dim.span, cause=cause, fix=fix)
        return Size(dim.text)

    def bound(self, node: Node, depth: int = 0) -> Size:
        """What stands after `<` in a reduction."""
        limits.NESTING.check(depth, node.span)
        terms = sorted(_signed(node, "+", depth), key=lambda term: term[0] == "-")  # so none is cut off at 0
        if terms[1:]:
            sizes = [(sign, self.bound(term, depth + 1)) for sign, term in terms]
            return reduce(lambda total, term: _formula(term[0], total, term[1]), sizes[1:], sizes[0][1])
        node, size = terms[0][1], None
        if node.rule == "binary" and (operator := node.parts[1].text) in ("*", "/"):
            size = _formula(operator, *(self.bound(part, depth + 1) for part in node.parts[::2]))
        elif node.rule == "name" and node.text in self.dims:
            size = self.given(node)
        elif node.rule == "number" and (value := whole_number(node)) is not None:
            size = Size(None, value)
        if size is None or max(size.times, size.over) > LARGEST_I32:
            fix = (
                "write it with numbers and dims, as in `i < N / 32`; for any other, write `where(i < n, ...)`"
            )
            raise refusal("bad-size", f"{quoted(node.span)} cannot bound an index", node.span, fix=fix)
        return size

    def _size(self, node: Node, depth: int = 0) -> Size:
        limits.NESTING.check(depth, node.span)
        parts, size = node.parts, None
        if node.rule == "parentheses":
            size = self._size(parts[0], depth + 1)
        elif node.rule == "number" and (value := whole_number(node)) is not None:
            size = Size(None, value)
        elif node.rule == "name" and node.text in self.dims:
            size = Size(node.text)
        elif node.rule == "name":
            fix = suggest(node.text, self.dims, f"declare it, as in `dim {node.text} = 512`")
            raise refusal("unknown-name", f"there is no dim `{node.text}`", node.span, fix=fix)
        elif node.rule == "binary" and parts[1].text in ("*", "/"):
            size = _multiple(self._size(parts[0], depth + 1), parts[1].text, self._size(parts[2], depth + 1))
        if size is None or max(size.times, size.over) > LARGEST_I32:
            fix = "write a number, a dim, or a multiple or part of one, such as `2 * N` or `K / 32`"
            raise refusal(
                "bad-size", f"{quoted(node.span)} cannot be the size of an axis", node.span, fix=fix
            )
        return size


def _signed(node: Node, sign: str, depth: int) -> Iterator[tuple[str, Node]]:
    limits.NESTING.check(depth, node.span)
    if node.rule == "parentheses":
        yield from _signed(node.parts[0], sign, depth + 1)
    elif node.rule == "binary" and node.parts[1].rule == "SIGN":
        yield from _signed(node.parts[0], sign, depth + 1)
        yield from _signed(node.parts[2], "+" if sign == node.parts[1].text else "-", depth + 1)
    else:
        yield sign, node


def _formula(operator: str, left: Size, right: Size) -> Size:
    if operator in ("*", "/") and (size := _multiple(left, operator, right)):
        return size
    size = Size(Compound(cast(Literal["+", "-", "*", "/"], operator), left, right))
    return size if left.dim or right.dim else Size(None, extent(size, {}))


def _multiple(left: Size, operator: str, right: Size) -> Size | None:
    if operator == "*" and left.dim is None:
        left, right = right, left
    if right.dim is not None or right.times == 0:
        return None
    if operator == "/":
        return scaled(left, 1, right.times)
    return scaled(left, right.times, 1) if left.over == 1 else None  # a part has been rounded up


def _format(name: Node) -> Format:
    if format := format_named(name.text):
        return format
    near = closest(name.text, _SPELLINGS)
    fix = absent_type(name.text) or (
        f"did you mean `{_SPELLINGS[near].name}`?" if near else "write one of them"
    )
    cause = f"the types are {listed([*FORMATS, 'bool'], 'and')}"
    raise refusal("unknown-type", f"there is no type `{name.text}`", name.span, cause=cause, fix=fix)


def _check_type(tensor: Tensor, declared: Node) -> None:
    format = tensor.format
    if tensor.by_value and (tensor.role != "in" or format not in (F32, I32)):
        message = "only an `in` of f32 or i32 can be passed by value"
        fix = f"write `{tensor.type_name}[]` for one element in memory"
        fix += ", or `i32`, which takes True and False" * tensor.is_bool
        raise refusal("bad-type", message, declared.span, fix=fix)


def _check_storage(tensor: Tensor, word: Node) -> None:
    if word.text == "blocked":
        fits, which = tensor.format.name in ("e8m0", "e4m3") and not tensor.sparse, "e8m0 or e4m3 scales"
    else:
        fits = tensor.type_name in ("f32", "f16", "bf16", "e4m3", "e5m2", "i8", "u8", "e2m1")
        which = "e2m1, f32, 16-bit or 8-bit operands"
        fits, which = fits and tensor.role == "in", f"an `in` of {which}"
    if not fits or len(tensor.shape) < 2:
        cause = f"`{word.text}` is for {which}, with two axes or more"
        message = f"`{tensor.name}` cannot be {word.text}"
        raise refusal("bad-type", message, word.span, cause=cause, fix=f"delete `{word.text}`")
