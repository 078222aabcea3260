"""Blackwell's MMA, and its copies: one thread issues them, and they complete in that order."""

from __future__ import annotations

from bwgen.ir import ops
from bwgen.ir.values import Address, Condition, Int, at
from bwgen.isa.descriptors import INSTRUCTION_DESCRIPTORS, Swizzle
from bwgen.isa.mma import K_BYTES, Kind, as_multiplied, legal_m, legal_n
from bwgen.tile.blocks import BlockTile
from bwgen.tile.descriptors import descriptor, operand_descriptor
from bwgen.tile.origin import misuse
from bwgen.tile.places import Access
from bwgen.tile.shared import SharedTile
from bwgen.tile.tmem import TmemTile
from bwgen.tile.trace import trace

_A_COLUMNS = K_BYTES // 4  # of tensor memory, that one instruction reads of A


def multiply(
    kind: Kind,
    accumulator: TmemTile,
    a: SharedTile | TmemTile,
    b: SharedTile,
    accumulate: Condition,
    scales: tuple[BlockTile, BlockTile] | None,
    metadata: BlockTile | None,
    rescale: int,
) -> None:
    t, group = trace(), _cta_group()
    _check(kind, accumulator, a, metadata is not None)
    table, depth = INSTRUCTION_DESCRIPTORS[kind.name], kind.k * (2 if metadata else 1)
    fields: dict[str, object] = {
        "sparse": int(metadata is not None),
        "a_type": as_multiplied(a.format),
        "b_type": as_multiplied(b.format),
        "a_mn_major": int(isinstance(a, SharedTile) and a.layout.transposed),
        "b_mn_major": int(b.layout.transposed),
        "n": accumulator.shape[1],
        "m": accumulator.shape[0] * group,
    }
    first = b.corner[1]
    if (scales or metadata) and not isinstance(first, int):
        raise misuse("gpu-value", "with scales or metadata, Python must know where along K an MMA starts")
    with t.b.elected():
        for block in range(b.shape[1] // depth):
            addresses: tuple[Address, ...] = ()
            own: dict[str, object] = {"d_type": accumulator.format}
            if scales:
                number = (first + block * depth) // scales[0].layout.block
                own = {
                    "scale_type": scales[0].layout.format,
                    "a_scale_id": number % 4,
                    "b_scale_id": number % 4,
                }
                addresses = tuple(_scales(each, number) for each in scales)
            with t.hoisted():
                title = f"instruction descriptor, kind {kind.name}"
                instruction = t.b.descriptor("instruction", title, table, **fields, **own)
            codes = None
            if metadata:
                codes, selector = _metadata(kind, metadata, first // depth + block, b.layout.columns // depth)
                if not scales:
                    instruction = instruction | selector << table.fields["selector"].low
            t.b.emit(
                ops.Mma(
                    group,
                    kind.name,
                    at(accumulator.address),
                    operand_descriptor(a, 0, block * kind.k)
                    if isinstance(a, SharedTile)
                    else at(a.address + block * _A_COLUMNS),
                    operand_descriptor(b, 0, block * depth),
                    instruction,
                    t.b.held(block > 0 or accumulate),
                    codes,
                    addresses,
                    scales[0].layout.block * kind.k // depth if scales else 0,
                    0 if block else rescale,
                )
            )


def copy_to_tmem(destination: TmemTile | BlockTile, source: SharedTile | BlockTile) -> None:
    """An A of 128 rows, or blocks. It is ordered with this thread's MMAs, so one buffer serves all stages."""
    t, group = trace(), _cta_group()
    for tile in (destination, source):
        tile.place.touch(Access.MMA)
    with t.b.elected():
        if isinstance(source, BlockTile) and destination.layout == source.layout.copied:
            blocks = source.layout
            for number in range(blocks.row_blocks * blocks.groups):
                # The blocks of one group along K must be neighbours, though they are not in the stage.
                row_block, depth = divmod(number, blocks.groups)
                column = destination.place.address + 4 * (depth * blocks.row_blocks + row_block)
                origin = descriptor(
                    "blocks", source.place, 16, 128, Swizzle.NONE, number * blocks.block_bytes
                )
                t.b.emit(ops.CopyToTmem(at(column), origin, blocks.copy_shape, group))
            return
        if not (
            isinstance(source, SharedTile)
            and isinstance(destination, TmemTile)
            and (source.shape, source.format, source.layout.bits)
            == (destination.shape, destination.format, destination.layout.bits)
            and source.shape[0] == 128
            and not source.layout.transposed
        ):
            raise misuse(
                "wrong-layout", "a copy takes 128 rows that run along K, or blocks, to a tile of their kind"
            )
        unpack = {4: ".b8x16.b4x16_p64", 6: ".b8x16.b6x16_p32"}.get(source.format.bits, "")
        shape, length = "128x256b" + unpack * (source.layout.bits == 8), K_BYTES * 8 // source.layout.bits
        for block in range(source.shape[1] // length):
            origin = operand_descriptor(source, 0, block * length)
            t.b.emit(ops.CopyToTmem(at(destination.address + block * _A_COLUMNS), origin, shape, group))


def _cta_group() -> ops.CtaGroup:
    t = trace()
    if t.role.warps > 1:
        raise misuse(
            "wrong-place", f"one thread issues Blackwell's MMAs, so `{t.role.name}` must have one warp"
        )
    if t.program.cluster.cta_group == 1:
        return 1
    if t.role.ctas == "every":
        raise misuse(
            "wrong-place", "only a pair's leader multiplies", fix="declare the role `tile.MMA` in a pipeline"
        )
    return 2


def _check(kind: Kind, accumulator: TmemTile, a: SharedTile | TmemTile, sparse: bool) -> None:
    group, (rows, n) = trace().program.cluster.cta_group, accumulator.shape
    in_tmem = isinstance(a, TmemTile)
    widths = legal_n(kind, group, coarse=in_tmem or (sparse and kind.slot_bits == 8))
    if rows * group not in legal_m(kind, group, sparse) or n not in widths:
        heights, step = " or ".join(map(str, legal_m(kind, group, sparse))), widths[-1] - widths[-2]
        cause = f"its M is {heights}, and its N a multiple of {step} up to {widths[-1]}"
        raise misuse("wrong-shape", f"an MMA cannot be {rows * group} x {n}", cause=cause)
    paired = group == 2 and rows == 64
    if (
        accumulator.layout.bits != 32
        or accumulator.layout.fold != n * paired
        or (isinstance(a, TmemTile) and a.layout.paired != paired)
    ):
        fix = f"make it with `TmemLayout.accumulator` or `.operand`, and `paired={group == 2}`"
        raise misuse("wrong-layout", "a tile in tensor memory does not lie as this MMA needs", fix=fix)


def _scales(scales: BlockTile, number: Int) -> Address:
    return at(scales.place.address + (number // 4 * 4 * scales.layout.row_blocks + scales.row // 32))


def _metadata(kind: Kind, metadata: BlockTile, block: Int, blocks: int) -> tuple[Address, Int]:
    """Its address, which is even, and the selector. An MMA reads one column, or two if narrow."""
    column = (metadata.step * blocks + block) * (2 if kind.slot_bits <= 8 else 1)
    odd = column % 2 if blocks % 2 else block % 2 * (kind.slot_bits > 8)
    return at(metadata.place.address + (column - odd)), odd
