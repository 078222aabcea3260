"""How large a spec may be. Past a limit it is refused at once, rather than compiled slowly or never."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.errors import Span
from bwgen.lang.refusal import refusal


@dataclass(frozen=True, slots=True)
class Limit:
    most: int
    subject: str
    unit: str
    fix: str = "split the work between several kernels"

    def check(self, count: int, span: Span) -> None:
        if count > self.most:
            message = f"{self.subject} is past the limit of {self.most:,} {self.unit}"
            raise refusal("limit", message, span, fix=self.fix)


CHARACTERS = Limit(1_000_000, "this spec", "characters", "check that this is the right file")
TOKENS = Limit(10_000, "this spec", "tokens")
WORD = Limit(100, "this word", "characters", "shorten it")
TENSORS = Limit(64, "this kernel", "tensors")
RANK = Limit(8, "this tensor", "axes", "merge axes that lie one after the other")
NESTING = Limit(128, "with each `let` written out, this expression", "levels of nesting")
OPERATIONS = Limit(4_096, "with each `let` written out, this spec", "distinct operations")
REDUCTIONS = Limit(64, "with each `let` written out, this spec", "distinct reductions")
FACTORS = Limit(16, "this sum", "factors", "move the factors that do not vary along it outside")
PRODUCTS = Limit(4, "this kernel", "matrix products")
BATCH_INDICES = Limit(3, "this product", "batch indices", "merge axes that lie one after the other")
