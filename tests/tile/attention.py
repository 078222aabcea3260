"""Causal attention for both chips, on the public names alone. It is plain, to show that the parts fit."""

from math import e, inf, log2

from bwgen import tile
from bwgen.tile import COLUMNS, MMA, ROWS, THREADS, TMA

QUERIES, KEYS, DEPTH = 128, 64, 64


class Softmax:
    """The running maximum and sum of each row."""

    def __init__(self, layout, first_row):
        self.layout, self.first_row = layout, first_row
        self.peak, self.total = (tile.full(layout.collapsed(COLUMNS), value) for value in (-inf, 0))

    def weights(self, scores, step):
        """Also gives the factor by which the output so far shrinks."""
        rows, keys = tile.indices(self.layout, ROWS) + self.first_row, tile.indices(self.layout, COLUMNS)
        scores = tile.where(keys + step * KEYS <= rows, scores * (DEPTH**-0.5 * log2(e)), -inf)
        peak = tile.maximum(tile.reduce(scores, COLUMNS, tile.MAX), self.peak)
        weights, factor = tile.exp2(scores - peak), tile.exp2(self.peak - peak)
        self.total.set(self.total * factor + tile.reduce(weights, COLUMNS))
        self.peak.set(peak)
        return weights.to(tile.BF16), factor

    def store(self, output, o, lse, head):
        tile.store(o.at(self.first_row, head, 0, axes=(0, 2)), output / self.total)
        tile.store(lse.column(head, self.first_row), (self.peak + tile.log2(self.total)) / log2(e))


@tile.kernel("""
kernel attention {
  dim T = 200, H = 2
  in  q: bf16[T, H, 64]
  in  k: bf16[T, H, 64]
  in  v: bf16[T, H, 64]
  out o: bf16[T, H, 64]
  out lse: f32[H, T]
}
""")
def attention(q, k, v, o, lse):
    scheduler = tile.Scheduler((q.shape[0], 1, 1), (QUERIES, 1, 1), "dynamic", batches=[q.shape[1]])

    def steps(work):
        return tile.loop(tile.ceil_div(tile.least(work.row + QUERIES, q.shape[0]), KEYS), empty=False)

    @tile.role()
    def load():
        for work in scheduler:
            with queries.produce() as (q_tile,):
                tile.load(q_tile, q.at(work.row, *work.batch, 0, axes=(0, 2)))
            for step in steps(work):
                for pipeline, tensor in ((keys, k), (values, v)):
                    with pipeline.produce() as (buffer,):
                        tile.load(buffer, tensor.at(step * KEYS, *work.batch, 0, axes=(0, 2)))

    if tile.target().has_tmem:
        weights_layout = tile.TmemLayout.operand(tile.BF16, QUERIES, KEYS)

        @tile.role()
        def multiply():
            for work in scheduler:
                with queries.consume() as (q_tile,):
                    for _ in steps(work):
                        with keys.consume() as (k_tile,), scores.produce() as (s,):
                            tile.mma(s, q_tile, k_tile, accumulate=False)
                        with (
                            weighted.consume() as (p,),
                            values.consume() as (v_tile,),
                            outputs.produce() as (d,),
                        ):
                            tile.mma(d, p, v_tile.T, accumulate=False)

        @tile.role(warps=4)
        def softmax():
            layout = tile.Layout.by_row(KEYS).over_warps(4)
            for work in scheduler:
                state, output = Softmax(layout, work.row), tile.full(layout, 0)
                for step in steps(work):
                    with scores.consume() as (s,):
                        weights, factor = state.weights(s.load(layout), step)
                    with weighted.produce() as (p,):
                        p.store(weights)
                    with outputs.consume() as (d,):
                        output.set(output * factor + d.load(layout))
                state.store(output, o, lse, *work.batch)

        to_threads = {"producers": {multiply: MMA}, "consumers": {softmax: THREADS}}
        scores, outputs = (
            tile.Pipeline(name, 1, tile.Buffer(name, tile.TmemLayout.accumulator(QUERIES, 64)), **to_threads)
            for name in ("scores", "outputs")
        )
        weighted = tile.Pipeline(
            "weights",
            1,
            tile.Buffer("p", weights_layout),
            producers={softmax: THREADS},
            consumers={multiply: MMA},
        )
    else:

        @tile.role(warps=8)
        def multiply():
            """The product with V of the step before runs beside this step's softmax."""
            for work in scheduler:
                output, s = tile.accumulator(QUERIES, DEPTH), tile.accumulator(QUERIES, KEYS)
                state, p = Softmax(s.layout, work.row), tile.full(s.layout, None, tile.BF16)
                with queries.consume() as (q_tile,):
                    with keys.consume() as (k_tile,):
                        tile.mma(s, q_tile, k_tile, accumulate=False)
                    p.set(state.weights(s, 0)[0])
                    for step in tile.loop(1, tile.ceil_div(tile.least(work.row + QUERIES, q.shape[0]), KEYS)):
                        with values.consume() as (v_tile,):
                            with keys.consume() as (k_tile,):
                                tile.mma(s, q_tile, k_tile, accumulate=False)
                                tile.mma(output, p, v_tile.T)
                            weights, factor = state.weights(s, step)
                        p.set(weights)
                        output *= factor
                with values.consume() as (v_tile,):
                    tile.mma(output, p, v_tile.T)
                state.store(output, o, lse, *work.batch)

    queries, keys, values = (
        tile.Pipeline(
            tensor.name,
            stages,
            tile.Buffer(tensor.name, tensor.shared_layout(rows, DEPTH, axes=(0, 2))),
            producers={load: TMA},
            consumers={multiply: MMA},
        )
        for tensor, stages, rows in ((q, 1, QUERIES), (k, 2, KEYS), (v, 2, KEYS))
    )
