"""The .bwk language: text to checked mathematics, and that to the Problem which a kernel solves."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property
from numbers import Integral

from bwgen.diagnostics import suggest
from bwgen.errors import ArgumentError, Source, SpecError
from bwgen.spec import analysis, limits
from bwgen.spec.check import check
from bwgen.spec.problem import Problem, Setting
from bwgen.spec.settings import parse_setting, read_schedules
from bwgen.spec.syntax import parse

__all__ = ["Spec", "load", "parse_setting"]


class Spec:
    """A checked spec."""

    def __init__(self, source: Source) -> None:
        kernel = parse(source)
        self.source = source
        self.mathematics = check(kernel)
        self.name = self.mathematics.name
        self.dims = self.mathematics.dims
        self.tensors = self.mathematics.tensors
        self._schedules = read_schedules([item for item in kernel.parts if item.rule == "schedule"])

    def __repr__(self) -> str:
        return f"<Spec {self.name}>"

    def settings(self, target_name: str) -> tuple[Setting, ...]:
        """The keys for every target, then those for this one. A later key overrides an earlier."""
        return self._schedules.get(None, ()) + self._schedules.get(target_name, ())

    def with_dims(self, dims: Mapping[str, object] | None) -> dict[str, int]:
        """The example sizes, with these in their place."""
        sizes = dict(self.dims)
        if not isinstance(dims, Mapping | None):
            raise ArgumentError(
                f"`dims` must be a dict, not {dims!r}", code="bad-size", fix='write `{"M": 512}`'
            )
        for name, size in (dims or {}).items():
            if name not in sizes:
                fix = suggest(str(name), sizes)
                raise ArgumentError(f"`{self.name}` has no dim `{name}`", code="unknown-name", fix=fix)
            if (
                isinstance(size, bool)
                or not isinstance(size, Integral)
                or not 0 <= int(size) <= limits.LARGEST_I32
            ):
                fix = f"give a whole number from 0 to {limits.LARGEST_I32:,}"
                raise ArgumentError(f"the size `{name}` cannot be {size!r}", code="bad-size", fix=fix)
            sizes[name] = int(size)
        return sizes

    @cached_property
    def problem(self) -> Problem:
        return analysis.analyse(self.mathematics)

    @cached_property
    def transposed(self) -> Problem | None:
        return analysis.transposed(self.problem)


def load(spec: str | os.PathLike[str] | Spec) -> Spec:
    """A spec from its path or its text."""
    if isinstance(spec, Spec):
        return spec
    if not isinstance(spec, str | os.PathLike):
        raise SpecError(f"a spec is a path or its text, not {type(spec).__name__}", code="unreadable")
    if isinstance(spec, str) and ("\n" in spec or ("{" in spec and not os.path.isfile(spec))):
        text = spec.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        return Spec(Source("<spec>", text))
    return Spec(_read(os.fspath(spec)))


def _read(path: str) -> Source:
    try:
        with open(path, encoding="utf-8-sig") as file:
            return Source(path, file.read(limits.CHARACTERS.most + 1))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"the byte 0x{error.object[error.start]:02X} on line {line} is not valid in UTF-8"
        message = f"`{path}` is not UTF-8 text"
        raise SpecError(message, code="unreadable", cause=cause, fix="save it as UTF-8") from None
    except (OSError, ValueError) as error:
        message = f"cannot read `{path[:200]}`: {getattr(error, 'strerror', error)}"
        raise SpecError(message, code="unreadable", fix="give the path of a .bwk file") from None
