"""Tiles, clusters and sizes at their edges."""

import numpy as np
import pytest

import bwgen
from bwgen import tile
from bwgen.errors import ScheduleError
from bwgen.measure.guards import Guarded
from tests.support.exact import gemm, sample, spec_of
from tests.support.sweeps import sweep


@pytest.mark.parametrize("m", [1, 128, 384])
def test_a_partner_with_no_rows_still_loads_its_share_and_stores_nothing(machine, m):
    machine.exact(gemm(), machine.two_ctas(), {"M": m})


@pytest.mark.parametrize("cluster", sweep([(4, 1), (2, 2), (4, 2), (2, 4), (2, 3)], quick=[(4, 2), (2, 3)]))
def test_masks_and_byte_counts_follow_the_cluster(machine, cluster):
    schedule = machine.two_ctas(32) | {"cluster": cluster, "stages": 2}
    compiled = machine.exact(gemm(), schedule, {"M": 520, "N": 136, "K": 200})
    assert any(load.via.multicast for load in compiled.plan.loads)


def test_one_stage_is_exact(machine):
    machine.exact(gemm(), machine.two_ctas() | {"stages": 1}, {"M": 600, "K": 200}, sms=2)


@pytest.mark.parametrize("k", [1, 8, 63, 64, 65, 136])
def test_k_below_a_tile_or_just_past_one_is_exact(machine, k):
    def padded(name, array):
        return Guarded(array, padding=-array.shape[-1] % 8)

    machine.exact(gemm(), {"tile": (128, 64, 64)}, {"K": k}, place=padded)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "d, length", [("bf16", 20), ("bf16", 3), ("bf16", 65), ("f32", 127), ("f32", 130), ("e4m3", 143)]
)
@pytest.mark.each_value
def test_tma_stores_a_ragged_output_and_leaves_the_bytes_beside_it(machine, d, length, transposed):
    def in_wider_rows(name, array):
        order = (1, 0) if transposed and name == "d" else (0, 1)
        return Guarded(array, order, padding=-array.shape[order[1]] % 16 + 16)

    dims = {"M": length, "N": 40, "K": 16} if transposed else {"M": 40, "N": length, "K": 16}
    compiled = machine.exact(gemm(d=d), {"tile": (128, 128, 64)}, dims, place=in_wider_rows)
    assert compiled.plan.epilogue.outputs[0].tma


@pytest.mark.parametrize("schedule", [{}, {"split_k": 2}, {"swap": 1}], ids=str)
def test_an_update_of_a_slice_of_a_flat_buffer_leaves_its_neighbours(machine, schedule):
    spec = spec_of(
        "in a: bf16[M, K]; in b: bf16[N, K]; inout g: f32[M, N]",
        "g[m, n] = g[m, n] + sum(k, a[m, k] * b[n, k])",
    )
    machine.exact(spec, schedule, {"M": 1, "N": 5})


def test_a_kernel_built_for_whole_rows_serves_ragged_ones():
    """An exported kernel takes any size, so it cannot leave the ragged edge out."""
    kernel = bwgen.build(gemm(), "sm_90a", "sim", {"tile": (128, 128, 64), "cluster": (1, 1)}, {"N": 128})
    ragged = Guarded(np.zeros((130, 21), np.float32), padding=107).view
    assert kernel.compiled_for(**kernel.example_inputs(N=21), d=ragged).ptx == kernel.compiled.ptx


@pytest.mark.parametrize("empty", ["M", "N", "K"])
@pytest.mark.parametrize("name", ["gemm", "residual_norm", "weight_grad", "fast_f32"])
@pytest.mark.each_value
def test_an_empty_sum_is_zero_and_nothing_else_is_written(machine, name, empty):
    sizes = {"M": 40, "N": 24, "K": 16, empty: 0}
    machine.exact(
        sample(name), None, {"T" if name == "weight_grad" and d == "M" else d: n for d, n in sizes.items()}
    )


def test_a_tile_512_wide_is_two_instructions(blackwell):
    compiled = blackwell.exact(gemm(), blackwell.two_ctas(512), {"N": 520, "K": 72})
    plan, program = compiled.plan, compiled.built.program
    assert (len(plan.b), plan.geometry.instruction_n, program.tmem_columns) == (2, 256, 512)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize("a, b", [("m, k", "k, n"), ("k, m", "n, k")])
def test_each_swizzle_serves_both_majors(machine, swizzle, a, b):
    spec = spec_of(
        f"in a: f16[{a.upper()}]; in b: f16[{b.upper()}]; out d: f16[M, N]",
        f"d[m, n] = sum(k, a[{a}] * b[{b}])",
        dims="M = 136, N = 72, K = 72",
    )
    compiled = machine.exact(spec, {"tile": (128, 64, 64), "swizzle": swizzle})
    assert [(load.buffer.layout.width, load.buffer.layout.transposed) for load in compiled.plan.loads] == [
        (swizzle, a[0] == "k"),
        (swizzle, b[0] == "k"),
    ]


@pytest.mark.parametrize("n", sweep(range(8, 513, 8), quick={8, 40, 208, 264, 272}))
@pytest.mark.parametrize("name", ["gemm", "fp8_rowwise"])
def test_every_tile_width_is_exact_over_three_tiles_or_refused(machine, name, n):
    schedule, dims = {"tile": (64, n, 64)}, {"M": 8, "N": 2 * n + 8, "K": 80}
    try:
        bwgen.compile(sample(name), machine.arch, schedule)
    except ScheduleError as error:
        assert n > 256 or (name, machine.arch) == ("fp8_rowwise", "sm_90a"), error
        assert error.suggestions
    else:
        machine.exact(sample(name), schedule, dims)


@pytest.mark.parametrize("n", [64, 128, 192, 256])
@pytest.mark.parametrize("name, k", [("mxfp8", 128), ("nvfp4", 256)])
@pytest.mark.parametrize("m, group", [(128, 1), (256, 2), (128, 2)])
@pytest.mark.each_value
def test_every_scaled_tile_width_is_exact_over_three_tiles(blackwell, name, k, n, m, group):
    schedule = {"tile": (m, n, k), "cta_group": group}
    blackwell.exact(sample(name), schedule, {"M": 136, "N": 2 * n + 8, "K": k})


@pytest.mark.parametrize("m, n", [(1, 8), (17, 200), (150, 97), (256, 128), (260, 130)])
def test_boxes_that_are_cut_at_the_edge_load_the_same_tile(machine, m, n):
    schedule = {"tile": (128, 64, 64), "cta_group": 1, "cluster": (2, 1), "edge": "cut", "max_sms": 4}
    compiled = machine.exact(gemm(), schedule, {"M": m, "N": n, "K": 136})
    assert all(load.via.rest for load in compiled.plan.loads)


@pytest.mark.parametrize("in_near", [False, True])
def test_a_gate_can_swap_so_that_each_product_has_its_own_a(machine, in_near):
    near = {"a_source": "tmem" if machine.has_pairs else "registers"} if in_near else {}
    schedule = {"swap": 1, "tile": (128, 16, 64)} | near
    compiled = machine.judged(sample("swiglu_interleaved"), schedule, {"M": 20, "N": 136, "K": 136})
    assert [len(compiled.plan.along(side)) for side in (tile.ROWS, tile.COLUMNS)] == [2, 1]


def test_a_swapped_gate_has_block_scales_for_each_a(blackwell):
    spec = spec_of(
        "in x: e4m3[M, K]; in sx: e8m0[M, K / 32]; in w: e4m3[2, N, K]; in sw: e8m0[2, N, K / 32] blocked",
        "let p[g, m, n] = sum(k, x[m, k] * sx[m, k / 32] * w[g, n, k] * sw[g, n, k / 32])",
        "out y: f32[M, N]; y[m, n] = relu(p[0, m, n]) * p[1, m, n]",
        dims="M = 20, N = 72, K = 160",
    )
    assert blackwell.judged(spec, {"swap": 1}).plan.problem.more_a
