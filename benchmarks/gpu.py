"""Checks and times cases on the GPU, with the default schedule or with many."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, partial

import torch

import bwgen
from benchmarks import cases, host
from bwgen.measure.assembly import assemble_all
from bwgen.measure.card import Card
from bwgen.measure.children import Failure, in_children
from bwgen.measure.tensors import bytes_of, largest_error, relative_error, results_of
from bwgen.measure.timing import FULL, Effort, compare, rotation
from bwgen.runtime.cuda.driver import find_gpu

HOST, UNSEEN = "host", "unseen"
BRIEF = Effort(rounds=6, turn_seconds=0.002, warm_seconds=0.1)
_UNSEEN_SHAPES, _UNSEEN_SEED = 64, 1000  # never give this seed to `benchmarks.sweep`
_card = cache(Card)


@dataclass(frozen=True)
class Job:
    """The schedules are timed against each other and the peers, in the same rounds."""

    case: str  # as `cases.find` takes it, or HOST
    schedules: tuple[dict, ...] = ({},)
    effort: Effort = FULL
    peers: tuple[str, ...] | None = None  # if not all of the case's


def jobs_of(suites):
    """With default schedules. The host's comes first, before torch.compile has started anything."""
    names = [name for name, case in cases.CASES.items() if case.suite in suites]
    unseen = cases.seeded_shapes(_UNSEEN_SHAPES * (UNSEEN in suites), _UNSEEN_SEED)
    return [
        *(Job(name) for name in [HOST] * (HOST in suites) + names),
        *(Job(f"{UNSEEN} {shape}", effort=BRIEF) for shape in unseen),
    ]


def run(jobs, seconds=120):
    """Rows as they come. A child process does the work, and is replaced after a fault or a hang."""
    arch = find_gpu().target.name
    compilations = {
        (case.spec, str(schedule or case.dims)): partial(bwgen.compile, case.spec, arch, schedule, case.dims)
        for job in jobs
        if job.case != HOST and (case := cases.find(job.case))
        for schedule in job.schedules
    }
    assemble_all(compilations.values())
    for job, rows in in_children(_work, jobs, seconds, reuse=True):
        yield from (
            [_failed(job.case, asked, rows) for asked in job.schedules] if isinstance(rows, Failure) else rows
        )


def _work(job):
    if job.case == HOST:
        return [
            {"suite": HOST, "case": name, "seconds": spent / 1e6, "ratios": {"F.linear": ratio}}
            for name, (spent, ratio) in host.measure().items()
            if name != "F.linear"
        ]
    case = cases.find(job.case)
    if job.peers is not None:
        case = replace(case, peers={name: peer for name, peer in case.peers.items() if name in job.peers})
    return measure(_card(), case, job.schedules, job.effort)


def measure(card, case, schedules=({},), effort=FULL):
    """One row for each schedule. It has `failure` in place of its figures if it is refused or wrong."""
    torch.manual_seed(0)
    sets = rotation(card, partial(case.inputs, card.device), bytes_of)
    exact = case.exact(**{name: x.double() if torch.is_tensor(x) else x for name, x in sets[0].items()})
    rows, kernels = [], {}
    for asked in schedules:
        try:
            kernel, row = _checked(card, case, asked, sets[0], exact)
            kernels[str(len(rows))] = kernel
        except Exception as error:
            error.add_note(f"with the schedule {asked}")
            card.synchronize()
            row = _failed(case.name, asked, Failure.of(error))
        rows.append(row)
    if not kernels:
        return rows
    peers, notes = _working_peers(card, case, sets[0], exact)
    del exact
    timings = compare(card, kernels | peers, sets, effort)
    for side in kernels:
        row, seconds = rows[int(side)], timings.seconds(side)
        row |= notes | {
            "seconds": seconds,
            "tflops": case.operations / seconds / 1e12,
            "terabytes_per_second": row["bytes"] / seconds / 1e12,
            "ratios": {peer: timings.ratio(peer, side) for peer in peers},
            "peer_seconds": {peer: timings.seconds(peer) for peer in peers},
        }
    return rows


@cache
def _built(card, spec, keys):
    return bwgen.build(spec, card.target.name, schedule=dict(keys), sms=card.sms)


def _checked(card, case, asked, inputs, exact):
    kernel = _built(card, case.spec, tuple(asked.items()))
    results = results_of(kernel, inputs)
    result, compiled = case.compared(*results.values()), kernel.compiled_for(**inputs)
    schedule = compiled.plan.schedule.keys()
    if not (error := largest_error(result, exact)) <= case.tolerance:
        wrong = bwgen.Error(f"wrong result: the largest error is {error:.2g} of the largest element")
        wrong.add_note(str(schedule))
        raise wrong
    figures = {
        "schedule": schedule,
        "passes": [each.family for each in compiled.passes],
        "error": relative_error(result, exact),
        "bytes": bytes_of(inputs | results),
    }
    return kernel, {"suite": case.suite, "case": case.label, "asked": asked} | figures


def _working_peers(card, case, inputs, exact):
    """Those that this torch has on this card, and what the rows say of them all."""
    peers, errors, failures = {}, {}, {}
    for name, peer in case.peers.items():
        try:
            result = peer(**inputs)
            if name != "bare product":
                errors[name] = relative_error(case.compared(*_listed(result)), exact)
            peers[name] = peer
        except Exception as error:
            card.synchronize()
            failures[name] = Failure.of(error).text
    return peers, {"peer_errors": errors, "peer_failures": failures}


def _listed(results):
    return results if isinstance(results, tuple) else [results]


def _failed(name, asked, failure):
    suite, _, label = name.partition(" ")
    return {"suite": suite, "case": label, "asked": asked, "failure": failure.text, "detail": failure.detail}
