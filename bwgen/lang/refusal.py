from __future__ import annotations

from bwgen.errors import Label, Span, SpecError


def refusal(
    code: str, message: str, place: Span | Label, *others: Label, cause: str = "", fix: str
) -> SpecError:
    """An error in a spec, which always has a place and a fix."""
    first = Label(place) if isinstance(place, Span) else place
    return SpecError(message, code=code, labels=(first, *others), cause=cause, fix=fix)
