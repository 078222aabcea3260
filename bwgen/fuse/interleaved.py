"""A product that takes every other element of an operand's lines, as each half of a gate may."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from bwgen.fuse.products import Products
from bwgen.fuse.questions import volume
from bwgen.fuse.temporaries import Scope, own_scope
from bwgen.lang.nodes import Expr, Read
from bwgen.lang.terms import Reduce, affine
from bwgen.signature import Call, Size

_REASON = "Its weights are interleaved, and their product is smaller than a copy of them would be."
_STORED_BITS = 2 * 32  # for each element that is used


def of_both_halves(products: Products, total: Reduce, scope: Scope, copied: Sequence[Read]) -> Expr | None:
    """A read of the product with all of such an operand, if that is to be `copied` otherwise."""
    temporaries, sizes = products.temporaries, [*own_scope(total, scope).values()]
    for read in (read for read in copied if read.tensor not in temporaries.equations):
        use = products.use(total, scope)
        for axis, subscript in enumerate(read.indices):
            form = affine(subscript)
            is_half = (
                form and (form.times, form.over) == (2, 1) and form.plus in (0, 1) and subscript in use.rows
            )
            if is_half and products.questions.ask(partial(_pays, read, axis, sizes)):
                whole, places = products.widened(use, [[*use.rows].index(subscript)])
                stored = temporaries.store(whole.total, whole.scope, "product", _REASON, whole=True)
                return temporaries.graph.substitute(stored, tuple(places.items()))
    return None


def _pays(read: Read, axis: int, result: list[Size], call: Call) -> bool:
    tensor = read.tensor
    is_smaller = volume(call, result) * _STORED_BITS < volume(call, tensor.shape) * tensor.format.bits
    return is_smaller and call.layout(tensor).axis == axis
