"""Checks and times cases on the GPU, with the default schedule or with many."""

from __future__ import annotations

import os
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain

import torch

import bwgen
from benchmarks import cases, host
from benchmarks.turns import Turns
from bwgen.measure.assembly import assemble_all
from bwgen.measure.card import Card
from bwgen.measure.children import Failure, in_children
from bwgen.measure.tensors import bytes_of, largest_error, relative_error
from bwgen.measure.timing import FULL, Effort, compare, rotation
from bwgen.runtime.cuda.driver import find_gpu

HOST, UNSEEN = "host", "unseen"
BRIEF = Effort(rounds=6, turn_seconds=0.002, warm_seconds=0.1)
_UNSEEN_SHAPES, _UNSEEN_SEED = 200, 1000  # never give this seed to `benchmarks.sweep`
_TOGETHER = "attention"  # its cases take longer to compile than to time, and many fit the GPU at once
_MOST_CHILDREN = 32
_OTHER_WORK = ("bare product", "even lengths")  # peers whose results are not the case's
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
    drawn, fitted = (
        cases.seeded_shapes(_UNSEEN_SHAPES * (UNSEEN in suites), _UNSEEN_SEED),
        cases.fitted_shapes(),
    )
    unseen = [shape for shape in drawn if shape not in fitted]
    return [
        *(Job(name) for name in [HOST] * (HOST in suites) + names),
        *(Job(f"{UNSEEN} {shape}", effort=BRIEF) for shape in unseen),
    ]


def run(jobs, seconds=120):
    """Rows as they come. Child processes do the work, and are replaced after a fault or a hang."""
    together = [job for job in jobs if job.case.startswith(_TOGETHER)]
    apart = [job for job in jobs if job not in together]
    for job, rows in chain(_one_by_one(apart, seconds), _together(together, seconds // 2)):
        yield from (
            [_failed(job.case, asked, rows) for asked in job.schedules] if isinstance(rows, Failure) else rows
        )


def _together(jobs, seconds):
    children = min(2 * len(os.sched_getaffinity(0)), _MOST_CHILDREN)
    with tempfile.NamedTemporaryFile() as lock:
        work = partial(_work, turns=Turns(lock.name, seconds))
        yield from in_children(work, jobs, 2 * seconds * len(jobs), at_once=children, reuse=True)


def _one_by_one(jobs, seconds):
    arch = find_gpu().target.name
    compilations = {
        (case.spec, str(schedule or case.dims)): partial(bwgen.compile, case.spec, arch, schedule, case.dims)
        for job in jobs
        if job.case != HOST and (case := cases.find(job.case))
        for schedule in job.schedules
    }
    assemble_all(compilations.values())
    return in_children(_work, jobs, seconds, reuse=True)


def _work(job, turns=None):
    if job.case == HOST:
        return [
            {"suite": HOST, "case": name, "seconds": spent / 1e6, "ratios": {"F.linear": ratio}}
            for name, (spent, ratio) in host.measure().items()
            if name != "F.linear"
        ]
    case = cases.find(job.case)
    if job.peers is not None:
        case = replace(case, peers={name: peer for name, peer in case.peers.items() if name in job.peers})
    with turns.shared() if turns else nullcontext():
        time = _prepare(_card(), case, job.schedules)
        _card().synchronize()
        torch.cuda.empty_cache()
    with turns.alone() if turns else nullcontext():
        return time(job.effort)


def measure(card, case, schedules=({},), effort=FULL):
    """One row for each schedule. It has `failure` in place of its figures if it is refused or wrong."""
    return _prepare(card, case, schedules)(effort)


def _prepare(card, case, schedules):
    """Compiles and checks every side, and gives the function that times them."""
    torch.manual_seed(0)
    sets = rotation(card, partial(case.inputs, card.device), bytes_of)
    exact, tolerance = case.reference(sets[0])
    rows, kernels = [], {}
    for asked in schedules:
        try:
            kernel, row = _checked(card, case, asked, sets[0], exact, tolerance)
            kernels[str(len(rows))] = case.timed(kernel)
        except Exception as error:
            error.add_note(f"with the schedule {asked}")
            card.synchronize()
            row = _failed(case.name, asked, Failure.of(error))
        rows.append(row)
    if not kernels:
        return lambda _: rows
    return partial(_timed, card, case, sets, rows, kernels, *_working_peers(card, case, sets[0], exact))


def _timed(card, case, sets, rows, kernels, peers, notes, effort):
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


def _checked(card, case, asked, inputs, exact, tolerance):
    kernel, inputs = _built(card, case.passes[-1], tuple(asked.items())), case.arguments(inputs)
    results = case.results(kernel, inputs)
    result, compiled = case.compared(*results.values()), kernel.compiled_for(**inputs)
    schedule = compiled.plan.schedule.keys()
    if not (error := largest_error(result, exact)) <= tolerance:
        wrong = bwgen.Error(
            f"wrong result: an error is {error:.2g} of the largest element, over {tolerance:.2g}"
        )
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
            if name not in _OTHER_WORK:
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
