"""The derived forward and backward kernels of a spec, and where each finds its arguments.

A call's `values` are its flat inputs, then its outputs, then what else the forward pass saves.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from bwgen.autodiff import Gradient, without_schedules
from bwgen.errors import ArgumentError, ScheduleError
from bwgen.isa.formats import FORMATS
from bwgen.jit import Kernel
from bwgen.lang import load
from bwgen.runtime.notices import notice
from bwgen.signature import Tensor
from bwgen.torch.derived import Derived, derived_like
from bwgen.torch.flat import FlatKernel

_FORMATS = {torch.float32: FORMATS["f32"], torch.float16: FORMATS["f16"], torch.bfloat16: FORMATS["bf16"]}


class _Backward(NamedTuple):
    kernel: Derived
    takes: list[int] | None  # among what is kept, the seeds and the sums; None if something was not kept
    gives: list[tuple[int, int]]  # for each result, its place in `wrt` and among the flat inputs


class Passes:
    """The forward pass that saves what some gradients need, and their backward pass for any outputs."""

    def __init__(self, kernel: Kernel, needs: Sequence[bool]) -> None:
        """`needs` says of each flat input whether it needs a gradient."""
        self.kernel, self.flat = kernel, FlatKernel(kernel)
        self._inputs, outputs = _entries(self.flat.inputs), self.flat.outputs
        self.wrt = [at for at, is_needed in enumerate(needs) if is_needed]
        for tensor in (self._inputs[at] for at in self.wrt if not _is_dense(self._inputs[at])):
            message = f"`{tensor.name}` is packed, blocked or sparse, so torch cannot take its gradient"
            raise ArgumentError(message, code="no-gradient", fix="detach it, or call `register_autograd`")
        self.constants = [at for at, tensor in enumerate(outputs) if not _is_dense(tensor)]
        self._of = [at for at in range(len(outputs)) if at not in self.constants]
        wrt, of = [self._inputs[at].name for at in self.wrt], [outputs[at].name for at in self._of]
        self._gradient = Gradient(kernel.spec, wrt, of or None, kernel.dims)
        self._forward = self._scheduled(self._gradient.forward)
        needed = {tensor.name for tensor in load(self._gradient.backward()).tensors}
        values = [*self._inputs, *self._forward.flat.outputs]
        self._kept = [at for at, tensor in enumerate(values) if tensor.name in needed]
        self.keeps_numbers = any(values[at].by_value or values[at].sparse for at in self._kept)
        self._kept_names = [values[at].name for at in self._kept]
        self._shaped = [*self.wrt, *range(len(self._inputs), len(self._inputs) + len(outputs))]
        self._backward: dict[tuple[object, ...], _Backward] = {}

    def forward(self, flat: Sequence[Any]) -> list[Any]:
        return [*flat, *self._forward(flat)]

    def kept(self, values: Sequence[Any]) -> list[Any]:
        return [values[at] for at in self._kept]

    def shapes(self, values: Sequence[Any]) -> list[Any]:
        """Of the inputs that need gradients, and of the outputs."""
        return [values[at].shape for at in self._shaped]

    def gradients(
        self,
        kept: list[Any],
        shapes: Sequence[Any],
        seeds: Sequence[Any],
        types: tuple[torch.dtype, ...] = (),
        sums: Mapping[int, torch.Tensor] = {},
    ) -> list[Any]:
        """One for each flat input, in `types` if given; None if it is added into its tensor in `sums`.

        An output that has no gradient costs nothing.
        """
        results: list[Any] = [None] * len(self._inputs)
        if not (of := tuple([at for at in self._of if seeds[at] is not None])):
            return results
        key = of, types, tuple([(at, grad.dtype) for at, grad in sums.items()]) if sums else ()
        kernel, takes, gives = self._backward.get(key) or self._backward.setdefault(key, self._derived(*key))
        if takes is None:
            return self.gradients(kept, shapes, self._with_zeros(seeds, shapes), types, sums)
        given = [*kept, *[_as_operand(seeds[at]) for at in of], *sums.values()]
        for result, (number, at) in zip(kernel([given[at] for at in takes]), gives, strict=True):
            results[at] = result if result.shape == shapes[number] else result.view(shapes[number])
        return results

    def _derived(
        self, of: Iterable[int], types: Sequence[torch.dtype], sums: Sequence[tuple[int, torch.dtype]]
    ) -> _Backward:
        outputs, added = [self.flat.outputs[at].name for at in of], [self._inputs[at].name for at, _ in sums]
        typed = (*zip(self.wrt, types, strict=False), *sums)
        formats = {self._inputs[at].name: _FORMATS[dtype] for at, dtype in typed if dtype in _FORMATS}
        text = self._gradient.backward(outputs, formats, added)
        kernel = derived_like(self.kernel, text, self._deterministic)
        names = [*self._kept_names, *(f"grad_{name}" for name in (*outputs, *added))]
        places = [[at for at, name in enumerate(names) if name == x.name] for x in kernel.flat.inputs]
        wanted = {f"grad_{self._inputs[at].name}": (number, at) for number, at in enumerate(self.wrt)}
        gives = [wanted[tensor.name] for tensor in kernel.flat.outputs if tensor.role == "out"]
        return _Backward(kernel, [at for own in places for at in own] if all(places) else None, gives)

    def _with_zeros(self, seeds: Sequence[Any], shapes: Sequence[Any]) -> list[Any]:
        like = next(seeds[at] for at in self._of if seeds[at] is not None)
        return [
            like.new_zeros(shape, dtype=getattr(torch, tensor.dtype_name)) if seed is None else seed
            for seed, tensor, shape in zip(seeds, self.flat.outputs, shapes[len(self.wrt) :], strict=True)
        ]

    @property
    def _deterministic(self) -> dict[str, object]:
        schedule = self.kernel.compiled.request.schedule
        return {key: value for key, value in schedule.items() if key == "deterministic"}

    def _scheduled(self, text: str) -> Derived:
        try:
            return derived_like(self.kernel, text, self.kernel.compiled.request.schedule)
        except ScheduleError as error:
            notice(f"`{self.kernel.spec.name}` saves for backward with the default schedule: {error.message}")
            return derived_like(self.kernel, without_schedules(text), self._deterministic)


def _entries(inputs: Iterable[Tensor]) -> list[Tensor]:
    """The tensor to which each entry of a flat list belongs."""
    return [tensor for tensor in inputs for _ in range(3 if tensor.sparse else 1)]


def _is_dense(tensor: Tensor) -> bool:
    """Whether torch holds it as floating-point numbers of its own shape, which can be negative."""
    format = tensor.format
    return format.is_float and format.signed and format.bits >= 8 and not (tensor.blocked or tensor.sparse)


def _as_operand(seed: torch.Tensor) -> torch.Tensor:
    """TMA cannot load the gradient of a `sum`, which torch expands from one element."""
    if seed.itemsize < 2:
        return seed.bfloat16()
    strides = seed.stride()
    return seed.contiguous() if 0 in strides or 1 not in strides else seed
