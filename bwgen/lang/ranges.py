"""The size that each index ranges over, from the axes it is used on."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.errors import Label, Span, SpecError
from bwgen.lang.nodes import Expr
from bwgen.lang.refusal import refusal
from bwgen.lang.terms import Affine, Index, affine, scaled
from bwgen.signature import Size, spelled


@dataclass(frozen=True, slots=True)
class _Use:
    form: Affine
    axis: Size
    span: Span

    @property
    def is_scaled(self) -> bool:
        return (self.form.times, self.form.over) != (1, 1)


class Ranges:
    """The uses of the indices of one statement."""

    def __init__(self) -> None:
        self._uses: dict[Index, list[_Use]] = {}
        self._forms: dict[Expr, Affine | None] = {}

    def note(self, subscript: Expr, axis: Size, span: Span) -> None:
        form = affine(subscript, self._forms)
        if form and form.index:
            self._uses.setdefault(form.index, []).append(_Use(form, axis, span))

    def size_of(self, index: Index) -> Size | None:
        uses = sorted(self._uses.get(index, []), key=lambda use: use.is_scaled)
        if not uses:
            return None
        first = uses[0]
        size = scaled(first.axis, first.form.over, first.form.times)
        for use in uses[1:]:
            if use.axis != scaled(size, use.form.times, use.form.over):
                raise _mismatch(index, size, first, use)
        return size


def _mismatch(index: Index, size: Size, first: _Use, use: _Use) -> SpecError:
    needed = spelled(scaled(size, use.form.times, use.form.over))
    return refusal(
        "index-size",
        f"`{index.name}` ranges over {spelled(size)}, which does not match this axis",
        Label(use.span, f"this axis has size {spelled(use.axis)}"),
        Label(first.span, f"the range comes from this one, of size {spelled(first.axis)}"),
        cause="each index ranges over one size",
        fix=f"check the order of the indices, or declare this axis as `{needed}`",
    )
