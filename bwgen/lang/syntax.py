"""Text to a tree with spans, and what to say when that fails."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from bwgen.diagnostics import closest, listed
from bwgen.errors import Label, Source, Span, SpecError
from bwgen.lang import limits
from bwgen.lang.refusal import refusal

STATEMENT_WORDS = ("dim", "in", "out", "inout", "let", "precision", "accumulate", "schedule")
KEYWORDS = frozenset(
    {"kernel", *STATEMENT_WORDS, "blocked", "sparse", "and", "or", "not", "sum", "max", "group", "inf"}
)

_FORMS = {
    "kernel": "a spec is one `kernel name { ... }`",
    "dim": "give each dim an example, as in `dim M = 512, N = 256`; a call may have any size",
    **dict.fromkeys(("in", "out", "inout"), "a tensor is declared as in `in a: bf16[M, K]`"),
    "precision": "write it as in `precision = tf32`, outside any schedule",
    "accumulate": "write it as in `accumulate = f16`, outside any schedule",
    "schedule": "a schedule reads `schedule sm_90a { tile = 128 x 256 x 64; stages = 4 }`",
    "let": "a value is named as in `let h[m, n] = sum(k, a[m, k] * b[n, k])`",
    "": "an output is defined as in `d[m, n] = sum(k, a[m, k] * b[n, k])`",
}
SLASHES = "`//` divides, and a comment starts with `#`"
_ELLIPSIS = "write `bf16[M, K]`: an argument's further leading axes fold into M, and outputs get them back"
_OTHER_LETS = ("const", "constexpr", "constant", "var", "val")
_INSTEAD = {
    **dict.fromkeys("×·∗", "write `*`"),
    **dict.fromkeys("−–—", "write `-`"),
    **dict.fromkeys("\"'“”‘’", "leave out the quotes"),
    "&": "write `and`",
    "|": "write `or`",
    "!": "write `not`",
    "?": "write `where(condition, a, b)`",
    "^": "write a power as `x ** 2`",
    "…": _ELLIPSIS,
    "@": "write a matrix product as `sum(k, a[m, k] * b[n, k])`",
}
_PROSE = re.compile(r" *[^\W\d]\w*([.:!']| +(?!and\b|or\b)\w)|/")  # after `//`, where no formula could be
_LOOK_BACK = 100  # tokens, to the start of a line
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_PUNCTUATION = {"EQUAL": "=", "COLON": ":", "LBRACE": "{", "KERNEL": "kernel"}


@dataclass(frozen=True, slots=True)
class Node:
    """A rule or a token of the grammar."""

    tree: Tree[Token] | Token
    source: Source

    @property
    def rule(self) -> str:
        return self.tree.type if isinstance(self.tree, Token) else self.tree.data

    @property
    def parts(self) -> list[Node]:
        return [] if isinstance(self.tree, Token) else [Node(t, self.source) for t in self.tree.children]

    @property
    def span(self) -> Span:
        where = self.tree if isinstance(self.tree, Token) else self.tree.meta
        return Span(self.source, where.start_pos or 0, where.end_pos or 0)

    @property
    def text(self) -> str:
        return self.span.text


@cache
def _parser() -> Lark:
    text = files("bwgen.grammar").joinpath("bwk.lark").read_text(encoding="utf-8")
    return Lark(
        text, start="kernel", parser="lalr", lexer="basic", propagate_positions=True, maybe_placeholders=False
    )


def parse(source: Source) -> Node:
    limits.CHARACTERS.check(len(source.text), Span(source, 0, 0))
    parser = _parser().parse_interactive(source.text)
    read: list[Node] = []
    try:
        for token in parser.iter_parse():
            read.append(Node(token, source))
            _check_token(read[-1], len(read))
        end = read[-1].span.end if read else 0
        last = Token("$END", "", end, end_pos=end)
        read.append(Node(last, source))
        return Node(parser.feed_token(last), source)
    except UnexpectedCharacters as error:
        at = error.pos_in_stream or 0
        raise _in_comment(read) or _stray_character(Span(source, at, at + 1)) from None
    except UnexpectedToken:
        raise _in_comment(read) or _misplaced(read, parser.accepts()) from None  # type: ignore[no-untyped-call]


def reserved(word: Span) -> SpecError:
    message = f"`{word.text}` is a reserved word, and cannot be a name"
    return refusal("reserved-word", message, word, fix=f"choose another name, such as `{word.text}_`")


def _check_token(token: Node, count: int) -> None:
    span = token.span
    limits.TOKENS.check(count, span)
    limits.WORD.check(span.end - span.start, span)
    if span.text == "//" and not span.source.text[: span.start].rpartition("\n")[2].strip():
        raise _no_comment(span)  # a line that was commented out would divide the one above it
    if token.rule == "NAME" and not span.text.isascii():
        fix = "make names of ASCII letters, digits and `_`; comments may be in any script"
        raise refusal("syntax", f"`{span.text}` cannot be a name", span, fix=fix)


def _in_comment(read: list[Node]) -> SpecError | None:
    """The error for another language's comment: a `/*`, or a `//` out of place or before prose."""
    recent = read[-_LOOK_BACK:]
    last_line = recent[-2:][0].span.line if recent else 0
    for place, token in enumerate(recent):
        opens = token.text == "//" and (
            place == len(recent) - 1 or _PROSE.match(token.source.text, token.span.end)
        )
        if (opens or token.source.text.startswith("/*", token.span.start)) and token.span.line >= last_line:
            return _no_comment(token.span)
    return None


def _no_comment(span: Span) -> SpecError:
    return refusal("syntax", "this does not start a comment", span, fix=SLASHES)


def _stray_character(span: Span) -> SpecError:
    character = span.text
    if span.source.text.startswith("...", span.start):
        dots = Span(span.source, span.start, span.start + 3)
        return refusal("syntax", "`...` means nothing here", dots, fix=_ELLIPSIS)
    shown = f"`{character}`" if character.isprintable() else "this character"
    if not (character.isascii() and character.isprintable()):
        shown += f" (U+{ord(character):04X} {unicodedata.name(character, 'control').lower()})"
    plain = unicodedata.normalize("NFKC", character)
    fix = f"write `{plain}`" if plain != character else "delete it, or put it in a `#` comment"
    return refusal("syntax", f"{shown} means nothing here", span, fix=_INSTEAD.get(character, fix))


def _misplaced(read: list[Node], expected: set[str]) -> SpecError:
    """The error for the last token that was read."""
    *before, token = read
    open_brackets = _open_brackets(before)
    if word := _keyword_as_name(before, token, expected):
        return reserved(word.span)
    if error := _misspelt_keyword(before, token, open_brackets):
        return error
    found = f"`{token.text}`" if token.text else "the end of the spec"
    closer = _CLOSERS[open_brackets[-1].text] if open_brackets else ""
    if {"RPAR", "RSQB"} & expected or (closer and not token.text):
        opening = Label(open_brackets[-1].span, "opened here")
        fix = f"close the bracket with `{closer}`" + ", or put an operator or `,` here" * bool(token.text)
        return refusal("syntax", f"expected `{closer}`, found {found}", token.span, opening, fix=fix)
    fix = _FORMS["schedule" if [t.text for t in open_brackets] == ["{", "{"] else _statement_word(before)]
    if token.text in ("precision", "accumulate"):
        fix = _FORMS[token.text]
    elif token.rule == "SHAPE":
        fix = _FORMS["schedule"]
    elif not open_brackets:
        fix = _FORMS["kernel"]
    return refusal("syntax", f"expected {_described(expected)}, found {found}", token.span, fix=fix)


def _open_brackets(tokens: list[Node]) -> list[Node]:
    brackets = []
    for token in tokens:
        if token.text in _CLOSERS:
            brackets.append(token)
        elif token.text in _CLOSERS.values():
            brackets.pop()
    return brackets


def _keyword_as_name(before: list[Node], token: Node, expected: set[str]) -> Node | None:
    if not before:
        return None
    last = before[-1]
    if token.text in KEYWORDS and "NAME" in expected and last.text not in ("{", ";"):
        opens_statement = last.span.line < token.span.line and last.text not in STATEMENT_WORDS
        is_option = token.text in ("precision", "accumulate") and "RBRACE" in expected
        return None if opens_statement or is_option else token
    return last if last.text in KEYWORDS and token.text in ("[", "]", ",") else None


def _misspelt_keyword(before: list[Node], token: Node, open_brackets: list[Node]) -> SpecError | None:
    """A name that starts a line and is followed by another is a keyword gone wrong."""
    if not before:
        word, meant = token, closest(token.text, ["kernel"])
    elif len(open_brackets) == 1 and token.rule in ("NAME", "LBRACE") and before[-1].rule == "NAME":
        word, meant = before[-1], closest(before[-1].text, [*STATEMENT_WORDS, "blocked", "sparse"])
        if before[-2].text in KEYWORDS - {"blocked", "sparse"}:
            return None
        if word.text in _OTHER_LETS:
            fix = "name a value with `let`, as in `let eps = 1e-6`"
            return refusal("syntax", f"`{word.text}` is not a keyword", word.span, fix=fix)
    else:
        return None
    if meant is None:
        return None
    return refusal("syntax", f"`{word.text}` is not a keyword", word.span, fix=f"did you mean `{meant}`?")


def _statement_word(before: list[Node]) -> str:
    """The keyword that opens the statement on the last line, or "" for an equation."""
    for token in reversed(before[-_LOOK_BACK:]):
        if token.text == ";" or token.span.line < before[-1].span.line:
            break
        if token.text in STATEMENT_WORDS:
            return token.text
    return ""


def _described(expected: set[str]) -> str:
    if "DIM" in expected:
        return "a statement"
    if "NUMBER" in expected:
        return "a value" if "NAME" in expected else "a whole number"
    if "NAME" in expected and "LBRACE" not in expected:
        return "a name"
    marks = [mark for name, mark in _PUNCTUATION.items() if name in expected]
    return listed(marks) if marks else "the end of the spec"
