"""The descriptors in a kernel's IR, field by field, and its tensor maps."""

from __future__ import annotations

from collections import defaultdict

from bwgen.explain.document import Section, Table, code, joined
from bwgen.ir.launch import TensorMap
from bwgen.ir.module import Module
from bwgen.ir.ops import Descriptor
from bwgen.ir.prune import walk
from bwgen.isa.bits import Entry
from bwgen.runtime.formulas import ELEMENT_BITS

_MEANINGS = {
    "start": "bytes (each use adds its address)",
    "leading": "bytes",
    "stride": "bytes",
    "base_offset": "(for a tile that starts within the swizzle)",
    "selector": "(of sparse metadata)",
    "d_type": "(of the accumulator)",
    "a_scale_id": "(the byte of its first scale)",
    "b_scale_id": "(the byte of its first scale)",
}


def descriptors(module: Module) -> Section | None:
    alike: dict[tuple[str, int, tuple[Entry, ...]], set[str]] = defaultdict(set)
    for op in walk(module.body):
        if isinstance(op, Descriptor):
            kind, _, owner = op.title.partition(" of ")
            alike[kind, op.bits, op.entries].add(owner)
    blocks: list[str | Table] = ["Operands with the same layout share one descriptor."] if alike else []
    for (kind, bits, entries), owners in alike.items():
        word = sum(entry.code << entry.low for entry in entries)
        rows = [(_bits(e), f"`{e.name}`", e.code, _value(e)) for e in entries]
        names = f" of {joined(map(code, sorted(owners)))}" if any(owners) else ""
        title = f"{kind[0].upper()}{kind[1:]}{names}: `0x{word:0{bits // 4}X}`"
        blocks.append(Table(("Bits", "Field", "Code", "Value"), rows, title))
    maps = [_map(p.name, p.value) for p in module.launch.parameters if isinstance(p.value, TensorMap)]
    if maps:
        headers = ("Parameter", "Use", "Data type", "Box", "Swizzle", "L2 promotion")
        blocks.append(Table(headers, maps, "Tensor maps, innermost axis first"))
    return Section("Descriptors", blocks) if blocks else None


def _bits(entry: Entry) -> str:
    return str(entry.low) if entry.low == entry.high else f"{entry.low}-{entry.high}"


def _value(entry: Entry) -> str:
    return f"{entry.value} {_MEANINGS.get(entry.name, '')}".strip()


def _map(name: str, tensor_map: TensorMap) -> tuple[str, ...]:
    promotion = tensor_map.l2_promotion
    return (
        f"`{name}`",
        "store" if tensor_map.written else "load",
        f"{tensor_map.data_type} ({ELEMENT_BITS[tensor_map.data_type]} bits)",
        " x ".join(str(n) if isinstance(n, int) else "lines up to or past the edge" for n in tensor_map.box),
        str(tensor_map.swizzle),
        f"{32 << promotion} bytes" if promotion else "none",
    )
