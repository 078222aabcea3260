"""What NumPy and torch spell differently. The rest of this package uses what they spell alike."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the narrow types)
import numpy as np

from bwgen.errors import ArgumentError
from bwgen.isa.formats import FORMATS, Format

Array = Any  # a NumPy array or a torch tensor

_BY_DTYPE = {format.dtype_name: format for format in FORMATS.values()}


def library_of(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def checked(array: object, function: str, least_axes: int) -> Array:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        result = array.detach()
    elif isinstance(array, np.ndarray):
        result = array
    else:
        raise bad_argument(f"`{function}` takes a NumPy array or a torch tensor, not {type(array).__name__}")
    if result.ndim < least_axes:
        raise bad_argument(f"`{function}` takes at least {least_axes} axes, and this array has {result.ndim}")
    return result


def bad_argument(message: str, fix: str = "") -> ArgumentError:
    return ArgumentError(message, code="bad-array", fix=fix)


def dtype_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def format_of(array: Array) -> Format | None:
    return _BY_DTYPE.get(dtype_name(array))


def viewed(array: Array, name: str) -> Array:
    """The same bits as another type of the same size. Where torch lacks the type, they stay as they are."""
    if isinstance(array, np.ndarray):
        return array.view(name)
    return array.view(getattr(library_of(array), name, array.dtype))


def converted(array: Array, name: str) -> Array:
    return array.astype(name) if isinstance(array, np.ndarray) else array.to(getattr(library_of(array), name))


def table(values: Sequence[float], name: str, beside: Array) -> Array:
    xp = library_of(beside)
    return xp.asarray(values, dtype=getattr(xp, name), device=beside.device)


def padded(array: Array, *lengths: int, fill: int = 0) -> Array:
    """A contiguous copy whose last axes are extended to these lengths."""
    shape = (*array.shape[: -len(lengths)], *lengths)
    result = library_of(array).full(shape, fill, dtype=array.dtype, device=array.device)
    result[tuple(slice(length) for length in array.shape)] = array
    return result


def rearranged(
    array: Array, split: Sequence[int], order: Sequence[int], *merged: int, axes: int = 2
) -> Array:
    """Split the last axes, put the pieces in `order`, and merge them into new last axes."""
    leading = tuple(array.shape[:-axes])
    source = tuple(len(leading) + axis for axis in order)
    moved = library_of(array).moveaxis(array.reshape(*leading, *split), source, tuple(sorted(source)))
    return moved.reshape(*leading, *merged)


def blocks_of(length: int, block: int) -> int:
    return -(-length // block)
