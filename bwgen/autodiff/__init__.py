"""The backward pass of a spec, as another spec."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from bwgen.autodiff.adjoints import Adjoints
from bwgen.autodiff.algebra import Algebra
from bwgen.autodiff.saving import Saving
from bwgen.autodiff.values import Value, Values, is_wide
from bwgen.autodiff.writing import Writer, without_schedules
from bwgen.diagnostics import suggest
from bwgen.errors import ArgumentError, Label, SpecError
from bwgen.fuse.temporaries import Temporaries
from bwgen.isa.formats import BF16, Format
from bwgen.lang import Spec, load
from bwgen.lang.nodes import Read
from bwgen.lang.refusal import refusal
from bwgen.lang.terms import Equation
from bwgen.signature import Tensor

__all__ = ["Gradient", "grad", "without_schedules"]

Names = str | Iterable[str]


def grad(
    spec: str | os.PathLike[str] | Spec,
    wrt: Names | None = None,
    *,
    of: Names | None = None,
    dims: Mapping[str, int] | None = None,
) -> tuple[str, str]:
    """The texts of two specs: this one with further outputs for what is worth saving, and its backward pass.

    That takes what it needs of the first one's inputs and outputs, and `grad_y` for each output `y` in `of`.
    It gives `grad_x` for each input `x` in `wrt`. Both default to all the floating-point tensors. `dims` are
    the sizes at which saving is weighed against computing again, in place of the examples.
    """
    gradient = Gradient(load(spec), wrt, of, dims)
    return gradient.forward, gradient.backward()


class Gradient:
    """One forward pass, and the backward passes that can follow it."""

    def __init__(
        self,
        spec: Spec,
        wrt: Names | None = None,
        of: Names | None = None,
        dims: Mapping[str, int] | None = None,
    ) -> None:
        spec.require_equations()
        _check_is_a_function(spec)
        self.spec, self.inputs, self.outputs = spec, _chosen(spec, wrt, "in"), _chosen(spec, of, "out")
        self._algebra = algebra = Algebra(Temporaries(spec.mathematics), spec.mathematics.span)
        self._values = Values(spec.mathematics, algebra)
        self._saving = Saving(self._values, algebra, spec.tensors, spec.with_dims(dims))
        self._writer = Writer(spec, algebra)
        self._taken = {f"grad_{tensor.name}" for tensor in (*self.inputs, *self.outputs)}
        for value in self._values.all.values():
            value.output = None if value.output and value.output.tensor.name in self._taken else value.output
        self._taken |= {*spec.dims, *(x.name for x in spec.tensors), *dict(spec.mathematics.lets)}

    @cached_property
    def forward(self) -> str:
        define, resolved = self._algebra.temporaries.define, self._saving.resolved
        equations = [
            resolved(define(x, value.axes, value.definition), {}) for value, x in self._saved.items()
        ]
        return self._checked(self._writer.forward(equations)) if equations else self.spec.source.text

    def backward(
        self,
        of: Collection[str] | None = None,
        formats: Mapping[str, Format] | None = None,
        accumulated: Collection[str] = (),
    ) -> str:
        """`of` names the outputs whose gradients are not zero.

        For some inputs, `formats` may give the gradient another type, and `accumulated` makes it an `inout`.
        """
        results = {x: _gradient_of(x, "inout" if x.name in accumulated else "out") for x in self.inputs}
        results = {x: replace(y, format=(formats or {}).get(x.name, y.format)) for x, y in results.items()}
        seeds = {y: _gradient_of(y, "in") for y in self.outputs if of is None or y.name in of}
        graph, position, saved = self._algebra.graph, self._algebra.position, self._saved
        stored = {value: value.output for value in self._values.all.values() if value.output}
        stored |= {
            value: graph.read(x, *map(position, value.axes), span=x.span) for value, x in saved.items()
        }
        equations = [self._saving.resolved(each, stored) for each in self._equations(seeds, results)]
        equations = [replace(each, adds=each.adds or each.tensor.role == "inout") for each in equations]
        self._check_names(equations, [*seeds.values(), *results.values()])
        inputs = [*self.spec.tensors, *saved.values()]
        return self._checked(self._writer.backward(equations, inputs, [*seeds.values()]))

    def _equations(self, seeds: Mapping[Tensor, Tensor], results: Mapping[Tensor, Tensor]) -> list[Equation]:
        return Adjoints(self._values, self._algebra, results).equations(seeds)

    @cached_property
    def _saved(self) -> dict[Value, Tensor]:
        seeds = {y: _gradient_of(y, "in") for y in self.outputs}
        equations = self._equations(seeds, {x: _gradient_of(x, "out") for x in self.inputs})
        return {
            value: replace(value.tensor, name=self._new_name(value), format=format)
            for value, format in self._saving.chosen(equations).items()
        }

    def _new_name(self, value: Value) -> str:
        let = self._algebra.temporaries.name_of(value.definition)
        stem = f"saved_{let}" if let in dict(self.spec.mathematics.lets) else value.kind
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name

    def _check_names(self, equations: list[Equation], gradients: list[Tensor]) -> None:
        read = {x.tensor for each in equations for x in each.walk() if isinstance(x, Read)}
        for tensor in (x for x in self.spec.tensors if x in read and x not in gradients):
            if any(tensor.name == gradient.name for gradient in gradients):
                message = f"the backward pass needs `{tensor.name}`, and a gradient of its own has that name"
                raise refusal("duplicate", message, tensor.span, fix="give this tensor another name")

    def _checked(self, text: str) -> str:
        try:
            load(text)
        except SpecError as error:
            if error.code not in ("limit", "duplicate"):
                raise
            message = f"in the gradient of `{self.spec.name}`, {error.message}"
            fix = (
                "ask for fewer gradients at a time, or split the spec"
                if error.code == "limit"
                else "rename it"
            )
            raise refusal(error.code, message, self.spec.mathematics.span, fix=fix) from None
        return text


def _gradient_of(tensor: Tensor, role: str) -> Tensor:
    format = tensor.format if is_wide(tensor) else BF16
    return Tensor(f"grad_{tensor.name}", role, format, tensor.shape, tensor.span)  # type: ignore[arg-type]


def _check_is_a_function(spec: Spec) -> None:
    for tensor in (tensor for tensor in spec.tensors if tensor.role == "inout"):
        raise refusal(
            "no-gradient",
            f"`{spec.name}` has no gradient, since it has an `inout`",
            tensor.span,
            cause=f"a backward pass would need what `{tensor.name}` held before the call",
            fix="read it as an `in`, and write the result to an `out`",
        )


def _chosen(spec: Spec, names: Names | None, role: str) -> list[Tensor]:
    """In the order declared. A number that is passed by value has a gradient only if it is named."""
    tensors, kind = {x.name: x for x in spec.tensors if x.role == role}, f"{role}put"
    if names is None:
        names = [name for name, x in tensors.items() if x.format.is_float and not x.by_value]
        if not names:
            labels = [Label(x.span, f"this is {x.type_name}") for x in tensors.values()]
            message = f"`{spec.name}` has no gradient, since no {kind} is a floating-point tensor"
            cause = "integers and `argmax` have no derivative"
            raise refusal(
                "no-gradient",
                message,
                spec.mathematics.span,
                *labels,
                cause=cause,
                fix=f"declare an {kind} of f32, bf16 or f16",
            )
    if not isinstance(names, Iterable):
        raise ArgumentError(f"{kind}s are given by their names, not {names!r}", code="argument-name")
    names = [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)
    if not names:
        raise ArgumentError(f"no {kind} was named", code="argument-name", fix=suggest("", tensors))
    for name in names:
        if not isinstance(name, str) or name not in tensors:
            place = next((x.span for x in spec.tensors if x.name == name), spec.mathematics.span)
            message = f"`{spec.name}` has no {kind} `{name}`"
            raise refusal("unknown-name", message, place, fix=suggest(str(name), tensors))
        if not tensors[name].format.is_float:
            message = f"`{name}` is {tensors[name].type_name}, and has no gradient"
            cause = "integers and `argmax` have no derivative"
            raise refusal("no-gradient", message, tensors[name].span, cause=cause, fix="leave it out")
    return [tensor for name, tensor in tensors.items() if name in names]
