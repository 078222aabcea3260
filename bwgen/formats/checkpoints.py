"""The 4-bit weights of GPTQ, AWQ and compressed-tensors checkpoints, as the `w4a16` sample takes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bwgen.formats.arrays import (
    Array,
    array_of,
    bad_argument,
    blocks_of,
    checked,
    converted,
    dtype_name,
    library_of,
    padded,
    viewed,
)
from bwgen.formats.packing import packed_codes
from bwgen.isa.formats import U4

_IN_ORDER = range(8)
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # that hold a word's eight columns
_PADDED_BLOCK = 32  # where groups differ in size


class QuantizedWeight(NamedTuple):
    """`(values[n, k] - zeros[n, k // block]) * scales[n, k // block]` is the weight of `x[:, order[k]]`."""

    values: Array  # u4 [N, K], which torch holds as packed bytes
    zeros: Array  # u8 [N, K / block]
    scales: Array  # [N, K / block], of the checkpoint's type
    order: Array | None  # None if the activations stay as they are
    block: int


def from_gptq(
    qweight: Array, qzeros: Array, scales: Array, g_idx: Array | None = None, *, v2: bool = False
) -> QuantizedWeight:
    """`v2` is for the `checkpoint_format` `gptq_v2`. The format `gptq` stores each zero point less one."""
    given = _Tensors("from_gptq", qweight=qweight, qzeros=qzeros, scales=scales, g_idx=g_idx)
    qweight, scales = given.words("qweight"), given.floats("scales")
    groups, rows = scales.shape[0], qweight.shape[1]
    given.agree("scales", (groups, rows), "qweight")
    given.agree("qzeros", (groups, blocks_of(rows, 8)), "scales")
    zeros = _nibbles(given.words("qzeros"))[:, :rows]
    zeros = zeros if v2 else zeros + 1 & 15
    return _arranged(given, _nibbles(qweight.T), zeros.T, scales.T, ("qweight", "scales", "g_idx"))


def from_awq(qweight: Array, qzeros: Array, scales: Array) -> QuantizedWeight:
    """Of the version `gemm`."""
    given = _Tensors("from_awq", qweight=qweight, qzeros=qzeros, scales=scales, g_idx=None)
    qweight, scales = given.words("qweight"), given.floats("scales")
    given.agree("scales", (scales.shape[0], qweight.shape[1] * 8), "qweight")
    given.agree("qzeros", (scales.shape[0], qweight.shape[1]), "scales")
    codes, zeros = (_nibbles(each, _AWQ_NIBBLES).T for each in (qweight, given.words("qzeros")))
    return _arranged(given, codes, zeros, scales.T, ("qweight", "scales", "g_idx"))


def from_compressed_tensors(
    weight_packed: Array,
    weight_scale: Array,
    weight_zero_point: Array | None = None,
    weight_g_idx: Array | None = None,
) -> QuantizedWeight:
    """Of the format `pack-quantized` with 4 bits, in which weights and zero points are stored plus 8."""
    given = _Tensors(
        "from_compressed_tensors",
        weight_packed=weight_packed,
        weight_scale=weight_scale,
        weight_zero_point=weight_zero_point,
        weight_g_idx=weight_g_idx,
    )
    packed, scales = given.words("weight_packed"), given.floats("weight_scale")
    rows, groups = packed.shape[0], scales.shape[1]
    given.agree("weight_scale", (rows, groups), "weight_packed")
    zeros = library_of(scales).full((rows, groups), 8, device=scales.device)
    if weight_zero_point is not None:
        given.agree("weight_zero_point", (blocks_of(rows, 8), groups), "weight_scale")
        zeros = _nibbles(given.words("weight_zero_point").T).T[:rows]
    return _arranged(
        given, _nibbles(packed), zeros, scales, ("weight_packed", "weight_scale", "weight_g_idx")
    )


class _Tensors:
    """A layer's tensors by their names in the checkpoint, so that an error can say which is wrong."""

    def __init__(self, function: str, **arrays: Array | None) -> None:
        self.arrays = {name: checked(x, function, 0) for name, x in arrays.items() if x is not None}
        (first, beside), *others = self.arrays.items()
        for name, array in others:
            if library_of(array) is not library_of(beside) or array.device != beside.device:
                raise bad_argument(f"`{name}` and `{first}` are not of one library, on one device")

    def words(self, name: str) -> Array:
        return self._matrix(name, ("int32", "uint32"), "int32, with eight 4-bit codes in each")

    def floats(self, name: str) -> Array:
        return self._matrix(name, ("float16", "bfloat16", "float32"), "f16, bf16 or f32")

    def _matrix(self, name: str, types: Sequence[str], wanted: str) -> Array:
        if (array := self.arrays.get(name)) is None or dtype_name(array) not in types:
            raise bad_argument(f"`{name}` is {array if array is None else dtype_name(array)}, not {wanted}")
        if array.ndim != 2 or 0 in array.shape:
            raise bad_argument(f"`{name}` has the shape {list(array.shape)}, and must be a matrix")
        return array

    def agree(self, name: str, shape: tuple[int, ...], other: str) -> None:
        if name in self.arrays and tuple(self.arrays[name].shape) != shape:
            raise self.disagreement(name, other, f"needs {list(shape)}")

    def disagreement(self, name: str, other: str, detail: str) -> Exception:
        own, others = (list(self.arrays[each].shape) for each in (name, other))
        return bad_argument(
            f"`{name}` has the shape {own}, and `{other}` of {others} {detail}",
            "pass one layer's tensors as they are stored, from a checkpoint of 4 bits",
        )


def _nibbles(words: Array, order: Sequence[int] = _IN_ORDER) -> Array:
    """Eight columns of uint8 for each column of words."""
    codes = [converted(viewed(words, "int32") >> 4 * nibble & 15, "uint8") for nibble in order]
    return library_of(words).stack(codes, -1).reshape(words.shape[0], -1)


def _arranged(
    given: _Tensors, codes: Array, zeros: Array, scales: Array, names: tuple[str, str, str]
) -> QuantizedWeight:
    """From codes of [N, K], and zero points and scales of [N, groups]."""
    (weight, scale, index), length, groups = names, codes.shape[1], scales.shape[1]
    zeros, order = converted(zeros, "uint8"), None
    if (group_of := _group_of_each_column(given, index, weight, length, groups)) is None:
        if not (block := _block(length, groups)):
            raise given.disagreement(scale, weight, f"has {length} columns, which are not {groups} groups")
    else:
        places, kept, block = _sorted_by_group(group_of)
        zeros, scales = (each[:, array_of(kept, "int64", codes)] for each in (zeros, scales))
        if not np.array_equal(places, np.arange(length)):
            order = array_of(places.clip(0), "int64", codes)
            own_zeros = zeros[:, array_of(np.arange(len(places)) // block, "int64", codes)]
            codes = library_of(codes).where(array_of(places < 0, "bool", codes), own_zeros, codes[:, order])
    codes, zeros, scales = (padded(each, each.shape[1]) for each in (codes, zeros, scales))
    values = viewed(codes, U4.dtype_name) if library_of(codes) is np else packed_codes(codes, U4)
    return QuantizedWeight(values, zeros, scales, order, block)


def _block(length: int, groups: int) -> int | None:
    """Groups are equal, or else a power of two in size but for the last."""
    power = 1 << (blocks_of(length, groups) - 1).bit_length()
    return length // groups if length % groups == 0 else power if blocks_of(length, power) == groups else None


def _group_of_each_column(given: _Tensors, name: str, weight: str, length: int, groups: int) -> Array | None:
    if name not in given.arrays:
        return None
    given.agree(name, (length,), weight)
    if "int" not in dtype_name(given.arrays[name]):
        raise bad_argument(f"`{name}` is {dtype_name(given.arrays[name])}, not integers")
    group_of = np.array(given.arrays[name].tolist())
    if (group_of == -1).all():  # as compressed-tensors leaves it where nothing was reordered
        return None
    if len(wrong := np.flatnonzero((group_of < 0) | (group_of >= groups))):
        raise bad_argument(f"`{name}[{wrong[0]}]` is {group_of[wrong[0]]}, and there are {groups} groups")
    return group_of


def _sorted_by_group(group_of: Array) -> tuple[Array, Array, int]:
    """The old column at each new place, or -1 for padding; the group of each block; and a block's size.

    A shard along K has the scales of every group, and any number of each group's columns.
    """
    present, counts = np.unique(group_of, return_counts=True)
    columns = np.argsort(group_of, kind="stable")
    if (counts[:-1] == counts.max()).all():
        return columns, present, int(counts[0])
    blocks = -(-counts // _PADDED_BLOCK)
    places = np.full(blocks.sum() * _PADDED_BLOCK, -1)
    padding = blocks * _PADDED_BLOCK - counts
    places[np.arange(len(columns)) + np.repeat(padding.cumsum() - padding, counts)] = columns
    return places, np.repeat(present, blocks), _PADDED_BLOCK
