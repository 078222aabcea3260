"""A persistent, warp-specialised GEMM for both chips: python examples/tile/gemm.py --arch sm_90a"""

import argparse
import sys

import bwgen
from bwgen import tile

TILE_M, TILE_N, TILE_K, STAGES = 128, 256, 64, 4
SLICE = 64  # columns that a warp stores at once


@tile.kernel("""
kernel tile_gemm {
  dim M = 520, N = 600, K = 328

  in  a: bf16[M, K]
  in  b: bf16[N, K]
  out d: bf16[M, N]

  d[m, n] = sum(k, a[m, k] * b[n, k])   # only `check` reads this
}
""")
def gemm(a, b, d):
    tile.set_cluster(2, 1)  # two tiles, one above the other, which load their B together
    scheduler = tile.Scheduler((*d.shape, a.shape[1]), (TILE_M, TILE_N, TILE_K))

    @tile.role(warps=1)
    def load():
        """Fills stages by TMA."""
        for work in scheduler:
            with tile.elected():
                for step in work.steps:
                    with operands.produce() as (a_tile, b_tile):
                        tile.load(a_tile, a.at(work.row, step * TILE_K))
                        tile.load(b_tile, b.at(work.column, step * TILE_K))

    def mainloop(work, accumulator):
        for step in work.steps:
            with operands.consume(overlap=True) as (a_tile, b_tile):
                tile.mma(accumulator, a_tile, b_tile, accumulate=step > 0)

    def write_out(work, accumulator):
        for piece in tile.slices(accumulator, columns=SLICE, release=True):
            (values,) = piece.load()
            results.store((d.at(work.row + piece.row, work.column + piece.column), values))

    if tile.target().has_tmem:  # Blackwell

        @tile.role(warps=1)
        def multiply():
            """Issues the MMAs, from one thread."""
            for work in scheduler:
                with tile.elected(), accumulators.produce() as (accumulator,):
                    mainloop(work, accumulator)

        @tile.role(warps=4)
        def epilogue():
            """Stores one tile while the next is multiplied."""
            for work in scheduler:
                with accumulators.consume() as (accumulator,):
                    write_out(work, accumulator)

        in_tmem = tile.Buffer("d", tile.TmemLayout.accumulator(TILE_M, TILE_N))
        accumulators = tile.Pipeline(
            "accumulators", 2, in_tmem, producers={multiply: tile.MMA}, consumers={epilogue: tile.THREADS}
        )
    else:  # Hopper

        @tile.role(warps=8)
        def multiply():
            """Issues the MMAs, and stores their result."""
            for work in scheduler:
                accumulator = tile.accumulator(TILE_M, TILE_N)
                mainloop(work, accumulator)
                write_out(work, accumulator)

        epilogue = multiply

    operands = tile.Pipeline(
        "operands",
        STAGES,
        tile.Buffer("a", a.shared_layout(TILE_M, TILE_K)),
        tile.Buffer("b", b.shared_layout(TILE_N, TILE_K), multicast=tile.COLUMNS),
        producers={load: tile.TMA},
        consumers={multiply: tile.MMA},
    )
    results = tile.Staging(epilogue, tile.Output.of(d, TILE_M // epilogue.warps, SLICE))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", help="sm_100a, sm_103a or sm_90a; by default the GPU's")
    kernel = bwgen.build(gemm, parser.parse_args().arch)
    verdict = kernel.check()
    print(f"ran {kernel.place}", *(kernel.last_report.notes if kernel.last_report else ()), verdict, sep="\n")
    sys.exit(not verdict.passed)
