"""What a cut leaves much slower than a spec that is nearly the same, with its cost and its cure."""

from __future__ import annotations

from bwgen.errors import Span
from bwgen.signature import Tensor


class SlowPaths:
    """The manual's page of slow paths has a section for each method."""

    def __init__(self) -> None:
        self.texts: dict[str, None] = {}

    def layout(self, tensor: Tensor) -> None:
        self._note(
            f"the tensor cores cannot take `{tensor.name}` as it lies",
            "each call copies it first, and so runs at a third of the speed of memory or less",
            "lay it out once with the summed axis contiguous, in rows that start at multiples of 16 bytes",
        )

    def scores(self, span: Span) -> None:
        self._note(
            f"the attention of line {span.line} does not run as one kernel",
            "a weight for every query and key is stored, so memory grows with the square of the length",
            "give it one product of queries and keys, and tensors of 16 bits or fewer",
        )

    def threads(self, span: Span, are_integers: bool) -> None:
        self._note(
            f"the tensor cores cannot compute the product of line {span.line}",
            "threads multiply it, which takes ten times as long or more",
            "cast both of its operands to 8 bits, or one to bf16"
            if are_integers
            else "index each operand by its own rows and the summed index alone",
        )

    def _note(self, cause: str, cost: str, cure: str) -> None:
        self.texts[f"{cause}: {cost}. To avoid that, {cure}."] = None
