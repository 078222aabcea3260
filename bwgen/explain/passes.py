"""How a spec is cut: each pass, what it stores, and why."""

from __future__ import annotations

from math import prod

from bwgen.compiler.compiled import CompiledPasses
from bwgen.explain.document import Block, Listing, Section, Table, counted, joined
from bwgen.lang.printer import text_of
from bwgen.runtime.formulas import Evaluator
from bwgen.runtime.temporaries import amount
from bwgen.signature import Call, Tensor, spelled


def passes(compiled: CompiledPasses, call: Call) -> Section:
    evaluate = Evaluator(call.dims, {}, 0)
    kept = {each.tensor.name: evaluate(each.size) for each in compiled.temporaries.placed}
    rows: list[tuple[str, ...]] = []
    details: list[Block] = []
    for number, (part, kernel) in enumerate(zip(compiled.cut.passes, compiled.passes, strict=True), 1):
        reads = joined(f"`{tensor.name}`" for tensor in part.spec.tensors if tensor.role == "in")
        heading = str(number), f"`{part.name}`", kernel.family, reads
        for tensor in (tensor for tensor in part.spec.tensors if tensor.role != "in"):
            size = kept.get(tensor.name, tensor.format.bytes_of(prod(map(call.size, tensor.shape))))
            rows.append(
                (*heading, _declared(tensor), amount(size), "workspace" if tensor.name in kept else "result")
            )
            heading = ("", "", "", "")
        details += [
            f"Pass {number}, `{part.name}`. {part.reason}".strip(),
            Listing(text_of(part.spec.mathematics)),
        ]
    text = f"A call launches {counted(len(compiled.passes), 'kernel')}."
    if kept:
        text += f" Its temporaries take {amount(evaluate(compiled.temporaries.size))} of its workspace."
    if len(compiled.passes) > 1 and compiled.family != "rows":
        text += f" A key that names no pass is for `{compiled.main.name}`, which has the most work."
    return Section(
        "Passes", [text, Table(("", "Pass", "Family", "Reads", "Stores", "Size", "Kept as"), rows), *details]
    )


def _declared(tensor: Tensor) -> str:
    return f"`{tensor.name}: {tensor.type_name}[{', '.join(map(spelled, tensor.shape))}]`"
