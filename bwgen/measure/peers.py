"""What a product is timed against: cuBLAS's products of the same sizes, with no scales and no epilogue.

A spec with no product is timed against a copy.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import torch

from bwgen.fuse.problem import Axis, Problem
from bwgen.isa.formats import BF16, E4M3, F16, F32, I8, Format
from bwgen.measure.card import Card
from bwgen.measure.tensors import bytes_of
from bwgen.measure.timing import Side, rotation
from bwgen.signature import Call


@dataclass(frozen=True)
class Sizes:
    batch: int
    m: int
    n: int  # of all the products together
    k: int

    @staticmethod
    def of(problem: Problem, call: Call) -> Sizes:
        """A batch axis of one operand is more of its rows. One that neither has shares out K, as runs do."""
        used = {axis for operand in (problem.a, *problem.b) for axis in operand.read.axes}
        size, batch = {axis: call.size(each) for axis, each in problem.sizes.items()}, 1
        for axis in problem.batch_axes:
            if side := problem.side_of(axis):
                size[side] *= size[axis]
            elif axis in used or not problem.bounds:
                batch *= size[axis]
        depth = sum(map(call.size, problem.depths)) * prod(size[axis] for axis in problem.outer_axes)
        return Sizes(batch, size[Axis.M], size[Axis.N] * len(problem.b), depth)

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def __str__(self) -> str:
        return " x ".join(map(str, (self.batch, self.m, self.n, self.k)[self.batch == 1 :]))


@dataclass(frozen=True)
class Peer:
    name: str  # its library, and then its types
    side: Side  # which has inputs of its own
    operations: int
    work: str

    @property
    def library(self) -> str:
        return " and ".join(dict.fromkeys(re.findall(r"cuBLAS|cuDNN", self.name))) or self.name


def in_turn(peers: Sequence[Peer]) -> Peer:
    return Peer(
        ", ".join(dict.fromkeys(each.name for each in peers)),
        _each([each.side for each in peers]),
        sum(each.operations for each in peers),
        "; ".join(each.work for each in peers),
    )


def bare_products(card: Card, products: Sequence[tuple[Problem, Sizes]]) -> Peer:
    types, sides = zip(*(_bare_product(card, *each) for each in products), strict=True)
    return _products(", ".join(dict.fromkeys(types)), sides, [sizes for _, sizes in products])


def products_in(card: Card, format: Format, products: Sequence[Sizes], remark: str) -> Peer:
    peer = _products(str(format), [_side(card, sizes, format) for sizes in products], products)
    return replace(peer, work=f"{peer.work}, {remark}")


def _products(types: str, sides: Sequence[Side], products: Sequence[Sizes]) -> Peer:
    work = f"the bare product{'s' * (len(products) > 1)}, {' and '.join(map(str, products))}"
    return Peer(f"cuBLAS {types}", _each(sides), sum(sizes.operations for sizes in products), work)


def _each(sides: Sequence[Side]) -> Side:
    def side(**_: object) -> None:
        for each in sides:
            each()

    return side


def copy_of(card: Card, moved: int) -> Peer:
    """It reads half of that many bytes and writes half."""

    def noise() -> dict[str, torch.Tensor]:
        return {"source": torch.randint(256, [-(-moved // 2)], dtype=torch.uint8, device=card.device)}

    sets = itertools.cycle(rotation(card, noise, bytes_of))
    return Peer("a copy", lambda **_: next(sets)["source"].clone(), 0, "of as many bytes")


def _bare_product(card: Card, problem: Problem, sizes: Sizes) -> tuple[str, Side]:
    """Its type, and a side with inputs of its own. It is in bf16 where torch has nothing nearer."""
    nearest = _nearest_type(problem)
    tf32 = nearest is F32 and problem.precision == "tf32"
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    try:
        return "tf32" if tf32 else str(nearest), _side(card, sizes, nearest)
    except (RuntimeError, ValueError):  # the 8-bit products take no batch, and only some sizes
        return str(BF16), _side(card, sizes, BF16)


def _nearest_type(problem: Problem) -> Format:
    widest = max((problem.a.read.tensor.format, problem.b[0].read.tensor.format), key=lambda f: f.bits)
    if widest.bits <= 8:
        return E4M3 if widest.is_float else I8
    return widest if widest in (F32, F16) else BF16


def _side(card: Card, sizes: Sizes, format: Format) -> Side:
    def operand(rows: int) -> torch.Tensor:
        normal = torch.randn(sizes.batch, rows, sizes.k, device=card.device).squeeze(0)
        values = normal if format.is_float else (32 * normal).clamp(-127, 127)
        return values.to(getattr(torch, format.dtype_name))

    sets = itertools.cycle(
        rotation(card, lambda: {"a": operand(sizes.m), "b": operand(sizes.n).mT}, bytes_of)
    )
    product = _product(format, torch.ones((), device=card.device))

    def side(**_: object) -> torch.Tensor:
        return product(*next(sets).values())

    side()
    return side


def _product(format: Format, one: torch.Tensor) -> Callable[..., torch.Tensor]:
    if format is E4M3:
        return lambda a, b: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)
    return lambda a, b: torch._int_mm(a, b) if format is I8 else a @ b
