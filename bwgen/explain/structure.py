"""The schedule, the warps, and the way of each tensor."""

from __future__ import annotations

from bwgen.explain.document import Section, Table, counted, joined
from bwgen.plan.epilogue import Staged
from bwgen.plan.memory import Box
from bwgen.plan.method import Conversion
from bwgen.plan.operands import Feed, Stream
from bwgen.plan.plan import Plan
from bwgen.plan.roles import PURPOSES, Role, Step
from bwgen.plan.schedule import Schedule, written

_FLOW = (
    Step.SCHEDULE,
    Step.COPY,
    Step.LOAD,
    Step.TALLY,
    Step.RELAY,
    Step.TRANSFORM,
    Step.MULTIPLY,
    Step.MATH,
    Step.EPILOGUE,
)


def schedule(plan: Plan, wanted: Schedule) -> Section:
    keys, given = plan.schedule.keys(), wanted.keys()
    settings = {
        "You set": [key for key in keys if key in given],
        "The compiler chose": [key for key in keys if key not in given],
    }
    lines = [
        f"{who} {joined(f'`{key} = {written(keys[key])}`' for key in chosen)}."
        for who, chosen in settings.items()
        if chosen
    ]
    return Section("Schedule", [*lines, _multiplication(plan), _work(plan)])


def _multiplication(plan: Plan) -> str:
    method, geometry, fragment = plan.method, plan.geometry, plan.geometry.fragment
    owner = "a pair of CTAs" if geometry.cta_group == 2 else "a CTA"
    swapped = "The operands are swapped, so the tile's M is the spec's N. " if plan.schedule.swap else ""
    text = (
        f"{swapped}A tile of {geometry.m} x {geometry.n} belongs to {owner}. A stage has {geometry.k} of K, "
        f"which `{plan.target.unit}` multiplies in {counted(geometry.steps, 'step')} of {method.k} "
        f"({method.a.format} by {method.b.format} into {method.sums}, kind `{method.kind.name}`"
        f"{', sparse' if method.sparse else ''})."
    )
    if fragment.parts > 1:
        text += f" The tile is {fragment.parts} instructions wide."
    if method.terms > 1:
        text += f" Each step is {method.terms} products, in {len(method.bands)} bands, smallest first."
    if geometry.run_steps:
        text += f" After each run of {counted(geometry.run_steps, 'step')}, the sums are added to registers."
    return text


def _work(plan: Plan) -> str:
    work, tiles = plan.work, plan.cluster.size // plan.cluster.cta_group
    parts = f", over one of up to {work.parts} parts of K" if work.combines else ""
    return f"A unit of work is {counted(tiles, 'tile')}{parts}. Scheduler: {work.source.value}."


def in_flow(plan: Plan) -> list[Role]:
    """The roles in the order that data passes through them."""
    return sorted(plan.roles.all, key=lambda role: _FLOW.index(role.step))


def warps_of(role: Role) -> str:
    last = role.first_warp + role.warps - 1
    return f"{role.first_warp}-{last}" if role.warps > 1 else str(last)


def warps(plan: Plan) -> Section:
    roles, teams = plan.roles, plan.geometry.teams
    rows = [(warps_of(role), f"`{role.step}`", PURPOSES[role.step]) for role in roles.all]
    spare = roles.threads // 32 - sum(role.warps for role in roles.all)
    text = f"A CTA has {roles.threads} threads."
    if spare:
        text += f" The first warpgroup is filled up by {counted(spare, 'warp')} with no role."
    if teams > 1:
        text += (
            f" The math warps form {teams} teams: one multiplies a tile while the other finishes its last."
        )
    return Section("Warps", [Table(("Warps", "Role", "Work"), rows), text])


def streams(plan: Plan) -> Section:
    operands, epilogue = plan.operands, plan.epilogue
    loads = [(f"`{s.name}`", _tensor(s), str(s.layout), s.bytes, _transport(s)) for s in operands.streams]
    slices = [
        (_tensor(staged), str(staged.tile), staged.tile.bytes, _passage(staged, direction))
        for direction, group in (("load", epilogue.inputs), ("store", epilogue.outputs))
        for staged in group
    ]
    blocks: list[str | Table] = [
        Table(("Stream", "Tensor", "Layout", "Bytes", "Transport"), loads, "Into each stage of each CTA"),
        f"The tensor cores find {'; '.join(map(_feed, operands.feeds))}.",
    ]
    if slices:
        blocks.append(
            Table(("Tensor", "Layout", "Bytes", "Transport"), slices, "One warp's slice of results")
        )
    return Section("Streams", blocks)


def _tensor(carried: Stream | Staged) -> str:
    return f"`{carried.read.tensor.name}`: {carried.read.tensor.format}"


def _transport(stream: Stream) -> str:
    text = stream.carrier
    if isinstance(box := stream.transport, Box) and box.slices > 1:
        text += f", in {box.slices} slices"
    if stream.cadence > 1:
        text += f", once in {stream.cadence} stages"
    return text


def _feed(feed: Feed) -> str:
    change = "" if feed.conversion is Conversion.KEEP else f", {feed.conversion.value}"
    copied = f", and `{feed.companion.stream.name}` in tensor memory" if feed.companion else ""
    return f"`{feed.stream.name}` {feed.place.value}{change}{copied}"


def _passage(staged: Staged, direction: str) -> str:
    return f"TMA {direction}" if staged.box else f"threads store {counted(staged.vector, 'byte')} each"
