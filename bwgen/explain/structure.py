"""A program's scheduler and warps, and the order in which data passes through its roles."""

from __future__ import annotations

from typing import TypeVar

from bwgen.explain.document import Section, Table, counted, printable
from bwgen.tile import Pipeline, Program, Role, Scheduler
from bwgen.tile.dispatch import WorkQueue
from bwgen.tile.program import Part
from bwgen.tile.roles import WARPGROUP, threads_of

P = TypeVar("P", bound=Part)
_CTAS = {"every": "", "leader": "in the leader of each pair", "first": "in the cluster's first CTA"}


def parts_of(program: Program, kind: type[P]) -> list[P]:
    return [part for part in program.parts if isinstance(part, kind)]


def scheduler_of(program: Program) -> Scheduler | None:
    return next(iter(parts_of(program, Scheduler)), None)


def scheduler(program: Program) -> Section:
    found, cluster = scheduler_of(program), program.cluster
    if found is None:
        text = f"There is no tile scheduler. The kernel sets its own grid, in clusters of {cluster}."
        return Section("Scheduler", [text])
    (rows, columns, depth), tiles = found.tile, counted(cluster.size // cluster.cta_group, "tile")
    parts = f", over one of up to {found.most_parts} parts of K" if found.most_parts > 1 else ""
    text = (
        f"A unit of work is {tiles} of {rows} x {columns}{parts}, "
        f"in steps of {depth} along K. Scheduler: {found.source.value}."
    )
    return Section("Scheduler", [text])


def warps(program: Program) -> Section:
    roles, threads = program.roles, threads_of(program.roles)
    rows = [
        (
            role.warp_numbers,
            f"`{role.name}`",
            ", ".join(filter(None, (printable(role.purpose), _CTAS[role.ctas]))),
        )
        for role in roles
    ]
    text = f"A CTA has {threads} threads."
    if spare := threads // 32 - sum(role.warps for role in roles):
        text += f" A warpgroup is filled up by {counted(spare, 'warp')} with no role."
    for role in roles:
        if role.ping_pong:
            text += (
                f" The {role.warps // WARPGROUP} warpgroups of `{role.name}` take tiles in turn (ping-pong), "
                "so one's mainloop overlaps another's epilogue."
            )
    return Section("Warps", [Table(("Warps", "Role", "Work"), rows), text])


def in_flow(program: Program) -> list[Role]:
    """Each role comes after those that fill its pipelines. A cycle starts where data enters it."""
    before: dict[Role, set[Role]] = {role: set() for role in program.roles}
    for pipeline in parts_of(program, Pipeline):
        fillers = {end.role for end in pipeline.producers}
        if pipeline.notifier:
            before[pipeline.notifier.role] |= fillers
            fillers.add(pipeline.notifier.role)
        for end in pipeline.consumers:
            before[end.role] |= fillers - {end.role}
    order = [queue.role for queue in parts_of(program, WorkQueue)]
    while waiting := [role for role in program.roles if role not in order]:
        ready = [role for role in waiting if before[role].issubset(order)]
        order += ready or [min(waiting, key=lambda role: before[role].isdisjoint(order))]
    return order
