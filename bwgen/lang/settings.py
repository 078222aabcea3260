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

    key: str  # `stages`, or for a pass that is named, `hidden.stages`
    value: int | tuple[int, ...] | str
    key_span: Span | None = field(default=None, compare=False)  # None when it came from Python
    span: Span | None = field(default=None, compare=False)


Schedules = dict[str | None, tuple[Setting, ...]]  # by target; None is for every target


def read_schedules(blocks: list[Node]) -> Schedules:
    schedules: dict[str | None, dict[str, Setting]] = {}
    for block in blocks:
        name, target = _heading([part for part in block.parts if part.rule == "NAME"])
        settings = schedules.setdefault(target, {})
        for key, value in (part.parts for part in block.parts if part.rule == "setting"):
            setting = Setting(key_of(name, key.text), _value(value.span), key.span, value.span)
            if (earlier := settings.get(setting.key)) and earlier.key_span:
                first = Label(earlier.key_span, "first set here")
                raise refusal("duplicate", f"`{setting.key}` is set twice", key.span, first, fix="delete one")
            settings[setting.key] = setting
    return {target: tuple(settings.values()) for target, settings in schedules.items()}


def parse_setting(text: str) -> Setting:
    """`tile=128x256x64`, from the command line or from Python."""
    source = Source("<setting>", text)
    match = re.fullmatch(r"\s*(?:(\w+)\.)?(\w+)\s*=\s*(\S.*)", text.rstrip(), re.ASCII)
    if match is None:
        place = Label(Span(source, 0, len(text)))
        fix = "write it as in `tile=128x256x64` or `stages=4`"
        raise ScheduleError("a setting is a key, `=` and a value", code="syntax", labels=[place], fix=fix)
    return Setting(key_of(match[1] or "", match[2]), _value(Span(source, *match.span(3))))


def key_of(name: str, key: str) -> str:
    """For the pass of that name, or with none, for the pass with the most work."""
    return f"{name}.{key.lower()}" if name else key.lower()


def _heading(names: list[Node]) -> tuple[str, str | None]:
    """The pass and the target of `schedule NAME TARGET`. Either may be left out."""
    if len(names) > 2:
        message = "a schedule is for one pass and one target"
        raise refusal("syntax", message, names[2].span, fix="write it as in `schedule y sm_90a { }`")
    if len(names) == 2 and _is_target(names[0]):
        message = "a schedule names its pass first, and then one target"
        raise refusal("syntax", message, names[0].span, fix="write it as in `schedule y sm_90a { }`")
    target = _target(names.pop()) if len(names) == 2 or (names and _is_target(names[0])) else None
    return names[0].text if names else "", target


def _is_target(name: Node) -> bool:
    """Or is meant for one."""
    return bool(re.fullmatch(r"sm_?\d\d+[a-z]?", name.text.lower()))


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
