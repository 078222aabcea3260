"""An explanation as one HTML page, which has no script and fetches nothing."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from bwgen.explain.document import Explanation, Listing, Map, Picture, Table, sizes, spans
from bwgen.explain.graph import Graph, graph
from bwgen.explain.pipelines import rings_of
from bwgen.explain.timeline import Lane, timeline
from bwgen.explain.trial import Trial, trial
from bwgen.handwritten import Handwritten
from bwgen.lang import Spec
from bwgen.tile import Program

_TINTS = 6  # in the style sheet


@dataclass(frozen=True)
class _Figures:
    graph: Graph
    run: Trial | None
    lanes: list[Lane]


def page(explanation: Explanation, seed: int = 0) -> str:
    """Runs each kernel but those of rows in the simulator, whose order of events the seed chooses."""
    compiled, kernels = explanation.compiled, explanation.passes or [explanation]
    jinja = Environment(
        loader=PackageLoader("bwgen.templates", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters.update(
        spans=spans, sizes=sizes, tint=_tints([each.built.program for each in compiled.passes])
    )
    jinja.tests.update(table=_is(Table), map=_is(Map), listing=_is(Listing), picture=_is(Picture))
    return jinja.get_template("explain.html.jinja").render(
        explanation=explanation,
        sources=_sources(compiled.spec),
        kernels=[(each, _figures(each, seed)) for each in kernels],
    )


def _figures(explanation: Explanation, seed: int) -> _Figures | None:
    compiled = explanation.compiled
    if compiled.family == "rows":
        return None
    run = trial(compiled, explanation.dims, seed)
    return _Figures(graph(compiled.built), run, timeline(compiled, run.report) if run else [])


def _is(kind: type) -> Callable[[object], bool]:
    return lambda block: isinstance(block, kind)


def _sources(spec: Spec) -> list[tuple[str, str]]:
    """Each file's name, and the kernel's text in it."""
    found = [(spec.source.name, spec.source.text)]
    if isinstance(spec, Handwritten):
        with suppress(OSError, TypeError):  # code that was typed in has no file
            function = spec.definition.function
            python = inspect.getfile(function), inspect.getsource(function)
            found = [python] if spec.source.text in python[1] else [*found, python]
    return [(os.fsencode(os.path.basename(name)).decode(errors="replace"), text) for name, text in found]


def _tints(programs: list[Program]) -> Callable[[str], str]:
    """A pipeline has one colour in every figure, with its barriers. Any other name takes the next."""
    rings = [ring for program in programs for ring in rings_of(program)]
    owners = {region.name: ring.name for ring in rings for region in ring.regions.values()}
    numbers = {name: number for number, name in enumerate(dict.fromkeys(ring.name for ring in rings))}
    return lambda name: name and str(numbers.setdefault(owners.get(name, name), len(numbers)) % _TINTS)
