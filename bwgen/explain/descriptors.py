"""The descriptors in a kernel's IR, field by field, and its tensor maps."""

from __future__ import annotations

from bwgen.compiler import Compiled
from bwgen.explain.document import Section, Table
from bwgen.ir.launch import TensorMap
from bwgen.ir.ops import Descriptor
from bwgen.ir.prune import walk
from bwgen.isa.bits import Entry
from bwgen.kernel.program import build_program
from bwgen.plan.schedule import written
from bwgen.runtime.formulas import ELEMENT_BITS

_MEANINGS = {
    "start": "bytes (each use adds its address)",
    "leading": "bytes",
    "stride": "bytes",
    "base_offset": "(for a tile that starts within the swizzle)",
    "selector": "(of sparse metadata)",
    "d_type": "(of the sums)",
    "a_scale_id": "(the byte of its first scale)",
    "b_scale_id": "(the byte of its first scale)",
}


def descriptors(compiled: Compiled) -> Section:
    ops = [op for op in walk(build_program(compiled.plan).body) if isinstance(op, Descriptor)]
    blocks: list[str | Table] = ["Operands with the same layout share one descriptor, named after the first."]
    for op in {(op.title, op.entries): op for op in ops}.values():
        word = sum(entry.code << entry.low for entry in op.entries)
        rows = [(_bits(e), f"`{e.name}`", e.code, _value(e)) for e in op.entries]
        title = f"{op.title[0].upper()}{op.title[1:]}: `0x{word:0{op.bits // 4}X}`"
        blocks.append(Table(("Bits", "Field", "Code", "Value"), rows, title))
    maps = [_map(p.name, p.value) for p in compiled.launch.parameters if isinstance(p.value, TensorMap)]
    if maps:
        headers = ("Parameter", "Use", "Data type", "Box", "Swizzle", "L2 promotion")
        blocks.append(Table(headers, maps, "Tensor maps, innermost axis first"))
    return Section("Descriptors", blocks)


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
        written(tuple(n if isinstance(n, int) else "lines up to or past the edge" for n in tensor_map.box)),
        str(tensor_map.swizzle),
        f"{32 << promotion} bytes" if promotion else "none",
    )
