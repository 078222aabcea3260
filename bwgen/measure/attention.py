"""What attention is timed against: cuDNN's, through torch."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bwgen.fuse.attention import Attention, Computed
from bwgen.fuse.backward.problem import Backward
from bwgen.fuse.problem import Apply, Axis, Read
from bwgen.isa.formats import BF16, F16, Format
from bwgen.masks import Mask
from bwgen.measure.card import Card
from bwgen.measure.peers import Peer, Sizes, products_in
from bwgen.measure.tensors import bytes_of
from bwgen.measure.timing import Inputs, Side, rotation

BACKEND = SDPBackend.CUDNN_ATTENTION
_MOST_PAIRS = 1 << 23  # of a query and a key, that are looked at to count the work
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and fall in step with no mask


def cudnn_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False) -> torch.Tensor:
    """Of [batch, heads, length, size]. It raises where cuDNN has no kernel, and never runs another's."""
    with sdpa_kernel(BACKEND):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )


@dataclass(frozen=True)
class Heads:
    """An attention pass, as nearly as cuDNN can state it."""

    batch: int
    heads: int
    groups: int  # heads of keys and values
    queries: int
    keys: int
    depth: int
    width: int
    seen: float  # keys, by the average query
    format: Format
    is_causal: bool
    is_masked: bool
    is_backward: bool
    products: tuple[int, ...]  # the multiplications of one pair, in each
    left_out: tuple[str, ...] | None  # None where there is no softmax

    @staticmethod
    def of(mask: Mask) -> Heads:
        problem = mask.problem
        batches = {axis: mask.size(axis) for axis in problem.batch_axes if axis is not problem.parts}
        read = (
            problem.k if isinstance(problem, Attention) else problem.products[0][not mask.is_transposed].read
        )
        distinct = {axis: _distinct(mask, read, axis) for axis in batches}
        axis = max(reversed(batches), key=lambda each: batches[each] / distinct[each], default=Axis.BATCH0)
        heads, (rows, sees) = batches.pop(axis, 1), _sample(mask)
        ahead = np.arange(sees.shape[1]) - rows[:, None]
        queries, keys = (mask.size(each) for each in (Axis.M, Axis.K)[:: -1 if mask.is_transposed else 1])
        products = tuple(map(mask.extent, problem.depths))
        values = problem.v if isinstance(problem, Attention) else problem.operands[0].read
        return Heads(
            *(prod(batches.values()), heads, distinct.get(axis, 1)),
            *(queries, keys, products[0], products[1]),
            seen=float(sees.mean()) * keys,
            format=F16 if values.tensor.format is F16 else BF16,
            is_causal=bool((sees == (ahead >= 0 if mask.is_transposed else ahead <= 0)).all()),
            is_masked=not sees.all(),
            is_backward=isinstance(problem, Backward),
            products=products,
            left_out=_left_out(mask),
        )

    @property
    def operations(self) -> int:
        """Of the pairs that the mask leaves."""
        return round(2 * self.batch * self.heads * self.queries * self.seen * sum(self.products))

    def peer(self, card: Card) -> Peer:
        """For a mask that cuDNN cannot state, it has none, and as many keys as the average query sees."""
        keys = max(round(self.seen), 1)
        if self.left_out is None:
            return self._products(card, keys, "with no formula between them")
        keys = self.keys if self.is_causal else keys
        try:
            side = self._side(card, keys)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return self._products(card, max(round(self.seen), 1), "since cuDNN has no kernel for these heads")
        return Peer(f"cuDNN {self.format}", side, self.operations, self._text(keys))

    def _text(self, keys: int) -> str:
        shared = f" on {self.groups} of keys" * (self.groups < self.heads)
        mask = ", causal" if self.is_causal else " (the mean that the spec's mask leaves)" * self.is_masked
        work = "the backward pass" if self.is_backward else "attention"
        sizes = f"{self.depth}" + f" and {self.width}" * (self.width != self.depth)
        return (
            f"{work} of {self.batch} x {self.heads} heads{shared}, of size {sizes}: "
            f"{self.queries} {'query' if self.queries == 1 else 'queries'} by {keys} keys{mask}"
        ) + "".join(f", with no {name}" for name in self.left_out or ())

    def _side(self, card: Card, keys: int) -> Side:
        shapes = {
            "q": (self.heads, self.queries, self.depth),
            "k": (self.groups, keys, self.depth),
            "v": (self.groups, keys, self.width),
        }
        type = getattr(torch, self.format.dtype_name)

        def normal() -> dict[str, torch.Tensor]:
            return {
                x: torch.randn(self.batch, *at, dtype=type, device=card.device) for x, at in shapes.items()
            }

        attend = partial(cudnn_attention, causal=self.is_causal)
        side = (_backward if self.is_backward else _forward)(attend, rotation(card, normal, bytes_of))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # before it raises, torch says why each other kernel is off
            side()
        return side

    def _products(self, card: Card, keys: int, remark: str) -> Peer:
        batch, rows = self.batch * self.groups, self.queries * self.heads // self.groups
        first, *others = self.products
        sizes = [Sizes(batch, rows, keys, first), *(Sizes(batch, rows, width, keys) for width in others)]
        return products_in(card, self.format, sizes, remark)


def as_cudnn_has_them(passes: Sequence[Heads]) -> list[Heads]:
    """Where several passes make the gradients, cuDNN has one. That with the most work stands for them."""
    backward = sorted((each for each in passes if each.is_backward), key=lambda each: each.operations)
    return [each for each in passes if not each.is_backward] + backward[-1:]


def _forward(attend: Callable[..., torch.Tensor], sets: Sequence[Inputs]) -> Side:
    turns = itertools.cycle(sets)
    return lambda **_: attend(**next(turns))


def _backward(attend: Callable[..., torch.Tensor], sets: Sequence[Inputs]) -> Side:
    """torch runs a backward pass on its forward pass's stream, so each stream's first call makes that."""

    @cache
    def turns(stream: object) -> Iterator[tuple[Any, ...]]:
        leaves = [[x.detach().requires_grad_() for x in inputs.values()] for inputs in sets]
        return itertools.cycle([(o := attend(*own), own, torch.randn_like(o)) for own in leaves])

    def side(**_: object) -> object:
        stream = torch.cuda.current_stream().cuda_stream if sets[0]["q"].is_cuda else None
        return torch.autograd.grad(*next(turns(stream)), retain_graph=True)

    return side


def _distinct(mask: Mask, keys: Read, axis: Axis) -> int:
    """How many different keys lie along a batch axis."""
    own = [index for index in keys.indices if axis in index.axes]
    if any(index.axes != {axis} or any(isinstance(x, Read) for x in index.walk()) for index in own):
        return mask.size(axis)
    return max((len(np.unique(mask.value(x, {axis: np.arange(mask.size(axis))}))) for x in own), default=1)


def _left_out(mask: Mask) -> tuple[str, ...] | None:
    """What else the pass does that cuDNN's does not."""
    problem = mask.problem
    if isinstance(problem, Backward):
        terms = (x for each in problem.sums for x in each.weights.walk())
        return () if any(isinstance(x, Apply) and x.function == "exp" for x in terms) else None
    extras = {
        "formula on the scores": problem.factor or not isinstance(problem.score, Computed),
        "condition on the scores": len(mask.conditions) < len(problem.conditions),
        "pages": any(isinstance(x, Read) for index in problem.k.indices for x in index.walk()),
    }
    return tuple(name for name, present in extras.items() if present) if problem.is_softmax else None


def _sample(mask: Mask) -> tuple[np.ndarray, np.ndarray]:
    """Rows from all over the batches, and which keys each sees. It is all of them if they are few."""
    parts = mask.problem.parts
    axes = [*(axis for axis in mask.axes if axis is not parts), Axis.M]
    shape, count = [mask.size(axis) for axis in axes], mask.size(parts) if parts else 1
    total, most = prod(shape), max(_MOST_PAIRS // (count * mask.size(Axis.K)), 64)
    chosen = np.arange(total) if total <= most else (np.arange(most) * _GOLDEN % 1 * total).astype(int)
    places = {axis: at[None] for axis, at in zip(axes, np.unravel_index(chosen, shape), strict=True)}
    sees = mask.sees(places | ({parts: np.arange(count)[:, None]} if parts else {}))
    return places[Axis.M][0], np.asarray(sees.any(0))
