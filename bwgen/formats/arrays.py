"""What NumPy and torch spell differently. The rest of this package uses what they spell alike."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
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


def is_readable(array: Array) -> bool:
    """Whether Python can see its values, which it cannot while a graph is traced or captured."""
    if isinstance(array, np.ndarray):
        return True
    torch = library_of(array)
    return not (
        torch.compiler.is_compiling()
        or array.is_meta
        or isinstance(array, torch._subclasses.FakeTensor)
        or (array.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def first_of(marks: Array) -> tuple[int, ...] | None:
    """The index of the first true element."""
    return tuple(library_of(marks).argwhere(marks)[0].tolist()) if marks.any() else None


def refuse(wrong: Array, message: str, detail: Callable[[tuple[int, ...]], str], fix: str) -> None:
    """Raise if any element is `wrong`, with a detail of the first. A graph asserts it when it runs."""
    if not is_readable(wrong):
        library_of(wrong)._assert_async(~wrong.any(), message)
    elif (index := first_of(wrong)) is not None:
        raise bad_argument(f"{message}: {detail(index)}", fix)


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


def array_of(values: Any, name: str, beside: Array) -> Array:
    """Numbers, or an array of either library, as an array of that type where `beside` is."""
    xp = library_of(beside)
    if xp is np:
        return np.asarray(values.tolist() if hasattr(values, "detach") else values, name)
    if isinstance(values, int | float):  # a copy cannot be captured, and `full` compiles for each number
        return stored(xp.ones((), dtype=getattr(xp, name), device=beside.device) * values)
    return xp.as_tensor(values, dtype=getattr(xp, name), device=beside.device).detach()


def divided(array: Array, by: Array | float) -> Array:
    """The correctly rounded f32 quotient. On a GPU, torch's may be one place off, which would break ties."""
    return array / by if isinstance(array, np.ndarray) else (array.double() / by).float()


def stored(array: Array) -> Array:
    """A new array, which a compiled graph must hold in memory and not fuse into what reads it.

    For CPUs, Inductor can view only memory as e8m0, and skips the last part of a block in a fused slice.
    """
    return array if isinstance(array, np.ndarray) else array.as_strided(array.shape, array.stride())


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
