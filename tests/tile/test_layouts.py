"""Layouts as plain values, against the ISA's pictures."""

import pytest

from bwgen import ProgramError, tile
from bwgen.tile import COLUMNS, ROWS, Layout, SharedLayout, TmemLayout
from bwgen.tile.shared import matrix_offsets, vectors

LAYOUTS = [
    Layout.fragment(16, 24).over_warps(12).repeated(down=2),
    Layout.fragment(32, 32, vector=4).over_warps(2, 2).repeated(across=2),
    Layout.by_row(40).over_warps(4),
    Layout.coalesced(8, 192, vector=8).over_warps(3),
    TmemLayout.accumulator(64, 128, paired=True, n=64).spread(by_row=False),
    TmemLayout.accumulator(128, 64).spread(by_row=True, warps=8),
]


def elements(layout):
    corners = [layout.corner(lane, warp) for warp in range(layout.warp_count) for lane in range(32)]
    return [(top + row, left + column) for top, left in corners for row, column in layout.cells]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_layout_holds_each_element_once(layout):
    rows, columns = layout.shape
    assert sorted(elements(layout)) == [(row, column) for row in range(rows) for column in range(columns)]


def test_an_accumulator_lies_as_wgmma_leaves_it():
    """PTX ISA, "WGMMA .m64nNk16 register fragment layout for accumulator matrix D": thread 37."""
    layout = Layout.fragment(16, 16).over_warps(4)
    top, left = layout.corner(lane=5, warp=1)
    held = [(top + row, left + column) for row, column in layout.cells]
    assert held == [(17, 2), (17, 3), (25, 2), (25, 3), (17, 10), (17, 11), (25, 10), (25, 11)]


def test_an_accumulator_is_a_16_bit_a_for_free_and_no_8_bit_one():
    accumulator = Layout.fragment(16, 32).over_warps(4)
    assert accumulator.registers_for(Layout.fragment(16, 16).over_warps(4)) == [*range(8)]
    assert accumulator.registers_for(Layout.fragment(16, 32, vector=4).over_warps(4)) is None


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_row_and_a_column_of_a_layout_give_it_back(layout):
    both = layout.collapsed(ROWS).outer(layout.collapsed(COLUMNS))
    assert sorted(both.registers_for(layout)) == [*range(len(layout.cells))]
    assert layout.collapsed(ROWS).outer(Layout.vector(4, ROWS)) is None


def test_a_part_must_be_the_same_registers_in_every_thread():
    layout = Layout.fragment(16, 32)
    assert layout.sliced(COLUMNS, 8, 24) == (Layout.fragment(16, 16), [*range(4, 12)])
    with pytest.raises(ProgramError, match="multiples of 8"):
        layout.sliced(COLUMNS, 4, 12)


def test_slices_go_across_each_part_and_then_down():
    slicing = tile.slicing_of(Layout.fragment(16, 16).over_warps(4, 2).repeated(2, 2), 8)
    corners = [slicing.whole.cells[cells[0]] for cells in slicing.cells]
    assert corners == [(row, column) for row in (0, 64) for column in (0, 8, 32, 40)]
    assert slicing.layout == Layout.fragment(16, 8)


def test_a_128_byte_swizzle_moves_each_16_bytes_by_the_number_of_its_row():
    layout = SharedLayout.of(tile.BF16, 16, 128)
    assert [layout.offset(*at) for at in ((0, 8), (1, 0), (3, 9), (9, 64))] == [16, 144, 418, 2048 + 1168]
    assert layout.T.offset(9, 3) == layout.offset(3, 9)


def banks_collide(offsets, size):
    """Shared memory serves 128 bytes of a warp's access at a time, and each bank one word."""
    together = min(128 // size, 32)
    for first in range(0, len(offsets), together):
        words = {
            word
            for offset in offsets[first : first + together]
            for word in range(offset // 4, (offset + size + 3) // 4)
        }
        if len({word % 32 for word in words}) < len(words):
            return True
    return False


@pytest.mark.parametrize("format", [tile.E4M3, tile.BF16, tile.F32])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [16, 32])
@pytest.mark.parametrize("columns", [8, 16, 32, 64])
def test_a_slice_goes_through_shared_memory_without_bank_conflicts(format, transposed, rows, columns):
    shared, layout = (
        SharedLayout.of(format, rows, columns, transposed=transposed),
        Layout.fragment(rows, columns),
    )
    length = 1 if transposed else 2
    if format.bits == 16:
        size, accesses = 16, [matrix_offsets(shared, layout, lane) for lane in range(32)]
    else:
        size = length * format.bits // 8
        accesses = [vectors(shared, layout, length, lane, layout.corner(lane)) for lane in range(32)]
    for access in zip(*accesses, strict=True):
        assert not banks_collide([offset for offset, *_ in access], size)


def test_the_check_for_bank_conflicts_sees_one():
    assert banks_collide([128 * (lane // 4) + 8 * (lane % 4) for lane in range(32)], 8)
