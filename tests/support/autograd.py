"""A spec's gradients by torch's autograd in float64, and by the derived specs, for comparison."""

import math
import re

import numpy as np
import torch
from torch.nn import functional

import bwgen
from bwgen.lang import load
from bwgen.lang.nodes import Cast, Extent, Number, Read
from bwgen.lang.terms import Group, Position, Reduce
from bwgen.reference.examples import example_inputs
from bwgen.reference.numbers import applied, rounded
from bwgen.reference.patterns import runs_of
from bwgen.reference.reference import elements, reference
from bwgen.signature import extent


def _slope_of(function):
    def slope(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

    return slope


_ALIKE = "exp exp2 log log2 sqrt rsqrt sin cos tanh erf sigmoid abs relu neg maximum minimum where"
_FUNCTIONS = {
    **{name: getattr(torch, name) for name in _ALIKE.split()},
    **{"+": torch.add, "-": torch.sub, "*": torch.mul, "/": torch.div, "gelu": functional.gelu},
    "%": lambda x, y: torch.where(y == 0, 0, torch.remainder(x, torch.where(y == 0, 1, y))),
    "silu": functional.silu,
    "softplus": lambda x: functional.softplus(x, threshold=100),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
_FUNCTIONS |= {f"{name}_grad": _slope_of(_FUNCTIONS[name]) for name in ("gelu", "gelu_tanh", "silu")}


def _stored(x, format):
    """Rounding to 8 bits or fewer, with a derivative of 1."""
    if format.is_float and format.bits >= 16:
        return x.double()
    narrow = torch.from_numpy(np.array(rounded(x.detach().numpy(), format)))
    return narrow + torch.nan_to_num(x - x.detach()) if format.is_float else narrow


class _Torch:
    """Evaluates mathematics over tensors that have one axis for each index in scope."""

    def __init__(self, dims, arrays):
        self.dims, self.arrays, self._done = dims, arrays, {}

    def run(self, equation):
        scope, tensor = tuple(equation.indices.items()), equation.tensor
        shape, sizes = (
            [extent(size, self.dims) for size in x] for x in (tensor.shape, equation.indices.values())
        )
        *places, value = (self.value(root, scope).expand(sizes).reshape(-1) for root in equation.roots)
        place, inside = self._flat(places, shape)
        before = self.arrays.get(tensor.name, torch.zeros(shape, dtype=torch.float64)).reshape(-1)
        place, inside = place.expand(value.shape), inside.expand(value.shape)
        after = before.index_put((place[inside],), value[inside].double(), accumulate=equation.adds)
        if not equation.adds:  # either write to a place may stay, so an earlier equation's keeps its gradient
            overwritten = torch.zeros_like(before, dtype=torch.bool).index_fill(0, place[inside], True)
            after = after + torch.where(overwritten, torch.nan_to_num(before - before.detach()), 0)
        self.arrays[tensor.name] = after.reshape(shape)

    def _flat(self, places, shape):
        place, inside = torch.tensor(0), torch.tensor(True)
        for at, size in zip(places, shape, strict=True):
            place, inside = place * size + at, inside & (at >= 0) & (at < size)
        return place, inside

    def value(self, expr, scope):
        if (expr, scope) not in self._done:
            value = self._value(expr, scope)
            self._done[expr, scope] = value.reshape([1] * len(scope)) if value.dim() == 0 else value
        return self._done[expr, scope]

    def _positions(self, index, scope):
        axis = max(number for number, (own, _) in enumerate(scope) if own == index)
        count = extent(scope[axis][1], self.dims)
        return torch.arange(count).reshape([count if number == axis else 1 for number in range(len(scope))])

    def _value(self, expr, scope):
        match expr:
            case Number():
                return torch.tensor(expr.value, dtype=torch.float64 if expr.kind == "f32" else torch.int64)
            case Extent():
                return torch.tensor(extent(expr.size, self.dims))
            case Position():
                return self._positions(expr.index, scope)
            case Group():
                reached = torch.from_numpy(np.maximum.accumulate(self.arrays[expr.ends.name].numpy()))
                return torch.searchsorted(reached, self._positions(expr.index, scope), right=True)
            case Read():
                array = self.arrays[expr.tensor.name]
                place, inside = self._flat([self.value(x, scope) for x in expr.indices], array.shape)
                return torch.cat([array.reshape(-1), array.new_zeros(1)])[torch.where(inside, place, -1)]
            case Cast():
                return _stored(self.value(expr.operand, scope), expr.format)
            case Reduce():
                return self._reduced(expr, scope)
        operands = [self.value(operand, scope) for operand in expr.operands]
        if expr.kind != "f32" or expr.function not in _FUNCTIONS:
            return torch.from_numpy(np.array(applied(expr.function, *(x.detach().numpy() for x in operands))))
        if expr.function in ("maximum", "minimum") and not all(map(_varies, expr.operands)):
            value, bound = operands if _varies(expr.operands[0]) else operands[::-1]
            return torch.where(value >= bound if expr.function == "maximum" else value <= bound, value, bound)
        return _FUNCTIONS[expr.function](*operands)

    def _reduced(self, total, scope):
        terms = self.value(total.body, (*scope, (total.index, total.size)))
        terms = terms.expand(*terms.shape[:-1], extent(total.size, self.dims))
        if total.function == "sum":
            value = terms.sum(-1)
            for run in runs_of(total):
                value = torch.where(self.value(run, scope) < len(self.arrays[run.ends.name]), value, 0)
            return value
        if total.function == "logsumexp":
            is_empty = (terms == -math.inf).all(-1)
            return torch.where(is_empty, -math.inf, torch.where(is_empty[..., None], 0, terms).logsumexp(-1))
        terms = -terms if total.function == "min" else terms
        lowest = -math.inf if terms.is_floating_point() else -(2**31)
        greatest = functional.pad(terms, (0, 1), value=lowest).max(-1)
        return {"argmax": greatest.indices, "max": greatest.values, "min": -greatest.values}[total.function]


def _varies(expr):
    return any(isinstance(x, Read) and x.kind == "f32" and not x.tensor.by_value for x in expr.walk())


def by_autograd(spec, dims, inputs, seeds, wrt):
    """The outputs, and the gradient of each input in `wrt`."""
    arrays = {name: torch.from_numpy(np.array(value)) for name, value in inputs.items()}
    leaves, evaluation = [arrays[name].requires_grad_() for name in wrt], _Torch(dims, arrays)
    equations = spec.mathematics.equations
    for equation in equations:
        evaluation.run(equation)
        if equation is [each for each in equations if each.tensor is equation.tensor][-1]:
            arrays[equation.tensor.name] = _stored(arrays[equation.tensor.name], equation.tensor.format)
    outputs = [name for name in seeds if arrays[name].requires_grad]
    gradients = [None] * len(wrt)
    if outputs:
        weights = [torch.from_numpy(np.array(seeds[name])) for name in outputs]
        gradients = torch.autograd.grad(
            [arrays[name] for name in outputs], leaves, weights, allow_unused=True
        )
    return {
        name: np.zeros(leaf.shape) if gradient is None else gradient.detach().numpy()
        for name, leaf, gradient in zip(wrt, leaves, gradients, strict=True)
    }


def _evaluated(text, dims, values):
    """By the reference, with f32 in place of each type of 16 bits, and with plain storage."""
    spec = load(re.sub(r"\] (blocked|sparse)\b", "]", re.sub(r"\b(bf16|f16)\b", "f32", text)))
    results = reference(spec, dims, values)
    return {t.name: rounded(results[t.name], t.format) for t in spec.tensors if t.role == "out"}


def plain_inputs(spec, dims, seed=0):
    drawn = example_inputs(spec, dims, seed)
    return {
        t.name: elements(t, dims, drawn[t.name]).astype(np.float64 if t.format.is_float else np.int64)
        for t in spec.tensors
        if t.role == "in"
    }


def seeds_for(spec, dims, of=None):
    rng = np.random.default_rng(1)
    outputs = (
        t for t in spec.tensors if t.role == "out" and t.format.is_float and t.name in (of or [t.name])
    )
    return {t.name: rng.standard_normal([extent(size, dims) for size in t.shape]) for t in outputs}


def by_derived_specs(spec, dims, inputs, seeds, wrt=None, **options):
    forward, backward = bwgen.grad(spec, wrt, of=[*seeds] or None, **options)
    values = inputs | _evaluated(forward, dims, inputs) | {f"grad_{name}": x for name, x in seeds.items()}
    return {name.removeprefix("grad_"): x for name, x in _evaluated(backward, dims, values).items()}


def assert_agrees_with_autograd(spec, wrt=None, of=None, seed=0, dims=None):
    """Where autograd's own result is finite: its `where` lets NaN through."""
    spec = load(spec)
    dims = spec.with_dims(dims)
    inputs, seeds = plain_inputs(spec, dims, seed), seeds_for(spec, dims, of)
    ours = by_derived_specs(spec, dims, inputs, seeds, wrt)
    for name, theirs in by_autograd(spec, dims, inputs, seeds, [*ours]).items():
        finite = np.isfinite(theirs)
        scale = np.abs(theirs[finite]).max(initial=1e-2)
        np.testing.assert_allclose(ours[name][finite], theirs[finite], 1e-4, 1e-4 * scale, err_msg=name)
    return ours
