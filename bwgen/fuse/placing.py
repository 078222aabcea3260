"""The equations that use a chain's results, over the axes of its attention pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import cast

from bwgen.fuse.attention import ATTENTION_BATCH_AXES, Attention, Computed, Kind
from bwgen.fuse.chains import Chains
from bwgen.fuse.masks import bounds_of, is_positive
from bwgen.fuse.problem import Axis, Coordinate, Expr, Read, Run, Store
from bwgen.fuse.recognition import Chain
from bwgen.fuse.weights import gains_of, scaled, with_joined_gains
from bwgen.lang.folding import folded
from bwgen.lang.terms import Equation, Graph, Group, Index, Reduce, affine, outermost_reductions

_MOST_TILES = 2  # outputs that pass through shared memory


def attention_of(chains: Chains, equations: Sequence[Equation]) -> Attention | None:
    """None unless one pass can compute them all. It has no name or tensors yet."""
    graph, found = Graph(), [_results_in(chains, equation) for equation in equations]
    if not all(found) or len({each[0] for each in found if each}) != 1:
        return None
    stores = []
    for equation, (chain, known, names) in zip(equations, filter(None, found), strict=True):
        axes = _axes(chain)
        own = {names[index]: axes[index] for index in names}
        groups = [x for x in equation.walk() if isinstance(x, Group)]
        is_laid_over = equation.indices == {names[index]: chain.scope[index] for index in names}
        is_stored = equation.is_plain and equation.tensor.format.bits >= 8 and not equation.tensor.blocked
        runs = {(Axis.M, chain.run.ends)} if chain.run else set()
        if not (is_laid_over and is_stored and {(own.get(x.index, Axis.K), x.ends) for x in groups} <= runs):
            return None
        target = graph.read(equation.tensor, *equation.subscripts, span=equation.span)
        placed = [on_axes(graph, root, own, known) for root in (target, equation.value)]
        stores.append(Store(cast(Read, placed[0]), placed[1]))
    if sum(Axis.N in store.target.axes for store in stores) > _MOST_TILES:
        return None
    return _attention(graph, chain, tuple(stores))


def _results_in(
    chains: Chains, equation: Equation
) -> tuple[Chain, dict[Expr, Kind], dict[Index, Index]] | None:
    """The one chain whose results are all its reductions, which is which, and its names for the indices."""
    patterns, known, owners = chains.temporaries.patterns, {}, set[Chain]()
    pairs: set[tuple[Index, Index]] = set()
    for total in outermost_reductions(equation.value):
        own = patterns.of(total)
        for tensor, (chain, kind) in chains.results.items():
            result = patterns.of(chains.temporaries.equations[tensor][0].value)
            sizes = [chain.scope[index] for index in result.indices]
            if result.pattern == own.pattern and sizes == [equation.indices[index] for index in own.indices]:
                known[total], owners = kind, owners | {chain}
                pairs |= {*zip(result.indices, own.indices, strict=True)}
                break
        else:
            return None
    if len(owners) != 1 or len(dict(pairs)) != len(pairs):
        return None
    chain, names = owners.pop(), dict(pairs)
    if others := [index for index in equation.indices if index not in names.values()]:
        names.setdefault(chain.column, others[0])
    return chain, cast(dict[Expr, Kind], known), names


def _axes(chain: Chain) -> dict[Index, Axis]:
    batches = (index for index in chain.scope if index not in (chain.query, chain.column))
    return {
        chain.query: Axis.M,
        chain.column: Axis.N,
        chain.key[0]: Axis.K,
        **dict(zip(batches, ATTENTION_BATCH_AXES, strict=False)),
    }


def on_axes(graph: Graph, root: Expr, axes: Mapping[Index, Axis], known: Mapping[Expr, Kind]) -> Expr:
    @cache
    def placed(expr: Expr) -> Expr:
        if expr in known:
            return graph.add(Computed(kind="f32", what=known[expr], span=expr.span))
        if isinstance(expr, Group):
            return graph.add(Run(kind="i32", axis=Axis.M, ends=expr.ends, span=expr.span))
        if not (form := affine(expr)):
            assert not isinstance(expr, Reduce)
            return graph.add(folded(expr.with_children(placed)))
        if form.index is None:
            return graph.number(form.plus, expr.span)
        axis, span = axes[form.index], expr.span
        return graph.add(
            Coordinate(kind="i32", axis=axis, times=form.times, plus=form.plus, over=form.over, span=span)
        )

    return placed(root)


def _attention(graph: Graph, chain: Chain, stores: tuple[Store, ...]) -> Attention:
    (key, keys), span = chain.key, chain.product.span
    axes = {**_axes(chain), chain.product.index: Axis.N}

    def placed(expr: Expr) -> Expr:
        return on_axes(graph, expr, axes, {chain.product: Kind.PRODUCT})

    first, end, conditions = bounds_of(graph, chain.mask, key, keys)
    score, gains = gains_of(chain.score, key) if chain.is_softmax else (chain.score, [])
    gain = scaled(graph, graph.number(1.0, span), gains) if gains else None
    q, k, v = (cast(Read, placed(read)) for read in (chain.q, chain.k, chain.v))
    return Attention(
        name="",
        tensors=(),
        sizes={axis: {**chain.scope, key: keys}[index] for index, axis in _axes(chain).items()},
        depth=chain.product.size,
        q=q,
        k=k,
        v=v,
        format=chain.format,
        is_softmax=chain.is_softmax,
        score=placed(with_joined_gains(graph, score, key)),
        gain=gain and placed(gain),
        is_gain_positive=all(is_positive(other) for _, other in gains),
        factor=chain.factor and placed(chain.factor),
        first=first and placed(first),
        end=end and placed(end),
        conditions=tuple(map(placed, conditions)),
        anywhere=chain.anywhere and placed(chain.anywhere),
        everywhere=chain.everywhere and placed(chain.everywhere),
        stores=stores,
        run=cast(Run, placed(chain.run)) if chain.run else None,
        sharing=chain.sharing and (axes[chain.sharing[0]], chain.sharing[1]),
        parts=axes[chain.parts] if chain.parts else None,
    )
