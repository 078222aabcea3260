"""A kernel that is written on the tile layer, dressed as a spec for all that compiles and launches one."""

from __future__ import annotations

import os
import runpy
from collections.abc import Mapping
from typing import Any

from bwgen import tile
from bwgen.diagnostics import listed, suggest
from bwgen.errors import ScheduleError, Source, Span, SpecError
from bwgen.isa.targets import Target
from bwgen.lang import Spec, load, load_interface
from bwgen.signature import Call

KernelSource = str | os.PathLike[str] | Spec | tile.Definition


class Handwritten(Spec):
    """Its interface, and the function that takes the place of the compiler."""

    def __init__(self, definition: tile.Definition) -> None:
        vars(self).update(vars(_interface(definition)))
        self.definition = definition
        self._built: list[tile.Built] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Handwritten, (self.definition,)

    @property
    def files(self) -> tuple[str, ...]:
        return (*super().files, self.definition.origin.code.co_filename)

    def built_for(self, target: Target, call: Call) -> tile.Built:
        """Its function runs again only for a call that would answer one of its questions otherwise."""
        for built in self._built:
            if built.program.target is target and built.program.arguments.hold_for(call):
                return built
        self._built.append(self.definition.build(self, target, call))
        return self._built[-1]

    def refuse(self, schedule: Mapping[str, object] | None, target: Target) -> None:
        if schedule or self.settings(target.name):
            message = f"`{self.name}` is written on the tile layer, so it has no schedule"
            raise ScheduleError(message, code="no-schedule", fix="change its Python instead")


def _interface(definition: tile.Definition) -> Spec:
    """Text that stands in a Python file keeps its place there, for messages to point at."""
    text, python = definition.interface, definition.origin.label().span
    start = python.source.text.find(text, python.start) if isinstance(text, str) and "{" in text else -1
    if start < 0:
        return load_interface(text)
    place = Span(python.source, start, start)
    padded = "\n" * (place.line - 1) + " " * (place.column - 1) + str(text)
    return Spec(Source(python.source.name, padded), needs_equations=False)


def load_kernel(source: KernelSource) -> Spec:
    return Handwritten(source) if isinstance(source, tile.Definition) else load(source)


def load_python(path: str, name: str = "") -> Handwritten:
    """Runs a file, and takes the kernel of that name, or its only one."""
    if not os.path.isfile(path):
        raise SpecError(f"there is no file `{path}`", code="unreadable")
    found = {key: value for key, value in runpy.run_path(path).items() if isinstance(value, tile.Definition)}
    if name in found or (not name and len(found) == 1):
        return Handwritten(found[name] if name else next(iter(found.values())))
    if not found:
        raise SpecError(f"`{path}` has no kernel", code="unreadable", fix="mark one with `@tile.kernel`")
    message = f"`{path}` has no kernel `{name}`" if name else f"`{path}` has several kernels"
    fix = suggest(name, found) if name else f"name one, as in {listed(f'{path}:{each}' for each in found)}"
    raise SpecError(message, code="unreadable", fix=fix)
