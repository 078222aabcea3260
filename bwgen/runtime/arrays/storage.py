"""The forms that one argument may take: a number, elements, packed bytes, blocked scales or a sparse pair."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from bwgen.formats.packing import pack
from bwgen.formats.sparsity import Compressed
from bwgen.ir.launch import Address
from bwgen.isa.formats import E2M1, E8M0, F32, I32
from bwgen.runtime.arrays.leading import folded, leading_of
from bwgen.runtime.arrays.libraries import NUMPY, Library, library_of
from bwgen.runtime.arrays.sizes import Shaped, refusal, shape_of
from bwgen.runtime.arrays.views import ALIGNMENT, View, aligned_bytes, dense_strides
from bwgen.signature import Tensor

_BLOCK_ROWS, _BLOCK_SCALES, _BLOCK_BYTES = 128, 4, 512
_IMAGE_BYTES, _IMAGE_GROUPS, _IMAGES_TOGETHER = 2048, 32, 4  # of sparse metadata


@dataclass(frozen=True)
class Stored:
    """One array of an argument."""

    tensor: Tensor
    value: Any
    library: Library
    view: View
    packed: int | None = None  # the axis along which elements share bytes
    leading: tuple[int, ...] = ()  # the axes of `value` that are the first of `view`


def number_of(tensor: Tensor, value: Any) -> float | int:
    """An argument passed by value, rounded to its type. An f32 is rounded where it is stored."""
    if type(value) is float and tensor.format is F32:
        return value
    if (library := library_of(value)) not in (None, NUMPY) and _view(tensor, library, value).gpu is not None:
        raise refusal(
            tensor,
            "type",
            f"`{tensor.name}` is passed by value, and reading this one would wait for the GPU",
            fix=f"pass a Python number, or declare it `{tensor.format.name}[]`",
        )
    try:
        if isinstance(value, str | bytes) or np.iscomplexobj(value) or np.ndim(value):
            raise TypeError
        number = float(value) if tensor.format.is_float else operator.index(value)
    except (TypeError, ValueError, OverflowError):
        wanted = "a number" if tensor.format.is_float else "an integer"
        raise refusal(
            tensor, "type", f"`{tensor.name}` must be {wanted}, not this {type(value).__name__}"
        ) from None
    if tensor.format.is_float:
        with np.errstate(over="ignore"):
            return float(np.float64(number).astype(tensor.format.dtype_name))
    lowest = -(1 << tensor.format.bits - 1) if tensor.format.signed else 0
    if not lowest <= number < lowest + (1 << tensor.format.bits):
        raise refusal(
            tensor, "range", f"`{tensor.name}` is {number}, which does not fit {tensor.format.name}"
        )
    return number


def take(tensor: Tensor, value: Any) -> tuple[dict[Address, Stored], Shaped | None]:
    """An argument's arrays, with their types checked, and its shape unless that is hidden by blocks."""
    here = Address(tensor.name)
    if tensor.sparse != isinstance(value, Compressed):
        message = (
            f"`{tensor.name}` is {'sparse, and was not' if tensor.sparse else 'dense, and was'} compressed"
        )
        fix = "pass what `bwgen.formats.compress` makes of it" if tensor.sparse else "declare it `sparse`"
        raise refusal(tensor, "type", message, fix=fix)
    if tensor.sparse:
        parts = {
            here: _elements(tensor, value.values),
            Address(tensor.name, metadata=True): _array(tensor, value.metadata, ("uint8",)),
        }
        return parts, Shaped(tensor, tuple(value.shape))
    stored = _elements(tensor, value)
    return {here: stored}, None if tensor.blocked else Shaped(
        tensor, stored.view.shape, stored.packed, stored.leading
    )


def blocks_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of blocked scales, as `formats.block_scales` gives it."""
    *leading, rows, scales = shape
    return *leading, -(-rows // _BLOCK_ROWS), -(-scales // _BLOCK_SCALES), _BLOCK_BYTES


def settle(address: Address, stored: Stored, dims: Mapping[str, int]) -> Stored:
    """The array as a kernel addresses it, once the dims say how large its padded forms must be."""
    tensor = stored.tensor
    shape = shape_of(tensor, dims)
    if tensor.blocked:
        *outer, across, block = blocks_of(shape)
        blocks = [*outer, across * block]
        stored = _opaque(stored, blocks, "blocked scales", "block_scales")
    elif address.metadata:
        *leading, rows, length = shape
        images = max(1, -(-length // (_IMAGE_GROUPS * tensor.format.sparse_group)))
        images += -images % _IMAGES_TOGETHER
        stored = _opaque(
            stored, [*leading, max(1, -(-rows // 128)), images, _IMAGE_BYTES], "metadata", "compress"
        )
        if stored.view.address % 16:
            raise refusal(tensor, "layout", f"the metadata of `{tensor.name}` must be aligned to 16 bytes")
    elif tensor.sparse:
        group = tensor.format.sparse_group
        kept = -(-shape[-1] // group) * group // 2
        wanted = (*shape[:-1], kept if stored.packed is None else tensor.format.bytes_of(kept))
        if stored.view.shape != wanted:
            message = (
                f"the values of `{tensor.name}` have the shape {list(stored.view.shape)}, not {list(wanted)}"
            )
            raise refusal(tensor, "shape", message)
    if tensor.format.bits < 8 and stored.packed is None and not address.metadata:
        stored = _packed(stored)
    view = stored.view
    if view.size:
        return stored
    return replace(stored, view=replace(view, address=0, strides=dense_strides(view.shape, view.itemsize)))


def _view(tensor: Tensor, library: Library | None, value: Any) -> View:
    if library is None:
        message = f"`{tensor.name}` must be an array, not this {type(value).__name__}"
        raise refusal(tensor, "type", message, fix="pass a NumPy, torch, CuPy or JAX array")
    try:
        view = library.view(value)
        if view.size and not view.address:
            raise ValueError("it has no memory of its own")
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(tensor, "type", f"`{tensor.name}` cannot be read: {error}") from error
    return view


def _array(tensor: Tensor, value: Any, types: tuple[str, ...]) -> Stored:
    library = library_of(value)
    view = _view(tensor, library, value)
    assert library is not None
    if view.dtype not in types:
        message = f"`{tensor.name}` holds {view.dtype}, but it is declared {tensor.type_name}"
        raise refusal(
            tensor, "type", message, fix=f"pass {' or '.join(name for name in types if name[0] != '|')}"
        )
    strides = (stride for count, stride in zip(view.shape, view.strides, strict=True) if count > 1)
    if view.size and any(offset % view.itemsize for offset in (view.address, *strides)):
        message = f"the elements of `{tensor.name}` do not lie at multiples of their {view.itemsize} bytes"
        raise refusal(tensor, "layout", message, fix="pass a copy")
    return Stored(tensor, value, library, view)


def _elements(tensor: Tensor, value: Any) -> Stored:
    format = tensor.format
    types = [tensor.dtype_name]
    if format.is_float and format.bits in (8, 16):
        types.append(f"|V{format.bits // 8}")  # all that the CUDA array interface can say of bf16 and fp8
    if format.bits < 8 or format is E8M0 or tensor.blocked:
        types.append("uint8")
    if format is I32 and tensor.role == "in":
        types.append("int64")
    if format is E2M1:
        types.append("float4_e2m1fn_x2")
    stored = _array(tensor, value, tuple(types))
    view = stored.view
    if not tensor.shape and view.size == 1:
        return replace(stored, view=replace(view, shape=(), strides=()))
    if leading := leading_of(tensor, view.shape):
        return replace(stored, view=folded(tensor, view), leading=leading)
    if format.bits >= 8 or view.dtype == format.dtype_name or not view.shape:
        return stored
    axis = len(view.shape) - 1 if view.shape[-1] == 1 or not view.size else view.adjacent_axis
    if axis is None:
        raise refusal(tensor, "layout", f"`{tensor.name}` is packed, so one of its axes must be contiguous")
    return replace(stored, packed=axis)


def _opaque(stored: Stored, shape: list[int], what: str, maker: str) -> Stored:
    tensor, view = stored.tensor, stored.view
    fix = f"pass what `bwgen.formats.{maker}` returns"
    if view.size * view.itemsize != prod(shape):
        message = f"`{tensor.name}` has {view.size * view.itemsize} bytes of {what}, and needs {prod(shape)}"
        raise refusal(tensor, "shape", message, fix=fix)
    if not view.is_dense:
        raise refusal(tensor, "layout", f"the {what} of `{tensor.name}` must be contiguous", fix=fix)
    return replace(stored, view=view.as_bytes(shape))


def _packed(stored: Stored) -> Stored:
    """A copy of elements that lie one to a byte, packed along the same axis, in rows that TMA can load."""
    tensor, view = stored.tensor, stored.view
    if not view.shape:
        return stored
    if view.gpu is not None or tensor.role != "in":
        message = f"`{tensor.name}` has one element to a byte, and only an input in host memory may"
        raise refusal(tensor, "type", message, fix="pass what `bwgen.formats.pack` returns")
    axis = len(view.shape) - 1 if view.adjacent_axis is None or min(view.shape) < 2 else view.adjacent_axis
    rows = pack(np.moveaxis(view.array().view(view.dtype), axis, -1))
    pitch = rows.shape[-1] + -rows.shape[-1] % ALIGNMENT
    room = aligned_bytes(prod(rows.shape[:-1]) * pitch).reshape(*rows.shape[:-1], pitch)[
        ..., : rows.shape[-1]
    ]
    room[...] = rows
    return replace(stored, view=View.of(np.moveaxis(room, -1, axis)), packed=axis)
