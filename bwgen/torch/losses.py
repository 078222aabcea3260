"""A language model's head and its loss, which never holds more than a chunk of the logits."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from bwgen.diagnostics import suggest
from bwgen.errors import ArgumentError
from bwgen.torch import specs
from bwgen.torch.functions import _autocast_type, _written
from bwgen.torch.gradients import last_derivative
from bwgen.torch.operators import kernel_of, needs_gradients, run

_REDUCTIONS = ("mean", "sum", "none")
_CHUNK_BYTES = 2**30  # of logits. Each further chunk reads and writes the whole of the weight's gradient.
_MOST_ROUNDINGS = 4  # of that gradient to bf16; for more chunks it is summed in f32
_ROW_ALIGNMENT = 64  # elements, so that TMA can move the logits of any vocabulary


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(input @ weight.T, target)`, in f32. A target that is out of range gives NaN.

    `target` has the shape of `input` without its last axis. With `softcap`, a logit `z` becomes
    `softcap * tanh(z / softcap)`.
    """
    if reduction not in _REDUCTIONS:
        fix = suggest(str(reduction), _REDUCTIONS)
        raise ArgumentError(f"there is no reduction {reduction!r}", code="reduction", fix=fix)
    if weight.ndim != 2 or input.shape != (*target.shape, weight.shape[1]):
        shapes = f"{list(input.shape)}, {list(weight.shape)} and {list(target.shape)}"
        message = f"`input`, `weight` and `target` must be [..., K], [V, K] and [...], not {shapes}"
        raise ArgumentError(message, code="argument-shape")
    if cast := _autocast_type(input):
        input, weight = input.to(cast), weight.to(cast)
    compute = torch.ops.bwgen.linear_cross_entropy if torch.compiler.is_compiling() else _loss
    rows = input.reshape(target.numel(), weight.shape[1])
    loss = compute(rows, weight, target.reshape(-1), ignore_index, reduction, softcap)
    return loss.view(target.shape) if reduction == "none" else loss


def _loss(x: Tensor, w: Tensor, label: Tensor, ignored: int, reduction: str, cap: float | None) -> Any:
    if cap is not None and not 0 < cap < math.inf:
        raise ArgumentError(f"`softcap` must be positive and finite, not {cap}", code="argument-value")
    if reduction != "none" and needs_gradients((x, w)):
        total = _Total.apply(x, w, label, ignored, cap, x.requires_grad, w.requires_grad)[0]
    else:
        (losses,) = run(_written(specs.cross_entropy, (x.dtype, ignored, cap, False)), [x, w, label])
        if reduction == "none":
            return losses
        total = losses.sum()
    return total if reduction == "sum" else total / (label != ignored).sum()


# torch.compile takes this one whole, and so need not trace the writing of specs.
torch.library.define(
    "bwgen::linear_cross_entropy",
    "(Tensor x, Tensor w, Tensor label, int ignored, str reduction, float? cap) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.impl("bwgen::linear_cross_entropy", "CompositeImplicitAutograd", _loss)


class _Total(torch.autograd.Function):
    """A sum's gradients are known but for one factor. Formed while the logits are at hand, they take three
    products in all, where a backward pass would have to multiply the logits again."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        losses, *gradients = _by_chunks(*arguments)
        return losses.sum(), *gradients

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.dtype, ctx.needs = inputs[0].dtype, inputs[-2:]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, factor: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if factor is None:
            return (None,) * 7
        scaled = last_derivative(partial(_scaled, ctx.dtype, ctx.needs), factor, *ctx.saved_tensors)
        return *scaled, *[None] * 5


def _scaled(dtype: torch.dtype, needs: tuple[bool, ...], factor: Tensor, _: Tensor, *unscaled: Tensor) -> Any:
    return tuple(
        run(_written(specs.scaled, (each.dtype, dtype)), [each, factor])[0] if is_needed else None
        for each, is_needed in zip(unscaled, needs, strict=True)
    )


@torch.library.custom_op("bwgen::cross_entropy_by_chunks", mutates_args=())
def _by_chunks(
    x: Tensor, w: Tensor, label: Tensor, ignored: int, cap: float | None, needs_x: bool, needs_w: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, and the gradients of their sum."""
    losses, grad_x, grad_w = _empty(x, w, label, ignored, cap, needs_x, needs_w)
    count, words = max(_count(x, w), 1), len(w)
    length = max(math.ceil(len(x) / count), 1)
    room = x.new_empty(min(length, len(x)), math.ceil(words / _ROW_ALIGNMENT) * _ROW_ALIGNMENT)
    forward = kernel_of(_written(specs.cross_entropy, (x.dtype, ignored, cap, True)))
    softmax = kernel_of(_written(specs.logit_gradient, (x.dtype, ignored, cap)))
    x, w = x.detach(), w.detach()
    for first in range(0, max(len(x), 1), length):
        rows = slice(first, first + length)
        logit = room[: len(x[rows]), :words]
        lse = forward(x[rows], w, label[rows], loss=losses[rows], logit=logit)[2]
        softmax(label[rows], lse, logit)
        if needs_x:
            kernel_of(_written(specs.product, (x.dtype, grad_x.dtype, False)))(logit, w, d=grad_x[rows])
        if needs_w:
            kernel_of(_written(specs.product, (x.dtype, grad_w.dtype, first > 0)))(logit.T, x[rows], d=grad_w)
    return losses, grad_x, grad_w


@_by_chunks.register_fake
def _empty(
    x: Tensor, w: Tensor, label: Tensor, ignored: int, cap: float | None, needs_x: bool, needs_w: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Before they are scaled, f16 may be too narrow for the gradients."""
    is_narrow = x.dtype == torch.bfloat16 and _count(x, w) <= _MOST_ROUNDINGS
    return (
        x.new_empty(x.shape[0], dtype=torch.float32),
        x.new_empty(x.shape if needs_x else 0, dtype=torch.float32),
        w.new_empty(w.shape if needs_w else 0, dtype=x.dtype if is_narrow else torch.float32),
    )


def _count(x: Tensor, w: Tensor) -> Any:
    return (x.shape[0] * w.shape[0] * x.itemsize + _CHUNK_BYTES - 1) // _CHUNK_BYTES


@register_flop_formula(torch.ops.bwgen.cross_entropy_by_chunks)
def _flops(x: torch.Size, w: torch.Size, *others: Any, out_shape: Any) -> int:
    return int(2 * x[0] * w[0] * w[1] * (1 + sum(others[-2:])))
