"""Two roles that run one copy of their code, each on pipelines of its own."""

from __future__ import annotations

from itertools import pairwise

from bwgen.ir.values import Int
from bwgen.tile.origin import misuse
from bwgen.tile.pipelines import Pipeline
from bwgen.tile.regions import Region
from bwgen.tile.roles import WARPGROUP, Role, Twin
from bwgen.tile.trace import trace


def set_twin(role: Role, twin: Role, *pairs: tuple[Pipeline, Pipeline]) -> None:
    """`twin` runs the function of `role`, with the second pipeline of each pair in place of the first."""
    roles = [each for each in (pairs[0][0].program.roles if pairs else ()) if not each.is_light]
    if (role, twin) not in pairwise(roles) or {role.warps, twin.warps} != {WARPGROUP}:
        raise misuse("bad-value", "twins have pipelines, are a warpgroup each, and are declared in turn")
    for own, other in pairs:
        if _shape(own) != _shape(other):
            raise misuse("bad-value", f"`{other.name}` must have the stages and buffers of `{own.name}`")
    role.twin = Twin(
        twin, lambda: dict(each for pair in pairs for each in zip(*map(_regions, pair), strict=True))
    )


def _regions(pipeline: Pipeline) -> list[Region]:
    return [*pipeline.slots.regions.values(), *pipeline.regions.values()]


def _shape(pipeline: Pipeline) -> list[object]:
    regions = pipeline.slots.regions.values()
    return [pipeline.stages, *((each.space, each.pitch, each.parts) for each in regions)]


def twin_index() -> Int:
    """1 in a role's twin, and 0 in any other."""
    return trace().twin_index
