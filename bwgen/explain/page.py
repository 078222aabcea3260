"""An explanation as one HTML page, which has no script and fetches nothing."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from contextlib import suppress

from jinja2 import Environment, PackageLoader, StrictUndefined

from bwgen.explain.document import Explanation, Map, Table, sizes, spans
from bwgen.explain.graph import graph
from bwgen.explain.pipelines import rings_of
from bwgen.explain.timeline import timeline
from bwgen.explain.trial import trial
from bwgen.handwritten import Handwritten
from bwgen.lang import Spec
from bwgen.tile import Program

_TINTS = 6  # in the style sheet


def page(explanation: Explanation, seed: int = 0) -> str:
    """Runs the kernel in the simulator, whose order of events the seed chooses."""
    compiled = explanation.compiled
    run = trial(compiled, explanation.dims, seed)
    jinja = Environment(
        loader=PackageLoader("bwgen.templates", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters.update(spans=spans, sizes=sizes, tint=_tints(compiled.built.program))
    jinja.tests.update(table=lambda block: isinstance(block, Table), map=lambda block: isinstance(block, Map))
    return jinja.get_template("explain.html.jinja").render(
        explanation=explanation,
        sources=_sources(compiled.spec),
        graph=graph(compiled.built),
        run=run,
        lanes=timeline(compiled, run.report) if run else [],
    )


def _sources(spec: Spec) -> list[tuple[str, str]]:
    """Each file's name, and the kernel's text in it."""
    found = [(spec.source.name, spec.source.text)]
    if isinstance(spec, Handwritten):
        with suppress(OSError, TypeError):  # code that was typed in has no file
            function = spec.definition.function
            python = inspect.getfile(function), inspect.getsource(function)
            found = [python] if spec.source.text in python[1] else [*found, python]
    return [(os.fsencode(os.path.basename(name)).decode(errors="replace"), text) for name, text in found]


def _tints(program: Program) -> Callable[[str], str]:
    """A pipeline has one colour in every figure, with its barriers. Any other name takes the next."""
    rings = rings_of(program)
    owners = {region.name: ring.name for ring in rings for region in ring.regions.values()}
    numbers = {ring.name: number for number, ring in enumerate(rings)}
    return lambda name: name and str(numbers.setdefault(owners.get(name, name), len(numbers)) % _TINTS)
