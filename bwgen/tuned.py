"""The schedules that `bwgen tune` has found.

Each is a JSON file of its own, with the format's version in its name, so that concurrent stores, a damaged
file and another version of bwgen cannot lose a different entry.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bwgen.errors import Error, Span
from bwgen.fuse import problem_of
from bwgen.fuse.problem import InRun, Problem
from bwgen.isa.targets import Target
from bwgen.lang import Setting
from bwgen.plan.choose import Planner
from bwgen.runtime.files import cache_dir, read_entry, write_entry
from bwgen.runtime.notices import notice
from bwgen.signature import Call

if TYPE_CHECKING:
    from bwgen.lang import Spec

VERSION = 1
_TMA_ALIGNMENT = 16  # more than this depends on the allocator, and does not change what is fastest


def store(spec: Spec, target: Target, card: str, call: Call, schedule: Mapping[str, object]) -> Path:
    key = _key(spec, target, card, call)
    entry = {"version": VERSION, "kernel": spec.name, "key": key, "schedule": dict(schedule)}
    try:
        return write_entry(_name(key), json.dumps(entry, indent=2).encode())
    except OSError as error:
        raise Error(
            f"the schedule cannot be stored: {error}",
            code="cache",
            fix="set BWGEN_CACHE_DIR to a folder that can be written",
        ) from error


def lookup(spec: Spec, target: Target, card: str, call: Call) -> dict[str, Any] | None:
    name = _name(_key(spec, target, card, call))
    content = read_entry(name)
    if content is None:
        return None
    try:
        return _schedule_in(content)
    except (ValueError, RecursionError) as error:
        _ignore(name, f"it is damaged ({error})")
        return None


def usable(planner: Planner, card: str, call: Call) -> dict[str, Any] | None:
    """The stored schedule, if the user set no key and it works: another version may have stored it."""
    place = planner.spec, planner.target, card, call
    if any(setting.value != "auto" for setting in planner.settings.values()):
        return None
    schedule = lookup(*place)
    if not schedule:
        return None
    try:
        Planner(planner.spec, planner.target, {key: Setting(key, schedule[key]) for key in schedule}).plan(
            call
        )
    except Error as error:
        _ignore(_name(_key(*place)), f"{error.message} ({error.cause})" if error.cause else error.message)
        return None
    return schedule


def _ignore(name: str, reason: str) -> None:
    notice(f"the schedule in {cache_dir() / name} is not used, because {reason}; tune again, or delete it")


def _schedule_in(content: bytes) -> dict[str, Any]:
    match json.loads(content):
        case {"version": version, "schedule": dict(schedule)} if version == VERSION:
            keys = {key: tuple(each) if isinstance(each, list) else each for key, each in schedule.items()}
            if wrong := [key for key, value in keys.items() if not _is_value(value)]:
                raise ValueError(f"`{wrong[0]}` must be a word, a whole number or a list of whole numbers")
            return keys
    raise ValueError(f'it lacks `"version": {VERSION}` or a `"schedule"`')


def _is_value(value: object) -> bool:
    """Whether a schedule could hold it. JSON's `true` would pass for 1."""
    return all(type(part) in (int, str) for part in (value if isinstance(value, tuple) else [value]))


def _key(spec: Spec, target: Target, card: str, call: Call) -> dict[str, object]:
    layouts = {tensor.name: call.layout(tensor) for tensor in spec.tensors if tensor.shape}
    return {
        "mathematics": _mathematics(problem_of(spec)),
        "target": target.name,
        "card": card,
        "sms": call.sms,
        "dims": dict(call.dims),
        "layouts": {name: [at.axis, min(at.alignment, _TMA_ALIGNMENT)] for name, at in layouts.items()},
    }


def _name(key: Mapping[str, object]) -> str:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return f"tuned/{digest[:32]}.v{VERSION}.json"


@lru_cache(maxsize=256)
def _mathematics(problem: Problem) -> str:
    """A digest that the kernel's name, its comments and its example sizes leave alone."""
    seen: dict[int, str] = {}  # expressions are shared, and as trees they could be exponentially larger

    def digest(value: object) -> str:
        if isinstance(value, dict):
            return repr([(key, digest(part)) for key, part in value.items()])
        if isinstance(value, tuple):
            return repr([digest(part) for part in value])
        if isinstance(value, InRun):  # it follows from the rest, and the names of stored files lack it
            return digest(value.operand)
        if not dataclasses.is_dataclass(value):
            return repr(value)
        if id(value) not in seen:
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
            digests = [digest(part) for part in parts if not isinstance(part, Span)]
            seen[id(value)] = hashlib.sha256(repr((type(value).__name__, digests)).encode()).hexdigest()
        return seen[id(value)]

    return digest(dataclasses.replace(problem, name=""))
