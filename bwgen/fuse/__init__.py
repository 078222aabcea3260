"""Checked mathematics to the passes that compute it."""

from __future__ import annotations

from functools import partial

from bwgen.fuse.chunks import in_chunks
from bwgen.fuse.cutting import Cutter
from bwgen.fuse.lets import with_stored_lets
from bwgen.fuse.passes import Pass, Passes
from bwgen.fuse.problems import problem_of, transposed_of
from bwgen.fuse.products import MOST_RECOMPUTED
from bwgen.fuse.questions import Questions
from bwgen.fuse.temporaries import Temporaries
from bwgen.isa.targets import SM_100A, Target
from bwgen.lang import Spec
from bwgen.signature import Call

__all__ = ["Pass", "Passes", "passes_of", "problem_of", "transposed_of"]


def passes_of(spec: Spec, call: Call, deterministic: bool = False, target: Target = SM_100A) -> Passes:
    """They are right for a call of any size, and the same object for each call that is cut alike."""
    cuts: list[tuple[tuple[bool, Target], Questions, Passes]] = spec.derived.setdefault(passes_of, [])
    for mode, questions, passes in cuts:
        if mode == (deterministic, target) and questions.hold_for(call):
            return passes
    spec.require_equations()
    questions = Questions(call)

    def cut(part: Spec) -> Passes:
        cutter = partial(Cutter, part, questions=questions, deterministic=deterministic, target=target)
        plain, temporaries = cutter(Temporaries(part.mathematics)).passes(), Temporaries(part.mathematics)
        if not (plain.passes[1:] and (equations := with_stored_lets(part.mathematics, temporaries))):
            return plain
        stored = cutter(temporaries).cut(equations)
        repeats = questions.ask(lambda call: sum(plain.work(call)) > MOST_RECOMPUTED * sum(stored.work(call)))
        return stored if repeats else plain

    passes = in_chunks(spec, questions, cut)
    cuts.append(((deterministic, target), questions, passes))
    return passes
