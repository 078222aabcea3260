"""One tensor-core instruction as vector code for the host, through LLVM.

Products and their cut sums are exact in float64, which also gives NaN and infinity their rules.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from bwgen.isa.formats import F16, Format

LANES = 16  # columns of D in one vector
ABSENT = -4096  # the exponent of a zero: no sum that includes it can be the largest


@dataclass(frozen=True, slots=True)
class Rule:
    group: int  # products that are summed exactly into one term
    alignment: int  # F: the bits kept below the largest exponent
    least_exponent: int
    result: Format
    result_fraction: int


_TYPES = {"D": "double", "F": "float", "H": "i16", "W": "i32", "Q": "i64"}

# In this text $D, $F, $H, $W and $Q are vectors of those types.
_PRELUDE = """
declare $D @llvm.trunc.v16f64($D)
declare $D @llvm.rint.v16f64($D)
declare $H @llvm.smax.v16i16($H, $H)
declare $Q @llvm.smax.v16i64($Q, $Q)
"""


def _splat(name: str, letter: str, scalar: str) -> str:
    return f"""
  %{name}.one = insertelement ${letter} poison, {_TYPES[letter]} {scalar}, i32 0
  %{name} = shufflevector ${letter} %{name}.one, ${letter} poison, $W zeroinitializer"""


def _power_of_two(name: str, biased: str) -> str:
    return f"""
  %{name}.bits = shl $Q {biased}, splat (i64 52)
  %{name} = bitcast $Q %{name}.bits to $D"""


def _factors(letter: str, k: int, sparse: bool) -> str:
    """Load the k-th values (D) or exponents (H): one of A in every lane, and a vector of B."""
    scalar, name = _TYPES[letter], f"{letter}{k}"
    return f"""
  %a{name}.at = getelementptr {scalar}, ptr %a{letter}.row, i64 {k}
  %a{name}.scalar = load {scalar}, ptr %a{name}.at{_splat(f"a{name}", letter, f"%a{name}.scalar")}
  %b{name}.at = getelementptr ${letter}, ptr %b{letter}.block, i64 {f"%k{k}" if sparse else k}
  %b{name} = load ${letter}, ptr %b{name}.at, align 2"""


def _selection(k: int) -> str:
    return f"""
  %k{k}.at = getelementptr i8, ptr %selected.row, i64 {k}
  %k{k}.byte = load i8, ptr %k{k}.at
  %k{k} = zext i8 %k{k}.byte to i64"""


def _largest_exponent(rule: Rule, depth: int, sparse: bool) -> str:
    """Define %top{depth}, which is E."""
    text = f"""
  %c.shifted = lshr $W %c.bits, splat (i32 23)
  %c.short = trunc $W %c.shifted to $H
  %c.field = and $H %c.short, splat (i16 255)
  %c.unbiased = sub $H %c.field, splat (i16 127)
  %c.normal = call $H @llvm.smax.v16i16($H %c.unbiased, $H splat (i16 {rule.result.least_exponent}))
  %c.lowered = sub $H %c.normal, %lowering
  %c.is_zero = fcmp oeq $F %c.single, zeroinitializer
  %c.exponent = select <16 x i1> %c.is_zero, $H splat (i16 {ABSENT}), $H %c.lowered
  %top0 = call $H @llvm.smax.v16i16($H %c.exponent, $H splat (i16 {rule.least_exponent}))"""
    for k in range(depth):
        text += f"""{_selection(k) if sparse else ""}{_factors("H", k, sparse)}
  %exponent{k} = add $H %aH{k}, %bH{k}
  %top{k + 1} = call $H @llvm.smax.v16i16($H %top{k}, $H %exponent{k})"""
    return text


def _cut_sum(rule: Rule, depth: int, sparse: bool) -> str:
    """Define %sum: the terms, each cut to whole quanta of 2^(E - F)."""
    text = f"""
  %top = sext $H %top{depth} to $Q
  %quantum.field = add $Q %top, splat (i64 {1023 - rule.alignment})
  {_power_of_two("quantum", "%quantum.field")}
  %inverse.field = sub $Q splat (i64 2046), %quantum.field{_power_of_two("inverse", "%inverse.field")}
  %c.double = fpext $F %c.single to $D
  %c = fmul $D %c.double, %c.factor
  %c.quanta = fmul $D %c, %inverse
  %count0 = call $D @llvm.trunc.v16f64($D %c.quanta)"""
    for first in range(0, depth, rule.group):
        term = f"%product{first}"
        for k in range(first, first + rule.group):
            text += f"{_factors('D', k, sparse)}\n  %product{k} = fmul $D %aD{k}, %bD{k}"
            if k > first:
                text += f"\n  %group{k} = fadd $D {term}, %product{k}"
                term = f"%group{k}"
        text += f"""
  %quanta{first} = fmul $D {term}, %inverse
  %whole{first} = call $D @llvm.trunc.v16f64($D %quanta{first})
  %count{first + rule.group} = fadd $D %count{first}, %whole{first}"""
    return f"{text}\n  %sum = fmul $D %count{depth}, %quantum"


def _rounding(rule: Rule) -> str:
    """Define %d.bits: the sum in the result's precision, as the bits of an f32."""
    least = 1023 + rule.result.least_exponent
    return f"""
  %sum.bits = bitcast $D %sum to $Q
  %sum.shifted = lshr $Q %sum.bits, splat (i64 52)
  %sum.field = and $Q %sum.shifted, splat (i64 2047)
  %sum.normal = call $Q @llvm.smax.v16i64($Q %sum.field, $Q splat (i64 {least}))
  %ulp.field = sub $Q %sum.normal, splat (i64 {rule.result_fraction}){_power_of_two("ulp", "%ulp.field")}
  %per_ulp.field = sub $Q splat (i64 2046), %ulp.field{_power_of_two("per_ulp", "%per_ulp.field")}
  %ulps = fmul $D %sum, %per_ulp
  %ulps.whole = call $D @llvm.{"rint" if rule.result is F16 else "trunc"}.v16f64($D %ulps)
  %d.double = fmul $D %ulps.whole, %ulp
  %d.signed = fptrunc $D %d.double to $F
  %d = fadd $F %d.signed, zeroinitializer ; a zero is +0
  %d.is_nan = fcmp uno $F %d, %d
  %d.raw = bitcast $F %d to $W
  %d.bits = select <16 x i1> %d.is_nan, $W splat (i32 {0x7FFFFFFF}), $W %d.raw"""


def _module(rule: Rule, depth: int, b_depth: int, sparse: bool) -> str:
    text = f"""{_PRELUDE}
define void @sums(i64 %m, i64 %n, i64 %scale_d, ptr %aD, ptr %aH, ptr %bD, ptr %bH, ptr %words
                  {", ptr %selected" if sparse else ""}) {{
entry:
  %scale_d.short = trunc i64 %scale_d to i16{_splat("lowering", "H", "%scale_d.short")}
  %factor.field = sub i64 1023, %scale_d{_splat("factors", "Q", "%factor.field")}
  {_power_of_two("c.factor", "%factors")}
  br label %each_block
each_block:
  %column = phi i64 [0, %entry], [%column.next, %block_done]
  %b.first = mul i64 %column, {b_depth}
  %bD.block = getelementptr double, ptr %bD, i64 %b.first
  %bH.block = getelementptr i16, ptr %bH, i64 %b.first
  br label %each_row
each_row:
  %row = phi i64 [0, %each_block], [%row.next, %each_row]
  %a.first = mul i64 %row, {depth}
  %aD.row = getelementptr double, ptr %aD, i64 %a.first
  %aH.row = getelementptr i16, ptr %aH, i64 %a.first
  {"%selected.row = getelementptr i8, ptr %selected, i64 %a.first" if sparse else ""}
  %row.first = mul i64 %row, %n
  %word = add i64 %row.first, %column
  %word.at = getelementptr i32, ptr %words, i64 %word
  %c.bits = load $W, ptr %word.at, align 4
  %c.single = bitcast $W %c.bits to $F
  {_largest_exponent(rule, depth, sparse)}{_cut_sum(rule, depth, sparse)}{_rounding(rule)}
  store $W %d.bits, ptr %word.at, align 4
  %row.next = add i64 %row, 1
  %more_rows = icmp slt i64 %row.next, %m
  br i1 %more_rows, label %each_row, label %block_done
block_done:
  %column.next = add i64 %column, {LANES}
  %more_blocks = icmp slt i64 %column.next, %n
  br i1 %more_blocks, label %each_block, label %done
done:
  ret void
}}"""
    for letter, scalar in _TYPES.items():
        text = text.replace(f"${letter}", f"<{LANES} x {scalar}>")
    return text


def _host() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name implies most
        features = ""
    return llvm.Target.from_default_triple().create_target_machine(llvm.get_host_cpu_name(), features)


@cache
def compiled(rule: Rule, depth: int, b_depth: int, sparse: bool) -> Callable[..., None]:
    """sums(m, n, scale_d, a_values, a_exponents, b_values, b_exponents, words[, selected]), given addresses.

    A is [m, depth] and B is [n // LANES, b_depth, LANES], values as float64 and exponents as int16. The f32
    words [m, n] hold c and receive d.
    """
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_module(rule, depth, b_depth, sparse)), _host())
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3, *[ctypes.c_void_p] * (5 + sparse))
    function: Any = signature(engine.get_function_address("sums"))
    function.engine = engine  # which owns the code
    return function  # type: ignore[no-any-return]
