"""One call for the tensor cores of both chips."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from bwgen.ir import ops
from bwgen.ir.values import Condition
from bwgen.isa.formats import F32, Format
from bwgen.isa.mma import Kind, as_multiplied, kinds_for
from bwgen.isa.targets import Target
from bwgen.tile import tcgen05, wgmma
from bwgen.tile.blocks import BlockTile
from bwgen.tile.layouts import Layout
from bwgen.tile.origin import check_count, misuse
from bwgen.tile.places import Access
from bwgen.tile.registers import RegisterTile, full
from bwgen.tile.shared import SharedTile
from bwgen.tile.shared_layouts import SharedLayout
from bwgen.tile.tmem import TmemTile
from bwgen.tile.trace import trace


def mma(
    accumulator: RegisterTile | TmemTile,
    a: SharedTile | RegisterTile | TmemTile,
    b: SharedTile,
    *,
    accumulate: Condition = True,
    scales: tuple[BlockTile, BlockTile] | None = None,
    metadata: BlockTile | None = None,
    rescale: int = 0,
) -> None:
    """`accumulator[m, n] += sum(k, a[m, k] * b[n, k])`, or `=` where `accumulate` is false.

    It is asynchronous, and whatever needs its result or its operands' slots waits for it. On Blackwell it
    also takes block `scales` of A and B, the `metadata` of a sparse A, and a power of two to `rescale` the
    accumulator down by. Each CTA of a pair gives its own rows of A and its own half of B. f32 is read
    as tf32.
    """
    t = trace()
    homes = ("tensor memory", TmemTile) if t.program.target.has_tmem else ("registers", RegisterTile)
    if (
        not isinstance(accumulator, homes[1])
        or not isinstance(a, SharedTile | homes[1])
        or type(b) is not SharedTile
    ):
        raise misuse(
            "wrong-place",
            f"on {t.program.target} the accumulator is in {homes[0]}, A there or in shared memory, "
            "and B in shared memory",
            fix="ask `tile.target().has_tmem`",
        )
    blocks = [*(scales or ()), *([metadata] if metadata else [])]
    for tile in (accumulator, a, b, *blocks):
        if not isinstance(tile, RegisterTile):
            tile.place.touch(Access.MMA)
    kind = _kind(t.program.target, accumulator, a, b, scales, metadata is not None)
    t.sum_bits = min(t.sum_bits, kind.sum_bits(accumulator.format))
    group, depth = t.program.cluster.cta_group, kind.k * (2 if metadata else 1)
    shapes = (
        (accumulator.shape[0], b.shape[1] // (2 if metadata else 1)),
        (accumulator.shape[1] // group, b.shape[1]),
    )
    if (a.shape, b.shape) != shapes or b.shape[1] % depth:
        sizes = ", ".join(
            f"{name} is {x.shape[0]} x {x.shape[1]}"
            for name, x in zip("DAB", (accumulator, a, b), strict=True)
        )
        fix = f"D is M x N, A is M x K and B is N x K, with K a multiple of {depth}; `.T` transposes"
        raise misuse("wrong-shape", f"these do not multiply: {sizes}", fix=fix)
    for operand in (a, b):
        if isinstance(operand, SharedTile):
            _check_readable(t.program.target, operand)
    if isinstance(accumulator, TmemTile):
        assert not isinstance(a, RegisterTile)
        tcgen05.multiply(kind, accumulator, a, b, accumulate, scales, metadata, rescale)
    elif blocks or rescale:
        raise misuse("target-lacks", f"{t.program.target} has no block scales, sparsity or rescaling")
    else:
        assert not isinstance(a, TmemTile)
        wgmma.multiply(kind, accumulator, a, b, accumulate)


def mma_group() -> AbstractContextManager[object]:
    """On Hopper, the MMAs inside are fenced, committed and waited for as one."""
    t = trace()
    return nullcontext() if t.program.target.has_tmem else t.flight.group()


def mma_wait(but: int = 0) -> None:
    """On Hopper, waits here for all MMAs `but` so many last groups, and not where a result is first needed.

    ptxas moves a wait to the top of its basic block, ahead of the work that was to overlap the MMA. So a
    loop of one lap, which ptxas cannot see through, starts a new block. While other groups run on, a branch
    would make ptxas serialise those with their A in registers.
    """
    t = trace()
    running = t.flight.groups[-but:] if but else []
    if t.flight.groups and not but:
        always = t.for_role("always", lambda: t.b.special("dynamic_smem_size") != 1)
        with t.b.loop("before_wait", until=always, unroll=True):
            t.b.emit(ops.SyncWarp())
    t.flight.wait(lambda group: group not in running)


def fragment_layout(rows: int, columns: int, operand: Format | None = None) -> Layout:
    """How this role's warps hold an accumulator on Hopper, or an A of some format."""
    role = trace().role
    if role.is_light:
        raise misuse("wrong-layout", f"it takes whole warpgroups to multiply, and `{role.name}` has none")
    check_count("rows", rows, 1024, multiple=16 * role.width // wgmma.abreast(rows, role.width))
    return wgmma.layout_of(rows, columns, role.width, 32 // operand.bits if operand else 2)


def accumulator(rows: int, columns: int, format: Format = F32) -> RegisterTile:
    """Zeros, in this role's registers."""
    return full(fragment_layout(rows, columns), 0, format, "accumulator")


def reads_transposed(target: Target, layout: SharedLayout) -> bool:
    """Whether the tensor cores can take a transposed (MN-major) tile from shared memory."""
    if layout.bits == 16:
        return True
    if not target.has_tmem or layout.format.bits < 8:
        return False
    return layout.width == 128 if layout.bits == 32 else layout.width >= 16


def as_operand(layout: SharedLayout) -> SharedLayout:
    """With the swizzle that the tensor cores need, which differs only for a transposed tf32 tile."""
    return replace(layout, atom32=layout.transposed and layout.bits == 32)


def _check_readable(target: Target, tile: SharedTile) -> None:
    layout = tile.layout
    if layout.transposed and not (reads_transposed(target, layout) and layout == as_operand(layout)):
        raise misuse(
            "wrong-layout",
            f"{target} cannot multiply a tile of {layout.format} that is {layout}",
            fix="give it a layout whose lines run along K" + ", or `tile.as_operand`" * target.has_tmem,
        )
    line, along = tile.corner[layout.along.other], tile.corner[layout.along]
    whole = layout.width * 8 // layout.bits if layout.transposed else 256 // layout.bits
    if (isinstance(line, int) and line % 8) or (isinstance(along, int) and along % whole):
        raise misuse(
            "bad-slice", f"an operand starts at a multiple of 8 lines, and of {whole} elements along them"
        )
    if not layout.transposed and layout.width < 32:
        raise misuse(
            "wrong-layout", f"an operand's rows have a swizzle of 32 bytes or more, and this is {layout}"
        )


def _kind(
    target: Target,
    accumulator: RegisterTile | TmemTile,
    a: SharedTile | RegisterTile | TmemTile,
    b: SharedTile,
    scales: tuple[BlockTile, BlockTile] | None,
    sparse: bool,
) -> Kind:
    formats = as_multiplied(a.format), as_multiplied(b.format)
    scale = (scales[0].layout.format.name, scales[0].layout.block) if scales else None
    for kind in kinds_for(*formats, scale, sparse):
        fits = kind.slot_bits == b.layout.bits == (a.pitch if isinstance(a, RegisterTile) else a.layout.bits)
        if fits and kind.name in target.kinds and kind.multiplies(*formats, accumulator.format):
            return kind
    raise misuse(
        "format",
        f"{target} cannot multiply {a.format} by {b.format} into {accumulator.format}"
        + " with these scales" * bool(scales),
        fix=f"round A with `.to(tile.{b.format.name.upper()})`" if isinstance(a, RegisterTile) else "",
    )
