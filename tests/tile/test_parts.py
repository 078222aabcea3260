"""Each part in the uses that no spec makes of it."""

from math import inf

import numpy as np
import pytest

import bwgen
from bwgen import tile
from bwgen.measure.guards import Guarded
from bwgen.tile import COLUMNS, CP_ASYNC, MMA, ROWS, THREADS, TMA, Layout
from tests.support.exact import gemm, spec_of

FORMATS = {format.name: format for format in (tile.F32, tile.BF16, tile.F16, tile.E4M3, tile.I8, tile.I32)}
LAYOUTS = {
    "fragments": Layout.fragment(16, 32).over_warps(4),
    "rows": Layout.by_row(16).over_warps(2, 2),
    "coalesced": Layout.coalesced(16, 32, 4).over_warps(4),
}
VIEWS = {
    "dense": lambda name, array: Guarded(array),
    "transposed": lambda name, array: Guarded(array, list(reversed(range(array.ndim)))),
    "unaligned": lambda name, array: Guarded(array, padding=1, shift=1),
}


def copy_of(format, role="out", equation="y[m, n] = x[m, n]"):
    return spec_of(f"in x: {format}[M, N]; {role} y: {format}[M, N]", equation, dims="M = 80, N = 48")


def simply(interface, body, warps=4):
    """A kernel whose one role is given each tile of 64 x 32."""

    @tile.kernel(interface)
    def kernel(**tensors):
        scheduler = tile.Scheduler((*tensors["x"].shape, 1), (64, 32, 1))

        @tile.role(warps)
        def each():
            for work in scheduler:
                body(work, **tensors)

    return kernel


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("format", "layout"), [*zip(FORMATS, [*LAYOUTS] * 2, strict=True)])
def test_registers_load_and_store_any_view(machine, format, layout, view):
    def body(work, x, y):
        corner = work.row, work.column
        tile.store(y.at(*corner), tile.load_registers(x.at(*corner), LAYOUTS[layout]))

    machine.exact(simply(copy_of(format), body), place=VIEWS[view])


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("format", "layout"), [*zip(FORMATS, [*reversed(LAYOUTS)] * 2, strict=True)])
def test_a_tile_goes_through_a_pipeline_and_a_staging_in_any_view(machine, format, layout, view):
    @tile.kernel(copy_of(format))
    def kernel(x, y):
        scheduler = tile.Scheduler((*x.shape, 1), (64, 32, 1), "dynamic", max_sms=1)

        @tile.role()
        def load():
            for work in scheduler:
                with stages.produce() as (buffer,):
                    tile.load(buffer, x.at(work.row, work.column))

        @tile.role(4)
        def store():
            for work in scheduler:
                with stages.consume() as (buffer,):
                    values = buffer.load(LAYOUTS[layout])
                results.store((y.at(work.row, work.column), values))

        buffer, anyhow = tile.Buffer("x", x.shared_layout(64, 32)), TMA | CP_ASYNC | THREADS
        stages = tile.Pipeline("stages", 2, buffer, producers={load: anyhow}, consumers={store: THREADS})
        results = tile.Staging(store, tile.Output.of(y, *LAYOUTS[layout].of_warp.shape))

    compiled = machine.exact(kernel, place=VIEWS[view])
    assert compiled.ptx.count("cp.async.bulk.tensor") >= 2 * (view != "unaligned")


def loaded_by_a_warpgroup(gathers):
    tensors = "in x: bf16[T, 64]; in token: i32[M]; out y: bf16[M, 64]"

    @tile.kernel(spec_of(tensors, "y[m, n] = x[token[m], n]", dims="T = 30, M = 80"))
    def kernel(x, token, y):
        tile.set_grid(tile.ceil_div(y.shape[0], 64))

        @tile.role(4)
        def load():
            window = x.at(tile.cluster_index() * 64, 0)
            with stages.produce() as (buffer,):
                tile.load(buffer, window.through(token) if gathers else window)

        @tile.role(4)
        def store():
            with stages.consume() as (buffer,):
                values = buffer.load(Layout.fragment(16, 64).over_warps(4))
            tile.store(y.at(tile.cluster_index() * 64, 0), values)

        buffer = tile.Buffer("x", x.shared_layout(64, 64))
        stages = tile.Pipeline(
            "stages", 1, buffer, producers={load: TMA | CP_ASYNC}, consumers={store: THREADS}
        )

    return kernel


def test_a_warpgroup_gathers_by_tma_where_the_chip_can_but_loads_no_whole_box(machine):
    assert ("gather4" in machine.exact(loaded_by_a_warpgroup(gathers=True)).ptx) == machine.has_pairs
    with pytest.raises(tile.ProgramError, match="`load` must have one warp"):
        machine.exact(loaded_by_a_warpgroup(gathers=False))


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("view", ["dense", "unaligned"])
@pytest.mark.parametrize("format", ["f32", "bf16", "f16", "i32"])
def test_a_store_can_add(machine, format, view, staged):
    @tile.kernel(copy_of(format, "inout", "y[m, n] = y[m, n] + 2 * x[m, n]"))
    def kernel(x, y):
        scheduler = tile.Scheduler((*x.shape, 2), (64, 32, 1), split_k=2)

        @tile.role(4)
        def add():
            for work in scheduler:
                window = y.at(work.row, work.column)
                values = tile.load_registers(x.at(work.row, work.column), LAYOUTS["fragments"])
                results.store((window, values)) if staged else tile.store(window, values, add=True)

        results = tile.Staging(add, tile.Output.of(y, 16, 32, add=True))

    ptx = machine.exact(kernel, place=VIEWS[view]).ptx
    assert ("cp.reduce.async.bulk" in ptx) == (staged and view == "dense")


@pytest.mark.parametrize("by_tma", [False, True])
def test_stagings_take_turns_in_the_same_slots(machine, by_tma):
    tensors = "in x: bf16[M, N]; out y: f32[M, N]; out z: bf16[M, N]; out w: bf16[M, N]"

    @tile.kernel(spec_of(tensors, "y[m, n] = x[m, n]", "z[m, n] = 2 * x[m, n]", "w[m, n] = 4 * x[m, n]"))
    def kernel(x, y, z, w):
        scheduler = tile.Scheduler((*x.shape, 1), (64, 32, 1))

        @tile.role(4)
        def store():
            for work in scheduler:
                values = tile.load_registers(x.at(work.row, work.column), LAYOUTS["fragments"])
                for number, (staging, tensor) in enumerate(zip((first, *others), (y, z, w), strict=True)):
                    staging.store((tensor.at(work.row, work.column), values * 2.0**number))

        first = tile.Staging(store, tile.Output.of(y, 16, 32))
        others = [tile.Staging(store, tile.Output.of(t, 16, 32, tma=by_tma), over=first) for t in (z, w)]

    assert machine.exact(kernel).launch.shared_bytes < 4 * 2 * 16 * 32 * (4 + 2)


def test_tanh_by_ratio_is_within_the_tolerance_of_tanh_from_zero_to_its_tails(machine):
    def body(work, x, y):
        values = tile.load_registers(x.at(work.row, work.column), LAYOUTS["rows"])
        tile.store(y.at(work.row, work.column), tile.tanh_by_ratio(values))

    sizes = np.r_[np.linspace(0, 10, 1800), np.geomspace(1e-37, 1e38, 118), inf, np.nan]
    x = np.r_[sizes, -sizes].astype(np.float32).reshape(80, 48)
    kernel = machine.build(simply(copy_of("f32", equation="y[m, n] = tanh(x[m, n])"), body))
    assert kernel.check(x).passed and np.nanmax(abs(kernel(x))) == 1


def test_rows_are_scattered_and_those_out_of_range_dropped(machine):
    def body(work, x, slot, y):
        values = tile.load_registers(x.at(work.row, work.column), LAYOUTS["coalesced"])
        tile.store(y.at(work.row, work.column).through(slot), values, add=True)

    kernel = machine.build(simply(spec_of("in x: f32[M, N]; in slot: i32[M]; inout y: f32[K, N]"), body))
    x, slot = np.arange(70 * 40, dtype=np.float32).reshape(70, 40), np.arange(70, dtype=np.int32) % 12 - 1
    expected = np.ones((10, 40), np.float32)
    np.add.at(expected, slot[(slot >= 0) & (slot < 10)], x[(slot >= 0) & (slot < 10)])
    np.testing.assert_array_equal(kernel(x, slot, np.ones((10, 40), np.float32)), expected)


@pytest.mark.parametrize("layout", ["fragments", "coalesced"])
def test_rows_and_columns_broadcast_and_each_is_written_once(machine, layout):
    def body(work, x, bias, top, y):
        full = LAYOUTS[layout]
        values = tile.load_registers(x.at(work.row, 0), full) + tile.load_registers(
            bias.row(0), full.collapsed(ROWS)
        )
        below = tile.indices(full, ROWS) + work.row >= tile.indices(full, COLUMNS)
        partial = tile.reduce(tile.where(below, values, 0.0), COLUMNS, lanes=False)
        tile.store(top.column(work.row), tile.reduce(partial, COLUMNS), add=True)
        tile.store(y.at(work.row, 0), abs(values) - tile.reduce(values, COLUMNS, tile.MAX))

    tensors = "in x: f32[M, 32]; in bias: bf16[32]; inout top: f32[M]; out y: f32[M, 32]"
    kernel = machine.build(simply(spec_of(tensors, dims="M = 100"), body))
    x, bias = (
        np.arange(3200, dtype=np.float32).reshape(100, 32) % 7 - 3,
        kernel.example_inputs()["bias"].round(),
    )
    top, y = kernel(x, bias.astype("bfloat16"), np.ones(100, np.float32))
    values = x + bias.astype(np.float32)
    np.testing.assert_array_equal(top, 1 + np.tril(values).sum(1))
    np.testing.assert_array_equal(y, abs(values) - values.max(1, keepdims=True))


def test_a_window_may_start_at_any_element_and_end_early(machine):
    def body(work, x, shift, y):
        source = x.at(work.row, work.column + shift[()]).unaligned().until(x.shape[0] - 3, x.shape[1])
        tile.store(y.at(work.row, work.column), tile.load_registers(source, LAYOUTS["rows"]))

    kernel = machine.build(simply(spec_of("in x: f32[M, N]; in shift: i32; out y: f32[M, N]"), body))
    x = np.arange(40 * 64, dtype=np.float32).reshape(40, 64)
    np.testing.assert_array_equal(kernel(x, 1), np.pad(x[:-3, 1:], ((0, 3), (0, 1))))


@pytest.mark.parametrize(("start", "stop", "laps"), [(5, 5, 0), (9, 2, 0), (-3, 4, 3), (0, 1, 1)])
def test_a_loop_takes_the_laps_that_range_does(machine, start, stop, laps):
    @tile.kernel("kernel laps { dim N = 4; in start: i32; in stop: i32; in x: f32[N]; out y: i32[2] }")
    def kernel(start, stop, x, y):
        tile.set_grid(1)

        @tile.role()
        def count():
            total = tile.variable(0)
            for _ in tile.loop(start[()], stop[()], 3):
                total += 1
            y[0], y[1] = total, tile.cast(x.shape[0] * 2 == 8, tile.I32)

    assert machine.build(kernel)(start, stop, np.zeros(4, np.float32)).tolist() == [laps, 1]


def test_nested_extremes_keep_their_negations(machine):
    @tile.kernel(
        "kernel k { in x: i32[3, 32]; out y: i32[32]; y[i] = minimum(minimum(-x[0, i], x[1, i]), x[2, i]) }"
    )
    def kernel(x, y):
        tile.set_grid(1)

        @tile.role()
        def find():
            i = tile.lane_index()
            y[i] = tile.least(tile.least(-x[0, i], x[1, i]), x[2, i])

    assert "prmt" in machine.exact(kernel).ptx


@pytest.mark.parametrize(("kind", "parts"), [("static", 5), ("stream_k", 4)])
def test_the_parts_of_a_softmax_merge_though_some_have_seen_nothing(machine, kind, parts):
    @tile.kernel("kernel k { dim K = 20; in s: f32[32, K]; in v: f32[K, 8]; out y: f32[32, 8] }")
    def kernel(s, v, y):
        scheduler = tile.Scheduler((32, 8, s.shape[1]), (32, 8, 1), kind, split_k=parts)

        @tile.role()
        def attend():
            row, column = Layout.by_row(8), Layout.by_row(1)
            for work in scheduler:
                state = tile.full(column, -inf), tile.full(column, 0), tile.full(row, 0)
                for step in work.steps:
                    score = tile.load_registers(s.at(0, step), column)
                    value = tile.load_registers(v.at(step, 0), row.collapsed(ROWS))
                    for old, new in zip(state, tile.SOFTMAX.join(state, (score, 1.0, value)), strict=True):
                        old.set(new)
                with tile.combined(scheduler, work, *state, merge=tile.SOFTMAX) as (_, total, weighted):
                    tile.store(y.at(0, 0), weighted / total)

    rng = np.random.default_rng(0)
    s, v = rng.normal(0, 20, (32, 20)).astype(np.float32), rng.normal(size=(20, 8)).astype(np.float32)
    s[:, :10] = -inf
    weights = np.exp2(s - s.max(1, keepdims=True), dtype=np.float64)
    np.testing.assert_allclose(
        machine.build(kernel)(s, v), weights @ v / weights.sum(1, keepdims=True), atol=1e-5
    )


@pytest.mark.parametrize("side", [ROWS, COLUMNS])
def test_a_logsumexp_merges_across_warps_and_tiles(machine, side):
    @tile.kernel(spec_of(f"in x: f32[M, N]; out y: f32[{'NM'[side]}]", dims="M = 150, N = 70"))
    def kernel(x, y):
        scheduler, layout = tile.Scheduler((*x.shape, 1), (64, 32, 1), never_empty=True), LAYOUTS["fragments"]

        @tile.role(4)
        def merge():
            reducer = tile.Reducer(scheduler, layout, 16, side, tile.LOGSUMEXP)
            for work in scheduler:
                reducer.start(work)
                for piece in tile.slices(
                    tile.load_registers(x.at(work.row, work.column), layout), columns=16
                ):
                    reducer.add(piece, *piece.load(), tile.full(piece.layout, 1))
                reducer.finish(lambda at, state, guard: y.write([at], state[0] + tile.log2(state[1]), guard))

    x = np.random.default_rng(1).normal(-300, 30, (150, 70)).astype(np.float32)
    np.testing.assert_allclose(machine.build(kernel)(x), np.logaddexp2.reduce(x, axis=int(side)), rtol=1e-6)


@pytest.mark.parametrize(
    ("rows", "warps", "by_row"),
    [(128, 4, False), (128, 4, True), (128, 8, False), (128, 8, True), (64, 4, False)],
)
def test_an_operand_overwrites_the_accumulator_that_it_came_from(blackwell, rows, warps, by_row):
    """As attention keeps P over S. Both layouts of tensor memory meet a real MMA, at each end."""
    tensors = f"in a: bf16[{rows}, 64]; in b: bf16[64, 64]; out d: f32[{rows}, 64]"
    equations = "let h[m, i] = bf16(sum(k, a[m, k] * b[i, k])); d[m, n] = sum(i, h[m, i] * b[n, i])"

    @tile.kernel(spec_of(tensors, equations, dims="Z = 1"))
    def kernel(a, b, d):
        tile.set_grid(1)
        a_tile, b_tile = tile.allocate(
            "operands", *(tile.Buffer(x.name, x.shared_layout(*x.shape)) for x in (a, b))
        )
        accumulator, operand = (
            tile.TmemLayout.accumulator(rows, 64),
            tile.TmemLayout.operand(tile.BF16, rows, 64),
        )

        @tile.role()
        def multiply():
            met.sync()
            with results.produce() as (first,):
                tile.mma(first, a_tile, b_tile, accumulate=False)
            with results.produce() as (rewritten,), finals.produce() as (second,):
                tile.mma(second, rewritten.alias(operand, 32), b_tile, accumulate=False)

        @tile.role(warps)
        def threads():
            tile.load(a_tile, a.at(0, 0))
            tile.load(b_tile, b.at(0, 0))
            met.sync()
            with results.consume() as (first,):
                values = first.load(first.by_row() if by_row else first.fragments())
                read.sync()
                first.alias(operand, 32).store(values)
            with finals.consume() as (second,), results.consume():
                tile.store(d.at(0, 0), second.load(second.by_row() if by_row else second.fragments()))

        ends, hidden = (
            {"producers": {multiply: MMA}, "consumers": {threads: THREADS}},
            tile.Buffer("h", accumulator),
        )
        results, finals = (
            tile.Pipeline("first", 1, hidden, **ends),
            tile.Pipeline("second", 1, hidden, **ends),
        )
        met, read = tile.Barrier(multiply, threads), tile.Barrier(threads)

    shape = "32x32b" if by_row else "16x128b"
    assert f"tcgen05.st.sync.aligned.{shape}" in blackwell.exact(kernel).ptx


@pytest.mark.parametrize("operands", ["bf16", "e4m3", "f32"])
def test_a_pair_multiplies_what_its_threads_copy(blackwell, operands):
    depth = 1024 // FORMATS[operands].bits

    @tile.kernel(gemm(operands, None, "f32", "precision = tf32" * (operands == "f32")))
    def kernel(a, b, d):
        tile.set_cluster(2, pairs=True)
        scheduler = tile.Scheduler((*d.shape, a.shape[1]), (256, 64, depth), "dynamic")

        @tile.role(4)
        def copy():
            for work in scheduler:
                for step in work.steps:
                    with stages.produce() as (a_tile, b_tile):
                        tile.load(a_tile, a.at(work.row, step * depth))
                        tile.load(b_tile, b.at(work.column + tile.cta().half * 32, step * depth))

        @tile.role()
        def multiply():
            for work in scheduler:
                with totals.produce() as (total,):
                    for step in work.steps:
                        with stages.consume() as (a_tile, b_tile):
                            tile.mma(total, a_tile, b_tile, accumulate=step > 0)

        @tile.role(4)
        def finish():
            for work in scheduler:
                with totals.consume() as (total,):
                    for piece in tile.slices(total, columns=32, layout=total.by_row(), release=True):
                        tile.store(d.at(work.row + piece.row, work.column + piece.column), *piece.load())

        buffers = tile.Buffer("a", a.shared_layout(128, depth)), tile.Buffer("b", b.shared_layout(32, depth))
        ends = {"producers": {copy: CP_ASYNC}, "consumers": {multiply: MMA}}
        stages = tile.Pipeline("stages", 2, *buffers, **ends, laps=scheduler.each_step)
        total = tile.Buffer("d", tile.TmemLayout.accumulator(128, 64))
        totals = tile.Pipeline("totals", 2, total, producers={multiply: MMA}, consumers={finish: THREADS})

    assert "cta_group::2" in blackwell.exact(kernel).ptx


def test_three_warpgroups_take_turns_in_order(machine):
    @tile.kernel("kernel turns { inout y: i32[128]; y[i] = ((y[i] * 10 + 1) * 10 + 2) * 10 + 3 }")
    def kernel(y):
        tile.set_grid(1)

        @tile.role(12, ping_pong=True)
        def append():
            with tile.when(turns.own > 0):
                turns.wait()
            y[tile.thread_index()] = y[tile.thread_index()] * 10 + turns.own + 1
            with tile.when(turns.own < 2):
                turns.pass_on()

        turns = tile.Turns(append)

    machine.exact(kernel)


def test_registers_go_to_the_roles_that_hold_tiles():
    @tile.kernel("kernel k { out y: f32[128, 256] }")
    def kernel(y):
        tile.set_grid(1)
        tile.role()(lambda: None)
        tile.role(4)(lambda: None)
        tile.role(8)(lambda: tile.store(y.at(0, 0), tile.accumulator(128, 256)))

    assert list(bwgen.compile(kernel, "sm_90a").built.registers.values()) == [40, 56, 208]
