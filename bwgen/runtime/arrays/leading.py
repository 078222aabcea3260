"""Leading axes: an argument with more axes than declared folds them into its first."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import Any

from bwgen.runtime.arrays.sizes import refusal
from bwgen.runtime.arrays.views import View
from bwgen.signature import Size, Tensor

Shape = tuple[Any, ...]  # of ints, or of symbols while torch traces
Folds = Mapping[Size, Shape]  # for a dim, the axes that were folded into it


def leading_of(tensor: Tensor, shape: Sequence[Any]) -> Shape:
    """The axes that together are the tensor's first, or none if nothing folds."""
    extra = len(shape) - len(tensor.shape)
    return tuple(shape[: extra + 1]) if extra > 0 and can_fold(tensor) else ()


def folded_shape(tensor: Tensor, shape: Sequence[Any]) -> Shape:
    leading = leading_of(tensor, shape)
    return (prod(leading), *shape[len(leading) :]) if leading else tuple(shape)


def folded(tensor: Tensor, view: View) -> View:
    """Of a view that has leading axes."""
    leading = leading_of(tensor, view.shape)
    long = [(count, stride) for count, stride in zip(leading, view.strides, strict=False) if count > 1]
    if view.size and any(outer != count * stride for (_, outer), (count, stride) in pairwise(long)):
        message = f"the leading axes {list(leading)} of `{tensor.name}` cannot be folded into one"
        cause = "their rows are not evenly spaced, as after a slice or a transpose"
        raise refusal(
            tensor, "layout", message, cause=cause, fix="pass a contiguous copy, or declare each axis"
        )
    stride = long[-1][1] if long else view.strides[len(leading) - 1]
    return replace(
        view, shape=folded_shape(tensor, view.shape), strides=(stride, *view.strides[len(leading) :])
    )


def folds_of(arguments: Iterable[tuple[Tensor, Shape]]) -> Folds:
    """Of tensors with their leading axes. Those that fold into one dim must agree."""
    first: dict[Size, tuple[Tensor, Shape]] = {}
    for tensor, leading in arguments:
        if leading and (size := tensor.shape[0]).dim:
            other, known = first.setdefault(size, (tensor, leading))
            if known != leading:
                message = (
                    f"`{tensor.name}` has the leading axes {list(leading)}, and `{other.name}` {list(known)}"
                )
                raise refusal(tensor, "shape", message, fix="give both the same leading axes")
    return {size: leading for size, (_, leading) in first.items()}


def unfolded_shape(tensor: Tensor, shape: Shape, folds: Folds) -> Shape:
    """An output that begins with a folded dim gets its axes back."""
    leading = folds.get(tensor.shape[0]) if can_fold(tensor) else None
    return (*leading, *shape[1:]) if leading else shape


def can_fold(tensor: Tensor) -> bool:
    return bool(tensor.shape) and tensor.format.bits >= 8 and not (tensor.blocked or tensor.sparse)
