"""Rounding to the narrowest formats, storing them, and the rules that reduce plain values."""

from math import inf, nan

import ml_dtypes
import numpy as np
import pytest

from bwgen import formats, tile
from bwgen.isa.formats import FORMATS
from bwgen.measure.guards import Guarded


def one_warp(interface, body, grid=1):
    @tile.kernel(f"kernel k {{ {interface} }}")
    def kernel(**tensors):
        tile.set_grid(grid)
        tile.role()(lambda: body(**tensors))

    return kernel


def test_e8m0_rounds_up_and_saturates(machine):
    def body(x, code, y):
        i = tile.lane_index()
        code[i], y[i] = x[i], tile.cast(x[i], tile.E8M0)

    cases = {1: 127, 1 + 2**-23: 128, 0.75: 127, 0: 0, -5: 0, -inf: 0, 1e-45: 0, 2**-127: 0, 1.5 * 2**-127: 1}
    cases |= {2**-126: 1, 2.0**127: 254, 3e38: 254, inf: 254, nan: 255}
    kernel = machine.build(one_warp("dim N = 1; in x: f32[N]; out code: e8m0[N]; out y: f32[N]", body))
    code, y = kernel(np.float32([*cases]))
    assert code.view(np.uint8).tolist() == [*cases.values()]
    np.testing.assert_array_equal(y, code.view(ml_dtypes.float8_e8m0fnu).astype(np.float32))


@pytest.mark.parametrize(("length", "count"), [(512, 32), (510, 16), (509, 16)])
@pytest.mark.parametrize("name", ["e2m1", "e3m2", "e2m3", "i4", "u4"])
def test_packed_rows_are_written_in_whole_bytes_and_read_back(machine, name, length, count):
    def write(x, y):
        corner = [tile.cluster_index(), tile.lane_index() * count]
        y.write_vector(corner, [value - 1 for value in x.read_vector(corner, count)])

    def read(x, y):
        corner = [tile.cluster_index(), tile.lane_index() * count]
        y.write_vector(corner, x.read_vector(corner, count))

    format = FORMATS[name]
    x = np.resize(np.float32([*np.arange(-33, 33, 1 / 16), inf, -inf]), (3, length))
    limits = (ml_dtypes.finfo if format.is_float else ml_dtypes.iinfo)(format.dtype_name)
    clipped = np.clip(x, float(limits.min), float(limits.max))
    wanted = (clipped if format.is_float else clipped.round()).astype(format.dtype_name)
    packed = Guarded(np.full((3, format.bytes_of(length)), 255, np.uint8))
    interface = f"dim N = {length}; in x: {{}}[3, N]; out y: {{}}[3, N]"
    machine.build(one_warp(interface.format("f32", name), write, 3))(x + 1, y=packed.view)
    np.testing.assert_array_equal(packed.view, formats.pack(wanted))
    assert not packed.stray(written=True).size
    y = machine.build(one_warp(interface.format(name, "f32"), read, 3))(packed.view, y=np.empty_like(x))
    np.testing.assert_array_equal(y, wanted.astype(np.float32))


@pytest.mark.parametrize("shape", [(2, 130, 6), (1, 128, 4), (3, 5, 1)])
def test_a_blocked_output_is_padded_with_zeros(machine, shape):
    def body(x, y):
        tile.clear_padding(y)
        for row in tile.loop(tile.lane_index(), x.shape[1], 32):
            for column in tile.loop(x.shape[2]):
                y[tile.cluster_index(), row, column] = x[tile.cluster_index(), row, column]

    interface = "dim B = 1, M = 1, S = 1; in x: f32[B, M, S]; out y: e8m0[B, M, S] blocked"
    x = np.exp2(np.random.default_rng(0).integers(-9, 9, shape), dtype=np.float32)
    wanted = formats.block_scales(x.astype(ml_dtypes.float8_e8m0fnu)).view(np.uint8)
    y = machine.build(one_warp(interface, body, 3))(x, y=np.full_like(wanted, 255))
    np.testing.assert_array_equal(y, wanted)


def test_vectors_are_added_at_once(machine):
    def body(x, y):
        y.write_vector([tile.lane_index() % 2 * 4], x.read_vector([tile.lane_index() * 4], 4), add=True)

    kernel, x = machine.build(one_warp("in x: f32[128]; inout y: f32[8]", body)), np.arange(128, dtype="f")
    y = Guarded(np.ones(8, "f")).view
    assert "red.global.add.v4.f32" in kernel.compiled_for(x, y).ptx
    np.testing.assert_array_equal(kernel(x, y), x.reshape(-1, 8).sum(0) + 1)


@pytest.mark.parametrize(
    ("rule", "type", "expected"),
    [
        ("MIN", "f32", np.min),
        ("MIN", "i32", np.min),
        ("ARGMAX", "f32", np.argmax),
        ("ARGMAX", "i32", np.argmax),
        ("NATURAL_LOGSUMEXP", "f32", np.logaddexp.reduce),
    ],
)
def test_a_rule_reduces_plain_values(machine, rule, type, expected):
    def body(x, y):
        merge, row, first = getattr(tile, rule), tile.cluster_index(), tile.lane_index() * 4
        state = merge.state_of(x.read_vector([row, first], 4), [first + n for n in range(4)])
        y.write([row], merge.result(tile.across_lanes(state, [1, 2, 4, 8, 16], merge)), first == 0)

    x = np.random.default_rng(0).integers(-9, 9, (8, 128)).astype("f" if type == "f32" else "i")
    x[0] = -inf if type == "f32" else -(2**31)
    if type == "f32":
        x[1, [70, 90]], x[2, [5, 6, 99]], x[3, :100], x[4], x[5] = inf, (inf, nan, nan), -inf, -3e38, 3e38
    y = machine.build(one_warp(f"in x: {type}[8, 128]; out y: f32[8]", body, 8))(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, expected(x, axis=1), rtol=1e-6)
