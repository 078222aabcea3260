"""Derived equations as the text of a spec, from which the checker infers the ranges that they have."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from bwgen.autodiff.algebra import Algebra
from bwgen.errors import Source
from bwgen.fuse.temporaries import Scope, tensors_read
from bwgen.isa.targets import TARGETS
from bwgen.lang import Spec, load
from bwgen.lang.nodes import Expr, Extent, Read
from bwgen.lang.printer import declaration_of, statements_of, text_of
from bwgen.lang.reductions import arriving
from bwgen.lang.syntax import parse
from bwgen.lang.terms import Equation, Index, Reduce, affine, is_within, scaled
from bwgen.signature import Compound, Size, Tensor


class Writer:
    def __init__(self, spec: Spec, algebra: Algebra) -> None:
        self.spec, self.algebra = spec, algebra

    def forward(self, equations: Sequence[Equation]) -> str:
        """The spec as its author wrote it, with further outputs after its last tensor and equation."""
        text, items = self.spec.source.text, parse(self.spec.source).parts[1:]
        lets = {
            item.parts[0].parts[0].text: [Index(name.text) for name in item.parts[0].parts[1:]]
            for item in items
            if item.rule == "let" and item.parts[1].rule != "ADD"
        }
        tensors = (*self.spec.tensors, *(each.tensor for each in equations))
        mathematics = replace(
            self.spec.mathematics, tensors=tensors, equations=(*map(self._settled, equations),)
        )
        added = {
            ("let", "equation"): statements_of(mathematics, self._name_of, lets),
            ("tensor",): [declaration_of(each.tensor) for each in equations],
        }
        ends = {rules: max(item.span.end for item in items if item.rule in rules) for rules in added}
        for rules in sorted(added, key=ends.__getitem__, reverse=True):
            at = _after_comment(text, ends[rules])
            text = text[:at] + "".join(f"\n  {line}" for line in added[rules]) + text[at:]
        return text

    def backward(
        self, equations: Sequence[Equation], inputs: Sequence[Tensor], seeds: Sequence[Tensor]
    ) -> str:
        """It takes the `seeds`, and those of `inputs` that it needs."""
        equations = [self._settled(each) for each in self._ranged(equations)]
        outputs = list(dict.fromkeys(each.tensor for each in equations))
        read = {tensor.name for tensor in tensors_read(equations)}
        taken = [tensor for tensor in inputs if tensor.name in read]
        sizes = [size for tensor in (*taken, *seeds, *outputs) for size in tensor.shape]
        sizes += [x.size for each in equations for x in each.walk() if isinstance(x, Extent | Reduce)]
        dims = {dim for size in sizes for dim in _dims_of(size)}
        for dim in (dim for dim in self.spec.dims if dim in dims):
            taken += _sources(dim, [*taken, *seeds], inputs)
        dims |= {dim for tensor in taken for size in tensor.shape for dim in _dims_of(size)}
        mathematics = replace(
            self.spec.mathematics,
            name=f"{self.spec.name}_backward",
            dims={dim: example for dim, example in self.spec.dims.items() if dim in dims},
            tensors=(*(replace(x, role="in") for x in inputs if x in taken), *seeds, *outputs),
            options={key: at for key, at in self.spec.mathematics.options.items() if key == "precision"},
            equations=tuple(equations),
            lets=(),
        )
        return _with_determinism(text_of(mathematics, self._name_of), self.spec)

    def _name_of(self, expr: Expr) -> str | None:
        return self.algebra.temporaries.name_of(expr)

    def _ranged(self, equations: Sequence[Equation]) -> Iterator[Equation]:
        """`+=` takes its ranges from the axes that it uses. Where those would not do, it becomes a sum."""
        graph = self.algebra.graph
        for equation in equations:
            target = graph.read(equation.tensor, *equation.subscripts, span=equation.span)
            reads = [target, *(x for x in equation.walk() if isinstance(x, Read))]
            uses = [
                (affine(at), axis) for x in reads for at, axis in zip(x.indices, x.tensor.shape, strict=True)
            ]
            ranges = {
                (form.index, scaled(axis, form.over, form.times))
                for form, axis in uses
                if form and form.index
            }
            if ranges >= {*equation.indices.items()}:
                yield equation
                continue
            axes = {
                graph.fresh(name): size for name, size in zip("mnpqrstu", equation.tensor.shape, strict=False)
            }
            places = [self.algebra.position(index) for index in axes]
            pairs = zip(equation.subscripts, axes.values(), strict=True)
            opaque = [
                x if self._agrees(x, axis, equation.indices) else self._rangeless(x, axis)
                for x, axis in pairs
            ]
            total = arriving(graph, places, opaque, equation.indices, equation.value)
            yield replace(self.algebra.temporaries.define(equation.tensor, axes, total), adds=True)

    def _settled(self, equation: Equation) -> Equation:
        """With no subscript that gives its index another range, and no size that only an axis can have."""

        def rule(expr: Expr, scope: Scope) -> Expr | None:
            if isinstance(expr, Extent):
                return self._formula(expr.size)
            if not isinstance(expr, Read):
                return None
            pairs = zip(expr.indices, expr.tensor.shape, strict=True)
            subscripts = (
                x if self._agrees(x, axis, scope, shorter=True) else self._rangeless(x, axis)
                for x, axis in pairs
            )
            return replace(expr, indices=tuple(rewrite(x, scope) for x in subscripts))

        rewrite, scope = self.algebra.temporaries.rewriter(rule), equation.indices
        pairs = zip(equation.subscripts, equation.tensor.shape, strict=True)
        subscripts = tuple(
            x if self._agrees(x, axis, scope) else self._rangeless(x, axis) for x, axis in pairs
        )
        return replace(equation, subscripts=subscripts).with_roots(lambda root: rewrite(root, scope))

    def _agrees(self, subscript: Expr, axis: Size, scope: Scope, shorter: bool = False) -> bool:
        """The printer has a way to read part of an axis."""
        if not ((form := affine(subscript)) and form.index):
            return not (isinstance(subscript, Extent) and subscript.size == axis)
        needed = scaled(scope[form.index], form.times, form.over)
        return (
            needed == axis
            or scaled(axis, form.over, form.times) == scope[form.index]
            or (shorter and is_within(needed, axis))
        )

    def _rangeless(self, subscript: Expr, axis: Size) -> Expr:
        """The same place, or one that is out of range as well."""
        return self.algebra.apply("minimum", subscript, self.algebra.extent(axis))

    def _formula(self, size: Size) -> Expr:
        apply = self.algebra.apply
        if not isinstance(size.dim, Compound):
            value = self.algebra.extent(Size(size.dim) if size.dim else size)
        else:
            x, y = self._formula(size.dim.left), self._formula(size.dim.right)
            value = {
                "+": apply("+", x, y),
                "-": apply("maximum", apply("-", x, y), 0),
                "*": apply("*", x, y),
                "/": apply("//", apply("-", apply("+", x, y), 1), y),
            }[size.dim.operator]
        value = apply("*", size.times, value) if size.dim and size.times != 1 else value
        return apply("//", apply("+", value, size.over - 1), size.over) if size.over != 1 else value


def without_schedules(text: str) -> str:
    spec = load(text)
    for item in reversed([item for item in parse(spec.source).parts if item.rule == "schedule"]):
        text = text[: item.span.start] + text[item.span.end :]
    return _with_determinism(text, spec)


def _with_determinism(text: str, spec: Spec) -> str:
    """Of a schedule, only that key says something of other kernels too."""
    settings = (setting for target in TARGETS for setting in spec.settings(target))
    if not any((setting.key, setting.value) == ("deterministic", 1) for setting in settings):
        return text
    end = _after_comment(text, parse(Source("<spec>", text)).parts[-1].span.end)
    return f"{text[:end]}\n\n  schedule {{ deterministic = 1 }}{text[end:]}"


def _after_comment(text: str, at: int) -> int:
    rest = text[at:].partition("\n")[0]
    return at + len(rest) if rest.strip(" \t;").startswith("#") else at


def _dims_of(size: Size) -> list[str]:
    if isinstance(size.dim, Compound):
        return [*_dims_of(size.dim.left), *_dims_of(size.dim.right)]
    return [size.dim] if size.dim else []


def _sources(dim: str, taken: Sequence[Tensor], inputs: Iterable[Tensor]) -> list[Tensor]:
    """What must be taken besides, for its shape alone, so that the dim is what it was in the forward pass."""

    def is_exact(tensor: Tensor) -> bool:
        is_plain = not tensor.blocked and tensor.format.bits >= 8
        return is_plain and any((size.dim, size.over) == (dim, 1) for size in tensor.shape)

    if any(map(is_exact, taken)):
        return []
    having = [
        x for x in inputs if x.role == "in" and x not in taken and any(size.dim == dim for size in x.shape)
    ]
    return sorted(filter(is_exact, having), key=lambda tensor: len(tensor.shape))[:1] or having
