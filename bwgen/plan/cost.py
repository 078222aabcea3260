"""A model of a kernel's time."""

from __future__ import annotations

from dataclasses import dataclass

from bwgen.isa.targets import Target
from bwgen.plan.call import Call
from bwgen.plan.method import Method
from bwgen.plan.schedule import Schedule
from bwgen.spec.problem import Axis, Problem


@dataclass(frozen=True, slots=True)
class Workload:
    m: int
    n: int
    k: int
    batches: int
    sms: int
    target: Target
    method: Method
    products: int

    @staticmethod
    def of(problem: Problem, method: Method, target: Target, call: Call) -> Workload:
        m, n, k = (max(call.size(problem.sizes[axis]), 1) for axis in (Axis.M, Axis.N, Axis.K))
        return Workload(m, n, k, 1, call.sms, target, method, len(problem.b))


def best_division(load: Workload, schedule: Schedule) -> tuple[float, dict[str, object]]:
    assert schedule.tile and schedule.cta_group
    m, n, k = schedule.tile
    ctas = -(-load.m // m) * -(-load.n // n) * schedule.cta_group
    time = -(-ctas // load.sms) * (m * n / schedule.cta_group + 40 * (m + n))
    default = "dynamic" if load.target.unit == "tcgen05" else "static"
    return time, {"scheduler": schedule.scheduler or default}
