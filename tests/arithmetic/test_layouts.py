"""Layouts against places worked out from the PTX ISA."""

import numpy as np
import pytest

from bwgen.isa.descriptors import Swizzle
from bwgen.sim import layouts


def at(arrays, *index):
    return tuple(int(array[index]) for array in arrays)


@pytest.mark.parametrize(
    ("mode", "meant", "real"),
    [
        (Swizzle.NONE, 0x790, 0x790),
        (Swizzle.B32, 0x790, 0x780),
        (Swizzle.B64, 0x790, 0x7A0),
        (Swizzle.B128, 0x790, 0x7E0),
        (Swizzle.B128_ATOM32, 0x790, 0x7F0),
    ],
)
def test_a_swizzle_mixes_the_line_number_into_the_chunk(mode, meant, real):
    assert layouts.swizzle(np.array(meant), mode) == real


@pytest.mark.parametrize(
    ("mode", "leading", "stride", "bits", "mn_major", "index", "address"),
    [
        (Swizzle.NONE, 2048, 128, 16, False, (9, 1), 0x400 + 128 + 16 + 2048),
        (Swizzle.B128, 16, 1024, 16, False, (11, 1), 0x400 + 1024 + 3 * 128 + 32),
        (Swizzle.B32, 16, 256, 16, False, (5, 0), 0x400 + 5 * 32 + 16),
        (Swizzle.NONE, 128, 1024, 16, True, (9, 2), 0x400 + 128 + 16 + 2 * 1024),
        (Swizzle.B128, 8192, 1024, 16, True, (9, 8), 0x400 + 1024 + 128 + 8192 + 16),
        (Swizzle.B128_ATOM32, 4096, 512, 32, True, (5, 1), 0x400 + 512 + 128 + 48),
    ],
)
def test_a_descriptor_names_the_chunks_of_its_canonical_layout(
    mode, leading, stride, bits, mn_major, index, address
):
    chunks = layouts.operand_chunks(0x400, leading, stride, mode, 128, 256 // bits, bits, mn_major)
    assert chunks[index] * 16 == address
    assert len(np.unique(chunks)) == chunks.size == 128 * 2


def test_narrow_elements_are_packed_from_the_low_bits_up():
    assert layouts.unpack(np.array([0x21, 0x43], np.uint8), 4).tolist() == [1, 2, 3, 4]
    assert layouts.unpack(np.array([0x81, 0x30, 0xFC], np.uint8), 6).tolist() == [1, 2, 3, 63]


def test_the_gap_of_a_padded_chunk_is_not_read():
    chunk = np.array([0x21] * 8 + [0xFF] * 8, np.uint8)
    assert layouts.unpack_padded(chunk, 4).tolist() == [1, 2] * 8


@pytest.mark.parametrize(
    ("cta_group", "m", "cell"),
    [(1, 128, (40, 100)), (1, 64, (72, 100)), (2, 256, (40, 100)), (2, 128, (104, 36))],
)
def test_an_accumulator_element_lies_where_its_data_path_layout_puts_it(cta_group, m, cell):
    assert at(layouts.accumulator_cells(cta_group, m, 128), 40, 100) == cell


def test_a_pair_with_64_rows_each_holds_a_twice():
    assert [at(layouts.a_cells(2, 128), copy, 5, 7) for copy in range(2)] == [(5, 7), (69, 7)]


def test_scales_repeat_in_each_quarter_that_needs_them():
    assert at(layouts.a_scale_cells(1, 128), 3, 70) == (102, 2)
    assert at(layouts.b_scale_cells(2, 256, 256), 1, 200) == (40, 6)
    assert at(layouts.b_scale_cells(2, 128, 128), 1, 100) == (100, 1)
    assert layouts.scale_bytes(np.array([0x44332211], np.uint32), 2, 2).tolist() == [[0x33, 0x44]]


def test_metadata_of_wide_types_interleaves_rows_eight_apart():
    assert at(layouts.metadata_fields(16, 1), 25, 6) == (25, 1, 24)
    assert at(layouts.metadata_fields(16, 0), 25, 2) == (17, 0, 24)
    assert at(layouts.metadata_fields(8, 0), 25, 10) == (25, 1, 8)


@pytest.mark.parametrize(("bits", "k"), [(16, [0, 1, 6, 7]), (32, [0, 3]), (4, [0, 1, 2, 3, 12, 13, 14, 15])])
def test_a_metadata_code_selects_elements_halves_or_pairs(bits, k):
    assert layouts.selected_k(np.array([[0x4, 0xE]]), bits).tolist() == [k]


def test_tf32_has_only_two_metadata_codes():
    assert np.flatnonzero(layouts.legal_codes(np.arange(16), 32)).tolist() == [0x4, 0xE]


@pytest.mark.parametrize(
    ("shape", "cell"),
    [
        ("32x32b", (23, 3)),
        ("16x64b", (13, 7)),
        ("16x128b", (13, 7)),
        ("16x256b", (13, 7)),
        ("16x32bx2", (7, 11)),
    ],
)
def test_register_3_of_thread_23_is_the_cell_that_the_access_shape_gives_it(shape, cell):
    cells = layouts.access_cells(shape, 4, split_offset=8 if shape == "16x32bx2" else 0)
    assert at(cells, 3, 23) == cell
    assert len(np.unique(cells.lane * 512 + cells.column)) == cells.lane.size


@pytest.mark.parametrize(
    ("shape", "multicast", "row", "lanes"),
    [
        ("128x256b", None, 99, [99]),
        ("64x128b", "warpx2::02_13", 35, [35, 99]),
        ("64x128b", "warpx2::01_23", 35, [67, 99]),
        ("32x128b", "warpx4", 3, [3, 35, 67, 99]),
    ],
)
def test_a_copy_sends_a_row_to_the_lanes_of_its_multicast(shape, multicast, row, lanes):
    assert layouts.copy_cells(shape, multicast).lane[:, row, 0].tolist() == lanes


def test_wgmma_fragments_give_each_quad_two_rows():
    assert divmod(layouts.wgmma_accumulator(64)[7, 37], 64) == (25, 11)
    assert divmod(layouts.wgmma_a_words()[25, 5], 128) == (3, 37)


def test_a_transposed_matrix_gives_each_thread_part_of_a_column():
    assert layouts.matrix_bytes("m8n8", 2, False)[1, 5].tolist() == [148, 149, 150, 151]
    assert layouts.matrix_bytes("m8n8", 2, True)[1, 5].tolist() == [162, 163, 178, 179]
