"""`rms_norm` and the rotary embedding: one pass over memory each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bwgen.torch.applying import apply, kernel, require, type_of
from bwgen.torch.specs import declare


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Any:
    """As `torch.nn.functional.rms_norm`."""
    shape = tuple(normalized_shape)
    require(len(shape) > 0 and input.shape[-len(shape) :] == shape, "`input` must end in `normalized_shape`")
    require(weight is None or weight.shape == shape, "`weight` must have `normalized_shape`")
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    options = (input.dtype, type_of(weight), input.dtype, eps, False)
    if len(shape) == 1 and input.ndim > 1:
        return apply(rms_norm_spec, options, input, weight)
    rows, gains = input.flatten(-len(shape))[None], None if weight is None else weight.flatten()
    return apply(rms_norm_spec, options, rows, gains).view(input.shape)


def rms_norm_spec(
    dtype: torch.dtype, weight: torch.dtype | None, result: torch.dtype, eps: float, plus_one: bool
) -> str:
    tensors = [
        *declare("in ", "x", dtype, "M, N"),
        *declare("in ", "weight", weight, "N"),
        *declare("out", "y", result, "M, N"),
    ]
    gain = "" if weight is None else " * (1 + weight[n])" if plus_one else " * weight[n]"
    equation = f"y[m, n] = x[m, n] * rsqrt(mean(c, x[m, c] * x[m, c]) + {float(eps)}){gain}"
    return kernel("rms_norm", ["dim M = 4096, N = 2048"], tensors, [equation])


def rotary_spec(dtype: torch.dtype, angles: torch.dtype, size: int, columns: int, is_shared: bool) -> str:
    """Element d of a head turns with element d + size / 2. The tables have `size` columns, or half."""
    half, table = size // 2, ("S, " if is_shared else "B, S, ") + f"{columns}"
    tensors = [
        *declare("in ", "q", dtype, f"B, S, H, {size}"),
        *declare("in ", "k", dtype, f"B, S, G, {size}"),
        *declare("in ", "cos", angles, table),
        *declare("in ", "sin", angles, table),
        *declare("out", "turned_q", dtype, f"B, S, H, {size}"),
        *declare("out", "turned_k", dtype, f"B, S, G, {size}"),
    ]
    at = ("i, " if is_shared else "b, i, ") + ("d" if columns == size else f"d % {half}")
    equations = [
        f"turned_{x}[b, i, h, d] = {x}[b, i, h, d] * cos[{at}]"
        + f" + where(d < {half}, -{x}[b, i, h, d + {half}], {x}[b, i, h, d - {half}]) * sin[{at}]"
        for x in ("q", "k")
    ]
    return kernel("rotary", ["dim B = 4, S = 1024, H = 8, G = 2"], tensors, equations)
