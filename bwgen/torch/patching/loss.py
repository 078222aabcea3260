"""A language model's loss without its logits."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from bwgen.torch.applying import HALVES, product_type
from bwgen.torch.functions import _is_subclassed
from bwgen.torch.losses import linear_cross_entropy
from bwgen.torch.modules import _has_hooks_on_every_module, _is_plain
from bwgen.torch.patching.view import View


def with_fused_loss(model: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's own code runs, but its head passes the hidden states on to the loss."""
    stock = type(model).forward
    if not (model.training and kwargs.get("labels") is not None and _can_fuse(model)):
        return stock(model, *args, **kwargs)
    wants_dict = kwargs.pop("return_dict", None)
    whole = stock(_Headless(model), *args, return_dict=True, **kwargs)
    output = type(whole)(**{name: value for name, value in whole.items() if name != "logits"})
    return output if (model.config.return_dict if wants_dict is None else wants_dict) else output.to_tuple()


def _can_fuse(model: Any) -> bool:
    head = model.lm_head
    return bool(
        _is_plain(head)
        and head.bias is None
        and product_type(head.weight) in HALVES
        and not (_is_subclassed(head.weight) or _has_hooks_on_every_module())
        and model.loss_function is ForCausalLMLoss
    )


class _Uncapped(View):
    final_logit_softcapping = None


class _Headless(View):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.config = _Uncapped(model.config)
        softcap = getattr(model.config, "final_logit_softcapping", None)
        self.loss_function = partial(_loss, model.lm_head.weight, softcap)

    def lm_head(self, hidden_states: Tensor) -> Tensor:
        return hidden_states


def _loss(
    weight: Tensor,
    softcap: float | None,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """It has the arguments of transformers' loss, and `logits` are the hidden states."""
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = shift_labels.to(logits.device).reshape(logits.shape[:-1])
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = linear_cross_entropy(
        logits, weight, target, ignore_index=ignore_index, reduction=reduction, softcap=softcap
    )
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch
