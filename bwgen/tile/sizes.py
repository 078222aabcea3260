"""A tensor's sizes, as a kernel's own Python sees them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from bwgen.ir.launch import Formula, Term, plain
from bwgen.ir.values import Reg
from bwgen.tile.origin import misuse
from bwgen.tile.trace import is_tracing, trace


def at_launch(term: Term) -> Term:
    return LaunchSize(term) if isinstance(term, Formula) else term


def _unknown(*_: object) -> Any:
    raise misuse(
        "gpu-value",
        "this size is known only when the kernel is called, so Python cannot branch on it or count with it",
        cause="one kernel serves many sizes",
        fix="use `tile.when` or `tile.loop` in a role, or write a number for the size in the interface",
    )


def _arithmetic(function: Callable[[Any, Any], Term], reflected: bool = False) -> Callable[..., Any]:
    def method(self: LaunchSize, other: object) -> Any:
        if not isinstance(other, int | Formula):
            return NotImplemented
        return at_launch(
            function(plain(other), self.term) if reflected else function(self.term, plain(other))
        )

    return method


def _relation(function: Callable[[Any, Any], Reg]) -> Callable[..., Any]:
    def method(self: LaunchSize, other: object) -> Any:
        return function(trace().b.integer(self), other) if is_tracing() else _unknown()

    return method


class LaunchSize(Formula):
    """A formula that compares on the GPU. Any other compares as a Python object, to be a key."""

    def __init__(self, term: Formula) -> None:
        self.term = term

    def plain(self) -> Formula:
        return self.term

    __bool__ = __index__ = _unknown
    __hash__ = object.__hash__
    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __floordiv__, __rfloordiv__ = (
        _arithmetic(operator.floordiv),
        _arithmetic(operator.floordiv, reflected=True),
    )
    __mod__ = _arithmetic(operator.mod)
    __lt__, __le__, __gt__, __ge__ = map(_relation, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _relation(operator.eq), _relation(operator.ne)
