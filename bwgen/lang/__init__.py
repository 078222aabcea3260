"""The .bwk language: text to checked mathematics."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any

from bwgen.errors import Source, SpecError
from bwgen.lang import limits
from bwgen.lang.check import Mathematics, check
from bwgen.lang.refusal import refusal
from bwgen.lang.settings import Setting, parse_setting, read_schedules
from bwgen.lang.syntax import parse
from bwgen.signature import Signature

__all__ = ["Setting", "Spec", "load", "load_interface", "parse_setting"]


class Spec(Signature):
    """A checked spec."""

    def __init__(self, source: Source, *, needs_equations: bool = True) -> None:
        kernel = parse(source)
        self.mathematics = checked = check(kernel, needs_equations)
        super().__init__(source, checked.name, checked.dims, checked.tensors)
        self._schedules = read_schedules([item for item in kernel.parts if item.rule == "schedule"])

    def part(self, mathematics: Mathematics) -> Spec:
        """One pass of this spec, as a spec. Its errors point into this one's text."""
        part = object.__new__(Spec)
        Signature.__init__(part, self.source, mathematics.name, mathematics.dims, mathematics.tensors)
        part.mathematics, part._schedules = mathematics, {}
        return part

    def __repr__(self) -> str:
        return f"<Spec {self.name}>"

    def __getstate__(self) -> dict[str, Any]:
        """Only its text, so that another version can load it."""
        return {"source": self.source}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Spec(state["source"], needs_equations=False)))

    @cached_property
    def derived(self) -> dict[object, Any]:
        """What later stages have made of it, which lives as long as it does."""
        return {}

    @property
    def files(self) -> tuple[str, ...]:
        """That it came from, if it came from any."""
        return (self.source.name,)

    @property
    def has_equations(self) -> bool:
        """False for an interface, which only declares the dims and tensors of a kernel written elsewhere."""
        return bool(self.mathematics.equations)

    def require_equations(self) -> None:
        if not self.has_equations:
            cause = "it only declares its tensors, so there is nothing to compile or to evaluate"
            fix = "add an equation for each output"
            message = f"`{self.name}` has no equations"
            raise refusal("no-equations", message, self.mathematics.span, cause=cause, fix=fix)

    def settings(self, target_name: str) -> tuple[Setting, ...]:
        """The keys for every target, then those for this one. A later key overrides an earlier."""
        return self._schedules.get(None, ()) + self._schedules.get(target_name, ())


def load(spec: str | os.PathLike[str] | Spec) -> Spec:
    """A spec from its path or its text."""
    return spec if isinstance(spec, Spec) else Spec(_source(spec))


def load_interface(spec: str | os.PathLike[str] | Spec) -> Spec:
    """As `load`, but the spec may have no equations at all. If it has any, each output needs one."""
    return spec if isinstance(spec, Spec) else Spec(_source(spec), needs_equations=False)


def _source(spec: str | os.PathLike[str]) -> Source:
    if not isinstance(spec, str | os.PathLike):
        raise SpecError(f"a spec is a path or its text, not {type(spec).__name__}", code="unreadable")
    if isinstance(spec, str) and ("\n" in spec or ("{" in spec and not os.path.isfile(spec))):
        text = spec.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        return Source("<spec>", text)
    return _read(os.fspath(spec))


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
