"""Turns operations into text: PTX through the templates, or a listing of the IR itself."""

from __future__ import annotations

import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.resources import files

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from bwgen.ir.ops import Op
from bwgen.ir.prune import walk
from bwgen.ir.values import Address, Reg

# Not %r, %rd and %p, which the CUDA shell declares.
_TEMPORARIES = {"pred": "c", "b16": "h", "b32": "t", "b64": "d", "b128": "q"}
_INDENT = "  "


def spell(operand: object) -> str:
    match operand:
        case str():
            return operand
        case Address(base, offset):
            return f"[{base} + {offset}]" if offset else f"[{base}]"
        case tuple():
            return "{" + ", ".join(map(spell, operand)) + "}"
        case float():
            return "0f" + struct.pack(">f", operand).hex().upper()
        case int():
            return f"0x{operand:X}" if operand >= 1 << 20 else str(int(operand))
    return str(operand)


@cache
def environment() -> Environment:
    jinja = Environment(
        loader=FileSystemLoader(str(files("bwgen.templates"))),
        undefined=StrictUndefined,
        finalize=spell,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        optimized=False,
    )
    jinja.filters["pad"] = str.ljust
    return jinja


@cache
def _macro(family: str, kind: str) -> Callable[..., str]:
    name = re.sub(r"(?<=.)(?=[A-Z])", "_", kind).lower()
    macro: Callable[..., str] = getattr(environment().get_template(f"{family}.ptx.jinja").module, name)
    return macro


def name_registers(inputs: Iterable[Reg], body: list[Op]) -> list[str]:
    """Gives every register a name of its own, and returns their declarations."""
    registers = dict.fromkeys(inputs)
    for op in walk(body):
        registers.update(dict.fromkeys((*op.writes, *op.reads)))
    families: dict[tuple[str, str], list[Reg]] = defaultdict(list)
    for register in registers:
        storage = register.type.storage
        families[register.name or _TEMPORARIES[storage], storage].append(register)
    declared: dict[str, list[str]] = defaultdict(list)
    uses = Counter(name for name, _ in families)
    for (name, storage), members in families.items():
        stem = name if uses[name] == 1 else f"{name}_{storage}"
        if len(members) == 1 and members[0].name:
            members[0].name = stem
            declared[storage].append(f"%{stem}")
            continue
        stem += "_" if stem[-1].isdigit() else ""
        for number, register in enumerate(members):
            register.name = f"{stem}{number}"
        declared[storage].append(f"%{stem}<{len(members)}>")
    return [
        f".reg .{storage} {', '.join(names[first : first + 6])};"
        for storage, names in declared.items()
        for first in range(0, len(names), 6)
    ]


def ptx_lines(body: list[Op], indent: str = _INDENT) -> Iterator[str]:
    """A macro with a body marks its place with a line that holds `...`."""
    for op in body:
        for line in _macro(op.family, type(op).__name__)(op).splitlines():
            if line.strip() == "...":
                yield from ptx_lines(vars(op)["body"], indent + line.removesuffix("..."))
            else:
                yield indent + line if line else ""


def listing(body: list[Op], indent: str = "") -> Iterator[str]:
    for op in body:
        fields = (
            f"{name}={spell(value)}" for name, value in vars(op).items() if name not in ("results", "body")
        )
        results = ", ".join(f"{register}: {register.type.value}" for register in op.writes)
        yield f"{indent}{results}{' = ' if results else ''}{type(op).__name__}({', '.join(fields)})"
        yield from listing(getattr(op, "body", []), indent + _INDENT)
