"""How a function runs its spec, which it writes for the types and options of each call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bwgen.errors import ArgumentError
from bwgen.torch.functions import _autocast_type, _written
from bwgen.torch.operators import records, run

HALVES = (torch.bfloat16, torch.float16)


@contextmanager
def record_specs() -> Iterator[list[str]]:
    """Gives a list, which gains the text of each spec that the layers and functions run in eager mode."""
    records.append(record := list[str]())
    try:
        yield record
    finally:
        records[:] = [other for other in records if other is not record]


def apply(write: Callable[..., str], options: tuple[Any, ...], *inputs: Tensor | None) -> Any:
    """The outputs of the spec `write(*options)`, for the inputs that are not None."""
    given = [each for each in inputs if each is not None]
    if torch.compiler.is_compiling():
        text = write(*[constant(each) for each in options])
    else:
        text = _written(write, options)
    results = run(text, given, _autocast_type(given[0]) is not None)
    return results[0] if len(results) == 1 else results


def constant(option: Any) -> Any:
    """torch.compile makes symbols of numbers, and a spec's text needs their values."""
    if isinstance(option, int | float):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(option)
    return option


def kernel(name: str, *paragraphs: Sequence[str]) -> str:
    body = "\n\n  ".join(["\n  ".join(lines) for lines in paragraphs if lines])
    return "kernel " + name + " {\n  " + body + "\n}\n"


def type_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def product_type(tensor: Tensor) -> torch.dtype:
    """In which torch would multiply it."""
    return tensor.dtype if tensor.dtype == torch.float64 else _autocast_type(tensor) or tensor.dtype


def require(holds: bool, message: str, code: str = "argument-shape") -> None:
    if not holds:
        raise ArgumentError(message, code=code)
