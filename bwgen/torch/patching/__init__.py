"""`patch`, which puts bwgen's kernels into a model of transformers."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypeVar

import torch

from bwgen.errors import ArgumentError
from bwgen.serving import compile_in_background

M = TypeVar("M", bound=torch.nn.Module)

# Their code has been read: a class of the same name in another family may compute something else.
FAMILIES = (
    *("llama", "mistral", "ministral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe"),
    *("gemma", "gemma2", "gemma3", "gpt_oss"),
)
_STOCK = re.compile(
    rf"transformers\.models\.({'|'.join(FAMILIES)})\.modeling_\1:"
    r"\w+?(Model|Attention|RMSNorm|MLP|Experts|ForCausalLM)\.forward"
)
_log = logging.getLogger("bwgen")


def patch(model: M, *, loss: bool = True, background: bool = True) -> M:
    """Changes, in place, what each module that it recognises computes with. It adds and renames nothing.

    With `loss`, a model in training that is given `labels` stores no logits, and returns None for them.
    `background` turns `bwgen.compile_in_background` on.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"`patch` takes a model, not a {type(model).__name__}", code="argument-type")
    found = [(module, *match.groups()) for module in model.modules() if (match := _recognised(module))]
    if not found:
        _log.warning(
            "bwgen: `patch` recognises nothing in this %s, and leaves it alone", type(model).__name__
        )
        return model
    from bwgen.torch.patching import attention, layers  # which import transformers

    if background:
        compile_in_background()
    changed: Counter[str] = Counter()
    for module, family, part in found:
        if part == "Model":
            is_changed = attention.select(module)
        else:
            forward = layers.forward_for(family, part) if loss or part != "ForCausalLM" else None
            is_changed = forward is not None and _install(module, forward)
        if is_changed:
            changed[f"{type(module).__name__}'s {layers.JOBS[part]}"] += 1
    summary = ", ".join(f"{name} ({count})" for name, count in changed.items())
    _log.info("bwgen: `patch` changed %s", summary or "nothing more")
    return model


def _recognised(module: torch.nn.Module) -> re.Match[str] | None:
    """By its `forward`, since FSDP gives a module another class, and a subclass may compute anything."""
    forward = type(module).forward
    return _STOCK.fullmatch(f"{getattr(forward, '__module__', '')}:{getattr(forward, '__qualname__', '')}")


def _install(module: torch.nn.Module, forward: Callable[..., Any]) -> bool:
    """Unless the module has a `forward` of its own. Accelerate's hooks keep the one that they call aside."""
    name = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    stock: Any = getattr(module, name, None)
    if getattr(stock, "__func__", None) is not type(module).forward:
        return False
    setattr(module, name, update_wrapper(partial(forward, module), stock))  # `generate` reads its signature
    return True
