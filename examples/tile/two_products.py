"""An MLP whose hidden layer never leaves the chip: python examples/tile/two_products.py --arch sm_90a

The first product's accumulator becomes the second's A: in registers on Hopper, and in tensor memory on
Blackwell. This is the skeleton of attention, with a ReLU in place of the softmax.
"""

import argparse
import sys

import bwgen
from bwgen import tile

ROWS, HIDDEN, WIDTH = 128, 128, 128  # of a tile of x; of one step through the hidden layer; of a row
SLICE = 64


@tile.kernel("""
kernel two_products {
  dim M = 300, I = 600

  in  x:    bf16[M, 128]
  in  up:   bf16[I, 128]
  in  down: bf16[128, I]
  out y:    bf16[M, 128]

  let hidden[m, i] = bf16(relu(sum(d, x[m, d] * up[i, d])))
  y[m, n] = sum(i, hidden[m, i] * down[n, i])
}
""")
def two_products(x, up, down, y):
    scheduler = tile.Scheduler((*y.shape, up.shape[0]), (ROWS, WIDTH, HIDDEN))

    @tile.role(warps=1)
    def load():
        """Brings a tile's rows once, and both weights at each step."""
        for work in scheduler:
            with tile.elected():
                with inputs.produce() as (x_tile,):
                    tile.load(x_tile, x.at(work.row, 0))
                for step in work.steps:
                    with ups.produce() as (up_tile,):
                        tile.load(up_tile, up.at(step * HIDDEN, 0))
                    with downs.produce() as (down_tile,):
                        tile.load(down_tile, down.at(0, step * HIDDEN))

    def write_out(work, total):
        for piece in tile.slices(total, columns=SLICE, release=True):
            results.store((y.at(work.row + piece.row, piece.column), *piece.load()))

    if tile.target().has_tmem:  # Blackwell

        @tile.role(warps=1)
        def first():
            """Multiplies by `up`, a step ahead of the second product."""
            for work in scheduler:
                with tile.elected(), inputs.consume() as (x_tile,):
                    for _ in work.steps:
                        with ups.consume() as (up_tile,), products.produce() as (product,):
                            tile.mma(product, x_tile, up_tile, accumulate=False)

        @tile.role(warps=4)
        def activate():
            """Turns the first product into the second's A, with a row to each thread."""
            for work in scheduler:
                for _ in work.steps:
                    with products.consume() as (product,):
                        values = product.load(product.by_row())
                    with activations.produce() as (hidden,):
                        hidden.store(tile.relu(values))

        @tile.role(warps=1)
        def second():
            """Multiplies by `down`."""
            for work in scheduler:
                with tile.elected(), totals.produce() as (total,):
                    for step in work.steps:
                        with activations.consume() as (hidden,), downs.consume() as (down_tile,):
                            tile.mma(total, hidden, down_tile, accumulate=step > 0)

        @tile.role(warps=4)
        def epilogue():
            """Stores the result."""
            for work in scheduler:
                with totals.consume() as (total,):
                    write_out(work, total)

        def in_tmem(name, stages, layout, producers, consumers):
            buffer = tile.Buffer(name, layout)
            return tile.Pipeline(name, stages, buffer, producers=producers, consumers=consumers)

        accumulator, operand = tile.TmemLayout.accumulator, tile.TmemLayout.operand
        products = in_tmem(
            "products", 2, accumulator(ROWS, HIDDEN), {first: tile.MMA}, {activate: tile.THREADS}
        )
        activations = in_tmem(
            "activations", 2, operand(tile.BF16, ROWS, HIDDEN), {activate: tile.THREADS}, {second: tile.MMA}
        )
        totals = in_tmem("totals", 1, accumulator(ROWS, WIDTH), {second: tile.MMA}, {epilogue: tile.THREADS})
    else:  # Hopper

        @tile.role(warps=8)
        def math():
            """Multiplies twice. An accumulator's registers are already laid out as an A's."""
            for work in scheduler:
                total = tile.accumulator(ROWS, WIDTH)
                with inputs.consume() as (x_tile,):
                    for _ in work.steps:
                        product = tile.accumulator(ROWS, HIDDEN)
                        with ups.consume() as (up_tile,):
                            tile.mma(product, x_tile, up_tile, accumulate=False)
                        hidden = tile.relu(product).to(tile.BF16)
                        with downs.consume() as (down_tile,):
                            tile.mma(total, hidden, down_tile)
                write_out(work, total)

        first = second = epilogue = math

    def by_tma(name, stages, layout, consumer):
        buffer = tile.Buffer(name, layout)
        return tile.Pipeline(name, stages, buffer, producers={load: tile.TMA}, consumers={consumer: tile.MMA})

    inputs = by_tma("inputs", 1, x.shared_layout(ROWS, WIDTH), first)
    ups = by_tma("ups", 2, up.shared_layout(HIDDEN, WIDTH), first)
    downs = by_tma("downs", 2, down.shared_layout(WIDTH, HIDDEN), second)
    results = tile.Staging(epilogue, tile.Output.of(y, ROWS // epilogue.warps, SLICE))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", help="sm_100a, sm_103a or sm_90a; by default the GPU's")
    kernel = bwgen.build(two_products, parser.parse_args().arch)
    verdict = kernel.check()
    print(f"ran {kernel.place}", *(kernel.last_report.notes if kernel.last_report else ()), verdict, sep="\n")
    sys.exit(not verdict.passed)
