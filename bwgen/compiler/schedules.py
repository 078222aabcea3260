"""Which pass each key of a schedule is for."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bwgen.diagnostics import closest, listed
from bwgen.errors import ScheduleError, Span
from bwgen.fuse.passes import Pass, Passes
from bwgen.isa.targets import TARGETS
from bwgen.kernels.gemm.schedule import DETERMINISTIC, labels, read_schedule, written
from bwgen.lang import Setting, Spec, parse_setting
from bwgen.runtime.notices import notice


class Schedules:
    """The keys of a spec and then those of its caller. A later one overrides an earlier."""

    def __init__(self, spec: Spec, arch: str, schedule: Mapping[str, object] | None) -> None:
        if not isinstance(schedule, Mapping | None):
            message = f"a schedule is a dict, not a {type(schedule).__name__}"
            raise ScheduleError(message, fix='pass {"stages": 4}')
        given = [_setting(*item) for item in (schedule or {}).items()]
        self.given: dict[str, object] = {setting.key: setting.value for setting in given}
        self.deterministic = False
        self._kernel = spec.name
        self._settings: list[tuple[str, Setting]] = []  # each with the name of its pass, if it has one
        for setting in (*spec.settings(arch), *given):
            name, _, key = setting.key.rpartition(".")
            if key == DETERMINISTIC:
                self.deterministic = _is_deterministic(setting, name)
            else:
                self._settings.append((name, replace(setting, key=key)))

    def of(self, name: str, is_main: bool) -> dict[str, Setting]:
        return {s.key: s for owner, s in self._settings if owner == name or (is_main and not owner)}

    def names(self, name: str) -> bool:
        return any(owner == name for owner, _ in self._settings)

    def check(self, cut: Passes, others: Callable[[], Iterable[Passes]]) -> None:
        """Sizes may decide the passes, so a key need only suit this cut or one of the `others`."""
        for name, setting in self._settings:
            if not _takes(cut, name) and not any(_takes(other, name) for other in others()):
                self._object(cut.passes, name, setting)

    def _object(self, passes: Sequence[Pass], name: str, setting: Setting) -> None:
        if name and all(each.name != name for each in passes):
            raise unknown_pass(self._kernel, passes, name, setting.key_span)
        if not read_schedule({setting.key: setting}).keys():
            return
        if name:
            raise ScheduleError(
                f"the pass `{name}` has no matrix product, so it takes no `{setting.key}`",
                code="no-schedule",
                labels=labels(setting.key_span),
                cause="its layout follows from its sizes",
                fix="remove the key",
            )
        notice(f"`{self._kernel}` has no matrix product, so its schedule's `{setting.key}` has no effect")


def unknown_pass(kernel: str, passes: Sequence[Pass], name: str, span: Span | None = None) -> ScheduleError:
    names = [each.name for each in passes]
    guess = closest(name, [*names, *TARGETS])
    return ScheduleError(
        f"`{kernel}` has no pass `{name}`",
        code="unknown-pass",
        labels=labels(span),
        cause=f"a pass has the name of the first tensor that it writes, here {listed(names)}"
        + f"; a target is {listed(TARGETS)}" * (span is not None),
        fix=f"write `{guess}`" if guess else "`bwgen explain` shows the passes",
    )


def _takes(cut: Passes, name: str) -> bool:
    return any(each.rows is None and name in ("", each.name) for each in cut.passes)


def _is_deterministic(setting: Setting, name: str) -> bool:
    if name:
        raise ScheduleError(
            f"`{DETERMINISTIC}` is a key of the whole spec, not of the pass `{name}`",
            code="unknown-key",
            labels=labels(setting.key_span),
            fix="set it without naming a pass",
        )
    if setting.value not in (0, 1, "auto"):
        raise ScheduleError(
            f"`{DETERMINISTIC}` cannot be {written(setting.value)}",
            code="bad-value",
            labels=labels(setting.span),
            cause="it takes 0 or 1, or `auto`",
            fix=f"write `{DETERMINISTIC} = 1`",
        )
    return setting.value == 1


def _setting(key: object, value: Any) -> Setting:
    if isinstance(value, Setting):
        return value
    if value is None or isinstance(value, str):
        return parse_setting(f"{key}={value or 'auto'}")
    try:
        number = (
            tuple(map(operator.index, value)) if isinstance(value, Sequence) else int(operator.index(value))
        )
    except TypeError:
        return Setting(str(key), repr(value))  # which no key takes
    return Setting(str(key), number)
