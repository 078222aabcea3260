"""One .cu file with a spec's kernels and a C function that launches them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from bwgen.ir.emitter import identifier
from bwgen.ir.launch import (
    Address,
    Binary,
    Dim,
    Integer,
    Launch,
    Pointer,
    Resident,
    Scalar,
    Stride,
    TensorMap,
    Term,
    Workspace,
    ceiling,
    extent,
)
from bwgen.ir.printer import environment
from bwgen.isa.formats import F32
from bwgen.isa.targets import CLUSTER_CTAS
from bwgen.runtime.formulas import ELEMENT_BITS, SMALL_TENSOR_BYTES, SPARE_BYTES, SPARE_ELEMENTS
from bwgen.runtime.launchable import Launchable
from bwgen.signature import LARGEST_I32, Tensor, spelled

_SPARSE_PITCH = 128  # `compress` pads each row of values to this


@dataclass(frozen=True)
class _Field:
    """A tensor, as the C caller passes it."""

    tensor: Tensor
    shape: list[Term]  # as it is stored: in bytes if it is packed or blocked
    dense: list[Term]  # its strides, unless the caller gives others

    @property
    def name(self) -> str:
        return f"{self.tensor.role}_{self.tensor.name}"  # the prefix keeps it from C's keywords and macros

    @property
    def declared(self) -> str:
        tensor = self.tensor
        shape = "" if tensor.by_value else f"[{', '.join(map(spelled, tensor.shape))}]"
        packed = tensor.format.bits < 8
        return (
            f"{tensor.type_name}{shape}"
            + " blocked" * tensor.blocked
            + " sparse" * tensor.sparse
            + ", packed" * packed
        )

    @property
    def is_strided(self) -> bool:
        return bool(self.shape) and not self.tensor.blocked


def _field(tensor: Tensor) -> _Field:
    shape = [extent(size) for size in tensor.shape]
    if tensor.blocked:
        shape[-2:] = ceiling(shape[-2], 128), ceiling(shape[-1], 4) * 512
    elif tensor.sparse:
        shape[-1] = ceiling(shape[-1], tensor.format.sparse_group) * (1 if tensor.format is F32 else 2)
    elif shape and tensor.format.bits < 8:
        shape[-1] = ceiling(shape[-1] * tensor.format.bits, 8)
    dense: list[Term] = []
    pitch: Term = tensor.format.bytes_of(1)
    for count in reversed(shape):
        dense.insert(0, pitch)
        pitch = pitch * count
        if tensor.sparse and len(dense) == 1:
            pitch = ceiling(pitch, _SPARSE_PITCH) * _SPARSE_PITCH
    return _Field(tensor, shape, dense)


def cuda_file(compiled: Launchable) -> str:
    entry = f"bwk_{identifier(compiled.spec.name)}"
    declared = {f"{entry}_{name}" for name in ("args", "launch", "workspace", "host")}
    temporaries = {each.tensor.name: each for each in compiled.temporaries.placed}
    fields = {tensor.name: _field(tensor) for tensor in compiled.spec.tensors}

    def c(term: Term) -> str:
        match term:
            case Binary("min" | "max" as function, left, right):
                return f"std::{function}<int64_t>({c(left)}, {c(right)})"
            case Binary(symbol, left, right):
                return f"({c(left)} {symbol} {c(right)})"
            case Dim(name):
                return f"args.dim_{name}"
            case Address(tensor) if tensor in temporaries:
                return f"address_{tensor}"
            case Address(tensor, metadata):
                return f"(int64_t)args.{f'metadata_{tensor}' if metadata else fields[tensor].name}"
            case Stride(tensor, axis):
                return f"strides_{tensor}[{axis}]"
            case Resident():
                return "resident"
            case Workspace("counters"):
                return "(int64_t)counters.address"
            case Workspace("scratch"):
                return "(int64_t)scratch.address + temporary_bytes"
        return str(term)

    template = environment().get_template("export.cu.jinja")
    return template.render(
        launches=[each.launch for each in compiled.passes],
        entry=entry,
        symbol=lambda launch: "pass_" * (launch.entry in declared) + launch.entry,
        target=compiled.target,
        kernel_source=compiled.kernel_source.rstrip(),
        dims=list(compiled.spec.dims),
        fields=fields,
        temporaries=temporaries,
        temporary_bytes=compiled.temporaries.size,
        chunks=compiled.temporaries.chunks,
        extent=extent,
        integers=partial(_of_kind, Integer),
        pointers=partial(_of_kind, Pointer),
        scalars=partial(_of_kind, Scalar),
        maps=partial(_of_kind, TensorMap),
        has_maps=any(_of_kind(TensorMap, each.launch) for each in compiled.passes),
        portable_ctas=CLUSTER_CTAS,
        element_bits=ELEMENT_BITS,
        largest_dim=str(LARGEST_I32),
        small_tensor_bytes=str(SMALL_TENSOR_BYTES),
        spare_bytes=SPARE_BYTES,
        spare_elements=SPARE_ELEMENTS,
        c=c,
        listed=lambda terms: ", ".join(map(c, terms)),
        literal=_literal,
    )


def _of_kind(kind: type, launch: Launch) -> dict[str, object]:
    return {each.name: each.value for each in launch.parameters if isinstance(each.value, kind)}


def _literal(text: str) -> str:
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in text.encode()
    )
    return f'"{"".join(plain)}"'
