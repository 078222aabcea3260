"""A product such as `x[m, n / 64, k] * h[n % 64, k]`, which has a vector for each `n` until that is two."""

from __future__ import annotations

from bwgen.fuse.products import Products
from bwgen.fuse.questions import volume
from bwgen.fuse.reshaping import Reshaped, remainders, split
from bwgen.fuse.temporaries import Scope, own_scope
from bwgen.lang import limits
from bwgen.lang.products import MatrixProduct, product_of
from bwgen.lang.terms import Index, Reduce, positions_in

REASON = "One operand follows the blocks of an index, and the other the places in a block."
_LARGE = 1 << 26  # multiplications


def in_two(products: Products, total: Reduce, product: MatrixProduct, scope: Scope) -> Reshaped | None:
    """With an index of both sides split into one of each, if the product is large."""
    axes, shared = own_scope(total, scope), _shared(product)
    if len(axes) + 1 > limits.BATCH_INDICES.most + 2:
        return None
    sizes, batches = [*axes.values(), *product.summed.values()], {x: axes[x] for x in axes if x in shared}
    for remainder in (each for side in product.sides for each in remainders(side.value, batches)):
        parts = split(products.temporaries.graph, total, scope, remainder)
        if parts and (found := product_of(parts.total, products.tf32)) and len(_shared(found)) < len(shared):
            return parts if products.questions.ask(lambda call: volume(call, sizes) >= _LARGE) else None
    return None


def _shared(product: MatrixProduct) -> frozenset[Index]:
    return positions_in(product.sides[0].value) & positions_in(product.sides[1].value)
