"""`formats.quantize` as one kernel. It gives the same bytes as the arrays' own arithmetic."""

from __future__ import annotations

import math
from functools import cache

import torch

from bwgen.errors import DeviceError
from bwgen.runtime.cuda import driver, nvrtc
from bwgen.torch.applying import constant
from bwgen.torch.operators import run
from bwgen.torch.specs import TYPES

_SPEC = """kernel quantize {{
  dim M = 128, K = 128
  in x: {type}[M, K]; {given}
  out y: {element}[M, K]; out scale: {scale}[M, K / {block}]
  let peak[m, b] = max(i < {block}, abs(x[m, {block} * b + i]))
  {divided}
  {scaled}
  scale[m, b] = where(peak[m, b] < inf and usable[m, b], fitted[m, b], inf - inf)
  y[m, k] = where(0 < scale[m, k / {block}] and scale[m, k / {block}] < inf, scaled[m, k], 0)
}}"""
_AS_IT_IS = "let usable[m, b] = 1; let top[m, b] = peak[m, b]; let value[m, k] = x[m, k]"
_OVER_GLOBAL_SCALE = """let positive[m, b] = g[m, b] > 0 and g[m, b] < inf
  let usable[m, b] = positive[m, b] or (g[m, b] == 0 and peak[m, b] == 0)
  let by[m, b] = where(positive[m, b], g[m, b], 1)
  let top[m, b] = f32(peak[m, b] / by[m, b])
  let value[m, k] = f32(x[m, k] / by[m, k / {block}])"""
# The OCP rule rounds down, and `e8m0` up. A quotient that overflowed counts as 2 ** 128.
_BY_POWER_OF_TWO = """let above[m, b] = e8m0(top[m, b])
  let halves[m, b] = where(top[m, b] == inf, 4, where(above[m, b] <= top[m, b], 2, 1))
  let fitted[m, b] = above[m, b] * (halves[m, b] * {half_step!r})
  let scaled[m, k] = value[m, k] * f32(1 / scale[m, k / 32])"""
_ROUNDED_UP = """let fitted[m, b] = e8m0(f32(top[m, b] / {largest!r}))
  let scaled[m, k] = value[m, k] * f32(1 / scale[m, k / 32])"""
_BY_FLOAT = """let fitted[m, b] = maximum(f32(top[m, b] / {largest!r}), {smallest!r})
  let scaled[m, k] = {rounded}(f32(value[m, k] / scale[m, k / {block}]))"""
_SMALLEST = {"e4m3": 2.0**-9, "f16": 2.0**-24}  # of a scale; any other's is 2 ** -126


@torch.compiler.assume_constant_result
def spec_of(
    type: str, element: str, largest: float, block: int, scale: str, has_global_scale: bool, up: bool
) -> str:
    rule = _BY_FLOAT if scale != "e8m0" else _ROUNDED_UP if up else _BY_POWER_OF_TWO
    scaled = rule.format(
        half_step=0.5 ** (int(math.log2(largest)) + 1),
        largest=largest,
        smallest=_SMALLEST.get(scale, 2.0**-126),
        block=block,
        rounded="round" * (element == "i4"),
    )
    return _SPEC.format(
        type=type,
        element=element,
        block=block,
        scale=scale,
        given=f"in g: f32[M, K / {block}]" * has_global_scale,
        divided=(_OVER_GLOBAL_SCALE if has_global_scale else _AS_IT_IS).format(block=block),
        scaled=scaled,
    )


@torch.compiler.assume_constant_result
def has_kernels(ordinal: int) -> bool:
    return _has_kernels(ordinal)


@cache
def _has_kernels(ordinal: int) -> bool:
    """Whether bwgen has a target for that GPU, and NVRTC to assemble for it."""
    try:
        nvrtc.cubin_of("", driver.target_on(driver.gpus()[ordinal], None))
    except DeviceError:
        return False
    return True


def quantized(
    x: torch.Tensor,
    global_scales: torch.Tensor | None,
    element: str,
    largest: float,
    block: int,
    scale: str,
    up: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and the scales. `global_scales` broadcasts to the shape of those."""
    x = x if x.dtype in TYPES else x.float()
    leading, count = x.shape[:-1], (x.shape[-1] + block - 1) // block
    inputs = [x.reshape(-1, x.shape[-1])]
    if global_scales is not None:
        inputs.append(global_scales.expand(*leading, count).reshape(-1, count))
    spec = spec_of(TYPES[x.dtype], element, largest, constant(block), scale, global_scales is not None, up)
    values, scales = run(spec, inputs)
    return values.view(*leading, values.shape[-1]), scales.view(*leading, count)
