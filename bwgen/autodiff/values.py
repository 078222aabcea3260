"""The forward pass as a list of values, each a tensor that is defined by the ones before it.

A value is a reduction, an output's formula, or what one would save in place of a reduction: a product with
its bias, or a row's `rsqrt(mean + eps)`. Whether it is stored is decided last, in `saving`.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from bwgen.autodiff.algebra import Algebra
from bwgen.autodiff.parts import Parts
from bwgen.fuse.rows import name_of
from bwgen.fuse.temporaries import Scope, inside, own_scope, quotient_of
from bwgen.isa.formats import BF16, F32, I32, Format
from bwgen.lang.check import Mathematics
from bwgen.lang.nodes import Apply, Cast, Expr, Extent, Number, Read
from bwgen.lang.products import MatrixProduct, product_of
from bwgen.lang.terms import (
    Equation,
    Index,
    Position,
    Reduce,
    free_indices,
    outermost_reductions,
    scaled,
)
from bwgen.signature import Size, Tensor

_AFFINE = ("+", "-", "*", "/", "neg")


@dataclass(eq=False)
class Value:
    tensor: Tensor
    axes: dict[Index, Size]
    definition: Expr  # over inputs, outputs and earlier values
    source: Expr  # as the spec has it
    product: MatrixProduct | None = None
    output: Read | None = None  # that holds it, at its axes
    is_scores: bool = False  # a softmax runs along it

    @property
    def kind(self) -> str:
        """What to call it, if no `let` does."""
        inner = next(iter(outermost_reductions(self.source)), None)
        if inner and (product := product_of(inner)):
            names = [side.operand.read.tensor.name for side in product.sides if side.operand]
            return "_".join(names) if len(names) == 2 else "product"
        match self.source:
            case Reduce():
                return name_of(self.source)
            case Apply(function="rsqrt"):
                return "rstd"
            case Apply(function="/", operands=(Reduce(function="sum"), Cast(operand=Extent()))):
                return "means"
        return "saved"

    @cached_property
    def format(self) -> Format:
        """In which a product multiplies, but at least 16 bits."""
        formats = [side.format for side in self.product.sides] if self.product else [F32]
        return max((x for x in formats if x.bits >= 16), key=lambda format: format.bits, default=BF16)


class Values:
    def __init__(self, mathematics: Mathematics, algebra: Algebra) -> None:
        self.algebra, self.graph = algebra, algebra.graph
        self.tf32 = mathematics.options.get("precision", ("",))[0] == "tf32"
        self.all: dict[Tensor, Value] = {}
        self._defined: dict[tuple[object, ...], Value] = {}
        self._done: dict[tuple[object, ...], Expr] = {}
        self._parts = Parts(mathematics.equations, algebra)
        self._kept = self._worth_keeping(mathematics.equations)
        self.equations = [self._equation(each) for each in mathematics.equations]
        for value in self.all.values():
            self._note_scores(value.definition)

    def of(self, expr: Expr) -> Value | None:
        return self.all.get(expr.tensor) if isinstance(expr, Read) else None

    def read_by(self, expr: Expr) -> list[Value]:
        return list(dict.fromkeys(value for node in expr.walk() if (value := self.of(node))))

    def known(self, expr: Expr, scope: Scope) -> Expr:
        """A read of the value that has this definition, if any has."""
        value = self._defined.get(self._key(expr, scope))
        return self._read(value, expr) if value else expr

    def at(self, value: Value, expr: Expr, read: Read) -> Expr:
        """An expression in the value's axes, at the subscripts of a read of it."""
        pairs = zip(value.axes, read.indices, strict=True)
        changed = tuple((i, x) for i, x in pairs if not (isinstance(x, Position) and x.index == i))
        return self.algebra.substitute(expr, changed)

    def define(self, definition: Expr, source: Expr, scope: Scope) -> Read:
        key, axes = self._key(definition, scope), own_scope(definition, scope)
        if key not in self._defined:
            format = F32 if definition.kind == "f32" else I32
            tensor = Tensor(f"#{len(self.all)}", "out", format, tuple(axes.values()), source.span)
            is_sum = isinstance(definition, Reduce)
            product = product_of(source, self.tf32) if is_sum and isinstance(source, Reduce) else None
            self.all[tensor] = self._defined[key] = Value(tensor, axes, definition, source, product)
        return self._read(self._defined[key], definition)

    def _key(self, expr: Expr, scope: Scope) -> tuple[object, ...]:
        pattern, free = self.algebra.key(expr)
        return pattern, *(scope[index] for index in free)

    def _read(self, value: Value, use: Expr) -> Read:
        key = self.algebra.key
        names = dict(zip(key(value.definition).indices, key(use).indices, strict=True))
        places = (self.algebra.position(names[index]) for index in value.axes)
        return self.graph.read(value.tensor, *places, span=use.span)

    def _equation(self, equation: Equation) -> Equation:
        equation = equation.with_roots(lambda root: self._rewrite(root, equation.indices))
        tensor, value = equation.tensor, self.of(equation.value)
        holds = tensor.format is I32 if equation.value.kind == "i32" else is_wide(tensor)
        if value and holds and equation.is_plain and isinstance(read := equation.value, Read):
            own = {
                subscript: self.algebra.position(i)
                for subscript, i in zip(read.indices, value.axes, strict=True)
            }
            if own.keys() == {*equation.subscripts} and not value.output:
                value.output = self.graph.read(tensor, *(own[x] for x in equation.subscripts), span=read.span)
        return equation

    def _rewrite(self, expr: Expr, scope: Scope, is_nested: bool = False) -> Expr:
        """`is_nested` is for a sum that is part of a product over several indices."""
        key = expr, is_nested, *own_scope(expr, scope).items()
        if key not in self._done:
            if whole := self._whole(expr, scope) or self._by_blocks(expr, scope):
                new = whole
            else:
                nests = isinstance(expr, Reduce) and isinstance(expr.body, Reduce)
                nests = nests and (is_nested or self._is_product(expr))
                new = expr.with_children(lambda x: self._rewrite(x, inside(scope, expr), nests))
                new = self.algebra.like(expr, self.graph.add(new))
                if (isinstance(expr, Reduce) and not is_nested) or self.algebra.key(
                    expr
                ).pattern in self._kept:
                    new = self.define(new, expr, scope)
            self._done[key] = new
        return self._done[key]

    def _is_product(self, expr: Expr) -> bool:
        return isinstance(expr, Reduce) and product_of(expr, self.tf32) is not None

    def _worth_keeping(self, equations: tuple[Equation, ...]) -> set[int]:
        """The patterns of outputs, and of each reduction with the formula that is its only use."""
        pattern = self.algebra.key
        users: dict[int, dict[int | None, Expr]] = defaultdict(dict)
        nodes = {node for equation in equations for node in equation.walk()}
        for node in nodes:
            for child in node.children:
                users[pattern(child).pattern][pattern(node).pattern] = node
        for equation in equations:
            users[pattern(equation.value).pattern][None] = equation.value
        kept = [x.value for x in equations if x.is_plain and outermost_reductions(x.value)]
        for total in (node for node in nodes if isinstance(node, Reduce) and node.kind == "f32"):
            node, is_product = total, self._is_product(total)
            while len(own := users[pattern(node).pattern]) == 1 and None not in own:
                (user,) = own.values()
                if not self._extends(user, node, is_product):
                    break
                node = user
            kept.append(node)
        return {pattern(x).pattern for x in kept if x.kind != "bool" and not isinstance(x, Reduce)}

    def _extends(self, user: Expr, node: Expr, is_product: bool) -> bool:
        """A derivative needs a function's argument, which is worth no second copy of a product."""
        functions = (*_AFFINE, *(() if is_product else ("sqrt", "rsqrt")))
        return (
            isinstance(user, Apply)
            and user.function in functions
            and len(free_indices(user)) == len(free_indices(node))
            and sum(bool(outermost_reductions(operand)) for operand in user.operands) == 1
        )

    def _note_scores(self, total: Expr) -> None:
        if not isinstance(total, Reduce):
            return
        seen, pending = set(), [(total.body, total.function == "logsumexp")]
        while pending:
            node, is_exponent = entry = pending.pop()
            if entry in seen or total.index not in free_indices(node):
                continue
            seen.add(entry)
            is_exponent |= isinstance(node, Apply) and node.function in ("exp", "exp2")
            pending += [(child, is_exponent) for child in node.children]
            if isinstance(node, Read) and (value := self.of(node)):
                value.is_scores |= is_exponent and len(value.axes) > 1
                if not isinstance(value.definition, Reduce):
                    pending.append((self.at(value, value.definition, node), is_exponent))

    def _by_blocks(self, expr: Expr, scope: Scope) -> Expr | None:
        """A reduction that neighbours share, as a group's mean is, as a read of one value for each block."""
        if not isinstance(expr, Reduce) or self._is_product(expr):
            return None
        for index, size in own_scope(expr, scope).items():
            block, quotients = quotient_of(expr, index)
            if quotients:
                own = self.graph.position(self.graph.fresh("g"), expr.span)
                value = self.algebra.like(expr, self.graph.replaced(expr, dict.fromkeys(quotients, own)))
                axes = dict(
                    (own.index, scaled(size, 1, block)) if x == index else (x, scope[x]) for x in scope
                )
                return self.graph.substitute(self._rewrite(value, axes), ((own.index, quotients[0]),))
        return None

    def _whole(self, expr: Expr, scope: Scope) -> Expr | None:
        """Part of a product that is used in several parts, as a read of all of it."""
        if not (isinstance(expr, Reduce) and (found := self._parts.whole_of(expr, scope))):
            return None
        whole, axes, places = found
        subscripts = tuple((index, self._rewrite(x, scope)) for index, x in places.items())
        part = self.algebra.like(whole, self.graph.substitute(self._rewrite(whole, axes), subscripts))
        return self.define(part, expr, scope) if all(map(_is_stretch, part.children)) else part


def _is_stretch(subscript: Expr) -> bool:
    """`i` or `I + i`. Such a part of a product has tiles of its own, and so is saved apart."""
    terms = subscript.operands if isinstance(subscript, Apply) and subscript.function == "+" else (subscript,)
    offsets = [term for term in terms if not isinstance(term, Position)]
    return len(offsets) < len(terms) and not any(free_indices(x) or isinstance(x, Number) for x in offsets)


def is_wide(tensor: Tensor) -> bool:
    return tensor.format.is_float and tensor.format.bits >= 16
