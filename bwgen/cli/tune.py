"""`bwgen tune`."""

import sys

import click

from bwgen.cli.bench import figure_lines, on_card
from bwgen.cli.options import WRONG, Arch, Dims, Settings, SpecName, kernel_options, read_schedule


@click.option("--seconds", type=click.IntRange(1), help="The most to spend on the search.")
@click.option("--pass", "name", metavar="NAME", help="By default, that with the most work.")
@kernel_options
def command(
    spec: SpecName,
    seconds: int = 35,
    name: str = "",
    arch: Arch = None,
    dim: Dims = None,
    settings: Settings = None,
) -> None:
    """Search schedules on the GPU, and keep the fastest. Keys that are set stay as they are."""
    from rich.console import Console
    from rich.progress import Progress

    from bwgen import tuned
    from bwgen.kernels.gemm.summary import schedule_lines

    with on_card(spec, arch, dim, settings) as subject:
        from bwgen.measure.tuning import Tuner

        tuner = Tuner(subject, read_schedule(settings), name)
        with Progress(console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task("tuning", total=1)
            outcome = tuner.search(
                seconds,
                lambda done, gain: progress.update(task, completed=done, description=f"{gain:.3f} x default"),
            )
    print(*figure_lines(subject, {"default": outcome.default, "tuned": outcome.figures}), sep="\n")
    verdict = (
        f"the best is {outcome.gain:.3f} x the default" if outcome.gain > 1 else "none beats the default"
    )
    print(
        f"Of {outcome.tried} schedules, {verdict}.\n", *schedule_lines(outcome.plan, tuner.name), "", sep="\n"
    )
    if tuner.planner.wanted.keys():
        print("Paste this into the spec. It is not stored, because some of its keys were set.")
    else:
        card = subject.card
        path = tuned.store(
            tuner.planner.spec, card.target, card.name, tuner.call, outcome.plan.schedule.keys()
        )
        print(f"Later builds use it for these sizes on this card. It is stored in {path}")
    for keys, text in outcome.wrong:
        print(f"A wrong result, which is a bug in bwgen: with {keys}, {text}")
    if outcome.wrong:
        sys.exit(WRONG)
