"""The rules by which a spec is cut into passes.

1. Sums over a tile of two products go to attention's backward kernel (`backward`), and a product that feeds
   another goes with it to the forward one (`chains`). Each other product gets two stored operands
   (`operands`), and each scatter a form that kernels have.
2. An equation is a gemm if it can be. What stands in the way is stored: a reduction, and at last a product.
3. An equation with no product is rows, once the reductions that it would repeat are stored.
4. Each equation joins the first pass that can take it. A product that two passes would compute is stored.
5. For speed alone, an operand may be copied (`copies`), and a gemm's batches become its rows (`folding`).
6. If all that still repeats the work of a `let` that is read at several places, it is stored (`lets`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from bwgen.fuse.attention import Attention
from bwgen.fuse.backward.problem import Backward
from bwgen.fuse.backward.sweeps import Sweeps
from bwgen.fuse.chains import Chains
from bwgen.fuse.copies import Copies
from bwgen.fuse.diagonals import in_two
from bwgen.fuse.folding import folded
from bwgen.fuse.moved_rows import with_outer_row
from bwgen.fuse.operands import Operands
from bwgen.fuse.passes import Pass, Passes, part_of
from bwgen.fuse.placing import attention_of
from bwgen.fuse.products import Products, Use
from bwgen.fuse.questions import Questions
from bwgen.fuse.routing import choice_of
from bwgen.fuse.rows import Arranger, name_of
from bwgen.fuse.scatters import Scatters
from bwgen.fuse.slow_paths import SlowPaths
from bwgen.fuse.temporaries import Rule, Scope, Temporaries, inside, tensors_read
from bwgen.isa.formats import F32, I32
from bwgen.isa.targets import Target
from bwgen.lang import Spec
from bwgen.lang.nodes import Cast, Expr, Read
from bwgen.lang.products import product_of
from bwgen.lang.terms import (
    Equation,
    Reduce,
    affine,
    free_indices,
    is_within,
    kind_of,
    outermost_reductions,
    scaled,
)
from bwgen.signature import Tensor

_MOST_JOINED = {"gemm": 4, "attention": 8, "rows": 8}  # equations; a gemm's slices share its memory


class _MustStore(Exception):
    def __init__(self, use: Use, reason: str) -> None:
        self.kind, self.reason = use.kind, reason


@dataclass
class _Draft:
    equations: list[Equation]
    family: str


class Cutter:
    def __init__(
        self, spec: Spec, temporaries: Temporaries, questions: Questions, deterministic: bool, target: Target
    ) -> None:
        self.spec, self.mathematics, self.temporaries = spec, spec.mathematics, temporaries
        self.products = Products(spec.mathematics, temporaries, questions)
        self.graph, self.scatters = (
            temporaries.graph,
            Scatters(temporaries, questions, deterministic, self.products.tf32),
        )
        self.arranger = Arranger(temporaries, questions)
        self.slow = SlowPaths()
        self.copies = Copies(temporaries, questions, self.slow, target, self.products.tf32)
        self.chains = Chains(self.scatters, questions, self.slow, target)
        self.sweeps = Sweeps(self.scatters, questions)
        self._stored: dict[int, tuple[tuple[int, ...], str]] = {}  # by kind: the axes to widen, and why
        self._holders: set[Tensor] = set()  # of those

    def passes(self) -> Passes:
        if self._is_one_gemm():
            for use in self.products.uses(self.mathematics.equations):
                if product := product_of(use.total, self.products.tf32):
                    self.copies.note_slow(product, use.scope)
            whole = Pass(self.spec, None, self.mathematics.equations[0].tensor.name, "")
            return Passes((whole,), (), (*self.slow.texts,))
        return self.cut(self.mathematics.equations)

    def cut(self, written: Sequence[Equation]) -> Passes:
        """These equations in place of the spec's. They may read its temporaries."""
        self.products.start_cutting()
        equations = self._with_stored_operands(written)
        uses = self.products.uses(equations)
        while True:
            try:
                return self._finished(self._drafts(self._reached(equations, self._lowered)))
            except _MustStore as conflict:
                alike = [use for use in uses if use.kind == conflict.kind]
                self._stored[conflict.kind] = self.products.best_widening(alike), conflict.reason

    def _is_one_gemm(self) -> bool:
        equations, tf32 = self.mathematics.equations, self.products.tf32
        totals = (x for each in equations for x in outermost_reductions(each.value))
        nested = [x for total in totals for x in total.walk() if isinstance(x, Reduce)]
        found = (product_of(x, tf32) for x in nested if not outermost_reductions(x.body))
        sides = (side for x in nested if (product := product_of(x, tf32)) for side in product.sides)
        return (
            all(each.is_plain for each in equations)
            and all(x.function == "sum" for side in sides for x in outermost_reductions(side.value))
            and all(side.operand for product in found if product for side in product.sides)
            and all(tensor.role != "out" for tensor in tensors_read(equations))
            and self.products.fit(equations)
            and not any(map(self._wants_passes, self.products.uses(equations)))
            and not folded(self.products, equations)
        )

    def _wants_passes(self, use: Use) -> bool:
        """Whether it is faster with an operand sorted or copied, or its result stored in another shape."""
        if not (product := product_of(use.total, self.products.tf32)):
            return False
        return bool(
            choice_of(self.scatters.sorter, product, use.scope)
            or in_two(self.products, use.total, product, use.scope)
            or self.copies.wanted(product, use.scope)
        )

    def _reached(self, equations: list[Equation], lower: Callable[[Equation], Equation]) -> list[Equation]:
        """These, and the equations of the temporaries that they come to read, each lowered."""
        pending, lowered = list(equations), []
        written = {equation.tensor for equation in equations}
        for equation in pending:
            lowered.append(lower(equation))
            for tensor in tensors_read(lowered[-1:]):
                pending += [] if tensor in written else self.temporaries.equations.get(tensor, [])
                written.add(tensor)
        return lowered

    def _with_stored_operands(self, written: Sequence[Equation]) -> list[Equation]:
        equations, operands = (
            self.sweeps.rewritten([*written]),
            Operands(self.scatters, self.products, self.copies, self.chains.value),
        )
        writes = [
            self._after_reads(write)
            for tensor in dict.fromkeys(equation.tensor for equation in equations)
            for write in self.scatters.writes(tensor, [each for each in equations if each.tensor == tensor])
        ]
        self.chains.find(
            x for x in self._reached(writes, lambda equation: equation) if x not in self.sweeps.of
        )

        def rewritten(equation: Equation) -> Equation:
            return equation if self._is_attention(equation) else operands.rewritten(equation)

        return self._reached(writes, rewritten)

    def _is_attention(self, equation: Equation) -> bool:
        return equation.tensor in self.chains.results or equation in self.sweeps.of

    def _after_reads(self, equation: Equation) -> Equation:
        """What writes an `inout` reads none, so it can come last. The two join again where that is safe."""
        tensor = equation.tensor

        def stored(root: Expr) -> Expr:
            if not any(isinstance(x, Read) and x.tensor.role == "inout" for x in root.walk()):
                return root
            is_final = root is equation.value and not equation.adds and tensor.format.bits >= 8
            reason = f"`{tensor.name}` is read as it was before the call, so it is written only afterwards."
            format = tensor.format if is_final and root not in equation.subscripts else None
            return self.temporaries.store(
                root, equation.indices, f"{tensor.name}_new", reason, format, whole=True
            )

        return equation.with_roots(stored) if tensor.role == "inout" else equation

    def _lowered(self, equation: Equation) -> Equation:
        if self._is_attention(equation):
            return equation
        if equation.tensor not in self._holders:
            reading = self.temporaries.rewritten(equation, self._read_if_stored)
            equation = equation if equation.tensor in self._holders else reading  # it stored that already
        for trial in self._trials(equation):
            if not (uses := self.products.uses([trial])):
                settled = self.arranger.settled(trial)  # what it stores may have been all that barred a gemm
                return self._lowered(settled) if self.products.uses([settled]) else settled
            if trial.tensor in self._holders or self.products.fit([trial]):
                return trial
        use = min(reversed(uses), key=lambda use: len(use.scope))
        if use.kind in self._stored:
            return self._lowered(trial)
        raise _MustStore(
            use, "What uses it cannot be computed from its tiles alone, or would compute it again."
        )

    def _read_if_stored(self, expr: Expr, scope: Scope) -> Expr | None:
        if not (isinstance(expr, Reduce) and self.products.takes(expr, scope)):
            return None
        use = self.products.use(expr, scope)
        if use.kind not in self._stored:
            return expr
        numbers, reason = self._stored[use.kind]
        whole, places = self.products.widened(use, numbers)
        product, scope = product_of(whole.total, self.products.tf32), dict(whole.scope)
        formulas = [side.value for side in product.sides if not side.operand] if product else []
        for index in (x for x in places if any(x in free_indices(each) for each in formulas)):
            # Past its last row a weight such as `w - 8` is not 0.
            places[index], scope[index] = with_outer_row(self.graph, places[index], scope[index])
        whole = replace(whole, scope=scope)
        if not self.products.takes(whole.total, whole.scope):
            whole, places = use, {}
        axes = self.products.in_stored_order(whole)
        read = self.temporaries.store(whole.total, axes, "product", reason, whole=True, like=expr)
        self._holders.add(read.tensor)
        return self.graph.substitute(read, tuple(places.items()))

    def _trials(self, equation: Equation) -> Iterator[Equation]:
        """With more and more of its reductions stored, but none of its products."""
        takes, uses = self.products.takes, self.products.uses

        def rule(free: bool, holding: bool) -> Rule:
            def stored(expr: Expr, scope: Scope) -> Expr | None:
                if not isinstance(expr, Reduce) or (expr is equation.value and holds(expr, scope)):
                    return expr if takes(expr, scope) else None
                if takes(expr, scope):
                    return expr
                if not (holding if holds(expr, scope) else free):
                    return None
                reason = (
                    "A reduction is known only when all its terms are, which no one tile of a product has."
                )
                return self.temporaries.store(expr, scope, name_of(expr), reason)

            return stored

        def holds(total: Reduce, scope: Scope) -> bool:
            return bool(
                uses([replace(equation, indices=inside(scope, total), value=total.body, subscripts=())])
            )

        yield equation
        for free, holding in ((True, False), (False, True), (True, True)):
            if (trial := self.temporaries.rewritten(equation, rule(free, holding))).roots != equation.roots:
                yield trial
        searched = self.temporaries.rewritten(
            trial, lambda x, scope: x if takes(x, scope) else self.arranger.without_groups(x, scope)
        )
        if searched.roots != trial.roots:
            yield self.temporaries.rewritten(searched, rule(True, False))

    def _drafts(self, equations: list[Equation]) -> list[_Draft]:
        drafts: list[_Draft] = []
        places: dict[Equation, int] = {}
        reads = {equation: tensors_read([equation]) for equation in equations}
        for equation in self._ordered(equations, reads):
            if sweep := self.sweeps.of.get(equation):
                if equation not in places:
                    places |= dict.fromkeys(sweep.equations, len(drafts))
                    drafts.append(_Draft(sweep.equations, "backward"))
                continue
            earliest = 0
            for other, place in places.items():
                if other.tensor == equation.tensor:
                    earliest = max(earliest, place + 1)
                elif other.tensor in reads[equation] or equation.tensor in reads[other]:
                    earliest = max(earliest, place)
            family = "gemm" if self.products.uses([equation]) else "rows"
            family = "attention" if equation.tensor in self.chains.results else family
            order = sorted(
                range(earliest, len(drafts)), key=lambda n: not _loads(drafts[n], equation, family)
            )
            joins = (n for n in order if self._join(drafts[n], equation, family))
            places[equation] = next(joins, len(drafts))
            if places[equation] == len(drafts):
                self._check_repeats(drafts, equation)
                drafts.append(_Draft([equation], family))
        return drafts

    def _ordered(self, equations: list[Equation], reads: dict[Equation, list[Tensor]]) -> Iterator[Equation]:
        """What a product may need goes first, and what could join a product's pass goes last."""

        def precedes(first: Equation, second: Equation) -> bool:
            if first.tensor == second.tensor:
                return equations.index(first) < equations.index(second)
            return (first.tensor.role == "out" and first.tensor in reads[second]) or (
                second.tensor.role == "inout" and second.tensor in reads[first]
            )

        before = {each: {other for other in equations if precedes(other, each)} for each in equations}
        for each, sweep in self.sweeps.of.items():  # all that any of its equations needs comes first
            before[each] = set().union(*(before[other] for other in sweep.equations))
        needed = {other for earlier in before.values() for other in earlier}
        ranks = {each: 1 if self.products.uses([each]) else 0 if each in needed else 2 for each in equations}
        while before:
            equation = min(
                (each for each in before if before[each].isdisjoint(before)), key=ranks.__getitem__
            )
            del before[equation]
            yield equation

    def _join(self, draft: _Draft, equation: Equation, family: str) -> bool:
        if draft.family == "backward":
            return False
        if family not in ("rows", draft.family):
            return False
        forwarded = self._forwarded(equation, draft)
        together = [*draft.equations, forwarded]
        if self._stores(together) > _MOST_JOINED[draft.family]:
            return False
        read = tensors_read(together)
        if any(each.tensor in read and (each.tensor.role == "out" or not each.is_plain) for each in together):
            return False
        is_related = not {*tensors_read([forwarded])}.isdisjoint(tensors_read(draft.equations))
        if (is_related or draft.family == "rows") and self._fit(draft.family, together):
            draft.equations = together
        return draft.equations is together

    def _stores(self, equations: list[Equation]) -> int:
        """How many there will be: an `inout` that joins its new value takes that temporary's place."""
        of = self.temporaries.patterns.of
        final = {of(each.value).pattern for each in equations if each.tensor.role == "inout"}
        staged = (each for each in equations if each.tensor in self.temporaries.equations)
        return len(equations) - sum(of(each.value).pattern in final for each in staged)

    def _fit(self, family: str, equations: list[Equation]) -> bool:
        if family == "gemm":
            return self.products.fit(equations)
        if family == "backward":
            return False  # it is never cut down
        if family == "rows":
            return self.arranger.arranged(equations) is not None
        is_apart = {each.tensor for each in equations}.isdisjoint(tensors_read(equations))
        return is_apart and attention_of(self.chains, equations) is not None

    def _forwarded(self, equation: Equation, draft: _Draft) -> Equation:
        """With the values that the pass stores in place of reads of them, where those are surely in range."""
        definitions = {
            each.tensor: each for each in draft.equations if each.is_plain and each.tensor.role == "out"
        }

        for total in (node for node in equation.walk() if isinstance(node, Reduce)):
            for read in (node for node in total.walk() if isinstance(node, Read)):
                if total.index in free_indices(read) and free_indices(total) - free_indices(read):
                    definitions.pop(read.tensor, None)  # each of the sums would compute all of it again

        def value(read: Expr, scope: Scope) -> Expr | None:
            if not (isinstance(read, Read) and (definition := definitions.get(read.tensor))):
                return None
            for subscript, axis in zip(read.indices, read.tensor.shape, strict=True):
                form = affine(subscript)
                if not (form and form.index and (form.times, form.plus) == (1, 0)):
                    return None
                if not is_within(scaled(scope[form.index], 1, form.over), axis):
                    return None
            stored = self.graph.substitute(
                definition.value, tuple(zip(definition.indices, read.indices, strict=True))
            )
            format = read.tensor.format
            if format in (F32, I32) or format.is_float:
                stored = self.graph.convert(stored, kind_of(format))
            return (
                stored
                if format in (F32, I32)
                else Cast(kind=read.kind, format=format, operand=stored, span=read.span)
            )

        equation = self.temporaries.rewritten(equation, value)
        last = equation.value
        is_twice = (
            isinstance(last, Cast) and last.format is equation.tensor.format and last.operand.kind != "bool"
        )
        return replace(equation, value=last.children[0]) if is_twice and not equation.adds else equation

    def _check_repeats(self, drafts: list[_Draft], equation: Equation) -> None:
        own = [] if equation.tensor in self.chains.results else self.products.uses([equation])
        for use in (use for use in own if use.kind not in self._stored):
            earlier = [
                each
                for draft in drafts
                if draft.family == "gemm"
                for each in self.products.uses(draft.equations)
                if each.kind == use.kind
            ]
            if earlier and self.products.is_wasteful(
                [use.sizes, earlier[0].sizes], self._distinct(use, earlier[0])
            ):
                raise _MustStore(use, "Several passes use it, and it is multiplied only once.")

    def _distinct(self, first: Use, second: Use) -> list[Use]:
        return [first, second] if self.products.differing([first, second]) else [first]

    def _finished(self, drafts: list[_Draft]) -> Passes:
        passes: list[Pass] = []
        read: set[Tensor] = set()
        for draft in reversed(drafts):
            live = [
                x for x in draft.equations if x.tensor in read or x.tensor not in self.temporaries.equations
            ]
            if live and not self._fit(draft.family, live):
                live = draft.equations
            draft.equations = live
            read |= {*tensors_read(live)}
        drafts = [draft for draft in drafts if draft.equations]
        for number, draft in enumerate(drafts):
            passes.append(self._pass(draft, drafts[:number], [each.name for each in passes], len(drafts) > 1))
        written = dict.fromkeys(each.tensor for draft in drafts for each in draft.equations)
        temporaries = tuple(each for each in written if each in self.temporaries.equations)
        return Passes(tuple(passes), temporaries, (*self.slow.texts,))

    def _pass(self, draft: _Draft, earlier: list[_Draft], taken: list[str], is_one_of_many: bool) -> Pass:
        stem = draft.equations[0].tensor.name
        name = next(n for n in (stem, *(f"{stem}_{i + 2}" for i in range(len(taken)))) if n not in taken)
        if draft.family == "gemm":
            draft.equations = folded(self.products, draft.equations) or draft.equations
        rows = self.arranger.arranged(draft.equations) if draft.family == "rows" else None
        attention: Attention | Backward | None = None
        if sweep := self.sweeps.of.get(draft.equations[0]):
            attention = sweep.problem()
        elif draft.family == "attention":
            attention = attention_of(self.chains, draft.equations)
        scattered = {each.tensor for each in draft.equations if not each.is_plain}
        part = part_of(self.mathematics, rows.equations if rows else draft.equations, scattered)
        title = f"{self.spec.name}_{name}" if is_one_of_many else self.spec.name
        spec = self.spec.part(replace(part, name=title, masked=frozenset(self.products.masked)))
        rows = rows and replace(rows, name=title, tensors=part.tensors, equations=part.equations)
        return Pass(
            spec,
            rows,
            name,
            self._reason(draft, earlier) * is_one_of_many,
            attention and replace(attention, name=title, tensors=part.tensors),
        )

    def _reason(self, draft: _Draft, earlier: list[_Draft]) -> str:
        written = [each.tensor for each in draft.equations]
        before = [each.tensor for other in earlier for each in other.equations]
        if again := [tensor for tensor in written if tensor in before]:
            return f"It writes `{again[0].name}` at computed places, after an earlier pass has."
        if stored := [tensor for tensor in written if tensor in self.temporaries.reasons]:
            return f"It stores `{stored[0].name}`. {self.temporaries.reasons[stored[0]]}"
        if needs := [tensor for tensor in tensors_read(draft.equations) if tensor in before]:
            return f"It needs `{needs[-1].name}`, from an earlier pass."
        return "It needs nothing from another pass, and can share a kernel with none."


def _loads(draft: _Draft, equation: Equation, family: str) -> bool:
    """Whether a gemm loads what the equation sums, and so adds it up for less than an epilogue would."""
    total = equation.value
    is_bare = family == "rows" and isinstance(total, Reduce) and isinstance(total.body, Read)
    return is_bare and draft.family == "gemm" and tensors_read([equation])[0] in tensors_read(draft.equations)
