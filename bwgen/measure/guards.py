"""Arrays between guard zones, and launches that take the guards to the GPU and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from bwgen.compiler import Compiled
from bwgen.formats import Compressed
from bwgen.ir.launch import Address
from bwgen.jit import Kernel
from bwgen.runtime import devices, staging
from bwgen.runtime.arrays.arguments import complete, inspect, stored_form
from bwgen.runtime.arrays.views import Array, View, aligned_bytes
from bwgen.runtime.cuda.driver import Gpu

_MARGIN = 256  # bytes


class Guarded:
    """An array as a view into a larger buffer: transposed, with padded rows, or off its alignment."""

    def __init__(
        self, array: Array, order: Sequence[int] | None = None, padding: int = 0, shift: int = 0
    ) -> None:
        order = range(array.ndim) if order is None else order
        shape = [array.shape[axis] for axis in order]
        padded = [*shape[:-1], shape[-1] + padding] if shape else []
        start, size = _MARGIN + shift * array.itemsize, prod(padded) * array.itemsize
        self.buffer = aligned_bytes(start + size + _MARGIN)
        self.buffer.fill(0xFF)  # NaN in every float format that has one
        whole = self.buffer[start : start + size].view(array.dtype).reshape(padded)
        self.view = whole[..., : shape[-1]].transpose(np.argsort(order)) if shape else whole
        self.view[...] = array
        self._before = self.buffer.copy()

    def stray(self, written: bool) -> Array:
        """The bytes that changed and should not have, counted from the array's first."""
        kept = self.view.copy()
        first = self.view.ctypes.data - self.buffer.ctypes.data
        if written and kept.size:
            self.view[...] = np.ndarray(kept.shape, kept.dtype, self._before, first, self.view.strides)
        changed = np.flatnonzero(self.buffer != self._before) - first
        self.view[...] = kept
        return changed


def guarded_call(kernel: Kernel, inputs: Mapping[str, Any]) -> tuple[dict[str, Array], str]:
    """The outputs, in rows that TMA can store, and where the kernel wrote outside them, if it did."""
    given, placed = _guarded(kernel, inputs)
    launch_with_guards(kernel, given)
    outputs = {tensor.name: given[tensor.name] for tensor in kernel.spec.tensors if tensor.role != "in"}
    for name, guarded in placed.items():
        if (stray := guarded.stray(written=name in outputs)).size:
            return outputs, f"it wrote {stray.size:,} bytes that it must not, from byte {stray[0]} of {name}"
    return outputs, ""


def compiled_for_guards(kernel: Kernel, inputs: Mapping[str, Any]) -> Compiled:
    """What `guarded_call` launches. The inputs as given may be aligned otherwise, and so get another plan."""
    return kernel.compiled_for(**_guarded(kernel, inputs)[0])


def _guarded(kernel: Kernel, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Guarded]]:
    dims, placed, given = kernel.call_for(**inputs).dims, dict[str, Guarded](), dict(inputs)
    for tensor in kernel.spec.tensors:
        name, value = tensor.name, inputs.get(tensor.name)
        if tensor.role == "out":
            shape, dtype = stored_form(tensor, dims)
            value = np.full(shape, -1, f"i{np.dtype(dtype).itemsize}").view(dtype)
        if isinstance(value, Compressed):
            parts = {part: Guarded(getattr(value, part)) for part in ("values", "metadata")}
            given[name] = replace(value, values=parts["values"].view, metadata=parts["metadata"].view)
            placed |= {f"{name}.{part}": guarded for part, guarded in parts.items()}
        elif isinstance(value, np.ndarray) and not tensor.by_value:
            padding = (
                -value.shape[-1] % 16 if tensor.role != "in" and value.ndim and not tensor.blocked else 0
            )
            placed[name] = Guarded(value, padding=padding)
            given[name] = placed[name].view
    return given, placed


def launch_with_guards(kernel: Kernel, given: Mapping[str, Any]) -> None:
    """A call with host arrays, outputs included. An ordinary one copies back only the outputs' elements."""
    if not kernel.place.gpu:
        kernel(**given)
        return
    arguments = inspect(kernel.spec, kernel.dims, given)
    complete(kernel.spec, arguments)
    with mirrored(kernel.place.gpu, arguments.views.values()) as twin:
        arrays = {at: replace(stored, view=twin(stored.view)) for at, stored in arguments.arrays.items()}
        moved = replace(arguments, arrays=arrays, first=arrays[Address(arguments.first.tensor.name)])
        devices.launch_on_gpu(kernel.place.gpu, kernel.compiled_for(**given), moved)


@contextmanager
def mirrored(gpu: Gpu, views: Iterable[View]) -> Iterator[Callable[[View], View]]:
    """Copies all of each allocation that a view lies in, there and back. Gives each view's twin."""
    whole = {_name(view): _allocation(view) for view in views if view.size}
    with staging.on_gpu(gpu, whole, [at for at, view in whole.items() if view.writable]) as staged:

        def twin(view: View) -> View:
            distance = staged[_name(view)].address - whole[_name(view)].address if view.size else 0
            return replace(view, address=view.address + distance, gpu=gpu.ordinal)

        yield twin


def _allocation(view: View) -> View:
    array = view.owner
    assert isinstance(array, np.ndarray)
    while isinstance(array.base, np.ndarray):
        array = array.base
    return View.of(array).span()


def _name(view: View) -> Address:
    return Address(hex(_allocation(view).address))
