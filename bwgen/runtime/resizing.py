"""Checks a call that differs from an earlier one only in sizes and strides, far sooner than the full check.

It refuses nothing: whatever is in doubt goes to the full check, which words the errors.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bwgen.ir.launch import Address
from bwgen.runtime.arrays.arguments import Arguments, stored_form
from bwgen.runtime.arrays.leading import Shape, unfolded_shape
from bwgen.runtime.arrays.libraries import Allocator
from bwgen.runtime.arrays.storage import Stored
from bwgen.runtime.arrays.views import ALIGNMENT, View, dense_strides
from bwgen.signature import LARGEST_I32, Call, Signature, Size

Key = tuple[Any, ...]  # ends in an entry for each argument: None, or its shape, its strides and all else


class Placed(NamedTuple):
    address: int
    shape: Shape
    strides: Shape  # in bytes


class Sized(NamedTuple):
    """A call that has passed."""

    dims: dict[str, int]
    views: dict[Address, Placed]
    allocators: list[Allocator]


class _Form:
    """An argument that is an array."""

    def __init__(self, stored: Stored, entry: Key, dims: Mapping[str, int]) -> None:
        tensor, view = stored.tensor, stored.view
        self.address, self.entry, self.first = Address(tensor.name), entry, (view.shape, view.strides)
        self.itemsize, self.unit = view.itemsize, view.itemsize if stored.library.counts_elements else 1
        self.folded = len(stored.leading)
        self.fold = tensor.shape[0] if stored.leading and tensor.shape[0].dim else None
        self.is_fixed = tensor.blocked or stored.packed is not None or not tensor.shape
        self.pinned = {
            str(size.dim): dims[str(size.dim)] for size in tensor.shape if size.dim and self.is_fixed
        }
        sizes = {} if self.is_fixed else dict(enumerate(tensor.shape))
        self.whole = [
            (axis, str(size.dim)) for axis, size in sizes.items() if size.dim and size == Size(size.dim)
        ]
        self.parts = [(axis, size) for axis, size in sizes.items() if (axis, size.dim) not in self.whole]

    def layout(self, entry: Key) -> tuple[Shape, Shape] | None:
        """The shape and strides that the kernel sees."""
        if self.is_fixed or entry[2:] != self.entry[2:] or len(entry[0]) != len(self.entry[0]):
            return None
        shape, strides = tuple(entry[0]), tuple([stride * self.unit for stride in entry[1]])
        if min(shape + strides) < 1 or (self.unit == 1 and any(each % self.itemsize for each in strides)):
            return None
        if not (count := self.folded):
            return shape, strides
        rows, stride = 1, strides[count - 1]
        for axis in reversed(range(count)):
            if shape[axis] > 1:
                stride = stride if rows > 1 else strides[axis]
                if strides[axis] != rows * stride:
                    return None
                rows *= shape[axis]
        return (rows, *shape[count:]), (stride, *strides[count:])


class Resizer:
    """For the calls of one kind: with the same types, ranks, device, alignments and order of arguments."""

    def __init__(self, arguments: Arguments, given: Sequence[str], key: Key) -> None:
        arrays, first = arguments.arrays, arguments.first
        self._head, self._length, self._examples = key[: -len(given)], len(key), arguments.dims
        self._library, self._gpu, self._like = first.library, arguments.gpu, given.index(first.tensor.name)
        self._forms = [
            None if entry is None else _Form(arrays[Address(name)], entry, arguments.dims)
            for name, entry in zip(given, key[-len(given) :], strict=True)
        ]
        self._pinned = {dim: size for form in self._forms if form for dim, size in form.pinned.items()}
        self._types = {at: (stored.view.dtype, stored.view.itemsize) for at, stored in arrays.items()}
        self._outputs = [
            (at, stored.tensor, stored.view.itemsize)
            for at, stored in arrays.items()
            if at.tensor not in given
        ]
        layouts = arguments.call(0).layouts
        self._fixed = {f.address.tensor: layouts[f.address.tensor] for f in self._forms if f and f.is_fixed}
        self._may_be_dense = not any(
            stored.view.address % ALIGNMENT or stored.tensor.blocked or stored.view.dtype == "int64"
            for stored in arrays.values()
        )

    @staticmethod
    def takes(spec: Signature, arguments: Arguments, given: Sequence[str], key: Key) -> bool:
        """With nothing written in place, no arrays can overlap. True in a key stands for a warning."""
        views = [stored.view for stored in arguments.arrays.values()]
        return (
            all((tensor.name in given) == (tensor.role == "in") for tensor in spec.tensors)
            and not any(tensor.sparse or (tensor.blocked and tensor.role != "in") for tensor in spec.tensors)
            and all(min((1, *view.shape, *view.strides)) > 0 for view in views)
            and True not in key[-len(given) :]
        )

    def read(self, key: Key, objects: Sequence[Any], values: Sequence[Any]) -> Sized | None:
        start = len(self._head)
        if len(key) != self._length or key[:start] != self._head:
            return None
        found, views, folds, parts = self._pinned.copy(), {}, dict[Size, Shape](), []
        for form, entry, value in zip(self._forms, key[start:], values, strict=False):
            if form is None or type(entry) is not tuple:
                if form is not entry:
                    return None
                continue
            if not (layout := form.first if entry == form.entry else form.layout(entry)):
                return None
            views[form.address], shape = Placed(value, *layout), layout[0]
            for axis, dim in form.whole:
                if found.setdefault(dim, shape[axis]) != shape[axis]:
                    return None
            for axis, size in form.parts:
                parts.append((shape[axis], size))
            if (
                form.fold
                and folds.setdefault(form.fold, leading := tuple(entry[0])[: form.folded]) != leading
            ):
                return None
        if (parts and not _solve(found, parts)) or max(found.values(), default=0) > LARGEST_I32:
            return None
        dims, allocators, like = self._examples | found, [], objects[self._like]
        anywhere = values[self._like] & -ALIGNMENT  # a launch writes each address that has changed
        for address, tensor, itemsize in self._outputs:
            shape, dtype = stored_form(tensor, dims)
            views[address] = Placed(anywhere, shape, dense_strides(shape, itemsize))
            shape = unfolded_shape(tensor, shape, folds) if folds else shape
            allocators.append(self._library.allocator(like, self._gpu, shape, dtype))
        return Sized(dims, views, allocators)

    def call(self, sized: Sized, sms: int) -> Call:
        views = {at.tensor: View(*placed, *self._types[at]) for at, placed in sized.views.items()}
        return Call(
            sized.dims, sms, {name: x.layout(x.adjacent_axis) for name, x in views.items()} | self._fixed
        )

    def is_dense(self, sized: Sized) -> bool:
        """Whether it has the layouts of a `Call` that names none."""
        return self._may_be_dense and all(
            strides == dense_strides(shape, self._types[at][1]) and shape[-1:] != (1,)
            for at, (_, shape, strides) in sized.views.items()
        )


def _solve(found: dict[str, int], parts: Sequence[tuple[int, Size]]) -> bool:
    """A dim of which the axes have only multiples and parts is the largest that they allow."""
    for dim in {size.dim for _, size in parts if size.dim and size.dim not in found}:
        found[str(dim)] = min(length * size.over // size.times for length, size in parts if size.dim == dim)
    return all(
        length == -(-found.get(str(size.dim or ""), 1) * size.times // size.over) for length, size in parts
    )
