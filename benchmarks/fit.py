"""Fits the Hopper costs of bwgen/kernels/gemm/cost.py to what `benchmarks.sweep` measured, and prints them.

python -m benchmarks.fit FILE
"""

import json
import sys
from dataclasses import asdict, astuple
from itertools import groupby
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.sweep import views
from bwgen.isa.targets import TARGETS
from bwgen.kernels.gemm.cost import HOPPER, Costs, Estimate
from bwgen.kernels.gemm.schedule import Schedule

_COMMON = 0.8  # of a shape's mean error is forgiven: it does not change the ranking
_FADING = 3  # a schedule that is a third slower than the best counts for a third
_ANCHOR = 0.03  # holds a cost that the rows say little about near today's


class Shape:
    """The timed schedules of one shape."""

    def __init__(self, rows):
        workloads = [view[-1] for view in views(rows[0]["case"], TARGETS["sm_90a"], rows[0]["sms"])]
        self.runs = [(workloads[row["asked"]["swap"]], _schedule(row["asked"])) for row in rows]
        self.times = np.log([row["seconds"] * 1e9 for row in rows])
        self.weights = np.exp(-_FADING * (self.times - self.times.min()))

    def predictions(self, costs):
        return np.log(
            [Estimate(load, s, costs).time(s.split_k, s.scheduler == "stream_k") for load, s in self.runs]
        )

    def errors(self, costs):
        errors = self.predictions(costs) - self.times
        return self.weights * (errors - _COMMON * np.average(errors, weights=self.weights))

    def regret(self, costs):
        """The logarithm of how much slower the predicted winner is than the real one."""
        return self.times[self.predictions(costs).argmin()] - self.times.min()


def _schedule(keys):
    return Schedule(
        **{key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()}
    )


def read(path):
    rows = [row for row in map(json.loads, Path(path).read_text().splitlines()) if "seconds" in row]
    return [Shape(list(group)) for _, group in groupby(rows, lambda row: row["case"])]


def fit(shapes, start=HOPPER):
    def costs(steps):
        return Costs(*(np.array(astuple(start)) * np.exp(steps)).tolist())

    def errors(steps):
        return np.concatenate([*(shape.errors(costs(steps)) for shape in shapes), _ANCHOR * steps])

    return costs(least_squares(errors, np.zeros(len(astuple(start))), loss="soft_l1", f_scale=0.03).x)


def main(path):
    shapes = read(path)
    fitted = fit(shapes)
    print(*(f"{name}: float = {value:.3g}" for name, value in asdict(fitted).items()), sep="\n")
    for name, costs in (("today's", HOPPER), ("these", fitted)):
        regrets = np.expm1([shape.regret(costs) for shape in shapes])
        print(f"With {name} costs the choice loses {regrets.mean():.1%}, and {regrets.max():.1%} at most.")


if __name__ == "__main__":
    main(*sys.argv[1:])
