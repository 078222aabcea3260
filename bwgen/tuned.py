"""The schedules that `bwgen tune` has found, each for one pass.

Each is a JSON file of its own, with the format's version in its name, so that concurrent stores, a damaged
file and another version of bwgen cannot lose a different entry.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from bwgen.compat import schedules as format_1
from bwgen.compiler import AnyPlanner
from bwgen.errors import Error
from bwgen.isa.targets import Target
from bwgen.lang import Setting, Spec
from bwgen.lang.canonical import canonical_text
from bwgen.runtime.files import cache_dir, read_entry, write_entry
from bwgen.runtime.notices import notice
from bwgen.signature import Call

VERSION = 2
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
    return _find(spec, target, card, call)[1]


def usable(card: str, planner: AnyPlanner, call: Call) -> dict[str, Any] | None:
    """The stored schedule, if the user set no key and it works: another version may have stored it."""
    if any(setting.value != "auto" for setting in planner.settings.values()):
        return None
    name, schedule = _find(planner.spec, planner.target, card, call)
    if not schedule:
        return None
    try:
        planner.given({key: Setting(key, schedule[key]) for key in schedule}).plan(call)
    except Error as error:
        _ignore(name, f"{error.message} ({error.cause})" if error.cause else error.message)
        return None
    return schedule


def _find(spec: Spec, target: Target, card: str, call: Call) -> tuple[str, dict[str, Any] | None]:
    """A file's name in the cache, and its schedule if it exists and is whole."""
    key = _key(spec, target, card, call)
    name, version = _name(key), VERSION
    content = read_entry(name)
    if content is None and (older := format_1.file_for(spec.name, key)):
        name, version, content = older, 1, read_entry(older)
    if content is None:
        return name, None
    try:
        schedule = _schedule_in(content, version)
    except (ValueError, RecursionError) as error:
        _ignore(name, f"it is damaged ({error})")
        return name, None
    if version == 1 and schedule.get("promote_every") == 0:
        del schedule["promote_every"]  # it was the default, and would cost accuracy if the types have changed
    return name, schedule


def _ignore(name: str, reason: str) -> None:
    notice(f"the schedule in {cache_dir() / name} is not used, because {reason}; tune again, or delete it")


def _schedule_in(content: bytes, version: int) -> dict[str, Any]:
    match json.loads(content):
        case {"version": found, "schedule": dict(schedule)} if found == version:
            keys = {key: tuple(each) if isinstance(each, list) else each for key, each in schedule.items()}
            if wrong := [key for key, value in keys.items() if not _is_value(value)]:
                raise ValueError(f"`{wrong[0]}` must be a word, a whole number or a list of whole numbers")
            return keys
    raise ValueError(f'it lacks `"version": {version}` or a `"schedule"`')


def _is_value(value: object) -> bool:
    """Whether a schedule could hold it. JSON's `true` would pass for 1."""
    return all(type(part) in (int, str) for part in (value if isinstance(value, tuple) else [value]))


def _key(spec: Spec, target: Target, card: str, call: Call) -> dict[str, object]:
    # An index that is passed as int64 finds what was tuned for int32.
    call = replace(call, layouts={name: at for name, at in call.layouts.items() if not at.is_int64})
    layouts = {tensor.name: call.layout(tensor) for tensor in spec.tensors if tensor.shape}
    return {
        "mathematics": _mathematics(spec),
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
def _mathematics(spec: Spec) -> str:
    return hashlib.sha256(canonical_text(spec.mathematics).encode()).hexdigest()
