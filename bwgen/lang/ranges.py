"""The size that each index ranges over, from the axes it is used on."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.errors import Label, Span, SpecError
from bwgen.lang.nodes import Expr
from bwgen.lang.refusal import refusal
from bwgen.lang.terms import Affine, Index, affine, is_within, scaled
from bwgen.signature import Size, spelled


@dataclass(frozen=True, slots=True)
class _Use:
    form: Affine
    axis: Size
    span: Span
    of_let: bool

    @property
    def is_scaled(self) -> bool:
        return (self.form.times, self.form.over) != (1, 1)

    @property
    def size(self) -> Size:
        """That it gives its index."""
        return scaled(self.axis, self.form.over, self.form.times)

    def needs(self, size: Size) -> Size:
        """The axis for an index of that size."""
        return scaled(size, self.form.times, self.form.over)

    def takes(self, size: Size) -> bool:
        return is_within(self.needs(size), self.axis) if self.of_let else self.needs(size) == self.axis


class Ranges:
    """The uses of the indices of one statement."""

    def __init__(self) -> None:
        self._uses: dict[Index, list[_Use]] = {}
        self._forms: dict[Expr, Affine | None] = {}

    def note(self, subscript: Expr, axis: Size, span: Span, of_let: bool = False) -> None:
        form = affine(subscript, self._forms)
        if form and form.index:
            self._uses.setdefault(form.index, []).append(_Use(form, axis, span, of_let))

    def size_of(self, index: Index) -> Size | None:
        """Where the axes disagree, a tensor's decides, or else the shortest of a `let`."""
        uses = sorted(self._uses.get(index, []), key=lambda use: use.is_scaled)
        if not uses or all(use.needs(uses[0].size) == use.axis for use in uses[1:]):
            return uses[0].size if uses else None
        deciding = [use for use in uses if not use.of_let][:1] or uses
        for first in deciding:
            if all(use is first or use.takes(first.size) for use in uses):
                return first.size
        first = deciding[0]
        raise _mismatch(
            index, first.size, first, next(u for u in uses if u is not first and not u.takes(first.size))
        )


def _mismatch(index: Index, size: Size, first: _Use, use: _Use) -> SpecError:
    needed = spelled(use.needs(size))
    is_part = not use.of_let and use.axis.dim is not None and is_within(use.needs(size), use.axis)
    return refusal(
        "index-size",
        f"`{index.name}` ranges over {spelled(size)}, which does not match this axis",
        Label(use.span, f"this axis has size {spelled(use.axis)}"),
        Label(first.span, f"the range comes from this one, of size {spelled(first.axis)}"),
        cause="each index ranges over one size",
        fix=f"check the order of the indices, or declare this axis as `{needed}`"
        + f"; to take its first {needed}, read it through a `let`" * is_part,
    )
