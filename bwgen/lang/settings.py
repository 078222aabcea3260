"""The keys of a schedule, as written. Whether they make sense is for the plan to say."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from bwgen.diagnostics import suggest
from bwgen.errors import Label, ScheduleError, Source, Span
from bwgen.isa.targets import TARGETS
from bwgen.lang import limits
from bwgen.lang.refusal import refusal
from bwgen.lang.syntax import Node


@dataclass(frozen=True, slots=True)
class Setting:
    """One key of a schedule as it was written: a number, numbers joined by `x`, or a word in lower case."""

    key: str
    value: int | tuple[int, ...] | str
    key_span: Span | None = field(default=None, compare=False)  # None when it came from Python
    span: Span | None = field(default=None, compare=False)


Schedules = dict[str | None, tuple[Setting, ...]]  # by target; None is for every target


def read_schedules(blocks: list[Node]) -> Schedules:
    schedules: dict[str | None, dict[str, Setting]] = {}
    for block in blocks:
        target = next((_target(part) for part in block.parts if part.rule == "NAME"), None)
        settings = schedules.setdefault(target, {})
        for key, value in (part.parts for part in block.parts if part.rule == "setting"):
            setting = Setting(key.text.lower(), _value(value.span), key.span, value.span)
            if (earlier := settings.get(setting.key)) and earlier.key_span:
                first = Label(earlier.key_span, "first set here")
                raise refusal("duplicate", f"`{setting.key}` is set twice", key.span, first, fix="delete one")
            settings[setting.key] = setting
    return {target: tuple(settings.values()) for target, settings in schedules.items()}


def parse_setting(text: str) -> Setting:
    """`tile=128x256x64`, from the command line or from Python."""
    source = Source("<setting>", text)
    match = re.fullmatch(r"\s*(\w+)\s*=\s*(\S.*)", text.rstrip(), re.ASCII)
    if match is None:
        place = Label(Span(source, 0, len(text)))
        fix = "write it as in `tile=128x256x64` or `stages=4`"
        raise ScheduleError("a setting is a key, `=` and a value", code="syntax", labels=[place], fix=fix)
    return Setting(match[1].lower(), _value(Span(source, *match.span(2))))


def _target(name: Node) -> str:
    if name.text.lower() not in TARGETS:
        message = f"there is no target `{name.text}`"
        raise refusal("unknown-target", message, name.span, fix=suggest(name.text, TARGETS))
    return name.text.lower()


def _value(span: Span) -> int | tuple[int, ...] | str:
    limits.WORD.check(len(span.text), span)
    text = span.text.lower()
    if re.fullmatch(r"[a-z_][a-z0-9_]*", text):
        return text
    numbers = [part.strip().replace("_", "") for part in re.split("[x×]", text)]
    if not all(number.isascii() and number.isdigit() for number in numbers):
        fix = "write a whole number such as `4`, a shape such as `128 x 256 x 64`, or a word such as `auto`"
        message = f"`{span.text}` cannot be the value of a key"
        raise ScheduleError(message, code="bad-value", labels=[Label(span)], fix=fix)
    return int(numbers[0]) if len(numbers) == 1 else tuple(map(int, numbers))
