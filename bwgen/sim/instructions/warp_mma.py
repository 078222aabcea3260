"""The matrix instructions of one warp, on fragments in its registers: mma.sync and movmatrix."""

from __future__ import annotations

import re

import numpy as np

from bwgen.isa.formats import BF16, E4M3, E5M2, F16, F32, I8, I32, TF32, U8
from bwgen.sim import layouts
from bwgen.sim.decoding import Decoding, family
from bwgen.sim.faults import Fault
from bwgen.sim.machine import BLOCK, Step, Strand
from bwgen.sim.sums import warp_sums
from bwgen.sim.values import WORD, Array, Value, origin_of, poison, stack

_SUM_TYPES = {"f32": F32, "f16": F16, "s32": I32}
_TYPES = {"f16": F16, "bf16": BF16, "tf32": TF32, "e4m3": E4M3, "e5m2": E5M2}
_TYPES |= {"s8": I8, "u8": U8, "s4": I8, "u4": U8}  # 4-bit integers are widened


def _is_legal(m: int, n: int, words: int, d: str, a: str, b: str, c: str) -> bool:
    """PTX ISA, "Multiply-and-Accumulate Instruction: mma". A row of A or B is `words` long."""
    if a[0] in "su":
        types = b[0] in "su" and a[1:] == b[1:] and d == "s32"
    else:
        types = (a == b or a[0] == b[0] == "e") and (d == "f32" or (d == "f16" and a not in ("bf16", "tf32")))
    return (
        types and c == d and n == 8 and ((m, words) in ((16, 4), (16, 8)) or (m, words, d) == (8, 4, "s32"))
    )


def _codes(words: Array, name: str) -> Array:
    bits = 4 if name[1:] == "4" else _TYPES[name].bits
    codes = layouts.unpack_words(words, bits, bits)
    return (codes ^ 8) - np.uint8(8) if name == "s4" else codes


@family("mma.sync")
def _mma(d: Decoding) -> Step:
    d.has("aligned")
    shape, saturate = re.fullmatch(r"(\d\d?)n(\d\d?)k(\d{1,3})", d.prefixed("m")), d.has("satfinite")
    m, n, k = map(int, shape.groups()) if shape else (0, 0, 0)
    unknown = [word for word in d.qualifiers if word not in (*_TYPES, *_SUM_TYPES, "row", "col")]
    if unknown or (m, k) == (8, 4):
        raise Fault("unsupported", f"mma.sync with .{unknown[0] if unknown else 'm8n8k4'} is not simulated")
    order = d.pick("row", "col"), d.pick("row", "col")
    sum_name, a_name, b_name, c_name = (d.pick(*names) for names in (_SUM_TYPES, _TYPES, _TYPES, _SUM_TYPES))
    words, halves = k * (4 if a_name[1:] == "4" else _TYPES[a_name].bits) // 32, sum_name == "f16"
    result, *operands = d.take(4)
    targets, (a_slots, b_slots, c_slots) = d.targets(result), map(d.sources, operands)
    counts = [m * words // 32, n * words // 32, *[m * n // 32 >> halves] * 2]
    if (
        order != ("row", "col")
        or not _is_legal(m, n, words, sum_name, a_name, b_name, c_name)
        or [len(slots) for slots in (a_slots, b_slots, c_slots, targets)] != counts
    ):
        raise Fault("illegal", f"`{d.spelling}` with these registers is not a form of mma.sync")
    slots, types = a_slots + b_slots + c_slots, (_TYPES[a_name], _TYPES[b_name], _SUM_TYPES[sum_name])
    # Indices into the flat registers. A lane's two sums lie side by side, in two registers or two halves.
    a_at, b_at = layouts.fragment_words(m, words), layouts.fragment_words(n, words) + 32 * len(a_slots)
    row, column = np.indices((m, n))
    register = row // 8 if halves else 2 * (row // 8) + column % 2
    shift = (16 * (column % 2) * halves).astype(np.uint32)
    d_at = 32 * register + 4 * (row % 8) + column // 2
    c_at = d_at + 32 * len(a_slots + b_slots)
    back, element = np.argsort(d_at.ravel(), kind="stable"), np.uint32(0xFFFF if halves else WORD)

    def to_registers(matrix: Array) -> Array:
        values = (matrix << shift).take(back)
        return (values[0::2] | values[1::2] if halves else values).reshape(-1, 32)

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks_whole_warp():
            return BLOCK
        values = [r[slot] for slot in slots]
        data, undefined = stack(values, np.uint32)
        a, b, c = _codes(data.take(a_at), a_name), _codes(data.take(b_at), b_name), data.take(c_at) >> shift
        results: list[Value] = list(to_registers(warp_sums(a, b, c & element, *types, saturate)))
        if undefined is not None:  # kernels leave junk in the rows and columns that they do not store
            spoilt = np.logical_or.outer(undefined.take(a_at).any(axis=1), undefined.take(b_at).any(axis=1))
            bits = to_registers((spoilt | (undefined.take(c_at) >> shift & element != 0)) * element)
            results = [poison(*pair, 32, origin_of(*values)) for pair in zip(results, bits, strict=True)]
        for target, value in zip(targets, results, strict=True):
            r[target] = value
        return None

    return step


@family("movmatrix.sync")
def _transpose(d: Decoding) -> Step:
    d.has("aligned", "m8n8", "trans", "b16")
    destination, source = d.take(2)
    target, slot = d.target(destination), d.source(source)

    def transposed(words: Array) -> Array:
        return words.view(np.uint16).reshape(8, 8).T.copy().view(np.uint32).ravel()

    def step(s: Strand, r: list[Value]) -> int | None:
        if s.lacks_whole_warp():
            return BLOCK
        data, undefined = stack([r[slot]], np.uint32)
        bits = 0 if undefined is None else transposed(undefined)
        r[target] = poison(transposed(data), bits, 32, origin_of(r[slot]))
        return None

    return step
