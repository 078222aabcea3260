"""A call's arguments, checked against the spec and against each other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bwgen.diagnostics import closest
from bwgen.errors import ArgumentError
from bwgen.ir.launch import Address
from bwgen.runtime.arrays.leading import Folds, folds_of, unfolded_shape
from bwgen.runtime.arrays.libraries import FOREIGN, NUMPY, Allocator
from bwgen.runtime.arrays.sizes import Shaped, refusal, shape_of, solve
from bwgen.runtime.arrays.storage import Stored, blocks_of, number_of, settle, take
from bwgen.runtime.arrays.views import View, aligned_bytes
from bwgen.signature import Call, Signature, Tensor


@dataclass
class Arguments:
    dims: dict[str, int]
    arrays: dict[Address, Stored]
    numbers: dict[str, float | int]
    first: Stored  # the array whose library, device and stream the call follows
    folds: Folds
    allocators: dict[str, Allocator] = field(default_factory=dict)  # of the outputs that were not passed
    models: dict[str, Stored] = field(default_factory=dict)  # of each new array, the one that it is made like

    @property
    def gpu(self) -> int | None:
        return self.first.view.gpu

    @property
    def views(self) -> dict[Address, View]:
        return {address: stored.view for address, stored in self.arrays.items()}

    @property
    def written(self) -> list[Address]:
        return [address for address, stored in self.arrays.items() if stored.tensor.role != "in"]

    def call(self, sms: int) -> Call:
        layouts = {
            address.tensor: stored.view.layout(_axis(stored))
            for address, stored in self.arrays.items()
            if stored.view.size and not address.metadata
        }
        return Call(self.dims, sms, layouts)

    def rivals(self) -> Iterator[tuple[Address, Address]]:
        """Each pair of the caller's arrays that may not overlap, the written one first."""
        others = [
            at for at, stored in self.arrays.items() if stored.view.size and at.tensor not in self.allocators
        ]
        for address in self.written:
            if address in others:
                others.remove(address)
                yield from ((address, other) for other in others)


def _axis(stored: Stored) -> int | None:
    if stored.tensor.blocked:
        return len(stored.view.shape) - 1
    return stored.view.adjacent_axis if stored.packed is None else stored.packed


def named(spec: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by name, in the order that they were given. An output given as None is left out."""
    inputs = [tensor.name for tensor in spec.tensors if tensor.role != "out"]
    names = [tensor.name for tensor in spec.tensors]
    takes = f"`{spec.name}` takes {', '.join(inputs)}"
    if len(args) > len(inputs):
        message = f"{takes}, and was given {len(args)} arguments"
        raise ArgumentError(message, code="argument-count", fix="pass outputs by name")
    given = dict(zip(inputs, args, strict=False))
    for name, value in kwargs.items():
        if name not in names:
            guess = closest(name, names)
            message = f"`{spec.name}` has no tensor `{name}`"
            raise ArgumentError(
                message, code="argument-name", fix=f"did you mean `{guess}`?" if guess else takes
            )
        if name in given:
            raise ArgumentError(f"`{name}` was given twice", code="argument-name")
        if value is not None:
            given[name] = value
    for tensor in spec.tensors:
        if tensor.role != "out" and tensor.name not in given:
            raise refusal(tensor, "missing", f"`{tensor.name}` is missing: {takes}")
    return given


def inspect(spec: Signature, examples: Mapping[str, int], given: Mapping[str, Any]) -> Arguments:
    """Check the types and sizes of what was given."""
    arrays: dict[Address, Stored] = {}
    shapes: list[Shaped] = []
    numbers = {}
    for tensor in spec.tensors:
        if tensor.by_value:
            numbers[tensor.name] = number_of(tensor, given[tensor.name])
        elif tensor.name in given:
            parts, shape = take(tensor, given[tensor.name])
            arrays |= parts
            shapes += [shape] if shape else []
    first = min(
        arrays.values() or [_on_host(spec.tensors[-1])],
        key=lambda stored: (not stored.view.size, stored.library is FOREIGN),
    )
    for stored in arrays.values():
        if stored.view.size and stored.view.gpu != first.view.gpu:
            message = f"{_place(stored)}, and {_place(first)}"
            raise refusal(stored.tensor, "device", message, fix="move them to one device")
    dims = solve(shapes, examples)
    return Arguments(dims, arrays, numbers, first, folds_of((each.tensor, each.leading) for each in shapes))


def _on_host(tensor: Tensor) -> Stored:
    """A call with no array at all gives NumPy's."""
    empty = aligned_bytes(0)
    return Stored(tensor, empty, NUMPY, View.of(empty))


def complete(spec: Signature, arguments: Arguments) -> None:
    """Add the outputs that were not passed, and check that all that is written can be."""
    for tensor in spec.tensors:
        if tensor.role != "in" and (value := _destination(tensor, arguments)) is not None:
            arguments.arrays |= take(tensor, value)[0]
    arguments.arrays = {at: settle(at, stored, arguments.dims) for at, stored in arguments.arrays.items()}
    for address in arguments.written:
        stored = arguments.arrays[address]
        if not stored.view.writable:
            raise refusal(
                stored.tensor, "read-only", f"`{address.tensor}` is read-only, and the kernel writes it"
            )
        if stored.packed not in (None, len(stored.view.shape) - 1):
            message = (
                f"`{address.tensor}` is packed along axis {stored.packed}, and is written along its last"
            )
            raise refusal(stored.tensor, "layout", message, fix="pass an array whose last axis is contiguous")
        if stored.view.overlaps_itself():
            message = f"some elements of `{address.tensor}` share memory, and the kernel writes each of them"
            raise refusal(stored.tensor, "overlap", message)
    for written, other in arguments.rivals():
        if arguments.arrays[written].view.overlaps(arguments.arrays[other].view):
            raise overlap(arguments.arrays[written].tensor, other.tensor)


def overlap(written: Tensor, other: str) -> ArgumentError:
    return refusal(
        written,
        "overlap",
        f"`{written.name}` overlaps `{other}`",
        cause="tiles run in any order, so one could overwrite what another needs",
        fix=f"give `{written.name}` memory of its own; to update a tensor in place, declare it `inout`",
    )


def _destination(tensor: Tensor, arguments: Arguments) -> Any:
    """A new array to write the tensor to, or None if the caller's will do."""
    if passed := arguments.arrays.get(Address(tensor.name)):
        if not passed.library.immutable:
            return None
        if tensor.role == "out":
            message = f"`{tensor.name}` is immutable, so it cannot be written in place"
            raise refusal(tensor, "read-only", message, fix="leave it out, and use the result")
        arguments.models[tensor.name] = passed
        return passed.library.copy(passed.value)
    first = arguments.models[tensor.name] = arguments.first
    shape, dtype = stored_form(tensor, arguments.dims)
    allocate = first.library.allocator(
        first.value, first.view.gpu, unfolded_shape(tensor, shape, arguments.folds), dtype
    )
    arguments.allocators[tensor.name] = allocate
    return allocate()


def stored_form(tensor: Tensor, dims: Mapping[str, int]) -> tuple[tuple[int, ...], str]:
    """The shape and type of a new output."""
    shape = shape_of(tensor, dims)
    if tensor.blocked:
        return blocks_of(shape), tensor.dtype_name
    if tensor.format.bits >= 8 or not shape:
        return shape, tensor.dtype_name
    return (*shape[:-1], tensor.format.bytes_of(shape[-1])), "uint8"


def _place(stored: Stored) -> str:
    gpu = stored.view.gpu
    return f"`{stored.tensor.name}` is {'in host memory' if gpu is None else f'on GPU {gpu}'}"
