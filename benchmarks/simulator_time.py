"""The figures of benchmarks/simulator.py, as rows."""

import multiprocessing

from benchmarks.simulator import CASES, MOST_BYTES, MOST_GROWTH, MOST_SECONDS, measure


def rows():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for arch in ("sm_100a", "sm_90a"):
            (base, dims), *larger = CASES.items()
            seconds, peak = pool.apply(measure, (arch, dims))
            yield {"case": f"{arch}, {base}", "value": seconds, "unit": "s", "most": MOST_SECONDS}
            yield {
                "case": f"{arch}, {base}, memory",
                "value": peak / 1e9,
                "unit": "GB",
                "most": MOST_BYTES / 1e9,
            }
            for name, dims in larger:
                growth = pool.apply(measure, (arch, dims))[0] / seconds
                yield {
                    "case": f"{arch}, {name}",
                    "value": growth,
                    "unit": "times as long",
                    "most": MOST_GROWTH,
                }
