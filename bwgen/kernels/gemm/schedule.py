"""The keys of a schedule, and the values that each takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from bwgen.diagnostics import closest
from bwgen.errors import Label, ScheduleError, Span
from bwgen.lang import Setting
from bwgen.signature import unpickle


@dataclass(frozen=True, slots=True)
class Schedule:
    """None leaves a key to the compiler."""

    tile: tuple[int, int, int] | None = None
    cta_group: int | None = None
    cluster: tuple[int, int] | None = None
    fallback_cluster: tuple[int, int] | None = None
    stages: int | None = None
    accumulators: int | None = None
    swizzle: int | None = None
    scheduler: str | None = None
    split_k: int | None = None
    raster: int | None = None
    a_source: str | None = None
    max_sms: int | None = None
    promote_every: int | None = None
    swap: int | None = None
    slice: int | None = None
    edge: str | None = None
    l2_promotion: int | None = None
    l2_hint: str | None = None
    gather: str | None = None
    inner_split: int | None = None

    __setstate__ = unpickle

    @property
    def promotion_bytes(self) -> int:
        """That L2 fetches at once for TMA."""
        return 128 if self.l2_promotion is None else self.l2_promotion

    def keys(self) -> dict[str, Any]:
        return {key: value for key in KEYS if (value := getattr(self, key)) is not None}

    def updated(self, keys: Mapping[str, Any]) -> Schedule:
        return replace(self, **keys)


@dataclass(frozen=True, slots=True)
class Key:
    example: Any
    values: range | tuple[int, ...] | tuple[str, ...]
    axes: str = ""  # the letters of a shape

    def accepts(self, value: object) -> bool:
        if self.axes:
            return isinstance(value, tuple) and len(value) == len(self.axes) and all(map(self._has, value))
        return self._has(value)

    def _has(self, value: object) -> bool:
        return isinstance(value, int | str) and value in self.values

    @property
    def wanted(self) -> str:
        if not isinstance(self.values, range):
            return one_of(self.values)
        limits = f"from {self.values.start} to {self.values[-1]}"
        return f"{' x '.join(self.axes)}, each {limits}" if self.axes else f"a number {limits}"


KEYS = {
    "tile": Key((128, 128, 128), range(1, 4097), "MNK"),
    "cta_group": Key(1, (1, 2)),
    "cluster": Key((2, 1), range(1, 65), "MN"),
    "fallback_cluster": Key((2, 1), range(1, 65), "MN"),
    "stages": Key(2, range(1, 65)),
    "accumulators": Key(1, range(1, 17)),
    "swizzle": Key(128, (32, 64, 128)),
    "scheduler": Key("static", ("static", "dynamic", "stream_k")),
    "split_k": Key(2, range(1, 257)),
    "raster": Key(8, range(1, 4097)),
    "a_source": Key("smem", ("smem", "tmem", "registers")),
    "max_sms": Key(64, range(1, 4097)),
    "promote_every": Key(1, range(65)),
    "swap": Key(0, (0, 1)),
    "slice": Key(32, (8, 16, 32, 64)),
    "edge": Key("fill", ("fill", "cut")),
    "l2_promotion": Key(128, (0, 64, 128, 256)),
    "l2_hint": Key("none", ("none", "streaming")),
    "gather": Key("threads", ("tma", "threads")),
    "inner_split": Key(2, (1, 2, 4)),
}
DETERMINISTIC = "deterministic"  # a key of the whole spec, which decides its passes and so reaches no plan


def one_of(values: Iterable[object]) -> str:
    *others, last = map(written, values)
    return f"{', '.join(others)} or {last}" if others else last


def written(value: object) -> str:
    """A value as a spec has it."""
    return " x ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def labels(span: Span | None, text: str = "") -> list[Label]:
    return [Label(span, text)] if span else []


class InvalidSetting(ScheduleError):
    """A key that does not exist, or a value that its key never takes."""

    key: str


def read_schedule(settings: Mapping[str, Setting]) -> Schedule:
    for setting in settings.values():
        _check(setting)
    return Schedule().updated({key: s.value for key, s in settings.items() if s.value != "auto"})


def _check(setting: Setting) -> None:
    if setting.key not in KEYS:
        guess = closest(setting.key, [*KEYS, DETERMINISTIC])
        error = InvalidSetting(
            f"a schedule has no key `{setting.key}`",
            code="unknown-key",
            labels=labels(setting.key_span),
            cause=f"the keys are {', '.join(KEYS)}, {DETERMINISTIC}",
            fix=f"write `{guess}`" if guess else "remove it",
        )
    elif setting.value != "auto" and not KEYS[setting.key].accepts(setting.value):
        key = KEYS[setting.key]
        words = [
            value for value in (() if isinstance(key.values, range) else key.values) if isinstance(value, str)
        ]
        guess = closest(str(setting.value), [*words, "auto"])
        error = InvalidSetting(
            f"`{setting.key}` cannot be {written(setting.value)}",
            code="bad-value",
            labels=labels(setting.span),
            cause=f"it takes {key.wanted}, or `auto`",
            fix=f"write `{setting.key} = {guess}`" if guess else "",
        )
    else:
        return
    error.key = setting.key
    raise error


class Refusal(Exception):
    """A schedule cannot work. `keys` says what each key at fault has to do with it, the likeliest first."""

    def __init__(self, code: str, message: str, cause: str = "", /, **keys: str) -> None:
        super().__init__(message)
        self.code, self.message, self.cause, self.keys = code, message, cause, keys
