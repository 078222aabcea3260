"""A linear layer whose weights stay narrow in memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from bwgen.formats import Quantized, QuantizedWeight
from bwgen.torch.applying import HALVES, apply, kernel, product_type, require, type_of
from bwgen.torch.specs import declare

_USUAL_BLOCK, _MX_BLOCK = 128, 32  # as `quantize` has them
_BYTES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class QuantizedLinear(torch.nn.Module):
    """`input @ weight.T + bias`, for what a loader of `bwgen.formats` or `quantize` gives.

    `block` is the one that `quantize` was given. Gradients reach the input and the bias.
    """

    def __init__(
        self, q: QuantizedWeight | Quantized, bias: Tensor | None = None, *, block: int | None = None
    ) -> None:
        super().__init__()
        is_known = isinstance(q, QuantizedWeight | Quantized) and isinstance(q.values, Tensor)
        require(is_known, "`q` must be what `bwgen.formats` makes of torch tensors", "argument-type")
        require(q.values.ndim == 2, "`q` must be of a matrix")
        require(q.scales.dtype != torch.float8_e4m3fn, "a layer cannot take nvfp4", "argument-type")
        is_packed, is_mx = q.values.dtype == torch.uint8, q.scales.element_size() == 1
        if isinstance(q, QuantizedWeight):
            self.format, self.block, zeros, order = "u4", q.block, q.zeros, q.order
        else:
            wide = "e5m2" if q.values.dtype == torch.float8_e5m2 else "e4m3"
            self.format = ("e2m1" if is_mx else "i4") if is_packed else wide
            self.block, zeros, order = block or (_MX_BLOCK if is_mx else _USUAL_BLOCK), None, None
        self.out_features, columns = q.values.shape[0], q.values.shape[1] * (1 + is_packed)
        groups = {-(-length // self.block) for length in (columns, columns - is_packed)}
        require(q.scales.shape[1] in groups, f"`q` does not have a scale for each `block` of {self.block}")
        # As bytes, which `.half()` and the like leave alone.
        self.register_buffer("values", q.values.view(torch.uint8))
        self.register_buffer("scales", q.scales.view(torch.uint8) if is_mx else q.scales)
        self.register_buffer("zeros", zeros)
        self.register_buffer("order", order)
        is_parameter = bias is None or isinstance(bias, torch.nn.Parameter)
        self.register_parameter("bias", bias if is_parameter else torch.nn.Parameter(bias))

    def forward(self, input: Tensor) -> Any:
        dtype = product_type(input)
        require(dtype in HALVES, "`input` must be bfloat16 or float16", "argument-type")
        x = input if self.order is None else input.index_select(-1, self.order)
        values = self.values.view(_BYTES[self.format]) if self.format in _BYTES else self.values
        options = (dtype, self.format, self.scales.dtype, self.block, type_of(self.bias))
        y = apply(
            quantized_spec, options, x if x.ndim > 1 else x[None], values, self.zeros, self.scales, self.bias
        )
        return y if x.ndim > 1 else y[0]

    def extra_repr(self) -> str:
        return f"out_features={self.out_features}, format={self.format}, block={self.block}"


def quantized_spec(
    dtype: torch.dtype, format: str, scales: torch.dtype, block: int, bias: torch.dtype | None
) -> str:
    groups, group = f"N, K / {block}", f"n, k / {block}"
    tensors = [
        *declare("in ", "x", dtype, "M, K"),
        f"in  w: {format}[N, K]",
        *[f"in  zero: u8[{groups}]"] * (format == "u4"),
        *(
            [f"in  scale: e8m0[{groups}]"]
            if scales == torch.uint8
            else declare("in ", "scale", scales, groups)
        ),
        *declare("in ", "bias", bias, "N"),
        *declare("out", "y", dtype, "M, N"),
    ]
    weight = f"(w[n, k] - zero[{group}])" if format == "u4" else "w[n, k]"
    equation = f"y[m, n] = sum(k, x[m, k] * {weight} * scale[{group}])" + " + bias[n]" * (bias is not None)
    return kernel("quantized_linear", ["dim M = 16, N = 4096, K = 4096"], tensors, [equation])
