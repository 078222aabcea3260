"""Turns operations into text: PTX through the templates, or a listing of the IR itself."""

from __future__ import annotations

import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.resources import files
from string import digits
from types import SimpleNamespace

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from bwgen.ir.emitter import identifier
from bwgen.ir.ops import Compute, Op
from bwgen.ir.prune import walk
from bwgen.ir.values import Address, Reg

_TAKEN = re.compile(
    r"(r[dsq]?|fd?|p|SPL?|pm|envreg|n?(t|lane|warp|cta|sm|grid|cluster)id)\d*"
    r"|(clock|lanemask_|globaltimer|cluster_n?cta|is_explicit_|reserved_smem|current_graph)\w*|\w+_smem_size"
)
_TEMPORARIES = {"pred": "c", "b8": "byte", "b16": "h", "b32": "t", "b64": "d", "b128": "q"}
_INDENT = "  "
_UNLISTED = ("results", "body", "reads")


def spell(operand: object) -> str:
    match operand:
        case Reg():
            return f"%{operand.name}"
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


@cache
def _form(opcode: str, results: int, operands: int) -> str:
    """Arithmetic is most of a kernel, so its macro runs once for each opcode, on placeholders."""
    op = SimpleNamespace(opcode=opcode, results=("%s",) * results, operands=("%s",) * operands)
    return _macro(Compute.family, Compute.__name__)(op).rstrip()


@cache
def _stem(name: str) -> str:
    """A name that PTX allows, and that neither it nor the CUDA shell has a register of."""
    stem = identifier(name)
    return f"my_{stem}" if stem and (not stem[0].isalpha() or _TAKEN.fullmatch(stem)) else stem


def name_registers(inputs: Iterable[Reg], body: list[Op]) -> list[str]:
    """Gives every register a name of its own, and returns their declarations."""
    registers = dict.fromkeys(inputs)
    for op in walk(body):
        for register in (*op.writes, *op.reads):
            registers[register] = None
    families: dict[tuple[str, str], list[Reg]] = defaultdict(list)
    for register in registers:
        storage = register.type.storage
        families[_stem(register.name) or _TEMPORARIES[storage], storage].append(register)
    declared: dict[str, list[str]] = defaultdict(list)
    uses = Counter(name for name, _ in families)
    for (name, storage), members in families.items():
        stem = name if uses[name] == 1 else f"{name}_{storage}"
        if stem[-1].isdigit() and stem.rstrip(digits) in uses:  # as a member of that family would be
            stem += "_"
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


def ptx_lines(body: list[Op], indent: str = _INDENT) -> list[str]:
    """A macro with a body marks its place with a line that holds `...`."""
    lines = []
    for op in body:
        if type(op) is Compute:
            form = _form(op.opcode, len(op.results), len(op.operands))
            lines.append(indent + form % tuple(map(spell, op.results + op.operands)))
            continue
        for line in _macro(op.family, type(op).__name__)(op).splitlines():
            if op.family == "control" and line.strip() == "...":
                lines += ptx_lines(vars(op)["body"], indent + line.removesuffix("..."))
            else:
                lines.append(indent + line if line else "")
    return lines


def listing(body: list[Op], indent: str = "") -> Iterator[str]:
    for op in body:
        fields = (f"{name}={spell(value)}" for name, value in vars(op).items() if name not in _UNLISTED)
        results = ", ".join(f"{register}: {register.type.value}" for register in op.writes)
        yield f"{indent}{results}{' = ' if results else ''}{type(op).__name__}({', '.join(fields)})"
        yield from listing(getattr(op, "body", []), indent + _INDENT)
