"""int64 arrays for i32 inputs, read in place."""

import numpy as np
from numpy.testing import assert_array_equal

from bwgen import tile
from tests.support.exact import sample, spec_of


def test_every_use_of_an_index_takes_int64_and_saturates(machine):
    spec = spec_of(
        "in a: bf16[M, K]; in b: bf16[N, K]; in rows: i32[M]; in c: i32[M, N]; in shift: i32[]",
        "out d: f32[M, N]; out copy: i32[M, N]",
        "d[m, n] = sum(k, a[rows[m], k] * b[n, k]) + shift[]",
        "copy[m, n] = c[m, n]",
        dims="M = 40, N = 8, K = 32",
    )
    kernel = machine.build(spec)
    narrow = kernel.example_inputs()
    wide = narrow | {name: narrow[name].astype(np.int64) for name in ("rows", "c", "shift")}
    wide["c"][0] = [2**31 - 1, 2**31, 2**32 + 5, 2**63 - 1, -(2**31), -(2**31) - 1, -(2**32) + 5, -(2**63)]
    narrow["c"][0] = [2**31 - 1] * 4 + [-(2**31)] * 4
    wide["rows"][3], narrow["rows"][3] = 2**32, -1  # out of range, though its low word is not
    for inputs in (narrow, wide, wide | {"c": np.repeat(narrow["c"], 2, 1)[:, ::2]}):
        d, copy = kernel(**inputs)
        assert_array_equal(copy, narrow["c"])
        assert_array_equal(d[3], narrow["shift"])
        assert kernel.check(**inputs).passed


def test_experts_take_int64_ends(machine):
    kernel = machine.build(sample("moe"), dims={"M": 70, "T": 30, "N": 32, "K": 64})
    narrow = kernel.example_inputs()
    wide = {name: x.astype(np.int64) if x.dtype == np.int32 else x for name, x in narrow.items()}
    assert any(x.dtype == np.int64 for x in wide.values())
    assert_array_equal(kernel(**wide), kernel(**narrow))


def test_a_tile_kernel_reads_int64_too(machine):
    @tile.kernel("kernel copy { dim M = 5\n in x: i32[M, 128]\n out y: i32[M, 128] }")
    def copy(x, y):
        tile.set_grid(x.shape[0])

        @tile.role(warps=4)
        def move():
            place = tile.cluster_index(), tile.thread_index()
            tile.store(y.row(*place), tile.load_registers(x.row(*place), tile.Layout.vector(1)))

    kernel, x = machine.build(copy), np.arange(-320, 320).reshape(5, 128) * 2**24
    assert_array_equal(kernel(x), x.clip(-(2**31), 2**31 - 1))
    assert_array_equal(kernel(np.repeat(x.astype(np.int32), 2, 1)[:, ::2]), x.astype(np.int32))
