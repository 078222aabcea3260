"""`bwgen selftest`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

import bwgen
from bwgen.cli.options import FILE, WRONG, write
from bwgen.runtime.samples import samples

if TYPE_CHECKING:
    from bwgen.isa.targets import Target
    from bwgen.measure.checks import Check
    from bwgen.measure.selftest import Row

_MOST_JOBS = 16  # each has a CUDA context of about half a gigabyte


@click.option("--output", "-o", type=FILE, metavar="FILE", help="The report.")
@click.option("--only", metavar="TEXT", help="Run the checks whose names hold this.")
@click.option("--jobs", type=click.IntRange(1), help="Checks at a time; one for each core.")
@click.option("--seconds", type=click.IntRange(1), help="After which a check counts as hung.")
@click.option("--timing/--no-timing", help="Time each beside its peer, which needs torch.")
def command(
    output: Path = Path("bwgen-selftest.md"),
    only: str = "",
    jobs: int | None = None,
    seconds: int = 60,
    timing: bool = True,
) -> None:
    """Test bwgen on this GPU, and write a report.

    It checks and times every sample, and a sweep of schedules.
    """
    from bwgen.measure import report, selftest
    from bwgen.runtime.cuda.driver import find_gpu, target_on

    gpu = find_gpu()
    target = target_on(gpu, None)
    checks, notes = _chosen(target, only), report.machine_lines(gpu)
    rows: dict[str, Row] = {}

    def save() -> str:
        ordered = [rows[check.name] for check in checks if check.name in rows]
        summary = report.summary(ordered, len(checks))
        write(output, report.report([*notes, summary], ordered))
        return summary

    def note(found: Iterator[Row]) -> None:
        for row in found:
            rows[row.check.name] = row
            save()  # at once, in case a kernel takes the machine down
            print(f"{row.status:8}{row.check.name}: {report.speed(row) or row.text}", flush=True)

    save()
    print(*notes, sep="\n", flush=True)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the children already fill the cores
    note(selftest.run_checks(checks, target, seconds, jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS)))
    if timing and (reason := selftest.why_not_timed()):
        notes.append(f"Not timed: {reason}")
        print(notes[-1])
    elif timing:
        note(selftest.run_timings(list(rows.values()), target, seconds))
    print(f"{save()}. The report is {output}")
    if any(row.failed for row in rows.values()):
        sys.exit(WRONG)


def _chosen(target: Target, only: str) -> list[Check]:
    from bwgen.measure.checks import checks_for

    if checks := [check for check in checks_for(target, samples()) if only in check.name]:
        return checks
    raise bwgen.Error(
        f"no check has `{only}` in its name",
        code="unknown-name",
        fix="give a sample or a key, such as `stream_k`",
    )
