"""An explanation as one HTML page, which has no script and fetches nothing."""

from __future__ import annotations

import os

from jinja2 import Environment, PackageLoader, StrictUndefined

from bwgen.explain.document import Explanation, Map, Table, sizes, spans
from bwgen.explain.graph import graph
from bwgen.explain.timeline import timeline
from bwgen.explain.trial import trial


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
    jinja.filters.update(spans=spans, sizes=sizes)
    jinja.tests.update(table=lambda block: isinstance(block, Table), map=lambda block: isinstance(block, Map))
    return jinja.get_template("explain.html.jinja").render(
        explanation=explanation,
        file=os.fsencode(os.path.basename(compiled.spec.source.name)).decode(errors="replace"),
        source=compiled.spec.source.text,
        graph=graph(compiled.plan),
        run=run,
        lanes=timeline(compiled, run.report) if run else [],
    )
