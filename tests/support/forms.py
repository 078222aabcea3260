"""The forms of the hardware's asynchronous units that a kernel uses. Sizes and ranks are no forms."""

import re

from bwgen.ir import ops
from bwgen.ir.launch import TensorMap
from bwgen.ir.prune import walk
from bwgen.runtime.formulas import ELEMENT_BITS

_UNITS = re.compile(
    r"\b(?:tcgen05|cp|mbarrier|clusterlaunchcontrol|st\.async|[a-z]{2}matrix|wgmma(?!\.mma))\.[\w.:]+"
)
_SIZES = re.compile(r"\.(?:x\d+|\dd|L2::cache_hint)\b")


def forms_of(compiled):
    forms = {
        _SIZES.sub("", name) for name in _UNITS.findall(compiled.ptx) if not name.startswith("tcgen05.mma")
    }
    for kernel in compiled.passes:
        for tiling in (each.value for each in kernel.launch.parameters if isinstance(each.value, TensorMap)):
            forms.add(f"a map with the swizzle {tiling.swizzle.name}")
            if tiling.data_type >= 11:  # the others differ only in their width
                forms.add(f"a map of type {tiling.data_type}, of {ELEMENT_BITS[tiling.data_type]} bits")
        body = [*walk(kernel.built.module.body)]
        descriptors = [op for op in body if isinstance(op, ops.Descriptor) and op.bits == 32]
        for op in body:
            if isinstance(op, ops.Wgmma):
                forms |= {
                    f"wgmma of {op.formats[1]}",
                    f"wgmma by {op.formats[2]}",
                    f"wgmma into {op.formats[0]}",
                }
                forms |= (
                    {f"wgmma of {op.formats[1].bits} bits in registers"} if isinstance(op.a, tuple) else set()
                )
                forms |= {"wgmma, transposed"} if 1 in op.immediates[2:] else set()
            elif isinstance(op, ops.Mma):
                fields = next((d for d in descriptors if d.results[0] is op.instruction), descriptors[0])
                forms |= set(_tcgen05_forms(op, {entry.name: str(entry.value) for entry in fields.entries}))
    return forms


def _tcgen05_forms(op, fields):
    kind = f"kind {op.kind}"
    yield f"{kind}{', sparse' * bool(op.metadata)}" + f", {fields.get('scale_type')} block{op.block}" * bool(
        op.scales
    )
    yield f"M = {fields['m']} on {op.cta_group}{', scaled' * bool(op.scales)}{', sparse' * bool(op.metadata)}"
    yield from (f"an operand of {fields[side]}" for side in ("a_type", "b_type"))
    yield f"sums in {fields.get('d_type', 'f32')}"
    if "1" in (fields["a_mn_major"], fields["b_mn_major"]):
        yield f"{kind}, MN-major"
    if isinstance(op.a, ops.Address):
        yield from (f"{kind}, A in tensor memory", f"M = {fields['m']} on {op.cta_group}, A in tensor memory")
    if op.rescale:
        yield "rescaling"
