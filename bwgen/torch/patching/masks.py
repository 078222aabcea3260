"""transformers' masks as conditions, which let attention skip what a stored mask would make it read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing


class Mask(NamedTuple):
    """A query sees the keys that all of these allow."""

    is_causal: bool
    offset: Tensor | None = None  # the first query's place among the keys, unless the queries are the last
    window: int | None = None
    first: Tensor | None = None  # [batch, queries]: where each one's own sequence starts, in a packed row
    stored: Tensor | None = None  # broadcasts to the scores: bool, or added to them

    @property
    def ndim(self) -> int:
        """transformers takes whatever has two axes for a mask of padding."""
        return 4

    def written_out(self, query: Tensor, key: Tensor) -> Tensor:
        """As what is added to the scores."""
        queries, keys = query.shape[2], key.shape[2]
        i, j = torch.arange(queries, device=query.device)[:, None], torch.arange(keys, device=query.device)
        own = i + (keys - queries if self.offset is None else self.offset)
        sees = j <= own if self.is_causal else j >= 0
        sees = sees if self.window is None else sees & (j > own - self.window)
        sees = sees if self.first is None else sees & (j >= self.first[:, None, :, None])
        added = query.new_zeros(1, 1, queries, keys)
        if self.stored is not None and self.stored.dtype == torch.bool:
            sees = sees & self.stored
        elif self.stored is not None:
            added = added + self.stored
        return torch.where(sees, added, torch.finfo(query.dtype).min)


def mask_for(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    **options: Any,
) -> Mask:
    """What transformers' registry of masks calls, once for all the layers of a kind."""
    if isinstance(attention_mask, Mask):  # `generate` makes it ahead of a compiled model
        return attention_mask
    window, device = options.get("local_size"), options.get("device")
    is_plain = mask_function is masking_utils.causal_mask_function
    if not (is_plain or _is_narrowed_causal(mask_function, options)):
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        options["allow_is_causal_skip"] = False
        return Mask(False, stored=masking_utils.sdpa_mask(*sizes, mask_function, attention_mask, **options))
    offset = q_offset - kv_offset  # and so a copy, since a static cache counts on in place
    if not isinstance(offset, Tensor):
        offset = None if offset == kv_length - q_length else torch.full((), offset, device=device)
    first = None
    may_be_packed = not (is_plain or options.get("allow_is_causal_skip")) and q_length == kv_length > 1
    if may_be_packed and attention_mask is None:
        first = _starts(mask_function, batch_size, q_length, device)
    return Mask(True, offset, window, first, _unpadded(attention_mask, kv_length, kv_offset))


def _is_narrowed_causal(mask_function: Callable[..., Any], options: dict[str, Any]) -> bool:
    """By a window, by packing, or by both. A model's own overlay is evaluated under `vmap`."""
    config = options.get("config")
    return bool(
        mask_function.__name__ == "and_mask"
        and not options.get("use_vmap")
        and "allow_is_bidirectional_skip" not in options
        and getattr(config, "attention_chunk_size", None) is None
    )


def _starts(mask_function: Callable[..., Any], batch: int, length: int, device: Any) -> Tensor:
    """A sequence starts at each token that does not see the one before it."""
    b, i = torch.arange(batch, device=device)[:, None], torch.arange(length, device=device)[None]
    continues = mask_function(b, b.new_zeros(()), i, (i - 1).clamp(min=0)).expand(batch, length)
    return torch.where(continues, 0, i).cummax(1).values.int()


def _unpadded(padding: Tensor | None, keys: int, first_key: int) -> Tensor | None:
    """In eager mode it waits for the GPU, as transformers' own masks do, to learn whether any is padding."""
    if padding is None or (not is_tracing(padding) and padding.all()):
        return None
    padding = masking_utils.prepare_padding_mask(padding, keys, first_key)
    return padding[:, None, None, first_key : first_key + keys]
