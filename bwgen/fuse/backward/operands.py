"""Operands as the backward kernel loads them: by TMA, in one format, with their columns side by side.

A copy takes time in proportion to the length, and the kernel to its square. So it needs no other loads.
"""

from __future__ import annotations

from bwgen.fuse.questions import Questions
from bwgen.fuse.temporaries import Scope, Temporaries, own_scope
from bwgen.isa.formats import Format
from bwgen.lang.nodes import Cast, Expr, Read
from bwgen.lang.terms import Group, Index, Position, Reduce, affine, free_indices
from bwgen.signature import Tensor

_ALIGNMENT, _MOST_AXES = 16, 5  # of TMA
_REASON = "It is an operand of attention's backward kernel, which loads only whole, aligned rows of one type."


class Operands:
    def __init__(self, temporaries: Temporaries, questions: Questions) -> None:
        self.temporaries, self.graph, self.questions = temporaries, temporaries.graph, questions
        self._copies: dict[tuple[object, ...], Tensor] = {}

    def stored(self, value: Expr, scope: Scope, row: Index, column: Index, format: Format) -> Read:
        while isinstance(value, Cast) and (
            value.format is format or (value.format.bits == 32 and value.kind == "f32")
        ):
            value = value.operand
        if not (isinstance(value, Read) and _is_strided(value, row, column)):
            return self._copy(value, own_scope(value, scope), column, format, "operand")
        tensor, axis = value.tensor, [column in free_indices(each) for each in value.indices].index(True)
        if tensor.format is format and not (tensor.sparse or tensor.blocked) and self._has_rows(tensor, axis):
            return value
        axes = {self.graph.fresh(name): size for name, size in zip("abcde", tensor.shape, strict=False)}
        whole = self.graph.read(tensor, *(self.graph.position(x, value.span) for x in axes), span=value.span)
        copy = self._copy(whole, axes, [*axes][axis], format, f"{tensor.name}_rows")
        subscripts = [*value.indices[:axis], *value.indices[axis + 1 :], value.indices[axis]]
        return self.graph.read(copy.tensor, *subscripts, span=value.span)

    def _has_rows(self, tensor: Tensor, axis: int) -> bool:
        return self.questions.ask(
            lambda call: call.layout(tensor).axis == axis and call.layout(tensor).alignment >= _ALIGNMENT
        )

    def _copy(self, value: Expr, scope: Scope, column: Index, format: Format, name: str) -> Read:
        temporaries, (pattern, free) = self.temporaries, self.temporaries.patterns.of(value)
        axes = {index: scope[index] for index in sorted(free, key=lambda index: index == column)}
        key = pattern, format, free.index(column), *axes.values()
        if key not in self._copies:
            self._copies[key] = tensor = temporaries.declare(name, format, axes.values(), value.span, _REASON)
            temporaries.equations[tensor].append(temporaries.define(tensor, axes, value))
        places = (self.graph.position(index, value.span) for index in axes)
        return self.graph.read(self._copies[key], *places, span=value.span)


def _is_strided(read: Read, row: Index, column: Index) -> bool:
    rows, columns = ([x for x in read.indices if index in free_indices(x)] for index in (row, column))
    if len(rows) != 1 or len(columns) != 1 or any(isinstance(x, Group | Reduce) for x in read.walk()):
        return False
    form = affine(rows[0])
    is_even = form is not None and form.over == 1 and form.plus >= 0
    return is_even and isinstance(columns[0], Position) and len(read.indices) <= _MOST_AXES
