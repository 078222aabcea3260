"""PTX text as tokens, and its constant expressions."""

from __future__ import annotations

import operator
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass

from bwgen.sim.faults import Fault, Kind, Site
from bwgen.sim.names import readable

MAX_CHARACTERS = 16 << 20
MAX_NESTING = 64

_SKIPPED = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)|^[ \t]*\.(?:loc|file)\b[^\n]*', re.S | re.M)
_TOKEN = re.compile(r'\d+\.?\d*[eE][-+]\d+|[%$\w.]+(?:::[\w.]+)*|"[^"]*"|<<|>>|[<>=!]=|&&|\|\||\S', re.A)
_INTEGER = re.compile(r"(0[xX][0-9a-fA-F]{1,32}|0[bB][01]{1,64}|0[0-7]{0,24}|[1-9]\d{0,19})U?", re.A)
_FLOAT_BITS = re.compile(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}")
_DECIMAL = re.compile(r"\d+\.\d*(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+", re.A)
_WORD = (1 << 64) - 1


@dataclass(frozen=True, slots=True)
class Real:
    """A floating-point literal. `single` holds the exact bits of one written as 0f..., NaNs included."""

    value: float
    single: int | None = None


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda a, b: a << (b & 63), ">>": lambda a, b: a >> (b & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: (a & _WORD) % (b & _WORD)},
)
_BINARY = {sign: (level, apply) for level, signs in enumerate(_LEVELS) for sign, apply in signs.items()}
_UNARY: dict[str, Callable[[int], int]] = {
    "+": operator.pos,
    "-": operator.neg,
    "~": operator.invert,
    "!": operator.not_,
}


def _blank(match: re.Match[str]) -> str:
    return match[0] if match[0][0] == '"' else " " + "\n" * match[0].count("\n")


class Tokens:
    """A cursor over the tokens of a module. The empty token marks the end."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise Fault("unsupported", f"the PTX has {len(text)} characters; the limit is {MAX_CHARACTERS}")
        self.source = _SKIPPED.sub(_blank, text.removeprefix("\ufeff")).split("\n")
        self.words: list[str] = []
        self.lines: list[int] = []
        for number, line in enumerate(self.source, 1):
            found = _TOKEN.findall(line)
            self.words += found
            self.lines += [number] * len(found)
        self.words += ["", ""]
        self.lines += [len(self.source)] * 2
        self.position = 0

    def peek(self, ahead: int = 0) -> str:
        return self.words[self.position + ahead]

    def take(self) -> str:
        word = self.words[self.position]
        if not word:
            raise self.error("the PTX ends in the middle of a statement")
        self.position += 1
        return word

    def accept(self, word: str) -> bool:
        found = self.words[self.position] == word
        self.position += found
        return found

    def expect(self, word: str) -> None:
        if not self.accept(word):
            raise self.error(f"expected `{word}`, found {self.found()}")

    def found(self) -> str:
        return f"`{self.peek()[:40]}`" if self.peek() else "the end"

    def site(self, start: int, label: str = "") -> Site:
        """The statement that began at token `start` and has just ended."""
        first, last = self.lines[start], self.lines[max(start, self.position - 1)]
        text = readable(" ".join(" ".join(line[:2000] for line in self.source[first - 1 : last]).split()))
        return Site(first, text if len(text) <= 200 else f"{text[:130]} ... {text[-65:]}", label)

    def error(self, message: str, kind: Kind = "illegal") -> Fault:
        return Fault(kind, message).at(self.site(self.position))

    def check_nesting(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise self.error(f"nesting deeper than the limit of {MAX_NESTING}", "unsupported")

    def literal(self) -> int | Real:
        """A constant expression, or a floating-point number."""
        negative = self.peek() == "-"
        word = self.peek(negative)
        if _FLOAT_BITS.fullmatch(word):
            single = int(word[2:], 16) ^ negative << 31 if len(word) == 10 else None
            value = struct.unpack(">f" if len(word) == 10 else ">d", bytes.fromhex(word[2:]))[0]
        elif _DECIMAL.fullmatch(word):
            single, value = None, float(word)
        else:
            return self.integer()
        self.position += 1 + negative
        return Real(-value if negative else value, single)

    def integer(self, depth: int = 0) -> int:
        """A constant expression, with C's operators on 64 bits."""
        value = self._binary(0, depth)
        if not self.accept("?"):
            return value
        chosen = self.integer(depth + 1)
        self.expect(":")
        other = self.integer(depth + 1)
        return chosen if value else other

    def _binary(self, lowest: int, depth: int) -> int:
        value = self._unary(depth)
        while self.peek() in _BINARY and _BINARY[self.peek()][0] >= lowest:
            level, apply = _BINARY[self.take()]
            try:
                value = int(apply(value, self._binary(level + 1, depth + 1)))
            except ZeroDivisionError:
                raise self.error("a constant is divided by zero") from None
            value = value if -(1 << 63) <= value <= _WORD else value & _WORD
        return value

    def _unary(self, depth: int) -> int:
        self.check_nesting(depth)
        if self.peek() in _UNARY:
            return int(_UNARY[self.take()](self._unary(depth + 1)))
        if self.accept("("):
            cast = self.take() if self.peek() in (".s64", ".u64") else None
            value = 0 if cast else self.integer(depth + 1)
            self.expect(")")
            if cast:
                value = self._unary(depth + 1) & _WORD
            return value - (value >> 63 << 64) if cast == ".s64" else value
        if self.accept("WARP_SZ"):
            return 32
        if not _INTEGER.fullmatch(self.peek()):
            raise self.error(f"expected a number, found {self.found()}")
        digits = self.take().removesuffix("U")
        return int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0)
